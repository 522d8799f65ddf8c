"""Ops that move elements, to places that are known or computed, and sequences of tensors."""

import itertools
from collections.abc import Callable, Sequence
from typing import Final

from tensorweld.errors import BadIndexError, BadValueError, LimitError, ShapeError
from tensorweld.formats.onnx.context import ImportContext, Item, Nothing, Table, TensorList, normal_axes
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import MOST, most, same, surely_le
from tensorweld.ir.types import DType, Shape, other_axes
from tensorweld.library import arrays
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor

_ENDLESS: Final = (2**31 - 1, 2**63 - 1)  # To ONNX Runtime, a slice that ends there goes on either way.
_BORDERS: Final[dict[str, arrays.Border | None]] = {
    "constant": None,
    "edge": "edge",
    "reflect": "reflect",
    "wrap": "wrap",
}

MAX_LENGTH: Final = 1 << 16

_REDUCTIONS: Final = {
    "none": None,
    "add": Fn.ADD,
    "mul": Fn.MULTIPLY,
    "max": Fn.MAXIMUM,
    "min": Fn.MINIMUM,
    "mean": Fn.ADD,
}


def _transpose(ctx: ImportContext) -> Tensor:
    x = ctx.input(0)
    return x.transpose(ctx.integers("perm", range(x.rank)[::-1]))


def _concat(ctx: ImportContext) -> Tensor:
    parts = ctx.inputs
    return t.concatenate(parts, ctx.axis(parts[0].rank))


def _slice(ctx: ImportContext) -> Tensor:
    x, (count, ends) = ctx.input(0), (_length(ctx, *pair) for pair in ((1, "starts"), (2, "ends")))
    axes = ctx.known_vector(3) or ctx.integers("axes", range(count))
    steps = ctx.known_vector(4) or (1,) * count
    if len({count, ends, len(axes), len(steps)}) > 1 or 0 in steps:
        raise ShapeError("the starts, ends, axes and steps must have one length, and no step may be 0")
    for at, (axis, step) in enumerate(zip(normal_axes(axes, x.rank), steps, strict=True)):
        if bounds := _bounds(ctx, at):
            x = _sliced(x, axis, *bounds, step)
        else:
            start, end = (ctx.input(index).at(0, at).astype(DType.I64) for index in (1, 2))
            x = _sliced_at_run_time(ctx, x, axis, start, end, step)
    return x


def _length(ctx: ImportContext, index: int, name: str) -> int:
    return len(ctx.integers(name)) if ctx.opset < 10 else int(ctx.vector(index).shape[0])


def _bounds(ctx: ImportContext, at: int) -> tuple[int, int] | None:
    """One start and end of a Slice. None if they are read at run time."""
    if ctx.opset < 10:
        return ctx.integers("starts")[at], ctx.integers("ends")[at]
    bounds = []
    for index in (1, 2):
        if (array := ctx.if_known(index)) is not None:
            bounds.append(int(array[at]))
            continue
        bound = ctx.input(index).at(0, at)
        if ctx.context.formulas(bound) is None and ctx.context.reads_at_run_time(bound, is_bounded=True):
            return None
        bounds += ctx.context.sizes(bound, f"input {index}")
    return bounds[0], bounds[1]


def _clamped(position: int, size: int, high: int) -> int:
    """Counted from the start. Guards decide it, since an equation with `smaller` in it cannot be solved."""
    if position < 0:
        return position + size if position + size >= 0 else 0
    return position if position <= high else high


def _sliced(x: Tensor, axis: int, start: int, end: int, step: int) -> Tensor:
    size = x.shape[axis]
    if step > 0:
        first, limit = _clamped(start, size, size), _clamped(end, size, size)
    else:
        # Python would give nothing when going backwards from before the first element. ONNX gives that one.
        limit = size if start == -1 or start >= size - 1 or not size else _clamped(start, size, size) + 1
        first = 0 if end in _ENDLESS or end + size < 0 else _clamped(end, size, size - 1) + 1
    if limit < first:
        return x.slice(axis, 0, 0)
    stride = 1 if surely_le(limit - first, 1) else min(abs(step), most(limit - first))
    if step > 0:
        return x.slice(axis, first, limit, stride)
    return x.slice(axis, first, limit).reverse(axis).slice(axis, 0, limit - first, stride)


