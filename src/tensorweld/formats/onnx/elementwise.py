"""Ops that work on each element, with NumPy's broadcasting."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from tensorweld.errors import ShapeError
from tensorweld.formats.limits import MAX_RANK
from tensorweld.formats.onnx.context import Handler, ImportContext, Table
from tensorweld.ir import ops
from tensorweld.ir.sizes import surely_le
from tensorweld.ir.types import DType, Kind
from tensorweld.library import arrays
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_together, clip, wide
from tensorweld.library.bits import bitcast
from tensorweld.library.floats import truncated
from tensorweld.library.special import SPECIAL
from tensorweld.library.tensor import Tensor

_MANTISSA_BITS: Final = 52  # Of an f64.
_ROUNDINGS: Final = {"down": 0, "nearest": 1 << _MANTISSA_BITS - 1, "up": (1 << _MANTISSA_BITS) - 1}


def _each(formula: Callable[..., Tensor]) -> Handler:
    return lambda ctx: formula(*broadcast_together(*ctx.inputs))


def _folded(formula: Callable[[Tensor, Tensor], Tensor]) -> Handler:
    return lambda ctx: functools.reduce(formula, broadcast_together(*ctx.inputs))


def _mean(*parts: Tensor) -> Tensor:
    total: Tensor = functools.reduce(operator.add, (wide(x) for x in parts))
    return (total / len(parts)).astype(parts[0].dtype)


def _sign(x: Tensor) -> Tensor:
    if x.dtype.is_float and x.dtype.bits == 16:  # Only in these types does ONNX Runtime take NaN for 0.
        x = t.where(t.is_nan(x), 0, x)
    return (x != 0).astype(x.dtype) if x.dtype.kind is Kind.UNSIGNED else t.sign(x)


def _erf(x: Tensor) -> Tensor:
    return t.erf(x if x.dtype.is_float else x.astype(DType.F64)).astype(x.dtype)


def _power(ctx: ImportContext) -> Tensor:
    x, y = broadcast_together(*ctx.inputs)
    exponent = ctx.if_known(1)
    if exponent is not None and exponent.size == 1 and exponent.item() in (2, 3):
        base = wide(x)
        return (base * base if exponent.item() == 2 else base * base * base).astype(x.dtype)
    if x.dtype.is_integer:
        return _integer_power(x, y)
    if x.dtype is y.dtype:
        return x**y
    common = DType.F32 if y.dtype.is_float and DType.F64 not in (x.dtype, y.dtype) else DType.F64
    return (x.astype(common) ** y.astype(common)).astype(x.dtype)


def _integer_power(x: Tensor, y: Tensor) -> Tensor:
    """ONNX Runtime truncates C's `pow`. Ours is put right where it may just miss a whole number."""
    base, exponent = x.astype(DType.F64), y.astype(DType.F64)
    power = base**exponent
    exact = (x.astype(DType.I64) ** y.astype(DType.I64)).astype(DType.F64)
    is_whole = (exponent >= 0) & (exponent < 64) & (exponent == t.floor(exponent)) & (abs(power) < 2.0**63)
    root = t.round_even(power)
    is_root = (exponent < 1) & (abs(power - root) <= root * 2.0**-51)
    return truncated(t.where(is_whole, exact, t.where(is_root, root, power)), x.dtype)


def _operands_of_division(ctx: ImportContext) -> Sequence[Tensor]:
    divisor = ctx.input(1)
    if divisor.dtype.is_integer:
        ctx.require(divisor != 0, "an integer is divided by zero", ops.Fault.VALUE)
    return broadcast_together(*ctx.inputs)


def _modulo(ctx: ImportContext) -> Tensor:
    x, y = _operands_of_division(ctx)
    if x.dtype.is_float and not ctx.flag("fmod") and ctx.opset < 28:
        raise ShapeError("before opset 28, fmod must be 1 for floats")
    return x % y if ctx.flag("fmod") or _are_sizes(ctx, x, y) else arrays.remainder(x, y)


def _are_sizes(ctx: ImportContext, *operands: Tensor) -> bool:
    """Then a remainder needs no correction for its sign, which would take a guard on whether it is 0."""
    if not all(x.dtype.is_integer and surely_le(x.value.type.size, MAX_RANK) for x in operands):
        return False
    formulas = (ctx.context.formulas(x) if x.value.type.is_static else None for x in operands)
    return all(sizes is not None and all(size >= 0 for size in sizes) for sizes in formulas)


def _shift(ctx: ImportContext) -> Tensor:
    shift = ctx.choice("direction", "", {"LEFT": operator.lshift, "RIGHT": operator.rshift})
    result: Tensor = shift(*broadcast_together(*ctx.inputs))
    return result


def _is_infinite(ctx: ImportContext) -> Tensor:
    x = wide(ctx.input(0))
    result = ctx.full(False, DType.BOOL, x.shape)
    for name, infinity in (("detect_negative", -math.inf), ("detect_positive", math.inf)):
        if ctx.flag(name, True):
            result |= x == infinity
    return result


def _clip(ctx: ImportContext) -> Tensor:
    """A bound that is left out is the greatest finite number. ONNX Runtime ignores one that is NaN."""
    x = ctx.input(0)
    if ctx.number("min", -math.inf) > ctx.number("max", math.inf):
        raise ShapeError("min is above max")
    for index, name, limit, sign in ((1, "min", t.maximum, -1), (2, "max", t.minimum, 1)):
        if ctx.opset < 11:
            x = limit(x, ctx.number(name, sign * float(DType.F32.finfo.max)))
        elif ctx.optional(index) is not None:
            bound = ctx.scalar(index, most_axes=1)
            x = limit(x, t.where(t.is_nan(bound), sign * math.inf, bound) if x.dtype.is_float else bound)
        elif x.dtype.is_float:
            x = limit(x, sign * float(x.dtype.finfo.max))
    return x


