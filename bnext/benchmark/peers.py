"""A workload as bnext and as stock compute it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bnext

from .workload import DTYPES, Inputs, Workload

# Stock works in place, as torchvision's models do, unless autograd would then copy the input.
IN_PLACE_WITH_GRAD = ("relu", "leaky_relu", "elu")


def make_layer(package: Any, workload: Workload, device: str) -> Any:
    """The layer from `bnext` or `torch.nn`. Its parameters are float32, as under autocast."""
    kind = getattr(package, f"BatchNorm{max(len(workload.shape) - 2, 1)}d")
    dtype = torch.promote_types(DTYPES[workload.dtype], torch.float32)
    layer = kind(workload.shape[1], device=device, dtype=dtype)
    ramp = torch.linspace(0.5, 1.5, workload.shape[1], device=device)
    layer.weight.data.copy_(ramp)
    layer.bias.data.copy_(1 - ramp)
    return layer.train(workload.batch_stats)


def masked_in_torch_ops(layer: Any, x: Tensor, valid: Tensor) -> Tensor:
    """What a user writes without bnext. It multiplies by the mask, which is cheapest."""
    if not layer.training:
        return layer(x)
    axes = [0, *range(2, x.dim())]
    shape = (-1, *[1] * (x.dim() - 2))
    values, count = x.to(layer.weight.dtype), valid.sum()
    mean = (values * valid).sum(axes) / count
    centred = (values - mean.view(shape)) * valid
    variance = centred.square().sum(axes) / count
    with torch.no_grad():
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance * count / (count - 1), layer.momentum)
    scale = layer.weight * (variance + layer.eps).rsqrt()
    return torch.addcmul(layer.bias.view(shape), centred, scale.view(shape)).to(x.dtype)


def stock_activation(workload: Workload) -> Callable[[Tensor], Tensor]:
    name = workload.activation
    if name is None:
        return lambda z: z
    if name in ("sigmoid", "tanh"):
        return getattr(torch, name + "_")
    function = getattr(F, name)
    if name in IN_PLACE_WITH_GRAD or (workload.mode == "eval" and name != "gelu"):
        return lambda z: function(z, inplace=True)
    return function


class Peer:
    """Forward and backward are apart, so that a timer can put other work between them."""

    parameters: list[Tensor]

    def __init__(self, workload: Workload, device: str) -> None:
        self.workload = workload

    def forward(self, inputs: Inputs) -> Tensor:
        raise NotImplementedError

    def backward(self, inputs: Inputs, y: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def step(self, inputs: Inputs) -> None:
        y = self.forward(inputs)
        if inputs.grad is not None:
            self.backward(inputs, y)


class LayerPeer(Peer):
    package: Any

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        self.layer = make_layer(self.package, workload, device)
        self.parameters = list(self.layer.parameters())
        self.activation = workload.activation

    def backward(self, inputs: Inputs, y: Tensor) -> tuple[Tensor, ...]:
        leaves = [inputs.x] if inputs.residual is None else [inputs.x, inputs.residual]
        return torch.autograd.grad(y, leaves + self.parameters, inputs.grad)


class Bnext(LayerPeer):
    package = bnext

    def forward(self, inputs: Inputs) -> Tensor:
        if self.activation is inputs.residual is inputs.mask is None:
            return self.layer(inputs.x)
        return self.layer(
            inputs.x, activation=self.activation, residual=inputs.residual, mask=inputs.mask
        )


class Stock(LayerPeer):
    package = nn

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        self.activate = stock_activation(workload)

    def pre_activation(self, inputs: Inputs) -> Tensor:
        if inputs.mask is None:
            z = self.layer(inputs.x)
        else:
            z = masked_in_torch_ops(self.layer, inputs.x, inputs.mask.unsqueeze(1))
        return z if inputs.residual is None else z.add_(inputs.residual)

    def forward(self, inputs: Inputs) -> Tensor:
        y = self.pre_activation(inputs)
        if self.activation:
            y = self.activate(y)
        return y if inputs.mask is None else y * inputs.mask.unsqueeze(1)
