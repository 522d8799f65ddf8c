"""Views of an array whose sizes are symbolic, where a dummy for NumPy would fix them.

Each gives NotImplemented for what is unusual or wrong. NumPy then does it with the exact sizes.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from tensorweld.errors import BadValueError
from tensorweld.ir.sizes import same
from tensorweld.numpy.array import Traced, length
from tensorweld.numpy.conversion import broadcasts, known
from tensorweld.numpy.layout import Layout
from tensorweld.numpy.lengths import sequence, shape_of
from tensorweld.numpy.sizes import bounded, not_negative


def rearranged(function: Callable[..., Any], x: Traced, /, *arguments: Any, **named: Any) -> Traced:
    """For a function that only moves, reverses, adds or drops axes. A small probe shows how."""
    probe = np.empty([1 if same(size, 1) else 2 for size in x.shape], np.uint8)
    arguments, named = known((arguments, named), "an axis")
    if (result := function(probe, *arguments, **named)) is probe:
        return x
    sources = {stride: axis for axis, stride in enumerate(probe.strides) if probe.shape[axis] > 1}
    layout, shape, strides = x.layout, [], []
    for size, stride in zip(result.shape, result.strides, strict=True):
        axis = sources[abs(stride)] if size > 1 else None
        if axis is not None and stride < 0:
            layout = layout.along(axis, x.shape[axis] - 1, x.shape[axis], -1)
        shape.append(1 if axis is None else x.shape[axis])
        strides.append(1 if axis is None else layout.strides[axis])
    return x.viewed(replace(layout, shape=tuple(shape), strides=tuple(strides)))


def _squeezed(x: Traced, axis: Any = None) -> Traced:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    shape = tuple(1 if at in axes and size == 1 else size for at, size in enumerate(x.shape))
    return rearranged(
        np.squeeze, x if same(shape, x.shape) else x.viewed(replace(x.layout, shape=shape)), axis
    )


def _read_only(x: Traced, layout: Layout) -> Traced:
    view = x.viewed(layout)
    view.is_writable = False
    return view


def _broadcast(x: Traced, shape: Any, subok: bool = False) -> Any:
    whole = shape_of(shape)
    if x.ndim > len(whole) or not broadcasts(x.shape, whole):
        return NotImplemented
    axes = zip(x.shape, x.layout.strides, whole[len(whole) - x.ndim :], strict=True)
    strides = [0 if same(size, 1) or size != wanted else stride for size, stride, wanted in axes]
    return _read_only(
        x, replace(x.layout, shape=whole, strides=(0,) * (len(whole) - x.ndim) + tuple(strides))
    )


def _diagonal(x: Traced, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Any:
    if x.ndim < 2 or len(axes := {normalize_axis_index(axis, x.ndim): 0 for axis in (axis1, axis2)}) < 2:
        return NotImplemented
    layout, (row, column), offset = x.layout, axes, operator.index(offset)
    count = not_negative(bounded(x.shape[row] - max(-offset, 0), x.shape[column] - max(offset, 0)))
    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = *(x.shape[axis] for axis in others), count
    strides = *(layout.strides[axis] for axis in others), layout.strides[row] + layout.strides[column]
    layout = layout.shifted(abs(offset), layout.strides[column if offset > 0 else row])
    return _read_only(x, replace(layout, shape=shape, strides=strides))


def _windows(
    x: Traced, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Any:
    widths, layout = shape_of(window_shape), x.layout
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    if writeable or len(widths) != len(axes):
        return NotImplemented
    for at, width in zip(axes, widths, strict=True):
        if layout.shape[at] < width:
            return NotImplemented
        layout = layout.along(at, 0, layout.shape[at] - width + 1)
    strides = tuple(layout.strides[at] for at in axes)
    return _read_only(x, replace(layout, shape=layout.shape + widths, strides=layout.strides + strides))


def _split(is_even: bool, x: Traced, indices_or_sections: Any, axis: int = 0) -> Any:
    axis = normalize_axis_index(axis, x.ndim)
    size, given = x.shape[axis], sequence(indices_or_sections)
    if not given or given[0] is not indices_or_sections:
        cuts = [None, *given, None]
    elif (count := operator.index(indices_or_sections)) <= 0:
        return NotImplemented
    elif is_even and size % count:
        raise BadValueError("array split does not result in an equal division")
    else:
        each, extra = size // count, 0 if is_even else int(size % count)
        cuts = [length(at * each + min(at, extra)) for at in range(count + 1)]
    return [x[(*(slice(None),) * axis, slice(*ends))] for ends in itertools.pairwise(cuts)]


def _split_along(axis: int, x: Traced, indices_or_sections: Any) -> Any:
    return _split(True, x, indices_or_sections, axis) if x.ndim > axis else NotImplemented


_FUNCTIONS = """transpose matrix_transpose swapaxes moveaxis rollaxis expand_dims flip fliplr flipud rot90
atleast_1d atleast_2d atleast_3d"""
_REARRANGING: Final = (
    *(getattr(np, name) for name in _FUNCTIONS.split()),
    np.ndarray.transpose,
    np.ndarray.swapaxes,
    np.linalg.matrix_transpose,
)
SYMBOLIC_VIEWS: Final[dict[Any, Callable[..., Any]]] = {
    **{function: functools.partial(rearranged, function) for function in _REARRANGING},
    **dict.fromkeys((np.squeeze, np.ndarray.squeeze), _squeezed),
    **dict.fromkeys((np.diagonal, np.ndarray.diagonal), _diagonal),
    np.linalg.diagonal: lambda x, offset=0: _diagonal(x, offset, -2, -1),
    np.broadcast_to: _broadcast,
    sliding_window_view: _windows,
    np.split: functools.partial(_split, True),
    np.array_split: functools.partial(_split, False),
    np.vsplit: lambda x, *given, **named: (
        _split_along(0, x, *given, **named) if x.ndim > 1 else NotImplemented
    ),
    np.hsplit: lambda x, *given, **named: _split_along(int(x.ndim > 1), x, *given, **named),
    np.dsplit: functools.partial(_split_along, 2),
}
if hasattr(np, "unstack"):
    SYMBOLIC_VIEWS[np.unstack] = lambda x, axis=0: tuple(rearranged(np.moveaxis, x, axis, 0))
