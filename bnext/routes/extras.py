"""The kernels under autograd, for an `EagerFusion`: PReLU, and an add that comes last."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .. import _native
from .._torch.compiler import inline_only
from .._torch.ownership import holders, is_alone
from ..activations import zero_masked
from ..call import Call, EagerFusion, Fusion, Saved, differentiable, needs_grad
from ..saving import outputs, sweep
from . import gradients, kernels


def run(call: Call) -> Tensor:
    """One layer, with a slope or with its residual added last."""
    fusion: Any = call.fusion
    slope = fusion.slope
    if slope is not None:
        call = _with_slope(call, slope.detach())
    if not (needs_grad(call) or (slope is not None and slope.requires_grad and is_grad_enabled())):
        return _native.kernels.forward(call, False, False, None)[0]
    if call.save_memory and outputs.any_alive():
        sweep.drop_earlier_outputs(call)
    y = LayerFunction.apply(*differentiable(call), slope, call)
    if call.save_memory and outputs.is_worthwhile(call):
        recipe = call if slope is None else _with_slope(call, slope.detach().clone())
        y.grad_fn.output = outputs.Output.of_layer(y, recipe, y.grad_fn.state[0])
    return y


def _with_slope(call: Call, slope: Tensor) -> Call:
    fusion: Any = call.fusion
    return call._replace(fusion=fusion._replace(slope=slope.expand(call.x.size(1))))


class LayerFunction(torch.autograd.Function):
    """It takes `differentiable(call)`, the slope, and then the call."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, residual: Any, *rest: Any) -> Tensor:
        slope, call = rest
        name, parameter, adds_last, _ = call.fusion
        frozen = kernels.is_frozen(call)
        gated = frozen and name in ("relu", "relu6")
        y, stats, gates = _native.kernels.forward(call, True, gated, None)
        residual = None if adds_last else residual
        ctx.save_for_backward(None if gated else x, weight, residual, call.mask, gates, slope)
        settings = call.batch_stats, None, call.eps, False, Fusion(name, parameter), call.gather
        ctx.state = stats, bias, y.stride() if gated else None, adds_last, settings
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, residual, mask, gates, slope = ctx.saved_tensors
        stats, bias, strides, adds_last, settings = ctx.state
        *of_layer, need_residual, need_slope, _ = ctx.needs_input_grad
        needs: Any = *of_layer, need_residual and not adds_last
        call = Call(x, weight, bias, residual, mask, None, None, None, *settings)
        saved = Saved(call, stats, gates, strides)
        grads: Any
        if gradients.is_raw(grad):
            owns_grad = not (need_residual and adds_last) and is_alone(holders(grad))
            if slope is not None:
                fusion = EagerFusion("prelu", 1.0, slope=slope.expand(x.size(1)))
                saved = saved._replace(call=call._replace(fusion=fusion))
                needs = *needs, need_slope
            grads = gradients.raw(saved, grad, needs, owns_grad)
        elif slope is None:
            grads = gradients.backward(saved, grad, needs)
        else:
            grads = gradients.through_prelu(saved, slope, grad, needs)
        by_x, by_weight, by_bias, by_residual, *by_channel = grads
        if need_residual and adds_last:
            by_residual = zero_masked(grad, mask)
        by_slope = by_channel[0].sum_to_size(slope.shape).to(slope.dtype) if need_slope else None
        gradients.release(ctx)
        return by_x, by_weight, by_bias, by_residual, by_slope, None


# For the reason in kernels.py.
inline_only(LayerFunction.backward, callees_too=True)
