"""Rules for elementwise ops, casts, reductions, orderings and linear algebra."""

import math
from collections.abc import Sequence
from typing import Any, Final

import numpy as np
import tensorflow as tf

from tensorweld.ir.ops import Fault
from tensorweld.tensorflow import private
from tensorweld.tensorflow.rules import context
from tensorweld.tensorflow.rules.context import ImportContext, each, is_empty, is_nan, shape_of, where

_SAME: Final = """
    Abs Add AddN AddV2 All Angle Any ApproximateEqual Atan2 BesselI0 BesselI0e BesselI1 BesselI1e Bitcast
    BitwiseAnd BitwiseOr BitwiseXor Ceil Complex ComplexAbs Conj Cos Cosh Cross Cumprod Cumsum Digamma Elu
    Equal Erfc Erfinv Exp Expm1 Floor Greater GreaterEqual Imag Invert IsFinite IsInf IsNan L2Loss LeakyRelu
    LeakyReluGrad Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Max Maximum Min Minimum Mul
    MulNoNan Neg NextAfter NotEqual OnesLike PopulationCount Prod Range Real Relu Relu6 Rint Round Select
    SelectV2 Selu Sigmoid SigmoidGrad Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt Square
    SquaredDifference Sub Sum Tan Tanh TanhGrad ToBool Xlog1py Xlogy ZerosLike
"""
_SELU_SCALE, _SELU_SCALED_ALPHA = 1.0507009873554805, 1.7580993408473768
_WIDEST_VECTOR: Final = 64  # Elements.

_SAME_PRODUCTS: Final = """
    BatchMatMul BatchMatMulV2 BatchMatMulV3 Cholesky Einsum FFT FFT2D FFT3D IFFT IFFT2D IFFT3D IRFFT IRFFT2D
    IRFFT3D MatMul MatrixTriangularSolve RFFT RFFT2D RFFT3D TridiagonalMatMul TridiagonalSolve
"""
_LAPACK_LETTERS: Final = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_NOISE: Final = 4  # A pivot of so few rounding errors may be exactly zero to TensorFlow.


def _divide(ctx: ImportContext, *inputs: Any) -> Any:
    divisor = inputs[-1]
    if ctx.op.type == "FloorDiv" and divisor.dtype.is_floating:
        return tf.floor(inputs[0] / divisor)
    result = ctx.xla(*inputs)
    if divisor.dtype.is_integer:
        ctx.require(tf.not_equal(divisor, 0) | is_empty(result), "an integer is divided by zero")
    if divisor.dtype.is_complex:
        ctx.assume(~tf.math.is_inf(tf.abs(divisor)), "a complex divisor is infinite")
    return result


def _power(ctx: ImportContext, x: Any, exponent: Any) -> Any:
    result = ctx.xla(x, exponent)
    if x.dtype.is_integer:
        ctx.require((exponent >= 0) | is_empty(result), "an integer is raised to a negative power")
    return result


def _shift(ctx: ImportContext, x: Any, count: Any) -> Any:
    return ctx.xla(x, tf.minimum(tf.maximum(count, 0), 8 * x.dtype.size - 1))


def _with_branch_cut(ctx: ImportContext, x: Any) -> Any:
    result = ctx.xla(x)
    if x.dtype.is_complex:
        for part in tf.math.real(x), tf.math.imag(x):
            ctx.assume(tf.not_equal(part, 0) | (1 / part > 0), "a complex input has a negative zero")
        ctx.assume(tf.math.is_finite(tf.abs(x) + tf.abs(result)), "a complex value is not finite")
    return result


def _erf(ctx: ImportContext, x: Any) -> Any:
    if x.dtype == tf.float64:
        ctx.assume(~tf.math.is_inf(x * x), "its input is huge")
    return ctx.xla(x)


def _off_poles(ctx: ImportContext, *inputs: Any) -> Any:
    """For special functions, whose two forms choose differently among NaN, infinity and a limit."""
    result, has_nan = ctx.xla(*inputs), is_nan(sum(map(tf.abs, inputs)))
    ctx.assume(tf.math.is_finite(result) | has_nan, "an input is at a pole or outside its domain")
    return result


