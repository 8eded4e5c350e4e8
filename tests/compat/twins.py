"""One small network, on bnext with fused calls and on stock layers, and how to compare them."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import bnext


class Fused(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1, bias=False)
        self.plain = bnext.BatchNorm2d(4, **options)
        self.pair = bnext.BatchNormAct(bnext.BatchNorm2d(4, **options), nn.LeakyReLU(0.2))
        self.smooth = bnext.BatchNorm2d(4, **options)
        self.last = bnext.BatchNorm2d(4, **options)

    def forward(self, x):
        skip = self.plain(self.conv(x))
        y = self.smooth(self.pair(skip), activation="silu", residual=skip)
        return self.last(y, activation="relu", residual=skip)


class Stock(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1, bias=False)
        self.plain = nn.BatchNorm2d(4, **options)
        self.pair = nn.Sequential()
        self.pair.add_module("bn", nn.BatchNorm2d(4, **options))
        self.pair.add_module("act", nn.LeakyReLU(0.2))
        self.smooth = nn.BatchNorm2d(4, **options)
        self.last = nn.BatchNorm2d(4, **options)

    def forward(self, x):
        skip = self.plain(self.conv(x))
        y = F.silu(self.smooth(self.pair(skip)) + skip)
        return F.relu(self.last(y) + skip)


def randomise(model):
    with torch.no_grad():
        for name, value in model.state_dict().items():
            if value.is_floating_point():
                value.uniform_(*((0.5, 1.5) if name.endswith("running_var") else (-1, 1)))
    return model


def twins(device="cpu", training=True, dtype=torch.float64, **options):
    """Return (ours, stock) in the same random state."""
    ours, stock = Fused(**options), randomise(Stock(**options))
    ours.load_state_dict(stock.state_dict())
    return ours.to(device, dtype).train(training), stock.to(device, dtype).train(training)


def images(device="cpu", batch=3, side=5, dtype=torch.float64):
    return torch.randn(batch, 3, side, side + 1, device=device, dtype=dtype)


def step(model, x, *rest, run=None):
    """All that a forward and backward pass of `run`, or of the model itself, gives and changes."""
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = (model if run is None else run)(x, *rest)
    y.backward(torch.arange(y.numel(), device=y.device).view(y.shape).sin().to(y.dtype))
    gradients = {name: each.grad for name, each in model.named_parameters()}
    state = copy.deepcopy(dict(model.state_dict()))
    return {"y": y.detach(), "x.grad": x.grad, "gradients": gradients, "state": state}


def assert_same(actual, expected, tolerance=1e-8):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def grad_fn_names(tensor):
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(child for child, _ in node.next_functions)
    return [node.name() for node in seen]


def ran_on_kernels(y, layers=4):
    return grad_fn_names(y).count("BatchNormFunctionBackward") == layers


class Padded(nn.Module):
    """A masked, fused layer on (N, C, L)."""

    def __init__(self):
        super().__init__()
        self.bn = randomise(bnext.BatchNorm1d(4, dtype=torch.float64))

    def forward(self, x, mask):
        return self.bn(x, activation="sigmoid", residual=x, mask=mask)


class Packed(nn.Module):
    """What Padded computes, by running a stock layer on the valid positions alone."""

    def __init__(self, padded):
        super().__init__()
        self.bn = nn.BatchNorm1d(4).to(padded.bn.weight)
        self.train(padded.training).load_state_dict(padded.state_dict())

    def forward(self, x, mask):
        valid = x.transpose(1, 2)[mask]
        y = torch.zeros_like(x.transpose(1, 2))
        return y.index_put((mask,), torch.sigmoid(self.bn(valid) + valid)).transpose(1, 2)


def sequences(device="cpu", lengths=(6, 1, 3)):
    """Return (x, mask), with NaN in the padding."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    x = torch.randn(len(lengths), 4, max(lengths), dtype=torch.float64)
    return x.masked_fill(~mask[:, None], torch.nan).to(device), mask.to(device)
