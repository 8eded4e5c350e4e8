"""Instance norm on the kernels, under autograd.

A contiguous (N, C, ...) input is one sample of N * C channels, and its instance norm is the batch
norm of that. Such a tensor, or a call on one, is called flat here.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .. import _native
from .._torch.compiler import inline_only
from .._torch.ownership import holders, is_alone
from ..call import Call, EagerFusion, Saved, differentiable, needs_grad, new
from ..saving import outputs, sweep
from . import gradients, kernels

_WORTH_TRANSPOSING = 1 << 14
"""Below this many elements, torch's copy takes less time than calling ours."""


def run(call: Call) -> Tensor:
    """The input and the residual are contiguous, and there is no mask."""
    if not (call.x.requires_grad and is_grad_enabled()) and not needs_grad(call):
        return _forward(call, False, False)[0]
    if not call.save_memory:
        return _apply(*differentiable(call), call)
    sweep.drop_earlier_outputs(call)
    y = _apply(*differentiable(call), call)
    if all(each is None or outputs.is_plain(each) for each in (call.x, call.residual)):
        with torch.no_grad():
            y.grad_fn.output = outputs.Output.of_layer(_flat(y), flatten(call), y.grad_fn.stats)
    return y


def _flat(tensor: Tensor) -> Tensor:
    shape = tensor.shape
    return tensor.view(1, shape[0] * shape[1], -1)


def _repeated(vector: Tensor | None, samples: int) -> Tensor | None:
    if vector is None or samples == 1:
        return vector
    if vector.itemsize == 2:  # what the kernels write for it has yet to be summed
        vector = vector.float()
    if samples <= 8:  # each form is the quicker one there
        return torch.cat((vector,) * samples)
    return vector.expand(samples, -1).contiguous().flatten()


def flatten(call: Call) -> Call:
    """The same as a batch norm, in which each sample has its own copy of the buffers."""
    x, residual = call.x, call.residual
    samples, fusion = x.shape[0], call.fusion
    if type(fusion) is EagerFusion and fusion.slope is not None and fusion.slope.numel() > 1:
        fusion = fusion._replace(slope=_repeated(fusion.slope, samples))
    return Call(
        _flat(x),
        _repeated(call.weight, samples),
        _repeated(call.bias, samples),
        residual if residual is None else _flat(residual),
        running_mean=_repeated(call.running_mean, samples),
        running_var=_repeated(call.running_var, samples),
        batch_stats=True,
        momentum=call.momentum,
        eps=call.eps,
        fusion=fusion,
    )


def _forward(call: Call, saves: bool, gated: bool) -> tuple[Tensor, Any, Tensor | None, Call]:
    flat = flatten(call)
    y, stats, gates = _native.kernels.forward(flat, saves, gated, None)
    if flat.running_mean is not call.running_mean:
        buffer: Any
        copies: Any
        for buffer, copies in (
            (call.running_mean, flat.running_mean),
            (call.running_var, flat.running_var),
        ):
            buffer.copy_(copies.view(len(call.x), -1).mean(0))
    # Autograd forbids or slows down in-place edits of a view, so y itself gets the shape.
    return y.resize_as_(call.x), stats, gates, flat


class InstanceNormFunction(torch.autograd.Function):
    """It takes `differentiable(call)`, so that autograd sees those, and then the call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        call = arguments[-1]
        gated = call.residual is not None and kernels.wants_gates(call)
        y, ctx.stats, gates, flat = _forward(call, True, gated)
        recomputes = not gated and call.fusion.activation != "identity"
        ctx.save_for_backward(call.x, call.weight, call.residual if recomputes else None, gates)
        ctx.state = call.bias, flat.weight, flat.bias, call.eps, call.fusion
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, residual, gates = ctx.saved_tensors
        bias, flat_weight, flat_bias, eps, fusion = ctx.state
        samples, needs = x.shape[0], ctx.needs_input_grad[:-1]
        visibly = not gradients.is_raw(grad)
        if visibly:  # these may be differentiated, and forward's copies have no history
            flat_weight, flat_bias = _repeated(weight, samples), _repeated(bias, samples)
        # Saved-tensor hooks may have changed the strides.
        flat = _flat(x.contiguous())
        residual = residual if residual is None else _flat(residual.contiguous())
        call = Call(
            flat, flat_weight, flat_bias, residual, batch_stats=True, eps=eps, fusion=fusion
        )
        saved = new(Saved, (call, ctx.stats, gates, None if gates is None else flat.stride()))
        if visibly:
            grads = gradients.backward(saved, grad.reshape(flat.shape), needs)
        else:
            owns_grad = not grad.is_contiguous() or is_alone(holders(grad))  # a copy is ours too
            grads = gradients.raw(saved, _contiguous(grad).view_as(flat), needs, owns_grad)
        gradients.release(ctx)
        by_x, by_weight, by_bias, by_residual = grads
        if samples > 1:
            by_weight = by_weight if by_weight is None else by_weight.view(samples, -1).sum(0)
            by_bias = by_bias if by_bias is None else by_bias.view(samples, -1).sum(0)
        by_x = by_x if by_x is None else by_x.view_as(x)
        by_residual = by_residual if by_residual is None else by_residual.view_as(x)
        return by_x, by_weight, by_bias, by_residual, None


_apply = InstanceNormFunction.apply
inline_only(InstanceNormFunction.backward, callees_too=True)


def _contiguous(x: Tensor) -> Tensor:
    if x.is_contiguous() or x.numel() < _WORTH_TRANSPOSING:
        return x.contiguous()
    copy = torch.empty_like(x, memory_format=torch.contiguous_format)
    _native.kernels.copy(x, copy)
    return copy


class _Contiguous(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _contiguous(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


def contiguous(x: Tensor) -> Tensor:
    """`x.contiguous()`, but quicker from channels-last."""
    if x.is_contiguous() or x.numel() < _WORTH_TRANSPOSING:
        return x.contiguous()
    return _Contiguous.apply(x)
