"""Steering torch.compile. Nothing here imports the compiler until that is running."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from . import find
from .state import has_storage, is_observed

uncompiled = find(":_disable_dynamo", torch.compiler.disable)
"""torch.compiler.disable, without the second that importing the compiler takes."""

_frames = find("_C:_dynamo.eval_frame", None)


def unguarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compiler.assume_constant_result, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def inline_only(*functions: Callable[..., Any], callees_too: bool = False) -> None:
    """Let torch.compile trace through these functions, but never start a graph at one.

    After a graph break it starts one at every call. A helper that all modules pass through would
    reach the limit on recompilation, and the blocks under it would then not be compiled at all.
    """
    with contextlib.suppress(AttributeError):
        skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
        strategy = _frames._FrameExecStrategy(skip, skip if callees_too else default)
        for function in functions:
            _frames.set_code_exec_strategy(function.__code__, strategy)


def has_memory_budget() -> bool:
    """Whether the compiler will recompute parts of what it is now tracing, to save memory."""
    meta = find("fx.traceback:get_current_meta", dict)()
    return (
        any("memory_budget" in str(key) for key in (*meta, *meta.get("custom", ())))
        or find("_functorch.config:activation_memory_budget", 0) < 1
        or find("_functorch.config:aggressive_recomputation", True)
    )


def is_in_checkpoint() -> bool:
    """Whether the compiler is tracing the inside of a checkpoint, which backward will repeat."""
    if "ac_graph_id" in find("fx.traceback:get_current_meta", lambda: {"ac_graph_id": None})():
        return True
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "torch._higher_order_ops.wrap":
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def recomputed() -> Iterator[None]:
    """Have backward repeat the operators that are traced in here, as if they were checkpointed."""
    meta = find("fx.traceback:get_current_meta", dict)()
    tags = {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": 0}
    added = {name: meta.setdefault(name, tag) for name, tag in tags.items() if name not in meta}
    try:
        yield
    finally:
        for name in added:
            del meta[name]


def skip_dispatcher(operator: Any, implementation: Callable[..., Any], place: int) -> None:
    """Have the operator call its Python implementation itself, unless torch must see the call.

    The way there through the dispatcher takes longer than a small batch norm does. The argument at
    `place` is a tensor, which tells whether they are real.
    """

    def call(*arguments: Any, **keywords: Any) -> Any:
        tensor = None if keywords else arguments[place]
        if type(tensor) is not torch.Tensor or not has_storage(tensor) or is_observed():
            return dispatched(*arguments, **keywords)
        return implementation(*arguments)

    with contextlib.suppress(AttributeError):
        dispatched, operator._op = operator._op, call


@functools.cache
def accept_any_order(operator: Any) -> None:
    """Let Inductor choose the memory order of the operator's inputs, as it does for convolutions.

    The public tag `flexible_layout` would also let it pad odd strides on CUDA, and the kernels
    would then copy each such tensor. Inductor pads nothing for an operator that has no tag.
    """
    with contextlib.suppress(TypeError):
        find("_inductor.lowering:make_fallback", None)(operator, warn=False)
