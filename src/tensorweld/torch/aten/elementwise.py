"""Elementwise ops. PyTorch has inferred each result's type, and operands are converted to that."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, Final

from tensorweld.errors import UnsupportedError
from tensorweld.ir.ops import Fault
from tensorweld.ir.sizes import Size, same
from tensorweld.ir.types import DType
from tensorweld.library import arrays, floats, layers
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, is_empty
from tensorweld.library.special import SPECIAL
from tensorweld.library.tensor import Tensor
from tensorweld.torch.aten.context import ImportContext, Operand, handles, may_be_empty, promoted

_Formula = Callable[..., Tensor]


def _rounding(formula: _Formula) -> _Formula:
    return lambda x: formula(x) if x.dtype.is_float else x


def _sign(x: Tensor) -> Tensor:
    """That of NaN is 0."""
    return t.where(x > 0, x.like(1), t.where(x < 0, -1, x.like(0)) if _has_sign(x) else 0)


def _has_sign(x: Tensor) -> bool:
    return x.dtype.is_float or x.dtype.is_signed


def _in_double(formula: _Formula) -> _Formula:
    """So that the logarithm of a power of the base is exact."""
    return lambda x: formula(x.astype(DType.F64))


# Their operands all take the type of the result.
_FORMULAS: Final[Mapping[str, _Formula]] = {
    **{name: getattr(t, name) for name in ("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "erf")},
    **{name: getattr(t, name) for name in ("sin", "cos", "tan", "tanh", "atan2", "maximum", "minimum")},
    **{name: SPECIAL[name].formula for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
    **{name: SPECIAL[name].formula for name in ("cosh", "sinh", "erfc", "lgamma")},
    "erfinv": SPECIAL["erf_inv"].formula,
    "log2": _in_double(lambda x: t.log(x) / math.log(2)),
    "log10": _in_double(lambda x: t.log(x) / math.log(10)),
    "exp2": lambda x: x.like(2) ** x,
    "floor": _rounding(t.floor),
    "ceil": _rounding(t.ceil),
    "round": _rounding(t.round_even),
    "trunc": _rounding(floats.trunc),
    "abs": lambda x: abs(x) if _has_sign(x) else x,
    "neg": operator.neg,
    "sign": _sign,
    "reciprocal": lambda x: 1 / x,
    "hypot": floats.hypot,
    "copysign.Tensor copysign.Scalar": t.copysign,
    "fmax": lambda x, y: t.where(t.is_nan(x) | (y > x), y, x),
    "fmin": lambda x, y: t.where(t.is_nan(x) | (y < x), y, x),
    "mul.Tensor mul.Scalar": operator.mul,
    "div.Tensor div.Scalar true_divide.Tensor": operator.truediv,
    "prims::fma": lambda x, y, z: x * y + z,
    "bitwise_not": operator.invert,
    "bitwise_and.Tensor bitwise_and.Scalar": operator.and_,
    "bitwise_or.Tensor bitwise_or.Scalar": operator.or_,
    "bitwise_xor.Tensor bitwise_xor.Scalar": operator.xor,
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": operator.lshift,
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": operator.rshift,
    "__lshift__.Tensor __lshift__.Scalar": operator.lshift,
    "__rshift__.Tensor __rshift__.Scalar": operator.rshift,
    "clamp_min clamp_min.Tensor": t.maximum,
    "clamp_max clamp_max.Tensor": t.minimum,
    "sigmoid": t.logistic,
    "silu": lambda x: x * t.logistic(x),
    "relu": layers.relu,
    "leaky_relu": lambda x, slope: t.where(x > 0, x, x * slope),
    "elu": lambda x, alpha, scale, inner: t.where(x >= 0, x * scale, t.expm1(x * inner) * (alpha * scale)),
    "threshold_backward": lambda grad, x, threshold: t.where(x <= threshold, 0, grad),
}
# They give booleans, from operands of any type.
_TESTS: Final[Mapping[str, _Formula]] = {
    "isnan": t.is_nan,
    "isinf": lambda x: t.is_inf(x) if x.dtype.is_float else x != x,
    "signbit": lambda x: t.sign_bit(x) if x.dtype.is_float else x < 0,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda x, y: (x != 0) & (y != 0),
    "logical_or": lambda x, y: (x != 0) | (y != 0),
    "logical_xor": lambda x, y: (x != 0) ^ (y != 0),
}


def _formula(formula: _Formula, s: ImportContext, *operands: Operand) -> Tensor:
    return formula(*map(s.wide, operands))


def _test(formula: _Formula, s: ImportContext, *operands: Tensor) -> Tensor:
    return formula(*(broadcast_to(x, s.shape) for x in operands))


def _comparison(formula: _Formula, s: ImportContext, x: Tensor, y: Operand) -> Tensor:
    dtype = promoted(x, y)
    return _test(formula, s, s.tensor(x, dtype), s.tensor(y, dtype))


def _register(how: Callable[..., Tensor], formulas: Mapping[str, _Formula]) -> None:
    for names, formula in formulas.items():
        handles(names)(lambda *arguments, formula=formula: how(formula, *arguments))


_register(_formula, _FORMULAS)
_register(_test, _TESTS)
_register(
    _comparison,
    {f"{x}.Tensor {x}.Scalar": getattr(operator, x) for x in ("eq", "ne", "lt", "le", "gt", "ge")},
)


def scaled(s: ImportContext, x: Operand, factor: Operand) -> Tensor:
    return s.wide(x) if not isinstance(factor, Tensor) and same(factor, 1) else s.wide(x) * s.wide(factor)


def _rounded(s: ImportContext, *operands: Operand) -> list[Operand]:
    """On the CPU, only a factor or a divisor that is a number keeps more than the result's precision."""
    return [s.tensor(x, s.dtype) if s.is_on_cpu else x for x in operands]


