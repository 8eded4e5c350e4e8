"""Batch norm in plain torch ops, for every caller that the kernels cannot serve.

It is differentiable to any order, never reads a value on the host, and stays within the subset of
Python that TorchScript compiles.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .activations import activate
from .call import Call, values_per_channel
from .layout import becomes_contiguous


class Moments(NamedTuple):
    """Per channel. The mean is pivot + offset, in two parts so that a large one costs no digits."""

    values: Tensor  # how many: a scalar
    pivot: Tensor  # a constant to autograd
    offset: Tensor
    variance: Tensor  # biased
    drift: Tensor | None = None  # among several ranks, this one's mean less the mean of all


def zero_masked(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return x
    return torch.where(mask.unsqueeze(1), x, 0.0)


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _read_buffer(buffer: Tensor, dtype: torch.dtype) -> Tensor:
    """A trace takes a cast that does nothing for the buffer itself. TorchScript's fuser then makes
    it a new tensor, and later writes to the buffer are lost."""
    return buffer if buffer.dtype == dtype else buffer.to(dtype)


def _along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape([vector.size(0)] + [1] * (x.dim() - 2))


class _VarMean(torch.autograd.Function):
    """torch.var_mean, whose own backward reads x once more to find the mean again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
        variance, mean = torch.var_mean(x, axes, correction=0)
        ctx.save_for_backward(x, mean)
        return variance, mean

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        x, mean = ctx.saved_tensors
        by_variance, by_mean = (_along_channels(each / values_per_channel(x), x) for each in grads)
        return (x - _along_channels(mean, x)) * (2 * by_variance) + by_mean, None


def _other_axes(x: Tensor) -> list[int]:
    axes = list(range(x.dim()))
    axes.pop(1)
    return axes


def _count(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return torch.full([], values_per_channel(x), dtype=x.dtype, device=x.device)
    return mask.sum().to(x.dtype)


def batch_moments(x: Tensor, mask: Tensor | None, for_compiler: bool = False) -> Moments:
    """`for_compiler` gives up torch.func and forward AD for a shorter backward."""
    x = zero_masked(_widen(x), mask)
    axes, count = _other_axes(x), _count(x, mask)
    if mask is None and x.numel() != 0:
        # A pivot that needs no reduction lets a compiler read x once.
        pivot = x.detach()[0]
        for _ in range(2, x.dim()):
            pivot = pivot.select(1, 0)
        x = x - _along_channels(pivot, x)
        if not torch.jit.is_scripting() and for_compiler:
            variance, offset = _VarMean.apply(x, axes)
        else:
            variance, offset = torch.var_mean(x, axes, correction=0)
        return Moments(count, pivot, offset, variance)
    divisor = count.clamp(min=1)
    pivot = x.detach().sum(axes) / divisor
    shifted = zero_masked(x - _along_channels(pivot, x), mask)
    offset = shifted.sum(axes) / divisor
    centred = zero_masked(shifted - _along_channels(offset, x), mask)
    return Moments(count, pivot, offset, (centred * centred).sum(axes) / divisor)


def add_and_activate(
    z: Tensor, activation: str, parameter: float, residual: Tensor | None, mask: Tensor | None
) -> Tensor:
    """All that follows the normalisation."""
    if residual is not None:
        z = zero_masked(z + residual, mask)
    return zero_masked(activate(z, activation, parameter), mask)


def transform(call: Call, mean: Tensor, drift: Tensor | None, inv_std: Tensor) -> Tensor:
    """The output, given each channel's mean and 1 / sqrt(variance + eps).

    A batch's mean need only be close, and is a constant to autograd. What it leaves is subtracted
    after scaling, so that backward centres the gradient before it sums for the weight. Otherwise a
    gradient with a large mean would make that sum a small difference of large ones.
    """
    x, weight, bias = call.x, call.weight, call.bias
    scale = inv_std if weight is None else inv_std * weight
    z = zero_masked(_widen(x) - _along_channels(mean, x), call.mask) * _along_channels(scale, x)
    shift = bias
    if call.batch_stats:
        left = z.sum(_other_axes(z)) / _count(z, call.mask).clamp(min=1)
        if drift is not None:
            left = left - drift * scale
        shift = -left if bias is None else bias - left
    if shift is not None:
        z = z + _along_channels(shift, x)
    residual, dtype = call.residual, x.dtype
    if residual is not None and residual.dim() > 0:
        dtype = torch.promote_types(dtype, residual.dtype)
    y = add_and_activate(z, call.activation, call.activation_parameter, residual, call.mask)
    y = y.to(dtype)
    if not y.is_contiguous() and becomes_contiguous(x, weight, bias):
        y = y.contiguous()
    return y


def with_batch_moments(call: Call, moments: Moments) -> Tensor:
    # An overflowed variance becomes NaN: as infinity it would give a finite, wrong output.
    variance = torch.where(torch.isinf(moments.variance), float("nan"), moments.variance)
    mean = moments.pivot + moments.offset.detach()
    return transform(call, mean, moments.drift, torch.rsqrt(variance + call.eps))


def with_running_statistics(call: Call) -> Tensor:
    mean, variance = call.running_mean, call.running_var
    assert mean is not None and variance is not None
    dtype = torch.promote_types(call.x.dtype, torch.float32)
    # The buffers may change before backward. A compiler would drop a clone, but it keeps a stack.
    copies = torch.stack(
        [_read_buffer(mean, dtype), torch.rsqrt(_read_buffer(variance, dtype) + call.eps)]
    )
    return transform(call, copies[0], None, copies[1])


def updated_state(call: Call, moments: Moments, counts: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each buffer with its next value. `counts` is whether this batch is to be recorded."""
    mean, variance, counter = call.running_mean, call.running_var, call.counter
    updates: list[tuple[Tensor, Tensor]] = []
    if mean is not None and variance is not None:
        batch_mean = (moments.pivot + moments.offset).detach()
        unbiased = moments.variance.detach() * (moments.values / (moments.values - 1))
        momentum = call.momentum
        if momentum is None:
            assert counter is not None
            share = 1 / (counter.reshape([]).to(unbiased) + 1)
        else:
            share = torch.ones_like(moments.values) * momentum
        new_mean = (share * batch_mean + (1 - share) * _read_buffer(mean, share.dtype)).to(
            mean.dtype
        )
        new_variance = share * unbiased + (1 - share) * _read_buffer(variance, share.dtype)
        new_variance = new_variance.to(variance.dtype)
        # One overflowed batch must not spoil a channel's running statistics for good.
        usable = counts & torch.isfinite(new_mean) & torch.isfinite(new_variance)
        updates.append((mean, torch.where(usable, new_mean, mean)))
        updates.append((variance, torch.where(usable, new_variance, variance)))
    if counter is not None:
        updates.append((counter, counter + counts.to(counter)))
    return updates
