"""Frozen batch norms: modules that keep weight, bias and statistics as buffers, and apply them.

torchvision, timm, detectron2 and a dozen of Hugging Face's models each have such a class, and they
share no base. One is recognised by its `forward`, which may use nothing but a few arithmetic
methods on those buffers, and must then give batch norm's values on a sample.
"""

import dis
import functools
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..activations import resolve
from ..functional import batch_norm
from ..modules import observers
from .known import Activation
from .patches import own_method

_BUFFERS = ("weight", "bias", "running_mean", "running_var")
_NAMES = {
    *(*_BUFFERS, "eps", "drop", "act"),
    *("reshape", "view", "rsqrt", "sqrt", "to", "dtype", "requires_grad"),
    *("torch", "nn", "functional", "F", "batch_norm"),
}


class Form(NamedTuple):
    """How one class of frozen layer differs from another."""

    eps: float | None
    """The constant in its code, or None if it reads `self.eps`."""
    promotes: bool
    """Whether a half-precision input gives a float32 output, as under autocast."""
    activates: bool
    """Whether it goes on through `self.drop` and `self.act`, as timm's does."""

    def eps_of(self, layer: Any) -> float:
        return layer.eps if self.eps is None else self.eps


def form_of(module: nn.Module) -> Form | None:
    """None unless the module is a frozen batch norm."""
    if not all(name in module._buffers for name in _BUFFERS):
        return None
    forward = own_method(type(module), "forward")
    return None if forward is None else _form(forward)


def prepared(form: Form, layer: Any, x: Tensor) -> Tensor | None:
    """The input in the dtype of the layer's output, or None unless the kernels give the same."""
    buffers = layer._buffers
    for name in _BUFFERS:
        vector = buffers.get(name)
        if type(vector) is not Tensor or vector.requires_grad or vector.device != x.device:
            return None
        if x.dim() != 4 or vector.shape != x.shape[1:2] or vector.dtype != buffers["weight"].dtype:
            return None
    # Any other order of axes would be kept by the layer's arithmetic, and lost by batch norm.
    if not (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)):
        return None
    dtype = buffers["weight"].dtype
    if x.dtype == dtype:
        return x if x.is_floating_point() else None
    if dtype == torch.float32 and x.dtype in (torch.float16, torch.bfloat16):
        return x.float() if form.promotes else x
    return None


def run_frozen(
    form: Form, layer: Any, x: Tensor, activation: Activation | None, residual: Tensor | None
) -> Tensor:
    for observe in observers:
        observe(layer, x, resolve(activation), residual)
    buffers = layer._buffers
    return batch_norm(
        x, buffers["running_mean"], buffers["running_var"], buffers["weight"], buffers["bias"],
        eps=form.eps_of(layer), activation=activation, residual=residual,
    )  # fmt: skip


@functools.cache
def _form(forward: FunctionType) -> Form | None:
    code = forward.__code__
    compares = any(each.opname == "COMPARE_OP" for each in dis.get_instructions(code))
    if (
        compares
        or code.co_argcount != 2
        or code.co_freevars
        or not _NAMES.issuperset(code.co_names)
    ):
        return None
    constants = [each for each in code.co_consts if isinstance(each, float)]
    if len(constants) != ("eps" not in code.co_names):
        return None
    form = Form(constants[0] if constants else None, False, "act" in code.co_names)
    try:
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            if not all(_agrees(forward, form, grad) for grad in (False, True)):
                return None
            dtypes = {_sample(forward, torch.bfloat16, grad)[2].dtype for grad in (False, True)}
    except (AttributeError, NameError, RuntimeError, TypeError):
        return None
    return form._replace(promotes=torch.float32 in dtypes) if len(dtypes) == 1 else None


def _agrees(forward: FunctionType, form: Form, requires_grad: bool) -> bool:
    layer, x, y = _sample(forward, torch.float64, requires_grad)
    statistics = layer.running_mean, layer.running_var
    z = nn.functional.batch_norm(x, *statistics, layer.weight, layer.bias, eps=form.eps_of(layer))
    expected = layer.act(layer.drop(z)) if form.activates else z
    return y.shape == x.shape and torch.allclose(y, expected, 1e-12, 1e-12)


def _sample(forward: FunctionType, dtype: torch.dtype, requires_grad: bool) -> tuple[Any, ...]:
    """A stand-in for the layer, an input and its output. No random number is drawn."""
    values = torch.arange(1.0, 49.0, dtype=torch.float64, device="cpu").sin()
    vectors = (values[36:].view(4, 3) + 1.1).to(torch.promote_types(dtype, torch.float32))
    layer = SimpleNamespace(**dict(zip(_BUFFERS, vectors, strict=True)))
    layer.eps, layer.drop, layer.act = 0.125, torch.sin, torch.exp
    x = values[:36].view(2, 3, 2, 3).to(dtype).requires_grad_(requires_grad)
    return layer, x, forward(layer, x)
