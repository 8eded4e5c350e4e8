"""PReLU and the add that comes last, against stock's layers in float64."""

import copy
import io
from itertools import cycle, product

import pytest
import torch
from cases import DTYPES, NATIVE_LAYOUTS, Case, build, lay_out, native_call
from oracle import assert_close
from test_gather import together
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import bnext
from bnext import _native
from bnext.call import EagerFusion, Saved

# Each is (activation, where the residual goes).
PATTERNS = {
    "prelu": ("one slope", None),
    "add+prelu": ("slopes", "first"),
    "prelu+add": ("slopes", "last"),
    "mish+add": (nn.Mish(), "last"),
    "silu+add": (nn.SiLU(), "last"),
    "relu+add": (nn.ReLU(), "last"),
}


class Net(nn.Module):
    """Takes the layer's input, then the residual. With `fused` off, it is plain torch."""

    def __init__(self, pattern, shape=(3, 4, 3, 2)):
        super().__init__()
        activation, self.place = PATTERNS[pattern]
        self.fused, self.mask, channels = True, None, shape[1]
        layer = {2: bnext.BatchNorm1d, 3: bnext.BatchNorm1d, 4: bnext.BatchNorm2d}[len(shape)]
        self.layer = layer(channels, eps=0.01)
        if isinstance(activation, str):
            activation = nn.PReLU(channels if activation == "slopes" else 1)
        self.act = activation
        for name, tensor in self.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(*((0.5, 2) if "var" in name else (-1, 2)))

    def inputs(self, shape=(3, 4, 3, 2)):
        count = 1 + bool(self.place)
        return [torch.randn(shape, dtype=torch.float64) * 2 + i for i in range(count)]

    def forward(self, *inputs):
        residual = inputs[-1] if self.place else None
        x = inputs[0]
        if self.fused:
            return self.layer(x, self.act, residual, self.mask, self.place == "last")
        if self.mask is not None:
            x = x.movedim(1, -1)[self.mask]
            residual = residual if residual is None else residual.movedim(1, -1)[self.mask]
        z = normalise(self.layer, x)
        self.z = z = z + residual if self.place == "first" else z
        y = self.act(z) + residual if self.place == "last" else self.act(z)
        if self.mask is None:
            return y
        full = y.new_zeros(*self.mask.shape, y.size(1))
        return full.index_put((self.mask,), y).movedim(-1, 1)

    def plain(self):
        twin = copy.deepcopy(self).double()
        twin.fused = False
        return twin


def normalise(layer, x):
    layer.num_batches_tracked += layer.training
    vectors = layer.running_mean, layer.running_var, layer.weight, layer.bias
    return nn.functional.batch_norm(x, *vectors, layer.training, eps=layer.eps)


def step(net, inputs, grad, run=None, order=1):
    inputs = [x.detach().requires_grad_() for x in inputs]
    leaves = [*inputs, *(each for each in net.parameters() if each.requires_grad)]
    y = (net if run is None else run)(*inputs)
    if order == 2:
        first = torch.autograd.grad((y * y * grad).sum(), leaves, create_graph=True)
        grads = torch.autograd.grad(sum(each.sin().sum() for each in first), leaves)
    else:
        grads = torch.autograd.grad(y, leaves, grad.to(y.dtype))
    return [y, *grads, *(each.double() for each in net.buffers())]


def compare(net, inputs, run=None, order=1):
    dtype, plain = inputs[0].dtype, net.plain()
    exact = [x.double().contiguous() for x in inputs]
    grad = (torch.randn_like(exact[0]) + 0.5).to(dtype).double()
    if dtype != torch.float64:  # next to a kink, either slope is right
        probe = net.plain()
        probe(*exact)
        near = ((probe.z.abs() < 1e-4) | ((probe.z - 6).abs() < 1e-4)).any(1)
        grad.movedim(1, -1)[near if net.mask is None else tuple(net.mask.nonzero()[near].T)] = 0
    if net.mask is not None:
        inputs = [x.masked_fill_(~net.mask.unsqueeze(1), torch.nan) for x in inputs]
        grad.masked_fill_(~net.mask.unsqueeze(1), torch.nan)
    actual, expected = step(net, inputs, grad, run, order), step(plain, exact, grad, None, order)
    assert actual[0].dtype == dtype
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, f"result {index}", torch.float32 if order == 2 else dtype)


