"""Batch norm as torch's own operator, with stock's cost, accuracy and rules for the buffers.

Exporters, quantisers and compilers know that operator, and every device has it. TorchScript
compiles the functions here that take no `Call`: it folds a layer into its convolution only if the
input has no other use, and no branch puts the layer's tensors into a tuple or writes to them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activations import add_and_activate, add_residual
from ..call import Call, needs_grad
from ..checks import check_mask
from ..layout import is_channels_last, resembles_channels_last


def accepts(call: Call) -> bool:
    """The operator has no mask and no ranks, and wants one dtype for all its vectors."""
    if call.mask is not None or call.gather is not None or call.x.dim() < 2:
        return False
    mean, variance = call.running_mean, call.running_var
    if mean is not None and variance is not None and mean.dtype != variance.dtype:
        return False
    vectors = call.weight, call.bias, mean
    return call.x.dtype != torch.float64 or all(
        each is None or each.dtype == torch.float64 for each in vectors
    )


def run(call: Call) -> Tensor:
    x, mean, variance, counter = call.x, call.running_mean, call.running_var, call.counter
    # The operator's CPU backward misreads a tensor that has an axis of size 1 with an odd stride.
    # A trace is checked against a second one, made without grad.
    at_risk = (
        x.is_cpu
        and (needs_grad(call) or torch.jit.is_tracing())
        and any(isinstance(size, int | Tensor) and size == 1 for size in x.shape)
        and x.dim() in (4, 5)
        and not torch.onnx.is_in_onnx_export()
    )
    if at_risk and is_channels_last(x) and not (x.is_contiguous() or resembles_channels_last(x)):
        x = x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
    counts = call.batch_stats and x.numel() != 0
    if counts and counter is not None:
        counter.add_(1)
    if counts and call.momentum is None and mean is not None and variance is not None:
        # Reading the counter would wait for the device, and fix its value in a graph.
        batch_mean, batch_variance = mean.clone(), variance.clone()
        z = _normalize(x, batch_mean, batch_variance, call.weight, call.bias, True, 1.0, call.eps)
        mean.add_((batch_mean - mean) / counter)  # type: ignore[operator]
        variance.add_((batch_variance - variance) / counter)  # type: ignore[operator]
    else:
        momentum = call.momentum or 0.0
        z = _normalize(
            x, mean, variance, call.weight, call.bias, call.batch_stats, momentum, call.eps
        )
    if at_risk:  # a view costs nothing, and its backward copies the gradient
        z = torch.ops.aten.slice(z, 0)
    return add_and_activate(z, call.fusion, call.residual, None)


def _like(vector: Tensor | None, other: Tensor | None) -> Tensor | None:
    if vector is None or other is None or vector.dtype == other.dtype:
        return vector
    return vector.to(other.dtype)


def _normalize(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    batch_stats: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    weight = _like(weight, mean)
    bias = _like(_like(bias, weight), mean)
    return F.batch_norm(x, mean, variance, weight, bias, batch_stats, momentum, eps)


def scripted(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    add_last: bool = False,
) -> Tensor:
    """What TorchScript compiles for `bnext.batch_norm`. A mask packs the valid positions."""
    x, mean, variance = input, running_mean, running_var
    before, after = None if add_last else residual, residual if add_last else None
    if mask is None:
        z = _normalize(x, mean, variance, weight, bias, training, momentum, eps)
        if z.requires_grad and z.is_cpu:
            z = z.as_strided(z.size(), z.stride())  # for the reason in `run`
        return add_residual(add_and_activate(z, activation, before, None), after)
    check_mask(mask, x)
    rows = x.movedim(1, -1)[mask]
    if training and rows.size(0) == 1:  # it is its own mean, and the operator would refuse it
        rows = _normalize(rows.repeat(2, 1), None, None, weight, bias, True, 0.0, eps).mean(0, True)
    else:
        rows = _normalize(rows, mean, variance, weight, bias, training, momentum, eps)
    z = torch.zeros_like(x)
    z.movedim(1, -1).index_put_([mask], rows)
    return add_residual(add_and_activate(z, activation, before, mask), after, mask)
