"""Ops that read or write at indices. A negative one counts from the end, and one out of range is an error."""

from collections.abc import Callable
from typing import Final

from tensorweld.errors import ShapeError
from tensorweld.frontends.onnx.site import Site, Table
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, other_axes
from tensorweld.library import indexing
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor

_REDUCTIONS: Final = {
    "none": None,
    "add": Fn.ADD,
    "mul": Fn.MULTIPLY,
    "max": Fn.MAXIMUM,
    "min": Fn.MINIMUM,
    "mean": Fn.ADD,
}


def _checked(site: Site, index: Tensor, size: int) -> Tensor:
    known = site.context.if_known(index)
    if known is not None and ((known >= 0) & (known < size)).all():
        return index
    index = indexing.from_end(index, size)
    site.require(indexing.in_range(index, size), f"an index is out of range for an axis of size {size}")
    return index


def _gather(site: Site) -> Tensor:
    x, indices = site.inputs
    axis = site.axis(x.rank, 0)
    known = site.if_known(1) if indices.value.type.size == 1 else None
    if known is not None and -x.shape[axis] <= known.item() < x.shape[axis]:
        at = known.item() % x.shape[axis]
        return x.slice(axis, at, at + 1).reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return indexing.take(x, _checked(site, indices, x.shape[axis]), axis)


def _along(site: Site) -> tuple[Tensor, Tensor, int]:
    x, indices = site.input(0), site.input(1)
    axis = site.axis(x.rank, 0)
    if indices.rank != x.rank or any(indices.shape[at] > x.shape[at] for at in other_axes(x.rank, (axis,))):
        raise ShapeError(f"the indices, {indices.value.type}, do not fit in {x.value.type}")
    return x, _checked(site, indices, x.shape[axis]), axis


def _coordinates(site: Site, batch: int) -> list[Tensor]:
    """An index for each leading axis of the data, of which the first `batch` are shared with the indices."""
    x, indices = site.input(0), site.input(1)
    fits = 0 <= batch < indices.rank and batch + indices.shape[-1] <= x.rank
    if not fits or x.shape[:batch] != indices.shape[:batch]:
        raise ShapeError(f"the indices, {indices.value.type}, do not fit {x.value.type}")
    shared = [t.iota(x.b, DType.I64, indices.shape[:-1], axis) for axis in range(batch)]
    return shared + [
        _checked(site, indices.at(-1, at), x.shape[batch + at]) for at in range(indices.shape[-1])
    ]


def _gather_nd(site: Site) -> Tensor:
    coordinates = _coordinates(site, site.integer("batch_dims", 0))
    return indexing.gather(site.input(0), coordinates, tuple(range(len(coordinates))))


def _scattered(site: Site, x: Tensor, write: Callable[[Tensor, Tensor, Fn | None], Tensor]) -> Tensor:
    updates = site.input(2)
    if site.text("reduction", "none") != "mean":
        return write(x, updates, site.choice("reduction", "none", _REDUCTIONS))
    wide = DType.I64 if x.dtype.is_integer and x.dtype.bits < 64 else x.dtype.accumulator
    start, updates = x.astype(wide), updates.astype(wide)
    total, count = write(start, updates, Fn.ADD), write(start.like(1), updates.like(1), Fn.ADD)
    mean = total / count
    return (t.where(total % count < 0, mean - 1, mean) if wide.is_signed else mean).astype(x.dtype)


def _scatter_elements(site: Site) -> Tensor:
    x, indices, axis = _along(site)
    if site.input(2).shape != indices.shape:
        raise ShapeError(f"the updates must have the shape of the indices, {list(indices.shape)}")
    return _scattered(site, x, lambda y, new, fn: indexing.scatter_along(y, indices, axis, new, fn))


def _scatter_nd(site: Site) -> Tensor:
    x, indices, updates = site.inputs
    coordinates = _coordinates(site, 0)
    shape = indices.shape[:-1] + x.shape[len(coordinates) :]
    if updates.shape != shape:
        raise ShapeError(f"the updates must have the shape {list(shape)}, but are {updates.value.type}")
    # With no coordinates, each update is to the whole tensor: the only element of a new axis.
    whole = x if coordinates else x.reshape((1, *x.shape))
    at = coordinates or [site.full(0, DType.I64, indices.shape[:-1])]
    axes = tuple(range(len(at)))
    return _scattered(site, whole, lambda y, new, fn: indexing.scatter(y, at, axes, new, fn)).reshape(x.shape)


def _tensor_scatter(site: Site) -> Tensor:
    cache, update, starts = site.input(0), site.input(1), site.optional(2)
    axis = site.axis(cache.rank, -2)
    if axis == 0 or update.rank != cache.rank or update.shape[axis] > cache.shape[axis]:
        raise ShapeError(f"cannot write {update.value.type} into {cache.value.type} along axis {axis}")
    shape, size = (update.shape[0], update.shape[axis]), cache.shape[axis]
    places = t.iota(site.b, DType.I64, shape, 1)
    if starts is not None:
        places += starts.astype(DType.I64).broadcast(shape, (0,))
    if site.choice("mode", "linear", {"linear": False, "circular": True}):
        places = t.where(places < 0, places, places % size)
    site.require(indexing.in_range(places, size), f"the update does not fit in a cache of length {size}")
    rows = update.transpose((0, axis, *other_axes(cache.rank, (0, axis))))
    return indexing.scatter(cache, [t.iota(site.b, DType.I64, shape, 0), places], (0, axis), rows)


def _one_hot(site: Site) -> Tensor:
    indices, depth, values = site.input(0).astype(DType.I64), int(site.known_number(1)), site.input(2)
    axis = site.axis(indices.rank + 1, -1)
    shape = (*indices.shape[:axis], depth, *indices.shape[axis:])
    if depth < 1 or values.shape != (2,):
        raise ShapeError("the depth must be at least 1, and the values a vector of 2")
    indices = indexing.from_end(indices, depth)  # ONNX Runtime does so before opset 11 too.
    hot = indices.broadcast(shape, other_axes(len(shape), (axis,))) == t.iota(site.b, DType.I64, shape, axis)
    return t.where(hot, values.at(0, 1), values.at(0, 0))


def _reverse_sequence(site: Site) -> Tensor:
    x, lengths = site.input(0), site.input(1).astype(DType.I64)
    batch, time = site.integer("batch_axis", 1), site.integer("time_axis", 0)
    if {batch, time} != {0, 1} or x.rank < 2 or lengths.shape != (x.shape[batch],):
        raise ShapeError("batch and time must be the first two axes, with a length for each batch entry")
    shape = x.shape[:2]
    site.require((lengths >= 0) & (lengths <= shape[time]), f"a length is not from 0 to {shape[time]}")
    lengths, steps = lengths.broadcast(shape, (batch,)), t.iota(site.b, DType.I64, shape, time)
    sources = t.where(steps < lengths, lengths - 1 - steps, steps)
    return indexing.gather(x, [t.iota(site.b, DType.I64, shape, batch), sources], (batch, time))


OPS: Final[Table] = {
    "Gather": _gather,
    "GatherElements": lambda site: indexing.take_along(*_along(site)),
    "GatherND": _gather_nd,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
}