def table():
    shapes = cycle([(3, 16, 5, 8), (5, 7, 7, 7), (67, 65), (2, 3, 33, 33), (3, 40, 3)])
    modes = cycle(["train", "train", "masked", "eval", "train", "misaligned", "frozen"])
    for pattern, dtype, layout in product(PATTERNS, DTYPES, NATIVE_LAYOUTS):
        yield pattern, dtype, layout, next(shapes), next(modes)


@pytest.mark.parametrize(("pattern", "dtype", "layout", "shape", "mode"), list(table()), ids=str)
def test_kernels(backend, pattern, dtype, layout, shape, mode):
    net = Net(pattern, shape).to(backend.device, torch.promote_types(dtype, torch.float32))
    net.train(mode not in ("eval", "frozen")).layer.requires_grad_(mode != "frozen")
    if mode == "masked":
        net.mask = torch.rand(shape[:1] + shape[2:], device=backend.device) < 0.7
    offset = int(mode == "misaligned")
    compare(net, [lay_out(x.to(backend.device, dtype), layout, offset) for x in net.inputs(shape)])


@pytest.mark.parametrize("layout", NATIVE_LAYOUTS)
def test_threads_that_share_channels(layout):
    shape, before = (24, 3, 48, 48), torch.get_num_threads()
    net = Net("add+prelu", shape)
    torch.set_num_threads(4)
    try:
        compare(net, [lay_out(x.float(), layout) for x in net.inputs(shape)])
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("pattern", ["prelu+add", "silu+add"])
def test_one_kernel_writes_the_output(pattern):
    net = Net(pattern).double()
    y = net(*[x.requires_grad_() for x in net.inputs()])
    assert {type(node).__name__ for node, _ in y.grad_fn.next_functions} == {"AccumulateGrad"}


def test_ranks_exchange_the_usual_sums_and_keep_their_slopes_gradient(backend):
    native, call = backend.native, build(Case((6, 9, 5, 3)), backend.device)
    fusion = EagerFusion("prelu", 1.0, slope=torch.rand(9, device=backend.device))
    whole, needs = native_call(call)._replace(fusion=fusion), (True, True, True, False, True)
    stats = native.statistics(whole)
    expected = native.backward(Saved(whole, stats, None, None), call.grad, needs)

    def rank(rows):
        def backward(gather):
            def checked(local):
                assert len(local) == 3
                return gather(local)

            own = whole._replace(x=call.x[rows], gather=checked)
            return native.backward(Saved(own, stats, None, None), call.grad[rows], needs)

        return backward

    results = together([rank(slice(0, 1)), rank(slice(1, 1)), rank(slice(1, 6))])
    assert_close(torch.cat([each[0] for each in results]), expected[0])
    assert_close(sum(each[4] for each in results), expected[4])


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


SOME = ["prelu", "prelu+add", "mish+add"]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives(pattern, training):
    net = Net(pattern).double().train(training)
    compare(net, net.inputs(), order=2)


@pytest.mark.parametrize("pattern", SOME)
@pytest.mark.parametrize("tool", ["compile", "export", "fx", "trace", "mode", "checkpoint"])
def test_tools(pattern, tool):
    net = Net(pattern).double().train(tool in ("compile", "fx", "mode"))
    inputs = net.inputs()
    if tool == "compile":
        torch.compiler.reset()
        compare(net, inputs, torch.compile(net, backend="aot_eager", fullgraph=True))
    elif tool == "export":
        exported = torch.export.export(net, tuple(inputs))
        assert "bnext" not in " ".join(str(node.target) for node in exported.graph.nodes)
        assert_close(exported.module()(*inputs), net.plain()(*inputs))
    elif tool == "fx":
        graph = torch.fx.Tracer().trace(net, concrete_args=(torch.fx.PH,) * len(inputs))
        compare(net, inputs, torch.fx.GraphModule(net, graph))
    elif tool == "trace":
        assert_close(torch.jit.trace(net, inputs)(*inputs), net.plain()(*inputs))
    elif tool == "mode":
        with Watching():
            compare(net, inputs)
    else:
        checkpoint = torch.utils.checkpoint.checkpoint
        compare(net, inputs, lambda *xs: checkpoint(net, *xs, use_reentrant=False))


