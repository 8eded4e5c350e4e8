"""The two stages of a synchronised call, with every rank in this process."""

from dataclasses import replace

import pytest
import torch
from cases import NATIVE_LAYOUTS, Case, build, native_call
from oracle import assert_close, expected

from bnext.call import Saved
from bnext.routes.kernels import wants_gates


class Paused(Exception):
    pass


def together(ranks):
    """Run each `rank(gather)` up to its collective, then again with every rank's partial."""
    partials = []

    def record(local):
        partials.append(local.clone())
        raise Paused

    for rank in ranks:
        with pytest.raises(Paused):
            rank(record)
    assert len(partials) == len(ranks)
    return [rank(lambda local: torch.stack(partials)) for rank in ranks]


class Rank:
    """Some rows of a call's batch, with buffers of its own."""

    def __init__(self, native, call, rows, needs=(True,) * 3):
        names = ("x", "grad", "residual", "mask")
        mine = {
            name: getattr(call, name)[rows] for name in names if getattr(call, name) is not None
        }
        self.call = replace(
            call,
            running_mean=call.running_mean.clone(),
            running_var=call.running_var.clone(),
            **mine,
        )
        self.native = native
        self.needs = (*needs, call.residual is not None)
        self.arguments = native_call(self.call)
        self.counter = self.arguments.counter

    def forward(self, gather):
        call = self.arguments._replace(gather=gather)
        self.y, *self.kept = self.native.forward(call, True, wants_gates(call), None)

    def backward(self, gather):
        saved = Saved(self.arguments._replace(gather=gather), *self.kept, None)
        return self.native.backward(saved, self.call.grad, self.needs)


def split(native, call, sizes):
    starts = [sum(sizes[:rank]) for rank in range(len(sizes))]
    return [
        Rank(native, call, slice(start, start + size))
        for start, size in zip(starts, sizes, strict=True)
    ]


@pytest.mark.parametrize("sizes", [(7,), (3, 4), (1, 0, 5, 1), (0, 7), (1,) * 7], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case((7, 8, 4, 4)),
        Case((7, 67)),
        Case((7, 16, 9, 9), torch.bfloat16, "channels_last", activation="relu", residual=True),
        Case((7, 3, 7, 7), torch.float16, activation="relu6", residual=True, mask="random"),
        Case((7, 5, 30), torch.float64, "channels_last", activation="silu", mask="lengths"),
        Case((7, 4, 6), mask="one"),
    ],
    ids=str,
)
def test_ranks_equal_the_joined_batch(backend, case, sizes):
    call = build(case, backend.device)
    reference = expected(call)
    ranks = split(backend.native, call, sizes)

    together([rank.forward for rank in ranks])
    assert_close(torch.cat([rank.y for rank in ranks]), reference["y"], "y")
    for rank in ranks:
        assert rank.counter == (case.mask != "one")
        for name in ("running_mean", "running_var"):
            assert_close(getattr(rank.call, name), reference[name], name)
            assert torch.equal(getattr(rank.call, name), getattr(ranks[0].call, name))

    xs, weights, biases, residuals = zip(*together([rank.backward for rank in ranks]), strict=True)
    assert_close(torch.cat(xs), reference["grad_x"], "grad_x")
    assert_close(sum(weights), reference["grad_weight"], "grad_weight")
    assert_close(sum(biases), reference["grad_bias"], "grad_bias")
    if case.residual:
        assert_close(torch.cat(residuals), reference["grad_residual"], "grad_residual")


def test_a_rank_that_needs_no_gradient_still_contributes(backend):
    call = build(Case((6, 8, 5), activation="relu"), backend.device)
    reference = expected(call)
    ranks = [
        Rank(backend.native, call, slice(0, 2), needs=(False,) * 3),
        Rank(backend.native, call, slice(2, 6)),
    ]
    together([rank.forward for rank in ranks])
    idle, busy = together([rank.backward for rank in ranks])
    assert idle == (None,) * 4
    assert_close(busy[0], reference["grad_x"][2:])


@pytest.mark.parametrize("layout", NATIVE_LAYOUTS)
def test_ranks_with_large_and_different_means(backend, layout):
    x = torch.randn(6, 8, 50) + 1e6 + torch.arange(6).view(6, 1, 1)
    call = build(Case(x.shape, layout=layout), backend.device, x)
    reference = expected(call)
    ranks = split(backend.native, call, (0, 1, 3, 2))
    together([rank.forward for rank in ranks])
    assert_close(torch.cat([rank.y for rank in ranks]), reference["y"])


def test_one_ranks_overflow_leaves_every_ranks_channel_alone(backend):
    call = build(Case((4, 3, 5)), backend.device)
    call.x[3, 1, 2] = torch.inf
    ranks = split(backend.native, call, (2, 2))
    together([rank.forward for rank in ranks])
    for rank in ranks:
        assert (rank.call.running_var == call.running_var).tolist() == [False, True, False]
        assert (rank.call.running_mean == call.running_mean).tolist() == [False, True, False]
        assert not rank.y[:, 1].isfinite().any()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda local: local,
        lambda local: local[None, 1:],
        lambda local: local[None, :, 1:],
        lambda local: local[None][:0],
        lambda local: local[None].half(),
        lambda local: local[None].to("meta"),
        lambda local: None,
    ],
    ids=["rank", "fields", "channels", "no_ranks", "dtype", "device", "none"],
)
def test_a_malformed_gather_is_refused(backend, spoil):
    call = build(Case((4, 3, 5)), backend.device)
    rank = Rank(backend.native, call, slice(None))
    with pytest.raises((RuntimeError, TypeError)):
        rank.forward(spoil)
    assert rank.counter == 0
    assert torch.equal(rank.call.running_mean, call.running_mean)


def test_a_gradient_with_a_large_mean_across_ranks(backend):
    """The gradient's mean multiplies any error in the mean of x by the count."""
    call = build(Case((32, 4, 56, 56)), backend.device)
    call = replace(call, grad=torch.randn_like(call.x) + 30)
    ranks = split(backend.native, call, (20, 12))
    together([rank.forward for rank in ranks])
    total = sum(gradients[1] for gradients in together([rank.backward for rank in ranks]))
    assert_close(total, expected(call)["grad_weight"], "grad_weight")
