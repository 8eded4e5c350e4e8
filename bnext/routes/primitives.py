"""The kernels' two directions as functions that can be differentiated and batched at will.

Their derivatives are made of the same two, so every order runs on the kernels. The activation is
one whose slope is piecewise constant; callers leave any other to torch.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._torch import state, transforms
from ..call import Call, Gradients, Needs, Saved, new
from ..moments import rescaled
from . import batching, derivatives, formula, library
from .batching import ELEMENTS, STATS, VECTOR

FUSED = ("identity", "relu", "relu6", "leaky_relu")


def can_serve(call: Call, batchable: bool) -> bool:
    """Whether autograd functions work under the present transforms."""
    levels = transforms.levels()
    # A function's `jvp` hides what it does from any outer jvp.
    if "Functionalize" in levels or levels.count("Jvp") > 1:
        return False
    if "Vmap" in levels and not (batchable and call.mask is None):
        return False
    return call.gather is None or not state.is_transformed()


def forward(call: Call, stats: Tensor | None = None, rescales: bool = False) -> Tensor:
    """`stats` are those of x, if they are known. `rescales` if they are for other parameters."""
    saved = Saved(call, stats, None, None)  # type: ignore[arg-type]
    if stats is not None and not (can_serve(call, True) and _are_ordinary(saved)):
        return formula.run(call, stats)
    return _run(_Forward, None, saved, (False,) * 4, rescales)[0]


def backward(saved: Saved, grad: Tensor, needs: Needs, rescales: bool = False) -> Gradients:
    call = saved.call
    need_x, need_weight, need_bias, need_residual = needs
    # A function may not return its own argument.
    passes_through = need_residual and call.fusion.activation == "identity" and call.mask is None
    needs = need_x, need_weight, need_bias, need_residual and not passes_through
    if can_serve(call, saved.gates is None and call.x is not None) and _are_ordinary(saved, grad):
        *grads, by_residual = _run(_Backward, grad, saved, needs, rescales)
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
    call = Call(x, residual=residual, fusion=call.fusion)  # type: ignore[arg-type]
    slopes = _run(_Backward, ones, saved._replace(call=call), (False, False, False, True), False)[3]
    return torch.where(slopes == 0, 0, grad * slopes)


def _are_ordinary(saved: Saved, grad: Tensor | None = None) -> bool:
    call = saved.call
    for each in (grad, call.x, call.weight, call.bias, call.residual):
        if each is not None and (
            not state.has_ordinary_memory(each) or transforms.is_legacy_batched(each)
        ):
            return False
    return True


@dataclass(slots=True)
class _Rest:
    """All that is not a tensor. Transforms would search a tuple."""

    settings: tuple[Any, ...]
    strides: Any
    needs: Needs
    rescales: bool


def _run(function: Any, grad: Tensor | None, saved: Saved, needs: Needs, rescales: bool) -> Any:
    tensors = grad, saved.stats, saved.gates, *saved.call.tensors
    records = torch.is_grad_enabled()
    if state.is_transformed() or any(
        each is not None and ((records and each.requires_grad) or not state.has_storage(each))
        for each in tensors
    ):
        return function.apply(*tensors, _Rest(saved.call.settings, saved.strides, needs, rescales))
    return function.compute(grad, saved, needs, rescales)


def _unpack(grad: Any, stats: Any, gates: Any, *others: Any) -> tuple[Any, Saved, Needs, bool]:
    """From a function's operands back to the arguments of `_run`."""
    *tensors, rest = others
    call = new(Call, (*tensors, *rest.settings))
    return grad, new(Saved, (call, stats, gates, rest.strides)), rest.needs, rest.rescales


