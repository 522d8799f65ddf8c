"""Ops that make tensors, view them, or move their elements to places that are known or computed."""

import itertools
import math
import platform
from collections.abc import Iterator, Sequence
from typing import Any, Final

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.ops import Fault, Fn
from tensorweld.ir.patterns import identity
from tensorweld.ir.sizes import Size, larger, same, surely_le
from tensorweld.ir.types import Axes, DType, Shape, other_axes, pick
from tensorweld.library import arrays, selecting
from tensorweld.library import tensor as t
from tensorweld.library.arrays import is_empty, wide
from tensorweld.library.floats import truncated
from tensorweld.library.tensor import Tensor
from tensorweld.torch.aten import context
from tensorweld.torch.aten.context import ImportContext, Ints, along, handles

_REDUCTIONS: Final = {
    "sum": Fn.ADD,
    "mean": Fn.ADD,
    "prod": Fn.MULTIPLY,
    "amax": Fn.MAXIMUM,
    "amin": Fn.MINIMUM,
}


@handles("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims alias detach")
@handles("clone lift_fresh_copy")
def _same_elements(s: ImportContext, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(s.shape)


@handles("_to_copy prims::convert_element_type")
def _cast(s: ImportContext, x: Tensor, *_: Any) -> Tensor:
    """On x86, a NaN or a float that is too large becomes the least value of the instruction's type."""
    if not (x.dtype.is_float and s.dtype.is_integer and s.is_on_cpu and platform.machine() == "x86_64"):
        return x
    return truncated(x, DType.I64 if s.dtype is DType.U8 else s.dtype)


@handles("view.dtype")
def _same_bits(s: ImportContext, x: Tensor, _: Any) -> Tensor:
    if x.dtype.bits != s.dtype.bits:
        raise UnsupportedError("it reads elements as a type of another width")
    return x.view(s.dtype)


@handles("expand scalar_tensor")
def _expand(s: ImportContext, x: context.Operand, *_: Any) -> Tensor:
    return s.full(x)


@handles("copy fill.Scalar fill.Tensor full full_like")
def _fill(s: ImportContext, _: Any, x: context.Operand, *__: Any) -> Tensor:
    return s.full(x)


@handles("new_full")
def _new_full(s: ImportContext, _: Tensor, __: Ints, x: float) -> Tensor:
    return s.full(x)


@handles(
    "zeros zeros_like new_zeros empty.memory_format empty_like empty_strided new_empty new_empty_strided"
)
@handles("empty_permuted")
def _zeros(s: ImportContext, *_: Any) -> Tensor:
    return s.full(0)


@handles("ones ones_like new_ones")
def _ones(s: ImportContext, *_: Any) -> Tensor:
    return s.full(1)


@handles("arange.start arange.start_step")
def _range(s: ImportContext, start: float, _: float, step: float = 1) -> Tensor:
    dtype = DType.F64 if s.dtype.is_float else DType.I64
    return t.iota(s.b, dtype, s.shape) * s.tensor(step, dtype) + s.tensor(start, dtype)


@handles("arange prims::iota")
def _count(s: ImportContext, end: float) -> Tensor:
    return _range(s, s.options.get("start", 0), end, s.options.get("step", 1))


@handles("permute")
def _permute(s: ImportContext, x: Tensor, dims: Ints) -> Tensor:
    return x.transpose(tuple(dim % x.rank for dim in dims))


@handles("t transpose.int")
def _swap(s: ImportContext, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.transpose(tuple(order))


@handles("flip")
def _flip(s: ImportContext, x: Tensor, dims: Ints) -> Tensor:
    return x.wrap(s.b.add(ops.Reverse(context.axes_of(x, dims)), x.value)) if dims else x


@handles("slice.Tensor")
def _slice(s: ImportContext, x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    size, count = x.shape[dim], s.shape[dim]
    if same(count, size):
        return x
    first = _first(size, count, start, end, step)
    return x.slice(dim, first, first + (count - 1) * step + 1, step) if count else s.full(0)


def _first(size: int, count: int, start: int | None, end: int | None, step: int) -> int:
    """Where a slice begins, if it takes any elements. Tracing has counted them."""
    if same(step, 1) and (end is None or surely_le(size, end)):
        return size - count
    return 0 if start is None else start if start >= 0 else larger(size + start, 0)


def _from_end(index: int, size: int) -> int:
    return index if index >= 0 else index + size


@handles("select.int")
def _select(s: ImportContext, x: Tensor, dim: int, index: int) -> Tensor:
    return x.at(dim, _from_end(index, x.shape[dim]))


@handles("split.Tensor split_with_sizes")
def _split(s: ImportContext, x: Tensor, _: Any, dim: int) -> context.Results:
    edges = itertools.accumulate((s.type(at).shape[dim] for at in range(len(s.types))), initial=0)
    return [x.slice(dim, start, limit) for start, limit in itertools.pairwise(edges)]


@handles("unbind.int")
def _unbind(s: ImportContext, x: Tensor, dim: int) -> context.Results:
    return [x.at(dim, index) for index in range(len(s.types))]


def strided(memory: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor:
    """A view of a vector."""
    layout = context.Layout(shape, strides)
    if not layout.span:
        return memory.wrap(memory.b.full(0, memory.dtype, shape))
    if offset + layout.span > memory.shape[0]:
        raise UnsupportedError("it reads memory outside its operand")
    memory = memory.slice(0, offset, offset + layout.span)
    if layout.is_nested:
        return layout.read(memory)
    steps = [t.iota(memory.b, DType.I64, shape, axis) * strides[axis] for axis in layout.order]
    return arrays.take(memory, sum(steps[1:], steps[0]), 0)


def _row_major(x: Tensor) -> tuple[Tensor, list[int]]:
    return arrays.flat(x), [math.prod(x.shape[axis + 1 :]) for axis in range(x.rank)]


@handles("as_strided")
def _as_strided(s: ImportContext, x: Tensor, _: Ints, strides: Ints, offset: int | None) -> Tensor:
    if not s.owns_memory or 0 in x.shape or not (layout := context.Layout(x.shape, s.strides)).is_dense:
        raise UnsupportedError("it reads the memory behind a view or an input")
    return strided(layout.memory(x), s.shape, tuple(strides), offset or 0)


@handles("diagonal")
def _diagonal(s: ImportContext, x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    memory, strides = _row_major(x)
    kept = [strides[axis] for axis in other_axes(x.rank, (rows % x.rank, columns % x.rank))]
    start = offset * strides[columns] if offset > 0 else -offset * strides[rows]
    return strided(memory, s.shape, (*kept, strides[rows] + strides[columns]), start)


@handles("unfold")
def _unfold(s: ImportContext, x: Tensor, dim: int, _: int, step: int) -> Tensor:
    memory, strides = _row_major(x)
    inner = strides[dim] if strides else 1
    if strides:
        strides[dim] *= step
    return strided(memory, s.shape, (*strides, inner), 0)


@handles("cat")
def _concatenate(s: ImportContext, parts: list[Tensor], dim: int) -> Tensor:
    filled = [s.tensor(x, s.dtype) for x in parts if not is_empty(x.shape)]  # An empty one may have any rank.
    return t.concatenate(filled, dim) if filled else s.full(0)


@handles("repeat")
def _repeat(s: ImportContext, x: Tensor, counts: Ints) -> Tensor:
    return arrays.tile(arrays.with_rank(x, len(counts)), counts)


def _edges(x: Tensor, widths: Ints) -> tuple[list[int], list[int]]:
    """PyTorch lists the last axis first."""
    padded = [*widths, *[0] * (2 * x.rank - len(widths))]
    return padded[::2][::-1], padded[1::2][::-1]


@handles("constant_pad_nd")
def _pad(s: ImportContext, x: Tensor, widths: Ints, fill: float) -> Tensor:
    return arrays.pad(x, *_edges(x, widths), s.tensor(fill, x.dtype))


@handles("reflection_pad1d reflection_pad2d reflection_pad3d")
@handles("replication_pad1d replication_pad2d replication_pad3d")
def _extend(s: ImportContext, x: Tensor, widths: Ints) -> Tensor:
    for axis, (low, high) in enumerate(zip(*_edges(x, widths), strict=True)):
        x = arrays.extend(x, axis, max(low, 0), max(high, 0), "reflect" if "reflection" in s.name else "edge")
        x = x.slice(axis, max(-low, 0), x.shape[axis] - max(-high, 0))
    return x


@handles("slice_scatter")
def _slice_scatter(
    s: ImportContext, x: Tensor, new: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    axis, count, new = dim % x.rank, new.shape[dim], s.tensor(new, x.dtype)
    if same(count, 0):
        return x
    first = _first(x.shape[axis], count, start, end, step)
    if step > 1:
        return arrays.scatter(x, [t.iota(s.b, DType.I64, (count,)) * step + first], (axis,), new, place=axis)
    starts = [s.b.full(first if each == axis else 0, DType.I64) for each in range(x.rank)]
    return x.wrap(s.b.add(ops.DynamicUpdateSlice(), x.value, new.value, *starts))


@handles("select_scatter")
def _select_scatter(s: ImportContext, x: Tensor, new: Tensor, dim: int, index: int) -> Tensor:
    index = _from_end(index, x.shape[dim])
    if not 0 <= index < x.shape[dim]:
        raise ShapeError(f"the index of {s.name} is out of range")
    return _slice_scatter(
        s, x, arrays.with_kept_axes(new, x.shape, (dim % x.rank,)), dim, index, index + 1, 1
    )


@handles("diagonal_scatter")
def _diagonal_scatter(
    s: ImportContext, x: Tensor, new: Tensor, offset: int, rows: int, columns: int
) -> Tensor:
    count = t.iota(s.b, DType.I64, new.shape[-1:])
    places, axes = [count + max(-offset, 0), count + max(offset, 0)], (rows % x.rank, columns % x.rank)
    return arrays.scatter(x, places, axes, s.tensor(new, x.dtype), place=new.rank - 1)


# Ops that read or write at computed indices. An index out of range makes the call fail.


def _checked(s: ImportContext, index: Tensor, size: int, from_end: bool = False) -> Tensor:
    if same(size, 0):
        raise UnsupportedError("it indexes an empty axis")
    if from_end:
        index = arrays.from_end(index, size)
    if "_unsafe" not in s.name:
        problem, fix = f"an index of {s.name} is out of range", "keep indices within the dimension"
        if not isinstance(size, Size):
            problem += f" for a dimension of {size}"
            fix = f"keep indices from {-size if from_end else 0} to {size - 1}"
        s.require(arrays.in_range(index, size), Fault.INDEX, problem, fix)
    return index


@handles("embedding")
def _embedding(s: ImportContext, table: Tensor, index: Tensor, *_: int) -> Tensor:
    return arrays.take(table, _checked(s, index, table.shape[0]), 0)


@handles("embedding_dense_backward")
def _embedding_backward(
    s: ImportContext, grad: Tensor, index: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    grad = wide(grad)
    if by_frequency:
        none = grad.wrap(s.b.full(0, grad.dtype, (rows,)))
        counts = arrays.scatter(none, [index], (0,), index.like(1).astype(grad.dtype), Fn.ADD)
        grad = grad / arrays.take(counts, index, 0).broadcast(grad.shape, tuple(range(index.rank)))
    return arrays.scatter(s.wide(0), [t.where(index == padding, -1, index)], (0,), grad, Fn.ADD)


@handles("index_select")
def _index_select(s: ImportContext, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x, axis = along(x, dim)
    return arrays.take(x, _checked(s, index, x.shape[axis]), axis)


@handles("index_add index_copy")
def _index_write(s: ImportContext, x: Tensor, dim: int, index: Tensor, new: Tensor) -> Tensor:
    x, axis = along(x, dim)
    index = _checked(s, along(index, 0)[0], x.shape[axis])
    new = new.reshape(arrays.resized(x.shape, axis, index.shape[0]))
    if "alpha" not in s.options:
        return arrays.scatter(x, [index], (axis,), new, place=axis)
    return arrays.scatter(x, [index], (axis,), new * s.tensor(s.options["alpha"], x.dtype), Fn.ADD, axis)


@handles("gather")
def _gather(s: ImportContext, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x, axis = along(x, dim)
    if is_empty(index.shape):
        return s.full(0)
    return arrays.take_along(x, _checked(s, along(index, 0)[0], x.shape[axis]), axis)


@handles("scatter.src scatter.value scatter_add scatter_reduce.two")
def _scatter(
    s: ImportContext, x: Tensor, dim: int, index: Tensor, new: context.Operand, reduction: str = ""
) -> Tensor:
    if is_empty(index.shape):
        return x
    x, axis = along(x, dim)
    index, new = _checked(s, along(index, 0)[0], x.shape[axis]), s.tensor(new, x.dtype)
    for each in range(new.rank):
        new = new.slice(each, 0, index.shape[each])
    new = arrays.broadcast_to(new, index.shape)
    if not reduction:
        return arrays.scatter_along(x, index, axis, new, Fn.ADD if s.name == "aten::scatter_add" else None)
    if reduction not in _REDUCTIONS or (reduction == "mean" and not x.dtype.is_float):
        raise UnsupportedError(f"it reduces {x.dtype} by {reduction}")
    fn, with_self, x, new = _REDUCTIONS[reduction], s.options["include_self"], wide(x), wide(new)
    if not with_self:
        x = arrays.scatter_along(
            x, index, axis, new.wrap(s.b.full(identity(fn, x.dtype), x.dtype, new.shape))
        )
    total = arrays.scatter_along(x, index, axis, new, fn)
    if reduction != "mean":
        return total
    return total / t.maximum(arrays.scatter_along(x.like(with_self), index, axis, new.like(1), Fn.ADD), 1)


@handles("masked_scatter")
def _masked_scatter(s: ImportContext, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    count, mask = source.value.type.size, arrays.broadcast_to(mask, s.shape)
    if not count:
        raise UnsupportedError("it has no elements to write")
    taken = arrays.cumulative(Fn.ADD, arrays.flat(mask).astype(DType.I64), 0)
    s.require(taken <= count, Fault.INDEX, f"the mask of {s.name} selects more elements than its source has")
    return t.where(mask, arrays.take(arrays.flat(source), taken - 1, 0).reshape(s.shape), s.full(x))


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype is DType.BOOL


def _only_mask(indices: Sequence[Tensor | None]) -> Tensor | None:
    return indices[-1] if _is_mask(indices[-1]) and all(x is None for x in indices[:-1]) else None


def _unmasked(indices: Sequence[Tensor | None]) -> Iterator[Tensor | None]:
    """A mask stands for the coordinates of its true elements."""
    for index in indices:
        if index is None or not _is_mask(index):
            yield index
        elif index.rank:
            yield from selecting.nonzero(index)
        else:
            raise UnsupportedError("it selects by a scalar mask")


def _advanced(
    s: ImportContext, x: Tensor, indices: Sequence[Tensor | None]
) -> tuple[list[Tensor], Axes, int]:
    """The indices, their axes, and where their own axes go: first, unless they are adjacent."""
    if any(index is not None and index.dtype is DType.U8 for index in indices):
        raise UnsupportedError("it selects by a mask of bytes")
    given = {axis: index for axis, index in enumerate(_unmasked(indices)) if index is not None}
    axes = tuple(given)
    if any(is_empty(index.shape) for index in given.values()):
        raise UnsupportedError("it has no indices")
    checked = [_checked(s, index, x.shape[axis], from_end=True) for axis, index in given.items()]
    return arrays.broadcast_together(*checked), axes, axes[0] if axes[-1] - axes[0] < len(axes) else 0


@handles("index.Tensor _unsafe_index.Tensor")
def _index(s: ImportContext, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if (mask := _only_mask(indices)) is not None:
        return selecting.compress(x, mask, len(indices) - 1)
    return arrays.gather(x, *_advanced(s, x, indices))


@handles("index_put _unsafe_index_put")
def _index_put(
    s: ImportContext, x: Tensor, indices: Sequence[Tensor | None], new: Tensor, accumulate: bool
) -> Tensor:
    new, mask = s.tensor(new, x.dtype), _only_mask(indices)
    if mask is not None and not new.rank:
        first = len(indices) - 1
        return t.where(
            mask.broadcast(x.shape, tuple(range(first, first + mask.rank))), x + new if accumulate else new, x
        )
    places, axes, place = _advanced(s, x, indices)
    rest = pick(x.shape, other_axes(x.rank, axes))
    shape = (*rest[:place], *places[0].shape, *rest[place:])
    new = arrays.broadcast_to(new.reshape(new.shape[max(0, new.rank - len(shape)) :]), shape)
    return arrays.scatter(x, places, axes, new, Fn.ADD if accumulate else None, place)
