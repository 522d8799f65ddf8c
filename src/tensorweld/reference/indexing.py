"""What the ops that index at run time mean."""

from collections.abc import Sequence

import numpy as np

from tensorweld.ir import ops, patterns
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, Shape, TensorType, other_axes
from tensorweld.reference.numbers import Region, dtype_of, native
from tensorweld.reference.reduction import UFUNCS

_FAR = 1 << 62  # Outside any tensor, yet adding an offset to it cannot overflow.


def _clamped(shape: Shape, sizes: Shape, starts: Sequence[Array]) -> tuple[slice, ...]:
    firsts = [max(0, min(int(s), whole - size)) for s, whole, size in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def dynamic_slice(op: ops.DynamicSlice, x: Array, *starts: Array) -> Array:
    return x[_clamped(x.shape, op.sizes, starts)]


def dynamic_update_slice(op: ops.DynamicUpdateSlice, x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[_clamped(x.shape, update.shape, starts)] = update
    return result


def _starts(axes: ops.IndexAxes, indices: Array) -> Array:
    """The indices as int64, with the index vector first and the window's axes inserted at size 1."""
    if indices.dtype == np.uint64:
        indices = np.minimum(indices, _FAR)
    starts = np.clip(native(indices).astype(np.int64), -_FAR, _FAR)
    vectors = np.moveaxis(starts, axes.vector, 0) if axes.vector < starts.ndim else starts[np.newaxis]
    return np.expand_dims(vectors, tuple(axis + 1 for axis in axes.window))


def _coordinates(axes: ops.IndexAxes, rank: int, starts: Sequence[Array], slices: Shape) -> list[Array]:
    """For each operand axis, where each element of the slices lies along it."""
    counts = np.indices(slices, sparse=True)
    coordinates: list[Array] = [np.zeros((), np.int64)] * rank
    for axis, start in zip(axes.indexed, starts, strict=True):
        coordinates[axis] = start
    positions = other_axes(len(slices), axes.window)
    for axis, source in zip(axes.operand_batch, axes.indices_batch, strict=True):
        coordinates[axis] = counts[positions[source - (source > axes.vector)]]
    for axis, source in zip(axes.operand_window(rank), axes.window, strict=True):
        coordinates[axis] = coordinates[axis] + counts[source]
    return coordinates


def gather(op: ops.Gather, x: Array, indices: Array) -> Array:
    (result,) = op.infer([TensorType.of(x), TensorType.of(indices)], ())
    if not result.size:
        return np.empty(result.shape, x.dtype)
    starts = [
        np.clip(start, 0, x.shape[axis] - op.sizes[axis])
        for axis, start in zip(op.axes.indexed, _starts(op.axes, indices), strict=True)
    ]
    return np.broadcast_to(x[tuple(_coordinates(op.axes, x.ndim, starts, result.shape))], result.shape)


def scatter(
    op: ops.Scatter | ops.BandedScatter | ops.UnorderedScatter | ops.SortedScatter,
    regions: Sequence[Region],
    *operands: Array,
) -> list[Array]:
    count = len(operands) // 2
    shape, slices = operands[0].shape, operands[-1].shape
    coordinates = _coordinates(op.axes, len(shape), list(_starts(op.axes, operands[count])), slices)
    places, inside = np.zeros(slices, np.int64), np.ones(slices, np.bool_)
    for coordinate, size in zip(coordinates, shape, strict=True):
        places *= size
        places += coordinate
        inside &= (coordinate >= 0) & (coordinate < size)
    targets = [x.flatten() for x in operands[:count]]
    _update(regions[0], targets, places[inside], [update[inside] for update in operands[count + 1 :]])
    return [target.reshape(shape) for target in targets]


def _update(body: Region, targets: Sequence[Array], places: Array, updates: Sequence[Array]) -> None:
    """Combines the updates into the targets in order, rounding after each."""
    fn, dtype = patterns.monoid(body.graph), dtype_of(targets[0])
    is_plain = fn is Fn.ADD or not (dtype.is_float or dtype.is_complex)
    if fn is not None and is_plain and not dtype.is_narrow_float and not dtype.is_sub_byte:
        UFUNCS[fn].at(targets[0], places, updates[0])
        return
    for turn in _turns(places):
        at = places[turn]
        combined = body.map([x[at] for x in targets] + [update[turn] for update in updates])
        for target, values in zip(targets, combined, strict=True):
            target[at] = values


def _turns(places: Array) -> list[Array]:
    """Groups the updates: first the first one to each place, then the second one to each, and so on."""
    order = np.argsort(places, kind="stable")
    turn = np.arange(places.size) - np.searchsorted(places[order], places[order])
    return np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])
