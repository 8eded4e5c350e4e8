"""Fine-tune a pretrained ResNet-18 on CIFAR-10, stock and converted, on the same batches."""

import copy
import time
from typing import Any

import common
import data
import timm
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from tabulate import tabulate
from torch import Tensor
from tqdm import tqdm

import bnext


def plot(results: dict[str, Any]) -> Figure:
    figure, (curves, gaps) = common.panels(1, 2)
    losses = {name: torch.tensor(result["losses"]) for name, result in results.items()}
    steps = range(1, len(losses["stock"]) + 1)
    for name, colour in (("stock", "C1"), ("nudged stock", "0.6"), ("bnext", "C2")):
        means = [losses[name][max(step - 10, 0) : step].mean().item() for step in steps]
        curves.plot(steps, means, color=colour, label=name)
        if name != "stock":
            gap = (losses[name] - losses["stock"]).abs().tolist()
            gaps.plot(steps, gap, ".", markersize=3, color=colour)
    curves.set(xlabel="step", ylabel="training loss, mean of 10 steps")
    curves.legend()
    gaps.set(xlabel="step", ylabel="distance from stock's loss")
    gaps.set_yscale("symlog", linthresh=1e-7)
    gaps.set_ylim(bottom=0)
    return figure


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = common.parser(__doc__)
    parser.add_argument("--steps", type=common.positive, default=300)
    parser.add_argument("--size", type=common.positive, default=64, help="enlarge images to this")
    options = parser.parse_args(argv)
    steps, size = (4, 32) if options.quick else (options.steps, options.size)
    splits = data.stripes(3, 32, 64) if options.quick else data.cifar10(options.data)
    train, test = (split.to(options.device) for split in splits)

    torch.manual_seed(0)
    stock = timm.create_model("resnet18.a1_in1k", pretrained=not options.quick, num_classes=10)
    stock.to(options.device)
    models = {"stock": stock, "bnext": bnext.convert(copy.deepcopy(stock))}
    # Training amplifies rounding. Moving the first weights by their last bit shows by how much.
    nudged = models["nudged stock"] = copy.deepcopy(stock)
    nudged.conv1.weight.data.nextafter_(torch.zeros_like(nudged.conv1.weight))
    print(bnext.explain(models["bnext"], torch.zeros(2, 3, size, size, device=options.device)))

    mean, std = (
        torch.tensor(stock.pretrained_cfg[key], device=options.device).view(3, 1, 1)
        for key in ("mean", "std")
    )

    def prepare(images: Tensor) -> Tensor:
        return F.interpolate((common.unit_range(images) - mean) / std, size, mode="bilinear")

    optimizers = {name: torch.optim.AdamW(m.parameters(), fused=True) for name, m in models.items()}
    results: dict[str, Any] = {name: {"losses": [], "seconds": 0.0} for name in models}
    for step, (images, labels) in enumerate(tqdm(common.batches(train, 32, steps), total=steps)):
        x = prepare(images)
        for name, model in models.items():
            optimizers[name].param_groups[0]["lr"] = 1e-3 * min((step + 1) / 20, 1 - step / steps)
            start = time.perf_counter()
            loss = common.train_step(model, optimizers[name], x, labels).item()
            results[name]["seconds"] += time.perf_counter() - start
            results[name]["losses"].append(loss)

    rows = []
    for name, result in results.items():
        result["accuracy"], _ = common.evaluate(models[name], test, prepare)
        losses = torch.tensor(result["losses"])
        rows.append([name, losses[0], losses[-50:].mean(), result["accuracy"], result["seconds"]])
    headers = ["", "first loss", "mean of the last 50", "test accuracy", "seconds"]
    print(tabulate(rows, headers, floatfmt=("", ".6f", ".3f", ".2f", ".1f")))
    common.save(options.out, "finetune", plot(results), results)
    return results


if __name__ == "__main__":
    main()
