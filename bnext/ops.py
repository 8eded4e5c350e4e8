"""The kernels as torch.library operators, which torch.compile and dispatch modes can see.

`train` updates the running statistics in the kernel, as an eager call does. `forward` changes no
argument, and the graph updates them from `stats`. That costs more launches, but a compiler which
recomputes `forward` neither repeats the update nor keeps the buffers for backward.

The gates' bits follow the memory order of x, which a compiler may change between the two
directions. So an operator that makes or reads them is told an `order`, and brings x into it.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import _native, _private
from ._inductor import call_directly
from ._private import is_recomputing
from .call import Call, residual_fuses
from .formula import Moments
from .layout import empty_output

ROWS = {name: row for row, name in enumerate(_native.kernels.STATS)}

Order = torch.memory_format | None
Outputs = tuple[Tensor, Tensor | None, Tensor | None]

# Inductor makes images channels-last wherever that suits its convolutions, and leaves the rest.
_STABLE_ORDERS = {
    2: torch.contiguous_format,
    3: torch.contiguous_format,
    4: torch.channels_last,
    5: torch.channels_last_3d,
}

library = torch.library.Library("bnext", "DEF")


def _revision() -> str:
    build = Path(_native.kernels.__file__).stat()
    digest = hashlib.sha256(repr((build.st_size, build.st_mtime)).encode())
    for file in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


REVISION = _revision()
"""Identifies this code and build, which decide the graph, its outputs' sizes and its wrapper.

