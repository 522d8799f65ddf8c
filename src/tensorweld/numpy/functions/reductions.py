"""Sums, extremes and their positions, with and without NaN."""

import math
from functools import partial
from typing import Any, Final

import numpy as np

from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import identity
from tensorweld.ir.types import Axes, DType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import arg_extreme, broadcast_to, with_kept_axes
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.context import as_tensor, element_type
from tensorweld.numpy.functions import operands
from tensorweld.numpy.functions.operands import implements
from tensorweld.numpy.functions.ufuncs import subtract

# The ufuncs whose reductions may take the elements in any order.
MONOIDS: Final = {
    "add": Fn.ADD,
    "multiply": Fn.MULTIPLY,
    "maximum": Fn.MAXIMUM,
    "minimum": Fn.MINIMUM,
    **dict.fromkeys(("logical_and", "bitwise_and"), Fn.AND),
    **dict.fromkeys(("logical_or", "bitwise_or"), Fn.OR),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), Fn.XOR),
}
_ON_BOOL: Final = {Fn.ADD: Fn.OR, Fn.MAXIMUM: Fn.OR, Fn.MULTIPLY: Fn.AND, Fn.MINIMUM: Fn.AND}


def monoid(name: str, dtype: DType) -> Fn:
    fn = MONOIDS[name]
    return _ON_BOOL.get(fn, fn) if dtype is DType.BOOL else fn


def terms(name: str, a: Any, dtype: Any) -> Tensor:
    """The array, in the type that the ufunc reduces it in."""
    x = as_tensor(a)
    wanted = None if dtype is None else element_type(dtype).numpy
    x = as_tensor(x, getattr(np, name).reduce(np.ones(1, x.dtype.numpy), dtype=wanted, keepdims=True).dtype)
    return operands.ordered(x) if name in ("maximum", "minimum") else x


def mask(where: Any, x: Tensor) -> Tensor | None:
    return None if where is True else broadcast_to(operands.cast(where, DType.BOOL, "safe"), x.shape)


def kept(result: Tensor, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    return with_kept_axes(result, x.shape, axes) if keepdims else result


def reduce(
    name: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    x = terms(name, a, dtype)
    axes, fn, chosen = operands.all_axes(axis, x.rank), monoid(name, x.dtype), mask(where, x)
    if initial is None and name in ("maximum", "minimum"):
        for size in [x.shape[each] for each in axes] if chosen is None else [0]:
            operands.require_elements(
                size, f"the {name} of no elements is undefined, so `initial` must be given"
            )
    if chosen is not None:
        neutral: Any = int(fn is Fn.MULTIPLY) if x.dtype.is_complex else identity(fn, x.dtype)
        x = t.where(chosen, x, neutral)
    result = x.reduce(fn, axes)
    if initial is not None:
        result = t.apply(fn, result, as_tensor(initial, x.dtype).reshape(()))
    return kept(result, x, axes, keepdims)


def without_nan(a: Any, fill: float) -> Tensor:
    x = as_tensor(a)
    return t.where(t.is_nan(x), fill, x) if x.dtype.is_float or x.dtype.is_complex else x


def _total(
    name: str,
    for_nan: float | None,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    x = a if for_nan is None else without_nan(a, for_nan)
    return reduce(name, x, axis, dtype, keepdims, initial, where)


def _extreme(
    name: str,
    for_nan: float | None,
    a: Any,
    axis: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    x = as_tensor(a)
    if for_nan is None or not x.dtype.is_float:
        return reduce(name, x, axis, None, keepdims, initial, where)
    start = None if initial is None else as_tensor(initial, x.dtype)
    found = reduce(
        "logical_or", x == x, axis, None, keepdims, None if start is None else start == start, where
    )
    start = None if start is None else without_nan(start, for_nan)
    return t.where(found, reduce(name, without_nan(x, for_nan), axis, None, keepdims, start, where), math.nan)


def _position(
    fn: Fn, for_nan: float | None, a: Any, axis: Any = None, out: None = None, *, keepdims: bool = False
) -> Tensor:
    whole = operands.ordered(as_tensor(a))
    x, at = operands.along(whole, axis)
    operands.require_elements(x.shape[at], "an empty sequence has no greatest or least element")
    if for_nan is not None and x.dtype.is_float:
        operands.require(any_(x == x, at), "a slice holds nothing but NaN")
        x = without_nan(x, for_nan)
    result = arg_extreme(fn, x.astype(DType.U8) if x.dtype is DType.BOOL else x, at)
    return kept(result, whole, operands.all_axes(axis, whole.rank), keepdims)


operands.TABLE.update(
    {
        "sum": partial(_total, "add", None),
        "prod": partial(_total, "multiply", None),
        "nansum": partial(_total, "add", 0),
        "nanprod": partial(_total, "multiply", 1),
        **dict.fromkeys(("max", "amax"), partial(_extreme, "maximum", None)),
        **dict.fromkeys(("min", "amin"), partial(_extreme, "minimum", None)),
        "nanmax": partial(_extreme, "maximum", -math.inf),
        "nanmin": partial(_extreme, "minimum", math.inf),
        "argmax": partial(_position, Fn.MAXIMUM, None),
        "argmin": partial(_position, Fn.MINIMUM, None),
        "nanargmax": partial(_position, Fn.MAXIMUM, -math.inf),
        "nanargmin": partial(_position, Fn.MINIMUM, math.inf),
    }
)


@implements("any")
def any_(a: Any, axis: Any = None, out: None = None, keepdims: bool = False, *, where: Any = True) -> Tensor:
    return reduce("logical_or", a, axis, keepdims=keepdims, where=where)


@implements("all")
def all_(a: Any, axis: Any = None, out: None = None, keepdims: bool = False, *, where: Any = True) -> Tensor:
    return reduce("logical_and", a, axis, keepdims=keepdims, where=where)


@implements("ptp")
def ptp(a: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> Tensor:
    x = as_tensor(a)
    return subtract(*(reduce(name, x, axis, keepdims=keepdims) for name in ("maximum", "minimum")))


@implements("count_nonzero")
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return reduce("add", operands.truth(a), axis, keepdims=keepdims)
