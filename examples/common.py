"""What the examples share: options, batches, evaluation and output files."""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from data import DOWNLOADS, Split
from matplotlib.figure import Figure
from torch import Tensor, nn

Prepare = Callable[[Tensor], Tensor]


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    add = result.add_argument
    add("--data", type=Path, default=DOWNLOADS, help="where the data is, or is downloaded to")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--out", type=Path, default=Path("results"), help="the folder for the plot and the JSON")
    add("--quick", action="store_true", help="a few seconds on generated data")
    return result


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def unit_range(images: Tensor) -> Tensor:
    return images / 255


def batches(split: Split, size: int, steps: int) -> Iterator[tuple[Tensor, Tensor]]:
    """`steps` batches from shuffled passes over the data, the same ones at each call."""
    generator = torch.Generator().manual_seed(0)
    per_pass = len(split.labels) // size
    for step in range(steps):
        if step % per_pass == 0:
            order = torch.randperm(len(split.labels), generator=generator)
            chosen = order.to(split.labels.device).split(size)
        yield split.images[chosen[step % per_pass]], split.labels[chosen[step % per_pass]]


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> Tensor:
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


@torch.no_grad()
def evaluate(model: nn.Module, split: Split, prepare: Prepare = unit_range) -> tuple[float, float]:
    """The accuracy in percent and the loss, in eval mode."""
    training = model.training
    model.eval()
    scores = torch.cat([model(prepare(images)) for images in split.images.split(500)])
    model.train(training)
    accuracy = (scores.argmax(1) == split.labels).float().mean() * 100
    return accuracy.item(), F.cross_entropy(scores, split.labels).item()


def panels(rows: int, columns: int) -> tuple[Figure, list[Any]]:
    figure = Figure((4.2 * columns, 3.3 * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save(folder: Path, name: str, figure: Figure, results: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(results))
    figure.savefig(folder / f"{name}.png", dpi=90)
    print(f"wrote {folder / name}.png and .json")
