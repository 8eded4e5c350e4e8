"""cuDNN's own fused BN + add + ReLU, which torch does not call. It needs nvidia-cudnn-frontend."""

from functools import cache
from typing import Any

import cudnn
import torch
from torch import Tensor, nn

from bnext.benchmark.peers import Peer, make_layer
from bnext.benchmark.workload import DTYPES, Inputs, Workload

_handle = cache(cudnn.create_handle)


class Graph:
    """A cuDNN graph whose tensors have names."""

    def __init__(self) -> None:
        self.float = cudnn.data_type.FLOAT
        self.ops = cudnn.pygraph(
            intermediate_data_type=self.float, compute_data_type=self.float, handle=_handle()
        )
        self.tensors: dict[str, Any] = {}

    def input(self, name: str, like: Tensor) -> Any:
        self.tensors[name] = self.ops.tensor_like(like)
        return self.tensors[name]

    def outputs(self, dtype: torch.dtype, **tensors: Any) -> None:
        for name, tensor in tensors.items():
            self.tensors[name] = tensor.set_output(True).set_data_type(dtype)

    def build(self) -> None:
        self.ops.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        size = self.ops.get_workspace_size()
        self.workspace = torch.empty(size, dtype=torch.uint8, device="cuda")

    def run(self, **values: Tensor) -> None:
        cudnn.set_stream(_handle(), torch.cuda.current_stream().cuda_stream)
        bound = {self.tensors[name]: value for name, value in values.items()}
        self.ops.execute(bound, self.workspace, handle=_handle())


class CudnnGraph(Peer):
    """Called without autograd, so only its device time is comparable."""

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        if (workload.fusion, workload.layout, workload.mode, len(workload.shape), device) != (
            "add+relu", "channels_last", "train", 4, "cuda"
        ):  # fmt: skip
            raise ValueError("the cudnn peer trains add+relu on 4-D channels_last CUDA inputs only")
        layer, dtype = make_layer(nn, workload, device), DTYPES[workload.dtype]
        names = ("weight", "bias", "running_mean", "running_var")
        self.state = {name: getattr(layer, name).detach().view(1, -1, 1, 1) for name in names}
        self.state["eps"] = torch.full((1, 1, 1, 1), layer.eps)
        self.state["momentum"] = torch.full((1, 1, 1, 1), layer.momentum)
        self.saved: dict[int, dict[str, Tensor]] = {}
        like = torch.empty(
            workload.shape, dtype=dtype, device=device, memory_format=torch.channels_last
        )
        self.forward_graph = self._forward_graph(like)
        self.backward_graph = self._backward_graph(like)

    def _forward_graph(self, like: Tensor) -> Graph:
        graph = Graph()
        state = [graph.input(name, value) for name, value in self.state.items()]
        z, mean, inv_std, new_mean, new_var = graph.ops.batchnorm(graph.input("x", like), *state)
        y = graph.ops.relu(graph.ops.add(z, graph.input("residual", like)))
        gates = graph.ops.cmp_gt(y, graph.input("zero", like))  # cuDNN does not read "zero"
        graph.outputs(like.dtype, y=y)
        graph.outputs(torch.bool, gates=gates)
        graph.outputs(torch.float32, mean=mean, inv_std=inv_std, new_mean=new_mean, new_var=new_var)
        graph.build()
        return graph

    def _backward_graph(self, like: Tensor) -> Graph:
        graph = Graph()
        gates = graph.input("gates", torch.empty_like(like, dtype=torch.bool))
        gated = graph.ops.scale(graph.input("grad", like), gates)
        vectors = [
            graph.input(name, self.state["weight"]) for name in ("weight", "mean", "inv_std")
        ]
        dx, dweight, dbias = graph.ops.batchnorm_backward(gated, graph.input("x", like), *vectors)
        graph.outputs(like.dtype, dx=dx, dresidual=gated)
        graph.outputs(torch.float32, dweight=dweight, dbias=dbias)
        graph.build()
        return graph

    def forward(self, inputs: Inputs) -> Tensor:
        assert inputs.residual is not None
        y, state = torch.empty_like(inputs.x), self.state
        saved = {name: torch.empty_like(state["weight"]) for name in ("mean", "inv_std")}
        saved["gates"] = torch.empty_like(y, dtype=torch.bool)
        self.forward_graph.run(
            x=inputs.x, residual=inputs.residual, zero=inputs.x, y=y, **state, **saved,
            new_mean=state["running_mean"], new_var=state["running_var"],
        )  # fmt: skip
        self.saved[id(y)] = saved
        return y

    def backward(self, inputs: Inputs, y: Tensor) -> tuple[Tensor, ...]:
        assert inputs.grad is not None
        weight = self.state["weight"]
        likes = {"dx": y, "dresidual": y, "dweight": weight, "dbias": weight}
        gradients = {name: torch.empty_like(like) for name, like in likes.items()}
        self.backward_graph.run(
            grad=inputs.grad, x=inputs.x, weight=weight, **self.saved.pop(id(y)), **gradients
        )
        return tuple(gradients.values())
