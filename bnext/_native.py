"""The compiled module. Look up `_native.kernels` at each call: tests swap it for an emulation."""

import warnings
from types import SimpleNamespace
from typing import Any

import torch  # before _bnext, which must find torch's OpenMP runtime already loaded

# isort: split
import _bnext

from ._torch import memory, state
from .call import Call, Saved
from .layout import empty_output

INTERFACE = 7

Refused = _bnext.Refused
Unavailable = _bnext.Unavailable
kernels = _bnext

lacking: set[torch.device] = set()
"""The devices that have turned out to have no kernels in this build."""


def _shares_device() -> bool:
    """Whether collectives may be running beside our CUDA kernels."""
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )


def _label(entry_point: str, activation: str, adds: bool) -> object:
    """The event that torch's profiler shows for one call of the kernels."""
    parts = ["batch_norm", *["add"] * adds, *[activation] * (activation != "identity")]
    return torch.profiler.record_function(f"bnext::{'+'.join(parts)} {entry_point}")


def give_up(device: torch.device, reason: Exception) -> None:
    """Note that a device has no kernels, and say once why, and how to get them."""
    if not lacking:
        warnings.warn(
            f"{str(reason).rstrip('.')}. Meanwhile bnext's layers run as torch's do.",
            RuntimeWarning,
            stacklevel=2,
        )
    lacking.add(device)


def serves(device: torch.device) -> bool:
    """Whether there are kernels for a device."""
    if device.type not in ("cpu", "cuda") or device in lacking:
        return False
    if device.type == "cpu":
        return True
    try:
        with state.without_modes(), state.without_transforms():
            kernels.gate_bytes(torch.empty(0, device=device, dtype=torch.float32), 0, 0, 0)
    except Unavailable as reason:
        give_up(device, reason)
    return device not in lacking


def use(module: Any) -> Any:
    """Send every later call to `module`, which has the API of `_bnext`. Return the previous one."""
    global kernels
    fields = getattr(module, "CALL", None), getattr(module, "SAVED", None)
    if module.INTERFACE != INTERFACE or fields != (Call._fields, Saved._fields):
        raise ImportError(
            f"{module.__file__} was built from another version of bnext (interface "
            f"{module.INTERFACE}, expected {INTERFACE}). Install bnext again to rebuild it."
        )
    host = SimpleNamespace(
        empty_output=empty_output,
        shares_device=_shares_device,
        is_profiling=state.is_profiling,
        label=_label,
        empty_on_cpu=memory.empty_on_cpu,
        empty_on_cuda=memory.empty_on_cuda,
        current_card=memory.current_card,
        fills_new_tensors=memory.fills_new_tensors,
    )
    module.connect(host)
    previous, kernels = kernels, module
    return previous


use(_bnext)
