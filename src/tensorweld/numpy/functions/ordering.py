"""Sorting, and reading what is sorted: searches, medians and quantiles."""

import math
from functools import partial
from typing import Any, Final

import numpy as np

from tensorweld.errors import ShapeError
from tensorweld.ir.sizes import Size, estimate
from tensorweld.ir.types import Axes, DType, other_axes, pick
from tensorweld.library import arrays as library
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, flat
from tensorweld.library.loops import loop_while
from tensorweld.library.ranking import ranked
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.context import Length, as_tensor
from tensorweld.numpy.functions import operands
from tensorweld.numpy.functions.operands import full, implements, inexact, only, ordered
from tensorweld.numpy.functions.reductions import all_, any_, count_nonzero, kept
from tensorweld.numpy.functions.selection import take
from tensorweld.numpy.functions.ufuncs import call

_FEW: Final = 32  # Up to here, comparing with every element costs less than a search, which gathers.
_LONG_ROW: Final = 1 << 15
_FEW_PLACES: Final = 4

_PICKS: Final = {"lower": t.floor, "higher": t.ceil, "nearest": t.round_even}


def _keys(a: Any, axis: Any, kind: Any, order: Any) -> tuple[Tensor, int]:
    """Every sort here is stable, which is all that any kind promises."""
    only("kind", kind, None, "quicksort", "mergesort", "heapsort", "stable")
    only("order", order, None)
    return operands.along(ordered(as_tensor(a)), axis)


@implements("sort")
def sort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Tensor:
    return library.sort(*_keys(a, axis, kind, order))[0]


@implements("argsort")
def argsort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Tensor:
    return library.sort_with_positions(*_keys(a, axis, kind, order))[1]


def _partitioned(a: Any, kth: Any, axis: Any, kind: Any, order: Any) -> tuple[Tensor, int]:
    """A sorted array is partitioned about every element."""
    only("kind", kind, "introselect")
    x, at = _keys(a, axis, None, order)
    places = [kth.size] if isinstance(kth, Length) else operands.integers(kth, "kth").reshape(-1).tolist()
    if not all(-x.shape[at] <= place < x.shape[at] for place in places) and 0 not in x.shape:
        raise ValueError(f"kth={kth} is out of bounds for an axis of size {x.shape[at]}")
    return x, at


@implements("partition")
def partition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> Tensor:
    return sort(*_partitioned(a, kth, axis, kind, order))


@implements("argpartition")
def argpartition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> Tensor:
    return argsort(*_partitioned(a, kth, axis, kind, order))


@implements("lexsort")
def lexsort(keys: Any, axis: int = -1) -> Tensor:
    xs = [ordered(as_tensor(row)) for row in operands.rows_of(keys)]
    if not xs or any(x.shape != xs[0].shape for x in xs):
        raise ShapeError("there must be at least one key, and all must have one shape")
    at = operands.one_axis(axis, xs[0].rank)
    order = argsort(xs[0], at)
    for key in xs[1:]:
        order = library.sort(library.take_along(key, order, at), at, order)[1]
    return order


def _before(x: Tensor, y: Tensor) -> Tensor:
    """In the order of a sort, where NaN is last."""
    return (x < y) | (t.is_nan(y) & (x == x)) if x.dtype.is_float else x < y


def _pairs(x: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    shape = table.shape + x.shape
    return library.broadcast_to(x, shape), table.broadcast(shape, (0,))


@implements("searchsorted")
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
    only("side", side, "left", "right")
    table, x = map(ordered, operands.arrays(a, v))
    if table.rank != 1:
        raise ShapeError(f"the sorted array must be a vector, not of shape {table.shape}")
    table = table if sorter is None else take(table, sorter)

    def passes(x: Tensor, entry: Tensor) -> Tensor:
        return _before(entry, x) if side == "left" else ~_before(x, entry)

    size = table.shape[0]
    counter = library.index_dtype(size)
    if library.longest(size) <= _FEW or (isinstance(size, Size) and not size):
        return passes(*_pairs(x, table)).astype(counter).sum((0,)).astype(DType.I64)
    start = full(0, counter, x.shape)

    def halved(size: Any, start: Tensor, x: Tensor, table: Tensor) -> list[Any]:
        """The answer is between start and start + size."""
        half = (size + 1) >> 1
        return [
            size >> 1,
            t.where(passes(x, library.take(table, start + (half - 1), 0)), start + half, start),
        ]

    if isinstance(size, Size):
        _, start = loop_while(lambda size, *_: size > 0, halved, [full(size, counter), start], [x, table])
    while not isinstance(size, Size) and size:
        size, start = halved(size, start, x, table)
    return start.astype(DType.I64)


@implements("digitize")
def digitize(x: Any, bins: Any, right: bool = False) -> Tensor:
    edges = ordered(as_tensor(bins))
    if edges.rank != 1:
        raise ShapeError(f"the bins must be a vector, not of shape {edges.shape}")
    earlier, later = operands.part(edges, 0, None, -1), operands.part(edges, 0, 1, None)
    rising = all_(~_before(later, earlier))
    operands.require(
        rising | all_(~_before(earlier, later)), "the bins must be monotonically increasing or decreasing"
    )
    found = searchsorted(t.where(rising, edges, edges.reverse(0)), x, "left" if right else "right")
    return t.where(rising, found, edges.shape[0] - found)


@implements("isin")
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, *, kind: Any = None
) -> Tensor:
    only("kind", kind, None, "sort", "table")
    x, table = as_tensor(element), flat(as_tensor(test_elements))
    common = operands.arrays(x, table)[0].dtype
    rounds = x.dtype.is_integer and table.dtype.is_integer and common.is_float
    is_few = min(map(library.longest, (table.shape[0], math.prod(x.shape)))) <= _FEW
    if is_few or common.is_complex or rounds or not table.shape[0]:
        found = any_(call("equal", *_pairs(x, table)), 0)
    else:
        table = sort(table)
        found = call("equal", library.take(table, searchsorted(table, x), 0), x)
    return ~found if invert else found


