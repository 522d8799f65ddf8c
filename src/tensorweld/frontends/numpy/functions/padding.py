"""`np.pad`, which widens one axis after another."""

from typing import Any, Final

import numpy as np

from tensorweld.frontends.numpy.context import as_tensor
from tensorweld.frontends.numpy.functions.operands import (
    flat,
    inexact,
    integers,
    one_axis,
    only,
    part,
    positions,
    resized,
)
from tensorweld.frontends.numpy.functions.registry import TABLE, implements
from tensorweld.frontends.numpy.functions.ufuncs import call
from tensorweld.ir.types import Kind
from tensorweld.library import arrays
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to
from tensorweld.library.tensor import Tensor

_STATISTICS: Final = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}

# The one option that each mode takes.
_OPTIONS: Final = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(("edge", "wrap", "empty"), ""),
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
}


@implements("pad")
def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Tensor:
    only("mode", mode, *_OPTIONS)
    if unknown := kwargs.keys() - {_OPTIONS[mode]}:
        raise ValueError(f"the mode {mode!r} does not take {', '.join(sorted(unknown))}")
    only("reflect_type", kwargs.get("reflect_type", "even"), "even")
    x = as_tensor(array)
    widths = _sizes(pad_width, x.rank, "pad_width")
    if mode in _STATISTICS:
        given = kwargs.get("stat_length")
        lengths = _sizes(max(x.shape, default=0) if given is None else given, x.rank, "stat_length")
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
        by_axis = {one_axis(axis, rank): sizes for axis, sizes in given.items()}
        given = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(rank)]
    sizes = np.broadcast_to(integers(given, name), (rank, 2))
    if (sizes < 0).any():
        raise ValueError(f"`{name}` must not be negative")
    return [[int(low), int(high)] for low, high in sizes]


def _with_values(x: Tensor, widths: list[list[int]], given: Any, ramp: bool) -> Tensor:
    values = as_tensor(given) if ramp else as_tensor(as_tensor(given), x.dtype)
    if flat(values).shape == (1,) and not ramp:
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
    step = call("divide", call("subtract", inexact(edge), end), width)
    line = call("add", call("multiply", positions(resized(edge.shape, axis, width), axis), step), end)
    return as_tensor(call("floor", line) if edge.dtype.is_integer else line, edge.dtype)


def _with_statistics(x: Tensor, axis: int, width: list[int], lengths: list[int], name: str) -> Tensor:
    if not any(width):
        return x
    size = x.shape[axis]
    sides = []
    for count, near in zip(
        width, (part(x, axis, 0, lengths[0]), part(x, axis, max(size - lengths[1], 0), size)), strict=True
    ):
        value = TABLE[name](near, axis, keepdims=True)
        value = t.round_even(value) if x.dtype.kind in Kind.INTEGER and value.dtype.is_float else value
        sides.append(broadcast_to(as_tensor(value, x.dtype), resized(x.shape, axis, count)))
    return t.concatenate([sides[0], x, sides[1]], axis)
