"""To everything but the clock, a converted model is the stock one."""

import copy
import functools
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from comparison import assert_same, fusions, images, kernel_calls, pair, residual_block, unit
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

import bnext

layers = pytest.importorskip("timm.layers")

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

FUSED = ["relu", "relu", "", "add + relu", "relu"]


def network():
    return nn.Sequential(unit(nn.ReLU()), residual_block(True), layers.BatchNormAct2d(4))


def test_classes_and_attributes():
    stock, converted = pair(network())
    for ours, theirs in zip(converted.modules(), stock.modules(), strict=True):
        assert type(ours) is type(theirs)
        assert list(vars(ours)) == list(vars(theirs)) and dir(ours) == dir(theirs)
        for describe in (inspect.signature, inspect.getfullargspec):
            assert describe(ours.forward) == describe(theirs.forward)
    assert fusions(converted, images()) == FUSED


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_pickle_is_the_stock_model(weights_only):
    stock, converted = pair(network())
    torch.save(converted, file := io.BytesIO())
    assert b"bnext" not in file.getvalue()
    with torch.serialization.safe_globals([type(module) for module in stock.modules()]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)
    assert fusions(loaded, images()) == []
    assert fusions(bnext.convert(loaded), images()) == FUSED
    assert_same(loaded, stock, images())


class Keeper(nn.Sequential):
    """It pickles its very dictionary, where Module pickles a copy."""

    def __getstate__(self):
        return self.__dict__


class Switchable(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm2d(4)

    def forward(self, x):
        return self.bn(x).relu()

    def other(self, x):
        return self.bn(x).tanh()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_stored_method_follows_the_copy(clone):
    stock, converted = pair(Keeper(nn.BatchNorm2d(4), nn.ReLU()))
    converted.stored = converted.forward
    assert b"bnext" not in pickle.dumps(converted)
    copied = clone(converted)
    converted[0].weight.data.zero_()
    x = images()
    torch.testing.assert_close(copied.stored(x), stock(x))


def test_another_method_in_the_place_of_forward_is_kept():
    """Ultralytics switches to its inference path in this way."""
    stock, converted = pair(Switchable())
    for model in (stock, converted):
        model.forward = model.other
    assert_same(copy.deepcopy(converted), stock, images())


def replica(module):
    copied = module._replicate_for_data_parallel()
    copied._parameters = dict(module._parameters)
    return copied


def with_attributes(attributes):
    """As meta-learning libraries clone a module."""

    def clone(module):
        copied = object.__new__(type(module))
        copied.__dict__.update(attributes(vars(module)))
        return copied

    return clone


COPIES = {
    "deep": (copy.deepcopy, ["relu"]),
    "replica": (replica, ["relu"]),
    "shallow": (copy.copy, []),
    "vars": (with_attributes(lambda state: state), []),
    "vars.copy": (with_attributes(lambda state: state.copy()), []),
    "vars.items": (with_attributes(lambda state: state.items()), []),
    "deep vars": (with_attributes(copy.deepcopy), []),
}


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_uses_its_own_tensors(kind):
    clone, fused = COPIES[kind]
    copies = [clone(model) for model in pair(layers.BatchNormAct2d(4))]
    for copied in copies:
        copied._parameters = {"weight": torch.full((4,), 3.0).double(), "bias": None}
        copied.training = False
    x = images()
    with kernel_calls() as calls:
        torch.testing.assert_close(copies[1](x), copies[0](x))
    assert [what for what, _, _ in calls] == fused


def test_a_deep_copy_of_a_parametrized_layer():
    stock, converted = pair(unit(nn.ReLU()))
    for model in (stock, converted):
        parametrize.register_parametrization(model[1], "weight", nn.Tanh())
    copied = copy.deepcopy(converted)
    converted[1].bias.data.zero_()
    assert fusions(copied, images()) == ["relu"]
    assert_same(copied, stock, images())


@pytest.mark.parametrize("folded", [False, True])
def test_a_deleted_model_is_freed_at_once(folded):
    _, converted = pair(network())
    gc.disable()
    try:
        converted = bnext.fold(converted, images()) if folded else converted
        converted(images()).sum().backward()
        parts = [weakref.ref(each) for each in (*converted.modules(), *converted.parameters())]
        del converted
        assert not any(part() is not None for part in parts)
    finally:
        gc.enable()


def test_a_method_outlives_its_model():
    stock, converted = pair(residual_block())
    forward, x = converted.eval().forward, images()
    del converted
    torch.testing.assert_close(forward(x), stock.eval()(x))


def test_a_wrapper_of_forward_runs_and_still_fuses():
    stock, converted = pair(network())
    for model in (stock, converted):
        forward = model[1].forward
        model[1].forward = functools.wraps(forward)(lambda x, forward=forward: forward(x) + 1)
    with kernel_calls() as calls:
        assert_same(converted, stock, images())
    assert [what for what, _, _ in calls] == FUSED


@pytest.mark.parametrize("training", [True, False])
def test_tracers_record_the_same(training):
    twins = [model.train(training) for model in pair(network())]
    x = images()
    records = {
        "export": lambda model: torch.export.export(model, (x,)).graph_module.code,
        "strict": lambda model: torch.export.export(model, (x,), strict=True).graph_module.code,
        "script": lambda model: str(torch.jit.script(model).inlined_graph),
        "trace": lambda model: [
            node.kind()
            for node in torch.jit.trace(model, x, check_trace=False).inlined_graph.nodes()
        ],
    }
    for name, record in records.items():
        assert record(twins[1]) == record(twins[0]), name


def test_the_fx_fuser_folds_it():
    from torch.fx.experimental.optimization import fuse

    stock, converted = (model.eval() for model in pair(residual_block(True)))
    fused = fuse(converted)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fused.modules())
    x = images()
    torch.testing.assert_close(fused(x), stock(x))


