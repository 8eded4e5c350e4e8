"""What is timed, and its tensors."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
LAYOUTS = ("planar", "channels_last")


@dataclass(frozen=True)
class Workload:
    shape: tuple[int, ...]
    dtype: str = "fp32"
    layout: str = "planar"
    fusion: str = "plain"  # or "add", an activation's name, or both as in "add+relu"
    mode: str = "train"  # or its "forward" half; with running statistics, "eval" or "frozen"
    masked: bool = False
    gradient: str = "same"  # its layout, against the input's: or "other", or "expanded"

    @property
    def activation(self) -> str | None:
        last = self.fusion.removeprefix("add+")
        return None if last in ("plain", "add") else last

    @property
    def has_residual(self) -> bool:
        return self.fusion.startswith("add")

    @property
    def batch_stats(self) -> bool:
        return self.mode in ("train", "forward")

    @property
    def has_backward(self) -> bool:
        return self.mode in ("train", "frozen")

    @property
    def input_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


@functools.cache
def _noise(device: str) -> Tensor:
    # Tiling these is far quicker than drawing every input. The prime length fits no shape.
    return torch.randn(1_000_003, generator=torch.Generator(device).manual_seed(0), device=device)


def _random(workload: Workload, layout: str, device: str, seed: int) -> Tensor:
    batch, channels, *rest = workload.shape
    count = math.prod(workload.shape)
    noise = _noise(device).roll(seed * 1009)[:count].to(DTYPES[workload.dtype])
    values = noise.repeat(math.ceil(count / len(noise)))[:count]
    if layout == "planar":
        return values.view(workload.shape).detach()
    return values.view(batch, *rest, channels).movedim(-1, 1).detach()


class Inputs:
    """One set of tensors, which every peer reads."""

    def __init__(self, workload: Workload, device: str) -> None:
        needs_grad = workload.mode != "eval"
        self.x = _random(workload, workload.layout, device, 0).requires_grad_(needs_grad)
        self.residual = self.mask = self.grad = None
        if workload.has_residual:
            self.residual = _random(workload, workload.layout, device, 1).requires_grad_(needs_grad)
        if workload.masked:
            # Padding: the samples fill from all to half of their positions.
            batch, _, *rest = workload.shape
            filled = torch.linspace(1, 0.5, batch, device=device)[:, None] * math.prod(rest)
            self.mask = (torch.arange(math.prod(rest), device=device) < filled).view(batch, *rest)
            if not rest:
                self.mask[::4] = False
        if workload.has_backward:
            other = LAYOUTS[workload.layout == LAYOUTS[0]]
            layout = other if workload.gradient == "other" else workload.layout
            self.grad = _random(workload, layout, device, 2)
            if workload.gradient == "expanded":  # as `y.sum().backward()` gives it
                self.grad = self.x.new_ones(()).expand_as(self.x)
