import os

import hypothesis
import pytest
import torch
from backends import BACKENDS, INSTALLED, Backend, load_emulator, needs_gpu

pytest.register_assert_rewrite("cases", "oracle")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Without a GPU, deselect its tests: thousands of skips would bury the ones that matter."""
    on_gpu = {item for item in items if needs_gpu.mark in item.iter_markers()}
    for item in on_gpu:
        item.add_marker("gpu")
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=list(on_gpu))
        items[:] = [item for item in items if item not in on_gpu]


def pytest_configure(config):
    # Or the workers' idle threads would spin on each other's cores.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_terminal_summary(terminalreporter):
    if not torch.cuda.is_available():
        terminalreporter.write_line("No CUDA device: the tests that need one were deselected.")


@pytest.fixture(autouse=True)
def _seed():
    # torch.manual_seed would also queue a call for each absent accelerator, with a stack trace.
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_available():
        torch.cuda.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def emulator():
    """The module `_bnext_emulated`."""
    return load_emulator()


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Routes bnext through one back end. Select with `-k cpu_avx2`, `-k cuda_`, `-k _grid`..."""
    kind, variant = request.param
    native = request.getfixturevalue("emulator") if kind == "emulated" else INSTALLED
    with Backend(kind, variant, native).selected() as selected:
        yield selected