def _sliced_at_run_time(
    ctx: ImportContext, x: Tensor, axis: int, start: Tensor, end: Tensor, step: int
) -> Tensor:
    size, stride = x.shape[axis], min(abs(step), MOST)
    is_endless = (end == _ENDLESS[0]) | (end == _ENDLESS[1])
    start, end = (arrays.from_end(bound, size) for bound in (start, end))
    if step > 0:
        first, limit = arrays.clip(start, 0, size), arrays.clip(end, 0, size)
    else:
        first = t.where(is_endless, 0, arrays.clip(end, -1, size - 1) + 1)
        limit = arrays.clip(start, 0, size - 1) + 1
    length = x.b.define_size(t.maximum(limit - first, 0).value, size, is_local=ctx.context.is_nested)
    starts = [(first if each == axis else first.like(0)).value for each in range(x.rank)]
    x = x.wrap(x.b.add(ops.DynamicSlice(arrays.resized(x.shape, axis, length)), x.value, *starts))
    return (x if step > 0 else x.reverse(axis)).slice(axis, 0, length, stride)


def split(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    if sum(sizes) != x.shape[axis] or any(size < 0 for size in sizes):
        raise ShapeError(f"cannot split the {x.shape[axis]} elements along axis {axis} into {list(sizes)}")
    return [x.slice(axis, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _split(ctx: ImportContext) -> list[Tensor]:
    x, count = ctx.input(0), len(ctx.outputs)
    axis = ctx.axis(x.rank, 0)
    length = x.shape[axis]
    sizes = ctx.size_vector(1) or ctx.integers("split", ())
    if ctx.opset >= 18 and bool(sizes) == ctx.has("num_outputs"):
        raise ShapeError("one of split and num_outputs must be given, and only one")
    if not sizes:
        chunk = -(-length // count) if ctx.opset >= 18 else length // count
        sizes = (*[chunk] * (count - 1), length - (count - 1) * chunk if ctx.opset >= 18 else chunk)
    if len(sizes) != count or ctx.integer("num_outputs", count) != count:
        raise ShapeError(f"the node has {count} outputs, which is not the number of parts")
    return split(x, axis, sizes)


def _tile(ctx: ImportContext) -> Tensor:
    x, repeats = ctx.input(0), ctx.size_vector(1) or ()
    if len(repeats) != x.rank:
        raise ShapeError(f"{x.value.type} needs {x.rank} repeats, not {list(repeats)}")
    return arrays.tile(x, repeats)


def _pad(ctx: ImportContext) -> Tensor:
    x, pads = ctx.input(0), ctx.sizes(1) or ctx.integers("pads", ())
    given = ctx.known_integers(3)
    axes = normal_axes(range(x.rank) if given is None else given, x.rank)
    if len(pads) != 2 * len(axes):
        raise ShapeError(f"{len(axes)} axes need {2 * len(axes)} pads, not {list(pads)}")
    lows, highs = [0] * x.rank, [0] * x.rank
    for at, axis in enumerate(axes):
        lows[axis], highs[axis] = pads[at], pads[at + len(axes)]
    value = ctx.optional(2)
    has_value = value is not None and value.value.type.size > 0
    fill = ctx.scalar(2) if has_value else ctx.full(ctx.number("value", 0), x.dtype)
    border = ctx.choice("mode", "constant", _BORDERS)
    if border is None:
        return arrays.pad(x, lows, highs, fill)
    x = arrays.pad(x, [min(low, 0) for low in lows], [min(high, 0) for high in highs], fill)
    for axis in axes:
        x = arrays.extend(x, axis, max(lows[axis], 0), max(highs[axis], 0), border)
    return x


def _blocks(ctx: ImportContext) -> tuple[Tensor, Shape, int, bool]:
    """The image, its shape, a block's size, and whether depth is ordered by place in a block first."""
    x, block = ctx.input(0), ctx.integer("blocksize")
    if x.rank != 4 or block < 1:
        raise ShapeError(f"cannot move blocks of {block} in {x.value.type}: it must have rank 4")
    return x, x.shape, block, ctx.choice("mode", "DCR", {"DCR": True, "CRD": False})


def _depth_to_space(ctx: ImportContext) -> Tensor:
    x, (n, depth, h, w), k, block_first = _blocks(ctx)
    c = depth // (k * k)
    if block_first:
        x = x.reshape((n, k, k, c, h, w)).transpose((0, 3, 4, 1, 5, 2))
    else:
        x = x.reshape((n, c, k, k, h, w)).transpose((0, 1, 4, 2, 5, 3))
    return x.reshape((n, c, h * k, w * k))


def _space_to_depth(ctx: ImportContext) -> Tensor:
    x, (n, c, h, w), k, block_first = _blocks(ctx)
    x = x.reshape((n, c, h // k, k, w // k, k))
    x = x.transpose((0, 3, 5, 1, 2, 4) if block_first else (0, 1, 3, 5, 2, 4))
    return x.reshape((n, c * k * k, h // k, w // k))


# Sequences and optionals inside a graph. They exist only while it is imported.


def _sequence(ctx: ImportContext) -> tuple[Tensor, ...]:
    x = ctx.items[0]
    if not isinstance(x, TensorList):
        raise ShapeError("input 0 must be a sequence")
    return x.tensors


def _position(ctx: ImportContext, index: int, last: int) -> int:
    """From 0 to `last`, which is also the default."""
    length = len(_sequence(ctx))
    given: int = last if ctx.optional(index) is None else ctx.known_number(index)
    if not -length <= given <= last:
        raise BadIndexError(f"a sequence of length {length} has no position {given}")
    return given + length if given < 0 else given


def _at(ctx: ImportContext) -> Tensor:
    tensors = _sequence(ctx)
    return tensors[_position(ctx, 1, len(tensors) - 1)]


def _insert(ctx: ImportContext) -> TensorList:
    tensors = _sequence(ctx)
    at = _position(ctx, 2, len(tensors))
    return TensorList((*tensors[:at], ctx.input(1), *tensors[at:]))


def _erase(ctx: ImportContext) -> TensorList:
    tensors = _sequence(ctx)
    at = _position(ctx, 1, len(tensors) - 1)
    return TensorList(tensors[:at] + tensors[at + 1 :])


def _split_to_sequence(ctx: ImportContext) -> TensorList:
    x, given = ctx.input(0), ctx.optional(1)
    axis = ctx.axis(x.rank, 0)
    length, sizes = x.shape[axis], ctx.known_integers(1) or ()
    if given is None or not given.rank:
        chunk = sizes[0] if sizes else 1
        if chunk < 1:
            raise ShapeError(f"cannot split into parts of {chunk} elements")
        if length // chunk > MAX_LENGTH:
            raise LimitError(f"the sequence would have more than {MAX_LENGTH:,} tensors")
        sizes = tuple(min(chunk, length - start) for start in range(0, length, chunk))
    # ONNX Runtime also drops the axis if it is asked for parts of one element each.
    is_single = given is None or (not given.rank and set(sizes) == {1})
    keeps_axis = not is_single or ctx.flag("keepdims", True)
    return TensorList(tuple(part if keeps_axis else part.at(axis, 0) for part in split(x, axis, sizes)))


def _concat_sequence(ctx: ImportContext) -> Tensor:
    tensors = _sequence(ctx)
    if not tensors:
        raise ShapeError("the sequence is empty")
    if not ctx.flag("new_axis"):
        return t.concatenate(tensors, ctx.axis(tensors[0].rank))
    if any(x.shape != tensors[0].shape for x in tensors):
        raise ShapeError("tensors that are joined along a new axis must have one shape")
    return t.stack(tensors, ctx.axis(tensors[0].rank + 1))


def _held(ctx: ImportContext) -> Item | None:
    x = ctx.items[0] if ctx.items else None
    return None if isinstance(x, Nothing) else x


def _get_element(ctx: ImportContext) -> Item:
    x = _held(ctx)
    if x is None:
        raise BadValueError("the optional is empty")
    return x


# Ops that read or write at indices. A negative one counts from the end, and one out of range is an error.


def _checked(ctx: ImportContext, index: Tensor, size: int) -> Tensor:
    known = ctx.context.if_known(index)
    if known is not None and (not known.size or (known.min() >= 0 and int(known.max()) < size)):
        return index
    index = arrays.from_end(index, size)
    ctx.require(arrays.in_range(index, size), f"an index is out of range for an axis of size {size}")
    return index


def _gather(ctx: ImportContext) -> Tensor:
    x, indices = ctx.inputs
    axis = ctx.axis(x.rank, 0)
    known = ctx.if_known(1) if same(indices.value.type.size, 1) else None
    if known is not None and -x.shape[axis] <= known.item() < x.shape[axis]:
        at = known.item() + (x.shape[axis] if known.item() < 0 else 0)
        return x.slice(axis, at, at + 1).reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return arrays.take(x, _checked(ctx, indices, x.shape[axis]), axis)


def _along(ctx: ImportContext) -> tuple[Tensor, Tensor, int]:
    x, indices = ctx.input(0), ctx.input(1)
    axis = ctx.axis(x.rank, 0)
    if indices.rank != x.rank or any(indices.shape[at] > x.shape[at] for at in other_axes(x.rank, (axis,))):
        raise ShapeError(f"the indices, {indices.value.type}, do not fit in {x.value.type}")
    return x, _checked(ctx, indices, x.shape[axis]), axis


def _coordinates(ctx: ImportContext, batch: int) -> list[Tensor]:
    """An index for each leading axis of the data, of which the first `batch` are shared with the indices."""
    x, indices = ctx.input(0), ctx.input(1)
    fits = 0 <= batch < indices.rank and batch + indices.shape[-1] <= x.rank
    if not fits or x.shape[:batch] != indices.shape[:batch]:
        raise ShapeError(f"the indices, {indices.value.type}, do not fit {x.value.type}")
    shared = [t.iota(x.b, DType.I64, indices.shape[:-1], axis) for axis in range(batch)]
    return shared + [
        _checked(ctx, indices.at(-1, at), x.shape[batch + at]) for at in range(indices.shape[-1])
    ]


def _gather_nd(ctx: ImportContext) -> Tensor:
    coordinates = _coordinates(ctx, ctx.integer("batch_dims", 0))
    return arrays.gather(ctx.input(0), coordinates, tuple(range(len(coordinates))))


def _scattered(ctx: ImportContext, x: Tensor, write: Callable[[Tensor, Tensor, Fn | None], Tensor]) -> Tensor:
    updates = ctx.input(2)
    if ctx.text("reduction", "none") != "mean":
        return write(x, updates, ctx.choice("reduction", "none", _REDUCTIONS))
    wide = DType.I64 if x.dtype.is_integer and x.dtype.bits < 64 else x.dtype.accumulator
    start, updates = x.astype(wide), updates.astype(wide)
    total, count = write(start, updates, Fn.ADD), write(start.like(1), updates.like(1), Fn.ADD)
    mean = total / count
    return (t.where(total % count < 0, mean - 1, mean) if wide.is_signed else mean).astype(x.dtype)


def _scatter_elements(ctx: ImportContext) -> Tensor:
    x, indices, axis = _along(ctx)
    if ctx.input(2).shape != indices.shape:
        raise ShapeError(f"the updates must have the shape of the indices, {list(indices.shape)}")
    return _scattered(ctx, x, lambda y, new, fn: arrays.scatter_along(y, indices, axis, new, fn))


def _scatter_nd(ctx: ImportContext) -> Tensor:
    x, indices, updates = ctx.inputs
    coordinates = _coordinates(ctx, 0)
    shape = indices.shape[:-1] + x.shape[len(coordinates) :]
    if updates.shape != shape:
        raise ShapeError(f"the updates must have the shape {list(shape)}, but are {updates.value.type}")
    # With no coordinates, each update is to the whole tensor: the only element of a new axis.
    whole = x if coordinates else x.reshape((1, *x.shape))
    at = coordinates or [ctx.full(0, DType.I64, indices.shape[:-1])]
    axes = tuple(range(len(at)))
    return _scattered(ctx, whole, lambda y, new, fn: arrays.scatter(y, at, axes, new, fn)).reshape(x.shape)


def _tensor_scatter(ctx: ImportContext) -> Tensor:
    cache, update, starts = ctx.input(0), ctx.input(1), ctx.optional(2)
    axis = ctx.axis(cache.rank, -2)
    if axis == 0 or update.rank != cache.rank or update.shape[axis] > cache.shape[axis]:
        raise ShapeError(f"cannot write {update.value.type} into {cache.value.type} along axis {axis}")
    shape, size = (update.shape[0], update.shape[axis]), cache.shape[axis]
    places = t.iota(ctx.b, DType.I64, shape, 1)
    if starts is not None:
        places += starts.astype(DType.I64).broadcast(shape, (0,))
    if ctx.choice("mode", "linear", {"linear": False, "circular": True}):
        places = t.where(places < 0, places, places % size)
    ctx.require(arrays.in_range(places, size), f"the update does not fit in a cache of length {size}")
    rows = update.transpose((0, axis, *other_axes(cache.rank, (0, axis))))
    return arrays.scatter(cache, [t.iota(ctx.b, DType.I64, shape, 0), places], (0, axis), rows)


def _depth(ctx: ImportContext) -> int:
    return ctx.context.sizes(ctx.scalar(1).astype(DType.I64), "the depth")[0]


def _one_hot(ctx: ImportContext) -> Tensor:
    indices, depth, values = ctx.input(0).astype(DType.I64), _depth(ctx), ctx.input(2)
    axis = ctx.axis(indices.rank + 1, -1)
    shape = (*indices.shape[:axis], depth, *indices.shape[axis:])
    if depth < 1 or values.shape != (2,):
        raise ShapeError("the depth must be at least 1, and the values a vector of 2")
    indices = arrays.from_end(indices, depth)  # ONNX Runtime does so before opset 11 too.
    hot = indices.broadcast(shape, other_axes(len(shape), (axis,))) == t.iota(ctx.b, DType.I64, shape, axis)
    return t.where(hot, values.at(0, 1), values.at(0, 0))


def _reverse_sequence(ctx: ImportContext) -> Tensor:
    x, lengths = ctx.input(0), ctx.input(1).astype(DType.I64)
    batch, time = ctx.integer("batch_axis", 1), ctx.integer("time_axis", 0)
    if {batch, time} != {0, 1} or x.rank < 2 or lengths.shape != (x.shape[batch],):
        raise ShapeError("batch and time must be the first two axes, with a length for each batch entry")
    shape = x.shape[:2]
    ctx.require((lengths >= 0) & (lengths <= shape[time]), f"a length is not from 0 to {shape[time]}")
    lengths, steps = lengths.broadcast(shape, (batch,)), t.iota(ctx.b, DType.I64, shape, time)
    sources = t.where(steps < lengths, lengths - 1 - steps, steps)
    return arrays.gather(x, [t.iota(ctx.b, DType.I64, shape, batch), sources], (batch, time))


OPS: Final[Table] = {
    "Transpose": _transpose,
    "Concat": _concat,
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
    "Pad": _pad,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "SequenceEmpty": lambda ctx: TensorList(()),
    "SequenceConstruct": lambda ctx: TensorList(tuple(ctx.inputs)),
    "SequenceLength": lambda ctx: ctx.full(len(_sequence(ctx)), DType.I64),
    "SequenceAt": _at,
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SplitToSequence": _split_to_sequence,
    "ConcatFromSequence": _concat_sequence,
    "Optional": lambda ctx: Nothing() if _held(ctx) is None else ctx.items,
    "OptionalHasElement": lambda ctx: ctx.full(_held(ctx) is not None, DType.BOOL),
    "OptionalGetElement": _get_element,
    "Gather": _gather,
    "GatherElements": lambda ctx: arrays.take_along(*_along(ctx)),
    "GatherND": _gather_nd,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
}
