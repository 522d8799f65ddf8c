"""Functions whose results are as long as the data makes them: selection by a condition, and sets."""

import importlib
from typing import Any, Final

from tensorweld.errors import ShapeError
from tensorweld.ir.ops import Fault, Fn
from tensorweld.ir.types import DType
from tensorweld.library import arrays, selecting
from tensorweld.library import tensor as t
from tensorweld.library.arrays import flat, with_rank
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.context import as_tensor, current
from tensorweld.numpy.functions import operands
from tensorweld.numpy.functions.joining import concatenate
from tensorweld.numpy.functions.operands import TABLE, implements, only, truth
from tensorweld.numpy.functions.ordering import isin, sort
from tensorweld.numpy.sizes import bounded

# NumPy's own classes, which it does not export.
_RESULTS = importlib.import_module("numpy.lib._arraysetops_impl")


def _selected(x: Tensor, mask: Tensor, axis: int = 0) -> Tensor:
    return selecting.compress(x, mask, axis, current().is_nested)


@implements("argwhere")
def argwhere(a: Any) -> Tensor:
    mask = truth(a)
    rows = t.stack(selecting.nonzero(with_rank(mask, 1), current().is_nested), 1)
    return rows.slice(1, 0, mask.rank)


@implements("compress")
def compress(condition: Any, a: Any, axis: Any = None, out: None = None) -> Tensor:
    """The condition may be shorter than the axis, or longer if the rest of it is false."""
    (x, at), mask = operands.along(a, axis), truth(condition)
    if mask.rank != 1:
        raise ValueError("condition must be a 1-d array")
    length = bounded(mask.shape[0], x.shape[at])
    if not arrays.is_empty((rest := mask.slice(0, length, mask.shape[0])).shape):
        current().require(~rest, Fault.INDEX, "the condition is true beyond the end of the axis")
    return _selected(x.slice(at, 0, length), mask.slice(0, 0, length), at)


@implements("extract")
def extract(condition: Any, arr: Any) -> Tensor:
    return compress(flat(truth(condition)), arr)


@implements("trim_zeros")
def trim_zeros(filt: Any, trim: str = "fb") -> Tensor:
    only("trim", trim.lower(), "f", "b", "fb", "bf")
    x = as_tensor(filt)
    if x.rank != 1:
        raise ShapeError(f"np.trim_zeros can be compiled only for a vector, not the shape {x.shape}")
    is_kept = operands.full(True, DType.BOOL, x.shape)
    if "f" in trim.lower():
        is_kept &= arrays.cumulative(Fn.OR, truth(x), 0)
    if "b" in trim.lower():
        is_kept &= arrays.cumulative(Fn.OR, truth(x).reverse(0), 0).reverse(0)
    return _selected(x, is_kept)


def _unique(ar: Any, axis: Any, equal_nan: bool) -> selecting.Unique:
    whole = as_tensor(ar)
    x, at = operands.along(operands.ordered(whole), axis)
    # NumPy compares the rows of a matrix as records, in which NaN equals nothing.
    found = selecting.unique(x, at, equal_nan and x.rank == 1, is_local=current().is_nested)
    return found._replace(inverse=found.inverse.reshape(whole.shape)) if axis is None else found


@implements("unique")
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    if axis is None and not (return_index or return_inverse):  # Keys alone sort faster.
        values, *others = selecting.runs(sort(ar, None), 0, equal_nan, current().is_nested)
    else:
        values, *others = _unique(ar, axis, equal_nan)
    wanted = zip(others, (return_index, return_inverse, return_counts), strict=True)
    return (values, *extra) if (extra := [x for x, is_wanted in wanted if is_wanted]) else values


@implements("unique_all")
def unique_all(x: Any) -> Any:
    return _RESULTS.UniqueAllResult(*_unique(x, None, False))


@implements("unique_counts")
def unique_counts(x: Any) -> Any:
    return _RESULTS.UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


@implements("unique_inverse")
def unique_inverse(x: Any) -> Any:
    return _RESULTS.UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


@implements("unique_values")
def unique_values(x: Any) -> Any:
    return unique(x, equal_nan=False)


@implements("union1d")
def union1d(ar1: Any, ar2: Any) -> Any:
    return unique(concatenate([as_tensor(ar1), as_tensor(ar2)], None))


def _members(given: Any, assume_unique: bool) -> Any:
    return flat(as_tensor(given)) if assume_unique else unique(given)


def _merged(ar1: Any, ar2: Any, assume_unique: bool) -> tuple[Tensor, Tensor]:
    """The members of both in order, and which of them equal the next."""
    both = sort(concatenate([_members(each, assume_unique) for each in (ar1, ar2)]))
    is_last = arrays.counting(both.b, both.shape) == both.shape[0] - 1
    return both, (both == both.pad(0, -1, 1)) & ~is_last


@implements("intersect1d")
def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Tensor:
    only("return_indices", return_indices, False)
    return _selected(*_merged(ar1, ar2, assume_unique))


@implements("setxor1d")
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Tensor:
    both, is_repeated = _merged(ar1, ar2, assume_unique)
    return _selected(both, ~(is_repeated | is_repeated.pad(0, 1, -1)))


@implements("setdiff1d")
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Tensor:
    members = _members(ar1, assume_unique)
    return _selected(members, isin(members, ar2, invert=True))


NAMES: Final = frozenset(name for name, function in TABLE.items() if function.__module__ == __name__)
