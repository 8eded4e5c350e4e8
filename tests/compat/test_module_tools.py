"""What edits, hooks or copies a model."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from twins import Fused, assert_same, images, ran_on_kernels, step, twins

import bnext


def sequence(layer):
    return nn.Sequential(bnext.BatchNormAct(layer, "relu")).double()


@pytest.fixture(params=["torch sync", "timm sync", "timm freeze"])
def replace_layers(request):
    if request.param == "torch sync":
        return nn.SyncBatchNorm.convert_sync_batchnorm
    layers = pytest.importorskip("timm.layers")
    return layers.convert_sync_batchnorm if "sync" in request.param else layers.freeze_batch_norm_2d


@pytest.mark.parametrize("kind", [bnext.BatchNorm2d, bnext.SyncBatchNorm])
def test_converters_and_freezers_keep_the_activation(replace_layers, kind):
    ours, stock = replace_layers(sequence(kind(3))), replace_layers(sequence(nn.BatchNorm2d(3)))
    assert type(ours[0].bn) is type(stock[0].bn)
    x = images()
    assert_same(step(ours, x), step(stock, x))
    assert ours(x).min() == 0


def test_fused_call_to_a_replaced_layer_fails_loudly(replace_layers):
    with pytest.raises(TypeError, match="activation"):
        replace_layers(twins()[0])(images())


def test_pruning(device):
    ours, stock = twins(device)
    for model in (ours, stock):
        prune.l1_unstructured(model.pair.bn, "weight", 0.5)
        prune.l1_unstructured(model.last, "bias", 0.5)
    for _ in range(2):
        x = images(device)
        assert_same(step(ours, x), step(stock, x))
    assert ran_on_kernels(ours(x))


def test_parametrization(device):
    ours, stock = twins(device)
    for model in (ours, stock):
        for layer in (model.pair.bn, model.last):
            parametrize.register_parametrization(layer, "weight", nn.Softplus())
    x = images(device)
    assert_same(step(ours, x), step(stock, x))
    assert ran_on_kernels(ours(x))


@pytest.mark.parametrize("child", ["bn", "act"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_in_a_container_see_stock_values(child, kind):
    x = images()

    def run(model):
        seen = []
        register = getattr(getattr(model.pair, child), f"register_{kind}_hook")
        register(lambda module, *values: seen.append(values))
        step(model, x)
        assert len(seen) == 1
        return seen

    assert_same(*map(run, twins()))


def test_global_hook_sees_stock_values():
    x = images()

    def run(model):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda _, __, y: seen.append(y)):
            model.pair(model.conv(x))
        return seen

    assert_same(*map(run, twins()))


def test_container_runs_any_activation():
    class Doubled(nn.ReLU):
        def forward(self, x):
            return 2 * super().forward(x)

    x = images()
    for act in (nn.Softplus(), Doubled()):
        model = bnext.BatchNormAct(bnext.BatchNorm2d(3), act).double()
        assert_same(model(x, residual=x), act(nn.BatchNorm2d(3).double()(x) + x))


def test_meta_construction(device):
    with torch.device("meta"):
        ours = Fused().double()
        assert ours(torch.empty(2, 3, 4, 4, dtype=torch.float64)).shape == (2, 4, 4, 4)
    _, stock = twins(device)
    ours.to_empty(device=device).load_state_dict(stock.state_dict())
    x = images(device)
    assert_same(step(ours, x), step(stock, x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_is_independent(device, clone):
    ours, stock = twins(device)
    x = images(device)
    assert_same(step(clone(ours), x), step(stock, x))
    assert ours.last.num_batches_tracked == 0


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("counter", ["cast by type()", "on the CPU"])
def test_a_counter_that_the_kernels_cannot_write(device, counter, compiled):
    ours, stock = twins(device, momentum=None)
    for model in (ours, stock):
        if counter == "on the CPU":
            model.last.num_batches_tracked = torch.tensor(2, dtype=torch.int32)
        else:
            model.type(torch.float64)
    run = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    for _ in range(2):
        x = images(device)
        assert_same(step(ours, x, run=run), step(stock, x))


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_an_old_backward_hook_sees_stocks_gradients(device):
    ours, stock = twins(device)
    for model in (ours, stock):
        model.plain.register_backward_hook(lambda _, grads, __: (2 * grads[0], grads[1], -grads[2]))
    x = images(device)
    assert_same(step(ours, x), step(stock, x))


def test_a_container_takes_only_a_module_or_a_name():
    with pytest.raises(TypeError, match="expected a module or a name"):
        bnext.BatchNormAct(bnext.BatchNorm2d(3), ("leaky_relu", 0.2))
