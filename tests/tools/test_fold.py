import copy
import itertools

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
    "plain list": lambda m, x: m.listed[0](m.conv(x)),
}


@pytest.mark.parametrize("name", UNSEEN_USES)
def test_the_check_leaves_out_only_the_folds_that_fail_it(name):
    wired = Wired(UNSEEN_USES[name])
    wired.listed = [wired.bn]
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