def _lower_gamma(ctx: ImportContext, a: Any, x: Any) -> Any:
    ctx.assume(~tf.math.is_inf(a), "its first input is infinite")
    return where(tf.equal(x, 0), 0, ctx.xla(a, x))


def _upper_gamma(ctx: ImportContext, a: Any, x: Any) -> Any:
    ctx.assume(~tf.math.is_inf(a), "its first input is infinite")
    return where(~((a > 0) & (x >= 0)), math.nan, ctx.xla(a, x))


def _clip(ctx: ImportContext, x: Any, low: Any, high: Any) -> Any:
    ctx.assume(~(is_nan(low) | is_nan(high)), "a bound is NaN")
    return tf.maximum(tf.minimum(x, high), low)


def _unless_zero(gradient: Any, result: Any) -> Any:
    """A gradient of zero stays zero, even through a pole."""
    return where(tf.equal(gradient, 0), 0, result)


def _selu_gradient(ctx: ImportContext, gradient: Any, y: Any) -> Any:
    return gradient * tf.where(y >= 0, tf.constant(_SELU_SCALE, y.dtype), y + _SELU_SCALED_ALPHA)


def _cast(ctx: ImportContext, x: Any) -> Any:
    dtype = ctx.attribute("DstT")
    if x.dtype.is_complex and not dtype.is_complex:
        x = tf.math.real(x)
    if not (x.dtype.is_floating and dtype.is_integer):
        return ctx.xla(x) if x.dtype == ctx.attribute("SrcT") else tf.cast(x, dtype)
    x = x if x.dtype.size >= 4 else tf.cast(x, tf.float32)
    if dtype in (tf.int32, tf.int64):
        return _to_word(x, dtype)
    problem = f"a float does not fit in {dtype.name}"
    if dtype.size >= 4 or ctx.attribute("SrcT").is_complex:
        ctx.assume((x >= -(2.0 ** (8 * dtype.size - 1))) & (x < dtype.max + 1.0), problem)
        return tf.cast(x, dtype)
    # TensorFlow saturates whole vectors, and wraps the elements that are left over.
    words = _to_word(x, tf.int32)
    flat = tf.reshape(words, [-1])
    rest = flat[tf.size(flat) // _WIDEST_VECTOR * _WIDEST_VECTOR :]
    ctx.assume((rest >= dtype.min) & (rest <= dtype.max), problem)
    if dtype == tf.uint8:  # Some vectors pass through int16 on the way.
        ctx.assume(words <= tf.int16.max, problem)
    return tf.cast(tf.clip_by_value(words, dtype.min, dtype.max), dtype)


def _to_word(x: Any, dtype: Any) -> Any:
    """What does not fit gives whatever this processor's instruction gives."""
    with tf.init_scope(), tf.device("CPU:0"):
        above, nan = tf.cast(np.array([math.inf, math.nan], x.dtype.as_numpy_dtype), dtype).numpy()
    return where(is_nan(x), nan, where(x >= dtype.max + 1.0, above, tf.cast(x, dtype)))


def _mean(ctx: ImportContext, x: Any, axes: Any) -> Any:
    result = ctx.xla(x, axes)
    return result if x.dtype.is_floating else where(is_empty(x), 0, result)


def _euclidean_norm(ctx: ImportContext, x: Any, axes: Any) -> Any:
    total = tf.reduce_sum(x * tf.math.conj(x), axes, ctx.attribute("keep_dims"))
    if not x.dtype.is_integer:
        return tf.sqrt(total)
    ctx.assume(total >= 0, "its sum overflows")
    return tf.cast(tf.sqrt(tf.cast(total, tf.float64)), x.dtype)


def _arg_min(ctx: ImportContext, x: Any, axis: Any) -> Any:
    return ctx.xla(-context.at_least_lowest(-x) if x.dtype.is_floating else x, axis)


def _top_k(ctx: ImportContext, x: Any, k: Any) -> Any:
    """XLA's own form has a dynamic shape, and ranks the two zeros, which tie in TensorFlow."""
    *batch, size = shape_of(x)
    count = private.try_evaluate_constant(k)
    if count is None:
        raise context.Untranslatable("its shape depends on the data", ctx.outermost, needs_values=True)
    if not 0 <= count <= size:
        raise context.Untranslatable("its k is out of range", ctx.outermost)
    ctx.assume(~is_nan(x), "its input has a NaN")
    results = [(dtype, [*batch, int(count)]) for dtype in (x.dtype, tf.int32)]
    _, indices = context.custom_call("TopK", where(tf.equal(x, 0), 0, x), results)
    return tf.gather(x, indices, axis=-1, batch_dims=len(batch)), tf.cast(
        indices, ctx.attribute("index_type")
    )


def _in_top_k(ctx: ImportContext, scores: Any, targets: Any, k: Any) -> Any:
    is_class = (targets >= 0) & (targets < tf.shape(scores, targets.dtype)[1])
    return ctx.xla(scores, targets, k) & is_class & tf.reduce_all(tf.math.is_finite(scores), 1)


def _search(ctx: ImportContext, rows: Any, values: Any) -> Any:
    ctx.assume(rows[:, :-1] <= rows[:, 1:], "its input is not sorted")
    return context.unless_nan(ctx, rows, values)


# Rules for products, transforms and factorisations.
#
# XLA solves by QR, which never finds a matrix singular, and its SVD loses small values. These rules reach our
# own factorisations instead, through the custom calls that the StableHLO front end knows.


def _call(target: str, a: Any, results: Sequence[tuple[Any, Sequence[int]]], options: str = "") -> list[Any]:
    """`results` have the dtype of each, and the shape that it has for one matrix."""
    return context.custom_call(
        target, a, [(dtype, [*a.shape[:-2], *shape]) for dtype, shape in results], options
    )


def _lu(a: Any) -> list[Any]:
    """The factors, the row that each step swapped in, and the order of the rows."""
    size = shape_of(a)[-1]
    return _call("LuDecomposition", a, [(a.dtype, [size, size]), (tf.int32, [size]), (tf.int32, [size])])


def _solve(ctx: ImportContext, a: Any, right: Any) -> Any:
    shape = shape_of(a)
    factors, _, order = _lu(tf.linalg.adjoint(a) if ctx.attribute("adjoint") else a)
    sizes = tf.abs(factors)
    lower = tf.linalg.band_part(sizes, -1, 0) - tf.linalg.band_part(sizes, 0, 0)
    cancelled = tf.reduce_sum(lower * tf.linalg.matrix_transpose(sizes), -1)
    noise = _NOISE * np.finfo(a.dtype.as_numpy_dtype).eps * cancelled
    ctx.require((tf.linalg.diag_part(sizes) > noise) | is_empty(right), "a matrix is singular", Fault.MATRIX)
    unit = tf.linalg.set_diag(factors, tf.ones(shape[:-1], a.dtype))
    halfway = tf.linalg.triangular_solve(unit, tf.gather(right, order, axis=-2, batch_dims=len(shape) - 2))
    return tf.linalg.triangular_solve(factors, halfway, lower=False)


def _inverse(ctx: ImportContext, a: Any) -> Any:
    *batch, size, _ = shape_of(a)
    return _solve(ctx, a, tf.eye(size, batch_shape=batch or None, dtype=a.dtype))


def _signed_pivots(a: Any) -> Any:
    """Their product is the determinant."""
    factors, swaps, _ = _lu(a)
    pivots = tf.linalg.diag_part(factors)
    return tf.where(tf.equal(swaps, tf.range(a.shape[-1])), pivots, -pivots)


def _log_determinant(ctx: ImportContext, a: Any) -> Any:
    pivots = _signed_pivots(a)
    ctx.assume(tf.math.is_finite(tf.abs(pivots)), "a matrix is not finite")
    logarithm = tf.reduce_sum(tf.math.log(tf.abs(pivots)), -1)
    return tf.reduce_prod(tf.sign(pivots), -1) + 0, tf.cast(logarithm, a.dtype)


def _singular_values(ctx: ImportContext, a: Any) -> Any:
    m, n = shape_of(a)[-2:]
    if a.dtype.is_complex:
        ctx.assume(tf.math.is_finite(tf.abs(a)), "a matrix is not finite")
    k, is_full = min(m, n), ctx.attribute("full_matrices")
    mode = "N" if not ctx.attribute("compute_uv") else "A" if is_full else "S"
    vectors = [(a.dtype, [m, m if is_full else k]), (a.dtype, [n if is_full else k, n])]
    results = [(a.dtype, [m, n]), (a.dtype.real_dtype, [k]), *vectors, (tf.int32, [])]
    target = f"lapack_{_LAPACK_LETTERS[a.dtype.name]}gesdd_ffi"
    _, values, left, right, _ = _call(target, a, results, f"{{mode = {ord(mode)} : ui8}}")
    return tf.cast(values, a.dtype), *_if_wanted(ctx, "compute_uv", left, tf.linalg.adjoint(right))


def _eigenvalues(ctx: ImportContext, a: Any) -> Any:
    size = shape_of(a)[-1]
    ctx.require(
        tf.math.is_finite(tf.linalg.band_part(tf.abs(a), -1, 0)), "a matrix is not finite", Fault.MATRIX
    )
    lower_and_sorted = "1,1,100,1e-6"
    vectors, values = _call(
        "Eigh", a, [(a.dtype, [size, size]), (a.dtype.real_dtype, [size])], lower_and_sorted
    )
    return tf.cast(values, a.dtype), *_if_wanted(ctx, "compute_v", vectors)


def _if_wanted(ctx: ImportContext, attribute: str, *vectors: Any) -> list[Any]:
    return [x if ctx.attribute(attribute) else tf.zeros([0], x.dtype) for x in vectors]


RULES: context.Rules = {
    **each(_SAME, context.as_xla),
    **each(
        "Div DivNoNan FloorDiv FloorMod Inv Mod RealDiv Reciprocal TruncateDiv TruncateMod Xdivy", _divide
    ),
    **each("LeftShift RightShift", _shift),
    **each("Acos Acosh Asin Asinh Atan Atanh Rsqrt", _with_branch_cut),
    **each("Betainc IgammaGradA Polygamma Zeta", _off_poles),
    **each("LowerBound UpperBound", _search),
    "ArgMax": lambda ctx, x, axis: ctx.xla(context.at_least_lowest(x), axis),
    "ArgMin": _arg_min,
    "Bucketize": lambda ctx, x: where(is_nan(x), len(ctx.attribute("boundaries")), ctx.xla(x)),
    "Cast": _cast,
    "ClipByValue": _clip,
    "CumulativeLogsumexp": context.unless_nan,
    "EluGrad": lambda ctx, gradient, y: tf.where(y < 0, (y + 1) * gradient, gradient),
    "Erf": _erf,
    "EuclideanNorm": _euclidean_norm,
    "Igamma": _lower_gamma,
    "Igammac": _upper_gamma,
    "InTopKV2": _in_top_k,
    "LinSpace": context.if_moderate,
    "Mean": _mean,
    "Ndtri": lambda ctx, p: where(~((p >= 0) & (p <= 1)), math.nan, private.ndtri(p)),
    "Pow": _power,
    "ReciprocalGrad": lambda ctx, y, dy: _unless_zero(dy, -tf.square(tf.math.conj(y)) * dy),
    "Relu6Grad": lambda ctx, gradient, x: gradient * tf.cast((x > 0) & (x < 6), x.dtype),
    "ReluGrad": lambda ctx, gradient, x: gradient * tf.cast(x > 0, x.dtype),
    "RsqrtGrad": lambda ctx, y, dy: _unless_zero(dy, ctx.xla(tf.math.conj(y), dy)),
    "SeluGrad": _selu_gradient,
    "Sign": lambda ctx, x: where(tf.equal(x, 0), 0, ctx.xla(x)),
    "SqrtGrad": lambda ctx, y, dy: _unless_zero(dy, ctx.xla(tf.math.conj(y), dy)),
    "TopKV2": _top_k,
    **each(_SAME_PRODUCTS, context.as_xla),
    "LogMatrixDeterminant": _log_determinant,
    "MatrixDeterminant": lambda ctx, a: tf.reduce_prod(_signed_pivots(a), -1),
    "MatrixInverse": _inverse,
    "MatrixSolve": _solve,
    "Qr": lambda ctx, a: context.if_moderate(
        ctx, where(tf.equal(a, 0), 0, a)
    ),  # A zero's sign picks a reflection.
    "SelfAdjointEigV2": _eigenvalues,
    "SparseMatMul": context.if_moderate,
    "Svd": _singular_values,
}
