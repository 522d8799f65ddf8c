"""Convolution and interpolation in one dimension."""

import math
import operator
from functools import partial, reduce
from typing import Any, Final

from tensorweld.errors import ShapeError
from tensorweld.frontends.numpy.context import as_tensor
from tensorweld.frontends.numpy.functions.operands import arrays, cast, only, positions, require, with_rank
from tensorweld.frontends.numpy.functions.ordering import searchsorted
from tensorweld.frontends.numpy.functions.products import product
from tensorweld.frontends.numpy.functions.registry import implements
from tensorweld.frontends.numpy.functions.ufuncs import call
from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.library import indexing, layers
from tensorweld.library import tensor as t
from tensorweld.library.arrays import sort
from tensorweld.library.tensor import Tensor

_FEW_TAPS: Final = 16  # A sum of so few shifted slices fuses with its neighbours.


def _vectors(a: Any, v: Any, mode: str) -> list[Tensor]:
    only("mode", mode, "valid", "same", "full")
    xs = [with_rank(x, 1) for x in arrays(a, v)]
    if any(x.rank != 1 or not x.shape[0] for x in xs):
        raise ShapeError(f"the operands must be vectors, and not empty: not {xs[0].shape} and {xs[1].shape}")
    return xs


@implements("convolve")
def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    long, short = sorted(_vectors(a, v, mode), key=lambda x: -x.shape[0])
    return product(partial(_slide, mode), (long, short.reverse(0)))


@implements("correlate")
def correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    x, y = _vectors(a, v, mode)
    if x.shape >= y.shape:
        return product(partial(_slide, mode), (x, t.conj(y)))
    return product(partial(_slide, mode), (t.conj(y), x)).reverse(0)


def _slide(mode: str, signal: Tensor, kernel: Tensor) -> Tensor:
    x, taps = (each.astype(each.dtype.accumulator) for each in (signal, kernel))
    n, m = x.shape[0], taps.shape[0]
    inside = n - m + 1
    if m <= _FEW_TAPS:
        middle = reduce(operator.add, (x.slice(0, k, k + inside) * taps.at(0, k) for k in range(m)))
    else:
        op = ops.Convolution(layers.sliding([1], [0], [0], [1]))
        middle = x.wrap(x.b.add(op, x.reshape((1, n, 1)).value, taps.reshape((m, 1, 1)).value)).reshape(
            (inside,)
        )
    before, after = {"valid": (0, 0), "same": (m // 2, (m - 1) // 2), "full": (m - 1, m - 1)}[mode]
    pieces = [_overhanging(x, taps, -before, before), middle, _overhanging(x, taps, inside, after)]
    return t.concatenate([piece for piece in pieces if piece.shape[0]], 0).astype(signal.dtype)


def _overhanging(x: Tensor, taps: Tensor, start: int, count: int) -> Tensor:
    """Padding with zeros would not do, since a tap may be infinite."""
    shape = (taps.shape[0], count)
    index = positions(shape, 0) + positions(shape, 1) + start
    products = indexing.take(x, index, 0) * taps.broadcast(shape, (0,))
    return t.where(indexing.in_range(index, x.shape[0]), products, 0).sum((0,))


@implements("interp")
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Tensor:
    at, knots, values = cast(x, DType.F64, "safe"), cast(xp, DType.F64, "safe"), as_tensor(fp)
    if knots.rank != 1 or knots.shape != values.shape or not knots.shape[0]:
        raise ShapeError(f"xp and fp must be vectors of one length, not {knots.shape} and {values.shape}")
    if values.dtype.is_complex:
        given = [None if each is None else as_tensor(each, DType.C128) for each in (values, left, right)]
        halves = ([None if each is None else half(each) for each in given] for half in (t.real, t.imag))
        return t.make_complex(*(interp(at, knots, f, low, high, period) for f, low, high in halves))
    values = values.astype(DType.F64)
    if period is not None:
        span = abs(as_tensor(period, DType.F64))
        require(span != 0, "the period must not be zero")
        return interp(call("remainder", at, span), *_repeated(knots, values, span))
    last = knots.shape[0] - 1
    low = values.at(0, 0) if left is None else as_tensor(left, DType.F64)
    high = values.at(0, last) if right is None else as_tensor(right, DType.F64)
    inner = _interpolated(at, knots, values) if last else values.at(0, 0)
    return t.where(at < knots.at(0, 0), low, t.where(at > knots.at(0, last), high, inner))


def _repeated(knots: Tensor, values: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
    """One period, with a knot from each of its neighbours."""
    knots, values = sort(call("remainder", knots, span), 0, values)
    size = knots.shape[0]
    return (
        t.concatenate([knots.slice(0, size - 1, size) - span, knots, knots.slice(0, 0, 1) + span], 0),
        t.concatenate([values.slice(0, size - 1, size), values, values.slice(0, 0, 1)], 0),
    )


def _interpolated(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    index = searchsorted(knots, x, "right") - 1
    x0, x1, y0, y1 = (indexing.take(table, index + step, 0) for table in (knots, values) for step in (0, 1))
    slope = (y1 - y0) / (x1 - x0)
    y = slope * (x - x0) + y0
    y = t.where(t.is_nan(y), slope * (x - x1) + y1, y)  # An infinite end gives NaN from one side only.
    y = t.where((x == x0) | (t.is_nan(y) & (y0 == y1)), y0, y)
    return t.where(t.is_nan(x), math.nan, y)
