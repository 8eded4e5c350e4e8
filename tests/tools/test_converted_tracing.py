"""Converted models under torch's compilers and tracers."""

from functools import partial

import pytest
import torch
from comparison import assert_same, fusions, images, kernel_calls, pair, residual_block, unit
from torch import nn
from torch.utils.checkpoint import checkpoint

models = pytest.importorskip("torchvision.models")
layers = pytest.importorskip("timm.layers")

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


@pytest.fixture
def twins():
    torch.compiler.reset()
    return pair(
        nn.Sequential(
            unit(nn.SiLU()),
            residual_block(downsample=True),
            models.mobilenetv2.InvertedResidual(4, 4, 1, 1),
            models.inception.BasicConv2d(4, 4, kernel_size=1),
            layers.ConvNormAct(4, 4, act_layer="gelu"),
        )
    )


@pytest.mark.parametrize("training", [True, False])
def test_compile(twins, training):
    stock, converted = (model.train(training) for model in twins)
    converted.compile(fullgraph=True, backend="aot_eager")
    assert_same(converted, stock, images())


def test_compile_uses_the_fused_operator(twins):
    """At the root, and for blocks that are compiled one by one and must share their code."""
    graphs = []
    options = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph.code) or graph}
    with kernel_calls() as calls:
        torch.compile(twins[1], **options)(images())
    assert [what for what, _, _ in calls] == fusions(twins[1], images())
    assert len(graphs) == 1 and "torch.nn.functional.batch_norm" not in graphs[0]
    for _ in range(3):
        torch.compile(pair(residual_block())[1], **options)(images())
    assert len(graphs) == 2


def test_a_graph_break_leaves_every_layer_compiled():
    class Break(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x

    def convolutions_compiled(model):
        nodes = []
        torch.compiler.reset()
        torch.compile(model, backend=lambda graph, _: nodes.extend(graph.graph.nodes) or graph)(x)
        return sum(node.target is torch.conv2d for node in nodes)

    others = [nn.Softplus(), nn.Tanhshrink(), nn.SELU(), nn.CELU(), nn.Softsign(), nn.Hardshrink()]
    x = images()
    stock, converted = pair(unit(nn.ReLU(), Break(), *others, Break(), residual_block()))
    assert convolutions_compiled(converted) >= convolutions_compiled(stock) >= 2
    assert_same(converted, stock, x)


@pytest.mark.parametrize("strict", [False, True])
def test_export(twins, strict):
    stock, converted = (model.eval() for model in twins)
    x = images()
    programs = [torch.export.export(model, (x,), strict=strict) for model in (converted, stock)]
    torch.testing.assert_close(programs[0].module()(x), stock(x))
    assert "bnext" not in str(programs[0].graph)
    if not strict or torch.__version__ >= (2, 14):
        torch.testing.assert_close(torch.export.unflatten(programs[0])(x), stock(x))


@pytest.mark.parametrize("training", [True, False])
def test_script(twins, training):
    stock, converted = (model.train(training) for model in twins)
    modules = list(converted.modules())
    assert_same(torch.jit.script(converted), stock, images())
    assert list(converted.modules()) == modules


def test_script_of_an_overloaded_forward():
    stock, converted = pair(models.DenseNet(4, (1, 1), 8).eval())
    x = images(2, 3, 16, 16)
    torch.testing.assert_close(torch.jit.script(converted)(x), stock(x))


def test_script_of_a_class_that_was_defined_in_a_function():
    def double(x):
        return 2 * x

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.bn = nn.BatchNorm2d(4)

        def forward(self, x):
            return double(self.bn(x).relu())

    stock, converted = pair(Block())
    assert fusions(converted, images()) == ["relu"]
    assert_same(torch.jit.script(converted), stock, images())


def test_trace(twins):
    stock, converted = (model.eval() for model in twins)
    x = images()
    torch.testing.assert_close(torch.jit.trace(converted, images())(x), stock(x))


def test_fx_records_the_stock_model(twins):
    stock, converted = (torch.fx.symbolic_trace(model) for model in twins)
    assert converted.code == stock.code
    assert_same(converted, stock, images())


def test_feature_extraction_finds_the_same_nodes():
    from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

    stock, converted = pair(nn.Sequential(unit(nn.ReLU6()), residual_block()))
    assert get_graph_node_names(converted) == get_graph_node_names(stock)
    x = images()
    actual, expected = (
        create_feature_extractor(m, ["0.1", "1.add"])(x) for m in (converted, stock)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(twins, reentrant):
    stock, converted = twins
    for model in twins:
        model.forward = partial(checkpoint, model.forward, use_reentrant=reentrant)
    with kernel_calls() as calls:
        assert_same(converted, stock, images())
    assert sum(fused == "add + relu" for fused, _, _ in calls) == 2


def test_per_sample_gradients(twins):
    x = images().unsqueeze(1)
    actual, expected = (
        torch.vmap(torch.func.grad(lambda x, m=model: m(x).sin().sum()))(x)
        for model in (twins[1].eval(), twins[0].eval())
    )
    torch.testing.assert_close(actual, expected)
