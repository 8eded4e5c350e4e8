"""`convert` finds PReLU, an add after the activation, and sums of branches."""

import copy

import pytest
import torch
from comparison import assert_same, fusions, images, outcome, pair, residual_block, unit
from test_rewrite import block_class
from torch import nn
from torch.nn.utils import prune

import bnext
from bnext.saving import outputs

PROGRAMS = {
    "return F.mish(self.unit(x))": ["mish"],
    "return self.prelu(self.unit(x) + x)": ["add + prelu"],
    "return x + self.smooth(self.unit(x))": ["silu + add"],
    "y = self.prelu(self.unit(x))\ny += x\nreturn self.act(y)": ["prelu + add"],
    "return self.smooth(self.act(self.unit(x))) + x": ["relu"],
    "return self.act(self.unit(x)) + x + x": ["relu + add"],
    "return self.act(self.smooth(self.unit(x)) + self.units[0](x))": ["silu", "add + relu"],
    "return self.act(self.unit(x) + self.units[0](x))": ["", "add + relu"],
    "return self.act(self.bn(self.conv(x)) + self.bn2(self.conv(x)))": ["", "add + relu"],
    "return self.smooth(self.unit(x) + self.units[0](x) + self.bn(x))": ["", "add", "add + silu"],
    "r = self.bn(x)\nx = self.unit(x) + self.units[0](x)\nx += r\nreturn self.act(x)": [
        "",
        "",
        "add + relu",
    ],
    "y = 0\nfor each in self.units:\n y += each(x)\ny += 0\nreturn self.act(y)": [
        "",
        "add",
        "add + relu",
    ],
    "y = self.unit(x)\nr = self.units[0](x)\ny += r\nreturn self.act(y)": ["", "add + relu"],
    "return self.unit(x) + self.unit(x)": ["", "add"],
    # The branch has a second reader, which may edit it or run in another mode.
    "y = self.unit(x)\nr = self.units[0](x)\ny += r\nreturn self.act(y), r.mul_(2), r": [
        "",
        "add + relu",
    ],
    "y = self.unit(x)\nr = self.units[0](x)\nr.mul_(2)\ny += r\nreturn y": ["", ""],
    "y = self.unit(x)\nr = self.units[0](x)\ny += r\ntorch.set_grad_enabled(False)\nz = r * 2\n"
    "torch.set_grad_enabled(y.requires_grad)\nreturn y, r": ["", "add"],
    # A later branch edits what an earlier one has read.
    "x = x * 2\nreturn self.unit(x) + x + self.edits(x)": ["add", "add"],
    "with torch.no_grad():\n x = x * 2\n y = self.bn(x) + self.edits(x)\nreturn y + self.unit(x)": [
        "",
        "add",
        "add",
    ],
    "return self.unit(x) + self.pooled(x)": ["", ""],
}


def blocks(body, **options):
    block = block_class(body)()
    block.prelu, block.units = nn.PReLU(4), nn.ModuleList(unit() for _ in range(3))
    block.edits = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm2d(4))
    block.pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), unit())
    return pair(block, **options)


@pytest.mark.parametrize("body", PROGRAMS)
def test_program(body):
    stock, converted = blocks(body)
    assert fusions(converted, images()) == PROGRAMS[body]
    told = {row.fused_with for row in bnext.explain(converted, images()).rows}
    assert set(PROGRAMS[body]) - {""} <= {part for each in told for part in each.split("; ")}
    for training in (True, False):
        stock.train(training), converted.train(training)
        with torch.set_grad_enabled(".edits(x)" not in body or "no_grad" in body):
            assert_same(converted, stock, images())


@pytest.mark.parametrize("body", list(PROGRAMS)[:14])
def test_saving_memory(body, monkeypatch):
    monkeypatch.setattr(outputs, "SMALLEST", 0)
    stock, _ = blocks(body)
    stock = nn.Sequential(nn.Conv2d(4, 4, 1), stock, unit(), copy.deepcopy(stock), unit())
    assert_same(*pair(stock, save_memory=True)[::-1], images())
    x = images().bfloat16()
    plain, saving = (
        outcome(bnext.convert(copy.deepcopy(stock).bfloat16(), save_memory=saves), x)
        for saves in (False, True)
    )
    torch.testing.assert_close(saving, plain, rtol=0, atol=0)


