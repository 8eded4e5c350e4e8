import re
import uuid
from dataclasses import replace
from functools import partial

import pytest
import torch
from backends import needs_gpu
from cases import Case, build, native_call
from functorch.compile import min_cut_rematerialization_partition
from oracle import DIFFERENTIABLE
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config as inductor_config
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from twins import Packed, Padded, assert_same, images, randomise, sequences, step, twins

import bnext
from bnext.routes import library


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def traced(model, **options):
    """Everything that torch.compile does but generate code, which takes far longer."""
    return torch.compile(model, backend="aot_eager_decomp_partition", fullgraph=True, **options)


def layer_twins(device, **options):
    ours = randomise(bnext.BatchNorm2d(3, device=device, dtype=torch.float64, **options))
    stock = nn.BatchNorm2d(3, device=device, dtype=torch.float64, **options)
    stock.load_state_dict(ours.state_dict())
    return bnext.BatchNormAct(ours, "relu"), bnext.BatchNormAct(stock, "relu")


def operators(model, x):
    found = []

    def record(graph, _):
        found.append(graph.code)
        return graph

    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    torch.compile(model, backend=backend, fullgraph=True)(x)
    return " ".join(found)


@pytest.mark.parametrize("training", [True, False])
def test_network_equals_stock(device, training):
    ours, stock = twins(device, training)
    compiled = traced(ours)
    for _ in range(2):
        x = images(device)
        assert_same(step(ours, x, run=compiled), step(stock, x))


def test_generated_code_equals_stock(device):
    ours, stock = layer_twins(device, momentum=None)
    compiled = torch.compile(ours, fullgraph=True)
    for _ in range(2):
        x = images(device).contiguous(memory_format=torch.channels_last)
        assert_same(step(ours, x, run=compiled), step(stock, x))
    recomputed = step(ours, x, run=lambda x: checkpoint(compiled, x, use_reentrant=False))
    assert_same(recomputed, step(stock, x, run=partial(checkpoint, stock, use_reentrant=False)))


def test_training_runs_on_the_kernels(device):
    ours, _ = layer_twins(device)
    assert "bnext.train" in operators(ours, images(device))


def test_inference_is_the_operator_that_compilers_fold(device):
    ours, stock = twins(device, training=False)
    x = images(device)
    with torch.no_grad():
        found = operators(ours, x)
        assert_same(traced(ours)(x), stock(x))
    assert "batch_norm" in found and "bnext" not in found


def test_dynamic_shapes_compile_once(device):
    ours, stock = layer_twins(device)
    compiled = traced(ours, dynamic=True)
    x = images(device, 4, 7)
    assert_same(step(ours, x, run=compiled), step(stock, x))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = images(device, 9, 4)
        assert_same(step(ours, x, run=compiled), step(stock, x))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "around"])
def test_checkpoint_updates_as_stock_and_allows_a_second_call(device, reentrant, inside):
    def checkpointed(block):
        return lambda x: checkpoint(block, x, use_reentrant=reentrant)

    def twice(model):
        run = traced(checkpointed(model)) if inside else checkpointed(traced(model))
        return step(model, x, run=lambda x: run(x) + run(x * x))

    x = images(device)
    assert_same(*map(twice, layer_twins(device)))


def test_backward_inside_a_compiled_step_around_a_broken_checkpoint(device):
    def run(model):
        def block(x):
            y = model(x)
            torch._dynamo.graph_break()
            return torch.compiler.disable(model)(y).sin()

        def whole(x):
            checkpoint(block, x, use_reentrant=False).sum().backward()
            return x * 1

        return step(model, x, run=torch.compile(whole, backend="aot_eager"))

    x = images(device)
    assert_same(*map(run, layer_twins(device)))


def test_overflow_leaves_its_channel_alone(device):
    ours, stock = layer_twins(device)
    before = ours.bn.running_var.clone()
    x = images(device)
    stock(x)
    x[0, 1, 2, 2] = torch.inf
    y = traced(ours)(x)
    assert not y[:, 1].isfinite().any()
    assert ours.bn.running_var[1] == before[1]
    assert_same(ours.bn.running_var[::2], stock.bn.running_var[::2])


def test_frozen_backward_uses_the_statistics_of_its_forward(device):
    ours, stock = layer_twins(device)
    compiled = traced(ours.eval())

    def then_train(x):
        y = compiled(x)
        ours.train()(x.detach() * 9 + 4)
        return y

    x = images(device)
    actual, expected = step(ours, x, run=then_train), step(stock.eval(), x)
    assert_same(actual["x.grad"], expected["x.grad"])
    assert_same(actual["gradients"], expected["gradients"])


def test_mask(device):
    ours = Padded().to(device)
    stock = Packed(ours)
    x, mask = sequences(device)
    assert_same(step(ours, x, mask, run=traced(ours)), step(stock, x, mask))


