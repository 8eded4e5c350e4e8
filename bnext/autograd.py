"""The kernels under autograd. Every line here runs on each eager call, and is kept short."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from . import _native, _private, gradients
from ._private import has_storage, is_observed, keeps_graph
from .activations import CODES, resolve
from .layout import is_standard


class BatchNormFunction(torch.autograd.Function):
    """The autograd function under bnext's layers and `bnext.batch_norm`.

    `apply` takes the arguments of `bnext.batch_norm`, in order and by position.
    """

    @classmethod
    def apply(cls, input: Tensor, running_mean: Any, running_var: Any, *rest: Any) -> Tensor:
        # Called directly, it needs the routing that its usual callers have been through.
        from .routing import normalize

        defaults = (None, None, False, 0.1, 1e-5, None, None, None, None, None)
        return normalize(input, running_mean, running_var, *rest, *defaults[len(rest) :])

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        constants: tuple[Any, ...],
    ) -> Tensor:
        # Autograd spends time on each argument, so those without a gradient come as one.
        mean, variance, training, momentum, eps, activation, mask, counter, gather = constants
        if activation is None:
            code, parameter, residual_to_save = 0, 1.0, None
        else:
            name, parameter = resolve(activation)
            code = CODES[name]
            residual_to_save = residual if code else None
        # The order of the gates is that of x, which backward must be able to reproduce.
        keep = 2 if residual_to_save is not None and is_standard(x) else 1
        y, stats, gates = _native.kernels.forward(
            x, weight, bias, residual, mask, mean, variance, counter, training, momentum, eps,
            code, parameter, keep, gather,
        )  # fmt: skip
        strides = None
        if gates is not None:
            residual_to_save, strides = None, x.stride()
        ctx.save_for_backward(x, weight, residual_to_save, mask, gates)
        # As in stock, the bias may be edited before backward. Saved-tensor hooks may round what
        # they get, which the statistics would not survive.
        ctx.state = bias, stats, training, code, parameter, eps, gather, strides
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, residual, mask, gates = ctx.saved_tensors
        bias, stats, training, code, parameter, eps, gather, strides = ctx.state
        if strides is not None and x.stride() != strides:  # a saved-tensor hook changed them
            x = x.new_empty_strided(x.shape, strides).copy_(x)
        need_x, need_weight, need_bias, need_residual, _ = ctx.needs_input_grad
        compiling = is_dynamo_compiling()
        if (
            compiling
            or is_grad_enabled()
            or is_observed()
            or type(grad) is not Tensor
            or not has_storage(grad)
        ):
            saved = gradients.Saved(
                x, weight, bias, residual, mask, stats, gates, training, code, parameter
            )
            dx, dweight, dbias, dresidual = gradients.backward(
                grad, saved, eps, (need_x, need_weight, need_bias, need_residual), gather
            )
        else:
            dx, dweight, dbias, dresidual = _native.kernels.backward(
                grad, x, weight, bias, residual, mask, stats, gates, training, code, parameter,
                need_x, need_weight, need_bias, need_residual, gather,
            )  # fmt: skip
        # Autograd frees only what was saved, and a training loop may keep every step's loss.
        if not compiling and not keeps_graph():
            ctx.state = None
        return dx, dweight, dbias, dresidual, None


run_kernels = _private.raw_apply(BatchNormFunction)
