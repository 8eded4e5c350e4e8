"""Saves whole models for test_old_pickles.py: `python save.py FILE`, with a release installed.

Each file here was written once, by the release that it is named after, and is never rewritten.
"""

import copy
import io
import sys

import timm.layers
import torch
from torch import fx, nn
from torchvision.models.resnet import BasicBlock

import bnext


class Direct(nn.Module):
    """Only its traces are saved, so loading does not need this class."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(2, 2, 1), bnext.BatchNorm2d(2)
        self.unit = bnext.BatchNormAct(bnext.BatchNorm2d(2), "silu")

    def forward(self, x, residual, mask):
        y = self.bn(self.conv(x), activation=nn.LeakyReLU(0.2), residual=residual, mask=mask)
        y = self.unit(y, residual, mask)
        options = {"activation": "gelu", "residual": residual, "mask": mask}
        return bnext.batch_norm(y, None, None, training=True, **options)


def stock():
    shortcut = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))
    return nn.Sequential(
        *(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU6()),
        BasicBlock(2, 2, downsample=shortcut),
        *(nn.Flatten(2), nn.BatchNorm1d(2), nn.Tanh()),
    )


def built():
    return nn.Sequential(
        bnext.BatchNormAct(bnext.BatchNorm2d(2, bias=False), "relu"),
        bnext.SyncBatchNorm(2),
        *(nn.Unflatten(3, (1, 3)), bnext.BatchNorm3d(2, momentum=None)),
        *(nn.Flatten(2), bnext.BatchNorm1d(2, affine=False)),
    )


def timms():
    return nn.Sequential(timm.layers.ConvNormAct(2, 2, act_layer="silu"))


def randomized(module):
    for name, tensor in module.double().state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(*((0.5, 1.5) if name.endswith("running_var") else (-1, 1)))
    return module


def main():
    torch.manual_seed(0)
    x, residual = (torch.randn(3, 2, 2, 3, dtype=torch.float64) for _ in range(2))
    plain, full = (x,), (x, residual, torch.rand(3, 2, 3) < 0.7)
    unit = bnext.BatchNormAct(bnext.BatchNorm2d(2), "elu")
    models = {
        "built": (randomized(built()), plain),
        "BatchNormAct": (randomized(unit), full),
        "converted": (bnext.convert(randomized(stock())), plain),
        "unfused": (bnext.convert(randomized(stock()), fuse=False), plain),
        "synchronised": (bnext.convert(randomized(stock()), sync=True), plain),
        "folded": (bnext.fold(bnext.convert(randomized(stock())), x), plain),
        "timm": (bnext.convert(randomized(timms())), plain),
        "timm unfused": (bnext.convert(randomized(timms()), fuse=False), plain),
        "timm synchronised": (bnext.convert(randomized(timms()), sync=True), plain),
        "timm folded": (bnext.fold(bnext.convert(randomized(timms())), x), plain),
        "fx converted": (fx.symbolic_trace(bnext.convert(randomized(stock()))), plain),
        "fx direct": (fx.symbolic_trace(randomized(Direct())), full),
        "fx folded": (bnext.fold(fx.symbolic_trace(randomized(Direct())), *full), full),
    }
    cases = {}
    for name, (model, inputs) in models.items():
        torch.save(model, file := io.BytesIO())
        model = copy.deepcopy(model)
        with torch.no_grad():
            outputs = [model.train(training)(*inputs) for training in (True, False)]
        pickled = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
        cases[name] = {"model": pickled, "inputs": inputs, "outputs": outputs}
    torch.save(cases, sys.argv[1])


if __name__ == "__main__":
    main()
