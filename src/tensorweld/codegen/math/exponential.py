"""Exponentials, logarithms, and the powers and sigmoids that are built on them."""

import math
from collections.abc import Sequence
from fractions import Fraction

from tensorweld.codegen.expr import Expr, Prim, apply, constant, permute, select
from tensorweld.codegen.math import arithmetic, coefficients
from tensorweld.codegen.math.arithmetic import Arithmetic, bits_of, exponent_bias, mantissa_bits
from tensorweld.codegen.math.coefficients import LN2
from tensorweld.ir.types import DType

# exp, expm1 and logistic. Each writes x as n ln(2) + r, with r small and 2**n exact.

# Far enough past underflow that the result is zero with no subnormal on the way: those are slow.
LIMIT = {DType.F32: 120.0, DType.F64: 800.0}
_UNDERFLOW = {DType.F32: -104.0, DType.F64: -745.2}
# The first part is short enough that its product with any n is exact.
_LN2_PARTS = {DType.F32: arithmetic.parts(LN2, 16, 24), DType.F64: arithmetic.parts(LN2, 42, 53)}
# Where expm1 has reached -1 and infinity.
_EXPM1_RANGE = {DType.F32: (-20.0, 88.9), DType.F64: (-40.0, 709.9)}


def exp(m: Arithmetic, x: Expr) -> Expr:
    x = arithmetic.at_most(x, LIMIT[x.dtype])
    return _exp_by_table(m, x) if m.has_avx512 else _exp_by_polynomial(m, x)


def _exp_by_table(m: Arithmetic, x: Expr) -> Expr:
    """n counts sixteenths. Its fraction picks from a table, and SCALE takes its floor."""
    sixteenths, r, n = _reduce(m, x, arithmetic.rounder(x.dtype) / 16)
    power = permute(coefficients.EXP_TABLE[x.dtype], x.dtype, sixteenths)
    slope = m.horner(r, (1.0, *coefficients.EXP_NEAR[x.dtype]))
    return _scale(m.fma(power * r, slope, power), n, x)


def _exp_by_polynomial(m: Arithmetic, x: Expr) -> Expr:
    if not m.has_avx512:
        return exp_of_sum(m, arithmetic.at_least(x, -LIMIT[x.dtype]), None)
    _, r, n = _reduce(m, x, arithmetic.rounder(x.dtype))
    return _scale(_expm1_near_zero(m, r) + 1.0, n, x)


def _scale(mantissa: Expr, n: Expr, x: Expr) -> Expr:
    """SCALE is twenty times slower whenever it underflows, even to zero. Scaling a zero is not."""
    return apply(Prim.SCALE, select(x < _UNDERFLOW[x.dtype], 0.0, mantissa), n)


def exp_of_sum(m: Arithmetic, x: Expr, tail: Expr | None) -> Expr:
    """exp(x + tail), for x within `LIMIT` and a tail of about an ULP of x."""
    twice_biased, r, _ = _reduce(m, x, arithmetic.rounder(x.dtype) + 2 * exponent_bias(x.dtype), tail)
    # 2**n may be out of range when the result is not, so it is applied in halves.
    half = twice_biased >> 1
    first, second = arithmetic.power_of_two(half), arithmetic.power_of_two(twice_biased - half)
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
    biased, r, _ = _reduce(
        m,
        arithmetic.at_most(arithmetic.at_least(x, low), high),
        arithmetic.rounder(x.dtype) + exponent_bias(x.dtype) - 1,
    )
    half_power = arithmetic.power_of_two(biased)  # 2**n itself overflows just before the result does.
    half = m.fma(_expm1_near_zero(m, r), half_power, half_power - 0.5)
    return select(abs(x) < 2.0**-60, x, half + half)


def one_minus_exp(m: Arithmetic, x: Expr) -> Expr:
    """1 - exp(x), for x <= 0 where exp(x) is a normal number."""
    biased, r, _ = _reduce(m, x, arithmetic.rounder(x.dtype) + exponent_bias(x.dtype))
    power = arithmetic.power_of_two(biased)
    return m.fma(-_expm1_near_zero(m, r), power, 1.0 - power)


def logistic(m: Arithmetic, x: Expr) -> Expr:
    """exp(-x) would overflow where the result is still a subnormal number, so this takes exp(-|x|)."""
    small = _exp_by_polynomial(m, -abs(x))  # A table's rounding would take the quotient past 3 ULP.
    return select(x < 0.0, small, 1.0) / (small + 1.0)


# log and log1p. Each writes x as 2**e (1 + f), with f small.


def log(m: Arithmetic, x: Expr) -> Expr:
    if m.has_avx512:
        return _log_by_table(m, x)
    # Adding one to the exponent makes infinity and NaN negative, so one comparison finds them all.
    step = 1 << mantissa_bits(x.dtype)
    unusual = arithmetic.signed_bits_of(x) + step < 2 * step
    return m.rarely(unusual, _log_of_parts(m, *_split_normal(x)), _log_of_any, x)


