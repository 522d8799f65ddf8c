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


class _Register(NamedTuple):
    """LLVM text that reads a control register into the i32 `%mode`, and that writes `%mode` to it."""

    read: str
    write: str
    controls: int  # The bits that say how to round, flush and trap.
    default: int  # Their values.


_REGISTERS: Final[Mapping[str, _Register]] = {
    "x86_64": _Register(
        "%slot = alloca i32\ncall void @llvm.x86.sse.stmxcsr(ptr %slot)\n%mode = load i32, ptr %slot",
        "%slot = alloca i32\nstore i32 %mode, ptr %slot\ncall void @llvm.x86.sse.ldmxcsr(ptr %slot)",
        controls=0xFFC0,
        default=0x1F80,
    ),
    "aarch64": _Register(
        "%wide = call i64 @llvm.aarch64.get.fpcr()\n%mode = trunc i64 %wide to i32",
        "%wide = zext i32 %mode to i64\ncall void @llvm.aarch64.set.fpcr(i64 %wide)",
        controls=0x07C8_9F07,
        default=0,
    ),
    "thumbv7em": _Register(
        "%mode = call i32 @llvm.arm.get.fpscr()",
        "call void @llvm.arm.set.fpscr(i32 %mode)",
        controls=0x07C0_0000,
        default=0,
    ),
    "riscv64": _Register(
        "%mode = call i32 @llvm.get.rounding()",
        "call void @llvm.set.rounding(i32 %mode)",
        controls=7,
        default=1,
    ),
    "wasm32": _Register("%mode = add i32 0, 0", "", controls=0, default=0),  # It has only the one mode.
}


def mode_functions(architecture: str) -> str:
    """For native code, as LLVM text. `float_mode.enter` gives what `float_mode.leave` takes to undo it.

    The register is slow to write, so in the usual mode it is only read.
    """
    read, write, controls, default = _REGISTERS[architecture]
    return f"""
define internal void @float_mode.write(i32 %mode) noinline nounwind {{
{write}
  ret void
}}

define dso_local i64 @float_mode.enter() nounwind {{
{read}
  %controls = and i32 %mode, {controls}
  %usual = icmp eq i32 %controls, {default}
  br i1 %usual, label %keep, label %change
keep:
  ret i64 -1
change:
  %others = xor i32 %mode, %controls
  %wanted = or i32 %others, {default}
  call void @float_mode.write(i32 %wanted)
  %saved = zext i32 %mode to i64
  ret i64 %saved
}}

define dso_local i64 @float_mode.leave(i64 %saved) nounwind {{
  %kept = icmp slt i64 %saved, 0
  br i1 %kept, label %done, label %restore
restore:
  %mode = trunc i64 %saved to i32
  call void @float_mode.write(i32 %mode)
  br label %done
done:
  ret i64 0
}}
"""
