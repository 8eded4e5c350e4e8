"""How the CPU planner divides work. A plan is a pure function, so any thread count can be asked."""

import pytest
from backends import INSTALLED
from hypothesis import given
from hypothesis import strategies as st

plan = INSTALLED.cpu_plan

# Samples, channels and positions.
LARGE = [
    *[(32, 64, 112 * 112), (32, 256, 56 * 56), (32, 128, 28 * 28), (32, 512, 28 * 28)],
    *[(64, 256, 14 * 14), (32, 1024, 14 * 14), (64, 2048, 49), (32, 144, 56 * 56)],
    *[(64, 1, 224 * 224), (32, 3, 224 * 224), (64, 65, 28 * 28), (1, 32, 512 * 1024)],
    *[(2, 8, 512 * 1024), (1, 3, 2000 * 2000), (2, 256, 129 * 129), (32, 80, 1501)],
    *[(8192, 256, 2), (8_000_000, 1, 1), (2_000_000, 3, 1), (100_000, 65, 1), (512, 16384, 1)],
]


def busiest_share(layout, channels):
    sizes = [(c1 - c0) * (r1 - r0) for c0, c1, r0, r1 in layout["shares"]]
    return max(sizes) / (channels * layout["rows"])


@pytest.mark.parametrize("threads", [6, 16, 48, 64])
@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_work_divides_evenly(shape, threads):
    samples, channels, positions = shape
    # Blocks come in powers of two, so other thread counts divide them less well.
    limit = 1.25 if threads in (16, 64) else 1.5
    for outer, inner in {(samples, positions), (samples * positions, 1)}:
        for element_bytes in (2, 4):
            for sums in (True, False):
                chosen = plan(outer, channels, inner, element_bytes, threads, sums)
                assert busiest_share(chosen, channels) * threads <= limit, (outer, inner, sums)


SIZES = st.one_of(st.integers(1, 70), st.integers(1, 10_000))


@given(SIZES, SIZES, SIZES, st.sampled_from([2, 4, 8]), st.integers(1, 200), st.booleans())
def test_shares_cover_the_tensor_once(outer, channels, inner, element_bytes, threads, sums):
    chosen = plan(outer, channels, inner, element_bytes, threads, sums)
    shares = chosen["shares"]
    across, down = {share[:2] for share in shares}, {share[2:] for share in shares}
    assert len(set(shares)) == len(shares) == len(across) * len(down) <= threads
    for ranges, size in ((across, channels), (down, chosen["rows"])):
        begins, ends = zip(*sorted(ranges), strict=True)
        assert (*begins, size) == (0, *ends)
        assert all(begin < end for begin, end in ranges)


@given(SIZES, SIZES, SIZES, st.integers(2, 200))
def test_the_order_of_sums_ignores_the_thread_count(outer, channels, inner, threads):
    one, many = plan(outer, channels, inner, 4, 1), plan(outer, channels, inner, 4, threads)
    for key in ("planar", "rows", "fold", "segments", "blocks"):
        assert one[key] == many[key]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((2, 8, 16), {"channel_parts": 1, "block_parts": 1}),  # too small to wake a thread
        ((32, 256, 196), {"planar": True, "channel_parts": 2, "streams": False}),
        ((32, 64, 3136), {"planar": True, "channel_parts": 2, "group": 1, "streams": True}),
        ((32, 3, 50176), {"planar": True, "block_parts": 2, "segments": 13}),
        ((32, 512, 49), {"planar": False, "channel_parts": 2}),  # planes would waste lanes
        ((1, 512, 49), {"planar": True}),  # too few samples to repay repeated coefficients
        ((32, 1024, 196), {"planar": False, "streams": True}),  # only its rows are aligned
        ((8, 64, 129 * 129), {"planar": True, "streams": False}),  # nothing is aligned
        ((6272, 256, 1), {"fold": 1, "block_parts": 2}),
        ((64, 65536, 1), {"channel_parts": 2}),
        ((500_000, 3, 1), {"fold": 32, "block_parts": 2}),
        ((20_000, 65, 1), {"fold": 4}),
        ((1_000_000, 1, 1), {"planar": True, "block_parts": 2}),
    ],
    ids=str,
)
def test_choices_on_two_threads(shape, expected):
    chosen = plan(*shape, element_bytes=4, threads=2)
    assert {key: chosen[key] for key in expected} == expected


@pytest.mark.parametrize(("channels", "streams"), [(512, False), (1024, True)])
def test_inference_keeps_a_larger_output_in_cache(channels, streams):
    assert plan(32, channels, 196, 4, 2)["streams"]
    chosen = plan(32, channels, 196, 4, 2, sums=False)
    assert (chosen["streams"], chosen["planar"]) == (streams, not streams)


@pytest.mark.parametrize(
    "arguments", [(0, 1, 1, 4, 1), (1, 1, 1, 3, 1), (1, 1, 1, 4, 0), (2**30, 2**30, 1, 4, 1)]
)
def test_impossible_requests_are_refused(arguments):
    with pytest.raises(ValueError, match="must"):
        plan(*arguments)
