"""Real processes on loopback, started once and given one function after another."""

import multiprocessing
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

PATIENCE = 120  # seconds


def _serve(rank, size, store, backend, timeout, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        backend, f"file://{store}", timedelta(seconds=timeout), world_size=size, rank=rank
    )
    while True:
        function, arguments = connection.recv()
        torch.manual_seed(0)  # every rank draws the same joined batch, then takes its share
        try:
            function(rank, *arguments)
            connection.send(None)
        except BaseException:
            connection.send(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    """`ranks.run(function, *arguments)` calls `function(rank, *arguments)` on every rank."""

    def __init__(self, size, folder, backend="gloo", timeout=60):
        # Forking saves each rank torch's import, but CUDA does not survive it.
        context = multiprocessing.get_context(
            "spawn" if torch.cuda.is_available() else "forkserver"
        )
        context.set_forkserver_preload(["torch", "torch._dynamo"])
        self.connections, self.processes = [], []
        for rank in range(size):
            near, far = context.Pipe()
            arguments = rank, size, folder / "store", backend, timeout, far
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            far.close()
            self.connections.append(near)
            self.processes.append(process)

    def run(self, function, *arguments, dying=()):
        for connection in self.connections:
            connection.send((function, arguments))
        failures = []
        for rank, connection in enumerate(self.connections):
            if rank not in dying:
                answered = connection.poll(PATIENCE)
                failures.append(connection.recv() if answered else f"rank {rank} hangs")
        assert not any(failures), "\n".join(filter(None, failures))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
