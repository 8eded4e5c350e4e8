"""The errors of stock batch norm and of bnext, in training, on ordinary and on hard inputs.

An error is the largest difference from float64, over max(1, the largest float64 value).
"""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor
from tqdm import tqdm

import bnext


def images(dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(32, 8, 56, 56).to(dtype, memory_format=torch.channels_last)


def spiked() -> Tensor:
    x = images()
    x[0, :, 0, 0] = 1e4
    return x


def transposed_gradient(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, (15, 1, 15, 3)).normal_()


# The input, and how its gradient is drawn.
INPUTS: dict[str, tuple[Callable[[], Tensor], Callable[[Tensor], Tensor]]] = {
    "randn": (images, torch.randn_like),
    "randn + 1e4": (lambda: images() + 1e4, torch.randn_like),
    "randn + 1e6": (lambda: images() + 1e6, torch.randn_like),
    "constant 100.1": (lambda: images().fill_(100.1), torch.randn_like),
    "randn, first value 1e4": (spiked, torch.randn_like),
    "randn, (2^24, 2)": (lambda: torch.randn(2**24, 2), torch.randn_like),
    "randn, float16": (lambda: images(torch.float16), torch.randn_like),
    "rand, bfloat16, (16, 3, 224, 224)": (
        lambda: torch.rand(16, 3, 224, 224, dtype=torch.bfloat16),
        torch.rand_like,
    ),
    "(1, 3, 4, 5), transposed gradient": (lambda: torch.randn(1, 3, 4, 5), transposed_gradient),
}


def results(batch_norm: Callable[..., Tensor], x: Tensor, grad: Tensor) -> dict[str, Tensor]:
    x = x.detach().requires_grad_()
    weight = x.new_ones(x.shape[1], requires_grad=True)
    mean, variance = x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])
    y = batch_norm(x, mean, variance, weight, torch.zeros_like(mean), True, 1.0)
    grad_x, grad_weight = torch.autograd.grad(y, [x, weight], grad)
    return {"y": y.detach(), "dx": grad_x, "dweight": grad_weight, "running_var": variance}


def errors(x: Tensor, grad: Tensor) -> dict[str, str]:
    # Fresh strides, with which stock's backward is right.
    precise = (each.double().flatten().view(x.shape) for each in (x, grad))
    reference = results(F.batch_norm, *precise)
    both = [results(function, x, grad) for function in (F.batch_norm, bnext.batch_norm)]
    return {
        name: " / ".join(
            f"{(each[name] - exact).abs().max() / exact.abs().max().clamp(min=1):.0e}"
            for each in both
        )
        for name, exact in reference.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    lines = []
    for name, (draw_input, draw_gradient) in tqdm(INPUTS.items(), disable=None):
        x = draw_input().to(device)
        lines.append({"stock / bnext": name, **errors(x, draw_gradient(x))})
    print(tabulate(lines, "keys", "github"))


if __name__ == "__main__":
    main()
