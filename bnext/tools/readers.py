"""Watches one unfused run of a model, to learn what reads each batch norm's output."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .known import METHODS, function_meaning


@dataclass
class Read:
    name: str
    """That of the function, such as "relu" or "add"."""
    stack: tuple[nn.Module, ...]
    """The modules that were running, the outermost first."""
    is_activation: bool = False
    """Whether it is one that the kernels have."""
    sum: "Value | None" = None
    misfit: str = ""
    """For an addition, what keeps the kernels from doing it."""


@dataclass(eq=False)
class Value:
    """A batch norm's output, or a sum with one."""

    stack: tuple[nn.Module, ...]
    reads: list[Read] = field(default_factory=list)

    def whole_sum(self) -> "Value":
        """Where it ends up, past every addition that is a value's only reader."""
        value = self
        while len(value.reads) == 1 and value.reads[0].sum:
            value = value.reads[0].sum
        return value


class Readers(TorchFunctionMode):
    """A context around the run. A converted model runs as the stock one under any such mode."""

    def __init__(self, model: nn.Module, layers: list[nn.Module]) -> None:
        super().__init__()
        self.model, self.layers = model, layers
        self.outputs: dict[nn.Module, list[Value]] = defaultdict(list)
        self.activated = 0
        """The elements that went into an activation from a batch norm, or from its sum."""
        self.values = WeakIdKeyDictionary()
        self.stack: list[nn.Module] = []
        self.hooks = contextlib.ExitStack()

    def __enter__(self) -> "Readers":
        def enter(module: nn.Module, args: Any) -> None:
            if self.stack and self.stack[-1] in layers and _is_rest(module, self.stack[-1]):
                self.mark(self.stack[-1], args[0])
            self.stack.append(module)

        def leave(module: nn.Module, _: Any, output: Any) -> None:
            if module in layers and not hasattr(module, "drop"):
                self.mark(module, output)
            self.stack.pop()

        layers = set(self.layers)
        for module in self.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                self.hooks.enter_context(module.register_forward_pre_hook(enter))
                self.hooks.enter_context(
                    module.register_forward_hook(leave, prepend=True, always_call=True)
                )
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.hooks.close()

    def mark(self, layer: nn.Module, output: Any) -> None:
        if isinstance(output, Tensor):
            self.values[output] = value = Value(tuple(self.stack))
            self.outputs[layer].append(value)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        parts = [*args, *kwargs.values()]
        parts += [each for part in parts if isinstance(part, list | tuple) for each in part]
        read = [each for each in parts if isinstance(each, Tensor) and each in self.values]
        result = function(*args, **kwargs)
        if not read:
            return result
        name = getattr(getattr(function, "__self__", None), "__name__", function.__name__)
        name = (name if function.__name__ == "__get__" else function.__name__).strip("_")
        if "dropout" in name and result is args[0] and not (kwargs["training"] and kwargs["p"]):
            return result
        stack = tuple(self.stack)
        is_activation = _is_activation(function, args[1:], kwargs)
        self.activated += is_activation * read[0].numel()
        adds = name in ("add", "iadd", "radd") and len(args) == 2 and not kwargs
        if adds and any(type(each) is int and each == 0 for each in args):  # an absent branch
            self.values[result] = self.values[read[0]]
            return result
        total = Value(stack) if adds else None
        for each in read:
            misfit = _misfit(each, args, result) if adds else ""
            self.values[each].reads.append(Read(name, stack, is_activation, total, misfit))
        if total is not None:
            self.values[result] = total
        elif result is read[0] and (is_activation or function.__name__.endswith("_")):
            del self.values[result]
        return result


def _is_rest(module: nn.Module, layer: nn.Module) -> bool:
    """timm's layers pass their normalised values to a child."""
    return module is getattr(layer, "drop", None)


def _is_activation(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if function is F.hardtanh:  # what nn.ReLU6 calls
        return (kwargs["min_val"], kwargs["max_val"]) == (0, 6)
    name = function.__name__
    if function is getattr(Tensor, name, None):
        function = METHODS.get(name)
    meaning = function_meaning(function, args, kwargs)
    return meaning is not None and meaning[0] != "identity"


def _misfit(y: Tensor, addends: tuple[Any, Any], total: Tensor) -> str:
    other = addends[addends[0] is y]
    if not isinstance(other, Tensor) or other is y:
        return "what is added to it is not another tensor"
    if other.shape != y.shape or other.dtype != y.dtype:
        return "its residual has another shape or dtype"
    if total is other:
        return "it is added, in place, to another tensor"
    if addends[0] is other and other.stride() != y.stride():
        return "the sum takes its residual's memory layout"
    return ""
