"""Reductions, scans, sorts and matrix products."""

import math
from typing import Final

import numpy as np

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Axes, DType, pick
from tensorweld.library import arrays, layers
from tensorweld.library import tensor as t
from tensorweld.library.arrays import wide
from tensorweld.library.tensor import Tensor
from tensorweld.torch.aten.context import ImportContext, Ints, Results, along, axes_of, handles
from tensorweld.torch.aten.elementwise import scaled

_Dims = Ints | int | None
_FOLDS: Final = {
    "sum": Fn.ADD,
    "cumsum": Fn.ADD,
    "prod": Fn.MULTIPLY,
    "cumprod": Fn.MULTIPLY,
    "any": Fn.OR,
    "all": Fn.AND,
    **dict.fromkeys(("max", "amax", "argmax"), Fn.MAXIMUM),
    **dict.fromkeys(("min", "amin", "argmin"), Fn.MINIMUM),
}


def _fold(s: ImportContext) -> Fn:
    return _FOLDS[s.name.removeprefix("aten::").partition(".")[0]]


@handles("sum sum.dim_IntList prod prod.dim_int max min amax amin")
def _reduce(s: ImportContext, x: Tensor, dims: _Dims = None, *_: bool) -> Tensor:
    return _reduced(_fold(s), wide(s.tensor(x, s.dtype)), axes_of(x, dims))


def _reduced(fn: Fn, x: Tensor, axes: Axes) -> Tensor:
    if fn in (Fn.MAXIMUM, Fn.MINIMUM) and 0 in pick(x.shape, axes):
        raise ShapeError("an empty axis has no greatest or least element")
    return x.reduce(fn, axes)


@handles("any any.dim any.dims all all.dim all.dims")
def _quantify(s: ImportContext, x: Tensor, dims: _Dims = None, *_: bool) -> Tensor:
    return x != 0 if dims in ([], ()) else (x != 0).reduce(_fold(s), axes_of(x, dims))


@handles("mean mean.dim")
def _mean(s: ImportContext, x: Tensor, dims: _Dims = None, *_: bool) -> Tensor:
    return layers.mean(s.tensor(x, s.dtype.accumulator), axes_of(x, dims))


@handles("var_mean.correction std_mean.correction")
def _spread_and_mean(s: ImportContext, x: Tensor, dims: _Dims) -> tuple[Tensor, Tensor]:
    """On the CPU, PyTorch sums in double precision, where the squares neither overflow nor vanish."""
    x, axes, correction = wide(x), axes_of(x, dims), s.options["correction"]
    x = x.astype(DType.F64) if s.is_on_cpu else x
    mean, centred, _ = layers.moments(x, axes)
    freedom = s.tensor(math.prod(pick(x.shape, axes)), DType.F64) - (1 if correction is None else correction)
    variance = (centred * centred).sum(axes) / t.maximum(freedom, 0).astype(x.dtype)
    return t.sqrt(variance) if "std" in s.name else variance, mean


@handles("var.correction std.correction")
def _spread(s: ImportContext, x: Tensor, dims: _Dims) -> Tensor:
    return _spread_and_mean(s, x, dims)[0]


@handles("linalg_vector_norm")
def _norm(s: ImportContext, x: Tensor, order: float, dims: _Dims, _: bool) -> Tensor:
    x, axes = s.tensor(x, s.dtype.accumulator), axes_of(x, dims)
    if math.isinf(order):
        return _reduced(Fn.MAXIMUM if order > 0 else Fn.MINIMUM, abs(x), axes)
    return arrays.norm(x, axes, order) if order else (x != 0).astype(x.dtype).sum(axes)


@handles("_cdist_forward")
def _distances(s: ImportContext, x: Tensor, y: Tensor, order: float, _: int | None) -> Tensor:
    rows = x.reshape((*x.shape[:-1], 1, x.shape[-1]))
    rows, columns = arrays.broadcast_together(rows, y.reshape((*y.shape[:-2], 1, *y.shape[-2:])))
    return _norm(s, rows - columns, order, -1, False) if x.shape[-1] else s.full(0)


@handles("_pdist_forward")
def _pair_distances(s: ImportContext, x: Tensor, order: float) -> Tensor:
    pairs = (arrays.constant(s.b, each) for each in np.triu_indices(x.shape[0], 1))
    first, second = (arrays.take(x, rows, 0) for rows in pairs)
    return _norm(s, first - second, order, -1, False) if x.shape[-1] else s.full(0)


@handles("argmax argmin")
def _position(s: ImportContext, x: Tensor, dim: int | None, _: bool) -> Tensor:
    flat = arrays.flat(x) if dim is None else x
    return arrays.arg_extreme(_fold(s), *along(flat, dim or 0))


@handles("max.dim min.dim")
def _extreme(s: ImportContext, x: Tensor, dim: int, keep: bool) -> Results:
    return _reduce(s, x, dim), _position(s, x, dim, keep)


@handles("cumsum cumprod")
def _cumulative(s: ImportContext, x: Tensor, dim: int) -> Tensor:
    return arrays.cumulative(_fold(s), *along(wide(s.tensor(x, s.dtype)), dim))


@handles("sort sort.stable")
def _sort(s: ImportContext, x: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    x, axis = along(x, s.options.get("dim", dim))
    return arrays.sort_with_positions(x, axis, s.options.get("descending", descending))


@handles("topk")
def _top(s: ImportContext, x: Tensor, count: int, dim: int, largest: bool, _: bool) -> Results:
    return [each.slice(dim, 0, count) for each in _sort(s, x, dim, largest)]


@handles("mm bmm mv dot")
def _product(s: ImportContext, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype is not y.dtype or x.dtype is DType.BOOL:
        raise UnsupportedError(f"it multiplies {x.dtype} by {y.dtype}")
    return arrays.matmul(x, y)


@handles("addmm baddbmm addmv")
def _product_and_sum(s: ImportContext, bias: Tensor, x: Tensor, y: Tensor) -> Tensor:
    product = scaled(s, _product(s, x, y), s.options["alpha"])
    # With a beta of 0 the bias is not read, so its NaNs do not spread.
    return product + scaled(s, bias, s.options["beta"]) if s.options["beta"] else product
