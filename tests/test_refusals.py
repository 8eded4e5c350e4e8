"""Bad input raises an error that names the cause, and changes nothing."""

import copy

import pytest
import torch
from backends import needs_gpu
from torch import nn

import bnext

# Where stock has no say, any of Python's errors for a bad argument will do.
ANY = (ValueError, TypeError, RuntimeError)


def valid_arguments(device):
    def vector():
        return torch.rand(4, device=device) + 0.5

    return {
        "input": torch.randn(3, 4, 5, device=device),
        "running_mean": vector(),
        "running_var": vector(),
        "weight": vector(),
        "bias": vector(),
        "training": True,
    }


def mask_of(x):
    return torch.ones_like(x[:, 0], dtype=torch.bool)


def changed(name, change, source=None, **others):
    """Replace one argument with `change` of itself, or of the argument `source`."""
    return lambda arguments: {name: change(arguments[source or name]), **others}


def given(**values):
    return lambda arguments: values


VECTORS = ("weight", "bias", "running_mean", "running_var")
VECTOR_FAULTS = {
    "short": lambda vector: vector[:3],
    "long": lambda vector: vector.repeat(2),
    "one": lambda vector: vector[:1],
    "meta": lambda vector: vector.to("meta"),
    "double": lambda vector: vector.double(),
    "half": lambda vector: vector.half(),
    "integer": lambda vector: vector.long(),
}
RESIDUAL_FAULTS = {
    "shape": lambda x: x[:, :, :4],
    "rank": lambda x: x[..., None].expand(3, 4, 5, 2),
    "meta": lambda x: x.to("meta"),
    "complex": lambda x: x.cfloat(),
}
MASK_FAULTS = {
    "shape": lambda x: mask_of(x)[:, :4],
    "transposed": lambda x: mask_of(x).T,
    "flat": lambda x: mask_of(x).flatten(),
    "with_channels": lambda x: torch.ones_like(x, dtype=torch.bool),
    "float": lambda x: mask_of(x).float(),
    "uint8": lambda x: mask_of(x).byte(),
    "meta": lambda x: mask_of(x).to("meta"),
}

# By name: the change to a valid call, the error, and what the message must mention.
REFUSALS = {
    "rank_1": (changed("input", lambda x: x[0, :, 0]), ANY, "input"),
    "rank_0": (changed("input", lambda x: x[0, 0, 0]), ANY, "input"),
    "one_value": (changed("input", lambda x: x[:1, :, :1]), ValueError, "1 value per channel"),
    "integer_input": (changed("input", torch.Tensor.long), ANY, "int64"),
    "bool_input": (changed("input", torch.Tensor.bool), ANY, "bool"),
    "complex_input": (changed("input", torch.Tensor.cfloat), ANY, "complex"),
    "sparse_input": (changed("input", torch.Tensor.to_sparse), ANY, "(?i)sparse"),
    "list_input": (changed("input", torch.Tensor.tolist), ANY, "input"),
    "eps_zero": (given(eps=0.0), ValueError, "eps must be positive"),
    "eps_negative": (given(eps=-1e-5), ValueError, "eps"),
    "eps_negative_in_eval": (given(eps=-1e-5, training=False), ValueError, "eps"),
    "no_statistics_in_eval": (
        given(running_mean=None, running_var=None, training=False),
        RuntimeError,
        "running_mean",
    ),
    "no_variance_in_eval": (given(running_var=None, training=False), RuntimeError, "running_var"),
    "mean_alone": (given(running_var=None), ANY, "running_var"),
    "no_momentum": (given(momentum=None), ANY, "momentum"),
    "unknown_activation": (given(activation="swoosh"), ANY, "swoosh.*relu|relu.*swoosh"),
    "unknown_module": (given(activation=nn.Softplus()), ANY, "Softplus"),
    "activation_class": (given(activation=nn.ReLU), ANY, "activation"),
    "number_as_residual": (given(residual=1.0), ANY, "residual"),
    "list_as_mask": (given(mask=[True] * 3), ANY, "mask"),
    **{
        f"{name}_requires_grad": (changed(name, torch.Tensor.requires_grad_), RuntimeError, name)
        for name in VECTORS[2:]
    },
    **{
        f"{name}_overlaps_itself": (changed(name, lambda v: v[:1].expand(4)), RuntimeError, name)
        for name in VECTORS[2:]
    },
    **{
        f"{name}_{fault}": (changed(name, change), RuntimeError, name)
        for name in VECTORS
        for fault, change in VECTOR_FAULTS.items()
    },
    **{
        f"{name}_{fault}": (changed(name, change, "input"), ANY, name)
        for name, faults in [("residual", RESIDUAL_FAULTS), ("mask", MASK_FAULTS)]
        for fault, change in faults.items()
    },
}


