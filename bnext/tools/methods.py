"""The faster methods that `convert` binds to layers and blocks."""

import ast
import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from .._torch.compiler import inline_only
from .._torch.state import is_followed
from ..instances import run_instance_layer
from ..modules import run_layer
from . import frozen
from .binding import Method, Owner
from .fuse import source
from .fuse.chain import Chain
from .fuse.rewrite import rewrite
from .patches import is_intact, own_method, route_of

TIMM = "timm.layers.norm_act"
STOCK_FORWARD = own_method(_BatchNorm, "forward")
_ROUTE = route_of(STOCK_FORWARD)
_INSTANCE_FORWARD = own_method(_InstanceNorm, "forward")
_INSTANCE_HELPERS = {
    name: own_method(_InstanceNorm, name)
    for name in ("_apply_instance_norm", "_handle_no_batch_input")
}


def layer_method(layer: nn.Module, fuse: bool) -> Method | None:
    """The `forward` that runs this layer on the kernels, if it is a kind that they know."""
    forward = own_method(type(layer), "forward")
    if forward is None:
        return None
    if forward is STOCK_FORWARD:
        return _stock_method()
    if forward is _INSTANCE_FORWARD:
        return _instance_method()
    if is_timm_layer(layer) and not isinstance(layer, nn.SyncBatchNorm):
        return _timm_method(forward, fuse)
    form = frozen.form_of(layer)
    return None if form is None else _frozen_method(forward, form, fuse)


@functools.cache
def block_method(name: str, stock: FunctionType) -> Method | None:
    rewritten = rewrite(stock)
    if rewritten is None:
        return None
    return _method(name, stock, rewritten.function, rewritten.continues)


def is_timm_layer(layer: nn.Module) -> bool:
    """Whether this is timm's batch norm, then `drop`, then `act`, in the form that is known."""
    forward = own_method(type(layer), "forward")
    if forward is None or forward.__module__ != TIMM or not isinstance(layer, _BatchNorm):
        return False
    base = own_method(importlib.import_module(TIMM).BatchNormAct2d, "forward")
    has_children = hasattr(layer, "drop") and hasattr(layer, "act")
    return has_children and base is not None and _ends_with_drop_and_act(base)


@functools.cache
def _ends_with_drop_and_act(forward: FunctionType) -> bool:
    node = source.definition(forward)
    lines = [ast.unparse(statement) for statement in node.body] if node else []
    tail = ["x = self.drop(x)", "x = self.act(x)", "return x"]
    return lines[-3:] == tail and lines[-4].startswith("x = F.batch_norm(x, ")


def drop_and_act(chain: Chain, layer: Any, fuse: bool) -> Chain:
    """The rest of a timm layer, whose batch norm is waiting."""
    if not fuse:
        chain.finish()
    return chain.call(layer.act, chain.call(layer.drop, chain))


@functools.cache
def _stock_method() -> Method:
    def extend(chain: Chain, layer: Any, input: Any) -> Any:
        x = chain.value if input is chain else chain.start(input).value
        if not ((type(x) is Tensor or isinstance(x, Tensor)) and is_intact(_ROUTE)):
            return STOCK_FORWARD(layer, chain.take(chain))
        chain.hold(layer, run_layer)
        return chain if type(x) is Tensor else chain.take(chain)  # a subclass may redefine any step

    inline_only(extend)
    return _method("forward", STOCK_FORWARD, extend)


@functools.cache
def _instance_method() -> Method:
    route = route_of(_INSTANCE_HELPERS["_apply_instance_norm"])

    def extend(chain: Chain, layer: Any, input: Any) -> Any:
        intact = type(chain.start(input).value) is Tensor and is_intact(route)
        for name, helper in _INSTANCE_HELPERS.items():  # a subclass may have its own
            intact = intact and getattr(type(layer), name) is helper and name not in layer.__dict__
        if not intact:
            return _INSTANCE_FORWARD(layer, chain.take(chain))
        return chain.hold(layer, run_instance_layer)

    inline_only(extend)
    return _method("forward", _INSTANCE_FORWARD, extend)


@functools.cache
def _timm_method(stock: FunctionType, fuse: bool) -> Method:
    def extend(chain: Chain, layer: Any, x: Any) -> Any:
        value = chain.start(x).value
        if isinstance(value, Tensor) and value.dim() == 4 and is_intact(_ROUTE):
            return drop_and_act(chain.hold(layer, run_layer), layer, fuse and type(value) is Tensor)
        return stock(layer, chain.take(chain))

    inline_only(extend)
    return _method("forward", stock, extend)


@functools.cache
def _frozen_method(stock: FunctionType, form: frozen.Form, fuse: bool) -> Method:
    def normalize(layer: Any, x: Tensor, activation: Any, residual: Any) -> Tensor:
        return frozen.run_frozen(form, layer, x, activation, residual)

    def extend(chain: Chain, layer: Any, x: Any) -> Any:
        chain.start(x).wait_no_longer()
        value = frozen.prepared(form, layer, chain.value) if type(chain.value) is Tensor else None
        if value is None:
            return stock(layer, chain.take(chain))
        # The stock layer does not keep its input, so the model is free to edit that afterwards.
        gates_only = value is chain.value
        chain.value = value
        chain.hold(layer, normalize, gates_only)
        return drop_and_act(chain, layer, fuse) if form.activates else chain

    inline_only(extend)
    return _method("forward", stock, extend)


def _method(
    name: str, stock: FunctionType, extend: Callable[..., Any], continues: bool = True
) -> Method:
    """The entry has the stock method's source and scope, which is what TorchScript compiles."""

    def _bnext_run(owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = owner.module() if type(owner) is Owner else owner
        if module is None:
            raise ReferenceError(f"the module was deleted: keep it for as long as its {name}")
        current = getattr(type(module), name)  # the class may have been patched or swapped since
        if current is not stock or is_followed():
            return current(module, *args, **kwargs)
        chain = Chain()
        return chain.take(extend(chain, module, *args, **kwargs))

    def entry(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _bnext_run(self, args, kwargs)

    inline_only(_bnext_run)
    # torch.compile limits recompilation per code object, so each method gets its own.
    code = entry.__code__.replace(co_name=stock.__qualname__)
    function = FunctionType(code, _scope(stock), closure=entry.__closure__)
    functools.update_wrapper(function, stock)
    function.__signature__ = inspect.signature(stock)  # type: ignore[attr-defined]
    return Method(stock, function, extend if continues else None)


def _scope(function: FunctionType) -> dict[str, Any]:
    """Its globals, and any variables that it takes from an enclosing function."""
    enclosed = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name != "__class__":
            with contextlib.suppress(ValueError):  # not yet assigned
                enclosed[name] = cell.cell_contents
    return function.__globals__ | enclosed if enclosed else function.__globals__


inline_only(drop_and_act)
