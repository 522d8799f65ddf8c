"""The contract between generated code and the runtime.

A compiled program is one function:

    i32 entry(ptr inputs, ptr outputs, ptr weights, ptr scratch, ptr context)

`inputs`, `outputs` and `weights` (the program's constants) are arrays of pointers to C-contiguous,
naturally aligned data; a complex number is aligned like one of its parts. On x86-64 and AArch64, an input
that is only read may be at any address. `scratch` is private to the call and holds nothing in particular on
entry. An output that is written over an input has that input's pointer; nothing else that is written overlaps
anything. `context` starts with the four pointers below, and the rest of it belongs to the runtime.

The contract is the same on every target, and `i64` is C's `int64_t` there too. Only the offsets differ:
those given here are for 64-bit pointers, and `context_offset` scales them.
"""

from collections.abc import Sequence
from typing import Final, TypeAlias

CONTEXT_PARALLEL_FOR: Final = 0
"""The byte offset of `void parallel_for(ptr context, ptr task, ptr closure, i64 count)`.

It covers [0, count) with calls of `void task(ptr closure, i64 begin, i64 end, i64 worker)` on non-empty
ranges, and returns when all are done. `worker` is below the program's thread count and unique among
the tasks running at once, so it can index per-thread scratch. The calling thread is worker 0. A task
may use the context only to call `interrupted`.
"""

CONTEXT_INTERRUPTED: Final = 8
"""The byte offset of `i32 interrupted(ptr context)`.

Loops and long kernels call it, on any thread, after every few milliseconds of work. Once it gives anything
but zero it always will. A task then returns at once, and the entry must return STATUS_INTERRUPTED.
"""

CONTEXT_CALLS: Final = 16
"""The byte offset of a table that only programs with custom calls read. It has two pointers for each:

    i32 target(ptr state, ptr context, ptr buffers)

and its `state`, which the loader finds from a CallSite. `buffers` points to the data of each operand and then
each result, without the tokens. A target is called on the calling thread, between kernels, and gives 0.
If it gives anything else it has raised an exception, and the entry must return STATUS_INTERRUPTED.
"""

CONTEXT_SIZES: Final = 24
"""The byte offset of a table that only programs with symbolic sizes use. It has an i64 for each symbol.

The caller sets those of the arguments, and the rooms. The program sets those that the data decides. Arrays
are dense at their actual sizes, and one whose size the data decides has memory for its bound. The pointer of
an array with no elements is never followed.
"""

CallSite: TypeAlias = tuple[str, Sequence[int]]
"""The target and the attributes of an `ops.CustomCall`."""


def context_offset(offset: int, pointer_bytes: int) -> int:
    return offset * pointer_bytes // 8


STATUS_OTHER_SIZES: Final = -1
"""The data has given a size that the code is not for. The table of sizes holds it."""

STATUS_OK: Final = 0
STATUS_INTERRUPTED: Final = 1
"""A greater status is a failed check: its failure's number, counted from 1, plus this."""

ALIGNMENT: Final = 64
"""The alignment in bytes of `scratch`, and of every result of at least ALIGNED_RESULT_BYTES."""

ALIGNED_RESULT_BYTES: Final = 256
