"""Rules for ops that move elements: slices, gathers, scatters, tensor lists and variables."""

import math
from typing import Any, Final

import tensorflow as tf

from tensorweld.ir.ops import Fault
from tensorweld.tensorflow import private
from tensorweld.tensorflow.rules.context import (
    ImportContext,
    Rules,
    as_xla,
    each,
    is_empty,
    is_nan,
    rank_of,
    shape_of,
    where,
)

# XLA needs the sizes and axes of these as constants, and refuses bad ones.
_SAME: Final = """
    AssignAddVariableOp AssignSubVariableOp AssignVariableOp BatchToSpace BatchToSpaceND BroadcastArgs
    BroadcastGradientArgs BroadcastTo Concat ConcatOffset ConcatV2 ConjugateTranspose DataFormatVecPermute
    DepthToSpace Diag DiagPart DynamicStitch Empty EmptyTensorList EnsureShape ExpandDims FakeParam Fill
    MatrixDiag MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3 MatrixDiagV2 MatrixDiagV3 MatrixSetDiag
    MatrixSetDiagV2 MatrixSetDiagV3 MirrorPad Pack Pad PadV2 ParallelDynamicStitch PlaceholderWithDefault Rank
    ReadVariableOp Reshape ResourceStridedSliceAssign Reverse ReverseV2 Shape ShapeN Size Snapshot
    SpaceToBatch SpaceToBatchND SpaceToDepth Split SplitV Squeeze TensorListConcatV2 TensorListElementShape
    TensorListFromTensor TensorListLength TensorListPopBack TensorListPushBack TensorListReserve
    TensorListSplit TensorStridedSliceUpdate Tile Transpose Unpack VarIsInitializedOp VariableShape
"""


def _wide(x: Any) -> Any:
    return tf.cast(x, tf.int64)


def _shape(x: Any) -> Any:
    if x.dtype == tf.resource:
        return tf.raw_ops.VariableShape(input=x, out_type=tf.int64)
    return tf.shape(x, tf.int64)


def _is_below(indices: Any, limit: Any) -> Any:
    return (_wide(indices) >= 0) & (_wide(indices) < _wide(limit))


def _require_in_range(ctx: ImportContext, holds: Any) -> None:
    ctx.require(holds, "an index is out of range", Fault.INDEX)


def _gather(ctx: ImportContext, x: Any, indices: Any, axis: Any = None) -> Any:
    result = ctx.xla(x, indices) if axis is None else ctx.xla(x, indices, axis)
    if axis is None:
        axis = ctx.attribute("batch_dims") if x.dtype == tf.resource else 0
    _require_in_range(ctx, _is_below(indices, _shape(x)[axis]) | is_empty(result))
    return result


def _are_inside(vectors: Any, shape: Any) -> Any:
    return _is_below(vectors, shape[: tf.shape(vectors)[-1]])


def _gather_vectors(ctx: ImportContext, x: Any, vectors: Any) -> Any:
    result, inside = ctx.xla(x, vectors), _are_inside(vectors, _shape(x))
    if ctx.attribute("bad_indices_policy") == b"IGNORE":
        ctx.assume(inside, "it ignores an index that is out of range")
    else:
        _require_in_range(ctx, inside)
    return result


def _slice(ctx: ImportContext, x: Any, begin: Any, size: Any) -> Any:
    result = ctx.xla(x, begin, size)
    _require_in_range(ctx, _is_below(begin, _shape(x) - _shape(result) + 1))
    return result


class _Subscripts:
    """Parts the integer subscripts of a strided slice from its ranges.

    XLA starts every range at 0, with a step of 1, if any subscript is not a constant. So the integers first
    pick a `box` at `corner`, and the op then takes the ranges from that.
    """

    def __init__(self, ctx: ImportContext, shape: Any, rank: int, begin: Any, end: Any, strides: Any) -> None:
        count = begin.shape.merge_with(strides.shape).num_elements()
        begins, ends, sizes = tf.unstack(begin, count), tf.unstack(end, count), tf.unstack(shape, rank)
        corner = [tf.zeros([], shape.dtype)] * rank
        for at, axis in self._integers(ctx, len(begins), rank).items():
            index = tf.cast(begins[at], shape.dtype)
            corner[axis] = tf.where(index < 0, index + sizes[axis], index)
            _require_in_range(ctx, _is_below(corner[axis], sizes[axis]))
            begins[at], ends[at], sizes[axis] = tf.zeros([], begin.dtype), tf.ones([], end.dtype), 1
        self.corner, self.box, self.begin, self.end = map(tf.stack, (corner, sizes, begins, ends))

    @staticmethod
    def _integers(ctx: ImportContext, count: int, rank: int) -> dict[int, int]:
        """The axis that each integer subscript indexes, by its position."""
        ellipsis, new, integer = (
            [at for at in range(count) if ctx.attribute(f"{name}_mask") >> at & 1]
            for name in ("ellipsis", "new_axis", "shrink_axis")
        )
        indexing = [at for at in range(count) if at not in ellipsis and at not in new]
        skipped = rank - len(indexing)
        axes = {at: axis + skipped * any(x < at for x in ellipsis) for axis, at in enumerate(indexing)}
        return {at: axis for at, axis in axes.items() if at in integer}

    @staticmethod
    def may_vary(ctx: ImportContext, *bounds: Any) -> bool:
        return bool(ctx.attribute("shrink_axis_mask")) and any(tf.get_static_value(x) is None for x in bounds)


