"""How much memory a graph holds for backward."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._torch import graph
from .outputs import is_plain
from .pools import Held


def kept_bytes(results: list[Tensor], existing: Iterable[Tensor]) -> int:
    """In the graph that leads to `results`, apart from the memory of the `existing` tensors."""
    storages: set[torch.UntypedStorage] = set()
    copies, seen = 0, set()
    waiting = [each.grad_fn for each in results]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting.extend(each for each, _ in node.next_functions)
            for slot in graph.slots(node):
                if isinstance(held := slot.data, Held):
                    copies += held.nbytes
                elif isinstance(held, Tensor) and is_plain(held):
                    storages.add(held.untyped_storage())
    storages -= {each.untyped_storage() for each in existing if is_plain(each)}
    return copies + sum(each.nbytes() for each in storages)
