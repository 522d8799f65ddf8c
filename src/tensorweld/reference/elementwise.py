"""What the elementwise ops mean. Operands broadcast, so that a scalar region can run on whole arrays."""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import cache
from itertools import starmap
from typing import Final

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.reference import numbers
from tensorweld.reference.numbers import bits_of, dtype_of, narrow, native, to_odd, total_order, wide


def _sign(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.where(x == 0, x, np.sign(x))
    size = np.abs(x)
    return np.where(x == 0, x, _complex(x.real / size, x.imag / size))


def _round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _rsqrt(x: Array) -> Array:
    return np.asarray(1 / np.sqrt(x))


def _cbrt(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.asarray(np.cbrt(x))
    size, angle = np.cbrt(np.abs(x)), np.angle(x) / 3
    return _complex(size * np.cos(angle), size * np.sin(angle))


def _log1p(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.asarray(np.log1p(x))
    # NumPy forms 1 + x first, which loses a small real part.
    a, b = x.real, x.imag
    near_zero = _complex(np.log1p(a * (2 + a) + b * b) / 2, np.arctan2(b, 1 + a))
    return np.where(np.abs(x) < 0.5, near_zero, np.log1p(x))


def _logistic(x: Array) -> Array:
    negative = x.real < 0
    small = np.exp(np.where(negative, x, -x))
    return np.asarray(np.where(negative, small, 1) / (1 + small))


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.flat), np.float64, x.size).reshape(x.shape)


def _atan2(y: Array, x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.asarray(np.arctan2(y, x))
    return np.asarray(-1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y)))


def _complex(real: Array, imaginary: Array) -> Array:
    result = np.empty(np.broadcast_shapes(real.shape, imaginary.shape), np.result_type(real, np.complex64))
    result.real, result.imag = real, imaginary
    return result


