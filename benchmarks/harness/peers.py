"""Everything that a layer can be timed against."""

from collections.abc import Callable

import torch
from torch import Tensor

from bnext.benchmark.peers import Bnext, Peer, Stock
from bnext.benchmark.workload import Inputs, Workload

from .onednn import OneDnn


class Unmasked(Bnext):
    """bnext on the same tensors without their mask."""

    def forward(self, inputs: Inputs) -> Tensor:
        return self.layer(inputs.x, activation=self.activation, residual=inputs.residual)


class Compiled(Stock):
    """Stock under torch.compile, specialised to the shape."""

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        # Past its recompile limit dynamo would run the function eagerly. The reset restarts that
        # count, and with fullgraph the limit is an error.
        torch.compiler.reset()
        self.compiled = torch.compile(super().forward, fullgraph=True, dynamic=False)

    def forward(self, inputs: Inputs) -> Tensor:
        return self.compiled(inputs)


class Floor(Peer):
    """Reads each input once and writes each output once, into warm buffers.

    That is 2 input-sizes forward and 3 backward, and one more each for a residual and its gradient.
    Negation stands in for a copy, which a CUDA graph would not run as an ordinary kernel.
    """

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        self.spares: dict[Inputs, list[Tensor]] = {}

    def prepare(self, inputs: Inputs) -> list[Tensor]:
        """The warm buffers for these inputs."""
        if inputs not in self.spares:
            count = 1 if inputs.grad is None else 4
            self.spares[inputs] = [torch.zeros_like(inputs.x) for _ in range(count)]
        return self.spares[inputs]

    def forward(self, inputs: Inputs) -> Tensor:
        x, y = inputs.x.detach(), self.prepare(inputs)[0]
        if inputs.residual is None:
            return torch.neg(x, out=y)
        return torch.add(x, inputs.residual.detach(), out=y)

    def backward(self, inputs: Inputs, y: Tensor) -> tuple[Tensor, ...]:
        x, (_, grad, grad_x, grad_residual) = inputs.x.detach(), self.spares[inputs]
        if self.workload.has_residual and self.workload.activation:
            return torch.neg(x, out=grad_x), torch.neg(grad, out=grad_residual)
        return (torch.add(x, grad, out=grad_x),)


def cudnn_graph(workload: Workload, device: str) -> Peer:
    from .cudnn_graph import CudnnGraph  # only this peer needs NVIDIA's package

    return CudnnGraph(workload, device)


PEERS: dict[str, Callable[[Workload, str], Peer]] = {
    "bnext": Bnext,
    "stock": Stock,
    "compiled": Compiled,
    "unmasked": Unmasked,
    "floor": Floor,
    "cudnn": cudnn_graph,
    "onednn": OneDnn,
}
