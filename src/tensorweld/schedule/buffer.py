"""Places in memory."""

from dataclasses import dataclass
from enum import Enum, auto

from tensorweld.ir.sizes import Size, before_call, is_symbolic, larger

ALIGNMENT = 64
PRIVATE_BYTES = 128  # The largest buffer that is worth trying to keep in registers.


class Space(Enum):
    INPUT = auto()  # `at` counts the program's arguments,
    OUTPUT = auto()  # its results,
    WEIGHT = auto()  # its constants,
    PARAMETER = auto()  # or the buffers that a kernel is launched with.
    ARENA = auto()  # `at` is a byte offset in the scratch memory that all threads share,
    LOCAL = auto()  # or in one thread's part of it.
    SHARED = auto()  # On a GPU, `at` is a byte offset in the memory that a block's threads share.
    SIZES = auto()  # The call's table of symbolic sizes.
    PRIVATE = auto()  # `at` tells apart a function's small buffers, which may live in registers.

    __hash__ = object.__hash__


@dataclass(frozen=True, slots=True)
class Buffer:
    """Untyped bytes. Loads and stores count their index in elements of the type they move."""

    space: Space
    at: int
    nbytes: int

    def overlaps(self, other: "Buffer") -> bool:
        """Two inputs may share memory all the same, if neither is written."""
        # Slots of symbolic size share a bin of the arena, or else nothing.
        is_packed = self.space is other.space and self.space in (Space.ARENA, Space.LOCAL)
        if is_packed and not is_symbolic((self.nbytes, other.nbytes)):
            return self.at < other.at + other.nbytes and other.at < self.at + self.nbytes
        return self.space is other.space and self.at == other.at


SIZES = Buffer(Space.SIZES, 0, 0)


def aligned(nbytes: int) -> int:
    """A symbolic size gets room for its bound, and some at least: a load out of range reads the start."""
    if isinstance(nbytes, Size):
        return (larger(before_call(nbytes), 0) // ALIGNMENT + 1) * ALIGNMENT
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
