"""`fold`: an inference copy in which batch norms have become part of the preceding weights."""

import copy
import warnings
from collections import OrderedDict
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .._torch.trees import map_tensors
from ..activations import add_and_activate
from .binding import unbound
from .conversion import require_module
from .copying import independent_copy, off_limits
from .dataflow import Dataflow
from .eager import uncompiled
from .frozen import form_of
from .trial import Fold, sound_folds, values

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
        return add_and_activate(input, activation, residual, mask)


def fold(model: Model, *example_inputs: Any, **example_kwargs: Any) -> Model:
    """A copy of the model, in eval mode, with batch norms folded into the layers before them.

    `model(*example_inputs, **example_kwargs)` shows how values flow. A batch norm is folded into a
    convolution or a linear layer if, in that run, each one's only partner is the other, and nothing
    else uses their parameters or the value between them. The example should take the paths that
    inference will.

    A fold that changes the output on the example is left out, with a warning.

    Raises:
        RuntimeError: if the output differs from run to run, so that no fold can be checked.
        ValueError: if a copy of the model would still call the original's layers.
    """
    require_module(model)
    if not example_inputs and not example_kwargs:
        raise TypeError("fold needs an example to run the model on: fold(model, x)")
    folded = independent_copy(model)
    names = {module: name for name, module in folded.named_modules()}

    def run() -> Any:
        return _run(folded, example_inputs, example_kwargs)

    def results(output: Any) -> list[Any]:
        # A model that returns nothing leaves its results in attributes.
        attributes = (each for module in names for each in vars(module).values())
        return values(output) or values([each for each in attributes if isinstance(each, Tensor)])

    def rerun() -> list[Any]:
        folded.eval()  # the model's own train() may use the layers too
        return results(run())

    # Fusing rounds differently, and a trial's hooks would switch it off in some runs only.
    with off_limits(model), unbound(folded):
        folded.eval()
        with Dataflow(folded) as flow:
            output = run()
        folds = [
            Fold(source, layer, absorbing, _remainder(layer, layer in flow.called_with_extras))
            for source, layer in flow.exclusive_pairs()
            if (absorbing := _absorbing(source, layer)) is not None
        ]
        sound = set(sound_folds(folds, rerun, results(output)))
        for each in sound:
            each.toggle()
    if refused := [names.get(each.layer, "a layer") for each in folds if each not in sound]:
        warnings.warn(
            f"{', '.join(refused)}: not folded, because that could change the output. The model "
            "may use these layers in more ways than calling them.",
            stacklevel=2,
        )
    return folded


def _run(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Every run draws the same random numbers. Inputs, generators and statistics are left alone."""
    args, kwargs = map_tensors(Tensor.clone, (args, kwargs))
    devices = {tensor.device for tensor in model.parameters() if tensor.is_cuda}
    statistics = {
        buffer: buffer.clone()
        for layer in model.modules()
        if isinstance(layer, _BatchNorm) and layer.training  # the model's eval() leaves it so
        for buffer in layer.buffers(recurse=False)
    }
    with torch.no_grad(), torch.random.fork_rng(devices, device_type="cuda"), uncompiled():
        try:
            return model(*args, **kwargs)
        finally:
            for buffer, before in statistics.items():
                buffer.copy_(before)


@torch.no_grad()
def _absorbing(source: Any, layer: Any) -> nn.Module | None:
    """A module like `source` that also does the layer's work, if its dtype can hold the weights."""

    def exact(tensor: Tensor | None, default: float = 0.0) -> Tensor:
        return (torch.tensor(default) if tensor is None else tensor.cpu()).double()

    eps = form.eps_of(layer) if (form := form_of(layer)) else layer.eps
    scale = exact(layer.weight, 1.0) / (exact(layer.running_var) + eps).sqrt()
    bias = (exact(source.bias) - exact(layer.running_mean)) * scale + exact(layer.bias)
    weight = exact(source.weight)
    if getattr(source, "transposed", False):  # the weight is (in, out / groups, ...)
        scale = scale.view(source.groups, -1).repeat_interleave(len(weight) // source.groups, 0)
    scale = scale.view(scale.shape + (1,) * (weight.dim() - scale.dim()))

    weight = torch.empty_like(source.weight).copy_(weight * scale)
    bias = bias.to(weight)
    if not (weight.isfinite().all() and bias.isfinite().all()):
        return None
    absorbing = copy.copy(source)
    absorbing._parameters = dict(source._parameters)
    absorbing.weight = nn.Parameter(weight, source.weight.requires_grad)
    absorbing.bias = nn.Parameter(bias, source.weight.requires_grad)
    return absorbing


def _remainder(layer: Any, takes_extras: bool) -> nn.Module:
    remainder: nn.Module = Folded() if takes_extras else nn.Identity()
    if hasattr(layer, "drop") and hasattr(layer, "act"):  # timm's layer
        remainder = nn.Sequential(OrderedDict(drop=layer.drop, act=layer.act))
    remainder.training = False
    return remainder
