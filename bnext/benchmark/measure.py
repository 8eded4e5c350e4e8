"""From a workload to its row of results."""

import os
import platform
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import _native
from .check import check
from .cuda_timing import DeviceTimer
from .peers import PEERS
from .timing import peak_bytes, wall_times
from .workload import Inputs, Workload

Row = dict[str, Any]


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def environment(device: str) -> dict[str, str]:
    """What a figure depends on, besides its workload."""
    facts = {
        "torch": str(torch.__version__),
        "processor": _processor(),
        "threads": str(torch.get_num_threads()),
        "instruction set": _native.kernels.instruction_set(),
        "torch's instruction set": torch.backends.cpu.get_cpu_capability().lower(),
    }
    if "THP_MEM_ALLOC_ENABLE" in os.environ:
        facts["THP_MEM_ALLOC_ENABLE"] = os.environ["THP_MEM_ALLOC_ENABLE"]
    if device == "cuda":
        facts["GPU"] = torch.cuda.get_device_name()
        facts["cuDNN"] = str(torch.backends.cudnn.version())
    return facts


class Bench:
    """Measures workloads on one device, spending about `seconds` on each one's wall time."""

    def __init__(self, device: str, seconds: float, checked: bool = True, memory: bool = False):
        self.device, self.seconds, self.checked, self.memory = device, seconds, checked, memory
        self.device_timer = DeviceTimer() if device == "cuda" else None

    def measure(self, workload: Workload, peer_names: Iterable[str]) -> Row:
        """The workload's fields, plus "wall", "device" (seconds) and "peak" (bytes) by peer."""
        row: Row = asdict(workload) | {"bytes": workload.input_bytes}
        inputs = Inputs(workload, self.device)
        if self.checked:
            row["error"] = check(workload, inputs)
        peers = {name: PEERS[name](workload, self.device) for name in peer_names}
        steps = {name: partial(peer.step, inputs) for name, peer in peers.items()}
        with torch.set_grad_enabled(workload.mode != "eval"):
            row["wall"] = wall_times(steps, self.device, self.seconds)
            if self.device_timer:
                row["device"] = self.device_timer.times(workload, peers, inputs)
            if self.memory:
                steps.pop("floor", None)
                row["peak"] = {name: peak_bytes(step, self.device) for name, step in steps.items()}
        return row
