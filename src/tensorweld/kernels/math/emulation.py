"""Rounding and square roots for processors that lack the instruction, where LLVM would call libm."""

import math

from tensorweld.ir.types import DType
from tensorweld.kernels.loops.builder import LoopBuilder, rarely
from tensorweld.kernels.loops.expr import Expr, Prim, constant, select
from tensorweld.kernels.math.floats import bits_of, float_of, mantissa_bits, nan, with_sign_of


def rounded(prim: Prim, x: Expr) -> Expr:
    """What FLOOR, CEIL, TRUNC or ROUND gives."""
    if prim is Prim.CEIL:
        return -rounded(Prim.FLOOR, -x)
    if prim is Prim.TRUNC:
        return with_sign_of(x, rounded(Prim.FLOOR, abs(x)))
    whole = 2.0 ** mantissa_bits(x.dtype)  # From here on, floats have no fraction.
    nearest = select(abs(x) < whole, with_sign_of(x, abs(x) + whole - whole), x)
    return nearest if prim is Prim.ROUND else select(nearest > x, nearest - 1.0, nearest)


def double_sqrt(x: Expr) -> Expr:
    ordinary = (x > 0.0) & (x < math.inf)
    special = select(x < 0.0, nan(x.dtype), x)
    return select(ordinary, rarely(ordinary, special, _root_by_digits, x), special)


def _root_by_digits(b: LoopBuilder, x: Expr) -> Expr:
    """Finds one bit more than the result has, and rounds by it: a square root never lies on a tie."""
    tiny = x < 2.0**-1022
    bits = bits_of(select(tiny, x * 2.0**108, x))
    twice_exponent = (bits >> 52) + 1023 - tiny.cast(DType.U64) * 108
    mantissa = (bits & (1 << 52) - 1 | 1 << 52) << (twice_exponent & 1)
    # Each step takes the next two bits of the mantissa, or else zeros, and gives one bit of the root.
    digits = b.variable(mantissa << 10)
    roots, rests = (b.variable(constant(0, DType.U64).splat(x.lanes)) for _ in range(2))
    with b.loop(0, 54):
        root, unused = b.get(roots), b.get(digits)
        rest, trial = b.get(rests) << 2 | unused >> 62, root << 2 | 1
        fits = rest >= trial
        b.set(rests, select(fits, rest - trial, rest))
        b.set(roots, root << 1 | fits.cast(DType.U64))
        b.set(digits, unused << 2)
    return float_of(((twice_exponent >> 1) - 1 << 52) + (b.get(roots) + 1 >> 1))
