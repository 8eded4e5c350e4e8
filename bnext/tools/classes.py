"""The subclasses that `convert` gives to blocks, and to timm's layers that own an activation."""

import ast
import functools
import importlib
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from .._torch.compiler import inline_only
from ..modules import BatchNorm2d, SyncBatchNorm
from . import source
from .chain import Chain, Conversion, finished
from .rewrite import Rewritten, rewrite
from .rules import is_written_in, ruled_methods

_TIMM = "timm.layers.norm_act"


def class_of(module: nn.Module) -> Any:
    """The module's class, under the one that a parametrization adds."""
    return parametrize.type_before_parametrizations(module)


def set_class(module: nn.Module, cls: type) -> None:
    if parametrize.is_parametrized(module):
        cls = type(type(module).__name__, (cls,), dict(vars(type(module))))
    module.__class__ = cls


def stock_class(cls: type) -> Any:
    """The class that `cls` was made from, or `cls` if it was not made here."""
    return vars(cls)["_bnext"].stock if "_bnext" in vars(cls) else cls


def rewritten_methods(stock: type) -> dict[str, Rewritten]:
    methods = {name: rewrite(method) for name, method in ruled_methods(stock)}
    return {name: method for name, method in methods.items() if method is not None}


def block_class(stock: Any) -> type[nn.Module]:
    """The subclass whose methods fuse, or `stock` itself if none can."""
    if not may_subclass(stock):
        return stock
    if stock.forward is nn.Sequential.forward:
        intact = is_written_in(nn.Sequential, "forward", stock.forward)
        return _sequential_class(stock) if intact else stock
    methods = rewritten_methods(stock)
    return _rewritten_class(stock, tuple(methods.items())) if methods else stock


def may_subclass(stock: Any) -> bool:
    # A class that pickles in its own way could not be told to come back converted.
    if stock.__reduce_ex__ is not object.__reduce_ex__ or stock.__reduce__ is not object.__reduce__:
        return False
    return not any(
        # A registry of subclasses would take the converted class for a new one.
        name == "__init_subclass__" or (name != "__init__" and _may_recurse(member))
        for owner in stock.__mro__
        if owner.__module__.partition(".")[0] not in ("builtins", "typing", "torch")
        for name, member in vars(owner).items()
    )


def _may_recurse(method: object) -> bool:
    """In a subclass, `super(type(self), self).forward` calls itself for ever."""
    names = method.__code__.co_names if isinstance(method, FunctionType) else ()
    return "super" in names and ("type" in names or "__class__" in names)


def is_timm_layer(cls: type[nn.Module]) -> bool:
    """Whether this is timm's batch norm, then `drop`, then `act`, in the form that is known."""
    if cls.__module__ != _TIMM or cls.__name__ not in ("BatchNormAct2d", "SyncBatchNormAct"):
        return False
    base = importlib.import_module(_TIMM).BatchNormAct2d
    intact = all(is_written_in(owner, "forward", owner.forward) for owner in (cls, base))
    return intact and _ends_with_drop_and_act(base.forward)


@functools.cache
def timm_class(sync: bool, fuse: bool) -> type[nn.Module]:
    """It stays a BatchNormAct2d, so that timm's converters and freezers keep the activation."""
    stock = importlib.import_module(_TIMM).BatchNormAct2d
    layer = SyncBatchNorm if sync else BatchNorm2d
    normalize = layer.forward

    def extend(module: Any, chain: Chain) -> Chain:
        chain = chain.hold(module, normalize)
        if not (fuse and chain.may_hold()):
            chain.finish()
        return chain.call(module.drop).call(module.act)

    def forward(module: Any, x: Any) -> Chain:
        return extend(module, Chain(x))

    cls = _subclass((stock, layer), {"forward": forward}, extend, (timm_class, sync, fuse))
    if sync:
        cls.__name__ = "SyncBatchNormAct"
        # TorchScript would compile the stock source, which does not synchronise.
        del cls.forward.__wrapped__
    return cls


@functools.cache
def _ends_with_drop_and_act(forward: FunctionType) -> bool:
    node = source.definition(forward)
    lines = [ast.unparse(statement) for statement in node.body] if node else []
    tail = ["x = self.drop(x)", "x = self.act(x)", "return x"]
    return lines[-3:] == tail and lines[-4].startswith("x = F.batch_norm(x, ")


@functools.cache
def _sequential_class(stock: type[nn.Module]) -> type[nn.Module]:
    def extend(sequence: Any, chain: Chain) -> Chain:
        for module in sequence:
            chain = chain.call(module)
        return chain

    def forward(sequence: Any, input: Any) -> Chain:
        return extend(sequence, Chain(input))

    return _subclass((stock,), {"forward": forward}, extend, (block_class, stock))


@functools.cache
def _rewritten_class(
    stock: type[nn.Module], methods: tuple[tuple[str, Rewritten], ...]
) -> type[nn.Module]:
    forward = dict(methods).get("forward")

    def extend(block: Any, chain: Chain) -> Chain:
        return chain.enter(block, forward)

    inline_only(extend)

    functions = {name: method.function for name, method in methods}
    return _subclass((stock,), functions, extend if forward else None, (block_class, stock))


def _subclass(
    bases: tuple[Any, ...],
    methods: dict[str, Any],
    extend: Callable[[Any, Chain], Chain] | None,
    recipe: tuple[Any, ...],
) -> Any:
    stock = bases[0]
    namespace: dict[str, Any] = {name: _entry(stock, name, m) for name, m in methods.items()}

    def reduce(module: nn.Module, protocol: int) -> Any:
        reduced = object.__reduce_ex__(module, 2)
        return (_blank, recipe, *reduced[2:]) if type(module) is cls else reduced

    # Tools find a class's source, its sharding rule or its checkpoint's architecture by these.
    for name in ("__module__", "__qualname__", "__doc__", "__firstlineno__"):
        if hasattr(stock, name):
            namespace[name] = getattr(stock, name)
    cls = type(stock)(stock.__name__, bases, {**namespace, "__reduce_ex__": reduce})
    cls._bnext = Conversion(stock, stock.forward, cls.forward, extend)
    return cls


def _blank(make_class: Callable[..., type], *args: Any) -> object:
    return object.__new__(make_class(*args))


def _entry(stock: type, name: str, fused: Callable[..., Any]) -> Callable[..., Any]:
    """The method that callers see.

    It has the stock method's source and globals, which is what TorchScript compiles. So it reaches
    all that it needs through its closure.
    """
    original, finish, lookup = getattr(stock, name), finished, getattr

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        current = lookup(stock, name)  # the stock class may have been patched since
        return finish((fused if current is original else current)(self, *args, **kwargs))

    # torch.compile limits recompilation per code object, so each method gets its own.
    code = method.__code__.replace(co_name=f"{stock.__name__}.{name}")
    entry = FunctionType(code, original.__globals__, closure=method.__closure__)
    return functools.update_wrapper(entry, original)