def test_an_fx_graph_can_be_converted():
    stock, converted = pair(torch.fx.symbolic_trace(unit(nn.ReLU())))
    assert fusions(converted, images()) == [""]
    assert_same(converted, stock, images())


def test_a_function_mode_sees_the_stock_calls():
    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    (stock, converted), x, seen = pair(network()), images(), []
    with Recorder():
        stock(x), converted(x)
    assert F.batch_norm in seen and seen[: len(seen) // 2] == seen[len(seen) // 2 :]
    with torch.device("cpu"):
        assert fusions(converted, x) == FUSED


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "place",
    [(F, "relu"), (torch, "relu_"), (F, "batch_norm"), (torch, "batch_norm")]
    + [(torch.Tensor, "__iadd__")]
    + [(cls, "forward") for cls in (nn.BatchNorm2d, nn.modules.batchnorm._BatchNorm, nn.ReLU)],
    ids=lambda place: f"{place[0].__name__}.{place[1]}",
)
def test_a_patched_function_takes_effect(place, when, monkeypatch):
    stock, converted = pair(network())
    original = getattr(*place)
    monkeypatch.setattr(*place, functools.wraps(original)(lambda *a, **k: original(*a, **k) * 0.5))
    converted = bnext.convert(copy.deepcopy(stock)) if when == "before" else converted
    assert_same(converted, stock, images())


@pytest.mark.parametrize("how", ["script", "trace", "load"])
def test_a_torchscript_child_after_a_layer(how):
    child = torch.jit.script(nn.ReLU()) if how == "script" else torch.jit.trace(nn.ReLU(), images())
    if how == "load":
        torch.jit.save(child, file := io.BytesIO())
        child = torch.jit.load(io.BytesIO(file.getvalue()))
    stock, converted = pair(unit(child))
    assert_same(converted, stock, images())
    assert bnext.explain(converted, images()).rows[0].kernel == "bnext"


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_synchronised_layer_keeps_its_rank(rank):
    ranks = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
    stock, converted = pair(ranks[rank - 1](4), sync=True)
    converted = pickle.loads(pickle.dumps(converted))
    assert [isinstance(converted, cls) for cls in ranks] == [isinstance(stock, c) for c in ranks]
    assert bnext.explain(converted).rows[0].kernel == "bnext sync"
    assert_same(converted, stock, images(3, 4, *[2] * rank))
    assert not isinstance(bnext.convert(nn.SyncBatchNorm(4), sync=True), ranks)


def test_an_initialiser_that_goes_by_class_names():
    def initialise(module):
        if "BatchNorm" in type(module).__name__:
            nn.init.constant_(module.weight, 2.0)
            module.bias.data.fill_(3.0)

    model = bnext.BatchNormAct(bnext.BatchNorm2d(4), "relu").apply(initialise)
    assert model.bn.weight.tolist() == [2.0] * 4 and model.bn.bias.tolist() == [3.0] * 4
    assert list(dict(model.named_parameters())) == ["bn.weight", "bn.bias"]
