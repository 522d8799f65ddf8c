"""Reads and makes DLPack capsules for CUDA memory, as dlpack.h lays them out."""

import ctypes
import math
from typing import Any, Final, NamedTuple

import numpy as np

from tensorweld.errors import ArgumentError
from tensorweld.ir.types import DType, Kind, TensorType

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