@pytest.mark.parametrize("shape", [(0, 3, 2, 2), (3, 3, 0, 2)])
def test_empty_batch_changes_nothing(device, shape):
    ours, _ = layer_twins(device)
    x = torch.empty(shape, device=device, dtype=torch.float64)
    assert_same(step(ours, x, run=traced(ours)), step(ours, x))
    assert ours.bn.num_batches_tracked == 0


def test_function_with_a_module_activation_and_a_broadcast_residual(device):
    activation = nn.ELU(0.3)

    def run(x):
        skip = x.mean((2, 3), keepdim=True)
        return bnext.batch_norm(x, None, None, training=True, activation=activation, residual=skip)

    x = images(device)
    expected = nn.functional.batch_norm(x, None, None, training=True) + x.mean((2, 3), True)
    assert_same(traced(run)(x), activation(expected))


def test_compiled_autograd_over_an_eager_forward(device):
    ours, stock = twins(device)
    x = images(device)
    compiler = torch.compile(backend="eager", fullgraph=True)
    with torch._dynamo.compiled_autograd._enable(compiler):
        actual = step(ours, x)
    assert_same(actual, step(stock, x))


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("batch_stats", [True, False])
def test_operators_pass_opcheck(device, batch_stats, gated):
    case = Case((2, 3, 5), layout="channels_last", training=batch_stats, residual=True)
    built = build(replace(case, activation="relu" if gated else "silu"), device)
    call = native_call(built)._replace(mask=torch.rand(2, 5, device=device) > 0.2)
    pure = call._replace(counter=None)
    if batch_stats:
        pure = pure._replace(running_mean=None, running_var=None)
    strides = built.x.stride() if gated else None
    y, stats, gates = library.forward(pure, gated, strides)
    leaves = {name: getattr(call, name).clone().requires_grad_() for name in DIFFERENTIABLE}
    for name, call_given, *own in [
        ("train", call, gated, strides),
        ("forward", pure, gated, strides),
        ("statistics", pure),
        ("apply", pure, stats, gated, strides),
        ("backward", pure, y, stats, gates, strides, (True, batch_stats, True, True)),
        ("batch_norm", call._replace(**leaves)),
    ]:
        arguments = "", *own, *library.flatten(call_given)
        torch.library.opcheck(getattr(torch.ops.bnext, name), arguments)


def test_transform_inside_the_graph(device):
    ours, stock = layer_twins(device, track_running_stats=False)
    x = images(device)
    gradient = traced(torch.func.grad(lambda x: ours(x).sin().sum()))
    assert_same(gradient(x), torch.func.grad(lambda x: stock(x).sin().sum())(x))


def test_forward_ad_around_a_graph_that_was_compiled_without(device):
    ours, stock = layer_twins(device)
    compiled = torch.compile(ours, backend="eager")
    x = images(device)
    assert_same(compiled(x), stock(x))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        assert_same(*(forward_ad.unpack_dual(model(dual)).tangent for model in (compiled, stock)))


def test_hooks_and_module_compile(device):
    ours, stock = layer_twins(device)
    for model in (ours, stock):
        model.bn.register_forward_hook(lambda module, inputs, output: output - 1)
    ours.compile(backend="aot_eager", fullgraph=True)
    x = images(device)
    assert_same(step(ours, x), step(stock, x))


def test_training_in_inference_mode(device):
    ours, stock = layer_twins(device)
    with torch.inference_mode():
        x = images(device)
        assert_same(traced(ours)(x), stock(x))
    assert_same(ours.state_dict(), stock.state_dict())


def test_freezing_folds_the_layer_into_its_convolution():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), bnext.BatchNormAct(bnext.BatchNorm2d(4), "relu"))
    randomise(model).eval()
    x = images(dtype=torch.float32)
    torch._dynamo.utils.counters.clear()
    with torch.no_grad(), inductor_config.patch(freezing=True):
        torch.testing.assert_close(torch.compile(model, fullgraph=True)(x), model(x))
    assert torch._dynamo.utils.counters["inductor"]["binary_folding"] > 0


def test_generated_code_is_one_call_per_layer_and_direction(device):
    def chain(layers):
        def run(x):
            x = layers[0](x, x)
            return layers[0](layers[1](x), x)

        return run

    ours, stock = (
        nn.ModuleList(each) for each in zip(*map(layer_twins, [device] * 2), strict=True)
    )
    compiled = torch.compile(chain(ours), fullgraph=True)
    x = images(device).contiguous(memory_format=torch.channels_last)
    actual, (forward, backward) = run_and_get_code(step, ours, x, run=compiled)
    assert_same(actual, step(stock, x, run=chain(stock)))
    assert forward.count("bnext.train.default(") == 3
    assert backward.count("bnext.backward.default(") == 3
    assert "async_compile.cpp" not in forward and "async_compile.triton" not in forward


