"""NumPy's elementwise ufuncs. NumPy itself picks the types, and a formula does the rest."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final, TypeAlias

import numpy as np

from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import DType, Kind
from tensorweld.library import arrays, floats
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_together
from tensorweld.library.loops import loop_while
from tensorweld.library.special import SPECIAL
from tensorweld.library.tensor import Tensor, is_nan, where
from tensorweld.numpy.context import as_tensor, element_type
from tensorweld.numpy.functions.operands import (
    TABLE,
    Implementation,
    full,
    known,
    only,
    operand,
    require,
    truth,
    weak_type,
)

# Division, powers and order, with NumPy's meaning. Operands have one type and one shape.

_STRICT: Final = {Direction.LE: Direction.LT, Direction.GE: Direction.GT}

_COMPARISONS: Final = {
    "equal": Direction.EQ,
    "not_equal": Direction.NE,
    "less": Direction.LT,
    "less_equal": Direction.LE,
    "greater": Direction.GT,
    "greater_equal": Direction.GE,
}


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
    return arrays.floor_divide(x, y), arrays.remainder(x, y)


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


Formula: TypeAlias = Callable[..., Any]  # Takes tensors of one shape, in the types of the ufunc's loop.


def _rounding(formula: Callable[[Tensor], Tensor]) -> Formula:
    def rounded(x: Tensor) -> Tensor:
        if x.dtype.is_complex:
            return t.make_complex(formula(t.real(x)), formula(t.imag(x)))
        return formula(x) if x.dtype.is_float else x

    return rounded


def _test(formula: Callable[[Tensor], Tensor], join: Fn = Fn.OR) -> Formula:
    """`join` combines the answers for a complex number's parts. Its identity is that for an integer."""

    def test(x: Tensor) -> Tensor:
        if x.dtype.is_complex:
            return t.apply(join, formula(t.real(x)), formula(t.imag(x)))
        return formula(x) if x.dtype.is_float else full(join is Fn.AND, DType.BOOL, x.shape)

    return test


def _logarithm(formula: Callable[[Tensor], Tensor], base: int) -> Formula:
    def logarithm(x: Tensor) -> Tensor:
        if not x.dtype.is_complex:
            return formula(x)
        return t.make_complex(t.real(t.log(x)) / math.log(base), t.imag(t.log(x)) / math.log(base))

    return logarithm


def _next_after(x: Tensor, y: Tensor) -> Tensor:
    """Of two equal zeros C gives the second, but older versions of NumPy give the first for f16."""
    stepped, zero = SPECIAL["next_after"].formula(x, y), np.float16(0)
    gives_first = x.dtype is DType.F16 and not np.signbit(np.nextafter(zero, -zero))
    return where(x == y, x, stepped) if gives_first else stepped


def _degrees(x: Tensor) -> Tensor:
    return x * (180 / x.like(math.pi))


def _radians(x: Tensor) -> Tensor:
    return x * (x.like(math.pi) / 180)


