"""Adapt a trained network to foggy images with `recalibrate`, then `fold` it for inference."""

import copy
from functools import partial
from typing import Any

import common
import data
import torch
from matplotlib.figure import Figure
from tabulate import tabulate
from torch import nn
from tqdm import tqdm

import bnext
from bnext.benchmark.timing import wall_times


def network() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, width, stride in ((1, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2)):
        conv = nn.Conv2d(inputs, width, 3, stride, padding=1, bias=False)
        layers += [conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 7 * 7, 10))


def fog(split: data.Split) -> data.Split:
    """A third of the contrast, on a bright and slightly noisy background."""
    noise = torch.randn(split.images.shape).to(split.images.device)
    images = (split.images / 3 + 120 + 4 * noise).clamp(0, 255)
    return data.Split(images.to(torch.uint8), split.labels)


def plot(rows: list[dict[str, Any]], clear: data.Split, foggy: data.Split) -> Figure:
    figure, (samples, accuracy, latency) = common.panels(1, 3)
    strips = [torch.cat(list(split.images[:3, 0].cpu()), 1) for split in (clear, foggy)]
    samples.imshow(torch.cat(strips), cmap="gray", vmin=0, vmax=255)
    samples.set(title="Clear and foggy images")
    samples.set_axis_off()
    names = [row["model"] for row in rows]
    for axis, key, title in (
        (accuracy, "foggy", "Accuracy on foggy images (%)"),
        (latency, "ms, batch 1", "Latency of one image (ms)"),
    ):
        bars = axis.bar(names, [row[key] for row in rows], color=["0.6", "C0", "C2"])
        axis.bar_label(bars, fmt="%.3g")
        axis.set(title=title)
    accuracy.axhline(rows[0]["clear"], color="0.3", linestyle=":", label="trained, on clear images")
    accuracy.set_ylim(0, 115)
    accuracy.legend(loc="upper left", frameon=False)
    return figure


def main(argv: list[str] | None = None) -> list[dict[str, Any]]:
    parser = common.parser(__doc__)
    parser.add_argument("--steps", type=common.positive, default=1500)
    options = parser.parse_args(argv)
    steps = 30 if options.quick else options.steps
    splits = data.stripes(1, 28, 256) if options.quick else data.fashion_mnist(options.data)
    train, test = (split.to(options.device) for split in splits)

    torch.manual_seed(0)
    model = bnext.convert(network().to(options.device))
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in tqdm(common.batches(train, 64, steps), "train", steps):
        common.train_step(model, optimizer, common.unit_range(x), y)
    model.eval()

    # Adapting takes no labels, and none of the test images.
    unlabelled = fog(data.Split(train.images[:2048], train.labels[:2048])).images
    adapted = bnext.recalibrate(copy.deepcopy(model), common.unit_range(unlabelled).split(128))
    foggy = fog(test)
    x = common.unit_range(foggy.images[:64])
    models = {"trained": model, "recalibrated": adapted, "folded": bnext.fold(adapted, x)}

    rows: list[dict[str, Any]] = [
        {"model": name, "clear": common.evaluate(m, test)[0], "foggy": common.evaluate(m, foggy)[0]}
        for name, m in models.items()
    ]
    for batch in (1, 64):
        calls = {name: partial(m, x[:batch]) for name, m in models.items()}
        with torch.no_grad():
            seconds = wall_times(calls, x.device.type, 0.0 if options.quick else 2.0)
        for row in rows:
            row[f"ms, batch {batch}"] = seconds[row["model"]] * 1e3
    print(tabulate(rows, "keys", floatfmt=".3g"))
    common.save(options.out, "adapt", plot(rows, test, foggy), rows)
    return rows


if __name__ == "__main__":
    main()
