"""Inputs on which a careless batch norm, stock's included, is silently wrong."""

import functools
from dataclasses import replace
from itertools import permutations, product

import pytest
import torch
from cases import DTYPES, NATIVE_LAYOUTS, Case, build, check, check_call, forward, run
from oracle import ACTIVATIONS, assert_close, expected

each_layout = pytest.mark.parametrize("layout", NATIVE_LAYOUTS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def images(backend):
    """Many values per channel, as far as the back end's speed allows."""
    return (32, 8, 56, 56) if backend.kind == "cuda" else (8, 4, 40, 40)


def test_gradient_of_a_transposed_view_at_batch_one(backend):
    call = build(Case((1, 3, 4, 5), torch.float64), backend.device)
    call.grad = call.grad.new_empty_strided(call.grad.shape, (15, 1, 15, 3)).copy_(call.grad)
    check_call(call)


@pytest.mark.parametrize("shape", [(1, 3, 4, 5), (2, 3, 1, 5)], ids=str)
def test_every_pair_of_stride_orders(device, shape):
    for layout, grad_layout in product(permutations(range(4)), repeat=2):
        call = build(Case(shape, torch.float64, layout, grad_layout=grad_layout), device)
        reference = expected(call)["grad_x"]
        assert_close(run(call, ["x"])["grad_x"], reference, f"{layout} and {grad_layout}")


@each_layout
@pytest.mark.parametrize(
    ("dtype", "mean"),
    [(torch.float32, 1e4), (torch.float32, -1e6), (torch.float64, 1e9), (torch.float16, 500)],
    ids=str,
)
def test_large_mean(backend, layout, dtype, mean):
    x = torch.randn(images(backend), dtype=torch.float64) + mean
    check(backend, Case(x.shape, dtype, layout, eps=1e-5), x)


@each_layout
def test_large_mean_under_a_mask(backend, layout):
    x = torch.randn(6, 4, 700) + 1e6
    check(backend, Case(x.shape, layout=layout, mask="lengths", eps=1e-5), x)


@each_layout
def test_large_running_mean(backend, layout):
    x = torch.randn(4, 8, 30) + 1e6
    call = build(Case(x.shape, layout=layout, training=False), backend.device, x)
    call.running_mean += 1e6
    check_call(call)


@functools.cache
def tall_table(rows):
    x = torch.randn(rows, 2, generator=torch.Generator().manual_seed(0))
    return x, *torch.var_mean(x.double(), 0)


def test_variance_of_a_tall_table(backend):
    x, variance, mean = tall_table(2**17 if backend.emulated else 2**24)
    call = build(Case((2, 2), momentum=1.0), backend.device)
    call.x = x.to(backend.device)
    forward(call)
    assert_close(call.running_var, variance)
    assert_close(call.running_mean, mean)


@each_layout
@each_dtype
def test_constant_channel_gives_the_bias(backend, layout, dtype):
    x = torch.full(images(backend), 100.1)
    call = build(Case(x.shape, dtype, layout, eps=1e-5), backend.device, x)
    assert_close(forward(call), call.bias.view(-1, 1, 1).expand(x.shape))


@each_layout
@pytest.mark.parametrize("place", [0, -1], ids=["first", "last"])
def test_spike(backend, layout, place):
    x = torch.randn(images(backend))
    x[place, :, place, place] = 1e4
    check(backend, Case(x.shape, layout=layout, eps=1e-5), x)


@each_layout
def test_mean_that_drifts_along_the_batch(backend, layout):
    shape = images(backend)
    x = torch.randn(shape) + 1e3 * torch.arange(shape[0]).view(-1, 1, 1, 1)
    check(backend, Case(shape, layout=layout, eps=1e-5), x)


@each_layout
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        *((torch.float32, size) for size in (1e18, 1e19, 1e30, 3e38)),
        (torch.bfloat16, 1e30),
        (torch.float16, 6e4),
        (torch.float64, 1e200),
    ],
    ids=str,
)
def test_huge_values_never_give_a_finite_wrong_number(backend, layout, dtype, size):
    signs = torch.tensor([1.0, -1.0], dtype=torch.float64).repeat(4, 3, 40)
    case = Case(signs.shape, dtype, layout, absent=("weight", "bias"))
    call = build(case, backend.device, signs * size)
    y = forward(call).cpu()
    assert_close(torch.where(y.isnan(), signs.to(dtype), y), signs)
    assert call.running_var.isfinite().all()


@each_layout
def test_tiny_values(backend, layout):
    x = torch.randn(4, 8, 30) * 1e-12
    check(backend, Case(x.shape, layout=layout, eps=1e-30), x)


@each_layout
def test_sums_are_not_kept_in_half_precision(backend, layout):
    x = torch.rand((16, 3, 224, 224) if backend.kind == "cuda" else (4, 3, 112, 112))
    check(backend, Case(x.shape, torch.bfloat16, layout, parameter_dtype=torch.bfloat16), x)


