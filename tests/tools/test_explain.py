"""What `explain` says, and that it leaves no trace."""

import copy

import pytest
import torch
from comparison import images, pair, residual_block, unit
from test_rewrite import block_class
from torch import nn

import bnext

pytest.importorskip("torchvision")

REASONS = {
    "return self.bn(x)": "nothing follows it",
    "return self.bn(x).softmax(1)": "followed by softmax",
    "return self.act(self.drop(self.bn(x)))": "followed by dropout",
    "y = self.bn(x)\nreturn self.smooth(y) * y": "its output is read more than once: silu, mul",
    "y = self.bn(x)\nn = y.shape\nreturn self.act(y)": "read more than once: shape, relu",
    "return self.bn(x) + x.mean(0)": "its residual has another shape or dtype",
    "y = x * 2\ny += self.bn(x)\nreturn y": "it is added, in place, to another tensor",
    "return self.bn2(self.conv(x)) + self.bn(x)": "the other batch norm of the sum took",
    "y = self.bn(x)\nx.sum()\nreturn self.act(y)": "other code of Block runs before the relu",
    "try:\n return self.act(self.bn(x))\nfinally:\n pass": "Block.forward is missing, or cannot",
    "return self.act(self.bn2(x))": "not called on these inputs",
}


@pytest.mark.parametrize("body", REASONS)
def test_reason(body):
    row = bnext.explain(pair(block_class(body)())[1], images()).rows[0]
    assert row.layer == "bn" and not row.fused_with and REASONS[body] in row.note


@pytest.mark.parametrize(
    "body",
    [
        "y = self.unit(x)\ny += self.bn(self.conv(x))\nreturn self.act(y)",
        "return self.act(self.unit(x) + self.bn2(self.conv(x)) + self.bn(self.conv(x)))",
        "return self.act(self.unit(x) + self.bn(self.conv(x)) + x)",
        "y = 0\ny += self.unit(x)\ny += self.bn(self.conv(x))\ny += 0\nreturn self.act(y)",
    ],
)
def test_a_sum_of_branches(body):
    explanation = bnext.explain(pair(block_class(body)())[1], images())
    assert explanation.fused_share == 1
    told = {row[2:] for row in explanation.rows if "not called" not in row.note}
    assert told - {("add", "")} == {
        ("add + relu", ""),
        ("", "the other batch norm of the sum took the addition"),
    }


class Doubling(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


def test_rows_and_share():
    model = nn.Sequential(unit(nn.ReLU()), unit(nn.Tanh()), nn.MaxPool2d(2), Doubling(4), nn.ReLU())
    x = images(2, 4, 4, 4).float()
    assert bnext.explain(model, x).rows[0] == ("0.1", "stock", "", "not converted")
    assert "fuse=False" in bnext.explain(bnext.convert(model, fuse=False), x).rows[0].note
    model[1][1].register_forward_hook(lambda *_: None)
    explanation = bnext.explain(bnext.convert(model), input=x)
    assert explanation.rows == [
        ("0.1", "bnext", "relu", ""),
        ("1.1", "bnext", "", "a BatchNorm2d on the way has a hook or its own forward"),
        ("3", "stock", "", "Doubling has a forward of its own, which may compute something else"),
    ]
    assert explanation.fused_share == 4 / 9
    assert "3 batch norms: 2 on bnext's kernels, 1 fused" in explanation


def test_layers_that_were_built_as_bnext():
    model = bnext.BatchNormAct(bnext.BatchNorm2d(4), "silu").double()
    explanation = bnext.explain(model, images(), images())
    assert explanation.rows == [("bn", "bnext", "add + silu", "")]
    assert explanation.fused_share == 1


def test_without_inputs_it_claims_no_fusion():
    explanation = bnext.explain(pair(unit(nn.ReLU()))[1])
    assert explanation.rows == [("1", "bnext", "", "")] and explanation.fused_share is None


def test_it_leaves_everything_as_it_was():
    _, model = pair(nn.Sequential(nn.ReLU(inplace=True), residual_block(), nn.Dropout()))
    x = images()
    loss = model(x.clone()).sum()
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    buffers = list(model.buffers())
    bnext.explain(model, x)
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before)
    assert all(a is b for a, b in zip(model.buffers(), buffers, strict=True))
    assert not bnext.modules.observers
    loss.backward()
