"""Running totals, differences and integrals along an axis, and the methods of ufuncs."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorweld.errors import ShapeError
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, cumulative, flat, longest, resized
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.context import as_tensor
from tensorweld.numpy.functions import operands, reductions
from tensorweld.numpy.functions.joining import concatenate
from tensorweld.numpy.functions.operands import TABLE, implements, one_axis, part
from tensorweld.numpy.functions.reductions import monoid, reduce, terms, without_nan
from tensorweld.numpy.functions.ufuncs import FORMULAS, add, call, divide, multiply, subtract
from tensorweld.numpy.sizes import bounded, not_negative


def accumulate(name: str, x: Tensor, axis: int, dtype: Any) -> Tensor:
    x = terms(name, x, dtype)
    return cumulative(monoid(name, x.dtype), x, axis)


def _running(
    name: str, for_nan: float | None, a: Any, axis: Any = None, dtype: Any = None, out: None = None
) -> Tensor:
    return accumulate(name, *operands.along(a if for_nan is None else without_nan(a, for_nan), axis), dtype)


def _cumulative(
    name: str,
    x: Any,
    /,
    *,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    include_initial: bool = False,
) -> Tensor:
    array = as_tensor(x)
    if axis is None and array.rank > 1:
        raise ValueError("an array of more than one dimension needs an `axis`")
    array, at = operands.along(array, axis)
    return accumulate(name, array, at, dtype).pad(at, int(include_initial), 0, int(name == "multiply"))


TABLE.update(
    {
        "cumsum": partial(_running, "add", None),
        "cumprod": partial(_running, "multiply", None),
        "nancumsum": partial(_running, "add", 0),
        "nancumprod": partial(_running, "multiply", 1),
        "cumulative_sum": partial(_cumulative, "add"),
        "cumulative_prod": partial(_cumulative, "multiply"),
    }
)


@implements("diff")
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    x = as_tensor(a)
    if operands.static(n, "n") < 0:
        raise ValueError(f"the order must not be negative, but is {n}")
    if not n:
        return x
    at = one_axis(axis, x.rank)
    pieces = [as_tensor(piece) for piece in (prepend, x, append) if piece is not None]
    x = concatenate(
        [each if each.rank else broadcast_to(each, resized(x.shape, at, 1)) for each in pieces], at
    )
    for _ in range(min(n, longest(x.shape[at]))):
        later, earlier = part(x, at, 1, None), part(x, at, None, -1)
        x = later != earlier if x.dtype is DType.BOOL else later - earlier
    return x


@implements("ediff1d")
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Tensor:
    x = flat(as_tensor(ary))
    pieces = to_begin, subtract(part(x, 0, 1, None), part(x, 0, None, -1)), to_end
    return concatenate([piece for piece in pieces if piece is not None], None, dtype=x.dtype)


@implements("unwrap")
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = math.tau) -> Tensor:
    x, span = operands.promoted(as_tensor(p), period)
    if not x.dtype.is_float:
        raise TypeError("it can be compiled only for floats, or for a period that is a float")
    at = one_axis(axis, x.rank)
    steps, half = diff(x, axis=at), span / 2
    wrapped = call("remainder", steps + half, span) - half
    wrapped = t.where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = t.where(call("less", abs(steps), half if discont is None else discont), 0, wrapped - steps)
    return x + accumulate("add", jumps, at, None).pad(at, bounded(1, x.shape[at]), 0)


@implements("trapezoid")
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    heights = as_tensor(y)
    at = one_axis(axis, heights.rank)
    if x is not None and (points := as_tensor(x)).rank == 1:
        dx = diff(points).reshape(resized((1,) * heights.rank, at, not_negative(points.shape[0] - 1)))
    elif x is not None:
        dx = diff(x, axis=axis)
    areas = divide(multiply(dx, add(part(heights, at, 1, None), part(heights, at, None, -1))), 2.0)
    return reduce("add", areas, axis)


@implements("gradient")
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Tensor | tuple[Tensor, ...]:
    operands.only("edge_order", edge_order, 1, 2)
    x = as_tensor(f)
    if x.dtype is DType.BOOL:
        raise TypeError("booleans cannot be subtracted")
    axes = range(x.rank) if axis is None else normalize_axis_tuple(operands.static(axis, "axis"), x.rank)
    spacings = [operands.operand(each) for each in varargs or (1.0,)]
    if len(spacings) == 1 and _is_scalar(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"there are {len(spacings)} spacings for {len(axes)} axes")
    slopes = [
        _slopes(operands.inexact(x), at, step, edge_order) for at, step in zip(axes, spacings, strict=True)
    ]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _is_scalar(x: Any) -> bool:
    return bool(operands.weak_type(x)) or not x.rank


def _slopes(f: Tensor, axis: int, spacing: Any, order: int) -> Tensor:
    if f.shape[axis] <= order:
        raise ValueError(f"a gradient needs at least {order + 1} elements along each axis")
    if not _is_scalar(spacing):
        pieces = _uneven_slopes(f, axis, spacing, order)
    else:
        cut = partial(part, f, axis)
        first, last = (cut(1, 2) - cut(0, 1)) * 2, (cut(-1, None) - cut(-2, -1)) * 2
        if order == 2:
            first = 4 * cut(1, 2) - 3 * cut(0, 1) - cut(2, 3)
            last = 3 * cut(-1, None) - 4 * cut(-2, -1) + cut(-3, -2)
        pieces = [divide(rise * 0.5, spacing) for rise in (first, cut(2, None) - cut(None, -2), last)]
    return t.concatenate([as_tensor(piece, f.dtype) for piece in pieces], axis)


def _uneven_slopes(f: Tensor, axis: int, points: Tensor, order: int) -> list[Tensor]:
    """The slopes of the parabola through each three points, from divided differences."""
    if points.shape != (f.shape[axis],):
        raise ShapeError(f"coordinates of shape {points.shape} do not fit an axis of {f.shape[axis]}")
    steps = diff(operands.inexact(points)).reshape(resized((1,) * f.rank, axis, f.shape[axis] - 1))
    chords = divide(diff(f, axis=axis), steps)
    step, chord = partial(part, steps, axis), partial(part, chords, axis)
    bends = divide(diff(chords, axis=axis), step(1, None) + step(None, -1))
    first, last = chord(0, 1), chord(-1, None)
    if order == 2:
        first = subtract(first, multiply(part(bends, axis, 0, 1), step(0, 1)))
        last = add(last, multiply(part(bends, axis, -1, None), step(-1, None)))
    return [first, add(chord(None, -1), multiply(bends, step(None, -1))), last]


# The methods of ufuncs: reduce, accumulate and outer.


def _reduce(
    name: str,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    return reductions.reduce(name, array, axis, dtype, keepdims, initial, where)


def _accumulate(name: str, array: Any, axis: Any = 0, dtype: Any = None, out: None = None) -> Tensor:
    x = as_tensor(array)
    return accumulate(name, x, one_axis(axis, x.rank), dtype)


def _outer(name: str, A: Any, B: Any, /, dtype: Any = None) -> Any:
    x, y = as_tensor(A), as_tensor(B)
    return TABLE[name](x.reshape(x.shape + (1,) * y.rank), y, dtype=dtype)


TABLE.update({f"{name}.reduce": partial(_reduce, name) for name in reductions.MONOIDS})
TABLE.update({f"{name}.accumulate": partial(_accumulate, name) for name in reductions.MONOIDS})
TABLE.update(
    {f"{name}.outer": partial(_outer, name) for name in FORMULAS if getattr(np, name, np.sin).nin == 2}
)
