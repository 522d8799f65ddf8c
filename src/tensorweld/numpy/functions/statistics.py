"""Means, variances, covariances and histograms."""

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.ir.ops import Fault, Fn
from tensorweld.ir.sizes import Size, same
from tensorweld.ir.types import Axes, DType, Kind
from tensorweld.library import arrays as library
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, clip, flat, matmul, spread, with_rank
from tensorweld.library.linalg.matrices import squared
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.context import as_tensor, current, element_type, holds_tensor
from tensorweld.numpy.functions import operands
from tensorweld.numpy.functions.joining import concatenate
from tensorweld.numpy.functions.operands import full, implements, inexact, require
from tensorweld.numpy.functions.ordering import searchsorted
from tensorweld.numpy.functions.reductions import kept, mask, reduce
from tensorweld.numpy.functions.scans import diff
from tensorweld.numpy.functions.ufuncs import divide, subtract
from tensorweld.numpy.sizes import decided


def _counted(x: Tensor, axes: Axes, where: Any, skip_nan: bool) -> tuple[Tensor | None, Tensor]:
    """Which elements take part, if not all do, and how many there are for each result, in f64."""
    chosen = mask(where, x)
    if skip_nan and x.dtype.kind in Kind.INEXACT:
        chosen = x == x if chosen is None else chosen & (x == x)
    if chosen is None:
        return None, full(math.prod(x.shape[axis] for axis in axes), DType.F64)
    return chosen, reduce("add", chosen, axes).astype(DType.F64)


def _per(x: Tensor, axes: Axes, chosen: Tensor | None, count: Tensor) -> Tensor:
    total = (x if chosen is None else t.where(chosen, x, 0)).sum(axes)
    return operands.scaled(total, count, divide=True)


