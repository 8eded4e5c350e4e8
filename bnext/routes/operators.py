"""The kernels as operators that torch can see, under autograd."""

import contextlib
import enum
from typing import Any

import torch
from torch import Tensor

from .._torch.compiler import has_memory_budget, is_in_checkpoint, recomputed
from ..call import Call, differentiable, needs_grad
from ..layout import empty_output, is_channels_last
from ..moments import from_stats
from . import formula, kernels, library


class Form(enum.Enum):
    """The last two leave the buffers to the graph. That costs more launches, but a compiler which
    recomputes them neither repeats the update nor keeps the buffers for backward.
    """

    WHOLE = enum.auto()  # one kernel, which updates the buffers as an eager call does
    PURE = enum.auto()  # one kernel, which changes no argument
    SPLIT = enum.auto()  # statistics, then apply: a compiler can repeat the second alone


def run(call: Call) -> Tensor:
    """Under a dispatch mode. The input is not empty, and the residual fuses."""
    strides = None
    if needs_grad(call) and (kernels.wants_gates(call) or kernels.is_frozen(call)):
        strides = empty_output(call.x, call.weight, call.bias).stride()
    form = Form.WHOLE if can_update(call) else Form.PURE
    return OperatorFunction.apply(*differentiable(call), (call, form, strides))


def run_compiled(call: Call) -> Tensor:
    form = Form.WHOLE if can_update(call) and not is_in_checkpoint() else Form.PURE
    form = Form.SPLIT if call.save_memory or has_memory_budget() else form
    strides = None
    if needs_grad(call) and (kernels.wants_gates(call) or kernels.is_frozen(call)):
        strides = _lasting_strides(call.x)
    return OperatorFunction.apply(*differentiable(call), (call, form, strides))


def can_count(call: Call) -> bool:
    """Whether the kernels can write to the call's counter."""
    counter = call.counter
    return counter is None or (counter.dtype == torch.int64 and counter.device == call.x.device)


def can_update(call: Call) -> bool:
    statistics = call.running_mean, call.running_var
    frozen = any(each is not None and each.requires_grad for each in statistics)
    return call.batch_stats and can_count(call) and not frozen


def _lasting_strides(x: Tensor) -> library.Strides:
    """x's strides, if they are known and the compiler will keep them. Gates depend on them.

    Inductor makes images channels-last wherever that suits its convolutions, and leaves the rest.
    """
    if not isinstance(x.numel(), int) or x.size(1) == 1:
        return None
    lasts = is_channels_last(x) if x.dim() in (4, 5) else x.is_contiguous()
    return x.stride() if lasts else None


class OperatorFunction(kernels.BatchNormFunction):
    """A formula registered with the operators would put Python's autograd wrapper into every call
    from generated code.
    """

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, residual: Any, rest: Any) -> Tensor:  # type: ignore[override]
        call, form, strides = rest
        gated = strides is not None and kernels.wants_gates(call)
        pure = call._replace(counter=None)
        if call.batch_stats:
            pure = pure._replace(running_mean=None, running_var=None)
        elif call.running_mean.requires_grad or call.running_var.requires_grad:  # under no_grad
            mean, variance = call.running_mean.detach(), call.running_var.detach()
            pure = pure._replace(running_mean=mean, running_var=variance)
        if form is Form.WHOLE:
            y, stats, gates = library.train(call, gated, strides)
        elif form is Form.PURE:
            y, stats, gates = library.forward(pure, gated, strides)
        else:
            stats = library.statistics(pure._replace(residual=None))
            pure = pure._replace(running_mean=None, running_var=None)
            with recomputed() if call.save_memory else contextlib.nullcontext():
                y, gates = library.apply(pure, stats, gated, strides)
        if call.batch_stats and form is not Form.WHOLE:
            formula.record(call, from_stats(stats, call.eps))
        kernels.save(ctx, call, stats, gates, strides)
        return y
