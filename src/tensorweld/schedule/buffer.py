"""Places in memory."""

from dataclasses import dataclass
from enum import Enum, auto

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
    PRIVATE = auto()  # `at` tells apart a function's small buffers, which may live in registers.


@dataclass(frozen=True, slots=True)
class Buffer:
    """Untyped bytes. Loads and stores count their index in elements of the type they move."""

    space: Space
    at: int
    nbytes: int

    def overlaps(self, other: "Buffer") -> bool:
        """Two inputs may share memory all the same, if neither is written."""
        if self.space is Space.ARENA and other.space is Space.ARENA:
            return self.at < other.at + other.nbytes and other.at < self.at + self.nbytes
        return self.space is other.space and self.at == other.at


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
