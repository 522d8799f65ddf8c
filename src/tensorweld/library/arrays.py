"""What array libraries have in common: broadcasting, products, ordering, padding and indexing, as in NumPy.

Operands already have one element type, and axes are not negative. Sizes may be symbolic.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import identity
from tensorweld.ir.sizes import MOST, Role, Size, most, same, smaller, surely_le, symbols_in
from tensorweld.ir.types import Array, Axes, DType, Shape, TensorType, other_axes
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor

Border: TypeAlias = Literal["edge", "reflect", "symmetric", "wrap"]


def constant(b: Builder, array: Array) -> Tensor:
    return Tensor(b, b.constant(array))


def wide(x: Tensor) -> Tensor:
    """Narrow floats are worked on in f32, so that a composite op rounds only once."""
    return x.astype(x.dtype.accumulator)


def flat(x: Tensor) -> Tensor:
    return x.reshape((x.value.type.size,))


def with_rank(x: Tensor, rank: int) -> Tensor:
    """With leading axes of size 1, if it has fewer."""
    return x.reshape((1,) * (rank - x.rank) + x.shape)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def is_empty(shape: Shape) -> bool:
    """Whether it has no elements, whatever the sizes at run time."""
    return any(same(size, 0) for size in shape)


def is_local(size: int) -> bool:
    """Whether it changes inside a loop or a branch, so that no guard can be about it."""
    return any(symbol.role is Role.LOCAL for symbol in symbols_in(size))


def longest(size: int) -> int:
    """An int that a tensor's dimension never exceeds."""
    return min(most(size), MOST) if isinstance(size, Size) else size


def index_dtype(size: int) -> DType:
    """For the positions along a dimension: i32, which is quicker, if that holds them."""
    return DType.I32 if longest(size) < 1 << 31 else DType.I64


def counting(b: Builder, shape: Shape, axis: int = 0) -> Tensor:
    """Each element's position along the axis."""
    return t.iota(b, index_dtype(shape[axis]), shape, axis)


def clip(x: Tensor, least: t.Operand, most: t.Operand) -> Tensor:
    return t.minimum(t.maximum(x, least), most)


def broadcast_size(x: int, y: int) -> int | None:
    """None if they do not fit. Two symbols are asked whether they are equal before either is taken for 1."""
    if same(x, 1) or same(y, 1):
        return y if same(x, 1) else x
    if x == y:
        return y if isinstance(x, Size) and not isinstance(y, Size) else x
    return y if x == 1 else x if y == 1 else None


def broadcast_shapes(*shapes: Shape) -> Shape:
    whole = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(whole) - len(shape)):
            if (common := broadcast_size(whole[axis], size)) is None:
                raise ShapeError(f"the shapes {' and '.join(map(str, shapes))} cannot be broadcast together")
            whole[axis] = common
    return tuple(whole)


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


def spread(reduced: Tensor, like: Tensor, axes: Axes) -> Tensor:
    """What reducing `like` along `axes` gave, repeated to its shape."""
    return reduced.broadcast(like.shape, other_axes(like.rank, axes))


def repeat(x: Tensor, axis: int, count: int) -> Tensor:
    """Each element `count` times in a row."""
    if same(count, 1):
        return x
    shape = (*x.shape[: axis + 1], count, *x.shape[axis + 1 :])
    copies = x.broadcast(shape, other_axes(x.rank + 1, (axis + 1,)))
    return copies.reshape(resized(x.shape, axis, x.shape[axis] * count))


def tile(x: Tensor, counts: Sequence[int]) -> Tensor:
    """The whole tensor over and over, with a count for each axis."""
    for axis, count in enumerate(counts):
        if not same(count, 1):
            shape = (*x.shape[:axis], count, *x.shape[axis:])
            copies = x.broadcast(shape, other_axes(x.rank + 1, (axis,)))
            x = copies.reshape(resized(x.shape, axis, x.shape[axis] * count))
    return x


def is_elementwise(region: Graph) -> bool:
    """Whether a region of scalars can be given to `map_elements`."""
    kinds = ops.Elementwise, ops.Constant, ops.Call
    return all(isinstance(x.op, kinds) and not any(y.shape for y in x.results) for x in region.all_nodes())


