"""Lowers reductions to short, plain ones, and reads the scalar regions that ops combine elements with."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops, sizes
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.patterns import identity, splat
from tensorweld.ir.types import Axes, pick
from tensorweld.reference.evaluate import evaluate

# The most elements that one pass folds into a result. Along the last axis, lanes share them out.
_ALONG_ROWS = 16384
_ALONG_COLUMNS = 512
# With one result, only blocks can be shared out, and a tensor that threads wrote should be read by them too.
_TO_ONE_RESULT = 4096

_LOGIC = ops.Select(), ops.Apply(Fn.AND), ops.Apply(Fn.OR), ops.Apply(Fn.NOT)


def reduce_monoid(b: Builder, fn: Fn, x: Value, initial: Value, axes: Axes) -> Value:
    """Long reductions become two short ones, which is both more accurate and parallel.

    sum(x[20000, 100], axis 0)  ->  sum(sum(reshape(x)[40, 500, 100], axis 1), axis 0)
    """
    wide = x.dtype.accumulator
    return b.convert(
        _in_blocks(b, fn, b.convert(x, wide), b.convert(initial, wide), tuple(sorted(axes))), x.dtype
    )


def _in_blocks(b: Builder, fn: Fn, x: Value, initial: Value, axes: Axes) -> Value:
    last = max((axis for axis, size in enumerate(x.shape) if size != 1), default=0)
    limit = _ALONG_ROWS if last in axes else _ALONG_COLUMNS
    typical = x.type.typical  # A kernel takes any other length in blocks too, but on one thread.
    count = math.prod(pick(typical.shape, axes))
    if count == typical.size and count <= 2 * _ALONG_ROWS:
        limit = _TO_ONE_RESULT
    if count <= 2 * limit:
        return b.reduce(fn, x, initial, axes)
    # Cut the innermost axis at which the count passes the limit.
    cut = max(k for k in range(len(axes)) if math.prod(pick(typical.shape, axes[k:])) > limit)
    axis, size = axes[cut], x.shape[axes[cut]]
    most = limit // math.prod(pick(typical.shape, axes[cut + 1 :]))
    block = next((n for n in range(most, most // 4, -1) if sizes.multiple_of(size) % n == 0), most)
    if size % block:
        whole_blocks = b.slice_axis(x, axis, 0, size - size % block)
        rest = _in_blocks(b, fn, b.slice_axis(x, axis, size - size % block, size), initial, axes)
        return b.apply(
            fn, _cut(b, fn, whole_blocks, b.constant(identity(fn, x.dtype)), axes, cut, block), rest
        )
    return _cut(b, fn, x, initial, axes, cut, block)


def _cut(b: Builder, fn: Fn, x: Value, initial: Value, axes: Axes, cut: int, block: int) -> Value:
    axis = axes[cut]
    blocks = b.reshape(x, (*x.shape[:axis], x.shape[axis] // block, block, *x.shape[axis + 1 :]))
    partial = b.reduce(fn, blocks, b.constant(identity(fn, x.dtype)), tuple(a + 1 for a in axes[cut:]))
    return _in_blocks(b, fn, partial, initial, axes[: cut + 1])


def lower_argmax(
    b: Builder, axes: tuple[int, ...], operands: Sequence[Value], body: Graph, value_is_used: bool
) -> Sequence[Value] | None:
    """An argmax or argmin becomes two plain reductions, which may be vectorised, split and shared out.

    reduce(x, iota) { the greater, or the earlier }  ->  m = max(x);  min(where(x == m or x != x, iota, n))
    """
    if len(operands) != 4 or len(axes) != 1:
        return None
    x, positions, initial, initial_position = operands
    counts = positions.op == ops.Iota(positions.type, axes[0]) and positions.dtype.is_integer
    if not counts or positions.dtype.limits[1] < sizes.most(x.shape[axes[0]]) or splat(initial_position) != 0:
        return None
    if x.dtype.bits < 8 or (x.dtype.is_float and (value_is_used or x.dtype.bits == 8)):
        return None  # Which of two tied zeros the body keeps is not known.
    fn = next((fn for fn in (Fn.MAXIMUM, Fn.MINIMUM) if splat(initial) == identity(fn, x.dtype)), None)
    if fn is None or not _keeps_first_extreme(body, fn):
        return None
    extreme = reduce_monoid(b, fn, x, initial, axes)
    spread = b.broadcast(extreme, x.shape, tuple(axis for axis in range(x.rank) if axis != axes[0]))
    found = b.add(ops.Compare(Direction.EQ), x, spread)
    if x.dtype.is_float:
        found = b.apply(Fn.OR, found, b.add(ops.Compare(Direction.NE), x, x))
    never = b.constant(identity(Fn.MINIMUM, positions.dtype))
    candidates = b.add(ops.Select(), found, positions, b.broadcast(never, x.shape, ()))
    first = reduce_monoid(b, Fn.MINIMUM, candidates, never, axes)
    if not sizes.least(length := x.shape[axes[0]]):  # Of no elements, it is the initial position.
        first = b.apply(Fn.MINIMUM, first, b.full(length, first.dtype, first.shape))
    return extreme, first


def _keeps_first_extreme(body: Graph, fn: Fn) -> bool:
    """A body that only compares like with like and selects sees only order, so a few cases prove it."""
    values, positions = body.parameters[::2], body.parameters[1::2]
    for node in body.nodes:
        if isinstance(node.op, ops.Compare):
            if node.op.total or not any(set(node.operands) <= set(like) for like in (values, positions)):
                return False
        elif node.op not in _LOGIC:
            return False
    samples = [10, 11, np.nan] if values[0].dtype.is_float else [10, 11]
    for old, new, later in itertools.product(samples, samples, (0, 1)):
        numbers = zip((old, 0, new, later), body.parameters, strict=True)
        kept = evaluate(body, [np.array(number, x.dtype.numpy) for number, x in numbers])
        wins = old == old and (new != new or (new > old if fn is Fn.MAXIMUM else new < old))
        if not np.array_equal([float(k) for k in kept], (new, later) if wins else (old, 0), equal_nan=True):
            return False
    return True


def check_scalar(region: Graph) -> None:
    for node in region.nodes:
        simple = isinstance(node.op, ops.Elementwise | ops.Constant | ops.Reshape | ops.Broadcast)
        if not simple or node.results[0].type.size != 1:
            raise UnsupportedError(
                f"the body of a reduction, scatter or sort uses {type(node.op).__name__}",
                where=node.where,
                fix='write it with elementwise ops on scalars, or pass backend="reference"',
            )


def over_tensors(b: Builder, region: Graph, arguments: Sequence[Value]) -> dict[Value, Value]:
    """Each value of the region, computed for whole tensors of one shape at once."""
    values = dict(zip(region.parameters, arguments, strict=True))
    for node in region.nodes:
        operands = [values[x] for x in node.operands]
        if isinstance(node.op, ops.Constant):
            result = b.broadcast(b.reshape(b.add(node.op), ()), arguments[0].shape, ())
        else:
            result = b.add(node.op, *operands) if isinstance(node.op, ops.Elementwise) else operands[0]
        values[node.results[0]] = result
    return values
