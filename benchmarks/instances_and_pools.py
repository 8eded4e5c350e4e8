"""Time instance norm, and batch norm with a max-pool: forward + backward, and the peak memory.

python benchmarks/instances_and_pools.py
python benchmarks/instances_and_pools.py --cases dynunet vgg11_bn resnet18 --dtypes float32

"pool apart" is the converted model with each pool left to torch.
"""

import argparse
import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness.memory import add_allocator_option, peak_bytes, use_allocator
from tabulate import tabulate
from torch import Tensor, nn

import bnext
from bnext.benchmark.timing import wall_samples

Case = tuple[nn.Module, tuple[int, ...]]
"""A stock model, and the shape of its input."""


class Apart(nn.MaxPool2d):
    """`convert` does not fuse a subclass."""


def instance(*shape: int, activated: bool = True) -> Case:
    norm = getattr(nn, f"InstanceNorm{len(shape) - 2}d")(shape[1], affine=True)
    return nn.Sequential(norm, nn.LeakyReLU(inplace=True)) if activated else norm, shape


def pooled(size: int, *shape: int) -> Case:
    pool = nn.MaxPool2d(size, 2, size - 2)
    return nn.Sequential(nn.BatchNorm2d(shape[1]), nn.ReLU(inplace=True), pool), shape


def dynunet() -> Case:
    from monai.networks.nets import DynUNet

    strides = [1, 2, 2, 2, 2]
    return DynUNet(3, 1, 2, [3] * 5, strides, strides[1:]), (2, 1, 64, 64, 64)


def classifier(name: str) -> Case:
    import torchvision

    return torchvision.models.get_model(name), (16, 3, 224, 224)


LAYERS: dict[str, Callable[[], Case]] = {
    "instance_tiny": partial(instance, 2, 8, 4, 4, activated=False),
    "instance_2d": partial(instance, 8, 64, 128, 128, activated=False),
    "instance_2d_leaky": partial(instance, 8, 64, 128, 128),
    "instance_small_leaky": partial(instance, 4, 256, 16, 16),
    "instance_3d_leaky": partial(instance, 2, 32, 64, 64, 64),
    "pool2_tiny": partial(pooled, 2, 2, 8, 4, 4),
    "pool2_narrow": partial(pooled, 2, 128, 512, 4, 4),
    "pool2_small": partial(pooled, 2, 32, 64, 32, 32),
    "pool2": partial(pooled, 2, 16, 128, 112, 112),
    "pool3": partial(pooled, 3, 32, 64, 112, 112),
}
MODELS: dict[str, Callable[[], Case]] = {
    "dynunet": dynunet,
    **{name: partial(classifier, name) for name in ("vgg11_bn", "resnet18", "resnet50")},
}


def variants(stock: nn.Module) -> dict[str, nn.Module]:
    models = {"stock": stock, "converted": bnext.convert(copy.deepcopy(stock))}
    apart = copy.deepcopy(stock)
    if pools := [each for each in apart.modules() if type(each) is nn.MaxPool2d]:
        for pool in pools:
            pool.__class__ = Apart
        models["pool apart"] = bnext.convert(apart)
    if any(isinstance(each, nn.Conv2d | nn.Conv3d) for each in stock.modules()):
        models["save_memory"] = bnext.convert(copy.deepcopy(stock), save_memory=True)
    return models


def step(model: nn.Module, x: Tensor, wanted: list[Tensor], grad: Tensor) -> None:
    torch.autograd.grad(model(x), wanted, grad, allow_unused=True)


def measure(name: str, dtype: str, last: bool, options: argparse.Namespace) -> list[list[Any]]:
    stock, shape = (LAYERS | MODELS)[name]()
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    layout = formats[len(shape)] if last else torch.contiguous_format
    to: dict[str, Any] = {"dtype": getattr(torch, dtype), "device": options.device}
    stock.to(**to, memory_format=layout)
    x = torch.randn(shape, **to).contiguous(memory_format=layout).requires_grad_(name in LAYERS)
    with torch.no_grad():
        grad = torch.randn_like(stock(x))
    if grad.dim() == x.dim():  # as the next convolution would give it
        grad = grad.contiguous(memory_format=layout)
    steps = {
        variant: partial(step, model, x, [x] * x.requires_grad + list(model.parameters()), grad)
        for variant, model in variants(stock).items()
    }
    samples = wall_samples(steps, options.device, options.seconds)
    times = {variant: min(each) for variant, each in samples.items()}
    case = [name, dtype, "channels-last" if last else "planar"]
    peaks = {variant: peak_bytes(each, options.device) / 2**20 for variant, each in steps.items()}
    return [
        [*case, variant, time * 1e3, times["stock"] / time, peaks[variant]]
        for variant, time in times.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--cases", nargs="+", choices=[*LAYERS, *MODELS], default=list(LAYERS))
    dtypes = ["float32", "bfloat16", "float16"]
    add("--dtypes", nargs="+", choices=dtypes, default=dtypes[:2])
    add("--seconds", type=float, default=2, help="time per case, shared by its variants")
    add_allocator_option(parser)
    options = parser.parse_args()
    use_allocator(options.allocator)
    cases = itertools.product(options.cases, options.dtypes, (False, True))
    rows = [row for name, dtype, last in cases for row in measure(name, dtype, last, options)]
    headers = ["case", "dtype", "layout", "variant", "least ms", "x stock", "peak MiB"]
    print(tabulate(rows, headers, floatfmt=["", "", "", "", ".3f", ".2f", ".1f"]))


if __name__ == "__main__":
    main()
