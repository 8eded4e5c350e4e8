import copy
import functools
import itertools
import time
import weakref
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from comparison import images, randomized, unit
from torch import nn
from torch.nn.utils import prune

import bnext


def layers_left(model, x):
    """Fold, check on other data that nothing changed, and count the batch norms that remain."""
    randomized(model)
    state, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    folded = bnext.fold(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes
    assert not any(module.training for module in folded.modules())
    x = torch.randn_like(x)
    torch.testing.assert_close(folded(x), model.eval()(x), rtol=0, atol=1e-10)
    return len(bnext.explain(folded).rows)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions(rank, kind, groups, bias, device):
    conv = getattr(nn, f"{kind}{rank}d")(4, 6, 3, 2, 1, groups=groups, bias=bias)
    model = nn.Sequential(conv, getattr(nn, f"BatchNorm{rank}d")(6, affine=bias), nn.ReLU(True))
    assert layers_left(model.to(device), images(2, 4, *[5] * rank, device=device)) == 0


@pytest.mark.parametrize(("shape", "left"), [((3, 4), 0), ((3, 4, 4), 1)])
def test_linear_folds_only_when_its_features_are_the_channels(shape, left):
    model = nn.Sequential(nn.Linear(4, 4), bnext.BatchNorm1d(4, bias=False))
    assert layers_left(model, images(*shape)) == left


def test_an_unbatched_convolution_is_not_folded():
    assert layers_left(nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)), images(4, 4)) == 1


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.conv, self.conv2 = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.bn, self.bn2 = bnext.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.alias, self.wiring = self.bn, wiring

    def forward(self, x):
        return self.wiring(self, x)


WIRINGS = {
    "plain": (lambda m, x: m.bn(m.conv(x)), 1),
    "called twice": (lambda m, x: m.alias(m.conv(m.bn(m.conv(x)))), 1),
    "shape read": (lambda m, x: m.bn(y := m.conv(x)) * y.shape[0] * y.size(1), 1),
    "fused call": (lambda m, x: m.bn(m.conv(x), nn.ELU(0.5), x, mask=x[:, 0] > 0), 1),
    "output read": (lambda m, x: m.bn(y := m.conv(x)) + 1e-6 * y, 2),
    "output is the residual": (lambda m, x: m.bn(y := m.conv(x), residual=y), 2),
    "output returned": (lambda m, x: (m.bn(y := m.conv(x)), y), 2),
    "output stored": (lambda m, x: m.bn(vars(m).update(y=m.conv(x)) or m.y), 2),
    "output edited": (lambda m, x: m.bn(m.conv(x).relu_()), 2),
    "output convolved": (lambda m, x: m.bn(y := m.conv(x)) + m.conv2(y), 2),
    "two layers": (lambda m, x: m.bn(m.conv(x)) + m.bn2(m.conv(x)), 2),
    "two convolutions": (lambda m, x: m.bn(m.conv(x)) + m.bn(m.conv2(x)), 2),
    "layer also alone": (lambda m, x: m.bn(m.conv(x)) + m.bn(x), 2),
    "convolution also alone": (lambda m, x: m.bn(m.conv(m.conv(x))), 2),
    "forward called": (lambda m, x: m.bn(m.conv(x)) + m.bn.forward(x), 2),
    "output normalised": (lambda m, x: m.bn(y := m.conv(x)) + m.bn2.forward(y), 2),
    "weight read": (lambda m, x: F.conv2d(m.bn(m.conv(x)), m.conv.weight), 2),
    "statistics read": (lambda m, x: m.bn(m.conv(x)) * m.bn.running_var.sum(), 2),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_wiring(name):
    wiring, left = WIRINGS[name]
    assert layers_left(Wired(wiring), images()) == left


SPOILERS = {
    "tied weight": lambda m: setattr(m[0], "tied", nn.ParameterList([m[0].weight])),
    "hook on the convolution": lambda m: m[0].register_forward_hook(lambda _, a, y: y.abs()),
    "hook on the layer": lambda m: m[1].register_forward_pre_hook(lambda _, a: a[0].abs()),
    "no statistics": lambda m: m.__setitem__(1, nn.BatchNorm2d(4, track_running_stats=False)),
    "weight norm": lambda m: nn.utils.parametrizations.weight_norm(m[0]),
}


@pytest.mark.parametrize("name", SPOILERS)
def test_inexact_folds_are_left_out(name):
    SPOILERS[name](model := unit())
    assert layers_left(model, images()) == 1


def test_activations_stay():
    layers = pytest.importorskip("timm.layers")
    model = nn.Sequential(
        nn.Conv2d(4, 4, 1),
        bnext.BatchNormAct(bnext.BatchNorm2d(4), "gelu"),
        nn.Conv2d(4, 4, 1),
        layers.BatchNormAct2d(4, act_layer=nn.SiLU),
    )
    assert layers_left(model, images()) == 0
    assert layers_left(bnext.convert(model, sync=True), images()) == 0


def test_layout_and_dtype_stay_and_overflow_is_not_folded():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), unit())
    model.to(torch.float16, memory_format=torch.channels_last)
    nn.init.constant_(model[2][0].weight, 1e3)
    nn.init.zeros_(model[2][1].running_var)
    folded = bnext.fold(model, images().half())
    assert folded[0].weight.dtype == folded[0].bias.dtype == torch.float16
    assert folded[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert [row.layer for row in bnext.explain(folded).rows] == ["2.1"]


UNSEEN_USES = {
    "class": lambda m, x: m.bn(m.conv(x)) + isinstance(m.bn, nn.BatchNorm2d),
    "attribute": lambda m, x: m.bn(m.conv(x)) / m.bn.num_features,
    "dtype": lambda m, x: m.bn(m.conv(x.to(m.bn.weight.dtype))),
    "identity of a parameter": lambda m, x: m.bn(m.conv(x)) + (m.conv.bias is m.listed[1]),
    "optional attribute": lambda m, x: m.bn(m.conv(x)) + 1e-9 * getattr(m.bn, "eps", 0),
}


@pytest.mark.parametrize("name", UNSEEN_USES)
def test_the_check_leaves_out_only_the_folds_that_fail_it(name):
    wired = Wired(UNSEEN_USES[name])
    wired.listed = [wired.bn, wired.conv.bias]
    with pytest.warns(UserWarning, match=r"^2\.bn: not folded"):
        left = layers_left(nn.Sequential(unit(), unit(), wired, unit(), unit()), images())
    assert left == 2  # with the unused bn2


def test_a_model_that_does_not_repeat_itself_cannot_be_checked():
    calls = itertools.count()
    model = randomized(Wired(lambda m, x: m.bn(m.conv(x)) + next(calls)))
    with pytest.raises(RuntimeError, match="output 0 of the model is off by 2"):
        bnext.fold(model, images())


def test_computed_tensors_do_not_stop_the_copy():
    model = randomized(nn.Sequential(unit(), unit()))
    prune.l1_unstructured(model[0][0], "weight", 0.5)
    model.last_output = [model(images())]
    assert layers_left(model, images()) == 1


@pytest.mark.filterwarnings("error")
def test_a_train_method_that_returns_nothing_and_keeps_a_layer_training():
    class Adaptive(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0][1].train()

    model, x = randomized(Adaptive(unit(), unit())), images()
    folded = bnext.fold(model, x)
    assert [row.layer for row in bnext.explain(folded).rows] == ["0.1"]
    model.eval()
    torch.testing.assert_close(folded[0].state_dict(), model[0].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(folded(x), model(x))


@pytest.mark.filterwarnings("error")
def test_float32_rounding_passes_the_check(device):
    model = nn.Sequential(*(unit(nn.SiLU()) for _ in range(30))).to(device)
    assert not bnext.explain(bnext.fold(model, images(device=device).float())).rows


def test_random_and_in_place_models_pass_the_check():
    model = randomized(Wired(lambda m, x: m.bn(m.conv(x.mul_(2))) + torch.rand(())))
    x = images()
    before, generator = x.clone(), torch.get_rng_state()
    assert isinstance(bnext.fold(model, x).bn, nn.Identity)
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), generator)


