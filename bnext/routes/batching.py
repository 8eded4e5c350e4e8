"""Under vmap, a batch of batch norms is one batch norm over more channels."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._torch.state import overwrite
from ..call import Call, Saved

ELEMENTS, VECTOR, STATS = 1, 0, 1
"""The channel axis of each kind of tensor."""


def run(
    size: int,
    dims: Saved,
    saved: Saved,
    compute: Callable[[Saved], Sequence[Tensor | None]],
    axes: Sequence[int],
) -> tuple[tuple[Tensor | None, ...], tuple[int | None, ...]]:
    """Return `compute`'s results and their batch axes. `dims` has those of `saved`'s tensors."""
    call, at = saved.call, dims.call
    updates = call.batch_stats and call.running_mean is not None
    if updates and (at.running_mean is None or at.running_var is None):
        raise RuntimeError(
            "under vmap, batch norm cannot update running statistics that are not batched too. "
            "Use eval mode or track_running_stats=False."
        )
    wide = Call(
        merge(size, call.x, at.x, ELEMENTS),
        merge(size, call.weight, at.weight, VECTOR),
        merge(size, call.bias, at.bias, VECTOR),
        merge(size, call.residual, at.residual, ELEMENTS),
        None,
        merge(size, call.running_mean, at.running_mean, VECTOR),
        merge(size, call.running_var, at.running_var, VECTOR),
        None,
        *call.settings,
    )
    results = compute(Saved(wide, merge(size, saved.stats, dims.stats, STATS), None, None))
    for name in ("running_mean", "running_var") if updates else ():
        buffer = getattr(call, name).movedim(getattr(at, name), 0)
        if not buffer.is_contiguous():  # so merging may have copied it
            overwrite(buffer, getattr(wide, name).view(buffer.shape))
    if call.counter is not None:
        overwrite(call.counter, call.counter + 1)
    pairs = list(zip(results, axes, strict=True))
    return (
        tuple(None if each is None else each.unflatten(axis, (size, -1)) for each, axis in pairs),
        tuple(None if each is None else axis for each, axis in pairs),
    )


def merge(size: int, tensor: Any, dim: Any, axis: int) -> Any:
    """Make the batch axis `dim`, or a new one if that is None, part of the channel axis."""
    if tensor is None:
        return None
    if dim is None:
        sizes = tensor.shape
        tensor = tensor.unsqueeze(axis).expand(*sizes[:axis], size, *sizes[axis:])
    elif dim != axis:
        tensor = tensor.movedim(dim, axis)
    return tensor.flatten(axis, axis + 1)
