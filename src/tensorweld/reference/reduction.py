"""What the ops that combine or order elements mean: reductions, products and sorts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

import numpy as np

from tensorweld.ir import ops, patterns
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, Axes, DType, Shape, TensorType, other_axes, pick
from tensorweld.reference.elementwise import FUNCTIONS
from tensorweld.reference.movement import sliding_windows
from tensorweld.reference.numbers import Region, dtype_of, narrow, native, total_order, wide

# What reductions mean, over axes, windows and prefixes.

UFUNCS: Final[Mapping[Fn, np.ufunc]] = {
    Fn.ADD: np.add,
    Fn.MULTIPLY: np.multiply,
    Fn.MAXIMUM: np.maximum,
    Fn.MINIMUM: np.minimum,
    Fn.AND: np.bitwise_and,
    Fn.OR: np.bitwise_or,
    Fn.XOR: np.bitwise_xor,
}

# Up to this many elements are folded from left to right, so that a body that is not associative
# still gives the obvious answer. More are combined as a tree, which the specification allows.
LONGEST_FOLD: Final = 1024


def _combine(fn: Fn, x: Array, y: Array) -> Array:
    """One of MONOIDS on wide values, without rounding."""
    return np.asarray(FUNCTIONS[fn][1](x, y))


def _total(fn: Fn, x: Array) -> Array:
    """Combines wide values along the first axis, as a tree."""
    while len(x) > 1:
        half = len(x) // 2
        paired = _combine(fn, x[:half], x[-half:])
        if len(x) % 2:
            paired[-1] = _combine(fn, paired[-1, ...], x[half, ...])
        x = paired
    return x[0, ...]


def _fold(body: Region, tensors: Sequence[Array], initial: Sequence[Array]) -> list[Array]:
    """Reduces the first axis."""
    length, shape = len(tensors[0]), tensors[0].shape[1:]
    running = [np.broadcast_to(x, shape) for x in initial]
    fn = patterns.monoid(body.graph)
    if fn is not None and length:
        total = _combine(fn, wide(running[0]), _total(fn, wide(tensors[0])))
        return [narrow(total, dtype_of(tensors[0]))]
    if length > LONGEST_FOLD:
        while len(tensors[0]) > 1:
            tensors = _combine_neighbours(body, tensors)
    for index in range(len(tensors[0])):
        running = body.map(running + [x[index, ...] for x in tensors])
    return running


def _combine_neighbours(body: Region, tensors: Sequence[Array]) -> list[Array]:
    even = len(tensors[0]) // 2 * 2
    pairs = body.map([x[0:even:2] for x in tensors] + [x[1:even:2] for x in tensors])
    return [np.concatenate([paired, x[even:]]) for paired, x in zip(pairs, tensors, strict=True)]


def _axes_first(x: Array, axes: Axes) -> Array:
    kept = other_axes(x.ndim, axes)
    return x.transpose(axes + kept).reshape(math.prod(pick(x.shape, axes)), *pick(x.shape, kept))


def reduce(op: ops.Reduce, regions: Sequence[Region], *operands: Array) -> list[Array]:
    count, axes = len(operands) // 2, tuple(sorted(op.axes))
    return _fold(regions[0], [_axes_first(x, axes) for x in operands[:count]], operands[count:])


def reduce_window(op: ops.ReduceWindow, regions: Sequence[Region], *operands: Array) -> list[Array]:
    count = len(operands) // 2
    body, tensors, initial = regions[0], operands[:count], operands[count:]
    positions = op.sliding.positions(tensors[0].shape, op.window)
    if 0 in positions:
        return [np.empty(positions, x.dtype) for x in tensors]
    running = _running_axis(op, tensors[0].shape)
    if running is not None and _can_scan(body, initial, op.window[running]):
        return _running_fold(body, tensors, initial, running, backwards=op.sliding.high[running] > 0)
    views = [
        sliding_windows(x, fill, op.window, op.sliding) for x, fill in zip(tensors, initial, strict=True)
    ]
    if math.prod(op.window) > max(LONGEST_FOLD, math.prod(positions)):
        return _each_window(body, views, initial, positions)
    return _each_offset(body, views, initial, op.window)


def _each_window(
    body: Region, views: Sequence[Array], initial: Sequence[Array], positions: Shape
) -> list[Array]:
    totals = [_fold(body, [x[(..., *at)].ravel() for x in views], initial) for at in np.ndindex(positions)]
    return [np.stack(column).reshape(positions) for column in zip(*totals, strict=True)]


def _each_offset(
    body: Region, views: Sequence[Array], initial: Sequence[Array], window: Shape
) -> list[Array]:
    fn = patterns.monoid(body.graph)
    if fn is not None:
        total = wide(initial[0])
        for offset in np.ndindex(window):
            total = _combine(fn, total, wide(views[0][(*offset, ...)]))
        return [narrow(total, dtype_of(views[0]))]
    running = list(initial)
    for offset in np.ndindex(window):
        running = body.map(running + [x[(*offset, ...)] for x in views])
    return running


def _running_axis(op: ops.ReduceWindow, shape: Shape) -> int | None:
    """The axis along which the windows are exactly the prefixes, or exactly the suffixes."""
    sliding = op.sliding
    spans = list(zip(op.window, sliding.low, sliding.high, strict=True))
    moving = [axis for axis, span in enumerate(spans) if span != (1, 0, 0)]
    if len(moving) != 1 or not sliding.is_plain:
        return None
    size = shape[moving[0]]
    return moving[0] if spans[moving[0]] in ((size, size - 1, 0), (size, 0, size - 1)) else None


def _can_scan(body: Region, initial: Sequence[Array], length: int) -> bool:
    """A scan regroups the elements, and counts a run of padding as one initial value."""
    if patterns.monoid(body.graph) is None and length <= LONGEST_FOLD:
        return False
    return all(x.tobytes() == y.tobytes() for x, y in zip(body([*initial, *initial]), initial, strict=True))


def _running_fold(
    body: Region, tensors: Sequence[Array], initial: Sequence[Array], axis: int, *, backwards: bool
) -> list[Array]:
    fn, step = patterns.monoid(body.graph), -1 if backwards else 1
    lines = [np.moveaxis(x, axis, 0)[::step] for x in tensors]
    if fn is not None:
        totals = [narrow(_combine(fn, wide(initial[0]), _prefixes(fn, wide(lines[0]))), dtype_of(lines[0]))]
    else:
        totals = body.map([*initial, *_scan(body, lines, initial, backwards=backwards)])
    return [np.moveaxis(x[::step], 0, axis) for x in totals]


def _scan(body: Region, lines: Sequence[Array], initial: Sequence[Array], *, backwards: bool) -> list[Array]:
    """Each pass doubles the run of elements that every total covers."""
    totals = [x.copy() for x in lines]
    for reach in _doublings(len(totals[0])):
        far, near = [x[:-reach].copy() for x in totals], [x[reach:].copy() for x in totals]
        for x, joined in zip(totals, body.map(near + far if backwards else far + near), strict=True):
            x[reach:] = joined
    if backwards:  # Every suffix but the longest ends in padding.
        for x, padded in zip(totals, body.map([*(x[:-1].copy() for x in totals), *initial]), strict=True):
            x[:-1] = padded
    return totals


def _doublings(length: int) -> list[int]:
    return [1 << power for power in range(max(length - 1, 0).bit_length())]


def _prefixes(fn: Fn, x: Array) -> Array:
    """The running totals of wide values along the first axis."""
    if fn not in (Fn.MAXIMUM, Fn.MINIMUM):
        return UFUNCS[fn].accumulate(x, axis=0, dtype=x.dtype)
    totals = x.copy()  # NumPy's own maximum and minimum ignore the sign of zero.
    for reach in _doublings(len(x)):
        totals[reach:] = _combine(fn, totals[:-reach], totals[reach:])
    return totals


def cumulative(op: ops.Cumulative, x: Array) -> Array:
    totals = _prefixes(op.fn, wide(np.moveaxis(x, op.axis, 0)))
    return np.moveaxis(narrow(totals, DType.of(x.dtype)), 0, op.axis)


# What dots and convolutions mean. Floats are summed in double precision and rounded once.


def _grouped(x: Array, *groups: Axes) -> Array:
    """Merges each group of axes into one."""
    sizes = [math.prod(pick(x.shape, group)) for group in groups]
    return np.ascontiguousarray(wide(x).transpose(sum(groups, ()))).reshape(sizes)


def dot(op: ops.Dot, lhs: Array, rhs: Array) -> Array:
    (result,) = op.infer([TensorType.of(lhs), TensorType.of(rhs)], ())
    rows = other_axes(lhs.ndim, op.lhs_batch, op.lhs_contract)
    columns = other_axes(rhs.ndim, op.rhs_batch, op.rhs_contract)
    left = _grouped(lhs, op.lhs_batch, rows, op.lhs_contract)
    right = _grouped(rhs, op.rhs_batch, op.rhs_contract, columns)
    total = np.zeros((), left.dtype) + left @ right  # A sum starts from +0, so it is never -0.
    return narrow(total, result.dtype).reshape(result.shape)


def matmul(op: ops.Matmul, lhs: Array, rhs: Array) -> Array:
    if op.group:
        lhs, rhs = lhs.astype(np.int32), rhs.astype(np.int32).swapaxes(-1, -2)
        rhs = rhs.reshape(*rhs.shape[:-3], lhs.shape[-1], rhs.shape[-1])
    batch, depth = op.batch_rank, rhs.ndim - op.batch_rank - 2
    panels = np.moveaxis(rhs, batch, -2)
    columns = panels.reshape(*panels.shape[:-2], math.prod(panels.shape[-2:]))[..., : op.columns]
    lhs_depth, rhs_depth = tuple(range(lhs.ndim - depth, lhs.ndim)), tuple(range(batch, batch + depth))
    return dot(ops.Dot(lhs_depth, rhs_depth, tuple(range(batch)), tuple(range(batch))), lhs, columns)


def gpu_matmul(op: ops.GpuMatmul, lhs: Array, rhs: Array) -> Array:
    batch, left = tuple(range(op.batch_rank)), tuple(range(lhs.ndim - op.depth_rank, lhs.ndim))
    right = tuple(range(op.batch_rank, op.batch_rank + op.depth_rank))
    return dot(ops.Dot(left, right, batch, batch), lhs.astype(op.dtype.numpy), rhs.astype(op.dtype.numpy))


def convolution(op: ops.Convolution, x: Array, kernel: Array) -> Array:
    (result,) = op.infer([TensorType.of(x), TensorType.of(kernel)], ())
    if not result.size or not kernel.size:
        return np.zeros(result.shape, x.dtype)
    groups, (*window, features, outputs) = op.feature_groups * op.batch_groups, kernel.shape
    views = input_windows(wide(x), tuple(window), op.sliding)
    weights = np.moveaxis(wide(kernel).reshape(*window, features, groups, outputs // groups), -2, -3)
    total = np.zeros((groups, result.size // outputs, outputs // groups), weights.dtype)
    for offset in np.ndindex(*window):
        patch = views[(0, *offset, 0)].reshape(op.batch_groups, -1, op.feature_groups, features)
        total += patch.swapaxes(1, 2).reshape(groups, -1, features) @ weights[offset]
    return narrow(total.swapaxes(0, 1), dtype_of(x)).reshape(result.shape)


def input_windows(x: Array, window: tuple[int, ...], space: ops.Sliding) -> Array:
    """A view of shape [1, *window, 1, batch, *positions, features]."""
    sliding = ops.Sliding(
        strides=(1, *space.strides, 1),
        low=(0, *space.low, 0),
        high=(0, *space.high, 0),
        input_dilation=(1, *space.input_dilation, 1),
        window_dilation=(1, *space.window_dilation, 1),
    )
    return sliding_windows(x, np.zeros((), x.dtype), (1, *window, 1), sliding)


# What a sparse product means. Floats are summed in double precision and rounded once.


def sparse_matmul(
    op: ops.SparseMatmul, x: Array, weights: Array, inputs: Array, starts: Array, owners: Array
) -> Array:
    features = wide(x if op.rows_last else x.T)
    weights = np.sign(weights) if op.signs else weights
    members, block = weights.shape[1:]
    chunks = -(-op.outputs // (op.chunk * block))
    sums = np.zeros((chunks, op.chunk, block, features.shape[1]), features.dtype)
    for group, blocks in enumerate(owners):
        slab, chunk = divmod(group // (op.chunk // members), chunks)
        steps = slice(int(starts[group]), int(starts[group + 1]))
        read = features[slab * op.slab + inputs[steps].astype(np.intp)]
        sums[chunk, blocks] += np.einsum("smb,smr->mbr", weights[steps].astype(features.dtype), read)
    result = narrow(sums.reshape(-1, features.shape[1])[: op.outputs], dtype_of(x))
    return result if op.rows_last else result.T


# What sorts and selections of the largest mean. All are stable.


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


def sort(op: ops.Sort | ops.Bitonic, regions: Sequence[Region], *operands: Array) -> list[Array]:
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


def lowest_k(op: ops.LowestK, keys: Array) -> Array:
    return np.take_along_axis(keys, _order(keys, op.ties, op.axis).take(range(op.count), op.axis), op.axis)


def merge(op: ops.Merge, keys: Array) -> Array:
    return np.take_along_axis(keys, _order(keys, op.ties), -1).reshape(*keys.shape[:-1], op.parts, -1)


def top_k(op: ops.TopK, x: Array) -> list[Array]:
    keys = total_order(x) if dtype_of(x).is_float else native(x)
    indices = _order(~keys, ())[..., : op.k].astype(np.int32)
    return [np.take_along_axis(x, indices, -1), indices]
