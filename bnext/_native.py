"""The compiled module. Look up `_native.kernels` at each call: tests swap it for an emulation."""

import warnings
from typing import Any

import torch  # before _bnext, which must find torch's OpenMP runtime already loaded

# isort: split
import _bnext

from . import _private
from .layout import empty_output

INTERFACE = 4

Refused = _bnext.Refused
Unavailable = _bnext.Unavailable
kernels = _bnext
warned = False


def _shares_device() -> bool:
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )


def warn_once(reason: Exception) -> None:
    """Say why a device has no kernels, and how to get them."""
    global warned
    if not warned:
        warned = True
        warnings.warn(
            f"{str(reason).rstrip('.')}. Meanwhile bnext computes the same results through torch, "
            "more slowly.",
            RuntimeWarning,
            stacklevel=2,
        )


def use(module: Any) -> Any:
    """Send every later call to `module`, which has the API of `_bnext`. Return the previous one."""
    global kernels
    if module.INTERFACE != INTERFACE:
        raise ImportError(
            f"{module.__file__} was built from another version of bnext (interface "
            f"{module.INTERFACE}, expected {INTERFACE}). Install bnext again to rebuild it."
        )
    module.connect(
        empty_output,
        _shares_device,
        *_private.ALLOCATORS,
        _private.current_card,
        _private.fills_new_tensors,
    )
    previous, kernels = kernels, module
    return previous


use(_bnext)
