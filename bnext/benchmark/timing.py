"""Wall time of any step, on the CPU or CUDA."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Step = Callable[[], object]

# Long enough to hide the clock, and on CUDA the closing synchronisation.
SAMPLE_SECONDS = 2e-3


def _sample(step: Step, repeats: int, device: str) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def wall_times(steps: Mapping[str, Step], device: str, seconds: float) -> dict[str, float]:
    """Each step's median time."""
    samples = wall_samples(steps, device, seconds)
    return {name: statistics.median(times) for name, times in samples.items()}


def wall_samples(
    steps: Mapping[str, Step], device: str, seconds: float, fewest_rounds: int = 3
) -> dict[str, list[float]]:
    """Each step's time in each round. They take turns for `seconds`, so drift hits all alike."""
    repeats = {}
    for name, step in steps.items():
        _sample(step, 1, device)
        repeats[name] = max(1, round(SAMPLE_SECONDS / _sample(step, 1, device)))

    samples: dict[str, list[float]] = {name: [] for name in steps}
    order, rounds = list(steps), 0
    deadline = time.perf_counter() + seconds
    while rounds < fewest_rounds or time.perf_counter() < deadline:
        for name in order:
            samples[name].append(_sample(steps[name], repeats[name], device))
        # A step inherits the caches and free lists of the one before it, so vary which that is.
        order = order[::-1] if rounds % 2 else order[1:] + order[:1]
        rounds += 1
    return samples
