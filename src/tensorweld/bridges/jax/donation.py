"""Takes over the memory of donated arrays, when nothing else can see it.

A NumPy view, another JAX array or a computation that is still queued may share an array's memory. If
XLA allocated it, XLA knows whether they do. If it is one of our results, JAX holds a reference to the
NumPy array behind it for exactly as long as they do.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Final

import jax
import numpy as np

from tensorweld.bridges.jax.internals import ArrayImpl, release_deleted
from tensorweld.ir.types import Array

IN_PLACE_BYTES: Final = 1 << 14  # A smaller array is copied in less time than it takes to find its owner.

_results: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
# XLA gives back the same memory once its readers are done, or a copy if it is shared. It computes nothing.
_hand_over = jax.jit(jax.lax.optimization_barrier, donate_argnums=0)


def remembering(convert: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """Makes `convert` note each result, so that it can be donated later."""

    def remember(array: Array) -> Any:
        _results[array.ctypes.data] = array
        return convert(array)

    return remember


def claim(donated: Sequence[Any]) -> list[Array]:
    """Deletes JAX arrays, and gives their elements in memory that may be overwritten."""
    taken: dict[int, Array] = {}
    for x in donated:
        if id(x) not in taken:
            taken[id(x)] = _take(x)
    return [taken[id(x)] for x in donated]


def _take(x: Any) -> Array:
    if type(x) is not ArrayImpl:
        return np.array(x)  # As in JAX, a NumPy array is left alone.
    if _may_share(x):
        x.block_until_ready()
        owner = _results.get(x.unsafe_buffer_pointer())
        if owner is None:
            return _take_from_xla(x)
        if (owner.shape, owner.dtype) == (x.shape, x.dtype):
            x.delete()
            release_deleted()
            unshared = object()
            return owner if sys.getrefcount(owner) == sys.getrefcount(unshared) else owner.copy()
    array = np.array(x)
    x.delete()
    return array


def _may_share(x: Any) -> bool:
    return x.nbytes >= IN_PLACE_BYTES and [device.platform for device in x.devices()] == ["cpu"]


def _take_from_xla(x: Any) -> Array:
    view = np.asarray(_hand_over(x))
    x.delete()
    return np.asarray(_Writable(view)).view(view.dtype).reshape(view.shape)


class _Writable:
    """The bytes of a read-only array that nothing else refers to."""

    def __init__(self, array: Array) -> None:
        self._array = array = np.ascontiguousarray(array)
        data = (array.ctypes.data, False)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (array.nbytes,), "data": data}
