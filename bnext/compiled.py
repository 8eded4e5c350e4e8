"""A batch norm under torch.compile.

Dynamo records it as the one operator `bnext::batch_norm`, which is expanded afterwards. Tracing the
Python instead would leave four times as many guards to check on every call.
"""

from typing import Any

import torch
from torch import Tensor

from . import _private, fallback, ops
from .call import Call, check, needs_grad

uses_kernels = True
"""False compiles the formula in their place, for tests and benchmarks. It is read while tracing."""


def _expand(*arguments: Any) -> Tensor:
    *fields, variant = arguments
    call = Call(*fields)
    check(call, synchronised=False)
    training = call.batch_stats or needs_grad(call)
    if training and variant.startswith("kernels") and ops.can_run(call):
        return fallback.with_operators(call, fallback.Context.COMPILED)
    return fallback.without_kernels(call, fallback.Context.COMPILED)


ops.library.define(
    "batch_norm(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight, "
    "Tensor? bias, bool batch_stats, float? momentum, float eps, str activation, float parameter, "
    "Tensor? residual, Tensor? mask, Tensor(c!)? counter, str variant) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
ops.library.impl("batch_norm", _expand, "CompositeImplicitAutograd")
batch_norm = torch.ops.bnext.batch_norm.default
"""Takes the fields of a Call, whose tensors are plain and on the CPU or CUDA, then `variant()`."""


@_private.unguarded
def variant() -> str:
    """Which expansion to use. Empty where an export or a transform must see standard operators."""
    if _private.is_exporting() or _private.is_transformed():
        return ""
    return f"{'kernels' if uses_kernels else 'formula'} {ops.REVISION}"
