"""A deep copy of a model that does not lead back to the original.

`copy.deepcopy` shares functions. So after `model.forward = decorate(model.forward)`, calling a
plain copy would run the original.
"""

import contextlib
import copy
import functools
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .binding import Owner

Model = TypeVar("Model", bound=nn.Module)

# What a function may hold the model in. Any other object, such as a trainer, stays shared.
_HOLDERS = (CellType, MethodType, functools.partial, list, tuple, set, dict, nn.Module)


def independent_copy(model: Model) -> Model:
    """A deep copy, in which functions that refer to parts of the model refer to the copy's."""
    parts = {id(each) for each in (*model.modules(), *model.parameters(), *model.buffers())}
    attributes = (each for module in model.modules() for each in vars(module).values())
    parts |= {id(each) for each in attributes if isinstance(each, list | dict | set | Tensor)}

    def holds_model(value: Any) -> bool:
        return any(id(each) in parts for each in reachable(value, _held))

    def rebound(value: Any) -> Any:
        return copy.deepcopy(value, memo) if holds_model(value) else value

    # A process group cannot be copied.
    groups = (getattr(module, "process_group", None) for module in model.modules())
    memo: dict[int, Any] = {id(group): group for group in groups}
    functions = [
        each
        for each in reachable(model, _contents)
        if isinstance(each, FunctionType) and holds_model(each)
    ]
    # The model and its functions refer to each other, so the functions start empty.
    for old in functions:
        cells = [
            memo.setdefault(id(cell), CellType()) if holds_model(cell) else cell
            for cell in old.__closure__ or ()
        ]
        scope = old.__globals__
        scope = dict(scope) if holds_model(_globals(old)) else scope
        memo[id(old)] = FunctionType(old.__code__, scope, old.__name__, None, tuple(cells))
    with _DetachingCopies():
        copied = copy.deepcopy(model, memo)
        for old in functions:
            new = memo[id(old)]
            for cell in old.__closure__ or ():
                if id(cell) in memo:
                    memo[id(cell)].cell_contents = rebound(cell.cell_contents)
            new.__defaults__ = tuple(map(rebound, old.__defaults__ or ()))
            new.__kwdefaults__ = {k: rebound(v) for k, v in (old.__kwdefaults__ or {}).items()}
            new.__globals__.update({k: rebound(v) for k, v in _globals(old).items()})
            functools.update_wrapper(new, old)
            new.__dict__ = {k: rebound(v) for k, v in vars(old).items()}

    for name, module in copied.named_modules():
        if id(module) in parts:
            raise ValueError(f"{name or 'the model'} cannot be copied: deepcopy gives the original")
        for key, value in vars(module).items():
            if isinstance(value, weakref.ref) and id(value()) in parts:
                vars(module)[key] = weakref.ref(memo[id(value())])
    return copied


@contextlib.contextmanager
def off_limits(original: nn.Module) -> Iterator[None]:
    """Stops a copy that still finds a way to the original's modules, before they run."""

    def refuse(name: str, *_: object) -> None:
        raise ValueError(
            f"a copy of the model calls {name or 'the root module'} of the original, through a "
            "global variable or another object. Have the model reach its layers through self."
        )

    with contextlib.ExitStack() as hooks:
        for name, module in original.named_modules():
            with contextlib.suppress(RuntimeError):  # a scripted module takes no hooks
                hook = functools.partial(refuse, name)
                hooks.enter_context(module.register_forward_pre_hook(hook, prepend=True))
        yield


def reachable(root: Any, children: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """`root` and all that it leads to. A value may come up often, but is opened only once."""
    pending, opened = [root], {}
    while pending:
        yield (value := pending.pop())
        if id(value) not in opened:
            opened[id(value)] = value
            pending += children(value)


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, FunctionType | Owner):
        return _held(value)
    return () if isinstance(value, type | ModuleType | Tensor) else gc.get_referents(value)


def _held(value: Any) -> Iterable[Any]:
    if isinstance(value, FunctionType):
        defaults = value.__defaults__, value.__kwdefaults__
        return value.__closure__, defaults, vars(value), _globals(value)
    if isinstance(value, Owner):
        return (value.module(),)
    return gc.get_referents(value) if isinstance(value, _HOLDERS) else ()


def _globals(function: FunctionType) -> dict[str, Any]:
    """The global variables through which a script's function may call the model."""
    codes = reachable(
        function.__code__, lambda code: [c for c in code.co_consts if isinstance(c, CodeType)]
    )
    scope = function.__globals__
    return {
        name: value
        for code in codes
        for name in code.co_names
        if isinstance(value := scope.get(name), nn.Module | MethodType | functools.partial)
        or (isinstance(value, FunctionType) and (value.__closure__ or value.__globals__ is scope))
    }


class _DetachingCopies(TorchFunctionMode):
    """deepcopy refuses a computed tensor, such as a pruned weight or a stored activation."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))
