"""Which CUDA compiler and architectures setup.py takes on each kind of machine."""

import importlib.util
import inspect
import platform
import re
import shutil
import sys

import pytest
from backends import ROOT
from torch.utils import cpp_extension

WHEELS = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]>=13,<"
KNOWN = {
    "11.8": [75, 80, 86, 87, 89, 90],
    "12.4": [75, 80, 86, 87, 89, 90],
    "12.8": [75, 80, 86, 87, 89, 90, 100, 101, 120],
    "13.0": [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121],
    "14.0": [75, 80, 86, 87, 88, 89, 90, 100, 103, 107, 110, 120, 121],
}
DEFAULT = "sm_75 sm_80 sm_90 compute_90 sm_100 sm_120"
ERROR = "error: exception specification is incompatible"


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def write_nvcc(path, toolkit):
    """`toolkit` is a version, and may end in " broken"."""
    version, *broken = toolkit.split()
    write_program(
        path,
        f"""case "$*" in
        *--version) echo 'Cuda compilation tools, release {version}, V1';;
        *--list-gpu-code) echo {" ".join(f"sm_{number}" for number in KNOWN[version])};;
        *) echo '{ERROR}' >&2; exit {len(broken)};;
        esac""",
    )


def load_setup():
    spec = importlib.util.spec_from_file_location("bnext_setup", ROOT / "setup.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Returns setup.py as it sees a machine with only these things."""

    def make(driver=None, cards="", toolkit=None, home=None, wheel=None, libc="2.36", **variables):
        setup = load_setup()
        places = {"path/nvcc": toolkit, "home/bin/nvcc": home, "nvidia/cu13/bin/nvcc": wheel}
        for place, each in places.items():
            if each:
                write_nvcc(tmp_path / place, each)
        if cards:
            write_program(tmp_path / "path" / "nvidia-smi", f"printf '%s\\n' {cards}")
        for name in ("BNEXT_CUDA", "CUDACXX", "TORCH_CUDA_ARCH_LIST"):
            monkeypatch.setenv(name, variables.get(name, "").format(tmp_path))
        monkeypatch.setenv("PATH", str(tmp_path / "path"))
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
        which = shutil.which
        monkeypatch.setattr(shutil, "which", lambda n: None if n.startswith("/usr") else which(n))
        monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", libc))
        monkeypatch.setattr(setup, "driver_version", lambda: driver)
        pretend = type("sys", (), {"path": [tmp_path], "exit": sys.exit, "maxsize": sys.maxsize})
        monkeypatch.setattr(setup, "sys", pretend)
        return setup

    return make


H100 = {"driver": (13, 0), "cards": "9.0"}
OLD_DRIVER = {"driver": (12, 8), "cards": "9.0"}
ON = {"BNEXT_CUDA": "ON"}


@pytest.mark.parametrize(
    ("has", "below"),
    [
        ({}, None),
        (ON, "14"),
        (H100, "14"),
        ({"driver": (14, 1), "cards": "9.0", "TORCH_CUDA_ARCH_LIST": "8.0+PTX"}, "14"),
        (OLD_DRIVER, None),
        (H100 | {"toolkit": "12.4"}, None),
        (H100 | {"toolkit": "11.8"}, "14"),
        (H100 | {"toolkit": "14.0"}, "14"),
        (H100 | {"toolkit": "13.0 broken"}, "14"),
        (H100 | {"toolkit": "13.0 broken", "home": "12.8"}, None),
        (H100 | {"BNEXT_CUDA": "off"}, None),
        (H100 | {"CUDACXX": "/somewhere/nvcc"}, None),
        # A compiler no newer than the driver, where the driver may have to compile PTX.
        (H100 | {"TORCH_CUDA_ARCH_LIST": "8.0 9.0+PTX"}, "14"),
        (H100 | {"TORCH_CUDA_ARCH_LIST": "8.0+PTX"}, "13.1"),
        ({"driver": (13, 2), "cards": "8.9 12.0", "TORCH_CUDA_ARCH_LIST": "8.6+PTX"}, "13.3"),
        ({"driver": (13, 2), "cards": "8.9", "TORCH_CUDA_ARCH_LIST": "8.6+PTX"}, "14"),
        (ON | {"TORCH_CUDA_ARCH_LIST": "8.0"}, "14"),
        (ON | {"TORCH_CUDA_ARCH_LIST": "8.0+PTX"}, "13.1"),
        (ON | {"TORCH_CUDA_ARCH_LIST": "8.0+PTX", "libc": "2.42"}, "14"),
    ],
    ids=str,
)
def test_which_wheels_are_fetched(machine, has, below):
    assert machine(**has).compiler_wheels() == ([WHEELS + below] if below else [])


@pytest.mark.parametrize(
    ("has", "place"),
    [
        ({}, None),
        ({"toolkit": "13.0"}, "path"),
        ({"toolkit": "13.0 broken"}, None),
        ({"toolkit": "13.0", "BNEXT_CUDA": "OFF"}, None),
        ({"toolkit": "13.0", "TORCH_CUDA_ARCH_LIST": "Volta"}, None),
        ({"TORCH_CUDA_ARCH_LIST": "gfx942"}, None),
        (OLD_DRIVER, None),
        (OLD_DRIVER | {"toolkit": "11.8"}, None),
        (OLD_DRIVER | {"toolkit": "13.0"}, "path"),
        (OLD_DRIVER | {"toolkit": "13.0 broken"}, None),
        (OLD_DRIVER | {"toolkit": "13.0", "home": "12.4"}, "home"),
        (OLD_DRIVER | {"cards": "7.0", "toolkit": "12.4 broken"}, None),
        (H100 | {"toolkit": "12.4", "wheel": "13.0"}, "path"),
        (H100 | {"toolkit": "13.0 broken", "home": "12.8"}, "home"),
        (H100 | {"toolkit": "13.0 broken", "wheel": "13.0"}, "nvidia"),
        (H100 | {"toolkit": "13.0", "home": "12.8", "CUDACXX": "{}/home/bin/nvcc -w"}, "home"),
    ],
    ids=str,
)
def test_which_compiler_is_chosen(machine, tmp_path, has, place):
    options, environment = machine(**has).cuda_settings()
    assert options["BNEXT_CUDA"] == ("ON" if place else "OFF")
    assert not place or options["CMAKE_CUDA_COMPILER"].startswith(str(tmp_path / place))
    assert ("LIBRARY_PATH" in environment) == (place == "nvidia")


@pytest.mark.parametrize(
    ("has", "cause"),
    [
        (H100 | {"toolkit": "13.0 broken"}, ERROR),
        (H100 | {"toolkit": "13.0 broken", "wheel": "13.0 broken"}, "path/nvcc fails.*cu13/bin"),
        (H100 | {"toolkit": "13.0", "CUDACXX": "/somewhere/nvcc"}, "No such file"),
        (H100 | {"toolkit": "11.8", "CUDACXX": "nvcc"}, "older than CUDA 12"),
        (H100 | {"toolkit": "13.0", "TORCH_CUDA_ARCH_LIST": "7.0"}, "no architecture of 7.5"),
        (OLD_DRIVER | {"toolkit": "13.0", "home": "12.4 broken"}, ERROR),
        (ON, "no nvcc"),
        (ON | {"toolkit": "13.0 broken"}, ERROR),
        ({"BNEXT_CUDA": "maybe"}, "BNEXT_CUDA is 'maybe'"),
        ({"toolkit": "13.0", "TORCH_CUDA_ARCH_LIST": "8.6 sm_90"}, "has 'sm_90'"),
    ],
    ids=str,
)
def test_the_build_stops_with_the_cause(machine, has, cause):
    with pytest.raises(SystemExit, match=f"(?s){cause}"):
        machine(**has).cuda_settings()


@pytest.mark.parametrize(
    ("listed", "cards", "toolkit", "targets"),
    [
        ("", "", "13.0", DEFAULT),
        ("native", "", "13.0", DEFAULT),
        ("All", "8.6", "13.0", DEFAULT),
        ("Common", "8.6", "12.4", "sm_75 sm_80 sm_90 compute_90"),
        ("", "7.0", "13.0", DEFAULT),
        ("", "8.6 7.0 8.6", "13.0", "sm_86 compute_86"),
        ("native", "12.0", "13.0", "sm_120 compute_90"),
        ("Auto", "12.0", "12.4", "sm_90 compute_90"),
        ("6.1;7.5, 9.0a 10.0f+PTX", "8.6", "13.0", "sm_75 sm_90 sm_100 compute_90"),
        ("8.6(8.0) Hopper+PTX", "", "13.0", "sm_86 sm_90 compute_90"),
        ("Blackwell", "", "12.8", "sm_100 compute_90 sm_120"),
        ("Rubin", "", "13.0", "sm_100 compute_90"),
    ],
    ids=str,
)
def test_which_architectures_are_built(machine, listed, cards, toolkit, targets):
    options, _ = machine(None, cards, toolkit, TORCH_CUDA_ARCH_LIST=listed).cuda_settings()
    assert options["BNEXT_CUDA_TARGETS"].split(";") == targets.split()


def test_every_name_that_torch_takes_means_what_it_does_to_torch(monkeypatch):
    setup, flags_of = load_setup(), cpp_extension._get_cuda_arch_flags
    names = re.findall(r"'([A-Z][a-z][\w+]+|\d+\.\da?)'[,\]]", inspect.getsource(flags_of))
    assert {"Ampere+Tegra", "Kepler", "Blackwell", "9.0a"} <= set(names)
    for name in names:
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", name)
        theirs = {(kind, int(n)) for kind, n in re.findall(r"code=(\w+)_(\d+)", str(flags_of()))}
        listed = setup.listed_architectures()
        ours = {("sm", n) for n, _ in listed} | {("compute", n) for n, ptx in listed if ptx}
        assert ours == {each for each in theirs if each[1] >= 75}, name


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_trial_runs_a_real_nvcc_with_its_host_compiler(monkeypatch, tmp_path):
    write_program(tmp_path / "g++", f"echo '{ERROR}' >&2; exit 1")
    monkeypatch.setenv("CUDAHOSTCXX", str(tmp_path / "g++"))
    assert ERROR in load_setup().failure("nvcc")