def map_elements(b: Builder, region: Graph, operands: Sequence[Value], shape: Shape) -> list[Value]:
    """Applies each op of a region of scalars to whole tensors."""
    values = dict(zip(region.parameters, operands, strict=True))
    for node in region.nodes:
        inputs = [values[operand] for operand in node.operands]
        if isinstance(node.op, ops.Call):
            results = map_elements(b, node.regions[0], inputs, shape)
        else:
            result = b.add(node.op, *inputs)
            results = [result if inputs else b.broadcast(result, shape, ())]
        values.update(zip(node.results, results, strict=True))
    return [values[result] for result in region.results]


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


def powers(x: Tensor, order: float) -> Tensor:
    """The terms of a p-norm. `root` gives the norm from their sum."""
    return abs(x) if order == 1 else x * x if order == 2 else abs(x) ** order


def root(total: Tensor, order: float) -> Tensor:
    return total if order == 1 else t.sqrt(total) if order == 2 else total ** (1 / order)


def norm(x: Tensor, axes: Axes, order: float) -> Tensor:
    return root(powers(x, order).sum(axes), order)


def reduce_window(fn: Fn, x: Tensor, op: ops.ReduceWindow, start: complex | Array) -> Tensor:
    initial = x.b.full(start, x.dtype)
    body = x.b.region([initial.type] * 2, lambda b, left, right: [b.apply(fn, left, right)])
    return x.wrap(x.b.node(op, [x.value, initial], [body])[0])


def cumulative(fn: Fn, x: Tensor, axis: int) -> Tensor:
    """The running `fn`, one of MONOIDS, of the elements up to and including each one."""
    if is_empty(x.shape):
        return x
    ones, zeros, length = (1,) * x.rank, (0,) * x.rank, x.shape[axis]
    sliding = ops.Sliding(ones, resized(zeros, axis, length - 1), zeros, ones, ones)
    op = ops.ReduceWindow(resized(ones, axis, length), sliding)
    return reduce_window(fn, x, op, int(fn is Fn.MULTIPLY) if x.dtype.is_complex else identity(fn, x.dtype))


