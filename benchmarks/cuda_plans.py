"""Time the CUDA kernels under many forced plans, and show how far the planner is from the best.

csrc/cuda/cost.cpp is fitted to this data. It calls the compiled module directly.
"""

import argparse
import gzip
import json
import math
import os
from collections.abc import Callable, Iterator
from itertools import count, product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from layers import RESNET50, SUITES
from tabulate import tabulate
from torch import Tensor
from tqdm import tqdm

from bnext._native import kernels
from bnext.benchmark.workload import DTYPES

Shape = tuple[int, int, int]  # outer, channels, inner
Forced = tuple[Any, int, int, int, int, int, int]  # the arguments of force_cuda_plan

AUTO: Forced = ("auto", 0, 0, 0, 0, -1, -1)
RELU = kernels.ACTIVATIONS.index("relu")
ARENA_BYTES = 1 << 30
CALLS = ("forward", "backward", "add forward", "add backward", "eval")


def slab_widths(shape: Shape, size: int) -> list[int]:
    _, channels, inner = shape
    group = 16 // math.gcd(inner * size, 16)
    if inner * size >= 1024:
        return [1]
    if inner > 8:
        return [1, group, 2 * group]
    return sorted({min(channels, run // size // inner) for run in (32, 64, 128, 256, 512)})


def candidates(shape: Shape, size: int, call: str) -> Iterator[Forced]:
    yield AUTO
    sms = torch.cuda.get_device_properties().multi_processor_count
    total = math.prod(shape) * size
    for width, threads in product(slab_widths(shape, size), (128, 256, 512)):
        slabs, capacity = -(-shape[1] // width), sms * 512 // threads
        if call == "eval":
            for waves in 1, 2, 4, 16:
                yield "block", width, max(1, waves * capacity // slabs), threads, 0, 0, 0
            continue
        stores = (0, 1) if total > 20e6 else (0,)
        for team, slots, passing in product((1, 2, 3, 4, 6, 8, 12, 16), (0, 999), stores):
            share = total / team / slabs
            if (team * slabs >= sms // 2 or share < 1e5) and (team == 1 or share >= threads * 16):
                yield "cluster" if team > 1 else "block", width, team, threads, slots, 0, passing
        if threads == 128:
            continue
        for passing in stores:
            yield "stream", width, max(1, capacity // slabs), threads, 0, 0, passing
        for rounds in {-(-slabs // teams) for teams in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)}:
            if rounds == 1 or (total / rounds > 5e6 and threads == 512):
                team = capacity // -(-slabs // rounds)
                for lookahead, passing in product((0, 4, 10), stores):
                    yield "grid", width, team, threads, 0, lookahead, passing


def make_call(shape: Shape, arenas: list[Tensor], call: str) -> Callable[[], object]:
    """Each call takes the next inputs from the arenas, so that they are not in L2."""
    elements, add = math.prod(shape), call.startswith("add")
    copies = min(32, arenas[0].numel() // elements)
    xs, grads, skips = (each[: copies * elements].view(-1, *shape).unbind() for each in arenas)
    vector, turns = torch.ones(shape[1], device="cuda"), count()
    mean, variance, training = vector.clone(), vector.clone(), call != "eval"

    def forward() -> tuple[Any, ...]:
        at = next(turns) % copies
        return kernels.forward(
            xs[at], vector, vector, skips[at] if add else None, None, mean, variance, None,
            training, 0.1, 1e-5, RELU, 0.0, 2 * training, None,
        )  # fmt: skip

    def backward() -> object:
        at = next(turns) % copies
        return kernels.backward(
            grads[at], xs[at], vector, vector, None, None, stats, gates, True, RELU, 0.0, True,
            True, True, add, None,
        )  # fmt: skip

    if not call.endswith("backward"):
        return forward
    _, stats, gates = forward()
    return backward


def sweep(shape: Shape, arenas: list[Tensor], call: str) -> list[dict[str, Any]]:
    size = arenas[0].element_size()
    total = math.prod(shape) * size
    repeats = 6 if total < 15e6 else 3 if total < 60e6 else 1
    queued, steps = {}, {}
    for forced in candidates(shape, size, call):
        kernels.force_cuda_plan(*forced)
        plan = kernels.cuda_plan(*shape, size, call.endswith("backward"), call.startswith("add"))
        key = forced if call == "eval" or forced is AUTO else tuple(plan.values())
        if key in queued:
            continue
        if forced[1] not in steps:  # the gates' order follows the slab's width
            steps[forced[1]] = make_call(shape, arenas, call)
        step = steps[forced[1]]
        if forced is AUTO:  # the first would otherwise pay for the allocations
            _ = [step() for _ in range(repeats + 1)]
            del _
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        outputs = []
        if total < 120e6:  # let the host get ahead, and leave L2 full of unwritten results
            torch.cuda._sleep(50_000 * repeats)
            outputs.append(step())
        start.record()
        outputs += [step() for _ in range(repeats)]
        end.record()
        queued[key] = forced, plan, start, end
    torch.cuda.synchronize()
    return [
        {"forced": forced, "plan": plan, "us": start.elapsed_time(end) * 1e3 / repeats}
        for forced, plan, start, end in queued.values()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--suite", nargs="+", choices=["resnet50", *SUITES], default=["resnet50"])
    option("--batch", nargs="+", type=int, default=[64, 256], help="of resnet50")
    option("--dtype", nargs="+", choices=DTYPES, default=["bf16"])
    option("--call", nargs="+", choices=CALLS, default=CALLS[:2])
    option("--json", type=Path, default=os.devnull, help="every timing, as gzipped JSON Lines")
    arguments = parser.parse_args()

    resnet50 = [(batch, c, side, side) for batch in arguments.batch for c, side in RESNET50]
    sizes = [each for name in arguments.suite for each in SUITES.get(name, resnet50)]
    planar = [(batch, channels, math.prod(rest)) for batch, channels, *rest in sizes]
    shapes = dict.fromkeys([*planar, *((n * inner, c, 1) for n, c, inner in planar)])
    lines = []
    with gzip.open(arguments.json, "wt", 1) as file:
        for name in arguments.dtype:
            length = ARENA_BYTES // DTYPES[name].itemsize
            arenas = [torch.randn(length, device="cuda", dtype=DTYPES[name]) for _ in range(3)]
            for shape, call in tqdm(list(product(shapes, arguments.call)), disable=None):
                rows, case = (
                    sweep(shape, arenas, call),
                    {"shape": shape, "dtype": name, "call": call},
                )
                print(json.dumps(case | {"rows": rows}), file=file, flush=True)
                best = min(rows, key=lambda row: row["us"])
                times = {"planner us": rows[0]["us"], "best us": best["us"]}
                lines.append(case | times | {"best": best["forced"]})
    print(tabulate(lines, "keys", "github", floatfmt=".1f"))
    ratio = geometric_mean(line["planner us"] / line["best us"] for line in lines)
    print(f"\nThe planner's choices take {ratio:.3f} times as long as the best (geometric mean).")


if __name__ == "__main__":
    main()
