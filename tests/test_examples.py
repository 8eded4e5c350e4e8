"""Each example's quick mode, and the data loaders on the formats that they take."""

import gzip
import importlib
import json
import tarfile
from pathlib import Path

import pytest
import torch

pytest.importorskip("matplotlib")
Image = pytest.importorskip("PIL.Image")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    return importlib.import_module


@pytest.fixture
def quick(example, tmp_path, device):
    def run(name):
        results = example(name).main(["--quick", "--device", device, "--out", str(tmp_path)])
        assert json.loads((tmp_path / f"{name}.json").read_text()) == results
        assert Image.open(tmp_path / f"{name}.png").width > 500
        return results

    return run


def test_cifar_network_learns_faster_with_batch_norm(quick, example, tmp_path):
    results = quick("cifar_cnn")
    loss = {variant: history[-1]["training loss"] for variant, history in results.items()}
    assert loss["bnext"] == pytest.approx(loss["stock"], rel=0.15)
    assert loss["bnext"] < 0.8 * loss["dropout"]
    again = ["--plot", str(tmp_path / "cifar_cnn.json"), "--out", str(tmp_path / "again")]
    assert example("cifar_cnn").main(again) == results


def test_fine_tuning_follows_stock(quick):
    pytest.importorskip("timm")
    results = quick("finetune")
    assert results["bnext"]["losses"] == pytest.approx(results["stock"]["losses"], abs=0.02)


def test_sigmoid_network_saves_steps_with_batch_norm(quick):
    main = quick("sigmoid_mlp")["main"]
    assert main["with BN"] > 90 > main["without BN"]
    assert main["steps with"] < main["steps without"]


def test_recalibration_recovers_accuracy_and_folding_keeps_it(quick):
    trained, recalibrated, folded = (row["foggy"] for row in quick("adapt"))
    assert recalibrated > trained + 20
    assert folded == pytest.approx(recalibrated, abs=1)


def test_augmentation_only_shifts_and_mirrors(example):
    image = torch.arange(64, dtype=torch.uint8).view(1, 1, 8, 8)
    padded = torch.nn.functional.pad(image, (3, 3, 3, 3), mode="replicate")
    crops = padded.unfold(2, 8, 1).unfold(3, 8, 1).reshape(-1, 8, 8)
    allowed = torch.cat((crops, crops.flip(2)))
    drawn = example("cifar_cnn").augment(image.expand(2000, 1, 8, 8), torch.Generator())
    assert torch.equal(drawn[:, 0].unique(dim=0), allowed.unique(dim=0))


def test_images_load_from_a_folder_and_from_its_archive(example, tmp_path):
    root = tmp_path / "images"
    for split, name, red in [("train", "dog", 10), ("train", "cat", 20), ("test", "dog", 30)]:
        (root / split / name).mkdir(parents=True)
        Image.new("RGB", (32, 32), (red, 0, 0)).save(root / split / name / "0.png")
    (root / "train" / "dog" / "._0.png").write_bytes(b"what macOS adds to an archive")
    with tarfile.open(tmp_path / "images.tar.xz", "w:xz") as archive:
        archive.add(root, "images")
    for path in (root, tmp_path / "images.tar.xz"):
        train, test = example("data").cifar10(path)
        assert train.images[:, 0, 0, 0].tolist() == [20, 10]
        assert (train.labels.tolist(), test.labels.tolist()) == ([0, 1], [1])


def test_idx_files_load(example, tmp_path):
    pixels = torch.randint(256, (2, 1, 28, 28), dtype=torch.uint8)
    for name in ("train", "t10k"):
        images = gzip.compress(bytes(16) + bytes(pixels.flatten().tolist()))
        (tmp_path / f"{name}-images-idx3-ubyte.gz").write_bytes(images)
        (tmp_path / f"{name}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + b"\7\3"))
    for split in example("data").fashion_mnist(tmp_path):
        assert torch.equal(split.images, pixels)
        assert split.labels.tolist() == [7, 3]
