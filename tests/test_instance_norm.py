"""Instance norm, against torch's in float64."""

import copy
import io
import pickle

import pytest
import torch
from backends import without_kernels
from oracle import TOLERANCES
from torch import nn

import bnext
from bnext import _native

SHAPES = {1: (3, 4, 37), 2: (3, 4, 5, 7), 3: (2, 4, 3, 4, 5)}


def pair(rank=2, channels=4, **options):
    stock = getattr(nn, f"InstanceNorm{rank}d")(channels, dtype=torch.float64, **options)
    for tensor in stock.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand(channels).add(0.5).bfloat16())
    ours = getattr(bnext, f"InstanceNorm{rank}d")(channels, dtype=torch.float64, **options)
    ours.load_state_dict(stock.state_dict())
    return stock, ours


def randn(*shape):
    """Values that every dtype holds exactly."""
    return torch.randn(shape).half().bfloat16().double()


def step(module, function, *tensors):
    """The output, every gradient and the state. The last tensor is the output's gradient."""
    *inputs, grad = [each.clone() for each in tensors]
    y = function(*[each.requires_grad_() for each in inputs])
    grads = torch.autograd.grad(y, [*inputs, *module.parameters()], grad)
    return [y, *grads, *module.buffers()]


def assert_close(actual, expected, dtype=torch.float64):
    for ours, stock in zip(actual, expected, strict=True):
        allowed = TOLERANCES[dtype] * max(1, stock.abs().max().item())
        torch.testing.assert_close(ours.to(stock), stock, rtol=0, atol=allowed)


@pytest.fixture
def forwards(monkeypatch):
    """What each forward kernel fused."""
    calls, forward = [], _native.kernels.forward

    def spy(call, *rest):
        calls.append((call.fusion.activation, call.residual is not None))
        return forward(call, *rest)

    monkeypatch.setattr(_native.kernels, "forward", spy)
    return calls


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_a_fused_channels_last_call_equals_stock(backend, dtype):
    stock, ours = pair(channels=16, affine=True, track_running_stats=True)
    ours.to(backend.device, dtype)
    tensors = [randn(2, 16, 23, 25).to(memory_format=torch.channels_last) for _ in range(3)]
    expected = step(stock, lambda x, r: nn.functional.silu(stock(x) + r), *tensors)
    actual = step(
        ours, lambda x, r: ours(x, "silu", r), *[t.to(backend.device, dtype) for t in tensors]
    )
    assert_close(actual, expected, dtype)
    assert [each.stride() for each in actual[:2]] == [each.stride() for each in expected[:2]]


@pytest.mark.parametrize("rank", SHAPES)
@pytest.mark.parametrize("samples", ["many", "one", "unbatched"])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("mode", ["untracked", "train", "eval", "switched off"])
def test_every_option_equals_stock(rank, samples, affine, mode, forwards):
    shape = {"many": SHAPES[rank], "one": (1, *SHAPES[rank][1:]), "unbatched": SHAPES[rank][1:]}
    stock, ours = pair(rank, affine=affine, track_running_stats=mode != "untracked", momentum=0.3)
    for layer in (stock, ours):
        layer.train(mode == "train")
        layer.track_running_stats &= mode != "switched off"
    tensors = [randn(*shape[samples]) for _ in range(3)]
    assert_close(
        step(ours, lambda x, r: ours(x, "relu", r), *tensors),
        step(stock, lambda x, r: (stock(x) + r).relu(), *tensors),
    )
    assert forwards == [("relu", True)]


def test_one_channel_no_momentum_and_a_residual_that_broadcasts():
    for momentum in (None, 0.5):
        stock, ours = pair(channels=1, affine=True, track_running_stats=True, momentum=momentum)
        tensors = randn(3, 1, 4, 5), randn(5), randn(3, 1, 4, 5)
        assert_close(
            step(ours, lambda x, r, ours=ours: ours(x, "elu", r), *tensors),
            step(stock, lambda x, r, stock=stock: nn.functional.elu(stock(x) + r), *tensors),
        )


@pytest.mark.parametrize("scripted", [False, True])
def test_a_mask_gives_each_sample_the_norm_of_its_valid_part(scripted):
    stock, ours = pair(1, affine=True, track_running_stats=True)
    ours = torch.jit.script(ours) if scripted else ours
    x, lengths = randn(3, 4, 9), torch.tensor([9, 2, 5])
    mask = torch.arange(9) < lengths[:, None]
    y = ours(x.masked_fill(~mask[:, None], torch.nan), "sigmoid", None, mask)
    twins = [copy.deepcopy(stock) for _ in lengths]
    for i, length in enumerate(lengths):
        assert_close([y[i, :, :length]], [twins[i](x[i, :, :length]).sigmoid()])
        assert not y[i, :, length:].any()
    assert_close([ours.running_var], [sum(twin.running_var for twin in twins) / 3])
    assert_close([ours(x[2], "sigmoid", None, mask[2])], [y[2]])


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_second_derivatives_and_transforms(activation):
    _, ours = pair(1, 2, affine=True)

    def function(x, weight, bias, residual):
        state = {"weight": weight, "bias": bias}
        return torch.func.functional_call(ours, state, (x, activation, residual))

    shapes = (2, 2, 4), (2,), (2,), (2, 2, 4)
    inputs = [randn(*shape).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)

    def loss(x):
        return function(x, *inputs[1:]).sin().sum()

    assert_close(
        [torch.func.jacfwd(torch.func.jacfwd(loss))(inputs[0])],
        [torch.autograd.functional.hessian(loss, inputs[0])],
    )