def test_a_folded_fused_call_scripts():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.bn = nn.Conv2d(4, 4, 1), bnext.BatchNorm2d(4)

        def forward(self, x):
            return self.bn(self.conv(x), activation="leaky_relu", residual=x)

    model, x = randomized(Block()).eval(), images()
    torch.testing.assert_close(torch.jit.script(bnext.fold(model, x))(x), model(x))


def test_an_example_is_required():
    with pytest.raises(TypeError, match="needs an example"):
        bnext.fold(unit())


@dataclass(slots=True)
class Box:
    content: object


# Each hides a change from a comparison of tensors within a tolerance: (wrap, unwrap).
OUTPUTS = {
    "list": (lambda m, y: y.tolist(), lambda m, out: torch.tensor(out, dtype=torch.float64)),
    "number": (lambda m, y: y.sum().item(), lambda m, out: out),
    "array": (lambda m, y: y.detach().numpy(), lambda m, out: out),
    "nested objects": (lambda m, y: Box([Box(y)]), lambda m, out: out.content[0].content),
    "beside large values": (lambda m, y: F.pad(y, (0, 99), value=-1e12), lambda m, out: out),
    "on top of large values": (lambda m, y: y + 1e7, lambda m, out: out - 1e7),
    "in an attribute": (lambda m, y: setattr(m, "result", y), lambda m, out: m.result),
    "with a time stamp": (lambda m, y: (y, time.perf_counter()), lambda m, out: out[0]),
}


