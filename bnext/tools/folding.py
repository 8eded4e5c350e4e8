"""`fold`: an inference copy in which batch norms have become part of the preceding weights."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..activations import activate, default_parameter, resolve
from ..containers import add_residual
from ..formula import zero_masked
from .classes import class_of, is_timm_layer, stock_class
from .conversion import require_module
from .dataflow import Dataflow
from .eager import uncompiled

Model = TypeVar("Model", bound=nn.Module)


class Folded(nn.Module):
    """What remains of a bnext layer that is called with an activation, a residual or a mask."""

    def forward(
        self,
        input: Tensor,
        activation: str | None = None,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        y = add_residual(input, residual)
        if not torch.jit.is_scripting():
            y = activate(y, *resolve(activation))
        elif activation is not None:
            y = activate(y, activation, default_parameter(activation))
        return zero_masked(y, mask)


def fold(model: Model, *example_inputs: Any) -> Model:
    """A copy of the model, in eval mode, with batch norms folded into the layers before them.

    `model(*example_inputs)` shows how values flow. A batch norm is folded into a convolution or a
    linear layer if, in that run, each one's only partner is the other, and nothing else uses their
    parameters or the value between them. The example should take the paths that inference will.

    Raises:
        RuntimeError: if the copy's output on the example differs from the model's.
    """
    require_module(model)
    if not example_inputs:
        raise TypeError("fold needs an example to run the model on: fold(model, x)")
    # A process group cannot be copied.
    groups = (getattr(module, "process_group", None) for module in model.modules())
    folded = copy.deepcopy(model, {id(group): group for group in groups}).eval()

    with Dataflow(folded) as flow:
        expected = _run(folded, example_inputs)
    replacements = {}
    for source, layer in flow.exclusive_pairs():
        if _absorb(source, layer):
            replacements[layer] = _remainder(layer, layer in flow.called_with_extras).eval()
    for parent in list(folded.modules()):
        for name, child in list(parent._modules.items()):
            if child in replacements:
                parent.register_module(name, replacements[child])
    _check(_run(folded, example_inputs), expected, flow.epsilon)
    return folded


def _run(model: nn.Module, inputs: tuple[Any, ...]) -> Any:
    """Every run draws the same random numbers, and leaves the inputs and the generators alone."""
    inputs = tree_map_only(Tensor, Tensor.clone, inputs)
    devices = {tensor.device for tensor in model.parameters() if tensor.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(devices, device_type="cuda"), uncompiled():
        return model(*inputs)


@torch.no_grad()
def _absorb(source: Any, layer: Any) -> bool:
    """Give `source` the parameters that also do the layer's work, if its dtype can hold them."""

    def exact(tensor: Tensor | None, default: float = 0.0) -> Tensor:
        return (torch.tensor(default) if tensor is None else tensor.cpu()).double()

    scale = exact(layer.weight, 1.0) / (exact(layer.running_var) + layer.eps).sqrt()
    bias = (exact(source.bias) - exact(layer.running_mean)) * scale + exact(layer.bias)
    weight = exact(source.weight)
    if getattr(source, "transposed", False):  # the weight is (in, out / groups, ...)
        scale = scale.view(source.groups, -1).repeat_interleave(len(weight) // source.groups, 0)
    scale = scale.view(scale.shape + (1,) * (weight.dim() - scale.dim()))

    weight = torch.empty_like(source.weight).copy_(weight * scale)
    bias = bias.to(weight)
    if not (weight.isfinite().all() and bias.isfinite().all()):
        return False
    trainable = source.weight.requires_grad
    source.weight, source.bias = nn.Parameter(weight, trainable), nn.Parameter(bias, trainable)
    return True


def _remainder(layer: Any, takes_extras: bool) -> nn.Module:
    if is_timm_layer(stock_class(class_of(layer))):
        remainder = nn.Sequential()
        remainder.drop, remainder.act = layer.drop, layer.act
        return remainder
    return Folded() if takes_extras else nn.Identity()


def _check(actual: Any, expected: Any, epsilon: float) -> None:
    # Rounding grows with a network's depth, while a wrong fold is off by about the values' size.
    tolerance = epsilon ** (1 / 3)
    for index, (got, want) in enumerate(zip(_tensors(actual), _tensors(expected), strict=True)):
        if got.shape != want.shape:
            problem = f"has shape {tuple(got.shape)} instead of {tuple(want.shape)}"
        else:
            got, want = got.cpu() * 1.0, want.cpu() * 1.0
            size = want.abs().nan_to_num(0.0, 0.0).max().item() if want.numel() else 0.0
            if got.allclose(want, 0.0, tolerance * max(size, epsilon), equal_nan=True):
                continue
            problem = f"is off by {(got - want).abs().max():.3g} on values of up to {size:.3g}"
        raise RuntimeError(
            f"output {index} of the folded model {problem}. The model may keep state between "
            "calls, or use a layer in a way that fold cannot see. The original is unchanged."
        )


def _tensors(output: Any) -> list[Tensor]:
    """The tensors in nested containers, and in plain objects such as dataclasses."""
    found = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif hasattr(leaf, "__dict__"):
            found += [each for each in tree_leaves(vars(leaf)) if isinstance(each, Tensor)]
    return found