def _mean(
    skip_nan: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tensor:
    x = inexact(a) if dtype is None else as_tensor(a)
    result, axes = element_type(x.dtype if dtype is None else dtype), operands.all_axes(axis, x.rank)
    chosen, count = _counted(x, axes, where, skip_nan)
    if result.kind in Kind.INEXACT:
        means = _per(as_tensor(x, result.accumulator), axes, chosen, count)
    else:
        means = divide(reduce("add", x, axes, result, where=True if chosen is None else chosen), count)
    return kept(as_tensor(means, result), x, axes, keepdims)


def _spread(
    skip_nan: bool,
    root: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Tensor:
    if correction is not None and (isinstance(ddof, Tensor) or ddof):
        raise ValueError("ddof and correction cannot both be given")
    x = inexact(a)
    result, axes = x.dtype.real if dtype is None else element_type(dtype), operands.all_axes(axis, x.rank)
    if dtype is not None and (x.dtype.is_complex or not result.is_float):
        operands.only("dtype", dtype, None)
    x = x.astype(element_type(np.result_type(x.dtype.accumulator.numpy, result.numpy)))
    chosen, count = _counted(x, axes, where, skip_nan)
    centre = spread(_per(x, axes, chosen, count), x, axes) if mean is None else as_tensor(mean)
    freedom = count - as_tensor(ddof if correction is None else correction, DType.F64)
    lost = math.nan if skip_nan and as_tensor(a).dtype.kind in Kind.INEXACT else 0
    variance = _per(squared(subtract(x, centre)), axes, chosen, t.where(freedom > 0, freedom, lost))
    return kept((t.sqrt(variance) if root else variance).astype(result), x, axes, keepdims)


mean = partial(_mean, False)
operands.TABLE.update(
    {
        "mean": mean,
        "nanmean": partial(_mean, True),
        "var": partial(_spread, False, False),
        "std": partial(_spread, False, True),
        "nanvar": partial(_spread, True, False),
        "nanstd": partial(_spread, True, True),
    }
)


@implements("average")
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    x = as_tensor(a)
    axes = operands.all_axes(axis, x.rank)
    if weights is None:
        result = mean(x, axes, keepdims=keepdims)
        total = result.like(math.prod(x.shape[each] for each in axes))
    else:
        x, w = operands.arrays(inexact(x), weights)
        if w.shape != x.shape:
            given = () if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.rank)
            if axis is None or w.shape != tuple(x.shape[each] for each in given):
                raise ShapeError(f"weights of shape {w.shape} do not fit {x.shape} along the axis {axis}")
            w = w.transpose(tuple(map(given.index, axes))).broadcast(x.shape, axes)
        total = kept(w.sum(axes), x, axes, keepdims)
        current().require(total != 0, Fault.DIVISOR, "the weights sum to zero")
        result = kept((x * w).sum(axes), x, axes, keepdims) / total
    return (result, total) if returned else result


def _variables(m: Any, rowvar: bool) -> Tensor:
    """One in each row."""
    x = as_tensor(m)
    if x.rank > 2:
        raise ShapeError(f"observations must be a vector or a matrix, not of shape {x.shape}")
    return with_rank(x, 2) if rowvar or x.rank < 2 else x.transpose((1, 0))


@implements("cov")
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Tensor:
    operands.only("fweights", fweights, None)
    operands.only("aweights", aweights, None)
    x = _variables(m, rowvar)
    if y is not None:
        x = concatenate([x, _variables(y, rowvar or with_rank(as_tensor(y), 2).shape[0] == 1)])
    x = as_tensor(x, np.result_type(x.dtype.numpy, np.float64) if dtype is None else dtype)
    if not x.shape[0]:
        return full(0, DType.F64, (0, 0))
    centred = x - broadcast_to(mean(x, 1, keepdims=True), x.shape)
    freedom = t.maximum(full(x.shape[1], DType.F64) - float(not bias if ddof is None else ddof), 0)
    result = operands.scaled(matmul(centred, t.conj(centred).transpose((1, 0))), freedom, divide=True)
    return result.reshape(()) if x.shape[0] == 1 else result


@implements("corrcoef")
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Tensor:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.rank:
        return c / c
    deviations = t.sqrt(t.real(operands.TABLE["diag"](c)))
    for axis in (0, 1):
        c = operands.scaled(c, deviations.broadcast(c.shape, (axis,)), divide=True)
    real, imag = (clip(half, -1, 1) for half in (t.real(c), t.imag(c)))
    return t.make_complex(real, imag) if c.dtype.is_complex else real


# Counts of values in bins.


def _tally(index: Tensor, weights: Tensor | None, length: int) -> Tensor:
    """An index that is out of range counts for nothing."""
    amounts = full(1, DType.I64, index.shape) if weights is None else weights
    if amounts.shape != index.shape:
        raise ShapeError(f"weights of shape {amounts.shape} do not fit values of shape {index.shape}")
    return library.scatter(full(0, amounts.dtype, (length,)), [index], (0,), amounts, Fn.ADD)


@implements("bincount")
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    (length,) = operands.counts(minlength, "minlength")
    fix = "give a `minlength` that is greater than every value"
    if not holds_tensor(x):
        length = np.bincount(x, minlength=length).size
    elif same(length, 0) and current().is_nested:
        raise UnsupportedError("the length of what np.bincount gives depends on the data", fix=fix)
    index = operands.cast(x, DType.I64, "same_kind")
    if index.rank != 1:
        raise ShapeError(f"np.bincount needs a vector, not the shape {index.shape}")
    if same(length, 0):
        require(index >= 0, "a value to count is negative")
        greatest = t.minimum(reduce("maximum", index, initial=-1), DType.I64.limits[1] - 1)
        length = index.b.define_size((greatest + 1).value, None)
    else:
        limit = "`minlength`" if isinstance(length, Size) else length
        require(
            library.in_range(index, length), f"a value to count is negative, or is not below {limit}", fix
        )
    counts = _tally(index, None if weights is None else operands.cast(weights, DType.F64, "safe"), length)
    is_unweighted = weights is None or decided(lambda: not index.shape[0], False)
    return counts.astype(DType.I64) if is_unweighted else counts


@implements("histogram_bin_edges")
def bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Tensor:
    if isinstance(bins, str):
        raise UnsupportedError(
            f"with bins={bins!r}, the data decide how many bins there are", fix="give a count"
        )
    if _are_edges(bins):
        edges = as_tensor(bins)
        if edges.rank != 1:
            raise ShapeError(f"the edges of the bins must be a vector, not of shape {edges.shape}")
        require(
            ~(operands.part(edges, 0, None, -1) > operands.part(edges, 0, 1, None)),
            "the bins must increase monotonically",
        )
        return edges
    x = inexact(operands.ordered(as_tensor(a)))
    if not holds_tensor(range) and (range is not None or 0 in x.shape):
        return as_tensor(
            np.histogram_bin_edges(np.empty(0, x.dtype.numpy), operands.static(bins, "bins"), range)
        )
    if operator.index(operands.static(bins, "bins")) < 1:
        raise ValueError("there must be at least one bin")
    ends = (
        as_tensor(range)
        if range is not None
        else as_tensor([reduce(name, x) for name in ("minimum", "maximum")])
    )
    if ends.shape != (2,):
        raise ShapeError(f"the range must be two numbers, not of shape {ends.shape}")
    dtype = (
        x.dtype
        if range is None
        else operands.promoted(x, *([range] if isinstance(range, Tensor) else range))[0].dtype
    )
    return _even_edges(inexact(ends).at(0, 0), inexact(ends).at(0, 1), bins, dtype)


def _are_edges(bins: Any) -> bool:
    return bool(bins.rank) if isinstance(bins, Tensor) else np.iterable(bins)


def _even_edges(low: Tensor, high: Tensor, count: int, dtype: DType) -> Tensor:
    require(t.is_finite(low) & t.is_finite(high) & (low <= high), "the range is not finite, or is reversed")
    low, high = t.where(low == high, low - 0.5, low), t.where(low == high, high + 0.5, high)
    steps = operands.positions((count + 1,))
    edges = t.where(steps == count, high, steps.astype(low.dtype) * ((high - low) / count) + low).astype(
        dtype
    )
    require(diff(edges) > 0, f"the range is too narrow for {count} bins")
    return edges


def _even_bin(x: Tensor, edges: Tensor) -> Tensor:
    """Arithmetic finds the bin or its neighbour, and the edges themselves decide which."""
    count = edges.shape[0] - 1
    low, high, wide = (each.astype(x.dtype.accumulator) for each in (edges.at(0, 0), edges.at(0, count), x))
    guess = clip((wide - low) / (high - low) * count, 0, count - 1).astype(DType.I32)
    below, above = x < library.take(edges, guess, 0), x >= library.take(edges, guess + 1, 0)
    return t.where(below, guess - 1, t.where(above, guess + 1, guess))


@implements("histogram")
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Tensor, Tensor]:
    values = operands.ordered(as_tensor(a))
    edges = bin_edges(values, bins, range)
    if not edges.shape[0]:  # No edges make no bins, as one edge does.
        return histogram(a, [0.0], None, density, weights)[0], edges
    (x, marks), count = operands.arrays(flat(values), edges), edges.shape[0] - 1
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
