"""Gives one module faster methods, while its class, its pickles and its copies stay stock.

The methods are entries of the module's `__dict__`, where Python finds them before the class's.
Ordinary bound methods there would keep a deleted model alive until the next garbage collection,
and any copy of the dictionary would go on calling the original. So they are bound to an `Owner`,
which refers to the module weakly, and they lie in a `State`, which leaves them out of copies.
"""

import contextlib
import copy
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import nn

from .._torch.modules import REPLICATE
from .._torch.state import is_exporting

SETTING = "_bnext_"
"""A bound module's attributes that begin like this go wherever its methods go, and nowhere else."""


@dataclass(frozen=True, eq=False)
class Method:
    """A faster form of one method of a class."""

    stock: Callable[..., Any]
    entry: Callable[..., Any]
    """What callers get in its place. It takes an `Owner` or a module for `self`."""
    extend: Callable[..., Any] | None
    """The same as a step of the caller's chain, `extend(chain, module, chain)`, if it can be."""


class Owner:
    """Stands for a module as the `self` of its bound methods."""

    def __init__(self, module: nn.Module, state: "State", methods: dict[str, Method]) -> None:
        self.methods = methods
        self.forward = methods.get("forward")
        weak_self, weak_state = weakref.ref(self), weakref.ref(state)
        cls = type(module)

        def bequeath(_: object) -> None:
            # A method may outlive its module, as in `convert(Net()).forward(x)`.
            owner, state = weak_self(), weak_state()
            if owner is not None and state is not None:
                heir = object.__new__(cls)
                vars(heir).update(state.copy())
                owner.module = lambda: heir

        self.module: Callable[[], Any] = weakref.ref(module, bequeath)

    def __reduce__(self) -> Any:
        """A method that was stored elsewhere is copied or pickled with the module as its `self`."""
        return operator.getitem, ([self.module()], 0)


class State(dict[str, Any]):
    """A module's `__dict__`. Lookups find the bound methods, and listings and copies do not."""

    __slots__ = ("__weakref__", "bound", "owner")
    owner: Owner
    bound: dict[str, MethodType]

    def hides(self, name: str) -> bool:
        if name in self.bound:
            return self.get(name) is self.bound[name]  # unless it has been replaced since
        return name.startswith(SETTING)

    def copy(self) -> dict[str, Any]:
        return {name: value for name, value in super().items() if not self.hides(name)}

    def __contains__(self, name: Any) -> bool:
        # A strict export asks this before it looks at the class. If it went through the owner, it
        # would record that path as the name of each child.
        return dict.__contains__(self, name) and not (is_exporting() and self.hides(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def __copy__(self) -> dict[str, Any]:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(self.copy(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The one kind of dictionary that `torch.load(weights_only=True)` may construct.
        return OrderedDict, (), None, None, iter(self.items())


def bind(module: nn.Module, methods: dict[str, Method]) -> None:
    """Replace the methods that the module has been given. An attribute of its own is left alone."""
    settings = _settings(module)
    unbind(module)
    vars(module).update(settings)
    methods = {name: method for name, method in methods.items() if name not in vars(module)}
    if not methods:
        return
    state = State(vars(module))
    state.owner = Owner(module, state, methods)
    functions: dict[str, Any] = {name: method.entry for name, method in methods.items()}
    functions |= {"__deepcopy__": _deep_copy, REPLICATE: _replica}
    state.bound = {name: MethodType(each, state.owner) for name, each in functions.items()}
    state.update({name: each for name, each in state.bound.items() if name not in state})
    object.__setattr__(module, "__dict__", state)


def unbind(module: nn.Module) -> None:
    if isinstance(vars(module), State):
        object.__setattr__(module, "__dict__", vars(module).copy())


@contextlib.contextmanager
def unbound(model: nn.Module) -> Iterator[None]:
    """The stock model for a while. A module whose class changes meanwhile stays as it is."""
    before = [(each, type(each), bound_methods(each), _settings(each)) for each in model.modules()]
    for module in model.modules():
        unbind(module)
    yield
    for module, cls, methods, settings in before:
        if methods and type(module) is cls:
            vars(module).update(settings)
            bind(module, methods)


def bound_methods(module: nn.Module) -> dict[str, Method]:
    """Those that are still in force."""
    state = vars(module)
    if not isinstance(state, State):
        return {}
    return {name: each for name, each in state.owner.methods.items() if state.hides(name)}


def _settings(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in dict.items(vars(module)) if name.startswith(SETTING)}


def _deep_copy(owner: Owner, memo: dict[int, Any]) -> nn.Module:
    module = owner.module()
    if hasattr(type(module), "__deepcopy__"):
        copied = type(module).__deepcopy__(module, memo)
    else:
        copied = copy._reconstruct(module, memo, *module.__reduce_ex__(4))  # type: ignore[attr-defined]
    vars(copied).update(_settings(module))
    bind(copied, owner.methods)
    return copied


def _replica(owner: Owner) -> nn.Module:
    module = owner.module()
    replica = getattr(type(module), REPLICATE)(module)
    vars(replica).update(_settings(module))
    bind(replica, owner.methods)
    return replica
