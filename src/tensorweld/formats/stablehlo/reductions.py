"""Handlers of the ops that combine or order elements: reductions, sorts, products and factorisations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from tensorweld.errors import ShapeError
from tensorweld.formats.stablehlo.context import Fields, Handlers, ImportContext
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Op, Value
from tensorweld.ir.ops.checks import check_axes, check_lengths
from tensorweld.ir.types import Axes, DType, Kind
from tensorweld.library import linalg
from tensorweld.library.linalg import Transpose
from tensorweld.library.tensor import Tensor

# Handlers of the ops that combine or order elements with a region.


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
    numbers = ctx.fields("scatter_dimension_numbers")
    axes = ops.IndexAxes(
        window=numbers.integers("update_window_dims", ()),
        collapsed=numbers.integers("inserted_window_dims", ()),
        indexed=numbers.integers("scatter_dims_to_operand_dims", ()),
        vector=numbers.integer("index_vector_dim", 0),
        operand_batch=numbers.integers("input_batching_dims", ()),
        indices_batch=numbers.integers("scatter_indices_batching_dims", ()),
    )
    count = len(operands) // 2
    data = promoted(ctx.b, operands[:count] + operands[count + 1 :], body)
    return ctx.b.node(ops.Scatter(axes), [*data[:count], operands[count], *data[count:]], [body])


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


# Handlers of linear algebra: two ops, jaxlib's LAPACK calls and XLA's own custom calls.
#
# The calls' layouts are ignored. They say how a library wants its buffers, not what the tensors hold.

T = TypeVar("T")


def _cholesky(ctx: ImportContext) -> Value:
    return linalg.cholesky(ctx.b, ctx.operand, lower=ctx.flag("lower", False))[0]


def _triangular_solve(ctx: ImportContext) -> Value:
    return linalg.triangular_solve(
        ctx.b,
        *ctx.take(2),
        left_side=ctx.flag("left_side"),
        lower=ctx.flag("lower"),
        unit_diagonal=ctx.flag("unit_diagonal"),
        transpose=Transpose(ctx.choice("transpose_a", [member.value for member in Transpose])),
    )


def _option(ctx: ImportContext, name: str, meanings: Mapping[str, T]) -> T:
    """What one of LAPACK's one-letter options means. It is written as the letter's code."""
    config = ctx.fields(
        "mhlo.backend_config" if "mhlo.backend_config" in ctx.attributes else "backend_config"
    )
    code = config.integer(name)
    for letter, meaning in meanings.items():
        if ord(letter) == code:
            return meaning
    choices = ", ".join(f"{ord(letter)} ({letter})" for letter in meanings)
    raise ShapeError(f"the option {name} must be one of {choices}, not {code}")


def _is_lower(ctx: ImportContext) -> bool:
    return _option(ctx, "uplo", {"L": True, "U": False})


def _potrf(ctx: ImportContext) -> tuple[Value, ...]:
    return linalg.cholesky(ctx.b, ctx.operand, lower=_is_lower(ctx))


def _trsm(ctx: ImportContext) -> Value:
    transposes = {"N": Transpose.NONE, "T": Transpose.TRANSPOSE, "C": Transpose.ADJOINT}
    return linalg.triangular_solve(
        ctx.b,
        *ctx.take(2),
        left_side=_option(ctx, "side", {"L": True, "R": False}),
        lower=_is_lower(ctx),
        unit_diagonal=_option(ctx, "diag", {"U": True, "N": False}),
        transpose=_option(ctx, "trans_x", transposes),
    )


def _getrf(ctx: ImportContext) -> tuple[Value, ...]:
    lu = linalg.lu(ctx.b, ctx.operand)
    return lu.factors, (Tensor(ctx.b, lu.pivots) + 1).value, lu.info  # Fortran counts from 1.


def _lu_decomposition(ctx: ImportContext) -> tuple[Value, ...]:
    lu = linalg.lu(ctx.b, ctx.operand)
    return lu.factors, lu.pivots, lu.permutation


def _qr(ctx: ImportContext) -> tuple[Value, ...]:
    return linalg.qr(ctx.b, ctx.operand)


def _householder_product(ctx: ImportContext) -> Value:
    return linalg.householder_product(ctx.b, *ctx.take(2))


def _syevd(ctx: ImportContext) -> tuple[Value, ...]:
    return linalg.eigh(ctx.b, ctx.operand, lower=_is_lower(ctx))


def _eigh(ctx: ImportContext) -> tuple[Value, ...]:
    """The configuration is "lower,sort,iterations,tolerance". We always iterate to full precision."""
    config = ctx.text("backend_config")
    flags = config.split(",")[:2]
    if len(flags) != 2 or not set(flags) <= {"0", "1"}:
        raise ShapeError(f'the configuration of @Eigh must be like "1,1,100,1e-6", not "{config}"')
    return linalg.eigh(ctx.b, ctx.operand, lower=flags[0] == "1", sort=flags[1] == "1")[:2]


def _gesdd(ctx: ImportContext) -> tuple[Value, ...]:
    """The first result is the operand's buffer, which LAPACK leaves with no particular contents."""
    a = ctx.operand
    full_matrices = _option(ctx, "mode", {"A": True, "S": False, "N": None})
    if full_matrices is not None:
        u, s, vh, info = linalg.svd(ctx.b, a, full_matrices=full_matrices)
        return a, s, u, vh, info
    s, info = linalg.singular_values(ctx.b, a)
    u, vh = (ctx.b.full(0, a.dtype, ctx.result_type(index).shape) for index in (2, 3))
    return a, s, u, vh, info


def _gtsv(ctx: ImportContext) -> tuple[Value, ...]:
    """LAPACK leaves the factor U in the buffers of the three diagonals."""
    diagonal, above, far_above, x, info = linalg.tridiagonal_solve(ctx.b, *ctx.take(4))
    below = Tensor(ctx.b, far_above).pad(-1, 1, -1).value
    return below, diagonal, above, x, info


def _lapack(routines: Handlers, letters: str = "sdcz") -> Handlers:
    """Names each routine as jaxlib does, for each of LAPACK's letters for an element type."""
    return {f"lapack_{letter}{name}_ffi": entry for name, entry in routines.items() for letter in letters}


_FOR_EVERY_TYPE: Handlers = {
    "geqrf": _qr,
    "gesdd": _gesdd,
    "gesvd": _gesdd,
    "getrf": _getrf,
    "gtsv": _gtsv,
    "potrf": _potrf,
    "trsm": _trsm,
}


CUSTOM_CALLS: Handlers = {
    **_lapack(_FOR_EVERY_TYPE),
    **_lapack({"orgqr": _householder_product, "syevd": _syevd}, "sd"),
    **_lapack({"ungqr": _householder_product, "heevd": _syevd}, "cz"),
    "Eigh": _eigh,
    "LuDecomposition": _lu_decomposition,
    "ProductOfElementaryHouseholderReflectors": _householder_product,
    "Qr": _qr,
}


OPS: Handlers = {
    "stablehlo.reduce": _reduce,
    "stablehlo.reduce_window": _reduce_window,
    "stablehlo.scatter": _scatter,
    "stablehlo.sort": _sort,
    "stablehlo.convolution": _convolution,
    "stablehlo.dot": _dot,
    "stablehlo.dot_general": _dot_general,
    "stablehlo.dynamic_conv": _dynamic_conv,
    "stablehlo.cholesky": _cholesky,
    "stablehlo.triangular_solve": _triangular_solve,
}
