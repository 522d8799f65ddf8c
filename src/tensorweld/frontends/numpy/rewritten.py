"""Functions that call the user's own, or that are a few lines of other NumPy functions."""

from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from tensorweld.errors import BadValueError
from tensorweld.frontends.numpy.array import fresh
from tensorweld.frontends.numpy.conversion import as_array, fitted, handles
from tensorweld.frontends.numpy.operators import call
from tensorweld.library.tensor import stack


@handles(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Any, *arguments: Any, **named: Any) -> Any:
    """It is unrolled, like the Python loop that it is in NumPy. The first result decides the type."""
    x = as_array(arr)
    axis = np.lib.array_utils.normalize_axis_index(axis, x.ndim)
    lines = call(np.moveaxis, x, axis, -1)
    if 0 in lines.shape[:-1]:
        raise BadValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    results: list[Any] = []
    for at in np.ndindex(lines.shape[:-1]):
        result = as_array(func1d(lines[(*at, ...)], *arguments, **named))
        first = results[0] if results else result
        results.append(fitted(result, first.dtype, first.shape))
    whole = fresh(stack(results, 0).reshape(lines.shape[:-1] + first.shape), is_ordered=False)
    return call(np.moveaxis, whole, range(-len(first.shape), 0), range(axis, axis + len(first.shape)))


@handles(np.ix_)
def ix(*sequences: Any) -> Any:
    arrays = [as_array(x) for x in sequences]
    if any(x.ndim != 1 or x.dtype.kind not in "iu" for x in arrays):
        return NotImplemented
    count = len(arrays)
    return tuple(x.reshape((1,) * at + x.shape + (1,) * (count - at - 1)) for at, x in enumerate(arrays))


@handles(polynomial.polyval)
def polyval(x: Any, c: Any, tensor: bool = True) -> Any:
    c = as_array(c)
    if c.ndim != 1 or not c.size:
        return NotImplemented
    c = c if c.dtype.kind in "fc" else c + 0.0
    x = as_array(x) if isinstance(x, list | tuple) else x
    total = c[-1] + x * 0
    for coefficient in c[-2::-1]:
        total = coefficient + total * x
    return total