@handles("pow.Tensor_Tensor pow.Scalar")
def _general_power(s: ImportContext, *operands: Operand) -> Tensor:
    x, y = map(s.wide, _rounded(s, *operands))
    return x**y


@handles("add.Tensor add.Scalar")
def _add(s: ImportContext, x: Operand, y: Operand, alpha: float = 1) -> Tensor:
    x, y = _rounded(s, x, y)
    return s.wide(x) + scaled(s, y, s.options.get("alpha", alpha))


@handles("sub.Tensor sub.Scalar")
def _subtract(s: ImportContext, x: Operand, y: Operand, alpha: float = 1) -> Tensor:
    x, y = _rounded(s, x, y)
    return s.wide(x) - scaled(s, y, s.options.get("alpha", alpha))


@handles("rsub.Tensor rsub.Scalar")
def _subtract_from(s: ImportContext, x: Operand, y: Operand, alpha: float = 1) -> Tensor:
    return _subtract(s, y, x, alpha)


def _division(s: ImportContext, x: Operand, y: Operand) -> tuple[Tensor, Tensor]:
    divisor = s.tensor(y, s.dtype)
    if s.dtype.is_integer and not is_empty(s.shape) and (isinstance(y, Tensor | Size) or not y % 256):
        s.require(
            (broadcast_to(divisor, s.shape) if may_be_empty(s.shape) else divisor) != 0,
            Fault.VALUE,
            "an integer is divided by zero",
        )
    return s.wide(x), s.wide(y)


@handles("fmod.Tensor fmod.Scalar")
def _fmod(s: ImportContext, x: Operand, y: Operand) -> Tensor:
    x, y = _division(s, x, s.tensor(y, s.dtype) if s.dtype.is_float else y)
    return x % y


@handles("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def _remainder(s: ImportContext, x: Operand, y: Operand) -> Tensor:
    x, y = _division(s, s.tensor(x, s.dtype), s.tensor(y, s.dtype) if s.dtype.is_float else y)
    return arrays.remainder(x, s.wide(s.tensor(y, s.dtype)), signed_zeros=False)


@handles("div.Tensor_mode div.Scalar_mode floor_divide floor_divide.Scalar")
def _divide(s: ImportContext, x: Operand, y: Operand) -> Tensor:
    x, y = _division(s, _rounded(s, x)[0], y)
    mode, quotient = s.options.get("rounding_mode", "floor"), x / y
    if mode is None:
        return quotient
    if mode == "trunc":
        return floats.trunc(quotient.astype(s.dtype)) if s.dtype.is_float else quotient
    return arrays.floor_divide(x, y)


_POWERS: Final[Mapping[float, _Formula]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: t.sqrt,
    -0.5: t.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@handles("pow.Tensor_Scalar")
def _power(s: ImportContext, x: Tensor, exponent: float) -> Tensor:
    if s.dtype is DType.BOOL or (s.dtype.is_integer and exponent < 0):
        raise UnsupportedError("it is a power of booleans, or a negative one of integers")
    return _POWERS[exponent](s.wide(x)) if exponent in _POWERS else s.wide(x) ** s.wide(exponent)


@handles("round.decimals")
def _round(s: ImportContext, x: Tensor) -> Tensor:
    if not x.dtype.is_float:
        raise UnsupportedError("it rounds integers")
    x, decimals = s.wide(x), s.options["decimals"]
    unit: float = 10.0 ** abs(decimals)
    return t.round_even(x * unit) / unit if decimals >= 0 else t.round_even(x / unit) * unit


@handles("clamp clamp.Tensor hardtanh")
def _clamp(s: ImportContext, x: Tensor, least: Operand | None, most: Operand | None) -> Tensor:
    x = s.wide(x) if least is None else t.maximum(s.wide(x), s.wide(least))
    return x if most is None else t.minimum(x, s.wide(most))


@handles("where.self")
def _where(s: ImportContext, condition: Tensor, x: Operand, y: Operand) -> Tensor:
    return t.where(broadcast_to(condition.astype(DType.BOOL), s.shape), s.full(x), s.full(y))


@handles("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(s: ImportContext, x: Tensor, mask: Tensor, fill: Operand) -> Tensor:
    if isinstance(fill, Tensor) and fill.dtype is not s.dtype and s.dtype is not DType.BOOL:
        problem = f"the fill value cannot be converted to {s.dtype} without overflow"
        s.require(_fits(fill, s.dtype), Fault.VALUE, problem)
    return _where(s, mask, fill, x)


def _fits(x: Tensor, dtype: DType) -> Tensor:
    """Whether PyTorch would take it as a number of that type. A negative integer wraps around in a byte."""
    wide = x.astype(DType.F64)
    if dtype.is_float:
        return ~(abs(wide) > float(dtype.finfo.max)) | t.is_inf(wide)
    least, most = map(float, dtype.limits)
    return (wide >= (least if least or x.dtype.is_float else -most)) & (wide <= most)


@handles("gelu")
def _gelu(s: ImportContext, x: Tensor) -> Tensor:
    return layers.gelu(x, s.options["approximate"] == "tanh")


@handles("_assert_async.msg")
def _assert(s: ImportContext, holds: Tensor, message: str) -> list[Any]:
    s.require(holds != 0, Fault.VALUE, message)
    return []
