"""Element types and tensor types."""

import functools
import math
import sys
from dataclasses import dataclass
from enum import Enum, Flag, auto
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorweld.ir.sizes import estimate, is_symbolic

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[int, ...]


class Kind(Flag):
    BOOL = auto()
    SIGNED = auto()
    UNSIGNED = auto()
    FLOAT = auto()
    COMPLEX = auto()
    INTEGER = SIGNED | UNSIGNED
    BITS = BOOL | INTEGER
    INEXACT = FLOAT | COMPLEX
    NUMBER = INTEGER | INEXACT
    ANY = BOOL | NUMBER


class DType(Enum):
    """An element type: its StableHLO name, kind, width in bits and NumPy name.

    The types that NumPy lacks come from ml_dtypes. Importing that can take over a second, so it waits
    until one of them is used.
    """

    BOOL = "i1", Kind.BOOL, 1, "bool"
    I2 = "i2", Kind.SIGNED, 2, "int2"
    I4 = "i4", Kind.SIGNED, 4, "int4"
    I8 = "i8", Kind.SIGNED, 8, "int8"
    I16 = "i16", Kind.SIGNED, 16, "int16"
    I32 = "i32", Kind.SIGNED, 32, "int32"
    I64 = "i64", Kind.SIGNED, 64, "int64"
    U2 = "ui2", Kind.UNSIGNED, 2, "uint2"
    U4 = "ui4", Kind.UNSIGNED, 4, "uint4"
    U8 = "ui8", Kind.UNSIGNED, 8, "uint8"
    U16 = "ui16", Kind.UNSIGNED, 16, "uint16"
    U32 = "ui32", Kind.UNSIGNED, 32, "uint32"
    U64 = "ui64", Kind.UNSIGNED, 64, "uint64"
    F4E2M1FN = "f4E2M1FN", Kind.FLOAT, 4, "float4_e2m1fn"
    F8E3M4 = "f8E3M4", Kind.FLOAT, 8, "float8_e3m4"
    F8E4M3 = "f8E4M3", Kind.FLOAT, 8, "float8_e4m3"
    F8E4M3FN = "f8E4M3FN", Kind.FLOAT, 8, "float8_e4m3fn"
    F8E4M3FNUZ = "f8E4M3FNUZ", Kind.FLOAT, 8, "float8_e4m3fnuz"
    F8E4M3B11FNUZ = "f8E4M3B11FNUZ", Kind.FLOAT, 8, "float8_e4m3b11fnuz"
    F8E5M2 = "f8E5M2", Kind.FLOAT, 8, "float8_e5m2"
    F8E5M2FNUZ = "f8E5M2FNUZ", Kind.FLOAT, 8, "float8_e5m2fnuz"
    F8E8M0FNU = "f8E8M0FNU", Kind.FLOAT, 8, "float8_e8m0fnu"
    BF16 = "bf16", Kind.FLOAT, 16, "bfloat16"
    F16 = "f16", Kind.FLOAT, 16, "float16"
    F32 = "f32", Kind.FLOAT, 32, "float32"
    F64 = "f64", Kind.FLOAT, 64, "float64"
    C64 = "complex<f32>", Kind.COMPLEX, 64, "complex64"
    C128 = "complex<f64>", Kind.COMPLEX, 128, "complex128"

    def __init__(self, spelling: str, kind: Kind, bits: int, numpy_name: str) -> None:
        self.spelling = spelling
        self.kind = kind
        self.bits = bits
        self.numpy_name = numpy_name
        self.is_extension = not hasattr(np, numpy_name)
        self.itemsize = max(1, bits // 8)  # Types narrower than a byte take one each, as in NumPy.
        self.is_float = kind is Kind.FLOAT
        self.is_complex = kind is Kind.COMPLEX
        self.is_signed = kind is Kind.SIGNED
        self.is_integer = kind in Kind.INTEGER
        self.is_narrow_float = self.is_float and bits < 32
        self.is_sub_byte = 1 < bits < 8  # A number in the low bits of its byte. A bool is the whole byte.
        self.saturates = self.is_float and bits < 8  # It has neither an infinity nor a NaN to overflow to.

    __hash__ = object.__hash__  # Enum's own is written in Python, and types are hashed constantly.

    def __str__(self) -> str:
        return self.spelling

    __repr__ = __str__

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(getattr(self._home(), self.numpy_name))
        return dtype

    @property
    def finfo(self) -> Any:
        """The precision and range of a float type, as `np.finfo` gives them."""
        return self._home().finfo(self.numpy)

    def _home(self) -> Any:
        if not self.is_extension:
            return np
        import ml_dtypes

        return ml_dtypes

    @staticmethod
    def of(dtype: np.dtype[Any]) -> "DType":
        if dtype not in _BY_NUMPY and "ml_dtypes" in sys.modules:
            _BY_NUMPY.update({each.numpy: each for each in DType})
        return _BY_NUMPY[dtype]

    @staticmethod
    def sized(kind: Kind, bits: int) -> "DType":
        """The integer, complex or IEEE float type of this width."""
        return _BY_SIZE[kind, bits]

    @property
    def real(self) -> "DType":
        """The type of each part of a complex number; any other type itself."""
        return DType.sized(Kind.FLOAT, self.bits // 2) if self.is_complex else self

    @property
    def accumulator(self) -> "DType":
        """The type that sums of this one are kept in. In f16, 2048 + 1 rounds back to 2048."""
        return DType.F32 if self.is_narrow_float else self

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type or bool."""
        if self.is_signed:
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1


_BY_NUMPY = {dtype.numpy: dtype for dtype in DType if not dtype.is_extension}


_BY_SIZE = {(dtype.kind, dtype.bits): dtype for dtype in DType}


@dataclass(frozen=True, slots=True)
class TensorType:
    """A dimension may be a `Size`, which is known only at run time."""

    dtype: DType
    shape: Shape = ()

    @staticmethod
    def of(array: Array) -> "TensorType":
        return TensorType(DType.of(array.dtype), array.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_static(self) -> bool:
        return not is_symbolic(self.shape)

    @property
    def typical(self) -> "TensorType":
        """The type that plans are made for. It may guide a choice, but no result may depend on it."""
        return TensorType(self.dtype, tuple(map(estimate, self.shape))) if is_symbolic(self.shape) else self

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    __repr__ = __str__


def other_axes(rank: int, *taken: Axes) -> Axes:
    """The axes below `rank` that are in none of `taken`, in order."""
    used = set[int]().union(*taken)
    return tuple([axis for axis in range(rank) if axis not in used])


def pick(shape: Shape, axes: Axes) -> Shape:
    return tuple([shape[axis] for axis in axes])


class Resident:
    """An array that is not in the host's memory, as front ends see it.

    It has a `shape` and a `dtype`, and `np.asarray` copies it to the host.
    """

    __slots__ = ()
    flags = SimpleNamespace(c_contiguous=True, writeable=True)
