"""Frozen batch norms: each library's, and classes that only look like one."""

import pytest
import torch
import torch.nn.functional as F
from comparison import assert_same, fusions, images, pair
from torch import nn

import bnext

torchvision = pytest.importorskip("torchvision")


class KeepsDtype(torchvision.ops.FrozenBatchNorm2d):
    """In detectron2's style: two paths, and an output in the input's dtype."""

    def forward(self, x):
        if not x.requires_grad:
            statistics = self.running_mean, self.running_var
            return F.batch_norm(x, *statistics, self.weight, self.bias, False, eps=self.eps)
        gain = self.weight / torch.sqrt(self.running_var + self.eps)
        shift = self.bias - gain * self.running_mean
        return x * gain.view(-1, 1, 1).to(x.dtype) + shift.view(-1, 1, 1).to(x.dtype)


class ForgetsTheMean(torchvision.ops.FrozenBatchNorm2d):
    def forward(self, x):
        gain = self.weight * (self.running_var + self.eps).rsqrt()
        return x * gain.view(-1, 1, 1) + self.bias.view(-1, 1, 1)


class Clamps(torchvision.ops.FrozenBatchNorm2d):
    def forward(self, x):
        return super().forward(x).clamp(-100, 100)


def hugging_face():
    return pytest.importorskip("transformers.models.detr.modeling_detr").DetrFrozenBatchNorm2d(4)


def timm():
    return pytest.importorskip("timm.layers.norm_act").FrozenBatchNormAct2d(4, apply_act=False)


KINDS = {
    "torchvision": lambda: torchvision.ops.FrozenBatchNorm2d(4, eps=0.1),
    "hugging face": hugging_face,
    "timm": timm,
    "detectron2": lambda: KeepsDtype(4),
}


def unit(layer, *after):
    return nn.Sequential(nn.Conv2d(4, 4, 1), layer, *after)


@pytest.mark.parametrize("kind", KINDS)
def test_fused_explained_and_folded(kind, device):
    stock, converted = pair(unit(KINDS[kind](), nn.SiLU()).to(device))
    x = images(device=device)
    assert fusions(converted, x) == ["silu"]
    assert_same(converted, stock, x)
    assert bnext.explain(converted, x).rows == [("1", "bnext", "silu", "")]
    for model in (stock, converted):
        folded = bnext.fold(model, x)
        assert not bnext.explain(folded).rows
        torch.testing.assert_close(folded(x), stock(x))


@pytest.mark.parametrize("kind", KINDS)
def test_autocast_gives_the_layers_own_dtype(kind):
    stock, converted = (model.float() for model in pair(unit(KINDS[kind](), nn.ReLU())))
    x = images().float()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(converted(x), stock(x), atol=0.03, rtol=0.03)
        assert fusions(converted, x) == ["relu"]


@pytest.mark.parametrize("cls", [ForgetsTheMean, Clamps])
def test_a_class_that_computes_something_else(cls):
    stock, converted = pair(unit(cls(4), nn.ReLU()))
    assert fusions(converted, images()) == []
    assert_same(converted, stock, images() * 1000)


@pytest.mark.parametrize(
    "shape, order",
    [((4, 5, 5), (0, 1, 2)), ((3, 1, 5, 5), (0, 1, 2, 3)), ((5, 4, 2, 3), (3, 1, 2, 0))],
)
def test_inputs_that_only_broadcasting_accepts_or_keeps_in_order(shape, order):
    stock, converted = pair(KINDS["torchvision"]())
    x = images(*shape).permute(order)
    torch.testing.assert_close(converted(x), stock(x), check_stride=True)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU, nn.Identity])
def test_its_input_may_be_edited_before_backward(activation):
    gradients, x = [], images().requires_grad_()
    for model in pair(nn.Sequential(KINDS["torchvision"](), activation())):
        y = model(inner := x * 1)
        inner.zero_()
        gradients += torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(*gradients)


def test_it_keeps_little_more_than_the_convolutions_do():
    model = nn.Sequential(*(unit(KINDS["torchvision"](), nn.ReLU(True)) for _ in range(8)))
    x, kept = torch.randn(8, 4, 32, 32), {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = bnext.convert(model)(x)
    assert 8 <= (sum(kept.values()) + y.nbytes) / x.nbytes <= 9.5


def test_compiled():
    stock, converted = pair(unit(KINDS["timm"](), nn.ReLU()))
    converted.compile(fullgraph=True, backend="aot_eager")
    assert_same(converted, stock, images())
