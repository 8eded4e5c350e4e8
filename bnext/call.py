"""One batch norm's arguments, and what its forward pass leaves for backward.

The compiled module reads these very tuples, and the operators' schemas come from their fields.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

PLAIN = (Tensor, torch.nn.Parameter, type(None))
"""The types that the kernels take for an optional tensor."""


class Fusion(NamedTuple):
    """What follows the normalisation and the residual."""

    activation: str
    parameter: float  # such as leaky_relu's slope


IDENTITY = Fusion("identity", 1.0)


class EagerFusion(NamedTuple):
    """A Fusion with parts that only an eager call fuses. Any other route runs them separately."""

    activation: str
    parameter: float
    adds_last: bool = False  # the residual comes after the activation
    slope: Tensor | None = None  # prelu's: one, or one per channel


class Call(NamedTuple):
    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    mask: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    counter: Tensor | None = None  # num_batches_tracked
    batch_stats: bool = False
    momentum: float | None = None  # None is the cumulative average
    eps: float = 0.0
    save_memory: bool = False  # let the output be dropped, and rebuilt for backward
    fusion: Fusion | EagerFusion = IDENTITY
    gather: Callable[[Tensor], Tensor] | None = None  # joins the ranks of a synchronised layer

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[:_TENSORS]

    @property
    def settings(self) -> tuple[Any, ...]:
        """The fields after the tensors."""
        return self[_TENSORS:]


_TENSORS = Call._fields.index("batch_stats")


class Saved(NamedTuple):
    call: Call  # without the buffers, and without the tensors that backward will not read
    stats: Tensor  # the rows that `_bnext.STATS` names
    gates: Tensor | None  # the slopes of relu or relu6, one bit each
    strides: Sequence[int] | None  # y's, where the gates or a dropped x make them matter


new = tuple.__new__
"""`new(Call, fields)` takes half the time of `Call(*fields)`."""

Needs = tuple[bool, bool, bool, bool]
"""Whether each of `differentiable(call)` needs its gradient."""
Gradients = Sequence[Tensor | None]


def differentiable(call: Call) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    return call.x, call.weight, call.bias, call.residual


def needs_grad(call: Call) -> bool:
    return torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in differentiable(call)
    )


def residual_fuses(call: Call) -> bool:
    """Whether the residual, if any, is added without broadcasting or promotion."""
    residual = call.residual
    return residual is None or (residual.shape == call.x.shape and residual.dtype == call.x.dtype)


def values_per_channel(x: Tensor) -> int:
    count = x.size(0)
    for axis in range(2, x.dim()):
        count = count * x.size(axis)
    return count
