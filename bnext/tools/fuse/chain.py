"""The value that flows through a converted block, and a batch norm that has yet to run on it.

A layer waits until the chain knows what follows it. An addition, an activation or a max-pool joins
its call; anything else makes it run alone first. Every decision is taken from the modules as they
are at that moment, so a hook or a replaced child takes effect as it does in the stock model.

Each step takes its input as an argument, and returns the chain. The input is either an ordinary
value, or the chain itself, which then stands for the value that it holds.
"""

import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import MaxPool2d, Module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from ..._torch.compiler import inline_only
from ..._torch.modules import is_called_plainly, plain_child
from ..._torch.state import is_followed, is_profiling
from ...activations import adding_last, stands_for_module
from ...instances import InstanceNorm2d
from ...modules import BatchNorm2d, Synchronised, run_layer
from ...pools import run_pooled
from ..binding import Owner
from ..known import (
    IDENTITY,
    METHODS,
    Activation,
    allocates,
    function_meaning,
    module_meaning,
    pool_meaning,
)
from ..patches import is_tensors_own, is_torchs
from .bystanders import SETTINGS, is_bystander

Normalize = Callable[[Any, Tensor, Activation | None, Tensor | None], Tensor]
"""Runs a layer: `normalize(layer, x, activation, residual)`."""

OUR_FORWARDS = (BatchNorm2d.forward, Synchronised.forward, InstanceNorm2d.forward)
_PLAIN = (*SETTINGS, FunctionType, BuiltinFunctionType, tuple, list, dict, set, range)
_VIEWS = ("dict_items", "dict_values", "odict_items", "odict_values")
_ADD = torch.add if is_torchs(torch.add) else None
_MISSING = object()


class _Unshared:
    """A layer's output that nobody else holds, so that `+=` need not edit it."""

    def __init__(self, value: Tensor) -> None:
        self.value = value


