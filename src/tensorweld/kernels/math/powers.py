"""pow, cbrt and rsqrt."""

import math

from tensorweld.ir.types import DType
from tensorweld.kernels.loops.expr import Expr, Prim, apply, select
from tensorweld.kernels.math.arithmetic import Arithmetic
from tensorweld.kernels.math.exponential import LIMIT, exp, exp_of_sum
from tensorweld.kernels.math.floats import (
    at_least,
    at_most,
    bits_of,
    exponent_bias,
    float_of,
    mantissa_bits,
    nan,
    with_sign_of,
)
from tensorweld.kernels.math.logarithm import log, precise_log


def power(m: Arithmetic, x: Expr, y: Expr) -> Expr:
    size = select(y.eq(0.0) | abs(x).eq(1.0), 1.0, _positive_power(m, abs(x), y))
    whole = m.rounded(Prim.TRUNC, y).eq(y)
    odd = whole & m.rounded(Prim.TRUNC, y * 0.5).ne(y * 0.5)
    undefined = (x < 0.0) & (x > -math.inf) & ~whole
    return select(undefined, nan(x.dtype), select(odd, with_sign_of(x, size), size))


def _positive_power(m: Arithmetic, x: Expr, y: Expr) -> Expr:
    """exp(y log x). exp magnifies the product's error hundreds of times, so that needs extra bits."""
    if x.dtype is DType.F32:
        return exp(m, y.cast(DType.F64) * log(m, x.cast(DType.F64))).cast(DType.F32)
    logarithm, low = precise_log(m, x)
    product, lost = m.two_product(y, logarithm)
    limit = LIMIT[x.dtype]
    tail = select(abs(product) < limit, m.fma(y, low, lost), 0.0)
    return exp_of_sum(m, at_most(at_least(product, -limit), limit), tail)


def rsqrt(m: Arithmetic, x: Expr) -> Expr:
    if not m.has_avx512:
        return 1.0 / m.sqrt(x)
    # The divider takes 512 bits in several passes, and is eight times slower than this.
    estimate = apply(Prim.RSQRT_ESTIMATE, x)
    error = m.fma(-(x * estimate), estimate, 1.0)
    series = 0.5 if x.dtype is DType.F32 else m.horner(error, (1 / 2, 3 / 8, 5 / 16))
    return select(error.eq(error), m.fma(estimate * series, error, estimate), estimate)


def cbrt(m: Arithmetic, x: Expr) -> Expr:
    # Moving towards 1 makes subnormals normal, and keeps the cube below from overflowing.
    small = abs(x) < 1.0
    size = select(small, abs(x) * 2.0**60, abs(x) * 2.0**-60)
    inverse = _estimate_inverse_cbrt(size)
    for _ in range(1 if x.dtype is DType.F32 else 2):
        error = m.fma(-(size * inverse), inverse * inverse, 1.0)
        inverse = m.fma(inverse * error, m.horner(error, (1 / 3, 2 / 9, 14 / 81)), inverse)
    square = inverse * inverse
    root = size * square
    root = m.fma(m.fma(-(root * root), root, size), square * (1 / 3), root)
    root = select(small, root * 2.0**-20, root * 2.0**20)
    return select((size > 0.0) & (size < math.inf), with_sign_of(x, root), x)


def _estimate_inverse_cbrt(x: Expr) -> Expr:
    """Within 4%: read as an integer, a float is nearly a linear function of its logarithm."""
    dropped = x.dtype.bits - 32
    leading = (bits_of(x) >> dropped).cast(DType.I32).cast(DType.F32)
    origin = (4 / 3 * exponent_bias(x.dtype) - 0.0662) * 2.0 ** (mantissa_bits(x.dtype) - dropped)
    estimate = (origin - leading * (1 / 3)).cast(DType.I32)
    return float_of(estimate.cast(bits_of(x).dtype) << dropped)
