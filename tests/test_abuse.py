"""Malformed, aliased and overlapping arguments: an error or a result, and never a crash.

scripts/sanitize runs these under ASan and UBSan, which also see the faults that do not crash.
"""

import math

import pytest
import torch
from backends import BACKENDS
from cases import DTYPES, NATIVE_LAYOUTS, Case, build, check_call, lay_out, native_call
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from bnext import _native
from bnext.call import Call, Saved
from bnext.routes.kernels import wants_gates

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
lengths = pytest.mark.parametrize(
    "examples",
    [pytest.param(80, id="quick"), pytest.param(4000, id="long", marks=pytest.mark.slow)],
)


def freed(tensor):
    """FSDP frees a tensor's memory like this, and leaves its shape and offset."""
    tensor = lay_out(tensor, "planar", offset=3)
    tensor.untyped_storage().resize_(0)
    return tensor


TENSOR_FAULTS = {
    "scalar": lambda t: t.flatten()[0],
    "flat": lambda t: t.flatten(),
    "more_axes": lambda t: t[..., None],
    "many_axes": lambda t: t.reshape(*t.shape, *[1] * 40),
    "shorter": lambda t: t.flatten()[1:] if t.dim() < 2 else t[..., 1:],
    "longer": lambda t: torch.cat([torch.atleast_1d(t)] * 2),
    "empty": lambda t: torch.atleast_1d(t)[:0],
    "vast_and_empty": lambda t: t.new_empty(2**31, 0, 2**31),
    "reversed": lambda t: t.permute(list(reversed(range(t.dim())))),
    "gapped": lambda t: lay_out(t, "gapped"),
    "misaligned": lambda t: lay_out(t, "planar", offset=1),
    "one_address": lambda t: t.as_strided(t.shape, [0] * t.dim()),
    "overlapping": lambda t: t.as_strided(t.shape, [1] * t.dim()),
    "negated": lambda t: t._neg_view(),
    "zero_tensor": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype, device=t.device),
    "freed": freed,
    "nan": lambda t: torch.full_like(t, math.nan if t.is_floating_point() else 1),
    "every_bit_set": lambda t: (t.flatten().view(torch.uint8) | 255).view(t.dtype).view(t.shape),
    "meta": lambda t: t.to("meta"),
    "cpu": lambda t: t.cpu(),
    "fake": lambda t: FakeTensorMode().from_tensor(t),
    "sparse": lambda t: t.to_sparse(),
    "nested": lambda t: torch.nested.nested_tensor([t, t]),
    **{
        str(dtype): lambda t, dtype=dtype: t.to(dtype)
        for dtype in (
            *DTYPES,
            torch.int64,
            torch.uint8,
            torch.bool,
            torch.complex64,
            torch.float8_e5m2,
        )
    },
}
OTHER_VALUES = [
    None,
    True,
    False,
    -1,
    0,
    2,
    11,
    255,
    2**31,
    2**70,
    math.nan,
    math.inf,
    -1e300,
    "",
    [],
    (0, 0, 0),
    (-1, 5, 1),
]
# What the binding may raise. Anything else, a SystemError for one, is a fault in it.
ERRORS = (RuntimeError, TypeError, ValueError)


def spoil(fault, tensor):
    return TENSOR_FAULTS[fault](tensor.clone())


ENTRY_POINTS = ("forward", "statistics", "apply", "backward")


def valid_arguments(native, case, device):
    """By name, all that the entry points take."""
    built = build(case, device)
    call = native_call(built)
    gated = wants_gates(call)
    y, stats, gates = native.forward(call, True, gated, None)
    return {
        **call._asdict(),
        **call.fusion._asdict(),
        "stats": stats,
        "gates": gates,
        "strides": y.stride() if gated else None,
        "gated": gated,
        "grad": built.grad,
        "needs": (True, True, True, case.residual),
    }


def call_or_refuse(native, entry_point, valid, changes, aliased=False):
    state = [valid[name] for name in ("running_mean", "running_var", "counter")]
    before = [tensor.clone() for tensor in state]
    given = valid | changes
    given["fusion"] = changes.get("fusion", (given["activation"], given["parameter"]))
    call = Call(*map(given.get, Call._fields))
    saved = Saved(call, given["stats"], given["gates"], given["strides"])
    arguments = {
        "forward": (call, True, given["gated"], given["strides"]),
        "statistics": (call,),
        "apply": (saved, given["gated"]),
        "backward": (saved, given["grad"], given["needs"]),
    }
    try:
        results = getattr(native, entry_point)(*arguments[entry_point])
    except ERRORS as error:
        if str(error).startswith("a race"):  # the emulator's report: a GPU would give some result
            assert aliased, error
            return
        assert all(map(torch.equal, state, before)), "a refused call changed the layer"
    else:
        like = given["grad"] if call.x is None else call.x
        assert entry_point == "statistics" or results[0] is None or results[0].shape == like.shape


