"""Batch norm as a function."""

from torch import Tensor
from torch.fx import Proxy

from . import scripted
from .activations import Activation, portable
from .routing import normalize


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.batch_norm(input, ...) + residual)`, in one kernel.

    activation: one of relu, relu6, leaky_relu, elu, silu, hardswish, gelu, sigmoid and tanh, by
        name or as an instance of the matching torch module.
    residual: added before the activation.
    mask: bool, the input's shape without the channel axis. Positions where it is False count in no
        statistic, and get zero output and zero gradient.
    """
    arguments = input, running_mean, running_var, weight, bias, training, momentum, eps
    if type(input) is not Tensor and isinstance(input, Proxy):
        options = {"activation": portable(activation), "residual": residual, "mask": mask}
        return input.tracer.create_proxy("call_function", batch_norm, arguments, options)
    return normalize(*arguments, activation, residual, mask, None, None)


batch_norm.__prepare_scriptable__ = lambda: scripted.batch_norm  # type: ignore[attr-defined]
