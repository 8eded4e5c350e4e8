"""Whether a `backward` is the only holder of its incoming gradient, and so may write over it.

Autograd asks the same before it accumulates in place. In Python the answer is a set of reference
counts, whose values for a gradient that nobody else holds are measured once.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from . import find

SMALLEST = 256 << 10
"""In bytes. A new tensor of less costs no more than the question does."""

_tensor_uses = find("_C:TensorBase._use_count", None)
_storage_uses = find("_C:_storage_Use_Count", None)

Holders = tuple[int, int, int, int]
_alone: list[Holders] = []


def holders(grad: Tensor) -> Holders | None:
    """Call this from `backward` itself: each frame in between would count as a holder."""
    if not (grad.is_cpu and grad.nbytes >= SMALLEST and _tensor_uses and _storage_uses):
        return None
    storage = grad.untyped_storage()
    if not storage.resizable():  # the memory is NumPy's, a file's or another process's
        return None
    uses = _tensor_uses(grad), _storage_uses(storage._cdata)
    return *uses, sys.getrefcount(grad), sys.getrefcount(storage)


def is_alone(counts: Holders | None) -> bool:
    if counts is None:
        return False
    # A debugger or a profiler holds references of its own, which must not pass for the usual ones.
    if not (_alone or sys.gettrace() or sys.getprofile()):
        with torch.inference_mode(False), torch.enable_grad():
            x = torch.zeros(SMALLEST // 4, dtype=torch.float32, device="cpu", requires_grad=True)
            torch.autograd.grad(_Probe.apply(x).neg(), x, x.detach())
    return counts in _alone


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        counts = holders(grad)
        # One use is C++'s and one is the Python object's. Torch's profiler may add a third.
        if counts and max(counts[:2]) <= 2:
            _alone.append(counts)
        return grad
