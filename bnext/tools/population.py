"""The count, mean and variance of everything that a layer has seen."""

from typing import Any

import torch
from torch import Tensor

from .. import dispatch
from ..moments import Moments, merge
from ..sync import Gather, count_ranks


class Population:
    """`table` holds the fields of `Moments`, per channel and in float64."""

    def __init__(self, like: Tensor) -> None:
        device = "cpu" if like.device.type == "mps" else like.device  # MPS has no float64
        self.table = torch.zeros(4, like.numel(), dtype=torch.float64, device=device)

    def observe(self, x: Tensor, mask: Tensor | None = None) -> None:
        if x.numel():
            batch = _table(dispatch.batch_moments(x, mask)).to(self.table.device).double()
            self.merge(torch.stack((self.table, batch)))

    def join(self, group: Any) -> None:
        """Take in the other ranks' populations, in rank order, so that all get the same bits."""
        self.merge(Gather(group, count_ranks(group))(self.table))

    def merge(self, tables: Tensor) -> None:
        """Become the union of these populations."""
        self.table = _table(merge(Moments(*tables.unbind(1)))[0])

    @property
    def count(self) -> int:
        return int(self.table[0].min())

    def statistics(self) -> tuple[Tensor, Tensor]:
        """The mean and the unbiased variance."""
        count, pivot, offset, variance = self.table
        return pivot + offset, variance * count / (count - 1)


def _table(moments: Moments) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*moments))


def pooled(populations: list[Population], buffers: list[Tensor]) -> list[Population]:
    """For each buffer, the values of all the populations whose buffers share its memory.

    Layers may be tied to one buffer, or to slices of it that overlap, so this goes by element.
    """
    storages: dict[torch.UntypedStorage, int] = {}
    addresses = []
    for buffer in buffers:
        storage = storages.setdefault(buffer.untyped_storage(), len(storages))
        start = (storage << 40) + int(buffer.storage_offset())
        addresses.append(start + torch.arange(len(buffer)) * buffer.stride(0))
    elements, columns = torch.cat(addresses).unique(return_inverse=True)
    whole = Population(elements).table

    def part(chosen: Tensor) -> Population:
        population = Population(chosen)
        population.table = whole[:, chosen]
        return population

    choices = columns.split([len(buffer) for buffer in buffers])
    for population, chosen in zip(populations, choices, strict=True):
        joined = part(chosen)
        joined.merge(torch.stack((joined.table, population.table.cpu())))
        whole[:, chosen] = joined.table
    return [part(chosen) for chosen in choices]
