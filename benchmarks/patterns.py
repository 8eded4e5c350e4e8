"""Time the further fusions, forward + backward, each checked against stock first.

python benchmarks/patterns.py
python benchmarks/patterns.py --device cuda --dtypes bf16 --shapes 256x256x56x56

"separate" runs the same layers on bnext without the pattern: the activation, the add or the pool is
torch's. Peaks are bnext's over stock's.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from itertools import product
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F
from harness.memory import add_allocator_option, peak_bytes, use_allocator
from tabulate import tabulate
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d
from tqdm import tqdm

import bnext
from bnext.benchmark.timing import wall_times
from bnext.benchmark.workload import DTYPES, LAYOUTS, Inputs, Workload

Forms = dict[str, Callable[..., Tensor]]
"""A pattern as "stock", "separate" and "fused", each a function of two inputs."""


def patterns(channels: int, device: str, dtype: torch.dtype) -> dict[str, Forms]:
    to: dict[str, Any] = {"device": device, "dtype": torch.promote_types(dtype, torch.float32)}
    p, f = nn.BatchNorm2d(channels, **to), bnext.BatchNorm2d(channels, **to)

    def forms(*each: Callable[..., Tensor]) -> Forms:
        return dict(zip(("stock", "separate", "fused"), each, strict=True))

    def of_one(*each: Callable[[Tensor], Tensor]) -> Forms:
        return forms(*(lambda a, _, run=run: run(a) for run in each))

    def activated(act: nn.Module) -> Forms:
        return of_one(lambda a: act(p(a)), lambda a: act(f(a)), lambda a: f(a, act))

    def converted(*modules: nn.Module) -> Forms:
        stock = nn.Sequential(*modules).to(device, dtype)
        return of_one(stock, *(bnext.convert(copy.deepcopy(stock), fuse=i > 0) for i in range(2)))

    def added(act: nn.Module) -> Forms:
        return forms(
            lambda a, b: b + act(p(a)),
            lambda a, b: b + f(a, act),
            lambda a, b: f(a, act, b, add_last=True),
        )

    def pooled(pool: nn.Module) -> Forms:
        fused = bnext.BatchNormActPool(f, "relu", pool)
        return of_one(lambda a: pool(F.relu_(p(a))), lambda a: pool(f(a, "relu")), fused)

    return {
        "Mish": activated(nn.Mish()),
        "PReLU": activated(nn.PReLU(channels, device=device, dtype=dtype)),
        "frozen, ReLU": converted(FrozenBatchNorm2d(channels), nn.ReLU(inplace=True)),
        "instance, leaky ReLU": converted(
            nn.InstanceNorm2d(channels, affine=True), nn.LeakyReLU(inplace=True)
        ),
        "SiLU, add": added(nn.SiLU(inplace=True)),
        "ReLU, 2x2 pool": pooled(nn.MaxPool2d(2)),
        "ReLU, 3x3 pool": pooled(nn.MaxPool2d(3, 2, 1)),
    }


def step(forward: Callable[..., Tensor], xs: list[Tensor], grad: Tensor) -> tuple[Any, ...]:
    y = forward(*xs)
    return y, *torch.autograd.grad(y, xs, grad, allow_unused=True)


def steps(name: str, workload: Workload, device: str) -> dict[str, Callable[[], Any]]:
    x = Inputs(workload, device).x.detach()
    xs = [each.requires_grad_() for each in (x, x.flip(0))]
    forms = patterns(x.size(1), device, x.dtype)[name]
    grad = forms["stock"](*xs).detach().cos()
    if workload.layout == "channels_last":  # as the next convolution would give it
        grad = grad.contiguous(memory_format=torch.channels_last)
    return {form: partial(step, forward, xs, grad) for form, forward in forms.items()}


def measure(name: str, workload: Workload, options: argparse.Namespace) -> dict[str, Any]:
    exact = steps(name, Workload((2, *workload.shape[1:]), "fp64", workload.layout), options.device)
    torch.testing.assert_close(exact["fused"](), exact["stock"]())
    timed = steps(name, workload, options.device)
    seconds = wall_times(timed, options.device, options.seconds)
    peak, stock_peak = (peak_bytes(timed[form], options.device) for form in ("fused", "stock"))
    return {
        "pattern": name,
        "case": f"{'x'.join(map(str, workload.shape))} {workload.dtype} {workload.layout}",
        "fused, ms": seconds["fused"] * 1e3,
        "vs stock": seconds["stock"] / seconds["fused"],
        "vs separate": seconds["separate"] / seconds["fused"],
        "peak": peak / stock_peak,
    }


def summary(name: str, rows: list[dict[str, Any]]) -> dict[str, str]:
    line = {"pattern": name}
    for column, worst in (("vs stock", min), ("vs separate", min), ("peak", max)):
        ratios = [row[column] for row in rows if row["pattern"] == name]
        line[column] = f"{geometric_mean(ratios):.2f} ({worst(ratios):.2f})"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, names = parser.add_argument, list(patterns(1, "cpu", torch.float32))
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtypes", nargs="+", choices=list(DTYPES), default=["fp32", "bf16"])
    add("--shapes", nargs="+", default=["32x64x56x56", "32x512x28x28", "32x192x14x14"])
    add("--patterns", nargs="+", choices=names, default=names)
    add("--seconds", type=float, default=1, help="per case")
    add_allocator_option(parser)
    options = parser.parse_args()
    use_allocator(options.allocator)
    cases = list(product(options.patterns, options.shapes, options.dtypes, LAYOUTS))
    rows = [
        measure(name, Workload(tuple(map(int, shape.split("x"))), dtype, layout), options)
        for name, shape, dtype, layout in tqdm(cases, disable=None)
    ]
    print(tabulate(rows, "keys", "github", floatfmt=".2f"), end="\n\n")
    print("Geometric mean (worst case)\n")
    print(tabulate([summary(name, rows) for name in options.patterns], "keys", "github"))


if __name__ == "__main__":
    main()
