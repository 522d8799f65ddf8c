"""Makes the text of a function shorter, for as long as it keeps some property."""

import ast


def _edits(tree):
    """Each is a list, a position in it or a node and its field, and what to put there. Large ones come first."""
    nodes = list(ast.walk(tree))
    for node in nodes:
        for block in getattr(node, "body", None), getattr(node, "orelse", None):
            for at, statement in reversed(list(enumerate(block if isinstance(block, list) else []))):
                yield block, slice(at, at + 1), []
                if isinstance(statement, ast.If | ast.For | ast.While):
                    yield block, slice(at, at + 1), statement.body
    for node in nodes:
        for name, field in vars(node).items():
            places = (
                [(field, at) for at in range(len(field))] if type(field) is list else [(vars(node), name)]
            )
            for holder, key in places:
                yield from ((holder, key, simpler) for simpler in _simpler(holder[key]))


def _simpler(node):
    if not isinstance(node, ast.expr) or isinstance(getattr(node, "ctx", None), ast.Store):
        return []
    if isinstance(node, ast.Name | ast.Constant | ast.Attribute | ast.Slice):
        return []
    parts = [x for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr)]
    return [
        ast.Constant(1),
        *([] if isinstance(node, ast.Subscript) else parts[isinstance(node, ast.Call) :]),
    ]


def _edited(text, number):
    """None if there are not that many edits."""
    tree = ast.parse(text)
    for at, (holder, key, new) in enumerate(_edits(tree)):
        if at == number:
            holder[key] = new
            return ast.unparse(tree) + "\n"
    return None


def _is_function(text):
    try:
        compile(text, "", "exec")
    except SyntaxError:
        return False
    return "def f(" in text


def shrink(text, holds, tries=150):
    number = 0
    while tries and (shorter := _edited(text, number)) is not None:
        is_valid = _is_function(shorter)
        tries -= is_valid
        if is_valid and holds(shorter):
            text = shorter
        else:
            number += 1
    return text
