"""The memory order in which stock batch norm returns its output, so that a later `.view` works."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    """Whether x has that memory format, which torch has for ranks 4 and 5."""
    return x.dim() in (4, 5) and x.movedim(1, -1).is_contiguous()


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
    return torch.backends.cudnn.enabled


def becomes_contiguous(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Whether the output is contiguous. Otherwise it keeps the order of x's axes."""
    if x.is_cuda and not _reaches_cudnn(x, weight, bias):
        return False
    if is_channels_last(x):
        return x.is_contiguous()
    return not resembles_channels_last(x)


def empty_output(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, strides: Sequence[int] | None = None
) -> Tensor:
    """Allocate y, or the gradient of x."""
    if strides is not None:
        return x.new_empty_strided(x.shape, strides)
    if becomes_contiguous(x, weight, bias):
        return torch.empty_like(x, memory_format=torch.contiguous_format)
    return torch.empty_like(x)
