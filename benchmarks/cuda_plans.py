"""Time the CUDA kernels under many forced plans, and show how far the planner is from the best.

fit_cuda_costs.py fits the planner to this data. It calls the compiled module directly.
"""

import argparse
import gzip
import json
import math
import os
import random
from collections import deque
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
from bnext.call import Call, Fusion, Saved

Shape = tuple[int, int, int]  # outer, channels, inner
Forced = dict[str, Any]  # the arguments of force_cuda_plan
Row = dict[str, Any]

RELU = Fusion("relu", 1.0)
ARENA_BYTES = 1 << 30
CALLS = (
    "forward",
    "backward",
    "add forward",
    "add backward",
    "eval",
    "masked forward",
    "masked backward",
)
BLOCKS = ((512, 1), (256, 2), (128, 4), (64, 8), (256, 1), (128, 1))  # threads, and blocks per SM


def slab_widths(shape: Shape, size: int) -> list[int]:
    _, channels, inner = shape
    group = 16 // math.gcd(inner * size, 16)
    if inner * size >= 1024:
        return [1]
    if inner > 8:
        return [1, group, 2 * group]
    return sorted({min(channels, run // size // inner) for run in (32, 64, 128, 256, 512)})


def plan_arguments(shape: Shape, dtype: str, call: str) -> dict[str, Any]:
    """For cuda_plan and cuda_cost_function."""
    return dict(
        zip(("outer", "channels", "inner"), shape, strict=True),
        element_bytes=DTYPES[dtype].itemsize,
        backward="backward" in call,
        residual="add" in call,
        masked="masked" in call,
    )


def geometries(shape: Shape, size: int, call: str, sms: int) -> Iterator[Forced]:
    for width, (threads, per_sm) in product(slab_widths(shape, size), BLOCKS):
        slabs, capacity = -(-shape[1] // width), sms * per_sm
        block = {"slab_channels": width, "threads": threads, "blocks_per_sm": per_sm}
        if call == "eval":
            for waves in (1, 2, 4, 16) if threads * per_sm == 512 else ():
                yield block | {"team": max(1, waves * capacity // slabs)}
            continue
        for team, persists in product((1, 2, 3, 4, 6, 8, 16), (0, 1)):
            schedule = "cluster" if team > 1 else "block"
            yield block | {"schedule": schedule, "team": team, "persists": persists}
        yield block | {"schedule": "stream", "team": max(1, capacity // slabs)}
        for rounds in {-(-slabs // teams) for teams in (1, 2, 3, 4, 6, 8, 11, 16, 22, 33, 66, 132)}:
            yield block | {"schedule": "grid", "team": capacity // -(-slabs // rounds)}


def refinements(row: Row) -> Iterator[Forced]:
    """The settings that the planner chooses by rule."""
    forced, plan = row["forced"], row["plan"]
    yield forced | {"passing_stores": not plan["passing_stores"]}
    if plan["schedule"] == "grid":
        yield forced | {"relays": not plan["relays"]}
    kept = min(plan["steps"], plan["slots"])
    if plan["teams"] < plan["slabs"]:
        for refill, lookahead in product(
            (0, kept // 4, kept // 2, kept), (0, kept // 4, kept // 2)
        ):
            yield forced | {"refill": refill, "lookahead": lookahead}


def make_call(shape: Shape, arenas: list[Tensor], call: str) -> Callable[[], None]:
    """Each call takes the next inputs from the arenas, and new outputs, so that none is in L2."""
    elements, add = math.prod(shape), call.startswith("add")
    copies = min(32, arenas[0].numel() // elements)
    xs, grads, skips = (each[: copies * elements].view(-1, *shape).unbind() for each in arenas)
    vector, turns = torch.ones(shape[1], device="cuda"), count()
    mean, variance, training = vector.clone(), vector.clone(), call != "eval"
    mask = torch.rand(shape[::2], device="cuda") < 0.75 if call.startswith("masked") else None
    outputs: deque[object] = deque(maxlen=min(32, int(1e8 / xs[0].nbytes)))

    def arguments(at: int) -> Call:
        skip = skips[at] if add else None
        return Call(
            xs[at],
            vector,
            vector,
            skip,
            mask,
            mean,
            variance,
            None,
            training,
            0.1,
            1e-5,
            False,
            RELU,
        )

    def forward() -> tuple[Any, ...]:
        return kernels.forward(arguments(next(turns) % copies), training, training and add, None)

    def backward() -> object:
        at = next(turns) % copies
        saved = Saved(arguments(at), stats, gates, None)
        return kernels.backward(saved, grads[at], (True, True, True, add))

    stats, gates = forward()[1:]
    step = backward if call.endswith("backward") else forward
    for _ in range((outputs.maxlen or 0) + 1):  # pays for the allocations
        outputs.append(step())
    return lambda: outputs.append(step())


class Sweep:
    def __init__(self, shape: Shape, dtype: str, arenas: list[Tensor], call: str) -> None:
        self.shape, self.arenas, self.call = shape, arenas, call
        self.arguments = plan_arguments(shape, dtype, call)
        self.size = arenas[0].element_size()
        self.steps: dict[int, Callable[[], None]] = {}

    def plan(self, forced: Forced) -> Row:
        kernels.force_cuda_plan(**forced)
        return {"forced": forced, "plan": kernels.cuda_plan(**self.arguments)}

    def time(self, rows: list[Row]) -> list[Row]:
        total = math.prod(self.shape) * self.size
        repeats = 6 if total < 15e6 else 3 if total < 60e6 else 1
        events = []
        for row in rows:
            kernels.force_cuda_plan(**row["forced"])
            # The order of the gates follows the width of the slab.
            order = row["plan"]["slab_channels"] if "add" in self.call else 0
            if order not in self.steps:
                self.steps[order] = make_call(self.shape, self.arenas, self.call)
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            if total < 120e6:  # let the host get ahead, and leave L2 full of unwritten results
                torch.cuda._sleep(50_000 * repeats)
                self.steps[order]()
            start.record()
            for _ in range(repeats):
                self.steps[order]()
            end.record()
            events.append((start, end))
        torch.cuda.synchronize()
        times = (start.elapsed_time(end) * 1e3 / repeats for start, end in events)
        return [row | {"us": us} for row, us in zip(rows, times, strict=True)]

    def run(self, most: int) -> list[Row]:
        """The planner's choice, the likeliest geometries and some others, then the best refined."""
        sms = torch.cuda.get_device_properties().multi_processor_count
        rows = [self.plan(each) for each in geometries(self.shape, self.size, self.call, sms)]
        if self.call == "eval":  # cuda_plan describes training
            return self.time([self.plan({}), *rows])
        rows = list({tuple(row["plan"].values()): row for row in rows}.values())
        rows.sort(key=lambda row: row["plan"]["cost"])
        others = [
            row for row in rows[most // 2 :] if row["plan"]["cost"] < 2 * rows[0]["plan"]["cost"]
        ]
        others = random.Random(0).sample(others, min(len(others), most // 2))
        timed = self.time([self.plan({}), *rows[: most // 2], *others])
        ranked = sorted(timed[1:], key=lambda row: row["us"])
        persistent = [row for row in ranked[1:] if row["plan"]["teams"] < row["plan"]["slabs"]]
        refined = [each for row in ranked[:1] + persistent[:2] for each in refinements(row)]
        return timed + self.time([self.plan(each) for each in refined])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--suite", nargs="+", choices=["resnet50", *SUITES], default=["resnet50"])
    option("--batch", nargs="+", type=int, default=[64, 256], help="of resnet50")
    option("--dtype", nargs="+", choices=DTYPES, default=["bf16"])
    option("--call", nargs="+", choices=CALLS, default=CALLS[:2])
    option("--plans", type=int, default=60, help="geometries per case")
    option("--json", type=Path, default=os.devnull, help="every timing, as gzipped JSON Lines")
    arguments = parser.parse_args()

    resnet50 = [(batch, c, side, side) for batch in arguments.batch for c, side in RESNET50]
    sizes = [each for name in arguments.suite for each in SUITES.get(name, resnet50)]
    planar = [(batch, channels, math.prod(rest)) for batch, channels, *rest in sizes]
    shapes = dict.fromkeys([*planar, *((n * inner, c, 1) for n, c, inner in planar)])
    lines: list[dict] = []
    with gzip.open(arguments.json, "wt", 1) as file:
        for name in arguments.dtype:
            length = ARENA_BYTES // DTYPES[name].itemsize
            arenas = [torch.randn(length, device="cuda", dtype=DTYPES[name]) for _ in range(3)]
            for shape, call in tqdm(list(product(shapes, arguments.call)), disable=None):
                rows = Sweep(shape, name, arenas, call).run(arguments.plans)
                case = {"shape": shape, "dtype": name, "call": call}
                print(json.dumps(case | {"rows": rows}), file=file, flush=True)
                best = min(rows, key=lambda row: row["us"])
                times = {"planner us": rows[0]["us"], "best us": best["us"]}
                lines.append(case | times | {"best": " ".join(map(str, best["forced"].values()))})
    print(tabulate(lines, "keys", "github", floatfmt=".1f"))
    ratio = geometric_mean(line["planner us"] / line["best us"] for line in lines)
    print(f"\nThe planner's choices take {ratio:.3f} times as long as the best (geometric mean).")


if __name__ == "__main__":
    main()
