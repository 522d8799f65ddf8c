"""Handlers of the ops that combine or order elements: reductions, scatters, sorts and products."""

from collections.abc import Sequence
from dataclasses import replace

from tensorweld.errors import ShapeError
from tensorweld.formats.stablehlo.context import Fields, Handlers, ImportContext
from tensorweld.formats.stablehlo.movement import read_index_axes
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Op, Value
from tensorweld.ir.ops.checks import check_axes, check_lengths
from tensorweld.ir.types import Axes, DType, Kind
from tensorweld.library.pooling import select_and_scatter


def read_sliding(ctx: ImportContext, rank: int, input_dilation: str, window_dilation: str) -> ops.Sliding:
    """Windowed ops share these attributes, but for what they call the dilations."""
    ones = (1,) * rank
    padding = ctx.integers("padding", (0, 0) * rank)
    return ops.Sliding(
        strides=ctx.integers("window_strides", ones),
        low=padding[0::2],
        high=padding[1::2],
        input_dilation=ctx.integers(input_dilation, ones),
        window_dilation=ctx.integers(window_dilation, ones),
    )


def _body(ctx: ImportContext) -> Graph:
    return ctx.scalar_region(ctx.take_regions(1)[0])


def promoted(b: Builder, operands: Sequence[Value], body: Graph) -> list[Value]:
    """The spec lets a region work in wider types than the operands have."""
    if not operands or len(operands) != len(body.parameters):
        raise ShapeError(f"the region takes {len(body.parameters)} values, for {len(operands)} operands")
    pairs = list(zip(operands, body.parameter_types, strict=True))
    for x, element in pairs:
        same_kind = x.dtype.kind is element.dtype.kind or (x.dtype.is_integer and element.dtype.is_integer)
        if not same_kind or x.dtype.bits > element.dtype.bits:
            raise ShapeError(f"the region takes {element.dtype}, which {x.dtype} cannot be widened to")
    return [b.convert(x, element.dtype) for x, element in pairs]


def _reduce(ctx: ImportContext) -> Sequence[Value]:
    body = _body(ctx)
    op = ops.Reduce(tuple(sorted(ctx.integers("dimensions"))))
    return ctx.b.node(op, promoted(ctx.b, ctx.operands, body), [body])


def _reduce_window(ctx: ImportContext) -> Sequence[Value]:
    body, window = _body(ctx), ctx.integers("window_dimensions")
    op = ops.ReduceWindow(window, read_sliding(ctx, len(window), "base_dilations", "window_dilations"))
    return ctx.b.node(op, promoted(ctx.b, ctx.operands, body), [body])


def _scatter(ctx: ImportContext) -> Sequence[Value]:
    body, operands = _body(ctx), ctx.operands
    names = "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"
    batch = "input_batching_dims", "scatter_indices_batching_dims"
    axes = read_index_axes(ctx.fields("scatter_dimension_numbers"), *names, *batch)
    count = len(operands) // 2
    data = promoted(ctx.b, operands[:count] + operands[count + 1 :], body)
    return ctx.b.node(ops.Scatter(axes), [*data[:count], operands[count], *data[count:]], [body])


def _select_and_scatter(ctx: ImportContext) -> Value:
    x, source, initial = ctx.take(3)
    select, scatter = map(ctx.scalar_region, ctx.take_regions(2))
    window, strides = (ctx.integers(f"window_{name}", (1,) * x.rank) for name in ("dimensions", "strides"))
    padding = ctx.integers("padding", (0, 0) * x.rank)
    geometry = window, strides, padding[0::2], padding[1::2]
    return select_and_scatter(ctx.b, x, source, initial, select, scatter, *geometry)


def _sort(ctx: ImportContext) -> Sequence[Value]:
    operands, axis = ctx.operands, ctx.integer("dimension", -1)
    if axis < 0 and operands:
        axis += operands[0].rank
    return ctx.b.node(ops.Sort(axis), operands, [_body(ctx)])


