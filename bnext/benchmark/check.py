"""Compares bnext with stock in float64, so that no wrong result gets timed."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from .peers import Bnext, Peer, Stock
from .workload import Inputs, Workload

TOLERANCES = {"fp64": 1e-10, "fp32": 3e-5, "fp16": 2**-9, "bf16": 2**-6}
CHECKED_CHANNELS = 5


class WrongResult(AssertionError):
    pass


def relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    """The largest difference over max(1, the largest expected value), which TOLERANCES bound."""
    return (actual.detach() - expected.detach()).abs().max() / expected.detach().abs().max().clamp(
        1
    )


def check(
    workload: Workload, inputs: Inputs, peer: Peer | None = None, allowed: float = 0.0
) -> float:
    """Return the largest error of the output and the gradients, or raise WrongResult.

    The peer, by default bnext, runs on the whole input. Channels are independent, so stock runs on
    a few of them, spread from the first to the last. An error passes if it is within bnext's
    tolerance or within `allowed`.
    """
    device = inputs.x.device.type
    batch, channels, *rest = workload.shape
    count = min(channels, CHECKED_CHANNELS)
    chosen = torch.linspace(0, channels - 1, count, device=device).long()

    def pick(tensor: Tensor) -> Tensor:
        picked = tensor.detach().index_select(min(tensor.dim() - 1, 1), chosen)
        return picked.double().contiguous()

    ours = peer or Bnext(workload, device)
    stock = Stock(replace(workload, shape=(batch, count, *rest), dtype="fp64"), device)
    for mine, theirs in zip(ours.parameters, stock.parameters, strict=True):
        theirs.data = pick(mine)
    whole, part = copy.copy(inputs), copy.copy(inputs)
    part.x = pick(inputs.x).requires_grad_()
    if inputs.residual is not None:
        part.residual = pick(inputs.residual).requires_grad_()

    y, reference = ours.forward(whole), stock.forward(part)
    pairs = [(y, reference)]
    if inputs.grad is not None:
        part.grad = pick(inputs.grad)
        if workload.activation:
            # Next to a kink either slope is right. All of them lie at multiples of 3.
            thirds = copy.deepcopy(stock).pre_activation(part).detach() / 3
            part.grad *= (thirds - thirds.round()).abs() > 1e-5
            whole.grad = inputs.grad.clone().index_copy_(1, chosen, part.grad.to(y.dtype))
        pairs += zip(ours.backward(whole, y), stock.backward(part, reference), strict=True)

    error = torch.stack([relative_error(pick(a), b) for a, b in pairs]).max().item()
    if not error <= max(TOLERANCES[workload.dtype], allowed):
        name = type(ours).__name__.lower()
        raise WrongResult(f"{name} is off by {error:.1e} on {device} for {workload}")
    return error
