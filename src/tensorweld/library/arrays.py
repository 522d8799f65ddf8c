"""What array libraries have in common: broadcasting, products, ordering and padding, as NumPy means them.

Operands already have one element type, and axes are not negative.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import identity
from tensorweld.ir.types import Array, Axes, DType, Shape, TensorType
from tensorweld.library import tensor as t
from tensorweld.library.indexing import take
from tensorweld.library.tensor import Tensor

Border: TypeAlias = Literal["edge", "reflect", "symmetric", "wrap"]


def constant(b: Builder, array: Array) -> Tensor:
    return Tensor(b, b.constant(array))


def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(
            f"the shapes {' and '.join(map(str, shapes))} cannot be broadcast together"
        ) from None


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    if x.rank > len(shape):
        raise ShapeError(f"cannot broadcast the shape {x.shape} to {shape}")
    return x.broadcast(shape, tuple(range(len(shape) - x.rank, len(shape))))


def broadcast_together(*operands: Tensor) -> list[Tensor]:
    shape = broadcast_shapes(*(x.shape for x in operands))
    return [broadcast_to(x, shape) for x in operands]


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return x.transpose(tuple(order))


def with_kept_axes(reduced: Tensor, shape: Shape, axes: Axes) -> Tensor:
    """What reducing `shape` along `axes` gave, with those axes back as ones."""
    return reduced.reshape(tuple(1 if axis in axes else size for axis, size in enumerate(shape)))


def dot(x: Tensor, y: Tensor, op: ops.Dot) -> Tensor:
    return x.wrap(x.b.add(op, x.value, y.value))


def matmul(x: Tensor, y: Tensor) -> Tensor:
    """Leading axes are broadcast, and a vector is a row on the left or a column on the right."""
    if not x.rank or not y.rank or x.shape[-1] != y.shape[max(0, y.rank - 2)]:
        transposed = x.rank and y.rank > 1 and x.shape[-1] == y.shape[-1]
        fix = "if the right operand is stored transposed, transpose it" if transposed else ""
        raise ShapeError(f"cannot multiply {x.value.type} by {y.value.type}", fix=fix)
    if y.rank <= 2 or x.rank == 1:
        return dot(x, y, ops.Dot((x.rank - 1,), (max(0, y.rank - 2),)))
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    x, y = (broadcast_to(each, batch + each.shape[-2:]) for each in (x, y))
    leading = tuple(range(len(batch)))
    return dot(x, y, ops.Dot((len(batch) + 1,), (len(batch),), leading, leading))


def cumulative(fn: Fn, x: Tensor, axis: int) -> Tensor:
    """The running `fn`, one of MONOIDS, of the elements up to and including each one."""
    if 0 in x.shape:
        return x
    ones, zeros, length = (1,) * x.rank, (0,) * x.rank, x.shape[axis]
    sliding = ops.Sliding(ones, (*zeros[:axis], length - 1, *zeros[axis + 1 :]), zeros, ones, ones)
    start = x.b.full(int(fn is Fn.MULTIPLY) if x.dtype.is_complex else identity(fn, x.dtype), x.dtype)
    body = x.b.region([start.type] * 2, lambda b, left, right: [b.apply(fn, left, right)])
    op = ops.ReduceWindow((*ones[:axis], length, *ones[axis + 1 :]), sliding)
    return x.wrap(x.b.node(op, [x.value, start], [body])[0])


def arg_extreme(fn: Fn, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """The i64 position of the first, or last, real MAXIMUM or MINIMUM along an axis. NaN beats all."""
    if not x.shape[axis]:
        raise ShapeError("an empty axis has no greatest or least element")
    kept = tuple(each for each in range(x.rank) if each != axis)
    hit = x == x.reduce(fn, (axis,)).broadcast(x.shape, kept)
    if x.dtype.is_float:
        hit |= t.is_nan(x)
    positions = t.iota(x.b, DType.I32 if x.shape[axis] < 1 << 31 else DType.I64, x.shape, axis)
    chosen = t.where(hit, positions, 0 if last else x.shape[axis] - 1)
    return chosen.reduce(Fn.MAXIMUM if last else Fn.MINIMUM, (axis,)).astype(DType.I64)


def sort(keys: Tensor, axis: int, *others: Tensor, descending: bool = False) -> list[Tensor]:
    """A stable sort of real keys, with the others in step. NaN is the greatest, and the zeros are equal."""

    def canonical(x: Tensor) -> Tensor:
        return t.where(t.is_nan(x), np.nan, t.where(x == 0, 0.0, x)) if x.dtype.is_float else x

    b = Builder(keys.b.where)
    pairs = [Tensor(b, b.parameter(TensorType(x.dtype))) for x in (keys, *others) for _ in range(2)]
    compare = ops.Compare(ops.Direction.GT if descending else ops.Direction.LT, total=keys.dtype.is_float)
    before = b.add(compare, canonical(pairs[0]).value, canonical(pairs[1]).value)
    results = keys.b.node(ops.Sort(axis), [x.value for x in (keys, *others)], [b.finish([before])])
    return [keys.wrap(x) for x in results]


def sort_with_positions(keys: Tensor, axis: int, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The sorted keys, and the i64 position that each came from."""
    positions = t.iota(keys.b, DType.I32 if keys.shape[axis] < 1 << 31 else DType.I64, keys.shape, axis)
    ordered, positions = sort(keys, axis, positions, descending=descending)
    return ordered, positions.astype(DType.I64)


def pad(x: Tensor, lows: Sequence[int], highs: Sequence[int], fill: Tensor) -> Tensor:
    """With a scalar. Negative widths crop."""
    if not any(lows) and not any(highs):
        return x
    return x.wrap(x.b.add(ops.Pad(tuple(lows), tuple(highs), (0,) * x.rank), x.value, fill.value))


def extend(x: Tensor, axis: int, low: int, high: int, border: Border) -> Tensor:
    """Pads one axis with its own elements, as `np.pad` does in the mode `border`."""
    if not low and not high:
        return x
    if not x.shape[axis]:
        raise ShapeError(f"an empty axis has no elements for {border} padding")
    sources = np.pad(np.arange(x.shape[axis]), (low, high), border)
    pieces = [part for part in np.split(sources, [low, low + x.shape[axis]]) if part.size]
    if any(np.unique(np.diff(part)).size > 1 for part in pieces):
        return take(x, constant(x.b, sources), axis)
    return t.concatenate([_run(x, axis, int(part[0]), int(part[-1]), part.size) for part in pieces], axis)


def _run(x: Tensor, axis: int, first: int, last: int, length: int) -> Tensor:
    """The elements from `first` to `last`, in either direction, or one of them repeated."""
    part = x.slice(axis, min(first, last), max(first, last) + 1)
    if first == last:
        return part.broadcast((*x.shape[:axis], length, *x.shape[axis + 1 :]), tuple(range(x.rank)))
    return part.reverse(axis) if first > last else part