class _Primitive(torch.autograd.Function):
    """Both take (grad, stats, gates, *call.tensors, rest)."""

    @staticmethod
    def keep(ctx: Any, inputs: tuple[Any, ...], stats: Tensor, rescales: bool) -> None:
        grad, saved, needs, _ = _unpack(*inputs)
        call = saved.call
        ctx.set_materialize_grads(False)
        residual = None if call.fusion.activation == "identity" else call.residual
        tensors = grad, saved.gates, call.x, call.weight, residual, call.mask
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        # See `kernels.save` for why these two are not saved.
        ctx.state = stats, call.bias, _Rest(call.settings, saved.strides, needs, rescales)

    @staticmethod
    def restore(ctx: Any) -> tuple[Any, Saved, Needs, bool]:
        grad, gates, x, weight, residual, mask = ctx.saved_tensors
        stats, bias, rest = ctx.state
        return _unpack(grad, stats, gates, x, weight, bias, residual, mask, None, None, None, rest)

    @staticmethod
    def of_operands(values: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        """From one value per operand, that of grad and those of `differentiable(call)`."""
        grad, _, _, x, weight, bias, residual, *_ = values
        return grad, (x, weight, bias, residual)

    @staticmethod
    def for_operands(grad: Any, others: Gradients) -> tuple[Any, ...]:
        return grad, None, None, *others, None, None, None, None, None

    @staticmethod
    def batched(function: Any, size: int, dims: tuple[Any, ...], operands: tuple[Any, ...]) -> Any:
        grad, saved, needs, rescales = _unpack(*operands)
        *tensor_dims, _ = dims
        grad_dim, at, _, _ = _unpack(*tensor_dims, operands[-1])
        grad = batching.merge(size, grad, grad_dim, ELEMENTS)
        return batching.run(
            size, at, saved, lambda wide: _run(function, grad, wide, needs, rescales), function.AXES
        )


class _Forward(_Primitive):
    AXES = ELEMENTS, STATS

    @staticmethod
    def compute(
        _: None, saved: Saved, needs: Needs, rescales: bool
    ) -> tuple[Tensor, Tensor | None]:
        call, stats = saved.call, saved.stats
        if stats is None:
            y, stats, _ = (library.train if call.batch_stats else library.forward)(
                call, False, None
            )
            return y, stats
        stats = rescaled(stats, call.weight, call.bias) if rescales else stats
        return library.apply(call._replace(gather=None), stats, False, None)[0], None

    @staticmethod
    def forward(*operands: Any) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        return _Forward.compute(*_unpack(*operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Any]) -> None:
        _, saved, _, rescales = _unpack(*inputs)
        _, stats = output
        if stats is not None:
            ctx.mark_non_differentiable(stats)
        _Primitive.keep(ctx, inputs, saved.stats if stats is None else stats, rescales)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: object) -> tuple[Any, ...]:  # type: ignore[override]
        _, saved, _, rescales = _Primitive.restore(ctx)
        _, needs = _Primitive.of_operands(ctx.needs_input_grad)
        grads = (None,) * 4 if grad is None else backward(saved, grad, needs, rescales)  # type: ignore[arg-type]
        return _Primitive.for_operands(None, grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, None]:  # type: ignore[override]
        _, saved, _, _ = _Primitive.restore(ctx)
        _, direction = _Primitive.of_operands(tangents)
        tangent = derivatives.Layer(saved, forward, backward).tangent(direction)
        return torch.zeros_like(saved.call.x) if tangent is None else tangent, None

    @staticmethod
    def vmap(info: Any, in_dims: Any, *operands: Any) -> Any:  # type: ignore[override]
        return _Primitive.batched(_Forward, info.batch_size, in_dims, operands)


class _Backward(_Primitive):
    AXES = ELEMENTS, VECTOR, VECTOR, ELEMENTS

    @staticmethod
    def compute(grad: Tensor, saved: Saved, needs: Needs, rescales: bool) -> Gradients:
        if rescales:
            saved = saved._replace(stats=rescaled(saved.stats, saved.call.weight, None))
        return library.visibly_backward(saved, grad, needs)

    @staticmethod
    def forward(*operands: Any) -> Gradients:  # type: ignore[override]
        return tuple(_Backward.compute(*_unpack(*operands)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, saved, _, rescales = _unpack(*inputs)
        _Primitive.keep(ctx, inputs, saved.stats, rescales)

    @staticmethod
    def backward(ctx: Any, *direction: Any) -> tuple[Any, ...]:
        """Backward is the transpose of the tangent, and its derivative is a symmetric Hessian."""
        grad, saved, _, _ = _Primitive.restore(ctx)
        need_grad, (need_x, need_weight, _, _) = _Primitive.of_operands(ctx.needs_input_grad)
        layer = derivatives.Layer(saved, forward, backward)
        by_x, by_weight = layer.curvature(grad, direction, need_x, need_weight)
        by_grad = layer.tangent(direction) if need_grad or saved.call.gather else None
        return _Primitive.for_operands(
            by_grad if need_grad else None, (by_x, by_weight, None, None)
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:  # type: ignore[override]
        grad, saved, needs, rescales = _Primitive.restore(ctx)
        grad_tangent, direction = _Primitive.of_operands(tangents)
        if grad_tangent is None:
            grad_tangent = torch.zeros_like(grad)
        dx, dweight, dbias, dresidual = backward(saved, grad_tangent, needs, rescales)
        need_x, need_weight, _, _ = needs
        layer = derivatives.Layer(saved, forward, backward)
        by_x, by_weight = layer.curvature(grad, direction, need_x, need_weight)
        return derivatives.add(dx, by_x), derivatives.add(dweight, by_weight), dbias, dresidual

    @staticmethod
    def vmap(info: Any, in_dims: Any, *operands: Any) -> Any:  # type: ignore[override]
        return _Primitive.batched(_Backward, info.batch_size, in_dims, operands)
