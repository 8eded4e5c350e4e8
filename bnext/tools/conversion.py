"""`convert` and `revert`. Both work on the existing modules, in place."""

import ast
import warnings
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.lazy import LazyModuleMixin

from ..containers import BatchNormAct, BatchNormActPool
from ..instances import InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from ..modules import (
    SAVES_MEMORY,
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    SyncBatchNorm,
    Synchronised,
)
from . import known
from .binding import Method, bind, bound_methods, unbind
from .frozen import form_of
from .fuse import bystanders, source
from .fuse.chain import OUR_FORWARDS
from .methods import block_method, is_timm_layer, layer_method
from .patches import is_torchs
from .synchronised import class_of, set_class, synchronised_class

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, type] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
    nn.InstanceNorm1d: InstanceNorm1d,
    nn.InstanceNorm2d: InstanceNorm2d,
    nn.InstanceNorm3d: InstanceNorm3d,
}
_STOCK: dict[type, type] = {ours: stock for stock, ours in _OURS.items()}
_STOCK |= {SyncBatchNorm: nn.SyncBatchNorm, BatchNormAct: nn.Sequential}
_STOCK[BatchNormActPool] = nn.Sequential


def convert(
    model: Model,
    *,
    fuse: bool = True,
    save_memory: bool = False,
    sync: bool = False,
    process_group: Any = None,
) -> Model:
    """Run the model's batch and instance norms on bnext's kernels, in place, and return the model.

    Every module, parameter, buffer and hook remains the object that it was. Without `sync`, every
    module keeps its class too, and a pickle of the model is a stock model.

    Args:
        fuse: also fuse the residual addition and the activation that follow a layer.
        save_memory: keep no layer's output for backward, and rebuild it there from the layer's
            input. The results have the same bits.
        sync: make each layer synchronise over ranks, torch's own SyncBatchNorm layers included.
        process_group: the group of those layers. By default a layer keeps the one it has, if any.
    """
    require_module(model)
    if process_group is not None and not sync:
        raise ValueError("process_group was given without sync=True, so nothing would use it")
    if sync:
        _synchronise(model, process_group)
    _convert(model, fuse, {})
    save_memory_in(model.modules(), save_memory)
    return model


def revert(model: Model) -> Model:
    """Make every module a stock one again. Works in place and returns the model.

    Layers that were built as bnext's become torch's too, unless their block passes them an
    activation, a residual or a mask, which torch's would refuse. A warning names those.
    """
    require_module(model)
    save_memory_in(model.modules(), False)
    needed = {child for module in model.modules() for child in _called_with_extras(module)}
    kept = []
    for name, module in model.named_modules():
        unbind(module)
        cls = class_of(module)
        if cls in _STOCK and module in needed:
            kept.append(name)
            continue
        stock = _stock_layer_class(module)
        if "_class_before_sync" in vars(module):
            del module._class_before_sync
            if not issubclass(stock, nn.SyncBatchNorm):
                del module.process_group
        if stock is not cls:
            set_class(module, stock)
    if kept:
        warnings.warn(
            f"{', '.join(kept)}: not reverted, because the model passes them an activation, a "
            "residual or a mask. Apply those after the layer to do without bnext.",
            stacklevel=2,
        )
    return model


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")


def is_layer(module: nn.Module) -> bool:
    """Whether this is a batch norm of any kind, frozen ones included, or an instance norm."""
    return isinstance(module, _BatchNorm | _InstanceNorm) or form_of(module) is not None


def reason_to_leave(layer: nn.Module, sync: bool) -> str | None:
    """Why `convert` does not move this batch norm to the kernels, if it does not."""
    cls = class_of(layer)
    if known.has_own_forward(layer):
        return "its forward has been replaced"
    if isinstance(layer, Synchronised) and cls.__module__.startswith("bnext."):
        return None
    if sync and isinstance(layer, LazyModuleMixin):
        return "a lazy layer: run the model once, then convert"
    if cls is nn.SyncBatchNorm or (isinstance(layer, nn.SyncBatchNorm) and is_timm_layer(layer)):
        return None if sync else "torch's SyncBatchNorm is taken over by sync=True only"
    if cls.forward not in OUR_FORWARDS and layer_method(layer, False) is None:
        return f"{cls.__name__} has a forward of its own, which may compute something else"
    if sync and isinstance(layer, _BatchNorm) and not _adds_nothing(cls):
        return f"{cls.__name__} is a subclass, which would lose its own methods"
    return None


