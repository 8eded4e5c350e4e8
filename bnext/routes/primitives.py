"""The kernels' two directions as functions that can be differentiated and batched at will.

Their derivatives are made of the same two, so every order runs on the kernels. The activation is
one whose slope is piecewise constant; callers leave any other to torch.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .. import _native
from .._torch import transforms
from .._torch.state import has_storage, is_observed, is_transformed
from ..call import PLAIN, Call, Gradients, Needs, Saved, new
from ..moments import rescaled
from . import batching, derivatives, formula, library
from .batching import ELEMENTS, STATS, VECTOR

FUSED = ("identity", "relu", "relu6", "leaky_relu")
_NO_NEEDS = (False, False, False, False)


def can_serve(call: Call, batchable: bool) -> bool:
    """Whether autograd functions work under the present transforms."""
    if not is_transformed():
        return True
    levels = transforms.levels()
    # A function's `jvp` hides what it does from any outer jvp.
    if call.gather is not None or "Functionalize" in levels or levels.count("Jvp") > 1:
        return False
    return "Vmap" not in levels or (batchable and call.mask is None)


def forward(call: Call, stats: Tensor | None = None, rescales: bool = False) -> Tensor:
    """`stats` are those of x, if they are known. `rescales` if they are for other parameters."""
    if stats is not None and not (
        can_serve(call, True) and _are_plain(call.x, call.weight, call.bias, call.residual)
    ):
        return formula.run(call, stats)
    rest = _Rest(call.settings, None, _NO_NEEDS, rescales)
    return _Forward.run(None, stats, None, *call.tensors, rest)[0]


def backward(saved: Saved, grad: Tensor, needs: Needs, rescales: bool = False) -> Gradients:
    call = saved.call
    need_x, need_weight, need_bias, need_residual = needs
    # A function may not return its own argument.
    passes_through = need_residual and call.fusion.activation == "identity" and call.mask is None
    needs = need_x, need_weight, need_bias, need_residual and not passes_through
    batchable = saved.gates is None and call.x is not None
    if can_serve(call, batchable) and _are_plain(grad, call.x, call.weight):
        *grads, by_residual = _Backward.run(*_pack(grad, saved, needs, rescales))
    else:
        *grads, by_residual = formula.gradients(saved, _through_slopes(saved, grad), needs)
    return *grads, grad if passes_through else by_residual


def _through_slopes(saved: Saved, grad: Tensor) -> Tensor:
    """The kernels give them: other rounding could put an element on the other side of a kink."""
    call = saved.call
    if call.fusion.activation == "identity":
        return grad
    x, residual = (None if each is None else each.detach() for each in (call.x, call.residual))
    ones = saved.stats.new_ones(grad.shape, dtype=grad.dtype) if x is None else torch.ones_like(x)
    saved = saved._replace(call=Call(x, residual=residual, fusion=call.fusion))  # type: ignore[arg-type]
    *_, slopes = _Backward.run(*_pack(ones, saved, (False, False, False, True), False))
    return torch.where(slopes == 0, 0, grad * slopes)


def _are_plain(*tensors: Tensor | None) -> bool:
    for each in tensors:
        if type(each) not in PLAIN or (each is not None and transforms.is_legacy_batched(each)):
            return False
    return True


def _is_last(*tensors: Any) -> bool:
    """Whether nothing will differentiate or batch what is computed from these."""
    if is_transformed():
        return False
    records = is_grad_enabled()
    for each in tensors:
        if isinstance(each, Tensor) and ((records and each.requires_grad) or not has_storage(each)):
            return False
    return True


def _raw_forward(call: Call, stats: Any, rescales: bool) -> Tensor:
    stats = rescaled(stats, call.weight, call.bias) if rescales else stats
    if is_observed():
        return library.apply(call, stats, False, None)[0]
    return _native.kernels.apply(new(Saved, (call, stats, None, None)), False)[0]


def _raw_backward(saved: Saved, grad: Tensor, needs: Needs, rescales: bool = False) -> Gradients:
    if rescales:
        call, stats, gates, strides = saved
        saved = new(Saved, (call, rescaled(stats, call.weight, None, False), gates, strides))
    return library.visibly_backward(saved, grad, needs)


@dataclass(slots=True)
class _Rest:
    """All that is not a tensor. Transforms would search a tuple."""

    settings: tuple[Any, ...]
    strides: Any
    needs: Needs
    rescales: bool


def _pack(grad: Tensor | None, saved: Saved, needs: Needs, rescales: bool) -> tuple[Any, ...]:
    """The operands of both functions."""
    call, stats, gates, strides = saved
    return grad, stats, gates, *call.tensors, _Rest(call.settings, strides, needs, rescales)


def _unpack(grad: Any, stats: Any, gates: Any, *others: Any) -> tuple[Any, Saved, Needs, bool]:
    *tensors, rest = others
    call = new(Call, (*tensors, *rest.settings))
    return grad, new(Saved, (call, stats, gates, rest.strides)), rest.needs, rest.rescales


def _of_operands(values: tuple[Any, ...]) -> tuple[Any, Any]:
    """From one value per operand, that of grad and those of `differentiable(call)`."""
    grad, _, _, x, weight, bias, residual, *_ = values
    return grad, (x, weight, bias, residual)


def _for_operands(grad: Any, others: Gradients) -> tuple[Any, ...]:
    return grad, None, None, *others, *_FOR_CONSTANTS


_FOR_CONSTANTS = (None,) * (len(Call(None).tensors) - len(_NO_NEEDS) + 1)  # type: ignore[arg-type]


def _keep(ctx: Any, operands: tuple[Any, ...], new_stats: Tensor | None) -> None:
    grad, (call, stats, gates, _), _, _ = _unpack(*operands)
    ctx.set_materialize_grads(False)
    residual = None if call.fusion.activation == "identity" else call.residual
    tensors = grad, gates, call.x, call.weight, residual, call.mask
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    # See `kernels.save` for why these two are not saved.
    ctx.state = stats if new_stats is None else new_stats, call.bias, operands[-1]


def _restore(ctx: Any) -> tuple[Any, Saved, Needs, bool]:
    grad, gates, x, weight, residual, mask = ctx.saved_tensors
    stats, bias, rest = ctx.state
    return _unpack(grad, stats, gates, x, weight, bias, residual, mask, None, None, None, rest)


class _Primitive(torch.autograd.Function):
    AXES: tuple[int, ...]
    """The channel axis of each result."""

    @classmethod
    def run(cls, *operands: Any) -> Any:
        return cls.forward(*operands) if _is_last(*operands) else transforms.apply(cls, operands)

    @classmethod
    def vmap(cls, info: Any, in_dims: Any, *operands: Any) -> Any:  # type: ignore[override]
        grad, saved, needs, rescales = _unpack(*operands)
        *tensor_dims, _ = in_dims
        grad_dim, dims, _, _ = _unpack(*tensor_dims, operands[-1])
        grad = batching.merge(info.batch_size, grad, grad_dim, ELEMENTS)

        def compute(wide: Saved) -> Any:
            return cls.run(*_pack(grad, wide, needs, rescales))

        return batching.run(info.batch_size, dims, saved, compute, cls.AXES)


class _Forward(_Primitive):
    AXES = ELEMENTS, STATS

    @staticmethod
    def forward(*operands: Any) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        _, (call, stats, _, _), _, rescales = _unpack(*operands)
        if stats is not None:
            return _raw_forward(call, stats, rescales), None
        y, stats, _ = (library.train if call.batch_stats else library.forward)(call, False, None)
        return y, stats

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Any]) -> None:
        _, stats = output
        if stats is not None:
            ctx.mark_non_differentiable(stats)
        _keep(ctx, inputs, stats)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: object) -> tuple[Any, ...]:  # type: ignore[override]
        _, saved, _, rescales = _restore(ctx)
        _, needs = _of_operands(ctx.needs_input_grad)
        return _for_operands(
            None, [None] * 4 if grad is None else backward(saved, grad, needs, rescales)
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, None]:  # type: ignore[override]
        _, saved, _, _ = _restore(ctx)
        _, direction = _of_operands(tangents)
        tangent = derivatives.Layer(saved, forward, backward).tangent(direction)
        return torch.zeros_like(saved.call.x) if tangent is None else tangent, None


class _Backward(_Primitive):
    AXES = ELEMENTS, VECTOR, VECTOR, ELEMENTS

    @staticmethod
    def forward(*operands: Any) -> Gradients:  # type: ignore[override]
        grad, saved, needs, rescales = _unpack(*operands)
        return _raw_backward(saved, grad, needs, rescales)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _keep(ctx, inputs, None)

    @staticmethod
    def backward(ctx: Any, *direction: Any) -> tuple[Any, ...]:
        """Backward is the transpose of the tangent, and its derivative is a symmetric Hessian."""
        grad, saved, _, _ = _restore(ctx)
        need_grad, (need_x, need_weight, _, _) = _of_operands(ctx.needs_input_grad)
        if (
            not is_grad_enabled()
            and _is_last(grad, saved.stats, *direction)
            and _are_plain(*direction)
        ):
            layer = derivatives.Layer(saved, _raw_forward, _raw_backward)
        else:
            layer = derivatives.Layer(saved, forward, backward)
        by_x, by_weight = layer.curvature(grad, direction, need_x, need_weight)
        by_grad = layer.tangent(direction) if need_grad or saved.call.gather else None
        return _for_operands(by_grad if need_grad else None, (by_x, by_weight, None, None))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:  # type: ignore[override]
        grad, saved, needs, rescales = _restore(ctx)
        grad_tangent, direction = _of_operands(tangents)
        if grad_tangent is None:
            grad_tangent = torch.zeros_like(grad)
        dx, dweight, dbias, dresidual = backward(saved, grad_tangent, needs, rescales)
        need_x, need_weight, _, _ = needs
        layer = derivatives.Layer(saved, forward, backward)
        by_x, by_weight = layer.curvature(grad, direction, need_x, need_weight)
        return derivatives.add(dx, by_x), derivatives.add(dweight, by_weight), dbias, dresidual
