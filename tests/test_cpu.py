"""What is particular to the CPU back end: each path of its plan, threads, and work in place."""

import contextlib
import math
import os
import subprocess
import sys
from dataclasses import replace
from itertools import permutations, product
from pathlib import Path

import pytest
import torch
from backends import BACKENDS, INSTALLED
from cases import Case, build, check, check_call, forward, run
from harness.memory import peak_bytes
from oracle import assert_close, expected

on_each_instruction_set = pytest.mark.parametrize(
    "backend", [each for each in BACKENDS if each.values[0][0] == "cpu"], indirect=True
)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def plan_of(case, count):
    samples, channels, *rest = case.shape
    inner = math.prod(rest) if case.layout == "planar" else 1
    outer = samples * math.prod(rest) // inner
    return INSTALLED.cpu_plan(outer, channels, inner, case.dtype.itemsize, count)


# Each path of the walker, at a size that several threads share, with what shows that it is taken.
PATHS = {
    "groups of planes": (Case((6, 150, 17, 17)), lambda p: p["planar"] and 1 < p["group"] < 20),
    "segments": (Case((3, 3, 181, 179)), lambda p: p["segments"] > 1 and p["block_parts"] > 1),
    "one channel": (Case((300_001, 1)), lambda p: p["planar"] and p["block_parts"] > 1),
    "planes as columns": (Case((19, 300, 7, 7)), lambda p: not p["planar"] and p["group"] < 300),
    "short planes in blocks": (Case((701, 131, 3)), lambda p: p["block_parts"] > 1),
    "folded planes": (Case((20_011, 3, 5)), lambda p: p["fold"] > 1 and p["block_parts"] > 1),
    "folded rows": (Case((90_001, 3)), lambda p: p["fold"] > 1 and p["block_parts"] > 1),
    "ragged rows": (Case((4_099, 65)), lambda p: p["fold"] * 65 % 32 and p["block_parts"] > 1),
    "wide rows": (Case((260, 2501)), lambda p: p["block_parts"] > 1 and p["channel_parts"] > 1),
}
FEATURES = [
    {"activation": "relu", "residual": True, "mask": "random"},
    {"activation": "silu", "mask": "lengths"},
    {"dtype": torch.bfloat16, "activation": "relu6", "training": False},
]


@on_each_instruction_set
@pytest.mark.parametrize("path", PATHS)
def test_each_path(backend, path):
    case, is_taken = PATHS[path]
    assert is_taken(plan_of(case, 16))
    with threads(2):
        for features in FEATURES:
            check(backend, replace(case, **features))


def assert_the_same_bits(make_call, counts):
    results = []
    for count in counts:
        call = make_call()
        with threads(count):
            results.append(run(call))
    for count, result in zip(counts, results, strict=True):
        for name, value in result.items():
            assert torch.equal(value, results[0][name]), f"{name} on {count} threads"


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("features", [{}, *FEATURES], ids=["plain", "gates", "smooth", "eval"])
def test_the_same_bits_on_any_number_of_threads(path, features):
    case = replace(PATHS[path][0], **features)
    assert_the_same_bits(lambda: build(case, "cpu"), [1, 2, 3, 7, 16, 64])


def with_bad_pivots(case):
    """The first and last channels hold an outlier at each place that a pivot is sampled from."""
    call = build(case, "cpu")
    samples, _, *rest = case.shape
    positions = math.prod(rest)
    for fraction in (0.1937, 0.5281, 0.8413):
        sample, position = divmod(int(fraction * samples * positions), positions)
        call.x.view(samples, -1, positions)[sample, [0, -1], position] = 12345.678
    return call


@pytest.mark.parametrize("path", PATHS)
def test_a_bad_pivot_is_replaced(path):
    case = PATHS[path][0]
    with threads(2):
        check_call(with_bad_pivots(case))
    assert_the_same_bits(lambda: with_bad_pivots(case), [1, 2, 16])


@on_each_instruction_set
@pytest.mark.parametrize(
    "case",
    [
        Case((5, 17, 12_368), activation="relu", residual=True),
        Case((54, 200, 14, 14), activation="gelu", mask="random"),
        Case((45_001, 24), activation="relu", residual=True, training=False),
        Case((33_001, 64), torch.bfloat16),
    ],
    ids=str,
)
def test_streamed_outputs(backend, case):
    assert plan_of(case, 1)["streams"]
    with threads(1):
        check(backend, case)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 77), (19, 40, 7, 7), (1001, 3), (37, 45)], ids=str)
def test_gates_survive_a_change_of_instruction_set(shape, dtype):
    call = build(Case(shape, dtype, activation="relu6", residual=True), "cpu")
    reference, before = expected(call), INSTALLED.instruction_set()
    leaves = call.x.requires_grad_(), call.residual.requires_grad_()
    try:
        for first, second in permutations(INSTALLED.instruction_sets(), 2):
            INSTALLED.use_instruction_set(first)
            y = forward(call)
            INSTALLED.use_instruction_set(second)
            grad_x, grad_residual = torch.autograd.grad(y, leaves, call.grad)
            assert_close(grad_x, reference["grad_x"])
            assert_close(grad_residual, reference["grad_residual"])
    finally:
        INSTALLED.use_instruction_set(before)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
def test_transposed_inputs_are_copied_exactly(dtype):
    """Around the sides of the squares and tiles that the copy moves."""
    sizes = [2, 3, 4, 7, 8, 9, 33, 64, 65, 131, 600]
    with threads(2):
        for channels, length in product(sizes, sizes):
            case = Case((2, channels, length), dtype, "channels_last", activation="silu")
            transposed, dense = build(case, "cpu"), build(case, "cpu")
            dense.x, dense.grad = dense.x.contiguous(), dense.grad.contiguous()
            for ours, reference in zip(run(transposed).values(), run(dense).values(), strict=True):
                assert torch.equal(ours, reference), case


@pytest.mark.parametrize(
    "layouts",
    [
        {"grad_layout": "channels_last"},
        {"grad_layout": "expanded"},
        {"layout": "channels_last", "grad_layout": "planar"},
    ],
    ids=str,
)
def test_one_odd_strided_tensor_takes_no_extra_memory(layouts):
    call = build(Case((8, 16, 500), **layouts), "cpu")
    assert peak_bytes(lambda: run(call), "cpu") < 2.05 * call.x.nbytes


def test_fewer_threads_than_were_asked_for():
    """OpenMP may grant a smaller team, whose threads then take several workers' shares each."""
    script = (
        "import torch, cases; torch.set_num_threads(7)\n"
        "for shape in [(6, 150, 17, 17), (4099, 129)]:\n"
        "    call = cases.build(cases.Case(shape, mask='random'), 'cpu')\n"
        "    many = cases.run(call)['grad_x']; torch.set_num_threads(1)\n"
        "    assert torch.equal(many, cases.run(call)['grad_x']); torch.set_num_threads(7)\n"
    )
    environment = os.environ | {"OMP_THREAD_LIMIT": "2"}
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, env=environment, check=True
    )
