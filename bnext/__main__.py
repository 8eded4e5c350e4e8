"""Print the build, check a few results on each device, and time the layer against stock's."""

import argparse
import sys
from itertools import product

import torch
from tabulate import tabulate
from tqdm import tqdm

from . import _native
from .benchmark import report
from .benchmark.check import WrongResult, check
from .benchmark.measure import Bench, environment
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


def check_and_time(device: str) -> None:
    for workload in CHECKS:
        check(workload, Inputs(workload, device))
    print(f"\n{device}: {len(CHECKS)} outputs and their gradients agree with stock in float64.\n")

    bench = Bench(device, seconds=0.1)
    workloads = [
        Workload(TIMED_SHAPES[device], dtype, layout, fusion)
        for dtype, layout, fusion in product(["fp32", "bf16"], LAYOUTS, FUSIONS)
    ]
    progress = tqdm(workloads, leave=False, disable=None)
    print(report.cases([bench.measure(each, ["bnext", "stock"]) for each in progress], "wall"))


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
