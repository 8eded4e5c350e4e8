"""Batch norm in plain torch ops, with the kernels' accuracy and their rules for the buffers.

It is differentiable to any order, and never reads a value on the host.
"""

from typing import Any

import torch
from torch import Tensor

from .. import moments
from .._torch.state import assert_on_device, overwrite
from ..activations import add_and_activate, zero_masked
from ..call import Call, Gradients, Needs, Saved
from ..layout import becomes_contiguous
from ..moments import ROWS, Moments, along_channels, widen


def run(call: Call, stats: Tensor | None = None) -> Tensor:
    """The kernels' `stats` may stand in for running statistics."""
    x, weight, bias, residual = call.x, call.weight, call.bias, call.residual
    if x.dim() < 2:  # it is empty, and the parameters still get gradients of zero
        return x * sum(each.sum() for each in (weight, bias) if each is not None)
    dtype = x.dtype
    if residual is not None and residual.dim() > 0:
        dtype = torch.promote_types(dtype, residual.dtype)
    y = add_and_activate(_normalize(call, stats), call.fusion, residual, call.mask).to(dtype)
    return y.contiguous() if not y.is_contiguous() and becomes_contiguous(x, weight, bias) else y


def gradients(saved: Saved, grad: Tensor, needs: Needs) -> Gradients:
    """Backward, from the gradient of the activation's input."""
    call, axes = saved.call, moments.other_axes(grad)
    grad = zero_masked(grad, call.mask)
    g = centred = widen(grad)
    need_x, need_weight, _, _ = needs
    by_bias, by_weight, scale = g.sum(axes), None, saved.stats[ROWS["inv_std"]]
    if call.batch_stats:
        batch, drift = _batch(call)
        h = _transform(
            call._replace(weight=None, bias=None),
            _mean(batch),
            drift,
            scale := _inv_std(call, batch),
        )
        h, values = zero_masked(h, call.mask), batch.values.clamp(min=1)
        mean = _total(call, by_bias) / values
        centred = zero_masked(g - along_channels(mean, g), call.mask)
        slope = (centred * h).sum(axes)
        by_weight = slope if call.gather is None else slope + mean * h.sum(axes)
        centred = centred - h * along_channels(_total(call, slope) / values, g)
    elif need_weight:
        h = _normalize(call._replace(weight=None, bias=None), saved.stats)
        by_weight = (g * h).sum(axes)
    scale = scale if call.weight is None else scale * call.weight
    results = centred * along_channels(scale, g) if need_x else None, by_weight, by_bias, grad
    likes: Any = grad, call.weight, call.bias, grad
    return [
        result.to(like.dtype) if need and result is not None else None
        for result, like, need in zip(results, likes, needs, strict=True)
    ]


def batch_inv_std(call: Call) -> Tensor:
    return _inv_std(call, _batch(call)[0])


def _batch(call: Call) -> tuple[Moments, Tensor | None]:
    batch = moments.of_batch(call.x, call.mask)
    return (batch, None) if call.gather is None else _join(batch, call.gather)


def _total(call: Call, sums: Tensor) -> Tensor:
    gather: Any = call.gather
    return sums if gather is None else gather.differentiably(sums[None]).sum((0, 1))


def _mean(batch: Moments) -> Tensor:
    return batch.pivot + batch.offset.detach()


def _inv_std(call: Call, batch: Moments) -> Tensor:
    # An overflowed variance becomes NaN: as infinity it would give a finite, wrong output.
    return torch.rsqrt(
        torch.where(torch.isinf(batch.variance), float("nan"), batch.variance) + call.eps
    )


def _normalize(call: Call, stats: Tensor | None) -> Tensor:
    """The layer alone, in float32 at least."""
    if call.batch_stats:
        batch, drift = _batch(call)
        z = _transform(call, _mean(batch), drift, _inv_std(call, batch))
        record(call, batch)
        return z
    if stats is not None:
        return _transform(call, stats[ROWS["mean_hi"]], None, stats[ROWS["inv_std"]])
    dtype = torch.promote_types(call.x.dtype, torch.float32)
    mean, variance = _read(call.running_mean, dtype), _read(call.running_var, dtype)
    # The buffers may change before backward. A compiler would drop a clone, but it keeps a stack.
    copies = torch.stack([mean, torch.rsqrt(variance + call.eps)])
    return _transform(call, copies[0], None, copies[1])


