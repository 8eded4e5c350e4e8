"""The rules for the buffers, which the kernels and the formula share."""

import pytest
import torch
from backends import BACKENDS, INSTALLED, Backend, formula_only
from oracle import assert_close
from torch.optim.swa_utils import update_bn

import bnext

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(
    params=[
        *(each for each in BACKENDS if each.values[0][0] == "cpu" or each.values[0][1] == "auto"),
        pytest.param(None, id="formula"),
    ]
)
def device(request):
    """Every CPU build, the CUDA kernels and the formula."""
    if request.param is None:
        with formula_only():
            yield "cpu"
        return
    kind, variant = request.param
    native = request.getfixturevalue("emulator") if kind == "emulated" else INSTALLED
    with Backend(kind, variant, native).selected() as backend:
        yield backend.device


def units_off(buffer, truth):
    info = torch.finfo(buffer.dtype)
    spacing = truth.abs().clamp(min=info.smallest_normal).log2().floor().exp2() * info.eps
    return ((buffer - truth).abs() / spacing).max()


@HALVES
@pytest.mark.parametrize("momentum", [0.1, 0.01, 0.002])
def test_half_precision_buffers_converge(device, dtype, momentum):
    """The last channel's variance is subnormal in float16."""
    spread = torch.tensor([3, 1, 0.1, 0.004])
    x = (torch.randn(16, 4) * spread + torch.tensor([10, -4, 0.3, 0])).to(device, dtype)
    layer = bnext.BatchNorm1d(4, momentum=momentum, device=device, dtype=dtype)
    truths = {"running_mean": x.double().mean(0), "running_var": x.double().var(0)}
    for name, truth in truths.items():
        getattr(layer, name).copy_(truth * (1 + 60 * torch.finfo(dtype).eps))
    with torch.no_grad():
        for _ in range(round(5 / momentum)):
            layer(x)
    for name, truth in truths.items():
        assert getattr(layer, name).dtype == dtype
        assert units_off(getattr(layer, name), truth) < 3


def test_half_precision_buffers_converge_without_a_counter(device):
    mean, variance = torch.ones(2, 3, device=device, dtype=torch.bfloat16)
    for x in (torch.randn(800, 64, 3) + 10).to(mean):
        bnext.batch_norm(x, mean, variance, training=True, momentum=0.01)
    assert units_off(mean, torch.tensor(10.0)) < 4


@HALVES
def test_dithering_is_reproducible_and_leaves_exact_values(device, dtype):
    x = torch.randn(20, 8, 40).to(device, dtype)
    first, second = (bnext.BatchNorm1d(40, device=device, dtype=dtype) for _ in range(2))
    for layer in (first, second):
        for batch in x:
            layer(batch)
    second.momentum = 0.0
    for batch in x:
        second(batch)
    assert torch.equal(first.running_mean, second.running_mean)
    assert torch.equal(first.running_var, second.running_var)


@pytest.mark.parametrize("spoilt", range(3))
def test_a_cumulative_average_is_right_or_nan(device, spoilt):
    batches = (torch.randn(3, 50, 2) + torch.tensor([100, 200, 600]).view(3, 1, 1)).to(device)
    batches[spoilt, 0, 0] = torch.inf
    layer = bnext.BatchNorm1d(2, device=device)
    update_bn(batches, layer)
    assert layer.running_mean[0].isnan() and layer.running_var[0].isnan()
    assert_close(layer.running_mean[1], batches[..., 1].mean())


@pytest.mark.parametrize("narrow", ["mean", "variance"])
def test_each_buffer_is_judged_by_its_own_dtype(device, narrow):
    x = torch.tensor([[1000.0, 1], [-998, -1]], device=device, dtype=torch.float16)
    state = {"mean": torch.zeros(2, device=device), "variance": torch.ones(2, device=device)}
    state[narrow] = state[narrow].half()
    bnext.batch_norm(x, *state.values(), training=True, momentum=1.0)
    fits = narrow == "mean"
    assert state["mean"].tolist() == [1 if fits else 0, 0]
    assert_close(state["variance"], torch.tensor([2 * 999.0**2 if fits else 1, 2]))
