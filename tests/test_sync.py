"""SyncBatchNorm in real processes, against one process on the joined batch."""

import contextlib
import copy
import os
import time
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from backends import needs_gpu, without_kernels
from oracle import Call, assert_close, expected
from ranks import Ranks
from test_sync_parallel import data_parallel
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import bnext
from bnext import _native

CHANNELS = 5


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with Ranks(4, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


class Batch:
    """A joined batch, what one process makes of it, and this rank's share of both."""

    def __init__(
        self, rank, sizes, tail=(3, 2), dtype=torch.float64, device="cpu", activation=None,
        residual=False, masked=False, group=None, mean=3.0, grad_mean=0.0,
    ):  # fmt: skip
        shape = (sum(sizes), CHANNELS, *tail)
        x, grad, skip = torch.randn(3, *shape).to(device, dtype)
        x, grad = x + mean, grad + grad_mean
        mask = (torch.rand(shape[0], *tail) < 0.6).to(device) if masked else None
        if masked:
            x = x.masked_fill(~mask.unsqueeze(1), torch.nan)
        wide = torch.promote_types(dtype, torch.float32)
        self.layer = bnext.SyncBatchNorm(CHANNELS, process_group=group, device=device, dtype=wide)
        nn.init.normal_(self.layer.weight)
        nn.init.normal_(self.layer.bias)
        state = [each.clone() for each in self.layer.state_dict().values()][:4]
        self.joined = Call(
            x, grad, *state, skip if residual else None, mask, activation, True, 0.1, 1e-5
        )
        self.expected = expected(self.joined)
        self.own = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
        self.group = group
        self.x = x[self.own].clone().requires_grad_()
        self.grad = grad[self.own]
        self.residual = skip[self.own].clone().requires_grad_() if residual else None
        self.mask = mask[self.own] if masked else None

    def forward(self, x):
        return self.layer(x, self.joined.activation, self.residual, self.mask)

    def check(self, forward=None, updates=1):
        y = (self.forward if forward is None else forward)(self.x)
        y.backward(self.grad)
        assert_close(y, self.expected["y"][self.own], "y")
        for name in ("x", "residual"):
            tensor = getattr(self, name)
            if tensor is not None and tensor.requires_grad:
                assert_close(tensor.grad, self.expected[f"grad_{name}"][self.own], name)
        if self.layer.weight.requires_grad:
            for name, parameter in self.layer.named_parameters():
                dist.all_reduce(parameter.grad, group=self.group)
                assert_close(parameter.grad, self.expected[f"grad_{name}"], name)
        state = self.expected
        for _ in range(1, updates):
            running = {name: state[name] for name in ("running_mean", "running_var")}
            state = expected(replace(self.joined, **running))
        for name in ("running_mean", "running_var"):
            assert_close(getattr(self.layer, name), state[name], name)
        assert self.layer.num_batches_tracked == updates
        assert_same_on_every_rank(self.layer, self.group)


def assert_same_on_every_rank(model, group=None):
    for buffer in model.buffers():
        first = buffer.clone()
        dist.broadcast(first, group=group, group_src=0)
        assert torch.equal(buffer, first)


CASES = {
    "even": {"sizes": (2, 2, 2, 2)},
    "uneven": {"sizes": (7, 1, 0, 3), "activation": "relu", "residual": True},
    "single values": {"sizes": (1, 1, 0, 0), "tail": ()},
    "one rank has all": {"sizes": (0, 0, 4, 0), "activation": "gelu"},
    "masked": {"sizes": (3, 1, 0, 2), "tail": (9,), "masked": True, "activation": "silu"},
    "masked residual": {"sizes": (1, 1, 5, 1), "tail": (), "masked": True, "residual": True},
    "volume": {"sizes": (1, 2, 1, 1), "tail": (2, 3, 2), "dtype": torch.bfloat16},
    "count beyond float16": {"sizes": (1, 2, 0, 1), "tail": (70001,), "dtype": torch.float16},
    "large mean": {"sizes": (9, 1, 4, 2), "dtype": torch.float32, "mean": 1e6},
    "large gradient mean": {
        "sizes": (9, 1, 4, 2),
        "tail": (56, 56),
        "dtype": torch.float32,
        "grad_mean": 30.0,
    },
}


def joined_batch(rank, case, route):
    batch = Batch(rank, **CASES[case])
    if route == "kernels":
        return batch.check()
    with without_kernels():
        batch.check()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("route", ["kernels", "formula"])
def test_equals_one_process(four, case, route):
    four.run(joined_batch, case, route)


def subgroups(rank, partition):
    groups = [dist.new_group(members) for members in partition]
    for members, group in zip(partition, groups, strict=True):
        if rank in members:
            sizes = [member + 1 for member in members]
            Batch(members.index(rank), sizes, group=group, activation="elu").check()
        else:
            with pytest.raises(ValueError, match="not a member"):
                bnext.SyncBatchNorm(2, process_group=group)(torch.randn(3, 2))


@pytest.mark.parametrize("partition", [[[0, 2], [1, 3]], [[0, 1, 3], [2]]], ids=str)
def test_subgroups(four, partition):
    four.run(subgroups, partition)


def count_collectives(rank):
    batch = Batch(rank, (2, 1, 0, 3), activation="relu", residual=True)
    count = dist.group.WORLD._get_sequence_number_for_group
    before = count()
    y = batch.forward(batch.x)
    assert count() == before + 1
    y.backward(batch.grad)
    assert count() == before + 2
    plain = nn.BatchNorm2d(CHANNELS, dtype=torch.float64).eval()
    plain.load_state_dict(batch.layer.state_dict())
    assert_close(batch.layer.eval()(batch.x), plain(batch.x))
    assert count() == before + 2


def test_one_collective_each_way_and_none_in_eval(four):
    four.run(count_collectives)


def differing_needs(rank, frozen):
    batch = Batch(rank, (2, 3, 1, 2))
    batch.x.requires_grad_(rank % 2 == 0)
    batch.layer.requires_grad_(not frozen)
    batch.check()


@pytest.mark.parametrize("frozen", [False, True])
def test_ranks_that_need_different_gradients(four, frozen):
    four.run(differing_needs, frozen)


def nobody_needs_gradients(rank):
    batch = Batch(rank, (2, 3, 1, 2))
    batch.layer.requires_grad_(False)
    y = batch.forward(batch.x.detach())
    assert not y.requires_grad
    assert_close(y, batch.expected["y"][batch.own])


def test_frozen_layer_builds_no_graph(four):
    four.run(nobody_needs_gradients)


def overflow(rank):
    batch = Batch(rank, (2, 2, 2, 2))
    if rank == 2:
        batch.x.detach()[0, 0, 0, 0] = torch.inf
    assert not batch.forward(batch.x)[:, 0].isfinite().any()
    assert batch.layer.running_mean[0] == 0 and batch.layer.running_var[0] == 1
    assert_close(batch.layer.running_var[1:], batch.expected["running_var"][1:])
    assert_same_on_every_rank(batch.layer)


def test_overflow_on_one_rank(four):
    four.run(overflow)


def too_few_values(rank, sizes):
    layer = bnext.SyncBatchNorm(CHANNELS)
    x = torch.randn(sizes[rank], CHANNELS, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert (y == 0).all() and (x.grad == 0).all() and (layer.weight.grad == 0).all()
    torch.testing.assert_close(layer.state_dict(), nn.BatchNorm1d(CHANNELS).state_dict())


@pytest.mark.parametrize("sizes", [(0, 0, 0, 0), (0, 1, 0, 0)], ids=str)
def test_under_two_values_in_all(four, sizes):
    four.run(too_few_values, sizes)


def wrapped(rank, wrapper):
    batch = Batch(rank, (2, 1, 0, 3), activation="relu")
    if wrapper == "compile":
        return batch.check(torch.compile(batch.forward, backend="aot_eager"))
    batch.check(lambda x: checkpoint(batch.forward, x, use_reentrant=wrapper == "reentrant"), 2)


@pytest.mark.parametrize("wrapper", ["checkpoint", "reentrant", "compile"])
def test_checkpoint_and_compile(four, wrapper):
    four.run(wrapped, wrapper)


def observed_on_one_rank(rank):
    batch = Batch(rank, (2, 1, 0, 3), activation="relu")
    with FlopCounterMode(display=False) if rank == 0 else contextlib.nullcontext():
        batch.check()


def test_dispatch_mode_on_one_rank(four):
    four.run(observed_on_one_rank)


def mixed_builds(rank):
    batch = Batch(rank, (2, 1, 2, 3))
    if rank == 1:
        with without_kernels(), pytest.raises(RuntimeError, match="every rank a build"):
            batch.forward(batch.x)
    else:
        batch.forward(batch.x)


def test_one_rank_without_kernels_is_an_error(four):
    four.run(mixed_builds)


def higher_derivatives(rank, activation, order):
    batch = Batch(rank, (2, 1, 0, 3), activation=activation, residual=True)

    def derivatives(x, weight, y, shares):
        loss = y.sin().sum()
        for left in reversed(range(order)):
            by_x, by_weight = torch.autograd.grad(loss, [x, weight], create_graph=left > 0)
            # Each rank has its own part of the weight's gradient, and gives it the same factor.
            loss = by_x.square().sum() + (by_weight * shares).sum()
        return by_x, by_weight

    joined, shares = batch.joined, torch.arange(CHANNELS)
    x, weight = (each.clone().requires_grad_() for each in (joined.x, joined.weight))
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
    z = (x - mean) / (variance + 1e-5).sqrt() * weight.view(-1, 1, 1) + joined.bias.view(-1, 1, 1)
    reference = derivatives(
        x, weight, getattr(nn.functional, activation)(z + joined.residual), shares
    )
    by_x, by_weight = derivatives(batch.x, batch.layer.weight, batch.forward(batch.x), shares)
    dist.all_reduce(by_weight)
    assert_close(by_x, reference[0][batch.own])
    assert_close(by_weight, reference[1])


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("order", [2, 3])
def test_higher_derivatives(four, activation, order):
    four.run(higher_derivatives, activation, order)


@mock.patch.object(bnext.saving.outputs, "SMALLEST", 0)
def saving_memory(rank):
    def run(model):
        before = count()
        y = model(x)
        gradients = torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])
        return gradients, model.state_dict(), count() - before

    count = dist.group.WORLD._get_sequence_number_for_group
    units = [(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()) for _ in range(3)]
    stock = nn.Sequential(*(each for unit in units for each in unit))
    x = torch.randn(9, 4)[: rank + 2].requires_grad_()
    models = (
        bnext.convert(copy.deepcopy(stock), sync=True, save_memory=each) for each in (True, False)
    )
    with mock.patch.object(_native.kernels, "apply", wraps=_native.kernels.apply) as apply:
        torch.testing.assert_close(*map(run, models), rtol=0, atol=0)
    assert apply.call_count == 2


