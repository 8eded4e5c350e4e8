"""Batch norm as torch's own operator, which exporters know and compilers fold into convolutions.

Only running statistics take this route: with batch statistics the operator breaks bnext's promises
on accuracy and on the state that a bad batch leaves. The arguments are not bundled in a Call,
because TorchScript folds only an input that has no other use.
"""

import torch
from torch import Tensor


def accepts(
    mean: Tensor | None, variance: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> bool:
    """Whether the operator can take these: it wants one dtype for all."""
    if mean is None or variance is None:
        return False
    return (
        variance.dtype == mean.dtype
        and (weight is None or weight.dtype == mean.dtype)
        and (bias is None or bias.dtype == mean.dtype)
    )


def normalize(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    differentiable: bool,
) -> Tensor:
    """Normalise with running statistics.

    The operator's CPU backward misreads a channels-last gradient that has an axis of size 1 with
    an unusual stride. So a `differentiable` graph takes a view of all of y, which costs nothing
    and whose backward copies the gradient.
    """
    if torch.jit.is_scripting():
        y = torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, True)
        return y.as_strided(y.size(), y.stride()) if y.requires_grad and y.is_cpu else y
    cudnn = torch.backends.cudnn.enabled
    y = torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, cudnn)
    return torch.ops.aten.slice(y, 0) if differentiable and y.is_cpu else y
