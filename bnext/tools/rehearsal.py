"""Runs a converted module's chains without data, to learn what they would fuse."""

import ast
import copy
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .chain import Chain
from .classes import class_of, rewritten_methods, stock_class
from .known import Activation, activation_of, is_watched
from .rewrite import Branch, Rewritten, Script

_UNKNOWN = object()


@dataclass(frozen=True)
class Outcome:
    fused: tuple[str, ...]
    stopped_by: str
    """What kept more from being fused, if anything."""


@dataclass
class Record:
    outcomes: dict[nn.Module, list[Outcome]] = field(default_factory=lambda: defaultdict(list))
    entered: set[nn.Module] = field(default_factory=set)


def rehearse(model: nn.Module) -> dict[nn.Module, list[Outcome]]:
    """Each layer's calls. Residuals are taken to fit, and a test of the data to go either way."""
    record = Record()
    for module in model.modules():
        if "_bnext" not in vars(class_of(module)):
            continue
        if module not in record.entered and "forward" not in vars(module):
            _through(module, record).finish()
        for name, method in rewritten_methods(stock_class(class_of(module))).items():
            if name != "forward" and name not in vars(module) and name in vars(class_of(module)):
                _Rehearsal(record).enter(module, method).finish()
    return record.outcomes


def ends_in_layer(module: nn.Module) -> bool:
    """Whether a converted module hands its last layer to its parent, to fuse with what follows."""
    return "_bnext" in vars(class_of(module)) and _through(module, Record()).layer is not None


def _through(module: nn.Module, record: Record) -> Chain:
    extend = class_of(module)._bnext.extend
    return extend(module, _Rehearsal(record)) if extend else _Rehearsal(record)


class _Rehearsal(Chain):
    def __init__(self, record: Record) -> None:
        super().__init__(None)
        self.record = record
        self.obstacle = ""

    def call(self, module: Any) -> Chain:
        if isinstance(module, nn.Module) and not is_watched(module):
            self.record.entered.add(module)
        return super().call(module)

    def add_call(self, module: Any, argument: Any, form: str) -> Chain:
        self.beside(module)
        return self.add(argument, form)

    def beside(self, module: Any) -> Any:
        self.obstacle = "the residual is computed after it, and the order may matter"
        super().beside(module)
        self.obstacle = ""
        return module

    def normalize(self, activation: Activation | None) -> None:
        fused = ["add"] * (self.residual is not None) + ([activation[0]] if activation else [])
        obstacle = "" if activation else self.obstacle
        self.record.outcomes[self.layer].append(Outcome(tuple(fused), obstacle))

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        if isinstance(function, nn.Module):
            name = type(function).__name__
            self.obstacle = f"followed by {name}"
            if is_watched(function) and activation_of(function):
                self.obstacle = f"the {name} after it has a hook or its own forward"
        self.finish()
        self.obstacle = ""

    def enter(self, block: nn.Module, method: Rewritten) -> Chain:
        self.finish()
        code = method.function.__code__
        names = {**method.function.__globals__, **dict.fromkeys(code.co_varnames, _UNKNOWN)}
        names[code.co_varnames[0]] = block
        return _Rehearsal(self.record).play(method.script, names)[0]

    def may_hold(self) -> bool:
        return True

    def fits(self, other: Any, form: str) -> bool:
        return form != "r+" or self.private

    def play(self, script: Script, names: dict[str, Any]) -> tuple["_Rehearsal", bool]:
        """The chain at the end of a script, and whether the method has returned."""
        chain: Any = self
        for step in script:
            if isinstance(step, Branch):
                test = _evaluate(step.test, names)
                arms = [step.taken, step.other]
                arms = arms if test is _UNKNOWN else [arms[not test]]
                ends = [copy.copy(chain).play(arm, names) for arm in arms]
                (chain, returned), *rest = sorted(ends, key=lambda end: end[1])
                for dropped, has_returned in rest:
                    if has_returned:
                        dropped.finish()
                if returned:
                    return chain, True
            elif step.method == "return":
                return chain, True
            elif step.method == "let":
                names[ast.unparse(step.args[0])] = _evaluate(step.args[1], names)
            elif step.method == "start":
                chain = _Rehearsal(self.record)
            else:
                args = [_evaluate(arg, names) for arg in step.args]
                kwargs = {str(k.arg): _evaluate(k.value, names) for k in step.keywords}
                result = getattr(chain, step.method)(*args, **kwargs)
                chain = result if isinstance(result, Chain) else chain
        return chain, False


def _evaluate(node: ast.expr, names: dict[str, Any]) -> Any:
    """The value of an expression that depends on the module alone and calls nothing."""
    for part in ast.walk(node):
        if isinstance(part, ast.Name) and names.get(part.id) is _UNKNOWN:
            return _UNKNOWN
        if isinstance(part, ast.Call) and ast.unparse(part.func) not in ("getattr", "hasattr"):
            return _UNKNOWN
    try:
        return eval(compile(ast.fix_missing_locations(ast.Expression(node)), "", "eval"), names)
    except (AttributeError, LookupError, NameError, TypeError):
        return _UNKNOWN
