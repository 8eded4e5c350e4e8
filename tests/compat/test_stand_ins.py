"""bnext with each of its private torch calls missing in turn."""

import importlib.util
import multiprocessing
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

FOR_THE_COMPILER = [
    "fx.traceback:get_current_meta",
    "_functorch.config:activation_memory_budget",
    "_functorch.config:aggressive_recomputation",
    "_inductor.lowering:make_fallback",
]


def pytest_generate_tests(metafunc):
    from bnext._torch import PATHS  # not at the top, where the child would import it too

    metafunc.parametrize("path", sorted({*PATHS, *FOR_THE_COMPILER}))


def import_bnext_without(path, folder):
    assert "bnext" not in sys.modules
    spec = importlib.util.spec_from_file_location("bnext._torch", Path(folder, "__init__.py"))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    find = module.find
    module.find = lambda asked, stand_in: stand_in if asked == path else find(asked, stand_in)
    return importlib.import_module("bnext")


def work_without(path, folder):
    bnext = import_bnext_without(path, folder)
    bnext.saving.outputs.SMALLEST = 0
    from twins import Stock, assert_same, images, step, twins

    def dual(model):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())))

    def penalty(model):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    def compiled(model):
        run = partial(checkpoint, model, use_reentrant=False)
        return step(model, x, run=torch.compile(lambda x: run(x), backend="aot_eager"))

    jobs = [
        lambda model: step(model, x),
        lambda model: step(model, x, run=partial(checkpoint, model, use_reentrant=False)),
        dual,
        penalty,
        lambda model: torch.func.vmap(torch.func.grad(lambda x: model.eval()(x).sum()))(x[:, None]),
        lambda model: torch.jit.trace(model.eval(), x)(x * 2),
        *[compiled] * (path in FOR_THE_COMPILER or "dynamo" in path or "export" in path),
    ]
    for job in jobs:
        x = images()
        ours, stock = twins()
        converted = Stock().double()
        converted.load_state_dict(stock.state_dict())
        expected = job(stock)
        assert_same(job(ours), expected)
        assert_same(job(bnext.convert(converted, save_memory=True)), expected)


@pytest.mark.filterwarnings("ignore")
def test_results_stay_right(path):
    from bnext import _torch

    assert path in _torch.PATHS or any(
        path in file.read_text() for file in Path(*_torch.__path__).glob("*.py")
    )
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    child = context.Process(target=work_without, args=(path, *_torch.__path__))
    child.start()
    child.join()
    assert child.exitcode == 0
