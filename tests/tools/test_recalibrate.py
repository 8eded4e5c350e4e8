import copy

import pytest
import torch
import torch.distributed as dist
from comparison import assert_same, images, pair, randomized, residual_block, unit
from ranks import Ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import bnext


def network():
    return randomized(nn.Sequential(nn.Dropout(), unit(nn.ReLU()), unit(nn.SiLU())))


def drifting(*sizes, device="cpu"):
    """Batches whose means differ, so that most of the variance is between them."""
    return [images(size, 4, 3, 3, device=device) + 5 * index for index, size in enumerate(sizes)]


def assert_population(layer, values, **tolerance):
    variance, mean = torch.var_mean(values.double().transpose(0, 1).flatten(1), 1)
    actual = layer.running_mean.double(), layer.running_var.double()
    torch.testing.assert_close(actual, (mean, variance), **tolerance)


@torch.no_grad()
def assert_recalibrated(model, batches):
    """Against stock layers that see each batch as they would in training."""
    first, second = bnext.revert(copy.deepcopy(model)).train()[1:]
    assert_population(model[1][1], torch.cat([first[0](x) for x in batches]))
    assert_population(model[2][1], torch.cat([second[0](first(x)) for x in batches]))


def snapshot(model):
    modules = [
        (m.training, getattr(m, "momentum", 0), len(m._forward_pre_hooks)) for m in model.modules()
    ]
    return modules, [id(buffer) for buffer in model.buffers()]


@pytest.mark.parametrize("prepare", [lambda model: model, bnext.convert], ids=["stock", "bnext"])
def test_population_statistics(prepare, device):
    model, batches = prepare(network().to(device)), drifting(5, 1, 0, 8)
    model[2].eval()
    model[1][1].momentum = None
    before = snapshot(model)
    assert bnext.recalibrate(model, iter(batches)) is model
    assert snapshot(model) == before
    assert_recalibrated(model, [x.to(device) for x in batches])
    assert model[1][1].num_batches_tracked == 4


def test_a_loader_whose_last_batch_has_one_value(capsys):
    x = images(9, 4)
    model = randomized(nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4)))
    bnext.recalibrate(model, DataLoader(TensorDataset(x, torch.arange(9)), 4))
    assert_population(model[0], x)
    assert "3/3" in capsys.readouterr().err


def test_keyword_batches_and_masks():
    x, mask = images(6, 4, 7), torch.rand(6, 7) < 0.6
    x.transpose(1, 2)[~mask] = torch.nan
    batches = [{"input": a, "mask": b} for a, b in zip(x.split(2), mask.split(2), strict=True)]
    layer = bnext.recalibrate(bnext.BatchNorm1d(4).double(), batches)
    assert_population(layer, x.transpose(1, 2)[mask])


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1e5), (torch.bfloat16, 50)])
def test_accuracy_does_not_depend_on_the_dtype_or_the_mean(dtype, mean):
    x = (torch.randn(400, 4, 8, 8) + mean).to(dtype)
    layer = bnext.recalibrate(bnext.BatchNorm2d(4), x.split(2))
    assert_population(layer, x, rtol=1e-6, atol=0)


