"""Goes through what the graph's nodes have saved."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from .._torch import graph
from ..call import Call
from . import pools
from .outputs import Output, Reader, is_plain, kept

_SEEN = "bnext has looked here"


def drop_earlier_outputs(call: Call) -> None:
    """Call this before a layer runs."""
    found, pooling = [], []
    for node in _new_nodes((call.x, call.residual)):
        if type(node).__name__ in pools.NODES:
            pooling.append(node)
            continue
        for slot, tensor in graph.saved_by(node):
            if type(tensor) is not Tensor or not is_plain(tensor):
                continue
            if (output := Output.under(tensor)) is None:
                kept.add(tensor.untyped_storage())
            else:
                found.append((slot, tensor, output))
    # Only now is it known which ingredients the graph holds.
    for node in pooling:
        pools.shrink(node)
    for slot, tensor, output in found:
        if output.secure():
            slot.register_hooks(Reader(output, tensor).pack, Reader.unpack)
        else:
            kept.add(tensor.untyped_storage())


def _new_nodes(tensors: Iterable[Tensor | None]) -> Iterator[Node]:
    """The nodes that lead to these tensors, and that no earlier call has yielded."""
    waiting: list[Any] = [each.grad_fn for each in tensors if each is not None]
    while waiting:
        node = waiting.pop()
        if node is not None and (earlier := node.next_functions) and _SEEN not in node.metadata:
            node.metadata[_SEEN] = True
            waiting.extend(each for each, _ in earlier)
            yield node