@pytest.mark.parametrize("pattern", SOME)
def test_transforms(pattern):
    net = torch.func.replace_all_batch_norm_modules_(Net(pattern).double())
    plain, (x, *others) = Net(pattern).plain(), net.inputs()

    def loss(module):
        return lambda x: module(x, *others).sin().sum()

    xs = torch.stack([x, x * x])
    found = torch.func.vmap(torch.func.grad(loss(net)))(xs)
    plain.load_state_dict(net.state_dict(), strict=False)
    for actual, each in zip(found, xs, strict=True):
        each = each.clone().requires_grad_()
        assert_close(actual, torch.autograd.grad(loss(plain)(each), each)[0])


@pytest.mark.parametrize("pattern", SOME)
def test_backward_under_a_mode_and_batched(pattern):
    net = Net(pattern).double()
    inputs = [x.requires_grad_() for x in net.inputs()]
    leaves, y = [*inputs, *net.parameters()], net(*inputs)
    grads = torch.randn(2, *y.shape, dtype=y.dtype)
    expected = torch.autograd.grad(y, leaves, grads[1], retain_graph=True)
    batched = torch.autograd.grad(y, leaves, grads, retain_graph=True, is_grads_batched=True)
    torch.testing.assert_close([each[1] for each in batched], list(expected))
    with Watching():
        torch.testing.assert_close(torch.autograd.grad(y, leaves, grads[1]), expected)


def test_script():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.bn = bnext.BatchNorm1d(3)
            self.pair = bnext.BatchNormAct(bnext.BatchNorm1d(3), nn.PReLU(3))

        def forward(self, x):
            return self.pair(self.bn(x, activation="mish", residual=x, add_last=True))

    block, x, file = Block(), torch.randn(9, 3), io.BytesIO()
    torch.jit.save(torch.jit.script(block), file)
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x), block(x))


@pytest.mark.parametrize("tracks", [False, True])
@pytest.mark.parametrize("slopes", [1, 4])
@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (4, 4, 6)])
def test_instance_norm_with_prelu(shape, slopes, tracks):
    options = {"affine": True, "track_running_stats": tracks}
    stock = nn.Sequential(nn.InstanceNorm2d(4, **options), nn.PReLU(slopes)).double()
    nn.init.uniform_(stock[1].weight)
    ours, (x, grad) = bnext.convert(copy.deepcopy(stock)), torch.randn(2, *shape).double()
    torch.testing.assert_close(step(ours, [x], grad), step(stock, [x], grad))


def test_only_the_slope_learns():
    net = Net("prelu").double()
    net.layer.requires_grad_(False)
    plain, (x,) = net.plain(), net.inputs()
    for each in (net, plain):
        each(x).sin().sum().backward()
    assert_close(net.act.weight.grad, plain.act.weight.grad)


def test_editing_the_slope_before_backward_raises():
    net = Net("prelu").double()
    y = net(*net.inputs())
    nn.init.zeros_(net.act.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_residual_that_broadcasts_is_added_last():
    bn, x, residual = bnext.BatchNorm1d(3), torch.randn(9, 3), torch.randn(3)
    assert_close(bn(x, "relu", residual, add_last=True), bn(x).relu() + residual)


X = torch.ones(5, 3)
REFUSALS = {
    r"PReLU's weight has shape \[2\]": lambda a: a(X, nn.PReLU(2)),
    "PReLU's weight has dtype": lambda a: a(X, nn.PReLU().double()),
    "or of nn.PReLU": lambda a: a(X, "prelu"),
    "residual has shape": lambda a: a(X, "relu", torch.ones(2), add_last=True),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_change_nothing(message):
    layer = bnext.BatchNorm1d(3)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        REFUSALS[message](layer)
    assert not (layer.num_batches_tracked or layer.running_mean.any())


def test_the_compiled_module_refuses_what_it_cannot_read(backend):
    call = native_call(build(Case((4, 3, 2)), backend.device))
    x = call.x
    for fusion in (
        EagerFusion("prelu", 1.0),
        EagerFusion("prelu", 1.0, slope=x.new_ones(2)),
        EagerFusion("relu", 1.0, slope=x.new_ones(3)),
    ):
        with pytest.raises(_native.Refused):
            backend.native.forward(call._replace(fusion=fusion), True, False, None)
