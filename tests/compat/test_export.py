"""Artifacts hold standard operators only, and run without bnext."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from twins import Packed, Padded, assert_same, images, randomise, sequences, step, twins

import bnext

pytestmark = pytest.mark.filterwarnings("error::torch.jit.TracerWarning")


def trace(model, *inputs):
    """torch.jit.trace runs the model, so its state is put back."""
    state = {name: value.clone() for name, value in model.state_dict().items()}
    traced = torch.jit.trace(model, inputs)
    model.load_state_dict(state)
    return traced


EXPORTERS = {
    "export": lambda model, *inputs: torch.export.export(model, inputs).module(),
    "strict": lambda model, *inputs: torch.export.export(model, inputs, strict=True).module(),
    "script": lambda model, *_: torch.jit.script(model),
    "trace": trace,
}


@pytest.fixture(params=EXPORTERS)
def export(request):
    return EXPORTERS[request.param]


def assert_same_step(artifact, stock, *inputs):
    actual, expected = step(artifact, *inputs), step(stock, *inputs)
    if not stock.training:  # a strict export drops the buffers that it does not use
        del actual["state"], expected["state"]
    # With TorchScript's CUDA fuser, float64 results are off by about float32's rounding.
    fused = isinstance(artifact, torch.jit.ScriptModule) and inputs[0].is_cuda
    assert_same(actual, expected, 1e-6 if fused else 1e-8)


def operators(artifact):
    if isinstance(artifact, torch.jit.ScriptModule):
        return " ".join(torch.jit.export_opnames(artifact))
    return " ".join(str(node.target) for node in artifact.graph.nodes)


@pytest.mark.parametrize("training", [True, False])
def test_artifact_equals_stock(device, export, training):
    ours, stock = twins(device, training, momentum=None)
    artifact = export(ours, images(device))
    assert "bnext" not in operators(artifact)
    assert "batch_norm" in operators(artifact)
    for _ in range(3):  # TorchScript optimises after two runs
        x = images(device)
        assert_same_step(artifact, stock, x)


@pytest.mark.parametrize("training", [True, False])
def test_mask(device, export, training):
    ours = Padded().to(device).train(training)
    stock = Packed(ours)
    artifact = export(ours, *sequences(device))
    x, mask = sequences(device, (2, 6, 5))
    assert_same_step(artifact, stock, x, mask)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("odd", ["input", "gradient"])
def test_stride_fault_stays_away(export, training, odd):
    layer = randomise(bnext.BatchNorm2d(3, dtype=torch.float64)).train(training)
    x, grad = torch.randn(2, 1, 3, 4, 5, dtype=torch.float64)

    def gradients(model, x, grad):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(model(x), [x, *model.parameters()], grad)

    expected = gradients(layer, x, grad)
    strided = torch.empty_strided(x.shape, (15, 1, 15, 3), dtype=x.dtype)
    x, grad = (strided.copy_(x), grad) if odd == "input" else (x, strided.copy_(grad))
    artifact = export(nn.Sequential(layer), x)
    for _ in range(3):
        assert_same(gradients(artifact, x, grad), expected)


@pytest.mark.parametrize("training", [True, False])
def test_export_with_a_dynamic_batch(training):
    ours, stock = twins(training=training)
    batch = torch.export.Dim("batch")
    artifact = torch.export.export(ours, (images(),), dynamic_shapes=({0: batch},)).module()
    x = images(batch=7)
    assert_same(step(artifact, x), step(stock, x))


def test_trace_serves_other_sizes():
    ours, stock = twins()
    artifact = trace(ours, images())
    x = images(batch=7, side=2)
    assert_same(step(artifact, x), step(stock, x))


def test_artifacts_load_without_bnext(tmp_path):
    ours, stock = twins(training=False)
    x = images()
    torch.export.save(torch.export.export(ours, (x,)), tmp_path / "export.pt2")
    torch.jit.script(ours).save(tmp_path / "script.pt")
    trace(ours, x).save(tmp_path / "trace.pt")
    torch.save((x, stock(x)), tmp_path / "example.pt")
    program = """
