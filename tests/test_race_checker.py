"""Every emulated test runs under the race checker. These show that it would catch a mistake."""

import re

import pytest
import torch
from backends import ROOT, Backend
from cases import UNDER_ASAN, Case, build, run
from emulator import as_card, without
from torch import nn

import bnext

pytestmark = pytest.mark.skipif(UNDER_ASAN, reason="the build for ASan has no race checker")


def sites(pattern):
    """The (file, line) of each call in the kernels that matches."""
    return [
        (path.name, number)
        for path in sorted((ROOT / "csrc" / "cuda").glob("*.cuh"))
        if path.name != "hardware.cuh"
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.search(rf"\b({pattern})\(\)", line)
    ]


SITES = sites("block_barrier|cluster_arrive<true>|wait_for_copies<.*>|wait_for_previous_kernel")
FUSED = {"activation": "relu", "residual": True}
# Between them, these need every site.
SITUATIONS = [
    (Case((4, 3, 1600), **FUSED), "cluster", {"threads": 128, "persists": 0}),
    (Case((2000, 16)), "block", {"threads": 64, "slab_channels": 8, "slots": 9}),
    (Case((9, 64)), "block", {"threads": 256, "slab_channels": 4, "persists": 1}),
    (Case((2, 20, 4, 5), torch.float16, grad_layout="channels_last"), "auto", {}),
]


def run_situations(emulator):
    for case, schedule, settings in SITUATIONS:
        with Backend("emulated", schedule, emulator).selected(), as_card(emulator, "H100", sms=2):
            emulator.force_cuda_plan(schedule, **settings)
            run(build(case, "cpu"))
    with Backend("emulated", "auto", emulator).selected():
        pooled = bnext.BatchNormActPool(bnext.BatchNorm2d(2), "relu", nn.MaxPool2d(2))
        pooled(torch.randn(2, 2, 4, 4)).sum().backward()


def test_the_kernels_as_written_have_no_race(emulator):
    assert {"kernel.cuh", "exchange.cuh", "team.cuh", "ring.cuh"} <= {file for file, _ in SITES}
    run_situations(emulator)


@pytest.mark.parametrize("site", SITES, ids=lambda site: "{}:{}".format(*site))
def test_a_missing_barrier_is_caught(emulator, site):
    with without(emulator, site), pytest.raises(RuntimeError, match="a race: "):
        run_situations(emulator)


def test_a_block_that_ends_while_its_cluster_reads_from_it_is_caught(emulator):
    last_barrier = [*sites("cluster_arrive<false>"), sites("cluster_wait")[-1]]
    with without(emulator, *last_barrier), pytest.raises(RuntimeError, match="ends, which frees"):
        run_situations(emulator)
