"""A layer's state, output layout and autograd behaviour, beside the stock layer's."""

import copy
from itertools import product

import pytest
import torch
from cases import NATIVE_LAYOUTS, OTHER_LAYOUTS, Case, build, forward, lay_out, run
from oracle import assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint

import bnext

SHAPES = {
    "BatchNorm1d": [(6, 4), (3, 4, 5)],
    "BatchNorm2d": [(3, 4, 5, 2)],
    "BatchNorm3d": [(2, 4, 3, 2, 3)],
}


def pair(device, name="BatchNorm2d", **options):
    """A bnext layer and a stock one, with the same random state."""
    stock = getattr(nn, name)(4, device=device, **options)
    for tensor in stock.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    ours = getattr(bnext, name)(4, device=device, **options)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def batch(device, shape=(3, 4, 5, 2)):
    return (torch.randn(shape, device=device) * 2 + 1).requires_grad_()


def assert_same_state(ours, state):
    torch.testing.assert_close(ours.state_dict(), state, rtol=3e-5, atol=3e-5)


def assert_same_step(ours, stock, x):
    grad = torch.randn_like(x)
    results = []
    for layer in (ours, stock):
        y = layer(x)
        results.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], grad)])
    for actual, reference in zip(*results, strict=True):
        assert_close(actual, reference)
    assert_same_state(ours, stock.state_dict())


