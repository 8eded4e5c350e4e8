"""The CUDA planner is a pure function, so its plans for any card can be checked without one."""

import pytest
from backends import INSTALLED, PLANS
from emulator import CARDS, KIB
from hypothesis import given, settings
from hypothesis import strategies as st

sizes = st.one_of(st.integers(1, 70), st.sampled_from([64, 196, 1001, 2048, 3136, 100_000]))


@pytest.fixture(params=PLANS)
def schedule(request):
    INSTALLED.force_cuda_plan(request.param)
    yield request.param
    INSTALLED.force_cuda_plan()


@pytest.mark.parametrize("card", CARDS)
@settings(max_examples=100)
@given(sizes, sizes, sizes, st.sampled_from([2, 4, 8]), st.booleans(), st.booleans())
def test_a_plan_fits_its_card_and_covers_its_input(
    card, schedule, outer, channels, inner, element_bytes, backward, residual
):
    outer = min(outer, max(1, 2**31 // channels // inner))
    plan = INSTALLED.cuda_plan(outer, channels, inner, element_bytes, backward, residual, card)
    sms, shared_per_sm, shared_per_block, largest_cluster = CARDS[card]

    assert plan["threads"] % 32 == 0
    assert plan["slab_channels"] <= plan["threads"] <= 512
    assert plan["shared_bytes"] <= shared_per_block
    assert plan["slabs"] == -(-channels // plan["slab_channels"])
    packs = plan["rows"] * plan["width"]
    assert packs * 16 >= outer * plan["slab_channels"] * inner * element_bytes
    assert plan["steps"] * plan["team"] * plan["active_threads"] >= packs
    assert 1 <= plan["teams"] <= plan["slabs"]
    assert plan["refill"] <= plan["slots"]
    if plan["schedule"] == "grid":
        per_sm = -(-plan["team"] * plan["teams"] // sms)
        assert per_sm * plan["threads"] <= 512
        taken = -(-plan["shared_bytes"] // 128) * 128 + (KIB if card != "T4" else 0)
        assert per_sm * taken <= shared_per_sm
    else:
        assert plan["teams"] == plan["slabs"] or plan["schedule"] != "stream"
        assert plan["team"] <= {"block": 1, "cluster": largest_cluster}.get(plan["schedule"], 2**14)
    if schedule != "auto":
        impossible = schedule == "cluster" and largest_cluster == 1
        assert plan["schedule"] == ("stream" if impossible else schedule)


@pytest.mark.parametrize("card", CARDS)
@settings(max_examples=100)
@given(sizes, sizes, st.sampled_from([1, 2, 49, 169, 3136]), st.sampled_from([2, 4]))
def test_both_directions_agree_on_the_order_of_the_gates(card, outer, channels, inner, size):
    outer = min(outer, max(1, 2**31 // channels // inner))
    forward, backward = (
        INSTALLED.cuda_plan(outer, channels, inner, size, direction, True, card)
        for direction in (False, True)
    )
    assert all(forward[key] == backward[key] for key in ("slab_channels", "rows", "width"))


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    "shape", [(64, 256, 3136), (200_704, 256, 1), (1, 1, 2**24), (2**23, 3, 1), (2, 8, 2**19)]
)
def test_a_large_input_uses_the_whole_card_and_little_workspace(card, shape):
    outer, channels, inner = shape
    for backward in False, True:
        plan = INSTALLED.cuda_plan(*shape, 2, backward, False, card)
        assert plan["team"] * plan["teams"] >= 0.8 * CARDS[card].sms
        assert plan["team"] * channels * 16 <= 0.02 * outer * channels * inner * 2


@pytest.mark.parametrize("shape", [(256, 512, 49), (256, 256, 196), (2**18, 3, 1), (2**18, 65, 1)])
def test_odd_shapes_get_whole_packs(shape):
    assert not INSTALLED.cuda_plan(*shape, 2, device="H100")["ragged"]


def test_a_tiny_input_is_one_ordinary_launch():
    for card in CARDS:
        assert INSTALLED.cuda_plan(2, 8, 16, 4, device=card)["schedule"] == "block"


def test_the_size_limit_is_a_clear_error():
    with pytest.raises(ValueError, match="31 GiB"):
        INSTALLED.cuda_plan(1, 1, 2**34, 4, device="H100")
