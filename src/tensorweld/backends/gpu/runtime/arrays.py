"""Arrays that stay on a device between calls, and sharing their memory with other libraries by DLPack."""

import ctypes
import math
from typing import Any, Final, NamedTuple, final

import numpy as np

from tensorweld.backends.gpu.runtime.device import Device, Memory, download, duplicate, open_device, upload
from tensorweld.backends.gpu.target import VECTOR_BYTES
from tensorweld.errors import ArgumentError
from tensorweld.ir.types import Array, DType, Kind, Resident, TensorType
from tensorweld.runtime.arguments import plain_array

# DLPack's numbers for devices and element types, and its structure, as in dlpack.h.
CUDA: Final = 2
OPENCL: Final = 4
_CODES: Final = {Kind.SIGNED: 0, Kind.UNSIGNED: 1, Kind.FLOAT: 2, Kind.COMPLEX: 5, Kind.BOOL: 6}
_BFLOAT: Final = 4


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Borrowed(NamedTuple):
    """The capsule is never marked as used, so dropping it gives the memory back to its owner."""

    capsule: object
    address: int
    type: TensorType


def _spelling(dtype: DType) -> tuple[int, int] | None:
    if dtype is DType.BF16:
        return _BFLOAT, 16
    is_plain = not dtype.is_sub_byte and not (dtype.is_float and dtype.bits < 16)
    return (_CODES[dtype.kind], 8 * dtype.itemsize) if is_plain else None


def cuda_ordinal(x: Any) -> int | None:
    """That of the GPU which holds another library's array."""
    if type(x) is np.ndarray or not hasattr(type(x), "__dlpack_device__"):
        return None
    kind, ordinal = x.__dlpack_device__()
    return int(ordinal) if kind == CUDA else None


def borrow(x: Any, stream: int) -> Borrowed:
    """The owner makes `stream` wait until the array is ready."""
    try:
        capsule = x.__dlpack__(stream=stream)
        tensor = _Tensor.from_address(_pointer(capsule, b"dltensor"))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"an object of type {type(x).__name__} cannot lend its memory: {error}"
        ) from error
    dtype = next((each for each in DType if _spelling(each) == (tensor.code, tensor.bits)), None)
    if dtype is None or tensor.lanes != 1:
        raise ArgumentError(
            f"DLPack's type {tensor.code} of {tensor.bits} bits is not one that can be shared"
        )
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    for axis, size in enumerate(shape if tensor.strides and all(shape) else ()):
        if size > 1 and tensor.strides[axis] != math.prod(shape[axis + 1 :]):
            raise ArgumentError("a device array must be dense and row-major", fix="pass a contiguous copy")
    return Borrowed(capsule, (tensor.data or 0) + tensor.byte_offset, TensorType(dtype, shape))


class _Lent:
    def __init__(self, owner: object, address: int, type: TensorType) -> None:
        self.owner = owner
        typestr = "<c16" if type.dtype.itemsize == 16 else f"<u{type.dtype.itemsize}"
        self.__array_interface__ = {
            "data": (address, False),
            "shape": type.shape,
            "typestr": typestr,
            "version": 3,
        }


def lend(owner: object, address: int, type: TensorType, ordinal: int) -> object:
    """NumPy makes the capsule, of an array that it never reads: its deleter is safe from any thread."""
    if (spelling := _spelling(type.dtype)) is None:
        raise BufferError(f"{type.dtype} cannot be shared through DLPack")
    capsule = np.asarray(_Lent(owner, address, type)).__dlpack__()
    tensor = _Tensor.from_address(_pointer(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = CUDA, ordinal
    tensor.code, tensor.bits = spelling
    return capsule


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
        return (OPENCL, 0) if ordinal is None else (CUDA, ordinal)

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
        return lend(memory, memory.handle, self._type, device.ordinal)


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
    if (ordinal := cuda_ordinal(array)) is None:
        return None
    if ordinal != device.ordinal:
        fix = 'use backend="cuda" with TENSORWELD_DEVICE set to that number, or move the array'
        raise ArgumentError(f"the array is on cuda device {ordinal}, not on {device}", fix=fix)
    capsule, address, type = borrow(array, device.stream)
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
