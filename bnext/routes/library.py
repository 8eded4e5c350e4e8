"""The kernels' entry points as torch.library operators, which compilers and dispatch modes can see.

Each takes a revision, then arguments of its own, then `flatten(call)`.
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_type_hints

import torch
from torch import Tensor

from .. import _native
from .._torch import state
from .._torch.compiler import accept_any_order, skip_dispatcher
from ..call import Call, Fusion, Gradients, Needs, Saved, new
from ..layout import empty_output

Strides = Sequence[int] | None

_library = torch.library.Library("bnext", "DEF")

_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    float: "float",
    float | None: "float?",
    str: "str",
}
_FIELDS = {
    name: _TYPES[kind]
    for name, kind in (get_type_hints(Call) | get_type_hints(Fusion)).items()
    if name not in ("fusion", "gather")
}
_WRITTEN = {"running_mean": "Tensor(a!)?", "running_var": "Tensor(b!)?", "counter": "Tensor(c!)?"}


def _revision() -> str:
    build = Path(_native.kernels.__file__).stat()
    digest = hashlib.sha256(repr((build.st_size, build.st_mtime)).encode())
    for file in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


REVISION = _revision()
"""Identifies this code and build, which decide a compiled graph and the sizes of its outputs.

Torch's caches on disk know a graph only by its operators and their arguments, so this is one.
"""


def flatten(call: Call) -> tuple[Any, ...]:
    """A call without a gather, as the arguments that `_FIELDS` names."""
    *fields, fusion, _ = call
    return *fields, *fusion


def _unflatten(arguments: Sequence[Any]) -> Call:
    *fields, activation, parameter = arguments
    return new(Call, (*fields, new(Fusion, (activation, parameter)), None))


def _define(name: str, own: str, results: str, writes: bool) -> Any:
    fields = [
        f"{kind} {field}" for field, kind in (_FIELDS | _WRITTEN if writes else _FIELDS).items()
    ]
    arguments = ", ".join(filter(None, ["str revision", own, *fields]))
    _library.define(f"{name}({arguments}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.bnext, name).default


def composite(name: str) -> Callable[[Callable[[Call], Tensor]], Any]:
    """Make a function of a call into an operator that autograd and compilers see through."""

    def define(function: Callable[[Call], Tensor]) -> Any:
        operator = _define(name, "", "Tensor", True)
        _library.impl(
            name, lambda _, *fields: function(_unflatten(fields)), "CompositeImplicitAutograd"
        )
        return operator

    return define


def _operator(
    name: str,
    own: str,
    results: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    writes: bool = False,
) -> Callable[..., Any]:
    """`real`, `fake` and the returned function all take a call, then the `own` arguments."""
    operator = _define(name, own, results, writes)
    count = own.count(",") + 1 if own else 0

    def implement(_: str, *arguments: Any) -> Any:
        return real(_unflatten(arguments[count:]), *arguments[:count])

    def trace(_: str, *arguments: Any) -> Any:
        accept_any_order(operator)  # not at import, which it would slow down
        return fake(_unflatten(arguments[count:]), *arguments[:count])

    _library.impl(name, implement, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, trace, lib=_library)
    skip_dispatcher(operator, implement, 1 if own.startswith("Tensor") else 1 + count)
    return lambda call, *arguments: operator(REVISION, *arguments, *flatten(call))


def _fake_statistics(call: Call) -> Tensor:
    x = call.x
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.new_empty((len(_native.kernels.STATS), x.size(1)), dtype=dtype)


def _fake_apply(
    call: Call, _: object, gated: bool, strides: Strides
) -> tuple[Tensor, Tensor | None]:
    y = empty_output(call.x, call.weight, call.bias, strides)
    if not gated:
        return y, None
    channels, inner = int(y.size(1)), int(y.stride(1))
    sizes = int(y.numel()) // channels // inner, channels, inner
    with state.without_modes():
        like = torch.empty(0, dtype=y.dtype, device=y.device)
    return y, y.new_empty(_native.kernels.gate_bytes(like, *sizes), dtype=torch.uint8)


def _fake_forward(call: Call, gated: bool, strides: Strides) -> tuple[Tensor | None, ...]:
    y, gates = _fake_apply(call, None, gated, strides)
    return y, _fake_statistics(call), gates


def _forward(call: Call, gated: bool, strides: Strides) -> tuple[Tensor | None, ...]:
    return _native.kernels.forward(call, True, gated, strides)


def _apply(call: Call, stats: Tensor, gated: bool, strides: Strides) -> tuple[Tensor | None, ...]:
    return _native.kernels.apply(Saved(call, stats, None, strides), gated)


def _backward(
    call: Call, grad: Tensor, stats: Tensor, gates: Tensor | None, strides: Strides, needs: Needs
) -> tuple[Tensor | None, ...]:
    return _native.kernels.backward(new(Saved, (call, stats, gates, strides)), grad, tuple(needs))  # type: ignore[arg-type]


def _fake_backward(
    call: Call, grad: Tensor, stats: Tensor, gates: Tensor | None, strides: Strides, needs: Needs
) -> tuple[Tensor | None, ...]:
    weight: Any = call.weight
    bias: Any = call.bias
    need_x, need_weight, need_bias, need_residual = needs
    return (
        empty_output(call.x, weight, bias, strides) if need_x else None,
        torch.empty_like(weight) if need_weight else None,
        torch.empty_like(bias) if need_bias else None,
        empty_output(call.x, weight, bias, strides) if need_residual else None,
    )


_OUTPUT = "bool gated, int[]? strides"
_THREE = "(Tensor, Tensor, Tensor)"

# Only `train` may be given buffers together with batch statistics: the others change no argument.
train = _operator("train", _OUTPUT, _THREE, _forward, _fake_forward, writes=True)
forward = _operator("forward", _OUTPUT, _THREE, _forward, _fake_forward)
statistics = _operator(
    "statistics", "", "Tensor", lambda call: _native.kernels.statistics(call), _fake_statistics
)
apply = _operator("apply", f"Tensor stats, {_OUTPUT}", "(Tensor, Tensor)", _apply, _fake_apply)
backward = _operator(
    "backward",
    "Tensor grad, Tensor stats, Tensor? gates, int[]? strides, bool[] needs",
    "(Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)


def visibly_backward(saved: Saved, grad: Tensor, needs: Needs) -> Gradients:
    """The kernels' backward, through an operator if torch is watching and no ranks are joined."""
    call = saved.call
    real = not torch.compiler.is_dynamo_compiling() and type(grad) is Tensor
    watched = not real or state.is_observed() or not state.has_storage(grad)
    if call.gather is not None or not watched:
        return _native.kernels.backward(saved, grad, needs)
    if call.x is None:  # nothing that is needed depends on its values
        call = call._replace(x=grad)
    if call.weight is not None and call.bias is not None and call.weight.dtype == call.bias.dtype:
        # Only its dtype matters, so a compiled graph need not save it.
        call = call._replace(bias=call.weight)
    need_x, need_weight, need_bias, need_residual = needs
    # An operator may not return its own argument.
    passes_through = need_residual and call.fusion.activation == "identity" and call.mask is None
    needs = need_x, need_weight, need_bias, need_residual and not passes_through
    *grads, by_residual = backward(call, grad, saved.stats, saved.gates, saved.strides, needs)
    return *grads, grad if passes_through else by_residual