# Changes of element type.


def _cast(ctx: ImportContext, dtype: DType) -> Tensor:
    x = ctx.input(0)
    if x.dtype is dtype:
        return x
    if dtype is DType.F8E8M0FNU:
        return _to_power_of_two(ctx, x)
    if dtype.is_float and dtype.bits == 8 and ctx.flag("saturate", True):
        return _saturated(ctx, x, dtype)
    if dtype.is_sub_byte and x.dtype.is_float:
        return to_finite_float(x, dtype) if dtype.is_float else truncated(_round_away(x), dtype)
    return truncated(x, dtype)


def to_finite_float(x: Tensor, dtype: DType) -> Tensor:
    """For a type that has no NaN, ONNX specifies the greatest value in its place."""
    x = wide(x)
    return t.where(t.is_nan(x), float(dtype.finfo.max), x).astype(dtype)


def _round_away(x: Tensor) -> Tensor:
    """Integers narrower than a byte round, where wider ones truncate."""
    x = wide(x)
    whole = t.floor(abs(x))
    return t.copysign(t.where(abs(x) - whole >= 0.5, whole + 1, whole), x)


def _saturated(ctx: ImportContext, x: Tensor, dtype: DType) -> Tensor:
    x = x.astype(x.dtype.accumulator if x.dtype.is_float else DType.F64)
    largest = float(dtype.finfo.max)
    bounded = clip(x, -largest, largest)
    if ctx.opset < 24 and dtype in (DType.F8E4M3FNUZ, DType.F8E5M2FNUZ):
        bounded = t.where(t.is_inf(x), np.nan, bounded)
    return bounded.astype(dtype)


def _to_power_of_two(ctx: ImportContext, x: Tensor) -> Tensor:
    """The type is an exponent alone, from -127 to 127, with 255 for NaN. ONNX Runtime takes x < 0 for 0."""
    x = x.astype(DType.F64)
    rounded = x.view(DType.I64) + ctx.choice("round_mode", "up", _ROUNDINGS)
    exponent = (rounded >> _MANTISSA_BITS) - (1023 - 127)
    invalid = t.is_nan(x) if ctx.flag("saturate", True) else ~((x >= 2.0**-127) & (x <= 2.0**127))
    code = t.where(invalid, 255, clip(exponent, 0, 254))
    return code.astype(DType.U8).view(DType.F8E8M0FNU)


def _bit_cast(ctx: ImportContext) -> Tensor:
    x, dtype = ctx.input(0), ctx.dtype("to")
    if max(x.dtype.bits, 8 * (x.dtype is DType.BOOL)) != max(dtype.bits, 8 * (dtype is DType.BOOL)):
        raise ShapeError(f"cannot read the bits of {x.dtype} as {dtype}: their widths differ")
    x = x.astype(DType.U8) if x.dtype is DType.BOOL else x
    return x.view(DType.U8) != 0 if dtype is DType.BOOL else x.wrap(bitcast(x.b, x.value, dtype))


OPS: Final[Table] = {
    "Abs": _each(lambda x: x if x.dtype.kind is Kind.UNSIGNED else abs(x)),
    "Neg": _each(operator.neg),
    "Sign": _each(_sign),
    "Reciprocal": _each(lambda x: 1 / x),
    "Floor": _each(t.floor),
    "Ceil": _each(t.ceil),
    "Round": _each(t.round_even),
    "Sqrt": _each(t.sqrt),
    "Exp": _each(t.exp),
    "Expm1": _each(t.expm1),
    "Log": _each(t.log),
    "Log1p": _each(t.log1p),
    "Sin": _each(t.sin),
    "Cos": _each(t.cos),
    "Tan": _each(t.tan),
    "Tanh": _each(t.tanh),
    "Sigmoid": _each(t.logistic),
    "Erf": _each(_erf),
    **{op: _each(SPECIAL[op.lower()].formula) for op in ("Acos", "Asin", "Atan", "Cosh", "Sinh")},
    **{op: _each(SPECIAL[op.lower()].formula) for op in ("Acosh", "Asinh", "Atanh")},
    "IsNaN": _each(t.is_nan),
    "IsInf": _is_infinite,
    "Add": _each(operator.add),
    "Sub": _each(operator.sub),
    "Mul": _each(operator.mul),
    "Div": lambda ctx: operator.truediv(*_operands_of_division(ctx)),
    "Pow": _power,
    "Mod": _modulo,
    "Sum": _folded(operator.add),
    "Mean": _each(_mean),
    "Max": _folded(t.maximum),
    "Min": _folded(t.minimum),
    "Clip": _clip,
    "Equal": _each(operator.eq),
    "Less": _each(operator.lt),
    "LessOrEqual": _each(operator.le),
    "Greater": _each(operator.gt),
    "GreaterOrEqual": _each(operator.ge),
    "Where": _each(t.where),
    **dict.fromkeys(("Not", "BitwiseNot"), _each(operator.invert)),
    **dict.fromkeys(("And", "BitwiseAnd"), _each(operator.and_)),
    **dict.fromkeys(("Or", "BitwiseOr"), _each(operator.or_)),
    **dict.fromkeys(("Xor", "BitwiseXor"), _each(operator.xor)),
    "BitShift": _shift,
    "BitCast": _bit_cast,
    "Cast": lambda ctx: _cast(ctx, ctx.dtype("to")),
    "CastLike": lambda ctx: _cast(ctx, ctx.input(1).dtype),
}
