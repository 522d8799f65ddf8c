"""Ops that read or write at computed indices. An index out of range makes the call fail."""

from collections.abc import Sequence
from typing import Final

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.aten.site import Operand, Site, along, handles, widened
from tensorweld.ir.ops import Fault, Fn
from tensorweld.ir.patterns import identity
from tensorweld.ir.types import Axes, DType, other_axes, pick
from tensorweld.library import arrays, indexing
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor

_REDUCTIONS: Final = {
    "sum": Fn.ADD,
    "mean": Fn.ADD,
    "prod": Fn.MULTIPLY,
    "amax": Fn.MAXIMUM,
    "amin": Fn.MINIMUM,
}


def _checked(s: Site, index: Tensor, size: int, from_end: bool = False) -> Tensor:
    if not size:
        raise UnsupportedError("it indexes an empty axis")
    if from_end:
        index = indexing.from_end(index, size)
    if "_unsafe" not in s.name:
        problem = f"an index of {s.name} is out of range for a dimension of {size}"
        fix = f"keep indices from {-size if from_end else 0} to {size - 1}"
        s.require(indexing.in_range(index, size), Fault.INDEX, problem, fix)
    return index


@handles("embedding")
def _embedding(s: Site, table: Tensor, index: Tensor, *_: int) -> Tensor:
    return indexing.take(table, _checked(s, index, table.shape[0]), 0)


@handles("embedding_dense_backward")
def _embedding_backward(
    s: Site, grad: Tensor, index: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    grad = widened(grad)
    if by_frequency:
        none = grad.wrap(s.b.full(0, grad.dtype, (rows,)))
        counts = indexing.scatter(none, [index], (0,), index.like(1).astype(grad.dtype), Fn.ADD)
        grad = grad / indexing.take(counts, index, 0).broadcast(grad.shape, tuple(range(index.rank)))
    return indexing.scatter(s.wide(0), [t.where(index == padding, -1, index)], (0,), grad, Fn.ADD)


@handles("index_select")
def _index_select(s: Site, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x, axis = along(x, dim)
    return indexing.take(x, _checked(s, index, x.shape[axis]), axis)


@handles("index_add index_copy")
def _index_write(s: Site, x: Tensor, dim: int, index: Tensor, new: Tensor) -> Tensor:
    x, axis = along(x, dim)
    index = _checked(s, along(index, 0)[0], x.shape[axis])
    new = new.reshape((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
    if "alpha" not in s.options:
        return indexing.scatter(x, [index], (axis,), new, place=axis)
    return indexing.scatter(x, [index], (axis,), new * s.tensor(s.options["alpha"], x.dtype), Fn.ADD, axis)


@handles("gather")
def _gather(s: Site, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x, axis = along(x, dim)
    if 0 in index.shape:
        return s.full(0)
    return indexing.take_along(x, _checked(s, along(index, 0)[0], x.shape[axis]), axis)


@handles("scatter.src scatter.value scatter_add scatter_reduce.two")
def _scatter(s: Site, x: Tensor, dim: int, index: Tensor, new: Operand, reduction: str = "") -> Tensor:
    if 0 in index.shape:
        return x
    x, axis = along(x, dim)
    index, new = _checked(s, along(index, 0)[0], x.shape[axis]), s.tensor(new, x.dtype)
    for each in range(new.rank):
        new = new.slice(each, 0, index.shape[each])
    new = arrays.broadcast_to(new, index.shape)
    if not reduction:
        return indexing.scatter_along(x, index, axis, new, Fn.ADD if s.name == "aten::scatter_add" else None)
    if reduction not in _REDUCTIONS or (reduction == "mean" and not x.dtype.is_float):
        raise UnsupportedError(f"it reduces {x.dtype} by {reduction}")
    fn, with_self, x, new = _REDUCTIONS[reduction], s.options["include_self"], widened(x), widened(new)
    if not with_self:
        x = indexing.scatter_along(
            x, index, axis, new.wrap(s.b.full(identity(fn, x.dtype), x.dtype, new.shape))
        )
    total = indexing.scatter_along(x, index, axis, new, fn)
    if reduction != "mean":
        return total
    return total / t.maximum(indexing.scatter_along(x.like(with_self), index, axis, new.like(1), Fn.ADD), 1)


@handles("masked_scatter")
def _masked_scatter(s: Site, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    count, mask = source.value.type.size, arrays.broadcast_to(mask, s.shape)
    if not count:
        raise UnsupportedError("it has no elements to write")
    taken = arrays.cumulative(Fn.ADD, mask.reshape((s.type().size,)).astype(DType.I64), 0)
    s.require(taken <= count, Fault.INDEX, f"the mask of {s.name} selects more than {count} elements")
    return t.where(mask, indexing.take(source.reshape((count,)), taken - 1, 0).reshape(s.shape), s.full(x))


def _advanced(s: Site, x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[Tensor], Axes, int]:
    """The indices, their axes, and where their own axes go: first, unless they are adjacent."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (DType.BOOL, DType.U8) for index in given.values()):
        raise UnsupportedError("it selects by a mask")
    axes = tuple(given)
    if any(0 in index.shape for index in given.values()):
        raise UnsupportedError("it has no indices")
    checked = [_checked(s, index, x.shape[axis], from_end=True) for axis, index in given.items()]
    return arrays.broadcast_together(*checked), axes, axes[0] if axes[-1] - axes[0] < len(axes) else 0


@handles("index.Tensor _unsafe_index.Tensor")
def _index(s: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return indexing.gather(x, *_advanced(s, x, indices))


@handles("index_put _unsafe_index_put")
def _index_put(s: Site, x: Tensor, indices: Sequence[Tensor | None], new: Tensor, accumulate: bool) -> Tensor:
    new, mask = s.tensor(new, x.dtype), indices[-1]
    if (
        mask is not None
        and mask.dtype is DType.BOOL
        and all(each is None for each in indices[:-1])
        and not new.rank
    ):
        first = len(indices) - 1
        return t.where(
            mask.broadcast(x.shape, tuple(range(first, first + mask.rank))), x + new if accumulate else new, x
        )
    places, axes, place = _advanced(s, x, indices)
    rest = pick(x.shape, other_axes(x.rank, axes))
    shape = (*rest[:place], *places[0].shape, *rest[place:])
    new = arrays.broadcast_to(new.reshape(new.shape[max(0, new.rank - len(shape)) :]), shape)
    return indexing.scatter(x, places, axes, new, Fn.ADD if accumulate else None, place)
