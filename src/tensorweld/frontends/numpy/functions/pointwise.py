"""Elementwise functions that are not ufuncs."""

import functools
import math
from typing import Any

import numpy as np

from tensorweld.errors import ShapeError
from tensorweld.frontends.numpy.context import Weak, as_tensor
from tensorweld.frontends.numpy.functions.operands import (
    aligned,
    cast,
    full,
    inexact,
    only,
    operand,
    promoted,
    stand_in,
    static,
    truth,
    weak_type,
)
from tensorweld.frontends.numpy.functions.reductions import all_
from tensorweld.frontends.numpy.functions.registry import implements
from tensorweld.frontends.numpy.functions.ufuncs import add, call, divide, multiply, subtract
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, broadcast_together
from tensorweld.library.tensor import Tensor


@implements("astype")
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    only("device", device, None, "cpu")
    return cast(x, dtype, "unsafe")


@implements("where")
def where(condition: Any, x: Any = None, y: Any = None, /) -> Tensor:
    if x is None or y is None:
        raise ValueError("either both or neither of x and y should be given")
    return t.where(*broadcast_together(truth(condition), *(_wrapped if _where_wraps() else promoted)(x, y)))


@functools.cache
def _where_wraps() -> bool:
    """Newer versions of NumPy reject a Python int that does not fit."""
    try:
        np.where(True, -1, np.uint8(0))
    except OverflowError:
        return False
    return True


def _wrapped(*choices: Any) -> list[Tensor]:
    """Promoted, but a Python int that does not fit wraps around."""
    xs = [operand(x) for x in choices]
    dtype = np.result_type(*map(stand_in, xs))
    return [as_tensor(as_tensor(x) if dtype.kind in "iu" else x, dtype) for x in xs]


@implements("select")
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("there must be as many choices as conditions, and at least one")
    result, *choices = _wrapped(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = where(cast(condition, DType.BOOL, "no"), choice, result)
    return result


@implements("clip")
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: None = None, *, min: Any = None, max: Any = None
) -> Tensor:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ValueError("give either a_min and a_max, or min and max")
    x = as_tensor(a)
    given = {"maximum": min if a_min is None else a_min, "minimum": max if a_max is None else a_max}
    bounds = {name: _bound(name, bound, x.dtype) for name, bound in given.items() if bound is not None}
    x, *limits = promoted(x, *bounds.values())
    for name, limit in zip(bounds, limits, strict=True):
        x = call(name, x, limit)
    return x


def _bound(name: str, bound: Any, dtype: DType) -> Any:
    """A Python int that is beyond all of an integer type's values is no bound."""
    if weak_type(bound) is not int or not dtype.is_integer:
        return bound
    limit = dtype.limits[name == "minimum"]
    if isinstance(bound, Weak):
        return Weak(bound.b, call(name, bound, min(limit, DType.I64.limits[1])).value)
    return min(bound, limit) if name == "minimum" else max(bound, limit)


@implements("round", "around")
def round_(a: Any, decimals: int = 0, out: None = None) -> Tensor:
    x = as_tensor(a)
    dtype = np.round(stand_in(x), static(decimals, "decimals")).dtype
    if x.dtype.is_complex:
        return t.make_complex(round_(t.real(x), decimals), round_(t.imag(x), decimals))
    if x.dtype.is_integer and decimals >= 0:
        return x
    if not decimals:
        return as_tensor(call("rint", x), dtype)
    unit = math.prod([10.0] * min(abs(decimals), 309))
    there, back = (multiply, divide) if decimals > 0 else (divide, multiply)
    return as_tensor(back(call("rint", there(x, unit)), unit), dtype)


@implements("fix")
def fix(x: Any, out: None = None) -> Tensor:
    return call("trunc", x)


@implements("nan_to_num")
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    only("copy", copy, True)
    y = as_tensor(x)
    if y.dtype.is_complex:
        return t.make_complex(
            *(nan_to_num(half, True, nan, posinf, neginf) for half in (t.real(y), t.imag(y)))
        )
    if not y.dtype.is_float:
        return y
    largest = np.finfo(y.dtype.numpy).max
    fills = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
    missing, high, low = (broadcast_to(as_tensor(fill, y.dtype), y.shape) for fill in fills)
    return t.where(t.is_nan(y), missing, t.where(y == math.inf, high, t.where(y == -math.inf, low, y)))


@implements("isposinf")
def isposinf(x: Any, out: None = None) -> Tensor:
    return call("isinf", x) & ~call("signbit", x)


@implements("isneginf")
def isneginf(x: Any, out: None = None) -> Tensor:
    return call("isinf", x) & call("signbit", x)


@implements("iscomplex")
def iscomplex(x: Any) -> Tensor:
    return t.imag(inexact(x)) != 0


@implements("isreal")
def isreal(x: Any) -> Tensor:
    return ~iscomplex(x)


@implements("isclose")
def isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Tensor:
    x, y = operand(a), operand(b)
    x, y = aligned(x, y if weak_type(y) in (float, complex) else float(y) if type(y) is int else inexact(y))
    tolerance = add(atol, multiply(rtol, abs(y)))
    near = call("logical_and", call("less_equal", abs(subtract(x, y)), tolerance), call("isfinite", y))
    same = (x == y) | (t.is_nan(x) & t.is_nan(y)) if equal_nan else x == y
    return call("logical_or", near, same)


@implements("allclose")
def allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Tensor:
    return all_(isclose(a, b, rtol, atol, equal_nan))


@implements("array_equal")
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Tensor:
    x, y = as_tensor(a1), as_tensor(a2)
    if x.shape != y.shape:
        return full(False, DType.BOOL)
    same = call("equal", x, y)
    return all_(same | (t.is_nan(x) & t.is_nan(y)) if equal_nan else same)


@implements("array_equiv")
def array_equiv(a1: Any, a2: Any) -> Tensor:
    try:
        return all_(call("equal", as_tensor(a1), as_tensor(a2)))
    except ShapeError:
        return full(False, DType.BOOL)


@implements("angle")
def angle(z: Any, deg: bool = False) -> Tensor:
    x = as_tensor(z)
    radians = t.atan2(t.imag(x), t.real(x)) if x.dtype.is_complex else call("arctan2", 0, x)
    return radians * (180 / math.pi) if deg else radians


@implements("sinc")
def sinc(x: Any) -> Tensor:
    y = multiply(math.pi, as_tensor(x))
    return t.where(y == 0, 1, t.sin(y) / y)


@implements("polyval")
def polyval(p: Any, x: Any) -> Tensor:
    coefficients, point = as_tensor(p), as_tensor(x)
    if not coefficients.rank:
        raise ShapeError("the coefficients must be a sequence")
    total = point.like(0)
    for degree in range(coefficients.shape[0]):
        total = add(multiply(total, point), coefficients.at(0, degree))
    return total
