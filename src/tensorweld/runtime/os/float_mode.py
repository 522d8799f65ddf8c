"""Sets aside a thread's floating-point mode, so that results are IEEE 754's whoever asks for them.

XLA flushes subnormals while it runs a callback, and so does any thread after `torch.set_flush_denormal(True)`
or after loading a library that was linked with -ffast-math. New threads inherit the mode.
"""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Final, NamedTuple

_LIBC = ctypes.CDLL(None)
_FE_DFL_ENV = ctypes.c_void_p(-1)
_Environment = ctypes.c_int64 * 8  # Room for a fenv_t.


class Register(NamedTuple):
    """Where native code finds the mode. The first two are LLVM's intrinsics."""

    read: str
    write: str
    type: str  # Of what they give and take. With "ptr", both go through an i32 in memory.
    controls: int  # The bits that say how to round, flush and trap.
    default: int  # Their values.


# WebAssembly has only the one mode.
REGISTERS: Final[Mapping[str, Register]] = {
    "x86_64": Register("llvm.x86.sse.stmxcsr", "llvm.x86.sse.ldmxcsr", "ptr", 0xFFC0, 0x1F80),
    "aarch64": Register("llvm.aarch64.get.fpcr", "llvm.aarch64.set.fpcr", "i64", 0x07C8_9F07, 0),
    "thumbv7em": Register("llvm.arm.get.fpscr", "llvm.arm.set.fpscr", "i32", 0x07C0_0000, 0),
    "riscv64": Register("llvm.get.rounding", "llvm.set.rounding", "i32", 7, 1),
}


@contextmanager
def ieee_mode() -> Iterator[None]:
    """For Python code. What it computes while compiling is kept, and used by other threads and processes."""
    saved = _Environment()
    _LIBC.fegetenv(saved)
    try:
        _LIBC.fesetenv(_FE_DFL_ENV)
        yield
    finally:
        _LIBC.fesetenv(saved)
