"""The C interfaces of Python and NumPy, as native code uses them. All of it needs the GIL."""

import ctypes
import sysconfig
from collections.abc import Callable
from enum import IntEnum
from typing import Any, Final

import numpy as np

from tensorweld.errors import LimitError, UnsupportedError
from tensorweld.runtime.builder import WORD, Builder, Operand, Word, keep_forever

TUPLE_ITEMS: Final = tuple.__basicsize__
BYTES_DATA: Final = bytes.__basicsize__ - 1
C_CONTIGUOUS: Final = 0x1
ALIGNED: Final = 0x100
WRITEABLE: Final = 0x400
_METH_FASTCALL = 0x80
_NUMPY_SLOTS = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}
_CLASSES = {each.__name__: each for each in (np.ndarray, MemoryError, LimitError, UnsupportedError)}


class Object(IntEnum):
    """Byte offsets in every Python object."""

    REFERENCES = 0  # Read it as an int: newer Pythons keep flags in the upper half.
    TYPE = 8


class List(IntEnum):
    """Byte offsets in a PyListObject."""

    LENGTH = 16
    ITEMS = 24


class Ndarray(IntEnum):
    """Byte offsets in a PyArrayObject. NumPy's own macros compile them into every extension."""

    DATA = 16
    RANK = 24  # An int.
    SHAPE = 32
    BASE = 48
    DTYPE = 56
    FLAGS = 64  # An int.


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def require_known_layout() -> None:
    if object.__basicsize__ != Ndarray.DATA or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise UnsupportedError(
            "compiled code cannot be called from this build of Python",
            fix='use a standard 64-bit CPython with the GIL, or pass backend="reference"',
        )


def call(b: Builder, name: str, *arguments: Operand) -> Word:
    """Call a function of Python's or NumPy's C API."""
    return b.call(b.external("python", name), *arguments)


def constant(b: Builder, value: type) -> Word:
    """The address of one of the classes that native code uses."""
    assert _CLASSES[value.__name__] is value
    return b.external("python", value.__name__)


def address_of(name: str) -> int:
    if name in _CLASSES:
        keep_forever(_CLASSES[name])
        return id(_CLASSES[name])
    return _numpy_function(name) if name in _NUMPY_SLOTS else _python_function(name)


def builtin_maker(name: str, address: int) -> Callable[[object], Callable[..., Any]]:
    """Gives a builtin function for each `self`, all running the METH_FASTCALL code at `address`."""
    definition = _MethodDef(name.encode(), address, _METH_FASTCALL, None)
    keep_forever(definition)
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_function = signature(_python_function("PyCFunction_NewEx"))
    return lambda self: new_function(ctypes.addressof(definition), self, None)


def _python_function(name: str) -> int:
    return ctypes.c_void_p.from_buffer(ctypes.pythonapi[name]).value or 0


def _numpy_function(name: str) -> int:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = np._core.multiarray._ARRAY_API  # type: ignore[attr-defined]
    table = signature(_python_function("PyCapsule_GetPointer"))(capsule, None)
    return ctypes.c_void_p.from_address(table + _NUMPY_SLOTS[name] * WORD).value or 0
