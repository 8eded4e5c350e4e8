"""The errors for arguments that do not make a batch norm."""

import torch
from torch import Tensor

from .call import Call, values_per_channel

_VECTORS = ("weight", "bias", "running_mean", "running_var")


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


def check_residual(residual: Tensor, x: Tensor) -> None:
    if not isinstance(residual, Tensor):
        raise TypeError(f"residual is a {type(residual).__name__}, expected a tensor")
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
    if x.dim() >= 2 and vector.numel() != x.size(1):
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


def _check_types(call: Call) -> None:
    for name, number in (
        ("momentum", 0.0 if call.momentum is None else call.momentum),
        ("eps", call.eps),
        ("the activation's parameter", call.fusion.parameter),
    ):
        if not isinstance(number, float | int) and not hasattr(number, "__float__"):
            raise TypeError(f"{name} is {number!r}, expected a float")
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
        if call.batch_stats and statistic.numel() > 1 and not any(statistic.stride()):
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


def check_fusion(call: Call) -> None:
    """The slope and the residual, which may not be used until after the layer has run."""
    x, slope = call.x, getattr(call.fusion, "slope", None)
    _check_types(call)
    if call.residual is not None:
        check_residual(call.residual, x)
    if slope is None or x.dim() < 2:
        return
    if slope.dim() > 1 or (slope.numel() != 1 and slope.numel() != x.size(1)):
        raise RuntimeError(
            f"the PReLU's weight has shape {list(slope.shape)}, expected [1] or [{x.size(1)}]: "
            f"one value, or one per channel of an input of shape {list(x.shape)}"
        )
    _check_channel_vector("the PReLU's weight", slope.expand(x.size(1)), x)


def checked(call: Call) -> Call:
    """Raise the error that a user should see, with the exception type that stock raises.

    Stock takes a parameter or buffer of any shape with one value per channel. They come back flat.
    """
    _check_types(call)
    x = call.x
    if x.dim() < 2:
        if x.numel() != 0:
            raise ValueError(f"input has shape {list(x.shape)}, expected at least (N, C)")
    elif (
        call.batch_stats
        and call.mask is None
        and call.gather is None
        and values_per_channel(x) == 1
    ):
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {list(x.shape)}"
        )
    if call.batch_stats and not call.eps > 0:
        raise ValueError(f"eps must be positive with batch statistics, but is {call.eps}")
    if not call.eps >= 0:
        raise ValueError(f"eps must be non-negative, but is {call.eps}")
    _check_state(call)
    if call.weight is not None:
        _check_channel_vector("weight", call.weight, x)
    if call.bias is not None:
        _check_channel_vector("bias", call.bias, x)
    if call.residual is not None:
        check_residual(call.residual, x)
    if call.mask is not None:
        check_mask(call.mask, x)
    for name in _VECTORS:
        if (vector := getattr(call, name)) is not None and vector.dim() != 1:
            flat = vector.view(-1) if name.startswith("running") else vector.reshape(-1)
            call = call._replace(**{name: flat})
    return call