# Medians and quantiles.


class _Rows:
    """The axes as one, the last. Long rows of floats are searched for a few places, and others sorted."""

    def __init__(self, x: Tensor, axes: Axes, skip_nan: bool, places: int) -> None:
        rest, length = other_axes(x.rank, axes), math.prod(pick(x.shape, axes))
        rows = x.transpose(rest + axes).reshape((*pick(x.shape, rest), length))
        if not length:
            rows = full(math.nan, inexact(x).dtype, (*rows.shape[:-1], 1))
        # The position of the last element that counts in each row.
        self.last = full(rows.shape[-1] - 1, DType.I64, rows.shape[:-1])
        if skip_nan and x.dtype.is_float:
            self.last = t.maximum(count_nonzero(rows == rows, -1) - 1, 0)
        self._is_sorted = not (x.dtype.is_float and estimate(length) >= _LONG_ROW and places <= _FEW_PLACES)
        self._rows = library.sort(rows, rows.rank - 1)[0] if self._is_sorted else rows

    def around(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """The sorted elements there, and the next ones. The last axes of `places` run over the rows."""
        places, end = places.astype(DType.I64), broadcast_to(self.last, places.shape)
        if self._is_sorted:
            return self._read(t.minimum(places, end)), self._read(t.minimum(places + 1, end))
        found, following = ranked(self._rows, t.maximum(t.minimum(places, end), 0))
        return found, t.where(places < end, following, found)

    def nan_if_any(self, result: Tensor) -> Tensor:
        rows = self._rows
        if not rows.dtype.is_float:
            return result
        if self._is_sorted:
            has_nan = t.is_nan(self._read(self.last))
        else:
            has_nan = count_nonzero(rows == rows, -1) <= self.last
        return t.where(broadcast_to(has_nan, result.shape), math.nan, result)

    def _read(self, places: Tensor) -> Tensor:
        rows = self._rows
        leading = [t.iota(rows.b, DType.I64, places.shape, axis) for axis in range(1 - rows.rank, 0)]
        return library.gather(rows, [*leading, places], tuple(range(rows.rank)))


def _median(
    skip_nan: bool,
    a: Any,
    axis: Any = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Tensor:
    x = ordered(as_tensor(a))
    axes, dtype = operands.all_axes(axis, x.rank), inexact(x).dtype
    rows = _Rows(x, axes, skip_nan, 1)
    low, high = (each.astype(dtype.accumulator) for each in rows.around(rows.last >> 1))
    middle = t.where((rows.last & 1) == 0, low, (low + high) / 2).astype(dtype)
    return kept(rows.nan_if_any(middle), x, axes, keepdims)


def _quantile(
    name: str,
    a: Any,
    q: Any,
    axis: Any = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: Any = None,
) -> Tensor:
    only("weights", weights, None)
    only("method", method, "linear", "midpoint", *_PICKS)
    x, given = ordered(as_tensor(a)), operands.operand(q)
    axes, whole = operands.all_axes(axis, x.rank), 100 if name.endswith("percentile") else 1
    if name.startswith("nan") and 0 in x.shape:
        return as_tensor(operands.TABLE["nanmean"](x, axis, keepdims=keepdims))  # As in NumPy, whatever q is.
    if 0 in pick(x.shape, axes):
        raise IndexError("an empty array has no quantiles")
    dtype = getattr(np, name)(np.ones(2, x.dtype.numpy), operands.stand_in(given), method=method).dtype
    fraction = inexact(given) / whole
    operands.require((fraction >= 0) & (fraction <= 1), f"q must be in the range [0, {whole}]")
    rows = _Rows(x, axes, name.startswith("nan"), estimate(math.prod(fraction.shape)))
    last = rows.last
    shape = fraction.shape + last.shape
    fraction = fraction.astype(fraction.dtype.accumulator).broadcast(shape, tuple(range(fraction.rank)))
    place = fraction * broadcast_to(last, shape).astype(fraction.dtype)
    if method in _PICKS:
        result = rows.around(_PICKS[method](place))[0]
    else:
        result = _between(rows, place, method == "midpoint", inexact(full(0, DType.of(dtype))).dtype)
    result = as_tensor(rows.nan_if_any(result), dtype)
    ones = tuple(1 if at in axes else size for at, size in enumerate(x.shape))
    return result.reshape(shape[: len(shape) - last.rank] + ones) if keepdims else result


def _between(rows: _Rows, place: Tensor, midpoint: bool, dtype: DType) -> Tensor:
    """Interpolates from the nearer end, so that the result is monotonic and exact at both."""
    below = t.floor(place)
    weight = (t.where(place == below, 0, place.like(0.5)) if midpoint else place - below).astype(dtype)
    low, high = rows.around(below)
    rise = (inexact(high) - inexact(low)).astype(dtype)
    return t.where(weight < 0.5, low.astype(dtype) + rise * weight, high.astype(dtype) - rise * (1 - weight))


operands.TABLE.update({"median": partial(_median, False), "nanmedian": partial(_median, True)})
operands.TABLE.update(
    {name: partial(_quantile, name) for name in ("quantile", "percentile", "nanquantile", "nanpercentile")}
)
