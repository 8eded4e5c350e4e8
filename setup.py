"""Builds the compiled module with CMake, and chooses the CUDA compiler for it.

BNEXT_CUDA=OFF leaves the CUDA kernels out. BNEXT_CUDA=ON insists on them, even without a driver.
"""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
OLDEST_TOOLKIT = 12
WHEELS = 13  # the first major version whose wheels hold nvcc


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


def major_version(nvcc: str) -> int:
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)", banner)
    return int(release[1]) if release else 0


def installed_nvcc() -> str | None:
    """The user's own choice, else the first toolkit whose programs the driver can run."""
    if os.environ.get("CUDACXX"):
        return os.environ["CUDACXX"]
    homes = filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda"])
    found = filter(None, map(shutil.which, ["nvcc", *(f"{home}/bin/nvcc" for home in homes)]))
    newest = (driver_version() or (sys.maxsize,))[0]
    return next((nvcc for nvcc in found if OLDEST_TOOLKIT <= major_version(nvcc) <= newest), None)


def compiler_wheels() -> list[str]:
    """NVIDIA's compiler as a build requirement, where no installed toolkit will do."""
    wanted = cuda_is_wanted()
    driver = driver_version() or ((WHEELS, 0) if wanted else (0, 0))
    if wanted is False or driver[0] < WHEELS or installed_nvcc():
        return []
    # No newer than the driver, which could not compile the PTX of a later minor version.
    limit = min((driver[0], driver[1] + 1), (WHEELS + 1, 0))
    return [f"cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]>={WHEELS},<{limit[0]}.{limit[1]}"]


def wheel_toolkit() -> Path | None:
    homes = (Path(folder, "nvidia", f"cu{WHEELS}") for folder in sys.path)
    return next((home for home in homes if (home / "bin" / "nvcc").exists()), None)


def cuda_settings() -> tuple[dict[str, object], dict[str, str]]:
    """CMake's options, and additions to its environment."""
    wanted = cuda_is_wanted()
    options: dict[str, object] = {"BNEXT_CUDA": "OFF" if wanted is False else "ON"}
    # With neither of these CMake takes any nvcc, and bnext explains at run time if it is too new.
    environment = {}
    if nvcc := installed_nvcc():
        environment["CUDACXX"] = nvcc
    elif home := wheel_toolkit():
        environment["CUDACXX"] = str(home / "bin" / "nvcc")
        # The wheels have no lib64 folder, where nvcc looks, and no libcudart.so, which CMake wants.
        folders = filter(None, [str(home / "lib"), os.environ.get("LIBRARY_PATH")])
        environment["LIBRARY_PATH"] = os.pathsep.join(folders)
        options["CUDA_CUDART"] = home / "lib" / f"libcudart.so.{WHEELS}"
    if wanted:  # CMake stops if a compiler that is named this way does not work
        options["CMAKE_CUDA_COMPILER"] = environment.get("CUDACXX", "nvcc")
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
