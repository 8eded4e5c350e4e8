"""Tries folds on the example, to find those that would change what the model computes.

Folding rounds differently, and a tolerance on the model's output would hide real changes among
large values. So in a trial each folded pair is compared with the unfolded pair on the spot, and
then passes on the unfolded result. The model's output must come out the same to the last bit, or
as nearly as it does from run to run.
"""

import contextlib
import gc
import math
import numbers
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .copying import reachable

_PLAIN = (numbers.Number, np.generic, str, bytes)
_OPAQUE = (Tensor, nn.Module, type, ModuleType, FunctionType)


class Fold:
    """A source and its layer, and a module for each of them to turn into.

    They turn in place, so the model finds the change through every reference that it holds: in a
    plain list or a closure as well as among its children.
    """

    def __init__(self, source: Any, layer: Any, new_source: nn.Module, new_layer: nn.Module):
        self.source, self.layer = source, layer
        self.other_source, self.other_layer = new_source, new_layer
        self.faulty = False

    def toggle(self) -> None:
        """Make the fold, or take it back."""
        for a, b in (self.source, self.other_source), (self.layer, self.other_layer):
            (a_class, a_state), (b_class, b_state) = (type(a), vars(a)), (type(b), vars(b))
            a.__class__, a.__dict__, b.__class__, b.__dict__ = b_class, b_state, a_class, a_state

    @contextlib.contextmanager
    def toggled(self) -> Iterator[None]:
        self.toggle()
        try:
            yield
        finally:
            self.toggle()

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        """Sets `faulty` if the pair's result changes, or the model wants the layer's attributes."""
        unfolded = WeakIdKeyDictionary()

        def after_source(source: Any, args: Any, kwargs: Any, output: Tensor) -> None:
            with self.toggled():
                unfolded[output] = source.forward(*args, **kwargs)

        def after_layer(layer: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
            with self.toggled():
                expected = layer.forward(unfolded.pop(args[0]), *args[1:], **kwargs)
            self.faulty |= _distance(output, expected) > _rounding(expected)
            return expected

        def lend(layer: Any, name: str) -> Any:
            with contextlib.suppress(AttributeError):
                return nn.Module.__getattr__(layer, name)
            value = getattr(self.other_layer, name)
            self.faulty = True
            return value

        with self.toggled(), contextlib.ExitStack() as undo:
            cls = type(self.layer)
            undo.callback(setattr, self.layer, "__class__", cls)
            self.layer.__class__ = type(cls.__name__, (cls,), {"__getattr__": lend})
            # Only the garbage collector frees a class, and this one would hold the weights.
            undo.callback(delattr, type(self.layer), "__getattr__")
            for module, hook in (self.source, after_source), (self.layer, after_layer):
                undo.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield


def sound_folds(folds: list[Fold], run: Callable[[], list[Any]], expected: list[Any]) -> list[Fold]:
    """The folds that can be made together. `run` gives the `values` of the model's output."""

    def passes(chosen: list[Fold]) -> bool:
        with contextlib.ExitStack() as stack:
            for each in chosen:
                stack.enter_context(each.on_trial())
            try:
                actual = run()
            except Exception:  # the model's own code may miss a layer in any way
                return False
        return len(actual) == len(expected) and all(
            _distance(*pair) <= limit for *pair, limit in zip(actual, expected, limits, strict=True)
        )

    limits = [0.0] * len(expected)
    sound = folds
    if not passes(folds):
        limits = _noise(run(), expected)
        # Something that cannot be watched, such as a test of a layer's class, is found by halving.
        # The number of runs is bounded, and what is still in doubt after them stays unfolded.
        sound, doubtful = [], deque([[each for each in folds if not each.faulty]])
        for _ in range(8 * len(folds).bit_length()):
            if not doubtful:
                break
            group = doubtful.popleft()
            if passes(sound + group):
                sound += group
            elif len(group) > 1:
                doubtful += group[: len(group) // 2], group[len(group) // 2 :]
    return [each for each in sound if not each.faulty]


def values(output: Any) -> list[Any]:
    """Copies of the tensors, arrays, numbers and strings in any containers and objects."""

    def contents(value: Any) -> list[Any]:
        if isinstance(value, np.ndarray):
            return [] if value.dtype.kind in "biufc" else [value.tolist()]
        if isinstance(value, Tensor) and value.is_nested:
            return list(value.unbind())
        return [] if isinstance(value, _PLAIN + _OPAQUE) else gc.get_referents(value)

    found: list[Any] = []
    for value in reachable(output, contents):
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            found.append(torch.from_numpy(value.copy()))
        elif isinstance(value, Tensor) and not value.is_nested:
            found.append(value.detach().to_dense().clone())
        elif isinstance(value, _PLAIN):
            found.append(repr(value))  # under which NaN equals itself
    return found[::-1]


def _noise(again: list[Any], expected: list[Any]) -> list[float]:
    """How far each value may be off, given a second run of the unfolded model."""
    if len(again) != len(expected):
        raise _unsteady(f"the model gives {len(again)} values instead of {len(expected)}")
    distances = [_distance(*pair) for pair in zip(again, expected, strict=True)]
    for index, (distance, value) in enumerate(zip(distances, expected, strict=True)):
        if isinstance(value, Tensor) and distance > _rounding(value):
            raise _unsteady(f"output {index} of the model is off by {distance:.3g}")
    # A plain value that varies, such as a time stamp, is ignored if there is a tensor to go by.
    if math.inf in distances and not any(isinstance(value, Tensor) for value in expected):
        raise _unsteady("the model's output differs")
    return [4 * distance for distance in distances]


def _unsteady(problem: str) -> RuntimeError:
    return RuntimeError(
        f"on a second run, {problem}, so fold cannot check its work. The model may keep state "
        "between calls. The original is unchanged."
    )


def _distance(a: Any, b: Any) -> float:
    """The largest difference, with NaN equal to NaN."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return 0.0 if type(a) is type(b) and a == b else math.inf
    if a.shape != b.shape or a.dtype != b.dtype:
        return math.inf
    same = (a == b) | (a.isnan() & b.isnan())
    if same.all():
        return 0.0
    if not (a.is_floating_point() or a.is_complex()):
        return math.inf
    return (a - b).abs().masked_fill_(same, 0).nan_to_num_(math.inf, math.inf).max().item()


def _rounding(tensor: Tensor) -> float:
    """A generous bound on rounding errors. A wrong result is off by about the values' size."""
    if not (tensor.numel() and tensor.is_floating_point()):
        return 0.0
    # By default, convolutions on CUDA round float32 to TF32, which has float16's digits.
    tf32 = tensor.is_cuda and tensor.dtype == torch.float32
    epsilon = torch.finfo(torch.float16 if tf32 else tensor.dtype).eps
    return epsilon ** (1 / 3) * max(tensor.abs().nan_to_num(0.0, 0.0).max().item(), epsilon)
