"""What is read from a block's source: chosen programs, and random ones."""

import contextlib
import copy
import itertools
import linecache
import random
import textwrap
import traceback

import pytest
import torch
import torch.nn.functional as F
from comparison import assert_same, fusions, images, kernel_calls, pair, randomized, unit
from torch import nn

import bnext

_numbers = itertools.count()


class Peek(nn.Module):
    """A shortcut that reads a layer which is not among its children."""

    def __init__(self, layer):
        super().__init__()
        self.layers = [layer]

    def forward(self, x):
        return x + self.layers[0].running_mean.view(-1, 1, 1)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.bn2 = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.act, self.smooth = nn.ReLU(inplace=True), nn.SiLU()
        self.same, self.drop, self.unit = nn.Identity(), nn.Dropout(0.3), unit()
        self.again = nn.Sequential(self.bn)
        self.yes, self.no, self.function = True, False, F.elu
        self.wrong = nn.BatchNorm2d(3, track_running_stats=False)
        self.norms = nn.ModuleList([nn.BatchNorm2d(4, 0.1), nn.BatchNorm2d(4, 0.1)])
        self.steps = nn.ModuleDict({"a": nn.BatchNorm2d(4, 0.1), "b": nn.Tanh()})
        self.peek = Peek(self.bn)
        self.prelu, self.mish, self.pool = nn.PReLU(4), nn.Mish(inplace=True), nn.MaxPool2d(3, 2, 1)
        self.left, self.right, self.activated = unit(), unit(), unit(nn.LeakyReLU())
        self.instance = nn.InstanceNorm2d(4, 0.1, affine=True, track_running_stats=True)
        # Some programs normalise a constant over and over, which would blow up its rounding.
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eps = 0.1

    @property
    def counted(self):
        return bool(self.bn.num_batches_tracked % 2)

    def watching(self):
        yield self.bn
        yield self.smooth if self.counted else self.act


def block_class(body, header=""):
    """A class with this forward, from text that is known to `linecache` as a notebook's is."""
    name = f"<block {next(_numbers)}>"
    text = "class Block(Parts):\n def forward(self, x):\n" + textwrap.indent(body, "  ") + "\n"
    text = header + text
    linecache.cache[name] = (len(text), None, text.splitlines(True), name)
    names = {"Parts": Parts, "F": F, "torch": torch, "contextlib": contextlib, "__name__": __name__}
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
    "for i in range(2):\n x = self.norms[i](x).relu()\nreturn x": ["relu", "relu"],
    "for i, (bn, f) in enumerate(zip(self.norms, [F.silu, self.act])):\n x = bn(x)\n"
    " if i < len(self.norms):\n  x = f(x)\nreturn x": ["silu", "relu"],
    "found = {}\nfor name, step in self.steps.items():\n x = step(x)\n if name in ('b',):\n"
    "  found[name] = x\nreturn found": ["tanh"],
    "return torch.relu_(torch.add(self.bn(x), x)), self.function(self.bn2(x), 0.5)": [
        "add + relu",
        "elu",
    ],
    "y = getattr(self, 'bn')(x)\ny.relu_()\nreturn y": ["relu"],
    "y = F.dropout(self.bn(x), 0.5, self.no)\nreturn y.sigmoid()": ["sigmoid"],
    "with torch.autocast('cpu', enabled=False):\n y = self.bn(x)\n return self.act(y)": ["relu"],
    "with contextlib.ExitStack():\n y = self.act(self.bn(x))\nreturn y": ["relu"],
    "y = self.bn(x)\nz = self.act(y)\ny = self.bn2(z)\nz = self.smooth(y)\nreturn z": [
        "relu",
        "silu",
    ],
    "y = self.bn(self.conv(x))\nif hasattr(self, 'unit'):\n x = self.bn2(self.conv(x))\n"
    "return self.act(y + x)": ["", "add + relu"],
    "return self.act(self.same(x) + self.unit(x))": ["add + relu"],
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
    "y = self.bn(x)\nif self.counted:\n y = self.smooth(y)\nreturn y": [""],
    "for step in self.watching():\n x = step(x)\nreturn x": [""],
    "y = self.bn(self.conv(x))\ny += self.peek(x)\nreturn y": [""],
    "y = x * 2\nz = y\ny += self.bn(x)\nreturn self.act(y), z": [""],
    "y = x\nwith contextlib.suppress(RuntimeError):\n y = self.bn(y)\n y = self.wrong(y)\n"
    "return self.act(y)": ["", ""],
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
    assert told == set(PROGRAMS[body]) - {""}


@torch.no_grad()
def test_a_shortcut_that_edits_the_layers_input():
    stock, converted = blocks("y = self.bn(x)\nr = self.act(x)\ny += r\nreturn y")
    assert_same(converted, stock, images())


