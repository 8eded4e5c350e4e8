"""The collective that joins the ranks' statistics, for the kernels and for the formula."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Gather:
    """The exchanges of one call of a layer: one forward, and one in each backward pass."""

    def __init__(self, group: Any, ranks: int) -> None:
        self.group = group
        self.ranks = ranks

    def __call__(self, local: Tensor) -> Tensor:
        """Every rank's `local`, stacked in rank order, so that all ranks merge to the same bits."""
        joined = local.new_empty((self.ranks, *local.shape))
        # Torch 2.13 renamed the function.
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        all_gather(joined.view(-1), local.view(-1), self.group)
        return joined

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group)

    def differentiably(self, local: Tensor) -> Tensor:
        """The same, differentiable to any order."""
        return _Stack.apply(local, self)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(local: Tensor, gather: Gather) -> Tensor:
        return gather(local.contiguous())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Gather], output: Tensor) -> None:
        ctx.gather = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _Stack.apply(grad, ctx.gather)[:, ctx.gather.rank].sum(0), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:  # type: ignore[override]
        return _Stack.apply(tangent, ctx.gather)


class PollingGather(Gather):
    """A Gather whose first exchange also learns whether any rank will run backward.

    Reading the answer waits for the device, so this is for the CPU.
    """

    def __init__(self, group: Any, ranks: int, needs_backward: bool) -> None:
        super().__init__(group, ranks)
        self.needs_backward = needs_backward
        self.votes: Tensor | None = None

    def __call__(self, local: Tensor) -> Tensor:
        if self.votes is not None:
            return super().__call__(local)
        vote = local.new_full((1, local.size(1)), self.needs_backward)
        joined = super().__call__(torch.cat((local, vote)))
        self.votes = joined[:, -1]
        return joined[:, :-1].contiguous()

    def nobody_needs_backward(self) -> bool:
        return self.votes is not None and not self.votes.any()


def count_ranks(group: Any) -> int:
    """The size of the group, and 1 without torch.distributed."""
    if not (dist.is_available() and dist.is_initialized()):
        return 1
    ranks = dist.get_world_size(group)
    if ranks < 1:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the layer's process_group")
    return ranks
