"""The memory of weights. All the programs in a process share one copy of each."""

import weakref
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tensorweld.ir.types import Array, TensorType
from tensorweld.runtime.abi import ALIGNMENT

_RESIDENT: weakref.WeakValueDictionary[tuple[TensorType, bytes], Array] = weakref.WeakValueDictionary()


class Weight(Protocol):
    """An `ops.Constant`, or what the disk cache kept of one."""

    @property
    def type(self) -> TensorType: ...
    @property
    def digest(self) -> bytes: ...
    @property
    def is_deferred(self) -> bool: ...
    @property
    def array(self) -> Array: ...


def all_resident(constants: Sequence[Weight]) -> list[Array]:
    """Makes the largest first, since its temporary copies then add least to the peak."""
    arrays = {id(x): resident(x) for x in sorted(constants, key=lambda x: -x.type.nbytes)}
    return [arrays[id(x)] for x in constants]


def resident(constant: Weight) -> Array:
    """The constant's elements, where compiled code can read them for as long as the array is kept."""
    if not constant.is_deferred:
        return constant.array
    key = constant.type, constant.digest
    if (array := _RESIDENT.get(key)) is None:
        array = _aligned(constant.type)
        np.copyto(array, constant.array)
        _RESIDENT[key] = array
    return array


def _aligned(type: TensorType) -> Array:
    block = np.empty(type.nbytes + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + type.nbytes].view(type.dtype.numpy).reshape(type.shape)
