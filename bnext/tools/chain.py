"""The value that flows through a converted block, and a batch norm that has yet to run on it.

A layer is held back until the chain knows what follows it. An addition or an activation joins its
call; anything else makes it run alone first. Every decision is taken from the modules as they are
at that moment, so a hook or a replaced child takes effect as it does in the stock model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.compiler import inline_only
from ..modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from .known import ALLOCATING, FUNCTIONS, IDENTITY, Activation, activation_of, is_watched

LAYERS = (BatchNorm2d, BatchNorm1d, BatchNorm3d, SyncBatchNorm)


@dataclass(frozen=True)
class Conversion:
    """The attribute `_bnext` of each class that `convert` makes."""

    stock: type[nn.Module]
    stock_forward: Callable[..., Any]
    forward: Callable[..., Any]
    extend: Callable[[Any, "Chain"], "Chain"] | None
    """Does what `forward` does, to a chain, and may leave a layer held back."""


class Chain:
    def __init__(self, value: Any) -> None:
        self.value = value
        self.layer: Any = None
        self.layer_forward: Any = None
        self.residual: Any = None
        self.private = False  # nobody else can reach `value`

    def call(self, module: Any) -> "Chain":
        """Stands for `module(y)`."""
        plain = isinstance(module, nn.Module) and not is_watched(module)
        if plain and self.layer is not None and self.absorb(activation_of(module)):
            return self
        cls = type(module)
        if plain and cls not in ALLOCATING and self.may_hold():
            if cls in LAYERS:
                return self.hold(module, cls.forward)
            conversion = getattr(cls, "_bnext", None)
            if (
                conversion is not None
                and conversion.extend is not None
                and cls.forward is conversion.forward
                and conversion.stock.forward is conversion.stock_forward
                and cls.__call__ is nn.Module.__call__
            ):
                return conversion.extend(module, self)
        self.run(module)
        self.private = plain and cls in ALLOCATING
        return self

    def apply(self, function: Any, /, *args: Any, **kwargs: Any) -> "Chain":
        """Stands for `function(y, *args, **kwargs)`."""
        meaning = None if self.layer is None else FUNCTIONS.get(function)
        if meaning is None or not self.absorb(meaning(*args, **kwargs)):
            self.run(function, *args, **kwargs)
            self.private = False
        return self

    def add(self, other: Any, form: str) -> "Chain":
        """Stands for `y += other`, `y + other` or, with the form "r+", `other + y`."""
        if self.layer is not None and self.residual is None and self.fits(other, form):
            self.residual = other
        else:
            self.run(_add, other, form)
            self.private = False
        return self

    def add_call(self, module: Any, argument: Any, form: str) -> "Chain":
        """The same, with `module(argument)` for `other`."""
        return self.add(self.beside(module)(argument), form)

    def beside(self, module: Any) -> Any:
        """Return `module`, which is about to compute a residual.

        The layer waits for it only if the order cannot matter: `module` can neither edit the
        layer's input nor run the layer itself.
        """
        if self.layer is not None and not (
            self.private
            and self.residual is None
            and isinstance(module, nn.Module)
            and all(part is not self.layer for part in module.modules())
        ):
            self.finish()
        return module

    def hold(self, layer: nn.Module, forward: Callable[..., Tensor]) -> "Chain":
        self.finish()
        self.layer, self.layer_forward = layer, forward
        return self

    def absorb(self, activation: Activation | None) -> bool:
        if activation is None:
            return False
        if activation != IDENTITY:
            self.finish(activation)
        return True

    def finish(self, activation: Activation | None = None) -> Any:
        """Run the layer that is held back, if any, and return the value."""
        if self.layer is not None:
            self.normalize(activation)
            self.layer = self.residual = None
            self.private = False
        return self.value

    # Only the methods below touch the value. A rehearsal replaces them.

    def normalize(self, activation: Activation | None) -> None:
        self.value = self.layer_forward(
            self.layer, self.value, activation=activation, residual=self.residual
        )

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        self.value = function(self.finish(), *args, **kwargs)

    def enter(self, block: nn.Module, method: Any) -> "Chain":
        """Go on through the rewritten `method` of a child."""
        result = method.function(block, self.finish())
        return result if isinstance(result, Chain) else Chain(result)

    def may_hold(self) -> bool:
        """Tracers record which module did what, and a tensor subclass may redefine any step."""
        return type(self.value) is Tensor and not (
            torch.jit.is_tracing() or torch.compiler.is_exporting()
        )

    def fits(self, other: Any, form: str) -> bool:
        """Whether the sum has the shape, dtype and memory layout of the layer's own output."""
        x = self.value
        return (
            type(other) is Tensor
            and other.layout == torch.strided
            and other.dtype == x.dtype
            and other.shape == x.shape
            and other.device == x.device
            and (form != "r+" or (self.private and other.stride() == x.stride()))
        )


def finished(result: Any) -> Any:
    return result.finish() if isinstance(result, Chain) else result


def _add(y: Any, other: Any, form: str) -> Any:
    if form == "+=":
        y += other
        return y
    return y + other if form == "+" else other + y


inline_only(finished, *(method for method in vars(Chain).values() if callable(method)))
inline_only(Chain.normalize, Chain.may_hold, Chain.fits, _add, callees_too=True)
