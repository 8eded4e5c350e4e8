"""The kernels under autograd. Every line here runs on each eager call, and is kept short."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .. import _native
from .._torch.compiler import inline_only
from .._torch.ownership import holders, is_alone
from ..call import Call, Saved, differentiable, new
from ..saving import outputs, sweep
from . import gradients


def run(call: Call) -> Tensor:
    x, weight, bias, residual = call.x, call.weight, call.bias, call.residual
    if is_grad_enabled() and (
        x.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    ):
        if call.save_memory:
            return _run_rebuildable(call)
        return _apply(x, weight, bias, residual, call)
    return _native.kernels.forward(call, False, False, None)[0]


def _run_rebuildable(call: Call) -> Tensor:
    if outputs.any_alive():
        sweep.drop_earlier_outputs(call)
    y = _apply(*differentiable(call), call)
    if outputs.is_worthwhile(call):
        stats, *_ = y.grad_fn.state
        y.grad_fn.output = outputs.Output.of_layer(y, call, stats)
    return y


def is_frozen(call: Call) -> bool:
    """Whether backward needs x for nothing but the activation's slope."""
    return not call.batch_stats and (call.weight is None or not call.weight.requires_grad)


def wants_gates(call: Call) -> bool:
    """Whether one bit per element would spare backward a whole tensor: the residual, or x."""
    return call.fusion.activation in ("relu", "relu6") and (
        call.residual is not None or is_frozen(call)
    )


def save(
    ctx: Any, call: Call, stats: Tensor, gates: Tensor | None, strides: Sequence[int] | None
) -> None:
    """Keep what `backward` needs to make a `Saved`."""
    x, weight, bias, residual, mask, _, _, _, batch_stats, _, eps, _, fusion, gather = call
    recomputes = gates is None and fusion.activation != "identity"
    needs_x = recomputes or strides is None or not is_frozen(call)
    ctx.save_for_backward(
        x if needs_x else None, weight, residual if recomputes else None, mask, gates
    )
    # As in stock, the bias may be edited before backward. Saved-tensor hooks may round what they
    # get, which the statistics would not survive.
    ctx.state = stats, bias, strides, batch_stats, eps, fusion, gather


class BatchNormFunction(torch.autograd.Function):
    """It takes `differentiable(call)`, so that autograd sees those, and then the call."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, residual: Any, call: Call) -> Tensor:
        gated = (residual is not None or not call.batch_stats) and wants_gates(call)
        y, stats, gates = _native.kernels.forward(call, True, gated, None)
        save(ctx, call, stats, gates, y.stride() if gated or not call.batch_stats else None)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, residual, mask, gates = ctx.saved_tensors
        stats, bias, strides, batch_stats, eps, fusion, gather = ctx.state
        call = new(Call, (
            x, weight, bias, residual, mask, None, None, None,
            batch_stats, None, eps, False, fusion, gather,
        ))  # fmt: skip
        saved = new(Saved, (call, stats, gates, strides))
        need_x, need_weight, need_bias, need_residual, _ = ctx.needs_input_grad
        needs = need_x, need_weight, need_bias, need_residual
        if gradients.is_raw(grad):
            owns_grad = is_alone(holders(grad))
            grads = gradients.raw(saved, grad, needs, owns_grad)
        else:
            grads = gradients.backward(saved, grad, needs)
        gradients.release(ctx)
        return *grads, None


_apply = BatchNormFunction.apply

# Inside a compiled step, Dynamo would compile `backward`, and its guards would unpack the saved
# tensors a second time, which a checkpoint forbids.
inline_only(BatchNormFunction.backward, callees_too=True)