def _strided_slice(ctx: ImportContext, x: Any, begin: Any, end: Any, strides: Any) -> Any:
    if not _Subscripts.may_vary(ctx, begin, end):
        return ctx.xla(x, begin, end, strides)
    parted = _Subscripts(
        ctx, tf.shape(x, tf.int64 if begin.dtype == tf.int64 else tf.int32), rank_of(x), begin, end, strides
    )
    return ctx.xla(tf.slice(x, parted.corner, parted.box), parted.begin, parted.end, strides)


def _strided_slice_gradient(
    ctx: ImportContext, shape: Any, begin: Any, end: Any, strides: Any, dy: Any
) -> Any:
    if not _Subscripts.may_vary(ctx, begin, end):
        return ctx.xla(shape, begin, end, strides, dy)
    parted = _Subscripts(ctx, shape, shape_of(shape)[0], begin, end, strides)
    box = ctx.xla(parted.box, parted.begin, parted.end, strides, dy)
    return private.xla.dynamic_update_slice(tf.zeros(shape, dy.dtype), box, parted.corner)


def _without_nan(ctx: ImportContext, updates: Any) -> Any:
    """In a scatter of maxima or minima, a NaN update changes nothing."""
    if not updates.dtype.is_floating or not ctx.op.type.endswith(("Max", "Min")):
        return updates
    return where(is_nan(updates), -math.inf if ctx.op.type.endswith("Max") else math.inf, updates)


def _scatter_rows(ctx: ImportContext, variable: Any, indices: Any, updates: Any) -> Any:
    _require_in_range(ctx, _is_below(indices, _shape(variable)[0]))
    if ctx.op.type.endswith("Div"):
        ctx.require(tf.not_equal(updates, 0), "it divides by zero")
    return ctx.xla(variable, indices, _without_nan(ctx, updates))


def _check_scatter(ctx: ImportContext, shape: Any, vectors: Any, updates: Any) -> None:
    if ctx.op.type.startswith(("Tensor", "Scatter")):
        ctx.require(tf.rank(updates) > 0, "its updates are a scalar")
    if ctx.attribute("bad_indices_policy") != b"IGNORE":
        _require_in_range(ctx, _are_inside(vectors, shape) | is_empty(updates))


def _scatter(ctx: ImportContext, x: Any, vectors: Any, updates: Any) -> Any:
    _check_scatter(ctx, _shape(x), vectors, updates)
    return ctx.xla(x, vectors, _without_nan(ctx, updates))


def _scatter_into_zeros(ctx: ImportContext, vectors: Any, updates: Any, shape: Any) -> Any:
    _check_scatter(ctx, shape, vectors, updates)
    return ctx.xla(vectors, updates, shape)


def _segments(ctx: ImportContext, x: Any, segments: Any, count: Any) -> Any:
    """A negative segment is dropped."""
    _require_in_range(ctx, (_wide(segments) < _wide(count)) | is_empty(x))
    result = ctx.xla(x, segments, count)
    if x.dtype.is_floating and ctx.op.type.endswith(("Max", "Min")):
        nans = tf.math.unsorted_segment_max(tf.cast(is_nan(x), tf.int32), segments, count)
        return where(nans > 0, math.nan, result)
    return result


def _sparse_to_dense(ctx: ImportContext, indices: Any, shape: Any, *values: Any) -> Any:
    vectors = _wide(indices if rank_of(indices) == 2 else tf.reshape(indices, [-1, 1]))
    _require_in_range(ctx, _is_below(vectors, shape))
    if ctx.attribute("validate_indices"):
        places = tf.reduce_sum(vectors * tf.math.cumprod(_wide(shape), exclusive=True, reverse=True), 1)
        ctx.require(places[:-1] < places[1:], "its indices are repeated or out of order")
    return ctx.xla(indices, shape, *values)


def _count(ctx: ImportContext, x: Any, size: Any, weights: Any) -> Any:
    ctx.require(x >= 0, "it counts a negative number")
    if ctx.op.type == "Bincount":
        x, weights = tf.reshape(x, [-1]), tf.reshape(weights, [-1])
    return ctx.xla(x, size, weights)


