"""Memory for scratch and results, kept between calls because fresh pages are slow to fault in.

A block is a byte array, and a function has a pool of them for its scratch and one for each result. A call
that uses a block as scratch holds a reference to it, and a result has it as its base. So a block is free
exactly when its pool holds the only reference, and Python's reference counting does the rest: a result
outlives its function, and dropping the function frees what is unused.

All the pools in the process share one bound. It is enforced whenever a pool needs another block, by taking
a free one from another function or else by emptying the pools of those that have gone longest without
needing one. None of that takes a lock: a race can only lose a block or miscount it.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from tensorweld.ir.types import Array
from tensorweld.runtime.abi import ALIGNMENT
from tensorweld.runtime.builder import WORD, Builder, Word
from tensorweld.runtime.native import cpython
from tensorweld.runtime.native.cpython import List, Ndarray, Object
from tensorweld.runtime.native.records import BufferPool, Tables
from tensorweld.runtime.os.machine import HUGE_PAGE, map_huge_pages

# A function keeps the memory of a few calls' results, and apart from that their scratch.
# `y = f(y)` needs two calls' worth, and concurrent callers need more. One scratch is kept at any size.
RETAINED_CALLS: Final = 4
RETAINED_BYTES: Final = 1 << 30
# All functions together keep this many of the largest one's calls, or this many bytes if that is more.
SHARED_CALLS: Final = 3
SHARED_BYTES: Final = 128 << 20
_UNCOUNTED_BYTES: Final = 128 << 10  # Of each call's blocks. Counting them would cost more than making them.
_SMALL_BLOCKS: Final = 8  # In a pool whose blocks differ in length.

_BYTE: Final = np.dtype(np.uint8)
_counted: dict[int, "weakref.ref[BufferPools]"] = {}  # By `id`, in the order in which they last took a block.


class BufferPools:
    """The pools of one function."""

    def __init__(self, tables: Tables, scratch_bytes: int, result_bytes: Sequence[int]) -> None:
        self.call_bytes = scratch_bytes + sum(result_bytes)
        self.held_bytes = 0
        self._least_counted = _UNCOUNTED_BYTES // (1 + len(result_bytes))
        self._counted_pools: list[list[Array]] = []
        self.scratch = self._add(tables, scratch_bytes, max(1, _retained(scratch_bytes)))
        self._retained_results = _retained(sum(result_bytes))

    def for_result(self, tables: Tables, nbytes: int) -> int:
        return self._add(tables, nbytes, self._retained_results)

    def _add(self, tables: Tables, nbytes: int, count: int) -> int:
        """The address of an empty BufferPool that keeps up to `count` blocks with room for `nbytes`."""
        pool: list[Array] = []
        if is_counted := nbytes > self._least_counted:
            self._counted_pools.append(pool)
        refill = functools.partial(self._refill if is_counted else _refill_small, pool, nbytes, count)
        return _pool_record(tables, pool, refill)

    def _refill(self, pool: list[Array], nbytes: int, count: int) -> Array:
        # The oldest block is the likeliest to be one that the user is keeping for good.
        self._replace(pool, pool[len(pool) >= count :])
        others = [x for x in _all_counted() if x is not self]
        total = nbytes + sum(x.held_bytes for x in (self, *others))
        may_take = 2 * total > SHARED_BYTES and nbytes >= HUGE_PAGE  # `malloc` passes on smaller blocks.
        taken = (x._give_up(nbytes) for x in others if may_take)
        if (block := next((x for x in taken if x is not None), None)) is None:
            largest = max(x.call_bytes for x in (self, *others))
            _free(others, total - max(SHARED_BYTES, min(SHARED_CALLS * largest, largest + RETAINED_BYTES)))
            block = map_huge_pages(nbytes) if nbytes >= HUGE_PAGE else np.empty(nbytes + ALIGNMENT, _BYTE)
        self._replace(pool, [*pool, block][-count:] if count else [])
        _counted.pop(id(self), None)
        _counted[id(self)] = weakref.ref(self)
        return block

    def _replace(self, pool: list[Array], blocks: Sequence[Array]) -> None:
        self.held_bytes += sum(map(len, blocks)) - sum(map(len, pool))
        pool[:] = blocks

    def _give_up(self, nbytes: int) -> Array | None:
        """A free block that has room for `nbytes`, and not far more."""
        for pool in self._counted_pools:
            blocks = pool[:]
            for at in range(len(blocks)):
                # The references are the pool's, the copy's and the argument. Only the second count is sure.
                if nbytes <= len(blocks[at]) <= 2 * nbytes and blocks[at].base is not None:  # It is mapped.
                    if sys.getrefcount(blocks[at]) == 3:
                        self._replace(pool, blocks[:at] + blocks[at + 1 :])
                    if sys.getrefcount(blocks[at]) == 2:
                        return blocks[at]
        return None

    def empty(self) -> None:
        for pool in self._counted_pools:
            pool.clear()
        self.held_bytes = 0


class SizedPools(BufferPools):
    """The pools of a function with symbolic sizes, whose blocks are of any length.

    A new block is half as long again as was asked for, so an array that grows at each call seldom needs
    another. What is never touched takes no memory.
    """

    def __init__(self, tables: Tables) -> None:
        super().__init__(tables, 0, ())
        self._asked: dict[int, int] = {}  # The bytes that each pool was last asked for, by its `id`.
        self.scratch = self.new(tables)

    def new(self, tables: Tables) -> int:
        pool: list[Array] = []
        self._counted_pools.append(pool)
        return _pool_record(tables, pool, functools.partial(self._refill_sized, pool))

    def _refill_sized(self, pool: list[Array], nbytes: int) -> Array:
        self.call_bytes += nbytes - self._asked.get(id(pool), 0)
        self._asked[id(pool)], length = nbytes, nbytes + nbytes // 2 + ALIGNMENT
        if all(len(block) < nbytes for block in pool):  # The sizes are growing, so these will not be wanted.
            self._replace(pool, [])
        if length > _UNCOUNTED_BYTES:
            return self._refill(pool, length, max(1, _retained(nbytes)))
        block = np.empty(length + ALIGNMENT, _BYTE)
        self._replace(pool, [*pool, block][-_SMALL_BLOCKS:])
        return block


def _pool_record(tables: Tables, pool: list[Array], refill: Callable[..., Array]) -> int:
    fields = {BufferPool.BLOCKS: tables.keep(pool), BufferPool.REFILL: tables.keep(refill)}
    return tables.record(BufferPool, fields)


def _retained(nbytes: int) -> int:
    return min(RETAINED_CALLS, RETAINED_BYTES // max(1, nbytes))


def _refill_small(pool: list[Array], nbytes: int, count: int) -> Array:
    pool.append(block := np.empty(nbytes + ALIGNMENT, _BYTE))
    if len(pool) > count:
        del pool[:1]
    return block


def _all_counted() -> list[BufferPools]:
    found = []
    for key, reference in _counted.copy().items():
        if (pools := reference()) and pools.held_bytes:
            found.append(pools)
        else:
            _counted.pop(key, None)
    return found


def _free(oldest_first: Sequence[BufferPools], nbytes: int) -> None:
    for pools in oldest_first:
        if nbytes <= 0:
            return
        nbytes -= pools.held_bytes
        pools.empty()


def take_block(b: Builder, pool: Word) -> Word:
    """A new reference to a block that nothing else uses, or null with an exception set."""
    blocks = pool[BufferPool.BLOCKS]
    with b.loop(blocks[List.LENGTH]) as index:
        block = blocks[List.ITEMS][index * WORD]
        with b.when(block.load_int(Object.REFERENCES).equals(1)):
            b.give(cpython.call(b, "Py_NewRef", block))
    return cpython.call(b, "PyObject_CallNoArgs", pool[BufferPool.REFILL])


def take_sized_block(b: Builder, pool: Word, least: Word, most: Word) -> Word:
    """The same, for a block with room for `least` bytes, and for little more than `most`."""
    blocks = pool[BufferPool.BLOCKS]
    with b.loop(blocks[List.LENGTH]) as index:
        block = blocks[List.ITEMS][index * WORD]
        room = block[Ndarray.SHAPE][0] - ALIGNMENT
        with b.when(block.load_int(Object.REFERENCES).equals(1) & (room >= least) & (room <= most)):
            b.give(cpython.call(b, "Py_NewRef", block))
    nbytes = cpython.call(b, "PyLong_FromLong", least)
    with b.when(nbytes.equals(0)):
        b.give(0)
    block = cpython.call(b, "PyObject_CallOneArg", pool[BufferPool.REFILL], nbytes)
    cpython.call(b, "Py_DecRef", nbytes)
    return block


def aligned_data(block: Word) -> Word:
    return (block[Ndarray.DATA] + (ALIGNMENT - 1)) & -ALIGNMENT
