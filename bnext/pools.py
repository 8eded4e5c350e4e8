"""The max-pools that the kernels fuse with a batch norm: how callers spell them, and when."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from . import _native, dispatch
from ._torch.state import is_observed
from .activations import Activation
from .call import Call
from .layout import is_channels_last, resembles_channels_last
from .modules import run_layer
from .routes import pooling
from .routes.pooling import Window

observers: list[Callable[[Any], None]] = []
"""Each is told of every layer that has just run with a pool fused."""

_WINDOWS = {
    (size, 2, padding, 1, ceil_mode): Window(size, padding, ceil_mode)
    for size, padding in ((2, 0), (3, 0), (3, 1))
    for ceil_mode in (False, True)
}


def _side(value: Any) -> int | None:
    """The one number that a setting has along both axes."""
    if type(value) is int:
        return value
    is_pair = type(value) in (tuple, list) and len(value) == 2
    return (
        value[0] if is_pair and [*map(type, value)] == [int, int] and value[0] == value[1] else None
    )


def window_of(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> Window | None:
    """From the arguments of `F.max_pool2d`. None if the kernels lack that pool."""
    if return_indices is not False or type(ceil_mode) is not bool:
        return None
    size = _side(kernel_size)
    stride = size if stride is None else _side(stride)
    settings: Any = size, stride, _side(padding), _side(dilation), ceil_mode
    return _WINDOWS.get(settings)


def describe_pool(pool: Any) -> Window | None:
    """The same for a module. Its class must match exactly, as an activation's must."""
    if type(pool) is not nn.MaxPool2d or "forward" in pool.__dict__:
        return None
    settings = pool.kernel_size, pool.stride, pool.padding, pool.dilation
    return window_of(*settings, pool.ceil_mode, pool.return_indices)


def run_pooled(layer: Any, x: Tensor, activation: Activation, window: Window) -> Tensor:
    """`run_layer`, then the pool."""
    return run_layer(layer, x, activation, run=partial(_run, layer, window))


def _run(layer: Any, window: Window, call: Call) -> Tensor:
    if not is_dynamo_compiling() and not is_observed() and _fuses(call, window):
        try:
            y = pooling.run(call, window)
        except (_native.Refused, _native.Unavailable):
            pass  # nothing has changed yet, and the usual route knows what to do
        else:
            for observe in observers:
                observe(layer)
            return y
    y = dispatch.run(call)
    return F.max_pool2d(y, window.size, 2, window.padding, ceil_mode=window.ceil_mode)


def _fuses(call: Call, window: Window) -> bool:
    x = call.x
    if not dispatch.suits_kernels(call) or call.fusion.activation not in pooling.ACTIVATIONS:
        return False
    if x.dim() != 4 or (x.is_cuda and x.numel() >= 2**31):  # the CUDA kernels count in 32 bits
        return False
    samples, channels, height, width = x.shape
    # With one channel or one position, x has both layouts, and stock picks by its unused strides.
    return (
        samples > 0
        and channels > 1
        and height * width > 1
        and window.along(min(height, width)) > 0
        and (x.is_contiguous() or (is_channels_last(x) and resembles_channels_last(x)))
    )