FORMULAS: Final[dict[str, Formula]] = {
    "add": lambda x, y: x | y if x.dtype is DType.BOOL else x + y,
    "subtract": operator.sub,
    "multiply": lambda x, y: x & y if x.dtype is DType.BOOL else x * y,
    "divide": operator.truediv,
    "floor_divide": lambda x, y: divide_with_remainder(x, y)[0],
    "remainder": lambda x, y: divide_with_remainder(x, y)[1],
    "divmod": divide_with_remainder,
    "fmod": truncated_remainder,
    "power": power,
    "float_power": power,
    "negative": operator.neg,
    "positive": lambda x: x,
    "absolute": absolute,
    "fabs": abs,
    "sign": sign,
    "conjugate": t.conj,
    "square": lambda x: x * x,
    "reciprocal": reciprocal,
    "gcd": gcd,
    "lcm": lcm,
    "maximum": extreme(Direction.GE),
    "minimum": extreme(Direction.LE),
    "fmax": extreme(Direction.GE, skip_nan=True),
    "fmin": extreme(Direction.LE, skip_nan=True),
    "heaviside": lambda x, y: where(x == 0, y, t.maximum(t.sign(x), 0)),
    **{name: partial(compare, direction) for name, direction in _COMPARISONS.items()},
    **dict.fromkeys(("bitwise_and", "logical_and"), operator.and_),
    **dict.fromkeys(("bitwise_or", "logical_or"), operator.or_),
    **dict.fromkeys(("bitwise_xor", "logical_xor"), operator.xor),
    **dict.fromkeys(("invert", "logical_not"), operator.invert),
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "bitwise_count": lambda x: t.apply(Fn.POPCOUNT, absolute(x)),
    "floor": _rounding(t.floor),
    "ceil": _rounding(t.ceil),
    "trunc": _rounding(floats.trunc),
    "rint": _rounding(t.round_even),
    "isnan": _test(t.is_nan),
    "isinf": _test(t.is_inf),
    "isfinite": _test(t.is_finite, Fn.AND),
    "signbit": t.sign_bit,
    "copysign": t.copysign,
    "nextafter": _next_after,
    "modf": floats.modf,
    "frexp": floats.frexp,
    "ldexp": floats.ldexp,
    **{name: getattr(t, name) for name in ("sqrt", "cbrt", "exp", "expm1", "log", "log1p")},
    "exp2": lambda x: x.like(2) ** x,
    "log2": _logarithm(floats.log2, 2),
    "log10": _logarithm(floats.log10, 10),
    "logaddexp": floats.log_add_exp,
    "logaddexp2": floats.log_add_exp2,
    **{name: getattr(t, name) for name in ("sin", "cos", "tan", "tanh")},
    **{name: SPECIAL[name].formula for name in ("sinh", "cosh")},
    **{f"arc{name}": SPECIAL[f"a{name}"].formula for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "arctan2": t.atan2,
    "hypot": floats.hypot,
    **dict.fromkeys(("degrees", "rad2deg"), _degrees),
    **dict.fromkeys(("radians", "deg2rad"), _radians),
}


def loop_types(ufunc: np.ufunc, operands: Sequence[Any], dtype: Any, casting: Any) -> list[DType]:
    """The types of the operands and then the results, in the loop that NumPy would run."""
    given = (*(weak_type(x) or x.dtype.numpy for x in operands), *[None] * ufunc.nout)
    options: dict[str, Any] = {"casting": casting}
    if dtype is not None:
        options["signature"] = (*[None] * ufunc.nin, *[element_type(dtype).numpy] * ufunc.nout)
    return [element_type(each) for each in ufunc.resolve_dtypes(given, **options)]


def _comparable(x: Any, other: Any) -> Any:
    """A Python int is compared with an integer array by value, even if the array's type cannot hold it."""
    if weak_type(x) is not int:
        return x
    if weak_type(other) is not int and (weak_type(other) or other.dtype.kind not in Kind.INTEGER):
        return x
    if isinstance(x, Tensor) or not isinstance(other, Tensor):
        return as_tensor(x)
    least, greatest = other.dtype.limits
    return (
        as_tensor(x, other.dtype) if least <= x <= greatest else as_tensor(math.inf if x > 0 else -math.inf)
    )


def ufunc_call(name: str, find: Callable[[], np.ufunc], formula: Formula) -> Implementation:
    def call(
        *inputs: Any, dtype: Any = None, casting: Any = "same_kind", order: Any = "K", subok: bool = True
    ) -> Any:
        only("order", order, "K", "C", "A")
        ufunc = find()
        if len(inputs) != ufunc.nin:
            raise TypeError(f"it takes {ufunc.nin} operands, not {len(inputs)}")
        xs = [truth(x) if name.startswith("logical_") else operand(x) for x in inputs]
        if name in _COMPARISONS:
            xs = [_comparable(xs[0], xs[1]), _comparable(xs[1], xs[0])]
        types = loop_types(ufunc, xs, dtype, casting)
        xs = [as_tensor(x, wanted) for x, wanted in zip(xs, types, strict=False)]
        if name != "nextafter":  # NumPy computes with narrow floats in f32, and rounds once.
            xs = [x.astype(x.dtype.accumulator) for x in xs]
        results = formula(*broadcast_together(*xs))
        if ufunc.nout == 1:
            return results.astype(types[-1])
        return tuple(x.astype(wanted) for x, wanted in zip(results, types[ufunc.nin :], strict=True))

    return call


TABLE.update({name: ufunc_call(name, partial(getattr, np, name), each) for name, each in FORMULAS.items()})


def call(name: str, *operands: Any) -> Tensor:
    """One of the ufuncs with one result."""
    result: Tensor = TABLE[name](*operands)
    return result


add, subtract, multiply, divide = (partial(call, name) for name in ("add", "subtract", "multiply", "divide"))