def _divide(x: Array, y: Array) -> Array:
    if x.dtype.kind in "fc":
        return np.asarray(x / y)
    # Taking the remainder off first makes NumPy's floor division truncate. MIN / -1 wraps to MIN.
    return np.where(y == 0, ~np.zeros_like(x), (x - _remainder(x, y)) // y)


def _remainder(x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        return np.asarray(np.fmod(x, y))
    # The hardware traps on MIN % -1. Like anything % 1, it is 0.
    return np.where(y == 0, x, np.fmod(x, np.where((y == 0) | (np.abs(y) == 1), np.ones_like(y), y)))


def _power(x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        # NumPy takes a uniform exponent of 0.5 for a square root, which differs at -0 and -inf.
        return np.asarray(np.power(np.where((y == 0.5) & ((x == 0) | np.isinf(x)), np.abs(x), x), y))
    if x.dtype.kind == "c":
        return np.asarray(np.power(x, y))
    # 1 / x**n truncates to 0, unless x is 1 or -1.
    reciprocal = np.where(np.abs(x) == 1, np.where(y & 1, x, np.ones_like(x)), np.zeros_like(x))
    return np.where(y < 0, reciprocal, np.power(x, np.maximum(y, 0)))


def _maximum(x: Array, y: Array) -> Array:
    if x.dtype.kind == "c":
        return np.where(_compare_complex(Direction.GT, x, y), x, y)
    larger = np.asarray(np.maximum(x, y))
    return np.where((x == y) & (x == 0), x + y, larger) if x.dtype.kind == "f" else larger


def _minimum(x: Array, y: Array) -> Array:
    if x.dtype.kind == "c":
        return np.where(_compare_complex(Direction.LT, x, y), x, y)
    smaller = np.asarray(np.minimum(x, y))
    return np.where((x == y) & (x == 0), -(-x - y), smaller) if x.dtype.kind == "f" else smaller


def _leading_zeros(x: Array) -> Array:
    bits, width = bits_of(x), dtype_of(x).bits
    for shift in (1, 2, 4, 8, 16, 32):
        bits = bits | (bits >> shift)
    return np.asarray(width - np.bitwise_count(bits))


def _shift(x: Array, count: Array, direction: np.ufunc) -> Array:
    """A negative count is a huge one, and shifts everything out."""
    bits, steps = bits_of(x), bits_of(count)
    return np.where(steps < dtype_of(x).bits, direction(bits, steps), np.zeros_like(bits))


def _shift_right_signed(x: Array, count: Array) -> Array:
    width, signed = dtype_of(x).bits, f"i{x.dtype.itemsize}"
    spare = 8 * x.dtype.itemsize - width  # Moves the sign of a narrower integer to the top of its byte.
    steps = np.minimum(bits_of(count), width - 1).astype(signed) + spare
    return np.asarray((bits_of(x) << spare).astype(signed) >> steps)


def _fma(x: Array, y: Array, z: Array) -> Array:
    if x.dtype == np.float64:
        operands = np.broadcast(x, y, z)
        return np.fromiter(starmap(_double_fma, operands), np.float64, operands.size).reshape(operands.shape)
    product, addend = wide(x) * wide(y), wide(z)  # The product of narrower floats is exact.
    total = np.asarray(product + addend)
    from_addend = total - product
    return to_odd(total, (product - (total - from_addend)) + (addend - from_addend))


def _double_fma(x: float, y: float, z: float) -> float:
    if not (x and y and math.isfinite(x) and math.isfinite(y)):
        return x * y + z
    if not math.isfinite(z):
        return z
    exact = Fraction(x) * Fraction(y) + Fraction(z)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _stored(x: Array) -> Array:
    return x


# For each function: the form it takes its operands in, and the function. Its result is then narrowed.
FUNCTIONS: Final[Mapping[Fn, tuple[Callable[[Array], Array], Callable[..., Array]]]] = {
    Fn.ABS: (wide, np.abs),
    Fn.NEGATE: (native, np.negative),
    Fn.SIGN: (wide, _sign),
    Fn.NOT: (native, np.invert),
    Fn.POPCOUNT: (bits_of, np.bitwise_count),
    Fn.LEADING_ZEROS: (_stored, _leading_zeros),
    Fn.FLOOR: (native, np.floor),
    Fn.CEIL: (native, np.ceil),
    Fn.ROUND_EVEN: (native, np.rint),
    Fn.ROUND_AWAY: (native, _round_away),
    Fn.IS_FINITE: (native, np.isfinite),
    Fn.SQRT: (wide, np.sqrt),
    Fn.RSQRT: (wide, _rsqrt),
    Fn.CBRT: (wide, _cbrt),
    Fn.EXP: (wide, np.exp),
    Fn.EXPM1: (wide, np.expm1),
    Fn.LOG: (wide, np.log),
    Fn.LOG1P: (wide, _log1p),
    Fn.LOGISTIC: (wide, _logistic),
    Fn.TANH: (wide, np.tanh),
    Fn.SIN: (wide, np.sin),
    Fn.COS: (wide, np.cos),
    Fn.TAN: (wide, np.tan),
    Fn.ERF: (wide, _erf),
    Fn.REAL: (native, np.real),
    Fn.IMAG: (native, np.imag),
    Fn.ADD: (native, np.add),
    Fn.SUBTRACT: (native, np.subtract),
    Fn.MULTIPLY: (native, np.multiply),
    Fn.DIVIDE: (native, _divide),
    Fn.REMAINDER: (native, _remainder),
    Fn.POWER: (wide, _power),
    Fn.ATAN2: (wide, _atan2),
    Fn.MAXIMUM: (native, _maximum),
    Fn.MINIMUM: (native, _minimum),
    Fn.AND: (native, np.bitwise_and),
    Fn.OR: (native, np.bitwise_or),
    Fn.XOR: (native, np.bitwise_xor),
    Fn.SHIFT_LEFT: (_stored, lambda x, count: _shift(x, count, np.left_shift)),
    Fn.SHIFT_RIGHT: (_stored, lambda x, count: _shift(x, count, np.right_shift)),
    Fn.SHIFT_RIGHT_SIGNED: (_stored, _shift_right_signed),
    Fn.COMPLEX: (native, _complex),
    Fn.FMA: (_stored, _fma),
}

_COMPARISONS: Final[Mapping[Direction, np.ufunc]] = {
    Direction.EQ: np.equal,
    Direction.NE: np.not_equal,
    Direction.LT: np.less,
    Direction.LE: np.less_equal,
    Direction.GT: np.greater,
    Direction.GE: np.greater_equal,
}


@cache
def _result_dtype(fn: Fn, dtype: DType) -> DType:
    return ops.Apply(fn).infer([TensorType(dtype)] * fn.arity, ())[0].dtype


def apply(op: ops.Apply, *operands: Array) -> Array:
    dtype = dtype_of(operands[0])
    prepare, function = FUNCTIONS[op.fn]
    if dtype is DType.C64:  # A complex product or quotient takes several roundings.
        prepare = wide
    return narrow(function(*map(prepare, operands)), _result_dtype(op.fn, dtype))


def _compare_complex(direction: Direction, x: Array, y: Array) -> Array:
    holds = _COMPARISONS[direction]
    return np.asarray(np.where(x.real == y.real, holds(x.imag, y.imag), holds(x.real, y.real)))


def compare(op: ops.Compare, x: Array, y: Array) -> Array:
    if x.dtype.kind == "c":
        return _compare_complex(op.direction, x, y)
    prepare = total_order if op.total else native
    return np.asarray(_COMPARISONS[op.direction](prepare(x), prepare(y)))


def select(op: ops.Select, condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


def convert(op: ops.Convert, x: Array) -> Array:
    return numbers.convert(x, op.dtype)


def bitcast(op: ops.Bitcast, x: Array) -> Array:
    return bits_of(x).view(op.dtype.numpy)
