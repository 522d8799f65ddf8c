"""Questions about values and regions that several stages ask."""

from collections import Counter

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value, mentioned
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, DType


def unviewed(value: Value) -> Value:
    """The value that a chain of views starts from. Any other value is its own."""
    while isinstance(value.op, ops.View):
        value = value.operands[0]
    return value


def splat(value: Value) -> Array | None:
    """The scalar that every element equals, if `value` is a constant of one element or a view of one."""
    op = unviewed(value).op
    return op.array.reshape(()) if isinstance(op, ops.Constant) and op.type.size == 1 else None


def is_static(node: Node) -> bool:
    """Whether no symbolic size is in its op, or in the types of its operands and results."""
    return all(x.type.is_static for x in (*node.operands, *node.results)) and not mentioned(node.op)


def monoid(body: Graph) -> Fn | None:
    """The function of a region that does nothing but apply one of MONOIDS to its two parameters."""
    if len(body.parameters) != 2 or len(body.results) != 1:
        return None
    result = body.results[0]
    op = result.op
    if isinstance(op, ops.Apply) and op.fn in ops.MONOIDS and set(result.operands) == set(body.parameters):
        return op.fn
    return None


def identity(fn: Fn, dtype: DType) -> Array:
    """The scalar that one of MONOIDS leaves every real operand unchanged by, zeros' signs included."""
    if fn is Fn.MULTIPLY:
        return np.array(1, dtype.numpy)
    if not dtype.is_float:
        least, greatest = dtype.limits
        ones = -1 if dtype.is_signed else greatest
        return np.array({Fn.MAXIMUM: least, Fn.MINIMUM: greatest, Fn.AND: ones}.get(fn, 0), dtype.numpy)
    if fn is Fn.ADD:
        return np.array(-0.0, dtype.numpy)
    extreme = np.array(-np.inf if fn is Fn.MAXIMUM else np.inf, dtype.numpy)
    if np.isinf(extreme):
        return extreme
    info = dtype.finfo  # Some 8-bit floats have no infinity.
    return np.array(info.min if fn is Fn.MAXIMUM else info.max, dtype.numpy)


def alike(x: Value, y: Value) -> bool:
    """Whether two values are computed in the same way, as are the masks in `a[a > 0] = b[a > 0]`."""
    pending, seen = [(x, y)], set()
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        is_sized = not (a.type.is_static and b.type.is_static) or isinstance(a.op, ops.SizeValue)
        if is_sized and hash(a.op) != hash(b.op):  # To compare open sizes would record a guard.
            return False
        if not a.node or not b.node or (a.op, a.index, len(a.operands)) != (b.op, b.index, len(b.operands)):
            return False
        if a.node.regions:
            fn = monoid(a.node.regions[0])
            if not isinstance(a.op, ops.Reduce) or fn is None or fn is not monoid(b.node.regions[0]):
                return False
        pending += zip(a.operands, b.operands, strict=True)
    return True


def passed_unchanged(graph: Graph) -> dict[Value, Value]:
    """The value outside that each invariant of a loop or operand of a branch stands for, outermost first.

    A region that several nodes share is left out.
    """
    nodes = [node for node in graph.all_nodes() if isinstance(node.op, ops.Loop | ops.Case)]
    uses = Counter(region for node in nodes for region in node.regions)
    outside: dict[Value, Value] = {}
    for node in nodes:
        fixed = node.operands[node.op.varying if isinstance(node.op, ops.Loop) else 1 :]
        for region in (region for region in node.regions if uses[region] == 1):
            outside.update(zip(reversed(region.parameters), reversed(fixed), strict=False))
    return outside
