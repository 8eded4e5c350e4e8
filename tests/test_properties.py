"""Random shapes, strides, dtypes and options against the oracle. The seed is fixed."""

import math

import pytest
import torch
from cases import DTYPES, ELEMENT_TENSORS, NATIVE_LAYOUTS, OTHER_LAYOUTS, Case, check
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import ACTIVATIONS, DIFFERENTIABLE

# Powers of two and their neighbours are where tiles end.
EDGES = [2**power + step for power in range(3, 12) for step in (-1, 0, 1)]


def subsets(names):
    return st.lists(st.sampled_from(names), unique=True).map(tuple)


@st.composite
def shapes(draw, most_elements):
    """At least two values per channel, and any axis may be the long one."""
    sizes = []
    for _ in range(draw(st.integers(2, 5))):
        room = most_elements // math.prod(sizes)
        sizes.append(min(room, draw(st.integers(1, 12) | st.sampled_from(EDGES))))
    shape = draw(st.permutations(sizes))
    if math.prod(shape) == shape[1]:
        shape[0] = 2
    return tuple(shape)


@st.composite
def cases(draw, most_elements):
    shape = draw(shapes(most_elements))
    dtype = draw(st.sampled_from(DTYPES))
    training = draw(st.booleans())
    layouts = st.sampled_from(NATIVE_LAYOUTS * 2 + OTHER_LAYOUTS) | st.permutations(
        range(len(shape))
    ).map(tuple)
    # Sums over many elements do not fit float16.
    vector_dtypes = st.sampled_from(
        [None, torch.float32, None if dtype == torch.float16 else dtype]
    )
    return Case(
        shape,
        dtype,
        draw(layouts),
        training,
        activation=draw(st.sampled_from(list(ACTIVATIONS))),
        residual=draw(st.booleans()),
        mask=draw(st.none() | st.sampled_from(["random", "lengths", "none", "one", "all"])),
        grad_layout=draw(st.none() | layouts),
        residual_layout=draw(st.none() | layouts),
        mask_layout=draw(st.none() | layouts),
        vector_layout=draw(st.sampled_from(["planar", "gapped"])),
        parameter_dtype=draw(vector_dtypes),
        buffer_dtype=draw(vector_dtypes),
        absent=draw(subsets(["weight", "bias", "buffers"] if training else ["weight", "bias"])),
        needs=draw(st.just(DIFFERENTIABLE) | subsets(DIFFERENTIABLE)),
        misaligned=draw(st.just(()) | subsets(ELEMENT_TENSORS)),
        offset=draw(st.integers(1, 9)),
        momentum=draw(st.sampled_from([0.3, 0.0, 1.0])),
        # With few values the variance can be tiny, and the gradient then is all cancellation.
        eps=0.1,
    )


@pytest.mark.parametrize(
    ("examples", "most_elements"),
    [
        pytest.param(60, 5000, id="quick"),
        pytest.param(3000, 40000, id="long", marks=pytest.mark.slow),
    ],
)
def test_random_cases(backend, examples, most_elements):
    @settings(max_examples=examples)
    @given(cases(most_elements))
    def agrees_with_the_oracle(case):
        check(backend, case)

    agrees_with_the_oracle()
