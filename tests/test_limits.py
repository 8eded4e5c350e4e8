"""Very large inputs, very long runs, and no memory left."""

import gc
import itertools
import math
import resource
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from cases import UNDER_ASAN, Case, build, forward, native_call
from oracle import assert_close, expected
from torch.utils._python_dispatch import TorchDispatchMode

import bnext


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "axis"),
    [
        (Case((16, 3, 113, 113), torch.bfloat16), 0),
        (
            Case(
                (16, 8, 71, 71), torch.bfloat16, "channels_last", activation="relu", residual=True
            ),
            0,
        ),
        (Case((200_001, 3), torch.float16, activation="silu", mask="random"), 0),
        (Case((1, 1, 600_001), torch.bfloat16, activation="relu", residual=True), 2),
    ],
    ids=str,
)
def test_over_2_to_the_31_elements(device, case, axis):
    """Repeating a batch changes neither its statistics nor its results. This takes 10 GB."""
    call = build(case, device)
    # To save memory, one tensor is the input, the residual and the gradient.
    call.grad = call.x.clone()
    call.residual = call.x if case.residual else None
    reference = expected(call)
    assert torch.equal(call.grad.nan_to_num(), call.x.nan_to_num()), "a value lies on the kink"
    copies = 2**31 // math.prod(case.shape) + 2

    def repeated(tensor):
        return None if tensor is None else torch.cat([tensor] * copies, min(axis, tensor.dim() - 1))

    def assert_repeats(actual, name):
        first, *others = actual.detach().chunk(copies, axis)
        assert_close(first, reference[name], name)
        assert all(torch.equal(first, other) for other in others), name

    call.grad = repeated(call.x)
    call.x, call.mask = call.grad.detach().requires_grad_(), repeated(call.mask)
    call.residual = call.grad if case.residual else None
    assert call.x.numel() > 2**31
    call.weight.requires_grad_()
    y = forward(call)
    assert_repeats(y, "y")
    assert_close(call.running_mean, reference["running_mean"])
    edge = torch.autograd.graph.get_gradient_edge(y)
    del y
    grad_x, grad_weight = torch.autograd.grad([edge], [call.x, call.weight], [call.grad])
    assert_repeats(grad_x, "grad_x")
    assert_close(grad_weight / copies, reference["grad_weight"])


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.parametrize("steps", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_memory_stays_flat(device, steps):
    layer = bnext.BatchNorm1d(8, momentum=None, device=device)
    x = torch.randn(4, 8, 16, device=device, requires_grad=True)
    mask = x.detach()[:, 0] > 0
    calls = itertools.cycle(
        [
            lambda: layer(x),
            lambda: layer(x, activation="relu", residual=x),
            lambda: layer(x[..., ::2], activation="gelu", mask=mask[:, ::2]),
        ]
    )

    def usage_after(count):
        for step in range(count):
            next(calls)().sum().backward()
            if step % 10 == 0:
                with pytest.raises(RuntimeError):
                    layer(x[:, :4])
        gc.collect()
        on_device = torch.cuda.memory_allocated() if device == "cuda" else 0
        return sys.getallocatedblocks(), sys.getrefcount(x), resident_bytes(), on_device

    before, after = usage_after(300), usage_after(steps)
    objects, references, resident, on_device = (b - a for a, b in zip(before, after, strict=True))
    assert objects < 1000  # the interpreter's caches fill up to about 200, or 600 with CUDA
    assert references == on_device == 0
    assert resident < 2**20
    assert layer.num_batches_tracked == 300 + steps


class FailingAllocation(TorchDispatchMode):
    """Lets `successes` new tensors through, then fails as torch's allocator does."""

    def __init__(self, successes):
        super().__init__()
        self.left = successes

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "empty" in operator.name() or "clone" in operator.name():
            if self.left == 0:
                raise torch.OutOfMemoryError("out of memory")
            self.left -= 1
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("layout", ["planar", "channels_last", "gapped"])
def test_each_allocation_failing_in_turn_leaves_the_buffers(backend, layout):
    case = Case((9, 8, 200), layout=layout, residual=True, mask="random", mask_layout="reversed")
    call = build(case, backend.device)
    call = native_call(replace(call, activation="relu"))
    state = [call.running_mean, call.running_var, call.counter]
    before = [tensor.clone() for tensor in state]
    for successes in itertools.count():
        try:
            with FailingAllocation(successes):
                backend.native.forward(call, True, True, None)
            break
        except torch.OutOfMemoryError:
            assert all(map(torch.equal, state, before))
    assert successes >= 3  # y, the statistics and the gates
    assert state[2] == 1


def run_out_of_memory():
    """Raise the address-space limit until a step fits. Workspace dominates at this shape."""
    layer = bnext.BatchNorm1d(500_000)
    x = torch.randn(4, 500_000, requires_grad=True)
    bnext.BatchNorm1d(500)(torch.randn(4000, 500))  # starts the threads
    before = [tensor.clone() for tensor in layer.buffers()]
    limits = resource.getrlimit(resource.RLIMIT_AS)
    for failures in range(200):
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (failures + 1) * 2**20, limits[1]))
        try:
            y = layer(x)
            break
        except (MemoryError, RuntimeError):
            pass
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        assert all(map(torch.equal, layer.buffers(), before))
    assert failures > 0
    assert layer.num_batches_tracked == 1
    assert_close(y[:, :100], torch.nn.BatchNorm1d(100).double()(x[:, :100].double()))


@pytest.mark.skipif(UNDER_ASAN, reason="ASan aborts instead")
def test_really_running_out_of_memory_leaves_the_layer_as_it_was():
    subprocess.run([sys.executable, __file__], check=True, timeout=120)


if __name__ == "__main__":
    run_out_of_memory()
