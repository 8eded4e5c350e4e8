"""The names through which models that bnext 0.1.0 pickled are loaded. Nothing else uses them.

That release gave converted blocks subclasses. They come back with their stock classes.
"""

import importlib
from collections.abc import Callable
from typing import Any

from . import synchronised
from .methods import TIMM


def block_class(stock: type) -> type:
    return stock


def timm_class(sync: bool, fuse: bool) -> type:
    return synchronised.timm_class() if sync else importlib.import_module(TIMM).BatchNormAct2d


def _blank(make_class: Callable[..., type], *args: Any) -> object:
    return object.__new__(make_class(*args))
