"""First and second derivatives against finite differences."""

from dataclasses import replace

import pytest
import torch
from cases import NATIVE_LAYOUTS, Case, build, forward
from oracle import ACTIVATIONS, DIFFERENTIABLE
from torch.autograd import gradcheck, gradgradcheck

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
