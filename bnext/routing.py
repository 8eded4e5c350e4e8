"""Sends each call to the kernels where they can serve it, and through torch where they cannot."""

import warnings

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from . import _native, _private, fallback, formula, ops
from ._private import has_duals, is_observed, is_recomputing, is_recording, is_transformed
from .activations import CODES, Activation, resolve
from .autograd import run_kernels
from .call import Call, check, check_numbers, residual_fuses
from .compiled import batch_norm as compiled_batch_norm
from .compiled import variant
from .fallback import Context
from .sync import Gather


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
    plain = (
        (type(x) is Tensor or type(x) is Parameter)
        and (type(weight) is Parameter or weight is None or type(weight) is Tensor)
        and (type(bias) is Parameter or bias is None or type(bias) is Tensor)
        and (type(mean) is Tensor or mean is None or type(mean) is Parameter)
        and (type(variance) is Tensor or variance is None or type(variance) is Parameter)
        and (residual is None or type(residual) is Tensor or type(residual) is Parameter)
        and (mask is None or type(mask) is Tensor or type(mask) is Parameter)
        and (x.is_cpu or x.is_cuda)
    )
    compiling = is_dynamo_compiling()
    if plain and not compiling and not is_observed():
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
                    x, weight, bias, residual,
                    (mean, variance, batch_stats, momentum, eps, activation, mask, counter, gather),
                )  # fmt: skip
            name, parameter = resolve(activation)
            return _native.kernels.forward(
                x, weight, bias, residual, mask, mean, variance, counter, batch_stats, momentum,
                eps, CODES[name], parameter, 0, gather,
            )[0]  # fmt: skip
        except (_native.Refused, _native.Unavailable) as error:
            # Without its traceback, which would tie this frame's tensors into a cycle.
            failure = error.with_traceback(None)
        except TypeError:
            check_numbers(momentum, eps)
            raise
    name, parameter = resolve(activation)
    fields = (
        x, mean, variance, weight, bias, batch_stats, momentum, eps, name, parameter, residual,
        mask, counter,
    )  # fmt: skip
    if failure is not None:
        return _recover(Call(*fields), gather, failure)
    # Each global that Dynamo reads on the way here is a guard to check on every call.
    if plain and compiling and (expansion := variant()) and not has_duals():
        return compiled_batch_norm(*fields, expansion)
    if is_recording():
        return _record(Call(*fields), gather)
    call = Call(*fields)
    check(call, gather is not None)
    if plain and not is_transformed():
        return _under_dispatch_mode(call, gather)
    return fallback.without_kernels(call, Context.COMPILED if compiling else Context.EAGER, gather)


def _record(call: Call, gather: Gather | None) -> Tensor:
    if not torch.jit.is_tracing():
        check(call, gather is not None)
        return fallback.without_kernels(call, Context.RECORDED, gather)
    with warnings.catch_warnings():
        # The sizes that are read choose between equivalent graphs, or raise.
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        check(call, gather is not None)
        return fallback.without_kernels(call, Context.RECORDED, gather)


def _under_dispatch_mode(call: Call, gather: Gather | None) -> Tensor:
    if gather is None and ops.can_run(call):
        return fallback.with_operators(call, Context.EAGER)
    if gather is not None:
        # One rank alone may be under the mode, and it must exchange what the others do.
        with _private.without_modes():
            if not is_observed():
                activation = call.activation, call.activation_parameter
                return _again(call, activation, call.residual, gather)
    return fallback.without_kernels(call, Context.EAGER, gather)


def _again(
    call: Call, activation: Activation, residual: Tensor | None, gather: Gather | None
) -> Tensor:
    return normalize(*call[:8], activation, residual, call.mask, call.counter, gather)


def _recover(call: Call, gather: Gather | None, failure: RuntimeError) -> Tensor:
    """Explain why the kernels refused a call, or serve it another way."""
    check(call, gather is not None)
    if isinstance(failure, _native.Unavailable):
        _native.warn_once(failure)
    elif (counter := call.counter) is not None and (
        counter.dtype != torch.int64 or counter.device != call.x.device
    ):
        # `model.type(dtype)` casts the counter too, and stock counts wherever it lies.
        usable = call._replace(counter=counter.to(call.x.device, torch.int64))
        y = _again(usable, (call.activation, call.activation_parameter), call.residual, gather)
        counter.copy_(usable.counter)  # type: ignore[arg-type]
        return y
    elif not residual_fuses(call):
        z = _again(call, None, None, gather)
        return formula.add_and_activate(
            z, call.activation, call.activation_parameter, call.residual, call.mask
        )
    elif not _is_sound_without_kernels(call):
        raise failure
    return fallback.without_kernels(call, Context.EAGER, gather)


def _is_sound_without_kernels(call: Call) -> bool:
    """Whether a refused call that passed every check is one that stock accepts."""
    statistics = (call.running_mean, call.running_var)
    return (
        call.x.dim() < 2
        or any(each is not None and each.requires_grad for each in statistics)  # under no_grad
        # A tensor that has outlived its torch.func transform.
        or any(isinstance(each, Tensor) and not _private.has_storage(each) for each in call)
    )