@pytest.mark.parametrize("shape", [(66000, 2), (66000, 1, 2), (2, 66000)], ids=str)
def test_an_axis_over_65535(backend, shape):
    if backend.emulated and shape[1] > 65535:
        pytest.skip("too many blocks to emulate quickly")
    check(backend, Case(shape, torch.float16, activation="relu"))


@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("poison", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("place", [(0, 0), (3, 29)], ids=["first", "last"])
def test_overflow_stays_in_its_channel_and_its_batch(backend, layout, dtype, poison, place):
    call = build(Case((4, 8, 30), dtype, layout, activation="relu"), backend.device)
    reference = expected(call)
    before = {"running_mean": call.running_mean.clone(), "running_var": call.running_var.clone()}
    call.x[place[0], 2, place[1]] = poison
    results = run(call)

    others = [0, 1, 3, 4, 5, 6, 7]
    for name in ("y", "grad_x"):
        assert not results[name][:, 2].isfinite().any(), name
        assert_close(results[name][:, others], reference[name][:, others], name)
    for name, old in before.items():
        assert results[name][2] == old[2]
        assert_close(results[name][others], reference[name][others], name)


def test_half_precision_buffers_do_not_overflow(backend):
    x = torch.randn(4, 2, 30) * torch.tensor([[1.0], [1e4]])
    call = build(Case(x.shape, torch.float16, parameter_dtype=torch.float16), backend.device, x)
    reference = expected(call)
    before = call.running_var.clone()
    assert_close(forward(call), reference["y"])
    assert (call.running_var == before).tolist() == [False, True]


@each_layout
def test_an_infinity_in_eval_stays_in_its_element(backend, layout):
    call = build(Case((4, 8, 30), layout=layout, training=False), backend.device)
    reference = expected(call)
    call.x[1, 2, 3] = torch.inf
    results = run(call)
    assert (~results["y"].isfinite()).nonzero().tolist() == [[1, 2, 3]]
    assert_close(results["grad_x"], reference["grad_x"])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("residual", [False, True], ids=["alone", "residual"])
def test_activation_over_its_whole_range(backend, dtype, activation, residual):
    """Each value has its own channel, and so its own tolerance. The kinks are hit exactly."""
    sizes = torch.cat([torch.arange(0, 12, 0.125), torch.tensor([1e-20, 1e-4, 20, 90, 800, 1e10])])
    z = torch.cat([sizes, -sizes, torch.tensor([torch.nan])]).to(backend.device, dtype)[None]
    case = Case(z.shape, dtype, "planar", False, activation, residual, eps=0.0)
    call = build(case, backend.device, z)
    for name, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
        getattr(call, name).fill_(value)
    if residual:
        call.residual.zero_()
    results = run(call, ["x"])

    exact = z.double().requires_grad_()
    y = ACTIVATIONS[activation][1](exact)
    (grad,) = torch.autograd.grad(y, exact, call.grad.double())
    assert results["y"][0, -1].isnan()
    assert_close(results["y"][:, :-1], y[:, :-1], "y")
    assert_close(results["grad_x"][:, :-1], grad[:, :-1], "grad_x")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_output_is_rounded_to_nearest(backend, dtype):
    """Truncation would pass the tolerance, yet bias every layer of a network towards zero."""
    values = torch.cat([torch.randn(500) * 10 ** torch.randn(500).mul(3), torch.tensor([7e4, 0])])
    case = Case((2, len(values)), dtype, training=False)
    call = build(case, backend.device)
    call.weight.zero_()
    call.bias.copy_(values)
    assert torch.equal(forward(call).cpu(), values.to(dtype).expand(2, -1))


@pytest.mark.parametrize(
    "case",
    [
        Case((8, 16, 28, 28), layout="channels_last"),
        Case((8, 3, 61, 61), activation="relu", residual=True),
        Case((4000, 24), torch.bfloat16, activation="silu", mask="random"),
    ],
    ids=str,
)
def test_the_same_bits_on_every_run_and_thread_count(backend, case, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    runs = []
    for threads in (1, 2) if backend.emulated else (1, 2, 3, 7):
        call = build(case, backend.device)
        torch.set_num_threads(threads)
        runs.append(run(call))
    for other, name in product(runs[1:], runs[0]):
        assert torch.equal(other[name], runs[0][name]), name


@pytest.mark.parametrize("layout", ["planar", "channels_last"])
def test_a_gradient_with_a_large_mean(backend, layout):
    """The weight's gradient is then a small difference of large sums: exactly 0 under y.sum()."""
    call = build(Case((32, 4, 56, 56), layout=layout), backend.device)
    check_call(replace(call, grad=torch.randn_like(call.x) + 30))
    check_call(replace(call, grad=torch.ones_like(call.x)))
