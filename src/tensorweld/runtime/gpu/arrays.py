"""Arrays that stay on a device between calls."""

from typing import Any, final

import numpy as np

from tensorweld.errors import ArgumentError
from tensorweld.ir.resident import Resident
from tensorweld.ir.types import Array, TensorType
from tensorweld.runtime.arguments import plain_array
from tensorweld.runtime.gpu import dlpack
from tensorweld.runtime.gpu.device import Device
from tensorweld.runtime.gpu.devices import open_device
from tensorweld.runtime.gpu.memory import Memory
from tensorweld.runtime.gpu.transfer import download, duplicate, upload
from tensorweld.target.gpu import VECTOR_BYTES


@final
class DeviceArray(Resident):
    """An array on a GPU, from `to_device` or from a call that was given one. `np.asarray` copies it back.

    On cuda, `torch.from_dlpack` and the like share its memory.
    """

    __slots__ = ("__weakref__", "_device", "_memory", "_type")

    def __init__(self, device: Device, memory: Memory, type: TensorType) -> None:
        if not isinstance(device, Device):
            raise ArgumentError("a DeviceArray is not made directly", fix="call tensorweld.to_device")
        self._device, self._memory, self._type = device, memory, type

    @property
    def shape(self) -> tuple[int, ...]:
        return self._type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._type.dtype.numpy

    def wait(self) -> "DeviceArray":
        """Returns the array once it has been computed. Only a timing needs this."""
        with self._device.active():
            self._device.wait()
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("an array on a device reaches NumPy only as a copy")
        with self._device.active():
            return np.asarray(download(self._device, self._memory, self._type), dtype)

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __repr__(self) -> str:
        return f"<tensorweld.DeviceArray {self._type} on {self._device}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        ordinal = self._device.ordinal
        return (dlpack.OPENCL, 0) if ordinal is None else (dlpack.CUDA, ordinal)

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> object:
        """`stream` is made to wait for the array: None or 1 is CUDA's default stream, and -1 is none."""
        device = self._device
        if device.ordinal is None or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("only an array on a cuda device can be shared, and only there; use np.asarray")
        with device.active():
            memory = duplicate(device, self._memory, self._type.nbytes) if copy else self._memory
            if stream != -1:
                device.hand_over(stream or 1)
        memory.is_shared = True
        return dlpack.lend(memory, memory.handle, self._type, device.ordinal)


def to_device(array: object, backend: str = "cuda") -> DeviceArray:
    """Copies an array to the device of "cuda" or "opencl". One that is there already is shared, by DLPack."""
    device = open_device(backend)
    with device.active():
        if (there := already_on(device, array)) is not None:
            return there
        host = plain_array(array)
        return DeviceArray(device, upload(device, host, "an array"), TensorType.of(host))


def already_on(device: Device, array: object) -> DeviceArray | None:
    """None for an array that the host holds."""
    if isinstance(array, DeviceArray):
        if array._device is not device:
            fix = "copy it with tensorweld.to_device(np.asarray(array), backend)"
            raise ArgumentError(f"the array is on {array._device}, not on {device}", fix=fix)
        return array
    if (ordinal := dlpack.cuda_ordinal(array)) is None:
        return None
    if ordinal != device.ordinal:
        fix = 'use backend="cuda" with TENSORWELD_DEVICE set to that number, or move the array'
        raise ArgumentError(f"the array is on cuda device {ordinal}, not on {device}", fix=fix)
    capsule, address, type = dlpack.borrow(array, device.stream)
    memory = Memory(address, type.nbytes, capsule)
    if address % VECTOR_BYTES or not type.nbytes:  # Kernels rely on aligned buffers.
        memory = duplicate(device, memory, type.nbytes)
        device.wait()
    return DeviceArray(device, memory, type)


def beside(array: DeviceArray, host: Array) -> DeviceArray:
    """A copy on the same device."""
    with array._device.active():
        return DeviceArray(array._device, upload(array._device, host, "an array"), TensorType.of(host))


def parts_of(array: DeviceArray) -> tuple[Memory, TensorType]:
    return array._memory, array._type
