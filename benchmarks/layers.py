"""Check, then time, one layer through its module beside stock, torch.compile and a plain copy.

Each ratio is the peer's time over bnext's, so higher is better. "faster" is the faster of stock and
compiled. "floor" only moves the bytes, so 1 is the limit there. With --masked, stock is the same
thing in torch ops. Peak memory is in units of the input's size. Every filter takes several values.
"onednn" is oneDNN's bare primitive, for the cases that it has; ONEDNN_LIBRARY names its library.
"""

import argparse
import json
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import torch
from harness import onednn, report
from harness.measure import Bench, Row
from harness.memory import add_allocator_option, use_allocator
from harness.peers import PEERS, Compiled
from tabulate import tabulate
from tqdm import tqdm

from bnext import _native
from bnext.benchmark.environment import environment
from bnext.benchmark.workload import DTYPES, LAYOUTS, Inputs, Workload

GRADIENTS = ("same", "other", "expanded")
MODES = {
    "train": "forward + backward with batch statistics",
    "forward": "the forward half of that",
    "eval": "forward with running statistics, without grad",
    "frozen": "forward + backward with running statistics",
}
# Channels and side of each distinct BN input. --batch gives the batch.
RESNET50 = [
    *[(64, 112), (64, 56), (256, 56), (128, 56), (128, 28), (512, 28)],
    *[(256, 28), (256, 14), (1024, 14), (512, 14), (512, 7), (2048, 7)],
]
SUITES: dict[str, list] = {
    "networks": [
        *[(32, 16, 112, 112), (32, 144, 56, 56), (32, 576, 14, 14), (32, 960, 7, 7)],  # MobileNetV2
        *[(32, 40, 28, 28), (32, 672, 14, 14)],  # EfficientNet-B0
        *[(16, 192, 17, 17), (16, 256, 13, 13)],  # Inception v3, YOLO
        (128, 32, 32, 32),  # CIFAR-10
        *[(1, 32, 512, 1024), (2, 8, 512, 1024), (2, 256, 65, 65)],  # segmentation
        *[(2, 32, 64, 64, 64), (4, 256, 8, 14, 14)],  # volumes, video
        *[(32, 512, 400), (16, 80, 1501), (32, 64, 1024)],  # speech, point clouds
        *[(256, 128), (4096, 512), (262144, 32), (64, 8192)],  # tables, graphs, projection heads
    ],
    "corners": [
        *[(32, 1, 224, 224), (32, 3, 224, 224), (32, 8, 56, 56), (32, 65, 28, 28), (8, 1001, 7, 7)],
        *[
            (4096, 256, 2),
            (1024, 64, 7, 7),
            (64, 96, 13, 13),
            (256, 1024, 1, 1),
            (1, 4, 1000, 1000),
        ],
        *[(1_000_000, 1), (500_000, 3), (20_000, 65), (2, 100_000)],
    ],
    "sequences": [(32, 256, 400), (16, 512, 1000), (64, 80, 1501), (128, 768, 128), (8, 144, 4000)],
    "tiny": [(2, 8, 4, 4), (8, 16), (32, 128), (1, 64, 56, 56), (1, 256, 14, 14), (1, 512, 7, 7)],
}
ACTIVATIONS = "relu relu6 leaky_relu elu silu hardswish gelu sigmoid tanh mish".split()  # noqa: SIM905
FUSIONS = ["plain", "add", *ACTIVATIONS, *(f"add+{name}" for name in ACTIVATIONS)]
# torch's name for each of our instruction sets, where it differs.
ATEN_CAPABILITIES = {"baseline": "default", "neon": "default", "avx512_bf16": "avx512"}


