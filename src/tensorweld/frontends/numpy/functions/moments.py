"""Means, variances and covariances."""

import math
from functools import partial
from typing import Any

import numpy as np

from tensorweld.errors import ShapeError
from tensorweld.frontends.numpy.context import as_tensor, element_type
from tensorweld.frontends.numpy.functions.joining import concatenate
from tensorweld.frontends.numpy.functions.operands import (
    all_axes,
    arrays,
    full,
    inexact,
    only,
    require,
    scaled,
    with_rank,
)
from tensorweld.frontends.numpy.functions.reductions import kept, mask, reduce
from tensorweld.frontends.numpy.functions.registry import TABLE, implements
from tensorweld.frontends.numpy.functions.ufuncs import divide, subtract
from tensorweld.ir.types import Axes, DType, Kind
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, matmul
from tensorweld.library.layers import spread
from tensorweld.library.linalg.scaling import squared
from tensorweld.library.tensor import Tensor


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
    return scaled(total, count, divide=True)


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
    result, axes = element_type(x.dtype if dtype is None else dtype), all_axes(axis, x.rank)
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
    result, axes = x.dtype.real if dtype is None else element_type(dtype), all_axes(axis, x.rank)
    if dtype is not None and (x.dtype.is_complex or not result.is_float):
        only("dtype", dtype, None)
    x = x.astype(element_type(np.result_type(x.dtype.accumulator.numpy, result.numpy)))
    chosen, count = _counted(x, axes, where, skip_nan)
    centre = spread(_per(x, axes, chosen, count), x, axes) if mean is None else as_tensor(mean)
    freedom = count - as_tensor(ddof if correction is None else correction, DType.F64)
    lost = math.nan if skip_nan and as_tensor(a).dtype.kind in Kind.INEXACT else 0
    variance = _per(squared(subtract(x, centre)), axes, chosen, t.where(freedom > 0, freedom, lost))
    return kept((t.sqrt(variance) if root else variance).astype(result), x, axes, keepdims)


mean = partial(_mean, False)
TABLE.update(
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
    axes = all_axes(axis, x.rank)
    if weights is None:
        result = mean(x, axes, keepdims=keepdims)
        total = result.like(math.prod(x.shape[each] for each in axes))
    else:
        x, w = arrays(inexact(x), weights)
        if w.shape != x.shape:
            given = () if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.rank)
            if axis is None or w.shape != tuple(x.shape[each] for each in given):
                raise ShapeError(f"weights of shape {w.shape} do not fit {x.shape} along the axis {axis}")
            w = w.transpose(tuple(map(given.index, axes))).broadcast(x.shape, axes)
        total = kept(w.sum(axes), x, axes, keepdims)
        require(total != 0, "the weights sum to zero")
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
    only("fweights", fweights, None)
    only("aweights", aweights, None)
    x = _variables(m, rowvar)
    if y is not None:
        x = concatenate([x, _variables(y, rowvar or with_rank(as_tensor(y), 2).shape[0] == 1)])
    x = as_tensor(x, np.result_type(x.dtype.numpy, np.float64) if dtype is None else dtype)
    if not x.shape[0]:
        return full(0, DType.F64, (0, 0))
    centred = x - broadcast_to(mean(x, 1, keepdims=True), x.shape)
    freedom = max(x.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    result = scaled(matmul(centred, t.conj(centred).transpose((1, 0))), float(freedom), divide=True)
    return result.reshape(()) if x.shape[0] == 1 else result


@implements("corrcoef")
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Tensor:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.rank:
        return c / c
    deviations = t.sqrt(t.real(TABLE["diag"](c)))
    for axis in (0, 1):
        c = scaled(c, deviations.broadcast(c.shape, (axis,)), divide=True)
    real, imag = (t.minimum(t.maximum(half, -1), 1) for half in (t.real(c), t.imag(c)))
    return t.make_complex(real, imag) if c.dtype.is_complex else real
