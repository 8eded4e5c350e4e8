"""Device time on CUDA: graph replay, which leaves the host out, over inputs that L2 cannot hold."""

import copy
import math
import statistics
from collections.abc import Mapping

import torch

from bnext.benchmark.peers import Peer
from bnext.benchmark.workload import Inputs, Workload

from .peers import Floor

ROUNDS = 5
# Inputs under 1/32 of L2 would need more copies to leave it, but launches bound their time anyway.
MOST_COPIES = 32


def _elsewhere(inputs: Inputs) -> Inputs:
    """The same values at other addresses."""
    twin = copy.copy(inputs)
    for name, tensor in vars(inputs).items():
        if torch.is_tensor(tensor) and 0 not in tensor.stride():
            setattr(twin, name, tensor.detach().clone().requires_grad_(tensor.requires_grad))
    return twin


class DeviceTimer:
    """Creating one moves this thread to a side stream for good: capture cannot use the default."""

    def __init__(self) -> None:
        torch.backends.cudnn.benchmark = True
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
        self.l2_bytes = torch.cuda.get_device_properties().L2_cache_size
        # A pool lives as long as a graph that uses it. Keeping the last graphs saves every workload
        # its calls to cudaMalloc.
        self.pool = torch.cuda.graph_pool_handle()
        self.graphs: dict[str, torch.cuda.CUDAGraph] = {}

    def copies(self, workload: Workload) -> int:
        """Enough that twice the L2 is read and written between two uses of one input."""
        if workload.input_bytes > 8 * self.l2_bytes:
            return 1
        return min(MOST_COPIES, 1 + math.ceil(self.l2_bytes / workload.input_bytes))

    def capture(self, peer: Peer, rotation: list[Inputs]) -> torch.cuda.CUDAGraph:
        """Every forward, then every backward: in a network, too, backward finds x out of cache."""
        graph = torch.cuda.CUDAGraph()
        # Not `with torch.cuda.graph`, which collects garbage and empties the allocator's cache.
        graph.capture_begin(self.pool)
        try:
            outputs = [peer.forward(inputs) for inputs in rotation]
            # Kept to the end, or each would be written to the same, cached, addresses.
            gradients = [
                peer.backward(inputs, y)
                for inputs, y in zip(rotation, outputs, strict=True)
                if inputs.grad is not None
            ]
            del outputs, gradients
        finally:
            graph.capture_end()
        return graph

    def times(
        self, workload: Workload, peers: Mapping[str, Peer], first: Inputs
    ) -> dict[str, float]:
        """Each peer's median seconds per step. Each must have run once already."""
        rotation = [first, *(_elsewhere(first) for _ in range(self.copies(workload) - 1))]
        if isinstance(floor := peers.get("floor"), Floor):
            for inputs in rotation:
                floor.prepare(inputs)  # allocated and filled outside the capture
        self.graphs = {name: self.capture(peer, rotation) for name, peer in peers.items()}

        # The first round uploads the graphs and lets the host get ahead. It is not counted.
        turns = list(self.graphs) * (1 + ROUNDS)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]
        marks[0].record()
        for name, mark in zip(turns, marks[1:], strict=True):
            self.graphs[name].replay()
            mark.record()
        torch.cuda.synchronize()

        samples: dict[str, list[float]] = {name: [] for name in peers}
        for name, start, end in zip(turns, marks, marks[1:], strict=False):
            samples[name].append(start.elapsed_time(end) / 1e3 / len(rotation))
        return {name: statistics.median(times[1:]) for name, times in samples.items()}
