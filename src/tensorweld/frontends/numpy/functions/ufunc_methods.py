"""The methods of ufuncs: reduce, accumulate, outer and at."""

from functools import partial
from typing import Any, Final

import numpy as np

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.frontends.numpy.context import as_tensor
from tensorweld.frontends.numpy.functions import reductions, scans
from tensorweld.frontends.numpy.functions.operands import one_axis
from tensorweld.frontends.numpy.functions.registry import TABLE
from tensorweld.frontends.numpy.functions.selection import checked
from tensorweld.frontends.numpy.functions.ufuncs import FORMULAS, loop_types
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType, TensorType
from tensorweld.library import indexing
from tensorweld.library.arrays import broadcast_to, broadcast_together
from tensorweld.library.tensor import Tensor

_AT: Final = (*reductions.MONOIDS, "subtract")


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
    return scans.accumulate(name, x, one_axis(axis, x.rank), dtype)


def _outer(name: str, A: Any, B: Any, /, dtype: Any = None) -> Any:
    x, y = as_tensor(A), as_tensor(B)
    return TABLE[name](x.reshape(x.shape + (1,) * y.rank), y, dtype=dtype)


def _at(name: str, a: Any, indices: Any, b: Any, /) -> Tensor:
    """Each update is combined in the loop's type and rounded to the array's, one after another."""
    x, updates = as_tensor(a), as_tensor(b)
    given = indices if isinstance(indices, tuple) else (indices,)
    if any(each is None or each is ... or isinstance(each, slice) for each in given):
        fix = "index the leading axes, with an integer array for each"
        raise UnsupportedError(f"np.{name}.at with a slice cannot be compiled", fix=fix)
    if not 0 < len(given) <= x.rank:
        raise ShapeError(f"{len(given)} indices do not fit an array of shape {x.shape}")
    if any(as_tensor(each).dtype is DType.BOOL for each in given):
        raise UnsupportedError(f"np.{name}.at with a mask cannot be compiled", fix="use `np.where`")
    places = broadcast_together(*(checked(each, size) for each, size in zip(given, x.shape, strict=False)))
    wide = loop_types(getattr(np, name), [x, updates], None, "unsafe")[0]
    updates = broadcast_to(as_tensor(updates, wide), places[0].shape + x.shape[len(places) :])
    if wide.is_complex and not (x.dtype.is_complex and name in ("add", "subtract", "multiply")):
        raise UnsupportedError(f"np.{name}.at of {wide.numpy} into {x.dtype.numpy} cannot be compiled")
    axes = tuple(range(len(places)))
    if wide is x.dtype and name in reductions.MONOIDS:
        return indexing.scatter(x, places, axes, updates, reductions.monoid(name, wide))
    return _scatter_rounding(name, x, places, updates)


def _scatter_rounding(name: str, x: Tensor, places: list[Tensor], updates: Tensor) -> Tensor:
    def combine(b: Builder, old: Value, new: Value) -> list[Value]:
        combined = FORMULAS[name](Tensor(b, old), Tensor(b, new))
        return [as_tensor(combined, x.dtype).astype(updates.dtype).value]

    plain = indexing.scatter(x.astype(updates.dtype), places, tuple(range(len(places))), updates).value
    assert plain.op
    body = x.b.region([TensorType(updates.dtype)] * 2, combine)
    return x.wrap(x.b.node(plain.op, plain.operands, [body])[0]).astype(x.dtype)


TABLE.update({f"{name}.reduce": partial(_reduce, name) for name in reductions.MONOIDS})
TABLE.update({f"{name}.accumulate": partial(_accumulate, name) for name in reductions.MONOIDS})
TABLE.update({f"{name}.at": partial(_at, name) for name in _AT if not name.startswith("logical_")})
TABLE.update(
    {f"{name}.outer": partial(_outer, name) for name in FORMULAS if getattr(np, name, np.sin).nin == 2}
)
