"""The levels of torch.func."""

from collections.abc import Callable

from torch import Tensor

from . import find, perhaps

_stack = find("_C:_functorch.get_interpreter_stack", None)

is_legacy_batched: Callable[[Tensor], bool] = find("_C:_functorch.is_legacy_batchedtensor", perhaps)
"""True for the gradients of `is_grads_batched`, whose batching no autograd function can undo."""


def levels() -> list[str]:
    """The transforms at work, outermost first: Grad, Jvp, Vmap or Functionalize."""
    if _stack is None:
        return ["Functionalize"]
    return [each.key().name for each in _stack() or ()]
