"""What a value depends on, and whether computing it a second time would show."""

from collections.abc import Container

from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Value
from tensorweld.ir.ops.effects import REPEATABLE, calls_python


def used_nodes(value: Value, known: Container[Value] = ()) -> list[Node]:
    """Those that compute it from the parameters and the known values, in an order in which they can run."""
    ordered: dict[Node, None] = {}
    pending = [value]
    while pending:
        x = pending[-1]
        if x.node is None or x in known or x.node in ordered:
            pending.pop()
        elif needed := [y for y in x.operands if y.node and y not in known and y.node not in ordered]:
            pending += needed
        else:
            ordered[x.node] = None
    return list(ordered)


def nested(node: Node) -> list[Node]:
    return [node, *(x for region in node.regions for x in region.all_nodes())]


def runs_python(node: Node) -> bool:
    """In a way that cannot be taken back."""
    calls = (x.op for x in nested(node) if isinstance(x.op, ops.CustomCall))
    return any(calls_python(op) and not op.target.startswith(REPEATABLE) for op in calls)


def is_unrepeatable(node: Node) -> bool:
    return isinstance(node.op, ops.Seed) or runs_python(node)
