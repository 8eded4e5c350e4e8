"""How much plain `convert` fuses in other people's models, each checked against stock in float64.

    python benchmarks/fusion.py                  # full-size models from seven libraries
    python benchmarks/fusion.py yolo11n detr     # some of them
    python benchmarks/fusion.py --timm           # the smallest batch-norm model of each timm family

Weights are random, and nothing is downloaded. A model whose library is missing is skipped.
"""

import argparse
import copy
import dataclasses
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bnext
from bnext.tools.conversion import is_layer

Case = tuple[nn.Module, tuple[Any, ...]]
TOLERANCE = 1e-7
RANGES = {"weight": (0.4, 0.8), "running_var": (0.8, 1.2)}
RANGES |= dict.fromkeys(("bias", "running_mean"), (-0.1, 0.1))


def images(size: int = 64, batch: int = 4) -> tuple[Tensor]:
    return (torch.randn(batch, 3, size, size, dtype=torch.float64),)


def yolo() -> Case:
    from ultralytics.nn.tasks import DetectionModel

    return DetectionModel("yolo11n.yaml", verbose=False), images()


def segmenter(name: str) -> Case:
    import segmentation_models_pytorch as smp

    return getattr(smp, name)("resnet34", encoder_weights=None), images()


def monai(name: str, *args: Any, **options: Any) -> Case:
    from monai.networks import nets

    return getattr(nets, name)(*args, **options), (torch.randn(2, 1, 16, 16, 16).double(),)


def hugging_face(name: str, inputs: tuple[Any, ...], **options: Any) -> Case:
    import transformers

    config = getattr(transformers, f"{name}Config")(**options)
    return getattr(transformers, f"{name}Model")(config), inputs


def detr() -> Case:
    from transformers import ResNetConfig

    return hugging_face("Detr", images(), backbone_config=ResNetConfig(out_features=["stage4"]))


def faster_rcnn() -> Case:
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None)  # with frozen layers
    model = FasterRCNN(
        backbone, 3, min_size=64, max_size=64, rpn_post_nms_top_n_test=8, box_batch_size_per_image=8
    )
    target = {"boxes": torch.tensor([[4.0, 4, 40, 50]]).double(), "labels": torch.tensor([1])}
    return model, (list(images()[0]), [target] * 4)


def gin() -> Case:
    from torch_geometric.nn import GIN

    graph = torch.randn(50, 16).double(), torch.randint(50, (2, 200))
    return GIN(16, 64, 5, norm="batch_norm"), graph


