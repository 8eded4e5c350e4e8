"""Ioffe and Szegedy's first experiment: three sigmoid layers of 100 units, with and without BN."""

import itertools
from typing import Any

import common
import data
import torch
from matplotlib.figure import Figure
from tabulate import tabulate
from torch import nn
from tqdm import tqdm

import bnext

BATCH = 60
RATE, SCALE = 0.1, 0.1
RATE_FACTORS, SCALES = (1, 5, 30), (0.01, SCALE, 1.0)
NAMES = {False: "without BN", True: "with BN"}


def network(norm: bool, scale: float) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs in (28 * 28, 100, 100):
        act = bnext.BatchNormAct(bnext.BatchNorm1d(100), "sigmoid") if norm else nn.Sigmoid()
        layers += [nn.Linear(inputs, 100, bias=not norm), act]
    model = nn.Sequential(*layers, nn.Linear(100, 10))
    torch.manual_seed(0)
    for layer in model:
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=scale)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return model


@torch.no_grad()
def unit_values(model: nn.Sequential, test: data.Split) -> tuple[torch.Tensor, torch.Tensor]:
    """The last hidden layer's first unit: the linear layer's output, and the sigmoid's input."""
    model.eval()
    before = model[:-2](common.unit_range(test.images[:2000]))
    after = model[-2].bn(before) if isinstance(model[-2], bnext.BatchNormAct) else before
    model.train()
    return before[:, 0].cpu(), after[:, 0].cpu()


def fit(
    splits: list[data.Split], norm: bool, scale: float, factor: int, steps: int, checks: int
) -> dict[str, Any]:
    train, test = splits
    model = network(norm, scale).to(train.images.device)
    optimizer = torch.optim.SGD(model.parameters(), RATE * factor)
    run: dict[str, Any] = {"steps": [], "accuracy": [], "percentiles": []}
    title = f"{NAMES[norm]}, scale {scale}, rate x{factor}"
    for step, (x, y) in enumerate(tqdm(common.batches(train, BATCH, steps), title, steps), 1):
        common.train_step(model, optimizer, common.unit_range(x), y)
        if step % max(steps // checks, 1) == 0:
            before, after = unit_values(model, test)
            run["steps"].append(step)
            run["accuracy"].append(common.evaluate(model, test)[0])
            run["percentiles"].append(after.quantile(torch.tensor([0.15, 0.5, 0.85])).tolist())
    return {**run, "before": before.tolist(), "after": after.tolist()}


def steps_to_reach(run: dict[str, Any], target: float) -> int | None:
    pairs = zip(run["steps"], run["accuracy"], strict=True)
    return next((step for step, accuracy in pairs if accuracy >= target), None)


def plot(results: dict[str, Any]) -> Figure:
    figure, axes = common.panels(2, 3)
    for index, name in enumerate(NAMES.values()):
        run, colour = results["runs"][name], f"C{2 * index}"
        axes[0].plot(run["steps"], run["accuracy"], color=colour, label=name)
        low, median, high = zip(*run["percentiles"], strict=True)
        axes[1 + index].fill_between(run["steps"], low, high, color=colour, alpha=0.25)
        axes[1 + index].plot(run["steps"], median, color=colour)
        axes[1 + index].set(title=f"One sigmoid's input, {name}", xlabel="step")
        axes[1 + index].set_ylabel("15th, 50th, 85th percentile")

        grid = torch.tensor([row[name] for row in results["sweep"]]).view(len(SCALES), -1)
        axis = axes[4 + index]
        axis.imshow(grid, vmin=10, vmax=100, cmap="Blues", aspect="auto")
        for row, column in itertools.product(*map(range, grid.shape)):
            ink = "white" if grid[row, column] > 60 else "black"
            axis.text(column, row, f"{grid[row, column]:.1f}", ha="center", va="center", color=ink)
        axis.set_xticks(range(len(RATE_FACTORS)), [f"x{factor}" for factor in RATE_FACTORS])
        axis.set_yticks(range(len(SCALES)), SCALES)
        axis.set(title=f"Best accuracy, {name}", xlabel="learning rate", ylabel="initial scale")
    axes[2].sharey(axes[1])
    axes[2].autoscale()
    axes[0].set(title="Test accuracy (%)", xlabel="step")
    axes[0].legend()
    for moment, colour in (("before", "0.5"), ("after", "C2")):
        values = results["runs"][NAMES[True]][moment]
        axes[3].hist(values, 40, density=True, color=colour, alpha=0.6, label=f"{moment} BN")
    axes[3].set(title="That unit after training", xlabel="value", ylabel="density")
    axes[3].legend()
    return figure


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = common.parser(__doc__)
    parser.add_argument("--steps", type=common.positive, default=50_000)
    parser.add_argument("--sweep-steps", type=common.positive, default=5_000)
    options = parser.parse_args(argv)
    steps, sweep_steps = (100, 20) if options.quick else (options.steps, options.sweep_steps)
    loaded = data.stripes(1, 28, 300) if options.quick else data.fashion_mnist(options.data)
    splits = [split.to(options.device) for split in loaded]

    runs = {name: fit(splits, norm, SCALE, 1, steps, 100) for norm, name in NAMES.items()}
    sweep = []
    for scale, factor in itertools.product(SCALES, RATE_FACTORS):
        plain, normed = (fit(splits, norm, scale, factor, sweep_steps, 20) for norm in NAMES)
        sweep.append({"initial scale": scale, "rate factor": factor, **compare(plain, normed)})
    results = {"runs": runs, "main": compare(*runs.values()), "sweep": sweep}
    for table in ([results["main"]], sweep):
        print(tabulate(table, "keys", floatfmt=".4g", missingval="never"), end="\n\n")
    common.save(options.out, "sigmoid_mlp", plot(results), results)
    return results


def compare(plain: dict[str, Any], normed: dict[str, Any]) -> dict[str, Any]:
    """The best accuracies, and the steps that each network took to reach the plain one's."""
    target = max(plain["accuracy"])
    return {
        NAMES[False]: target,
        NAMES[True]: max(normed["accuracy"]),
        "steps without": steps_to_reach(plain, target),
        "steps with": steps_to_reach(normed, target),
    }


if __name__ == "__main__":
    main()
