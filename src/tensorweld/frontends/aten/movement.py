"""Ops that make tensors, view them, or move their elements to places known at compile time."""

import itertools
import math
import platform
from typing import Any

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.aten.layouts import Layout
from tensorweld.frontends.aten.site import Ints, Operand, Results, Site, axes_of, handles
from tensorweld.ir import ops
from tensorweld.ir.types import DType, Shape, other_axes
from tensorweld.library import arrays, indexing
from tensorweld.library import tensor as t
from tensorweld.library.floats import truncated
from tensorweld.library.tensor import Tensor


@handles("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims alias detach")
@handles("clone lift_fresh_copy")
def _same_elements(s: Site, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(s.shape)


@handles("_to_copy prims::convert_element_type")
def _cast(s: Site, x: Tensor, *_: Any) -> Tensor:
    """On x86, a NaN or a float that is too large becomes the least value of the instruction's type."""
    if not (x.dtype.is_float and s.dtype.is_integer and s.is_on_cpu and platform.machine() == "x86_64"):
        return x
    return truncated(x, DType.I64 if s.dtype is DType.U8 else s.dtype)


@handles("view.dtype")
def _same_bits(s: Site, x: Tensor, _: Any) -> Tensor:
    if x.dtype.bits != s.dtype.bits:
        raise UnsupportedError("it reads elements as a type of another width")
    return x.view(s.dtype)


@handles("expand scalar_tensor")
def _expand(s: Site, x: Operand, *_: Any) -> Tensor:
    return s.full(x)


@handles("copy fill.Scalar fill.Tensor full full_like")
def _fill(s: Site, _: Any, x: Operand, *__: Any) -> Tensor:
    return s.full(x)


@handles("new_full")
def _new_full(s: Site, _: Tensor, __: Ints, x: float) -> Tensor:
    return s.full(x)


@handles(
    "zeros zeros_like new_zeros empty.memory_format empty_like empty_strided new_empty new_empty_strided"
)
@handles("empty_permuted")
def _zeros(s: Site, *_: Any) -> Tensor:
    return s.full(0)


@handles("ones ones_like new_ones")
def _ones(s: Site, *_: Any) -> Tensor:
    return s.full(1)


@handles("arange.start arange.start_step")
def _range(s: Site, start: float, _: float, step: float = 1) -> Tensor:
    dtype = DType.F64 if s.dtype.is_float else DType.I64
    return t.iota(s.b, dtype, s.shape) * s.tensor(step, dtype) + s.tensor(start, dtype)


@handles("arange prims::iota")
def _count(s: Site, end: float) -> Tensor:
    return _range(s, s.options.get("start", 0), end, s.options.get("step", 1))


@handles("permute")
def _permute(s: Site, x: Tensor, dims: Ints) -> Tensor:
    return x.transpose(tuple(dim % x.rank for dim in dims))


@handles("t transpose.int")
def _swap(s: Site, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.transpose(tuple(order))


@handles("flip")
def _flip(s: Site, x: Tensor, dims: Ints) -> Tensor:
    return x.wrap(s.b.add(ops.Reverse(axes_of(x, dims)), x.value)) if dims else x


@handles("slice.Tensor")
def _slice(s: Site, x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    first, limit, _ = slice(start, end).indices(x.shape[dim])
    return x.slice(dim, first, max(first, limit), step)


@handles("select.int")
def _select(s: Site, x: Tensor, dim: int, index: int) -> Tensor:
    return x.at(dim, index % x.shape[dim])


@handles("split.Tensor split_with_sizes")
def _split(s: Site, x: Tensor, _: Any, dim: int) -> Results:
    edges = itertools.accumulate((s.type(at).shape[dim] for at in range(len(s.types))), initial=0)
    return [x.slice(dim, start, limit) for start, limit in itertools.pairwise(edges)]


@handles("unbind.int")
def _unbind(s: Site, x: Tensor, dim: int) -> Results:
    return [x.at(dim, index) for index in range(x.shape[dim])]


def _strided(memory: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor:
    layout = Layout(shape, strides)
    if not layout.span:
        return memory.wrap(memory.b.full(0, memory.dtype, shape))
    if offset + layout.span > memory.shape[0]:
        raise UnsupportedError("it reads memory outside its operand")
    memory = memory.slice(0, offset, offset + layout.span)
    if layout.is_nested:
        return layout.read(memory)
    steps = [t.iota(memory.b, DType.I64, shape, axis) * strides[axis] for axis in layout.order]
    return indexing.take(memory, sum(steps[1:], steps[0]), 0)


def _row_major(x: Tensor) -> tuple[Tensor, list[int]]:
    return x.reshape((x.value.type.size,)), [math.prod(x.shape[axis + 1 :]) for axis in range(x.rank)]


@handles("as_strided")
def _as_strided(s: Site, x: Tensor, _: Ints, strides: Ints, offset: int | None) -> Tensor:
    if not s.owns_memory or 0 in x.shape or not (layout := Layout(x.shape, s.strides)).is_dense:
        raise UnsupportedError("it reads the memory behind a view or an input")
    return _strided(layout.memory(x), s.shape, tuple(strides), offset or 0)


@handles("diagonal")
def _diagonal(s: Site, x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    memory, strides = _row_major(x)
    kept = [strides[axis] for axis in other_axes(x.rank, (rows % x.rank, columns % x.rank))]
    start = offset * strides[columns] if offset > 0 else -offset * strides[rows]
    return _strided(memory, s.shape, (*kept, strides[rows] + strides[columns]), start)


@handles("unfold")
def _unfold(s: Site, x: Tensor, dim: int, _: int, step: int) -> Tensor:
    memory, strides = _row_major(x)
    inner = strides[dim] if strides else 1
    if strides:
        strides[dim] *= step
    return _strided(memory, s.shape, (*strides, inner), 0)


@handles("cat")
def _concatenate(s: Site, parts: list[Tensor], dim: int) -> Tensor:
    filled = [s.tensor(x, s.dtype) for x in parts if 0 not in x.shape]  # An empty one may have any rank.
    return t.concatenate(filled, dim) if filled else s.full(0)


@handles("repeat")
def _repeat(s: Site, x: Tensor, counts: Ints) -> Tensor:
    x = x.reshape((1,) * (len(counts) - x.rank) + x.shape)
    paired = tuple(size for pair in zip(counts, x.shape, strict=True) for size in pair)
    return x.broadcast(paired, tuple(range(1, len(paired), 2))).reshape(s.shape)


def _edges(x: Tensor, widths: Ints) -> tuple[list[int], list[int]]:
    """PyTorch lists the last axis first."""
    padded = [*widths, *[0] * (2 * x.rank - len(widths))]
    return padded[::2][::-1], padded[1::2][::-1]


@handles("constant_pad_nd")
def _pad(s: Site, x: Tensor, widths: Ints, fill: float) -> Tensor:
    return arrays.pad(x, *_edges(x, widths), s.tensor(fill, x.dtype))


@handles("reflection_pad1d reflection_pad2d reflection_pad3d")
@handles("replication_pad1d replication_pad2d replication_pad3d")
def _extend(s: Site, x: Tensor, widths: Ints) -> Tensor:
    for axis, (low, high) in enumerate(zip(*_edges(x, widths), strict=True)):
        x = arrays.extend(x, axis, max(low, 0), max(high, 0), "reflect" if "reflection" in s.name else "edge")
        x = x.slice(axis, max(-low, 0), x.shape[axis] - max(-high, 0))
    return x


@handles("slice_scatter")
def _slice_scatter(
    s: Site, x: Tensor, new: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    places, axis = range(x.shape[dim])[start:end:step], dim % x.rank
    if not places:
        return x
    new = s.tensor(new, x.dtype)
    if step > 1:
        return indexing.scatter(
            x, [t.iota(s.b, DType.I64, (len(places),)) * step + places[0]], (axis,), new, place=axis
        )
    starts = [s.b.full(places[0] if each == axis else 0, DType.I64) for each in range(x.rank)]
    return x.wrap(s.b.add(ops.DynamicUpdateSlice(), x.value, new.value, *starts))


@handles("select_scatter")
def _select_scatter(s: Site, x: Tensor, new: Tensor, dim: int, index: int) -> Tensor:
    index %= x.shape[dim]
    return _slice_scatter(
        s, x, arrays.with_kept_axes(new, x.shape, (dim % x.rank,)), dim, index, index + 1, 1
    )


@handles("diagonal_scatter")
def _diagonal_scatter(s: Site, x: Tensor, new: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    count = t.iota(s.b, DType.I64, new.shape[-1:])
    places, axes = [count + max(-offset, 0), count + max(offset, 0)], (rows % x.rank, columns % x.rank)
    return indexing.scatter(x, places, axes, s.tensor(new, x.dtype), place=new.rank - 1)
