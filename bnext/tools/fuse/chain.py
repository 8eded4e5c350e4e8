"""The value that flows through a converted block, and a batch norm that has yet to run on it.

A layer waits until the chain knows what follows it. An addition or an activation joins its call;
anything else makes it run alone first. Every decision is taken from the modules as they are at
that moment, so a hook or a replaced child takes effect as it does in the stock model.

Each step takes its input as an argument, and returns the chain. The input is either an ordinary
value, or the chain itself, which then stands for the value that it holds.
"""

import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.compiler import inline_only
from ..._torch.modules import is_called_plainly
from ..._torch.state import is_followed
from ...modules import BatchNorm2d, Synchronised
from ..binding import Owner
from ..known import (
    ALLOCATING,
    IDENTITY,
    METHODS,
    Activation,
    function_meaning,
    is_watched,
    module_meaning,
)
from .bystanders import SETTINGS, is_bystander

Normalize = Callable[[Any, Tensor, Activation | None, Tensor | None], Tensor]
"""Runs a layer: `normalize(layer, x, activation, residual)`."""

OUR_FORWARDS = (BatchNorm2d.forward, Synchronised.forward)
_PLAIN = (*SETTINGS, FunctionType, BuiltinFunctionType, tuple, list, dict, set, range)
_VIEWS = ("dict_items", "dict_values", "odict_items", "odict_values")
_ADD = torch.add
_MISSING = object()


