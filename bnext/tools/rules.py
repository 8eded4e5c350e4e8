"""Which blocks' code `convert` may read and fuse."""

from collections.abc import Iterator
from types import FunctionType
from typing import TypeVar

from torch import nn

Block = TypeVar("Block", bound=type[nn.Module])

_LIBRARIES = ("torchvision.", "timm.", "transformers.models.resnet.")
_added: set[type] = set()


def add_rule(block: Block) -> Block:
    """Let `convert` fuse inside a module class of yours. It also works as a class decorator.

    The rule is read from the class's own methods, so there is nothing to keep in step with them.
    Where they pass a batch norm's output straight to an addition or an activation, and use it
    nowhere else, these are fused. The rest runs as it is written. `explain` shows the outcome.
    """
    if not (isinstance(block, type) and issubclass(block, nn.Module)):
        raise TypeError(f"block is {block!r}, expected a subclass of torch.nn.Module")
    # Its own project's base classes count too, but not a framework's.
    package = block.__module__.partition(".")[0]
    _added.update(cls for cls in block.__mro__ if cls.__module__.partition(".")[0] == package)
    return block


def has_rule(cls: type) -> bool:
    return cls in _added or cls.__module__.startswith(_LIBRARIES)


def ruled_methods(cls: type) -> Iterator[tuple[str, FunctionType]]:
    """The methods in force on `cls` that were written in the body of a class with a rule."""
    seen = set()
    for owner in cls.__mro__:
        for name, method in vars(owner).items():
            if name not in seen and has_rule(owner) and is_written_in(owner, name, method):
                yield name, method
            seen.add(name)


def is_written_in(owner: type, name: str, method: object) -> bool:
    return (
        isinstance(method, FunctionType)
        and not name.startswith("__")
        and not hasattr(method, "__wrapped__")
        and method.__qualname__ == f"{owner.__qualname__}.{name}"
    )
