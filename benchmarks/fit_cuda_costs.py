"""Fit the CUDA planner's constants in csrc/cuda/cost.h to the timings of cuda_plans.py --json.

Prints the new constants, and how close to the best timed plan the old and the new ones come.
"""

import argparse
import gzip
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from cuda_plans import Row, plan_arguments
from scipy.optimize import least_squares
from tabulate import tabulate

from bnext._native import kernels

HEADER = Path(__file__).parent.parent / "csrc" / "cuda" / "cost.h"
MEMBER = re.compile(r"^  double (\w+)(?:\[\d\])? = \{?([^{};]+)\}?;", re.MULTILINE)
NUMBER = re.compile(r"[^, ]+")
# The pull of a constant's present value, which keeps those that the timings say nothing about.
INERTIA = 0.01
# The settings that the planner chooses by rule, and the cost does not depend on.
UNMODELLED = {"passing_stores", "refill", "lookahead"}


@dataclass(frozen=True)
class Timings:
    """The plans that were timed for one call."""

    cost_functions: list[Callable[[list[float]], float]]
    microseconds: np.ndarray

    def costs(self, constants: np.ndarray) -> np.ndarray:
        values = constants.tolist()
        return np.array([cost(values) for cost in self.cost_functions])

    def errors(self, constants: np.ndarray) -> np.ndarray:
        """Only the order within a call matters, and most of all among its fast plans."""
        weights = (self.microseconds.min() / self.microseconds) ** 2
        ratios = np.log(self.costs(constants) / self.microseconds)
        return weights * (ratios - np.average(ratios, weights=weights**2))

    def slowdown(self, constants: np.ndarray) -> float:
        return self.microseconds[self.costs(constants).argmin()] / self.microseconds.min()


def read_constants(header: str) -> dict[str, float]:
    constants = {}
    for name, listed in MEMBER.findall(header):
        values = NUMBER.findall(listed)
        for index, value in enumerate(values):
            constants[f"{name}[{index}]" if len(values) > 1 else name] = float(value)
    return constants


def with_constants(header: str, constants: np.ndarray) -> str:
    values = iter(constants)

    def replace(member: re.Match[str]) -> str:
        listed = NUMBER.sub(lambda _: f"{next(values):.3g}", member[2])
        start, end = (at - member.start() for at in member.span(2))
        return member[0][:start] + listed + member[0][end:]

    return MEMBER.sub(replace, header)


def replan(case: Row, device: str) -> Timings:
    """Keeps the rows whose settings still give the plan that was timed."""
    arguments = plan_arguments(case["shape"], case["dtype"], case["call"])
    arguments["device"] = device
    functions, times = [], []
    try:
        for row in case["rows"]:
            kernels.force_cuda_plan(**row["forced"])
            same = kernels.cuda_plan(**arguments) | {"cost": 0} == row["plan"] | {"cost": 0}
            if same and not UNMODELLED & row["forced"].keys():
                functions.append(kernels.cuda_cost_function(**arguments))
                times.append(row["us"])
    finally:
        kernels.force_cuda_plan()
    return Timings(functions, np.array(times))


def load(path: Path, device: str) -> list[Timings]:
    with gzip.open(path, "rt") as file:
        cases = [case for case in map(json.loads, file) if case["call"] != "eval"]
    calls = [replan(case, device) for case in cases]
    kept = sum(len(call.microseconds) for call in calls)
    print(f"Using {kept} of {sum(len(case['rows']) for case in cases)} training timings.\n")
    return [call for call in calls if len(call.microseconds) > 1]


def fit(calls: list[Timings], start: np.ndarray) -> np.ndarray:
    def errors(log_changes: np.ndarray) -> np.ndarray:
        constants = start * np.exp(log_changes)
        return np.concatenate([INERTIA * log_changes, *(call.errors(constants) for call in calls)])

    # A robust loss, since a timing can be disturbed.
    result = least_squares(errors, np.zeros(len(start)), loss="soft_l1", f_scale=0.05, ftol=1e-4)
    return start * np.exp(result.x)


def slowdown(calls: list[Timings], constants: np.ndarray) -> float:
    return geometric_mean(call.slowdown(constants) for call in calls)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("timings", type=Path)
    option("--device", default="current", help="the card that was timed, such as H100")
    option("--write", action="store_true", help="put the new constants into cost.h")
    arguments = parser.parse_args(argv)

    calls = load(arguments.timings, arguments.device)
    if len(calls) < 3:
        parser.error("too few of the timed plans are plans for this --device: name the timed card")
    header = HEADER.read_text()
    named = read_constants(header)
    old = np.array(list(named.values()))
    new = fit(calls, old)
    print(tabulate(zip(named, old, new, strict=True), ["", "old", "new"], "github", floatfmt=".3g"))

    unseen, seen = calls[::3], [call for index, call in enumerate(calls) if index % 3]
    rows = [
        ["all calls", slowdown(calls, old), slowdown(calls, new)],
        ["a third, fitted without them", slowdown(unseen, old), slowdown(unseen, fit(seen, old))],
    ]
    headers = ["time over the best plan's", "old", "new"]
    print("\n" + tabulate(rows, headers, "github", floatfmt=".3f"))
    if arguments.write:
        HEADER.write_text(with_constants(header, new))


if __name__ == "__main__":
    main()
