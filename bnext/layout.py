"""The memory order in which stock batch norm returns its output, so that a later `.view` works."""

import torch
from torch import Tensor


def resembles_channels_last(x: Tensor) -> bool:
    """Whether the strides grow in the order C, W, H, (D,) N, gaps allowed."""
    rank = x.dim()
    if rank != 4 and rank != 5:
        return False
    if x.stride(1) == 0:
        return False
    extent = x.stride(1) * x.size(1)
    for axis in range(rank - 1, 1, -1):
        if x.stride(axis) < extent:
            return False
        extent = x.stride(axis) * x.size(axis)
    return x.stride(0) >= extent


def _reaches_cudnn(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    if weight is None or bias is None or x.dim() < 3 or x.dtype == torch.bfloat16:
        return False
    if x.dtype == torch.float16 and weight.dtype != torch.float32:
        return False
    if torch.jit.is_scripting():
        return True
    return torch.backends.cudnn.enabled


def becomes_contiguous(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Whether the output is contiguous. Otherwise it keeps the order of x's axes."""
    if x.is_cuda and not _reaches_cudnn(x, weight, bias):
        return False
    if (x.dim() == 4 or x.dim() == 5) and x.movedim(1, -1).is_contiguous():
        return x.is_contiguous()
    return not resembles_channels_last(x)


def empty_output(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Allocate y, or the gradient of x."""
    if becomes_contiguous(x, weight, bias):
        return torch.empty_like(x, memory_format=torch.contiguous_format)
    return torch.empty_like(x)


def is_standard(x: Tensor) -> bool:
    """Whether x is contiguous or channels-last, so that the output has its order on any device."""
    if x.is_contiguous():
        return True
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return x.dim() in formats and x.is_contiguous(memory_format=formats[x.dim()])
