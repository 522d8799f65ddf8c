"""`np.nonzero(mask)` and `np.where(mask)`: selections of coordinates, which index as the mask does."""

from contextlib import suppress
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.array import Traced, adopted, fresh
from tensorweld.frontends.numpy.conversion import as_array, handles, tensor
from tensorweld.frontends.numpy.errors import NotKnownError
from tensorweld.frontends.numpy.selection import Selection
from tensorweld.frontends.numpy.trace import active
from tensorweld.ir.types import DType
from tensorweld.library.tensor import iota


class _Positions(Selection):
    """The coordinates of the picked elements along one dimension."""

    __slots__ = ("_coordinates", "dimension")

    def __init__(self, mask: Traced, dimension: int) -> None:
        self._coordinates = iota(active().builder, DType.I64, mask.shape, dimension)
        self.dimension = dimension
        super().__init__(fresh(self._coordinates), mask, 0)

    @property
    def is_unwritten(self) -> bool:
        return self.whole.buffer.contents is self._coordinates


@handles(np.nonzero, np.ndarray.nonzero)
def nonzero(a: Any) -> Any:
    x = as_array(a)
    if not x.ndim:
        return np.nonzero(np.zeros(()))  # For NumPy's error.
    mask = fresh(tensor(x, bool))
    with suppress(NotKnownError):
        return tuple(adopted(each.copy()) for each in np.nonzero(mask.known("np.nonzero")))
    return tuple(_Positions(mask, dimension) for dimension in range(x.ndim))


handles(np.where)(lambda condition, *choices: NotImplemented if choices else nonzero(condition))
handles(np.flatnonzero)(lambda a: nonzero(as_array(a).flatten())[0])


def with_masks(x: Any, key: Any) -> Any:
    """The key, with a mask in place of all its positions, if that means the same."""
    items = key if type(key) is tuple else (key,)
    at = next((at for at, item in enumerate(items) if type(item) not in (int, slice)), None)
    if at is None or not isinstance(x, Traced) or not isinstance(items[at], _Positions):
        return key
    mask = items[at].mask
    run = items[at : at + mask.ndim]
    found = [p.dimension for p in run if isinstance(p, _Positions) and p.mask is mask and p.is_unwritten]
    if found != list(range(mask.ndim)) or x.shape[at : at + mask.ndim] != mask.shape:
        return key
    return (*items[:at], mask, *items[at + mask.ndim :])
