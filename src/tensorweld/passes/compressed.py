"""Weights that are stored as narrow integers. They stay narrow, and are widened where they are used.

So `convert %weights` is not folded, and nor is what is computed from it, such as a product with scales.
"""

from collections.abc import Callable
from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Node, Value
from tensorweld.ir.patterns import is_static
from tensorweld.ir.types import Array, Kind
from tensorweld.reference.evaluate import evaluate_node

_LARGE: Final = 1024  # Elements.
_GROWTH: Final = 4
_MOST_NODES: Final = 48  # In the formula of a weight.
_FORMULA: Final = (ops.Elementwise, ops.View, ops.Pad, ops.Constant)


def widens(node: Node) -> bool:
    """Whether the node makes a narrow, large constant take more memory."""
    if not isinstance(node.op, ops.Convert):
        return False
    (x,) = node.operands
    is_narrow = x.dtype.is_integer and x.dtype.bits <= 16 and node.op.dtype.bits > 16
    return is_narrow and isinstance(x.op, ops.Constant) and x.type.size >= _LARGE


def _formula(x: Value) -> list[Node] | None:
    """The nodes of a short formula over constants, users first. A shared one is listed for each use."""
    values = [x]
    for value in values:
        if not isinstance(value.op, _FORMULA) or len(values) > _MOST_NODES:
            return None
        values += value.operands
    return [value.node for value in values if value.node]


def is_compressed(x: Value) -> bool:
    return any(map(widens, _formula(x) or ()))


def known(x: Value) -> Array | None:
    """The elements of a short formula over integer constants, unless it is much larger than they are."""
    nodes = _formula(x) or []
    if not all(map(is_static, nodes)):
        return None
    stored = sum(node.op.type.size for node in nodes if isinstance(node.op, ops.Constant))
    for result in (node.results[0] for node in nodes):
        if result.dtype.kind not in Kind.BITS or result.type.size > _GROWTH * stored + _LARGE:
            return None
    arrays: dict[Value, Array] = {}
    for node in dict.fromkeys(reversed(nodes)):
        (arrays[node.results[0]],) = evaluate_node(node, [arrays[operand] for operand in node.operands])
    return arrays.get(x)


def rearranged(
    b: Builder, x: Value, arrange: Callable[[Value], Value], widen: Callable[[ops.Convert, Value], Value]
) -> Value:
    """`arrange(x)`, but done to the narrow constants that `x` is made of. `widen` converts one of those.

    `arrange` only moves elements, and any that it adds do not matter.
    """
    op = x.op
    if op is None or not is_compressed(x) or isinstance(op, ops.Broadcast | ops.Pad):
        return arrange(x)
    if isinstance(op, ops.View):
        return rearranged(b, x.operands[0], lambda source: arrange(b.add(op, source)), widen)
    if isinstance(op, ops.Convert) and x.node and widens(x.node):
        return widen(op, arrange(x.operands[0]))
    return b.add(op, *(rearranged(b, operand, arrange, widen) for operand in x.operands))
