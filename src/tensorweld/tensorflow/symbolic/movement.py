"""Handlers of the ops that read sizes, or that move elements and compute with sizes to do it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.ops.checks import check_at_least, check_axes, check_lengths
from tensorweld.ir.sizes import ceiling, larger, same, smaller, surely_le, surely_lt, symbols_in
from tensorweld.ir.types import DType, Shape, other_axes, pick
from tensorweld.library import arrays
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor
from tensorweld.tensorflow.symbolic.context import Handlers, ImportContext, axis_in


def _shape(ctx: ImportContext, x: Tensor) -> Tensor:
    return ctx.vector(x.shape, ctx.dtype())


def _shapes(ctx: ImportContext, *tensors: Tensor) -> Sequence[Tensor]:
    return [_shape(ctx, x) for x in tensors]


def _ensure_shape(ctx: ImportContext, x: Tensor) -> Tensor:
    wanted = ctx.attribute("shape")
    sizes = [each.size for each in wanted.dim]
    fits = len(sizes) == x.rank and all(want < 0 or want == n for want, n in zip(sizes, x.shape, strict=True))
    if not wanted.unknown_rank and not fits:
        raise ShapeError(f"{x.value.type} does not have the shape {sizes}")
    return x


def _broadcast_shape(ctx: ImportContext, *given: Tensor) -> Tensor:
    return ctx.vector(arrays.broadcast_shapes(*map(ctx.shape, given)), ctx.dtype())


def _broadcast_axes(ctx: ImportContext, *given: Tensor) -> Sequence[Tensor]:
    """For each of two shapes, the axes that its gradient is summed over."""
    shapes = list(map(ctx.shape, given))
    rank, differ = len(arrays.broadcast_shapes(*shapes)), shapes[0] != shapes[1]
    padded = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    return [
        ctx.vector([at for at, n in enumerate(each) if differ and n == 1], ctx.dtype()) for each in padded
    ]


def _completed(sizes: Shape, rest: int) -> Shape:
    """With `rest` for the one size that is -1."""
    if sum(same(size, -1) for size in sizes) > 1:
        raise ShapeError(f"only one of the sizes {list(sizes)} may be -1")
    return tuple(rest if same(size, -1) else size for size in sizes)


def _reshape(ctx: ImportContext, x: Tensor, given: Tensor) -> Tensor:
    shape, size = ctx.shape(given), x.value.type.size
    if any(same(each, -1) for each in shape):
        if not (others := -math.prod(shape)):
            raise UnsupportedError("only TensorFlow infers a size from an empty tensor")
        shape = _completed(shape, size // others)
    return x.reshape(shape)


def _expand(ctx: ImportContext, x: Tensor, given: Tensor) -> Tensor:
    axis = ctx.axis(given.reshape(()), x.rank + 1)
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


def _squeeze(ctx: ImportContext, x: Tensor) -> Tensor:
    axes = tuple(axis_in(x.rank, axis) for axis in ctx.attribute("squeeze_dims"))
    if any(size != 1 for size in pick(x.shape, axes)):
        raise ShapeError(f"cannot squeeze the axes {list(axes)} of {x.value.type}")
    axes = axes or tuple(axis for axis, size in enumerate(x.shape) if size == 1)
    return x.reshape(pick(x.shape, other_axes(x.rank, axes)))


def _fill(ctx: ImportContext, shape: Tensor, x: Tensor) -> Tensor:
    return x.broadcast(ctx.shape(shape), ())


def _tile(ctx: ImportContext, x: Tensor, given: Tensor) -> Tensor:
    check_lengths(x.rank, multiples=(counts := ctx.shape(given)))
    return arrays.tile(x, counts)


def _pad(ctx: ImportContext, x: Tensor, given: Tensor, fill: Tensor | None = None) -> Tensor:
    if given.shape != (x.rank, 2):
        raise ShapeError(f"the padding {given.value.type} does not fit {x.value.type}")
    check_at_least(0, padding=(widths := ctx.sizes(given)))
    return arrays.pad(x, widths[0::2], widths[1::2], x.wrap(ctx.b.full(0, x.dtype)) if fill is None else fill)


def _pack(ctx: ImportContext, *parts: Tensor) -> Tensor:
    if any(x.shape != parts[0].shape for x in parts):
        raise ShapeError("the tensors to stack have different shapes")
    return t.stack(parts, axis_in(parts[0].rank + 1, ctx.attribute("axis")))


def _unpack(ctx: ImportContext, x: Tensor) -> Sequence[Tensor]:
    axis, count = axis_in(x.rank, ctx.attribute("axis")), len(ctx.op.outputs)
    if x.shape[axis] != count:
        raise ShapeError(f"{x.value.type} does not have {count} slices along axis {axis}")
    return [x.at(axis, index) for index in range(count)]


def _concatenate(ctx: ImportContext, *operands: Tensor) -> Tensor:
    *parts, given = operands
    return t.concatenate(parts, ctx.axis(given, parts[0].rank))


def _offsets(ctx: ImportContext, given: Tensor, *vectors: Tensor) -> Sequence[Tensor]:
    """Where each of the tensors with these shapes starts, once they are concatenated."""
    shapes = list(map(ctx.shape, vectors))
    axis, zeros = ctx.axis(given, len(shapes[0])), (0,) * len(shapes[0])
    if any(arrays.resized(shape, axis, 0) != arrays.resized(shapes[0], axis, 0) for shape in shapes):
        raise ShapeError("the shapes differ along another axis")
    starts = itertools.accumulate((shape[axis] for shape in shapes[:-1]), initial=0)
    return [ctx.vector(arrays.resized(zeros, axis, start), ctx.dtype()) for start in starts]


def _parts(x: Tensor, axis: int, sizes: Shape) -> Sequence[Tensor]:
    if sum(sizes) != x.shape[axis]:
        raise ShapeError(f"cannot split axis {axis} of {x.value.type} into {list(sizes)}")
    return [x.slice(axis, *ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _split(ctx: ImportContext, given: Tensor, x: Tensor) -> Sequence[Tensor]:
    axis, count = ctx.axis(given, x.rank), len(ctx.op.outputs)
    return _parts(x, axis, (x.shape[axis] // count,) * count)


def _split_unevenly(ctx: ImportContext, x: Tensor, vector: Tensor, given: Tensor) -> Sequence[Tensor]:
    axis, sizes = ctx.axis(given, x.rank), ctx.shape(vector)
    check_lengths(len(ctx.op.outputs), sizes=sizes)
    return _parts(x, axis, _completed(sizes, x.shape[axis] - sum(sizes) - 1))


def _reverse(ctx: ImportContext, x: Tensor, given: Tensor) -> Tensor:
    check_axes(axes := ctx.axes(given, x.rank), x.rank)
    return x.wrap(ctx.b.add(ops.Reverse(axes), x.value))


def _gather(ctx: ImportContext, x: Tensor, indices: Tensor, given: Tensor | None = None) -> Tensor | None:
    if ctx.attribute("batch_dims") or not ctx.op.plain:
        return None
    axis = axis_in(x.rank, 0) if given is None else ctx.axis(given, x.rank)
    rest = x.wrap(ctx.b.full(math.prod(pick(x.shape, other_axes(x.rank, (axis,)))), DType.I64))
    inside = arrays.in_range(indices, x.shape[axis])
    ctx.require_in_range(inside | (rest == 0))
    return arrays.take(x, indices, axis)


# Slices.


def _window(x: Tensor, axis: int, start: Tensor, size: int) -> Tensor:
    starts = [start if each == axis else start.like(0) for each in range(x.rank)]
    op = ops.DynamicSlice(arrays.resized(x.shape, axis, size))
    return x.wrap(x.b.add(op, x.value, *(each.value for each in starts)))


def _slice(ctx: ImportContext, x: Tensor, begin: Tensor, given: Tensor) -> Tensor:
    check_lengths(x.rank, begin=(starts := ctx.formulas(begin)), size=(sizes := ctx.shape(given)))
    for axis, (start, size, whole) in enumerate(zip(starts, sizes, x.shape, strict=True)):
        if start is not None:
            x = x.slice(axis, start, whole if same(size, -1) else start + size)
            continue
        first = begin.at(0, axis).astype(DType.I64)
        size = ctx.sizes(whole - first, whole)[0] if same(size, -1) else size
        ctx.require_in_range((first >= 0) & (first <= whole - size))
        x = _window(x, axis, first, size)
    return x


class _Subscript(NamedTuple):
    """What a strided slice takes along one axis. A bound is None if it is left out."""

    begin: int | Tensor | None = None
    end: int | Tensor | None = None
    step: int = 1
    is_index: bool = False

    def span(self, size: int) -> tuple[int, int]:
        """The start and the distance to the end. With a negative step, they are along the reversed axis."""
        if isinstance(self.begin, Tensor) or isinstance(self.end, Tensor):
            raise UnsupportedError("a bound of this slice depends on the data")
        begin, end = (x if x is None or x >= 0 else x + size for x in (self.begin, self.end))
        if self.is_index and begin is not None:
            return begin, 1
        if self.step < 0:
            begin, end = (x if x is None else size - 1 - x for x in (begin, end))
        start = 0 if begin is None else smaller(larger(begin, 0), size)
        stop = size if end is None else smaller(larger(end, 0), size)
        return start, larger(stop - start, 0)


def _subscripts(ctx: ImportContext, rank: int, *given: Tensor) -> Iterator[_Subscript | None]:
    """One for each axis, and None where there is a new one."""
    steps = ctx.integers(given[2])
    if any(x.shape != (len(steps),) for x in given) or 0 in steps:
        raise ShapeError("a strided slice needs a begin, an end and a step other than 0 for each subscript")
    ellipsis, new, index, *omitted = (
        [at for at in range(len(steps)) if ctx.attribute(f"{name}_mask") >> at & 1]
        for name in ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
    )
    skipped = rank - sum(at not in ellipsis and at not in new for at in range(len(steps)))
    if skipped < 0 or len(ellipsis) > 1 or any(steps[at] < 0 or at in omitted[0] for at in index):
        raise ShapeError(f"the subscripts do not fit a tensor of rank {rank}")
    bounds = [
        [None if at in left_out else _bound(x.at(0, at), n) for at, n in enumerate(ctx.formulas(x))]
        for x, left_out in zip(given, omitted, strict=False)
    ]
    for at, (begin, end, step) in enumerate(zip(*bounds, steps, strict=True)):
        if at in ellipsis or at in new:
            yield from [_Subscript()] * skipped if at in ellipsis else [None]
        else:
            yield _Subscript(begin, None, 1, True) if at in index else _Subscript(begin, end, step)
    yield from [_Subscript()] * (0 if ellipsis else skipped)


def _bound(x: Tensor, formula: int | None) -> int | Tensor:
    """A formula of the data that may have either sign is left to the program, to spare a guard."""
    if formula is None:
        return x
    has_sign = surely_le(0, formula) or surely_lt(formula, 0)
    return formula if has_sign or not any(each.is_computed for each in symbols_in(formula)) else x


def _sliced_by_data(ctx: ImportContext, x: Tensor, axis: int, subscript: _Subscript) -> Tensor:
    size = x.shape[axis]

    def position(bound: int | Tensor | None, default: int) -> Tensor:
        if not isinstance(bound, Tensor):
            bound = x.wrap(ctx.b.full(default if bound is None else bound, DType.I64))
        return arrays.from_end(bound.astype(DType.I64), size)

    if subscript.step < 0:
        raise UnsupportedError("a bound of this backward slice depends on the data")
    start, stop = position(subscript.begin, 0), position(subscript.end, size)
    if subscript.is_index:
        ctx.require_in_range(arrays.in_range(start, size))
        return _window(x, axis, start, 1)
    start, stop = arrays.clip(start, 0, size), arrays.clip(stop, 0, size)
    (count,) = ctx.sizes(t.maximum(stop - start, 0), size)
    x = x.slice(axis, 0, count) if subscript.begin is None else _window(x, axis, start, count)
    return x.slice(axis, 0, count, subscript.step)


def _strided_slice(ctx: ImportContext, x: Tensor, *bounds: Tensor) -> Tensor:
    shape, axes = [], itertools.count()
    for each in _subscripts(ctx, x.rank, *bounds):
        if each is None:
            shape.append(1)
            continue
        axis, step = next(axes), abs(each.step)
        if isinstance(each.begin, Tensor) or isinstance(each.end, Tensor):
            x = _sliced_by_data(ctx, x, axis, each)
        else:
            start, length = each.span(x.shape[axis])
            x = (x.reverse(axis) if each.step < 0 else x).slice(axis, start, start + length, step)
        shape += [] if each.is_index else [x.shape[axis]]
    return x.reshape(tuple(shape))


def _strided_slice_gradient(ctx: ImportContext, given: Tensor, *others: Tensor) -> Tensor:
    (*bounds, gradient), shape = others, ctx.shape(given)
    every = list(_subscripts(ctx, len(shape), *bounds))
    subscripts = [each for each in every if each]
    spans = [each.span(size) for each, size in zip(subscripts, shape, strict=True)]
    taken = tuple(
        ceiling(length, abs(each.step)) for (_, length), each in zip(spans, subscripts, strict=True)
    )
    counts = (count for count, each in zip(taken, subscripts, strict=True) if not each.is_index)
    if gradient.shape != tuple(next(counts) if each else 1 for each in every if not (each and each.is_index)):
        raise ShapeError(f"the gradient {gradient.value.type} does not fit the slice")
    box, zero = gradient.reshape(taken), ctx.b.full(0, gradient.dtype)
    lows, gaps = tuple(start for start, _ in spans), tuple(abs(each.step) - 1 for each in subscripts)
    spread = ctx.b.add(ops.Pad((0,) * len(shape), (0,) * len(shape), gaps), box.value, zero)
    highs = tuple(size - low - n for size, low, n in zip(shape, lows, spread.shape, strict=True))
    check_at_least(0, margins=lows + highs)
    whole = arrays.pad(box.wrap(spread), lows, highs, box.wrap(zero))
    backward = tuple(axis for axis, each in enumerate(subscripts) if each.step < 0)
    return box.wrap(ctx.b.add(ops.Reverse(backward), whole.value))


HANDLERS: Handlers = {
    "BroadcastGradientArgs": _broadcast_axes,
    "BroadcastArgs": _broadcast_shape,
    "BroadcastTo": lambda ctx, x, shape: arrays.broadcast_to(x, ctx.shape(shape)),
    "ConcatOffset": _offsets,
    "ConcatV2": _concatenate,
    "EnsureShape": _ensure_shape,
    "ExpandDims": _expand,
    "Fill": _fill,
    "GatherV2": _gather,
    "Pack": _pack,
    "Pad": _pad,
    "PadV2": _pad,
    "Rank": lambda ctx, x: x.wrap(ctx.b.full(x.rank, DType.I32)),
    "Reshape": _reshape,
    "ResourceGather": _gather,
    "ReverseV2": _reverse,
    "Shape": _shape,
    "ShapeN": _shapes,
    "Size": lambda ctx, x: x.wrap(ctx.b.full(x.value.type.size, ctx.dtype())),
    "Slice": _slice,
    "Split": _split,
    "SplitV": _split_unevenly,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_gradient,
    "Tile": _tile,
    "Transpose": lambda ctx, x, order: x.transpose(ctx.axes(order, x.rank)),
    "Unpack": _unpack,
    "VariableShape": _shape,
}
