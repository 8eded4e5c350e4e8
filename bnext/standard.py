"""Batch norm as torch's own operator, which exporters know and compilers fold into convolutions.

Only running statistics take this route: with batch statistics the operator breaks bnext's promises
on accuracy and on the state that a bad batch leaves.
"""

import torch
from torch import Tensor

from .call import Call
from .formula import add_and_activate


def accepts(call: Call) -> bool:
    """Whether the operator can run the call: it wants one dtype for parameters and buffers."""
    mean = call.running_mean
    if call.batch_stats or call.mask is not None or mean is None:
        return False
    variance, weight, bias = call.running_var, call.weight, call.bias
    return (
        (variance is None or variance.dtype == mean.dtype)
        and (weight is None or weight.dtype == mean.dtype)
        and (bias is None or bias.dtype == mean.dtype)
    )


def normalize(call: Call, guard_gradient: bool) -> Tensor:
    """`guard_gradient` is for a graph that may be differentiated.

    The operator's CPU backward misreads a channels-last gradient that has an axis of size 1 with
    an unusual stride. A view of all of y costs nothing, and its backward copies the gradient.
    """
    y = torch.batch_norm(
        call.x,
        call.weight,
        call.bias,
        call.running_mean,
        call.running_var,
        False,
        0.0,
        call.eps,
        True if torch.jit.is_scripting() else torch.backends.cudnn.enabled,
    )
    if torch.jit.is_scripting():
        if guard_gradient and y.requires_grad and y.is_cpu:
            y = y.as_strided(y.size(), y.stride())
    elif guard_gradient and y.is_cpu:
        y = torch.ops.aten.slice(y, 0)
    return add_and_activate(y, call)
