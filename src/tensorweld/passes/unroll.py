"""Unrolls short counted loops, so that their steps fuse and what depends on the counter folds.

while (i = 0, x) i < 2 { yield i + 1, f(x, i) }      ->      f(f(x, 0), 1)
"""

from collections.abc import Sequence
from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import Array
from tensorweld.passes.rewrite import rewrite, splat_constant
from tensorweld.reference.evaluate import evaluate_node

MOST_STEPS: Final = 8
_HEAVIEST_UNROLLED: Final = 512  # The weight of all the copies of one body.
_KERNEL_WEIGHT: Final = 64  # Each copy of an op that does not fuse is another kernel to compile.
_GROWTH: Final = 4  # All unrolling together adds at most this many times the graph's nodes,
_ALLOWANCE: Final = 2048  # and this many more.

_FUSIBLE: Final = (
    ops.Elementwise,
    ops.View,
    ops.Iota,
    ops.Pad,
    ops.Concatenate,
    ops.DynamicSlice,
)


def unroll_loops(graph: Graph) -> Graph:
    budget = _ALLOWANCE + _GROWTH * sum(len(part.nodes) for part in graph.walk())

    def unroll(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        nonlocal budget
        if not isinstance(node.op, ops.While) or (steps := _step_count(operands, *regions)) is None:
            return None
        body, carried = regions[1], node.op.carried
        if steps > 1:
            growth = (steps - 1) * sum(len(part.nodes) for part in body.walk())
            if steps * _weight(body) > _HEAVIEST_UNROLLED or growth > budget:
                return None
            budget -= growth
        values = operands[:carried]
        for _ in range(steps):
            values = b.inline(body, values + operands[carried:])
        return values

    return rewrite(graph, unroll)


def _weight(body: Graph) -> int:
    return sum(map(_node_weight, body.all_nodes()))


def _node_weight(node: Node) -> int:
    if isinstance(node.op, ops.While):
        return _HEAVIEST_UNROLLED
    if isinstance(node.op, ops.Constant | ops.Broadcast):
        return 0
    return 1 if isinstance(node.op, _FUSIBLE) else _KERNEL_WEIGHT


def _step_count(operands: Sequence[Value], condition: Graph, body: Graph) -> int | None:
    """Runs the counter alone, for a loop that tests and steps one integer with constants."""
    test = condition.results[0]
    slots = [slot for slot, x in enumerate(condition.parameters[: len(body.results)]) if x in test.operands]
    if len(slots) != 1:
        return None
    (slot,) = slots
    start = splat_constant(operands[slot])
    if start is None or not start.type.dtype.is_integer:
        return None
    counter: Array | None = start.array
    for steps in range(MOST_STEPS + 1):
        if counter is None or (goes_on := _value_at(test, condition.parameters[slot], counter)) is None:
            return None
        if not goes_on:
            return steps
        counter = _value_at(body.results[slot], body.parameters[slot], counter)
    return None


def _value_at(value: Value, counter: Value, count: Array) -> Array | None:
    """The value at this count, if it is one elementwise op on the counter and constants."""
    if value.node is None or not isinstance(value.op, ops.Apply | ops.Compare) or value.shape:
        return None
    arrays = []
    for operand in value.operands:
        constant = splat_constant(operand)
        if constant is None and operand is not counter:
            return None
        arrays.append(constant.array if constant else count)
    return evaluate_node(value.node, arrays)[0]
