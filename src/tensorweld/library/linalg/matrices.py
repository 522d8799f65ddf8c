"""Small operations on stacks: scalars [batch], vectors [batch, n] and matrices [batch, m, n]."""

import math
from dataclasses import dataclass
from typing import Final

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, Kind, Shape
from tensorweld.library import tensor
from tensorweld.library.tensor import Tensor, real, where

# Indexing axis ROW picks a row.
ROW: Final = 1
COLUMN: Final = 2


@dataclass(frozen=True, slots=True)
class Batch:
    """The batch axes and element type that the operands of one operation share.

    It is the border of this package: operands are checked, and get one batch axis and a wide enough type.
    """

    b: Builder
    shape: Shape
    dtype: DType

    @staticmethod
    def of(b: Builder, a: Value, operation: str, *, square: bool = False) -> "Batch":
        if a.rank < 2 or a.dtype.kind not in Kind.INEXACT:
            raise ShapeError(f"{operation} needs matrices of floats or complex numbers, not {a.type}")
        if square and a.shape[-1] != a.shape[-2]:
            raise ShapeError(f"{operation} needs square matrices, not {a.type}")
        return Batch(b, a.shape[:-2], a.dtype)

    def holds(self, x: Value, *sizes: int) -> bool:
        """Whether `x` has one array of these sizes for each matrix."""
        return x.dtype is self.dtype and x.shape == (*self.shape, *sizes)

    def flatten(self, x: Value) -> Tensor:
        shape = (math.prod(self.shape), *x.shape[len(self.shape) :])
        return Tensor(self.b, x).reshape(shape).astype(x.dtype.accumulator)

    def restore(self, x: Tensor) -> Value:
        narrowed = x.astype(self.dtype.real) if x.dtype.is_float else x
        return narrowed.reshape((*self.shape, *x.shape[1:])).value

    def zeros(self, dtype: DType, *sizes: int) -> Value:
        return self.b.full(0, dtype, (*self.shape, *sizes))


def spread(scalars: Tensor, like: Tensor) -> Tensor:
    """Each scalar, at every element of its vector or matrix."""
    return scalars.broadcast(like.shape, (0,))


def along(vectors: Tensor, axis: int, like: Tensor) -> Tensor:
    """Matrices whose elements depend only on their index on `axis`."""
    return vectors.broadcast(like.shape, (0, axis))


def index(like: Tensor, axis: int = 1) -> Tensor:
    return tensor.iota(like.b, DType.I32, like.shape, axis)


def zeros(like: Tensor, shape: Shape, dtype: DType | None = None) -> Tensor:
    return like.wrap(like.b.full(0, dtype or like.dtype, shape))


def eye(like: Tensor) -> Tensor:
    return where(index(like, ROW) == index(like, COLUMN), like.like(1), 0)


def transposed(a: Tensor) -> Tensor:
    return a.transpose((0, 2, 1))


def adjoint(a: Tensor) -> Tensor:
    return tensor.conj(transposed(a))


def real_part(x: Tensor) -> Tensor:
    return real(x) if x.dtype.is_complex else x


def diagonal(a: Tensor) -> Tensor:
    count, rows, columns = a.shape
    limit = (min(rows, columns) - 1) * (columns + 1) + 1
    return a.reshape((count, rows * columns)).slice(1, 0, limit, columns + 1)


def resize(x: Tensor, *sizes: int) -> Tensor:
    """Crops, or pads with zeros, at the end of each axis after the batch."""
    for axis, size in enumerate(sizes, 1):
        x = x.slice(axis, 0, size) if size <= x.shape[axis] else x.pad(axis, 0, size - x.shape[axis])
    return x


def matmul(x: Tensor, y: Tensor) -> Tensor:
    return x.wrap(x.b.add(ops.Dot((2,), (1,), (0,), (0,)), x.value, y.value))


def combine_rows(weights: Tensor, a: Tensor) -> Tensor:
    """`weights @ a`. Unlike a Dot, this fuses with whatever reads and masks the weights."""
    return (along(weights, ROW, a) * a).sum((ROW,))


def combine_columns(a: Tensor, weights: Tensor) -> Tensor:
    """`a @ weights`."""
    return (a * along(weights, COLUMN, a)).sum((COLUMN,))


def outer(column: Tensor, row: Tensor) -> Tensor:
    shape = (*column.shape, row.shape[1])
    return column.broadcast(shape, (0, ROW)) * row.broadcast(shape, (0, COLUMN))


def take(x: Tensor, indices: Tensor) -> Tensor:
    """`x[i, indices[i]]` for each `i` in the batch."""
    window = tuple(range(indices.rank, indices.rank + x.rank - 2))
    axes = ops.IndexAxes(window, (1,), (1,), indices.rank, (0,), (0,))
    return x.wrap(x.b.add(ops.Gather(axes, (1, 1, *x.shape[2:])), x.value, indices.value))


def first_true(flags: Tensor) -> Tensor:
    """The index of the first true flag in each vector, or its length if there is none."""
    return where(flags, index(flags), flags.shape[1]).reduce(Fn.MINIMUM, (1,))


def last_true(flags: Tensor) -> Tensor:
    """The index of the last true flag in each vector, or -1 if there is none."""
    return where(flags, index(flags), -1).reduce(Fn.MAXIMUM, (1,))


def first_failure(failed: Tensor) -> Tensor:
    """LAPACK's `info`: the first step that failed, counting from 1, or 0."""
    first = first_true(failed)
    return where(first < failed.shape[1], first + 1, 0)


def nan_where(failed: Tensor, x: Tensor) -> Tensor:
    nan = float("nan")
    return where(spread(failed, x), complex(nan, nan) if x.dtype.is_complex else nan, x)


def descending(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Each vector in descending order, and where its elements came from."""
    values, indices = keys.b.node(ops.TopK(keys.shape[1]), [keys.value])
    return keys.wrap(values), keys.wrap(indices)


def roundoff(dtype: DType) -> float:
    """The greatest relative error of one rounding."""
    return float(dtype.finfo.eps) / 2


def magnitude(x: Tensor) -> Tensor:
    """`abs(x)` to within a factor of the root of 2, without a square."""
    return tensor.maximum(abs(real(x)), abs(tensor.imag(x))) if x.dtype.is_complex else abs(x)


def squared(x: Tensor) -> Tensor:
    return squared(real(x)) + squared(tensor.imag(x)) if x.dtype.is_complex else x * x


def scaled(x: Tensor, factor: Tensor) -> Tensor:
    """`x` times a real factor."""
    return (
        tensor.make_complex(real(x) * factor, tensor.imag(x) * factor) if x.dtype.is_complex else x * factor
    )


def powers_of_two(size: Tensor) -> tuple[Tensor, Tensor]:
    """A power of two near `size`, and its inverse. Both are normal numbers whatever `size` is.

    Scaling by them is exact, and keeps squares from overflowing and underflowing.
    """
    limits = size.dtype.finfo
    least, one = 1 << limits.nmant, limits.maxexp - 1 << limits.nmant
    exponent = size.bits() & (2 * one + least)
    power = tensor.minimum(tensor.maximum(exponent, least), 2 * one - least)
    return power.view(size.dtype), (2 * one - power).view(size.dtype)


def normalise(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The matrices with their largest elements near 1, the factors that undo that, and which are finite.

    One that is not finite becomes zero, on which an iteration ends at once.
    """
    largest = magnitude(a).reduce(Fn.MAXIMUM, (1, 2))
    finite = tensor.is_finite(largest)
    unit, inverse = powers_of_two(largest)
    return where(spread(finite, a), scaled(a, spread(inverse, a)), 0), unit, finite
