"""With `save_memory` a step gives the same bits, keeps less, and leaves nothing behind."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from backends import needs_gpu
from oracle import ACTIVATIONS
from torch import nn
from torch.utils.checkpoint import checkpoint

import bnext
from bnext import _native
from bnext.saving.outputs import LONGEST_CHAIN

C = 4


@pytest.fixture(autouse=True)
def _at_any_size():
    with mock.patch.object(bnext.saving.outputs, "SMALLEST", 0):
        yield


class Net(nn.Module):
    """`body(net, x)` is its forward. It notes the memory of every output of its layers."""

    def __init__(self, body, layers=3):
        super().__init__()
        self.body, self.memory = body, []
        self.norms = nn.ModuleList(bnext.BatchNorm2d(C) for _ in range(layers))
        self.convs = nn.ModuleList(nn.Conv2d(C, C, 1) for _ in range(layers))
        self.last = bnext.BatchNorm2d(C)

    def unit(self, index, x, activation="relu", **options):
        return self.noted(self.norms[index](self.convs[index](x), activation, **options))

    def noted(self, y):
        self.memory.append(weakref.ref(y.untyped_storage()))
        return y

    def forward(self, x):
        self.memory.clear()
        return self.last(self.body(self, x).square())

    def alive(self):
        return [each() is not None for each in self.memory]


def twins(body, device="cpu", **options):
    usual = Net(body, **options).to(device)
    return bnext.convert(copy.deepcopy(usual), fuse=False, save_memory=True), usual


def images(device="cpu"):
    return torch.randn(3, C, 6, 6, device=device, requires_grad=True)


def loss_of(y):
    return (y * torch.arange(y.numel(), device=y.device).view(y.shape).sin()).sum()


def assert_same_bits(models, run):
    torch.testing.assert_close(*map(run, models), rtol=0, atol=0)


def gradients(x):
    return lambda net: torch.autograd.grad(
        loss_of(net(x)), [x, *net.parameters()], allow_unused=True
    )


def chain(net, x):
    for index in range(len(net.norms)):
        x = net.unit(index, x)
    return x


def residual_blocks(net, x):
    for index in range(len(net.norms)):
        x = net.unit(index, x, residual=x)
    return x


def pooled(layer, x):
    return bnext.BatchNormActPool(layer, "relu", nn.MaxPool2d(3, 2, 1))(x)


def branches(net, x):
    return net.last(x, "relu", net.norms[1](net.convs[1](x), residual=x))


def counting_rebuilds():
    return mock.patch.object(_native.kernels, "apply", wraps=_native.kernels.apply)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_on_every_back_end(backend, activation, layout, masked):
    x = images(backend.device).contiguous(memory_format=layout)
    mask = x[:, 0] > -1 if masked else None

    def body(net, x):
        y = net.unit(0, x, activation, mask=mask)
        return net.unit(2, net.unit(1, y, activation), activation, residual=y, mask=mask)

    saving, usual = models = twins(body, backend.device)
    outputs = [net(x) for net in models]
    assert (saving.alive(), usual.alive()) == ([False] * 3, [True] * 3)
    del outputs
    assert_same_bits(models, gradients(x))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("training", [True, False])
def test_every_activation(device, activation, training):
    given = ACTIVATIONS[activation][0]
    models = [
        each.train(training) for each in twins(lambda n, x: n.unit(1, n.unit(0, x, given)), device)
    ]
    x = images(device)
    assert_same_bits(models, gradients(x))
    _y = models[0](x)
    assert not any(models[0].alive())


BODIES = {
    "views": lambda net, x: net.unit(1, net.unit(0, x).transpose(2, 3)[1:, :, 2:]),
    "two readers": lambda net, x: net.unit(1, y := net.unit(0, x)) + net.unit(2, y),
    "a layer called twice": lambda net, x: net.unit(0, net.unit(0, x)),
    "a layer on a layer": lambda net, x: net.unit(2, net.norms[1](net.unit(0, x), "tanh")),
    "a fused pool": lambda net, x: net.unit(1, net.noted(pooled(net.norms[0], x))),
    "a sum of branches": lambda net, x: net.unit(0, net.noted(branches(net, net.unit(0, x)))),
    "a shortcut": lambda net, x: net.unit(1, x, residual=net.unit(0, x, None)),
    "max pool": lambda net, x: net.unit(1, F.max_pool2d(net.unit(0, x), 3, 2, 1)),
    "average pools": lambda net, x: net.unit(
        2, F.avg_pool2d(net.unit(1, F.adaptive_avg_pool2d(net.unit(0, x), 4)), 2)
    ),
    "pool of a volume": lambda net, x: net.unit(
        1, F.max_pool3d(net.unit(0, x)[:, None], (1, 2, 2))[:, 0]
    ),
    "unpool": lambda net, x: net.unit(
        1, F.max_unpool2d(*F.max_pool2d(net.unit(0, x), 2, return_indices=True), 2)
    ),
    "reentrant checkpoint": lambda net, x: checkpoint(
        torch.sin, net.unit(0, x), use_reentrant=True
    ),
}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("how", ["once", "twice", "create_graph"])
def test_programs(device, body, how):
    def run(net):
        loss = loss_of(net(x))
        assert not any(net.alive()) or net is usual
        if how == "create_graph" and "checkpoint" not in body:
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        if how == "twice":
            loss.backward(retain_graph=True)
        loss.backward()
        return [each.grad for each in net.parameters()], net.state_dict()

    x = images(device)
    _, usual = models = twins(BODIES[body], device)
    assert_same_bits(models, run)


def test_a_plane_too_large_for_short_indices():
    x = torch.randn(1, C, 200, 200, requires_grad=True)
    assert_same_bits(twins(BODIES["max pool"]), gradients(x))


def test_a_long_chain_of_residual_blocks_rebuilds_each_output_once():
    saving, _ = models = twins(residual_blocks, layers=1000)
    x = images()
    y = saving(x)
    assert sum(saving.alive()) == 1000 // (LONGEST_CHAIN + 1)
    rebuilt, most = [], []

    def apply(*arguments, apply=_native.kernels.apply):
        y, gates = apply(*arguments)
        rebuilt.append(weakref.ref(y.untyped_storage()))
        most.append(sum(each() is not None for each in rebuilt[-20:]))
        return y, gates

    dropped = saving.alive().count(False)
    with mock.patch.object(_native.kernels, "apply", apply):
        y.sum().backward()
    assert len(rebuilt) == dropped and max(most) == LONGEST_CHAIN
    assert_same_bits(models, gradients(x))


def test_an_output_is_kept_if_its_residual_would_have_to_be():
    def body(net, x):
        residuals.append(weakref.ref((skip := x + 1).untyped_storage()))
        return net.unit(1, net.unit(0, x, residual=skip))

    residuals = []
    saving, _ = twins(body)
    _y = saving(images())
    assert saving.alive() == [True, False] and residuals[0]() is None


def test_a_frozen_layer_does_not_keep_its_input_for_rebuilding():
    saving, _ = models = twins(chain)
    for net in models:
        net.norms.eval().requires_grad_(False)
    x = images()
    _y = saving(x)
    assert all(saving.alive())


def test_an_output_that_the_user_holds_is_used_as_it_is():
    saving, usual = twins(chain)
    held, x = [], images()
    for net in (saving, usual):
        net.norms[1].register_forward_hook(lambda _, __, y: held.append(y))
    with counting_rebuilds() as apply:
        assert_same_bits((saving, usual), gradients(x))
    assert apply.call_count == 2 and torch.equal(*held)


EDITS = {
    "in place": lambda y: y.mul_(2),
    "through a view": lambda y: y[1:].add_(1),
    "without grad": lambda y: y.detach().neg_(),
    "through .data": lambda y: y.data.mul_(2),
    "rebinding .data": lambda y: setattr(y, "data", y.data * 2),
}


def outcome(run):
    try:
        return run()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return None


@pytest.mark.parametrize(
    ("edit", "what", "when"),
    [
        (edit, what, when)
        for edit in EDITS
        for what in ("output", "input", "residual")
        for when in ("before its reader", "after its reader", "after the step")
        # Any other write through `.data` changes a saved tensor, and spoils stock's gradients too.
        if ".data" not in edit or (what, when) == ("output", "before its reader")
    ],
)
def test_an_edit_gives_the_usual_result_or_the_usual_error(edit, what, when):
    def run(net):
        def body(net, x):
            skip = net.unit(0, x)
            z = net.convs[1](skip)
            y = net.norms[1](z, "relu", skip)
            target.append({"output": y, "input": z, "residual": skip}[what])
            if when == "before its reader":
                EDITS[edit](target.pop())
            y = net.convs[2](y)
            if when == "after its reader":
                EDITS[edit](target.pop())
            return y

        net.body, target = body, []
        loss = loss_of(net(x))
        if target:
            EDITS[edit](target.pop())
        return outcome(lambda: torch.autograd.grad(loss, [x, *net.convs.parameters()]))

    x = images()
    assert_same_bits(twins(None), run)


def test_part_of_a_graph_whose_layers_have_been_through_backward():
    def run(net):
        y = net.unit(0, x)
        first, second = (net.unit(index, y).sum() for index in (1, 2))
        del y
        first.backward()
        return torch.autograd.grad(second, net.convs[2].weight)

    x = images()
    assert_same_bits(twins(None), run)


@pytest.mark.parametrize("ending", ["whole", "part", "retained", "exception", "no backward"])
def test_nothing_outlives_the_step(ending):
    saving, _ = twins(residual_blocks)
    x, made = images(), []

    def note(tensor):
        made.append(weakref.ref(tensor.untyped_storage()))

    def apply(*arguments, apply=_native.kernels.apply):
        y, gates = apply(*arguments)
        note(y)
        return y, gates

    if ending in ("whole", "no backward"):
        for conv in saving.convs:
            conv.register_forward_hook(lambda _, __, y: note(y))
    gc.disable()
    try:
        with mock.patch.object(_native.kernels, "apply", apply):
            loss = saving(x).sum()
            if ending == "part":
                torch.autograd.grad(loss, saving.convs[2].bias)
            elif ending == "exception":
                saving.convs[2].weight.register_hook(lambda _: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    loss.backward()
            elif ending == "no backward":
                del loss
            else:
                loss.backward(retain_graph=ending == "retained")
        assert made and not any(each() for each in made)
    finally:
        gc.enable()


@pytest.mark.parametrize("wrapper", ["checkpoint", "save_on_cpu", "hooks", "autocast"])
def test_wrappers(device, wrapper):
    def run(net):
        packed = []
        contexts = {
            "save_on_cpu": torch.autograd.graph.save_on_cpu(),
            "hooks": torch.autograd.graph.saved_tensors_hooks(
                lambda t: packed.append(t.numel()) or t.detach().half(), lambda t: t.float()
            ),
            "autocast": torch.autocast(device, torch.bfloat16),
        }
        with contexts.get(wrapper, torch.enable_grad()):
            y = checkpoint(net, x, use_reentrant=False) if wrapper == "checkpoint" else net(x)
        assert net is usual or not any(net.alive()) or wrapper == "save_on_cpu"
        return torch.autograd.grad(loss_of(y), [x, *net.parameters()]), packed, net.state_dict()

    x = images(device)
    _, usual = models = twins(chain, device)
    assert_same_bits(models, run)


@pytest.mark.parametrize("how", ["save_memory", "budget"])
def test_a_compiled_graph_keeps_the_inputs_alone(device, how):
    def body(net, x):
        for norm, conv in zip(net.norms, net.convs, strict=True):
            x = norm(conv(x), "relu", x)
        return net.convs[0](x)

    def run(net):
        torch.compiler.reset()
        compiled = torch.compile(body, backend="aot_eager_decomp_partition", fullgraph=True)
        y = compiled(net, x)
        large = sum(each.shape == x.shape for each in y.grad_fn.saved_tensors)
        return large, torch.autograd.grad(loss_of(y), x), net.state_dict()

    x = images(device)
    saving, usual = twins(None, device)
    if how == "budget":
        saving = copy.deepcopy(usual)
    with torch._functorch.config.patch(activation_memory_budget=0.55 if how == "budget" else 1):
        less, *results = run(saving)
    more, *expected = run(usual)
    assert (less, more) == (4, 7)
    torch.testing.assert_close(results, expected)


@pytest.mark.parametrize(("saves", "kept"), [(True, 3), (False, 5)])
def test_a_converted_model_saves_memory_when_compiled(saves, kept):
    units = [(nn.Conv2d(C, C, 1), nn.BatchNorm2d(C), nn.ReLU()) for _ in range(2)]
    model = nn.Sequential(*units[0], *units[1], nn.Conv2d(C, C, 1)).double()
    bnext.convert(model, save_memory=saves)
    torch.compiler.reset()
    x = images().double()
    y = torch.compile(model, backend="aot_eager_decomp_partition", fullgraph=True)(x)
    assert sum(each.shape == x.shape for each in y.grad_fn.saved_tensors) == kept


def test_compiled_autograd(device):
    def run(net):
        loss = loss_of(net(x))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        return [each.grad for each in net.parameters()]

    x = images(device)
    torch.compiler.reset()
    assert_same_bits(twins(residual_blocks, device), run)


@pytest.mark.parametrize("change", [bnext.convert, bnext.revert])
def test_convert_and_revert_switch_it_off(change):
    units = [(nn.Conv2d(C, C, 1), nn.BatchNorm2d(C), nn.ReLU()) for _ in range(2)]
    model = bnext.convert(nn.Sequential(*units[0], *units[1]), save_memory=True)
    for rebuilds in (1, 0):
        with counting_rebuilds() as apply:
            model(images()).sum().backward()
        assert apply.call_count == rebuilds
        change(model)


@needs_gpu
def test_cuda_graph_capture():
    saving, usual = twins(residual_blocks, "cuda")
    x, stream = images("cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients(x)(saving)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = gradients(x)(saving)
    x.detach().normal_()
    graph.replay()
    torch.testing.assert_close(captured, gradients(x)(usual))


@pytest.mark.parametrize("saves", [False, True])
def test_explain_counts_the_bytes_either_way(saves):
    units = [(nn.Conv2d(C, C, 1), nn.BatchNorm2d(C), nn.SiLU()) for _ in range(3)]
    model = nn.Sequential(*units[0], *units[1], nn.MaxPool2d(2), *units[2])
    x = images().detach()
    explanation = bnext.explain(bnext.convert(model, save_memory=saves), x)
    # The input, two layers' inputs and outputs, then the pool's output and indices, and one input.
    assert explanation.kept_bytes == x.nbytes * (5 + (1 + 2 + 1) / 4)
    assert explanation.kept_bytes_saving_memory == x.nbytes * (3 + (1 + 0.5 + 1) / 4)
    assert "MB with save_memory=True" in explanation
    with counting_rebuilds() as apply:
        model(x).sum().backward()
    assert apply.call_count == saves


def test_small_outputs_are_left_alone(monkeypatch):
    monkeypatch.setattr(bnext.saving.outputs, "SMALLEST", images().nbytes)
    saving, _ = twins(lambda net, x: net.unit(2, net.unit(1, net.unit(0, x)[1:])))
    _y = saving(images())
    assert saving.alive() == [False, True, True]
