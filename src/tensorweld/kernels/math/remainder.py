"""The exact remainder of floats, as C's fmod. LLVM's own is a library call."""

import math

from tensorweld.ir.types import DType
from tensorweld.kernels.loops.builder import LoopBuilder, rarely
from tensorweld.kernels.loops.expr import Expr, Prim, any_lane, maximum, minimum, select
from tensorweld.kernels.math.arithmetic import Arithmetic
from tensorweld.kernels.math.floats import bits_of, float_of, mantissa_bits, nan, power_of_two, with_sign_of


def remainder(m: Arithmetic, x: Expr, y: Expr) -> Expr:
    size, divisor = abs(x), abs(y)
    width = mantissa_bits(x.dtype)
    quotient = m.rounded(Prim.TRUNC, size / divisor)  # One too large, if the division rounded up.
    if x.dtype in m.fused:
        quotient_bits, rest = width, m.fma(-quotient, divisor, size)
    else:  # With a short quotient and the divisor in halves, both products are exact.
        high = float_of(bits_of(divisor) & -1 << width // 2 + 1)
        quotient_bits, rest = width // 2 - 1, size - quotient * high - quotient * (divisor - high)
    easy = (quotient < 2.0**quotient_bits) & (divisor < math.inf)
    usual = select(rest < 0.0, rest + divisor, rest)
    return with_sign_of(x, rarely(~easy, usual, _long_division, size, divisor))


def _long_division(b: LoopBuilder, x: Expr, y: Expr) -> Expr:
    """Divides the mantissas as integers, shifting in as many zeros at a time as 64 bits have room for."""
    width = mantissa_bits(x.dtype)
    (dividend, x_exponent), (divisor, y_exponent) = _integer_parts(x), _integer_parts(y)
    divisor = maximum(divisor, 1)
    defined = (x < math.inf) & (y > 0.0)
    rest = b.variable(dividend % divisor)
    zeros = b.variable(select(defined & (x >= y), x_exponent - y_exponent, 0))
    with b.repeat():
        left = b.get(zeros)
        b.break_if(~any_lane(left.ne(0)))
        step = minimum(left, 63 - width)
        b.set(rest, (b.get(rest) << step) % divisor)
        b.set(zeros, left - step)
    fraction = b.get(rest).cast(DType.I64).cast(x.dtype) * 2.0**-width
    result = fraction * power_of_two(y_exponent.cast(bits_of(x).dtype))
    return select(defined, select(x < y, x, result), nan(x.dtype))


def _integer_parts(x: Expr) -> tuple[Expr, Expr]:
    """The mantissa with its leading one, and the biased exponent, which is 1 for subnormals."""
    width, bits = mantissa_bits(x.dtype), bits_of(x).cast(DType.U64)
    exponent = maximum(bits >> width, 1)
    return bits - (exponent - 1 << width), exponent
