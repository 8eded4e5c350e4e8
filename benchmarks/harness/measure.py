"""From a workload to its row of results."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from bnext.benchmark.check import check
from bnext.benchmark.timing import wall_times
from bnext.benchmark.workload import Inputs, Workload

from .cuda_timing import DeviceTimer
from .memory import peak_bytes
from .onednn import OneDnn
from .peers import PEERS

Row = dict[str, Any]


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
        if isinstance(onednn := peers.get("onednn"), OneDnn):
            row["onednn"] = onednn.implementations
            if self.checked:
                row["onednn error"] = check(workload, inputs, onednn, onednn.ALLOWED_ERROR)
        steps = {name: partial(peer.step, inputs) for name, peer in peers.items()}
        with torch.set_grad_enabled(workload.mode != "eval"):
            row["wall"] = wall_times(steps, self.device, self.seconds)
            if self.device_timer:
                row["device"] = self.device_timer.times(workload, peers, inputs)
            if self.memory:
                steps.pop("floor", None)
                row["peak"] = {name: peak_bytes(step, self.device) for name, step in steps.items()}
        return row