def test_calls_reach_the_selected_back_end(backend, monkeypatch):
    """Every other test would also pass on the plain-torch formula."""
    calls = []

    def spy(name):
        function = getattr(backend.native, name)
        monkeypatch.setattr(backend.native, name, lambda *a: calls.append(name) or function(*a))

    spy("forward")
    spy("backward")
    with backend.selected():
        run(build(Case((3, 4, 5), activation="gelu", residual=True, mask="random"), backend.device))
        pair(backend.device)[0](batch(backend.device)).sum().backward()
    assert calls == ["forward", "backward"] * 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"affine": False},
        {"track_running_stats": False},
        {"eps": 0.5},
        *({"momentum": momentum} for momentum in (None, 0.0, 1.0, 1.1, -0.01)),
    ],
    ids=str,
)
def test_training_then_eval_follows_stock(backend, options):
    for name, shapes in SHAPES.items():
        ours, stock = pair(backend.device, name, **options)
        for training, shape in product([True, True, False], shapes):
            x = batch(backend.device, shape)
            assert_same_step(ours.train(training), stock.train(training), x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_statistics_are_updated_without_grad(backend, mode):
    ours, stock = pair(backend.device)
    x = batch(backend.device)
    with mode():
        y = ours(x)
        assert_close(y, stock(x))
    assert not y.requires_grad
    assert_same_state(ours, stock.state_dict())


def test_tracking_switched_off_later(backend):
    ours, stock = pair(backend.device)
    ours.track_running_stats = stock.track_running_stats = False
    for training in (True, False):
        assert_same_step(ours.train(training), stock.train(training), batch(backend.device))
    assert ours.num_batches_tracked == 0


def test_no_bias(backend):
    ours = bnext.BatchNorm2d(4, bias=False, device=backend.device)
    stock = nn.BatchNorm2d(4, device=backend.device)
    stock.bias = None
    assert ours.bias is None
    assert_same_step(ours, stock, batch(backend.device))


@pytest.mark.parametrize("name", SHAPES)
def test_state_dict_is_stocks(name):
    ours, stock = pair("cpu", name)
    assert isinstance(ours, type(stock))
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert ours.state_dict()._metadata == stock.state_dict()._metadata
    ours(batch("cpu", SHAPES[name][0]))
    stock.load_state_dict(ours.state_dict())
    assert_same_state(stock, ours.state_dict())


def test_container_equals_the_two_layers(backend):
    ours, stock = pair(backend.device)
    fused = bnext.BatchNormAct(ours, nn.LeakyReLU(0.2))
    apart = nn.Sequential()
    apart.bn, apart.act = stock, nn.LeakyReLU(0.2)
    assert_same_step(fused, apart, batch(backend.device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_casts_nothing(backend, dtype):
    ours, stock = pair(backend.device)
    x = batch(backend.device).to(dtype)
    with torch.autocast(backend.device, torch.bfloat16):
        y = ours(x)
    assert y.dtype == dtype
    assert_close(y, stock(x.float()))


def strides_that_matter(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
@pytest.mark.parametrize(
    "shape", [(6, 4), (3, 4, 5), (3, 4, 5, 2), (1, 4, 5, 2), (3, 4, 1, 2), (2, 4, 3, 2, 3)], ids=str
)
def test_outputs_are_laid_out_as_stocks(device, shape, training):
    name = f"BatchNorm{max(len(shape) - 2, 1)}d"
    layers = [layer.train(training) for layer in pair(device, name)]
    for layout, grad_layout in product(NATIVE_LAYOUTS + OTHER_LAYOUTS, NATIVE_LAYOUTS):
        x = lay_out(torch.randn(shape, device=device), layout).requires_grad_()
        grad = lay_out(torch.randn(shape, device=device), grad_layout)
        ours, stock = (
            [strides_that_matter(tensor) for tensor in (y, *torch.autograd.grad(y, x, grad))]
            for y in (layer(x) for layer in layers)
        )
        if device == "cuda" and not (training and layout == grad_layout and len(shape) > 2):
            # There stock's dx depends on which kernel it picks, and in eval is always contiguous,
            # at the price of a transposition. bnext's is laid out as stock's y.
            stock[1] = stock[0]
        assert ours == stock, f"{layout} input, {grad_layout} gradient"


@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
@pytest.mark.parametrize("shape", [(0, 4, 5, 2), (3, 4, 0, 2)], ids=str)
@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_empty_batch(backend, shape, training, fused):
    ours, stock = pair(backend.device, momentum=None)
    x = batch(backend.device, shape)
    mask = torch.ones_like(x[:, 0], dtype=torch.bool)
    y = ours.train(training)(
        x, **({"activation": "relu", "residual": x, "mask": mask} if fused else {})
    )
    y.sum().backward()
    assert y.shape == x.grad.shape == shape
    assert ours.weight.grad.tolist() == ours.bias.grad.tolist() == [0] * 4
    assert_same_state(ours, stock.state_dict())


@pytest.mark.parametrize("shape", [(0,), (0, 4), (3, 0), (3, 0, 5), (0, 4, 1, 1, 1, 1)], ids=str)
def test_function_takes_an_empty_input_of_any_rank(backend, shape):
    x = batch(backend.device, shape)
    y = bnext.batch_norm(x, None, None, training=True)
    assert y.shape == torch.autograd.grad(y.sum(), x)[0].shape == shape


def test_one_value_per_channel_in_eval(backend):
    ours, stock = pair(backend.device)
    assert_same_step(ours.eval(), stock.eval(), batch(backend.device, (1, 4, 1, 1)))


@pytest.mark.parametrize("valid", [0, 1])
def test_fewer_than_two_valid_values_change_no_state(backend, valid):
    ours, stock = pair(backend.device, "BatchNorm1d")
    ours(batch(backend.device, (6, 4)), mask=torch.arange(6, device=backend.device) < valid)
    assert_same_state(ours, stock.state_dict())


def test_padding_does_not_count(backend):
    ours, stock = pair(backend.device, "BatchNorm1d")
    x = batch(backend.device, (2, 4, 100))
    mask = torch.arange(100, device=x.device) < torch.tensor([[100], [10]], device=x.device)
    assert_close(ours(x, mask=mask).transpose(1, 2)[mask], stock(x.transpose(1, 2)[mask]))
    assert_same_state(ours, stock.state_dict())


@pytest.mark.parametrize("name", ["x", "weight"])
@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
def test_editing_an_input_before_backward_raises(backend, name, training):
    call = build(Case((3, 4, 5), training=training), backend.device)
    call.x.requires_grad_()
    call.weight.requires_grad_()
    y = forward(call)
    with torch.no_grad():
        getattr(call, name).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(call.grad)


@pytest.mark.parametrize("activation", [None, "relu", "sigmoid"])
@pytest.mark.parametrize("residual", [False, True], ids=["alone", "residual"])
def test_editing_the_output_is_fine(backend, activation, residual):
    case = Case((3, 4, 5), activation=activation, residual=residual)
    call = build(case, backend.device)
    call.x.requires_grad_()
    y = forward(call).sub_(1).neg_()
    (grad,) = torch.autograd.grad(y, call.x, call.grad)
    assert_close(grad, -run(build(case, backend.device))["grad_x"])


def test_two_calls_before_backward(backend):
    ours, stock = pair(backend.device)
    assert_same_step(
        *(nn.Sequential(bn, nn.Tanh(), bn) for bn in (ours, stock)), batch(backend.device)
    )


def test_backward_twice(backend):
    call = build(Case((3, 4, 5), activation="relu", residual=True), backend.device)
    call.x.requires_grad_()
    y = forward(call)
    first, second = (torch.autograd.grad(y, call.x, call.grad, retain_graph=True) for _ in range(2))
    assert torch.equal(*first, *second)


@pytest.mark.parametrize("create_graph", [False, True])
def test_eval_gradient_uses_the_statistics_of_its_forward(backend, create_graph):
    ours, stock = pair(backend.device, momentum=1.0)
    x = batch(backend.device)
    y, reference = ours.eval()(x, activation="tanh"), stock.eval()(x).tanh()
    ours.train()(x * 10)
    gradients = (
        torch.autograd.grad(output.sum(), [x, *layer.parameters()], create_graph=create_graph)
        for output, layer in [(y, ours), (reference, stock)]
    )
    for actual, wanted in zip(*gradients, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_checkpointing_follows_stock(backend, reentrant, momentum):
    ours, stock = pair(backend.device, momentum=momentum)
    x = batch(backend.device)
    twin = copy.deepcopy(x)
    checkpoint(lambda x: ours(x).sin(), x, use_reentrant=reentrant).sum().backward()
    checkpoint(lambda x: stock(x).sin(), twin, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, twin.grad)
    assert_close(ours.weight.grad, stock.weight.grad)
    assert_same_state(ours, stock.state_dict())


def test_the_input_as_its_own_residual(backend):
    ours, stock = pair(backend.device)
    x = batch(backend.device)
    y, reference = ours(x, activation="silu", residual=x), nn.functional.silu(stock(x) + x)
    assert_close(y, reference)
    assert_close(*torch.autograd.grad(y.sum(), x), *torch.autograd.grad(reference.sum(), x))


def test_negated_views_and_zero_tensors(backend):
    """Neither keeps its values in memory as they read."""
    ours, stock = pair(backend.device)
    x = torch.randn(3, 4, 5, 2, dtype=torch.complex64, device=backend.device).conj().imag
    assert x.is_neg()
    x.requires_grad_()
    y, reference = ours(x), stock(x.resolve_neg())
    assert_close(y, reference)
    (grad,) = torch.autograd.grad(y, x, x.detach().roll(1)._neg_view(), retain_graph=True)
    assert_close(grad, *torch.autograd.grad(reference, x, -x.detach().roll(1)))
    (grad,) = torch.autograd.grad(y.sgn().sum(), x)  # sgn's gradient is a zero tensor
    assert not grad.any()
