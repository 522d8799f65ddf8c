"""Handlers of the ops that make, move or index elements. A dynamic_* op is its static twin."""

from tensorweld.errors import ShapeError
from tensorweld.formats.stablehlo.context import Fields, Handlers, ImportContext
from tensorweld.formats.stablehlo.literals import decode_list
from tensorweld.formats.stablehlo.syntax import Dense, Tensor
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops.checks import check_axes
from tensorweld.ir.sizes import larger, smaller
from tensorweld.ir.types import Axes, DType, Kind, Shape, TensorType, pick


def _constant(ctx: ImportContext) -> Value:
    ctx.take(0)
    dense = ctx.get("value")
    if not isinstance(dense, Dense) or dense.array is None or not isinstance(dense.type, Tensor):
        raise ShapeError("the value of a constant must be a tensor literal")
    if dense.array.dtype == object:  # Of formulas, as tensorflow/symbolic/bridged.py makes.
        parts = [ctx.b.full(size, dense.type.dtype, (1,)) for size in dense.array.flat]
        value = ctx.b.reshape(ctx.b.add(ops.Concatenate(0), *parts), dense.array.shape)
    else:
        value = ctx.b.constant(dense.array)
    return value if value.shape else ctx.b.broadcast(value, tuple(size or 0 for size in dense.type.shape), ())


def _constant_like(ctx: ImportContext) -> Value:
    x, value, dtype = ctx.operand, ctx.get("value"), ctx.result_dtype()
    if isinstance(value, Dense) and value.array is not None:
        return ctx.b.broadcast(ctx.b.constant(value.array), x.shape, ())
    if dtype.kind not in Kind.BITS:
        raise ShapeError(f"the value must be a number of the type {dtype}")
    scalar = decode_list(str(ctx.integer("value")), TensorType(dtype))
    return ctx.b.broadcast(ctx.b.constant(scalar), x.shape, ())


def _iota(ctx: ImportContext) -> Value:
    ctx.take(0)
    return ctx.b.add(ops.Iota(ctx.result_type(), ctx.integer("iota_dimension")))


def _dynamic_iota(ctx: ImportContext) -> Value:
    shape = ctx.known_shape(ctx.operand)
    return ctx.b.add(ops.Iota(TensorType(ctx.result_dtype(), shape), ctx.integer("iota_dimension")))


def _broadcast(ctx: ImportContext) -> Value:
    x, sizes = ctx.operand, ctx.integers("broadcast_sizes")
    return ctx.b.broadcast(x, sizes + x.shape, tuple(range(len(sizes), len(sizes) + x.rank)))


def _broadcast_in_dim(ctx: ImportContext) -> Value:
    return stretched(ctx.b, ctx.operand, ctx.result_type().shape, ctx.integers("broadcast_dimensions"))


def _dynamic_broadcast_in_dim(ctx: ImportContext) -> Value:
    x, shape = ctx.take(2)
    return stretched(ctx.b, x, ctx.known(shape), ctx.integers("broadcast_dimensions"))


def stretched(b: Builder, x: Value, shape: Shape, axes: Axes) -> Value:
    """A broadcast in which an open dimension may turn out to be 1. The IR stretches only a literal 1."""
    if not x.type.is_static and len(axes) == x.rank and all(0 <= axis < len(shape) for axis in axes):
        pairs = zip(x.shape, pick(shape, axes), strict=True)
        x = b.reshape(x, tuple(1 if size != whole and size == 1 else size for size, whole in pairs))
    return b.broadcast(x, shape, axes)


def _dynamic_reshape(ctx: ImportContext) -> Value:
    x, shape = ctx.take(2)
    return ctx.b.reshape(x, ctx.known(shape))


def _slice(ctx: ImportContext) -> Value:
    bounds = map(ctx.integers, ("start_indices", "limit_indices", "strides"))
    return ctx.b.add(ops.Slice(*bounds), ctx.operand)


def _real_dynamic_slice(ctx: ImportContext) -> Value:
    b = ctx.b
    x, starts, limits, strides = ctx.take(4)
    # JAX writes a dynamic_slice of open size as a run-time start, and that start plus the size.
    if limits.op == ops.Apply(ops.Fn.ADD) and starts in limits.operands and starts.shape == (x.rank,):
        sizes = limits.operands[limits.operands[0] is starts]
        if ctx.scope.constant(starts) is None and all(step == 1 for step in ctx.known(strides)):
            each = [b.reshape(b.slice_axis(starts, 0, axis, axis + 1), ()) for axis in range(x.rank)]
            return b.add(ops.DynamicSlice(ctx.known(sizes)), x, *each)
    return b.add(ops.Slice(*map(ctx.known, (starts, limits, strides))), x)


