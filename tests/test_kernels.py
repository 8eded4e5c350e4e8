"""One table of cases, on every back end, against the float64 oracle."""

from itertools import combinations, cycle, permutations, product

import pytest
import torch
from backends import BACKENDS, poisoning
from cases import DTYPES, ELEMENT_TENSORS, NATIVE_LAYOUTS, OTHER_LAYOUTS, Case, check
from oracle import ACTIVATIONS, DIFFERENTIABLE

import bnext

HALVES = (torch.float16, torch.bfloat16)
MODES = (True, False)

# One of each kind of element functor: nothing, gate bits, and a slope recomputed under a mask.
FUSIONS = (
    {},
    {"activation": "relu", "residual": True},
    {"activation": "silu", "residual": True, "mask": "random"},
)


def features():
    """Each dtype, layout, mode and kind of activation, with and without residual and mask."""
    shapes = cycle([(3, 8, 4, 6), (2, 24, 3, 3), (3, 5, 19)])
    for dtype, layout, training, activation, residual, mask in product(
        DTYPES, NATIVE_LAYOUTS, MODES, [None, "relu", "silu"], [False, True], [None, "random"]
    ):
        yield Case(next(shapes), dtype, layout, training, activation, residual, mask)


def activations():
    """Each activation in each dtype and layout. The other options take turns."""
    options = cycle(
        [
            {},
            {"residual": True},
            {"training": False},
            {"residual": True, "mask": "lengths"},
            {"training": False, "residual": True},
        ]
    )
    for activation, dtype, layout in product(ACTIVATIONS, DTYPES, NATIVE_LAYOUTS):
        yield Case((3, 16, 5, 8), dtype, layout, activation=activation, **next(options))


def shapes():
    """Channel counts and planes that no vector width divides, and every rank."""
    odd_channels = [(37, 1, 3, 3), (11, 3, 7, 5), (5, 65, 3, 2), (3, 1001, 2)]
    odd_planes = [(33, 6, 2), (5, 16, 7, 7), (5, 7, 7, 7), (3, 8, 13, 13), (2, 3, 33, 33)]
    even = [(4, 8, 14, 14), (2, 64, 8, 8), (1, 2, 64, 80), (1, 136, 4, 4)]
    ranks = [(2, 4, 3, 5, 6), (2, 3, 2, 3, 2, 3), (9, 8, 1, 1), (2, 4, 1, 9)]
    tables = [(2, 5), (2500, 1), (1200, 2), (1031, 3), (300, 24), (67, 65), (4, 1001), (3, 4104)]
    laid_out = [
        *product(odd_channels + odd_planes + even + ranks, NATIVE_LAYOUTS),
        *product(tables, ["planar"]),
    ]
    dtypes = cycle(DTYPES)
    for (shape, layout), fusion in product(laid_out, FUSIONS):
        yield Case(shape, next(dtypes), layout, **fusion)
    for (shape, layout), fusion in zip(laid_out, cycle(FUSIONS), strict=False):
        yield Case(shape, next(dtypes), layout, training=False, **fusion)


def misalignments():
    """Each tensor off its alignment alone, then all together."""
    choices = [*((name,) for name in ELEMENT_TENSORS), ELEMENT_TENSORS]
    offsets = cycle([1, 2, 3])
    for names, dtype, layout in product(choices, DTYPES, NATIVE_LAYOUTS):
        fusion = FUSIONS[2 if "mask" in names or "residual" in names else 1]
        yield Case((3, 16, 4, 4), dtype, layout, misaligned=names, offset=next(offsets), **fusion)


def needed_gradients():
    """Every subset, the empty one included."""
    subsets = [names for size in range(5) for names in combinations(DIFFERENTIABLE, size)]
    layouts = cycle([*NATIVE_LAYOUTS * 2, "planar"])
    for needs, training, activation in product(subsets, MODES, [None, "relu", "gelu"]):
        yield Case(
            (3, 8, 12), torch.float32, next(layouts), training, activation, True, needs=needs
        )


def parameters():
    """Absent, strided and half-precision parameters and buffers."""
    shape = (4, 19, 6)
    absences = [("weight",), ("bias",), ("weight", "bias")]
    for absent, layout, training in product(absences, NATIVE_LAYOUTS, MODES):
        yield Case(shape, layout=layout, training=training, activation="relu", absent=absent)
    for layout in NATIVE_LAYOUTS:
        yield Case(shape, layout=layout, absent=("buffers",))
        yield Case(shape, layout=layout, absent=("weight", "bias", "buffers"))
        yield Case(shape, layout=layout, training=False, vector_layout="expanded")
    for layout, training in product(NATIVE_LAYOUTS, MODES):
        yield Case(shape, layout=layout, training=training, vector_layout="gapped")
        yield Case(shape, torch.float64, layout, training, parameter_dtype=torch.float32)
    for dtype, training in product(HALVES, MODES):
        for pair in [(dtype, dtype), (dtype, torch.float32), (torch.float32, dtype)]:
            yield Case(
                shape, dtype, training=training, parameter_dtype=pair[0], buffer_dtype=pair[1]
            )


