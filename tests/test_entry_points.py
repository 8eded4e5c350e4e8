"""`statistics` and `apply` beside `forward`, and what a call keeps for backward."""

from itertools import product

import pytest
import torch
from cases import DTYPES, NATIVE_LAYOUTS, Case, build, check, forward, lay_out, native_call
from oracle import ACTIVATIONS, DIFFERENTIABLE, assert_close, expected

import bnext
from bnext.call import Saved
from bnext.routes.kernels import wants_gates

CASES = [
    Case((5, 19, 6, 7), dtype, layout, training, *fusion)
    for (dtype, fusion), layout, training in product(
        zip(
            DTYPES,
            [("gelu", True, "random"), (None,), ("relu", True), ("relu6", False, "lengths")],
            strict=True,
        ),
        (*NATIVE_LAYOUTS, "reversed"),
        [True, False],
    )
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_apply_repeats_forward_to_the_bit(backend, case):
    call = native_call(build(case, backend.device))
    gated = wants_gates(call)
    y, stats, _ = backend.native.forward(call, True, gated, None)
    again, _ = backend.native.apply(Saved(call, stats, None, None), False)
    torch.testing.assert_close(again, y, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_statistics_then_apply_equal_the_oracle(backend, case):
    built = build(case, backend.device)
    reference, call = expected(built), native_call(built)
    saved = Saved(call, backend.native.statistics(call), None, None)
    y, gates = backend.native.apply(saved, wants_gates(call))
    dx, *_ = backend.native.backward(
        saved._replace(gates=gates), built.grad, (True,) + (False,) * 3
    )
    for name, actual in [("y", y), ("grad_x", dx), ("running_var", call.running_var)]:
        assert_close(actual, reference[name], name)
    assert call.counter == case.training


@pytest.mark.parametrize("activation", [None, "relu", "relu6"])
@pytest.mark.parametrize("layout", [*NATIVE_LAYOUTS, "reversed"])
@pytest.mark.parametrize("needs", [("x",), ("x", "bias", "residual")], ids=str)
def test_a_frozen_layer_keeps_a_bit_per_element_at_most(backend, activation, layout, needs):
    options = {"residual": len(needs) > 1, "needs": needs, "grad_layout": "planar"}
    case = Case((4, 24, 8, 9), torch.float32, layout, False, activation, **options)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        call = build(case, backend.device)
        call.x.requires_grad_()
        forward(call)
    assert sum(each.nbytes for each in kept) < call.x.nbytes / 8
    check(backend, case)


@pytest.mark.parametrize("layout", [*NATIVE_LAYOUTS, "reversed", "gapped"])
def test_the_residual_may_be_edited_after_relu(backend, layout):
    call = build(
        Case((3, 4, 5, 2), layout=layout, activation="relu", residual=True), backend.device
    )
    reference = expected(call)["grad_x"]
    call.x.requires_grad_()
    y = forward(call)
    call.residual.neg_()
    assert_close(*torch.autograd.grad(y, call.x, call.grad), reference)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("residual", [False, True], ids=["alone", "residual"])
@pytest.mark.parametrize("how", ["create_graph", "batched"])
def test_every_backward_uses_the_gates_of_its_forward(device, activation, residual, how):
    """A third of the values sit at the mean, where rounding decides the side of the kink."""
    x = ((torch.arange(96) % 3)[:, None] * torch.rand(64)).to(device).requires_grad_()
    layer = bnext.BatchNorm1d(64, device=device)
    y = layer(x, ACTIVATIONS[activation][0], torch.zeros_like(x) if residual else None)
    inputs, grad = [x, *layer.parameters()], torch.rand_like(y)
    usual = torch.autograd.grad(y, inputs, grad, retain_graph=True)
    if how == "batched":
        other = [
            each[0] for each in torch.autograd.grad(y, inputs, grad[None], is_grads_batched=True)
        ]
    else:
        other = torch.autograd.grad(y, inputs, grad, create_graph=True)
    for actual, reference in zip(other, usual, strict=True):
        assert_close(actual, reference)


@pytest.mark.parametrize("shape", [(4, 1, 1, 1), (1, 4, 1), (2, 2)], ids=str)
@pytest.mark.parametrize("layout", ["planar", "reversed"])
def test_parameters_of_any_shape(device, shape, layout):
    call = build(Case((3, 4, 5)), device)
    reference = expected(call)
    call.weight, call.bias = (lay_out(t.view(shape), layout) for t in (call.weight, call.bias))
    call.running_mean = call.running_mean.view(shape)
    leaves = [getattr(call, name).requires_grad_() for name in DIFFERENTIABLE[:3]]
    gradients = torch.autograd.grad(forward(call), leaves, call.grad)
    for name, actual in zip(DIFFERENTIABLE, gradients, strict=False):
        assert_close(actual.flatten(), reference[f"grad_{name}"].flatten(), name)
    assert_close(call.running_mean.flatten(), reference["running_mean"])


def test_the_profiler_names_each_call(device):
    layer, x = bnext.BatchNorm1d(4, device=device), torch.randn(3, 4, device=device)
    with torch.profiler.profile() as profile:
        layer(x, "relu", x.requires_grad_()).sum().backward()
        with torch.no_grad():
            layer(x)
    assert [
        each.name
        for each in profile.events()
        if each.name.startswith("bnext") and each.device_type.name == "CPU"
    ] == [
        "bnext::batch_norm+add+relu forward",
        "bnext::batch_norm+add+relu backward",
        "bnext::batch_norm forward",
    ]
