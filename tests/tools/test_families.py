"""Library models, at reduced width or depth where their builders allow it."""

import pytest
import torch
import torch.nn.functional as F
from comparison import assert_same, images, kernel_calls, pair
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

import bnext

torchvision = pytest.importorskip("torchvision")
models = torchvision.models


def timm(name, **options):
    return pytest.importorskip("timm").create_model(name, num_classes=5, **options)


def hugging_face(**options):
    library = pytest.importorskip("transformers")
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 2]}
    return library.ResNetForImageClassification(library.ResNetConfig(**sizes, **options))


def efficientnet():
    net = models.efficientnet
    stages = [net.FusedMBConvConfig(2, 3, 1, 8, 8, 2), net.MBConvConfig(2, 3, 2, 8, 16, 2)]
    return net.EfficientNet(stages, 0.2, stochastic_depth_prob=0.5, last_channel=16)


def regnet():
    blocks = models.regnet.BlockParams([2, 1], [16, 32], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25)
    return models.RegNet(blocks)


def vgg():
    return models.vgg.make_layers([8, "M", 16, 16, "M"], batch_norm=True)


def inception():
    net = models.inception
    stem = net.BasicConv2d(3, 8, kernel_size=3, stride=3)
    return torch.nn.Sequential(stem, net.InceptionA(8, 8), net.InceptionB(232))


def googlenet():
    return models.GoogLeNet(5, aux_logits=False, init_weights=False)


SMALL = {"layers": (2, 1, 1, 1), "channels": (16, 16, 32, 32)}
FAMILIES = {
    "resnet": lambda: models.ResNet(models.resnet.BasicBlock, [2, 1, 1, 1]),
    "resnext": lambda: models.ResNet(models.resnet.Bottleneck, [1] * 4, 5, False, 2, 4),
    "densenet": lambda: models.DenseNet(4, (2, 2), 8, drop_rate=0.1),
    "mobilenet_v2": lambda: models.MobileNetV2(5, 0.25),
    "mobilenet_v3": models.mobilenet_v3_small,
    "mnasnet": lambda: models.MNASNet(0.25, 5),
    "efficientnet": efficientnet,
    "regnet": regnet,
    "shufflenet": lambda: models.ShuffleNetV2([2, 2, 2], [8, 16, 16, 16, 32]),
    "vgg_bn": vgg,
    "googlenet": googlenet,
    "inception": inception,
    "timm resnet": lambda: timm("resnet18", **SMALL),
    "timm resnet-d": lambda: timm("resnet26d", **SMALL, act_layer="gelu"),
    "timm se-resnet": lambda: timm("seresnet50", **SMALL, drop_path_rate=0.5),
    "timm efficientnet": lambda: timm("test_efficientnet", drop_path_rate=0.5),
    "timm mobilenet_v3": lambda: timm("tf_mobilenetv3_small_075"),
    "timm resnest": lambda: timm("resnest14d", channels=SMALL["channels"]),
    "timm regnet": lambda: timm("regnety_002"),
    "hugging face basic": lambda: hugging_face(layer_type="basic"),
    "hugging face bottleneck": lambda: hugging_face(layer_type="bottleneck", hidden_act="silu"),
}


class ActivationsAfterBatchNorm(TorchFunctionMode):
    """Counts the elements that go from a batch norm, perhaps through a sum, to an activation."""

    def __init__(self):
        super().__init__()
        self.marked, self.elements = WeakIdKeyDictionary(), 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        name = function.__name__.strip("_")
        follows = any(isinstance(each, torch.Tensor) and each in self.marked for each in args)
        if function is F.batch_norm or (follows and name in ("add", "iadd")):
            self.marked[result] = True
        elif follows and name in ("relu", "hardtanh", "silu", "hardswish", "gelu"):
            self.elements += result.numel()
            self.marked.pop(result, None)
        return result


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, device):
    stock, converted = pair(FAMILIES[family]().to(device))
    x = images(4, 3, 40, 40, device=device)
    # On CUDA, stock's hardswish multiplies by a float32 1/6 even in float64.
    tolerance = 1e-5 if device == "cuda" and "mobilenet_v3" in family else 1e-8
    for training in (True, False):
        assert_same(converted.train(training), stock.train(training), x, tolerance)

        with torch.no_grad():
            with ActivationsAfterBatchNorm() as counted:
                stock(x)
            with kernel_calls() as calls:
                converted(x)
        fused = sum(size for what, size, _ in calls if what not in ("", "add", "max_pool"))
        # After squeeze-and-excitation, the only batch norm in the sum is the shortcut's.
        assert fused >= counted.elements * (0.9 if family == "timm se-resnet" else 1) > 0

        layers = dict(converted.named_modules())
        told = {
            layers[row.layer].weight: row.fused_with for row in bnext.explain(converted, x).rows
        }
        assert [told[weight] for _, _, weight in calls] == [what for what, _, _ in calls]
        converted.load_state_dict(stock.state_dict())

    folded = bnext.fold(converted, x[:1])
    with torch.no_grad():
        torch.testing.assert_close(folded(x), stock(x))
    assert (len(bnext.explain(folded).rows) == 0) == (family != "densenet")

    bnext.revert(converted)
    assert [type(m) for m in converted.modules()] == [type(m) for m in stock.modules()]


def test_a_detection_backbone():
    resnet = models.ResNet(
        models.resnet.BasicBlock, [1] * 4, norm_layer=torchvision.ops.FrozenBatchNorm2d
    )
    stock, converted = pair(models._utils.IntermediateLayerGetter(resnet, {"layer2": "out"}))
    x = images(2, 3, 16, 16)
    assert bnext.explain(converted, x).fused_share == 1
    assert_same(converted, stock, x)


def test_checkpointed_densenet():
    stock, converted = pair(models.DenseNet(4, (2, 2), 8))
    for module in (*converted.modules(), *stock.modules()):
        module.memory_efficient = True
    assert_same(converted, stock, images(2, 3, 32, 32))


def test_timm_features_and_checkpointing():
    stock, converted = pair(timm("resnet18", **SMALL))
    x = images(2, 3, 64, 64)
    torch.testing.assert_close(converted.forward_intermediates(x), stock.forward_intermediates(x))
    converted.set_grad_checkpointing()
    stock.set_grad_checkpointing()
    assert_same(converted, stock, x)
    stock, converted = pair(
        timm("test_efficientnet", features_only=True, feature_location="expansion")
    )
    assert_same(converted, stock, x)


def test_timm_tools_keep_the_activation():
    layers = pytest.importorskip("timm.layers")
    x = images(2, 3, 32, 32)
    for tool in (layers.convert_sync_batchnorm, layers.freeze_batch_norm_2d):
        for sync in (False, True):
            stock, converted = pair(timm("test_efficientnet").eval(), sync=sync)
            torch.testing.assert_close(tool(converted)(x), stock(x))


def test_hugging_face_checkpoint_loads_as_stock(tmp_path):
    stock, converted = pair(hugging_face().eval())
    converted.save_pretrained(tmp_path)
    loaded = type(stock).from_pretrained(tmp_path, dtype=torch.float64)
    x = images(2, 3, 32, 32)
    torch.testing.assert_close(loaded(x).logits, converted(x).logits)
