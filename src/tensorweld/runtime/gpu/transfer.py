"""Copies arrays to a device and back."""

import numpy as np

from tensorweld.errors import LimitError
from tensorweld.ir.types import Array, TensorType
from tensorweld.runtime.arguments import dense
from tensorweld.runtime.gpu.device import Device
from tensorweld.runtime.gpu.memory import Memory
from tensorweld.runtime.weights import Weight, resident


def upload(device: Device, array: Array, purpose: str, *, is_reusable: bool = True) -> Memory:
    memory = device.allocator.allocate(array.nbytes, purpose, is_reusable=is_reusable)
    if array.nbytes:
        device.write(memory.handle, _bytes(dense(array)))
    return memory


def download(device: Device, memory: Memory, type: TensorType) -> Array:
    try:
        array = np.empty(type.shape, type.dtype.numpy)
    except MemoryError:
        raise LimitError(f"out of memory: the host has no room for a copy of {type}") from None
    if array.nbytes:
        device.read(memory.handle, 0, _bytes(array))
    return array


def duplicate(device: Device, memory: Memory, nbytes: int) -> Memory:
    copy = device.allocator.allocate(nbytes, "a copy of an array")
    if nbytes:
        device.copy(memory.handle, copy.handle, nbytes)
    return copy


def resident_weight(device: Device, weight: Weight) -> Memory:
    """All the programs on a device share one copy of each, and the host keeps none for them."""
    key = weight.type, weight.digest
    if (memory := device.weights.get(key)) is None:
        memory = device.weights[key] = upload(device, resident(weight), "weights", is_reusable=False)
    return memory


def _bytes(array: Array) -> Array:
    """The types that NumPy lacks have no buffer protocol."""
    return array.reshape(-1).view(np.uint8)
