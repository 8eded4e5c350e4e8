"""Noticing that a function has been replaced, so that the replacement runs instead of a kernel."""

import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch.compiler import inline_only

_NATIVE_TENSOR = Tensor.__base__

Route = tuple[tuple[Any, str, Any], ...]
"""The functions of torch's that a call passes through, each as (namespace, name, function)."""


def route_of(function: Callable[..., Any]) -> Route:
    """What `function` calls in `torch` and `torch.nn.functional`, directly or not."""
    found = dict.fromkeys(_callees(function, set()))
    return tuple((space, name, _if_torchs(getattr(space, name))) for space, name in found)


def is_intact(route: Route) -> bool:
    for space, name, function in route:  # noqa: SIM110 (all() takes three times as long)
        if getattr(space, name) is not function:
            return False
    return True


def is_tensors_own(name: str) -> bool:
    """Whether this method of a tensor is torch's. The compiler takes that for granted."""
    return is_dynamo_compiling() or getattr(Tensor, name) is getattr(_NATIVE_TENSOR, name)


def own_method(cls: type, name: str) -> Any:
    """The method in force on `cls`, or None unless it was written in the class that holds it."""
    holder = next((each for each in cls.__mro__ if name in vars(each)), object)
    method = vars(holder).get(name)
    written_there = (
        isinstance(method, FunctionType)
        and method.__globals__.get("__name__") == holder.__module__
        and method.__code__.co_name == name
    )
    return method if written_there else None


def is_torchs(function: Any) -> bool:
    """False for a replacement, even one that has taken over the original's name."""
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__", "").startswith("torch.")
    return inspect.isbuiltin(function)


def _if_torchs(function: Any) -> Any:
    return function if is_torchs(function) else None


def _callees(function: Any, seen: set[str]) -> Iterator[tuple[Any, str]]:
    for name in function.__code__.co_names if isinstance(function, FunctionType) else ():
        if name in seen or name[0] == "_" or "torch_function" in name:
            continue
        seen.add(name)
        for space in (F, torch):
            if callable(callee := vars(space).get(name)) and not isinstance(callee, type):
                yield space, name
                yield from _callees(callee, seen)


inline_only(is_intact, is_tensors_own, callees_too=True)