def shape(text: str) -> tuple[int, ...]:
    sizes = tuple(int(size) for size in text.replace(",", "x").split("x"))
    if not 2 <= len(sizes) <= 5 or min(sizes) < 1:
        raise ValueError
    return sizes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    several = partial(option, nargs="+")
    option(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    several("--suite", choices=["resnet50", *SUITES], default=["resnet50"])
    several("--shape", type=shape, help="such as 32x64x56x56, instead of a suite")
    several("--batch", type=int, help="of resnet50 (default: 32 on the CPU, 64 and 256 on CUDA)")
    several("--dtype", choices=DTYPES, help="(default: fp32 and bf16, and fp16 on CUDA)")
    several("--layout", choices=LAYOUTS, default=LAYOUTS)
    several("--fusion", choices=FUSIONS, default=["plain", "relu", "add+relu"], metavar="FUSION",
            help="plain, add, an activation, or both as in add+relu")  # fmt: skip
    several(
        "--mode", choices=MODES, default=["train"], help="; ".join(map(": ".join, MODES.items()))
    )
    several(
        "--gradient", choices=GRADIENTS, default=["same"], help="its layout, against the input's"
    )
    option("--masked", action="store_true", help="pad a quarter of the positions")
    option("--sample", type=int, metavar="N", help="only N of the cases, the same ones each time")
    several("--peers", choices=list(PEERS)[1:], default=["stock", "compiled", "floor"])
    option("--compiled-sample", type=int, metavar="N", help="compile only N of the cases")
    option("--warm-cache", type=int, metavar="PROCESSES", help="only fill torch.compile's cache")
    option("--isa", choices=_native.kernels.instruction_sets(), help="for bnext and for stock")
    option("--plan", choices=["block", "cluster", "grid", "stream"], help="on CUDA")
    option("--threads", type=int, default=torch.get_num_threads())
    option("--seconds", type=float, help="of wall timing per case (default: 0.2, or 0.02 on CUDA)")
    add_allocator_option(parser)
    option("--memory", action="store_true", help="measure peak memory too")
    option("--no-check", action="store_true")
    option("--json", type=Path, default=os.devnull, help="JSON Lines, written as results come")
    several("--report", type=Path, metavar="JSON", help="only print the tables of earlier runs")
    several("--by", choices=report.LABELS, default=["mode", "fusion"], help="the summary's groups")
    option("--summary", action="store_true", help="leave out the table of cases")
    arguments = parser.parse_args()

    cuda = arguments.device == "cuda"
    if cuda and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    arguments.batch = arguments.batch or ([64, 256] if cuda else [32])
    arguments.dtype = arguments.dtype or (["fp32", "fp16", "bf16"] if cuda else ["fp32", "bf16"])
    if arguments.seconds is None:
        arguments.seconds = 0.02 if cuda else 0.2
    return arguments


def sample(workloads: list[Workload], count: int | None) -> list[Workload]:
    if count is None or count >= len(workloads):
        return workloads
    return [workloads[i] for i in sorted(random.Random(0).sample(range(len(workloads)), count))]


def select(arguments: argparse.Namespace) -> list[Workload]:
    resnet50 = [(batch, c, side, side) for batch in arguments.batch for c, side in RESNET50]
    suites: dict[str, list] = {"resnet50": resnet50, **SUITES}
    shapes = arguments.shape or [each for name in arguments.suite for each in suites[name]]
    axes = ("dtype", "layout", "fusion", "mode", "gradient")
    workloads = [
        # A table has only one layout.
        Workload(
            each, dtype, layout if len(each) > 2 else "planar", fusion, mode, arguments.masked, grad
        )
        for each, dtype, layout, fusion, mode, grad in product(
            shapes, *(getattr(arguments, axis) for axis in axes)
        )
    ]
    return sample(list(dict.fromkeys(workloads)), arguments.sample)


def configure(arguments: argparse.Namespace) -> None:
    if arguments.isa:
        # torch reads this at its first vectorised operation.
        os.environ["ATEN_CPU_CAPABILITY"] = ATEN_CAPABILITIES.get(arguments.isa, arguments.isa)
        _native.kernels.use_instruction_set(arguments.isa)
    if arguments.plan:
        _native.kernels.force_cuda_plan(arguments.plan)
    torch.set_num_threads(arguments.threads)
    torch.backends.cudnn.benchmark = True


def compile_once(device: str, workload: Workload) -> None:
    with torch.set_grad_enabled(workload.mode != "eval"):
        Compiled(workload, device).step(Inputs(workload, device))
    torch.cuda.empty_cache()


def warm_cache(arguments: argparse.Namespace, workloads: list[Workload]) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.warm_cache, spawn, configure, (arguments,)) as pool:
        done = pool.map(partial(compile_once, arguments.device), workloads)
        list(tqdm(done, "compiling", len(workloads), disable=None))


def measure(
    arguments: argparse.Namespace, workloads: list[Workload], compiled: list[Workload]
) -> list[Row]:
    bench = Bench(arguments.device, arguments.seconds, not arguments.no_check, arguments.memory)
    peers = dict.fromkeys(["bnext", *arguments.peers, *(["unmasked"] if arguments.masked else [])])
    facts = environment(arguments.device) | use_allocator(arguments.allocator)
    if "onednn" in peers:
        if not any(onednn.supports(each, arguments.device) for each in workloads):
            raise SystemExit(f"no case suits the onednn peer, which {onednn.SCOPE}")
        facts["oneDNN"] = onednn.version()
    records: list[Row] = [{"environment": facts}]
    with arguments.json.open("w", buffering=1) as file:
        print(json.dumps(records[0]), file=file)
        for workload in tqdm(workloads, disable=None):
            takes_part = {
                "compiled": workload in compiled,
                "onednn": onednn.supports(workload, arguments.device),
            }
            names = [name for name in peers if takes_part.get(name, True)]
            records.append(bench.measure(workload, names))
            print(json.dumps(records[-1]), file=file)
    return records


def show(arguments: argparse.Namespace, records: list[Row]) -> None:
    for facts in {tuple(each["environment"].items()) for each in records if "environment" in each}:
        print(tabulate(facts, tablefmt="plain"))
    timed = {clock: [row for row in records if clock in row] for clock in report.CLOCKS}
    timed = {clock: rows for clock, rows in timed.items() if rows}
    if not arguments.summary:
        for clock, rows in timed.items():
            print(f"\n{report.cases(rows, clock)}")
    for clock, rows in timed.items():
        print(f"\n{report.summary(rows, clock, arguments.by)}")


def main() -> None:
    arguments = parse_arguments()
    if arguments.report:
        lines = [line for path in arguments.report for line in path.read_text().splitlines()]
        return show(arguments, [json.loads(line) for line in lines])
    configure(arguments)
    workloads = select(arguments)
    compiled = sample(workloads, arguments.compiled_sample)
    if arguments.warm_cache:
        return warm_cache(arguments, compiled)
    show(arguments, measure(arguments, workloads, compiled))


if __name__ == "__main__":
    main()
