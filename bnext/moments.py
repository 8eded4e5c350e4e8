"""A batch's count, mean and variance per channel, in torch ops."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import _native
from .activations import zero_masked
from .call import values_per_channel

ROWS = {name: row for row, name in enumerate(_native.kernels.STATS)}


class Moments(NamedTuple):
    """The mean is pivot + offset, in two parts so that a large one costs no digits."""

    values: Tensor  # how many: a scalar, or one per channel
    pivot: Tensor  # a constant to autograd
    offset: Tensor
    variance: Tensor  # biased


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape([vector.size(0)] + [1] * (x.dim() - 2))


def other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def count(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return torch.full([], values_per_channel(x), dtype=x.dtype, device=x.device)
    return mask.sum().to(x.dtype)


def of_batch(x: Tensor, mask: Tensor | None) -> Moments:
    x = zero_masked(widen(x), mask)
    axes, values = other_axes(x), count(x, mask)
    if mask is None and x.numel() != 0:
        # A pivot that needs no reduction lets a compiler read x once.
        pivot = x.detach()[0]
        for _ in range(2, x.dim()):
            pivot = pivot.select(1, 0)
        variance, offset = torch.var_mean(x - along_channels(pivot, x), axes, correction=0)
        return Moments(values, pivot, offset, variance)
    divisor = values.clamp(min=1)
    pivot = x.detach().sum(axes) / divisor
    shifted = zero_masked(x - along_channels(pivot, x), mask)
    offset = shifted.sum(axes) / divisor
    centred = zero_masked(shifted - along_channels(offset, x), mask)
    return Moments(values, pivot, offset, (centred * centred).sum(axes) / divisor)


def merge(parts: Moments) -> tuple[Moments, Tensor]:
    """The moments of all the values, and each part's mean less their mean.

    Every field of `parts` is (parts, channels).
    """
    total = parts.values.sum(0)
    shares = parts.values / total.clamp(min=1)
    pivot = (shares * parts.pivot).sum(0)
    means = torch.where(parts.values > 0, parts.pivot - pivot + parts.offset, 0)
    offset = (shares * means).sum(0)
    drifts = means - offset
    # Any sum that rounding leaves them would reach the weight's gradient, times the count.
    drifts = drifts - (shares * drifts).sum(0)
    variance = (shares * (parts.variance + drifts.square())).sum(0)
    return Moments(total, pivot, offset, variance), drifts


def from_stats(stats: Tensor, eps: float) -> Moments:
    """From the kernels. The variance is as precise as its only use, variance + eps, can tell."""
    variance = (1 / stats[ROWS["inv_std"]].square() - eps).clamp(min=0)
    return Moments(
        stats[ROWS["count"], 0], stats[ROWS["mean_hi"]], stats[ROWS["mean_lo"]], variance
    )


def rescaled(
    stats: Tensor, weight: Tensor | None, bias: Tensor | None, shifts: bool = True
) -> Tensor:
    """The kernels' statistics for the same input, under other parameters.

    Backward without an activation does not read the shift.
    """
    stats = stats.clone()
    scale, inv_std = stats[ROWS["scale"]], stats[ROWS["inv_std"]]
    scale.copy_(inv_std) if weight is None else torch.mul(inv_std, weight.detach(), out=scale)
    if shifts:
        shift = torch.mul(stats[ROWS["mean_lo"]], scale, out=stats[ROWS["shift"]]).neg_()
        if bias is not None:
            shift.add_(bias.detach())
    return stats


def unit_stats(ones: Tensor) -> Tensor:
    """The kernels' statistics for a layer that changes nothing."""
    zeros = torch.zeros_like(ones)
    return torch.stack([ones if name in ("scale", "inv_std") else zeros for name in ROWS])
