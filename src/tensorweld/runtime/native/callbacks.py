"""The target of custom calls to Python. It takes the GIL, and leaves any exception for the caller."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Final

import numpy as np

from tensorweld.ir.callbacks import Callback
from tensorweld.ir.types import Array, TensorType
from tensorweld.runtime.builder import WORD, Builder, Word
from tensorweld.runtime.loader import once
from tensorweld.runtime.native import cpython
from tensorweld.runtime.native.linking import Permanent
from tensorweld.runtime.native.records import Context, Tables
from tensorweld.runtime.native.signals import release_gil, take_gil


def resolve(tables: Tables, target: str, attributes: Sequence[int]) -> tuple[int, int]:
    """The state is a Python function of the address of the call's buffers."""
    return _address(), tables.keep(functools.partial(call_on_buffers, Callback.find(target, attributes)))


def call_on_buffers(callback: Callback, buffers: int) -> None:
    outputs = buffers + len(callback.operands) * WORD
    if callback.is_open:
        callback = callback.sized(*arrays_at(outputs - WORD, callback.operands[-1:]))
    results = callback.call(arrays_at(buffers, callback.operands))
    for place, result in zip(arrays_at(outputs, callback.results), results, strict=True):
        place[...] = result


def arrays_at(buffers: int, types: Sequence[TensorType]) -> list[Array]:
    """Views of the data that a table of pointers points to."""
    return list(map(_array_at, (ctypes.c_size_t * len(types)).from_address(buffers), types))


def _array_at(address: int, type: TensorType) -> Array:
    memory = (ctypes.c_char * type.nbytes).from_address(address)
    return np.ndarray(type.shape, type.dtype.numpy, memoryview(memory))


def call_python(b: Builder, function: Word, context: Word, buffers: Word) -> Word:
    take_gil(b, context)
    context[Context.RAISED] = True
    address = cpython.call(b, "PyLong_FromVoidPtr", buffers)
    with b.when(address):
        result = cpython.call(b, "PyObject_CallOneArg", function, address)
        cpython.call(b, "Py_DecRef", address)
        with b.when(result):
            cpython.call(b, "Py_DecRef", result)
            context[Context.RAISED] = False
    with b.when(context[Context.THREAD_STATE]):
        release_gil(b, context)
    return context[Context.RAISED]


CALLBACK_CODE: Final = Permanent(call_python)


@once
def _address() -> int:
    return CALLBACK_CODE.load()[0]
