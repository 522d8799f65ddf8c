"""What the compiler needs to know about a GPU."""

import functools
from dataclasses import dataclass
from typing import Literal

from tensorweld.target import Target

VECTOR_BYTES = 16  # The widest load or store of one thread. Every buffer is aligned to it.


def in_vectors(nbytes: int) -> int:
    return -(-nbytes // VECTOR_BYTES) * VECTOR_BYTES


@dataclass(frozen=True, slots=True)
class Gpu:
    dialect: Literal["cuda", "opencl"]
    processors: int  # Each runs several blocks at once.
    shared_bytes: int  # The most that one block may have.
    bytes_per_cycle: float  # From main memory, for all the processors together.
    capability: int = 0  # CUDA's: 80 for sm_80.
    cache_bytes: int = 32 << 20  # What is written and read again without going to main memory.
    warp: int = 1  # How many neighbouring threads can exchange values directly.
    max_threads: int = 256  # In a block. A power of two.
    max_parameters: int = 60  # Buffers that one kernel can be given.
    has_doubles: bool = True
    has_fma: bool = True  # For f32, in hardware.
    has_exact_division: bool = True  # Whether f32 division and square root can be correctly rounded.

    @property
    def usual_threads(self) -> int:
        """In a block. With more, each has fewer registers."""
        return min(256, self.max_threads)

    @property
    def has_serial_loops(self) -> bool:
        """Whether barriers may be in loops and branches that depend on data. PoCL crashes on them."""
        return self.dialect == "cuda"

    @property
    def has_tensor_cores(self) -> bool:
        return self.capability >= 80

    @property
    def thread(self) -> Target:
        """One thread, as a scalar processor. The code for elements and math is generated for this."""
        return _thread(self.dialect, self.has_fma, self.has_doubles)


@functools.cache
def _thread(dialect: str, fma: bool, has_doubles: bool) -> Target:
    return Target(dialect, "", "+fp16", vector_bytes=0, registers=128, fma=fma, has_doubles=has_doubles)


A100 = Gpu("cuda", 108, 163 << 10, 1100, capability=80, warp=32, max_threads=1024, max_parameters=500)
