"""The emulated kernels with the blocks, shared memory and clusters that real cards would use."""

import os
import re
import subprocess
import sys

import pytest
import torch
from backends import BACKENDS, Backend
from cases import Case, check
from emulator import CARDS, as_card
from torch import nn

import bnext

on_every_plan = pytest.mark.parametrize(
    "backend", [each for each in BACKENDS if each.id.startswith("emulated")], indirect=True
)
FUSED = {"activation": "relu", "residual": True}
# Each fills the shared memory of an SM of any card.
CASES = [
    Case((3, 64, 30, 30), torch.bfloat16, "channels_last", **FUSED),
    Case((4, 2, 9000), activation="silu", residual=True),
    Case((100, 40, 7, 7), torch.float16, activation="relu"),
    Case((1100, 67), mask="random", **FUSED),
    Case((5, 3, 3001), torch.float64, mask="lengths"),
]


@on_every_plan
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_planners_choice(backend, card, case):
    with as_card(backend.native, card, sms=2):
        check(backend, case)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_block_that_takes_a_whole_sm(emulator, card, case):
    with Backend("emulated", "block", emulator).selected() as backend:
        emulator.force_cuda_plan("block", threads=512, blocks_per_sm=1, slab_channels=64)
        with as_card(emulator, card, sms=2) as launches:
            check(backend, case)
            largest = max(launches(), key=lambda each: each.shared_bytes)
    assert 0.75 < largest.shared_bytes / CARDS[card].shared_per_block <= 1
    assert largest.threads >= (512 if card == "H100" else 160)


@pytest.mark.parametrize("card", ["RTX 5090", "H100"])
@pytest.mark.parametrize("case", CASES[:2], ids=str)
def test_the_largest_cluster(emulator, card, case):
    largest = CARDS[card].largest_cluster
    with Backend("emulated", "cluster", emulator).selected() as backend:
        emulator.force_cuda_plan("cluster", team=99, threads=256, slab_channels=64)
        with as_card(emulator, card, sms=largest) as launches:
            check(backend, case)
            seen = [(each.schedule, each.blocks % largest) for each in launches()]
    assert seen == [("cluster", 0)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("layout", ["planar", "channels_last"])
@pytest.mark.parametrize("shape", [(16, 64, 56, 56), (64, 512, 7, 7), (2, 3, 701, 703)], ids=str)
def test_a_whole_card(emulator, card, layout, shape):
    with Backend("emulated", "auto", emulator).selected() as backend, as_card(emulator, card):
        check(backend, Case(shape, torch.bfloat16, layout, **FUSED))


@pytest.mark.parametrize("schedule", ["cluster", "grid"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_refused_launch_falls_back_to_two_ordinary_ones(emulator, schedule, case):
    with (
        Backend("emulated", schedule, emulator).selected() as backend,
        as_card(emulator, "H100", sms=4, refuses=True) as launches,
    ):
        check(backend, case)
        seen = [(each.schedule, each.refused) for each in launches()]
    assert seen == [(schedule, True), ("stream", False), ("stream", False)] * 2


@pytest.mark.parametrize("card", CARDS)
def test_the_planner_recovers_from_a_refusal_and_counts_the_batch_once(emulator, card):
    ours, stock = bnext.BatchNorm1d(4, momentum=None), nn.BatchNorm1d(4, momentum=None)
    with (
        Backend("emulated", "auto", emulator).selected(),
        as_card(emulator, card, sms=8, refuses=True) as launches,
    ):
        for mean in (1, 5):
            x = torch.randn(40_000, 4) + mean
            torch.testing.assert_close(ours(x), stock(x), atol=1e-3, rtol=0)
        assert sum(each.refused for each in launches()) == 2
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=1e-3, rtol=0)


def test_the_plan_that_ran_is_printed_once_on_request(emulator):
    script = """
import backends, bnext, emulator, torch
native = backends.load_emulator()
with backends.Backend("emulated", "grid", native).selected():
    with emulator.as_card(native, "T4", sms=2, refuses=True):
        for _ in range(2):
            bnext.BatchNorm1d(3)(torch.randn(5, 3, 64))
"""
    path = os.pathsep.join(sys.path)
    environment = os.environ | {"BNEXT_PRINT_PLANS": "1", "PYTHONPATH": path}
    run = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    call = "bnext: forward outer=5 channels=3 inner=64 element_bytes=4"
    seen = re.findall(rf"{call} schedule=(\w+) .* (reduces=.*)", run.stderr)
    assert seen == [
        ("grid", "reduces=1 maps=1 refused=1"),
        ("stream", "reduces=1 maps=0 refused=0"),
        ("stream", "reduces=0 maps=1 refused=0"),
    ]