class Block(nn.Module):
    """A residual block as tutorials write it."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1), nn.BatchNorm2d(after)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.extend([nn.Conv2d(before, after, 1, stride), nn.BatchNorm2d(after)])

    def forward(self, x: Tensor) -> Tensor:
        out = F.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        out += self.shortcut(x)
        return F.relu(out)


def hand_written() -> Case:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = nn.Conv2d(3, 64, 3, 1, 1), nn.BatchNorm2d(64), nn.ReLU()
    return nn.Sequential(*stem, *map(Block, widths, widths[1:])), images(32)


MODELS: dict[str, Callable[[], Case]] = {
    "yolo11n": yolo,
    "smp-unet": lambda: segmenter("Unet"),
    "smp-deeplabv3+": lambda: segmenter("DeepLabV3Plus"),
    "segresnet": lambda: monai("SegResNet", norm="batch"),
    "dynunet": lambda: monai(
        "DynUNet", 3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], norm_name="batch", res_block=True
    ),
    "mobilenetv2": lambda: hugging_face("MobileNetV2", images()),
    "efficientnet": lambda: hugging_face(
        "EfficientNet", images(), width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
    ),
    "detr": detr,
    "rt-detr": lambda: hugging_face("RTDetr", images(128)),
    "conformer": lambda: hugging_face("Wav2Vec2Conformer", (torch.randn(2, 4000).double(),)),
    "faster-rcnn": faster_rcnn,
    "gin": gin,
    "hand-written-resnet": hand_written,
}


def timm_model(name: str) -> Case:
    import timm

    model = timm.create_model(name)
    settings = model.pretrained_cfg
    for size in (64, 128, settings["input_size"][-1]):
        try:
            with torch.no_grad():
                model.eval()(images(size)[0].float())
            break
        except (AssertionError, RuntimeError):  # many take only certain sizes
            continue
    return model, images(size)


def timm_families() -> Iterator[str]:
    """Of the first few models in each family that have a batch norm, the smallest."""
    import timm

    for family in timm.list_modules():
        sizes = {}
        names = timm.list_models(module=family)
        small = [n for n in names if any(w in n for w in ("tiny", "nano", "small", "xs", "b0"))]
        for name in dict.fromkeys(small[:2] + names[:3]):
            try:
                with torch.device("meta"):
                    model = timm.create_model(name)
            except (NotImplementedError, RuntimeError):  # it reads a tensor while it is built
                model = timm.create_model(name)
            if any(map(is_layer, model.modules())):
                sizes[name] = sum(parameter.numel() for parameter in model.parameters())
        if sizes:
            yield min(sizes, key=sizes.__getitem__)


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors(part)
    elif dataclasses.is_dataclass(value):
        yield from tensors(vars(value))


def results(model: nn.Module, inputs: tuple[Any, ...]) -> list[list[Tensor]]:
    """The outputs in eval mode, then the outputs, gradients and buffers of a training step."""
    import numpy

    torch.manual_seed(0)
    numpy.random.seed(0)  # speech models draw their masks with it
    with torch.no_grad():
        inferred = list(tensors(model.eval()(*copy.deepcopy(inputs))))
    outputs = list(tensors(model.train()(*copy.deepcopy(inputs))))
    losses = [y.nan_to_num(0, 0, 0).tanh().sum() for y in outputs if y.requires_grad]
    torch.autograd.backward(losses)
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    return [inferred, outputs, gradients, list(model.buffers())]


def difference(actual: list[Tensor], expected: list[Tensor]) -> float:
    """The largest error, over the largest value or 1."""
    error, size = 0.0, 1.0
    for a, b in zip(actual, expected, strict=True):
        if a.shape != b.shape or a.dtype != b.dtype or not a.isfinite().equal(b.isfinite()):
            return float("inf")
        if a.numel():
            a, b = (each.detach().double().nan_to_num(0, 0, 0) for each in (a, b))
            error, size = max(error, (a - b).abs().max().item()), max(size, b.abs().max().item())
    return error / size


def check(name: str, build: Callable[[], Case]) -> bool:
    torch.manual_seed(0)
    stock, inputs = build()
    for layer in filter(is_layer, stock.double().modules()):
        # The initial zeros and ones would hide faults.
        for key, tensor in layer.state_dict().items():
            if key in RANGES:
                tensor.uniform_(*RANGES[key])
    converted = bnext.convert(copy.deepcopy(stock))
    error = max(map(difference, results(converted, inputs), results(stock, inputs)))
    explanation = bnext.explain(converted, *inputs)
    share = explanation.fused_share
    print(f"{name:32} {'none' if share is None else f'{share:.1%}':>7} {error:11.0e}", flush=True)
    if share is not None and share < 1:
        notes = Counter(row.note for row in explanation.rows if row.note)
        for note, count in notes.most_common():
            if not note.startswith(("followed by", "nothing", "not called", "the other")):
                print(f"    {count} x {note}")
    return error < TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODELS)}, or of timm's")
    parser.add_argument("--timm", action="store_true", help="one model of each timm family")
    options = parser.parse_args()
    print(f"{'model':32} {'fused':>7} {'difference':>11}")
    wrong = []
    for name in options.names or (timm_families() if options.timm else MODELS):
        try:
            if not check(name, MODELS.get(name) or functools.partial(timm_model, name)):
                wrong.append(name)
        except ModuleNotFoundError as error:
            print(f"{name:32} skipped: {error}")
    if wrong:
        sys.exit(f"different from stock: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
