"""Counts of values in a number of bins that is known when tracing."""

import operator
from typing import Any

import numpy as np

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.frontends.numpy.context import as_tensor, holds_tensor
from tensorweld.frontends.numpy.functions.operands import (
    arrays,
    cast,
    flat,
    full,
    inexact,
    ordered,
    part,
    positions,
    promoted,
    require,
    static,
)
from tensorweld.frontends.numpy.functions.ordering import searchsorted
from tensorweld.frontends.numpy.functions.reductions import reduce
from tensorweld.frontends.numpy.functions.registry import implements
from tensorweld.frontends.numpy.functions.scans import diff
from tensorweld.frontends.numpy.functions.ufuncs import divide
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library import indexing
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor


def _tally(index: Tensor, weights: Tensor | None, length: int) -> Tensor:
    """An index that is out of range counts for nothing."""
    amounts = full(1, DType.I64, index.shape) if weights is None else weights
    if amounts.shape != index.shape:
        raise ShapeError(f"weights of shape {amounts.shape} do not fit values of shape {index.shape}")
    return indexing.scatter(full(0, amounts.dtype, (length,)), [index], (0,), amounts, Fn.ADD)


@implements("bincount")
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    length = operator.index(static(minlength, "minlength"))
    fix = "give a `minlength` that is greater than every value"
    if not holds_tensor(x):
        length = np.bincount(x, minlength=length).size
    elif length <= 0:
        raise UnsupportedError("the length of what np.bincount gives depends on the data", fix=fix)
    index = cast(x, DType.I64, "same_kind")
    if index.rank != 1:
        raise ShapeError(f"np.bincount needs a vector, not the shape {index.shape}")
    require(indexing.in_range(index, length), f"a value to count is negative, or is not below {length}", fix)
    return _tally(index, None if weights is None else cast(weights, DType.F64, "safe"), length)


@implements("histogram_bin_edges")
def bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Tensor:
    if isinstance(bins, str):
        raise UnsupportedError(
            f"with bins={bins!r}, the data decide how many bins there are", fix="give a count"
        )
    if _are_edges(bins):
        edges = as_tensor(bins)
        if edges.rank != 1 or not edges.shape[0]:
            raise ShapeError(f"the edges of the bins must be a vector, not of shape {edges.shape}")
        require(~(part(edges, 0, None, -1) > part(edges, 0, 1, None)), "the bins must increase monotonically")
        return edges
    x = inexact(ordered(as_tensor(a)))
    if not holds_tensor(range) and (range is not None or 0 in x.shape):
        return as_tensor(np.histogram_bin_edges(np.empty(0, x.dtype.numpy), static(bins, "bins"), range))
    if operator.index(static(bins, "bins")) < 1:
        raise ValueError("there must be at least one bin")
    ends = (
        as_tensor(range)
        if range is not None
        else as_tensor([reduce(name, x) for name in ("minimum", "maximum")])
    )
    if ends.shape != (2,):
        raise ShapeError(f"the range must be two numbers, not of shape {ends.shape}")
    dtype = (
        x.dtype if range is None else promoted(x, *([range] if isinstance(range, Tensor) else range))[0].dtype
    )
    return _even_edges(inexact(ends).at(0, 0), inexact(ends).at(0, 1), bins, dtype)


def _are_edges(bins: Any) -> bool:
    return bool(bins.rank) if isinstance(bins, Tensor) else np.iterable(bins)


def _even_edges(low: Tensor, high: Tensor, count: int, dtype: DType) -> Tensor:
    require(t.is_finite(low) & t.is_finite(high) & (low <= high), "the range is not finite, or is reversed")
    low, high = t.where(low == high, low - 0.5, low), t.where(low == high, high + 0.5, high)
    steps = positions((count + 1,))
    edges = t.where(steps == count, high, steps.astype(low.dtype) * ((high - low) / count) + low).astype(
        dtype
    )
    require(diff(edges) > 0, f"the range is too narrow for {count} bins")
    return edges


def _even_bin(x: Tensor, edges: Tensor) -> Tensor:
    """Arithmetic finds the bin or its neighbour, and the edges themselves decide which."""
    count = edges.shape[0] - 1
    low, high, wide = (each.astype(x.dtype.accumulator) for each in (edges.at(0, 0), edges.at(0, count), x))
    guess = t.minimum(t.maximum((wide - low) / (high - low) * count, 0), count - 1).astype(DType.I32)
    below, above = x < indexing.take(edges, guess, 0), x >= indexing.take(edges, guess + 1, 0)
    return t.where(below, guess - 1, t.where(above, guess + 1, guess))


@implements("histogram")
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Tensor, Tensor]:
    values = ordered(as_tensor(a))
    edges = bin_edges(values, bins, range)
    (x, marks), count = arrays(flat(values), edges), edges.shape[0] - 1
    index = searchsorted(marks, x, "right") - 1 if _are_edges(bins) else _even_bin(x, marks)
    index = t.where(x <= marks.at(0, count), t.minimum(index, count - 1), -1)  # The last bin is closed.
    if weights is None:
        counts = _tally(index, None, count)
    else:
        amounts = as_tensor(weights)
        if amounts.shape != values.shape:
            raise ShapeError(f"weights of shape {amounts.shape} do not fit values of shape {values.shape}")
        wide = as_tensor(flat(amounts), np.result_type(amounts.dtype.numpy, np.float64))
        counts = as_tensor(_tally(index, wide, count), amounts.dtype)
    if density:
        counts = divide(divide(counts, diff(edges).astype(DType.F64)), reduce("add", counts))
    return counts, edges
