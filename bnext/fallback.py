"""Serves a checked call through operators that torch can see: bnext's own, or standard ones."""

import enum
import math

import torch
from torch import Tensor

from . import _private, formula, gradients, ops, standard
from .call import Call, needs_grad
from .layout import is_standard, resembles_channels_last
from .sync import Gather


class Context(enum.Enum):
    EAGER = enum.auto()
    COMPILED = enum.auto()  # a graph that runs in this process
    RECORDED = enum.auto()  # a graph that may run without bnext


def with_operators(call: Call, context: Context) -> Tensor:
    """On the kernels. The input is not empty, and the residual fuses."""
    compiled = context is Context.COMPILED
    updates = compiled and call.batch_stats and ops.can_update(call) and not _private.may_repeat()
    order = ops.gate_order(call) if compiled and needs_grad(call) else None
    y, stats = gradients.OperatorFunction.apply(
        call.x, call.weight, call.bias, call.residual, call, updates, order
    )
    if call.batch_stats and not updates:
        _update(call, ops.moments(stats, call.eps), context)
    return y


def without_kernels(call: Call, context: Context, gather: Gather | None = None) -> Tensor:
    if call.x.dim() < 2:
        return _empty(call)
    if not call.batch_stats:
        return _with_running_statistics(call, context is Context.RECORDED)
    for_compiler = context is Context.COMPILED and not torch.compiler.is_dynamo_compiling()
    moments = formula.batch_moments(call.x, call.mask, for_compiler)
    if gather is not None:
        moments = gather.join(moments)
    y = formula.with_batch_moments(call, moments)
    _update(call, moments, context)
    return y


def _with_running_statistics(call: Call, recorded: bool) -> Tensor:
    """Torch's operator for inference and for artifacts, and otherwise the formula."""
    # A trace is checked against a second one, made without grad.
    differentiable = needs_grad(call) or torch.jit.is_tracing()
    if recorded and torch.onnx.is_in_onnx_export():
        differentiable = False
    vectors = call.running_mean, call.running_var, call.weight, call.bias
    if (
        call.mask is not None
        or not standard.accepts(*vectors)
        or _private.is_transformed()
        or (differentiable and (not recorded or _is_misread(call.x)))
    ):
        return formula.with_running_statistics(call)
    z = standard.normalize(call.x, *vectors, call.eps, differentiable)
    return formula.add_and_activate(
        z, call.activation, call.activation_parameter, call.residual, None
    )


def _is_misread(x: Tensor) -> bool:
    """Whether the backward of torch's operator would take a channels-last x for contiguous."""
    return is_standard(x) and not x.is_contiguous() and not resembles_channels_last(x)


def _empty(call: Call) -> Tensor:
    """An empty input without a channel axis, whose parameters still get gradients of zero."""
    y = call.x.clone()
    for parameter in (call.weight, call.bias):
        if parameter is not None:
            y = y * parameter.sum()
    return y


def _update(call: Call, moments: formula.Moments, context: Context) -> None:
    """Record the batch in the buffers, unless a checkpoint is merely recomputing it."""
    if call.running_mean is None and call.counter is None:
        return
    # The same operators run either way: selective checkpointing matches them up by order.
    compiling = context is Context.COMPILED or torch.compiler.is_dynamo_compiling()
    recomputing = not compiling and _private.is_recomputing()
    counts = moments.values >= (math.inf if recomputing else 2)
    if context is Context.COMPILED and (call.x.is_cpu or call.x.is_cuda):
        # A checkpoint around a compiled graph runs that graph twice.
        counts = counts & torch.ops.bnext.is_first_pass(call.x.device)
    for buffer, value in formula.updated_state(call, moments, counts):
        _private.overwrite(buffer, value)