import sys, torch
sys.modules["bnext"] = sys.modules["_bnext"] = None
x, y = torch.load("example.pt")
torch.testing.assert_close(torch.export.load("export.pt2").module()(x), y)
torch.testing.assert_close(torch.jit.load("script.pt")(x), y)
torch.testing.assert_close(torch.jit.load("trace.pt")(x), y)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}])
def test_scripted_mode_stays_switchable(options):
    ours, stock = twins(**options)
    scripted = torch.jit.script(ours)
    for training in (False, True):
        x = images()
        assert_same(step(scripted.train(training), x), step(stock.train(training), x))


def test_scripted_function():
    def run(x: torch.Tensor):
        return bnext.batch_norm(x, None, None, training=True, activation="tanh", residual=x)

    x = images()
    assert_same(torch.jit.script(run)(x), run(x))


@pytest.mark.parametrize("exporter", ["script", "trace"])
def test_torchscript_folds_into_the_convolution(exporter):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), bnext.BatchNormAct(bnext.BatchNorm2d(4), "relu"))
    x = images(dtype=torch.float32)
    frozen = torch.jit.freeze(EXPORTERS[exporter](randomise(model).eval(), x))
    assert "batch_norm" not in operators(frozen)
    torch.testing.assert_close(frozen(x), model(x))


def run_onnx(model, inputs, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    if dynamo:
        file = torch.onnx.export(model, inputs, verbose=False).model_proto.SerializeToString()
    else:
        torch.onnx.export(model, inputs, buffer := io.BytesIO(), dynamo=False)
        file = buffer.getvalue()
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("tracked", [True, False])
def test_onnx_runs_in_onnxruntime(dynamo, tracked):
    ours, stock = twins(training=False, dtype=torch.float32, track_running_stats=tracked)
    x = images(dtype=torch.float32)
    torch.testing.assert_close(run_onnx(ours, (x,), dynamo), stock(x))


def test_onnx_with_a_mask():
    ours = Padded().float().eval()
    x, mask = sequences()
    torch.testing.assert_close(
        run_onnx(ours, (x.float(), mask), True), Packed(ours)(x.float(), mask)
    )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}], ids=str
)
def test_make_fx(training, options):
    ours, stock = twins(training=training)

    def run(state, x):
        y = torch.func.functional_call(ours, state, x)
        return y if "pre_dispatch" in options else torch.autograd.grad(y.square().sum(), x)[0]

    def state():
        return {name: value.clone() for name, value in ours.state_dict().items()}

    graph = make_fx(run, **options)(state(), images().requires_grad_())
    assert "bnext" not in operators(graph)
    x, updated = images().requires_grad_(), state()
    y = stock(x)
    expected = y if "pre_dispatch" in options else torch.autograd.grad(y.square().sum(), x)[0]
    assert_same(graph(updated, x), expected)
    assert_same(updated, dict(stock.state_dict()))


@pytest.mark.filterwarnings("ignore")
def test_quantisation_aware_training_then_eval_uses_the_running_statistics():
    pt2e = pytest.importorskip("torchao.quantization.pt2e")

    def outputs(kind):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 1), kind(4), nn.ReLU())
        x = images(dtype=torch.float32)
        graph = torch.export.export(model, (x,)).module()
        return operators(graph), graph(x), pt2e.move_exported_model_to_eval(graph)(x)

    ours, stock = outputs(bnext.BatchNorm2d), outputs(nn.BatchNorm2d)
    assert ours[0] == stock[0]
    torch.testing.assert_close(ours[1:], stock[1:])
    assert not torch.allclose(*ours[1:])


@pytest.mark.parametrize("valid", [0, 1])
def test_scripted_with_under_two_valid_values(valid):
    layer = randomise(bnext.BatchNorm1d(4, dtype=torch.float64))
    x, mask = torch.randn(3, 4, dtype=torch.float64), torch.arange(3) < valid
    actual = step(torch.jit.script(copy.deepcopy(layer)), x, None, None, mask)
    assert_same(actual, step(layer, x, None, None, mask))
