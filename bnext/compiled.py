"""A batch norm under torch.compile.

Dynamo records it as the one operator `bnext::batch_norm`, which is expanded afterwards. Tracing the
Python instead would leave four times as many guards to check on every call.
"""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import _native, fallback, ops
from .call import Call, check, needs_grad

# Below this many elements, calling an operator from generated code costs more than it saves.
FEWEST_ELEMENTS = {"cpu": 1 << 12, "cuda": 1 << 23}

forced_route = ""
""""ops" or "formula" overrides `prefers_operators`, for tests and benchmarks."""


def prefers_operators(x: Tensor) -> bool:
    """Whether training runs bnext's kernels, rather than code generated from the formula.

    benchmarks/compile.py times both. A dynamic size counts as large, which needs no guard.
    """
    elements = x.numel()
    return not isinstance(elements, int) or elements >= FEWEST_ELEMENTS[x.device.type]


def _revision() -> str:
    """Torch caches the expansion on disk by its arguments, so one of them identifies this code."""
    digest = hashlib.sha256(repr(_native.kernels.CUDA_ARCHITECTURES).encode())
    for file in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


REVISION = _revision()


def _expand(*arguments: Any) -> Tensor:
    *fields, route, _ = arguments
    call = Call(*fields)
    check(call, synchronised=False)
    training = call.batch_stats or needs_grad(call)
    preferred = route == "ops" if route else prefers_operators(call.x)
    if training and preferred and ops.can_run(call):
        return fallback.with_operators(call, fallback.Context.COMPILED)
    return fallback.without_kernels(call, fallback.Context.COMPILED)


ops.library.define(
    "batch_norm(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight, "
    "Tensor? bias, bool batch_stats, float? momentum, float eps, str activation, float parameter, "
    "Tensor? residual, Tensor? mask, Tensor(c!)? counter, str route, str revision) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
ops.library.impl("batch_norm", _expand, "CompositeImplicitAutograd")
_operator = torch.ops.bnext.batch_norm.default  # looked up here, or each step would be a guard


def normalize(*fields: Any) -> Tensor:
    """Takes the fields of a Call, whose tensors are plain and on the CPU or CUDA."""
    return _operator(*fields, forced_route, REVISION)
