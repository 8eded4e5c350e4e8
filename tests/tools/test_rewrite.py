"""Rules that are read from a block's source: chosen programs, and random ones."""

import itertools
import linecache
import random
import textwrap
import traceback

import pytest
import torch
import torch.nn.functional as F
from comparison import assert_same, fusions, images, pair, unit
from torch import nn

import bnext

_numbers = itertools.count()


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.bn2 = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.act, self.smooth = nn.ReLU(inplace=True), nn.SiLU()
        self.same, self.drop, self.unit = nn.Identity(), nn.Dropout(0.3), unit()
        self.again = nn.Sequential(self.bn)
        self.yes, self.no = True, False
        # Some programs normalise a constant over and over, which would blow up its rounding.
        self.bn.eps = self.bn2.eps = self.unit[1].eps = 0.1


def block_class(body):
    """A class with this forward, from text that is known to `linecache` as a notebook's is."""
    name = f"<block {next(_numbers)}>"
    text = "class Block(Parts):\n def forward(self, x):\n" + textwrap.indent(body, "  ") + "\n"
    linecache.cache[name] = (len(text), None, text.splitlines(True), name)
    names = {"Parts": Parts, "F": F, "torch": torch, "__name__": __name__}
    exec(compile(text, name, "exec"), names)
    return names["Block"]


def blocks(body):
    return pair(block_class(body)())


PROGRAMS = {
    "return F.relu(self.bn(self.conv(x)))": ["relu"],
    "return F.leaky_relu(self.bn(x), 0.2) * F.gelu(self.bn2(x), approximate='tanh')": [
        "leaky_relu",
        "gelu_tanh",
    ],
    "y = self.bn(x)\nreturn F.max_pool2d(torch.tanh(y), 2).flatten(1)": ["tanh"],
    "y = self.bn(self.conv(x))\ny += self.unit(x)\nreturn self.smooth(y)": ["", "add + silu"],
    "return F.elu(x + self.unit(x), alpha=0.5)": ["add + elu"],
    "y = self.bn(x)\nif self.no:\n y = self.conv(y)\nreturn self.act(self.same(y))": ["relu"],
    "y = self.bn(x)\nif self.no:\n return y\nreturn self.act(y)": ["relu"],
    "for _ in range(2):\n x = self.bn(x)\n x = self.act(x)\nreturn x": ["relu", "relu"],
    "self.__y = self.act(self.bn(x))\nreturn self._Block__y, super().extra_repr()": ["relu"],
    "assert isinstance(self, Block)\nreturn self.act(self.bn(x))": ["relu"],
    # The layer's own output has another reader.
    "y = self.bn(x)\nreturn self.smooth(y), y": [""],
    "y = self.bn(x)\nz = self.smooth(y)\nreturn z + y": [""],
    "y = self.bn(x)\nkept = y\ny = self.smooth(y)\nreturn y, kept": [""],
    "y = self.bn(x)\nif y.sum() < 1e9:\n y = self.smooth(y)\nreturn y": [""],
    "peek = lambda: y\ny = self.bn(x)\nz = peek()\ny = self.smooth(y)\nreturn y, z": [""],
    "y = self.bn(x)\ny = y + y\nreturn self.act(y)": [""],
    # The sum is not like the layer's output.
    "r = x.mean(0)\ny = self.bn(x)\ny += r\nreturn self.act(y)": [""],
    "r = 2\nreturn self.act(self.bn(x) + r)": [""],
    "r = x.contiguous(memory_format=torch.channels_last)\ny = r + self.unit(x)\n"
    "return y.permute(0, 2, 3, 1).view(-1)": [""],
    # The order matters.
    "y = self.bn(x)\nif self.bn.num_batches_tracked:\n y = self.smooth(y)\nreturn y": [""],
    "y = self.bn(x)\nm = -self.bn.running_mean\ny = self.smooth(y)\nreturn y, m": [""],
    "y = self.bn(self.conv(x))\nr = self.again(x)\ny += r\nreturn y": ["", ""],
    "y = self.bn(x)\ny = self.drop(y)\nreturn self.act(y)": [""],
    "try:\n y = self.bn(x)\n y = self.missing(y)\nexcept AttributeError:\n pass\nreturn y": [""],
}


