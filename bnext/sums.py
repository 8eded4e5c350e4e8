"""Sums of normalised branches: each branch's statistics, and then one map over them all."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from . import _native, dispatch
from ._torch.modules import is_called_plainly
from .activations import Activation, portable, resolve
from .call import IDENTITY, Call, Fusion
from .checks import check_fusion, checked
from .modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, Synchronised, run_layer
from .routes import extras


class Sum:
    """Branches whose statistics have been taken, plus a tensor. Either part may be absent.

    They all have one shape, dtype and device. Whoever holds a Sum sees to it that nothing edits
    their elements until it has been used.
    """

    def __init__(self, branches: tuple[extras.Branch, ...], rest: Any, is_private: bool) -> None:
        self.branches, self.rest = branches, rest
        self.is_private = is_private
        """Whether nobody else holds `rest`."""
        self.records = torch.is_grad_enabled()

    @staticmethod
    def of(term: "Sum | Tensor") -> "Sum":
        return term if isinstance(term, Sum) else Sum((), term, False)

    @property
    def like(self) -> Tensor:
        """A tensor with the sum's shape, dtype and memory layout."""
        return self.branches[0].call.x if self.branches else self.rest

    def plus(self, other: "Sum") -> "Sum":
        branches = self.branches + other.branches
        if self.rest is not None and other.rest is not None:
            return Sum(branches, self.rest + other.rest, True)
        rest = other.rest if self.rest is None else self.rest
        return Sum(branches, rest, self.is_private and other.is_private)

    def evaluate(self) -> Tensor:
        """The sum as a tensor, and the same one every time."""
        if self.branches:
            with torch.set_grad_enabled(self.records):
                self.rest = extras.run_sum(self.branches, self.rest, IDENTITY)
            self.branches = ()
        self.is_private = False
        return self.rest


def defer(layer: Any, x: Tensor) -> Sum:
    """`layer(x)`. Its buffers are updated now, but its output is written only if it has to be."""
    return run_layer(layer, x, run=_take_statistics)  # type: ignore[arg-type, return-value]


def add_to(total: Sum, layer: Any, x: Tensor, activation: Activation) -> Tensor:
    """`activation(layer(x) + total)`."""
    return run_layer(layer, x, activation, total, run=_run_with_sum)  # type: ignore[arg-type]


def _can_fuse(call: Call) -> bool:
    return dispatch.is_eager(call) and call.x.numel() > 0


def _take_statistics(call: Call) -> Sum:
    if _can_fuse(call):
        try:
            return Sum((extras.Branch(call, _native.kernels.statistics(call)),), None, True)
        except (_native.Refused, _native.Unavailable):
            pass  # the usual route serves the call, or says what is wrong with it
    return Sum((), dispatch.run(call), True)


def _run_with_sum(call: Call) -> Tensor:
    total: Any = call.residual
    call, fusion = call._replace(residual=total.rest), call.fusion
    if (
        total.branches
        and total.records == torch.is_grad_enabled()
        and type(fusion) is Fusion
        and fusion.activation in ("identity", "relu", "relu6")  # the rest need z again in backward
        and _can_fuse(call)
    ):
        try:
            return extras.run_sum((extras.Branch(call, None), *total.branches), total.rest, fusion)
        except _native.Refused:
            pass
    return dispatch.run(call._replace(residual=total.evaluate()))


def sum_branches(
    branches: Iterable[tuple[nn.Module, Tensor]],
    activation: Activation = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`activation(bn1(x1) + bn2(x2) + ... + residual)`, given the pairs (bn1, x1), (bn2, x2), ...

    The layers are bnext's batch norms, and the inputs have one shape, dtype and device.
    `bnext.batch_norm` describes the other arguments.
    """
    pairs = list(branches)
    _check_layers(pairs)
    *earlier, (last, x) = pairs
    if isinstance(x, torch.fx.Proxy):
        activation = portable(activation)
    else:
        _check_inputs(pairs, activation, residual, mask)
        if (
            mask is None
            and dispatch.is_eager(Call(x, residual=residual))
            and (residual is None or (residual.shape, residual.dtype) == (x.shape, x.dtype))
            and all(_is_ordinary(*pair) for pair in pairs)
        ):
            total = Sum((), residual, residual is None)
            for pair in earlier:
                total = total.plus(defer(*pair))
            return add_to(total, last, x, activation)
    for layer, own in earlier:
        residual = layer(own, residual=residual, mask=mask)
    return last(x, activation=activation, residual=residual, mask=mask)


def _is_ordinary(layer: nn.Module, x: Tensor) -> bool:
    is_ours = type(layer).forward is BatchNorm2d.forward and "forward" not in layer.__dict__
    return is_ours and is_called_plainly(layer) and type(x) is Tensor


def _check_layers(pairs: list[Any]) -> None:
    if not pairs:
        raise ValueError("branches is empty, expected at least one (layer, input) pair")
    for index, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"branch {index} is a {type(pair).__name__}, expected (layer, input)")
        if not isinstance(pair[0], BatchNorm1d | BatchNorm2d | BatchNorm3d | Synchronised):
            raise TypeError(
                f"the layer of branch {index} is a {type(pair[0]).__name__}, "
                "expected one of bnext's batch norms, such as bnext.BatchNorm2d"
            )


def _check_inputs(pairs: list[Any], activation: Activation, residual: Any, mask: Any) -> None:
    """Before any layer runs, so that a refused call changes no buffer."""
    fusion, first = resolve(activation), pairs[0][1]
    if torch.jit.is_tracing():  # sizes are tensors then, and comparing them would warn
        return
    for index, (layer, x) in enumerate(pairs):
        if not isinstance(x, Tensor):
            raise TypeError(f"the input of branch {index} is a {type(x).__name__}, not a tensor")
        if (x.shape, x.dtype, x.device) != (first.shape, first.dtype, first.device):
            found, expected = (f"{list(t.shape)}, {t.dtype}, {t.device}" for t in (x, first))
            raise RuntimeError(f"the input of branch {index} is {found}, expected {expected}")
        layer._check_input_dim(x)
        if x.size(1) != layer.num_features:
            raise RuntimeError(
                f"the layer of branch {index} has {layer.num_features} features, "
                f"expected its input's {x.size(1)}"
            )
        if index and not isinstance(layer, Synchronised):  # the first one checks itself in time
            tensors = layer.weight, layer.bias, None, mask, layer.running_mean, layer.running_var
            batch_stats = layer.training or layer.running_mean is None
            checked(Call(x, *tensors, None, batch_stats, 0.0, layer.eps))
    check_fusion(Call(first, residual=residual, fusion=fusion))
