"""What the autograd functions' backward passes share, and those that raw kernels cannot serve."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .. import _native
from .._torch import state
from .._torch.state import has_storage, is_observed, keeps_graph
from ..activations import activate, zero_masked
from ..call import IDENTITY, Gradients, Needs, Saved
from ..moments import along_channels, other_axes, widen
from . import library, primitives


def is_raw(grad: Tensor) -> bool:
    """Whether backward may call the kernels behind torch's back."""
    return (
        not (is_dynamo_compiling() or is_grad_enabled() or is_observed())
        and type(grad) is Tensor
        and has_storage(grad)
    )


def raw(saved: Saved, grad: Tensor, needs: Any, owns_grad: bool = False) -> Gradients:
    """Writing over the gradient spares the page faults of a new tensor."""
    kernels = _native.kernels
    return (kernels.backward_over if owns_grad else kernels.backward)(saved, grad, needs)


def release(ctx: Any) -> None:
    """Autograd frees only what was saved, and a training loop may keep every step's loss."""
    if not is_dynamo_compiling() and not keeps_graph():
        ctx.state = ctx.stats = ctx.output = None


def backward(saved: Saved, grad: Tensor, needs: Needs) -> Gradients:
    """For a pass that is traced, batched or itself differentiated.

    It gives the gradients of `differentiable(call)`, None where `needs` is false.
    """
    # The batching of `is_grads_batched` loops over an operator, and so cannot join ranks.
    loops = saved.call.gather is not None and not state.has_storage(grad)
    if not torch.is_grad_enabled() and state.is_ordinary(grad) and not loops:
        return library.visibly_backward(saved, grad, needs)
    if saved.call.fusion.activation not in primitives.FUSED:
        grad = _through_activation(saved, grad)
        saved = saved._replace(call=saved.call._replace(residual=None, fusion=IDENTITY))
    return primitives.backward(saved, grad, needs)


def through_prelu(saved: Saved, slope: Tensor, grad: Tensor, needs: Needs) -> Gradients:
    """`backward`, and then the gradient of each channel's slope."""
    z, g = _activation_input(saved), widen(zero_masked(grad, saved.call.mask))
    by_slope = torch.where(z > 0, 0, g * z).sum(other_axes(z))
    g = torch.where(z > 0, g, g * along_channels(slope.reshape(-1), z)).to(grad.dtype)
    saved = saved._replace(call=saved.call._replace(residual=None, fusion=IDENTITY))
    return *backward(saved, g, needs), by_slope


def _activation_input(saved: Saved) -> Tensor:
    """With the bits that the forward pass had."""
    call = saved.call
    residual = None if call.residual is None else widen(call.residual)
    wide = call._replace(x=widen(call.x), residual=residual, fusion=IDENTITY)
    if wide.x.dtype != call.x.dtype:
        weight, bias = (each if each is None else widen(each) for each in (call.weight, call.bias))
        wide = wide._replace(weight=weight, bias=bias)
    return primitives.forward(wide, saved.stats)


def _through_activation(saved: Saved, grad: Tensor) -> Tensor:
    """Torch differentiates it."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        z = _activation_input(saved)
        y = activate(z, saved.call.fusion)
    return torch.autograd.grad(y, z, widen(grad), create_graph=create_graph)[0].to(grad.dtype)