@pytest.mark.parametrize("body", PROGRAMS)
def test_program(body):
    stock, converted = blocks(body)
    assert fusions(converted, images()) == PROGRAMS[body]
    assert_same(converted, stock, images())
    told = {row.fused_with for row in bnext.explain(converted, images()).rows} - {""}
    assert told >= set(PROGRAMS[body]) - {""}


@torch.no_grad()
def test_a_shortcut_that_edits_the_layers_input():
    stock, converted = blocks("y = self.bn(x)\nr = self.act(x)\ny += r\nreturn y")
    assert_same(converted, stock, images())


def random_body(rng):
    def name():
        return rng.choice("xyyyz")

    def expression(depth):
        if depth == 0:
            return name()
        inner = expression(depth - 1)
        child = rng.choice(["conv", "bn", "bn", "bn2", "act", "smooth", "same", "drop", "unit"])
        side = f"self.{rng.choice(['act', 'unit', 'again', 'same'])}({name()})"
        other = rng.choice([name(), side, expression(depth - 1)])
        wrappers = ["F.relu({}, inplace=True)", "torch.sigmoid({})", "torch.sin({})", "({}).neg_()"]
        return rng.choice(
            [f"self.{child}({inner})"] * 5
            + [rng.choice(wrappers).format(inner), f"({inner} + {other})", f"({other} + {inner})"]
        )

    def statements(count, depth):
        for _ in range(count):
            kind, value = rng.random(), expression(rng.choice([0, 1, 1, 1, 2, 3]))
            if kind < 0.2 and depth:
                heads = ["if self.yes:", "if self.no:", "if y.sum() > 9:", "for _ in (0, 1):"]
                for head in [rng.choice(heads), "else:"][: rng.choice([1, 2])]:
                    yield head
                    yield from (" " + line for line in statements(rng.randint(1, 3), depth - 1))
            elif kind < 0.23:
                yield f"return {value}"
            else:
                yield f"{name()} {'+=' if kind < 0.4 else '='} {value}"

    result = rng.choice([expression(1), expression(2), "x, y, z"])
    return "\n".join(["y = z = x", *statements(rng.randint(2, 8), 2), f"return {result}"])


@torch.no_grad()
def test_random_programs():
    """Without autograd, which would refuse most of their in-place edits."""
    rng, fused = random.Random(0), set()
    for _ in range(300):
        body = random_body(rng)
        stock, converted = blocks(body)
        try:
            for training in (True, False):
                assert_same(converted.train(training), stock.train(training), images())
            bnext.explain(converted, images())
        except Exception as error:
            raise AssertionError(body) from error
        fused.update(fusions(converted, images()))
    assert fused >= {"", "relu", "silu", "sigmoid", "add", "add + relu"}


@pytest.mark.parametrize("text", ["", "class Block(Parts):\n def forward(self, x):\n  {}\n", "(("])
def test_source_that_is_missing_or_edited_is_not_used(text):
    cls = block_class("return self.act(self.bn(x))")
    name = cls.forward.__code__.co_filename
    lines = text.format("return self.smooth(self.bn(x))").splitlines(True)
    linecache.cache[name] = (0, None, lines, name)
    stock, converted = pair(cls())
    assert fusions(converted, images()) == [""]
    assert_same(converted, stock, images())


def test_a_traceback_shows_the_blocks_own_line():
    _, converted = blocks("y = self.act(self.bn(x))\nreturn self.conv(y[:, :1])")
    with pytest.raises(RuntimeError) as caught:
        converted(images())
    assert "return self.conv(y[:, :1])" in [frame.line for frame in traceback.extract_tb(caught.tb)]
