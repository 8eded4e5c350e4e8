"""What convert keeps, and what happens when a converted model is changed afterwards."""

import copy
import io

import pytest
import torch
from comparison import assert_same, fusions, images, pair, residual_block, unit
from torch import nn
from torch.nn.utils import parametrize, prune

import bnext

torchvision = pytest.importorskip("torchvision")


def network():
    return nn.Sequential(unit(nn.ReLU()), residual_block(), residual_block(downsample=True))


FUSED = ["relu", "relu", "add + relu", "relu", "", "add + relu"]


def classes(model):
    return [type(module) for module in model.modules()]


def test_every_object_stays():
    model = network()
    model[1].bn1.eval()
    before = copy.copy(list(model.modules())), list(model.parameters()), list(model.buffers())
    types, keys = classes(model), list(model.state_dict())
    modes = [module.training for module in model.modules()]
    assert bnext.convert(model) is model
    after = model.modules(), model.parameters(), model.buffers()
    assert all(list(map(id, a)) == list(map(id, b)) for a, b in zip(before, after, strict=True))
    assert all(map(isinstance, model.modules(), types))
    assert list(model.state_dict()) == keys
    assert [module.training for module in model.modules()] == modes
    assert fusions(model, images().float()) == FUSED


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"sync": True}], ids=str)
def test_idempotent_and_reversible(options):
    stock, converted = pair(network(), **options)
    once = classes(converted)
    assert classes(bnext.convert(converted, **options)) == once
    assert fusions(converted, images()) == (FUSED if options.get("fuse", True) else [""] * 6)
    assert_same(converted, stock, images())
    assert classes(bnext.revert(converted)) == classes(stock)
    assert [set(vars(m)) for m in converted.modules()] == [set(vars(m)) for m in stock.modules()]
    assert_same(converted, stock, images())


def test_a_bare_layer_of_each_rank():
    for rank in (1, 2, 3):
        stock, converted = pair(getattr(nn, f"BatchNorm{rank}d")(4))
        assert type(converted) is type(stock)
        assert fusions(converted, images(3, 4, *[2] * rank)) == [""]
        assert_same(converted, stock, images(3, 4, *[2] * rank))


@pytest.mark.parametrize("sync", [False, True])
def test_pickle(sync):
    layers = pytest.importorskip("timm.layers")
    stock, converted = pair(network().append(layers.BatchNormAct2d(4)), sync=sync)
    torch.save(converted, buffer := io.BytesIO())
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    assert classes(loaded) == classes(converted)
    assert_same(loaded, stock, images())


def test_sequential_stays_a_sequence():
    stock, converted = pair(unit(nn.ReLU()))
    assert_same(converted[:2], stock[:2], images())
    for model in (stock, converted):
        model.insert(2, nn.Softplus())
    assert_same(converted, stock, images())
    assert converted(input=images()).shape == images().shape


def test_shared_layers():
    shared = nn.BatchNorm2d(4)
    block = residual_block()
    block.bn2, block.downsample = shared, nn.Sequential(nn.Conv2d(4, 4, 1), shared)
    stock, converted = pair(nn.Sequential(shared, nn.ReLU(), shared, nn.Tanh(), block))
    assert converted[0] is converted[2]
    assert_same(converted, stock, images())
    assert bnext.explain(converted, images()).rows[0].fused_with == "relu; tanh"


class Doubling(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Shifted(nn.ReLU):
    def forward(self, x):
        return super().forward(x) + 1


def test_subclasses_are_left_alone_and_lazy_layers_are_not():
    stock, converted = pair(nn.Sequential(Doubling(4), nn.ReLU(), nn.BatchNorm2d(4), Shifted()))
    assert type(converted[0]) is Doubling
    assert_same(converted, stock, images())
    lazy = bnext.convert(nn.Sequential(nn.LazyBatchNorm2d(), nn.ReLU()))
    lazy(images().float())
    assert fusions(lazy, images().float()) == ["relu"]


def hook_each_kind(module):
    module.register_forward_pre_hook(lambda _, args: args[0] * 1.5)
    module.register_forward_hook(lambda _, args, y: y + args[0].mean())


def replace_forward(module):
    stock = bnext.revert(copy.deepcopy(module)).__class__
    module.forward = lambda x: stock.forward(module, x) * 2


def gradient_hook(module):
    module.inplace = False
    module.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 3,))


