"""Time PReLU, Mish, the add that comes last and sums of branches, forward + backward.

python benchmarks/patterns.py
python benchmarks/patterns.py --device cuda --dtype bf16 --shapes 256x256x56x56

"separate" runs the same layers on bnext without the pattern: the activation or the add is torch's,
and a sum's layers take one another as residuals. The times are each step's minimum.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import nn

import bnext
from bnext.benchmark.timing import wall_samples
from bnext.benchmark.workload import DTYPES, LAYOUTS, Inputs, Workload

Forward = Callable[..., torch.Tensor]


def forms(channels: int, device: str, dtype: torch.dtype) -> dict[str, tuple[Forward, ...]]:
    """Each pattern as (stock, separate, fused), from three inputs."""
    p, q, r = (nn.BatchNorm2d(channels, device=device) for _ in range(3))
    f, g, h = (bnext.BatchNorm2d(channels, device=device) for _ in range(3))

    def activated(act: nn.Module) -> tuple[Forward, ...]:
        return lambda a, *_: act(p(a)), lambda a, *_: act(f(a)), lambda a, *_: f(a, act)

    def added(act: nn.Module) -> tuple[Forward, ...]:
        return (
            lambda a, b, _: b + act(p(a)),
            lambda a, b, _: b + f(a, act),
            lambda a, b, _: f(a, act, b, add_last=True),
        )

    return {
        "mish": activated(nn.Mish()),
        "prelu": activated(nn.PReLU(1, device=device, dtype=dtype)),
        "prelu-channels": activated(nn.PReLU(channels, device=device, dtype=dtype)),
        "silu+add": added(nn.SiLU(inplace=True)),
        "leaky_relu+add": added(nn.LeakyReLU(inplace=True)),
        "two+relu": (
            lambda a, b, _: F.relu_(p(a).add_(q(b))),
            lambda a, b, _: f(a, "relu", g(b)),
            lambda a, b, _: bnext.sum_branches([(g, b), (f, a)], "relu"),
        ),
        "three+relu": (
            lambda a, b, c: F.relu_(p(a).add_(q(b)).add_(r(c))),
            lambda a, b, c: f(a, "relu", g(b, None, h(c))),
            lambda a, b, c: bnext.sum_branches([(h, c), (g, b), (f, a)], "relu"),
        ),
        # As `convert` runs it: the branch without a convolution is written out. "separate" has only
        # the first add fused.
        "repvgg": (
            lambda a, b, c: F.relu_(p(a).add_(q(b)).add_(r(c))),
            lambda a, b, c: F.relu_(f(a, None, g(b)).add_(h(c))),
            lambda a, b, c: bnext.sum_branches([(g, b), (f, a)], "relu", h(c)),
        ),
    }


def step(forward: Forward, inputs: list[Inputs]) -> None:
    forward(*(each.x for each in inputs)).backward(inputs[0].grad)
    for each in inputs:
        each.x.grad = None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=list(DTYPES), default="fp32")
    add("--shapes", nargs="+", default=["16x48x56x56", "16x512x28x28", "16x192x14x14"])
    add("--patterns", nargs="+", choices=list(forms(1, "cpu", torch.float32)))
    add("--seconds", type=float, default=0.5, help="per row")
    options = parser.parse_args()
    rows: list[Any] = []
    for text, layout in product(options.shapes, LAYOUTS):
        shape = tuple(map(int, text.split("x")))
        inputs = [Inputs(Workload(shape, options.dtype, layout), options.device) for _ in range(3)]
        for name, forwards in forms(shape[1], options.device, DTYPES[options.dtype]).items():
            if options.patterns and name not in options.patterns:
                continue
            steps = {str(i): partial(step, each, inputs) for i, each in enumerate(forwards)}
            samples = wall_samples(steps, options.device, options.seconds)
            stock, separate, fused = map(min, samples.values())
            rows.append((name, text, layout, fused * 1e3, stock / fused, separate / fused))
    headers = ["pattern", "shape", "layout", "fused, ms", "x stock", "x separate"]
    print(tabulate(sorted(rows), headers, floatfmt=".2f"))


if __name__ == "__main__":
    main()
