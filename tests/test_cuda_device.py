"""What only a real GPU can show: streams, graphs, repeatability, size and a whole network."""

import copy
import subprocess
import sys

import pytest
import torch
from backends import BACKENDS, needs_cuda_kernels, needs_gpu
from cases import Case, build, check, native_call, run
from oracle import assert_close
from torch import nn

import bnext
from bnext.call import Saved

pytestmark = [needs_gpu, needs_cuda_kernels]
on_every_plan = pytest.mark.parametrize(
    "backend", [each for each in BACKENDS if each.id.startswith("cuda")], indirect=True
)

FUSED = {"activation": "relu", "residual": True}
# Large enough to fill the device, overflow the ring and take several rounds.
LARGE = [
    Case((64, 256, 56, 56), torch.bfloat16, "channels_last", **FUSED),
    Case((96, 48, 112, 112), torch.float32, **FUSED),
    Case((256, 1024, 7, 7), torch.float16, **FUSED),
    Case((64, 65, 57, 57), torch.float16, "channels_last", activation="silu", mask="random"),
    Case((48, 99, 6001), torch.bfloat16, mask="lengths", **FUSED),
    Case((20_000, 1001), torch.float64),
]
# Small enough for compute-sanitizer: each variant of the kernel, and each kind of tiling.
SANITIZED = [
    Case((8, 64, 28, 28), torch.bfloat16, "channels_last", **FUSED),
    Case((8, 6, 56, 56), torch.float32),
    Case((32, 24, 7, 7), torch.float16, activation="gelu", residual=True),
    Case((5, 3, 61, 61), torch.bfloat16, "channels_last", mask="random", **FUSED),
    Case((5, 7, 1501), torch.float16, activation="silu", mask="lengths"),
    Case((67, 1001), torch.float64, **FUSED),
    Case((8, 16, 14, 14), torch.float32, training=False, misaligned=("x", "grad"), **FUSED),
    Case((8, 16, 14, 14), torch.float16, training=False, activation="relu", needs=("x",)),
    Case((8, 16, 14, 14), torch.bfloat16, parameter_dtype=torch.bfloat16),
]