@pytest.mark.parametrize("fault", TENSOR_FAULTS)
def test_each_tensor_spoilt_in_turn(backend, fault):
    case = Case((3, 4, 5), activation="relu", residual=True, mask="random")
    valid = valid_arguments(backend.native, case, backend.device)
    for entry_point in ENTRY_POINTS:
        for name, tensor in valid.items():
            if torch.is_tensor(tensor):
                call_or_refuse(backend.native, entry_point, valid, {name: spoil(fault, tensor)})


@lengths
def test_malformed_calls(backend, examples):
    cases = st.builds(
        Case,
        shape=st.sampled_from([(4, 4), (3, 4, 5), (2, 17, 3, 3), (4, 1, 4)]),
        dtype=st.sampled_from(DTYPES),
        layout=st.sampled_from(NATIVE_LAYOUTS),
        training=st.booleans(),
        activation=st.sampled_from([None, "relu", "gelu"]),
        residual=st.booleans(),
        mask=st.sampled_from([None, "random"]),
    )
    # pybind11's TypeError prints every argument, and torch crashes when it prints a freed tensor.
    faults = [fault for fault in TENSOR_FAULTS if fault != "freed"]
    changes = st.sampled_from(["alias", "inside", "value"] * 10 + faults)

    @settings(max_examples=examples)
    @given(cases, st.sampled_from(ENTRY_POINTS), st.data())
    def survives(case, entry_point, data):
        valid = valid_arguments(backend.native, case, backend.device)
        tensors = [each for each in valid.values() if torch.is_tensor(each)]
        changed, aliased = {}, False
        for name in data.draw(st.sets(st.sampled_from(list(valid)), min_size=1, max_size=3)):
            # Another argument, a corner of one, a spoilt copy, or no tensor at all.
            other = tensors[data.draw(st.integers(0, len(tensors) - 1))]
            own = valid[name] if torch.is_tensor(valid[name]) else other
            change = data.draw(changes)
            aliased |= change in ("alias", "inside")
            if change == "value":
                changed[name] = data.draw(st.sampled_from(OTHER_VALUES))
            elif change == "inside" and other.numel() >= own.numel():
                changed[name] = other.as_strided(own.shape, own.stride())
            else:
                changed[name] = spoil(change, own) if change in TENSOR_FAULTS else other
        call_or_refuse(backend.native, entry_point, valid, changed, aliased)

    survives()


@lengths
def test_inputs_that_overlap_themselves_and_each_other(backend, examples):
    """x, the residual and the parameters are arbitrary views of one buffer."""

    @settings(max_examples=examples // 4)
    @given(st.lists(st.integers(2, 6), min_size=2, max_size=5), st.sampled_from(DTYPES), st.data())
    def agrees_with_the_oracle(shape, dtype, data):
        case = Case(tuple(shape), dtype, activation="silu", residual=True, eps=0.1)
        call = build(case, backend.device)
        memory = build(Case((2, 1, 300), dtype), backend.device).grad.flatten().clone()
        for name in ("x", "residual", "weight", "bias", "grad"):
            sizes = getattr(call, name).shape
            strides = data.draw(st.tuples(*[st.integers(0, 20)] * len(sizes)))
            setattr(call, name, memory.as_strided(sizes, strides, data.draw(st.integers(0, 20))))
        check_call(call)

    agrees_with_the_oracle()


@pytest.mark.parametrize("value", [1, 3, 1000, 2**31 - 1])
@pytest.mark.parametrize(
    "backend", [each for each in BACKENDS if not each.id.startswith("cpu")], indirect=True
)
def test_any_forced_plan_is_clamped_to_one_that_works(backend, value):
    knobs = dict.fromkeys(["slab_channels", "threads", "slots", "lookahead"], value)
    knobs["team"] = min(value, 20)  # a streaming team can be any size, and takes time to match
    for knob, setting in knobs.items():
        backend.native.force_cuda_plan(backend.variant, **{knob: setting})
        for layout in NATIVE_LAYOUTS:
            check_call(build(Case((9, 24, 40), layout=layout), backend.device))


@pytest.mark.parametrize("name", ["", "avx9000", "\0"])
def test_an_unknown_instruction_set_changes_nothing(name):
    before = _native.kernels.instruction_set()
    with pytest.raises(ValueError, match="instruction set"):
        _native.kernels.use_instruction_set(name)
    assert _native.kernels.instruction_set() == before
