"""Rewrites one expression into steps of the chain. Its parts are evaluated in the same order."""

import ast
import copy
import functools
import inspect
from types import FunctionType
from typing import Any

import torch

from ..known import METHODS, is_known_function
from .liveness import mentions

CHAIN, ADD, IADD = "_bnext_chain", "_bnext_add", "_bnext_iadd"
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_SCOPES = ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_ARITHMETIC = ast.Add | ast.Sub | ast.Mult | ast.Mod


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def field(name: str) -> ast.expr:
    return ast.Attribute(load(CHAIN), name, ast.Load())


def step(name: str, *args: ast.expr, keywords: Any = ()) -> ast.expr:
    return ast.Call(field(name), list(args), list(keywords))


def is_waiting() -> ast.expr:
    return ast.Compare(field("layer"), [ast.IsNot()], [ast.Constant(None)])


class Expressions:
    """No method changes the tree that it is given, so a caller may try one and drop the result."""

    def __init__(self, function: FunctionType) -> None:
        code = function.__code__
        self.globals = function.__globals__
        self.locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self.held: str | None = None
        """The one variable that may be the chain at this point."""
        self.started = functools.cache(self._started)

    def is_held(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id == self.held

    def mentions_held(self, node: ast.AST) -> bool:
        return any(map(self.is_held, mentions(node)))

    def continued(self, node: ast.expr) -> ast.expr | None:
        """Steps that go on from the held variable, if that is read once, and a layer may wait."""
        if sum(map(self.is_held, mentions(node))) != 1:
            return None
        if self.is_held(node):
            return node
        match self.as_step(node):
            case ("method", inner, name) if rest := self.continued(inner):
                return self.at(node, step("method", rest, ast.Constant(name)))
            case ("call", inner, ast.Call() as call) if rest := self.continued(inner):
                return self.call(call, self.guarded(call.func), rest)
            case ("add", left, right, function) if rest := self.continued(left):
                return self.sum(node, rest, right, function)
            case ("add", left, right, function) if rest := self.continued(right):
                other = self.guarded(left)
                return other and self.at(node, step("add", other, rest, function))
        return None

    def _started(self, node: ast.expr) -> ast.expr | None:
        """Steps that begin with an ordinary value. The chain is empty before them."""
        match self.as_step(node):
            case ("method", inner, name) if rest := self.started(inner):
                return self.at(node, step("method", rest, ast.Constant(name)))
            case ("call", inner, ast.Call() as call):
                rest = self.started(inner) or self.ordinary(inner)
                return self.call(call, self.ordinary(call.func), rest)
            case ("add", left, right, function):
                first, second = self.started(left), self.started(right)
                if first and (both := self.sum(node, first, right, function)):
                    return both
                return second and self.at(node, step("add", self.ordinary(left), second, function))
        return None

    def ordinary(self, node: Any) -> Any:
        """The expression with each chain in it finished. The chain is empty before and after."""
        if isinstance(node, list):
            return [self.ordinary(part) for part in node]
        if not isinstance(node, ast.AST) or isinstance(node, _SCOPES):
            return node
        if isinstance(node, ast.expr) and (steps := self.started(node)):
            return self.at(node, step("take", steps))
        node = copy.copy(node)
        for name, part in ast.iter_fields(node):
            setattr(node, name, self.ordinary(part))
        return node

    def continued_inside(self, node: ast.expr) -> ast.expr | None:
        """An ordinary value whose first operand goes on from the held variable."""
        if steps := self.continued(node):
            return self.at(node, step("take", steps))
        if sum(map(self.is_held, mentions(node))) != 1:
            return None
        node = copy.copy(node)
        match node:
            case ast.Call(func, [first, *rest]) if callee := self.guarded(func):
                inner = self.continued_inside(first)
                node.func, node.args = callee, [inner, *self.ordinary(rest)]  # type: ignore[list-item]
            case ast.Call(first):
                node.func = inner = self.continued_inside(first)  # type: ignore[assignment]
            case ast.Attribute(first) | ast.Subscript(first):
                node.value = inner = self.continued_inside(first)  # type: ignore[assignment]
            case ast.BinOp(first, _, second):
                inner = self.continued_inside(first)
                node.left, node.right = inner, self.ordinary(second)  # type: ignore[assignment]
            case ast.Tuple([first, *rest]) | ast.List([first, *rest]):
                inner = self.continued_inside(first)
                node.elts = [inner, *self.ordinary(rest)]  # type: ignore[list-item]
            case _:
                return None
        return inner and node

    def as_step(self, node: ast.expr) -> tuple[Any, ...] | None:
        match node:
            case ast.BinOp(left, ast.Add(), right):
                return "add", left, right, load(ADD)
            case ast.Call(args=arguments) if any(isinstance(a, ast.Starred) for a in arguments):
                return None
            case ast.Call(ast.Attribute(inner, name), [], []) if name in METHODS:
                return "method", inner, name
            case ast.Call(func, [left, right], []) if self.lookup(func) is torch.add:
                return "add", left, right, func
            case ast.Call(func, [inner, *_]) if self.may_be_module(func) or self.is_step(func):
                return "call", inner, node
        return None

    def call(self, node: ast.Call, callee: ast.expr | None, inner: ast.expr) -> ast.expr | None:
        args = [self.guarded(each) for each in node.args[1:]]
        values = [each.arg and self.guarded(each.value) for each in node.keywords]
        if not (callee and all(args) and all(values)):
            return None
        keywords = [ast.keyword(k.arg, v) for k, v in zip(node.keywords, values, strict=True)]  # type: ignore[arg-type]
        name = "call_with" if args or keywords else "call"
        return self.at(node, step(name, callee, inner, *args, keywords=keywords))  # type: ignore[arg-type]

    def sum(self, node: ast.AST, left: ast.expr, right: ast.expr, function: Any) -> Any:
        """`left`, which is steps, plus `right`. If no layer waits in `left`, one in `right` may."""
        other = self.guarded(right, calls=True)
        if other is None:
            return None
        swapped = self.started(right)
        if swapped is None:
            return self.at(node, step("add", left, other, function))
        tests = [ast.Compare(step("start", left), [ast.Is()], [load(CHAIN)]), is_waiting()]
        if isinstance(right, ast.Call) and (callee := self.guarded(right.func)):
            tests.append(step("can_wait_for", callee))
        waits = ast.BoolOp(ast.And(), tests)
        first = step("add", load(CHAIN), other, function)
        second = step("add", step("operand"), swapped, function)
        return self.at(node, ast.IfExp(waits, first, second))

    def guarded(self, node: ast.expr, calls: bool = False) -> ast.expr | None:
        """A form that may be evaluated while a layer waits, if there is one. See `Chain.read`."""
        parts: list[Any]
        match node:
            case ast.Constant() | ast.Name():
                return None if self.is_held(node) else node
            case ast.Attribute() if self.lookup(node) is not None:
                return node
            case ast.Attribute(holder, name) if not name.startswith("__"):
                parts = [self.guarded(holder), ast.Constant(name)]
                result = step("read", *parts)
            case ast.Subscript(holder, key):
                parts = [self.guarded(holder), self.guarded(key)]
                result = step("item", *parts)
            case ast.Call(ast.Name("getattr" | "hasattr" as name), [_, _, *_] as args, []) if (
                self.is_builtin(name)
            ):
                parts = [self.guarded(each) for each in args]
                result = step("read" if name == "getattr" else "has", *parts)
            case ast.Call(ast.Name("len" | "isinstance" | "str" as name), args, []) if (
                self.is_builtin(name)
            ):
                parts = [self.looked_at(each) for each in args[:1]]
                parts += [self.guarded(each) for each in args[1:]]
                result = ast.Call(node.func, parts, [])
            case ast.Call(func, [argument], []) if calls and self.may_be_module(func):
                parts = [self.guarded(func), self.guarded(argument, calls)]
                result = step("beside", *parts)
            case ast.Compare(left, ops, others):
                by_identity = all(isinstance(op, ast.Is | ast.IsNot) for op in ops)
                parts = list(map(self.guarded if by_identity else self.looked_at, [left, *others]))
                result = ast.Compare(parts[0], ops, parts[1:])
            case ast.BoolOp(op, operands):
                parts = [self.looked_at(each) for each in operands]
                result = ast.BoolOp(op, parts)
            case ast.UnaryOp(op, operand):
                parts = [self.looked_at(operand)]
                result = ast.UnaryOp(op, *parts)
            case ast.BinOp(left, op, right) if isinstance(op, _ARITHMETIC):
                parts = [self.looked_at(left), self.looked_at(right)]
                result = ast.BinOp(parts[0], op, parts[1])
            case ast.IfExp(test, body, orelse):
                parts = [self.looked_at(test), *(self.guarded(e, calls) for e in (body, orelse))]
                result = ast.IfExp(*parts)
            case ast.Tuple(elements):
                parts = [self.guarded(each) for each in elements]
                result = ast.Tuple(parts, ast.Load())
            case _:
                return None
        return self.at(node, result) if all(parts) else None

    def looked_at(self, node: ast.expr) -> ast.expr | None:
        """`guarded`, for a value whose truth or content is used."""
        result = self.guarded(node)
        is_plain = ast.Constant | ast.Compare | ast.BoolOp | ast.UnaryOp | ast.BinOp
        return result if result is None or isinstance(node, is_plain) else step("look", result)

    def may_be_module(self, node: ast.expr) -> bool:
        """`self.bn`, `self.norms[i]`, `getattr(self, name)` or `norm`, but not `x.view`."""
        match node:
            case ast.Name(name):
                return name in self.locals
            case ast.Attribute(ast.Name(name), attribute):
                is_tensors = hasattr(torch.Tensor, attribute) and name != "self"
                return name in self.locals and not is_tensors
            case ast.Attribute(holder) | ast.Subscript(holder):
                return self.may_be_module(holder)
            case ast.Call(ast.Name("getattr"), [holder, *_]):
                return self.may_be_module(holder)
        return False

    def is_step(self, node: ast.expr) -> bool:
        found = self.lookup(node)
        return is_known_function(found) or any(found is each for each in _CONVOLUTIONS)

    def is_builtin(self, name: str) -> bool:
        return name not in self.locals and name not in self.globals

    def lookup(self, node: ast.expr) -> Any:
        """The present value of a global name, or of an attribute of an imported module."""
        match node:
            case ast.Name(name) if name not in self.locals:
                return self.globals.get(name)
            case ast.Attribute(holder, name) if inspect.ismodule(module := self.lookup(holder)):
                return vars(module).get(name)
        return None

    @staticmethod
    def at(place: ast.AST, node: ast.expr) -> ast.expr:
        """`node`, which a traceback will show as the text at `place`."""
        return ast.copy_location(node, place)
