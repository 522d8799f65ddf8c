"""Lowers every op of a graph that needs it, for a GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorweld.backends.gpu.lowering.sorting import Sorter, scatter_in_runs
from tensorweld.backends.gpu.lowering.strips import compute_in_strips
from tensorweld.backends.gpu.target import Gpu
from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import identity, unviewed
from tensorweld.ir.types import DType, other_axes, pick
from tensorweld.library.bits import reduce_precision
from tensorweld.passes.lower import common_rule
from tensorweld.passes.lower.products import Unfolded, convolve, summed_dot, working_dtype
from tensorweld.passes.lower.reduce import reduce_monoid
from tensorweld.passes.lower.windows import padded_along, windows_view
from tensorweld.passes.rewrite import rewrite

# Dots and convolutions become a GpuMatmul, or a plain sum of products where tiles would not pay.

_NARROW = {DType.F32: (DType.F16, DType.BF16), DType.I32: (DType.I8,)}  # By the type of their sums.
_THIN = 4  # Rows, columns or depth.
_FEW_OUTPUTS = 64  # In one matrix of a batch.
_OUTPUTS_OF_A_BLOCK = 32 * 32
_SHALLOW, _DEEP = 256, 8192  # The depth is not split below the first, and always is beyond the second.


@dataclass(frozen=True, slots=True)
class Products:
    gpu: Gpu
    tf32: bool

    def dot(self, b: Builder, op: ops.Dot, lhs: Value, rhs: Value) -> Value:
        rows = other_axes(lhs.rank, op.lhs_batch, op.lhs_contract)
        columns = other_axes(rhs.rank, op.rhs_batch, op.rhs_contract)
        sizes = pick(lhs.shape, rows), pick(rhs.shape, columns), pick(lhs.shape, op.lhs_contract)
        if _is_thin(*map(math.prod, sizes)):
            return summed_dot(b, op, lhs, rhs)
        left, right = _factors(b, lhs, rhs)
        left = b.transpose(left, op.lhs_batch + rows + op.lhs_contract)
        right = b.transpose(right, op.rhs_batch + op.rhs_contract + columns)
        return b.convert(self._product(b, left, right, len(op.lhs_batch), len(op.lhs_contract)), lhs.dtype)

    def convolution(self, b: Builder, op: ops.Convolution, x: Value, kernel: Value) -> Value:
        return b.convert(convolve(b, op, *_factors(b, x, kernel), self._of_windows), x.dtype)

    def _of_windows(self, b: Builder, unfolded: Unfolded) -> Value:
        rows, depth = unfolded.rows, unfolded.depth
        row_count, depth_count = (math.prod(size for size, _, _ in parts) for parts in (rows, depth))
        if _is_thin(row_count, unfolded.outputs, depth_count):
            return unfolded.summed(b)
        windows = b.add(windows_view([unfolded.group, *rows, *depth]), unfolded.x)
        result = self._product(b, windows, unfolded.weights(b), 1, len(depth))
        return b.transpose(result, (*range(1, len(rows) + 1), 0, len(rows) + 1))

    def _product(self, b: Builder, lhs: Value, rhs: Value, batch_rank: int, depth_rank: int) -> Value:
        """A deep product is the sum of shallower ones, which is more accurate and gives more blocks work."""
        dtype, first = working_dtype(lhs.dtype), lhs.rank - depth_rank
        depth, columns = math.prod(lhs.shape[first:]), math.prod(rhs.shape[batch_rank + depth_rank :])
        if tf32 := self.tf32 and lhs.dtype is DType.F32 and self.gpu.has_tensor_cores:
            lhs, rhs = (reduce_precision(b, x, 8, 10) for x in (lhs, rhs))  # The cores would truncate.
        blocks = -(-math.prod(lhs.shape[:first]) * columns // _OUTPUTS_OF_A_BLOCK)
        wanted = max(-(-depth // _DEEP), min(self.gpu.processors // blocks, depth // _SHALLOW))
        if wanted <= 1:
            return b.add(ops.GpuMatmul(batch_rank, depth_rank, dtype, tf32), lhs, rhs)
        axis = max(range(depth_rank), key=lambda k: min(lhs.shape[first + k], wanted))
        left, right = _split(b, lhs, first + axis, wanted), _split(b, rhs, batch_rank + axis, wanted)
        if depth // left.shape[0] > 2 * _DEEP:
            parts = self._product(b, left, right, batch_rank + 1, depth_rank)
        else:
            parts = b.add(ops.GpuMatmul(batch_rank + 1, depth_rank, dtype, tf32), left, right)
        parts = b.add(ops.Pin(ops.Placement.MATERIALISE), parts)
        return reduce_monoid(b, Fn.ADD, parts, b.full(0, dtype), (0,))


def _is_thin(rows: int, columns: int, depth: int) -> bool:
    return min(rows, columns, depth) <= _THIN or rows * columns <= _FEW_OUTPUTS


def _split(b: Builder, x: Value, axis: int, wanted: int) -> Value:
    """Cuts an axis into about `wanted` parts, counted along a new first axis. Zeros fill the last."""
    size = x.shape[axis]
    length = -(-size // wanted)
    length += -length % 32 if length > 32 else 0
    count = -(-size // length)
    x = padded_along(b, x, b.full(0, x.dtype), axis, 0, count * length - size)
    kept = [(length if k == axis else whole, k, 1) for k, whole in enumerate(x.shape)]
    return b.add(windows_view([(count, axis, length), *kept]), x)


def _factors(b: Builder, lhs: Value, rhs: Value) -> tuple[Value, Value]:
    """In a type of the tensor cores, if both are or were in it. Otherwise in the working type."""
    narrow = _narrow_source(lhs)
    dtype = narrow if narrow and narrow is _narrow_source(rhs) else working_dtype(lhs.dtype)
    return b.convert(lhs, dtype), b.convert(rhs, dtype)


def _narrow_source(x: Value) -> DType | None:
    working, x = working_dtype(x.dtype), unviewed(x)
    source = x.operands[0] if x.op == ops.Convert(working) else x
    return source.dtype if source.dtype in _NARROW.get(working, ()) else None


# A long scan becomes scans of its blocks, and a scan of their totals that says where each starts from.

# The length of a block, along the last axis and along another.
_ALONG_ROWS = 2048
_ALONG_COLUMNS = 64


def scan_in_blocks(b: Builder, fn: Fn, x: Value, axis: int) -> Value:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    block = _ALONG_COLUMNS if any(size > 1 for size in after) else _ALONG_ROWS
    if length <= 4 * block:
        return b.add(ops.Cumulative(fn, axis), x)
    count, neutral = -(-length // block), b.constant(identity(fn, x.dtype))
    blocks = b.reshape(
        padded_along(b, x, neutral, axis, 0, count * block - length), (*before, count, block, *after)
    )
    runs = b.add(ops.Cumulative(fn, axis + 1), blocks)
    totals = b.reshape(b.slice_axis(runs, axis + 1, block - 1, block), (*before, count, *after))
    starts = padded_along(b, scan_in_blocks(b, fn, totals, axis), neutral, axis, 1, -1)
    spread = b.broadcast(starts, runs.shape, tuple(k for k in range(runs.rank) if k != axis + 1))
    whole = b.reshape(b.apply(fn, spread, runs), (*before, count * block, *after))
    return b.slice_axis(whole, axis, 0, length)


def lower(graph: Graph, gpu: Gpu, tf32: bool = False) -> Graph:
    """Takes an optimised graph with no complex numbers in it."""
    _check_types(graph, gpu)
    graph = compute_in_strips(graph, gpu)
    common, products, sorter = common_rule(graph), Products(gpu, tf32), Sorter(gpu)

    def first(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if (lowered := common(b, node, operands, regions)) is not None:
            return lowered
        match node.op:
            case ops.Dot() as op:
                return [products.dot(b, op, *operands)]
            case ops.Convolution() as op:
                return [products.convolution(b, op, *operands)]
            case ops.Scatter(axes):
                return scatter_in_runs(b, axes, operands, regions[0])
        return None

    def second(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        match node.op:
            case ops.Cumulative(fn, axis):
                return [scan_in_blocks(b, fn, operands[0], axis)]
            case ops.LowestK() as op:
                return [sorter.least(b, op, operands[0])]
            case ops.Sort(axis):
                return sorter.stably(b, axis, operands, regions[0])
        return None

    return rewrite(rewrite(graph, first), second)


def _check_types(graph: Graph, gpu: Gpu) -> None:
    for node in () if gpu.has_doubles else graph.all_nodes():
        if any(x.dtype is DType.F64 for x in node.operands + node.results):
            raise UnsupportedError(
                "this device cannot compute with 64-bit floats",
                where=node.where,
                fix='use float32 and complex64, or backend="cpu"',
            )
