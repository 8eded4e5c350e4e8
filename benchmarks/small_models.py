"""Small MLPs, stock against converted, where the time goes to Python and not to the kernels.

    python benchmarks/small_models.py --batch 8 --width 16

The variants take turns, and each time is the least process CPU time of any round.
"""

import argparse
import copy
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn

import bnext


class Loop(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        for linear, norm in zip(self.linears, self.norms, strict=True):
            x = F.relu(norm(linear(x)))
        return x


class Residual(nn.Module):
    def __init__(self, width: int, projects: bool) -> None:
        super().__init__()
        self.linear, self.norm, self.act = nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU()
        projection = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width))
        self.shortcut = projection if projects else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.linear(x))
        if self.shortcut is not None:
            x = self.shortcut(x)
        y += x
        return self.act(y)


def models(width: int) -> dict[str, nn.Module]:
    def linear() -> nn.Module:
        return nn.Linear(width, width)

    def norm() -> nn.Module:
        return nn.BatchNorm1d(width)

    def stack(*parts: Callable[[], nn.Module], times: int = 4) -> nn.Sequential:
        return nn.Sequential(*(part() for _ in range(times) for part in parts))

    return {
        "one layer": norm(),
        "linear, norm, ReLU": stack(linear, norm, nn.ReLU),
        "the same in a loop": Loop(width),
        "linear, ReLU, norm": stack(linear, nn.ReLU, norm),
        "linear, norm, Softplus, dropout": stack(linear, norm, nn.Softplus, nn.Dropout),
        "one norm among 17 modules": stack(linear, nn.ReLU, times=8).insert(0, norm()),
        "residual blocks": stack(lambda: Residual(width, False)),
        "residual blocks with projections": stack(lambda: Residual(width, True)),
    }


def microseconds(variants: list[nn.Module], x: Tensor, training: bool, rounds: int) -> list[float]:
    best, steps = [float("inf")] * len(variants), 10
    with torch.set_grad_enabled(training):
        for _ in range(rounds):
            for index, model in enumerate(variants):
                model.train(training)
                start = time.process_time()
                for _ in range(steps):
                    y = model(x)
                    if training:
                        y.backward(x)
                best[index] = min(best[index], (time.process_time() - start) / steps * 1e6)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args()
    torch.set_num_threads(1)
    x, rows = torch.randn(options.batch, options.width), []
    for name, model in models(options.width).items():
        # Both are copies, since the place of a model's objects in memory is worth a few percent.
        variants = [copy.deepcopy(model), bnext.convert(copy.deepcopy(model))]
        times = [microseconds(variants, x, training, options.rounds) for training in (True, False)]
        rows.append([name, *(each for a, b in times for each in (f"{a:.0f}", f"{a / b:.2f}x"))])
    headers = ["model", "stock step, us", "speed-up", "stock inference, us", "speed-up"]
    print(tabulate(rows, headers, "github"))


if __name__ == "__main__":
    main()
