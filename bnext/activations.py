"""The activations that the kernels fuse: how callers spell them, and their form in torch ops."""

import inspect
import linecache
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._torch.modules import has_hooks
from .call import IDENTITY, EagerFusion, Fusion

if TYPE_CHECKING:
    Activation = str | nn.Module | tuple[str, float | Tensor] | EagerFusion | None
else:
    Activation = Optional[str]  # noqa: UP045 (all that TorchScript can pass)


class Row(NamedTuple):
    name: str  # as in csrc/math/activations.h
    module: type[nn.Module]
    functions: tuple[Callable[..., Tensor], ...]  # the first is in torch.nn.functional
    parameter: str | None = None  # its name in the module and in the functions
    arguments: Mapping[str, str] = {}  # that select this activation from the module or function


TABLE = (
    Row("identity", nn.Identity, ()),
    Row("relu", nn.ReLU, (F.relu, F.relu_, torch.relu, torch.relu_)),
    Row("relu6", nn.ReLU6, (F.relu6,)),
    Row("leaky_relu", nn.LeakyReLU, (F.leaky_relu, F.leaky_relu_), "negative_slope"),
    Row("elu", nn.ELU, (F.elu, F.elu_), "alpha"),
    Row("silu", nn.SiLU, (F.silu,)),
    Row("hardswish", nn.Hardswish, (F.hardswish,)),
    Row("gelu", nn.GELU, (F.gelu,)),
    Row("gelu_tanh", nn.GELU, (F.gelu,), arguments={"approximate": "tanh"}),
    Row("sigmoid", nn.Sigmoid, (F.sigmoid, torch.sigmoid)),
    Row("tanh", nn.Tanh, (F.tanh, torch.tanh)),
    Row("mish", nn.Mish, (F.mish,)),
)
ROWS = {row.name: row for row in TABLE}


def _module(row: Row) -> nn.Module:
    return row.module(**row.arguments)


def _settings(row: Row) -> dict[str, Any]:
    """The attributes that a module must have to be this activation."""
    names = set(getattr(row.module, "__constants__", ())) - {"inplace", row.parameter}
    return {name: getattr(_module(row), name) for name in names}


DEFAULTS = {
    row.name: Fusion(row.name, getattr(_module(row), row.parameter or "", 1.0)) for row in TABLE
}
"""Each name with torch's default parameter."""

_SETTINGS = {row.name: _settings(row) for row in TABLE}
_BY_MODULE = {row.module: [each for each in TABLE if each.module is row.module] for row in TABLE}


def describe(module: object) -> Fusion | EagerFusion | None:
    """What an activation module computes, or None if the kernels lack it.

    The class must match exactly: a subclass may compute something else.
    """
    for row in _BY_MODULE.get(type(module), ()):  # type: ignore[arg-type]
        state = module.__dict__
        for name, value in _SETTINGS[row.name].items():
            if state[name] != value:
                break
        else:
            if "forward" in state:
                return None
            return Fusion(row.name, state[row.parameter]) if row.parameter else DEFAULTS[row.name]
    return describe_prelu(module) if type(module) is nn.PReLU else None


def describe_prelu(module: nn.PReLU) -> EagerFusion | None:
    # Pruning leaves a weight that is out of date until the module's hook has run.
    if "forward" in module.__dict__ or ("weight" in module.__dict__ and has_hooks(module)):
        return None
    return EagerFusion("prelu", 1.0, False, module.weight)


