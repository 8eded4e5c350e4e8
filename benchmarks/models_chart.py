"""Draw the README's chart of memory against speed from the JSON file that models.py writes."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

# Each variant's label, colour and marker.
STYLES = {
    "stock": ("stock", "#000000", "o"),
    "checkpointed": ("stock, each block checkpointed", "#999999", "v"),
    "stock-compiled": ("torch.compile", "#e69f00", "s"),
    "stock-budget": ("torch.compile, memory budget 0.5", "#d55e00", "D"),
    "converted": ("bnext.convert", "#56b4e9", "P"),
    "save_memory": ("bnext.convert, save_memory", "#0072b2", "*"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs/images/models.png"))
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    rows = [row for row in results["rows"] if row["variant"] in STYLES]
    models = list(dict.fromkeys(row["model"] for row in rows))

    figure, grid = plt.subplots(
        1, len(models), figsize=(9, 3.7), sharex=True, sharey=True, squeeze=False,
        layout="constrained",
    )  # fmt: skip
    panels = dict(zip(models, grid[0], strict=True))
    for model, axes in panels.items():
        axes.axhline(1, color="#cccccc", linewidth=1, zorder=0)
        axes.axvline(1, color="#cccccc", linewidth=1, zorder=0)
        axes.set(title=model, xlim=(0, 1.15), xlabel="Peak memory over stock's")
        axes.spines[["top", "right"]].set_visible(False)
    for row in rows:
        label, colour, marker = STYLES[row["variant"]]
        panels[row["model"]].scatter(
            row["of base"], row["speed-up"], 170 if marker == "*" else 60, colour, marker=marker,
            label=label,
        )  # fmt: skip
    grid[0][0].set_ylabel("Speed over stock")
    figure.legend(
        *grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    facts = results["environment"]
    machine = f"{facts['processor']}, {facts['threads']} threads"
    figure.suptitle(f"A whole training step: up and to the left is better ({machine})", fontsize=11)
    figure.savefig(arguments.out, dpi=130)


if __name__ == "__main__":
    main()
