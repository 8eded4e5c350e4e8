"""Time layers and a small network under torch.compile, stock against bnext.

Ratios are the time of compiled stock over each one's, so higher is better. "formula" is the code
that the compiler generates from bnext's formula, for calls that the kernels cannot serve.
"""

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from types import FunctionType

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

import bnext
from bnext.benchmark.measure import environment
from bnext.benchmark.timing import wall_times

SHAPES = {
    "cpu": ["2x8x4x4", "8x32x14x14", "32x512x7x7", "32x64x56x56"],
    "cuda": ["2x8x4x4", "32x512x7x7", "64x128x28x28", "256x64x56x56"],
}
LAYOUTS = {"planar": torch.contiguous_format, "channels_last": torch.channels_last}


class Block(nn.Module):
    """One layer and what follows it, or with "block" two convolutions, each with its layer."""

    def __init__(self, kind: type[nn.Module], channels: int, fusion: str) -> None:
        super().__init__()
        self.fusion = fusion
        self.bn = kind(channels)
        if fusion == "block":
            self.first = nn.Conv2d(channels, channels, 1, bias=False)
            self.inner = kind(channels)
            self.second = nn.Conv2d(channels, channels, 1, bias=False)

    @staticmethod
    def fused(bn: nn.Module, x: Tensor, activation: str | None, skip: Tensor | None) -> Tensor:
        if isinstance(bn, bnext.BatchNorm2d):
            return bn(x, activation=activation, residual=skip)
        y = bn(x) if skip is None else bn(x) + skip
        return y if activation is None else getattr(F, activation)(y)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        if self.fusion == "block":
            x = self.second(self.fused(self.inner, self.first(x), "relu", None))
        if self.fusion in ("block", "add_relu"):
            return self.fused(self.bn, x, "relu", skip)
        return self.fused(self.bn, x, None if self.fusion == "plain" else self.fusion, None)


def compiled_step(model: Block, route: str, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
    def forward(model: Block, x: Tensor, skip: Tensor) -> Tensor:
        return model(x, skip)

    # Its own code object, so that no variant pays for checking another's guards.
    private = FunctionType(forward.__code__.replace(co_name=route), globals())
    compiled = torch.compile(private, fullgraph=True, dynamic=False)
    x, skip, grad = tensors
    leaves = [x, skip, *model.parameters()]

    def step() -> list[Tensor]:
        y = compiled(model, x, skip)
        if y.requires_grad:
            return [y, *torch.autograd.grad(y, leaves, grad, allow_unused=True)[:1]]
        return [y]

    return step


def measure(case: dict[str, str], options: argparse.Namespace) -> dict:
    device, seconds = options.device, options.seconds
    torch.compiler.reset()
    shape, dtype = [int(size) for size in case["shape"].split("x")], getattr(torch, case["dtype"])
    layout, mode = LAYOUTS[case["layout"]], case["mode"]
    tensors = [
        torch.randn(shape, device=device, dtype=dtype).to(memory_format=layout).requires_grad_()
        for _ in range(3)
    ]
    stock, ours = (
        Block(kind, shape[1], case["fusion"])
        .to(device, memory_format=layout)
        .train(mode == "train")
        for kind in (nn.BatchNorm2d, bnext.BatchNorm2d)
    )
    ours.load_state_dict(stock.state_dict())
    models = {"stock": stock, "bnext": ours}
    if options.formula:
        models["formula"] = copy.deepcopy(ours)
    steps = {route: compiled_step(model, route, tensors) for route, model in models.items()}

    half = dtype in (torch.float16, torch.bfloat16)
    with (
        torch.set_grad_enabled(mode != "eval"),
        torch.autocast(device, dtype if half else None, half),
    ):
        results, compile_seconds = {}, {}
        for route, step in steps.items():
            bnext.compiled.uses_kernels = route != "formula"
            start = time.perf_counter()
            results[route] = [each.detach().float() for each in step()]
            compile_seconds[route] = time.perf_counter() - start
            # By norm: rounding puts a few elements on the other side of a kink.
            for actual, expected in zip(results[route], results["stock"], strict=True):
                if not (actual - expected).norm() <= (0.15 if half else 5e-3) * expected.norm():
                    raise SystemExit(f"{route} differs from stock in {case}")
        times = wall_times(steps, device, seconds) if seconds else {}
    return {**case, "seconds": times, "compile_seconds": compile_seconds}


def table(rows: list[dict]) -> str:
    lines = []
    for row in rows:
        times = row["seconds"]
        ratios = {route: times["stock"] / time for route, time in times.items() if route != "stock"}
        case = {key: row[key] for key in ("shape", "dtype", "layout", "fusion", "mode")}
        lines.append({**case, "stock us": times["stock"] * 1e6, **ratios})
    mean = statistics.geometric_mean(line["bnext"] for line in lines)
    return tabulate(lines, "keys", "github", floatfmt=".2f") + f"\n\ngeometric mean {mean:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--device", choices=SHAPES, default="cpu")
    option("--shape", nargs="+", help="such as 32x64x56x56")
    option("--dtype", nargs="+", choices=["float32", "bfloat16", "float16"], default=["float32"])
    option("--layout", nargs="+", choices=LAYOUTS, default=["channels_last"])
    fusions = ["plain", "relu", "silu", "add_relu", "block"]
    option("--fusion", nargs="+", choices=fusions, default=["relu", "block"])
    option("--mode", nargs="+", choices=["train", "frozen", "eval"], default=["train"])
    option("--formula", action="store_true", help="time the formula too")
    option("--seconds", type=float, default=0.5, help="per case; 0 only fills the compiler's cache")
    option("--json", type=Path, help="also write the times, compilation included, to this file")
    arguments = parser.parse_args()
    arguments.shape = arguments.shape or SHAPES[arguments.device]
    torch.backends.cudnn.benchmark = True

    axes = ("mode", "fusion", "dtype", "layout", "shape")
    cases = list(product(*(getattr(arguments, axis) for axis in axes)))
    rows = [
        measure(dict(zip(axes, case, strict=True)), arguments) for case in tqdm(cases, leave=False)
    ]
    facts = environment(arguments.device)
    if arguments.json:
        arguments.json.write_text(json.dumps({"environment": facts, "rows": rows}, indent=1))
    if arguments.seconds:
        print(tabulate(facts.items(), tablefmt="plain"), table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
