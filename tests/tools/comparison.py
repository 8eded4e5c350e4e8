"""A converted model beside the stock one that it was copied from."""

import contextlib
import copy
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import bnext
from bnext import _native


def randomized(model):
    """In float64, with no layer left at its initial zeros and ones, which would hide faults."""
    for layer in model.double().modules():
        if hasattr(layer, "running_var"):
            for name, tensor in [*layer.named_parameters(), *layer.named_buffers()]:
                if tensor.is_floating_point():
                    low = 0.5 if name in ("weight", "running_var") else -0.5
                    nn.init.uniform_(tensor, low, low + 1)
    return model


def pair(model, **options):
    return randomized(model), bnext.convert(copy.deepcopy(model), **options)


def images(*shape, device="cpu"):
    return torch.randn(shape or (3, 4, 5, 5), dtype=torch.float64, device=device)


def outcome(model, x):
    """Everything that one step produces, by name."""
    torch.default_generator.manual_seed(1)
    if x.is_cuda:
        torch.cuda.manual_seed(1)
    model.zero_grad()
    x = x.clone().requires_grad_(torch.is_grad_enabled())
    outputs = [y for y in tree_leaves(model(x)) if isinstance(y, torch.Tensor)]
    if torch.is_grad_enabled():
        sum(y.sin().sum() for y in outputs).backward()
    found = {"outputs": outputs, "x": x, "grad": x.grad, **dict(model.named_buffers())}
    return found | {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same(converted, stock, x, tolerance=1e-9):
    actual, expected = outcome(converted, x), outcome(stock, x)
    assert list(actual) == list(expected)
    # A gradient that cancels to zero keeps the rounding of the large ones around it.
    sizes = [t.abs().max().item() for t in tree_leaves(expected) if t is not None]
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * max(sizes))


@contextlib.contextmanager
def kernel_calls():
    """Yields a list that gets each forward kernel's (what it fused, elements, weight)."""
    calls, kernels = [], _native.kernels

    def note(call, *pool):
        activation = call.fusion.activation
        fused = ["add"] * (call.residual is not None) + [activation] * (activation != "identity")
        fused = fused[::-1] if getattr(call.fusion, "adds_last", False) else fused
        calls.append((" + ".join([*fused, *pool]), call.x.numel(), call.weight))

    def forward(call, *rest):
        note(call)
        return kernels.forward(call, *rest)

    def pool(call, *rest):
        note(call, "max_pool")
        return kernels.pool(call, *rest)

    spies = {"forward": forward, "pool": pool}
    with mock.patch.object(_native, "kernels", SimpleNamespace(**vars(kernels) | spies)):
        yield calls


def fusions(model, x):
    with kernel_calls() as calls, torch.no_grad():
        copy.deepcopy(model)(x.clone())
    return [fused for fused, _, _ in calls]


def residual_block(downsample=False):
    from torchvision.models.resnet import BasicBlock

    shortcut = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) if downsample else None
    return BasicBlock(4, 4, downsample=shortcut)


def unit(*after):
    return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), *after)
