"""Rewrites a block's own method so that its calls and additions go through a `Chain`.

    out = self.bn(self.conv(x))          out = Chain(x).call(self.conv).call(self.bn)
    out += x                       ->    out = out.add(x, "+=")
    return F.relu(out)                   return out.apply(F.relu)

This file settles what the text can prove: that nothing but the next link reads a chain's value.
The chain settles the rest at each call. All other code stays as it is, and sees ordinary values.
"""

import ast
import functools
import inspect
from collections import Counter
from dataclasses import dataclass
from types import FunctionType

from . import source
from .chain import Chain
from .known import FUNCTIONS

_CHAIN = "_bnext_chain"
_LEAVES = (ast.Return, ast.Raise)
# What a layer changes when it runs, and so must not be read while it is held back.
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass
class Step:
    """A call of a `Chain` method, or one of the marks "start", "let" and "return"."""

    method: str
    args: tuple[ast.expr, ...] = ()
    keywords: tuple[ast.keyword, ...] = ()


@dataclass
class Branch:
    test: ast.expr
    taken: "Script"
    other: "Script"


Script = list[Step | Branch]


@dataclass(eq=False)
class Rewritten:
    function: FunctionType
    """Returns a chain or an ordinary value."""
    script: Script
    """What the function does to its chains, in order, for a rehearsal without data."""


@functools.cache
def rewrite(function: FunctionType) -> Rewritten | None:
    """None if the method calls no child, or if its source is not at hand."""
    code = function.__code__
    if code.co_flags & _SUSPENDS or not code.co_argcount:
        return None
    node = source.definition(function)
    # An assignment inside an expression would make the order of reading names matter.
    if node is None or any(isinstance(part, ast.NamedExpr) for part in ast.walk(node)):
        return None
    rewriter = _Rewriter(function, node)
    node.body, script = rewriter.closed_block(node.body)
    if not rewriter.chains:
        return None
    return Rewritten(source.rebuild(function, node, **{_CHAIN: Chain}), script)


