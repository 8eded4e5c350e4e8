"""Backward passes that raw kernels cannot serve: traced, batched or themselves differentiated."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native, _private, formula, ops
from .activations import CODES
from .call import Call
from .sync import Gather


class Saved(NamedTuple):
    """What a forward pass on the kernels left, in the order that their backward takes it."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None  # absent unless the activation's slope needs it
    mask: Tensor | None
    stats: Tensor
    gates: Tensor | None
    batch_stats: bool
    activation: int
    parameter: float
    order: ops.Order = None  # of the gates, unless x is sure to have it


def _by_operator(grad: Tensor, saved: Saved, needs: tuple[bool, ...]) -> list[Tensor | None]:
    weight, bias = saved.weight, saved.bias
    if weight is not None and bias is not None and weight.dtype == bias.dtype:
        # Only its dtype matters, so a compiled graph need not save it.
        saved = saved._replace(bias=weight)
    # An operator may not return its own argument.
    passes_through = needs[3] and saved.activation == 0 and saved.mask is None
    *grads, by_residual = torch.ops.bnext.backward(
        grad, *saved, *needs[:3], needs[3] and not passes_through, ops.REVISION
    )
    return [*grads, grad if passes_through else by_residual]


def _slopes(saved: Saved) -> Tensor:
    """The gates, as ones and zeros in the shape of x."""
    with torch.no_grad():
        frozen = saved._replace(batch_stats=False)
        slopes = _by_operator(torch.ones_like(saved.x), frozen, (False, False, False, True))[3]
    assert slopes is not None
    return slopes


def _by_formula(
    grad: Tensor, saved: Saved, eps: float, needs: tuple[bool, ...], gather: Gather | None
) -> list[Tensor | None]:
    """Run the forward again in torch ops, and differentiate that."""
    stats = dict(zip(ops.ROWS, saved.stats, strict=True))
    activation = _native.kernels.ACTIVATIONS[saved.activation]
    if saved.gates is not None:
        grad, activation = torch.where(_slopes(saved) != 0, grad, 0), "identity"
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases stop autograd here, where one input may have been computed from another.
        inputs: list[Any] = [None if each is None else each.view_as(each) for each in saved[:4]]
        x, weight, bias, residual = inputs
        if gather is not None and not x.requires_grad:
            # Other ranks wait for this one's share of the statistics' gradient.
            x = inputs[0] = x.detach().requires_grad_()
        if bias is not None:
            # The bias is not saved, so it may have changed: take its value from the statistics.
            bias = (bias - bias.detach()) + (stats["shift"] + stats["mean_lo"] * stats["scale"])
        call = Call(
            x, None, None, weight, bias, saved.batch_stats, None, eps, activation, saved.parameter,
            residual, saved.mask, None,
        )  # fmt: skip
        if saved.batch_stats:
            moments = formula.batch_moments(x, saved.mask)
            y = formula.with_batch_moments(call, gather.join(moments) if gather else moments)
        else:
            y = formula.transform(call, stats["mean_hi"], None, stats["inv_std"])
    asked = [needs[0] or gather is not None, needs[1], needs[2], needs[3] and residual is not None]
    wanted = [each for each, needed in zip(inputs, asked, strict=True) if needed]
    found = iter(torch.autograd.grad(y, wanted, grad, create_graph=create_graph) if wanted else ())
    grads = [next(found) if needed else None for needed in asked]
    if residual is None:
        grads[3] = formula.zero_masked(grad, saved.mask)
    return [each if needed else None for each, needed in zip(grads, needs, strict=True)]


def backward(
    grad: Tensor, saved: Saved, eps: float, needs: tuple[bool, ...], gather: Gather | None = None
) -> list[Tensor | None]:
    """The gradients of (x, weight, bias, residual), None where `needs` is false."""
    if not torch.is_grad_enabled() and _private.is_ordinary(grad):
        if gather is None:
            return _by_operator(grad, saved, needs)
        if not _private.is_recording():
            arguments: Any = grad, *saved[:-1], *needs, gather
            return list(_native.kernels.backward(*arguments))
    return _by_formula(grad, saved, eps, needs, gather)


class OperatorFunction(torch.autograd.Function):
    """`bnext::forward` or `bnext::train` under autograd.

    A formula registered with the operator would put Python's autograd wrapper into every call from
    generated code.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: Call,
        updates: bool,
        order: ops.Order,
    ) -> tuple[Tensor, Tensor]:
        code = CODES[call.activation]
        inputs = x, weight, bias, residual, call.mask
        settings = code, call.activation_parameter, order
        last = call.eps, *settings, ops.REVISION
        running = call.running_mean, call.running_var
        if updates:
            outputs = torch.ops.bnext.train(*inputs, *running, call.counter, call.momentum, *last)
        else:
            given = (None, None) if call.batch_stats else running
            outputs = torch.ops.bnext.forward(*inputs, *given, *last)
        y, stats, gates = outputs
        for_slope = residual if code and gates is None else None
        ctx.save_for_backward(x, weight, bias, for_slope, call.mask, stats, gates)
        ctx.mark_non_differentiable(stats)
        ctx.settings, ctx.eps = (call.batch_stats, *settings), call.eps
        return y, stats

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = Saved(*ctx.saved_tensors, *ctx.settings)
        return *backward(grads[0], saved, ctx.eps, ctx.needs_input_grad[:4]), None, None, None
