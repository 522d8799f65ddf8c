"""Lets NumPy itself make a call whose arrays are all concrete, and notes what memory the results share."""

import array
import mmap
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.array import Traced, adopted, fresh
from tensorweld.frontends.numpy.conversion import (
    Arguments,
    Named,
    mapped,
)
from tensorweld.frontends.numpy.layout import Layout


def eagerly(function: Any, arguments: Arguments, named: Named) -> Any:
    given: list[tuple[Any, Traced | None]] = []

    def unwrap(x: Any) -> Any:
        if isinstance(x, Traced | np.ndarray):
            given.append((x.concrete(), x) if isinstance(x, Traced) else (x, None))
            return given[-1][0]
        return x

    def wrap(result: Any) -> Any:
        if type(result) is not np.ndarray:
            return result
        for memory, source in given:
            if result is memory and source is not None:
                return source
            if source is None and np.may_share_memory(result, memory):
                return adopted(result, is_outside=True)
            if source is not None and np.may_share_memory(result, memory):
                return _shared(result, memory, source)
        # It may be a view of another library's array, or of a bytearray.
        return adopted(result, is_outside=result.base is not None and any(map(_has_memory, arguments)))

    return mapped(wrap, function(*mapped(unwrap, arguments), **mapped(unwrap, named)))


def _shared(result: Any, memory: Any, source: Traced) -> Any:
    if result.dtype != source.dtype:
        made = fresh(result.copy())
        made.buffer.entangle(source.buffer)
        return made
    size = source.buffer.dtype.itemsize
    offset = source.layout.offset + (result.ctypes.data - memory.ctypes.data) // size
    view = source.viewed(Layout(result.shape, tuple(stride // size for stride in result.strides), offset))
    view.is_writable = result.flags.writeable or (source.is_writable and not memory.flags.writeable)
    return view


def _has_memory(x: Any) -> bool:
    is_buffer = isinstance(x, bytearray | memoryview | array.array | mmap.mmap)
    return is_buffer or (
        hasattr(x, "__array__") and not isinstance(x, Traced | np.ndarray | np.generic | type)
    )
