"""Time whole networks, stock against converted, and time the model tools.

python benchmarks/models.py
python benchmarks/models.py --device cuda --models resnet50 --batch 256 --autocast bfloat16 \
    --channels-last --variants stock converted
"""

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from harness import networks
from harness.memory import add_allocator_option, peak_bytes, use_allocator
from tabulate import tabulate
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from tqdm import tqdm

import bnext
from bnext._torch.trees import tensors_in
from bnext.benchmark.environment import environment
from bnext.benchmark.timing import wall_samples, wall_times

MODELS = ["resnet50", "mobilenet_v2", "efficientnet_b0", "densenet121"]
VARIANTS: dict[str, Callable[[nn.Module], Any]] = {
    "stock": lambda model: model,
    "swapped": lambda model: bnext.convert(model, fuse=False),
    "converted": bnext.convert,
    "save_memory": partial(bnext.convert, save_memory=True),
    "checkpointed": networks.checkpoint_blocks,
}
# Each of these is one of the above under torch.compile, the last two with a memory budget.
COMPILED = ["stock-compiled", "converted-compiled", "save_memory-compiled"]
COMPILED += ["stock-budget", "converted-budget"]


def make(variant: str, model: nn.Module) -> Any:
    def forward(images: Tensor) -> Any:
        return network(images)

    name, _, compiled = variant.partition("-")
    network = VARIANTS[name](model)
    if not compiled:
        return network
    # Its own code object, or two variants that differ in their budget alone would share a graph.
    code = forward.__code__.replace(co_name=variant)
    return torch.compile(FunctionType(code, globals(), closure=forward.__closure__), dynamic=False)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add(
        "--models",
        nargs="+",
        default=MODELS,
        help=f"names in torchvision.models, timm/NAME, or {', '.join(networks.OTHERS)}",
    )
    defaults = ["stock", "converted", "save_memory"]
    add(
        "--variants",
        nargs="+",
        choices=[*VARIANTS, *COMPILED],
        default=defaults,
        help="the first is the base",
    )
    add("--batch", type=int, default=32)
    add("--size", type=int, default=224, help="of each axis of an image or volume")
    add("--budget", type=float, default=0.5, help="activation_memory_budget, for two variants")
    add("--autocast", choices=["bfloat16", "float16"])
    add("--channels-last", action="store_true")
    add("--seconds", type=float, default=10, help="time per model, shared by its variants")
    add("--warm-only", action="store_true", help="fill torch.compile's cache and stop")
    add("--tools", action="store_true", help="time convert, fold and recalibrate instead")
    add_allocator_option(parser)
    add("--json", type=Path, help="also write the results here")
    return parser.parse_args()


def prepare(name: str, options: argparse.Namespace) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    axes = 3 if name in networks.VOLUMES else 2
    layout = {2: torch.channels_last, 3: torch.channels_last_3d}[axes]
    layout = layout if options.channels_last else torch.contiguous_format
    model: Any = networks.build(name, options.size)
    images = torch.randn(options.batch, 3, *[options.size] * axes)
    return model.to(options.device, memory_format=layout), images.to(
        options.device, memory_format=layout
    )


def autocast(options: argparse.Namespace) -> torch.autocast:
    dtype = getattr(torch, options.autocast or "bfloat16")
    return torch.autocast(options.device, dtype, enabled=bool(options.autocast))


def training_step(
    variant: str, model: nn.Module, images: Tensor, options: argparse.Namespace
) -> Callable[[], Tensor]:
    network = make(variant, model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    scaler = torch.GradScaler(options.device, 256.0, enabled=options.autocast == "float16")

    def step() -> Tensor:
        with autocast(options):
            loss = torch.stack(
                [each.float().square().mean() for each in tensors_in(network(images))]
            ).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step


def time_steps(name: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    model, images = prepare(name, options)
    steps, losses = {}, {}
    for variant in options.variants:
        steps[variant] = training_step(variant, copy.deepcopy(model), images, options)
        torch.manual_seed(0)
        budget = options.budget if variant.endswith("budget") else 1.0
        with functorch_config.patch(activation_memory_budget=budget):  # the first step compiles
            losses[variant] = steps[variant]().item()
    base = options.variants[0]
    for variant, loss in losses.items():
        # Compiled dropout draws other random numbers, so this only catches a gross fault.
        if not abs(loss / losses[base] - 1) < 0.05:
            raise SystemExit(f"{name}: {variant} has a loss of {loss}, {base} of {losses[base]}")
    if options.warm_only:
        return []
    samples = wall_samples(steps, options.device, options.seconds, fewest_rounds=5)
    peaks = {variant: peak_bytes(step, options.device) for variant, step in steps.items()}
    rows = []
    for variant, times in samples.items():
        ratios = [theirs / own for theirs, own in zip(samples[base], times, strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        rows.append(
            {
                "model": name,
                "variant": variant,
                "step ms": statistics.median(times) * 1e3,
                "speed-up": middle,
                "quartiles": f"{low:.2f} to {high:.2f}",
                "peak MB": peaks[variant] / 1e6,
                "of base": peaks[variant] / peaks[base],
            }
        )
    return rows


def time_tools(name: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    stock, images = prepare(name, options)
    model = copy.deepcopy(stock.eval())
    start = time.perf_counter()
    bnext.convert(model)
    seconds = {"convert": time.perf_counter() - start}
    bnext.recalibrate(model, [images], progress=False)
    folded = bnext.fold(model, images[:1])
    steps: dict[str, Callable[[], object]] = {
        "fold": lambda: bnext.fold(model, images[:1]),
        "recalibrate": lambda: bnext.recalibrate(model, [images], progress=False),
        "update_bn": lambda: torch.optim.swa_utils.update_bn([images], stock),
        "infer stock": lambda: stock(images),
        "infer converted": lambda: model(images),
        "infer folded": lambda: folded(images),
    }
    with torch.no_grad(), autocast(options):
        seconds |= wall_times(steps, options.device, options.seconds)
    return [{"model": name, **{f"{tool} ms": value * 1e3 for tool, value in seconds.items()}}]


def main() -> None:
    options = parse()
    torch.backends.cudnn.benchmark = True
    measure = time_tools if options.tools else time_steps
    facts = environment(options.device) | use_allocator(options.allocator)
    rows = []
    for name in tqdm(options.models, unit="model"):
        torch.compiler.reset()
        rows += measure(name, options)
        if options.json:
            report = {"environment": facts, "options": vars(options)}
            options.json.write_text(json.dumps({**report, "rows": rows}, indent=1, default=str))
    print(tabulate(facts.items(), tablefmt="plain"), end="\n\n")
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))
    for variant in options.variants[1:]:
        if ratios := [row["speed-up"] for row in rows if row.get("variant") == variant]:
            mean = statistics.geometric_mean(ratios)
            print(f"{variant}: {mean:.2f}x {options.variants[0]}, geometric mean")


if __name__ == "__main__":
    main()
