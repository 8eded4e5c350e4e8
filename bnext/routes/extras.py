"""The kernels under autograd, for an `EagerFusion`: PReLU, an add that comes last, and branches."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from .. import _native
from .._torch.compiler import inline_only
from .._torch.ownership import holders, is_alone
from ..activations import zero_masked
from ..call import Call, EagerFusion, Fusion, Saved, differentiable, needs_grad
from ..saving import outputs, sweep
from . import gradients, kernels


class Branch(NamedTuple):
    """One layer of a sum. Once it has `stats`, its buffers are up to date."""

    call: Call
    stats: Any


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


def run_sum(branches: Sequence[Branch], residual: Tensor | None, fusion: Fusion) -> Tensor:
    """`fusion(sum(branches) + residual)`, laid out as the first branch is.

    The activation is one that has gates, or none. Only the first branch may lack its `stats`.
    """
    room = _native.kernels.most_addends(branches[0].call.x)
    if len(branches) - 1 + (residual is not None) > room:
        residual = run_sum(branches[room:], residual, Fusion("identity", 1.0))
        branches = branches[:room]
    tensors = [each for call, _ in branches for each in (call.x, call.weight, call.bias)]
    if not (
        is_grad_enabled() and any(t is not None and t.requires_grad for t in (residual, *tensors))
    ):
        return _map(branches, residual, fusion, False)[0]
    calls = [call._replace(residual=residual) for call, _ in branches if call.save_memory]
    for call in calls:
        sweep.drop_earlier_outputs(call)
    y = SumFunction.apply((branches, fusion), residual, *tensors)
    if len(calls) == len(branches) and all(map(outputs.is_worthwhile, calls)):
        make = partial(_sum_again, fusion, [stats for stats, *_ in y.grad_fn.state[0]])
        y.grad_fn.output = outputs.Output(y, make, *(call.x for call in calls), residual)
    return y


def _sum_again(fusion: Fusion, stats: list[Tensor], *tensors: Any) -> Tensor:
    *inputs, residual = tensors
    branches = [Branch(Call(x), own) for x, own in zip(inputs, stats, strict=True)]
    return _map(branches, residual, fusion, False)[0]


def _with_slope(call: Call, slope: Tensor) -> Call:
    fusion: Any = call.fusion
    return call._replace(fusion=fusion._replace(slope=slope.expand(call.x.size(1))))


def _map(branches: Sequence[Branch], residual: Any, fusion: Fusion, gated: bool) -> tuple[Any, ...]:
    (call, stats), *others = branches
    added = tuple((each.call.x, each.stats) for each in others)
    call = call._replace(residual=residual, fusion=EagerFusion(*fusion, branches=added))
    if stats is None:
        return _native.kernels.forward(call, True, gated, None)
    y, gates = _native.kernels.apply(Saved(call, stats, None, None), gated)
    return y, stats, gates


class LayerFunction(torch.autograd.Function):
    """It takes `differentiable(call)`, the slope, and then the call."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, residual: Any, *rest: Any) -> Tensor:
        slope, call = rest
        name, parameter, adds_last, *_ = call.fusion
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


class SumFunction(torch.autograd.Function):
    """It takes (branches, fusion), the residual, then each branch's x, weight and bias.

    To backward, a branch is a layer whose residual was all the rest: they share one set of gates.
    """

    @staticmethod
    def forward(ctx: Any, terms: Any, residual: Any, *_: Any) -> Tensor:
        branches, fusion = terms
        y, stats, gates = _map(branches, residual, fusion, fusion.activation != "identity")
        tensors, layers = [], []
        for call, own in branches:
            tensors += [None if kernels.is_frozen(call) else call.x, call.weight]
            layers.append((stats if own is None else own, call.bias, call.batch_stats, call.eps))
        ctx.save_for_backward(gates, *tensors)
        ctx.state = layers, y.stride(), fusion  # `kernels.save` says why these are not saved
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gates, *tensors = ctx.saved_tensors
        layers, strides, fusion = ctx.state
        _, need_residual, *wanted = ctx.needs_input_grad
        by_residual, grads, last = None, [], len(layers) - 1
        is_raw = gradients.is_raw(grad)
        is_passed_on = need_residual and gates is None
        owns_grad = is_raw and not is_passed_on and is_alone(holders(grad))
        for index, (stats, bias, batch_stats, eps) in enumerate(layers):
            x, weight = tensors[2 * index : 2 * index + 2]
            call = Call(x, weight, bias, batch_stats=batch_stats, eps=eps, fusion=fusion)
            needs: Any = *wanted[3 * index : 3 * index + 3], need_residual and index == 0
            saved = Saved(call, stats, gates, strides)
            if is_raw:
                *own, gated = gradients.raw(saved, grad, needs, owns_grad and index == last)
            else:
                *own, gated = gradients.backward(saved, grad, needs)
            by_residual = gated if index == 0 else by_residual
            grads += own
        gradients.release(ctx)
        return None, by_residual, *grads


# For the reason in kernels.py.
inline_only(LayerFunction.backward, SumFunction.backward, callees_too=True)
