"""torch.func, forward AD, batched gradients and higher derivatives."""

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from twins import Packed, Padded, assert_same, images, sequences, twins

import bnext

TRANSFORMS = {
    "grad": lambda f, x: func.grad(lambda x: f(x).square().sum())(x),
    "vmap": lambda f, x: func.vmap(f)(torch.stack([x, x.sin()])),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "vectorized": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("training", [True, False])
def test_transform_equals_stock(device, transform, training):
    ours, stock = twins(device, training, track_running_stats=not training)
    x = images(device, 2, 2)
    assert_same(TRANSFORMS[transform](ours, x), TRANSFORMS[transform](stock, x))


def test_vmap_over_the_backward_of_an_eager_forward(device):
    x = images(device).requires_grad_()
    grads = torch.randn(2, 3, 4, 5, 6).to(x)

    def gradients(y):
        return func.vmap(lambda grad: torch.autograd.grad(y, x, grad, retain_graph=True))(grads)

    assert_same(*(gradients(model(x)) for model in twins(device)))


def test_functional_call_updates_the_buffers_that_it_is_given(device):
    x = images(device)

    def run(model):
        def loss(parameters, buffers):
            return func.functional_call(model, (parameters, buffers), x).square().sum()

        buffers = {name: value.clone() for name, value in model.named_buffers()}
        return func.grad(loss)(dict(model.named_parameters()), buffers), buffers

    assert_same(*map(run, twins(device)))


def test_ensemble_under_vmap(device):
    members = [twins(device) for _ in range(2)]
    x = images(device)

    def run(models):
        state = func.stack_module_state(models)
        return func.vmap(lambda state: func.functional_call(models[0], state, x))(state), state

    assert_same(*map(run, zip(*members, strict=True)))


@pytest.mark.parametrize("transform", ["grad", "jvp", "jacrev", "jacfwd"])
def test_captured_buffers_are_updated(transform):
    ours, stock = twins()
    x = images(batch=2, side=2)
    TRANSFORMS[transform](ours, x)
    stock(x)
    assert_same(ours.state_dict(), stock.state_dict())


def test_vmap_cannot_update_shared_buffers():
    layer = bnext.BatchNorm1d(3)
    with pytest.raises(RuntimeError, match="not batched"):
        func.vmap(layer)(torch.randn(3, 5, 3))
    assert_same(layer.state_dict(), bnext.BatchNorm1d(3).state_dict())


def test_tensor_that_outlived_its_transform():
    escaped = []
    x = images()
    func.grad(lambda x: (escaped.append(x * 2), x.sum())[1])(x)
    assert_same(bnext.BatchNorm2d(3).double()(escaped[0]), nn.BatchNorm2d(3).double()(x * 2))


@pytest.mark.parametrize("training", [True, False])
def test_forward_ad(device, training):
    x = images(device)

    def run(model):
        with forward_ad.dual_level(), torch.no_grad():
            y = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())))
            assert forward_ad.unpack_dual(model.last.running_mean).tangent is None
        return y, model.state_dict()

    assert_same(*map(run, twins(device, training)))


@pytest.mark.parametrize("training", [True, False])
def test_gradient_penalty(device, training):
    x = images(device).requires_grad_()

    def run(model):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        penalty = (slope.norm() - 1).square()
        return torch.autograd.grad(penalty, [x, *model.parameters()]), model.state_dict()

    assert_same(*map(run, twins(device, training)))


