"""Draw the chart of one layer's speed from the JSON files that layers.py writes on the CPU."""

import argparse
import json
import random
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

NAMES = {"add": "add", "relu": "ReLU", "silu": "SiLU", "hardswish": "Hardswish", "gelu": "GELU"}
MODES = {"train": "Training", "eval": "Inference"}


def label(mode: str, fusion: str) -> str:
    parts = [NAMES.get(part, part) for part in fusion.split("+") if part != "plain"]
    return f"{MODES.get(mode, mode)}: {' + '.join(['BN', *parts])}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("docs/images/cpu.png"))
    arguments = parser.parse_args()

    speedups: dict[str, list[float]] = {}
    for path in arguments.results:
        header, *rows = map(json.loads, path.read_text().splitlines())
        for row in rows:
            ratio = row["wall"]["stock"] / row["wall"]["bnext"]
            speedups.setdefault(label(row["mode"], row["fusion"]), []).append(ratio)
    facts = header["environment"]

    figure, axes = plt.subplots(figsize=(8.5, 1.4 + 0.38 * len(speedups)), layout="constrained")
    means = [geometric_mean(ratios) for ratios in speedups.values()]
    colours = ["#9ec5e8" if name.startswith("Training") else "#b5ddb0" for name in speedups]
    axes.barh(list(speedups), [mean - 1 for mean in means], left=1, height=0.7, color=colours)
    jitter = random.Random(0)
    for line, (mean, ratios) in enumerate(zip(means, speedups.values(), strict=True)):
        heights = [line + jitter.uniform(-0.25, 0.25) for _ in ratios]
        axes.scatter(ratios, heights, s=5, color="#333333", alpha=0.55, linewidths=0)
        beside = axes.get_yaxis_transform()
        axes.text(1.01, line, f"{mean:.1f}x", transform=beside, va="center", weight="bold")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = [1, 1.5, 2, 3, 4, 6, 8]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed over stock PyTorch. Bars are geometric means; each dot is one case.")
    machine = f"{facts['processor']}, {facts['threads']} threads, torch {facts['torch']}"
    axes.set_title(f"One layer on the CPU ({machine})", loc="left", fontsize=11)
    figure.savefig(arguments.out, dpi=130)


if __name__ == "__main__":
    main()
