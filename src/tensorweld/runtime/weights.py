"""The memory of weights. All the programs in a process share one copy of each."""

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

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
    arrays = {_key(x): array for x in constants if (array := _at_hand(x)) is not None}
    missing: Any = sorted(
        {_key(x): x for x in constants if _key(x) not in arrays}.values(), key=lambda x: -x.type.nbytes
    )
    if missing and all(hasattr(x, "source") for x in missing):  # What the disk cache kept needs no passes.
        from tensorweld.passes.fold import sharing_reads

        missing = sharing_reads(missing)
    arrays |= {_key(x): resident(x) for x in missing}
    return [arrays[_key(x)] for x in constants]


def resident(constant: Weight) -> Array:
    """The constant's elements, where compiled code can read them for as long as the array is kept."""
    if (array := _at_hand(constant)) is None:
        array = constant.array
        owner = array.base if isinstance(array.base, np.ndarray) else array
        # A deferred constant's memory is its own, so it is kept if it is laid out right and holds no more.
        is_dense = array.flags.c_contiguous and owner.nbytes <= array.nbytes + ALIGNMENT
        if array.ctypes.data % ALIGNMENT or not is_dense:
            array, given = aligned_empty(constant.type), array
            np.copyto(array, given)
        _RESIDENT[_key(constant)] = array
    return array


def _at_hand(constant: Weight) -> Array | None:
    return _RESIDENT.get(_key(constant)) if constant.is_deferred else constant.array


def _key(constant: Weight) -> tuple[TensorType, bytes]:
    return constant.type, constant.digest


def aligned_empty(type: TensorType) -> Array:
    block = np.empty(type.nbytes + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + type.nbytes].view(type.dtype.numpy).reshape(type.shape)
