"""Functions of f32 and f64."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Final

import numpy as np

from tensorweld.ir.ops import Fn
from tensorweld.kernels import math as functions
from tensorweld.kernels.elements.storage import known_bits
from tensorweld.kernels.loops.expr import Expr, Prim, constant, maximum, minimum, select
from tensorweld.kernels.math import Arithmetic
from tensorweld.kernels.math.floats import bits_of, float_of, mantissa_bits, with_sign_of
from tensorweld.target.cpu import Target

# For the truth table of (a, b, mask): a & b under the mask, and a | b elsewhere.
_AND_SIGNS_OR_REST = 0xF0 & 0xCC | (0xF0 | 0xCC) & ~0xAA


def apply_to_floats(fn: Fn, operands: list[Expr], target: Target) -> Expr:
    if fn in (Fn.MAXIMUM, Fn.MINIMUM):
        return _extreme(fn is Fn.MAXIMUM, operands[0], operands[1], target)
    if fn in _MATH:
        return _MATH[fn](Arithmetic.of(target), *operands)
    return _PLAIN[fn](*operands)


def _known_value(x: Expr) -> float | None:
    bits = known_bits(x)
    return None if bits is None else float(np.array(bits, f"u{x.dtype.itemsize}").view(x.dtype.numpy))


def _extreme(greater: bool, x: Expr, y: Expr, target: Target) -> Expr:
    """IEEE 754's maximum or minimum: NaN if either is, and -0 < +0."""
    instruction = maximum(x, y) if greater else minimum(x, y)
    if target.architecture == "aarch64":
        return instruction
    for variable, bound in (x, y), (y, x):
        value = _known_value(bound)
        if value is not None and not math.isnan(value):
            return _bounded(greater, variable, bound, value)
    if target.architecture in ("wasm32", "riscv64"):
        return instruction
    # x86's instruction gives its second operand for NaN or two zeros, so both orders are taken.
    first, second = (bits_of(select(a > b if greater else a < b, a, b)) for a, b in ((x, y), (y, x)))
    either = float_of(first | second)  # NaN if one is, and negative if one is.
    if not greater:
        return either
    if Arithmetic.of(target).has_avx512:
        sign = constant(1 << x.dtype.bits - 1, first.dtype).splat(first.lanes)
        return float_of(Expr(Prim.LOGIC, first.dtype, first.lanes, (first, second, sign), _AND_SIGNS_OR_REST))
    return either - float_of(first ^ second)  # For zeros of both signs, that is -0 - -0.


def _bounded(greater: bool, x: Expr, bound: Expr, value: float) -> Expr:
    wins_ties = value == 0 and greater == (math.copysign(1, value) > 0)
    low, high = (x, bound) if greater else (bound, x)
    return select(low <= high if wins_ties else low < high, bound, x)


def _sign(x: Expr) -> Expr:
    return select(abs(x) > 0.0, with_sign_of(x, constant(1.0, x.dtype)), x)


def _rounding(prim: Prim) -> Callable[..., Expr]:
    return lambda m, x: m.rounded(prim, x)


def _round_away(m: Arithmetic, x: Expr) -> Expr:
    """Adding a whole half would round the float just below 0.5 up to 1."""
    almost_half = constant(0.5 - 2.0 ** -(mantissa_bits(x.dtype) + 2), x.dtype)
    return m.rounded(Prim.TRUNC, x + with_sign_of(x, almost_half))


def _power(m: Arithmetic, x: Expr, y: Expr) -> Expr:
    """The commonest exponents take a few instructions, and stay within the bound on error."""
    match _known_value(y):
        case 1.0:
            return x
        case 2.0:
            return x * x
        case 3.0:
            return x * x * x
        case -1.0:
            return 1.0 / x
        case 0.5:
            return select(x.eq(-math.inf), math.inf, m.sqrt(x + 0.0))
    return functions.power(m, x, y)


_PLAIN: Final[Mapping[Fn, Callable[..., Expr]]] = {
    Fn.ABS: abs,
    Fn.NEGATE: operator.neg,
    Fn.SIGN: _sign,
    Fn.IS_FINITE: lambda x: abs(x) < math.inf,
    Fn.REAL: lambda x: x,
    Fn.IMAG: lambda x: constant(0.0, x.dtype).splat(x.lanes),
    Fn.ADD: operator.add,
    Fn.SUBTRACT: operator.sub,
    Fn.MULTIPLY: operator.mul,
    Fn.DIVIDE: operator.truediv,
}

_MATH: Final[Mapping[Fn, Callable[..., Expr]]] = {
    Fn.FLOOR: _rounding(Prim.FLOOR),
    Fn.CEIL: _rounding(Prim.CEIL),
    Fn.ROUND_EVEN: _rounding(Prim.ROUND),
    Fn.ROUND_AWAY: _round_away,
    Fn.SQRT: Arithmetic.sqrt,
    Fn.RSQRT: functions.rsqrt,
    Fn.CBRT: functions.cbrt,
    Fn.EXP: functions.exp,
    Fn.EXPM1: functions.expm1,
    Fn.LOG: functions.log,
    Fn.LOG1P: functions.log1p,
    Fn.LOGISTIC: functions.logistic,
    Fn.TANH: functions.tanh,
    Fn.SIN: functions.sin,
    Fn.COS: functions.cos,
    Fn.TAN: functions.tan,
    Fn.ERF: functions.erf,
    Fn.REMAINDER: functions.remainder,
    Fn.POWER: _power,
    Fn.ATAN2: functions.atan2,
    Fn.FMA: functions.fma,
}
