"""The activations that the kernels fuse: how callers name them, and their form in torch ops."""

from typing import TYPE_CHECKING, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _native

if TYPE_CHECKING:
    Activation = str | nn.Module | tuple[str, float] | None
else:
    Activation = Optional[str]  # noqa: UP045 (all that TorchScript can pass)

CODES = {name: code for code, name in enumerate(_native.kernels.ACTIVATIONS)}

_NAMES: dict[type[nn.Module], str] = {
    nn.Identity: "identity",
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky_relu",
    nn.ELU: "elu",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
    nn.GELU: "gelu",
    nn.Sigmoid: "sigmoid",
    nn.Tanh: "tanh",
}


def default_parameter(name: str) -> float:
    return 0.01 if name == "leaky_relu" else 1.0


def describe(module: object) -> tuple[str, float] | None:
    """The name and parameter of an activation module, or None if the kernels lack it.

    The class must match exactly: a subclass may compute something else.
    """
    name = _NAMES.get(type(module))  # type: ignore[arg-type]
    if name is None:
        return None
    settings = module.__dict__
    if "forward" in settings:
        return None
    if name == "leaky_relu":
        return name, settings["negative_slope"]
    if name == "elu":
        return name, settings["alpha"]
    if name == "gelu" and settings["approximate"] == "tanh":
        return "gelu_tanh", 1.0
    if name == "relu6" and (settings["min_val"] != 0 or settings["max_val"] != 6):
        return None
    return name, 1.0


def resolve(activation: Activation) -> tuple[str, float]:
    """The name and parameter of an `activation` argument. Such a pair is itself accepted."""
    if activation is None:
        return "identity", 1.0
    if isinstance(activation, str):
        if activation in CODES:
            return activation, default_parameter(activation)
    elif isinstance(activation, tuple):
        if len(activation) == 2 and activation[0] in CODES:
            return activation
    elif (described := describe(activation)) is not None:
        return described
    raise ValueError(
        f"activation is {activation!r}, expected one of {', '.join(list(CODES)[1:])}, "
        "or an instance of the matching torch.nn module. Apply any other after the layer."
    )


def portable(activation: Activation) -> Activation:
    """The activation in a form that a torch.fx graph can hold."""
    return resolve(activation) if isinstance(activation, nn.Module) else activation


def as_module(activation: Activation) -> nn.Module:
    """The torch module that a name stands for. A module is returned as it is."""
    if isinstance(activation, nn.Module):
        return activation
    name, _ = resolve(activation)
    if name == "gelu_tanh":
        return nn.GELU(approximate="tanh")
    return next(kind() for kind, known in _NAMES.items() if known == name)


def activate(z: Tensor, name: str, parameter: float) -> Tensor:
    # A chain rather than a table, because TorchScript compiles this.
    if name == "identity":
        return z
    if name == "relu":
        return F.relu(z)
    if name == "relu6":
        return F.hardtanh(z, 0.0, 6.0)
    if name == "leaky_relu":
        return F.leaky_relu(z, parameter)
    if name == "elu":
        return F.elu(z, parameter)
    if name == "silu":
        return F.silu(z)
    if name == "hardswish":
        return F.hardswish(z)
    if name == "gelu":
        return F.gelu(z)
    if name == "gelu_tanh":
        return F.gelu(z, approximate="tanh")
    if name == "sigmoid":
        return torch.sigmoid(z)
    if name == "tanh":
        return torch.tanh(z)
    raise ValueError(f"activation is '{name}', which bnext does not have")
