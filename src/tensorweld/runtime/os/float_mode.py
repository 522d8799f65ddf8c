"""Sets aside a thread's floating-point mode, so that results are IEEE 754's whoever asks for them.

XLA flushes subnormals while it runs a callback, and so does any thread after `torch.set_flush_denormal(True)`
or after loading a library that was linked with -ffast-math. New threads inherit the mode.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_LIBC = ctypes.CDLL(None)
_FE_DFL_ENV = ctypes.c_void_p(-1)
_Environment = ctypes.c_int64 * 8  # Room for a fenv_t.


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
