"""A pool's node saves its input for the sizes and strides alone, and its indices as int64."""

import math
import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._torch import graph
from .outputs import Output, View, is_plain

NODES = {
    f"{pool}Backward0"
    for rank in "23"
    for pool in (f"MaxPool{rank}DWithIndices", f"AvgPool{rank}D", f"AdaptiveAvgPool{rank}D")
}


class Held:
    """What the node holds in a tensor's place."""

    def __init__(self, unpack: Callable[[], Tensor], nbytes: int = 0) -> None:
        self.unpack, self.nbytes = unpack, nbytes

    def take(self, slot: graph.Slot) -> None:
        slot.register_hooks(lambda _: self, lambda held: held.unpack())


def shrink(node: Node) -> None:
    slots = {tensor.is_floating_point(): slot for slot, tensor in graph.saved_by(node)}
    if True not in slots or not is_plain(x := slots[True].data) or not (x.is_cpu or x.is_cuda):
        return
    Held(_stand_in(x)).take(slots[True])
    if False in slots:
        _narrow(slots[False], math.prod(x.shape[-3:] if "3D" in node.name() else x.shape[-2:]))


def _stand_in(x: Tensor) -> Callable[[], Tensor]:
    """Makes a tensor like x, with any values. A layer's input can lend its memory for that."""
    output = Output.under(x)
    storage = None if output is None else output.input_storage()
    if storage is not None and storage.nbytes() >= x.untyped_storage().nbytes():
        return partial(View(x).of, storage)
    return partial(x.detach().new_empty(0).new_empty_strided, x.shape, x.stride())


def _narrow(slot: graph.Slot, positions: int) -> None:
    if positions > 2**31:
        return
    indices = slot.data
    view, storage = View(indices), weakref.ref(indices.untyped_storage())
    indices = indices.to(torch.int16 if positions <= 2**15 else torch.int32)
    held = Held(indices.long, indices.nbytes)
    held.take(slot)
    if (shared := storage()) is not None:  # the model has asked for them, so a copy saves nothing
        held.unpack, held.nbytes = partial(view.of, shared), 0
