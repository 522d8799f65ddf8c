"""What sorts and selections of the largest mean. All are stable."""

from collections.abc import Iterator, Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.types import Array
from tensorweld.reference.numbers import dtype_of, native, total_order
from tensorweld.reference.region import Region


def _network(length: int) -> Iterator[tuple[Array, Array]]:
    """The rounds of a bitonic sorting network, each as the lower and the upper places to compare.

    Every comparison puts the lesser element in the lower place, so the length may be any number.
    """
    places = np.arange(length)
    for level in range(max(length - 1, 0).bit_length()):
        for mask in [(2 << level) - 1, *(1 << bit for bit in reversed(range(level)))]:
            partners = places ^ mask
            wanted = (places < partners) & (partners < length)
            yield places[wanted], partners[wanted]


def sort(op: ops.Sort, regions: Sequence[Region], *operands: Array) -> list[Array]:
    """A sorting network lets the comparator run on whole arrays."""
    lines = [np.moveaxis(x, op.axis, -1) for x in operands]
    order = np.broadcast_to(np.arange(lines[0].shape[-1]), lines[0].shape).copy()
    for lower, upper in _network(order.shape[-1]):
        a, b = order[..., lower], order[..., upper]
        earlier, later = np.minimum(a, b), np.maximum(a, b)
        pairs = [np.take_along_axis(x, index, -1) for x in lines for index in (later, earlier)]
        (overtakes,) = regions[0].map(pairs)
        order[..., lower] = np.where(overtakes, later, earlier)
        order[..., upper] = np.where(overtakes, earlier, later)
    return [np.moveaxis(np.take_along_axis(x, order, -1), -1, op.axis) for x in lines]


def _order(keys: Array, ties: ops.Ties, axis: int = -1) -> Array:
    for low, high in ties:
        keys = np.where((keys >= low) & (keys <= high), low, keys)
    return np.argsort(keys, axis=axis, kind="stable")


def least(op: ops.Least, keys: Array) -> Array:
    return np.take_along_axis(keys, _order(keys, op.ties, op.axis).take(range(op.count), op.axis), op.axis)


def partition(op: ops.Partition, keys: Array) -> Array:
    parts = np.sort(_order(keys, op.ties).reshape(*keys.shape[:-1], op.parts, -1))
    return np.take_along_axis(keys[..., None, :], parts, -1)


def top_k(op: ops.TopK, x: Array) -> list[Array]:
    keys = total_order(x) if dtype_of(x).is_float else native(x)
    indices = _order(~keys, ())[..., : op.k].astype(np.int32)
    return [np.take_along_axis(x, indices, -1), indices]