def _invert_permutation(ctx: ImportContext, x: Any) -> Any:
    counts = tf.math.unsorted_segment_sum(tf.ones_like(x), x, tf.size(x))
    ctx.require(tf.equal(counts, 1), "its input is not a permutation")
    return ctx.xla(x)


def _reverse_sequence(ctx: ImportContext, x: Any, lengths: Any) -> Any:
    _require_in_range(ctx, _is_below(lengths, _shape(x)[ctx.attribute("seq_dim")] + 1))
    return ctx.xla(x, lengths)


def _roll(ctx: ImportContext, x: Any, shift: Any, axes: Any) -> Any:
    ctx.assume(tf.equal(_wide(tf.cast(shift, tf.int32)), _wide(shift)), "its shift does not fit in int32")
    return ctx.xla(x, shift, axes)


def _unravel(ctx: ImportContext, indices: Any, shape: Any) -> Any:
    _require_in_range(ctx, _is_below(indices, tf.reduce_prod(shape)))
    return ctx.xla(indices, shape)


def _one_hot(ctx: ImportContext, indices: Any, depth: Any, on: Any, off: Any) -> Any:
    """XLA counts in the indices' own type, which may be too narrow for the depth."""
    indices = indices if indices.dtype.size >= 4 else tf.cast(indices, tf.int32)
    return tf.raw_ops.OneHot(
        indices=indices, depth=depth, on_value=on, off_value=off, axis=ctx.attribute("axis")
    )


def _band(ctx: ImportContext, x: Any, below: Any, above: Any) -> Any:
    ctx.require(_wide(tf.stack([below, above])) <= _shape(x)[-2:], "its band is wider than the matrix")
    ctx.assume(_wide(tf.stack([below, above])) >= tf.int32.min, "its band does not fit in int32")
    return ctx.xla(x, below, above)


def _mirror_gradient(ctx: ImportContext, x: Any, padding: Any) -> Any:
    result = ctx.xla(x, padding)
    most = _shape(result)[:, None] - int(ctx.attribute("mode") == b"REFLECT")
    ctx.require(
        (_wide(padding) <= most) & ~is_empty(result) | is_empty(x), "its padding is wider than the tensor"
    )
    return result


def _map_axes(ctx: ImportContext, axes: Any) -> Any:
    rank = len(ctx.attribute("src_format"))
    ctx.assume(_is_below(axes + rank, 2 * rank), "an axis is out of range")
    return ctx.xla(axes)


def _length(items: Any) -> Any:
    return tf.raw_ops.TensorListLength(input_handle=items)


def _read_list(ctx: ImportContext, items: Any, indices: Any, shape: Any) -> Any:
    _require_in_range(ctx, _is_below(indices, _length(items)))
    return ctx.xla(items, indices, shape)


def _stack_list(ctx: ImportContext, items: Any, shape: Any) -> Any:
    if (count := ctx.attribute("num_elements")) >= 0:
        ctx.require(tf.equal(_length(items), count), f"its TensorArray does not have {count} elements")
    return ctx.xla(items, shape)


def _write_list(ctx: ImportContext, items: Any, index: Any, item: Any) -> Any:
    """To XLA a list is one tensor, which is why it cannot grow and its elements have one shape."""
    result = ctx.xla(items, index, item)
    grows = ctx.attribute("resize_if_index_out_of_bounds")
    _require_in_range(ctx, index >= 0 if grows else _is_below(index, _length(result)))
    if grows:
        ctx.assume(index < _length(result), "its TensorArray grows")
    if item.dtype != tf.variant:
        shape = tf.raw_ops.TensorListElementShape(input_handle=result, shape_type=tf.int32)
        ctx.assume(tf.equal(shape, tf.shape(item)), "the elements of its TensorArray differ in shape")
    return result


RULES: Rules = {
    **each(_SAME, as_xla),
    **each("Gather GatherV2 ResourceGather", _gather),
    **{f"ResourceScatter{x}": _scatter_rows for x in ("Add", "Div", "Max", "Min", "Mul", "Sub", "Update")},
    **{f"ResourceScatterNd{x}": _scatter for x in ("Add", "Sub", "Update")},
    **{f"TensorScatter{x}": _scatter for x in ("Add", "Max", "Min", "Sub", "Update")},
    **{f"UnsortedSegment{x}": _segments for x in ("Max", "Min", "Prod", "Sum")},
    **each("Bincount DenseBincount", _count),
    **each("TensorListGather TensorListGetItem", _read_list),
    "DataFormatDimMap": _map_axes,
    "GatherNd": _gather_vectors,
    "InvertPermutation": _invert_permutation,
    "MatrixBandPart": _band,
    "MirrorPadGrad": _mirror_gradient,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "Roll": _roll,
    "ScatterNd": _scatter_into_zeros,
    "Slice": _slice,
    "SparseToDense": _sparse_to_dense,
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_gradient,
    "TensorListSetItem": _write_list,
    "TensorListStack": _stack_list,
    "UnravelIndex": _unravel,
}