@pytest.mark.parametrize("needs_grad", [False, True], ids=["no_grad", "grad"])
@pytest.mark.parametrize("name", REFUSALS)
def test_function_refuses(device, name, needs_grad):
    change, error, message = REFUSALS[name]
    arguments = valid_arguments(device)
    arguments["weight"].requires_grad_(needs_grad)
    before = copy.deepcopy(arguments)
    with pytest.raises(error, match=message):
        bnext.batch_norm(**(arguments | change(arguments)))
    torch.testing.assert_close(arguments, before, rtol=0, atol=0)


@needs_gpu
@pytest.mark.parametrize("name", [*VECTORS, "residual", "mask"])
def test_mixed_devices(device, name):
    arguments = valid_arguments(device)
    arguments |= {"residual": arguments["input"], "mask": mask_of(arguments["input"])}
    arguments[name] = arguments[name].to("cuda" if device == "cpu" else "cpu")
    with pytest.raises(RuntimeError, match=name):
        bnext.batch_norm(**arguments)


def test_the_message_gives_what_it_got_and_what_it_needs():
    with pytest.raises(RuntimeError, match=r"\b7\b.*\b13\b|\b13\b.*\b7\b"):
        bnext.BatchNorm1d(7)(torch.randn(2, 13))


def test_eps_may_be_zero_in_eval(device):
    arguments = valid_arguments(device) | {"training": False, "eps": 0.0}
    assert bnext.batch_norm(**arguments).isfinite().all()


@pytest.mark.parametrize(
    ("name", "shape", "options", "keywords", "error"),
    [
        ("BatchNorm1d", (3, 4, 2, 2), {}, {}, ValueError),
        ("BatchNorm1d", (4,), {}, {}, ValueError),
        ("BatchNorm2d", (3, 4, 2), {}, {}, ValueError),
        ("BatchNorm3d", (3, 4, 2, 2), {}, {}, ValueError),
        ("BatchNorm2d", (1, 4, 1, 1), {}, {}, ValueError),
        ("BatchNorm1d", (3, 5), {}, {}, RuntimeError),
        ("BatchNorm1d", (3, 5), {"momentum": None, "affine": False}, {}, RuntimeError),
        ("BatchNorm1d", (3, 4), {"eps": 0.0}, {}, ValueError),
        ("BatchNorm1d", (3, 4), {}, {"activation": "swoosh"}, ANY),
        ("BatchNorm1d", (3, 4), {}, {"mask": torch.ones(4, dtype=torch.bool)}, ANY),
        ("BatchNorm1d", (3, 4), {}, {"residual": torch.ones(2, 4)}, ANY),
    ],
    ids=str,
)
def test_a_refused_call_is_not_counted(backend, name, shape, options, keywords, error):
    layer = getattr(bnext, name)(4, device=backend.device, **options)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(error):
        layer(torch.randn(shape, device=backend.device), **keywords)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_one_value_per_channel_in_eval_without_running_statistics(device):
    layer = bnext.BatchNorm1d(4, track_running_stats=False, device=device).eval()
    with pytest.raises(ValueError, match="1 value per channel"):
        layer(torch.randn(1, 4, device=device))