def stands_for_module(fusion: Any, x: Tensor) -> bool:
    """Whether the fusion gives the dtype that its module would. Autocast casts PReLU's input."""
    if type(fusion) is not EagerFusion or fusion.slope is None:
        return True
    dtype = _autocast_dtype(x)
    if dtype is None:
        return fusion.slope.dtype == x.dtype
    return x.dtype == dtype and fusion.slope.dtype in (dtype, torch.float32)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def _meaning(function: Callable[..., Tensor]) -> Callable[..., Fusion | None]:
    rows = [row for row in TABLE if function in row.functions]
    parameter = rows[0].parameter
    options = [parameter] if parameter else []
    if inspect.isfunction(function) and "inplace" in inspect.signature(function).parameters:
        options.append("inplace")

    def meaning(*args: Any, **kwargs: Any) -> Fusion | None:
        given = dict(zip(options, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs):
            return None
        others = {name: value for name, value in given.items() if name not in options}
        for row in rows:
            if others in (row.arguments, _SETTINGS[row.name] if len(rows) > 1 else {}):
                return (
                    Fusion(row.name, given[parameter]) if parameter in given else DEFAULTS[row.name]
                )
        return None

    return meaning


FUNCTIONS = {function: _meaning(function) for row in TABLE for function in row.functions}
"""For each function, what it computes given its arguments after the input, or None."""


def resolve(activation: Activation) -> Fusion | EagerFusion:
    """What an `activation` argument stands for. A (name, parameter) pair is itself accepted."""
    if activation is None:
        return IDENTITY
    if isinstance(activation, str):
        if activation in DEFAULTS:
            return DEFAULTS[activation]
    elif isinstance(activation, tuple):
        if len(activation) == 2 and activation[0] in DEFAULTS:
            return activation if isinstance(activation, Fusion) else Fusion(*activation)  # type: ignore[arg-type]
        if isinstance(activation, EagerFusion):
            return activation
        if len(activation) == 2 and activation[0] == "prelu" and isinstance(activation[1], Tensor):
            return EagerFusion("prelu", 1.0, False, activation[1])
    elif (described := describe(activation)) is not None:
        return described
    raise ValueError(
        f"activation is {activation!r}, expected one of {', '.join(list(ROWS)[1:])}, "
        "or an instance of the matching torch.nn module or of nn.PReLU. "
        "Apply any other after the layer."
    )


def adding_last(activation: Activation) -> Fusion | EagerFusion:
    """The activation, with the residual added after it."""
    fusion = resolve(activation)
    if fusion.activation == "identity":
        return fusion
    return EagerFusion(fusion.activation, fusion.parameter, True, *fusion[3:])  # type: ignore[arg-type]


def portable(activation: Activation) -> Activation:
    """The activation in a form that a torch.fx graph can hold."""
    if isinstance(activation, nn.Module | Fusion):
        fusion: Any = resolve(activation)
        return fusion.activation, fusion.slope if fusion.activation == "prelu" else fusion.parameter
    return activation


def as_module(activation: Activation) -> nn.Module:
    """The torch module that a name stands for. A module is returned as it is."""
    if isinstance(activation, nn.Module):
        return activation
    return _module(ROWS[resolve(activation).activation])


def activate(z: Tensor, activation: Activation) -> Tensor:
    fusion: Any = resolve(activation)
    if fusion.activation == "prelu":
        slope = fusion.slope.to(z.dtype)
        if _autocast_dtype(z) in (None, z.dtype):
            return F.prelu(z, slope)
        return torch.where(z > 0, z, z * slope.reshape([-1] + [1] * (z.dim() - 2)))
    name, parameter = fusion
    row = ROWS[name]
    if not row.functions:
        return z
    return row.functions[0](z, *([parameter] if row.parameter else []), **row.arguments)


def _scriptable_activate() -> Callable[..., Tensor]:
    """TorchScript cannot read a table, so this writes it out as a chain of tests."""
    lines = [
        "def activate(z: Tensor, activation: str | None) -> Tensor:",
        "    if activation is None or activation == 'identity':\n        return z",
        *(
            f"    if activation == {row.name!r}:\n        return F.{row.functions[0].__name__}(z, "
            + ", ".join(f"{name}={value!r}" for name, value in row.arguments.items())
            + ")"
            for row in TABLE[1:]
        ),
        "    raise ValueError(f'activation is {activation}, which bnext does not have')\n",
    ]
    source, file, names = "\n".join(lines), "<bnext activations>", dict(globals())
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    exec(compile(source, file, "exec"), names)
    return names["activate"]


activate.__prepare_scriptable__ = _scriptable_activate  # type: ignore[attr-defined]


def zero_masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else torch.where(mask.unsqueeze(1), x, 0.0)


def add_residual(y: Tensor, residual: Tensor | None, mask: Tensor | None = None) -> Tensor:
    return y if residual is None else zero_masked(y + residual, mask)


def add_and_activate(
    z: Tensor, activation: Activation, residual: Tensor | None, mask: Tensor | None
) -> Tensor:
    """All that follows the normalisation."""
    return zero_masked(activate(add_residual(z, residual, mask), activation), mask)
