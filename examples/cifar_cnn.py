"""A small CIFAR-10 network: dropout at a rate of 1e-4, against batch norm at 1e-3."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import common
import data
import torch
from matplotlib.figure import Figure
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

import bnext

VARIANTS = {"dropout": "no BN, dropout", "stock": "stock BN", "bnext": "bnext"}
BATCH = 32
LARGEST_SHIFT = 3


def network(variant: str) -> nn.Module:
    norm = variant != "dropout"

    def unit(layer: nn.Module, bn: nn.Module) -> list[nn.Module]:
        return [layer, bn, nn.ReLU(inplace=True)] if norm else [layer, nn.ReLU(inplace=True)]

    def dropout(rate: float) -> list[nn.Module]:
        return [] if norm else [nn.Dropout(rate)]

    def stage(inputs: int, width: int) -> list[nn.Module]:
        return [
            *unit(nn.Conv2d(inputs, width, 3, padding=1, bias=not norm), nn.BatchNorm2d(width)),
            *unit(nn.Conv2d(width, width, 3, bias=not norm), nn.BatchNorm2d(width)),
            nn.MaxPool2d(2),
            *dropout(0.25),
        ]

    model = nn.Sequential(
        *stage(3, 32),
        *stage(32, 64),
        nn.Flatten(),
        *unit(nn.Linear(64 * 6 * 6, 512, bias=not norm), nn.BatchNorm1d(512)),
        *dropout(0.5),
        nn.Linear(512, 10),
    )
    return bnext.convert(model) if variant == "bnext" else model


def augment(images: Tensor, generator: torch.Generator) -> Tensor:
    """Shift each image, repeating its edge, and mirror half of them."""
    count, _, size, _ = images.shape
    shifts = torch.randint(-LARGEST_SHIFT, LARGEST_SHIFT + 1, (2, count, 1), generator=generator)
    rows, columns = (torch.arange(size) + shifts).clamp(0, size - 1)
    columns = torch.where(torch.rand(count, 1, generator=generator) < 0.5, columns.flip(1), columns)
    rows, columns = rows.to(images.device), columns.to(images.device)
    images = images.gather(2, rows.view(count, 1, size, 1).expand_as(images))
    return images.gather(3, columns.view(count, 1, 1, size).expand_as(images))


def epoch(split: data.Split, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Many batches are prepared at once, so that a step launches only the model's kernels."""
    order = torch.randperm(len(split.labels), generator=generator).to(split.labels.device)
    for chosen in order[: len(order) // BATCH * BATCH].split(128 * BATCH):
        images = common.unit_range(augment(split.images[chosen], generator))
        yield from zip(images.split(BATCH), split.labels[chosen].split(BATCH), strict=True)


def fit(variant: str, train: data.Split, test: data.Split, epochs: int) -> list[dict[str, float]]:
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(0)
    model = network(variant).to(train.images.device)
    rate = 1e-4 if variant == "dropout" else 1e-3
    optimizer = torch.optim.RMSprop(model.parameters(), rate, alpha=0.9, eps=1e-7)
    # Start-up costs would otherwise count against whichever variant runs first.
    model(common.unit_range(train.images[:BATCH])).sum().backward()

    history, seconds = [], 0.0
    for number in range(1, epochs + 1):
        steps = len(train.labels) // BATCH
        bar = tqdm(epoch(train, generator), f"{variant} {number}/{epochs}", steps, mininterval=1)
        start = time.perf_counter()
        losses = [common.train_step(model, optimizer, *batch) for batch in bar]
        training_loss = torch.stack(losses).mean().item()
        seconds += time.perf_counter() - start
        accuracy, loss = common.evaluate(model, test)
        scores = {"test accuracy": accuracy, "test loss": loss, "training loss": training_loss}
        history.append({"epoch": number, **scores, "seconds": seconds})
    return history


def plot(results: dict[str, Any]) -> Figure:
    figure, axes = common.panels(1, 3)
    for variant, history in results.items():
        column = {key: [row[key] for row in history] for key in history[0]}
        colour = f"C{list(VARIANTS).index(variant)}"
        style = {"color": colour, "marker": ".", "label": VARIANTS[variant]}
        axes[0].plot(column["epoch"], column["test accuracy"], **style)
        axes[1].plot(column["epoch"], column["test loss"], **style)
        axes[1].plot(column["epoch"], column["training loss"], color=colour, linestyle=":")
        axes[2].plot(column["seconds"], column["test accuracy"], **style)
    axes[0].set(xlabel="epoch", ylabel="test accuracy (%)")
    axes[1].set(xlabel="epoch", ylabel="loss (test solid, training dotted)")
    axes[2].set(xlabel="training time (s)", ylabel="test accuracy (%)")
    axes[0].legend()
    return figure


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = common.parser(__doc__)
    parser.add_argument("--epochs", type=common.positive, default=10)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--plot", nargs="+", type=Path, help="draw these earlier results instead")
    options = parser.parse_args(argv)

    results = {}
    if options.plot:
        for path in options.plot:
            results |= json.loads(path.read_text())
    else:
        torch.backends.cudnn.benchmark = True
        splits = data.stripes(3, 32, 128) if options.quick else data.cifar10(options.data)
        train, test = (split.to(options.device) for split in splits)
        for variant in options.variants:
            results[variant] = fit(variant, train, test, 2 if options.quick else options.epochs)
    last = [{"network": VARIANTS[variant], **history[-1]} for variant, history in results.items()]
    print(tabulate(last, "keys", floatfmt=".2f"))
    common.save(options.out, "cifar_cnn", plot(results), results)
    return results


if __name__ == "__main__":
    main()
