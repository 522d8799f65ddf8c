"""Sorting, and searching what is sorted."""

import math
from typing import Any, Final

from tensorweld.errors import ShapeError
from tensorweld.frontends.numpy.context import as_tensor
from tensorweld.frontends.numpy.functions.operands import (
    along,
    arrays,
    flat,
    full,
    integers,
    one_axis,
    only,
    ordered,
    part,
    require,
    rows_of,
)
from tensorweld.frontends.numpy.functions.reductions import all_, any_
from tensorweld.frontends.numpy.functions.registry import implements
from tensorweld.frontends.numpy.functions.selection import take
from tensorweld.frontends.numpy.functions.ufuncs import call
from tensorweld.ir.types import DType
from tensorweld.library import arrays as library
from tensorweld.library import indexing
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor

_FEW: Final = 32  # Up to here, comparing with every element costs less than a search, which gathers.


def _keys(a: Any, axis: Any, kind: Any, order: Any) -> tuple[Tensor, int]:
    """Every sort here is stable, which is all that any kind promises."""
    only("kind", kind, None, "quicksort", "mergesort", "heapsort", "stable")
    only("order", order, None)
    return along(ordered(as_tensor(a)), axis)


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
    places = integers(kth, "kth")
    if 0 not in x.shape and ((places < -x.shape[at]) | (places >= x.shape[at])).any():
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
    xs = [ordered(as_tensor(row)) for row in rows_of(keys)]
    if len({x.shape for x in xs}) != 1:
        raise ShapeError("there must be at least one key, and all must have one shape")
    at = one_axis(axis, xs[0].rank)
    order = argsort(xs[0], at)
    for key in xs[1:]:
        order = library.sort(indexing.take_along(key, order, at), at, order)[1]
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
    table, x = map(ordered, arrays(a, v))
    if table.rank != 1:
        raise ShapeError(f"the sorted array must be a vector, not of shape {table.shape}")
    table = table if sorter is None else take(table, sorter)

    def passes(x: Tensor, entry: Tensor) -> Tensor:
        return _before(entry, x) if side == "left" else ~_before(x, entry)

    size = table.shape[0]
    counter = DType.I32 if size < 1 << 31 else DType.I64
    if size <= _FEW:
        return passes(*_pairs(x, table)).astype(counter).sum((0,)).astype(DType.I64)
    start = full(0, counter, x.shape)
    while size:  # The answer is between start and start + size.
        half = (size + 1) // 2
        start = t.where(passes(x, indexing.take(table, start + (half - 1), 0)), start + half, start)
        size //= 2
    return start.astype(DType.I64)


@implements("digitize")
def digitize(x: Any, bins: Any, right: bool = False) -> Tensor:
    edges = ordered(as_tensor(bins))
    if edges.rank != 1:
        raise ShapeError(f"the bins must be a vector, not of shape {edges.shape}")
    earlier, later = part(edges, 0, None, -1), part(edges, 0, 1, None)
    rising = all_(~_before(later, earlier))
    require(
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
    common = arrays(x, table)[0].dtype
    rounds = x.dtype.is_integer and table.dtype.is_integer and common.is_float
    if min(table.shape[0], math.prod(x.shape)) <= _FEW or common.is_complex or rounds:
        found = any_(call("equal", *_pairs(x, table)), 0)
    else:
        table = sort(table)
        found = call("equal", indexing.take(table, searchsorted(table, x), 0), x)
    return ~found if invert else found
