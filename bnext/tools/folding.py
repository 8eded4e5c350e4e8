"""`fold`: an inference copy in which batch norms have become part of the preceding weights."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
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

    A fold that changes the output on the example is left out, with a warning.

    Raises:
        RuntimeError: if the output differs from run to run, so that no fold can be checked.
    """
    require_module(model)
    if not example_inputs:
        raise TypeError("fold needs an example to run the model on: fold(model, x)")
    folded = _copy(model)
    folded.eval()  # a model's own train() may return nothing

    with Dataflow(folded) as flow:
        expected = _run(folded, example_inputs)
    names = {module: name for name, module in folded.named_modules()}
    folds = [
        _Fold(source, layer, parameters, _remainder(layer, layer in flow.called_with_extras))
        for source, layer in flow.exclusive_pairs()
        if (parameters := _absorbing_parameters(source, layer))
    ]

    def check() -> None:
        folded.eval()
        _check(_run(folded, example_inputs), expected, flow.epsilon)

    if _attempt(folded, folds, check):
        return folded
    check()
    if failed := _attempt_in_halves(folded, folds, check):
        warnings.warn(
            f"{', '.join(names[each.layer] for each in failed)}: not folded, because that would "
            "change the output. The model may use these layers in more ways than calling them.",
            stacklevel=2,
        )
    return folded


class _Fold(NamedTuple):
    source: nn.Module
    layer: nn.Module
    parameters: dict[str, nn.Parameter]
    remainder: nn.Module


class _DetachingCopies(TorchFunctionMode):
    """deepcopy refuses a computed tensor, such as a pruned weight or a stored activation."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def _copy(model: Model) -> Model:
    # A process group cannot be copied.
    groups = (getattr(module, "process_group", None) for module in model.modules())
    with _DetachingCopies():
        return copy.deepcopy(model, {id(group): group for group in groups})


def _attempt(model: nn.Module, folds: list[_Fold], check: Callable[[], None]) -> bool:
    """Make all of the folds if the model then passes the check, and otherwise none."""
    remainders = {each.layer: each.remainder.eval() for each in folds}
    changes: list[tuple[nn.Module, str, Any]] = [
        (parent, name, remainders[child])
        for parent in model.modules()
        for name, child in parent._modules.items()
        if child in remainders
    ]
    changes += [(each.source, *item) for each in folds for item in each.parameters.items()]
    with contextlib.ExitStack() as undo:
        for module, name, value in changes:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        try:
            check()
        except Exception:  # the model's own code may miss a layer's attribute in any way
            return False
        undo.pop_all()
    return True


def _attempt_in_halves(
    model: nn.Module, folds: list[_Fold], check: Callable[[], None]
) -> list[_Fold]:
    """Of folds that fail together, make those that can be made. Return the others."""
    if len(folds) < 2:
        return folds
    failed = []
    for half in folds[: len(folds) // 2], folds[len(folds) // 2 :]:
        if not _attempt(model, half, check):
            failed += _attempt_in_halves(model, half, check)
    return failed


def _run(model: nn.Module, inputs: tuple[Any, ...]) -> Any:
    """Every run draws the same random numbers, and leaves the inputs and the generators alone."""
    inputs = tree_map_only(Tensor, Tensor.clone, inputs)
    devices = {tensor.device for tensor in model.parameters() if tensor.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(devices, device_type="cuda"), uncompiled():
        return model(*inputs)


@torch.no_grad()
def _absorbing_parameters(source: Any, layer: Any) -> dict[str, nn.Parameter] | None:
    """Parameters for `source` that also do the layer's work, if its dtype can hold them."""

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
        return None
    trainable = source.weight.requires_grad
    return {"weight": nn.Parameter(weight, trainable), "bias": nn.Parameter(bias, trainable)}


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
            f"on a second run, output {index} of the model {problem}, so fold cannot check its "
            "work. The model may keep state between calls. The original is unchanged."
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