def same_bits(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


@on_every_plan
@pytest.mark.parametrize("case", LARGE, ids=str)
def test_large_inputs_are_right_and_repeat_to_the_bit(backend, case):
    check(backend, case)
    first = run(build(case, "cuda"))
    for _ in range(3):
        assert same_bits(first, run(build(case, "cuda")))


@on_every_plan
@pytest.mark.parametrize("case", SANITIZED, ids=str)
@pytest.mark.parametrize("threads", [0, 32])
def test_for_the_sanitizers(backend, case, threads):
    """With few threads and slots, even these inputs overflow the ring."""
    settings = {"threads": threads, "slots": 9, "persists": 1} if threads else {}
    backend.native.force_cuda_plan(backend.variant, **settings)
    check(backend, case)
    call = native_call(build(case, "cuda"))
    backend.native.apply(Saved(call, backend.native.statistics(call), None, None), False)


@on_every_plan
def test_work_follows_the_current_stream(backend):
    case = LARGE[2]
    reference = run(build(case, "cuda"))
    call, side = build(case, "cuda"), torch.cuda.Stream()
    values = call.x.clone()
    call.x.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would see the zeros
        call.x.copy_(values)
        results = run(call)
    side.synchronize()
    assert same_bits(reference, results)


@on_every_plan
def test_two_streams_at_once(backend):
    calls = [build(case, "cuda") for case in LARGE[:2]]
    references = [run(call)["grad_x"] for call in calls]
    streams = [torch.cuda.Stream() for _ in calls]
    torch.cuda.synchronize()
    for _ in range(20):
        latest = []
        for call, stream in zip(calls, streams, strict=True):
            with torch.cuda.stream(stream):
                latest.append(run(call)["grad_x"])
    torch.cuda.synchronize()
    assert all(map(torch.equal, references, latest))


@on_every_plan
@pytest.mark.parametrize("momentum", [0.1, None])
def test_graph_replay_equals_eager(backend, momentum):
    def step(layer, x):
        y = layer(x, activation="relu", residual=skip)
        return y.detach(), *torch.autograd.grad(y, [x, layer.weight], skip)

    skip = torch.randn(32, 64, 28, 28, device="cuda").to(memory_format=torch.channels_last)
    x = torch.zeros_like(skip, requires_grad=True)
    eager = bnext.BatchNorm2d(64, momentum=momentum).cuda()
    captured, graph = copy.deepcopy(eager), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step(captured, x)
    for shift in range(3):
        x.detach().normal_(shift)
        graph.replay()
        assert all(map(torch.equal, outputs, step(eager, x.detach().requires_grad_())))
    assert same_bits(eager.state_dict(), captured.state_dict())
    assert captured.num_batches_tracked == 3


@pytest.mark.parametrize("layout", ["planar", "channels_last", "one_channel"])
def test_over_two_to_the_31_elements(layout):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    # Copies of a small batch have its statistics, and so its outputs.
    shape = (2, 1, 64, 64) if layout == "one_channel" else (2, 64, 8, 8)
    order = torch.channels_last if layout == "channels_last" else torch.contiguous_format
    small = [torch.randn(shape, device="cuda").bfloat16() for _ in range(2)]
    copies = 2**31 // small[0].numel() + 3
    x, grad = (each.repeat(copies, 1, 1, 1).contiguous(memory_format=order) for each in small)
    y = bnext.BatchNorm2d(shape[1]).cuda()(x.requires_grad_(), activation="silu")
    (grad_x,) = torch.autograd.grad(y, x, grad)

    exact = small[0].double().requires_grad_()
    exact_y = nn.functional.silu(nn.functional.batch_norm(exact, None, None, training=True))
    exact_y.backward(small[1].double())
    for actual, reference in (y.detach(), exact_y.detach()), (grad_x, exact.grad):
        for extreme in torch.amin, torch.amax:
            assert_close(extreme(actual.unflatten(0, (copies, 2)), 0), reference)
    del x, y, grad, grad_x, actual
    torch.cuda.empty_cache()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_resnet_under_autocast_follows_stock(dtype):
    models = pytest.importorskip("torchvision.models")
    labels = torch.arange(64, device="cuda") % 10
    patterns = torch.randn(10, 3, 64, 64, device="cuda")
    batches = [patterns[labels] + 3 * torch.randn(64, 3, 64, 64, device="cuda") for _ in range(30)]

    def train(model):
        optimiser = torch.optim.SGD(model.parameters(), 0.003, momentum=0.9)
        scaler, losses = torch.amp.GradScaler(init_scale=2.0**10), []
        for step, batch in enumerate(batches):
            with torch.autocast("cuda", dtype):
                logits = model(batch.to(memory_format=torch.channels_last))
                loss = nn.functional.cross_entropy(logits, labels)
            optimiser.zero_grad()
            overflow = torch.inf if step == 3 else 1  # the scaler must skip this step
            scaler.scale(loss * overflow).backward()
            scaler.step(optimiser)
            scaler.update()
            losses.append(loss.detach())
        return torch.stack(losses)

    stock = models.resnet18(num_classes=10).cuda().to(memory_format=torch.channels_last)
    ours = bnext.convert(copy.deepcopy(stock))
    expected, actual = train(stock), train(ours)
    assert expected[-1] < expected[0] - 0.15
    # Training amplifies rounding, so only the first steps agree closely.
    torch.testing.assert_close(actual[:5], expected[:5], rtol=0, atol=0.02)
    assert (actual - expected).abs().mean() < 0.04
    assert all(each.isfinite().all() for each in ours.state_dict().values())


ON_SIXTEEN_SMS = """
import sys, torch, torch.cuda.green_contexts, bnext
x = torch.randn(32, 64, 56, 56, device="cuda").to(memory_format=torch.channels_last)
layer = bnext.BatchNorm2d(64).cuda()
bnext._native.kernels.force_cuda_plan("grid")
expected = layer(x)  # the limits of the whole card are now cached
torch.cuda.synchronize()
context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
graph, stream = torch.cuda.CUDAGraph(), context.Stream()
captured = sys.argv[1] == "captured"
with torch.cuda.graph(graph, stream=stream) if captured else torch.cuda.stream(stream):
    y = layer(x)
if captured:
    with torch.cuda.stream(stream):
        graph.replay()
stream.synchronize()
torch.testing.assert_close(y, expected)
"""


@pytest.mark.parametrize("how", ["eager", "captured"])
def test_a_grid_on_a_green_context(how):
    """In a process of its own, because a grid that does not fit would wait for ever."""
    subprocess.run([sys.executable, "-c", ON_SIXTEEN_SMS, how], check=True, timeout=30)