def _pad(ctx: ImportContext) -> Value:
    edges = map(ctx.integers, ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return ctx.b.add(ops.Pad(*edges), *ctx.take(2))


def _dynamic_pad(ctx: ImportContext) -> Value:
    x, fill, *edges = ctx.take(5)
    return ctx.b.add(ops.Pad(*map(ctx.known, edges)), x, fill)


def _get_dimension_size(ctx: ImportContext) -> Value:
    x, axis = ctx.operand, ctx.integer("dimension")
    check_axes((axis,), x.rank)
    if x.shape[axis] > DType.I32.limits[1]:
        raise ShapeError(f"the size {x.shape[axis]} does not fit in the i32 that {ctx.name} gives")
    return ctx.b.full(x.shape[axis], DType.I32)


def _set_dimension_size(ctx: ImportContext) -> Value:
    (x, size), axis = ctx.take(2), ctx.integer("dimension")
    check_axes((axis,), x.rank)
    return ctx.b.slice_axis(x, axis, 0, ctx.known_size(size, x.shape[axis]))


def _dynamic_slice(ctx: ImportContext) -> Value:
    return ctx.b.add(ops.DynamicSlice(ctx.integers("slice_sizes")), *ctx.operands)


def read_index_axes(numbers: Fields, *names: str) -> ops.IndexAxes:
    """Gathers and scatters have the same fields, under other names."""
    window, collapsed, indexed, operand_batch, indices_batch = (numbers.integers(name, ()) for name in names)
    vector = numbers.integer("index_vector_dim", 0)
    return ops.IndexAxes(window, collapsed, indexed, vector, operand_batch, indices_batch)


def _gather_slices(ctx: ImportContext, x: Value, indices: Value, sizes: Shape) -> Value:
    names = "offset_dims", "collapsed_slice_dims", "start_index_map"
    batch = "operand_batching_dims", "start_indices_batching_dims"
    axes = read_index_axes(ctx.fields("dimension_numbers"), *names, *batch)
    return ctx.b.add(ops.Gather(axes, sizes), x, indices)


def _gather(ctx: ImportContext) -> Value:
    x, indices = ctx.take(2)
    return _gather_slices(ctx, x, indices, ctx.integers("slice_sizes"))


def _dynamic_gather(ctx: ImportContext) -> Value:
    x, indices, sizes = ctx.take(3)
    gathered = _gather_slices(ctx, x, indices, ctx.known(sizes))
    return _as_slice(ctx, gathered) or gathered


def _as_slice(ctx: ImportContext, gathered: Value) -> Value | None:
    """JAX writes `x[1:-1]` as a gather of one window, if the size is open."""
    op, (x, indices) = gathered.op, gathered.operands
    assert isinstance(op, ops.Gather)
    if indices.rank != 1 or op.axes.vector != 0 or not ctx.scope.has_symbols:
        return None
    if (given := ctx.scope.formulas(indices)) is None:
        return None
    starts = [0] * x.rank
    for axis, start in zip(op.axes.indexed, given, strict=True):
        starts[axis] = smaller(larger(start, 0), x.shape[axis] - op.sizes[axis])
    limits = tuple(start + size for start, size in zip(starts, op.sizes, strict=True))
    window = ctx.b.add(ops.Slice(tuple(starts), limits, (1,) * x.rank), x)
    return ctx.b.reshape(window, gathered.shape)


OPS: Handlers = {
    "stablehlo.broadcast": _broadcast,
    "stablehlo.broadcast_in_dim": _broadcast_in_dim,
    "stablehlo.concatenate": lambda ctx: ctx.b.add(ops.Concatenate(ctx.integer("dimension")), *ctx.operands),
    "stablehlo.constant": _constant,
    "stablehlo.dynamic_broadcast_in_dim": _dynamic_broadcast_in_dim,
    "stablehlo.dynamic_gather": _dynamic_gather,
    "stablehlo.dynamic_iota": _dynamic_iota,
    "stablehlo.dynamic_pad": _dynamic_pad,
    "stablehlo.dynamic_reshape": _dynamic_reshape,
    "stablehlo.dynamic_slice": _dynamic_slice,
    "stablehlo.dynamic_update_slice": lambda ctx: ctx.b.add(ops.DynamicUpdateSlice(), *ctx.operands),
    "stablehlo.gather": _gather,
    "stablehlo.get_dimension_size": _get_dimension_size,
    "stablehlo.iota": _iota,
    "stablehlo.pad": _pad,
    "stablehlo.real_dynamic_slice": _real_dynamic_slice,
    "stablehlo.reshape": lambda ctx: ctx.b.reshape(ctx.operand, ctx.result_type().shape),
    "stablehlo.reverse": lambda ctx: ctx.b.add(ops.Reverse(ctx.integers("dimensions")), ctx.operand),
    "stablehlo.set_dimension_size": _set_dimension_size,
    "stablehlo.slice": _slice,
    "stablehlo.transpose": lambda ctx: ctx.b.transpose(ctx.operand, ctx.integers("permutation")),
    "chlo.constant": _constant,
    "chlo.constant_like": _constant_like,
    "sdy.constant": _constant,
}
