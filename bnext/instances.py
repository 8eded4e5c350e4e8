"""The instance-norm layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting
from torch.nn.modules.instancenorm import _InstanceNorm

from . import _native, dispatch
from ._torch import state
from .activations import Activation, add_and_activate, resolve
from .call import IDENTITY, PLAIN, Call, EagerFusion, residual_fuses
from .checks import check_mask, check_residual
from .functional import batch_norm
from .modules import SAVES_MEMORY, LayerBase, observers
from .routes import instances

_STOCK_FORWARD = _InstanceNorm.forward


def run_instance_layer(
    layer: _InstanceNorm,
    x: Tensor,
    activation: Activation = None,
    residual: Tensor | None = None,
) -> Tensor:
    """The forward pass of any instance-norm layer, stock or not.

    What the kernels do not take runs as in stock, which also has the errors and warnings for it.
    """
    fusion = IDENTITY if activation is None else resolve(activation)
    if residual is not None:
        check_residual(residual, x)
    traced = is_dynamo_compiling() or (state.is_observed() and not state.is_transformed())
    if not traced and type(x) in PLAIN:
        layer._check_input_dim(x)
        batched = x.dim() != layer._get_no_batch_dim()
        call = _call(layer, x if batched else x.unsqueeze(0), residual, fusion)
        slope = getattr(fusion, "slope", None)
        # PReLU takes axis 1 for the channels, even without a batch axis.
        fits = slope is None or slope.shape in ((), (1,), x.shape[1:2] if batched else ())
        if fits and call.x.shape[1] == layer.num_features and (y := _run(call)) is not None:
            for observe in observers:
                observe(layer, x, fusion, residual)
            return y if batched else y.squeeze(0)
    return add_and_activate(_STOCK_FORWARD(layer, x), fusion, residual, None)


def _call(layer: _InstanceNorm, x: Tensor, residual: Tensor | None, fusion: Any) -> Call:
    try:
        # Attribute lookups on a module would cost more than the kernel does on a small input.
        weight, bias = layer._parameters["weight"], layer._parameters["bias"]
        mean, variance = layer._buffers["running_mean"], layer._buffers["running_var"]
    except KeyError:  # pruned, parametrized or replicated
        weight, bias = layer.weight, layer.bias
        mean, variance = layer.running_mean, layer.running_var
    if residual is not None and residual.shape == x.shape[1:]:
        residual = residual.expand_as(x)
    return Call(
        x,
        weight,
        bias,
        residual,
        running_mean=mean,
        running_var=variance,
        batch_stats=layer.training or not layer.track_running_stats,
        momentum=layer.momentum or 0.0,
        eps=layer.eps,
        save_memory=SAVES_MEMORY in layer.__dict__,
        fusion=fusion,
    )


def _run(call: Call) -> Tensor | None:
    """None, with nothing changed, if the call is one for stock's operator."""
    x, residual = call.x, call.residual
    if not dispatch.suits_kernels(call):
        return None
    if x.numel() == 0:  # stock would raise, or make the running statistics NaN
        return dispatch.run(call)
    has_slope = type(call.fusion) is EagerFusion and call.batch_stats
    if not residual_fuses(call) or (has_slope and call.running_mean is not None):
        z = _run(call._replace(residual=None, fusion=IDENTITY))
        return z if z is None else add_and_activate(z, call.fusion, residual, None)
    if state.is_observed():
        return _transformed(call)
    try:
        # Stock's output is contiguous, whatever its input is.
        if not (x.is_contiguous() and (residual is None or residual.is_contiguous())):
            residual = residual if residual is None else instances.contiguous(residual)
            call = call._replace(x=instances.contiguous(x), residual=residual)
        if has_slope:
            flat = instances.flatten(call)._replace(save_memory=call.save_memory)
            return dispatch.run(flat).view(x.shape)
        return instances.run(call) if call.batch_stats else dispatch.run(call)
    except _native.Unavailable as reason:
        _native.give_up(x.device, reason)
    except _native.Refused:
        pass
    return None


def _transformed(call: Call) -> Tensor | None:
    """Stock's operator is silently wrong under some nests of transforms."""
    x, residual = call.x.contiguous(), call.residual
    if not call.batch_stats:
        return dispatch.run(call._replace(x=x))
    if call.running_mean is not None or x.shape[2:].numel() == 1 or not call.eps > 0:
        return None
    call = call._replace(x=x, residual=residual if residual is None else residual.contiguous())
    return dispatch.run(instances.flatten(call)).view(x.shape)


class _Layer(_InstanceNorm, LayerBase):
    """What bnext's instance-norm layers share."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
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
    ) -> Tensor:
        """`activation(norm(input) + residual)`. `bnext.batch_norm` describes the arguments."""
        if is_scripting():
            return self._scripted_forward(input, activation, residual, mask)  # type: ignore[arg-type]
        if mask is None:
            return run_instance_layer(self, input, activation, residual)
        if residual is not None:
            check_residual(residual, input)
        return self._scripted_forward(input, resolve(activation), residual, mask)  # type: ignore[arg-type]

    def _scripted_forward(
        self, x: Tensor, activation: str | None, residual: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        """Unfused, in the Python that TorchScript compiles."""
        self._check_input_dim(x)
        batched = x.dim() != self._get_no_batch_dim()
        if mask is None:
            z = self._apply_instance_norm(x) if batched else self._handle_no_batch_input(x)
            return add_and_activate(z, activation, residual, None)
        if not batched:
            x, mask = x.unsqueeze(0), mask.unsqueeze(0)
        y = add_and_activate(self._masked(x, mask).contiguous(), activation, residual, mask)
        return y if batched else y.squeeze(0)

    def _masked(self, x: Tensor, mask: Tensor) -> Tensor:
        """The kernels share a mask between channels, so each sample is a batch of its own."""
        mean, variance, momentum = self.running_mean, self.running_var, self.momentum
        weight, bias, eps = self.weight, self.bias, self.eps
        share = 0.0 if momentum is None else momentum
        own_stats = self.training or not self.track_running_stats
        if not own_stats or x.size(0) <= 1:
            return batch_norm(x, mean, variance, weight, bias, own_stats, share, eps, mask=mask)
        check_mask(mask, x)
        means = None if mean is None else mean.repeat(x.size(0), 1)
        variances = None if variance is None else variance.repeat(x.size(0), 1)
        samples = []
        for i, sample in enumerate(x.split(1)):
            own_mean = None if means is None else means[i]
            own_variance = None if variances is None else variances[i]
            valid = mask[i : i + 1]
            samples.append(
                batch_norm(
                    sample, own_mean, own_variance, weight, bias, True, share, eps, mask=valid
                )
            )
        if mean is not None and means is not None:
            mean.copy_(means.mean(0))
        if variance is not None and variances is not None:
            variance.copy_(variances.mean(0))
        return torch.cat(samples)


class InstanceNorm1d(_Layer, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on fused kernels: `norm(x, activation=..., residual=...)`."""


class InstanceNorm2d(_Layer, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on fused kernels: `norm(x, activation=..., residual=...)`."""


class InstanceNorm3d(_Layer, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on fused kernels: `norm(x, activation=..., residual=...)`."""
