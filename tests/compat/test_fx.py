import pytest
import torch
from torch import fx, nn
from twins import Packed, Padded, assert_same, images, ran_on_kernels, sequences, step, twins

import bnext


@pytest.mark.parametrize("traced_in_training", [True, False])
def test_mode_stays_switchable(device, traced_in_training):
    ours, stock = twins(device, traced_in_training)
    graph = fx.symbolic_trace(ours)
    for training in (True, False):
        x = images(device)
        assert_same(step(graph.train(training), x), step(stock.train(training), x))
    assert ran_on_kernels(graph(x))


def test_hook_runs_once():
    ours, stock = twins()
    for model in (ours, stock):
        model.plain.register_forward_hook(lambda module, inputs, output: output + 1)
    x = images()
    assert_same(fx.symbolic_trace(ours)(x), stock(x))


def test_mask():
    ours = Padded()
    stock = Packed(ours)
    x, mask = sequences()
    assert_same(step(fx.symbolic_trace(ours), x, mask), step(stock, x, mask))


def test_function_and_module_activations():
    layer = bnext.BatchNorm2d(3, dtype=torch.float64)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            y = self.layer(x, nn.LeakyReLU(0.4))
            return bnext.batch_norm(y, None, None, training=True, activation=nn.ELU(0.2))

    x = images()
    assert_same(fx.symbolic_trace(Model())(x), Model()(x))


def test_container_as_the_root():
    model = bnext.BatchNormAct(bnext.BatchNorm1d(4, dtype=torch.float64), "sigmoid")
    graph = fx.symbolic_trace(model)
    x, mask = sequences()
    assert_same(graph(x, x, mask), model(x, x, mask))
    assert_same(graph(x.nan_to_num()), model(x.nan_to_num()))


def test_torchvision_feature_extraction():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    nodes = ["plain", "pair.bn", "pair.act"]
    ours, stock = (extraction.create_feature_extractor(model, nodes) for model in twins())
    for training in (False, True):
        x = images()
        assert_same(ours.train(training)(x), stock.train(training)(x))
    assert_same(ours.state_dict(), stock.state_dict())
