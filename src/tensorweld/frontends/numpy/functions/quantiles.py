"""Medians and quantiles, read from a sorted array."""

import math
from functools import partial
from typing import Any, Final

import numpy as np

from tensorweld.frontends.numpy.context import as_tensor
from tensorweld.frontends.numpy.functions.operands import (
    all_axes,
    full,
    inexact,
    only,
    operand,
    ordered,
    require,
    stand_in,
)
from tensorweld.frontends.numpy.functions.reductions import count_nonzero, kept
from tensorweld.frontends.numpy.functions.registry import TABLE
from tensorweld.ir.types import Axes, DType, other_axes, pick
from tensorweld.library import arrays as library
from tensorweld.library import indexing
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to
from tensorweld.library.tensor import Tensor

_PICKS: Final = {"lower": t.floor, "higher": t.ceil, "nearest": t.round_even}


def _sorted_rows(x: Tensor, axes: Axes, skip_nan: bool) -> tuple[Tensor, Tensor]:
    """The axes as one, last and sorted, and the position of the last element that counts in each row."""
    rest = other_axes(x.rank, axes)
    length = math.prod(pick(x.shape, axes))
    rows = x.transpose(rest + axes).reshape((*pick(x.shape, rest), length))
    if not length:
        rows = full(math.nan, inexact(x).dtype, (*rows.shape[:-1], 1))
    last = full(rows.shape[-1] - 1, DType.I64, rows.shape[:-1])
    if skip_nan and x.dtype.is_float:
        last = t.maximum(count_nonzero(rows == rows, -1) - 1, 0)
    return library.sort(rows, rows.rank - 1)[0], last


def _read(rows: Tensor, places: Tensor) -> Tensor:
    """The last axes of `places` run over the rows."""
    leading = [t.iota(rows.b, DType.I64, places.shape, axis) for axis in range(1 - rows.rank, 0)]
    return indexing.gather(rows, [*leading, places.astype(DType.I64)], tuple(range(rows.rank)))


def _nan_if_any(result: Tensor, rows: Tensor, last: Tensor) -> Tensor:
    if not rows.dtype.is_float:
        return result
    return t.where(broadcast_to(t.is_nan(_read(rows, last)), result.shape), math.nan, result)


def _median(
    skip_nan: bool,
    a: Any,
    axis: Any = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Tensor:
    x = ordered(as_tensor(a))
    axes, dtype = all_axes(axis, x.rank), inexact(x).dtype
    rows, last = _sorted_rows(x, axes, skip_nan)
    low, high = (_read(rows, place >> 1).astype(dtype.accumulator) for place in (last, last + 1))
    middle = t.where((last & 1) == 0, low, (low + high) / 2).astype(dtype)
    return kept(_nan_if_any(middle, rows, last), x, axes, keepdims)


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
    x, given = ordered(as_tensor(a)), operand(q)
    axes, whole = all_axes(axis, x.rank), 100 if name.endswith("percentile") else 1
    if not math.prod(pick(x.shape, axes)):
        raise ValueError("an empty array has no quantiles")
    dtype = getattr(np, name)(np.ones(2, x.dtype.numpy), stand_in(given), method=method).dtype
    fraction = inexact(given) / whole
    require((fraction >= 0) & (fraction <= 1), f"q must be in the range [0, {whole}]")
    rows, last = _sorted_rows(x, axes, name.startswith("nan"))
    shape = fraction.shape + last.shape
    fraction = fraction.astype(fraction.dtype.accumulator).broadcast(shape, tuple(range(fraction.rank)))
    end = broadcast_to(last, shape)
    place = fraction * end.astype(fraction.dtype)
    if method in _PICKS:
        result = _read(rows, t.minimum(_PICKS[method](place).astype(DType.I64), end))
    else:
        result = _between(rows, place, end, method == "midpoint", inexact(full(0, DType.of(dtype))).dtype)
    result = as_tensor(_nan_if_any(result, rows, last), dtype)
    ones = tuple(1 if at in axes else size for at, size in enumerate(x.shape))
    return result.reshape(shape[: len(shape) - last.rank] + ones) if keepdims else result


def _between(rows: Tensor, place: Tensor, end: Tensor, midpoint: bool, dtype: DType) -> Tensor:
    """Interpolates from the nearer end, so that the result is monotonic and exact at both."""
    below = t.floor(place)
    weight = (t.where(place == below, 0, place.like(0.5)) if midpoint else place - below).astype(dtype)
    low, high = (_read(rows, t.minimum(below.astype(DType.I64) + i, end)) for i in (0, 1))
    rise = (inexact(high) - inexact(low)).astype(dtype)
    return t.where(weight < 0.5, low.astype(dtype) + rise * weight, high.astype(dtype) - rise * (1 - weight))


TABLE.update({"median": partial(_median, False), "nanmedian": partial(_median, True)})
TABLE.update(
    {name: partial(_quantile, name) for name in ("quantile", "percentile", "nanquantile", "nanpercentile")}
)
