"""The records that native code reads, and the Python side that fills them in."""

import array
from collections.abc import Iterable, Mapping
from enum import IntEnum, auto
from typing import TypeVar

from tensorweld.runtime import abi
from tensorweld.runtime.builder import WORD


class Record(IntEnum):
    """A struct of words. Each member is a field, and its value is the field's byte offset."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count * WORD


Field = TypeVar("Field", bound=Record)


class Context(Record):
    """One call in progress. It lives on the calling thread's stack."""

    PARALLEL_FOR = abi.CONTEXT_PARALLEL_FOR
    INTERRUPTED = abi.CONTEXT_INTERRUPTED
    CALLS = abi.CONTEXT_CALLS
    SIZES = abi.CONTEXT_SIZES
    THREADS = auto()
    THREAD_STATE = auto()  # Python's, while the GIL is released; null while it is held.
    NEXT_CHECK = auto()  # When to look for signals next, or zero before the first poll.
    RAISED = auto()  # Whether a signal handler or a callback has raised an exception.
    IS_SHARING = auto()  # Whether the pool is running one of its kernels.
    TRIALS = auto()  # This and the next two are set only for a program that has trials.
    LAUNCHES = auto()
    TIMED_FROM = auto()


class Program(Record):
    """All that the call path knows about one compiled program."""

    ENTRY = auto()
    INPUT_COUNT = auto()
    INPUTS = auto()  # Pointers to Tensors.
    OUTPUT_COUNT = auto()
    OUTPUTS = auto()  # Pointers to Tensors.
    WEIGHTS = auto()  # Pointers to data.
    SCRATCH = auto()  # A BufferPool.
    THREADS = auto()
    PARALLEL_FOR = auto()
    RELEASE_GIL = auto()
    CALLS = auto()  # The table of its custom calls.
    CONVERT = auto()  # The slow path: a Python function from any arguments to a tuple of fit arrays.
    OUT_OF_MEMORY = auto()  # The text of the error for a failed allocation.
    FAIL = auto()  # A Python function that raises the error for a status.


class Tensor(Record):
    DTYPE = auto()  # NumPy's dtype object.
    RANK = auto()
    SHAPE = auto()  # Points to RANK sizes.
    BUFFER_POOL = auto()  # Where a result's memory comes from, or null to let NumPy allocate it.
    NBYTES = auto()
    ALIAS = auto()  # The position of the input that is written here, be that this one or its result; or -1.


class BufferPool(Record):
    """Blocks of memory of one size, kept to be used again."""

    BLOCKS = auto()  # A Python list of byte arrays.
    REFILL = auto()  # A Python function that gives another block, for when none is free.


class Tables:
    """Lays out records in memory, and keeps them and all that they point to alive."""

    def __init__(self) -> None:
        self._kept: list[object] = []

    def keep(self, value: object) -> int:
        """The address of a Python object."""
        self._kept.append(value)
        return id(value)

    def words(self, values: Iterable[int]) -> int:
        """The address of an array of words."""
        memory = array.array("q", values)
        self.keep(memory)
        return memory.buffer_info()[0]

    def record(self, layout: type[Field], fields: Mapping[Field, int]) -> int:
        """The address of a record."""
        return self.words(fields[field] for field in layout)
