"""Small operations on stacks: scalars [batch], vectors [batch, n] and matrices [batch, m, n]."""

from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, Shape
from tensorweld.library.tensor import Tensor, conj, iota, real, where

# Indexing axis ROW picks a row.
ROW: Final = 1
COLUMN: Final = 2


def spread(scalars: Tensor, like: Tensor) -> Tensor:
    """Each scalar, at every element of its vector or matrix."""
    return scalars.broadcast(like.shape, (0,))


def along(vectors: Tensor, axis: int, like: Tensor) -> Tensor:
    """Matrices whose elements depend only on their index on `axis`."""
    return vectors.broadcast(like.shape, (0, axis))


def index(like: Tensor, axis: int = 1) -> Tensor:
    return iota(like.b, DType.I32, like.shape, axis)


def zeros(like: Tensor, shape: Shape, dtype: DType | None = None) -> Tensor:
    return like.wrap(like.b.full(0, dtype or like.dtype, shape))


def eye(like: Tensor) -> Tensor:
    return where(index(like, ROW) == index(like, COLUMN), like.like(1), 0)


def transposed(a: Tensor) -> Tensor:
    return a.transpose((0, 2, 1))


def adjoint(a: Tensor) -> Tensor:
    return conj(transposed(a))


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