@pytest.mark.parametrize("shape", [(7, 3), (4, 3, 5), (3, 3, 5, 6), (2, 3, 2, 3, 4)], ids=str)
def test_gates_survive_a_change_of_layout(device, shape):
    def run(x):
        return bnext.batch_norm(x, None, None, training=True, activation="relu", residual=x * x)

    def transposed(saved):
        return saved.mT.contiguous().mT if saved.shape == shape else saved

    x = torch.randn(shape, device=device, dtype=torch.float64)
    if len(shape) > 3:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    x.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(transposed, lambda saved: saved):
        y = torch.compile(run, backend="eager", fullgraph=True)(x)
    assert y.grad_fn.saved_tensors[-1].dtype == torch.uint8
    assert_same(*(torch.autograd.grad(each.sin().sum(), x) for each in (y, run(x))))


@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_memory_budget_updates_once_and_allows_a_second_call(device, budget):
    ours, stock = twins(device)
    compiled, x = traced(ours), images(device)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        actual = step(ours, x, run=lambda x: compiled(x) + compiled(x * x))
    assert_same(actual, step(stock, x, run=lambda x: stock(x) + stock(x * x)))


def test_selective_checkpoint_inside_the_graph(device):
    ours, stock = twins(device)
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
    compiled = traced(lambda x: checkpoint(ours, x, use_reentrant=False, context_fn=contexts))
    x = images(device)
    assert_same(
        step(ours, x, run=lambda x: compiled(x) + compiled(x * x)),
        step(stock, x, run=lambda x: stock(x) + stock(x * x)),
    )


def test_generated_code_without_buffers_or_parameters(device):
    ours, stock = layer_twins(device, affine=False, track_running_stats=False)
    compiled = torch.compile(lambda x: ours(x, x), fullgraph=True)
    x = images(device).contiguous(memory_format=torch.channels_last)
    assert_same(step(ours, x, run=compiled), step(stock, x, run=lambda x: stock(x, x)))


def test_graph_sees_the_buffers_before_and_after_the_update(device):
    def change(model, x):
        before = model.bn.running_mean * 2
        model(x)
        return model.bn.running_mean - before

    ours, stock = layer_twins(device)
    x = images(device)
    assert_same(torch.compile(change, fullgraph=True)(ours, x), change(stock, x))
    assert_same(ours.state_dict(), stock.state_dict())


def test_disk_cache_is_not_reused_after_a_rebuild(device, monkeypatch):
    def misses():
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        actual = step(ours, x, run=torch.compile(lambda x: ours(x, x), fullgraph=True))
        assert_same(actual, step(stock, x, run=lambda x: stock(x, x)))
        return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"]

    ours, stock = layer_twins(device)
    x = images(device).contiguous(memory_format=torch.channels_last)
    misses()
    assert misses() == 0
    monkeypatch.setattr(library, "REVISION", uuid.uuid4().hex)
    assert misses() == 2


def test_counter_that_the_kernels_cannot_write(device):
    ours, stock = (model.type(torch.float64).to(device) for model in layer_twins(device))
    x = images(device)
    assert_same(step(ours, x, run=traced(ours)), step(stock, x))


@needs_gpu
def test_cuda_graphs():
    torch._dynamo.utils.counters.clear()
    ours, stock = layer_twins("cuda", momentum=None)
    compiled = torch.compile(ours, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # warm-up, capture, replay
        torch.compiler.cudagraph_mark_step_begin()
        x = images("cuda")
        assert_same(step(ours, x, run=compiled), step(stock, x))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


@needs_gpu
@pytest.mark.parametrize("reentrant", [True, False])
def test_cuda_graphs_inside_a_checkpoint(reentrant):
    ours, stock = layer_twins("cuda", momentum=None)
    compiled = torch.compile(ours, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = images("cuda")
        actual = step(ours, x, run=lambda x: checkpoint(compiled, x, use_reentrant=reentrant))
        assert_same(actual, step(stock, x, run=partial(checkpoint, stock, use_reentrant=reentrant)))


def test_eager_after_the_recompile_limit(device):
    ours, stock = layer_twins(device)
    compiled = torch.compile(ours, backend="aot_eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        for batch in (2, 3, 4):
            x = images(device, batch)
            assert_same(step(ours, x, run=compiled), step(stock, x))


def test_generated_code_keeps_the_layout_of_its_convolutions():
    """Inductor makes these channels-last. It need only transpose the input and the weights."""
    layers = [(nn.Conv2d(72, 72, 3), bnext.BatchNorm2d(72)) for _ in range(2)]
    model = nn.Sequential(*(each for pair in layers for each in pair))
    _, (code,) = run_and_get_code(torch.compile(model), torch.randn(2, 72, 8, 8))
    outputs = re.findall(r"\(2, 72, 6, 6\), \((.*?)\)", code)
    assert set(outputs) == {"2592, 1, 432, 72"}
