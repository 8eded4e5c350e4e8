"""A batch norm, its activation and a max-pool, against the same layer followed by torch's pool."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from backends import BACKENDS, Backend, without_kernels
from oracle import TOLERANCES
from torch import nn
from torch.utils.checkpoint import checkpoint

import bnext
from bnext import _native, pools
from bnext.call import Call, Fusion

LAYOUTS = (torch.contiguous_format, torch.channels_last)
POOLS = [
    nn.MaxPool2d(size, 2, padding, ceil_mode=ceil_mode)
    for size, padding in ((2, 0), (3, 0), (3, 1))
    for ceil_mode in (False, True)
]
ACTIVATIONS = [nn.ReLU(), nn.Identity(), nn.ReLU6(), nn.LeakyReLU(0.1), nn.LeakyReLU(-1.0)]
# Whole and partial vectors and packs, along the channels and along a row.
SHAPES = [(2, 3, 7, 9), (1, 40, 4, 6), (2, 2, 3, 70), (1, 2, 4, 64), (3, 19, 3, 3), (1, 3, 5, 33)]


@pytest.fixture(
    params=[each for each in BACKENDS if each.id.startswith("cpu") or "auto" in each.id]
)
def backend(request):
    """The pool's kernels have no plan to force."""
    kind, variant = request.param
    native = request.getfixturevalue("emulator") if kind == "emulated" else _native.kernels
    with Backend(kind, variant, native).selected() as selected:
        yield selected


@pytest.fixture
def fused():
    """The layers that have run with a pool fused."""
    layers = []
    pools.observers.append(layers.append)
    yield layers
    pools.observers.pop()


def layer(channels, dtype=torch.float64, device="cpu"):
    """Its weights have both signs, and one is zero."""
    bn = bnext.BatchNorm2d(channels, dtype=dtype, device=device)
    with torch.no_grad():
        bn.weight.normal_(0, 3)[1::7] = 0
        bn.bias.normal_(1, 2)
    return bn


def step(model, function, x, grad=None):
    x = x.clone().requires_grad_()
    y = function(x)
    if grad is None:  # small integers, whose sums no dtype rounds
        grad = (torch.arange(y.numel(), device=y.device) % 7 - 3).to(y.dtype).view(y.shape)
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], grad), *model.buffers()]


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert [each.stride() for each in actual[:2]] == [each.stride() for each in expected[:2]]


def compare(bn, act, pool, x):
    twin = copy.deepcopy(bn)
    actual = step(bn, bnext.BatchNormActPool(bn, act, pool), x)
    expected = step(twin, lambda x: pool(twin(x, act)), x)
    return actual, expected


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=["planar", "channels_last"])
def test_results_have_the_bits_of_the_unfused_ones(backend, dtype, layout, fused):
    """In eval mode, where no sum can round differently. x has many ties, and gains more."""
    cases = list(itertools.product(POOLS, SHAPES))
    for (pool, shape), act in zip(cases, itertools.cycle(ACTIVATIONS)):
        bn = layer(shape[1], dtype, backend.device).eval()
        bn.running_var.fill_(1e4 if shape[0] == 1 else 1)  # so that rounding makes ties
        x = torch.randn(shape).mul(4).round().div(4).to(backend.device, dtype, memory_format=layout)
        assert_same(*compare(bn, act, pool, x))
    assert len(fused) == len(cases)


@pytest.mark.parametrize("layout", LAYOUTS, ids=["planar", "channels_last"])
def test_nan_and_infinity_follow_stock(backend, layout):
    for pool, act in zip(POOLS, itertools.cycle(ACTIVATIONS[1::-1] + ACTIVATIONS[3:4])):
        bn = bnext.BatchNorm2d(8, device=backend.device).eval()
        values = torch.tensor([-torch.inf] * 12 + [torch.nan, torch.inf, 0.0, 1.0])
        x = values[torch.randint(16, (2, 8, 5, 6))].to(backend.device, memory_format=layout)
        assert_same(*compare(bn, act, pool, x))


@pytest.mark.parametrize("layout", LAYOUTS, ids=["planar", "channels_last"])
def test_training_equals_stock(backend, layout, fused):
    for pool, act in zip(POOLS[::2], ACTIVATIONS, strict=False):
        block = bnext.BatchNormActPool(layer(5, device=backend.device), act, pool)
        stock = bnext.revert(copy.deepcopy(block))
        assert type(stock) is nn.Sequential and type(stock[0]) is nn.BatchNorm2d
        x = torch.randn(3, 5, 8, 7).to(backend.device, torch.float64, memory_format=layout)
        assert_same(step(block, block, x), step(stock, stock, x), 1e-10)
    assert len(fused) == 3


