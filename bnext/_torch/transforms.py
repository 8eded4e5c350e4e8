"""The levels of torch.func."""

import functools
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from . import find, perhaps

_stack = find("_C:_functorch.get_interpreter_stack", None)

is_legacy_batched: Callable[[Tensor], bool] = find("_C:_functorch.is_legacy_batchedtensor", perhaps)
"""True for the gradients of `is_grads_batched`, whose batching no autograd function can undo."""

_NAMES = """peek_interpreter_stack pop_dynamic_layer_stack push_dynamic_layer_stack unwrap_if_dead
    _unwrap_batched _add_batch_dim _unwrap_for_grad _wrap_for_grad CVmapInterpreterPtr
    CGradInterpreterPtr CJvpInterpreterPtr TransformType get_single_level_autograd_function_allowed
    set_single_level_autograd_function_allowed""".split()  # noqa: SIM905
_c: Any = SimpleNamespace(**{name: find(f"_C:_functorch.{name}", None) for name in _NAMES})
_c.OneLevel = find("autograd.function:_SingleLevelFunction", None)
_c.enable_tangents = find("_C:_set_fwd_grad_enabled", None)
_caller = threading.local()
_IS_COMPLETE = None not in vars(_c).values()


def levels() -> list[str]:
    """The transforms at work, outermost first: Grad, Jvp, Vmap or Functionalize."""
    if _stack is None:
        return ["Functionalize"]
    return [_name(each.key()) for each in _stack() or ()]


_name = functools.cache(lambda kind: kind.name)


def apply(function: Any, operands: tuple[Any, ...]) -> Any:
    """`function.apply(*operands)` under Grad, Jvp and Vmap, in a fifth of the time.

    Torch's own makes a class and searches the operands several times, at each level of each call.
    Here the operands and results are flat tuples, and no result is an operand.
    `function.run(*operands)` is called for the levels below.
    """
    if not _IS_COMPLETE:
        return function.apply(*operands)
    top = _c.peek_interpreter_stack()
    if top is None:
        return _one_level(function).apply(*_each(_c.unwrap_if_dead, operands))
    kind = _name(top.key())
    if kind == "Vmap":
        return _batched(function, operands, top)
    _caller.records = torch.is_grad_enabled()
    pointer = (_c.CGradInterpreterPtr if kind == "Grad" else _c.CJvpInterpreterPtr)(top)
    allowed = _c.get_single_level_autograd_function_allowed()
    _c.set_single_level_autograd_function_allowed(True)
    try:
        return _one_level(function).apply(*_each(pointer.lift, operands))
    finally:
        _c.set_single_level_autograd_function_allowed(allowed)


def _each(change: Callable[..., Any], values: Any, *arguments: Any) -> list[Any]:
    return [change(each, *arguments) if type(each) in _TENSORS else each for each in values]


_TENSORS = (Tensor, torch.nn.Parameter)


def _below(compute: Callable[..., Any], *arguments: Any) -> Any:
    top = _c.pop_dynamic_layer_stack()
    try:
        return compute(*arguments)
    finally:
        _c.push_dynamic_layer_stack(top)


def _batched(function: Any, operands: tuple[Any, ...], top: Any) -> Any:
    level = top.level()
    pairs = [
        _c._unwrap_batched(_c.unwrap_if_dead(each), level)
        if type(each) in _TENSORS
        else (each, None)
        for each in operands
    ]
    operands, dims = zip(*pairs, strict=True)
    if dims.count(None) == len(dims):
        return _below(function.run, *operands)
    info = SimpleNamespace(batch_size=_c.CVmapInterpreterPtr(top).batchSize())
    results = zip(*_below(function.vmap, info, dims, *operands), strict=True)
    return tuple(
        each if dim is None else _c._add_batch_dim(each, dim, level) for each, dim in results
    )


@functools.cache
def _one_level(function: Any) -> Any:
    """The function for the innermost level alone, or for plain autograd."""

    def forward(ctx: Any, *operands: Any) -> Any:
        top = _c.peek_interpreter_stack()
        if top is None:
            results = function.forward(*operands)
        else:
            # Autograd has switched off its recording in here, but the levels below need theirs.
            level, is_grad = top.level(), _name(top.key()) == "Grad"
            records = _caller.records and (
                not is_grad or _c.CGradInterpreterPtr(top).prevGradMode()
            )
            torch.set_grad_enabled(records)
            _c.enable_tangents(is_grad or _c.CJvpInterpreterPtr(top).prevFwdGradMode())
            results = _below(function.run, *_each(_c._unwrap_for_grad, operands, level))
            results = tuple(_each(_c._wrap_for_grad, results, level))
        function.setup_context(ctx, operands, results)
        return results

    methods = {"forward": forward, "backward": function.backward, "jvp": function.jvp}
    return type(
        function.__name__,
        (_c.OneLevel,),
        {name: staticmethod(method) for name, method in methods.items()},
    )
