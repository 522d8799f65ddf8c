"""What CUDA C++ and OpenCL C spell differently."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from tensorweld.ir.types import DType
from tensorweld.kernels.gpu.grid import Grid
from tensorweld.memory.buffer import Space


class Dialect(ABC):
    """A kernel's buffers are the byte pointers `p0`, `p1` and so on, and `shared`.

    Types and functions have the same names in both: `u8`, `f32x4`, `floor_f64`.
    """

    prelude: str
    function: str  # What a function's definition starts with,
    routine: str  # that of one which is kept out of line,
    table: str  # and a constant table's.
    long_suffix: str  # Of a 64-bit literal.
    block: str
    thread: str
    barrier: str
    builtins: Mapping[str, str]  # The language's own name for a function.
    helpers: Mapping[str, str]  # The definition of a function that the language lacks.

    @abstractmethod
    def typedef(self, name: str, dtype: DType, lanes: int) -> str:
        """Buffers are untyped, so that an access of any type may alias one of any other."""

    @abstractmethod
    def head(self, name: str, grid: Grid, lane_words: int) -> tuple[str, list[str]]:
        """A kernel's signature and first lines. Each thread hands at most `lane_words` U32s to its warp."""

    @abstractmethod
    def load(self, type: str, space: Space, base: str, offset: str) -> str: ...

    @abstractmethod
    def store(self, type: str, space: Space, base: str, offset: str, value: str) -> str: ...

    @abstractmethod
    def pack(self, type: str, lanes: Sequence[str]) -> str: ...

    @abstractmethod
    def across_warp(self, arguments: Sequence[str]) -> Sequence[str]:
        """All the arguments of a helper in which a warp's threads work together."""
