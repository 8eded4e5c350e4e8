"""Sends each call to the kernels where they can serve it, and through torch where they cannot."""

import math
import warnings

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from . import _native, _private, formula, ops, standard
from ._private import is_observed, is_recomputing
from .activations import CODES, Activation, resolve
from .autograd import run_kernels
from .call import Call, check, residual_fuses
from .layout import is_standard, resembles_channels_last
from .sync import Gather

_PLAIN = frozenset({Tensor, Parameter, type(None)})
_warned = False


def normalize(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    batch_stats: bool,
    momentum: float | None,
    eps: float,
    activation: Activation,
    residual: Tensor | None,
    mask: Tensor | None,
    counter: Tensor | None,
    gather: Gather | None,
) -> Tensor:
    """Run one batch norm. The first branch is the eager path, where each 0.1 us counts."""
    failure = None
    if (
        not is_observed()
        and (type(x) is Tensor or type(x) is Parameter)
        and {type(mean), type(variance), type(weight), type(bias), type(residual), type(mask)}
        <= _PLAIN
        and (x.is_cpu or x.is_cuda)
    ):
        if batch_stats and is_recomputing():
            mean = variance = counter = None
        try:
            if is_grad_enabled() and (
                x.requires_grad
                or (weight is not None and weight.requires_grad)
                or (bias is not None and bias.requires_grad)
                or (residual is not None and residual.requires_grad)
            ):
                return run_kernels(
                    x, mean, variance, weight, bias, batch_stats, momentum, eps, activation,
                    residual, mask, counter, gather,
                )  # fmt: skip
            name, parameter = resolve(activation)
            return _native.kernels.forward(
                x, weight, bias, residual, mask, mean, variance, counter, batch_stats, momentum,
                eps, CODES[name], parameter, 0, gather,
            )[0]  # fmt: skip
        except (_native.Refused, _native.Unavailable) as error:
            # Without its traceback, which would tie this frame's tensors into a cycle.
            failure = error.with_traceback(None)
    name, parameter = resolve(activation)
    call = Call(
        x, mean, variance, weight, bias, batch_stats, momentum, eps, name, parameter, residual,
        mask, counter,
    )  # fmt: skip
    if failure is not None:
        return _recover(call, gather, failure)
    if torch.jit.is_tracing():
        with warnings.catch_warnings():
            # The sizes that are read choose between equivalent graphs, or raise.
            warnings.simplefilter("ignore", torch.jit.TracerWarning)
            return _through_torch(call, gather)
    return _through_torch(call, gather)


def _recover(call: Call, gather: Gather | None, failure: RuntimeError) -> Tensor:
    """Explain why the kernels refused a call, or serve it another way."""
    check(call, gather is not None)
    if isinstance(failure, _native.Unavailable):
        _warn_once(str(failure))
    elif not residual_fuses(call):
        z = normalize(*call[:8], None, None, call.mask, call.counter, gather)
        return formula.add_and_activate(z, *call[8:12])
    elif not _is_sound_without_kernels(call):
        raise failure
    return _without_kernels(call, gather, recording=False)


def _is_sound_without_kernels(call: Call) -> bool:
    """Whether a refused call that passed every check is one that stock accepts."""
    statistics = (call.running_mean, call.running_var)
    return (
        call.x.dim() < 2
        or any(each is not None and each.requires_grad for each in statistics)  # under no_grad
        # A tensor that has outlived its torch.func transform.
        or any(isinstance(each, Tensor) and not _private.has_storage(each) for each in call)
    )


def _warn_once(reason: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"{reason.rstrip('.')}. Until then bnext computes the same results through torch, "
            "more slowly.",
            RuntimeWarning,
            stacklevel=4,
        )


def _needs_grad(call: Call) -> bool:
    inputs = (call.x, call.weight, call.bias, call.residual)
    return is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs)


def _is_plain(call: Call) -> bool:
    """Whether the call is on a device with kernels, and free of subclasses and transforms."""
    tensors = (*call[:5], call.residual, call.mask)
    return (
        (call.x.is_cpu or call.x.is_cuda)
        and all(type(each) in _PLAIN for each in tensors)
        and not _private.is_transformed()
    )


def compiler_prefers_ops(call: Call) -> bool:
    """Whether compiled training runs bnext's kernels, rather than code generated from the formula.

    benchmarks/compile.py times both.
    """
    return True


def _has_kernels(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    with _private.without_modes():
        empty = torch.empty(0, 0, device=device)
        try:
            _native.kernels.forward(empty, *[None] * 7, True, 0.0, 1.0, 0, 0.0, 0, None)  # type: ignore[call-arg]
        except _native.Unavailable as error:
            _warn_once(str(error))
            return False
    return True


_private.mark_constant(_has_kernels)


def _through_torch(call: Call, gather: Gather | None) -> Tensor:
    check(call, gather is not None)
    recording = _private.is_recording()
    if recording or not _is_plain(call):
        return _without_kernels(call, gather, recording)
    if gather is not None:
        # One rank alone may be under a dispatch mode, and must exchange what the others do.
        with _private.without_modes():
            if not is_observed():
                activation = call.activation, call.activation_parameter
                return normalize(*call[:8], activation, *call[10:], gather)
    if gather is not None or call.x.numel() == 0:
        return _without_kernels(call, gather, recording)
    if torch.compiler.is_dynamo_compiling():
        if not call.batch_stats and not _needs_grad(call):
            return _without_kernels(call, None, recording)
        if not compiler_prefers_ops(call):
            return _without_kernels(call, None, recording)
    if not residual_fuses(call) or not _has_kernels(call.x.device):
        return _without_kernels(call, None, recording)
    y, moments = ops.normalize(call)
    if call.batch_stats:
        _update(call, moments, recording)
    return y


def _without_kernels(call: Call, gather: Gather | None, recording: bool) -> Tensor:
    if call.x.dim() < 2:
        return _empty(call)
    if call.batch_stats:
        moments = formula.batch_moments(call.x, call.mask)
        if gather is not None:
            moments = gather.join(moments)
        y = formula.with_batch_moments(call, moments)
        _update(call, moments, recording)
        return y
    # A trace is checked against a second one, made without grad.
    differentiable = _needs_grad(call) or torch.jit.is_tracing()
    if recording and torch.onnx.is_in_onnx_export():
        differentiable = False
    if (
        call.mask is not None
        or not standard.accepts(*call[1:5])
        or _private.is_transformed()
        or (differentiable and (not recording or _is_misread(call.x)))
    ):
        return formula.with_running_statistics(call)
    z = standard.normalize(*call[:5], call.eps, differentiable)
    return formula.add_and_activate(z, *call[8:12])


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


def _update(call: Call, moments: formula.Moments, recording: bool) -> None:
    """Record the batch in the buffers, unless a checkpoint is merely recomputing it."""
    if call.running_mean is None and call.counter is None:
        return
    compiling = torch.compiler.is_dynamo_compiling()
    # The same operators run either way: selective checkpointing matches them up by order.
    counts = moments.count >= (math.inf if not compiling and is_recomputing() else 2)
    if compiling and not recording and (call.x.is_cpu or call.x.is_cuda):
        # A checkpoint around a compiled graph runs that graph twice.
        counts = counts & torch.ops.bnext.is_first_pass(call.x.device)
    for buffer, value in formula.updated_state(call, moments, counts):
        _private.overwrite(buffer, value)
