"""Lowers every op of a graph that needs it, for a CPU."""

import math
from collections.abc import Sequence
from functools import partial

from tensorweld.backends.cpu.lowering.convolution import lower_convolution
from tensorweld.backends.cpu.lowering.matmul import DotContext, lower_dot
from tensorweld.backends.cpu.lowering.panels import Machine
from tensorweld.backends.cpu.lowering.scatter import lower_scatter
from tensorweld.backends.cpu.lowering.sparse import Finder, SparseLowering
from tensorweld.backends.cpu.lowering.stencils import donated_arrays, lower_stencil
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Aliases, Graph, Node, Value
from tensorweld.ir.sizes import Size, ceiling, estimate, least, most, smaller
from tensorweld.ir.types import DType
from tensorweld.passes.compressed import is_compressed
from tensorweld.passes.lower import common_rule
from tensorweld.passes.lower.gathers import gather_as_slices
from tensorweld.passes.lower.masks import as_band, constant_masks
from tensorweld.passes.lower.reduce import check_scalar
from tensorweld.passes.lower.windows import padded_along
from tensorweld.passes.rewrite import rewrite
from tensorweld.target import Target

_PART_BYTES = 1 << 20  # The most in one part of a long row, so that it is sorted in the second-level cache.
_MANY_ROWS = 6
_MAX_PARTS = 64  # Finding the parts takes time in the square of their number.


def lower(
    graph: Graph, target: Target, exact: bool = False, may_copy: bool = True, aliases: Aliases = ()
) -> Graph:
    """Takes an optimised graph with no complex numbers. If it `may_copy`, scatters can be privatised."""
    nodes = list(graph.all_nodes())
    fixed = {node.results[0] for node in nodes if isinstance(node.op, ops.Constant)}
    machine = Machine(target, is_cold=sum(x.type.nbytes for x in fixed) > 2 * target.l2_bytes)
    common = common_rule(graph)
    sparse = SparseLowering(Finder(graph), machine, exact)
    last_axis, masks, donated = {}, constant_masks(nodes), donated_arrays(graph, aliases)
    for node in nodes:
        if isinstance(node.op, ops.Loop):
            fixed.update(node.regions[-1].parameters[node.op.varying :])
        elif isinstance(node.op, ops.Transpose) and node.op.axes:
            last_axis[node.operands[0]] = node.op.axes[-1]

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        match node.op:
            case ops.Constant() as op if node.results[0] in masks and (band := as_band(b, op)):
                return [band]
            case ops.Dot() if product := sparse.dot(b, node, operands):
                return [product]
            case ops.Convolution() if product := sparse.convolution(b, node, operands):
                return [product]
            case ops.Gather() as op if joined := gather_as_slices(b, op, operands[0], operands[1]):
                return [joined]
            case ops.Dot() as op:
                (lhs, rhs), (result,) = node.operands, node.results
                left, right = (_viewed(x) in fixed or is_compressed(x) for x in (lhs, rhs))
                context = DotContext((left, right), last_axis.get(result, result.rank - 1))
                return [lower_dot(b, op, operands[0], operands[1], context, machine)]
            case ops.Convolution() as op:
                return [lower_convolution(b, op, operands[0], operands[1], machine, exact)]
            case ops.DynamicUpdateSlice() if whole := lower_stencil(
                b, node, operands, node.results[0] in donated
            ):
                return [whole]
            case ops.Scatter() as op if target.has_system:
                check_scalar(regions[0])
                return lower_scatter(b, op, operands, regions[0], exact, may_copy)
        return common(b, node, operands, regions)

    return rewrite(rewrite(graph, rule), sort_in_parts)


def sort_in_parts(
    b: Builder, node: Node, operands: list[Value], regions: list[Graph]
) -> Sequence[Value] | None:
    """On a CPU, a long row is sorted in parts that fit the cache and can be shared between threads."""
    if not isinstance(node.op, ops.LowestK):
        return None
    (keys,), op = operands, node.op
    length, threshold = keys.shape[op.axis], _PART_BYTES // keys.dtype.itemsize
    if op.axis != keys.rank - 1 or most(length) < threshold:
        return None
    if estimate(length) < 3 * threshold and estimate(math.prod(keys.shape[:-1])) >= _MANY_ROWS:
        return None  # Threads can share the rows.
    usual = max(estimate(length), threshold)
    if op.count != length and 4 * estimate(op.count) <= ceiling(usual, _parts(usual, keys.dtype)):
        return [
            b.add(op, _sorted_runs(op, b, keys, op.count))
        ]  # With one part, the second sort costs little.
    if least(length) >= threshold:
        return [_sorted_in_parts(op, b, keys)]
    is_long = b.add(ops.Compare(ops.Direction.GE), b.full(length, DType.I64), b.full(threshold, DType.I64))
    return [b.branch(is_long, partial(_sorted_in_parts, op), lambda b, keys: b.add(op, keys), keys)]


def _parts(length: int, dtype: DType) -> int:
    """Merging takes as many rounds as for the next power of two, and threads share that many evenly."""
    parts = smaller(_MAX_PARTS, length * dtype.itemsize // _PART_BYTES + 1)
    return parts if isinstance(parts, Size) else 1 << (parts - 1).bit_length()


def _sorted_runs(op: ops.LowestK, b: Builder, keys: Value, count: int | None = None) -> Value:
    """The least `count` keys of each part, or else all of them, one part after another."""
    (*rows, length), parts = keys.shape, _parts(keys.shape[-1], keys.dtype)
    size = ceiling(length, parts)
    fill = b.full(math.inf if keys.dtype.is_float else keys.dtype.limits[1], keys.dtype)
    padded = padded_along(b, keys, fill, op.axis, 0, parts * size - length)
    kept = size if count is None else smaller(count, size)
    runs = b.add(ops.LowestK(op.axis + 1, kept, op.ties), b.reshape(padded, (*rows, parts, size)))
    return b.reshape(b.add(ops.Pin(ops.Placement.MATERIALISE), runs), (*rows, parts * kept))


def _sorted_in_parts(op: ops.LowestK, b: Builder, keys: Value) -> Value:
    runs = _sorted_runs(op, b, keys)
    ordered = b.add(ops.Merge(_parts(keys.shape[-1], keys.dtype), op.ties), runs)
    return b.slice_axis(b.reshape(ordered, runs.shape), op.axis, 0, op.count)


def _viewed(x: Value) -> Value:
    while isinstance(x.op, ops.Reshape | ops.Transpose | ops.Slice):
        x = x.operands[0]
    return x
