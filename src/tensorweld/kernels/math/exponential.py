"""exp, expm1 and logistic. Each writes x as n ln(2) + r, with r small and 2**n exact."""

from tensorweld.ir.types import DType
from tensorweld.kernels.loops.expr import Expr, Prim, apply, permute, select
from tensorweld.kernels.math import coefficients
from tensorweld.kernels.math.arithmetic import Arithmetic
from tensorweld.kernels.math.coefficients import LN2
from tensorweld.kernels.math.floats import (
    at_least,
    at_most,
    bits_of,
    exponent_bias,
    parts,
    power_of_two,
    rounder,
)

# Far enough past underflow that the result is zero with no subnormal on the way: those are slow.
LIMIT = {DType.F32: 120.0, DType.F64: 800.0}
_UNDERFLOW = {DType.F32: -104.0, DType.F64: -745.2}
# The first part is short enough that its product with any n is exact.
_LN2_PARTS = {DType.F32: parts(LN2, 16, 24), DType.F64: parts(LN2, 42, 53)}
# Where expm1 has reached -1 and infinity.
_EXPM1_RANGE = {DType.F32: (-20.0, 88.9), DType.F64: (-40.0, 709.9)}


def exp(m: Arithmetic, x: Expr) -> Expr:
    x = at_most(x, LIMIT[x.dtype])
    return _exp_by_table(m, x) if m.has_avx512 else _exp_by_polynomial(m, x)


def _exp_by_table(m: Arithmetic, x: Expr) -> Expr:
    """n counts sixteenths. Its fraction picks from a table, and SCALE takes its floor."""
    sixteenths, r, n = _reduce(m, x, rounder(x.dtype) / 16)
    power = permute(coefficients.EXP_TABLE[x.dtype], x.dtype, sixteenths)
    slope = m.horner(r, (1.0, *coefficients.EXP_NEAR[x.dtype]))
    return _scale(m.fma(power * r, slope, power), n, x)


def _exp_by_polynomial(m: Arithmetic, x: Expr) -> Expr:
    if not m.has_avx512:
        return exp_of_sum(m, at_least(x, -LIMIT[x.dtype]), None)
    _, r, n = _reduce(m, x, rounder(x.dtype))
    return _scale(_expm1_near_zero(m, r) + 1.0, n, x)


def _scale(mantissa: Expr, n: Expr, x: Expr) -> Expr:
    """SCALE is twenty times slower whenever it underflows, even to zero. Scaling a zero is not."""
    return apply(Prim.SCALE, select(x < _UNDERFLOW[x.dtype], 0.0, mantissa), n)


def exp_of_sum(m: Arithmetic, x: Expr, tail: Expr | None) -> Expr:
    """exp(x + tail), for x within `LIMIT` and a tail of about an ULP of x."""
    twice_biased, r, _ = _reduce(m, x, rounder(x.dtype) + 2 * exponent_bias(x.dtype), tail)
    # 2**n may be out of range when the result is not, so it is applied in halves.
    half = twice_biased >> 1
    first, second = power_of_two(half), power_of_two(twice_biased - half)
    return m.fma(_expm1_near_zero(m, r), first, first) * second


def _reduce(m: Arithmetic, x: Expr, offset: float, tail: Expr | None = None) -> tuple[Expr, Expr, Expr]:
    """The bits of n + offset, then r and n. The size of the offset decides how n is rounded."""
    shifted = m.fma(x, float(1 / LN2), offset)
    n = shifted - offset
    high, low = _LN2_PARTS[x.dtype]
    r = m.fma(n, -high, x)
    return bits_of(shifted), m.fma(n, -low, r) if tail is None else r + m.fma(n, -low, tail), n


def _expm1_near_zero(m: Arithmetic, r: Expr) -> Expr:
    return m.fma(r * r, m.polynomial(r, coefficients.EXPM1[r.dtype]), r)


def expm1(m: Arithmetic, x: Expr) -> Expr:
    low, high = _EXPM1_RANGE[x.dtype]
    biased, r, _ = _reduce(m, at_most(at_least(x, low), high), rounder(x.dtype) + exponent_bias(x.dtype) - 1)
    half_power = power_of_two(biased)  # 2**n itself overflows just before the result does.
    half = m.fma(_expm1_near_zero(m, r), half_power, half_power - 0.5)
    return select(abs(x) < 2.0**-60, x, half + half)


def one_minus_exp(m: Arithmetic, x: Expr) -> Expr:
    """1 - exp(x), for x <= 0 where exp(x) is a normal number."""
    biased, r, _ = _reduce(m, x, rounder(x.dtype) + exponent_bias(x.dtype))
    power = power_of_two(biased)
    return m.fma(-_expm1_near_zero(m, r), power, 1.0 - power)


def logistic(m: Arithmetic, x: Expr) -> Expr:
    """exp(-x) would overflow where the result is still a subnormal number, so this takes exp(-|x|)."""
    small = _exp_by_polynomial(m, -abs(x))  # A table's rounding would take the quotient past 3 ULP.
    return select(x < 0.0, small, 1.0) / (small + 1.0)
