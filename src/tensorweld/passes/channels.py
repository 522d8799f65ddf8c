"""Keeps a conv net's values in one layout, with channels last, by moving transposes past the ops between.

    %a = transpose (convolution ...)                 %a = maximum (convolution ...), 0
    %b = maximum %a, 0                       ->      %c = convolution %a, ...
    %c = convolution (transpose %b), ...

Only transposes that put a convolution's or a pool's channels first are moved. Simplifying then cancels them
against those that take them back, and turns the constants and broadcasts that were met on the way.
"""

from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Op, Value
from tensorweld.ir.types import Axes, other_axes, pick
from tensorweld.passes.rewrite import rewrite


def keep_channels_last(graph: Graph) -> Graph:
    moved: set[Value] = set()
    layers = _layer_results(graph)

    def is_turned(x: Value) -> bool:
        return x in moved and x.rank >= 3 and x.op == ops.Transpose(_channels_first(x.rank))

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if isinstance(node.op, ops.Transpose) and node.operands[0] in layers:
            results = node.results if operands[0] is node.operands[0] else b.node(node.op, operands)
            moved.update(results)
            return None if results is node.results else results
        turned = next(filter(is_turned, operands), None)
        if turned is None:
            return None
        back = (0, *range(2, turned.rank), 1)
        op = _turned_op(node.op, back)
        if op is None:
            return None
        results = b.node(op, [b.transpose(x, back) if x.rank else x for x in operands], regions)
        kept = (
            [axis for axis in back if axis not in node.op.axes] if isinstance(node.op, ops.Reduce) else back
        )
        restored = [b.transpose(x, tuple(map(kept.index, sorted(kept)))) for x in results]
        moved.update(restored)
        return restored

    return rewrite(graph, rule)


def _layer_results(graph: Graph) -> set[Value]:
    """Those of convolutions and pools, and what is computed from them element by element."""
    found: set[Value] = set()
    for node in graph.all_nodes():
        follows = isinstance(node.op, ops.Elementwise) and not found.isdisjoint(node.operands)
        if follows or isinstance(node.op, ops.Convolution | ops.ReduceWindow):
            found.update(node.results)
    return found


def _channels_first(rank: int) -> Axes:
    return (0, rank - 1, *other_axes(rank, (0, rank - 1)))


def _turned_op(op: Op, order: Axes) -> Op | None:
    """What does the same to operands that have been transposed by `order`."""
    match op:
        case ops.Elementwise():
            return op
        case ops.Pad(low, high, interior):
            return ops.Pad(pick(low, order), pick(high, order), pick(interior, order))
        case ops.Slice(starts, limits, strides):
            return ops.Slice(pick(starts, order), pick(limits, order), pick(strides, order))
        case ops.Concatenate(axis):
            return ops.Concatenate(order.index(axis))
        case ops.Reduce(axes) | ops.Reverse(axes):
            return type(op)(tuple(sorted(map(order.index, axes))))
    return None
