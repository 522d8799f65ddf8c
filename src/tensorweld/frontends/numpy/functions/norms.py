"""Norms of vectors and matrices."""

import math
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from tensorweld.frontends.numpy.functions.linalg import svdvals
from tensorweld.frontends.numpy.functions.operands import all_axes, inexact, only, static
from tensorweld.frontends.numpy.functions.reductions import kept, reduce
from tensorweld.frontends.numpy.functions.registry import implements
from tensorweld.frontends.numpy.functions.ufuncs import call, divide
from tensorweld.ir.types import Axes, other_axes
from tensorweld.library import tensor as t
from tensorweld.library.linalg.scaling import squared
from tensorweld.library.tensor import Tensor


def _extreme(x: Tensor, axes: Axes, order: float) -> Tensor:
    return reduce("maximum", x, axes, initial=0) if order > 0 else reduce("minimum", x, axes)


def _of_vectors(x: Tensor, axes: Axes, order: Any) -> Tensor:
    if isinstance(order, str):
        raise ValueError(f"{order!r} is not an order for vectors")
    if isinstance(order, Tensor):
        return _of_any_order(x, axes, order.astype(x.dtype.real))
    if order is None or order == 2:
        return t.sqrt(squared(x).sum(axes))
    if abs(order) == math.inf:
        return _extreme(abs(x), axes, order)
    if order == 0:
        return (x != 0).astype(x.dtype.real).sum(axes)
    return call("power", call("power", abs(x), float(order)).sum(axes), 1 / float(order))


def _of_any_order(x: Tensor, axes: Axes, order: Tensor) -> Tensor:
    """A float that is an argument of the compiled function is not known until it is called."""
    result = (abs(x) ** order).sum(axes) ** divide(1, order)
    result = t.where(order == -math.inf, reduce("minimum", abs(x), axes, initial=math.inf), result)
    for special in (0, math.inf):
        result = t.where(order == special, _of_vectors(x, axes, special), result)
    return result


def _of_matrices(x: Tensor, axes: Axes, order: Any) -> Tensor:
    only("ord", order, None, "fro", "f", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
    if order in (None, "fro", "f"):
        return _of_vectors(x, tuple(sorted(axes)), 2)
    x = x.transpose(other_axes(x.rank, axes) + axes)
    last = (x.rank - 2,)
    if order == "nuc":
        return svdvals(x).sum(last)
    lines = svdvals(x) if abs(order) == 2 else reduce("add", abs(x), -2 if abs(order) == 1 else -1)
    return _extreme(lines, last, order)


@implements("linalg.norm")
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    a = inexact(x)
    axes = tuple(range(a.rank)) if axis is None else normalize_axis_tuple(static(axis, "axis"), a.rank)
    if len(axes) == 1 or (axis is None and ord is None):
        return kept(_of_vectors(a, axes, ord), a, axes, keepdims)
    if len(axes) != 2:
        raise ValueError(f"a norm is over one axis or two, not {len(axes)}")
    return kept(_of_matrices(a, axes, ord), a, axes, keepdims)


@implements("linalg.vector_norm")
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    a = inexact(x)
    axes = all_axes(axis, a.rank)
    return kept(_of_vectors(a, axes, ord), a, axes, keepdims)


@implements("linalg.matrix_norm")
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    return norm(x, ord, (-2, -1), keepdims)


@implements("linalg.cond")
def cond(x: Any, p: Any = None) -> Tensor:
    only("p", p, None, 2, -2)
    values = svdvals(x)
    if not values.shape[-1]:
        raise ValueError("an empty matrix has no condition number")
    greatest, least = values.at(-1, 0), values.at(-1, values.shape[-1] - 1)
    ratio = least / greatest if p == -2 else greatest / least
    return t.where(t.is_nan(ratio), math.inf, ratio)