def _read(buffer: Any, dtype: torch.dtype) -> Tensor:
    """A trace takes a cast that does nothing for the buffer itself. TorchScript's fuser then makes
    it a new tensor, and later writes to the buffer are lost."""
    return buffer if buffer.dtype == dtype else buffer.to(dtype)


def _transform(call: Call, mean: Tensor, drift: Tensor | None, inv_std: Tensor) -> Tensor:
    """`drift` is this rank's mean less the mean of all ranks.

    A batch's mean need only be close, and is a constant to autograd. What it leaves is subtracted
    after scaling, so that backward centres the gradient before it sums for the weight. Otherwise a
    gradient with a large mean would make that sum a small difference of large ones.
    """
    x, shift = call.x, call.bias
    scale = inv_std if call.weight is None else inv_std * call.weight
    z = zero_masked(widen(x) - along_channels(mean, x), call.mask) * along_channels(scale, x)
    if call.batch_stats:
        left = z.sum(moments.other_axes(z)) / moments.count(z, call.mask).clamp(min=1)
        if drift is not None:
            left = left - drift * scale
        shift = -left if shift is None else shift - left
    return z if shift is None else z + along_channels(shift, x)


def _join(local: Moments, gather: Any) -> tuple[Moments, Tensor]:
    # The kernels send other fields in the same shape. A negative count tells the two apart.
    marked = (-1 - local.values).expand_as(local.pivot)
    fields = torch.stack((marked, local.pivot, local.offset, local.variance))
    marks, pivots, offsets, variances = gather.differentiably(fields).unbind(1)
    counts = -1 - marks.detach()
    assert_on_device(
        (counts >= 0).all(),
        "this rank runs SyncBatchNorm through torch while another runs bnext's kernels. "
        "Give every rank a build with kernels for its device, and the same kind of input.",
    )
    joined, drifts = moments.merge(Moments(counts, pivots.detach(), offsets, variances))
    return joined._replace(values=joined.values.amax()), drifts[gather.rank]


def record(call: Call, batch: Moments) -> None:
    """Bring the buffers up to date, by the rules of `record` in csrc/math/finalize.h."""
    counter, counts = call.counter, batch.values >= 2
    if call.running_mean is not None and call.running_var is not None:
        buffers = call.running_mean, call.running_var
        unbiased = batch.variance.detach() * (batch.values / (batch.values - 1))
        if call.momentum is None:
            assert counter is not None
            share = 1 / (counter.reshape([]).to(unbiased) + 1)
        else:
            share = torch.ones_like(batch.values) * call.momentum
        mean, variance = (
            share * value + (1 - share) * _read(buffer, share.dtype)
            for buffer, value in zip(
                buffers, ((batch.pivot + batch.offset).detach(), unbiased), strict=True
            )
        )
        fits = _fits(mean, call.running_mean) & _fits(variance, call.running_var)
        for buffer, value in zip(buffers, (mean, variance), strict=True):
            if buffer.dtype in (torch.float16, torch.bfloat16):
                value = _dithered(value, buffer.dtype, _noise(counter, unbiased))
            value = torch.where(
                fits, value.to(buffer.dtype), float("nan") if call.momentum is None else buffer
            )
            overwrite(buffer, torch.where(counts, value, buffer))
    if counter is not None:
        overwrite(counter, counter + counts.to(counter))


def _fits(value: Tensor, buffer: Tensor) -> Tensor:
    return value.abs() <= torch.finfo(buffer.dtype).max


def _spacing(value: Tensor, dtype: torch.dtype) -> Tensor:
    info = torch.finfo(dtype)
    # Far enough above float32's subnormals that flushing them cannot make this zero.
    lowest = max(info.smallest_normal, 2.0**-100)
    return value.abs().clamp(min=lowest).log2().floor().exp2() * info.eps


def _noise(counter: Tensor | None, unbiased: Tensor) -> Tensor:
    """In [0, 1), in steps of 2^-12."""
    if counter is None:
        return (unbiased / _spacing(unbiased, torch.float16) * 4096).floor() % 4096 / 4096
    golden = (counter.reshape([]).long() % 2**31 * 0x9E3779B9 + 2**31) % 2**32
    return (golden // 2**20).to(unbiased) / 4096


def _dithered(value: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    spacing = _spacing(value, dtype)
    return (value.abs() / spacing + noise).floor() * spacing * value.sign()