def arg_extreme(fn: Fn, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """The i64 position of the first, or last, real MAXIMUM or MINIMUM along an axis. NaN beats all.

    An axis whose size changes in a loop is for the caller to test.
    """
    if not is_local(x.shape[axis]) and not x.shape[axis]:
        raise ShapeError("an empty axis has no greatest or least element")
    hit = x == spread(x.reduce(fn, (axis,)), x, (axis,))
    return find(hit | t.is_nan(x) if x.dtype.is_float else hit, axis, last)


def find(hit: Tensor, axis: int, last: bool = False) -> Tensor:
    """The i64 position of the first, or last, true element along an axis. If there is none, the other end."""
    chosen = t.where(hit, counting(hit.b, hit.shape, axis), 0 if last else hit.shape[axis] - 1)
    return chosen.reduce(Fn.MAXIMUM if last else Fn.MINIMUM, (axis,)).astype(DType.I64)


def canonical(x: Tensor) -> Tensor:
    """With one NaN and one zero, for the total order tells those of either sign apart."""
    return t.where(t.is_nan(x), np.nan, t.where(x == 0, 0.0, x)) if x.dtype.is_float else x


def sort(keys: Tensor, axis: int, *others: Tensor, descending: bool = False) -> list[Tensor]:
    """A stable sort of real keys, with the others in step. NaN is the greatest, and the zeros are equal."""
    b = Builder(keys.b.where)
    pairs = [Tensor(b, b.parameter(TensorType(x.dtype))) for x in (keys, *others) for _ in range(2)]
    compare = ops.Compare(ops.Direction.GT if descending else ops.Direction.LT, total=keys.dtype.is_float)
    before = b.add(compare, canonical(pairs[0]).value, canonical(pairs[1]).value)
    results = keys.b.node(ops.Sort(axis), [x.value for x in (keys, *others)], [b.finish([before])])
    return [keys.wrap(x) for x in results]


def sort_with_positions(keys: Tensor, axis: int, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The sorted keys, and the i64 position that each came from."""
    ordered, positions = sort(keys, axis, counting(keys.b, keys.shape, axis), descending=descending)
    return ordered, positions.astype(DType.I64)


def pad(x: Tensor, lows: Sequence[int], highs: Sequence[int], fill: Tensor) -> Tensor:
    """With a scalar. Negative widths crop."""
    if all(same(width, 0) for width in (*lows, *highs)):
        return x
    return x.wrap(x.b.add(ops.Pad(tuple(lows), tuple(highs), (0,) * x.rank), x.value, fill.value))


def extend(x: Tensor, axis: int, low: int, high: int, border: Border) -> Tensor:
    """Pads one axis with its own elements, as `np.pad` does in the mode `border`."""
    if same((low, high), (0, 0)):
        return x
    if not (size := x.shape[axis]):
        raise ShapeError(f"an empty axis has no elements for {border} padding")
    skipped = int(border == "reflect")
    if border != "edge" and not (low <= size - skipped and high <= size - skipped):
        return take(x, constant(x.b, np.pad(np.arange(int(size)), (int(low), int(high)), border)), axis)

    def margin(width: int, is_low: bool) -> Tensor:
        if border == "edge":
            end = x.slice(axis, 0, 1) if is_low else x.slice(axis, size - 1, size)
            return end.broadcast(resized(x.shape, axis, width), tuple(range(x.rank)))
        start = skipped if is_low != (border == "wrap") else size - skipped - width
        part = x.slice(axis, start, start + width)
        return part if border == "wrap" or same(width, 1) else part.reverse(axis)

    before, after = ([] if same(n, 0) else [margin(n, is_low)] for n, is_low in ((low, True), (high, False)))
    return t.concatenate([*before, x, *after], axis)


# Reading and writing at computed indices, as NumPy's integer-array indexing does.
#
# An index out of range is clamped in a read and dropped in a write. A front end wraps negative ones with
# `from_end`, and tests `in_range` if it must raise an error.


def _holding(index: Tensor, size: int) -> Tensor:
    return index if index.dtype.limits[1] >= longest(size) else index.astype(DType.I64)


def from_end(index: Tensor, size: int) -> Tensor:
    index = _holding(index, size)
    return t.where(index < 0, index + size, index) if index.dtype.is_signed else index


def in_range(index: Tensor, size: int) -> Tensor:
    index = _holding(index, size)
    return (index >= 0) & (index < size)


def _vectors(indices: Sequence[Tensor]) -> Tensor:
    if len({index.dtype for index in indices}) > 1:
        indices = [index.astype(DType.I64) for index in indices]
    return t.stack(indices, -1)


def _index_axes(x: Tensor, axes: Axes, rank: int, place: int) -> ops.IndexAxes:
    window = [at if at < place else at + rank for at in range(x.rank - len(axes))]
    return ops.IndexAxes(tuple(window), tuple(sorted(axes)), axes, rank)


def _taken_width(size: int, positions: Shape) -> int:
    """1, or 0 if the axis is empty. That needs no guard if there are then no positions to read."""
    return smaller(size, 1) if any(surely_le(each, size) for each in positions) else int(size > 0)


def gather(x: Tensor, indices: Sequence[Tensor], axes: Axes, place: int = 0) -> Tensor:
    """`indices` have one shape, and each runs along one of `axes`.

    The result has the other axes of `x` in order, with the indices' own inserted at `place`.
    """
    shape = indices[0].shape
    widths = {axis: _taken_width(x.shape[axis], shape) for axis in axes}
    if is_empty(tuple(widths.values())):
        rest = [x.shape[axis] for axis in other_axes(x.rank, axes)]
        if not is_empty((*shape, *rest)) and 0 not in (*shape, *rest):
            raise ShapeError("cannot take an element from an empty axis")
        return x.wrap(x.b.full(0, x.dtype, (*rest[:place], *shape, *rest[place:])))
    sizes = tuple(widths.get(axis, size) for axis, size in enumerate(x.shape))
    op = ops.Gather(_index_axes(x, axes, len(shape), place), sizes)
    return x.wrap(x.b.add(op, x.value, _vectors(indices).value))


def scatter(
    x: Tensor, indices: Sequence[Tensor], axes: Axes, updates: Tensor, fn: Fn | None = None, place: int = 0
) -> Tensor:
    """`updates` have the shape that `gather` would give. With no `fn`, the last update of an element wins."""
    element = TensorType(x.dtype)
    body = x.b.region([element] * 2, lambda b, old, new: [b.apply(fn, old, new) if fn else new])
    op = ops.Scatter(_index_axes(x, axes, indices[0].rank, place))
    return x.wrap(x.b.node(op, [x.value, _vectors(indices).value, updates.value], [body])[0])


def scatter_spans(x: Tensor, starts: Tensor, spans: Tensor) -> Tensor:
    """Writes each row of `spans` into a vector, in turn, from its start on."""
    body = x.b.region([TensorType(x.dtype)] * 2, lambda b, old, new: [new])
    op = ops.Scatter(ops.IndexAxes((1,), (), (0,), 1))
    return x.wrap(x.b.node(op, [x.value, starts.value, spans.value], [body])[0])


def csr_product(entries: Tensor, starts: Tensor, columns: Tensor, dense: Tensor) -> Tensor:
    """A matrix in compressed sparse rows, times a vector or matrix. Entries past the last row are ignored."""
    if entries.rank != 1 or columns.shape != entries.shape or starts.rank != 1 or not dense.rank:
        shapes = ", ".join(str(x.value.type) for x in (entries, starts, columns))
        raise ShapeError(f"cannot multiply the sparse matrix of {shapes} by {dense.value.type}")
    zeros = dense.wrap(dense.b.full(0, dense.dtype, resized(dense.shape, 0, starts.shape[0] - 1)))
    if is_empty((*entries.shape, *dense.shape)):
        return zeros
    begun = scatter(columns.like(0), [starts], (0,), starts.like(1), Fn.ADD)
    taken = take(dense, columns, 0)
    return scatter(
        zeros, [cumulative(Fn.ADD, begun, 0) - 1], (0,), entries.broadcast(taken.shape, (0,)) * taken, Fn.ADD
    )


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return gather(x, [indices], (axis,), place=axis)


def _along(indices: Tensor, axis: int) -> list[Tensor]:
    indices = _holding(indices, max(map(longest, indices.shape)))
    counts = (t.iota(indices.b, indices.dtype, indices.shape, each) for each in range(indices.rank))
    return [indices if each == axis else count for each, count in enumerate(counts)]


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The result has the shape of `indices`, which along the other axes is no larger than that of `x`."""
    return gather(x, _along(indices, axis), tuple(range(x.rank)))


def scatter_along(x: Tensor, indices: Tensor, axis: int, updates: Tensor, fn: Fn | None = None) -> Tensor:
    return scatter(x, _along(indices, axis), tuple(range(x.rank)), updates, fn)


# Division that rounds down, as Python's does. What an integer divided by zero gives is left to callers.


def _overshoots(rest: Tensor, divisor: Tensor) -> Tensor:
    """Whether truncating a quotient has rounded it up."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def remainder(x: Tensor, y: Tensor, signed_zeros: bool = True) -> Tensor:
    """It has the sign of `y`. Without `signed_zeros`, a zero keeps that of `x`."""
    rest = x % y
    floored = t.where(_overshoots(rest, y), rest + y, rest)
    return t.where(rest == 0, t.copysign(0, y), floored) if signed_zeros and x.dtype.is_float else floored


def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    quotient, rest = x / y, x % y
    excess = _overshoots(rest, y).astype(x.dtype)
    if not x.dtype.is_float:
        return quotient - excess
    # The floor of the rounded quotient would be one too many for 1 // 0.1.
    near = (x - rest) / y - excess
    whole = t.where(near - t.floor(near) > 0.5, t.floor(near) + 1, t.floor(near))
    return t.where(y == 0, quotient, t.where(near == 0, t.copysign(0, quotient), whole))