@pytest.mark.parametrize("layout", LAYOUTS, ids=["planar", "channels_last"])
def test_threads_change_no_bit(layout):
    x = torch.randn(3, 20, 45, 47).to(memory_format=layout)
    block = bnext.BatchNormActPool(layer(20, torch.float32), "relu", POOLS[4])
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(step(block, block, x)[:4])
    finally:
        torch.set_num_threads(before)
    assert_same(*results)


def test_backward_keeps_x_and_a_byte_per_window():
    x, kept = torch.randn(2, 4, 8, 8, requires_grad=True), []
    block = bnext.BatchNormActPool(bnext.BatchNorm2d(4), "relu", nn.MaxPool2d(2))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.nbytes) or t, lambda t: t
    ):
        y = block(x)
    assert kept == [x.nbytes, block.weight.nbytes, y.numel()]
    with torch.no_grad():
        assert torch.equal(block(x), y)
    grad = torch.randn_like(y)
    given = grad.clone()
    y.backward(grad)
    assert torch.equal(grad, given)


@pytest.mark.parametrize(
    ("act", "pool", "shape"),
    [
        (nn.SiLU(), nn.MaxPool2d(2), (2, 4, 6, 6)),
        (nn.Softplus(), nn.MaxPool2d(2), (2, 4, 6, 6)),
        (nn.ReLU(), nn.AvgPool2d(2), (2, 4, 6, 6)),
        (nn.ReLU(), nn.MaxPool2d(3), (2, 4, 6, 6)),
        (nn.ReLU(), nn.MaxPool2d(2, padding=1), (2, 4, 6, 6)),
        (nn.ReLU(), nn.MaxPool2d(2, dilation=2), (2, 4, 6, 6)),
        (nn.ReLU(), nn.MaxPool2d((2, 3), 2), (2, 4, 6, 6)),
        (nn.ReLU(), nn.MaxPool2d(2), (2, 1, 6, 6)),
        (nn.ReLU(), nn.MaxPool2d(2), (0, 4, 6, 6)),
    ],
    ids=str,
)
def test_other_cases_run_unfused(act, pool, shape, fused):
    block = bnext.BatchNormActPool(layer(shape[1]), act, pool)
    twin, x = copy.deepcopy(block.bn), torch.randn(shape, dtype=torch.float64)
    assert_same(step(block, block, x), step(twin, lambda x: pool(act(twin(x))), x), 1e-10)
    assert not fused


def test_bad_input_is_explained():
    block = bnext.BatchNormActPool(bnext.BatchNorm2d(4), "relu", nn.MaxPool2d(2))
    with pytest.raises(RuntimeError, match="one value per channel"):
        block(torch.randn(2, 5, 4, 4))
    with pytest.raises(NotImplementedError, match="int64"):
        block(torch.ones(2, 4, 4, 4, dtype=torch.int64))
    assert block.bn.num_batches_tracked == 0
    with pytest.raises(RuntimeError, match="too small"):
        block(torch.randn(2, 4, 1, 4))
    with pytest.raises(TypeError, match="pool is 2"):
        bnext.BatchNormActPool(block.bn, "relu", 2)


def test_the_entry_points_refuse_what_does_not_fit():
    kernels, x, y = _native.kernels, torch.randn(2, 4, 6, 6), torch.empty(2, 4, 3, 3)
    call, taps = Call(x, batch_stats=True, eps=1e-5), torch.empty_like(y, dtype=torch.uint8)
    good = [call, kernels.statistics(call), 2, 0, y, taps]
    kernels.pool(*good)
    for place, bad in (
        (0, call._replace(x=x[:, :, :4].contiguous())),
        (0, call._replace(x=x.transpose(2, 3))),
        (0, call._replace(residual=x)),
        (0, call._replace(fusion=Fusion("silu", 1.0))),
        (1, good[1][:, :3].contiguous()),
        (1, None),
        (2, 4),
        (3, 1),
        (4, y[:1]),
        (4, y.double()),
        (4, y.contiguous(memory_format=torch.channels_last)),
        (4, None),
        (5, taps[..., :2].contiguous()),
        (5, y),
    ):
        with pytest.raises(_native.Refused):
            kernels.pool(*good[:place], bad, *good[place + 1 :])
    for arguments in ((y, None, 2, 0, x), (y, taps, 2, 0, x[:1]), (y, taps, 2, 0, None)):
        with pytest.raises(_native.Refused):
            kernels.unpool(*arguments)
    with pytest.raises(_native.Refused):
        kernels.copy(x, y)


