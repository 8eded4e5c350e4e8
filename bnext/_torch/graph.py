"""What autograd's nodes have saved for backward. Torch's notes on autograd describe the names."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from . import find

Slot = Any
"""The place of one saved tensor. `register_hooks(pack, unpack)` takes that tensor over."""

_can_look = find("_C:_autograd.SavedTensor.unpack_hook", None) is not None

at_end_of_backward: Callable[[Callable[[], None]], None] = find(
    "autograd:Variable._execution_engine.queue_callback", lambda _: None
)
"""Raises RuntimeError outside backward. A pass that fails drops the function without calling it."""


@functools.lru_cache(maxsize=1024)
def _slot_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")] if _can_look else []


def slots(node: Node) -> Iterator[Slot]:
    """A slot's `data` is its tensor, what a hook has packed that into, or None."""
    for name in _slot_names(type(node)):
        try:
            found = getattr(node, name)
        except RuntimeError:  # its backward has run
            return
        yield from filter(None, found if isinstance(found, tuple) else (found,))


def saved_by(node: Node) -> Iterator[tuple[Slot, Tensor]]:
    """The tensors that a node holds itself, and not through hooks."""
    for slot in slots(node):
        if slot.unpack_hook is None and (tensor := slot.data) is not None:
            yield slot, tensor


def edit_counter(tensor: Tensor) -> Callable[[], int]:
    """Counts later in-place edits of a tensor and its views, without holding its memory."""
    twin = tensor.detach()
    twin.data = tensor.new_empty(0)
    start = twin._version
    return lambda: twin._version - start