def test_save_memory_adds_no_collective(four):
    four.run(saving_memory)


def half_precision_buffers(rank):
    layer = bnext.SyncBatchNorm(CHANNELS, momentum=0.01, dtype=torch.bfloat16)
    layer.running_mean.fill_(8)
    for x in torch.randn(50, 4, 6, CHANNELS, dtype=torch.bfloat16)[:, rank] + 10:
        layer(x)
    assert (layer.running_mean > 8.5).all()
    assert_same_on_every_rank(layer)


def test_dithering_is_the_same_on_every_rank(four):
    four.run(half_precision_buffers)


def lose_a_rank(rank):
    """Rank 2 stays alive but silent, which only a timeout reveals. Then it exits."""
    group = dist.new_group(timeout=timedelta(seconds=2))
    for how, layer_group in (("silent", group), ("dead", None)):
        layer = bnext.SyncBatchNorm(CHANNELS, process_group=layer_group)
        before = copy.deepcopy(layer.state_dict())
        dist.barrier()
        if rank == 2:
            if how == "dead":
                os._exit(0)
            continue
        start = time.monotonic()
        with pytest.raises(RuntimeError):
            layer(torch.randn(4, CHANNELS))
        assert time.monotonic() - start < 15
        torch.testing.assert_close(layer.state_dict(), before, atol=0, rtol=0)


