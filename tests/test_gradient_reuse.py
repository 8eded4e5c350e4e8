"""Backward writes over its incoming gradient exactly when nobody else could read that again."""

import contextlib
import sys

import numpy as np
import pytest
import torch
from torch import nn

import bnext
from bnext._torch import ownership

SHAPE = (4, 16, 32, 32)
FORMS = {
    "plain": lambda bn, x, r: bn(x),
    "relu": lambda bn, x, r: bn(x, "relu"),
    "silu": lambda bn, x, r: bn(x, "silu"),
    "add + relu": lambda bn, x, r: bn(x, "relu", r),
    "add + silu": lambda bn, x, r: bn(x, "silu", r),
    "masked": lambda bn, x, r: bn(x, "silu", r, r[:, 0] > 0),
    "frozen": lambda bn, x, r: bn.eval().requires_grad_(False)(x, "relu"),
    "prelu": lambda bn, x, r: bn(x, nn.PReLU(dtype=x.dtype)),
    "instance": lambda bn, x, r: bnext.InstanceNorm2d(16)(x, "relu"),
}
# These hand the very gradient on to the residual.
PASSING_ON = {
    "add": lambda bn, x, r: bn(x, None, r),
    "relu + add": lambda bn, x, r: bn(x, "relu", r, add_last=True),
    "instance + add": lambda bn, x, r: bnext.InstanceNorm2d(16)(x, None, r),
}


class Source(torch.autograd.Function):
    """The identity, whose backward returns `make(grad)`."""

    @staticmethod
    def forward(ctx, y, make):
        ctx.make = make
        return y.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.make(grad), None


def gradients(form, make, dtype=torch.float32, layout=torch.contiguous_format):
    torch.manual_seed(0)
    shape = (SHAPE[0] * 2, *SHAPE[1:]) if dtype.itemsize == 2 else SHAPE
    x, r, grad = (torch.randn(shape, dtype=dtype).to(memory_format=layout) for _ in range(3))
    y = form(bnext.BatchNorm2d(16), x.requires_grad_(), r.requires_grad_())
    found = torch.autograd.grad(Source.apply(y, make), (x, r), grad, allow_unused=True)
    return [each for each in found if each is not None]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [*FORMS, *PASSING_ON])
def test_a_fresh_gradient_is_reused_and_gives_the_same_bits(name, dtype, layout):
    form, addresses = (FORMS | PASSING_ON)[name], []

    def fresh(grad):
        grad = grad.clone()
        addresses.append(grad.data_ptr())
        return grad

    found = gradients(form, fresh, dtype, layout)
    expected = gradients(form, lambda grad: grad, dtype, layout)
    assert all(map(torch.equal, found, expected)) and len(found) == len(expected)
    is_copied = name.startswith("instance") and layout is torch.channels_last
    if name in FORMS and not (is_copied or sys.gettrace()):
        assert addresses[0] in [each.data_ptr() for each in found]


HOLDS = {
    "the tensor": lambda grad: (grad, grad),
    "a view": lambda grad: (grad, grad[1:]),
    "its base": lambda grad: (grad.view_as(grad), grad),
    "an alias": lambda grad: (grad, grad.detach()),
    "its storage": lambda grad: (grad, grad.untyped_storage()),
    "an array over it": lambda grad: (grad, grad.numpy()),
    "the array under it": lambda grad: (torch.from_numpy(array := grad.numpy().copy()), array),
    "a DLPack export": lambda grad: (grad, np.from_dlpack(grad)),
    "another tensor's .grad": lambda grad: (grad, with_grad(grad)),
}


def with_grad(grad):
    holder = torch.empty_like(grad)
    holder.grad = grad
    return holder


def contents(held):
    if isinstance(held, torch.UntypedStorage):
        return torch.empty(0).set_(held).clone()
    held = torch.as_tensor(held)
    return (held if held.grad is None else held.grad).clone()


@contextlib.contextmanager
def traced():
    def trace(frame, *_):
        frame.f_locals  # noqa: B018 (a debugger's snapshot)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.mark.parametrize(
    "first", [contextlib.nullcontext, traced, lambda: torch.profiler.profile(record_shapes=True)]
)
@pytest.mark.parametrize("how", HOLDS)
def test_a_gradient_that_is_held_keeps_its_values(how, first, monkeypatch):
    monkeypatch.setattr(ownership, "_alone", [])
    with first():
        gradients(FORMS["relu"], torch.clone)
    kept = []

    def held(grad):
        grad, holder = HOLDS[how](grad.clone())
        kept.extend([holder, contents(holder)])
        return grad

    gradients(FORMS["relu"], held)
    assert torch.equal(contents(kept[0]), kept[1])


@pytest.mark.parametrize("reader", ["hook", "retain_grad", "node hook", "input", "other branch"])
def test_autograds_own_readers_see_the_gradient(reader):
    x, other = (torch.randn(SHAPE, requires_grad=True) for _ in range(2))
    earlier = other * 1  # its backward runs after the layer's
    y, scale, seen = bnext.BatchNorm2d(16)(x, "relu"), torch.randn(SHAPE), []
    loss = ((y + earlier if reader == "other branch" else y) * scale).sum()
    if reader == "hook":
        y.register_hook(seen.append)
    elif reader == "node hook":
        y.grad_fn.register_hook(lambda _, incoming: seen.append(incoming[0]))
    elif reader == "retain_grad":
        y.retain_grad()
    if reader == "input":
        seen += torch.autograd.grad(loss, (y, x))
    else:
        loss.backward()
        seen += [y.grad if reader == "retain_grad" else other.grad]
    assert torch.equal(seen[0], scale)