def test_a_refused_call_changes_nothing():
    _, ours = pair(affine=True, track_running_stats=True)
    before, x = copy.deepcopy(ours.state_dict()), randn(3, 4, 5, 5)
    for error, message, arguments in (
        (ValueError, "3D or 4D", (randn(3, 4),)),
        (ValueError, "num_features", (randn(3, 5, 2, 2),)),
        (ValueError, "spatial element", (randn(3, 4, 1, 1),)),
        (ValueError, "activation", (x, "softmax")),
        (RuntimeError, "residual has shape", (x, None, randn(2))),
        (TypeError, "residual is a float", (x, None, 1.0)),
        (RuntimeError, "mask has shape", (x, None, None, torch.ones(3, 5, dtype=torch.bool))),
    ):
        with pytest.raises(error, match=message):
            ours(*arguments)
    assert ours(x[:0]).shape == (0, 4, 5, 5)
    torch.testing.assert_close(ours.state_dict(), before, rtol=0, atol=0)


def test_what_the_kernels_refuse_but_stock_takes():
    x = randn(3, 4, 5, 5)
    stock, ours = pair(eps=0.0)
    assert_close([ours(x, "relu")], [stock(x).relu()])
    stock, ours = pair(channels=7)
    with pytest.warns(UserWarning, match="num_features"):
        assert_close([ours(x)], [nn.functional.instance_norm(x)])
    stock, ours = pair()
    with without_kernels():
        assert_close([ours(x, "relu")], [stock(x).relu()])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4, affine=True), nn.LeakyReLU(inplace=True)
        )
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.norm = nn.InstanceNorm2d(4, track_running_stats=True)

    def forward(self, x):
        return torch.relu(x + self.norm(self.conv(self.first(x))))


def blocks(**options):
    stock = nn.Sequential(Block(), Block()).double()
    return stock, bnext.convert(copy.deepcopy(stock), **options)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_convert_fuses_and_keeps_classes_and_layouts(layout, training, forwards):
    stock, ours = (model.train(training) for model in blocks())
    tensors = [randn(3, 4, 5, 5).to(memory_format=layout) for _ in range(2)]
    actual, expected = step(ours, ours, *tensors), step(stock, stock, *tensors)
    assert_close(actual, expected)
    assert actual[0].stride() == expected[0].stride()
    # `x + y` takes the layout of x, and y is contiguous.
    last = ("relu", True) if layout == torch.contiguous_format else ("identity", False)
    assert forwards == [("leaky_relu", False), last] * 2
    assert type(ours[0].norm) is nn.InstanceNorm2d
    assert b"bnext" not in pickle.dumps(ours)


def test_a_subclass_keeps_its_own_arithmetic():
    class Doubled(nn.InstanceNorm2d):
        def _apply_instance_norm(self, input):
            return 2 * super()._apply_instance_norm(input)

    x = randn(3, 4, 5, 5)
    assert_close([bnext.convert(Doubled(4))(x)], [Doubled(4)(x)])


def test_the_model_tools():
    stock, ours = blocks()
    x = randn(3, 4, 5, 5)
    explanation = bnext.explain(ours, x)
    assert [row.fused_with for row in explanation.rows] == ["leaky_relu", "add + relu"] * 2
    assert "4 norms: 4 on bnext's kernels, 4 fused" in explanation
    assert_close([bnext.fold(ours, x)(x)], [stock.eval()(x)])
    assert type(bnext.revert(bnext.InstanceNorm2d(4))) is nn.InstanceNorm2d


def test_save_memory_drops_outputs_and_keeps_the_bits(monkeypatch):
    rebuilt, apply = [], _native.kernels.apply
    monkeypatch.setattr(_native.kernels, "apply", lambda *a: rebuilt.append(1) or apply(*a))
    stock, saving = blocks(save_memory=True)
    tensors = randn(3, 4, 5, 5), randn(3, 4, 5, 5)
    expected = step(stock, bnext.convert(stock), *tensors)
    torch.testing.assert_close(step(saving, saving, *tensors), expected, rtol=0, atol=0)
    assert len(rebuilt) >= 3


def test_the_output_is_no_view():
    with torch.no_grad():
        y = pair()[1](randn(3, 4, 5, 5), "relu")
    y += randn(5).requires_grad_()
    assert y.requires_grad and y._base is None


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_tracers_record_stocks_operator():
    def operators(model):
        return [node.target for node in torch.export.export(model, (x,)).graph.nodes]

    x = randn(3, 4, 5, 5)
    stock, converted = blocks()
    assert operators(converted) == operators(stock)
    assert_close([torch.compile(converted, backend="aot_eager", fullgraph=True)(x)], [stock(x)])
    assert_close([torch.jit.script(converted)(x)], [stock(x)])

    stock, ours = pair(affine=True)
    stock, ours = nn.Sequential(stock, nn.ReLU()), bnext.BatchNormAct(ours, "relu")
    assert operators(ours)[3:] == operators(stock)[3:]
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(ours), file)
    for model in (
        torch.jit.load(io.BytesIO(file.getvalue())),
        torch.jit.trace(ours, x),
        torch.fx.symbolic_trace(nn.Sequential(ours)),
        torch.compile(ours, backend="aot_eager", fullgraph=True),
        pickle.loads(pickle.dumps(ours)),
    ):
        assert_close([model(x)], [stock(x)])
