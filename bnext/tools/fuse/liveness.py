"""Which local variables a function may still read after each of its statements."""

import ast

Names = frozenset[str]


def annotate(body: list[ast.stmt], after: Names = frozenset(), jump: Names = frozenset()) -> Names:
    """Give each statement the attribute `live`, and return the names that are live before them.

    `jump` has those that are live wherever a `break` or a `continue` leads.
    """
    live = after
    for node in reversed(body):
        node.live = live  # type: ignore[attr-defined]
        live = _before(node, live, jump)
    return live


def live_after(node: ast.stmt) -> Names:
    return node.live  # type: ignore[attr-defined]


def mentions(node: ast.AST) -> list[ast.Name]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Name)]


def names(node: ast.AST) -> Names:
    return frozenset(name.id for name in mentions(node))


def _before(node: ast.stmt, live: Names, jump: Names) -> Names:
    match node:
        case ast.Assign([ast.Name(target)], value):
            return (live - {target}) | names(value)
        case ast.Return():
            return names(node)
        case ast.If(test, body, orelse):
            return names(test) | annotate(body, live, jump) | annotate(orelse, live, jump)
        case ast.For(_, head, body, orelse) | ast.While(head, body, orelse):
            # What is live at the top of the loop does not grow on a second round.
            top = live | names(head) | annotate(orelse, live, jump)
            top |= names(node.target) if isinstance(node, ast.For) else frozenset()
            top |= annotate(body, top, top)
            annotate(body, top, top)
            return top
        case ast.With(items, body):
            # The context may swallow an exception and skip the rest of the body.
            return annotate(body, live, jump).union(live, *map(names, items))
    jumps = any(isinstance(part, ast.Break | ast.Continue) for part in ast.walk(node))
    return live | names(node) | (jump if jumps else frozenset())
