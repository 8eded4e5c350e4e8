"""Which modules may compute a residual while a batch norm waits for it.

The layer then runs after them instead of before. That is the same only if they cannot reach its
tensors: they have no hooks, and their code uses nothing but torch and their own children.
"""

import ast
import inspect
from types import FunctionType
from typing import Any

from ..._torch.compiler import inline_only
from ..known import is_sequential, is_watched
from ..patches import is_torchs, own_method
from . import source

SETTINGS = (bool, int, float, str, type(None))

_BUILTINS = ("enumerate", "float", "int", "isinstance", "len", "max", "min", "range", "zip")
_classes: dict[type, tuple[Any, tuple[str, ...]]] = {}
"""For each class that keeps to itself: its `forward`, and the attributes that need a look."""


def learn(cls: type, is_known: bool) -> None:
    """Let `is_bystander` know this class. One that `is_known` is not read."""
    forward = own_method(cls, "forward")
    if forward is None or cls in _classes:
        return
    is_known = is_known or is_sequential(cls) or cls.__module__.startswith("torch.nn.modules.")
    attributes = () if is_known else _attributes_read(forward)
    if attributes is not None and not any(hasattr(cls, name) for name in attributes):
        _classes[cls] = forward, attributes


def is_bystander(module: Any, layer: Any) -> bool:
    known = _classes.get(type(module))
    if known is None or module is layer or type(module).forward is not known[0]:
        return False
    if is_watched(module):
        return False
    mean, variance = layer._buffers.get("running_mean"), layer._buffers.get("running_var")
    for buffer in module._buffers.values():
        if buffer is not None and (buffer is mean or buffer is variance):
            return False
    for name in known[1]:
        if name not in module._modules and type(getattr(module, name, None)) not in SETTINGS:
            return False
    for child in module._modules.values():
        if child is not None and not is_bystander(child, layer):
            return False
    return True


def _attributes_read(forward: FunctionType) -> tuple[str, ...] | None:
    """The attributes of `self` in the code, or None if it may reach anything else."""
    code = forward.__code__
    node = None if code.co_freevars or not code.co_argcount else source.definition(forward)
    if node is None:
        return None
    this, attributes, accounted = code.co_varnames[0], [], set[ast.expr]()
    for part in (part for statement in node.body for part in ast.walk(statement)):
        match part:
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Global() | ast.Import():
                return None
            case ast.Attribute(ast.Name(name) as holder, attribute) if name == this:
                attributes.append(attribute)
                accounted.add(holder)
            case ast.Call(ast.Name("getattr" | "hasattr"), [ast.Name(name), ast.Constant(), *_]):
                attributes += [ast.literal_eval(part.args[1])]
                accounted |= {part.func, part.args[0]} if name == this else set()
            case ast.Name(name) if part not in accounted:
                if name == this or not (name in code.co_varnames or _is_harmless(name, forward)):
                    return None
    return tuple(attributes)


def _is_harmless(name: str, forward: FunctionType) -> bool:
    if name not in forward.__globals__:
        return name in _BUILTINS
    value = forward.__globals__[name]
    if inspect.ismodule(value):
        return value.__name__.partition(".")[0] == "torch"
    return is_torchs(value)


inline_only(is_bystander, callees_too=True)