@pytest.mark.filterwarnings("ignore:bn. not folded")
@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize(("use", "left"), [("plain list", 1), ("class", 2)])
def test_any_output_stays_right(use, left, output):
    inner = UNSEEN_USES.get(use, lambda m, x: m.listed[0](m.conv(x)))
    wrap, unwrap = OUTPUTS[output]
    model, x = randomized(Wired(lambda m, x: wrap(m, inner(m, x)))).eval(), images()
    model.listed = [model.bn]
    folded = bnext.fold(model, x)
    torch.testing.assert_close(unwrap(folded, folded(x)), unwrap(model, model(x)))
    assert len(bnext.explain(folded).rows) == left


@pytest.mark.filterwarnings("error")
def test_rounding_that_reorders_a_discrete_output_refuses_nothing():
    model = randomized(Wired(lambda m, x: m.bn(m.conv(x)).flatten().argsort())).bfloat16()
    assert isinstance(bnext.fold(model, images().bfloat16()).bn, nn.Identity)


def test_weights_that_underflow_are_not_folded():
    model = unit().half()
    nn.init.constant_(model[0].weight, 1e-4)
    nn.init.constant_(model[1].weight, 1e-4)
    nn.init.zeros_(model[0].bias)
    with pytest.warns(UserWarning, match="1: not folded"):
        bnext.fold(nn.Sequential(model), torch.full((1, 4, 2, 2), 6e4).half())


def in_a_script(model):
    scope = {"model": model, "usual": model.forward}
    exec("def run(x): return usual(x)\nmodel.forward = lambda x: run(x) + model[1](x)", scope)


def through_a_weak_reference(model):
    model[0].parent = weakref.ref(model)
    model[0].register_forward_hook(lambda first, _, y: first.parent()[1](y))


def collecting_features(model):
    features = model.features = {}
    model[0].register_forward_hook(lambda _, a, y: features.update(first=y))
    model.register_forward_hook(lambda root, a, y: y + root.features.pop("first"))


def wrapping(decorate):
    return lambda model: setattr(model, "forward", decorate(model.forward))


REFERENCES = {
    "autocast": wrapping(torch.autocast("cpu")),
    "two decorators": wrapping(lambda f: torch.no_grad()(torch.autocast("cpu")(f))),
    "compiled": wrapping(torch.compile(backend="eager")),
    "default argument": wrapping(lambda f: lambda x, f=f: f(x)),
    "keyword default": wrapping(lambda f: lambda x, *, f=f: f(x)),
    "partial": wrapping(lambda f: functools.partial(lambda x: f(x))),
    "closure": lambda m: setattr(m, "forward", lambda x: m[1](m[0](x))),
    "hook": lambda m: m[0].register_forward_hook(lambda _, a, y: m[1](y)),
    "global variables": in_a_script,
    "shared attribute": collecting_features,
    "weak reference": through_a_weak_reference,
}


@pytest.mark.parametrize("name", REFERENCES)
def test_functions_that_hold_the_model_follow_the_copy(name):
    REFERENCES[name](model := nn.Sequential(unit(), unit()))
    assert layers_left(model, images()) == 0


def test_what_else_a_function_holds_stays_shared():
    model, seen = unit(), []
    model.register_forward_hook(lambda *_: seen.append(len(model)))
    folded = bnext.fold(model, images().float())
    seen.clear()
    folded.append(nn.ReLU())(images().float())
    assert seen == [3]


def test_a_copy_that_would_run_the_original_is_refused():
    model = unit()
    box, state = Box(model.forward), copy.deepcopy(model.state_dict())
    model.forward = lambda x: box.content(x)
    with pytest.raises(ValueError, match="calls 0 of the original"):
        bnext.fold(model, images().float())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model(images().float()).shape == (3, 4, 5, 5)


def test_keyword_inputs():
    class Scaled(nn.Sequential):
        def forward(self, *, x, scale):
            return super().forward(x.mul_(scale))

    model, x = randomized(Scaled(unit())).eval(), images()
    before = x.clone()
    folded = bnext.fold(model, x=x, scale=2)
    assert torch.equal(x, before) and not bnext.explain(folded).rows
    torch.testing.assert_close(folded(x=x, scale=3), model(x=before, scale=3))


@pytest.mark.parametrize(("use", "most_runs"), [("attribute", 2), ("class", 70)])
def test_many_refusals_take_few_runs(use, most_runs):
    blocks = [block for _ in range(50) for block in (Wired(UNSEEN_USES[use]), unit())]
    for block in blocks[::2]:
        del block.bn2
    model, runs = randomized(nn.Sequential(*blocks)).eval(), []
    model.register_forward_pre_hook(lambda *_: runs.append(1))
    for conv in (module for module in model.modules() if isinstance(module, nn.Conv2d)):
        nn.init.dirac_(conv.weight)  # so that every block counts in the output
    with pytest.warns(UserWarning, match="not folded"):
        folded = bnext.fold(model, x := images())
    assert len(runs) <= most_runs
    torch.testing.assert_close(folded(x), model(x))
    assert use == "class" or len(bnext.explain(folded).rows) == 50
