"""Every way that the kernels can run: an instruction set, or a CUDA plan, real or emulated."""

import contextlib
import importlib
import importlib.util
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import torch
from filelock import FileLock

from bnext import _native
from bnext._torch import memory
from bnext.routes import standard

INSTALLED = _native.kernels
ROOT = Path(__file__).parent.parent
PLANS = ("auto", "block", "cluster", "grid", "stream")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
needs_cuda_kernels = pytest.mark.skipif(
    not INSTALLED.CUDA_ARCHITECTURES, reason="this build has no CUDA kernels"
)

BACKENDS = [
    *(pytest.param(("cpu", name), id=f"cpu_{name}") for name in INSTALLED.instruction_sets()),
    *(
        pytest.param(("cuda", plan), id=f"cuda_{plan}", marks=[needs_gpu, needs_cuda_kernels])
        for plan in PLANS
    ),
    *(pytest.param(("emulated", plan), id=f"emulated_{plan}") for plan in PLANS),
]


def poisoning(allocate):
    """The kernels' usual allocator, with every new tensor full of NaN.

    Otherwise an element that a kernel skips could still hold the right answer from the same case on
    the last back end.
    """

    def poisoned(*arguments):
        tensor = allocate(*arguments)
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    return allocate and poisoned


@dataclass(frozen=True)
class Backend:
    kind: str  # "cpu", "cuda" or "emulated"
    variant: str  # the instruction set or the plan
    native: ModuleType

    @property
    def device(self):
        return "cuda" if self.kind == "cuda" else "cpu"

    @property
    def emulated(self):
        return self.kind == "emulated"

    @contextlib.contextmanager
    def selected(self):
        with contextlib.ExitStack() as undo:
            with mock.patch.multiple(
                memory,
                empty_on_cpu=poisoning(memory.empty_on_cpu),
                empty_on_cuda=poisoning(memory.empty_on_cuda),
                fills_new_tensors=lambda: False,
            ):
                undo.callback(_native.use, _native.use(self.native))
            if self.kind == "cpu":
                undo.callback(self.native.use_instruction_set, self.native.instruction_set())
                self.native.use_instruction_set(self.variant)
            else:
                undo.callback(self.native.force_cuda_plan)
                self.native.force_cuda_plan(self.variant)
            # Poisons what the kernels allocate through torch, such as an output with odd strides.
            torch.use_deterministic_algorithms(True, warn_only=True)
            undo.callback(torch.use_deterministic_algorithms, False)
            yield self


@contextlib.contextmanager
def without_kernels():
    """As on a device for which this build has no kernels, once bnext has found that out."""
    _native.lacking.update([torch.device("cpu"), torch.device("cuda", 0)])
    try:
        yield
    finally:
        _native.lacking.clear()


@contextlib.contextmanager
def formula_only():
    with without_kernels(), mock.patch.object(standard, "accepts", return_value=False):
        yield


def load_emulator():
    """Import the emulated CUDA kernels: a build on the path, or else a current one in build/."""
    if importlib.util.find_spec("_bnext_emulated") is None:
        folder = ROOT / "build" / f"emulated-{sys.implementation.cache_tag}"
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):  # pytest-xdist's workers share the folder
            _build_emulator(folder)
        sys.path.append(str(folder))
    return importlib.import_module("_bnext_emulated")


def _build_emulator(folder):
    # Imported here, because a machine that brings its own build needs none of them.
    import ninja
    import pybind11

    cmake = [sys.executable, "-m", "cmake"]
    options = {
        "BNEXT_EMULATE": "ON",
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": folder,
        "CMAKE_MAKE_PROGRAM": Path(ninja.BIN_DIR, "ninja"),
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    subprocess.run([*cmake, "-GNinja", "-S", ROOT, "-B", folder, *definitions], check=True)
    subprocess.run([*cmake, "--build", folder], check=True)
