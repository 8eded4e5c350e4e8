"""Every private torch call that bnext makes, but for those to Inductor's code generator.

Where a version of torch lacks one, its stand-in gives the answer that leads to a slower route
which is always right.
"""

import contextlib
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, compiler
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as _all_modules


def _find(path: str, stand_in: Any) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return stand_in if found is None else found


def _perhaps(*_: object) -> bool:
    return True


_dispatch_modes = _find("_C._len_torch_dispatch_stack", _perhaps)
_function_modes = _find("_C._is_torch_function_mode_enabled", _perhaps)
_pre_dispatch_modes = _find("_ops._len_torch_dispatch_stack_pre_dispatch", _perhaps)
_jit_tracing = _find("_C._is_tracing", torch.jit.is_tracing)
_graph_task = _find("_C._current_graph_task_id", _perhaps)
_tracing_mode = _find("_C._get_dispatch_mode", _perhaps)
_MODE_KEYS = [_find(f"_C._TorchDispatchModeKey.{key}", None) for key in ("PROXY", "FAKE")]
_transforms_active = _find("_C._are_functorch_transforms_active", _perhaps)
_duals = forward_ad if hasattr(forward_ad, "_current_level") else SimpleNamespace(_current_level=0)
_HAS_EXPORT_FLAG = hasattr(compiler, "_is_exporting_flag")
# The frames that lead to a recomputation: a non-reentrant checkpoint's, and those from which
# compiled and eager autograd call a function's `backward`.
_RECOMPUTERS = ("recompute_fn", "call_backward")
_NODES = [getattr(each, "__code__", None) for each in vars(BackwardCFunction).values()]

has_storage: Callable[[Tensor], bool] = _find("_C._has_storage", lambda _: False)
"""False for the batched gradients of `is_grads_batched`, which pass for plain tensors."""

keeps_graph: Callable[[], bool] = _find("_C._autograd._get_current_graph_task_keep_graph", _perhaps)
"""Whether the backward pass in progress may be run again."""

ALLOCATORS: tuple[Any, Any] = (
    _find("_C._dynamo.guards._empty_strided_cpu", None),
    _find("_C._dynamo.guards._empty_strided_cuda", None),
)
"""What torch.compile's generated code allocates with. They take half the time of `new_empty`."""

current_card: Callable[[], int] = _find("_C._cuda_getDevice", torch.cuda.current_device)

fills_new_tensors: Callable[[], bool] = _find("_C._get_deterministic_algorithms", _perhaps)
"""Whether `torch.empty` may fill what it returns, as those allocators never do."""


def has_duals() -> bool:
    """Whether forward AD is at work."""
    return _duals._current_level >= 0


def is_transformed() -> bool:
    """Whether torch.func or forward AD is at work."""
    return _transforms_active() or has_duals()


def is_observed() -> bool:
    """Whether a tracer other than Dynamo, a transform or a dispatch mode must see what runs.

    This is the eager path's one check, so it calls no Python function that it can avoid.
    """
    return (
        _dispatch_modes()
        or _transforms_active()
        or _jit_tracing()
        or _duals._current_level >= 0
        or (_function_modes() and _pre_dispatch_modes())
    )


def is_exporting() -> bool:
    # Torch 2.11's Dynamo takes is_exporting() for true in torch.compile as well.
    return compiler._is_exporting_flag if _HAS_EXPORT_FLAG else compiler.is_exporting()


def is_recording() -> bool:
    """Whether a tracer other than torch.compile is building a graph, which may outlive bnext."""
    if is_exporting():
        return True
    if is_dynamo_compiling():
        return False
    return bool(
        _jit_tracing()
        or _pre_dispatch_modes()
        or any(key is None or _tracing_mode(key) for key in _MODE_KEYS)
    )


def is_recomputing() -> bool:
    """Whether this forward repeats an earlier one, for the backward pass in progress.

    Checkpoints and reversible blocks do so from the `backward` of an autograd function, or from
    torch's `recompute_fn`. A forward that a hook runs during backward is a new one.
    """
    if _graph_task() == -1:
        return False
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name in _RECOMPUTERS or (code.co_name.startswith("apply") and code in _NODES):
            return True
        if code.co_name == "_engine_run_backward":  # the frames beyond it only started this pass
            return False
        frame = frame.f_back
    return False


def may_repeat() -> bool:
    """Whether the compiler may copy what it is now tracing into the backward graph.

    It does so inside a checkpoint, and anywhere under a memory budget.
    """
    meta = _find("fx.traceback.get_current_meta", lambda: {"ac_graph_id": None})()
    if (
        "ac_graph_id" in meta
        or any("memory_budget" in str(key) for key in (*meta, *meta.get("custom", ())))
        or _find("_functorch.config.activation_memory_budget", 0) < 1
        or _find("_functorch.config.aggressive_recomputation", True)
    ):
        return True
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "torch._higher_order_ops.wrap":
        frame = frame.f_back
    return frame is not None


def raw_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without the Python wrapper, which only serves torch.func.

    The function's nodes also lose theirs, which only chooses between `backward` and `vjp`.
    """
    if hasattr(function, "_backward_cls"):
        function._backward_cls.apply = function.backward
    base = _find("_C._FunctionBase", torch.autograd.Function)
    return base.__dict__["apply"].__get__(None, function)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compiler.disable, without the second that importing the compiler takes."""
    return _find("_disable_dynamo", torch.compiler.disable)(function)


def unguarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compiler.assume_constant_result, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def overwrite(buffer: Tensor, value: Tensor) -> None:
    """`buffer.copy_(value)`, also on a buffer that a torch.func transform has merely captured.

    Transforms forbid that, yet stock's operator updates such running statistics.
    """
    if not is_dynamo_compiling() and _transforms_active():
        outside = _find("_C._DisableFuncTorch", None)
        if outside is not None and torch.func.debug_unwrap(buffer) is buffer:
            value = torch.func.debug_unwrap(value)
            if value.shape != buffer.shape:
                raise RuntimeError(
                    "under vmap, batch norm cannot update running statistics that are not batched "
                    "too. Use eval mode or track_running_stats=False."
                )
            with outside():
                buffer.copy_(value.detach())
            return
    buffer.copy_(value.detach())


def is_ordinary(grad: Tensor) -> bool:
    """Whether bnext's operators can take this gradient: it is plain, or a compiler's stand-in."""
    if is_dynamo_compiling():
        return True
    if type(grad) is Tensor:
        return has_storage(grad) and not is_transformed()
    return _find("_subclasses.fake_tensor.is_fake", lambda _: False)(grad)


def _assert_on_host(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


assert_on_device = _find("_assert_async", _assert_on_host)

without_modes = _find("utils._python_dispatch._disable_current_modes", contextlib.nullcontext)
"""A context in which no dispatch mode is active."""


def has_hooks(module: torch.nn.Module, pre_hooks: bool = True) -> bool:
    """Whether a hook would see the module's call or its gradients."""
    try:
        return bool(
            module._forward_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or _all_modules._global_forward_hooks
            or _all_modules._global_backward_hooks
            or _all_modules._global_backward_pre_hooks
            or (pre_hooks and (module._forward_pre_hooks or _all_modules._global_forward_pre_hooks))
        )
    except AttributeError:
        return True