def strides():
    """Tensors that are not dense, or whose orders differ from the input's."""
    layouts = NATIVE_LAYOUTS + OTHER_LAYOUTS
    fusions = cycle(FUSIONS[1:])
    for layout, other in product(layouts, layouts):
        yield Case((3, 4, 5, 2), layout=layout, grad_layout=other)
        yield Case((3, 4, 5, 2), layout=layout, residual_layout=other, **next(fusions))
    for layout, other in product([*NATIVE_LAYOUTS, "reversed", (0, 1, 3, 2)], OTHER_LAYOUTS):
        yield Case((3, 4, 5, 2), layout=layout, mask="random", mask_layout=other)
    for order in permutations(range(3)):
        yield Case((4, 8, 6), torch.bfloat16, order, grad_layout="planar", **FUSIONS[2])
    for dtype, (layout, other) in product(DTYPES, permutations(NATIVE_LAYOUTS)):
        yield Case((2, 70, 3, 43), dtype, layout, grad_layout=other)  # transposed in partial tiles


def masks():
    """Padding, whole blocks without a valid value, and too few values for a variance."""
    dtypes = cycle([torch.float32, torch.bfloat16, torch.float32])
    for mask, layout in product(["lengths", "none", "one", "all"], NATIVE_LAYOUTS):
        yield Case((5, 4, 400), next(dtypes), layout, mask=mask)
        yield Case((3, 9, 7), next(dtypes), layout, activation="relu", residual=True, mask=mask)
        yield Case((3, 9, 7), next(dtypes), layout, False, "sigmoid", mask=mask)
    for mask in ["random", "none", "one"]:
        yield Case((50, 8), mask=mask)


GROUPS = (
    features,
    activations,
    shapes,
    misalignments,
    needed_gradients,
    parameters,
    strides,
    masks,
)
TABLE = {case: f"{group.__name__}-{case}" for group in GROUPS for case in group()}


@pytest.mark.parametrize("case", TABLE, ids=TABLE.get)
def test_case(backend, case):
    check(backend, case)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["rows", "channels", "plane"])
def test_every_tail(backend, dtype, axis):
    """Every remainder of the widest vector: 32 halves on the CPU, 8 on CUDA."""
    lengths = range(2, 11) if backend.emulated else range(2, 35)
    for length, fusion in zip(lengths, cycle(FUSIONS), strict=False):
        shape = [(length, 3), (5, length), (2, 3, length)][axis]
        check(backend, Case(shape, dtype, **fusion))


# Enough work for several threads, and for several blocks of a real card.
LARGE_SHAPES = [(8, 32, 28, 28), (16, 264, 7, 7), (2, 3, 181, 183), (9000, 24)]
# More than fits in an H100's shared memory, so that resident plans overflow or take turns.
HUGE_SHAPES = [(32, 64, 112, 112), (64, 1024, 14, 14), (128, 2048, 7, 7), (3, 3, 1201, 1203)]


def sized(shapes):
    dtypes = cycle([torch.float32, torch.bfloat16, torch.float16, torch.bfloat16, torch.float64])
    return [
        Case(shape, next(dtypes), layout, **fusion)
        for shape, layout, fusion in product(shapes, NATIVE_LAYOUTS, FUSIONS)
        if len(shape) > 2 or layout == "planar"
    ]


@pytest.mark.parametrize("case", sized(LARGE_SHAPES), ids=str)
def test_large(backend, case):
    check(backend, case)


@pytest.mark.parametrize("case", sized(HUGE_SHAPES), ids=str)
@pytest.mark.parametrize(
    "backend", [each for each in BACKENDS if each.id.startswith("cuda")], indirect=True
)
def test_huge(backend, case):
    """The float64 oracle needs a GPU at this size."""
    check(backend, case)


def test_the_table_runs_on_the_usual_allocator_and_its_memory_is_poisoned(backend):
    with torch.autograd.profiler.profile() as profile:
        x = torch.ones(2, 3, device=backend.device)
        bnext.batch_norm(x, None, None, training=True)
    assert "aten::empty_like" not in {event.name for event in profile.function_events}
    for dtype in DTYPES:
        assert poisoning(torch.zeros_like)(x.to(dtype)).isnan().all()
