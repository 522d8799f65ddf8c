"""Memory for scratch and results, kept between calls because fresh pages are slow to fault in.

A block is a byte array. A call that uses one as scratch holds a reference to it, and a result has it
as its base. So a block is free exactly when its shelf holds the only reference, and Python's reference
counting does the rest: a result outlives its function, and dropping the function frees what is unused.
"""

import contextlib
import functools
import mmap
from collections.abc import Callable
from typing import Final

import numpy as np

from tensorweld.ir.types import Array
from tensorweld.runtime.abi import ALIGNMENT
from tensorweld.runtime.native import cpython
from tensorweld.runtime.native.builder import Builder, Word
from tensorweld.runtime.native.cpython import Ndarray, Object
from tensorweld.runtime.native.records import Shelf, Tables

HUGE_PAGE: Final = 2 << 20


def make_shelf(tables: Tables, nbytes: int, count: int) -> int:
    """The address of an empty Shelf that keeps up to `count` blocks with room for `nbytes`."""
    fields = {
        Shelf.BLOCKS: tables.keep([None] * count),
        Shelf.COUNT: count,
        Shelf.OLDEST: 0,
        Shelf.ALLOCATE: tables.keep(_allocator(nbytes)),
    }
    return tables.record(Shelf, fields)


def take_block(b: Builder, shelf: Word) -> Word:
    """A new reference to a block that nothing else uses, or null with an exception set."""
    blocks, count = shelf[Shelf.BLOCKS], shelf[Shelf.COUNT]
    with b.loop(count) as index:
        block = cpython.call(b, "PyList_GetItem", blocks, index)
        with b.when(block.load_int(Object.REFERENCES).equals(1)):  # None always has more.
            b.give(cpython.call(b, "Py_NewRef", block))
    block = cpython.call(b, "PyObject_CallNoArgs", shelf[Shelf.ALLOCATE])
    with b.when(block.differs(0) & (count > 0)):
        # The oldest block is the likeliest to be one that the user is keeping for good.
        oldest = shelf[Shelf.OLDEST]
        shelf[Shelf.OLDEST] = b.select(oldest + 1 < count, oldest + 1, 0)
        cpython.call(b, "PyList_SetItem", blocks, oldest, cpython.call(b, "Py_NewRef", block))
    return block


def aligned_data(block: Word) -> Word:
    return (block[Ndarray.DATA] + (ALIGNMENT - 1)) & -ALIGNMENT


def _allocator(nbytes: int) -> Callable[[], Array]:
    if nbytes >= HUGE_PAGE:
        return functools.partial(_map_huge_pages, nbytes)
    return functools.partial(np.empty, nbytes + ALIGNMENT, np.dtype(np.uint8))


def _map_huge_pages(nbytes: int) -> Array:
    """A block in a mapping of its own, which goes straight back to the system when it is freed."""
    try:
        memory = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    start = -np.frombuffer(memory, np.uint8).ctypes.data % HUGE_PAGE
    with contextlib.suppress(OSError):  # The kernel may have been built without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    # Not a slice of a larger array: NumPy would make that one, and not the block, each result's base.
    return np.frombuffer(memory, np.uint8, nbytes, start)
