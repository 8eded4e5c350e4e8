"""Tables of measured rows. Every ratio is the peer's time over bnext's, so higher is better."""

from collections.abc import Sequence
from statistics import geometric_mean

from tabulate import tabulate

from .measure import Row

CLOCKS = {"device": "Device time (graph replay)", "wall": "Wall time (eager)"}
LABELS = ("shape", "dtype", "layout", "fusion", "mode", "masked", "gradient")
LARGE_BYTES = 25e6


def _label(row: Row, name: str) -> str:
    return "x".join(map(str, row[name])) if name == "shape" else str(row[name])


def _ratios(row: Row, clock: str) -> dict[str, float]:
    times = dict(row[clock])
    ours = times.pop("bnext")
    if "stock" in times and "compiled" in times:
        times["faster"] = min(times["stock"], times["compiled"])
    return {name: time / ours for name, time in times.items()}


def _table(lines: list[dict[str, object]]) -> str:
    return tabulate(lines, "keys", "github", floatfmt=".2f")


def _varying(rows: Sequence[Row], names: Sequence[str]) -> list[str]:
    return [name for name in names if len({_label(row, name) for row in rows}) > 1]


def cases(rows: Sequence[Row], clock: str) -> str:
    """One line per row. Labels that all rows share stand above the table."""
    varying = _varying(rows, LABELS) or ["shape"]
    shared = ", ".join(f"{name}={_label(rows[0], name)}" for name in LABELS if name not in varying)
    lines = []
    for row in rows:
        line: dict[str, object] = {name: _label(row, name) for name in varying}
        line["bnext us"] = row[clock]["bnext"] * 1e6
        line |= {f"vs {name}": ratio for name, ratio in _ratios(row, clock).items()}
        line |= {f"peak {name}": size / row["bytes"] for name, size in row.get("peak", {}).items()}
        lines.append(line)
    return f"{CLOCKS[clock]}; {shared}\n\n{_table(lines)}"


def summary(rows: Sequence[Row], clock: str, by: Sequence[str]) -> str:
    """Geometric means and the worst case, for each group of rows that agree in the labels `by`."""
    groups: dict[tuple[str, ...], list[Row]] = {}
    by = _varying(rows, by)
    for row in rows:
        groups.setdefault(tuple(_label(row, name) for name in by), []).append(row)

    lines = []
    for key, group in groups.items():
        line: dict[str, object] = {**dict(zip(by, key, strict=True)), "cases": len(group)}
        columns: dict[str, list[float]] = {}
        for row in group:
            for name, ratio in _ratios(row, clock).items():
                columns.setdefault(name, []).append(ratio)
                if name == "floor" and row["bytes"] >= LARGE_BYTES:
                    columns.setdefault("floor from 25 MB", []).append(ratio)
        for name, ratios in columns.items():
            counted = f" of {len(ratios)}" if len(ratios) < len(group) else ""
            line[f"vs {name}"] = f"{geometric_mean(ratios):.2f} ({min(ratios):.2f}){counted}"
        if "stock" in columns:
            worst = min(group, key=lambda row: _ratios(row, clock).get("stock", float("inf")))
            labels = _varying(group, LABELS)
            line["worst vs stock"] = " ".join(_label(worst, name) for name in labels)
        lines.append(line)
    return f"{CLOCKS[clock]}: geometric mean (worst case)\n\n{_table(lines)}"