# Handlers of dots and convolutions. Precision attributes are ignored: all run at full precision.


def _working_dtype(lhs: DType, rhs: DType, result: DType) -> DType:
    """The type to multiply in: the result's, unless converting to it would round an operand."""
    inexact = {dtype for dtype in (lhs, rhs) if dtype.kind in Kind.INEXACT}
    if inexact <= {result}:
        return result
    every = (*inexact, result)
    bits = max(32, *(dtype.real.bits for dtype in every))
    if any(dtype.is_complex for dtype in every):
        return DType.sized(Kind.COMPLEX, 2 * bits)
    return DType.sized(Kind.FLOAT, bits)


def _contract(ctx: ImportContext, op: Op, lhs: Value, rhs: Value) -> Value:
    b, result = ctx.b, ctx.result_dtype()
    dtype = _working_dtype(lhs.dtype, rhs.dtype, result)
    return b.convert(b.add(op, b.convert(lhs, dtype), b.convert(rhs, dtype)), result)


def _dot_general(ctx: ImportContext) -> Value:
    numbers = ctx.fields("dot_dimension_numbers")
    roles = "lhs_contracting", "rhs_contracting", "lhs_batching", "rhs_batching"
    op = ops.Dot(*(numbers.integers(f"{role}_dimensions", ()) for role in roles))
    return _contract(ctx, op, *ctx.take(2))


def _dot(ctx: ImportContext) -> Value:
    lhs, rhs = ctx.take(2)
    return _contract(ctx, ops.Dot((lhs.rank - 1,), (0,)), lhs, rhs)


def _batch_space_feature(numbers: Fields, tensor: str) -> Axes:
    space = numbers.integers(f"{tensor}_spatial_dimensions", ())
    return (
        numbers.integer(f"{tensor}_batch_dimension", 0),
        *space,
        numbers.integer(f"{tensor}_feature_dimension", 0),
    )


def _convolution(ctx: ImportContext) -> Value:
    b, numbers = ctx.b, ctx.fields("dimension_numbers")
    x, kernel = ctx.take(2)
    features = (numbers.integer(f"kernel_{end}_feature_dimension", 0) for end in ("input", "output"))
    x = b.transpose(x, _batch_space_feature(numbers, "input"))
    kernel = b.transpose(kernel, (*numbers.integers("kernel_spatial_dimensions", ()), *features))
    reversal = ctx.integers("window_reversal", (0,) * (x.rank - 2))
    check_lengths(x.rank - 2, window_reversal=reversal)
    if any(reversal):
        kernel = b.add(ops.Reverse(tuple(axis for axis, flag in enumerate(reversal) if flag)), kernel)
    sliding = read_sliding(ctx, x.rank - 2, "lhs_dilation", "rhs_dilation")
    op = ops.Convolution(sliding, ctx.integer("feature_group_count", 1), ctx.integer("batch_group_count", 1))
    places = _batch_space_feature(numbers, "output")
    check_lengths(x.rank, the_output_layout=places)
    check_axes(places, x.rank)
    return b.transpose(_contract(ctx, op, x, kernel), tuple(map(places.index, range(x.rank))))


def _dynamic_conv(ctx: ImportContext) -> Value:
    x, kernel, padding = ctx.take(3)
    if padding.shape != (x.rank - 2, 2):
        raise ShapeError(f"the padding must have a low and a high for each spatial axis, not {padding.type}")
    return _convolution(replace(ctx.with_attributes(padding=[*ctx.known(padding)]), items=[x, kernel]))


OPS: Handlers = {
    "stablehlo.reduce": _reduce,
    "stablehlo.reduce_window": _reduce_window,
    "stablehlo.scatter": _scatter,
    "stablehlo.sort": _sort,
    "stablehlo.convolution": _convolution,
    "stablehlo.dot": _dot,
    "stablehlo.dot_general": _dot_general,
    "stablehlo.dynamic_conv": _dynamic_conv,
    "stablehlo.select_and_scatter": _select_and_scatter,
}
