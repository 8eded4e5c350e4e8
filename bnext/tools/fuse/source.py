"""From a function to its syntax tree and back."""

import __future__

import ast
import copy
import functools
import linecache
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType

_ANNOTATIONS = __future__.annotations.compiler_flag


def definition(function: FunctionType) -> ast.FunctionDef | None:
    """A copy of the function's syntax tree, or None unless it compiles to the code that is loaded.

    A file can be edited or upgraded after it was imported, so its text alone proves nothing.
    """
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    for node, compiled in _functions(text, code.co_flags & _ANNOTATIONS):
        if compiled == code:
            return copy.deepcopy(node)
    return None


def rebuild(function: FunctionType, node: ast.FunctionDef, **extra: object) -> FunctionType:
    """The function with the body of `node`, which may also use the names in `extra`.

    Globals, closure, file and line numbers stay, so tracebacks still point at the original text.
    """
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells |= {name: CellType(value) for name, value in extra.items()}
    # The function makes those names free variables. The class mangles private names as before,
    # which ignores its leading underscores, and does not hide the real one.
    owner = function.__qualname__.rpartition(".")[0].rpartition(".")[2]
    owner = owner if owner.isidentifier() else ""
    scope = ast.parse(f"def _bnext_scope({', '.join(cells)}):\n class ___{owner}: pass")
    next(n for n in ast.walk(scope) if isinstance(n, ast.ClassDef)).body = [node]
    file, flags = function.__code__.co_filename, function.__code__.co_flags & _ANNOTATIONS
    module = compile(ast.fix_missing_locations(scope), file, "exec", flags, dont_inherit=True)
    code = next(code for code in _nested(module) if code.co_name == node.name)
    closure = tuple(cells[name] for name in code.co_freevars)
    rebuilt = FunctionType(code, function.__globals__, node.name, function.__defaults__, closure)
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    return rebuilt


@functools.lru_cache(maxsize=8)
def _functions(text: str, flags: int) -> list[tuple[ast.FunctionDef, CodeType]]:
    try:
        tree = ast.parse(text)
        apart = [n for n in tree.body if not isinstance(n, ast.Import | ast.ImportFrom)]
        # A notebook compiles each statement apart from the cell's imports, into other bytecode.
        modules = [
            compile(ast.Module(body, []), "", "exec", flags, dont_inherit=True)
            for body in (tree.body, apart)
        ]
    except SyntaxError:
        return []
    nodes = {
        (node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])): node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    }
    return [
        (node, code)
        for module in modules
        for code in _nested(module)
        if (node := nodes.get((code.co_name, code.co_firstlineno)))
    ]


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