CHILDREN = ["conv", "bn", "bn", "bn2", "norms[i]", "act", "smooth", "same", "drop", "unit"]
CHILDREN += ["prelu", "mish", "instance"]
UNITS = ["unit", "left", "right", "activated"]
WRAPPERS = [
    *("F.relu({}, inplace=True)", "torch.sigmoid({})", "torch.relu_({})", "({}).relu()"),
    *("torch.sin({})", "({}).neg_()", "self.function({})", "F.dropout({}, 0.2, self.training)"),
    *("step({})", "({}).tanh_()", "torch.mul({}, 0.5)"),
    *("F.interpolate(self.pool({}), 5)", "F.interpolate(F.max_pool2d({}, 2), 5)"),
]
FAULTS = ["self.wrong({})", "self.missing({})", "self.norms[2]({})", "F.relu({}, 1, 2)"]
HEADS = [
    *("if self.yes:", "if self.no:", "if y.sum() > 9:", "if self.counted:", "if i == 0:"),
    *("for i in (0, 1):", "for step in self.watching():", "for step in self.unit:"),
    *("for i, step in enumerate(self.steps.values()):", "for step, i in zip(self.norms, (1, 0)):"),
    *("with torch.no_grad():", "with contextlib.suppress(Exception):", "try:"),
]


def random_body(rng):
    def name():
        return rng.choice("xyyyz")

    def branch():
        return f"self.{rng.choice(UNITS)}({name()})"

    def expression(depth):
        if depth == 0:
            return name()
        if rng.random() < 0.15:
            return f"({' + '.join(branch() for _ in range(rng.randint(1, 3)))})"
        inner = expression(depth - 1)
        if rng.random() < 0.02:
            return rng.choice(FAULTS).format(inner)
        side = f"self.{rng.choice(['act', 'unit', 'again', 'same', 'peek', 'conv'])}({name()})"
        other = rng.choice([name(), side, branch(), expression(depth - 1)])
        sums = f"({inner} + {other})", f"({other} + {inner})", f"torch.add({inner}, {other})"
        wrapped = rng.choice(WRAPPERS).format(inner)
        return rng.choice([f"self.{rng.choice(CHILDREN)}({inner})"] * 6 + [wrapped] * 4 + [*sums])

    def compound(depth, in_loop):
        head = rng.choice(HEADS)
        rest = {"if": ["else:"], "for": ["else:"] * (rng.random() < 0.2)}.get(head.split()[0], [])
        rest = ["except Exception:"] if head == "try:" else rest[: rng.choice([0, 1])]
        for line in (head, *rest):
            yield line
            inside = statements(rng.randint(1, 3), depth - 1, in_loop or line.startswith("for"))
            yield from (" " + each for each in inside)

    def statements(count, depth, in_loop):
        for _ in range(count):
            kind, value = rng.random(), expression(rng.choice([0, 1, 1, 1, 2, 3]))
            if kind < 0.25 and depth:
                yield from compound(depth, in_loop)
            elif kind < 0.25 and in_loop and rng.random() < 0.5:
                yield rng.choice(["break", "continue"])
            elif 0.25 < kind < 0.27:
                yield f"return {value}"
            elif 0.27 < kind < 0.3:
                yield f"{name()}.relu_()"
            elif 0.3 < kind < 0.4:
                yield "y = step(y)"
            elif kind > 0.9:
                yield from (f"y = {branch()}", f"z = {branch()}")
                yield from statements(rng.randint(0, 1), 0, in_loop)
                yield rng.choice(["y += z", "y = z + y", f"y = y + z + {branch()}"])
            else:
                yield f"{name()} {'+=' if 0.4 < kind < 0.55 else '='} {value}"

    start = ["y = z = x", "i, step = 0, self.bn"]
    result = rng.choice([expression(1), expression(2), "x, y, z", f"{expression(2)}, z"])
    return "\n".join([*start, *statements(rng.randint(2, 8), 2, False), f"return {result}"])


def result_or_error(model, x):
    """With the input and the buffers afterwards, which an error must leave as stock does."""
    torch.default_generator.manual_seed(1)
    x = x.clone()
    try:
        return None, [model(x), x, list(model.buffers())]
    except Exception as error:
        return type(error), [x, list(model.buffers())]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
@torch.no_grad()
def test_random_programs(seed):
    """Without autograd, which would refuse most of their in-place edits."""
    rng, fused, errors, parts = random.Random(seed), set(), set(), randomized(Parts())
    for _ in range(400):
        body = random_body(rng)
        stock = copy.deepcopy(parts)
        stock.__class__ = block_class(body)
        converted = bnext.convert(copy.deepcopy(stock))
        for training in (True, False):
            x = images()
            with kernel_calls() as calls:
                error, actual = result_or_error(converted.train(training), x)
            expected_error, expected = result_or_error(stock.train(training), x)
            assert error is expected_error, body
            torch.testing.assert_close(actual, expected, msg=lambda text, b=body: f"{b}\n{text}")
            fused.update(what for what, _, _ in calls)
            errors.add(error)
    assert fused >= {"", "relu", "silu", "sigmoid", "tanh", "elu", "add", "add + relu"}
    assert fused >= {"prelu", "mish", "leaky_relu + add", "max_pool"}
    assert errors >= {None, RuntimeError, AttributeError, IndexError, TypeError}


def test_postponed_annotations_stay_unevaluated():
    body = "def inner(y: Undefined):\n return y\nreturn inner(self.act(self.bn(x)))"
    stock, converted = pair(block_class(body, "from __future__ import annotations\n")())
    assert fusions(converted, images()) == ["relu"]
    assert_same(converted, stock, images())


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
