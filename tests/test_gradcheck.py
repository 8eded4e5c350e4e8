"""First and second derivatives against finite differences."""

from dataclasses import replace

import pytest
import torch
from backends import formula_only
from cases import NATIVE_LAYOUTS, Case, build, forward
from oracle import ACTIVATIONS, DIFFERENTIABLE, assert_close
from torch.autograd import gradcheck, gradgradcheck

import bnext

each_mode = pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])


def function_and_inputs(case, device):
    call = build(case, device)
    names = [name for name in DIFFERENTIABLE if getattr(call, name) is not None]
    inputs = [getattr(call, name).nan_to_num().requires_grad_() for name in names]
    return lambda *values: forward(replace(call, **dict(zip(names, values, strict=True)))), inputs


@each_mode
@pytest.mark.parametrize("layout", NATIVE_LAYOUTS)
def test_every_entry_of_the_jacobian(backend, layout, training):
    case = Case((2, 2, 3), torch.float64, layout, training, "silu", residual=True)
    assert gradcheck(*function_and_inputs(case, backend.device))


@each_mode
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    "options",
    [{}, {"residual": True, "mask": "random", "layout": "channels_last"}],
    ids=["alone", "residual_and_mask"],
)
def test_first_and_second_derivatives(device, activation, training, options):
    case = Case((3, 3, 4), torch.float64, training=training, activation=activation, **options)
    function, inputs = function_and_inputs(case, device)
    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@each_mode
@pytest.mark.parametrize("absent", [(), ("weight",), ("bias",), ("weight", "bias")], ids=str)
def test_every_second_derivative(device, absent, training):
    case = Case((3, 2, 2), torch.float64, training=training, absent=absent)
    assert gradgradcheck(*function_and_inputs(case, device))


@each_mode
@pytest.mark.parametrize("activation", [None, "relu", "LeakyReLU(0.3)", "silu"])
@pytest.mark.parametrize(
    "options", [{}, {"residual": True, "mask": "random"}], ids=["alone", "all"]
)
def test_tangents_batches_and_third_derivatives(device, activation, training, options):
    absent = ("buffers",) if training else ()
    case = Case((3, 2, 3), torch.float64, "planar", training, activation, absent=absent, **options)
    function, inputs = function_and_inputs(case, device)

    def gradients(*inputs):
        return torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)

    checks = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(
        function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **checks
    )
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **checks)
    assert gradgradcheck(gradients, inputs, fast_mode=True)


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("needs", [("x",), ("x", "bias", "residual")], ids=str)
def test_second_derivatives_of_a_frozen_layer(device, activation, needs):
    """It has not kept its input."""
    case = Case((3, 2, 3), torch.float64, "planar", False, activation, residual=True)
    function, inputs = function_and_inputs(case, device)
    inputs = [
        each.requires_grad_(name in needs)
        for name, each in zip(DIFFERENTIABLE, inputs, strict=True)
    ]
    assert gradgradcheck(function, inputs, check_batched_grad=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", NATIVE_LAYOUTS)
@pytest.mark.parametrize("fusion", [(None,), ("relu", True), ("gelu", False, "lengths")], ids=str)
def test_double_backward_on_the_kernels(backend, dtype, layout, fusion, monkeypatch):
    def second(call):
        inputs = [call.x.requires_grad_(), call.weight.requires_grad_()]
        grad = call.grad.requires_grad_()
        first = torch.autograd.grad(forward(call), inputs, grad, create_graph=True)
        return torch.autograd.grad(first, [*inputs, grad], [direction.to(call.x), call.bias])

    call = build(Case((6, 10, 5, 7), dtype, layout, True, *fusion), backend.device)
    direction = torch.randn_like(call.x)
    tensors = {
        name: each for name, each in vars(call).items() if torch.is_tensor(each) and name != "mask"
    }
    with formula_only():
        reference = second(replace(call, **{name: each.double() for name, each in tensors.items()}))
    monkeypatch.delattr(bnext.moments, "of_batch")  # which the formula would need
    for actual, wanted in zip(second(call), reference, strict=True):
        assert_close(actual, wanted, dtype=dtype)
