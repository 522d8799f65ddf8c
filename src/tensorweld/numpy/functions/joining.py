"""Joining, repeating, rotating and padding arrays."""

import math
from typing import Any, Final

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorweld.errors import ShapeError
from tensorweld.ir.sizes import Size, same
from tensorweld.ir.types import Array, DType, Kind
from tensorweld.library import arrays, selecting
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, flat, move_axis, resized, with_rank
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.context import Length, as_tensor, current, holds_tensor
from tensorweld.numpy.functions import operands
from tensorweld.numpy.functions.operands import implements, part
from tensorweld.numpy.functions.selection import checked
from tensorweld.numpy.functions.ufuncs import call
from tensorweld.numpy.sizes import is_assumed, not_negative

_MOST_RUNS: Final = 8  # Beyond this, a table of positions is simpler than slices.

_STATISTICS: Final = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}
# The one option that each mode of `np.pad` takes.
_OPTIONS: Final = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(("edge", "wrap", "empty"), ""),
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
}


def _pieces(arrays: Any) -> list[Tensor]:
    pieces = [as_tensor(x) for x in operands.rows_of(arrays)]
    if not pieces:
        raise ValueError("there must be at least one array")
    return pieces


@implements("concatenate")
def concatenate(
    arrays: Any, /, axis: Any = 0, out: None = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Tensor:
    xs = _pieces(arrays)
    if axis is None and dtype is None and isinstance(arrays, list | tuple):
        xs = operands.promoted(*arrays)  # Only here can Python numbers take part.
    common = np.result_type(*{x.dtype.numpy for x in xs}) if dtype is None else dtype
    xs = [operands.cast(flat(x) if axis is None else x, common, casting) for x in xs]
    return t.concatenate(xs, 0 if axis is None else operands.one_axis(axis, xs[0].rank))


@implements("stack")
def stack(
    arrays: Any, axis: int = 0, out: None = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Tensor:
    xs = _pieces(arrays)
    shape, at = xs[0].shape, operands.one_axis(axis, xs[0].rank + 1)
    if any(x.shape != shape for x in xs):
        raise ShapeError(f"the arrays must have one shape, not {[x.shape for x in xs]}")
    return concatenate(
        [x.reshape((*shape[:at], 1, *shape[at:])) for x in xs], at, dtype=dtype, casting=casting
    )


@implements("hstack")
def hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Tensor:
    xs = [with_rank(x, 1) for x in _pieces(tup)]
    return concatenate(xs, int(xs[0].rank > 1), dtype=dtype, casting=casting)


@implements("vstack")
def vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Tensor:
    return concatenate([with_rank(x, 2) for x in _pieces(tup)], dtype=dtype, casting=casting)


@implements("dstack")
def dstack(tup: Any) -> Tensor:
    return concatenate([x if x.rank > 2 else x.reshape((*with_rank(x, 2).shape, 1)) for x in _pieces(tup)], 2)


@implements("column_stack")
def column_stack(tup: Any) -> Tensor:
    return concatenate([x if x.rank > 1 else x.reshape((math.prod(x.shape), 1)) for x in _pieces(tup)], 1)


@implements("block")
def block(arrays: Any) -> Tensor:
    return _assembled(arrays)[0]


def _assembled(blocks: Any) -> tuple[Tensor, int]:
    """The array, and how deep the lists were."""
    if isinstance(blocks, tuple):
        raise TypeError("blocks must be arranged in lists, not tuples")
    if not isinstance(blocks, list):
        return as_tensor(blocks), 0
    parts = [_assembled(each) for each in blocks]
    if len({depth for _, depth in parts}) != 1:
        raise ValueError("the lists must not be empty, and must be nested equally deep")
    depth = parts[0][1] + 1
    rank = max(depth, *(x.rank for x, _ in parts))
    return concatenate([with_rank(x, rank) for x, _ in parts], -depth), depth


@implements("append")
def append(arr: Any, values: Any, axis: Any = None) -> Tensor:
    return concatenate([as_tensor(arr), as_tensor(values)], axis)


@implements("tile")
def tile(A: Any, reps: Any) -> Tensor:
    counts = operands.counts(reps, "reps")
    x = with_rank(as_tensor(A), len(counts))
    return arrays.tile(x, [1] * (x.rank - len(counts)) + counts)


@implements("resize")
def resize(a: Any, new_shape: Any) -> Tensor:
    x, shape = flat(as_tensor(a)), tuple(operands.counts(new_shape, "new_shape"))
    size = math.prod(shape)
    x = x if x.shape[0] else x.pad(0, 0, 1)
    return arrays.tile(x, [-(-size // x.shape[0])]).slice(0, 0, size).reshape(shape)


@implements("repeat")
def repeat(a: Any, repeats: Any, axis: Any = None) -> Tensor:
    x, at = operands.along(a, axis)
    if holds_tensor(repeats) and not isinstance(repeats, Length):
        return _repeated(x, operands.cast(repeats, DType.I64, "same_kind"), at)
    if len(counts := operands.counts(repeats, "repeats")) != 1:
        return _rearranged(x, np.repeat(np.arange(x.shape[at]), counts), at)
    return arrays.repeat(x, at, counts[0])


def _repeated(x: Tensor, counts: Tensor, axis: int) -> Tensor:
    if current().is_nested:
        operands.static(counts, "repeats")  # In a loop or a branch, a size must have a bound.
    operands.require(counts >= 0, "`repeats` must not be negative")
    return selecting.repeat(x, broadcast_to(counts, (x.shape[axis],)), axis)


@implements("roll")
def roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    x = as_tensor(a)
    if axis is None:
        return roll(flat(x), shift, 0).reshape(x.shape)
    axes = normalize_axis_tuple(operands.static(axis, "axis"), x.rank, allow_duplicate=True)
    if isinstance(shift, Length | Size):
        shifts: list[Any] = [shift.size if isinstance(shift, Length) else shift]
    else:
        shifts = _pieces(with_rank(as_tensor(shift), 1)) if holds_tensor(shift) else np.ravel(shift).tolist()
    for which, at in np.broadcast(range(len(shifts)), axes):
        x = _rotated(x, shifts[int(which)], int(at))
    return x


def _rotated(x: Tensor, shift: Any, axis: int) -> Tensor:
    size = x.shape[axis]
    if not size:
        return x
    if isinstance(shift, Tensor):
        sources = operands.positions((size,)) - call(
            "remainder", operands.cast(shift, DType.I64, "same_kind"), size
        )
        return arrays.take(x, arrays.from_end(sources, size), axis)
    shift = shift if isinstance(shift, Size) else int(shift)
    if isinstance(size - shift, Size) and not is_assumed(size - (shift if shift >= 0 else -shift)):
        return _rotated(x, as_tensor(shift), axis)
    cut = (size - shift if shift > 0 else -shift) if isinstance(size - shift, Size) else -shift % size
    return x if same(cut, 0) else t.concatenate([x.slice(axis, cut, size), x.slice(axis, 0, cut)], axis)


def _rearranged(x: Tensor, sources: Array, axis: int) -> Tensor:
    starts = np.flatnonzero(np.diff(sources) != 1) + 1
    if not sources.size or starts.size >= _MOST_RUNS:
        return arrays.take(x, as_tensor(sources), axis)
    return t.concatenate(
        [x.slice(axis, int(run[0]), int(run[-1]) + 1) for run in np.split(sources, starts)], axis
    )


@implements("delete")
def delete(arr: Any, obj: Any, axis: Any = None) -> Tensor:
    x, at = operands.along(arr, axis)
    size = x.shape[at]
    if isinstance(size, Size) and type(obj) is int and -size <= obj < size:
        return t.concatenate([part(x, at, None, obj), part(x, at, obj + 1 or size, None)], at)
    if not isinstance(obj, slice) and (holds_tensor(obj) or isinstance(size, Size)):
        return _without(x, as_tensor(obj), at)
    return _rearranged(x, np.delete(np.arange(x.shape[at]), operands.static(obj, "obj")), at)


def _without(x: Tensor, given: Tensor, axis: int) -> Tensor:
    size = x.shape[axis]
    if given.dtype is DType.BOOL:
        if given.shape != (size,):
            raise ValueError(f"a mask of shape {given.shape} does not fit an axis of size {size}")
        return selecting.compress(x, ~given, axis, current().is_nested)
    gone = checked(given, size)
    if not gone.rank:
        places = operands.positions((size - 1,))
        return arrays.take(x, places + (places >= gone).astype(DType.I64), axis)
    kept = arrays.scatter(
        operands.full(True, DType.BOOL, (size,)), [gone], (0,), operands.full(False, DType.BOOL, gone.shape)
    )
    return selecting.compress(x, kept, axis, current().is_nested)


@implements("insert")
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Tensor:
    x, at = operands.along(arr, axis)
    size = x.shape[at]
    places = (
        np.arange(*obj.indices(size)) if isinstance(obj, slice) else np.asarray(operands.static(obj, "obj"))
    )
    places = np.flatnonzero(places) if places.dtype == bool else operands.integers(places, "obj")
    new = with_rank(as_tensor(values, x.dtype), x.rank)
    if not places.ndim:
        new = move_axis(new, 0, at)
    count = new.shape[at] if places.size == 1 else places.size
    joined = t.concatenate([x, broadcast_to(new, resized(x.shape, at, count))], at)
    if isinstance(size, Size) and places.size == 1 and -size <= (cut := places.item()) <= size:
        return t.concatenate(
            [part(x, at, None, cut), joined.slice(at, size, size + count), part(x, at, cut, None)], at
        )
    return _rearranged(joined, np.insert(np.arange(size), places, size + np.arange(count)), at)


# `np.pad`, which widens one axis after another.


@implements("pad")
def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Tensor:
    operands.only("mode", mode, *_OPTIONS)
    if unknown := kwargs.keys() - {_OPTIONS[mode]}:
        raise ValueError(f"the mode {mode!r} does not take {', '.join(sorted(unknown))}")
    operands.only("reflect_type", kwargs.get("reflect_type", "even"), "even")
    x = as_tensor(array)
    widths = _sizes(pad_width, x.rank, "pad_width")
    for size, width in zip(x.shape, widths, strict=True):
        if any(width) and mode not in ("constant", "empty"):
            operands.require_elements(size, f"an empty axis has no elements for {mode} padding")
    if mode in _STATISTICS:
        given = kwargs.get("stat_length")
        lengths = [[n, n] for n in x.shape] if given is None else _sizes(given, x.rank, "stat_length")
        for axis, width in enumerate(widths):
            x = _with_statistics(x, axis, width, lengths[axis], _STATISTICS[mode])
    elif mode in ("constant", "empty", "linear_ramp"):
        x = _with_values(x, widths, kwargs.get(_OPTIONS[mode], 0), mode == "linear_ramp")
    else:
        for axis, (low, high) in enumerate(widths):
            x = arrays.extend(x, axis, low, high, mode)
    return x


def _sizes(given: Any, rank: int, name: str) -> list[list[int]]:
    """One before and one after each axis."""
    if isinstance(given, dict):
        by_axis = {operands.one_axis(axis, rank): sizes for axis, sizes in given.items()}
        given = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(rank)]
    pairs = np.broadcast_to(np.array(given, object), (rank, 2))
    return [operands.counts(list(pair), name) for pair in pairs]


def _with_values(x: Tensor, widths: list[list[int]], given: Any, ramp: bool) -> Tensor:
    values = as_tensor(given) if ramp else as_tensor(as_tensor(given), x.dtype)
    if same(flat(values).shape, (1,)) and not ramp:
        return arrays.pad(x, [low for low, _ in widths], [high for _, high in widths], values.reshape(()))
    values = broadcast_to(values, (x.rank, 2))
    for axis, width in enumerate(widths):
        ends = [values.at(0, axis).at(0, side) for side in (0, 1)]
        if ramp:
            low = _ramp(ends[0], part(x, axis, 0, 1), axis, width[0])
            high = _ramp(ends[1], part(x, axis, -1, None), axis, width[1]).reverse(axis)
        else:
            low, high = (broadcast_to(ends[side], resized(x.shape, axis, width[side])) for side in (0, 1))
        x = t.concatenate([low, x, high], axis)
    return x


def _ramp(end: Tensor, edge: Tensor, axis: int, width: int) -> Tensor:
    step = call("divide", call("subtract", operands.inexact(edge), end), width)
    line = call(
        "add", call("multiply", operands.positions(resized(edge.shape, axis, width), axis), step), end
    )
    return as_tensor(call("floor", line) if edge.dtype.is_integer else line, edge.dtype)


def _with_statistics(x: Tensor, axis: int, width: list[int], lengths: list[int], name: str) -> Tensor:
    if not any(width):
        return x
    size = x.shape[axis]
    sides = []
    for count, near in zip(
        width,
        (part(x, axis, 0, lengths[0]), part(x, axis, not_negative(size - lengths[1]), size)),
        strict=True,
    ):
        value = operands.TABLE[name](near, axis, keepdims=True)
        value = t.round_even(value) if x.dtype.kind in Kind.INTEGER and value.dtype.is_float else value
        sides.append(broadcast_to(as_tensor(value, x.dtype), resized(x.shape, axis, count)))
    return t.concatenate([sides[0], x, sides[1]], axis)
