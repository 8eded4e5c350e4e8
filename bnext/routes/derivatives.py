"""The tangent and the second derivative of a layer, in closed form.

With n values per channel, s = 1 / sqrt(variance + eps) and h = (x - mean) * s, backward applies the
projection P(v) = v - sum(v) / n - h * sum(v * h) / n. With running statistics, P(v) = v.

A direction is a tangent or None for each of x, weight, bias and residual: here u, a, b and t.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .._torch.state import is_transformed
from ..call import Call, Gradients, Saved
from ..moments import ROWS, along_channels, unit_stats
from ..sync import Gather
from . import formula

Direction = Sequence[Tensor | None]


def add(first: Tensor | None, second: Tensor | None) -> Any:
    return second if first is None else first if second is None else first + second.to(first.dtype)


class Layer:
    """One call of a layer. `forward` and `backward` are those of `primitives`."""

    def __init__(
        self, saved: Saved, forward: Callable[..., Tensor], backward: Callable[..., Gradients]
    ) -> None:
        self.saved, self.forward, self.backward = saved, forward, backward
        self.call = saved.call
        self.stats, self.like = saved.stats, saved.call.x
        self.ones = torch.ones(
            saved.stats.size(1), dtype=saved.stats.dtype, device=saved.stats.device
        )
        self.projection: tuple[Tensor, Tensor | None] | None = None

    def tangent(self, direction: Direction) -> Tensor | None:
        """The output's: slope * (weight * s * P(u) + a * h + b + t)."""
        call = self.call
        u, a, b, z = direction
        if u is not None and self.projection is None and call.gather is None:
            z = add(z, self._projected(u, call.weight, False)[0])
        elif u is not None:
            q, _ = self.projection or self._projected(u, None, False)
            z = add(z, self._scaled(q, call.weight))
        if a is not None:
            z = self._normalized(a, b, z)
        elif b is not None:
            z = add(torch.zeros_like(self.like) if z is None else z, along_channels(b, self.like))
        return None if z is None else self._gated(z, False)[0]

    def curvature(
        self, grad: Tensor, direction: Direction, need_x: bool, need_weight: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of sum(grad * tangent(direction)), by x and by weight.

        With g = slope * grad and q = s * P(u), the second is S = sum(g * q). The first is

            a * s * P(g) - k * (s * P(g) * sum(u * h) + q * sum(g * h) + h * S),

        where k = weight * s / n with batch statistics, and 0 without.
        """
        call = self.call
        u, a, _, _ = direction
        self.like = grad  # a frozen layer has no x
        joined = call.gather is not None  # then every rank must make the same exchanges
        if joined and u is None:
            u = torch.zeros_like(grad)
        if not (need_x or need_weight or joined) or (u is None and a is None):
            return None, None
        bends = call.batch_stats and u is not None and (need_x or joined)
        g, g_sum = self._gated(grad, bends)
        by_x = by_weight = None
        if u is not None:
            q, u_sum = self.projection = self._projected(u, None, bends)
            by_weight = self._dot(g, q)
        if bends:
            parts: Any = u_sum, g_sum, by_weight
            sums, gather = torch.stack(parts), cast(Gather, call.gather)
            if joined:
                sums = gather.differentiably(sums).sum(0)
            k = self._inv_std() / -self.stats[ROWS["count"]].clamp(min=1)
            for_g, for_q, for_h = sums * (k if call.weight is None else k * call.weight)
            by_x = self._projected(g, add(for_g, a), False)[0]
            del g
            by_x = self._normalized(
                for_h, None, torch.addcmul(by_x, q, along_channels(for_q, q).to(q.dtype))
            )
        elif a is not None and need_x:
            by_x = self._projected(g, a, False)[0]
        if not need_weight or by_weight is None or call.weight is None:
            return by_x if need_x else None, None
        return by_x if need_x else None, by_weight.to(call.weight.dtype)

    def _bare(
        self, weight: Tensor | None, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Call:
        """The layer with other parameters, and no activation."""
        call = self.call
        return Call(
            call.x, weight, bias, residual, call.mask,
            batch_stats=call.batch_stats, eps=call.eps, gather=call.gather,
        )  # fmt: skip

    def _scaled(self, values: Tensor, weight: Tensor | None) -> Tensor:
        return (
            values if weight is None else (values * along_channels(weight, values)).to(values.dtype)
        )

    def _gated(self, v: Tensor, sums: bool) -> tuple[Any, Any]:
        """slope * v, and if `sums`, the sum of that times h."""
        call = self.call._replace(weight=self.ones, batch_stats=sums and self.call.batch_stats)
        if not sums and call.fusion.activation == "identity" and call.mask is None:
            return v, None
        _, total, _, gated = self.backward(
            self.saved._replace(call=call), v, (False, sums, False, True)
        )
        return gated, total

    def _projected(self, v: Tensor, weight: Tensor | None, sums: bool) -> tuple[Any, Any]:
        """weight * s * P(v), and if `sums`, sum(v * h)."""
        if self.call.gather is not None:  # the kernels take all ranks' weights to be the same
            v, weight = self._scaled(v, weight), None
        call = self._bare(self.ones if weight is None else weight)
        saved = Saved(call, self.stats, None, self.saved.strides)
        projected, total, _, _ = self.backward(saved, v, (True, sums, False, False), True)
        return projected, total

    def _normalized(self, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        """weight * h + bias + residual."""
        if self.call.gather is None:
            return self.forward(self._bare(weight, bias, residual), self.stats, True)
        z = self._scaled(self.forward(self._bare(None), self.stats, True), weight)
        return add(add(z, None if bias is None else along_channels(bias, z)), residual)

    def _dot(self, first: Tensor, second: Tensor) -> Any:
        """The sum of the product: the weight's gradient in a layer that changes nothing."""
        saved = Saved(Call(second, self.ones), unit_stats(self.ones), None, None)
        return self.backward(saved, first, (False, True, False, False))[1]

    def _inv_std(self) -> Tensor:
        """s, as a function of x if anything will differentiate it."""
        if torch.is_grad_enabled() or is_transformed():
            return formula.batch_inv_std(self.call)
        return self.stats[ROWS["inv_std"]]
