"""What a module or function computes, as far as fusing needs to know. Asked anew at every call."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .._torch.compiler import inline_only
from .._torch.modules import is_called_plainly
from ..activations import FUNCTIONS, TABLE, describe, describe_prelu
from ..call import EagerFusion
from ..pools import Window, describe_pool, window_of
from .binding import Owner
from .patches import Route, is_intact, is_torchs, own_method, route_of

Activation = tuple[str, float] | EagerFusion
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


def _always(name: str) -> Callable[[Any], Activation]:
    return lambda _: (name, 1.0)


def _dropout(p: float = 0.5, training: bool = True, inplace: bool = False) -> Activation | None:
    return IDENTITY if p == 0 or (not training and 0 <= p <= 1) else None


def _idle(rate: str) -> Callable[[Any], Activation | None]:
    return lambda module: None if module.training and getattr(module, rate) else IDENTITY


# For each function: its meaning, what it calls, and its meaning without arguments.
_MEANINGS = {
    function: (meaning, route_of(function), meaning())
    for function, meaning in {**FUNCTIONS, F.dropout: _dropout}.items()
    if is_torchs(function)
}

# The methods of a tensor that are activations, each with the function that it equals.
METHODS = {
    name: getattr(torch, name.rstrip("_"))
    for function in _MEANINGS
    for name in (function.__name__, function.__name__ + "_")
    if hasattr(torch.Tensor, name) and hasattr(torch, name)
}

# Keyed by name, so that no library is imported.
_LIBRARY_CLASSES: dict[tuple[str, str], Callable[[Any], Activation | None]] = {
    ("torch.nn.modules.dropout", "Dropout"): _idle("p"),
    ("torch.nn.modules.dropout", "Dropout1d"): _idle("p"),
    ("torch.nn.modules.dropout", "Dropout2d"): _idle("p"),
    ("torch.nn.modules.dropout", "Dropout3d"): _idle("p"),
    ("torchvision.ops.stochastic_depth", "StochasticDepth"): _idle("p"),
    ("timm.layers.drop", "DropPath"): _idle("drop_prob"),
    ("timm.layers.drop", "DropBlock2d"): _idle("drop_prob"),
    ("timm.layers.activations", "GELU"): _always("gelu"),
    ("timm.layers.activations", "GELUTanh"): _always("gelu_tanh"),
    ("timm.layers.activations", "Mish"): _always("mish"),
    ("timm.layers.activations", "PReLU"): describe_prelu,
    ("timm.layers.activations", "Sigmoid"): _always("sigmoid"),
    ("timm.layers.activations", "Swish"): _always("silu"),
    ("timm.layers.activations", "Tanh"): _always("tanh"),
    ("transformers.activations", "SiLUActivation"): _always("silu"),
    ("transformers.activations", "GELUActivation"): (
        lambda module: function_meaning(module.act, (), {})
    ),
}
_TORCH_CLASSES: set[type] = {nn.PReLU, *(row.module for row in TABLE)}
_classes: dict[type, tuple[Callable[[Any], Activation | None], Route]] = {}


def learn(cls: type) -> None:
    """Let `module_meaning` know this class, if it is an activation or a switchable identity."""
    meaning = _LIBRARY_CLASSES.get((cls.__module__, cls.__name__))
    meaning = describe if cls in _TORCH_CLASSES else meaning
    if meaning and cls not in _classes and (forward := own_method(cls, "forward")):
        _classes[cls] = meaning, ((cls, "forward", forward), *route_of(forward))


for _cls in _TORCH_CLASSES:
    learn(_cls)


def module_meaning(module: nn.Module) -> Activation | None:
    """What the module's `forward` does right now, if a kernel can do that in its place."""
    known = _classes.get(type(module))
    if known is None or "forward" in module.__dict__:
        return None
    return known[0](module) if is_intact(known[1]) else None


def is_known_function(function: Any) -> bool:
    return is_torchs(function) and (function in _MEANINGS or function is _MAX_POOL)


def function_meaning(function: Any, args: tuple[Any, ...], kwargs: Any) -> Activation | None:
    """The same for `function(y, *args, **kwargs)`."""
    if type(function) not in _FUNCTION_TYPES or (known := _MEANINGS.get(function)) is None:
        return None
    if not (args or kwargs):
        return known[2] if is_intact(known[1]) else None
    for argument in (*args, *kwargs.values()):
        if type(argument) not in (bool, int, float, str):
            return None
    try:
        return known[0](*args, **kwargs) if is_intact(known[1]) else None
    except TypeError:  # the function itself will say what is wrong with its arguments
        return None


_FUNCTION_TYPES = (type(F.relu), type(torch.relu))


_MAX_POOL = F.max_pool2d if is_torchs(F.max_pool2d) else None
_POOL_FORWARD = own_method(nn.MaxPool2d, "forward")
_POOL_ROUTE = ((nn.MaxPool2d, "forward", _POOL_FORWARD), *route_of(_POOL_FORWARD))


def pool_meaning(callee: Any, args: tuple[Any, ...], kwargs: Any) -> Window | None:
    """The window of `callee(y, *args, **kwargs)`, if that is a max-pool which the kernels have."""
    if not is_intact(_POOL_ROUTE):
        return None
    if callee is not _MAX_POOL:
        return None if args or kwargs else describe_pool(callee)
    try:
        return window_of(*args, **kwargs)
    except TypeError:  # the function itself will say what is wrong with its arguments
        return None


def has_own_forward(module: nn.Module) -> bool:
    """Whether someone other than `convert` has replaced `forward` on this one module."""
    forward: Any = getattr(module, "forward", None)
    if type(forward) is not MethodType:
        return True
    owner: Any = forward.__self__
    if type(owner) is Owner:
        method = owner.forward
        return (
            method is None or forward.__func__ is not method.entry or owner.module() is not module
        )
    return owner is not module or forward.__func__ is not type(module).forward


def is_watched(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward` says."""
    return has_own_forward(module) or not is_called_plainly(module)


def is_sequential(cls: Any) -> bool:
    return cls.forward is _SEQUENTIAL_FORWARD and cls.__iter__ is nn.Sequential.__iter__


def allocates(callee: Any) -> bool:
    """Whether what this module or function returns is a new tensor, which nobody else holds."""
    if not isinstance(callee, nn.Module):
        return callee is torch.conv2d or callee is torch.conv1d or callee is torch.conv3d
    if type(callee) in ALLOCATING:
        return not is_watched(callee)
    if isinstance(callee, nn.Sequential) and is_sequential(type(callee)) and len(callee):
        return not is_watched(callee) and allocates(callee[-1])
    return False


_SEQUENTIAL_FORWARD = own_method(nn.Sequential, "forward")

inline_only(
    allocates, module_meaning, function_meaning, has_own_forward, is_watched, callees_too=True
)