def _log_by_table(m: Arithmetic, x: Expr) -> Expr:
    """EXPONENT and MANTISSA deal with subnormals, and turn each special value into the right result."""
    inverses, logs = coefficients.LOG_TABLE[x.dtype]
    mantissa = apply(Prim.MANTISSA, x)
    index = bits_of(mantissa) >> mantissa_bits(x.dtype) - (len(logs).bit_length() - 1)
    r = m.fma(mantissa, permute(inverses, x.dtype, index), -1.0)
    coarse = m.fma(apply(Prim.EXPONENT, x), float(LN2), permute(logs, x.dtype, index))
    return m.fma(r, m.polynomial(r, (1.0, *coefficients.LOG_NEAR[x.dtype])), coarse)


def _split_normal(x: Expr) -> tuple[Expr, Expr]:
    """e and f, with 1 + f between sqrt(1/2) and sqrt(2), for a positive normal x."""
    width, bias = mantissa_bits(x.dtype), exponent_bias(x.dtype)
    least = bits_of(constant(math.sqrt(0.5), x.dtype))
    moved = bits_of(x) + ((bias << width) - least)
    f = arithmetic.float_of((moved & (1 << width) - 1) + least) - 1.0
    # Before AVX-512, x86 cannot convert 64-bit integers, so the exponent is put into a float's low bits.
    return arithmetic.float_of(moved >> width | bias + width << width) - (2.0**width + bias), f


def _split(x: Expr) -> tuple[Expr, Expr]:
    """`_split_normal`, for subnormals too."""
    tiny = x < 2.0 ** (1 - exponent_bias(x.dtype))
    e, f = _split_normal(select(tiny, x * 2.0**64, x))
    return select(tiny, e - 64.0, e), f


def _log_of_parts(m: Arithmetic, e: Expr, f: Expr) -> Expr:
    """log(1 + f) = 2 atanh(s) for s = f / (2 + f). As 2s = f - sf, the leading term is exact."""
    s = f / (f + 2.0)
    square = s * s
    bend = m.fma(square, m.polynomial(square, coefficients.LOG[f.dtype]), -f)
    return m.fma(e, float(LN2), m.fma(s, bend, f))


def _with_special_values(x: Expr, logarithm: Expr) -> Expr:
    special = select(x.eq(0.0), -math.inf, select(x < 0.0, arithmetic.nan(x.dtype), x))
    return select((x > 0.0) & (x < math.inf), logarithm, special)


def _log_of_any(m: Arithmetic, x: Expr) -> Expr:
    return _with_special_values(x, _log_of_parts(m, *_split(x)))


def log1p(m: Arithmetic, x: Expr) -> Expr:
    total = x + 1.0
    lost = x - (total - 1.0)
    logarithm = log(m, total)
    # Where nothing was lost the quotient may be 0/0, and x may be -0.
    return select(abs(lost) > 0.0, logarithm + lost / total, select(x.eq(0.0), x, logarithm))


def precise_log(m: Arithmetic, x: Expr) -> tuple[Expr, Expr]:
    """The log of an f64 to about 64 bits, as a sum. Ignore the second part if the first is infinite."""
    e, f = _split(x)
    s, s_low = _precise_quotient(m, f)
    square, square_low = m.two_product(s, s)
    cubic, cubic_low = _precise_cubic_term(m, s, square, square_low)
    ln2, ln2_low = arithmetic.parts(LN2, 42, 53)
    linear, lost_first = arithmetic.ordered_two_sum(e * ln2, s + s)
    total, lost_second = arithmetic.ordered_two_sum(linear, cubic)
    slope = m.horner(square, (2.0, 2.0, 2.0))
    low = m.fma(e, ln2_low, m.fma(s_low, slope, cubic_low) + lost_first + lost_second)
    total, low = arithmetic.ordered_two_sum(total, low)
    return _with_special_values(x, total), low


def _precise_quotient(m: Arithmetic, f: Expr) -> tuple[Expr, Expr]:
    """f / (2 + f), as a sum."""
    divisor, divisor_low = arithmetic.ordered_two_sum(constant(2.0, f.dtype), f)
    inverse = 1.0 / divisor
    s = f * inverse
    product, product_low = m.two_product(s, divisor)
    return s, m.fma(-s, divisor_low, f - product - product_low) * inverse


def _precise_cubic_term(m: Arithmetic, s: Expr, square: Expr, square_low: Expr) -> tuple[Expr, Expr]:
    """2 atanh(s) - 2s, as a sum."""
    cube, cube_low = m.two_product(square, s)
    leading, leading_low = arithmetic.parts(Fraction(2, 3), 53, 53)
    rest = square * m.polynomial(square, coefficients.LOG_TAIL[DType.F64])
    factor, factor_low = arithmetic.ordered_two_sum(constant(leading, s.dtype), rest)
    term, low = m.two_product(cube, factor)
    low = m.fma(cube, factor_low + leading_low, low)
    return term, m.fma(m.fma(square_low, s, cube_low), factor, low)


