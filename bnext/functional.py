"""Batch norm as a function."""

import inspect
from typing import Any

from torch import Tensor
from torch.fx import Proxy

from . import dispatch
from .activations import Activation, adding_last, portable, resolve
from .call import Call
from .routes import kernels, standard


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
    add_last: bool = False,
) -> Tensor:
    """`activation(torch.nn.functional.batch_norm(input, ...) + residual)`, in one kernel.

    activation: one of relu, relu6, leaky_relu, elu, silu, hardswish, gelu, sigmoid, tanh and mish,
        by name or as an instance of the matching torch module; or an nn.PReLU.
    residual: added before the activation, or with `add_last` after it.
    mask: bool, the input's shape without the channel axis. Positions where it is False count in no
        statistic, and get zero output and zero gradient.
    """
    if type(input) is not Tensor and isinstance(input, Proxy):
        arguments = input, running_mean, running_var, weight, bias, training, momentum, eps
        options: Any = {"activation": portable(activation), "residual": residual, "mask": mask}
        options["add_last"] = add_last
        return input.tracer.create_proxy("call_function", batch_norm, arguments, options)
    fusion = adding_last(activation) if add_last else resolve(activation)
    return dispatch.run(
        Call(
            input, weight, bias, residual, mask, running_mean, running_var, None,
            training, momentum, eps, False, fusion, None,
        )
    )  # fmt: skip


batch_norm.__prepare_scriptable__ = lambda: standard.scripted  # type: ignore[attr-defined]
_ARGUMENTS = tuple(inspect.signature(batch_norm).parameters)


class BatchNormFunction(kernels.BatchNormFunction):
    """The autograd function under bnext's layers and `bnext.batch_norm`.

    `apply` takes the arguments of `bnext.batch_norm`, in order and by position.
    """

    @classmethod
    def apply(cls, *arguments: Any) -> Tensor:
        return batch_norm(**dict(zip(_ARGUMENTS[: len(arguments)], arguments, strict=True)))
