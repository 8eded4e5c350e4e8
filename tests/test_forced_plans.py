"""The CUDA kernels under random plans, which reach paths that the planner keeps for other sizes."""

import math
from contextlib import nullcontext
from dataclasses import replace

import pytest
from backends import BACKENDS
from cases import DTYPES, NATIVE_LAYOUTS, Case, check
from emulator import CARDS, as_card
from hypothesis import given, settings
from hypothesis import strategies as st

SETTINGS = {
    "slab_channels": [1, 2, 3, 4, 8, 16, 32, 64],
    "team": [2, 3, 7, 33, 132],
    "threads": [32, 64, 96, 256, 512],
    "blocks_per_sm": [1, 4],
    "slots": [0, 9, 12],
    "persists": [0, 1, 1],
    "refill": [0, 1, 5, 999],
    "lookahead": [0, 3, 999],
    "relays": [0, 1],
}
plans = st.fixed_dictionaries(
    {}, optional={name: st.sampled_from(values) for name, values in SETTINGS.items()}
)


@st.composite
def cases(draw, elements, widening):
    channels = draw(st.sampled_from([1, 3, 10, 24, 40, 65])) * draw(st.sampled_from([1, widening]))
    inner = draw(st.sampled_from([2, 16, 49, 61, 200]))
    batch = math.ceil(elements / draw(st.sampled_from([1, 3, 10])) / channels / inner)
    return Case(
        (batch + 1, channels, inner),
        draw(st.sampled_from(DTYPES)),
        draw(st.sampled_from([*NATIVE_LAYOUTS, "channels_last"])),
        activation=draw(st.sampled_from([None, "relu", "relu6", "silu"])),
        residual=draw(st.booleans()),
        mask=draw(st.sampled_from([None, None, "random", "lengths"])),
    )


@pytest.mark.parametrize(
    "backend", [each for each in BACKENDS if not each.id.startswith("cpu")], indirect=True
)
@pytest.mark.parametrize(
    "examples", [pytest.param(40, id="quick"), pytest.param(600, id="long", marks=pytest.mark.slow)]
)
def test_random_plans(backend, examples):
    @settings(max_examples=examples if backend.emulated else 4 * examples)
    @given(
        cases(60_000, 1) if backend.emulated else cases(12_000_000, 16),
        plans,
        st.booleans(),
        st.none() | st.sampled_from(list(CARDS)) if backend.emulated else st.none(),
    )
    def agrees_with_the_oracle(case, plan, as_image, card):
        if as_image:  # at rank 3, channels_last is transposed first
            case = replace(case, shape=(*case.shape, 1))
        backend.native.force_cuda_plan(backend.variant, **plan)
        with as_card(backend.native, card, sms=4) if card else nullcontext():
            check(backend, case)

    agrees_with_the_oracle()
