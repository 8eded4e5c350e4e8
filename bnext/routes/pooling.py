"""A batch norm, its activation and a max-pool on the kernels, under autograd.

Forward takes the statistics, then pools straight from x. It keeps a byte per window: the tap, which
is the place of the maximum, counted along the window's rows. Backward spreads the gradient by
those, and is then the layer's usual one.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._torch.compiler import inline_only
from ..call import Call, Saved, needs_grad
from ..moments import widen
from ..saving import outputs, sweep
from . import gradients

ACTIVATIONS = ("identity", "relu", "relu6", "leaky_relu")


class Window(NamedTuple):
    """Of a pool with stride 2."""

    size: int
    padding: int
    ceil_mode: bool

    def along(self, length: int) -> int:
        """How many lie along a side. As in torch, none starts past the image."""
        count = (length + 2 * self.padding - self.size + self.ceil_mode) // 2 + 1
        return count - (2 * (count - 1) >= length + self.padding)


def run(call: Call, window: Window) -> Tensor:
    """x is contiguous or channels-last, and holds a window. There is no residual and no mask."""
    if not needs_grad(call):
        return _forward(call, window, False)[0]
    if call.save_memory:
        sweep.drop_earlier_outputs(call)
    y = _apply(call.x, call.weight, call.bias, call, window)
    if call.save_memory and outputs.is_worthwhile(call):
        make = partial(_pool_again, call.fusion, y.grad_fn.state[0], window)
        y.grad_fn.output = outputs.Output(y, make, call.x)
    return y


def _pool_again(fusion: Any, stats: Tensor, window: Window, x: Tensor) -> Tensor:
    return _forward(Call(x, fusion=fusion), window, False, stats)[0]


def _layout(x: Tensor) -> torch.memory_format:
    return torch.contiguous_format if x.is_contiguous() else torch.channels_last


def _forward(
    call: Call, window: Window, saves: bool, stats: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    x = call.x
    samples, channels, height, width = x.shape
    sizes = samples, channels, window.along(height), window.along(width)
    y = torch.empty(*sizes, dtype=x.dtype, device=x.device, memory_format=_layout(x))
    taps = torch.empty_like(y, dtype=torch.uint8) if saves else None
    stats = _native.kernels.statistics(call) if stats is None else stats
    _native.kernels.pool(call, stats, window.size, window.padding, y, taps)
    return y, stats, taps


class PooledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, call: Call, window: Window) -> Tensor:
        y, stats, taps = _forward(call, window, True)
        ctx.save_for_backward(x, weight, taps)  # the rest stays out for `kernels.save`'s reasons
        ctx.state = stats, bias, call.batch_stats, call.eps, call.fusion, window, _layout(x)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, taps = ctx.saved_tensors
        stats, bias, batch_stats, eps, fusion, window, layout = ctx.state
        call = Call(x, weight, bias, batch_stats=batch_stats, eps=eps, fusion=fusion)
        need_x, need_weight, need_bias, _, _ = ctx.needs_input_grad
        saved, needs = Saved(call, stats, None, None), (need_x, need_weight, need_bias, False)
        if not gradients.is_raw(grad):
            grads = gradients.backward(saved, _unpool_visibly(grad, taps, window, x), needs)
        else:
            taps = taps.contiguous(memory_format=layout)  # a saved-tensor hook may have changed it
            if not grad.is_contiguous(memory_format=layout):
                given, grad = grad, torch.empty_like(taps, dtype=grad.dtype)
                _native.kernels.copy(given, grad)
            full = torch.empty_like(x, memory_format=layout)
            _native.kernels.unpool(grad, taps, window.size, window.padding, full)
            grads = gradients.raw(saved, full, needs, owns_grad=True)
        gradients.release(ctx)
        return *grads[:3], None, None


def _unpool_visibly(grad: Tensor, taps: Tensor, window: Window, x: Tensor) -> Tensor:
    """The kernels' `unpool` in torch ops."""
    samples, channels, height, width = x.shape
    top, left = (2 * torch.arange(n, device=x.device) - window.padding for n in taps.shape[2:])
    places = (top[:, None] + taps // window.size) * width + left + taps % window.size
    wide = widen(grad).reshape(samples, channels, -1)
    zeros = torch.zeros(samples, channels, height * width, dtype=wide.dtype, device=x.device)
    return zeros.scatter_add(2, places.flatten(2), wide).view(x.shape).to(grad.dtype)


_apply = PooledFunction.apply
inline_only(PooledFunction.backward, callees_too=True)