@pytest.mark.parametrize("layout", LAYOUTS, ids=["planar", "channels_last"])
@pytest.mark.parametrize("pool", [POOLS[1], POOLS[5]], ids=["2x2", "3x3"])
def test_second_derivatives_and_batched_gradients(pool, layout, fused):
    block = bnext.BatchNormActPool(bnext.BatchNorm2d(2), nn.LeakyReLU(0.3), pool).double()

    def function(x, weight):
        return torch.func.functional_call(block, {"bn.weight": weight}, (x,))

    x = torch.randn(2, 2, 3, 4, dtype=torch.float64).to(memory_format=layout).requires_grad_()
    inputs = x, torch.tensor([1.5, -0.5], dtype=torch.float64, requires_grad=True)
    checks = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(function, inputs, **checks)
    loss = function(*inputs).sin().sum()
    visible = torch.autograd.grad(loss, inputs, create_graph=True)
    torch.testing.assert_close(visible, torch.autograd.grad(loss, inputs))
    assert fused


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(5))
        self.a, self.b, self.c, self.d, self.e = (nn.BatchNorm2d(4) for _ in range(5))

    def forward(self, x):
        x = self.pool(self.stem(x))
        x = F.max_pool2d(F.leaky_relu(self.a(self.convs[0](x)), 0.2), (2, 2), ceil_mode=True)
        x = F.relu(F.max_pool2d(self.b(self.convs[1](x)), 2))
        x = self.pool(F.relu(self.c(self.convs[2](x)) + x))
        x = self.pool(F.relu(self.d(self.convs[3](x))).tanh())
        skip = F.relu(self.e(self.convs[4](x)))
        return self.pool(skip) + skip.mean()


def nets(**options):
    stock = Net().double()
    x = torch.randn(3, 4, 50, 50, dtype=torch.float64)
    return stock, bnext.convert(copy.deepcopy(stock), **options), x


@pytest.mark.parametrize("save_memory", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_convert_finds_pools(save_memory, training, fused):
    stock, ours, x = nets(save_memory=save_memory)
    assert_same(step(ours, ours.train(training), x), step(stock, stock.train(training), x), 1e-9)
    assert fused == [ours.stem[1], ours.a, ours.b]
    assert [row.fused_with for row in bnext.explain(ours, x).rows] == [
        *("relu + max_pool", "leaky_relu + max_pool", "max_pool"),
        *("add + relu", "relu", "relu"),
    ]


def test_a_pool_that_is_watched_or_patched_runs_by_itself(fused, monkeypatch):
    _, ours, x = nets()
    seen = []
    with ours.pool.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape)):
        ours(x)
    assert seen[0] == x.shape and fused == [ours.a, ours.b]
    pool = F.max_pool2d
    monkeypatch.setattr(F, "max_pool2d", lambda *args, **kwargs: pool(*args, **kwargs))
    ours(x)
    assert len(fused) == 2


def test_other_features_give_stocks_results():
    stock, ours, x = nets()
    expected = step(stock, stock, x)[: -len(list(stock.buffers()))]
    synchronised = bnext.convert(copy.deepcopy(stock), sync=True)
    assert_same(step(synchronised, synchronised, x)[: len(expected)], expected, 1e-9)
    for function in (
        lambda x: checkpoint(ours, x, use_reentrant=False),
        torch.jit.script(ours),
        torch.fx.symbolic_trace(ours),
    ):
        assert_same(step(ours, function, x)[: len(expected)], expected, 1e-9)
    with without_kernels():
        assert_same(step(ours, ours, x)[: len(expected)], expected, 1e-9)
    ours.load_state_dict(stock.state_dict())
    torch.testing.assert_close(bnext.fold(ours, x)(x), stock.eval()(x))


def test_tracers_and_transforms_see_torchs_pool():
    def operators(model):
        return [node.target for node in torch.export.export(model, (x,)).graph.nodes][-3:]

    x = torch.randn(2, 4, 6, 6, dtype=torch.float64)
    block = bnext.BatchNormActPool(layer(4), "relu", nn.MaxPool2d(2)).eval()
    stock = bnext.revert(copy.deepcopy(block))
    converted = bnext.convert(copy.deepcopy(stock))
    expected = step(stock, stock, x)
    for model in (block, converted):
        assert operators(model) == operators(stock)
        for function in (
            torch.compile(model, backend="aot_eager", fullgraph=True),
            torch.jit.script(model),
            torch.jit.trace(model, x),
            torch.fx.symbolic_trace(model),
            lambda x, model=model: torch.func.vmap(model)(x[None])[0],
        ):
            assert_same(step(model, function, x), expected, 1e-10)
    network = nn.Sequential(nn.Conv2d(4, 4, 1), block).double().eval()
    folded = bnext.fold(network, x)
    assert not any(isinstance(each, nn.BatchNorm2d) for each in folded.modules())
    torch.testing.assert_close(folded(x), network(x))