def defined(x):
    """Stock is wrong beyond the second derivative, so these compare with the definition."""
    return torch.tanh((x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt() + x)


def fused(x):
    return bnext.batch_norm(x, None, None, training=True, activation="tanh", residual=x)


def test_third_derivative(device):
    x = torch.randn(5, 2, device=device, dtype=torch.float64, requires_grad=True)

    def third(function):
        y = function(x)
        for _ in range(3):
            (y,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y

    assert_same(third(fused), third(defined))


@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
def test_nested_jacobians(outer, inner):
    x = torch.randn(3, 2, dtype=torch.float64)
    assert_same(outer(inner(inner(fused)))(x), outer(inner(inner(defined)))(x))


@pytest.mark.parametrize("transform", ["grad", "jvp", "vectorized"])
def test_mask(device, transform):
    ours = Padded().to(device)
    x, mask = sequences(device)
    actual = TRANSFORMS[transform](lambda x: ours(x, mask), x)
    stock = Packed(ours)
    stock.bn.track_running_stats = False
    assert_same(actual, TRANSFORMS[transform](lambda x: stock(x, mask), x))


def loss_of(layer):
    return lambda weight, x: layer(x, weight).sin().sum()


def ours_weighted(x, weight):
    return bnext.batch_norm(x, None, None, weight, training=True, activation="relu", residual=x)


def defined_weighted(x, weight):
    return ((x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt() * weight + x).relu()


def meta_gradient(loss, weight, x):
    def adapted(x):
        return loss(weight - 0.1 * func.grad(loss)(weight, x), x.cos())

    weight = weight.detach().requires_grad_()
    return torch.autograd.grad(func.vmap(adapted)(x).sum(), weight)


def without_grad_inside(loss, weight, x):
    def inner(weight):
        with torch.no_grad():
            constant = loss(weight, x[0])
        return loss(weight, x[1]) * constant

    return func.grad(lambda weight: func.grad(inner)(weight).square().sum())(weight)


NESTS = {
    "meta-gradient under vmap": meta_gradient,
    "no_grad inside": without_grad_inside,
    "per sample": lambda f, w, x: func.vmap(func.grad(f, (0, 1)), (None, 0))(w, x),
    "vmap of vmap": lambda f, w, x: func.vmap(func.vmap(f, (None, 0)), (1, None))(w.outer(w), x),
    "grad of vmap": lambda f, w, x: func.grad(
        lambda w: func.vmap(f, (None, 2))(w, x.movedim(0, 2)).sum()
    )(w),
    "hessian": lambda f, w, x: func.hessian(f, (0, 1))(w, x[0]),
    "reverse twice": lambda f, w, x: func.jacrev(func.jacrev(f, (0, 1)), (0, 1))(w, x[0]),
    "reverse over forward": lambda f, w, x: func.jacrev(func.jacfwd(f, (0, 1)), (0, 1))(w, x[0]),
    "third order": lambda f, w, x: func.jacfwd(func.jacrev(func.grad(f, 1)), 1)(w, x[0]),
    "vjp, later": lambda f, w, x: func.vjp(f, w, x[0])[1](w[0]),
}


@pytest.mark.parametrize("nest", NESTS)
def test_nests_run_on_the_kernels(device, nest, monkeypatch):
    """Stock's meta-gradient is silently wrong, so these compare with the definition."""
    monkeypatch.delattr(bnext.routes.formula, "run")
    monkeypatch.delattr(bnext.routes.formula, "gradients")
    x = torch.randn(2, 5, 3, device=device, dtype=torch.float64)
    weight = torch.randn(3).to(x)
    assert_same(
        *(NESTS[nest](loss_of(layer), weight, x) for layer in (ours_weighted, defined_weighted))
    )


@pytest.mark.parametrize("momentum", [0.1, None])
def test_vmap_updates_buffers_whose_batch_axis_is_last(momentum):
    x = torch.randn(2, 6, 3)
    layer = bnext.BatchNorm1d(3, momentum=momentum)
    state = {name: torch.stack([each] * 2, -1) for name, each in layer.named_buffers()}
    func.vmap(lambda state, x: func.functional_call(layer, state, x), (-1, 0))(state, x)
    layer(x[1])
    assert_same(
        {name: each[..., 1] for name, each in state.items()}, dict(layer.named_buffers()), 1e-6
    )