CHANGES = {
    **{
        f"{change.__name__} on {name}": lambda m, c=change, n=name: c(m.get_submodule(n))
        for change in (hook_each_kind, replace_forward)
        for name in ("0", "0.1", "0.2", "1", "1.bn2", "1.relu", "2.conv2", "2.downsample")
    },
    "gradient hook": lambda m: gradient_hook(m[1].relu),
    "other activation": lambda m: setattr(m[1], "relu", nn.LeakyReLU(0.3)),
    "unknown activation": lambda m: setattr(m[1], "relu", nn.Softplus()),
    "no activation": lambda m: setattr(m[1], "relu", nn.Identity()),
    "no layer": lambda m: setattr(m[1], "bn2", nn.Identity()),
    "frozen layer": lambda m: setattr(m[1], "bn2", torchvision.ops.FrozenBatchNorm2d(4).double()),
    "layer in eval": lambda m: m[1].bn2.eval().requires_grad_(False),
    "broadcast residual": lambda m: setattr(m[1], "downsample", nn.AdaptiveAvgPool2d(1)),
    "pruned": lambda m: prune.l1_unstructured(m[1].bn2, "weight", 2),
    "parametrized": lambda m: parametrize.register_parametrization(m[1].bn2, "bias", nn.Tanh()),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_changes_take_effect(change, when):
    stock, converted = pair(network())
    if when == "before":
        bnext.revert(converted)
    CHANGES[change](stock)
    CHANGES[change](converted)
    if when == "before":
        bnext.convert(converted)
    assert_same(converted, stock, images())
    assert_same(bnext.revert(converted), stock, images())
    assert not any(isinstance(module, bnext.BatchNorm2d) for module in converted.modules())


def test_a_removed_hook_gives_the_fusion_back():
    _, converted = pair(network())
    with converted[1].relu.register_forward_hook(lambda *_: None):
        assert fusions(converted, images())[1:3] == ["", "add"]
        assert "a ReLU on the way has a hook" in bnext.explain(converted, images()).rows[1].note
    assert fusions(converted, images()) == FUSED


def test_a_global_hook_sees_every_call():
    seen = []
    stock, converted = pair(network())
    x = images()
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: seen.append(y.clone())):
        stock(x), converted(x)
    torch.testing.assert_close(seen[len(seen) // 2 :], seen[: len(seen) // 2])


@pytest.mark.parametrize("cls", [nn.ReLU, nn.Sequential, torchvision.models.resnet.BasicBlock])
def test_a_patched_class_takes_effect(cls, monkeypatch):
    stock, converted = pair(network())
    forward = cls.forward
    monkeypatch.setattr(cls, "forward", lambda self, x: forward(self, x) - 0.5)
    assert_same(converted, stock, images())
    assert_same(*reversed(pair(network())), images())


def test_an_overridden_forward_runs():
    class Scaled(torchvision.models.resnet.BasicBlock):
        def forward(self, x):
            return self.relu(self.bn1(x) * 2) + super().forward(x)

    stock, converted = pair(Scaled(4, 4))
    assert_same(converted, stock, images())


def test_a_replica_uses_its_own_children():
    stock, converted = pair(residual_block())
    replicas = [model._replicate_for_data_parallel() for model in (converted, stock)]
    for replica in replicas:
        replica._modules["bn1"] = nn.Identity()
    assert_same(*replicas, images())


@pytest.mark.parametrize("block", ["+=", "+"])
def test_autocast_keeps_the_dtype_of_each_kind_of_sum(block, device):
    inverted = torchvision.models.mobilenetv2.InvertedResidual(4, 4, 1, 2)
    stock, converted = pair(residual_block() if block == "+=" else inverted)
    x = images(device=device).float()
    with torch.autocast(device, torch.bfloat16):
        actual, expected = (model.to(device, torch.float32)(x) for model in (converted, stock))
    assert actual.dtype == (torch.bfloat16 if block == "+=" else torch.float32)
    torch.testing.assert_close(actual, expected, atol=0.1, rtol=0.05)


def test_revert_of_layers_that_were_built_as_bnext():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain = bnext.BatchNormAct(bnext.BatchNorm2d(4), "silu")
            self.fused = bnext.BatchNorm2d(4)

        def forward(self, x):
            return self.fused(self.plain(x), activation="relu", residual=x)

    original, reverted = pair(Block())
    with pytest.warns(UserWarning, match="fused: not reverted"):
        bnext.revert(reverted)
    assert classes(reverted.plain) == [nn.Sequential, nn.BatchNorm2d, nn.SiLU]
    assert_same(reverted, original, images())


def test_sync_takes_over_torch_and_timm_layers():
    layers = pytest.importorskip("timm.layers")
    model = layers.convert_sync_batchnorm(unit(layers.BatchNormAct2d(4)), "theirs")
    assert classes(bnext.convert(copy.deepcopy(model))) == classes(model)
    stock, converted = pair(model, sync=True)
    for layer in converted[1:]:
        assert isinstance(layer, bnext.modules.Synchronised) and not isinstance(
            layer, nn.SyncBatchNorm
        )
        assert layer.process_group == "theirs"
    assert fusions(converted, images()) == ["", "relu"]
    assert_same(converted, stock, images())
    assert bnext.convert(converted, sync=True, process_group="ours")[2].process_group == "ours"
    assert classes(bnext.revert(converted)) == classes(stock)
    with pytest.warns(UserWarning, match="not synchronised: 0"):
        bnext.convert(nn.Sequential(Doubling(4)), sync=True)


def test_refusals():
    for tool in (bnext.convert, bnext.revert, bnext.explain):
        with pytest.raises(TypeError, match="model is a OrderedDict"):
            tool(unit().state_dict())
    with pytest.raises(ValueError, match="sync=True"):
        bnext.convert(model := unit(), process_group="group")
    assert type(model[1]) is nn.BatchNorm2d
