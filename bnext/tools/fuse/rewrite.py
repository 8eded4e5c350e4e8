"""Rewrites a block's own method so that its calls and additions go through a `Chain`.

    out = self.bn(self.conv(x))          out = chain.call(self.bn, chain.call(self.conv, x))
    out += x                       ->    out = chain.add(out, x, iadd)
    return F.relu(out)                   return chain.call(F.relu, out)

This file settles what the text can prove: that nothing but the next step reads a chain's value.
The chain settles the rest at each call. All other code sees ordinary values.

At any point at most one variable, the held one, may be the chain, and the chain is busy exactly
when it is. To release that variable is to give it its ordinary value.
"""

import ast
import contextlib
import copy
import functools
import inspect
import operator
import warnings
from types import FunctionType
from typing import Any, NamedTuple

from . import source
from .expressions import ADD, CHAIN, IADD, Expressions, field, is_waiting, load, step
from .liveness import annotate, live_after, mentions, names

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_READ_THE_FRAME = {"locals", "vars", "eval", "exec", "currentframe", "_getframe"}
_LEAVES = ast.Return | ast.Raise | ast.Break | ast.Continue


class Rewritten(NamedTuple):
    function: FunctionType
    """Takes a chain, then the method's arguments. It returns the chain or an ordinary value."""
    continues: bool
    """Whether the argument after `self` may be the chain."""


@functools.cache
def rewrite(function: FunctionType) -> Rewritten | None:
    """None if the method calls no child, or if its source is not at hand."""
    code = function.__code__
    if code.co_flags & _SUSPENDS or not code.co_argcount or _READ_THE_FRAME & {*code.co_names}:
        return None
    node = source.definition(function)
    # An assignment inside an expression would make the order of reading names matter.
    if node is None or any(isinstance(part, ast.NamedExpr) for part in ast.walk(node)):
        return None
    annotate(node.body)
    rewriter = _Rewriter(function, node)
    continues = code.co_argcount > 1 and code.co_varnames[1] in rewriter.holders
    rewriter.held = code.co_varnames[1] if continues else None
    node.body = rewriter.block(node.body) + rewriter.release(node.body[-1])
    if not any(getattr(part, "attr", "") in ("call", "call_with") for part in ast.walk(node)):
        return None
    # `super()` takes the first argument for `self`, and that will be the chain.
    for part in ast.walk(node):
        if isinstance(part, ast.Call) and ast.unparse(part.func) == "super" and not part.args:
            if "__class__" not in code.co_freevars or rewriter.has_inner_scope_with_super(node):
                return None
            part.args = [load("__class__"), load(code.co_varnames[0])]
    node.args.posonlyargs.insert(0, ast.arg(CHAIN))
    rebuilt = source.rebuild(function, node, **{ADD: operator.add, IADD: operator.iadd})
    return Rewritten(rebuilt, continues)


