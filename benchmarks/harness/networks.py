"""The networks that benchmarks/models.py trains. Weights are random, and nothing is downloaded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Detector(nn.Module):
    """Faster R-CNN with trainable batch norms, and one box in each image."""

    def __init__(self, size: int) -> None:
        super().__init__()
        options = {"min_size": size, "max_size": size, "box_batch_size_per_image": 32}
        self.model = torchvision.models.detection.fasterrcnn_resnet50_fpn_v2(**options)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        box = images.new_tensor([[0.2, 0.2, 0.7, 0.8]]) * images.size(-1)
        target = {"boxes": box, "labels": box.new_ones(1, dtype=torch.int64)}
        return self.model(list(images), [target] * len(images))


def yolo(_: int) -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel

    return DetectionModel("yolo11n.yaml", verbose=False)


def monai(name: str, _: int, **options: Any) -> nn.Module:
    from monai.networks import nets

    return getattr(nets, name)(3, 3, 2, **options)


_STAGES: dict[str, Any] = {
    "kernel_size": [3] * 4,
    "strides": [1, 2, 2, 2],
    "upsample_kernel_size": [2] * 3,
}
VOLUMES: dict[str, Callable[[int], nn.Module]] = {
    "monai-unet": partial(
        monai, "UNet", channels=(16, 32, 64, 128), strides=(2, 2, 2), num_res_units=2
    ),
    "dynunet": partial(monai, "DynUNet", **_STAGES, filters=(16, 32, 64, 128), norm_name="batch"),
    "dynunet-instance": partial(monai, "DynUNet", **_STAGES, filters=(16, 32, 64, 128)),
}
OTHERS: dict[str, Callable[[int], nn.Module]] = {
    "yolo11n": yolo,
    "faster-rcnn": Detector,
    **VOLUMES,
}


def build(name: str, size: int) -> nn.Module:
    if name.startswith("timm/"):
        import timm

        return timm.create_model(name.removeprefix("timm/"))
    return OTHERS[name](size) if name in OTHERS else torchvision.models.get_model(name)


def checkpoint_blocks(model: nn.Module) -> nn.Module:
    """Checkpoint each block of each stage, which is the usual way to save memory."""
    for stage in model.children():
        for block in stage.children():
            if next(block.children(), None) is not None:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return model
