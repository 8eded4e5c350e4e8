"""Time layers and a small network under torch.compile, stock against bnext.

Ratios are the time of compiled stock over compiled bnext's, so higher is better. Each case is first
checked against eager stock in float64.
"""

import argparse
import copy
import json
import math
import statistics
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from harness.memory import add_allocator_option, use_allocator
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

import bnext
from bnext.benchmark.check import TOLERANCES, relative_error
from bnext.benchmark.environment import environment
from bnext.benchmark.timing import wall_times
from bnext.benchmark.workload import DTYPES

SHAPES = {
    "cpu": ["2x8x4x4", "8x32x14x14", "32x512x7x7", "32x64x56x56"],
    "cuda": ["2x8x4x4", "32x512x7x7", "64x128x28x28", "256x64x56x56"],
}
LAYOUTS = {"planar": torch.contiguous_format, "channels_last": torch.channels_last}

Step = Callable[[], list[Tensor]]


class Block(nn.Module):
    """One layer and what follows it, or with "block" two convolutions, each with its layer."""

    def __init__(self, kind: type[nn.Module], channels: int, fusion: str) -> None:
        super().__init__()
        self.has_skip = fusion in ("block", "add_relu")
        self.activation = "relu" if self.has_skip else None if fusion == "plain" else fusion
        self.bn = kind(channels)
        self.inner = None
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
        if self.inner is not None:
            x = self.second(self.fused(self.inner, self.first(x), "relu", None))
        return self.fused(self.bn, x, self.activation, skip if self.has_skip else None)


@torch.no_grad()
def set_up(block: Block, shape: list[int]) -> Tensor:
    """Give the block its weights and return an input, such that no value is near the inner kink.

    Rounding could put such a value on the other side, and the gradients would have no one answer.
    So the input avoids its mean, and the first convolution only reorders the channels.
    """
    for layer in block.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for name, tensor in [*layer.named_parameters(), *layer.named_buffers()]:
                if tensor.is_floating_point():
                    tensor.uniform_(-0.1, 0.1).add_(name in ("weight", "running_var"))
    batch, channels, *rest = shape
    if block.inner is not None:
        block.first.weight.copy_(torch.eye(channels).roll(1, 0)[..., None, None])
    signs = torch.rand(channels, batch * math.prod(rest)).argsort() % 2 * 2 - 1
    return signs.view(channels, batch, *rest).transpose(0, 1) * (torch.rand(shape) + 0.5)


def step_of(function: Callable[..., Tensor], model: Block, tensors: list[Tensor]) -> Step:
    x, skip, grad = tensors
    checked = [x, *[skip] * model.has_skip, *(p for p in model.parameters() if p.dim() == 1)]
    # Computed but not returned: a convolution's gradient cancels, which magnifies its rounding.
    leaves = checked + [p for p in model.parameters() if p.dim() > 1]

    def step() -> list[Tensor]:
        y = function(model, x, skip)
        gradients = torch.autograd.grad(y, leaves, grad) if y.requires_grad else ()
        return [y, *gradients[: len(checked)]]

    return step


def compiled_step(model: Block, name: str, tensors: list[Tensor]) -> Step:
    def forward(model: Block, x: Tensor, skip: Tensor) -> Tensor:
        return model(x, skip)

    # Its own code object, so that no variant pays for checking another's guards.
    private = FunctionType(forward.__code__.replace(co_name=name), globals())
    return step_of(torch.compile(private, fullgraph=True, dynamic=False), model, tensors)


def exact_results(stock: Block, tensors: list[Tensor], tolerance: float) -> list[Tensor]:
    """Those of a first step in float64. Zeroes the gradient in `tensors` near the last kink."""
    x, skip, grad = tensors
    x, skip = (each.detach().double().contiguous().requires_grad_() for each in (x, skip))
    linear, model = copy.deepcopy(stock).double(), copy.deepcopy(stock).double()
    if stock.activation == "relu":
        linear.activation = None
        z = linear(x, skip).detach().abs()
        grad *= z > tolerance * z.max()
    return [
        *step_of(Block.forward, model, [x, skip, grad.double().contiguous()])(),
        *model.buffers(),
    ]


def measure(case: dict[str, str], options: argparse.Namespace) -> dict:
    device, seconds = options.device, options.seconds
    torch.compiler.reset()
    torch.manual_seed(0)
    shape, dtype = [int(size) for size in case["shape"].split("x")], getattr(torch, case["dtype"])
    layout, mode = LAYOUTS[case["layout"]], case["mode"]
    models: dict[str, Any] = {
        "stock": Block(nn.BatchNorm2d, shape[1], case["fusion"]),
        "bnext": Block(bnext.BatchNorm2d, shape[1], case["fusion"]),
    }
    tensors = [set_up(models["stock"], shape), torch.randn(shape), torch.randn(shape)]
    tensors = [
        torch.empty_like(t, dtype=dtype, device=device, memory_format=layout).copy_(t)
        for t in tensors
    ]
    for leaf in tensors[:2]:
        leaf.requires_grad_()
    models["bnext"].load_state_dict(models["stock"].state_dict())
    for model in models.values():
        model.to(device, memory_format=layout).train(mode == "train")
    steps = {name: compiled_step(model, name, tensors) for name, model in models.items()}

    tolerances = {DTYPES[name]: tolerance for name, tolerance in TOLERANCES.items()}
    tolerance = tolerances[dtype]
    if case["fusion"] == "block" and device == "cuda":  # TF32 has float16's digits
        tolerance = max(tolerance, TOLERANCES["fp16"])
    half = dtype != torch.float32
    with torch.set_grad_enabled(mode != "eval"):
        expected = exact_results(models["stock"], tensors, tolerance)
        with torch.autocast(device, dtype if half else None, half):
            results, compile_seconds = {}, {}
            for name, step in steps.items():
                start = time.perf_counter()
                results[name] = step()
                compile_seconds[name] = time.perf_counter() - start
            pairs = zip([*results["bnext"], *models["bnext"].buffers()], expected, strict=True)
            error = torch.stack([relative_error(*pair) for pair in pairs]).max().item()
            if not error <= tolerance:
                raise SystemExit(f"compiled bnext is off by {error:.1e} in {case}")
            del results, expected, pairs
            times = wall_times(steps, device, seconds) if seconds else {}
    return {**case, "seconds": times, "compile_seconds": compile_seconds, "error": error}


def table(rows: list[dict]) -> str:
    lines = []
    for row in rows:
        times = row["seconds"]
        case = {key: row[key] for key in ("shape", "dtype", "layout", "fusion", "mode")}
        lines.append(
            {**case, "stock us": times["stock"] * 1e6, "bnext": times["stock"] / times["bnext"]}
        )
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
    add_allocator_option(parser)
    option("--seconds", type=float, default=0.5, help="per case; 0 only fills the compiler's cache")
    option("--json", type=Path, help="also write the times, compilation included, to this file")
    arguments = parser.parse_args()
    arguments.shape = arguments.shape or SHAPES[arguments.device]
    torch.backends.cudnn.benchmark = True
    facts = environment(arguments.device) | use_allocator(arguments.allocator)

    axes = ("mode", "fusion", "dtype", "layout", "shape")
    cases = list(product(*(getattr(arguments, axis) for axis in axes)))
    rows = [
        measure(dict(zip(axes, case, strict=True)), arguments) for case in tqdm(cases, leave=False)
    ]
    if arguments.json:
        arguments.json.write_text(json.dumps({"environment": facts, "rows": rows}, indent=1))
    if arguments.seconds:
        print(tabulate(facts.items(), tablefmt="plain"), table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
