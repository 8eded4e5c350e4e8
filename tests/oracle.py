"""Batch norm in float64, from its definition. It shares no code with bnext."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 3e-5,
    torch.float16: 2**-9,
    torch.bfloat16: 2**-6,
}


def _hardswish(z):
    """On CUDA, torch's own multiplies by a float32 1/6 even in float64."""
    return z * torch.nn.functional.relu6(z + 3) / 6


# What bnext is given, the torch module that it must equal, and where the slope jumps.
ACTIVATIONS = {
    None: (None, nn.Identity(), ()),
    "relu": ("relu", nn.ReLU(), (0,)),
    "relu6": ("relu6", nn.ReLU6(), (0, 6)),
    "leaky_relu": ("leaky_relu", nn.LeakyReLU(), (0,)),
    "elu": ("elu", nn.ELU(), ()),
    "silu": ("silu", nn.SiLU(), ()),
    "hardswish": ("hardswish", _hardswish, (-3, 3)),
    "gelu": ("gelu", nn.GELU(), ()),
    "sigmoid": ("sigmoid", nn.Sigmoid(), ()),
    "tanh": ("tanh", nn.Tanh(), ()),
    "mish": ("mish", nn.Mish(), ()),
    "LeakyReLU(0.3)": (nn.LeakyReLU(0.3), nn.LeakyReLU(0.3), (0,)),
    "ELU(0.7)": (nn.ELU(0.7), nn.ELU(0.7), (0,)),
    "GELU(tanh)": (nn.GELU("tanh"), nn.GELU("tanh"), ()),
}

DIFFERENTIABLE = ("x", "weight", "bias", "residual")


@dataclass
class Call:
    """The arguments of one batch norm, and the gradient of its output."""

    x: Tensor
    grad: Tensor
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    residual: Tensor | None
    mask: Tensor | None
    activation: str | None
    training: bool
    momentum: float
    eps: float


def other_axes(tensor):
    return [0, *range(2, tensor.dim())]


def per_channel(vector, like):
    return vector.reshape(-1, *[1] * (like.dim() - 2))


def _normalise(call, x):
    """Return the normalised input and the running statistics after the call."""
    mean, variance = call.running_mean, call.running_var
    if mean is not None:
        mean, variance = mean.to(torch.float64, copy=True), variance.to(torch.float64, copy=True)
    if not call.training:
        centred = x - per_channel(mean, x)
        return centred / (per_channel(variance, x) + call.eps).sqrt(), mean, variance

    count = x.numel() // x.shape[1] if call.mask is None else int(call.mask.sum())

    def average(values):
        return _valid(call, values).sum(other_axes(x), keepdim=True) / max(count, 1)

    # Centring twice keeps a float64 input with a large mean exact too.
    rough_mean = average(x).detach()
    centred = x - rough_mean
    centred = centred - average(centred)
    batch_variance = average(centred.square())
    if mean is not None and count >= 2:
        unbiased = batch_variance.detach().flatten() * count / (count - 1)
        mean += call.momentum * (rough_mean.flatten() - mean)
        variance += call.momentum * (unbiased - variance)
    return centred / (batch_variance + call.eps).sqrt(), mean, variance


def _valid(call, values):
    return values if call.mask is None else torch.where(call.mask.unsqueeze(1), values, 0)


def expected(call):
    """Return y, the running statistics and the gradient of each input, by name.

    Rounding may put an element on either side of a kink, and both slopes are then right. So this
    first zeroes `call.grad` next to the activation's kinks.
    """
    leaves = {
        name: getattr(call, name).detach().double().requires_grad_()
        for name in DIFFERENTIABLE
        if getattr(call, name) is not None
    }
    z, mean, variance = _normalise(call, _valid(call, leaves["x"]))
    if "weight" in leaves:
        z = z * per_channel(leaves["weight"], z)
    if "bias" in leaves:
        z = z + per_channel(leaves["bias"], z)
    if "residual" in leaves:
        z = z + _valid(call, leaves["residual"])
    _, activation, kinks = ACTIVATIONS[call.activation]
    y = _valid(call, activation(z))

    for kink in kinks:
        _zero_where(call.grad, (z.detach() - kink).abs() < 1e-4)
    gradients = torch.autograd.grad(y, list(leaves.values()), _valid(call, call.grad.double()))
    return {
        "y": y.detach(),
        "running_mean": mean,
        "running_var": variance,
        **{f"grad_{name}": value for name, value in zip(leaves, gradients, strict=True)},
    }


def _zero_where(tensor, where):
    for axis in range(tensor.dim()):
        if tensor.stride(axis) == 0:
            tensor, where = tensor.narrow(axis, 0, 1), where.any(axis, keepdim=True)
    tensor.masked_fill_(where, 0)


def relative_error(actual, reference):
    """Each element's error over max(1, the largest reference value).

    The largest is taken per channel where there is a channel axis, so that a channel of large
    values cannot hide a wrong one.
    """
    reference = reference.detach().double()
    axes = other_axes(reference) if reference.dim() > 1 else ()
    scale = reference.abs().amax(axes, keepdim=True).clamp(min=1)
    return (actual.detach().to(reference) - reference).abs() / scale


def assert_close(actual, reference, name="tensor", dtype=None):
    """Compare every element, within the tolerance of `dtype` or else of actual's own."""
    assert actual.shape == reference.shape, f"{name}: {actual.shape} is not {reference.shape}"
    if actual.numel() == 0:
        return
    error = relative_error(actual, reference)
    wrong = ~(error <= TOLERANCES[dtype or actual.dtype])
    if wrong.any():
        places = wrong.nonzero()
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{name}: {len(places)} of {wrong.numel()} elements are wrong, by up to "
            f"{error.max():.2e}, from {first} to {tuple(places[-1].tolist())}. "
            f"The first is {actual[first].item()!r}, not {reference[first].item()!r}"
        )
