"""Handlers of dots and convolutions. Precision attributes are ignored: all run at full precision."""

from dataclasses import replace

from tensorweld.errors import ShapeError
from tensorweld.frontends.stablehlo.reductions import read_sliding
from tensorweld.frontends.stablehlo.site import Fields, Handlers, Site
from tensorweld.ir import ops
from tensorweld.ir.graph import Op, Value
from tensorweld.ir.ops.checks import check_axes, check_lengths
from tensorweld.ir.types import Axes, DType, Kind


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


def _contract(site: Site, op: Op, lhs: Value, rhs: Value) -> Value:
    b, result = site.b, site.result_dtype()
    dtype = _working_dtype(lhs.dtype, rhs.dtype, result)
    return b.convert(b.add(op, b.convert(lhs, dtype), b.convert(rhs, dtype)), result)


def _dot_general(site: Site) -> Value:
    numbers = site.fields("dot_dimension_numbers")
    roles = "lhs_contracting", "rhs_contracting", "lhs_batching", "rhs_batching"
    op = ops.Dot(*(numbers.integers(f"{role}_dimensions", ()) for role in roles))
    return _contract(site, op, *site.take(2))


def _dot(site: Site) -> Value:
    lhs, rhs = site.take(2)
    return _contract(site, ops.Dot((lhs.rank - 1,), (0,)), lhs, rhs)


def _batch_space_feature(numbers: Fields, tensor: str) -> Axes:
    space = numbers.integers(f"{tensor}_spatial_dimensions", ())
    return (
        numbers.integer(f"{tensor}_batch_dimension", 0),
        *space,
        numbers.integer(f"{tensor}_feature_dimension", 0),
    )


def _convolution(site: Site) -> Value:
    b, numbers = site.b, site.fields("dimension_numbers")
    x, kernel = site.take(2)
    features = (numbers.integer(f"kernel_{end}_feature_dimension", 0) for end in ("input", "output"))
    x = b.transpose(x, _batch_space_feature(numbers, "input"))
    kernel = b.transpose(kernel, (*numbers.integers("kernel_spatial_dimensions", ()), *features))
    reversal = site.integers("window_reversal", (0,) * (x.rank - 2))
    check_lengths(x.rank - 2, window_reversal=reversal)
    if any(reversal):
        kernel = b.add(ops.Reverse(tuple(axis for axis, flag in enumerate(reversal) if flag)), kernel)
    sliding = read_sliding(site, x.rank - 2, "lhs_dilation", "rhs_dilation")
    op = ops.Convolution(
        sliding, site.integer("feature_group_count", 1), site.integer("batch_group_count", 1)
    )
    places = _batch_space_feature(numbers, "output")
    check_lengths(x.rank, the_output_layout=places)
    check_axes(places, x.rank)
    return b.transpose(_contract(site, op, x, kernel), tuple(map(places.index, range(x.rank))))


def _dynamic_conv(site: Site) -> Value:
    x, kernel, padding = site.take(3)
    if padding.shape != (x.rank - 2, 2):
        raise ShapeError(f"the padding must have a low and a high for each spatial axis, not {padding.type}")
    return _convolution(replace(site.with_attributes(padding=[*site.known(padding)]), items=[x, kernel]))


OPS: Handlers = {
    "stablehlo.convolution": _convolution,
    "stablehlo.dot": _dot,
    "stablehlo.dot_general": _dot_general,
    "stablehlo.dynamic_conv": _dynamic_conv,
}
