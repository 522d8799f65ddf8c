"""NumPy's elementwise ufuncs. NumPy itself picks the types, and a formula does the rest."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final, TypeAlias

import numpy as np

from tensorweld.frontends.numpy.context import as_tensor, element_type
from tensorweld.frontends.numpy.functions import arithmetic
from tensorweld.frontends.numpy.functions.operands import full, only, operand, truth, weak_type
from tensorweld.frontends.numpy.functions.registry import TABLE, Implementation
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import DType, Kind
from tensorweld.library import exponents, floats
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_together
from tensorweld.library.special import SPECIAL
from tensorweld.library.tensor import Tensor, where

Formula: TypeAlias = Callable[..., Any]  # Takes tensors of one shape, in the types of the ufunc's loop.


def special(name: str) -> Callable[..., Tensor]:
    return lambda *xs: xs[0].wrap(SPECIAL[name](xs[0].b, *(x.value for x in xs)))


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
    stepped, zero = special("next_after")(x, y), np.float16(0)
    gives_first = x.dtype is DType.F16 and not np.signbit(np.nextafter(zero, -zero))
    return where(x == y, x, stepped) if gives_first else stepped


def _degrees(x: Tensor) -> Tensor:
    return x * (180 / x.like(math.pi))


def _radians(x: Tensor) -> Tensor:
    return x * (x.like(math.pi) / 180)


_COMPARISONS: Final = {
    "equal": Direction.EQ,
    "not_equal": Direction.NE,
    "less": Direction.LT,
    "less_equal": Direction.LE,
    "greater": Direction.GT,
    "greater_equal": Direction.GE,
}

FORMULAS: Final[dict[str, Formula]] = {
    "add": lambda x, y: x | y if x.dtype is DType.BOOL else x + y,
    "subtract": operator.sub,
    "multiply": lambda x, y: x & y if x.dtype is DType.BOOL else x * y,
    "divide": operator.truediv,
    "floor_divide": lambda x, y: arithmetic.divide_with_remainder(x, y)[0],
    "remainder": lambda x, y: arithmetic.divide_with_remainder(x, y)[1],
    "divmod": arithmetic.divide_with_remainder,
    "fmod": arithmetic.truncated_remainder,
    "power": arithmetic.power,
    "float_power": arithmetic.power,
    "negative": operator.neg,
    "positive": lambda x: x,
    "absolute": arithmetic.absolute,
    "fabs": abs,
    "sign": arithmetic.sign,
    "conjugate": t.conj,
    "square": lambda x: x * x,
    "reciprocal": arithmetic.reciprocal,
    "gcd": arithmetic.gcd,
    "lcm": arithmetic.lcm,
    "maximum": arithmetic.extreme(Direction.GE),
    "minimum": arithmetic.extreme(Direction.LE),
    "fmax": arithmetic.extreme(Direction.GE, skip_nan=True),
    "fmin": arithmetic.extreme(Direction.LE, skip_nan=True),
    "heaviside": lambda x, y: where(x == 0, y, t.maximum(t.sign(x), 0)),
    **{name: partial(arithmetic.compare, direction) for name, direction in _COMPARISONS.items()},
    **dict.fromkeys(("bitwise_and", "logical_and"), operator.and_),
    **dict.fromkeys(("bitwise_or", "logical_or"), operator.or_),
    **dict.fromkeys(("bitwise_xor", "logical_xor"), operator.xor),
    **dict.fromkeys(("invert", "logical_not"), operator.invert),
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "bitwise_count": lambda x: t.apply(Fn.POPCOUNT, arithmetic.absolute(x)),
    "floor": _rounding(t.floor),
    "ceil": _rounding(t.ceil),
    "trunc": _rounding(exponents.trunc),
    "rint": _rounding(t.round_even),
    "isnan": _test(t.is_nan),
    "isinf": _test(t.is_inf),
    "isfinite": _test(t.is_finite, Fn.AND),
    "signbit": t.sign_bit,
    "copysign": t.copysign,
    "nextafter": _next_after,
    "modf": exponents.modf,
    "frexp": exponents.frexp,
    "ldexp": exponents.ldexp,
    **{name: getattr(t, name) for name in ("sqrt", "cbrt", "exp", "expm1", "log", "log1p")},
    "exp2": lambda x: x.like(2) ** x,
    "log2": _logarithm(exponents.log2, 2),
    "log10": _logarithm(exponents.log10, 10),
    "logaddexp": exponents.log_add_exp,
    "logaddexp2": exponents.log_add_exp2,
    **{name: getattr(t, name) for name in ("sin", "cos", "tan", "tanh")},
    **{name: special(name) for name in ("sinh", "cosh")},
    **{f"arc{name}": special(f"a{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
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
