"""Time SyncBatchNorm, forward + backward, beside the plain layer and the two collectives alone.

Start it with torchrun, for example `torchrun --standalone --nproc-per-node 2 benchmarks/sync.py`.
"plain + collectives" runs the plain layer and two bare all-gathers in one step: the least that a
synchronised layer could cost. On CUDA, stock's SyncBatchNorm is timed too.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import nn
from tqdm import tqdm

import bnext
from bnext.benchmark.environment import environment
from bnext.sync import Gather

REPEATS = 5


def steps_for(shape: list[int], device: torch.device) -> dict[str, Callable[[], object]]:
    x = torch.randn(shape, device=device, requires_grad=True)
    grad = torch.randn(shape, device=device)
    gather = Gather(None, dist.get_world_size())
    moments, sums = (torch.zeros(rows, shape[1], device=device) for rows in (4, 2))

    def step(layer: nn.Module, collectives: bool = False) -> Callable[[], object]:
        leaves = [x, *layer.to(device).parameters()]

        def run() -> None:
            y = layer(x)
            if collectives:
                gather(moments)
                gather(sums)
            torch.autograd.grad(y, leaves, grad)

        return run

    steps = {
        "plain": step(bnext.BatchNorm2d(shape[1])),
        "collectives": lambda: (gather(moments), gather(sums)),
        "plain + collectives": step(bnext.BatchNorm2d(shape[1]), collectives=True),
        "sync": step(bnext.SyncBatchNorm(shape[1])),
    }
    if device.type == "cuda":
        steps["stock sync"] = step(nn.SyncBatchNorm(shape[1]))
    return steps


def microseconds(
    steps: dict[str, Callable[[], object]], device: torch.device, rounds: int
) -> dict[str, float]:
    """Median times. The counts are fixed, because every rank must run the same collectives."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step()
            dist.barrier()
            start = time.perf_counter()
            for _ in range(REPEATS):
                step()
            if device.type == "cuda":
                torch.cuda.synchronize()
            samples[name].append((time.perf_counter() - start) / REPEATS)
    return {name: statistics.median(times) * 1e6 for name, times in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    shapes = ["2x8x4x4", "32x512x7x7", "32x256x14x14", "32x64x56x56"]
    parser.add_argument("--shape", nargs="+", default=shapes, help="of each rank's input")
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rows = []
    for shape in tqdm(arguments.shape, leave=False, disable=dist.get_rank() != 0):
        steps = steps_for([int(size) for size in shape.split("x")], device)
        times = microseconds(steps, device, arguments.rounds)
        ratio = f"{times['sync'] / times['plain + collectives']:.2f}"
        rows.append({"shape": shape, **times, "sync / least": ratio})
    if dist.get_rank() == 0:
        facts = {**environment(device.type), "ranks": dist.get_world_size(), "unit": "us"}
        print(tabulate(facts.items(), tablefmt="plain"), end="\n\n")
        print(tabulate(rows, "keys", "github", floatfmt=["", *[".0f"] * len(times), ".2f"]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
