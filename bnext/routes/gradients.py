"""Backward passes that raw kernels cannot serve: traced, batched or themselves differentiated."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._torch import state
from ..activations import add_and_activate, zero_masked
from ..call import IDENTITY, Call, Needs, Saved, differentiable
from ..moments import ROWS, widen
from . import formula, library

Gradients = Sequence[Tensor | None]


def backward(saved: Saved, grad: Tensor, needs: Needs) -> Gradients:
    """The gradients of `differentiable(call)`, None where `needs` is false."""
    if not torch.is_grad_enabled() and state.is_ordinary(grad):
        if saved.call.gather is None:
            return _by_operator(saved, grad, needs)
        if not state.is_recording():
            return _native.kernels.backward(saved, grad, needs)
    return _by_formula(saved, grad, needs)


def _by_operator(saved: Saved, grad: Tensor, needs: Needs) -> Gradients:
    call = saved.call
    if call.x is None:  # nothing that is needed depends on its values
        call = call._replace(x=grad)
    if call.weight is not None and call.bias is not None and call.weight.dtype == call.bias.dtype:
        # Only its dtype matters, so a compiled graph need not save it.
        call = call._replace(bias=call.weight)
    need_x, need_weight, need_bias, need_residual = needs
    # An operator may not return its own argument.
    passes_through = need_residual and call.fusion.activation == "identity" and call.mask is None
    needs = need_x, need_weight, need_bias, need_residual and not passes_through
    *grads, by_residual = library.backward(
        call, grad, saved.stats, saved.gates, saved.strides, needs
    )
    return *grads, grad if passes_through else by_residual


@torch.no_grad()
def _open_gates(saved: Saved) -> Tensor:
    frozen = saved._replace(call=saved.call._replace(batch_stats=False, gather=None))
    slopes = _by_operator(frozen, torch.ones_like(saved.call.x), (False, False, False, True))[3]
    assert slopes is not None
    return slopes != 0


@torch.no_grad()
def _before_activation(saved: Saved) -> Tensor:
    """The activation's input, with the bits that the forward pass had."""
    x, residual, mask = saved.call.x, saved.call.residual, saved.call.mask
    residual = None if residual is None else widen(residual)
    call = Call(widen(x), residual=residual, mask=mask)
    return library.apply(call, saved.stats, False, None)[0]


def _by_formula(saved: Saved, grad: Tensor, needs: Needs) -> Gradients:
    """Run the forward again in torch ops, and differentiate that.

    Its rounding differs, and could put an element on the other side of a kink. So the activation
    takes the kernels' gates, or else their input to it.
    """
    call = saved.call
    stats = dict(zip(ROWS, saved.stats, strict=True))
    if call.x is None:
        blank = saved.stats.new_empty_strided(grad.shape, saved.strides, dtype=grad.dtype)  # type: ignore[arg-type]
        call = call._replace(x=blank.zero_())
        saved = saved._replace(call=call)
    if saved.gates is not None:
        grad = torch.where(_open_gates(saved), grad, 0)
        call = call._replace(fusion=IDENTITY)
    create_graph = torch.is_grad_enabled()
    need_x, need_weight, need_bias, need_residual = needs
    # Other ranks wait for this one's share of the statistics' gradient.
    asked = need_x or call.gather is not None, need_weight, need_bias, need_residual
    with torch.enable_grad():
        # Aliases stop autograd here, where one input may have been computed from another.
        inputs: list[Any] = [
            each if each is None else each.view_as(each) for each in differentiable(call)
        ]
        x, weight, bias, residual = inputs
        if asked[0] and not x.requires_grad:
            x = inputs[0] = x.detach().requires_grad_()
        if bias is not None:
            bias = bias - bias.detach()  # it may have been edited, and z has its value already
        z = formula.normalize(call._replace(x=x, weight=weight, bias=bias), stats)
        z = add_and_activate(z, None, residual, call.mask)
        if call.fusion.activation != "identity":
            z = _before_activation(saved) + (z - z.detach())
        y = add_and_activate(z, call.fusion, None, call.mask).to(grad.dtype)
    wanted = [each for each, ask in zip(inputs, asked, strict=True) if ask and each is not None]
    found = iter(torch.autograd.grad(y, wanted, grad, create_graph=create_graph) if wanted else ())
    grads = [
        next(found) if ask and each is not None else None
        for each, ask in zip(inputs, asked, strict=True)
    ]
    if residual is None:
        grads[3] = zero_masked(grad, call.mask)
    return [each if needed else None for each, needed in zip(grads, needs, strict=True)]