class ChannelsAtTheEnd(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Frozen(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


def test_subclasses():
    x, model = images(6, 4, 4), nn.Sequential(ChannelsAtTheEnd(4), Frozen(4)).double()
    with pytest.warns(UserWarning, match="1: statistics kept"):
        bnext.recalibrate(model, x.split(2))
    assert_population(model[0], x.transpose(1, 2))
    assert model[1].running_var.eq(1).all()


class Recasting(nn.Sequential):
    def train(self, mode=True):
        return super().train(mode).to(torch.float32 if mode else torch.float64)


class Switching(nn.Sequential):
    """Has a second pair of statistics for eval mode."""

    def train(self, mode=True):
        if mode != self.training:
            layer, spare = self[0], getattr(self, "spare", (torch.zeros(4), torch.ones(4)))
            self.spare = layer.running_mean, layer.running_var
            layer.running_mean, layer.running_var = (each.double() for each in spare)
        return super().train(mode)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [Recasting, Switching])
def test_a_change_of_mode_that_rebinds_the_buffers(kind, training):
    model, x = kind(nn.BatchNorm2d(4)).double().train(training), images() + 5
    bnext.recalibrate(model, [x])
    assert model.training == training
    for mode in training, not training:
        assert_population(model.train(mode)[0], x, rtol=1e-6, atol=0)


def test_what_eval_derives_from_the_statistics_is_renewed():
    class Caching(nn.Sequential):
        def train(self, mode=True):
            self.cache = None if mode else self[0].running_mean.clone()
            return super().train(mode)

    model = bnext.recalibrate(Caching(nn.BatchNorm2d(4)).double().eval(), [x := images()])
    torch.testing.assert_close(model.cache, x.mean((0, 2, 3)))


class Branches(nn.ModuleList):
    def forward(self, x):
        return [layer(x * (index + 1) + index) for index, layer in enumerate(self)]


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, bnext.BatchNorm1d])
@pytest.mark.parametrize("shift", [0, 1, 4])
def test_layers_whose_buffers_share_memory_count_as_one(kind, shift):
    model, x = Branches([kind(4), kind(4)]).double(), images(8, 4)
    mean, variance = torch.zeros(2, 4 + shift, dtype=torch.float64)
    for layer, start in zip(model, (0, shift), strict=True):
        layer.running_mean, layer.running_var = mean[start:][:4], variance[start:][:4]
    bnext.recalibrate(model, x.split(4))
    for channel in range(4 + shift):
        seen = ((x, channel), (2 * x + 1, channel - shift))
        values = torch.cat([each[:, index] for each, index in seen if 0 <= index < 4])
        torch.testing.assert_close((variance[channel], mean[channel]), torch.var_mean(values))


