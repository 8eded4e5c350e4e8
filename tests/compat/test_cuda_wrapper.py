"""Inductor's code for CUDA, generated from fake tensors, so that it needs no GPU."""

import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._inductor import config
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from bnext.call import Call, Fusion
from bnext.routes import library

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")

H100 = SimpleNamespace(
    name="H100", major=9, minor=0, multi_processor_count=132, warp_size=32, total_memory=80 << 30,
    regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, gcnArchName="",
    max_threads_per_block=1024,
)  # fmt: skip


def wrapper(function, *shapes):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    with mode:
        inputs = [torch.empty(shape, device="cuda", dtype=torch.float16) for shape in shapes]
    with (
        mock.patch.multiple(
            torch.cuda,
            get_device_properties=lambda *_: H100,
            get_device_capability=lambda *_: (9, 0),
            current_device=lambda: 0,
        ),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value=""),
        mock.patch("torch._inductor.scheduler.has_triton", return_value=True),
        mock.patch.object(
            DeviceProperties,
            "create",
            return_value=DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048),
        ),
        config.patch(compile_threads=1),
    ):
        with mode:
            graph = make_fx(function, select_decomp_table())(*inputs)
        lowering = GraphLowering(graph, inputs, mode.shape_env)
        with (
            V.set_fake_mode(mode),
            V.set_graph_handler(lowering),
            V.set_debug_handler(DebugContext()),
        ):
            lowering.run(*inputs)
            return lowering.codegen()[0].value


@pytest.mark.parametrize("shape", [(8, 16, 55, 55), (8, 16, 1501)], ids=str)
def test_the_operators_get_dense_tensors(shape):
    def step(x, grad):
        call = Call(
            x.sin(), residual=x.cos(), batch_stats=True, eps=1e-5, fusion=Fusion("silu", 1.0)
        )
        y, stats, _ = library.forward(call, False, None)
        return library.backward(call, grad * y, stats, None, None, (True, False, False, True))[0]

    code = wrapper(step, shape, shape)
    assert code.count("torch.ops.bnext.forward.default(") == 1
    assert code.count("torch.ops.bnext.backward.default(") == 1
    allocations = re.findall(rf"empty_strided_cuda\({re.escape(str(shape))}, (\(.*?\))", code)
    assert set(allocations) == {str(torch.empty(shape, device="meta").stride())}
