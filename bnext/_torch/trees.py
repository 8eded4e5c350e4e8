"""Tensors in nested containers, including those that libraries have registered with torch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import find


def _map_builtin(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(_map_builtin(function, each) for each in tree)
    if type(tree) is dict:
        return {key: _map_builtin(function, each) for key, each in tree.items()}
    return function(tree)


_map = find("utils._pytree:tree_map", _map_builtin)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return _map(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found
