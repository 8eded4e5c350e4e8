"""The arguments of one batch norm, and the errors for those that do not make one."""

from typing import NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
    x: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    batch_stats: bool
    momentum: float | None  # None is the cumulative average
    eps: float
    activation: str
    activation_parameter: float
    residual: Tensor | None
    mask: Tensor | None
    counter: Tensor | None  # num_batches_tracked


def values_per_channel(x: Tensor) -> int:
    count = x.size(0)
    for axis in range(2, x.dim()):
        count = count * x.size(axis)
    return count


def needs_grad(call: Call) -> bool:
    inputs = (call.x, call.weight, call.bias, call.residual)
    return torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in inputs
    )


def residual_fuses(call: Call) -> bool:
    """Whether the residual, if any, is added without broadcasting or promotion."""
    residual = call.residual
    return residual is None or (residual.shape == call.x.shape and residual.dtype == call.x.dtype)


def _check_device(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise RuntimeError(f"{name} is on {tensor.device}, expected the input's device, {x.device}")


def check_mask(mask: Tensor, x: Tensor) -> None:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"mask has dtype {mask.dtype}, expected torch.bool (True where valid)")
    expected = list(x.shape[:1]) + list(x.shape[2:])
    if list(mask.shape) != expected:
        raise RuntimeError(
            f"mask has shape {list(mask.shape)}, expected {expected}: "
            "the input's shape without the channel axis"
        )
    _check_device("mask", mask, x)


def _check_residual(residual: Tensor, x: Tensor) -> None:
    sizes = zip(reversed(residual.shape), reversed(x.shape), strict=False)
    if residual.dim() > x.dim() or any(own != 1 and own != full for own, full in sizes):
        raise RuntimeError(
            f"residual has shape {list(residual.shape)}, expected the input's, {list(x.shape)}, "
            "or one that broadcasts to it"
        )
    if residual.is_complex():
        raise RuntimeError(f"residual has dtype {residual.dtype}, expected a real one")
    _check_device("residual", residual, x)


def _check_channel_vector(name: str, vector: Tensor, x: Tensor) -> None:
    if x.dim() >= 2 and (vector.dim() != 1 or vector.size(0) != x.size(1)):
        raise RuntimeError(
            f"{name} has shape {list(vector.shape)}, expected [{x.size(1)}]: "
            f"one value per channel of an input of shape {list(x.shape)}"
        )
    if vector.dtype not in (x.dtype, torch.float32):
        also = "" if x.dtype == torch.float32 else ", or torch.float32"
        raise RuntimeError(
            f"{name} has dtype {vector.dtype}, expected the input's, {x.dtype}{also}"
        )
    _check_device(name, vector, x)


def check_numbers(momentum: object, eps: object) -> None:
    for name, number in (("momentum", 0.0 if momentum is None else momentum), ("eps", eps)):
        if not hasattr(number, "__float__"):
            raise TypeError(f"{name} is {number!r}, expected a float") from None


def _check_types(call: Call) -> None:
    for name, tensor in (
        ("input", call.x),
        ("running_mean", call.running_mean),
        ("running_var", call.running_var),
        ("weight", call.weight),
        ("bias", call.bias),
        ("residual", call.residual),
        ("mask", call.mask),
    ):
        if tensor is None and name != "input":
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, expected a tensor")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise NotImplementedError(f"{name} is not a dense tensor (layout {tensor.layout})")
    if call.x.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        raise NotImplementedError(
            f"input has dtype {call.x.dtype}, expected float64, float32, float16 or bfloat16"
        )


def _check_state(call: Call) -> None:
    for name, statistic in (("running_mean", call.running_mean), ("running_var", call.running_var)):
        if statistic is None:
            if not call.batch_stats:
                raise RuntimeError(f"{name} is None, expected a tensor in evaluation mode")
            continue
        _check_channel_vector(name, statistic, call.x)
        if statistic.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{name} requires grad, but it has no gradient: detach it")
        if call.batch_stats and statistic.numel() > 1 and statistic.stride(0) == 0:
            raise RuntimeError(f"{name} is expanded from one value, so it cannot be updated")
    if (call.running_mean is None) != (call.running_var is None):
        raise ValueError("only one of running_mean and running_var is None, expected both or none")
    if call.counter is not None:
        if call.counter.numel() != 1:
            raise RuntimeError(
                f"num_batches_tracked has shape {list(call.counter.shape)}, expected one value"
            )
    elif call.momentum is None and call.batch_stats and call.running_mean is not None:
        raise TypeError("momentum is None, expected a float: only a module counts its batches")


def check(call: Call, synchronised: bool) -> None:
    """Raise the error that a user should see, with the exception type that stock raises."""
    _check_types(call)
    x = call.x
    if x.dim() < 2:
        if x.numel() != 0:
            raise ValueError(f"input has shape {list(x.shape)}, expected at least (N, C)")
    elif call.batch_stats and call.mask is None and not synchronised and values_per_channel(x) == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {list(x.shape)}"
        )
    if call.batch_stats and not call.eps > 0:
        raise ValueError(f"eps is {call.eps}, but must be positive with batch statistics")
    if not call.eps >= 0:
        raise ValueError(f"eps is {call.eps}, but must be non-negative")
    _check_state(call)
    if call.weight is not None:
        _check_channel_vector("weight", call.weight, x)
    if call.bias is not None:
        _check_channel_vector("bias", call.bias, x)
    if call.residual is not None:
        _check_residual(call.residual, x)
    if call.mask is not None:
        check_mask(call.mask, x)