def _adds_nothing(cls: type) -> bool:
    """Lightning, for one, leaves layers whose class only lifts the check on the input's rank."""
    return all(
        name.startswith("__") or name == "_check_input_dim"
        for each in cls.__mro__
        if each.__module__.partition(".")[0] not in ("torch", "timm", "bnext", "builtins")
        for name in vars(each)
    )


def _convert(module: nn.Module, fuse: bool, seen: dict[nn.Module, bool]) -> bool:
    """Convert the module and those under it. Return whether there is a batch norm among them."""
    if module in seen:
        return seen[module]
    seen[module] = False
    if isinstance(module, BatchNormAct) and class_of(module.bn) in _OURS:
        unbind(module.bn)  # only a bnext layer takes the arguments that it passes
        set_class(module.bn, _OURS[class_of(module.bn)])
    children = [(name, child) for name, child in module._modules.items() if child is not None]
    leading = {name for name, child in children if _convert(child, fuse, seen)}
    if isinstance(module, torch.jit.ScriptModule):
        return False
    seen[module] = bool(leading) or is_layer(module)
    method = layer_method(module, fuse)
    if fuse:
        known.learn(type(module))
        bystanders.learn(type(module), method is not None or type(module).forward in OUR_FORWARDS)
    if method is not None:
        _add_methods(module, {"forward": method})
    elif fuse and leading and not isinstance(module, BatchNormAct):
        _add_methods(module, dict(_block_methods(type(module), leading)))
    return seen[module]


def save_memory_in(modules: Iterable[nn.Module], wanted: bool) -> None:
    for layer in modules:
        if wanted and isinstance(layer, _BatchNorm | _InstanceNorm):
            vars(layer)[SAVES_MEMORY] = True
        else:
            vars(layer).pop(SAVES_MEMORY, None)


def _add_methods(module: nn.Module, methods: dict[str, Method]) -> None:
    if methods != bound_methods(module):
        bind(module, methods)


def _block_methods(cls: type, children: set[str]) -> Iterator[tuple[str, Method]]:
    """`forward`, and the other methods that name one of these children."""
    members = {
        name: each for holder in reversed(cls.__mro__) for name, each in vars(holder).items()
    }
    for name, member in members.items():
        if not isinstance(member, FunctionType) or name.startswith("__"):
            continue
        if name != "forward" and children.isdisjoint(member.__code__.co_names):
            continue
        if is_torchs(member) and member is not nn.Sequential.forward:  # such as DDP's
            continue
        if not hasattr(member, "__wrapped__") and (method := block_method(name, member)):
            yield name, method


def _synchronise(model: nn.Module, process_group: Any) -> None:
    layers = [pair for pair in model.named_modules() if isinstance(pair[1], _BatchNorm)]
    refusals = {layer: reason_to_leave(layer, sync=True) for _, layer in layers}
    if left := [
        f"{name} ({refusals[layer]})"
        for name, layer in layers
        if refusals[layer] and not isinstance(layer, nn.SyncBatchNorm | Synchronised)
    ]:
        warnings.warn(f"these layers are not synchronised: {'; '.join(left)}", stacklevel=3)
    layer: Any
    for layer in (layer for layer, refusal in refusals.items() if refusal is None):
        unbind(layer)
        if not isinstance(layer, Synchronised):
            layer._class_before_sync = _stock_layer_class(layer)
            set_class(layer, synchronised_class(layer))
        if process_group is not None or not hasattr(layer, "process_group"):
            layer.process_group = process_group


def _stock_layer_class(module: nn.Module) -> type:
    cls = class_of(module)
    return vars(module).get("_class_before_sync") or _STOCK.get(cls, cls)


def _called_with_extras(block: nn.Module) -> Iterator[nn.Module]:
    """The bnext layers under `block` that its source calls with more than an input."""
    candidates = [
        (name, child)
        for name, child in block.named_children()
        if class_of(child) in _STOCK or isinstance(child, nn.ModuleList | nn.ModuleDict)
    ]
    if not candidates:
        return
    calls = [
        ast.unparse(call.func).partition("[")[0]
        for owner in class_of(block).__mro__
        if not owner.__module__.startswith(("bnext.", "torch.", "torchvision.", "timm."))
        for method in vars(owner).values()
        if isinstance(method, FunctionType) and (node := source.definition(method))
        for call in ast.walk(node)
        if isinstance(call, ast.Call) and len(call.args) + len(call.keywords) > 1
    ]
    for name, child in candidates:
        if f"self.{name}" in calls:
            yield from child.modules()
