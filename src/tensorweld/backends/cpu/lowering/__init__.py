"""Lowers every op of a graph that needs it, for a CPU."""

import math
from collections.abc import Sequence

from tensorweld.backends.cpu.lowering.convolution import lower_convolution
from tensorweld.backends.cpu.lowering.matmul import DotContext, lower_dot
from tensorweld.backends.cpu.lowering.panels import Machine
from tensorweld.backends.cpu.lowering.sparse import Finder, SparseLowering
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.passes.compressed import is_compressed
from tensorweld.passes.lower import common_rule
from tensorweld.passes.lower.windows import padded_along
from tensorweld.passes.rewrite import rewrite
from tensorweld.target import Target

_PART_BYTES = 512 << 10  # Of a long row. A part is sorted within the second-level cache.
_MIN_PARTS = 6  # Each key is sorted twice, so fewer do not pay.
_MAX_PARTS = 64  # Finding the parts takes time in the square of their number.


def lower(graph: Graph, target: Target, exact: bool = False) -> Graph:
    """Takes an optimised graph with no complex numbers in it."""
    nodes = list(graph.all_nodes())
    fixed = {node.results[0] for node in nodes if isinstance(node.op, ops.Constant)}
    machine = Machine(target, is_cold=sum(x.type.nbytes for x in fixed) > 2 * target.l2_bytes)
    common = common_rule(graph)
    sparse = SparseLowering(Finder(graph), machine, exact)
    last_axis = {}
    for node in nodes:
        if isinstance(node.op, ops.Loop):
            fixed.update(node.regions[-1].parameters[node.op.varying :])
        elif isinstance(node.op, ops.Transpose) and node.op.axes:
            last_axis[node.operands[0]] = node.op.axes[-1]

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        match node.op:
            case ops.Dot() if product := sparse.dot(b, node, operands):
                return [product]
            case ops.Convolution() if product := sparse.convolution(b, node, operands):
                return [product]
            case ops.Dot() as op:
                (lhs, rhs), (result,) = node.operands, node.results
                left, right = (_viewed(x) in fixed or is_compressed(x) for x in (lhs, rhs))
                context = DotContext((left, right), last_axis.get(result, result.rank - 1))
                return [lower_dot(b, op, operands[0], operands[1], context, machine)]
            case ops.Convolution() as op:
                return [lower_convolution(b, op, operands[0], operands[1], machine, exact)]
        return common(b, node, operands, regions)

    return rewrite(rewrite(graph, rule), sort_in_parts)


def sort_in_parts(
    b: Builder, node: Node, operands: list[Value], regions: list[Graph]
) -> Sequence[Value] | None:
    """On a CPU, a long row is sorted in parts that fit the cache and can be shared between threads."""
    if not isinstance(node.op, ops.LowestK):
        return None
    (keys,), axis, count, ties = operands, node.op.axis, node.op.count, node.op.ties
    length = keys.shape[axis]
    parts = min(_MAX_PARTS, -(-length * keys.dtype.itemsize // _PART_BYTES))
    if parts < _MIN_PARTS or axis != keys.rank - 1:
        return None
    size, rows = -(-length // parts), keys.shape[:-1]
    fill = b.full(math.inf if keys.dtype.is_float else keys.dtype.limits[1], keys.dtype)
    padded = padded_along(b, keys, fill, axis, 0, parts * size - length)
    kept = count if 4 * count <= size else size
    runs = b.add(ops.LowestK(axis + 1, kept, ties), b.reshape(padded, (*rows, parts, size)))
    runs = b.reshape(b.add(ops.Pin(ops.Placement.MATERIALISE), runs), (*rows, parts * kept))
    if kept < size:
        return [b.add(ops.LowestK(axis, count, ties), runs)]
    ordered = b.add(ops.LowestK(axis + 1, size, ties), b.add(ops.Partition(parts, ties), runs))
    return [b.slice_axis(b.reshape(ordered, runs.shape), axis, 0, count)]


def _viewed(x: Value) -> Value:
    while isinstance(x.op, ops.Reshape | ops.Transpose | ops.Slice):
        x = x.operands[0]
    return x
