"""Builds the compiled module with CMake, and chooses the CUDA compiler for it.

BNEXT_CUDA=OFF leaves the CUDA kernels out. BNEXT_CUDA=ON insists on them, even without a driver.
"""

import ctypes
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
OLDEST_TOOLKIT = 12
WHEELS = 13  # the first major version whose wheels hold nvcc
OLDEST_CARD = 75
# Machine code for every major version but the embedded 11, which runs the PTX.
DEFAULT = "7.5 8.0 9.0+PTX 10.0 12.0"
NAMES = {
    "All": DEFAULT,
    "Common": DEFAULT,
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}
TOO_OLD = re.compile(r"(Kepler|Maxwell|Pascal|Volta)(\+Te(gra|sla))?")


class Architecture(NamedTuple):
    number: int  # 86 for compute capability 8.6
    with_ptx: bool


def cuda_is_wanted() -> bool | None:
    """None leaves it to what the machine has."""
    answers = {"": None, "ON": True, "1": True, "OFF": False, "0": False}
    value = os.environ.get("BNEXT_CUDA", "")
    if value.upper() not in answers:
        sys.exit(f"BNEXT_CUDA is {value!r}, but it should be ON, OFF or unset")
    return answers[value.upper()]


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the NVIDIA driver runs."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def output_of(*command: str) -> str:
    """Empty if the command is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


@functools.cache
def usable_cards() -> list[int]:
    listed = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    cards = {int(card.replace(".", "")) for card in re.findall(r"^\d+\.\d$", listed, re.MULTILINE)}
    return sorted(card for card in cards if card >= OLDEST_CARD)


def listed_architectures() -> list[Architecture] | None:
    """TORCH_CUDA_ARCH_LIST in any of torch's spellings. None leaves the choice to the build."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    return None if listed in ("", "native", "Auto") else parse_architectures(listed)


def parse_architectures(listed: str) -> list[Architecture]:
    """Leaves out those that are too old. The kernels use nothing that a suffix adds, as in 9.0a."""
    found = []
    for entry in re.findall(r"[^\s;,]+", listed):
        name = entry.removesuffix("+PTX")
        if name in NAMES:
            found += parse_architectures(NAMES[name] + entry.removeprefix(name))
        elif number := re.fullmatch(r"(\d+)\.(\d)[af]?(\(\d+\.\d\))?(\+PTX)*", entry):
            found.append(Architecture(int(number[1] + number[2]), name != entry))
        elif not TOO_OLD.fullmatch(name):
            sys.exit(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}, but each entry should look like 8.6, 9.0+PTX "
                "or Hopper, or the whole list should be 'native'"
            )
    return [each for each in found if each.number >= OLDEST_CARD]


def architectures() -> list[Architecture]:
    listed = listed_architectures()
    if listed is not None:
        return listed
    return [Architecture(card, True) for card in usable_cards()] or parse_architectures("All")


def targets(nvcc: str) -> list[str]:
    """The architectures in nvcc's words. One that it is too old for gets an earlier one's PTX."""
    known = {int(n) for n in re.findall(r"sm_(\d+)", run_nvcc(nvcc, "--list-gpu-code").stdout)}
    names = []
    for number, with_ptx in architectures():
        if number not in known:
            number, with_ptx = max(n for n in known if n % 10 == 0 and n < number), True
        names.append(f"sm_{number}")
        if with_ptx:  # the kernels use nothing newer than 9.0, whose PTX serves more cards
            names.append(f"compute_{min(number, 90)}")
    return list(dict.fromkeys(names))


def run_nvcc(nvcc: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """As in CUDACXX, `nvcc` may carry options."""
    command = [*shlex.split(nvcc), *arguments]
    try:
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, str(error))


def major_version(nvcc: str) -> int:
    release = re.search(r"release (\d+)", run_nvcc(nvcc, "--version").stdout)
    return int(release[1]) if release else 0


@functools.cache
def failure(nvcc: str) -> str | None:
    """Why it cannot compile our CUDA headers, as with a C++ compiler or libc that is too new."""
    if 0 < major_version(nvcc) < OLDEST_TOOLKIT:
        return f"{nvcc} is older than CUDA {OLDEST_TOOLKIT}"
    options = shlex.split(os.environ.get("CUDAFLAGS", ""))
    if host := os.environ.get("CUDAHOSTCXX"):
        options += ["-ccbin", host]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.cu")
        source.write_text('#include <cmath>\n#include "cuda/hardware.cuh"\n')
        options += ["-std=c++17", f"-arch=sm_{OLDEST_CARD}", f"-I{ROOT / 'csrc'}"]
        trial = run_nvcc(nvcc, *options, "-c", str(source), "-o", f"{source}.o")
    return f"{nvcc} fails:\n{trial.stdout.strip()[:2000]}" if trial.returncode else None


def installed_compilers(too_new: bool = False) -> list[str]:
    """The user's own choice, or else the toolkits whose programs the driver can run, or cannot."""
    if own := os.environ.get("CUDACXX"):
        return [own]
    homes = filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda"])
    found = filter(None, map(shutil.which, ["nvcc", *(f"{home}/bin/nvcc" for home in homes)]))
    versions = {nvcc: major_version(nvcc) for nvcc in map(shlex.quote, found)}
    newest = (driver_version() or (sys.maxsize,))[0]
    # One that cannot even say its version stays in, so that its failure is reported.
    return [
        nvcc
        for nvcc, major in versions.items()
        if not 0 < major < OLDEST_TOOLKIT and (major > newest) == too_new
    ]


