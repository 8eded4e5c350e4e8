"""Wall time and peak memory of any step, on the CPU or CUDA."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import accumulate

import torch

Step = Callable[[], object]

FEWEST_ROUNDS = 3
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
    """Each step's median time. They take turns for about `seconds`, so drift hits all alike."""
    repeats = {}
    for name, step in steps.items():
        _sample(step, 1, device)
        repeats[name] = max(1, round(SAMPLE_SECONDS / _sample(step, 1, device)))

    samples: dict[str, list[float]] = {name: [] for name in steps}
    order, rounds = list(steps), 0
    deadline = time.perf_counter() + seconds
    while rounds < FEWEST_ROUNDS or time.perf_counter() < deadline:
        for name in order:
            samples[name].append(_sample(steps[name], repeats[name], device))
        # A step inherits the caches and free lists of the one before it, so vary which that is.
        order = order[::-1] if rounds % 2 else order[1:] + order[:1]
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(step: Step, device: str) -> int:
    """The most memory that the step holds from torch's allocator at once."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints two lines each time
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events), default=0)
