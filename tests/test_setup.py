"""Which CUDA compiler setup.py takes on each kind of machine."""

import importlib.util
import shutil

import pytest
from backends import ROOT

WHEELS = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]>=13,<"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Returns setup.py as it sees a machine with this driver, toolkit and environment."""
    spec = importlib.util.spec_from_file_location("bnext_setup", ROOT / "setup.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    def make(driver, toolkit, **environment):
        nvcc = tmp_path / "nvcc"
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {toolkit}, V1'\n")
        nvcc.chmod(0o755)
        monkeypatch.setattr(shutil, "which", {"nvcc": toolkit and str(nvcc)}.get)
        monkeypatch.setattr(module, "driver_version", lambda: driver)
        for name in ("BNEXT_CUDA", "CUDACXX"):
            monkeypatch.setenv(name, environment.get(name, ""))
        return module

    return make


@pytest.mark.parametrize(
    ("driver", "toolkit", "environment", "uses_toolkit", "wheels_below"),
    [
        (None, None, {}, False, None),
        (None, "13.0", {}, True, None),
        (None, None, {"BNEXT_CUDA": "ON"}, False, "13.1"),
        ((13, 0), None, {}, False, "13.1"),
        ((13, 2), None, {}, False, "13.3"),
        ((14, 1), None, {}, False, "14.0"),
        ((12, 8), None, {}, False, None),
        ((13, 0), "12.4", {}, True, None),
        ((13, 0), "11.8", {}, False, "13.1"),
        ((13, 0), "14.0", {}, False, "13.1"),
        ((12, 8), "13.0", {}, False, None),
        ((13, 0), None, {"BNEXT_CUDA": "off"}, False, None),
        ((13, 0), None, {"CUDACXX": "/somewhere/nvcc"}, True, None),
    ],
    ids=str,
)
def test_choice_of_compiler(machine, driver, toolkit, environment, uses_toolkit, wheels_below):
    setup = machine(driver, toolkit, **environment)
    assert bool(setup.installed_nvcc()) == uses_toolkit
    assert setup.compiler_wheels() == ([WHEELS + wheels_below] if wheels_below else [])


def test_a_misspelt_switch_stops_the_build(machine):
    with pytest.raises(SystemExit, match="BNEXT_CUDA is 'maybe'"):
        machine(None, None, BNEXT_CUDA="maybe").compiler_wheels()
