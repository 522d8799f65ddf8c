"""tanh and erf: odd functions that level off at 1."""

from collections.abc import Sequence

from tensorweld.ir.types import DType
from tensorweld.kernels.loops.expr import Expr, permute
from tensorweld.kernels.math import coefficients
from tensorweld.kernels.math.arithmetic import Arithmetic
from tensorweld.kernels.math.coefficients import LN2
from tensorweld.kernels.math.exponential import one_minus_exp
from tensorweld.kernels.math.floats import (
    at_most,
    bits_of,
    exponent_bias,
    mantissa_bits,
    parts,
    power_of_two,
    rounder,
    with_sign_of,
)

# From here on the result is 1.
_TANH_LIMIT = {DType.F32: 9.25, DType.F64: 20.0}
_ERF_LIMIT = {DType.F32: 4.0, DType.F64: 5.99}


def tanh(m: Arithmetic, x: Expr) -> Expr:
    size = at_most(abs(x), _TANH_LIMIT[x.dtype])
    if m.has_avx512 and x.dtype in coefficients.TANH_PIECES:
        return with_sign_of(x, _piecewise(m, size, *coefficients.TANH_PIECES[x.dtype]))
    return with_sign_of(x, _tanh_by_addition(m, size))


def _tanh_by_addition(m: Arithmetic, x: Expr) -> Expr:
    """tanh(a + r) = (t + tanh r) / (1 + t tanh r), where t = (2**n - 1)/(2**n + 1) at a = n ln(2)/2."""
    offset = rounder(x.dtype) + exponent_bias(x.dtype)
    shifted = m.fma(x, float(2 / LN2), offset)
    n, power = shifted - offset, power_of_two(bits_of(shifted))
    if x.dtype in m.fused:  # tanh flattens faster than the error of a single constant grows.
        r = m.fma(n, float(-LN2 / 2), x)
    else:
        high, low = parts(LN2 / 2, mantissa_bits(x.dtype) - 6, mantissa_bits(x.dtype))
        r = x - n * high - n * low
    square = r * r
    near = m.fma(r * square, m.polynomial(square, coefficients.TANH[x.dtype]), r)
    below, above = power - 1.0, power + 1.0
    return m.fma(above, near, below) / m.fma(below, near, above)


def erf(m: Arithmetic, x: Expr) -> Expr:
    size = at_most(abs(x), _ERF_LIMIT[x.dtype])
    if m.has_avx512:
        return with_sign_of(x, _piecewise(m, size, *coefficients.ERF_PIECES[x.dtype]))
    # -log(erfc(x)) is close to a parabola, and needs less and less precision as it grows.
    exponent = m.fma(size, m.polynomial(size, coefficients.ERF[x.dtype]), size)
    return with_sign_of(x, one_minus_exp(m, -exponent))


def _piecewise(m: Arithmetic, x: Expr, offset: float, rows: Sequence[Sequence[float]]) -> Expr:
    """The leading bits of x + offset pick a polynomial, so pieces widen as the function flattens."""
    index = bits_of(x + offset) >> mantissa_bits(x.dtype) - 3
    centre, *terms = (permute(row, x.dtype, index) for row in rows)
    return m.horner(x - centre, terms)