class Chain:
    def __init__(self) -> None:
        self.busy = False
        """Whether the chain holds a value."""
        self.value: Any = None
        self.source: Any = None
        """The module or function that returned the value, if nothing else has seen it since."""
        self.layer: Any = None
        self.normalize: Any = None
        self.residual: Any = None
        self.activation: Any = None
        """One that has joined the layer's call. Only an addition or a pool may still follow."""
        self.extends = False
        """Whether the layer may add after its activation, or add several terms."""
        self.gates_only = False
        """Whether the layer takes only those activations whose backward does not need its input."""
        self.is_hurried = not (is_dynamo_compiling() or is_profiling())
        """Whether to skip those of `Module`'s methods that would do nothing, which pays for the
        chain's own time. The compiler and the profiler learn from them which module is running."""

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

    def call(self, callee: Any, value: Any) -> "Chain":
        """Stands for `callee(value)`. This runs for every module, so each 0.1 us counts."""
        if value is not self:
            self.busy, self.value, self.source = True, value, None
        if not isinstance(callee, Module):
            is_fused = self.layer is not None and self.absorb(function_meaning(callee, (), {}))
            return self if is_fused else self.run(callee)
        if not is_called_plainly(callee):
            return self.run(callee)
        if self.layer is not None and (meaning := module_meaning(callee)) and self.absorb(meaning):
            return self
        if type(callee) is MaxPool2d and self.pool(callee, (), {}):
            return self
        forward: Any = callee.forward
        if type(forward) is MethodType and (
            type(forward.__self__) is Owner or forward.__func__ in OUR_FORWARDS
        ):
            extend = self.way_into(callee, forward)
            if extend is not None:
                result = extend(self, callee, self)
                return self if result is self else self.start(result)
        if self.layer is not None:
            self.finish()
        self.value = (forward if self.is_hurried else callee)(self.value)
        self.source = callee
        return self

    def call_with(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> "Chain":
        """Stands for `callee(value, *args, **kwargs)`."""
        self.start(value)
        if not isinstance(callee, Module):
            if self.layer is not None and (
                self.absorb(function_meaning(callee, args, kwargs))
                or self.pool(callee, args, kwargs)
            ):
                return self
        elif is_called_plainly(callee) and _is_converted(callee.forward):
            extend = self.way_into(callee, callee.forward)
            if extend is not None:
                return self.start(extend(self, callee, self, *args, **kwargs))
        return self.run(callee, *args, **kwargs)

    def run(self, callee: Any, /, *args: Any, **kwargs: Any) -> "Chain":
        self.wait_no_longer()
        self.value = callee(self.value, *args, **kwargs)
        self.source = callee
        return self

    def way_into(self, module: Any, forward: Any) -> Callable[..., Any] | None:
        """How the chain can go on inside a converted child or a bnext layer, if it can."""
        if type(self.value) is not Tensor or is_followed():
            return None
        owner = forward.__self__
        if type(owner) is not Owner:
            is_own = owner is module and forward.__func__ is type(module).forward
            return _hold_ours if is_own else None
        method = owner.forward
        if method is None or forward.__func__ is not method.entry or owner.module() is not module:
            return None
        return method.extend if type(module).forward is method.stock else None

    def method(self, value: Any, name: str) -> "Chain":
        """Stands for `value.relu()` and the like."""
        self.start(value)
        fusible = self.layer is not None and is_tensors_own(name)
        if not (fusible and self.absorb(function_meaning(METHODS[name], (), {}))):
            self.start(getattr(self.take(self), name)())
        return self

    def add(self, left: Any, right: Any, function: Any) -> "Chain":
        """Stands for `function(left, right)`, a form of addition. Either may be the chain."""
        is_unshared = type(left) is _Unshared
        left = left.value if is_unshared else left
        if self.layer is not None:
            other = right if left is self else left
            if function is operator.iadd:  # `other += y` edits `other`, which others may hold
                may_skip_edit = left is self or is_unshared or type(left) is int
                adds = may_skip_edit and is_tensors_own("__iadd__")
            else:
                adds = function is _ADD or (function is operator.add and is_tensors_own("__add__"))
            if adds and self.join(other, left):
                return self
        return self.start(function(self.take(left), self.take(right)))

    def join(self, other: Any, left: Any) -> bool:
        """Make `other` part of the waiting layer's residual, if it can be."""
        if type(other) is int:
            return other == 0 and self.extends  # where a loop starts its sum
        if not self.fits(other, left):
            return False
        if self.residual is None:
            self.residual = other
        elif self.extends and self.activation is None:
            self.residual = self.residual + other  # so that an activation can still join
        else:
            return False
        return True

    def operand(self) -> Any:
        """`take`, for the left operand of `add`."""
        is_new = self.layer is not None and self.extends
        return _Unshared(self.take(self)) if is_new else self.take(self)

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
            and (left is self or (other.stride() == x.stride() and self.keeps_layout()))
        )

    def keeps_layout(self) -> bool:
        """Whether the layer's output has the strides of its input."""
        x = self.value
        return x.is_contiguous() if isinstance(self.layer, _InstanceNorm) else _is_dense(x)

    def hold(self, layer: Module, normalize: Normalize, gates_only: bool = False) -> "Chain":
        if self.layer is not None:
            self.finish()
        self.layer, self.normalize, self.gates_only = layer, normalize, gates_only
        self.extends = not is_dynamo_compiling() and isinstance(layer, _BatchNorm)
        return self

    def absorb(self, activation: Activation | None) -> bool:
        if activation is None:
            return False
        if activation[0] != IDENTITY[0]:
            if self.activation is not None:
                return False
            if self.gates_only and activation[0] not in ("relu", "relu6") and not self.is_private():
                return False
            if activation[0] == "prelu" and not self.takes_prelu(activation):
                return False
            if self.extends and self.residual is None:
                self.activation = activation
            else:
                self.finish(activation)
        return True

    def takes_prelu(self, activation: Any) -> bool:
        """One that would raise must do so by itself, after the layer has updated its buffers."""
        x, slope = self.value, activation.slope
        return (
            not is_dynamo_compiling()
            and slope.shape in ((1,), x.shape[1:2])
            and slope.device == x.device
            and stands_for_module(activation, x)
        )

    def pool(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Run the waiting layer together with `callee`, if that is a pool which can join it."""
        if self.layer is None or self.residual is not None or not self.extends:
            return False
        if not (self.normalize is run_layer or self.normalize is BatchNorm2d.forward):
            return False  # a synchronised layer, or one with code of its own
        if self.value.dim() != 4 or (window := pool_meaning(callee, args, kwargs)) is None:
            return False
        layer, activation = self.layer, self.activation
        self.layer = self.activation = self.source = None
        self.value = run_pooled(layer, self.value, activation, window)
        return True

    def finish(self, activation: Activation | None = None) -> None:
        """Run the layer that is waiting."""
        layer, residual = self.layer, self.residual
        if self.activation is not None:
            activation = self.activation if residual is None else adding_last(self.activation)
        self.layer = self.residual = self.activation = self.source = None
        self.value = self.normalize(layer, self.value, activation, residual)

    def is_private(self) -> bool:
        """Whether the value is a new tensor, which nobody else holds."""
        return allocates(self.source)

    # Other code runs through the methods below while a layer may be waiting. Each runs the layer
    # first, unless it can tell that the order makes no difference.

    def can_wait_for(self, callee: Any) -> bool:
        return (
            self.layer is not None
            and self.residual is None
            and self.activation is None  # a layer in the callee could fuse more with the sum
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
        if self.is_hurried and (child := plain_child(holder, name)) is not None:
            return child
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
            isinstance(value, Module) or type(value) in _PLAIN or type(value).__name__ in _VIEWS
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


_MODULE_GETATTR = Module.__getattr__


def _is_converted(forward: Any) -> bool:
    return type(forward) is MethodType and type(forward.__self__) is Owner


def _hold_ours(chain: Chain, layer: Any, _: Chain) -> Chain:
    return chain.hold(layer, type(layer).forward)


def _is_dense(x: Tensor) -> bool:
    if x.is_contiguous():
        return True
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return x.is_contiguous(memory_format=layout)


inline_only(*(method for method in vars(Chain).values() if isinstance(method, FunctionType)))
inline_only(_is_converted, _hold_ours)
inline_only(Chain.finish, Chain.fits, Chain.is_private, callees_too=True)
