"""log and log1p. Each writes x as 2**e (1 + f), with f small."""

import math
from fractions import Fraction

from tensorweld.ir.types import DType
from tensorweld.kernels.loops.expr import Expr, Prim, apply, constant, permute, select
from tensorweld.kernels.math import coefficients
from tensorweld.kernels.math.arithmetic import Arithmetic
from tensorweld.kernels.math.coefficients import LN2
from tensorweld.kernels.math.floats import (
    bits_of,
    exponent_bias,
    float_of,
    mantissa_bits,
    nan,
    ordered_two_sum,
    parts,
    signed_bits_of,
)


def log(m: Arithmetic, x: Expr) -> Expr:
    if m.has_avx512:
        return _log_by_table(m, x)
    # Adding one to the exponent makes infinity and NaN negative, so one comparison finds them all.
    step = 1 << mantissa_bits(x.dtype)
    unusual = signed_bits_of(x) + step < 2 * step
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
    f = float_of((moved & (1 << width) - 1) + least) - 1.0
    # Before AVX-512, x86 cannot convert 64-bit integers, so the exponent is put into a float's low bits.
    return float_of(moved >> width | bias + width << width) - (2.0**width + bias), f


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
    special = select(x.eq(0.0), -math.inf, select(x < 0.0, nan(x.dtype), x))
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
    ln2, ln2_low = parts(LN2, 42, 53)
    linear, lost_first = ordered_two_sum(e * ln2, s + s)
    total, lost_second = ordered_two_sum(linear, cubic)
    slope = m.horner(square, (2.0, 2.0, 2.0))
    low = m.fma(e, ln2_low, m.fma(s_low, slope, cubic_low) + lost_first + lost_second)
    total, low = ordered_two_sum(total, low)
    return _with_special_values(x, total), low


def _precise_quotient(m: Arithmetic, f: Expr) -> tuple[Expr, Expr]:
    """f / (2 + f), as a sum."""
    divisor, divisor_low = ordered_two_sum(constant(2.0, f.dtype), f)
    inverse = 1.0 / divisor
    s = f * inverse
    product, product_low = m.two_product(s, divisor)
    return s, m.fma(-s, divisor_low, f - product - product_low) * inverse


def _precise_cubic_term(m: Arithmetic, s: Expr, square: Expr, square_low: Expr) -> tuple[Expr, Expr]:
    """2 atanh(s) - 2s, as a sum."""
    cube, cube_low = m.two_product(square, s)
    leading, leading_low = parts(Fraction(2, 3), 53, 53)
    rest = square * m.polynomial(square, coefficients.LOG_TAIL[DType.F64])
    factor, factor_low = ordered_two_sum(constant(leading, s.dtype), rest)
    term, low = m.two_product(cube, factor)
    low = m.fma(cube, factor_low + leading_low, low)
    return term, m.fma(m.fma(square_low, s, cube_low), factor, low)