def may_run_ptx() -> bool:
    """Whether the kernels may depend on the driver to compile them, for want of machine code."""
    listed = listed_architectures()
    if listed is None:
        return False
    if cards := usable_cards():
        # Machine code also runs on the later cards of its major version.
        return not all(
            any(n // 10 == card // 10 and n <= card for n, _ in listed) for card in cards
        )
    libc, version = platform.libc_ver()
    # CUDA 13.0 and 13.1 are reported to fail there, so only machine code can serve old drivers.
    if libc == "glibc" and tuple(map(int, version.split(".")[:2])) >= (2, 42):
        return False
    return any(each.with_ptx for each in listed)


def compiler_wheels() -> list[str]:
    """NVIDIA's compiler as a build requirement, where no installed toolkit works."""
    wanted = cuda_is_wanted()
    driver = driver_version() or ((WHEELS, 0) if wanted else (0, 0))
    if wanted is False or driver[0] < WHEELS or os.environ.get("CUDACXX") or not architectures():
        return []
    if not all(map(failure, installed_compilers())):
        return []
    # A driver runs the machine code of a later minor version, but cannot compile its PTX.
    limit = f"{WHEELS}.{driver[1] + 1}" if driver[0] == WHEELS and may_run_ptx() else WHEELS + 1
    return [f"cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]>={WHEELS},<{limit}"]


def wheel_compilers() -> dict[str, Path]:
    """Each with its folder of libraries."""
    homes = (Path(folder, "nvidia", f"cu{WHEELS}") for folder in sys.path)
    found = [home for home in homes if (home / "bin" / "nvcc").exists()]
    return {shlex.quote(str(home / "bin" / "nvcc")): home / "lib" for home in found}


def choose_compiler() -> str | None:
    """The first that works. Stops the build rather than leave a usable card without kernels."""
    wanted = cuda_is_wanted()
    if wanted is False:
        return None
    candidates = installed_compilers()
    if not os.environ.get("CUDACXX"):
        candidates += wheel_compilers()
    if candidates:
        insists = bool(wanted or usable_cards())
    else:  # what these build runs after a driver update, which bnext asks for at run time
        candidates, insists = installed_compilers(too_new=True), bool(wanted)

    if not candidates:
        cause = f"no nvcc of CUDA {OLDEST_TOOLKIT} or newer was found"
    elif not architectures():
        cause = "TORCH_CUDA_ARCH_LIST names no architecture of 7.5 or newer"
    elif nvcc := next((each for each in candidates if not failure(each)), None):
        return nvcc
    else:
        cause = "\n".join(map(str, map(failure, candidates)))
    if insists:
        sys.exit(
            f"bnext cannot build its CUDA kernels: {cause}\n\nCUDACXX chooses another nvcc, and "
            "CUDAHOSTCXX another C++ compiler for it. BNEXT_CUDA=OFF builds without the kernels."
        )
    print(f"-- bnext: building without CUDA kernels: {cause}", flush=True)
    return None


def cuda_settings() -> tuple[dict[str, object], dict[str, str]]:
    """CMake's options, and additions to its environment."""
    nvcc = choose_compiler()
    if not nvcc:
        return {"BNEXT_CUDA": "OFF"}, {}
    options: dict[str, object] = {"BNEXT_CUDA": "ON", "BNEXT_CUDA_TARGETS": ";".join(targets(nvcc))}
    options["CMAKE_CUDA_COMPILER"] = ";".join(shlex.split(nvcc))
    environment = {}
    if libraries := wheel_compilers().get(nvcc):
        # The wheels have no lib64 folder, where nvcc looks, and no libcudart.so, which CMake wants.
        folders = filter(None, [str(libraries), os.environ.get("LIBRARY_PATH")])
        environment["LIBRARY_PATH"] = os.pathsep.join(folders)
        options["CUDA_CUDART"] = libraries / f"libcudart.so.{WHEELS}"
    return options, environment


class BuildWithCMake(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).parent.resolve()
        options, environment = cuda_settings()
        options |= {
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]

        # Not build/temp: CMake's cache would outlive the isolated environment that it points into.
        with tempfile.TemporaryDirectory() as folder:
            configure = ["cmake", "-GNinja", "-S", str(ROOT), "-B", folder, *definitions]
            for command in (configure, ["cmake", "--build", folder]):
                subprocess.run(command, check=True, env=os.environ | environment)

        # Type checkers look for a top-level module's stub in a package of this name only.
        stubs = output / "_bnext-stubs"
        stubs.mkdir(exist_ok=True)
        shutil.copyfile(ROOT / "csrc" / "_bnext.pyi", stubs / "__init__.pyi")


if __name__ == "__main__":
    setup(
        ext_modules=[Extension("_bnext", sources=[])],
        cmdclass={"build_ext": BuildWithCMake},
        setup_requires=compiler_wheels(),
    )
