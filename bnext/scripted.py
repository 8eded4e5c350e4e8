"""What TorchScript compiles in place of the routing: standard operators only.

torch.jit.freeze folds a layer into its convolution only if no branch, taken or not, writes to the
layer's tensors or puts them in a tuple. Hence `_copy` and `_overwrite`.
"""

import torch
from torch import Tensor

from . import formula, standard
from .activations import default_parameter
from .call import Call, check_mask, values_per_channel


def _copy(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.clone()


def _overwrite(buffer: Tensor, value: Tensor) -> Tensor:
    """Write through the one operator that freezing overlooks: a running mean with momentum 1.

    It returns zeros, which the output must use, or TorchScript removes the write.
    """
    twice, unused = torch.stack([value, value]), torch.ones_like(buffer)
    return torch.batch_norm(twice, None, None, buffer, unused, True, 1.0, 1.0, False)[
        0
    ].nan_to_num()


def _check(call: Call) -> None:
    """The mistakes that the formula would broadcast over in silence."""
    x, mask = call.x, call.mask
    if mask is not None:
        check_mask(mask, x)
    elif call.batch_stats and values_per_channel(x) == 1:
        raise ValueError(f"Expected more than 1 value per channel, got input size {x.shape}")
    for vector in [call.running_mean, call.running_var, call.weight, call.bias]:
        if vector is not None and vector.numel() != x.size(1):
            raise RuntimeError(f"input has {x.size(1)} channels, expected {vector.numel()}")


def normalize(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    batch_stats: bool,
    momentum: float | None,
    eps: float,
    activation: str | None,
    residual: Tensor | None,
    mask: Tensor | None,
    counter: Tensor | None,
) -> Tensor:
    name = "identity" if activation is None else activation
    parameter = default_parameter(name)
    if (
        not batch_stats
        and mask is None
        and standard.accepts(running_mean, running_var, weight, bias)
    ):
        z = standard.normalize(x, running_mean, running_var, weight, bias, eps, True)
        return formula.add_and_activate(z, name, parameter, residual, None)
    call = Call(
        x, _copy(running_mean), _copy(running_var), _copy(weight), _copy(bias), batch_stats,
        momentum, eps, name, parameter, residual, mask, _copy(counter),
    )  # fmt: skip
    _check(call)
    if not batch_stats:
        return formula.with_running_statistics(call)
    moments = formula.batch_moments(x, mask)
    updates = formula.updated_state(call, moments, moments.values >= 2)
    if running_mean is not None and running_var is not None:
        zeros = _overwrite(running_mean, updates[0][1]) + _overwrite(running_var, updates[1][1])
        moments = formula.Moments(moments[0], moments[1], moments[2] + zeros, moments[3], None)
    if counter is not None:
        counter.copy_(updates[-1][1])
    return formula.with_batch_moments(call, moments)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """bnext.batch_norm without keyword-only arguments, whose defaults TorchScript refuses."""
    return normalize(
        input, running_mean, running_var, weight, bias, training, momentum, eps,
        activation, residual, mask, None,
    )  # fmt: skip
