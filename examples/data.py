"""The examples' data sets, each held whole in memory as bytes."""

import gzip
import io
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

DOWNLOADS = Path.home() / ".cache" / "bnext"


class Split(NamedTuple):
    images: Tensor
    """uint8, (N, C, H, W)."""
    labels: Tensor

    def to(self, device: str) -> "Split":
        return Split(self.images.to(device), self.labels.to(device))


def cifar10(path: Path) -> tuple[Split, Split]:
    """The training and test sets.

    `path` is a folder or a tar archive of train/CLASS/IMAGE and test/CLASS/IMAGE. Any other folder
    is where torchvision finds the original, or downloads it to.
    """
    if path.is_file() or (path / "train").is_dir():
        return _image_tree(path)
    from torchvision.datasets import CIFAR10

    sets = [CIFAR10(path, train, download=True) for train in (True, False)]
    return _split(sets[0].data, sets[0].targets), _split(sets[1].data, sets[1].targets)


def fashion_mnist(path: Path) -> tuple[Split, Split]:
    """The same, from a folder of the four idx.gz files (MNIST's do too), or by torchvision."""
    if (path / "train-images-idx3-ubyte.gz").exists():
        return _idx(path, "train"), _idx(path, "t10k")
    from torchvision.datasets import FashionMNIST

    sets = [FashionMNIST(path, train, download=True) for train in (True, False)]
    train, test = (Split(each.data.unsqueeze(1), each.targets) for each in sets)
    return train, test


def stripes(channels: int, size: int, count: int) -> tuple[Split, Split]:
    """Generated data for quick runs: noisy stripes, whose direction is the class."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(2 * count) % 10
    angles = labels.view(-1, 1, 1, 1) * (torch.pi / 2 / 9)
    axis = torch.arange(size)
    waves = (axis * angles.cos() + axis.view(-1, 1) * angles.sin()).sin()
    noise = torch.randn(2 * count, channels, size, size, generator=generator)
    images = (128 + 60 * waves + 20 * noise).clamp(0, 255).to(torch.uint8)
    return Split(images[:count], labels[:count]), Split(images[count:], labels[count:])


def _split(pixels: np.ndarray, labels: list[int]) -> Split:
    return Split(torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous(), torch.tensor(labels))


def _idx(folder: Path, name: str) -> Split:
    def read(kind: str, header: int) -> Tensor:
        content = gzip.decompress((folder / f"{name}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)

    return Split(read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long())


def _image_tree(path: Path) -> tuple[Split, Split]:
    found: dict[str, dict[tuple[str, ...], np.ndarray]] = {"train": {}, "test": {}}
    for name, content in tqdm(_files(path), "decode", unit="file"):
        is_image = name.suffix.lower() in (".jpg", ".jpeg", ".png") and name.name[0] != "."
        if is_image and (images := found.get(name.parent.parent.name)) is not None:
            images[name.parts[-2:]] = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    if not all(found.values()):
        raise SystemExit(f"{path} lacks images in train/CLASS/ or in test/CLASS/")
    classes = sorted({label for images in found.values() for label, _ in images})
    train, test = (
        _split(
            np.stack([images[key] for key in sorted(images)]),
            [classes.index(label) for label, _ in sorted(images)],
        )
        for images in found.values()
    )
    return train, test


def _files(path: Path) -> Iterator[tuple[PurePath, bytes]]:
    if path.is_dir():
        yield from ((file, file.read_bytes()) for file in path.glob("*/*/*") if file.is_file())
        return
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                yield PurePath(member.name), file.read()
