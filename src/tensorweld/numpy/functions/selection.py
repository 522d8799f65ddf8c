"""Taking elements by index, and the triangles and diagonals of matrices."""

import math
from typing import Any

import numpy as np

from tensorweld.errors import BadIndexError, ShapeError
from tensorweld.ir.ops import Fault, Fn
from tensorweld.ir.sizes import Size
from tensorweld.ir.types import DType
from tensorweld.library import arrays
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.context import as_tensor, current, holds_tensor
from tensorweld.numpy.functions import operands
from tensorweld.numpy.functions.operands import implements, only, positions
from tensorweld.numpy.functions.ufuncs import call
from tensorweld.numpy.sizes import axis_text, bounded, not_negative


def _indices(given: Any) -> Tensor:
    index = as_tensor(given)
    return (
        index.astype(DType.I64)
        if arrays.is_empty(index.shape)
        else operands.cast(index, DType.I64, "same_kind")
    )


def checked(given: Any, size: int) -> Tensor:
    """Indices into an axis, counted from its start. One that is out of range is an IndexError."""
    problem = f"an index is out of bounds for {axis_text(size)}"
    if not holds_tensor(given) and not isinstance(size, Size):
        fixed = operands.integers(given, "indices")
        if ((fixed < -size) | (fixed >= size)).any():
            raise BadIndexError(problem)
        return as_tensor(np.where(fixed < 0, fixed + size, fixed))
    index = arrays.from_end(_indices(given), size)
    current().require(arrays.in_range(index, size), Fault.INDEX, problem)
    return index


def _confined(given: Any, size: int, mode: str) -> Tensor:
    index = _indices(given)
    return call("remainder", index, size) if mode == "wrap" else arrays.clip(index, 0, size - 1)


@implements("take")
def take(a: Any, indices: Any, axis: Any = None, out: None = None, mode: str = "raise") -> Tensor:
    only("mode", mode, "raise", "wrap", "clip")
    x, at = operands.along(a, axis)
    if 0 in x.shape[:at]:  # NumPy then looks at no index.
        return operands.full(0, x.dtype, (*x.shape[:at], *_indices(indices).shape, *x.shape[at + 1 :]))
    if mode != "raise" and x.shape[at] == 0 and not arrays.is_empty(_indices(indices).shape):
        raise IndexError("cannot take an element from an empty axis")
    index = checked(indices, x.shape[at]) if mode == "raise" else _confined(indices, x.shape[at], mode)
    return arrays.take(x, index, at)


@implements("take_along_axis")
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Tensor:
    x, at = operands.along(arr, axis)
    index = checked(indices, x.shape[at])
    if index.rank != x.rank:
        raise ShapeError(f"indices of shape {index.shape} must have the rank of the array, {x.shape}")
    shape = arrays.broadcast_shapes(arrays.resized(x.shape, at, 1), index.shape)
    return arrays.take_along(
        arrays.broadcast_to(x, arrays.resized(shape, at, x.shape[at])), arrays.broadcast_to(index, shape), at
    )


@implements("choose")
def choose(a: Any, choices: Any, out: None = None, mode: str = "raise") -> Tensor:
    only("mode", mode, "raise", "wrap", "clip")
    options = operands.aligned(*operands.rows_of(choices))
    if mode == "raise":
        operands.require(
            arrays.in_range(_indices(a), len(options)), "an entry of the choice array is invalid"
        )
    index, result, *rest = arrays.broadcast_together(_confined(a, len(options), mode), *options)
    for number, option in enumerate(rest, 1):
        result = t.where(index == number, option, result)
    return result


@implements("unravel_index")
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Tensor, ...]:
    only("order", order, "C")
    index, sizes = _indices(indices), operands.counts(shape, "shape")
    operands.require(arrays.in_range(index, math.prod(sizes)), "an index is out of bounds for the shape")
    return tuple(index / math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))


@implements("ravel_multi_index")
def ravel_multi_index(multi_index: Any, dims: Any, mode: str = "raise", order: str = "C") -> Tensor:
    only("mode", mode, "raise", "wrap", "clip")
    only("order", order, "C")
    total = as_tensor(0)
    for given, size in zip(operands.rows_of(multi_index), operands.counts(dims, "dims"), strict=True):
        if mode == "raise":
            operands.require(
                arrays.in_range(_indices(given), size), "a coordinate is out of bounds for the shape"
            )
        total = call("add", total * size, _confined(given, size, mode))
    return total


def _above_diagonal(m: Any) -> tuple[Tensor, Tensor]:
    """The matrices, and how far each element is above the main diagonal. A vector is each row."""
    x = as_tensor(m)
    if not x.rank:
        raise ShapeError("a scalar has no triangles")
    x = arrays.broadcast_to(x, x.shape * 2) if x.rank == 1 else x
    return x, positions(x.shape, -1) - positions(x.shape, -2)


@implements("tril")
def tril(m: Any, k: Any = 0) -> Tensor:
    x, height = _above_diagonal(m)
    return t.where(call("less_equal", height, k), x, 0)


@implements("triu")
def triu(m: Any, k: Any = 0) -> Tensor:
    x, height = _above_diagonal(m)
    return t.where(call("greater_equal", height, k), x, 0)


def diagonal(x: Tensor, offset: int = 0, axis1: int = -2, axis2: int = -1) -> Tensor:
    """As the last axis."""
    axes = operands.one_axis(axis1, x.rank), operands.one_axis(axis2, x.rank)
    if axes[0] == axes[1]:
        raise ValueError("axis1 and axis2 cannot be the same")
    row, column = max(-operands.static(offset, "offset"), 0), max(offset, 0)
    steps = positions((not_negative(bounded(x.shape[axes[0]] - row, x.shape[axes[1]] - column)),))
    return arrays.gather(x, [steps + row, steps + column], axes, x.rank - 2)


@implements("diag")
def diag(v: Any, k: int = 0) -> Tensor:
    x = as_tensor(v)
    if x.rank not in (1, 2):
        raise ShapeError(f"np.diag needs a vector or a matrix, not the shape {x.shape}")
    if x.rank == 2:
        return diagonal(x, k)
    square, height = _above_diagonal(x.pad(0, max(operands.static(k, "k"), 0), max(-k, 0)))
    return t.where(height == k, square, 0)


@implements("diagflat")
def diagflat(v: Any, k: int = 0) -> Tensor:
    return diag(arrays.flat(as_tensor(v)), k)


@implements("vander")
def vander(x: Any, N: int | None = None, increasing: bool = False) -> Tensor:
    points = as_tensor(x)
    if points.rank != 1:
        raise ShapeError(f"np.vander needs a vector, not the shape {points.shape}")
    points = as_tensor(points, np.promote_types(points.dtype.numpy, int))
    shape = points.shape[0], points.shape[0] if N is None else operands.static(N, "N")
    factors = t.where(positions(shape, 1) == 0, 1, points.broadcast(shape, (0,)))
    powers = arrays.cumulative(Fn.MULTIPLY, factors, 1)
    return powers if increasing else powers.reverse(1)