class _Rewriter(ast.NodeTransformer):
    """Walks statements in order. At most one variable, `held`, is a chain at any point."""

    def __init__(self, function: FunctionType, node: ast.FunctionDef) -> None:
        code = function.__code__
        self.globals = function.__globals__
        self.self_name = code.co_varnames[0]
        self.locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self.holders = set(code.co_varnames) - set(code.co_cellvars)
        self.held: str | None = None
        self.script: Script = []
        self.chains = 0

        parts = list(ast.walk(node))
        updated = [part.target for part in parts if isinstance(part, ast.AugAssign)]
        self.reads = sorted(
            (n for n in _names(node) if not isinstance(n.ctx, ast.Store) or n in updated),
            key=_position,
        )
        self.read_counts = Counter(name.id for name in self.reads)
        self.addends = [
            part.right if isinstance(part, ast.BinOp) else part.value
            for part in parts
            if isinstance(part, ast.BinOp | ast.AugAssign) and isinstance(part.op, ast.Add)
        ]

    def block(self, body: list[ast.stmt]) -> tuple[list[ast.stmt], Script]:
        outer, self.script = self.script, []
        body = [new for old in body for new in self.statement(old)]
        script, self.script = self.script, outer
        return body, script

    def closed_block(self, body: list[ast.stmt]) -> tuple[list[ast.stmt], Script]:
        """A block that leaves no chain behind: `pass` is a statement like any other to release."""
        return self.block([*body, ast.copy_location(ast.Pass(), body[-1])])

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Assign([ast.Name(target)], value) if target in self.holders:
                if target != self.held and self.inert(value):
                    self.script.append(Step("let", (_load(target), value)))
                    return [node]
                if self.held and target != self.held and self.makes_residual(target, value):
                    assert isinstance(value, ast.Call)
                    value.func = self.emit(_load(self.held), Step("beside", (value.func,)))
                    return [node]
                before = self.release_unless_consumed(value, target)
                node.value, is_chain = self.expression(value)
                self.held = target if is_chain else None
            case ast.AugAssign(ast.Name(target), ast.Add(), value) if target == self.held and (
                step := self.addition(value, "+=")
            ):
                assign = ast.Assign([ast.Name(target, ast.Store())], self.emit(_load(target), step))
                return [ast.copy_location(assign, node)]
            case ast.Return(ast.expr() as value):
                before = self.release_unless_consumed(value, self.held)
                node.value, _ = self.expression(value)
                self.script.append(Step("return"))
                self.held = None
            case ast.If(test):
                before = [] if self.inert(test) else self.release(node)
                self.branches(node)
            case ast.For() | ast.While():
                before = self.release(node)
                node.body, script = self.closed_block(node.body)
                self.script += script
            case ast.Assign() | ast.AugAssign() | ast.Expr():
                before = self.release(node)
                node.value = self.visit(node.value)
            case _:
                before = self.release(node)
        return [*before, node]

    def branches(self, node: ast.If) -> None:
        entry, outer = self.held, self.script
        arms = []
        for body in (node.body, node.orelse):
            self.held = entry
            arms.append((*self.block(body), self.held))
        joining = [arm for arm in arms if not (arm[0] and isinstance(arm[0][-1], _LEAVES))]
        if len({held for _, _, held in joining}) == 1:
            self.held = joining[0][2]
        else:
            for body, script, held in joining:
                self.script, self.held = script, held
                body += self.release(node)
        (node.body, taken, _), (node.orelse, other, _) = arms
        self.script = outer
        self.script.append(Branch(node.test, taken, other))

    def release(self, place: ast.AST) -> list[ast.stmt]:
        """The statement that turns the held variable back into an ordinary value."""
        name, self.held = self.held, None
        if name is None:
            return []
        value = self.emit(_load(name), Step("finish"))
        return [ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), place)]

    def release_unless_consumed(self, value: ast.expr, target: str | None) -> list[ast.stmt]:
        """A chain goes on only if the expression reads it first, once, and for the last time."""
        mentions = [name for name in _names(value) if name.id == self.held]
        last_read = target == self.held or self.read_counts[self.held or ""] == 1
        if last_read and mentions == [self.first_operand(value)]:
            return []
        return self.release(value)

    def first_operand(self, node: ast.expr) -> ast.expr:
        if link := self.link(node):
            return self.first_operand(link[0])
        match node:
            case ast.Call(func, [first, *_]) if self.inert(func):
                return self.first_operand(first)
            case ast.Call(first) | ast.Attribute(first) | ast.BinOp(first):
                return self.first_operand(first)
        return node

    def expression(self, node: ast.expr) -> tuple[ast.expr, bool]:
        """The rewritten expression, and whether its value is a chain."""
        root, steps = node, list[Step]()
        while link := self.link(root):
            root = link[0]
            steps.insert(0, link[1])
        if not self.is_held(root):
            if not any(step.method == "call" for step in steps):
                self.generic_visit(node)
                return node, False
            root = ast.Call(_load(_CHAIN), [self.visit(root)], [])
            self.script.append(Step("start"))
            self.chains += 1
        return ast.copy_location(functools.reduce(self.emit, steps, root), node), True

    def visit(self, node: ast.AST) -> ast.expr:
        """Rewrite a part of an expression, whose value must be an ordinary one."""
        scopes = ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
        if isinstance(node, scopes) or not isinstance(node, ast.expr):
            return node  # type: ignore[return-value]
        node, is_chain = self.expression(node)
        return self.emit(node, Step("finish")) if is_chain else node

    def emit(self, chain: ast.expr, step: Step) -> ast.expr:
        self.script.append(step)
        method = ast.Attribute(chain, step.method, ast.Load())
        return ast.Call(method, list(step.args), list(step.keywords))

    def link(self, node: ast.expr) -> tuple[ast.expr, Step] | None:
        """Split an expression into its input and the step that it takes from there."""
        match node:
            case ast.Call(args=[ast.Starred(), *_]):
                return None
            case ast.Call(func, [inner], []) if self.is_member(func):
                return inner, Step("call", (func,))
            case ast.Call(func, [inner, *rest], keywords) if self.is_activation(func):
                if all(map(self.inert, [*rest, *(keyword.value for keyword in keywords)])):
                    return inner, Step("apply", (func, *rest), tuple(keywords))
            case ast.BinOp(left, ast.Add(), right):
                swap = isinstance(left, ast.Name) and not self.is_held(left)
                inner, other = (right, left) if swap else (left, right)
                if step := self.addition(other, "r+" if swap else "+"):
                    return inner, step
        return None

    def addition(self, other: ast.expr, form: str) -> Step | None:
        if isinstance(other, ast.Name) and not self.is_held(other):
            return Step("add", (other, ast.Constant(form)))
        if self.is_side_call(other):
            assert isinstance(other, ast.Call)
            return Step("add_call", (other.func, other.args[0], ast.Constant(form)))
        return None

    def makes_residual(self, target: str, value: ast.expr) -> bool:
        """Whether this is `target = self.child(y)`, and the next use of `target` is to be added."""
        later = (n for n in self.reads if n.id == target and n.lineno > (value.end_lineno or 0))
        return self.is_side_call(value) and next(later, None) in self.addends

    def is_side_call(self, node: ast.expr) -> bool:
        match node:
            case ast.Call(func, [ast.Name() as argument], []):
                return self.is_member(func) and not self.is_held(argument)
        return False

    def is_held(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id == self.held

    def is_member(self, node: ast.expr) -> bool:
        match node:
            case ast.Attribute(owner) | ast.Subscript(owner, ast.Constant()):
                is_self = isinstance(owner, ast.Name) and owner.id == self.self_name
                return is_self or self.is_member(owner)
        return False

    def is_activation(self, node: ast.expr) -> bool:
        found = self.lookup(node)
        return any(found is function for function in FUNCTIONS)

    def lookup(self, node: ast.expr) -> object:
        match node:
            case ast.Name(name) if name not in self.locals:
                return self.globals.get(name)
            case ast.Attribute(owner, name) if inspect.ismodule(module := self.lookup(owner)):
                return vars(module).get(name)
        return None

    def inert(self, node: ast.expr) -> bool:
        """Whether evaluating this changes nothing and does not read the chain."""
        match node:
            case ast.Attribute(_, name) | ast.Constant(str(name)) if name in _BUFFERS:
                return False
            case ast.Constant() | ast.Name():
                return not self.is_held(node)
            case ast.Attribute(part) | ast.UnaryOp(_, part) | ast.Subscript(part, ast.Constant()):
                return self.inert(part)
            case ast.BoolOp(_, parts) | ast.Call(ast.Name("getattr" | "hasattr"), parts, []):
                return all(map(self.inert, parts))
            case ast.Compare(left, _, parts):
                return all(map(self.inert, [left, *parts]))
        return False


def _names(node: ast.AST) -> list[ast.Name]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Name)]


def _position(node: ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())
