"""Elements of 2 or 4 bits as files hold them: several to a byte, the first in the lowest bits."""

import numpy as np

from tensorweld.ir.types import Array, DType


def packed_bytes(count: int, dtype: DType) -> int:
    return -(-count * dtype.bits // 8) if dtype.is_sub_byte else count * dtype.itemsize


def pack(fields: Array, bits: int) -> Array:
    """From bytes that hold one element each, and nothing above it. Zeros fill up the last byte."""
    fields = np.pad(fields.reshape(-1), (0, -fields.size % (8 // bits)))
    packed = np.zeros(fields.size * bits // 8, np.uint8)
    for at in range(8 // bits):
        packed |= fields[at :: 8 // bits] << at * bits
    return packed


def unpack(packed: Array, bits: int, count: int) -> Array:
    """The first `count` elements along the last axis, in a byte each."""
    fields = np.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)[..., :count]
