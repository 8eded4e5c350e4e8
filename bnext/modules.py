"""The batch-norm layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.jit import is_scripting
from torch.nn.modules.batchnorm import _BatchNorm

from ._torch import compiler, state
from ._torch.modules import LeafUnderFx
from .activations import Activation, adding_last, portable, resolve
from .call import IDENTITY, Call, EagerFusion, Fusion, new, values_per_channel
from .dispatch import run
from .routes import standard
from .sync import Gather, PollingGather, count_ranks

SAVES_MEMORY = "_bnext_saves_memory"
"""The attribute that `convert(save_memory=True)` gives a layer."""

observers: list[Callable[[Any, Tensor, Fusion | EagerFusion, Tensor | None], None]] = []
"""Each is told of every layer that runs, with its input, activation and residual."""


def run_layer(
    layer: _BatchNorm,
    x: Tensor,
    activation: Activation = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    gather: Gather | None = None,
    run: Callable[[Call], Tensor] = run,
) -> Tensor:
    """The forward pass of any batch-norm layer, stock or not, on bnext's kernels."""
    layer._check_input_dim(x)
    try:
        # Attribute lookups on a module would cost more than the kernel does on a small input.
        parameters, buffers = layer._parameters, layer._buffers
        weight, bias = parameters["weight"], parameters["bias"]
        mean, variance = buffers["running_mean"], buffers["running_var"]
        counter = buffers["num_batches_tracked"]
    except KeyError:  # pruned, parametrized or replicated
        weight, bias = layer.weight, layer.bias
        mean, variance, counter = layer.running_mean, layer.running_var, layer.num_batches_tracked
    momentum = layer.momentum
    batch_stats = layer.training
    if not batch_stats:
        batch_stats, counter = mean is None and variance is None, None
    elif not layer.track_running_stats:
        mean = variance = counter = None
    elif counter is None and momentum is None:
        momentum = 0.0
    fusion = IDENTITY if activation is None else resolve(activation)
    for observe in observers:
        observe(layer, x, fusion, residual)
    compiling = is_dynamo_compiling()
    # Dynamo lists a dictionary's keys, and a converted layer hides this one from listings.
    saves_memory = hasattr(layer, SAVES_MEMORY) if compiling else SAVES_MEMORY in layer.__dict__
    fields = (
        x, weight, bias, residual, mask, mean, variance, counter,
        batch_stats, momentum, layer.eps, saves_memory, fusion, gather,
    )  # fmt: skip
    return run(Call(*fields) if compiling else new(Call, fields))


def run_synchronised(
    layer: _BatchNorm,
    group: Any,
    x: Tensor,
    activation: Activation = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`run_layer`, with training statistics over all the ranks of `group`."""
    ranks = count_ranks(group) if layer.training else 1
    if ranks == 1:
        return run_layer(layer, x, activation, residual, mask)
    if is_dynamo_compiling():
        # A compiler may reorder a graph, and differently on each rank.
        return _exchange_uncompiled(layer, group, ranks, x, activation, residual, mask)
    return _exchange(layer, group, ranks, x, activation, residual, mask)


def _exchange(
    layer: _BatchNorm,
    group: Any,
    ranks: int,
    x: Tensor,
    activation: Activation,
    residual: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    layer._check_input_dim(x)
    recorded = torch.is_grad_enabled()
    needs_backward = recorded and (
        x.requires_grad
        or any(
            each is not None and each.requires_grad
            for each in (
                layer.weight,
                layer.bias,
                residual,
                getattr(resolve(activation), "slope", None),
            )
        )
    )
    gather = PollingGather(group, ranks, needs_backward) if x.is_cpu else Gather(group, ranks)
    if needs_backward or not recorded or not x.is_floating_point() or state.is_transformed():
        return run_layer(layer, x, activation, residual, mask, gather)
    # This rank needs no gradient, but another may, and would wait for this one in backward.
    y = run_layer(layer, x.detach().requires_grad_(), activation, residual, mask, gather)
    if isinstance(gather, PollingGather) and gather.nobody_needs_backward():
        return y.detach()
    return y


_exchange_uncompiled = compiler.uncompiled(_exchange)


class LayerBase(LeafUnderFx):
    """What bnext's batch-norm and instance-norm layers share."""

    def reset_parameters(self: Any) -> None:
        self.reset_running_stats()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _call_as_leaf(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("input")
        if not isinstance(x, Proxy):
            return self._call_as_usual(*args, **kwargs)
        args = tuple(portable(each) for each in args)
        kwargs = {name: portable(each) for name, each in kwargs.items()}
        tracer: Any = x.tracer
        return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)


class _Layer(_BatchNorm, LayerBase):
    """What bnext's batch-norm layers share."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:  # torch 2.11 lacks the argument
            self.register_parameter("bias", None)

    reset_parameters = LayerBase.reset_parameters

    def forward(
        self,
        input: Tensor,
        activation: Activation = None,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        add_last: bool = False,
    ) -> Tensor:
        """`activation(bn(input) + residual)`. `bnext.batch_norm` describes the arguments."""
        if is_scripting():
            return self._scripted_forward(input, activation, residual, mask, add_last)  # type: ignore[arg-type]
        if add_last:
            activation = adding_last(activation)
        return run_layer(self, input, activation, residual, mask)

    def _scripted_forward(
        self,
        x: Tensor,
        activation: str | None,
        residual: Tensor | None,
        mask: Tensor | None,
        add_last: bool,
    ) -> Tensor:
        tracks = not self.training or self.track_running_stats
        mean = self.running_mean if tracks else None
        variance = self.running_var if tracks else None
        momentum, counter = self.momentum, self.num_batches_tracked
        share = 0.0 if momentum is None else momentum
        counts = False
        if self.training:
            self._check_input_dim(x)
            counts = tracks and (values_per_channel(x) if mask is None else int(mask.sum())) > 1
        if counts and counter is not None and momentum is None:
            share = 1 / (float(counter) + 1)
        y = standard.scripted(
            x, mean, variance, self.weight, self.bias, self.training or mean is None,
            share, self.eps, activation, residual, mask, add_last,
        )  # fmt: skip
        if counts and counter is not None:
            counter.add_(1)
        self._check_input_dim(y)  # a second use of x would keep freezing from folding the layer
        return y


class BatchNorm1d(_Layer, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on fused kernels: `bn(x, activation=..., residual=..., mask=...)`."""


class BatchNorm2d(_Layer, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on fused kernels: `bn(x, activation=..., residual=..., mask=...)`."""


class BatchNorm3d(_Layer, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on fused kernels: `bn(x, activation=..., residual=..., mask=...)`."""


class Synchronised(_Layer):
    """What all of bnext's synchronised layers share. It takes inputs of any rank.

    DistributedDataParallel refuses subclasses of `torch.nn.SyncBatchNorm` on the CPU, so this is
    not one.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def forward(
        self,
        input: Tensor,
        activation: Activation = None,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        add_last: bool = False,
    ) -> Tensor:
        if is_scripting():
            if self.training:
                raise RuntimeError("a scripted SyncBatchNorm cannot synchronise: call eval() first")
            return self._scripted_forward(input, activation, residual, mask, add_last)  # type: ignore[arg-type]
        if add_last:
            activation = adding_last(activation)
        return run_synchronised(self, self.process_group, input, activation, residual, mask)


class SyncBatchNorm(Synchronised, nn.BatchNorm2d):
    """Batch norm of any rank whose training statistics span the ranks of `process_group`.

    Freezers look for `torch.nn.SyncBatchNorm` or for `BatchNorm2d`, so it is the latter.
    """
