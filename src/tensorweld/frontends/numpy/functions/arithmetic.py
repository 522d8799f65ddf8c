"""Division, powers and order, with NumPy's meaning. Operands have one type and one shape."""

import math
from collections.abc import Callable
from typing import Final

from tensorweld.frontends.numpy.functions.operands import known, require
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import DType, Kind
from tensorweld.library import division
from tensorweld.library import tensor as t
from tensorweld.library.linalg.loops import loop_while
from tensorweld.library.tensor import Tensor, is_nan, where

_STRICT: Final = {Direction.LE: Direction.LT, Direction.GE: Direction.GT}


def absolute(x: Tensor) -> Tensor:
    return x if x.dtype.kind in Kind.BOOL | Kind.UNSIGNED else abs(x)


def sign(x: Tensor) -> Tensor:
    if x.dtype.kind is Kind.UNSIGNED:
        return t.minimum(x, 1)
    return t.sign(x) + 0.0 if x.dtype.is_float else t.sign(x)  # The sign of -0.0 is +0.0.


def compare(direction: Direction, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype is not y.dtype:  # One is i64 and the other u64.
        signed = x if x.dtype.is_signed else y
        if_negative = t.compare(direction, signed.like(int(signed is y)), int(signed is x))
        return where(signed < 0, if_negative, t.compare(direction, x.bits(), y.bits()))
    if not x.dtype.is_complex or direction in (Direction.EQ, Direction.NE):
        return t.compare(direction, x, y)
    by_real = t.compare(_STRICT.get(direction, direction), t.real(x), t.real(y)) & ~(is_nan(x) | is_nan(y))
    return by_real | ((t.real(x) == t.real(y)) & t.compare(direction, t.imag(x), t.imag(y)))


def extreme(direction: Direction, skip_nan: bool = False) -> Callable[[Tensor, Tensor], Tensor]:
    def formula(x: Tensor, y: Tensor) -> Tensor:
        if x.dtype.is_complex or (skip_nan and x.dtype.is_float):
            return where(compare(direction, x, y) | is_nan(y if skip_nan else x), x, y)
        return t.maximum(x, y) if direction is Direction.GE else t.minimum(x, y)

    return formula


def divide_with_remainder(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The quotient is rounded down, and the remainder has the divisor's sign."""
    return _divide_floats(x, y) if x.dtype.is_float else _divide_integers(x, y)


def _divide_integers(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    divisor = known(y)
    if divisor and divisor > 0 and divisor.bit_count() == 1:
        return x >> divisor.bit_length() - 1, x & divisor - 1
    quotient = x / y
    rest = x - quotient * y
    if x.dtype.is_signed:
        overshot = (rest != 0) & ((rest ^ y) < 0)
        quotient, rest = where(overshot, quotient - 1, quotient), where(overshot, rest + y, rest)
    return where(y == 0, 0, quotient), where(y == 0, 0, rest)


def _divide_floats(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    if known(y) == 1:
        return where(t.is_finite(x), t.floor(x), math.nan), x - t.floor(x)
    return division.floor_divide(x, y), division.remainder(x, y)


def truncated_remainder(x: Tensor, y: Tensor) -> Tensor:
    return x % y if x.dtype.is_float else where(y == 0, 0, x % y)


def reciprocal(x: Tensor) -> Tensor:
    return where(x == 0, 0, 1 / x) if x.dtype.is_integer else 1 / x


def gcd(x: Tensor, y: Tensor) -> Tensor:
    def unfinished(a: Tensor, b: Tensor) -> Tensor:
        return (b != 0).reduce(Fn.OR, tuple(range(b.rank)))

    def step(a: Tensor, b: Tensor) -> list[Tensor]:
        return [where(b == 0, a, b), where(b == 0, b, a % b)]

    return loop_while(unfinished, step, [absolute(x).bits(), absolute(y).bits()])[0].view(x.dtype)


def lcm(x: Tensor, y: Tensor) -> Tensor:
    divisor = t.maximum(gcd(x, y).bits(), 1)
    return (absolute(x).bits() / divisor * absolute(y).bits()).view(x.dtype)


def power(x: Tensor, y: Tensor) -> Tensor:
    exponent = known(y)
    if x.dtype.is_integer:
        if exponent is not None and exponent >= 0:
            return _multiplied(x, exponent)
        if x.dtype.is_signed:
            require(y >= 0, "integers to negative integer powers are not allowed", "make the base a float")
        return x**y
    if exponent is None or exponent.imag:
        return x**y
    if exponent == 0.5:  # NumPy takes the root too, though pow differs at -0.0 and -inf.
        return t.sqrt(x)
    cheap = _whole_power(x, int(exponent.real)) if exponent.real.is_integer() else _half_power(x, exponent)
    return x**y if cheap is None else cheap


def _multiplied(x: Tensor, n: int) -> Tensor:
    if n < 2:
        return x if n else x.like(1)
    root = _multiplied(x, n // 2)
    return root * root * x if n % 2 else root * root


def _whole_power(x: Tensor, n: int) -> Tensor | None:
    """Each product rounds, so only three are as accurate as pow, unless there is a wider type to use."""
    if x.dtype.is_complex:
        if abs(n) >= 100:  # Where NumPy stops multiplying.
            return None
        return _multiplied(x, n) if n >= 0 else 1 / _multiplied(x, -n)
    if -2 <= n <= 4:
        return _multiplied(x if n >= 0 else 1 / x, abs(n))
    if n == -3:
        return 1 / x / x / x
    if x.dtype is DType.F32 and abs(n) <= 64:
        wide = x.astype(DType.F64)
        return _multiplied(wide if n > 0 else 1 / wide, abs(n)).astype(x.dtype)
    return None


def _half_power(x: Tensor, exponent: float) -> Tensor | None:
    if x.dtype.is_complex or exponent not in (-1.5, -0.5, 1.5, 2.5):
        return None
    # To pow, -0.0 and -inf are as good as their sizes. The inverse comes first, or a product could overflow.
    if exponent == -1.5:
        inverse = 1 / (x + 0.0)
        return inverse * t.sqrt(inverse)
    base = where(x == -math.inf, math.inf, x + 0.0)
    if exponent == -0.5:
        return 1 / t.sqrt(base)
    return base * t.sqrt(base) if exponent == 1.5 else base * t.sqrt(base) * base