# pow, cbrt and rsqrt.


def power(m: Arithmetic, x: Expr, y: Expr) -> Expr:
    size = select(y.eq(0.0) | abs(x).eq(1.0), 1.0, _positive_power(m, abs(x), y))
    whole = m.rounded(Prim.TRUNC, y).eq(y)
    odd = whole & m.rounded(Prim.TRUNC, y * 0.5).ne(y * 0.5)
    undefined = (x < 0.0) & (x > -math.inf) & ~whole
    return select(undefined, arithmetic.nan(x.dtype), select(odd, arithmetic.with_sign_of(x, size), size))


def _positive_power(m: Arithmetic, x: Expr, y: Expr) -> Expr:
    """exp(y log x). exp magnifies the product's error hundreds of times, so that needs extra bits."""
    if x.dtype is DType.F32:
        return exp(m, y.cast(DType.F64) * log(m, x.cast(DType.F64))).cast(DType.F32)
    logarithm, low = precise_log(m, x)
    product, lost = m.two_product(y, logarithm)
    limit = LIMIT[x.dtype]
    tail = select(abs(product) < limit, m.fma(y, low, lost), 0.0)
    return exp_of_sum(m, arithmetic.at_most(arithmetic.at_least(product, -limit), limit), tail)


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
    return select((size > 0.0) & (size < math.inf), arithmetic.with_sign_of(x, root), x)


def _estimate_inverse_cbrt(x: Expr) -> Expr:
    """Within 4%: read as an integer, a float is nearly a linear function of its logarithm."""
    dropped = x.dtype.bits - 32
    leading = (bits_of(x) >> dropped).cast(DType.I32).cast(DType.F32)
    origin = (4 / 3 * exponent_bias(x.dtype) - 0.0662) * 2.0 ** (mantissa_bits(x.dtype) - dropped)
    estimate = (origin - leading * (1 / 3)).cast(DType.I32)
    return arithmetic.float_of(estimate.cast(bits_of(x).dtype) << dropped)


# tanh and erf: odd functions that level off at 1.

# From here on the result is 1.
_TANH_LIMIT = {DType.F32: 9.25, DType.F64: 20.0}
_ERF_LIMIT = {DType.F32: 4.0, DType.F64: 5.99}


def tanh(m: Arithmetic, x: Expr) -> Expr:
    size = arithmetic.at_most(abs(x), _TANH_LIMIT[x.dtype])
    if m.has_avx512 and x.dtype in coefficients.TANH_PIECES:
        return arithmetic.with_sign_of(x, _piecewise(m, size, *coefficients.TANH_PIECES[x.dtype]))
    return arithmetic.with_sign_of(x, _tanh_by_addition(m, size))


def _tanh_by_addition(m: Arithmetic, x: Expr) -> Expr:
    """tanh(a + r) = (t + tanh r) / (1 + t tanh r), where t = (2**n - 1)/(2**n + 1) at a = n ln(2)/2."""
    offset = arithmetic.rounder(x.dtype) + exponent_bias(x.dtype)
    shifted = m.fma(x, float(2 / LN2), offset)
    n, power = shifted - offset, arithmetic.power_of_two(bits_of(shifted))
    if x.dtype in m.fused:  # tanh flattens faster than the error of a single constant grows.
        r = m.fma(n, float(-LN2 / 2), x)
    else:
        high, low = arithmetic.parts(LN2 / 2, mantissa_bits(x.dtype) - 6, mantissa_bits(x.dtype))
        r = x - n * high - n * low
    square = r * r
    near = m.fma(r * square, m.polynomial(square, coefficients.TANH[x.dtype]), r)
    below, above = power - 1.0, power + 1.0
    return m.fma(above, near, below) / m.fma(below, near, above)


def erf(m: Arithmetic, x: Expr) -> Expr:
    size = arithmetic.at_most(abs(x), _ERF_LIMIT[x.dtype])
    if m.has_avx512:
        return arithmetic.with_sign_of(x, _piecewise(m, size, *coefficients.ERF_PIECES[x.dtype]))
    # -log(erfc(x)) is close to a parabola, and needs less and less precision as it grows.
    exponent = m.fma(size, m.polynomial(size, coefficients.ERF[x.dtype]), size)
    return arithmetic.with_sign_of(x, one_minus_exp(m, -exponent))


def _piecewise(m: Arithmetic, x: Expr, offset: float, rows: Sequence[Sequence[float]]) -> Expr:
    """The leading bits of x + offset pick a polynomial, so pieces widen as the function flattens."""
    index = bits_of(x + offset) >> mantissa_bits(x.dtype) - 3
    centre, *terms = (permute(row, x.dtype, index) for row in rows)
    return m.horner(x - centre, terms)
