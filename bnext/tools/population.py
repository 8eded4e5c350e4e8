"""The count, mean and variance of everything that a layer has seen."""

from typing import Any

import torch
from torch import Tensor

from ..sync import Gather, count_ranks


class Population:
    """`table` holds, per channel and in float64, the count, the mean and the squared deviations."""

    def __init__(self, like: Tensor) -> None:
        device = "cpu" if like.device.type == "mps" else like.device  # MPS has no float64
        self.table = torch.zeros(3, like.numel(), dtype=torch.float64, device=device)

    def observe(self, x: Tensor, mask: Tensor | None = None) -> None:
        if not x.numel():
            return
        axes = [0, *range(2, x.dim())]
        dtype = torch.promote_types(x.dtype, torch.float32)
        count = torch.tensor(x.numel() // x.size(1))
        if mask is not None:
            count, invalid = mask.sum(), ~mask.unsqueeze(1)
            x = x.masked_fill(invalid, 0)
        divisor = count.clamp(min=1)
        # Deviations from a rounded mean are small, and their own mean makes up for the rounding.
        pivot = x.sum(axes, keepdim=True, dtype=dtype) / divisor
        deviations = x - pivot
        if mask is not None:
            deviations.masked_fill_(invalid, 0)
        sums = torch.stack((pivot.flatten(), deviations.sum(axes), deviations.square_().sum(axes)))
        pivot, total, squares = sums.to(self.table.device).double()
        offset = total / divisor
        self.merge(count, pivot + offset, (squares - total * offset).clamp(min=0))

    def merge(self, count: Tensor, mean: Tensor, squares: Tensor) -> None:
        own_count, own_mean, own_squares = self.table
        share = count / (own_count + count).clamp(min=1)
        gap = mean - own_mean
        own_squares += squares + gap.square() * own_count * share
        own_mean += gap * share
        own_count += count

    def join(self, group: Any) -> None:
        """Take in the other ranks' populations, in rank order, so that all get the same bits."""
        tables = Gather(group, count_ranks(group))(self.table)
        self.table = torch.zeros_like(self.table)
        for table in tables:
            self.merge(*table)

    @property
    def count(self) -> int:
        return int(self.table[0].min())

    def statistics(self) -> tuple[Tensor, Tensor]:
        """The mean and the unbiased variance."""
        count, mean, squares = self.table
        return mean, squares / (count - 1)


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
        joined.merge(*population.table.cpu())
        whole[:, chosen] = joined.table
    return [part(chosen) for chosen in choices]
