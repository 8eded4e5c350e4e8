"""What TorchScript compiles in place of the routing: standard operators only."""

from torch import Tensor

from . import formula, standard
from .activations import default_parameter
from .call import Call, check_mask, values_per_channel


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
    call = Call(
        x, running_mean, running_var, weight, bias, batch_stats, momentum, eps,
        name, default_parameter(name), residual, mask, counter,
    )  # fmt: skip
    if standard.accepts(call):
        return standard.normalize(call, True)
    if mask is not None:
        check_mask(mask, x)
    for vector in [running_mean, running_var, weight, bias]:
        if vector is not None and vector.numel() != x.size(1):
            raise RuntimeError(f"input has {x.size(1)} channels, expected {vector.numel()}")
    if not batch_stats:
        return formula.with_running_statistics(call)
    if mask is None and values_per_channel(x) == 1:
        raise ValueError(f"Expected more than 1 value per channel, got input size {x.shape}")
    moments = formula.batch_moments(x, mask)
    y = formula.with_batch_moments(call, moments)
    for buffer, value in formula.updated_state(call, moments, moments.count >= 2):
        buffer.copy_(value)
    return y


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
