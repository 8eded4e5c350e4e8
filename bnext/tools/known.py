"""What a module or function computes, as far as fusing needs to know. Asked anew at every call."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import nn

from .._torch.compiler import inline_only
from .._torch.modules import has_hooks
from ..activations import FUNCTIONS as FUNCTIONS
from ..activations import describe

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
    return "forward" in state or "_compiled_call_impl" in state or has_hooks(module)


inline_only(activation_of, is_watched, callees_too=True)
