"""Handlers of the ops that make, move or index elements. A dynamic_* op is its static twin."""

from tensorweld.errors import ShapeError
from tensorweld.formats.stablehlo.context import Handlers, Site
from tensorweld.formats.stablehlo.literals import decode_list
from tensorweld.formats.stablehlo.syntax import Dense, Tensor
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.ops.checks import check_axes
from tensorweld.ir.types import DType, Kind, Shape, TensorType


def _constant(site: Site) -> Value:
    site.take(0)
    dense = site.get("value")
    if not isinstance(dense, Dense) or dense.array is None or not isinstance(dense.type, Tensor):
        raise ShapeError("the value of a constant must be a tensor literal")
    value = site.b.constant(dense.array)
    return (
        value if value.shape else site.b.broadcast(value, tuple(size or 0 for size in dense.type.shape), ())
    )


def _constant_like(site: Site) -> Value:
    x, value, dtype = site.operand, site.get("value"), site.result_dtype()
    if isinstance(value, Dense) and value.array is not None:
        return site.b.broadcast(site.b.constant(value.array), x.shape, ())
    if dtype.kind not in Kind.BITS:
        raise ShapeError(f"the value must be a number of the type {dtype}")
    scalar = decode_list(str(site.integer("value")), TensorType(dtype))
    return site.b.broadcast(site.b.constant(scalar), x.shape, ())


def _iota(site: Site) -> Value:
    site.take(0)
    return site.b.add(ops.Iota(site.result_type(), site.integer("iota_dimension")))


def _dynamic_iota(site: Site) -> Value:
    shape = site.known_shape(site.operand)
    return site.b.add(ops.Iota(TensorType(site.result_dtype(), shape), site.integer("iota_dimension")))


def _broadcast(site: Site) -> Value:
    x, sizes = site.operand, site.integers("broadcast_sizes")
    return site.b.broadcast(x, sizes + x.shape, tuple(range(len(sizes), len(sizes) + x.rank)))


def _broadcast_in_dim(site: Site) -> Value:
    return site.b.broadcast(site.operand, site.result_type().shape, site.integers("broadcast_dimensions"))


def _dynamic_broadcast_in_dim(site: Site) -> Value:
    x, shape = site.take(2)
    return site.b.broadcast(x, site.known(shape), site.integers("broadcast_dimensions"))


def _reshape(site: Site) -> Value:
    return site.b.reshape(site.operand, site.result_type().shape)


def _dynamic_reshape(site: Site) -> Value:
    x, shape = site.take(2)
    return site.b.reshape(x, site.known(shape))


def _transpose(site: Site) -> Value:
    return site.b.transpose(site.operand, site.integers("permutation"))


def _reverse(site: Site) -> Value:
    return site.b.add(ops.Reverse(site.integers("dimensions")), site.operand)


def _slice(site: Site) -> Value:
    bounds = map(site.integers, ("start_indices", "limit_indices", "strides"))
    return site.b.add(ops.Slice(*bounds), site.operand)


def _real_dynamic_slice(site: Site) -> Value:
    b = site.b
    x, starts, limits, strides = site.take(4)
    # JAX writes a dynamic_slice of open size as a run-time start, and that start plus the size.
    if limits.op == ops.Apply(ops.Fn.ADD) and starts in limits.operands and starts.shape == (x.rank,):
        sizes = limits.operands[limits.operands[0] is starts]
        if site.scope.constant(starts) is None and set(site.known(strides)) <= {1}:
            each = [b.reshape(b.slice_axis(starts, 0, axis, axis + 1), ()) for axis in range(x.rank)]
            return b.add(ops.DynamicSlice(site.known(sizes)), x, *each)
    return b.add(ops.Slice(*map(site.known, (starts, limits, strides))), x)


def _pad(site: Site) -> Value:
    edges = map(site.integers, ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return site.b.add(ops.Pad(*edges), *site.take(2))


def _dynamic_pad(site: Site) -> Value:
    x, fill, *edges = site.take(5)
    return site.b.add(ops.Pad(*map(site.known, edges)), x, fill)


def _concatenate(site: Site) -> Value:
    return site.b.add(ops.Concatenate(site.integer("dimension")), *site.operands)


def _get_dimension_size(site: Site) -> Value:
    x, axis = site.operand, site.integer("dimension")
    check_axes((axis,), x.rank)
    if x.shape[axis] > DType.I32.limits[1]:
        raise ShapeError(f"the size {x.shape[axis]} does not fit in the i32 that {site.name} gives")
    return site.b.full(x.shape[axis], DType.I32)


def _set_dimension_size(site: Site) -> Value:
    (x, size), axis = site.take(2), site.integer("dimension")
    check_axes((axis,), x.rank)
    return site.b.slice_axis(x, axis, 0, site.known_size(size))


def _dynamic_slice(site: Site) -> Value:
    return site.b.add(ops.DynamicSlice(site.integers("slice_sizes")), *site.operands)


def _dynamic_update_slice(site: Site) -> Value:
    return site.b.add(ops.DynamicUpdateSlice(), *site.operands)


def _gather_slices(site: Site, x: Value, indices: Value, sizes: Shape) -> Value:
    numbers = site.fields("dimension_numbers")
    axes = ops.IndexAxes(
        window=numbers.integers("offset_dims", ()),
        collapsed=numbers.integers("collapsed_slice_dims", ()),
        indexed=numbers.integers("start_index_map", ()),
        vector=numbers.integer("index_vector_dim", 0),
        operand_batch=numbers.integers("operand_batching_dims", ()),
        indices_batch=numbers.integers("start_indices_batching_dims", ()),
    )
    return site.b.add(ops.Gather(axes, sizes), x, indices)


def _gather(site: Site) -> Value:
    x, indices = site.take(2)
    return _gather_slices(site, x, indices, site.integers("slice_sizes"))


def _dynamic_gather(site: Site) -> Value:
    x, indices, sizes = site.take(3)
    return _gather_slices(site, x, indices, site.known(sizes))


OPS: Handlers = {
    "stablehlo.broadcast": _broadcast,
    "stablehlo.broadcast_in_dim": _broadcast_in_dim,
    "stablehlo.concatenate": _concatenate,
    "stablehlo.constant": _constant,
    "stablehlo.dynamic_broadcast_in_dim": _dynamic_broadcast_in_dim,
    "stablehlo.dynamic_gather": _dynamic_gather,
    "stablehlo.dynamic_iota": _dynamic_iota,
    "stablehlo.dynamic_pad": _dynamic_pad,
    "stablehlo.dynamic_reshape": _dynamic_reshape,
    "stablehlo.dynamic_slice": _dynamic_slice,
    "stablehlo.dynamic_update_slice": _dynamic_update_slice,
    "stablehlo.gather": _gather,
    "stablehlo.get_dimension_size": _get_dimension_size,
    "stablehlo.iota": _iota,
    "stablehlo.pad": _pad,
    "stablehlo.real_dynamic_slice": _real_dynamic_slice,
    "stablehlo.reshape": _reshape,
    "stablehlo.reverse": _reverse,
    "stablehlo.set_dimension_size": _set_dimension_size,
    "stablehlo.slice": _slice,
    "stablehlo.transpose": _transpose,
    "chlo.constant": _constant,
    "chlo.constant_like": _constant_like,
    "sdy.constant": _constant,
}
