"""Elementwise functions that are not ufuncs, and the functions of `scipy.special`."""

import functools
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import numpy as np

from tensorweld.errors import ShapeError
from tensorweld.ir.types import Axes, DType
from tensorweld.library import layers
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, broadcast_together, spread, with_rank
from tensorweld.library.special import SPECIAL, functions
from tensorweld.library.special.functions import i1e
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.context import Weak, as_tensor
from tensorweld.numpy.functions import operands
from tensorweld.numpy.functions.operands import implements, inexact
from tensorweld.numpy.functions.reductions import all_, kept, reduce
from tensorweld.numpy.functions.ufuncs import Formula, add, call, divide, multiply, subtract, ufunc_call


@implements("astype")
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    operands.only("device", device, None, "cpu")
    return operands.cast(x, dtype, "unsafe")


@implements("where")
def where(condition: Any, x: Any = None, y: Any = None, /) -> Tensor:
    if x is None or y is None:
        raise ValueError("either both or neither of x and y should be given")
    return t.where(
        *broadcast_together(
            operands.truth(condition), *(_wrapped if _where_wraps() else operands.promoted)(x, y)
        )
    )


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
    xs = [operands.operand(x) for x in choices]
    dtype = np.result_type(*map(operands.stand_in, xs))
    return [as_tensor(as_tensor(x) if dtype.kind in "iu" else x, dtype) for x in xs]


