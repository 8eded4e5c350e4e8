"""The routes through torch keep the kernels' promises."""

import warnings
from collections import Counter
from dataclasses import replace

import pytest
import torch
from backends import formula_only, needs_gpu, without_kernels
from cases import DTYPES, Case, build, check_call, forward, run
from oracle import assert_close, expected
from torch import nn
from twins import assert_same, images, sequences, step, twins

import bnext
from bnext import _native


@pytest.fixture
def formula():
    with formula_only():
        yield


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_missing_kernels_give_stock_results_and_one_warning(
    device, monkeypatch, training, momentum
):
    def unavailable(*_):
        raise _native.Unavailable("Install the kernels.")

    monkeypatch.setattr(_native.kernels, "forward", unavailable)
    ours, stock = twins(device, training, momentum=momentum)
    x = images(device)
    with without_kernels(), warnings.catch_warnings(record=True) as caught:
        _native.lacking.clear()
        warnings.simplefilter("always")
        assert_same(step(ours, x), step(stock, x))
        with torch.no_grad():
            assert_same(ours(x), stock(x))
    assert ["Install the kernels" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("training", [True, False])
def test_without_kernels_a_step_runs_stocks_operators(device, training):
    def operators(model):
        with torch.profiler.profile() as profile:
            model(x).sum().backward()
        return Counter(each.name for each in profile.events() if each.name.startswith("aten::"))

    ours, stock = twins(device, training, torch.bfloat16)
    x = images(device, dtype=torch.bfloat16)
    with without_kernels():
        assert operators(ours) == operators(stock)


@pytest.mark.parametrize("parameters", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("buffers", [torch.float32, torch.bfloat16], ids=str)
def test_without_kernels_dtypes_may_be_mixed(device, parameters, buffers):
    case = Case((9, 4, 5), torch.bfloat16, parameter_dtype=parameters, buffer_dtype=buffers)
    call = build(case, device)
    reference = expected(call)
    with without_kernels():
        for name, actual in run(call).items():
            assert_close(actual, reference[name], name, torch.bfloat16)


HARD_INPUTS = {
    "large mean": lambda x: x + 1e6,
    "constant": lambda x: torch.full_like(x, 100.1),
    "spike": lambda x: x.index_put((torch.tensor(0),) * 4, torch.tensor(1e4)),
    "bfloat16": lambda x: x.sigmoid().bfloat16(),
}


@pytest.mark.parametrize("name", HARD_INPUTS)
@pytest.mark.parametrize("masked", [False, True])
def test_formula_is_accurate(device, formula, name, masked):
    x = HARD_INPUTS[name](torch.randn(16, 2, 56, 56)).to(device, memory_format=torch.channels_last)
    mask = torch.ones_like(x[:, 0], dtype=torch.bool) if masked else None
    exact = x.double().contiguous()
    centred = exact - exact.mean((0, 2, 3), keepdim=True)
    reference = centred / (centred.square().mean((0, 2, 3), keepdim=True) + 1e-5).sqrt()
    assert_close(bnext.batch_norm(x, None, None, training=True, mask=mask), reference)


@pytest.mark.parametrize("mask", [None, "random"])
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
def test_formula_under_a_gradient_with_a_large_mean(device, formula, layout, mask):
    """The weight's gradient is exactly 0 under a constant gradient, such as that of y.sum()."""
    call = build(Case((32, 4, 56, 56), layout=layout, mask=mask), device)
    for grad in (torch.randn_like(call.x) + 30, *(torch.full_like(call.x, c) for c in (1, 0.37))):
        check_call(replace(call, grad=grad))


def test_backward_with_a_graph_under_a_gradient_with_a_large_mean(device):
    call = build(Case((32, 4, 56, 56)), device)
    call = replace(call, grad=torch.randn_like(call.x) + 30)
    reference = expected(call)["grad_weight"]
    weight = call.weight.requires_grad_()
    assert_close(
        *torch.autograd.grad(forward(call), weight, call.grad, create_graph=True), reference
    )


def test_formula_gives_no_finite_wrong_number(device, formula):
    layer = bnext.BatchNorm1d(1, device=device)
    y = layer(torch.tensor([[1e30], [-1e30]], device=device))
    assert (y.isnan() | (y.abs() == 1)).all()
    assert layer.running_var == 1


@pytest.mark.parametrize("valid", [0, 1])
def test_formula_with_under_two_valid_values(device, formula, valid):
    layer = bnext.BatchNorm1d(2, device=device)
    x = torch.randn(3, 2, device=device, requires_grad=True)
    y = layer(x, mask=torch.arange(3, device=device) < valid)
    y.sum().backward()
    assert (y == 0).all() and (x.grad == 0).all()
    assert_same(layer.state_dict(), bnext.BatchNorm1d(2, device=device).state_dict())


@pytest.mark.parametrize(
    "order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0), (0, 2, 1, 3), (0, 2, 1)]
)
@pytest.mark.parametrize("options", ["plain", "masked", "residual"])
def test_formula_lays_out_as_stock(device, formula, order, options):
    shape = (2, 3, 4, 5)[: len(order)]
    x = torch.empty_permuted(shape, order, device=device).normal_()
    arguments = x, None, None, *torch.ones(2, 3, device=device), True
    y = bnext.batch_norm(
        *arguments,
        mask=(x[:, 0] < 9).contiguous() if options == "masked" else None,
        residual=x.contiguous() if options == "residual" else None,
    )
    assert y.stride() == nn.functional.batch_norm(*arguments).stride()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", ["planar", "channels_last", "gapped"])
@pytest.mark.parametrize("shape", [(3, 5, 4, 2), (3, 1, 4, 1), (1, 5, 1, 2), (0, 5, 4, 2)], ids=str)
def test_direct_allocation_gives_what_torch_would(device, shape, layout, dtype):
    """Deterministic mode, which fills new tensors, makes the kernels allocate through torch."""
    case = Case(shape, dtype, layout=layout, activation="relu", residual=True)
    direct = run(build(case, device))
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        usual = run(build(case, device))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(direct, usual, rtol=0, atol=0, check_stride=True)


def test_function_applied_directly_is_routed():
    def direct(x):
        return bnext.BatchNormFunction.apply(x, None, None, None, None, True, 0.1, 1e-5, "tanh")

    def stock(x):
        return nn.functional.batch_norm(x, None, None, training=True).tanh()

    x = images().requires_grad_()
    assert direct(x).grad_fn.name() == "BatchNormFunctionBackward"
    assert_same(*(torch.func.jvp(each, (x,), (x.cos(),)) for each in (direct, stock)))


@needs_gpu
@pytest.mark.parametrize("masked", [False, True])
def test_formula_never_waits_for_the_device(formula, masked):
    layer = bnext.BatchNorm1d(4, momentum=None, device="cuda", dtype=torch.float64)
    x, mask = sequences("cuda", (3, 3))
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x, "relu", x, mask if masked else None).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.num_batches_tracked == 1


def test_a_number_that_is_not_one_is_named():
    with pytest.raises(TypeError, match="eps is '1e-5', expected a float"):
        bnext.BatchNorm2d(3, eps="1e-5")(torch.randn(2, 3, 2, 2))
