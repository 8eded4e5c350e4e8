"""How much memory a step holds, and whether the allocator keeps freed pages."""

import argparse
import ctypes
import os
import platform
from itertools import accumulate

import torch

from bnext.benchmark.timing import Step

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def add_allocator_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allocator",
        choices=["default", "keep"],
        default="default",
        help="keep: glibc keeps the pages of freed tensors, as tcmalloc and jemalloc do",
    )


def use_allocator(mode: str) -> dict[str, str]:
    """Set the mode for the rest of the process, and return the fact to record with the results."""
    if mode == "keep":
        if platform.libc_ver()[0] != "glibc":
            raise SystemExit("--allocator keep needs glibc")
        # As MALLOC_MMAP_MAX_=0 with an endless MALLOC_TRIM_THRESHOLD_.
        mallopt = ctypes.CDLL(None).mallopt
        if not (mallopt(M_MMAP_MAX, 0) and mallopt(M_TRIM_THRESHOLD, -1)):
            raise SystemExit("--allocator keep: this process's malloc refused the setting")
    return {"allocator": mode}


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
