"""Every private torch call that bnext makes.

Each is looked up through `find`, with a stand-in for a version of torch that lacks it. A stand-in
costs speed or memory, and leaves results right.
"""

import importlib
from typing import Any

PATHS: set[str] = set()
"""All that has been asked for, so that the tests can take each away in turn."""


def find(path: str, stand_in: Any) -> Any:
    """`path` is a module under torch, a colon, and an attribute of it."""
    PATHS.add(path)
    module, _, attributes = path.partition(":")
    try:
        found = importlib.import_module(f"torch.{module}".rstrip("."))
        for name in attributes.split("."):
            found = getattr(found, name)
    except (ImportError, AttributeError):
        return stand_in
    return found


def perhaps(*_: object) -> bool:
    """Stands in for a question whose cautious answer is yes."""
    return True
