"""A batch norm and its activation as one module, for places that pass no arguments."""

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ._torch.modules import has_hooks
from .activations import (
    Activation,
    add_residual,
    as_module,
    describe,
    stands_for_module,
    zero_masked,
)
from .instances import InstanceNorm2d
from .modules import BatchNorm2d, SyncBatchNorm
from .pools import describe_pool, run_pooled

_FUSING_FORWARDS = (BatchNorm2d.forward, SyncBatchNorm.forward, InstanceNorm2d.forward)


class BatchNormAct(nn.Module):
    """`act(bn(x) + residual)`, in one kernel when `bn` is a bnext layer and `act` can be fused.

    Otherwise the two run one after the other. So a tool may replace either child or hook it, and
    `act` may be any module, or the name of one of bnext's activations.
    """

    __jit_unused_properties__ = ["weight", "bias"]  # noqa: RUF012

    def __init__(self, bn: nn.Module, act: Activation) -> None:
        super().__init__()
        if not isinstance(bn, nn.Module):
            raise TypeError(f"bn is {bn!r}, expected a layer such as bnext.BatchNorm2d(64)")
        if not isinstance(act, nn.Module | str | None):
            raise TypeError(f"act is {act!r}, expected a module or a name, such as nn.ReLU()")
        self.bn = bn
        self.act = as_module(act)

    # Initialisers set these on any module whose class has "BatchNorm" in its name.

    @property
    def weight(self) -> Tensor | None:
        return getattr(self.bn, "weight", None)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.bn, "bias", None)

    def forward(
        self, input: Tensor, residual: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        if not torch.jit.is_scripting():
            return self._eager_forward(input, residual, mask)
        if hasattr(self.bn, "_scripted_forward"):
            y = self.bn(input, mask=mask)
        else:
            assert mask is None, "bn is not a bnext layer, so it takes no mask"
            y = self.bn(input)
        return zero_masked(self.act(add_residual(y, residual, mask)), mask)

    def _eager_forward(self, x: Tensor, residual: Tensor | None, mask: Tensor | None) -> Tensor:
        bn, act = self._modules["bn"], self._modules["act"]
        assert bn is not None and act is not None
        fuses = type(bn).forward in _FUSING_FORWARDS and "forward" not in bn.__dict__
        if isinstance(x, Proxy):
            # Both children stay nodes, for feature extraction. The options may be None later on.
            y = bn(x, mask=mask) if fuses and mask is not None else bn(x)
            if residual is not None:
                y = x.tracer.create_proxy("call_function", add_residual, (y, residual, mask), {})
            if mask is None:
                return act(y)
            return x.tracer.create_proxy("call_function", zero_masked, (act(y), mask), {})
        activation = describe(act) if fuses else None
        if (
            activation is not None
            and stands_for_module(activation, x)
            and not has_hooks(bn, pre_hooks=False)
            and not has_hooks(act)
        ):
            return bn(x, activation=activation, residual=residual, mask=mask)
        y = bn(x) if mask is None else bn(x, mask=mask)
        return zero_masked(act(add_residual(y, residual, mask)), mask)


class BatchNormActPool(BatchNormAct):
    """`pool(act(bn(x)))`, without the full-size output where the kernels have that pool."""

    def __init__(self, bn: nn.Module, act: Activation, pool: nn.Module) -> None:
        super().__init__(bn, act)
        if not isinstance(pool, nn.Module):
            raise TypeError(f"pool is {pool!r}, expected a module, such as nn.MaxPool2d(2)")
        self.pool = pool

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if not torch.jit.is_scripting():
            return self._pooled_forward(input)
        return self.pool(self.act(self.bn(input)))

    def _pooled_forward(self, x: Tensor) -> Tensor:
        bn, act, pool = self.bn, self.act, self.pool
        if type(x) is Tensor and type(bn).forward is BatchNorm2d.forward:
            activation, window = describe(act), describe_pool(pool)
            watched = "forward" in bn.__dict__ or has_hooks(bn) or has_hooks(act) or has_hooks(pool)
            if activation and window and not watched and stands_for_module(activation, x):
                return run_pooled(bn, x, activation, window)
        return pool(self._eager_forward(x, None, None))