def test_lost_rank_gives_an_error_and_keeps_the_buffers(tmp_path):
    with Ranks(3, tmp_path, timeout=12) as ranks:
        ranks.run(lose_a_rank, dying=[2])


def cuda_tensors(rank):
    for case in CASES.values():
        first, second, third, fourth = case["sizes"]
        Batch(rank, **{**case, "sizes": (first + second, third + fourth)}, device="cuda").check()
    batch = Batch(rank, (2, 3), device="cuda")
    batch.x.requires_grad_(rank == 0)
    batch.layer.requires_grad_(False)
    batch.check()
    data_parallel(rank, True, "cuda")


@needs_gpu
def test_two_gloo_ranks_on_one_gpu(tmp_path):
    with Ranks(2, tmp_path) as ranks:
        ranks.run(cuda_tensors)


def one_nccl_rank(rank):
    """A group of one skips the collective, so this passes the layer its Gather directly."""
    batch = Batch(rank, (6,), device="cuda", activation="relu", residual=True, masked=True)
    gather = bnext.sync.Gather(None, 1)

    def forward(x, layer=batch.layer):
        return bnext.modules.run_layer(layer, x, "relu", batch.residual, batch.mask, gather)

    batch.check(forward)
    cumulative = bnext.SyncBatchNorm(CHANNELS, momentum=None, device="cuda", dtype=torch.float64)
    torch.cuda.set_sync_debug_mode("error")
    forward(batch.x, cumulative).backward(batch.grad)
    torch.cuda.set_sync_debug_mode("default")
    data_parallel(rank, True, "cuda")


@needs_gpu
def test_one_nccl_rank_never_waits_for_the_device(tmp_path):
    with Ranks(1, tmp_path, "nccl") as ranks:
        ranks.run(one_nccl_rank)
