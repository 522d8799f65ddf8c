"""The common functions of `scipy.special`. SciPy is never imported here: only its user can name these."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import numpy as np

from tensorweld.frontends.numpy.context import as_tensor
from tensorweld.frontends.numpy.functions.operands import aligned, all_axes, inexact, with_rank
from tensorweld.frontends.numpy.functions.reductions import kept, reduce
from tensorweld.frontends.numpy.functions.registry import TABLE, implements
from tensorweld.frontends.numpy.functions.ufuncs import Formula, special, ufunc_call
from tensorweld.ir.types import Axes, DType
from tensorweld.library import layers
from tensorweld.library import tensor as t
from tensorweld.library.special import distributions
from tensorweld.library.special.bessel import i1e
from tensorweld.library.tensor import Tensor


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
    "erfc": special("erfc"),
    "erfcx": _double(distributions.erfcx),
    "erfinv": special("erf_inv"),
    "erfcinv": _double(lambda x: t.where(x < 0, math.nan, distributions.ndtri(x / 2) * -math.sqrt(0.5))),
    "ndtr": distributions.ndtr,
    "log_ndtr": _double(distributions.log_ndtr),
    "ndtri": _double(distributions.ndtri),
    "expit": t.logistic,
    "logit": _logit,
    "log_expit": lambda x: t.minimum(x, 0) - t.log1p(t.exp(-abs(x))),
    "gamma": _double(distributions.gamma),
    "gammaln": lambda x: t.where(x == -math.inf, x, special("lgamma")(x)),
    "digamma": lambda x: t.where(x == 0, -1 / x, special("digamma")(x)),
    "betaln": _double(distributions.log_beta),
    "xlogy": partial(_times, t.log),
    "xlog1py": partial(_times, t.log1p),
    "entr": lambda x: t.where(x < 0, -math.inf, t.where(x == 0, 0, -x * t.log(x))),
    "rel_entr": _double(_relative_entropy),
    "i0e": _double(distributions.i0e),
    "i1e": _double(i1e),
    "i0": _double(partial(_grown, distributions.i0e)),
    "i1": _double(partial(_grown, i1e)),
    "expm1": t.expm1,
    "log1p": t.log1p,
    "cbrt": t.cbrt,
}


def _ufunc(name: str) -> Any:
    return getattr(sys.modules["scipy.special"], name)


def _of_reals(formula: Formula, *xs: Tensor) -> Any:
    return formula(*map(_real, xs))


TABLE.update(
    {
        f"scipy.special.{name}": ufunc_call(name, partial(_ufunc, name), partial(_of_reals, formula))
        for name, formula in _FORMULAS.items()
    }
)


@implements("i0")
def i0(x: Any) -> Tensor:
    y = _real(inexact(x))
    return _grown(distributions.i0e, y.astype(DType.F64)).astype(y.dtype)


def _scores(x: Any) -> Tensor:
    """In the type that `np.exp` gives."""
    y = _real(as_tensor(x))
    return as_tensor(y, np.exp(np.zeros(1, y.dtype.numpy)).dtype)


def _finite_peak(x: Tensor, axes: Axes) -> Tensor:
    peak = reduce("maximum", x, axes, initial=-math.inf)
    return t.where(t.is_finite(peak), peak, 0)


@implements("scipy.special.softmax")
def softmax(x: Any, axis: Any = None) -> Tensor:
    y = _scores(x)
    return layers.softmax(y, all_axes(axis, y.rank))


@implements("scipy.special.log_softmax")
def log_softmax(x: Any, axis: Any = None) -> Tensor:
    y = _scores(x)
    axes = all_axes(axis, y.rank)
    shifted = y - layers.spread(_finite_peak(y, axes), y, axes)
    return shifted - layers.spread(t.log(t.exp(shifted).sum(axes)), y, axes)


@implements("scipy.special.logsumexp")
def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    x, weights = (with_rank(_real(inexact(each)), 1) for each in aligned(a, 1 if b is None else b))
    axes = all_axes(axis, x.rank)
    x = t.where(weights == 0, -math.inf, x)
    peak = _finite_peak(x, axes)
    shifted = x - layers.spread(peak, x, axes)
    # The greatest terms are kept apart, so that a sum near one keeps the digits of the others.
    most = t.where(shifted == 0, weights, 0).sum(axes)
    rest = t.where(shifted == 0, 0, weights * t.exp(shifted)).sum(axes)
    total = most + rest
    size = peak + t.where(abs(rest) < abs(most), t.log(abs(most)) + t.log1p(rest / most), t.log(abs(total)))
    if return_sign:
        return kept(size, x, axes, keepdims), kept(t.sign(total), x, axes, keepdims)
    return kept(t.where(total < 0, math.nan, size), x, axes, keepdims)