Torch's caches on disk know a graph only by its operators and their arguments, so this is one.
"""


def _operator(
    schema: str, fake: Callable[..., Any], like_x: tuple[int, ...] = ()
) -> Callable[[Any], Any]:
    """Define an operator whose implementation is the decorated function.

    After the schema's arguments, that may be given tensors to put the outputs `like_x` into.
    """
    name = schema.partition("(")[0]

    def define(real: Any) -> Any:
        # The kernels take any strides, so a compiler may keep the layout of its convolutions.
        library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
        library.impl(name, real, "CompositeExplicitAutograd")
        operator = getattr(torch.ops.bnext, name).default
        operator.direct = real

        def traced(*arguments: Any) -> Any:
            call_directly(operator, like_x)  # not at import, which it would slow down
            return fake(*arguments)

        torch.library.register_fake(operator, traced, lib=library)
        return real

    return define


def _fake_forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Outputs:
    channels, gates = x.size(1), None
    if (order := rest[-2]) is not None:
        x = x.contiguous(memory_format=order)
        inner = int(x.stride(1))
        sizes = int(x.numel() // channels // inner), int(channels), inner
        with _private.without_modes():
            like = torch.empty(0, dtype=x.dtype, device=x.device)
        gates = x.new_empty(_native.kernels.gate_bytes(like, *sizes), dtype=torch.uint8)
    dtype = torch.promote_types(x.dtype, torch.float32)
    return empty_output(x, weight, bias), x.new_empty((len(ROWS), channels), dtype=dtype), gates


_INPUTS = "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mask"
_SETTINGS = "int activation, float parameter, MemoryFormat? order"


@_operator(
    f"forward({_INPUTS}, Tensor? running_mean, Tensor? running_var, float eps, {_SETTINGS}, "
    "str revision) -> (Tensor, Tensor, Tensor)",
    _fake_forward,
    like_x=(0,),
)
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
    order: Order,
    revision: str,
    into_y: Tensor | None = None,
) -> Outputs:
    """Return (y, stats, gates). It uses batch statistics unless running ones are given."""
    return _native.kernels.forward(
        x if order is None else x.contiguous(memory_format=order), weight, bias, residual, mask,
        mean, variance, None, mean is None, 0.0, eps, activation, parameter,
        1 if order is None else 2, None, into_y,
    )  # fmt: skip


@_operator(
    f"train({_INPUTS}, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? counter, "
    f"float? momentum, float eps, {_SETTINGS}, str revision) -> (Tensor, Tensor, Tensor)",
    _fake_forward,
    like_x=(0,),
)
def _train(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    counter: Tensor | None,
    momentum: float | None,
    eps: float,
    activation: int,
    parameter: float,
    order: Order,
    revision: str,
    into_y: Tensor | None = None,
) -> Outputs:
    if is_recomputing():  # a checkpoint around a compiled graph runs that graph twice
        mean = variance = counter = None
    return _native.kernels.forward(
        x if order is None else x.contiguous(memory_format=order), weight, bias, residual, mask,
        mean, variance, counter, True, momentum, eps, activation, parameter,
        1 if order is None else 2, None, into_y,
    )  # fmt: skip


def _fake_backward(
    _: Tensor, x: Tensor, weight: Any, bias: Any, *rest: Any
) -> tuple[Tensor | None, ...]:
    order, need_x, need_weight, need_bias, need_residual = rest[-6:-1]
    if order is not None:
        x = x.contiguous(memory_format=order)
    return (
        empty_output(x, weight, bias) if need_x else None,
        torch.empty_like(weight) if need_weight else None,
        torch.empty_like(bias) if need_bias else None,
        empty_output(x, weight, bias) if need_residual else None,
    )


@_operator(
    f"backward(Tensor grad, {_INPUTS}, Tensor stats, Tensor? gates, bool batch_stats, {_SETTINGS}, "
    "bool need_x, bool need_weight, bool need_bias, bool need_residual, str revision) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _fake_backward,
    like_x=(0, 3),
)
def _backward(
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
    order: Order,
    need_x: bool,
    need_weight: bool,
    need_bias: bool,
    need_residual: bool,
    revision: str,
    into_x: Tensor | None = None,
    into_residual: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    return _native.kernels.backward(
        grad, x if order is None else x.contiguous(memory_format=order), weight, bias, residual,
        mask, stats, gates, batch_stats, activation, parameter, need_x, need_weight, need_bias,
        need_residual, None, into_x, into_residual,
    )  # fmt: skip


# It takes no tensor, so that a compiler merges the calls of all the layers in a graph.
@_operator(
    "is_first_pass(Device device) -> Tensor",
    lambda device: torch.empty((), dtype=torch.bool, device=device),
)
def _is_first_pass(device: torch.device) -> Tensor:
    return torch.full((), not is_recomputing(), device=device)


def can_run(call: Call) -> bool:
    """Whether the operators serve a checked call. Its tensors may be a compiler's stand-ins."""
    if call.x.numel() == 0 or not residual_fuses(call):
        return False
    device = call.x.device
    try:
        with _private.without_modes():
            empty = torch.empty(0, 0, device=device)
            _forward(empty, None, None, None, None, None, None, 1, 0, 0, None, REVISION)
    except _native.Unavailable as reason:
        _native.warn_once(reason)
        return False
    return True


def can_update(call: Call) -> bool:
    """Whether the kernels can write to the call's buffers."""
    counter, statistics = call.counter, (call.running_mean, call.running_var)
    if counter is not None and (counter.dtype != torch.int64 or counter.device != call.x.device):
        return False
    return not any(each is not None and each.requires_grad for each in statistics)


def gate_order(call: Call) -> Order:
    """The order to keep gates in. None unless their size is known and x will need no copy."""
    x, order = call.x, _STABLE_ORDERS.get(call.x.dim())
    if call.residual is None or call.activation not in ("relu", "relu6") or order is None:
        return None
    is_static = isinstance(x.numel(), int)
    return order if is_static and x.size(1) > 1 and x.is_contiguous(memory_format=order) else None


def moments(stats: Tensor, eps: float) -> Moments:
    """The batch's moments. The variance is as precise as its only use, variance + eps, can tell."""
    variance = (1 / stats[ROWS["inv_std"]].square() - eps).clamp(min=0)
    return Moments(
        stats[ROWS["count"], 0], stats[ROWS["mean_hi"]], stats[ROWS["mean_lo"]], variance
    )
