"""What a module or function computes, as far as fusing needs to know. Asked anew at every call."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .. import _private
from ..activations import describe
from .eager import inline_only

Activation = tuple[str, float]
IDENTITY: Activation = ("identity", 1.0)

# Their output is a new tensor, which nobody else holds yet.
ALLOCATING = (
    nn.Conv2d,
    nn.Conv1d,
    nn.Conv3d,
    nn.Linear,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def _always(name: str) -> Callable[..., Activation]:
    return lambda *_, **__: (name, 1.0)


# Each maps a function's arguments, the input aside, to an activation.
FUNCTIONS: dict[Callable[..., Any], Callable[..., Activation | None]] = {
    F.relu: _always("relu"),
    F.relu_: _always("relu"),
    F.relu6: _always("relu6"),
    F.silu: _always("silu"),
    F.hardswish: _always("hardswish"),
    F.sigmoid: _always("sigmoid"),
    F.tanh: _always("tanh"),
    F.leaky_relu: lambda negative_slope=0.01, inplace=False: ("leaky_relu", negative_slope),
    F.elu: lambda alpha=1.0, inplace=False: ("elu", alpha),
    F.gelu: lambda approximate="none": ("gelu_tanh" if approximate == "tanh" else "gelu", 1.0),
    torch.relu: _always("relu"),
    torch.sigmoid: lambda out=None: ("sigmoid", 1.0) if out is None else None,
    torch.tanh: lambda out=None: ("tanh", 1.0) if out is None else None,
}


def _idle(rate: str) -> Callable[[Any], Activation | None]:
    return lambda module: None if module.training and getattr(module, rate) else IDENTITY


# Keyed by name, so that no library is imported.
_CLASSES: dict[tuple[str, str], Callable[[Any], Activation | None]] = {
    ("torch.nn.modules.dropout", "Dropout"): _idle("p"),
    ("torch.nn.modules.dropout", "Dropout2d"): _idle("p"),
    ("torchvision.ops.stochastic_depth", "StochasticDepth"): _idle("p"),
    ("timm.layers.drop", "DropPath"): _idle("drop_prob"),
    ("timm.layers.drop", "DropBlock2d"): _idle("drop_prob"),
    ("timm.layers.activations", "GELU"): _always("gelu"),
    ("timm.layers.activations", "GELUTanh"): _always("gelu_tanh"),
    ("timm.layers.activations", "Sigmoid"): _always("sigmoid"),
    ("timm.layers.activations", "Swish"): _always("silu"),
    ("timm.layers.activations", "Tanh"): _always("tanh"),
    ("transformers.activations", "SiLUActivation"): _always("silu"),
    ("transformers.activations", "GELUActivation"): (
        lambda module: ("gelu", 1.0) if module.act is F.gelu else None
    ),
}


def activation_of(module: nn.Module) -> Activation | None:
    """What calling the module does right now, if a kernel can do that in its place."""
    cls = type(module)
    if getattr(cls.forward, "__module__", "") != cls.__module__ or hasattr(
        cls.forward, "__wrapped__"
    ):
        return None  # inherited by a subclass, or patched
    if cls.__module__ in ("torch.nn.modules.activation", "torch.nn.modules.linear"):
        return describe(module)
    meaning = _CLASSES.get((cls.__module__, cls.__name__))
    return None if meaning is None else meaning(module)


def is_watched(module: nn.Module) -> bool:
    """Whether calling the module does more than run its class's `forward`."""
    state = module.__dict__
    return "forward" in state or "_compiled_call_impl" in state or _private.has_hooks(module)


inline_only(activation_of, is_watched, callees_too=True)
