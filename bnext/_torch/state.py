"""What torch is doing around a call: tracing, transforming, or running backward."""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor, compiler
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import find, perhaps

_dispatch_modes = find("_C:_len_torch_dispatch_stack", perhaps)
_function_modes = find("_C:_is_torch_function_mode_enabled", perhaps)
_function_mode_stack = find("overrides:_get_current_function_mode_stack", lambda: [None])
_pre_dispatch_modes = find("_ops:_len_torch_dispatch_stack_pre_dispatch", perhaps)
_jit_tracing = find("_C:_is_tracing", torch.jit.is_tracing)
_tracing_mode = find("_C:_get_dispatch_mode", perhaps)
_MODE_KEYS = [find(f"_C:_TorchDispatchModeKey.{key}", None) for key in ("PROXY", "FAKE")]
_transforms_active = find("_C:_are_functorch_transforms_active", perhaps)
_is_fake = find("_subclasses.fake_tensor:is_fake", lambda _: False)
# These two are variables, and so are read at each call.
_HAS_EXPORT_FLAG = find("compiler:_is_exporting_flag", None) is not None
_duals = (
    forward_ad
    if find("autograd.forward_ad:_current_level", None) is not None
    else SimpleNamespace(_current_level=0)
)

has_storage: Callable[[Tensor], bool] = find("_C:_has_storage", lambda _: False)
"""False for the batched gradients of `is_grads_batched`, which pass for plain tensors."""

keeps_graph: Callable[[], bool] = find("_C:_autograd._get_current_graph_task_keep_graph", perhaps)
"""Whether the backward pass in progress may be run again."""

is_profiling: Callable[[], bool] = find("autograd:_profiler_enabled", lambda: False)

without_modes = find("utils._python_dispatch:_disable_current_modes", contextlib.nullcontext)
"""A context in which no dispatch mode is active."""

without_transforms = find("_C:_DisableFuncTorch", contextlib.nullcontext)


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


def is_followed() -> bool:
    """Whether a tracer or a TorchFunctionMode expects to see each of a model's own calls."""
    if is_exporting() or (not is_dynamo_compiling() and _jit_tracing()):
        return True
    # `torch.set_default_device` installs a mode too, which only fills in an argument.
    return _function_modes() and any(
        type(mode).__name__ != "DeviceContext" for mode in _function_mode_stack()
    )


def overwrite(buffer: Tensor, value: Tensor) -> None:
    """`buffer.copy_(value)`, also on a buffer that a torch.func transform has merely captured.

    Transforms forbid that, yet stock's operator updates such running statistics.
    """
    if (
        not is_dynamo_compiling()
        and _transforms_active()
        and torch.func.debug_unwrap(buffer) is buffer
    ):
        value = torch.func.debug_unwrap(value)
        if value.shape != buffer.shape:
            raise RuntimeError(
                "under vmap, batch norm cannot update running statistics that are not batched "
                "too. Use eval mode or track_running_stats=False."
            )
        with without_transforms():
            buffer.copy_(value.detach())
    else:
        buffer.copy_(value.detach())


def has_ordinary_memory(tensor: Tensor) -> bool:
    """Whether it is not one of the subclasses that only stand for their values."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_ordinary(grad: Tensor) -> bool:
    """Whether bnext's operators can take this gradient: it is plain, or a compiler's stand-in."""
    if is_dynamo_compiling():
        return True
    if type(grad) is Tensor:
        return not is_transformed()
    return _is_fake(grad)


def _assert_on_host(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


assert_on_device = find(":_assert_async", _assert_on_host)
