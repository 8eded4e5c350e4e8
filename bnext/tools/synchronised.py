"""The classes that `convert(sync=True)` gives to layers.

Synchronising changes the results, so unlike the rest of `convert` it must survive pickling.
"""

import functools
import importlib
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._torch.state import is_followed
from ..modules import SyncBatchNorm, Synchronised
from .fuse.chain import Chain
from .methods import TIMM, drop_and_act, is_timm_layer


class SyncBatchNorm1d(Synchronised, nn.BatchNorm1d):
    """A `BatchNorm1d` that synchronises."""


class SyncBatchNorm3d(Synchronised, nn.BatchNorm3d):
    """A `BatchNorm3d` that synchronises."""


def synchronised_class(layer: nn.Module) -> type:
    """A class of the layer's own rank, since freezers and initialisers choose layers by that."""
    if is_timm_layer(layer):
        return timm_class()
    ranks = {nn.BatchNorm1d: SyncBatchNorm1d, nn.BatchNorm2d: SyncBatchNorm}
    ranks[nn.BatchNorm3d] = SyncBatchNorm3d
    return next((ours for stock, ours in ranks.items() if isinstance(layer, stock)), Synchronised)


@functools.cache
def timm_class() -> type:
    """It stays a BatchNormAct2d, so that timm's converters and freezers keep the activation."""

    def forward(layer: Any, x: Tensor) -> Tensor:
        chain = Chain().start(x).hold(layer, Synchronised.forward)
        return chain.take(drop_and_act(chain, layer, type(x) is Tensor and not is_followed()))

    bases = importlib.import_module(TIMM).BatchNormAct2d, SyncBatchNorm
    return type("SyncBatchNormAct", bases, {"forward": forward, "__module__": __name__})


def __getattr__(name: str) -> type:
    """Pickle looks for timm's synchronised class here, by its name."""
    if name != "SyncBatchNormAct":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return timm_class()


def class_of(module: nn.Module) -> Any:
    """The module's class, under the one that a parametrization adds."""
    return parametrize.type_before_parametrizations(module)


def set_class(module: nn.Module, cls: type) -> None:
    if parametrize.is_parametrized(module):
        cls = type(type(module).__name__, (cls,), dict(vars(type(module))))
    module.__class__ = cls
