"""Finds the loops that are counted, and unrolls the short ones.

    while (i = 0, x) i < n { yield i + 1, f(x, i) }      ->      for i in range(0, n) (x) { yield f(x, i) }
    for i in range(0, 2) (x) { yield f(x, i) }           ->      f(f(x, 0), 1)

A For gives its counter a range, and can be compiled without a test at each step. Unrolled steps fuse, and
what depends on the counter folds.
"""

from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

import numpy as np

from tensorweld.analysis.trip_counts import Induction, find_induction, step_count
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.ops.control import COUNTER_TYPES
from tensorweld.ir.patterns import splat
from tensorweld.ir.types import DType
from tensorweld.passes.dead_code import used_nodes
from tensorweld.passes.rewrite import rewrite

MOST_STEPS: Final = 8
_HEAVIEST_UNROLLED: Final = 512  # The weight of all the copies of one body.
_KERNEL_WEIGHT: Final = 64  # Each copy of an op that does not fuse is another kernel to compile.
_GROWTH: Final = 4  # All unrolling together adds at most this many times the graph's nodes,
_ALLOWANCE: Final = 2048  # and this many more.

_FUSIBLE: Final = (ops.Elementwise, ops.View, ops.Iota, ops.Pad, ops.Concatenate, ops.DynamicSlice)


class _Counting(NamedTuple):
    """The bounds of a For, and the old counter as a function of the new one."""

    start: Value
    stop: Value
    old_counter: Callable[[Builder, Value], Value]


def count_loops(graph: Graph) -> Graph:
    has_while = any(isinstance(node.op, ops.While) for node in graph.all_nodes())
    return rewrite(graph, _as_for) if has_while else graph


def _as_for(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
    if not isinstance(node.op, ops.While):
        return None
    loop = Node(node.op, operands, regions)
    induction = find_induction(loop)
    if induction is None or (counting := _counting(b, loop, induction)) is None:
        return None
    slot, carried, (start, stop, old_counter) = induction.slot, node.op.carried - 1, counting

    body, inner = regions[1], Builder(b.where)
    counter = body.parameters[slot]
    if start is not operands[slot]:  # Otherwise the counter is as it was, and the body need not be copied.
        counter, own = Value(start.type), list(body.parameters)
        own[slot] = old_counter(inner, counter)
        results = inner.inline(body, own)
        body = Graph(body.parameters, tuple(inner.nodes), tuple(results))

    def arranged(values: Sequence[Value], *bounds: Value) -> tuple[Value, ...]:
        others = *values[:slot], *values[slot + 1 :]
        return *others[:carried], *bounds, *others[carried:]

    body = Graph(arranged(body.parameters, counter, Value(stop.type)), body.nodes, arranged(body.results))
    finals = list(b.node(ops.For(carried), arranged(operands, start, stop), [body]))
    finals.insert(slot, old_counter(b, b.apply(Fn.MAXIMUM, start, stop)))
    return finals


def _counting(b: Builder, loop: Node, induction: Induction) -> _Counting | None:
    """None if the old counter might wrap before it ends the loop."""
    first, stride = loop.operands[induction.slot], induction.stride
    dtype, by_ones = first.dtype, (stride, induction.direction) in ((1, Direction.LT), (-1, Direction.GT))
    count = step_count(loop)
    is_plain = stride == 1 and dtype in COUNTER_TYPES
    if by_ones and dtype is not DType.U64 and (is_plain or count is None):
        condition, wide = loop.regions[0], dtype if dtype in COUNTER_TYPES else DType.I64
        prelude = used_nodes(condition.nodes, [induction.limit])
        (limit,) = b.inline(Graph(condition.parameters, prelude, (induction.limit,)), loop.operands)

        def rising(b: Builder, x: Value) -> Value:
            return x if stride > 0 else b.apply(Fn.NOT, x)  # Unlike -x, this never wraps.

        start, stop = (rising(b, b.convert(x, wide)) for x in (first, limit))
        return _Counting(start, stop, lambda b, k: b.convert(rising(b, k), dtype))
    if count is None or count > DType.I64.limits[1]:
        return None
    origin, wrapped_stride = splat(first), np.array(stride % (1 << 64), np.uint64).astype(dtype.numpy)
    assert origin is not None

    def scaled(b: Builder, k: Value) -> Value:
        moved = b.apply(Fn.MULTIPLY, b.convert(k, dtype), b.full(wrapped_stride, dtype))
        return b.apply(Fn.ADD, moved, b.full(origin, dtype))

    wide = DType.I32 if count <= DType.I32.limits[1] else DType.I64
    return _Counting(b.full(0, wide), b.full(count, wide), scaled)


def unroll_loops(graph: Graph) -> Graph:
    budget = _ALLOWANCE + _GROWTH * sum(len(part.nodes) for part in graph.walk())

    def unroll(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        nonlocal budget
        steps = step_count(node) if isinstance(node.op, ops.For) else None
        if steps is None or steps > MOST_STEPS:
            return None
        body, carried = regions[0], len(node.results)
        if steps > 1:
            growth = (steps - 1) * sum(len(part.nodes) for part in body.walk())
            if steps * _weight(body) > _HEAVIEST_UNROLLED or growth > budget:
                return None
            budget -= growth
        values, (start, *fixed) = operands[:carried], operands[carried:]
        for taken in range(steps):
            values = b.inline(body, [*values, b.apply(Fn.ADD, start, b.full(taken, start.dtype)), *fixed])
        return values

    return rewrite(graph, unroll)


def _weight(body: Graph) -> int:
    return sum(map(_node_weight, body.all_nodes()))


def _node_weight(node: Node) -> int:
    if isinstance(node.op, ops.Loop):
        return _HEAVIEST_UNROLLED
    if isinstance(node.op, ops.Constant | ops.Broadcast):
        return 0
    return 1 if isinstance(node.op, (*_FUSIBLE, ops.Assert)) else _KERNEL_WEIGHT