class Chain:
    busy = False
    """Whether the chain holds a value."""
    value: Any = None
    source: Any = None
    """The module or function that returned the value, if nothing else has seen it since."""
    layer: Any = None
    normalize: Any = None
    residual: Any = None
    gates_only = False
    """Whether the layer takes only those activations whose backward does not need its input."""

    def start(self, value: Any) -> "Chain":
        if value is not self:
            self.busy, self.value, self.source = True, value, None
        return self

    def take(self, value: Any) -> Any:
        """The ordinary value. The chain is then empty."""
        if value is not self:
            return value
        if self.layer is not None:
            self.finish()
        value, self.value, self.busy = self.value, None, False
        return value

    def call(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> "Chain":
        """Stands for `callee(value, *args, **kwargs)`."""
        if value is not self:
            self.busy, self.value, self.source = True, value, None
        if type(callee) not in ALLOCATING:
            is_module = isinstance(callee, nn.Module)
            if self.layer is not None:
                if is_module:
                    meaning = None if args or kwargs else module_meaning(callee)
                else:
                    meaning = function_meaning(callee, args, kwargs)
                if self.absorb(meaning):
                    return self
            if is_module and type(self.value) is Tensor and self.enter(callee, args, kwargs):
                return self
        if self.layer is not None:
            self.finish()
        self.value = callee(self.value, *args, **kwargs)
        self.source = callee
        return self

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Go on inside a converted child or a bnext layer, if calling it would do nothing more."""
        forward = getattr(module, "forward", None)
        if type(forward) is not MethodType:
            return False
        owner: Any = forward.__self__
        if type(owner) is not Owner:
            if forward.__func__ not in OUR_FORWARDS or args or kwargs:
                return False
            if owner is not module or not is_called_plainly(module) or is_followed():
                return False
            self.hold(module, forward.__func__)
            return True
        method = owner.forward
        if (
            method is None
            or method.extend is None
            or forward.__func__ is not method.entry
            or owner.module() is not module
            or type(module).forward is not method.stock
            or not is_called_plainly(module)
            or is_followed()
        ):
            return False
        self.start(method.extend(self, module, self, *args, **kwargs))
        return True

    def method(self, value: Any, name: str) -> "Chain":
        """Stands for `value.relu()` and the like."""
        self.start(value)
        if self.layer is None or not self.absorb(function_meaning(METHODS[name], (), {})):
            self.start(getattr(self.take(self), name)())
        return self

    def add(self, left: Any, right: Any, function: Any) -> "Chain":
        """Stands for `function(left, right)`, a form of addition. Either may be the chain."""
        if self.layer is not None and self.residual is None:
            other = right if left is self else left
            # `other += y` edits a tensor that others may hold.
            adds = function is operator.add or function is _ADD
            if (adds or (function is operator.iadd and left is self)) and self.fits(other, left):
                self.residual = other
                return self
        return self.start(function(self.take(left), self.take(right)))

    def fits(self, other: Any, left: Any) -> bool:
        """Whether the sum has the shape, dtype and memory layout of the layer's own output."""
        x = self.value
        return (
            type(other) is Tensor
            and other.layout == torch.strided
            and not other.is_nested
            and other.dtype == x.dtype
            and other.shape == x.shape
            and other.device == x.device
            and (left is self or (other.stride() == x.stride() and _is_dense(x)))
        )

    def hold(self, layer: nn.Module, normalize: Normalize, gates_only: bool = False) -> "Chain":
        if self.layer is not None:
            self.finish()
        self.layer, self.normalize, self.gates_only = layer, normalize, gates_only
        return self

    def absorb(self, activation: Activation | None) -> bool:
        if activation is None:
            return False
        if activation[0] != IDENTITY[0]:
            if self.gates_only and activation[0] not in ("relu", "relu6") and not self.is_private():
                return False
            self.finish(activation)
        return True

    def finish(self, activation: Activation | None = None) -> None:
        """Run the layer that is waiting."""
        layer, residual = self.layer, self.residual
        self.layer = self.residual = self.source = None
        self.value = self.normalize(layer, self.value, activation, residual)

    def is_private(self) -> bool:
        """Whether the value is a new tensor, which nobody else holds."""
        source = self.source
        if type(source) in ALLOCATING:
            return not is_watched(source)
        return source is torch.conv2d or source is torch.conv1d or source is torch.conv3d

    # Other code runs through the methods below while a layer may be waiting. Each runs the layer
    # first, unless it can tell that the order makes no difference.

    def can_wait_for(self, callee: Any) -> bool:
        return (
            self.layer is not None
            and self.residual is None
            and self.is_private()
            and is_bystander(callee, self.layer)
        )

    def beside(self, callee: Any, value: Any) -> Any:
        """`callee(value)`, which computes a residual."""
        if not (type(value) is Tensor and self.can_wait_for(callee)):
            self.wait_no_longer()
        try:
            return callee(value)
        except Exception:
            self.wait_no_longer()
            raise

    def read(self, holder: Any, name: str, *default: Any) -> Any:
        """`getattr`. A property may do anything, and a tensor may be one of the layer's buffers."""
        if self.layer is not None:
            cls = type(holder)
            if (
                type(getattr(cls, name, None)) in _PLAIN
                and getattr(cls, "__getattr__", _MODULE_GETATTR) is _MODULE_GETATTR
            ):
                value = getattr(holder, name, _MISSING)
                if value is _MISSING and default:
                    return default[0]
                if value is not _MISSING and not isinstance(value, Tensor):
                    return value
            self.finish()
        return getattr(holder, name, *default)

    def has(self, holder: Any, name: str) -> bool:
        return self.read(holder, name, _MISSING) is not _MISSING

    def look(self, value: Any) -> Any:
        """`value`, which is about to be tested, compared, indexed or iterated over."""
        if self.layer is not None and not (
            type(value) in _PLAIN or isinstance(value, nn.Module) or type(value).__name__ in _VIEWS
        ):
            self.finish()
        return value

    def item(self, holder: Any, key: Any) -> Any:
        try:
            return self.look(holder)[self.look(key)]
        except Exception:
            self.wait_no_longer()
            raise

    def wait_no_longer(self) -> None:
        if self.layer is not None:
            self.finish()


_MODULE_GETATTR = nn.Module.__getattr__


def _is_dense(x: Tensor) -> bool:
    if x.is_contiguous():
        return True
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return x.is_contiguous(memory_format=layout)


inline_only(*(method for method in vars(Chain).values() if isinstance(method, FunctionType)))
inline_only(Chain.finish, Chain.fits, Chain.is_private, callees_too=True)
