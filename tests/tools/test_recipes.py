"""Runs the code of docs/recipes.md, and checks what that page says about other libraries."""

import copy
import socket
import subprocess
import sys
import warnings

import pytest
import torch
from backends import ROOT
from comparison import fusions, kernel_calls, unit
from torch import nn

import bnext


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("used the network"))
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def run(heading, **names):
    """The variables after the section's code, and what each of its kernel calls fused."""
    section = (ROOT / "docs/recipes.md").read_text(encoding="utf-8").split(f"## {heading}\n")[1]
    with kernel_calls() as calls:
        exec(section.split("```python\n")[1].split("```")[0], names)
    return names, [what for what, _, _ in calls]


def batch():
    return torch.randn(3, 4, 5, 5)


@pytest.mark.slow
def test_ultralytics(tmp_path, monkeypatch):
    ultralytics = pytest.importorskip("ultralytics")
    image = pytest.importorskip("PIL.Image")
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)  # a download
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for index in range(2):
        image.effect_noise((64, 64), 50).convert("RGB").save(f"images/{index}.png")
        (tmp_path / f"labels/{index}.txt").write_text("0 0.5 0.5 0.4 0.4")
    data = tmp_path / "data.yaml"
    data.write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [thing]")
    settings = {"data": str(data), "epochs": 1, "imgsz": 64, "batch": 2, "workers": 0}
    settings |= {"device": "cpu", "amp": False, "plots": False, "project": str(tmp_path)}
    names, fused = run("Ultralytics", settings=settings)
    assert fused.count("silu") >= 70
    saved = torch.load(names["yolo"].trainer.last, weights_only=False)["model"]
    assert {row.kernel for row in bnext.explain(saved).rows} == {"stock"}

    layers = bnext.convert(nn.BatchNorm2d(4)), bnext.BatchNorm2d(4)
    ultralytics.utils.torch_utils.initialize_weights(nn.Sequential(*layers))
    assert [layer.eps for layer in layers] == [1e-3, 1e-5]


@pytest.mark.slow
def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.bn = nn.BatchNorm2d(4)

        def training_step(self, x):
            return self.bn(x).relu().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    settings = {"max_steps": 2, "accelerator": "cpu", "logger": False}
    loader = torch.utils.data.DataLoader([batch()] * 2, batch_size=None)
    names, fused = run("Lightning", model=Model(), loader=loader, settings=settings)
    assert fused == ["relu", "relu"] and names["model"].bn.num_batches_tracked == 2

    plugin = lightning.pytorch.plugins.TorchSyncBatchNorm()
    model = plugin.apply(bnext.convert(unit(nn.ReLU())))
    assert fusions(model, batch()) == []
    model = plugin.revert(model)
    for sync in (False, True):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert fusions(bnext.convert(model, sync=sync), batch()) == ["relu"]


@pytest.mark.slow
@pytest.mark.parametrize("mixed_precision", [False, True])
def test_hugging_face(mixed_precision):
    pytest.importorskip("accelerate")
    library = pytest.importorskip("transformers")
    config = library.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic"
    )
    model = library.ResNetForImageClassification(config)
    dataset = [{"pixel_values": torch.randn(3, 16, 16), "labels": 1, "unused": 0}] * 4
    settings = {"max_steps": 1, "use_cpu": True, "report_to": "none", "bf16": mixed_precision}
    _, fused = run("Hugging Face's Trainer", model=model, dataset=dataset, settings=settings)
    assert fused == ["relu + max_pool", "relu", "add + relu"]


def test_timm():
    pytest.importorskip("timm.utils")
    names, _ = run("timm's training script", name="test_resnet")
    model, ema, x = names["model"], names["ema"], torch.randn(2, 3, 32, 32)
    model(x)
    ema.update(model)
    assert ema.module.bn1.num_batches_tracked == 1
    assert "add + relu" in fusions(ema.module, x)


@pytest.mark.slow
def test_quantisation():
    module = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    def quantizer():
        settings = module.get_default_x86_inductor_quantization_config()
        return module.X86InductorQuantizer().set_global(settings)

    stock, x = unit(nn.ReLU()).eval(), batch()
    names, _ = run("Quantisation", model=copy.deepcopy(stock), x=x, quantizer=quantizer())
    prepared = prepare_pt2e(torch.export.export(stock, (x,)).module(), quantizer())
    prepared(x)
    assert "quantize_per_tensor" in names["quantised"].code
    assert "batch_norm" not in names["quantised"].code
    torch.testing.assert_close(names["quantised"](x), convert_pt2e(prepared)(x), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*(deprecated|observer|reduce_range).*")
def test_fx_quantisation_folds_converted_layers_only():
    quantize_fx = pytest.importorskip("torch.ao.quantization.quantize_fx")
    built = nn.Sequential(nn.Conv2d(4, 4, 1), bnext.BatchNorm2d(4))
    left = [
        len(bnext.explain(quantize_fx.fuse_fx(model.eval())).rows)
        for model in (bnext.convert(unit()), built)
    ]
    assert left == [0, 1]


def test_shipping(tmp_path):
    model = bnext.convert(unit(nn.ReLU()), sync=True)
    names, _ = run("Shipping a checkpoint", model=model, path=tmp_path / "model.pt")
    assert fusions(names["model"], batch()) == ["relu"]
    script = "import sys, torch; sys.modules['bnext'] = None; "
    script += "torch.load('model.pt', weights_only=False)(torch.ones(2, 4, 1, 1))"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_opacus_refuses_converted_layers_only():
    validator = pytest.importorskip("opacus.validators").ModuleValidator
    assert not validator.is_valid(bnext.convert(unit()))
    assert validator.is_valid(nn.Sequential(bnext.BatchNorm2d(4)))
    options = {"affine": True, "track_running_stats": True}
    assert not validator.is_valid(bnext.convert(nn.Sequential(nn.InstanceNorm2d(4, **options))))
    assert validator.is_valid(nn.Sequential(bnext.InstanceNorm2d(4, **options)))


@pytest.mark.slow
def test_backpack():
    library = pytest.importorskip("backpack")

    def per_sample(model):
        with library.backpack(library.extensions.BatchGrad()):
            library.extend(model.eval())(x).square().sum().backward()
        return getattr(model[1].weight, "grad_batch", None)

    stock, x = unit(nn.ReLU()), batch()
    torch.testing.assert_close(per_sample(bnext.convert(copy.deepcopy(stock))), per_sample(stock))
    assert stock[1].weight.grad_batch.shape == (3, 4)
    assert per_sample(nn.Sequential(nn.Conv2d(4, 4, 1), bnext.BatchNorm2d(4))) is None