class _Rewriter(Expressions):
    """Walks the statements in order."""

    def __init__(self, function: FunctionType, node: ast.FunctionDef) -> None:
        super().__init__(function)
        code = function.__code__
        self.holders = set(code.co_varnames[1:]) - set(code.co_cellvars)
        """The variables that may be held. An inner function could read any other at any time."""
        parts = list(ast.walk(node))
        self.loop_end: list[ast.stmt] = []
        self.carried: str | None = None
        """The variable that may stay held from one round of the innermost loop to the next."""
        self.in_context = False
        self.ifs = [part for part in parts if isinstance(part, ast.If)]
        self.simple = sorted(
            (part for part in parts if isinstance(part, ast.Assign | ast.AugAssign | ast.Return)),
            key=_position,
        )

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return [
            ast.copy_location(new, old) for old in body for new in self.statement(copy.copy(old))
        ]

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Assign([ast.Name(target)], value):
                return self.assignment(node, target, value)
            case ast.AugAssign(ast.Name(target), ast.Add(), value) if (
                target == self.held and self.guarded(value, calls=True)
            ):
                fused = _assign(target, self.sum(node, load(target), value, load(IADD)))
                if self.started(value):
                    return [fused]
                plain = self.release(node) + self.statement(node)
                self.held = target
                return [ast.If(is_waiting(), [fused], plain)]
            case ast.AugAssign(ast.Name(target), ast.Add(), value) if target in self.holders and (
                steps := self.started(value)
            ):
                before, self.held = self.release(node), target
                return [*before, _assign(target, step("add", load(target), steps, load(IADD)))]
            case ast.Expr(ast.Call(ast.Attribute(inner, name)) as call) if (
                self.is_held(inner) and name.endswith("_") and (steps := self.continued(call))
            ):
                # `y.relu_()` returns y if that is a tensor, which it is if a layer waits.
                target = ast.unparse(inner)
                plain = [*self.release(node), node]
                self.held = target
                return [ast.If(is_waiting(), [_assign(target, steps)], plain)]
            case ast.Return(ast.expr() as value):
                before, result, is_steps = self.value(node, value, self.held)
                node.value = step("take", result) if is_steps and self.in_context else result
                return [*before, node]
            case ast.Expr(ast.Constant()) | ast.Pass():
                return [node]
            case ast.Break() | ast.Continue():
                return [*self.end_round(node), node]
            case ast.If():
                return self.branches(node)
            case ast.For() | ast.While():
                return self.loop(node)
            case ast.With():
                return self.context(node)
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign() | ast.Expr():
                before = self.release(node)
                node.value = self.ordinary(node.value)
                return [*before, node]
        return [*self.release(node), node]

    def assignment(self, node: ast.Assign, target: str, value: ast.expr) -> list[ast.stmt]:
        held = self.held
        if held and target != held and not self.mentions_held(value):
            if guarded := self.guarded(value):
                return [_assign(target, guarded)]
            if self.makes_residual(node, target) and (guarded := self.guarded(value, calls=True)):
                plain = [*self.release(node), _assign(target, self.ordinary(value))]
                self.held = held
                return [ast.If(is_waiting(), [_assign(target, guarded)], plain)]
        before, result, is_steps = self.value(node, value, target)
        if is_steps and target not in self.holders:
            result, is_steps = step("take", result), False
        self.held = target if is_steps else None
        return [*before, _assign(target, result)]

    def value(
        self, node: ast.stmt, value: ast.expr, target: str | None
    ) -> tuple[list[ast.stmt], ast.expr, bool]:
        """What comes before the statement, its new value, and whether that may be the chain."""
        if self.held == target or self.held not in live_after(node):
            steps = self.continued(value)
            if result := steps or self.continued_inside(value):
                self.held = None
                return [], result, steps is not None
        before = self.release(node)
        steps = self.started(value)
        return before, steps or self.ordinary(value), steps is not None

    def release(self, place: ast.AST) -> list[ast.stmt]:
        name, self.held = self.held, None
        if name is None:
            return []
        release = ast.If(field("busy"), [_assign(name, step("take", load(CHAIN)))], [])
        return [ast.copy_location(release, place)]

    def branches(self, node: ast.If) -> list[ast.stmt]:
        test = self.looked_at(node.test) if self.held else None
        before = [] if test else self.release(node)
        node.test = test or node.test
        entry, arms = self.held, []
        for body in (node.body, node.orelse):
            self.held = entry
            arms.append((self.block(body), self.held))
        joining = [arm for arm in arms if not (arm[0] and isinstance(arm[0][-1], _LEAVES))]
        # If the arms end with different variables, keep the live one that is next used, or else
        # the old one.
        ends = [held for _, held in joining if held in live_after(node)]
        kept = min(ends, key=lambda held: (self.next_use(node, held), held != entry), default=None)
        for body, self.held in joining:
            body += [] if self.held == kept else self.release(node)
        (node.body, _), (node.orelse, _) = arms
        self.held = kept
        return [*before, node]

    def loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        entry, outer = self.held, (self.carried, self.loop_end)
        self.held, self.carried, self.loop_end = None, None, []
        if isinstance(node, ast.For) and not node.orelse:
            self.block(node.body)  # only to see which variable a round ends with
            if self.held not in names(node.target):
                self.carried = self.held
        self.held, before = entry, []
        if isinstance(node, ast.For) and self.carried:
            # Getting the next item runs code too, unless it comes from a plain container.
            sources: list[ast.expr] = []
            guarded = self.guarded(node.iter) if entry == self.carried else None
            before = [] if guarded else self.release(node)
            node.iter = self.remembered(guarded or node.iter, node, sources)
            looks: list[ast.stmt] = [ast.Expr(step("look", each)) for each in sources]
            self.loop_end = [ast.If(is_waiting(), looks, [])]
            node.iter = step("look", node.iter) if guarded else node.iter
        else:
            before = self.release(node)
        self.held = self.carried
        node.body = self.block(node.body) + self.end_round(node)
        self.held = self.carried
        self.carried, self.loop_end = outer
        return [*before, node]

    def remembered(self, node: ast.expr, loop: ast.For, sources: list[ast.expr]) -> ast.expr:
        """The iterable, with each container under its `zip` and `enumerate` kept in a variable."""
        match node:
            case ast.Call(ast.Name("zip" | "enumerate" as name), [_, *_] as args) if (
                self.is_builtin(name) and not any(isinstance(a, ast.Starred) for a in args)
            ):
                args = [self.remembered(each, loop, sources) for each in args]
                return ast.Call(node.func, args, node.keywords)
        variable = f"_bnext_items_{loop.lineno}_{len(sources)}"
        sources.append(load(variable))
        return ast.NamedExpr(ast.Name(variable, ast.Store()), node)

    def end_round(self, place: ast.AST) -> list[ast.stmt]:
        return self.loop_end if self.held == self.carried else self.release(place)

    def context(self, node: ast.With) -> list[ast.stmt]:
        before, outer = self.release(node), (self.holders, self.carried, self.in_context)
        # After a swallowed exception the function would go on, with a variable that is the chain.
        may_swallow = not all(self.never_swallows(item.context_expr) for item in node.items)
        self.holders = set() if may_swallow else self.holders
        self.carried, self.in_context = None, True
        node.body = self.block(node.body) + self.release(node)
        self.holders, self.carried, self.in_context = outer
        return [*before, node, *[ast.Expr(step("take", load(CHAIN)))] * may_swallow]

    def never_swallows(self, node: ast.expr) -> bool:
        found: Any = self.lookup(node.func) if isinstance(node, ast.Call) else None
        is_torchs = str(getattr(found, "__module__", "")).startswith("torch.")
        return is_torchs or found is contextlib.nullcontext or found is warnings.catch_warnings

    def next_use(self, node: ast.stmt, variable: str | None) -> float:
        """The first later line that mentions the variable, and that no later `if` can skip."""
        end = node.end_lineno or 0
        skippable = {part for each in self.ifs if each.lineno > end for part in ast.walk(each)}
        later = (each for each in self.simple if each.lineno > end and each not in skippable)
        lines = (each.lineno for each in later if variable in {n.id for n in mentions(each)})
        return next(lines, float("inf"))

    def makes_residual(self, node: ast.stmt, target: str) -> bool:
        """Whether `target` is about to be added to the held variable. A wrong guess costs speed."""
        later = [each for each in self.simple if _position(each) > _position(node)]
        for each in later[:3]:
            if self.mentions_held(each):
                adds = (p for p in ast.walk(each) if isinstance(getattr(p, "op", p), ast.Add))
                has_add = any(adds) or "add" in ast.unparse(each)
                return has_add and any(name.id == target for name in mentions(each))
        return False

    @staticmethod
    def has_inner_scope_with_super(function: ast.FunctionDef) -> bool:
        scopes = ast.FunctionDef | ast.Lambda | ast.ClassDef
        inner = (part for part in ast.walk(function) if isinstance(part, scopes))
        return any(part is not function and "super" in names(part) for part in inner)


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _position(node: ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset
