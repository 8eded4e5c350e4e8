"""`convert` and `revert`. Both only change the classes of existing modules."""

import ast
import warnings
from collections.abc import Iterator
from types import FunctionType
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from ..containers import BatchNormAct
from ..modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from . import source
from .chain import LAYERS
from .classes import block_class, class_of, is_timm_layer, set_class, stock_class, timm_class
from .rehearsal import ends_in_layer

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, type] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
}
_STOCK: dict[type, type] = {ours: stock for stock, ours in _OURS.items()}
_STOCK[BatchNormAct] = nn.Sequential


def convert(
    model: Model, *, fuse: bool = True, sync: bool = False, process_group: Any = None
) -> Model:
    """Run the model's batch norms on bnext's kernels. Works in place and returns the model.

    Every module, parameter, buffer and hook remains the object that it was.

    Args:
        fuse: also fuse the residual addition and the activation that follow a layer, inside
            `nn.Sequential` and the blocks that have a rule (see `add_rule`).
        sync: make each layer a `SyncBatchNorm`, torch's own SyncBatchNorm layers included.
        process_group: the group of those layers. By default a layer keeps the one it has, if any.
    """
    require_module(model)
    if process_group is not None and not sync:
        raise ValueError("process_group was given without sync=True, so nothing would use it")
    layers = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    refusals = {layer: reason_to_leave(layer, sync) for layer in layers}
    if sync:
        _warn_unsynchronised(model, refusals)
    for layer in layers:
        if refusals[layer] is None:
            _convert_layer(layer, fuse, sync, process_group)
    if fuse:
        for block in _children_first(model, set()):
            if any(is_layer(child) or ends_in_layer(child) for child in block.children()):
                cls = class_of(block)
                if not isinstance(block, _BatchNorm) and not hasattr(cls, "_bnext"):
                    set_class(block, block_class(cls))
    return model


def revert(model: Model) -> Model:
    """Give every module its stock class again. Works in place and returns the model.

    Layers that were built as bnext's become torch's too, unless their block passes them an
    activation, a residual or a mask, which torch's would refuse. A warning names those.
    """
    require_module(model)
    needed = {child for module in model.modules() for child in _called_with_extras(module)}
    kept = []
    for name, module in model.named_modules():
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
    return isinstance(module, LAYERS)


def reason_to_leave(layer: nn.Module, sync: bool) -> str | None:
    """Why `convert` does not touch this batch norm, if it does not."""
    cls = stock_class(class_of(layer))
    if isinstance(layer, LazyModuleMixin):
        return "a lazy layer: run the model once, then convert"
    if cls not in _OURS and cls not in LAYERS and not is_timm_layer(cls):
        return f"{cls.__name__} is a subclass, which may compute something else"
    if is_timm_layer(cls) and not (hasattr(layer, "drop") and hasattr(layer, "act")):
        return "it lacks timm's children `drop` and `act`"
    if "forward" in vars(layer):
        return "its forward has been replaced"
    if isinstance(layer, nn.SyncBatchNorm) and not sync:
        return "torch's SyncBatchNorm is taken over by sync=True only"
    return None


def _convert_layer(layer: Any, fuse: bool, sync: bool, process_group: Any) -> None:
    cls = class_of(layer)
    if sync:
        if not isinstance(layer, SyncBatchNorm):
            layer._class_before_sync = _stock_layer_class(layer)
        if process_group is not None or not hasattr(layer, "process_group"):
            layer.process_group = process_group
    if is_timm_layer(stock_class(cls)):
        set_class(layer, timm_class(sync or isinstance(layer, SyncBatchNorm), fuse))
    else:
        set_class(layer, SyncBatchNorm if sync else _OURS.get(cls, cls))


def _stock_layer_class(module: nn.Module) -> type:
    cls = class_of(module)
    return vars(module).get("_class_before_sync") or _STOCK.get(cls) or stock_class(cls)


def _warn_unsynchronised(model: nn.Module, refusals: dict[Any, str | None]) -> None:
    left = [
        f"{name} ({refusals[module]})"
        for name, module in model.named_modules()
        if refusals.get(module) and not isinstance(module, nn.SyncBatchNorm | SyncBatchNorm)
    ]
    if left:
        warnings.warn(f"these layers are not synchronised: {'; '.join(left)}", stacklevel=3)


def _children_first(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    seen.add(module)
    for child in module.children():
        if child not in seen:
            yield from _children_first(child, seen)
    yield module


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
        for owner in stock_class(class_of(block)).__mro__
        if not owner.__module__.startswith(("bnext.", "torch.", "torchvision.", "timm."))
        for method in vars(owner).values()
        if isinstance(method, FunctionType) and (node := source.definition(method))
        for call in ast.walk(node)
        if isinstance(call, ast.Call) and len(call.args) + len(call.keywords) > 1
    ]
    for name, child in candidates:
        if f"self.{name}" in calls:
            yield from child.modules()
