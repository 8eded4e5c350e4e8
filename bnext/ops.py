"""The kernels as torch.library operators, which torch.compile and dispatch modes can see.

The operators change no argument. A graph updates the running statistics itself, from `stats`, so
that a compiler which recomputes a checkpointed forward neither repeats the update nor keeps the
buffers for backward.
"""

from typing import Any

import torch
from torch import Tensor

from . import _native, _private
from .call import Call, residual_fuses
from .formula import Moments
from .layout import empty_output

ROWS = {name: row for row, name in enumerate(_native.kernels.STATS)}

# The kernels take any strides, so a compiler may keep the layout that suits its convolutions.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)

library = torch.library.Library("bnext", "DEF")
library.define(
    "forward(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mask, "
    "Tensor? running_mean, Tensor? running_var, float eps, int activation, float parameter) "
    "-> (Tensor, Tensor)",
    tags=_TAGS,
)
library.define(
    "backward(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mask, "
    "Tensor stats, Tensor? gates, bool batch_stats, int activation, float parameter, "
    "bool[4] needs) -> Tensor[]",
    tags=_TAGS,
)
# It takes no tensor, so that a compiler merges the calls of all the layers in a graph.
library.define("is_first_pass(Device device) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))


def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    activation: int,
    parameter: float,
) -> tuple[Tensor, Tensor | None]:
    """Return (y, stats). It uses batch statistics unless running ones are given."""
    return _native.kernels.forward(
        x, weight, bias, residual, mask, mean, variance, None, mean is None, 0.0, eps,
        activation, parameter, 1, None,
    )[:2]  # fmt: skip


def _fake_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return empty_output(x, weight, bias), x.new_empty((len(ROWS), x.size(1)), dtype=dtype)


def _backward(*arguments: Any) -> list[Tensor]:
    """Return those gradients of (x, weight, bias, residual) that the last argument asks for."""
    grads = _native.kernels.backward(*arguments[:-1], *arguments[-1], None)  # type: ignore[call-arg]
    return [grad for grad in grads if grad is not None]


def _fake_backward(_: Tensor, x: Tensor, weight: Any, bias: Any, *rest: Any) -> list[Tensor]:
    return [
        empty_output(x, weight, bias) if like is x else torch.empty_like(like)
        for like, needed in zip((x, weight, bias, x), rest[-1], strict=True)
        if needed
    ]


def _is_first_pass(device: torch.device) -> Tensor:
    return torch.full((), not _private.is_recomputing(), device=device)


def _fake_is_first_pass(device: torch.device) -> Tensor:
    return torch.empty((), dtype=torch.bool, device=device)


for _name, _real, _fake in (
    ("forward", _forward, _fake_forward),
    ("backward", _backward, _fake_backward),
    ("is_first_pass", _is_first_pass, _fake_is_first_pass),
):
    library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"bnext::{_name}", _fake, lib=library)


def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    stats: Tensor,
    gates: Tensor | None,
    batch_stats: bool,
    activation: int,
    parameter: float,
    needs: tuple[bool, ...],
) -> list[Tensor | None]:
    """The kernels' backward, through its operator."""
    # An operator may not return its own argument.
    passes_through = needs[3] and activation == 0 and mask is None
    asked = [*needs[:3], needs[3] and not passes_through]
    computed = torch.ops.bnext.backward(
        grad, x, weight, bias, residual, mask, stats, gates, batch_stats, activation, parameter,
        asked,
    )  # fmt: skip
    remaining = iter(computed)
    grads = [next(remaining) if needed else None for needed in asked]
    return [*grads[:3], grad] if passes_through else grads


def can_run(call: Call) -> bool:
    """Whether the operators serve a checked call. Its tensors may be a compiler's stand-ins."""
    if call.x.numel() == 0 or not residual_fuses(call):
        return False
    device = call.x.device
    try:
        with _private.without_modes():
            _forward(torch.empty(0, 0, device=device), None, None, None, None, None, None, 1, 0, 0)
    except _native.Unavailable as reason:
        _native.warn_once(reason)
        return False
    return True


def moments(stats: Tensor, eps: float) -> Moments:
    """The batch's moments. The variance is as precise as its only use, variance + eps, can tell."""
    variance = (1 / stats[ROWS["inv_std"]].square() - eps).clamp(min=0)
    return Moments(
        stats[ROWS["count"], 0], stats[ROWS["mean_hi"]], stats[ROWS["mean_lo"]], variance
    )