@pytest.mark.parametrize(
    "body",
    [
        "return self.prelu(self.unit(x))",
        "return x + F.silu(self.unit(x))",
        "return self.act(self.unit(x) + self.units[0](x))",
        "return F.silu(self.unit(x) + self.units[0](x) + self.units[1](x))",
    ],
)
def test_the_output_is_rebuilt(body):
    model = nn.Sequential(blocks(body)[0], unit()).double()
    x = images(8, 4, 64, 64)
    told = bnext.explain(bnext.convert(model), x)
    assert told.kept_bytes - told.kept_bytes_saving_memory >= x.nbytes


@pytest.mark.parametrize("index", [3, 11])
def test_compiled_and_folded(index):
    stock, converted = blocks(list(PROGRAMS)[index])
    torch.compiler.reset()
    converted.compile(backend="aot_eager", fullgraph=True)
    assert_same(converted, stock, images())
    stock, converted = (each.eval() for each in blocks(list(PROGRAMS)[index]))
    x = images()
    torch.testing.assert_close(bnext.fold(converted, x)(x), stock(x))


@pytest.mark.parametrize("conv", [True, False])
def test_prelu_under_autocast_gives_stocks_dtype(conv):
    stock = nn.Sequential(
        nn.Conv2d(4, 4, 1) if conv else nn.Identity(), nn.BatchNorm2d(4), nn.PReLU()
    )
    converted, x = bnext.convert(copy.deepcopy(stock)), images().float()
    with torch.autocast("cpu"):
        assert fusions(converted, x) == ["prelu" * conv]
        torch.testing.assert_close(converted(x), stock(x), atol=0.05, rtol=0)


def test_a_pruned_prelu_runs_its_hook():
    stock, converted = pair(unit(nn.PReLU(4)))
    for model in (stock, converted):
        prune.custom_from_mask(model[2], "weight", torch.tensor([1, 0, 1, 0]))
        outcome(model, torch.ones(2, 4, 1, 1).double().cumsum(0))
    assert_same(converted, stock, images())


def test_real_blocks():
    from timm.models.byobnet import MobileOneBlock, RepVggBlock

    for block, expected in (
        (residual_block(downsample=True), ["relu", "", "add + relu"]),
        (RepVggBlock(4, 4), ["", "", "add + relu"]),
        (MobileOneBlock(4, 4, num_conv_branches=3), ["", "", "add", "add", "add + relu"]),
        (MobileOneBlock(4, 8, 1, num_conv_branches=2), ["", "add + relu"]),
    ):
        stock, converted = pair(block)
        assert fusions(converted, images()) == expected
        assert_same(converted, stock, images())


def test_a_branch_that_is_read_again_gets_the_sums_gradient():
    _, converted = blocks("y = self.unit(x)\nr = self.units[0](x)\ny += r\nreturn y, r")
    y, r = converted(images())
    assert torch.autograd.grad(y.sum() + r.sum(), r)[0].eq(2).all()


def test_a_prelu_of_the_wrong_size_fails_after_the_layer_has_run():
    _, converted = pair(unit(nn.PReLU(3)))
    with pytest.raises(RuntimeError):
        converted(images())
    assert converted[1].num_batches_tracked == 1


def test_prelu_before_a_pool_under_autocast():
    block = bnext.BatchNormActPool(bnext.BatchNorm2d(4), nn.PReLU(), nn.MaxPool2d(2))
    with torch.autocast("cpu"):
        assert block(images().float()).dtype == torch.bfloat16


@pytest.mark.parametrize("body", PROGRAMS)
def test_saving_memory_keeps_the_bits_in_half_precision(body, monkeypatch):
    monkeypatch.setattr(outputs, "SMALLEST", 0)
    model = nn.Sequential(unit(), blocks(body)[0]).bfloat16()
    twins = [bnext.convert(copy.deepcopy(model), save_memory=each) for each in (True, False)]
    with torch.set_grad_enabled(".edits(x)" not in body):
        assert_same(*twins, images().bfloat16(), tolerance=0)
