"""Print the build, check a few results on each device, and time the layer against stock's."""

import argparse
import sys
from collections import defaultdict
from functools import partial
from itertools import product

import torch
from tabulate import tabulate
from tqdm import tqdm

from . import _native
from .benchmark.check import WrongResult, check
from .benchmark.environment import environment
from .benchmark.peers import Bnext, Stock
from .benchmark.timing import wall_samples
from .benchmark.workload import DTYPES, LAYOUTS, Inputs, Workload

FUSIONS = ("plain", "relu", "add+relu")
CHECKS = [
    Workload((5, 19, 7, 7), dtype, layout, fusion, mode, masked)
    for dtype, layout, (fusion, mode, masked) in product(
        DTYPES,
        LAYOUTS,
        [("plain", "train", False), ("add+relu", "train", True), ("silu", "frozen", False)],
    )
]
TIMED_SHAPES = {"cpu": (16, 128, 28, 28), "cuda": (128, 256, 56, 56)}
# Each case is visited several times, so that a slow spell of the machine cannot cover all of one.
VISITS, ROUNDS_PER_VISIT = 5, 6


def time_cases(workloads: list[Workload], device: str) -> list[dict[str, object]]:
    """A line for each case. Other programs only ever add time, so the fastest tenth counts."""
    samples: dict[tuple[Workload, str], list[float]] = defaultdict(list)
    for workload in tqdm(workloads * VISITS, leave=False, disable=None):
        inputs = Inputs(workload, device)
        peers = {"bnext": Bnext(workload, device), "stock": Stock(workload, device)}
        steps = {name: partial(peer.step, inputs) for name, peer in peers.items()}
        for name, times in wall_samples(steps, device, 0, ROUNDS_PER_VISIT).items():
            samples[workload, name] += times

    seconds = {key: sorted(times)[len(times) // 10] for key, times in samples.items()}
    return [
        {
            "dtype": each.dtype,
            "layout": each.layout,
            "fusion": each.fusion,
            "bnext us": round(seconds[each, "bnext"] * 1e6),
            "vs stock": seconds[each, "stock"] / seconds[each, "bnext"],
        }
        for each in workloads
    ]


def check_and_time(device: str) -> None:
    for workload in CHECKS:
        check(workload, Inputs(workload, device))
    print(f"\n{device}: {len(CHECKS)} outputs and their gradients agree with stock in float64.\n")

    torch.backends.cudnn.benchmark = True
    workloads = [
        Workload(TIMED_SHAPES[device], dtype, layout, fusion)
        for dtype, layout, fusion in product(["fp32", "bf16"], LAYOUTS, FUSIONS)
    ]
    shape = "x".join(map(str, TIMED_SHAPES[device]))
    print(f"Forward + backward on {shape}. A ratio is stock's time over bnext's.\n")
    print(tabulate(time_cases(workloads, device), "keys", "github", floatfmt=".1f"))


def main() -> None:
    argparse.ArgumentParser("python -m bnext", description=__doc__).parse_args()
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    kernels = _native.kernels
    build = {
        "compiled module": kernels.__file__,
        "CUDA architectures": " ".join(kernels.CUDA_ARCHITECTURES) or "none (built without nvcc)",
        "GPU": "none",
    }
    print(tabulate((build | environment(devices[-1])).items(), tablefmt="plain"))
    try:
        for device in devices:
            check_and_time(device)
    except WrongResult as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