class FreezingTheFirst(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        if mode:
            self[0].eval().requires_grad_(False)


@pytest.mark.parametrize("prepare", [lambda model: model, bnext.convert], ids=["stock", "bnext"])
def test_layers_that_the_model_holds_frozen_stay_so(prepare):
    model, x = prepare(randomized(FreezingTheFirst(unit(), nn.BatchNorm2d(4)))), images()
    model.eval()
    before, state = snapshot(model), copy.deepcopy(model[0].state_dict())
    with pytest.warns(UserWarning, match=r"^0\.1: statistics kept"):
        bnext.recalibrate(model, [x])
    assert snapshot(model) == before and all(p.requires_grad for p in model.parameters())
    torch.testing.assert_close(model[0].state_dict(), state, rtol=0, atol=0)
    assert_population(model[1], model[0](x).detach())
    with pytest.raises(ValueError, match="keeps every batch norm frozen"):
        bnext.recalibrate(FreezingTheFirst(unit()), [x])


def test_the_model_may_read_a_layers_buffers():
    model, x = nn.Sequential(nn.BatchNorm2d(4)).double(), images()
    model.register_forward_hook(lambda m, _, y: y * m[0].running_var.sum())
    assert_population(bnext.recalibrate(model, [x])[0], x)


def test_an_interrupt_inside_a_subclass_leaves_nothing_behind():
    class Interrupted(nn.BatchNorm2d):
        def forward(self, x):
            super().forward(x)
            raise KeyboardInterrupt

    model = Interrupted(4).double()
    before = snapshot(model)
    with pytest.raises(KeyboardInterrupt):
        bnext.recalibrate(model, [images()])
    assert not torch.overrides.has_torch_function((model.running_mean,))
    assert snapshot(model) == before and not model.running_mean.any()


def test_timm_layers_keep_their_dropout_off():
    layers = pytest.importorskip("timm.layers")
    first = layers.BatchNormAct2d(4, drop_layer=nn.Dropout)
    x = images()
    for model in pair(nn.Sequential(first, nn.BatchNorm2d(4))):
        bnext.recalibrate(model, [x])
        expected = torch.batch_norm(x, first.weight, first.bias, None, None, True, 0, 1e-5, False)
        assert_population(model[1], expected.relu())


def test_arrays_are_refused_by_name():
    with pytest.raises(TypeError, match="got a ndarray, expected batches of tensors"):
        bnext.recalibrate(nn.BatchNorm2d(4), [images().numpy()])


def test_a_compiled_model():
    model, batches = network(), drifting(2, 2)
    compiled = torch.compile(model, backend="eager")
    with torch.no_grad():
        compiled.eval()(batches[0])
    bnext.recalibrate(compiled, batches)
    assert_recalibrated(model, batches)


def breaking(error):
    yield images()
    raise error


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        (lambda: [], ValueError, "empty"),
        (lambda: [images(1, 4, 1, 1)], ValueError, "two values"),
        (lambda: images(), TypeError, "split"),
        (lambda: [images(), images(3, 5, 2, 2)], RuntimeError, "channels"),
        (lambda: [images(), images() * torch.inf], ValueError, "1.1 are not finite"),
        (lambda: breaking(OSError("disk")), OSError, "disk"),
        (lambda: breaking(KeyboardInterrupt("stop")), KeyboardInterrupt, "stop"),
    ],
)
def test_a_failure_changes_nothing(batches, error, message):
    model = bnext.convert(network())
    before, state = snapshot(model), copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        bnext.recalibrate(model, batches())
    assert snapshot(model) == before
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    with Ranks(3, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


def assert_equal_across_ranks(model):
    state = torch.cat([buffer.flatten() for buffer in model.buffers()])
    dist.broadcast(first := state.clone(), 0)
    assert torch.equal(state, first)


def synchronised(rank, counts):
    model = bnext.convert(network(), sync=True)
    shares = [drifting(*[index + 1] * count) for index, count in enumerate(counts)]
    bnext.recalibrate(model, shares[rank])
    joined = [torch.cat(step) for step in zip(*shares, strict=False)]
    assert_recalibrated(model, joined + [x for share in shares for x in share[len(joined) :]])
    assert_equal_across_ranks(model)


@pytest.mark.parametrize("counts", [(2, 2, 2), (3, 1, 2), (0, 2, 1)], ids=str)
def test_ranks_with_any_number_of_batches(three, counts):
    three.run(synchronised, counts)


def subgroups(rank):
    groups = [dist.new_group([0, 2]), dist.new_group([1])]
    model = bnext.convert(network(), sync=True, process_group=groups[rank % 2])
    shares = drifting(2, 3, 4)
    bnext.recalibrate(model, [shares[rank]])
    folded = bnext.fold(model, shares[0])
    assert_recalibrated(bnext.revert(model), [torch.cat(shares[rank % 2 :: 2])])
    torch.testing.assert_close(folded(shares[1]), model.eval()(shares[1]))


def data_parallel(rank):
    model, shares = network(), [drifting(2), drifting(3, 2), drifting(1, 1, 1)]
    bnext.recalibrate(DistributedDataParallel(model), shares[rank])
    assert_recalibrated(model, [x for share in shares for x in share])
    assert_equal_across_ranks(model)


def failing_loader(rank):
    model = bnext.convert(network(), sync=True)
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(OSError if rank == 1 else RuntimeError, match=r"disk|another rank"):
        bnext.recalibrate(model, breaking(OSError("disk")) if rank == 1 else drifting(2, 2, 2))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def failing_forward(rank):
    model = network()
    with pytest.raises(RuntimeError, match="channels" if rank == 1 else "another rank"):
        bnext.recalibrate(DistributedDataParallel(model), [images(2, 4 + (rank == 1), 3, 3)])


def converted_training(rank):
    from timm.layers import BatchNormAct2d

    stock, converted = pair(nn.Sequential(residual_block(True), BatchNormAct2d(4)), sync=True)
    x = images(6, 4, 3, 3)
    parallel = DistributedDataParallel(converted)
    parallel(x.split([1, 2, 3])[rank]).sin().sum().mul(3).backward()
    stock(x).sin().sum().backward()
    torch.testing.assert_close(converted.state_dict(), stock.state_dict())
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (converted, stock)))
    assert_same(converted.eval(), stock.eval(), x)


@pytest.mark.parametrize(
    "scenario", [subgroups, data_parallel, failing_loader, failing_forward, converted_training]
)
def test_across_ranks(three, scenario):
    if scenario is converted_training:
        pytest.importorskip("timm")
    three.run(scenario)
