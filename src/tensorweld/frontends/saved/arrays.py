"""How a saved program stores one array."""

import sys

import numpy as np

from tensorweld.frontends.packing import pack, packed_bytes, unpack
from tensorweld.ir.types import Array, DType, TensorType

_SPARSE_SHARE = 0.75  # Of the plain size. A smaller saving is not worth decoding for.

assert sys.byteorder == "little"


def stored_size(array: Array) -> int:
    return min(_sizes(array))


def encode(array: Array) -> tuple[bool, bytes]:
    """Whether the zeros are left out, and the bytes."""
    plain, sparse = _sizes(array)
    dtype, elements = DType.of(array.dtype), _elements(array)
    if plain <= sparse:
        return False, _packed(elements, dtype)
    kept = _nonzero(elements)
    return True, np.packbits(kept, bitorder="little").tobytes() + _packed(elements[kept], dtype)


def decode(data: memoryview, type: TensorType, is_sparse: bool) -> Array:
    """Raises ValueError if the data has the wrong length."""
    stored = np.frombuffer(data, np.uint8)
    if not is_sparse:
        return _unpacked(stored, type.dtype, type.size).reshape(type.shape)
    mask_bytes = _mask_bytes(type.size)
    if mask_bytes > stored.size:
        raise ValueError("an array's mask is cut short")
    kept = np.unpackbits(stored[:mask_bytes], count=type.size, bitorder="little").view(bool)
    array = np.zeros(type.nbytes, np.uint8).view(type.dtype.numpy)
    array[kept] = _unpacked(stored[mask_bytes:], type.dtype, int(np.count_nonzero(kept)))
    return array.reshape(type.shape)


def _mask_bytes(count: int) -> int:
    return -(-count // 8)


def _sizes(array: Array) -> tuple[int, int]:
    """With the zeros and without them. The second is no smaller unless it is worth using."""
    dtype, count = DType.of(array.dtype), int(np.count_nonzero(_nonzero(_elements(array))))
    plain, sparse = packed_bytes(array.size, dtype), _mask_bytes(array.size) + packed_bytes(count, dtype)
    return plain, sparse if sparse <= _SPARSE_SHARE * plain else plain


def _elements(array: Array) -> Array:
    """Each element's bits, as a row of unsigned words. So -0.0 is not taken for zero."""
    dtype, word = DType.of(array.dtype), min(array.itemsize, 8)
    words = np.ascontiguousarray(array).reshape(-1).view(f"u{word}").reshape(-1, array.itemsize // word)
    return words & (1 << dtype.bits) - 1 if dtype.is_sub_byte else words


def _nonzero(elements: Array) -> Array:
    found: Array = (elements[:, 0] != 0) | (elements[:, -1] != 0)
    return found


def _packed(elements: Array, dtype: DType) -> bytes:
    return (pack(elements, dtype.bits) if dtype.is_sub_byte else elements).tobytes()


def _unpacked(stored: Array, dtype: DType, count: int) -> Array:
    if stored.size != packed_bytes(count, dtype):
        raise ValueError("an array has the wrong length")
    if dtype.is_sub_byte:
        stored = unpack(stored, dtype.bits, count)
    elif dtype is DType.BOOL:
        return np.asarray(stored != 0)
    return stored.view(dtype.numpy)
