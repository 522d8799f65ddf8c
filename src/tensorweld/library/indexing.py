"""Reading and writing at computed indices, as NumPy's integer-array indexing does.

An index out of range is clamped in a read and dropped in a write. A front end wraps negative ones with
`from_end`, and tests `in_range` if it must raise an error.
"""

from collections.abc import Sequence

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Axes, DType, TensorType, other_axes
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor


def _widened(index: Tensor, size: int) -> Tensor:
    return index if index.dtype.limits[1] >= size else index.astype(DType.I64)


def from_end(index: Tensor, size: int) -> Tensor:
    index = _widened(index, size)
    return t.where(index < 0, index + size, index) if index.dtype.is_signed else index


def in_range(index: Tensor, size: int) -> Tensor:
    index = _widened(index, size)
    return (index >= 0) & (index < size)


def _vectors(indices: Sequence[Tensor]) -> Tensor:
    if len({index.dtype for index in indices}) > 1:
        indices = [index.astype(DType.I64) for index in indices]
    return t.stack(indices, -1)


def _index_axes(x: Tensor, axes: Axes, rank: int, place: int) -> ops.IndexAxes:
    window = [at if at < place else at + rank for at in range(x.rank - len(axes))]
    return ops.IndexAxes(tuple(window), tuple(sorted(axes)), axes, rank)


def gather(x: Tensor, indices: Sequence[Tensor], axes: Axes, place: int = 0) -> Tensor:
    """`indices` have one shape, and each runs along one of `axes`.

    The result has the other axes of `x` in order, with the indices' own inserted at `place`.
    """
    shape = indices[0].shape
    if any(not x.shape[axis] for axis in axes):
        rest = [x.shape[axis] for axis in other_axes(x.rank, axes)]
        if 0 not in (*shape, *rest):
            raise ShapeError("cannot take an element from an empty axis")
        return x.wrap(x.b.full(0, x.dtype, (*rest[:place], *shape, *rest[place:])))
    sizes = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    op = ops.Gather(_index_axes(x, axes, len(shape), place), sizes)
    return x.wrap(x.b.add(op, x.value, _vectors(indices).value))


def scatter(
    x: Tensor, indices: Sequence[Tensor], axes: Axes, updates: Tensor, fn: Fn | None = None, place: int = 0
) -> Tensor:
    """`updates` have the shape that `gather` would give. With no `fn`, the last update of an element wins."""
    element = TensorType(x.dtype)
    body = x.b.region([element] * 2, lambda b, old, new: [b.apply(fn, old, new) if fn else new])
    op = ops.Scatter(_index_axes(x, axes, indices[0].rank, place))
    return x.wrap(x.b.node(op, [x.value, _vectors(indices).value, updates.value], [body])[0])


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return gather(x, [indices], (axis,), place=axis)


def _along(indices: Tensor, axis: int) -> list[Tensor]:
    indices = _widened(indices, max(indices.shape))
    counts = (t.iota(indices.b, indices.dtype, indices.shape, each) for each in range(indices.rank))
    return [indices if each == axis else count for each, count in enumerate(counts)]


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The result has the shape of `indices`, which along the other axes is no larger than that of `x`."""
    return gather(x, _along(indices, axis), tuple(range(x.rank)))


def scatter_along(x: Tensor, indices: Tensor, axis: int, updates: Tensor, fn: Fn | None = None) -> Tensor:
    return scatter(x, _along(indices, axis), tuple(range(x.rank)), updates, fn)
