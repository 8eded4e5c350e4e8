"""What a figure depends on, besides its workload."""

import os
import platform
from pathlib import Path

import torch

from .. import _native

# These change how pages reach the allocator, and so the time of every large output.
ALLOCATOR_VARIABLES = ("MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD", "THP_MEM_ALLOC_ENABLE")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def environment(device: str) -> dict[str, str]:
    facts = {
        "torch": str(torch.__version__),
        "processor": _processor(),
        "threads": str(torch.get_num_threads()),
        "instruction set": _native.kernels.instruction_set(),
        "torch's instruction set": torch.backends.cpu.get_cpu_capability().lower(),
    }
    facts |= {name: os.environ[name] for name in os.environ if name.startswith(ALLOCATOR_VARIABLES)}
    if device == "cuda":
        facts["GPU"] = torch.cuda.get_device_name()
        facts["cuDNN"] = str(torch.backends.cudnn.version())
    return facts