@implements("select")
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("there must be as many choices as conditions, and at least one")
    result, *choices = _wrapped(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = where(operands.cast(condition, DType.BOOL, "no"), choice, result)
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
    x, *limits = operands.promoted(x, *bounds.values())
    for name, limit in zip(bounds, limits, strict=True):
        x = call(name, x, limit)
    return x


def _bound(name: str, bound: Any, dtype: DType) -> Any:
    """A Python int that is beyond all of an integer type's values is no bound."""
    if operands.weak_type(bound) is not int or not dtype.is_integer:
        return bound
    limit = dtype.limits[name == "minimum"]
    if isinstance(bound, Weak):
        return Weak(bound.b, call(name, bound, min(limit, DType.I64.limits[1])).value)
    return min(bound, limit) if name == "minimum" else max(bound, limit)


@implements("round", "around")
def round_(a: Any, decimals: int = 0, out: None = None) -> Tensor:
    x = as_tensor(a)
    dtype = np.round(operands.stand_in(x), operands.static(decimals, "decimals")).dtype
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
    operands.only("copy", copy, True)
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
    x, y = operands.operand(a), operands.operand(b)
    x, y = operands.aligned(
        x, y if operands.weak_type(y) in (float, complex) else float(y) if type(y) is int else inexact(y)
    )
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
        return operands.full(False, DType.BOOL)
    same = call("equal", x, y)
    return all_(same | (t.is_nan(x) & t.is_nan(y)) if equal_nan else same)


@implements("array_equiv")
def array_equiv(a1: Any, a2: Any) -> Tensor:
    try:
        return all_(call("equal", as_tensor(a1), as_tensor(a2)))
    except ShapeError:
        return operands.full(False, DType.BOOL)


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


# The common functions of `scipy.special`. SciPy is never imported here: only its user can name these.


def _double(formula: Callable[..., Tensor]) -> Formula:
    return lambda *xs: formula(*(x.astype(DType.F64) for x in xs))


def _real(x: Tensor) -> Tensor:
    if x.dtype.is_complex:
        raise TypeError("it cannot be compiled for complex numbers")
    return x


def _logit(p: Tensor) -> Tensor:
    """Near one half, the quotient would lose the digits of a small result."""
    return t.where(abs(p - 0.5) < 0.25, t.log1p((2 * p - 1) / (1 - p)), t.log(p / (1 - p)))


def _times(logarithm: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    return t.where((x == 0) & (y == y), 0, x * logarithm(y))


def _relative_entropy(x: Tensor, y: Tensor) -> Tensor:
    ratio = x / y
    far = t.where((ratio > 1e-300) & (ratio < math.inf), t.log(ratio), t.log(x) - t.log(y))
    usual = x * t.where((ratio > 0.5) & (ratio < 2), t.log1p((x - y) / y), far)
    edge = t.where((x == 0) & (y >= 0), 0, x.like(math.inf))
    return t.where(((x > 0) & (y > 0)) | t.is_nan(x) | t.is_nan(y), usual, edge)


def _grown(scaled: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return scaled(x) * t.exp(abs(x))


_FORMULAS: Final[dict[str, Formula]] = {
    "erf": t.erf,
    "erfc": SPECIAL["erfc"].formula,
    "erfcx": _double(functions.erfcx),
    "erfinv": SPECIAL["erf_inv"].formula,
    "erfcinv": _double(lambda x: t.where(x < 0, math.nan, functions.ndtri(x / 2) * -math.sqrt(0.5))),
    "ndtr": functions.ndtr,
    "log_ndtr": _double(functions.log_ndtr),
    "ndtri": _double(functions.ndtri),
    "expit": t.logistic,
    "logit": _logit,
    "log_expit": lambda x: t.minimum(x, 0) - t.log1p(t.exp(-abs(x))),
    "gamma": _double(functions.gamma),
    "gammaln": lambda x: t.where(x == -math.inf, x, SPECIAL["lgamma"].formula(x)),
    "digamma": lambda x: t.where(x == 0, -1 / x, SPECIAL["digamma"].formula(x)),
    "betaln": _double(functions.log_beta),
    "xlogy": partial(_times, t.log),
    "xlog1py": partial(_times, t.log1p),
    "entr": lambda x: t.where(x < 0, -math.inf, t.where(x == 0, 0, -x * t.log(x))),
    "rel_entr": _double(_relative_entropy),
    "i0e": _double(functions.i0e),
    "i1e": _double(i1e),
    "i0": _double(partial(_grown, functions.i0e)),
    "i1": _double(partial(_grown, i1e)),
    "j0": _double(functions.j0),
    "j1": _double(functions.j1),
    "expm1": t.expm1,
    "log1p": t.log1p,
    "cbrt": t.cbrt,
}


def _ufunc(name: str) -> Any:
    return getattr(sys.modules["scipy.special"], name)


def _of_reals(formula: Formula, *xs: Tensor) -> Any:
    return formula(*map(_real, xs))


operands.TABLE.update(
    {
        f"scipy.special.{name}": ufunc_call(name, partial(_ufunc, name), partial(_of_reals, formula))
        for name, formula in _FORMULAS.items()
    }
)


@implements("i0")
def i0(x: Any) -> Tensor:
    y = _real(inexact(x))
    return _grown(functions.i0e, y.astype(DType.F64)).astype(y.dtype)


def _scores(x: Any, axis: Any) -> tuple[Tensor, Axes]:
    """In the type that `np.exp` gives."""
    y = _real(as_tensor(x))
    for at in (axes := operands.all_axes(axis, y.rank)):
        operands.require_elements(y.shape[at], "an empty axis has no greatest score")
    return as_tensor(y, np.exp(np.zeros(1, y.dtype.numpy)).dtype), axes


def _finite_peak(x: Tensor, axes: Axes) -> Tensor:
    peak = reduce("maximum", x, axes, initial=-math.inf)
    return t.where(t.is_finite(peak), peak, 0)


@implements("scipy.special.softmax")
def softmax(x: Any, axis: Any = None) -> Tensor:
    return layers.softmax(*_scores(x, axis))


@implements("scipy.special.log_softmax")
def log_softmax(x: Any, axis: Any = None) -> Tensor:
    y, axes = _scores(x, axis)
    shifted = y - spread(_finite_peak(y, axes), y, axes)
    return shifted - spread(t.log(t.exp(shifted).sum(axes)), y, axes)


@implements("scipy.special.logsumexp")
def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    x, weights = (with_rank(_real(inexact(each)), 1) for each in operands.aligned(a, 1 if b is None else b))
    axes = operands.all_axes(axis, x.rank)
    x = t.where(weights == 0, -math.inf, x)
    peak = _finite_peak(x, axes)
    shifted = x - spread(peak, x, axes)
    # The greatest terms are kept apart, so that a sum near one keeps the digits of the others.
    most = t.where(shifted == 0, weights, 0).sum(axes)
    rest = t.where(shifted == 0, 0, weights * t.exp(shifted)).sum(axes)
    total = most + rest
    size = peak + t.where(abs(rest) < abs(most), t.log(abs(most)) + t.log1p(rest / most), t.log(abs(total)))
    if return_sign:
        return kept(size, x, axes, keepdims), kept(t.sign(total), x, axes, keepdims)
    return kept(t.where(total < 0, math.nan, size), x, axes, keepdims)
