"""Time jobs that need second derivatives or torch.func, stock against converted.

Each is first checked against stock in float64. Ratios above 1 favour bnext for speed, and ratios
below 1 for memory.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from harness.memory import peak_bytes
from layers import RESNET50
from tabulate import tabulate
from torch import Tensor, func, nn
from tqdm import tqdm

import bnext
from bnext.benchmark.timing import wall_times

Job = Callable[[nn.Module, Tensor], Callable[[], Any]]
"""Prepares a step for a model and its input."""


def mlp(width: int, activation: type[nn.Module] = nn.LeakyReLU, inputs: int = 32) -> nn.Module:
    layers: list[nn.Module] = []
    for before in (inputs, width, width):
        layers += [nn.Linear(before, width), nn.BatchNorm1d(width), activation()]
    return nn.Sequential(*layers, nn.Linear(width, 1))


def convnet(widths: tuple[int, ...], kernel: int, stride: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in zip((3, *widths), widths, strict=False):
        conv = nn.Conv2d(before, after, kernel, stride, 1, bias=False)
        layers += [conv, nn.BatchNorm2d(after), nn.LeakyReLU(0.2) if kernel == 4 else nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 5))


def stateless(model: nn.Module) -> tuple[Callable[..., Tensor], dict[str, Tensor]]:
    """A loss of (parameters, x), with batch statistics and no buffers."""
    func.replace_all_batch_norm_modules_(model)
    parameters = {name: each.detach() for name, each in model.named_parameters()}
    return lambda values, x: func.functional_call(model, values, x).sin().mean(), parameters


def gradient_penalty(model: nn.Module, x: Tensor) -> Callable[[], Any]:
    def step() -> Any:
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        return torch.autograd.grad(penalty, list(model.parameters()), materialize_grads=True)

    x = x.detach().requires_grad_()
    return step


def maml(model: nn.Module, x: Tensor) -> Callable[[], Any]:
    def step() -> Any:
        inner = torch.autograd.grad(loss(start, x), list(start.values()), create_graph=True)
        adapted = {name: start[name] - 0.1 * each for name, each in zip(start, inner, strict=True)}
        return torch.autograd.grad(loss(adapted, x.flip(-1)), list(start.values()))

    loss, start = stateless(model)[0], dict(model.named_parameters())
    return step


def func_grad(model: nn.Module, x: Tensor) -> Callable[[], Any]:
    loss, parameters = stateless(model)
    return partial(func.grad(loss), parameters, x)


def per_sample(model: nn.Module, x: Tensor) -> Callable[[], Any]:
    loss, parameters = stateless(model)
    return partial(func.vmap(func.grad(loss), (None, 0)), parameters, x.unsqueeze(1))


def ensemble(model: nn.Module, x: Tensor) -> Callable[[], Any]:
    def step() -> Any:
        y = func.vmap(lambda *state: func.functional_call(model, state, x))(parameters, buffers)
        return torch.autograd.grad(y.sin().mean(), list(parameters.values()))

    parameters, buffers = func.stack_module_state([model] * 8)
    return step


def jvp(model: nn.Module, x: Tensor) -> Callable[[], Any]:
    loss, parameters = stateless(model)
    return partial(func.jvp, partial(loss, x=x), (parameters,), (parameters,))


def hessian_vector(model: nn.Module, x: Tensor) -> Callable[[], Any]:
    loss, parameters = stateless(model)
    return partial(func.jvp, func.grad(partial(loss, x=x)), (parameters,), (parameters,))


def func_maml(model: nn.Module, x: Tensor) -> Callable[[], Any]:
    def outer(start: dict[str, Tensor], x: Tensor) -> Tensor:
        inner = func.grad(loss)(start, x)
        return loss({name: start[name] - 0.1 * inner[name] for name in start}, x.flip(-1))

    loss, parameters = stateless(model)
    return partial(func.grad(outer), parameters, x)


def physics_informed(model: nn.Module, x: Tensor) -> Callable[[], Any]:
    def step() -> Any:
        y = model(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        loss = (slope[:, :1] + y * slope[:, 1:]).square().mean()
        return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    x = x.detach().requires_grad_()
    return step


def jacobian(transform: Callable[..., Any], model: nn.Module, x: Tensor) -> Callable[[], Any]:
    parameters = stateless(model)[1]
    return partial(transform(partial(func.functional_call, model, parameters)), x)


def vectorized(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return partial(torch.autograd.functional.jacobian, function, vectorize=True)


DCGAN = partial(convnet, (64, 128, 256), 4, 2), (32, 3, 64, 64)
CONV = partial(convnet, (32, 32, 32, 32), 3, 1), (25, 3, 28, 28)
SMALL_CONV = partial(convnet, (16, 16, 16), 3, 1), (8, 3, 16, 16)
JOBS: dict[str, tuple[Job, Callable[[], nn.Module], tuple[int, ...]]] = {
    "gradient penalty, DCGAN": (gradient_penalty, *DCGAN),
    "gradient penalty, MLP 64": (gradient_penalty, partial(mlp, 64), (64, 32)),
    "gradient penalty, MLP 256": (gradient_penalty, partial(mlp, 256), (256, 32)),
    "MAML, create_graph": (maml, *CONV),
    "MAML, func.grad twice": (func_maml, *CONV),
    "func.grad, conv": (func_grad, *CONV),
    "func.grad, MLP 64": (func_grad, partial(mlp, 64), (64, 32)),
    "per-sample gradients": (per_sample, *CONV),
    "ensemble, MLP 128": (ensemble, partial(mlp, 128), (64, 32)),
    "ensemble, conv": (ensemble, *SMALL_CONV),
    "jvp": (jvp, *CONV),
    "Hessian-vector product": (hessian_vector, *CONV),
    "physics-informed, MLP 64": (physics_informed, partial(mlp, 64, nn.Tanh, 2), (1024, 2)),
    "jacrev": (partial(jacobian, func.jacrev), *SMALL_CONV),
    "jacfwd": (partial(jacobian, func.jacfwd), partial(mlp, 128, nn.ReLU, 2), (32, 2)),
    "vectorized Jacobian": (partial(jacobian, vectorized), *SMALL_CONV),
}


def double_backward(model: nn.Module, x: Tensor) -> Callable[[], Any]:
    """The second backward pass alone."""
    leaves = [x := x.detach().requires_grad_(), *model.parameters()]
    grad, direction = x.detach().cos().requires_grad_(), x.detach().sin()
    (slope,) = torch.autograd.grad(model(x), x, grad, create_graph=True)
    return partial(torch.autograd.grad, slope, [grad, *leaves[:2]], direction, retain_graph=True)


def layer_jobs(batch: int) -> dict[str, Any]:
    def layer(channels: int, fused: bool) -> nn.Module:
        return nn.Sequential(nn.BatchNorm2d(channels), *[nn.ReLU()] * fused)

    return {
        f"{batch}x{channels}x{side}x{side}{' relu' * fused}": (
            double_backward,
            partial(layer, channels, fused),
            (batch, channels, side, side),
        )
        for fused in (False, True)
        for channels, side in RESNET50
    }


def measure(
    options: argparse.Namespace,
    name: str,
    job: Job,
    build: Callable[[], nn.Module],
    shape: tuple[int, ...],
) -> dict[str, Any]:
    def steps(dtype: torch.dtype, x: Tensor) -> dict[str, Callable[[], Any]]:
        stock, ours = (copy.deepcopy(model).to(x.device, dtype) for _ in range(2))
        return {"stock": job(stock, x.to(dtype)), "bnext": job(bnext.convert(ours), x.to(dtype))}

    torch.manual_seed(0)
    model, x = build(), torch.randn(shape, device=options.device)
    if options.channels_last and x.dim() == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(*(step() for step in steps(torch.float64, x[:4]).values()))
    timed = steps(torch.float32, x)
    seconds = wall_times(timed, options.device, options.seconds)
    stock_peak, peak = (peak_bytes(step, options.device) for step in timed.values())
    ratios = {"speed": seconds["stock"] / seconds["bnext"], "peak": peak / stock_peak}
    return {"job": name, "stock ms": seconds["stock"] * 1e3, **ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--only", default="", help="the jobs whose names hold this")
    add(
        "--layers",
        type=int,
        metavar="BATCH",
        help="one layer's double backward on ResNet-50's shapes",
    )
    add("--channels-last", action="store_true")
    add("--seconds", type=float, default=3, help="per job")
    options = parser.parse_args()
    jobs: dict[str, Any] = layer_jobs(options.layers) if options.layers else JOBS
    chosen = [name for name in jobs if options.only in name]
    rows = [measure(options, name, *jobs[name]) for name in tqdm(chosen, disable=None)]
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))
    print(f"\ngeometric mean {geometric_mean(row['speed'] for row in rows):.2f}")


if __name__ == "__main__":
    main()
