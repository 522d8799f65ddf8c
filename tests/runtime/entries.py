"""Hand-built entry functions, and ways to run them."""

import functools
import os
import subprocess
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.runtime import abi
from tensorweld.runtime.builder import WORD, Body, Builder, Word
from tensorweld.runtime.call import native_function
from tensorweld.runtime.loader import LoadedCode, load_object, target_machine
from tensorweld.runtime.native.linking import emit_object, link
from tensorweld.runtime.os import calls
from tensorweld.target import Target, host_target

Function = Callable[..., tuple[Array, ...]]
I64 = TensorType(DType.I64)

# Copies input k to output k. Weight 0 lists the number of arrays and then each one's size in bytes.
COPY = """
define i32 @copy(ptr %inputs, ptr %outputs, ptr %weights, ptr %scratch, ptr %context) {
start:
  %sizes = load ptr, ptr %weights
  %count = load i64, ptr %sizes
  br label %test
test:
  %k = phi i64 [0, %start], [%next, %body]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %body, label %end
body:
  %next = add i64 %k, 1
  %input = getelementptr ptr, ptr %inputs, i64 %k
  %output = getelementptr ptr, ptr %outputs, i64 %k
  %size = getelementptr i64, ptr %sizes, i64 %next
  %from = load ptr, ptr %input
  %to = load ptr, ptr %output
  %bytes = load i64, ptr %size
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  br label %test
end:
  ret i32 0
}
"""


def assemble(text: str, target: Target | None = None) -> bytes:
    return target_machine(target or host_target()).emit_object(llvm.parse_assembly(text))


def words(count: int) -> TensorType:
    return TensorType(DType.I64, (count,))


def bind(
    code: LoadedCode,
    symbol: str,
    inputs: Sequence[TensorType] = (),
    outputs: Sequence[TensorType] = (),
    *,
    weights: Sequence[Array] = (),
    scratch_bytes: int = 0,
    threads: int = 1,
    release_gil: bool = True,
) -> Function:
    return native_function(
        code,
        symbol,
        inputs=inputs,
        outputs=outputs,
        weights=weights,
        scratch_bytes=scratch_bytes,
        threads=threads,
        release_gil=release_gil,
    )


def identity(*types: TensorType) -> Function:
    sizes = np.array([len(types), *(tensor.nbytes for tensor in types)])
    return bind(load_object(assemble(COPY)), "copy", types, types, weights=[sizes])


@functools.cache
def load(body: Body) -> LoadedCode:
    return link(emit_object(llvm.get_process_triple(), body))


def function(body: Body, inputs: Sequence[TensorType] = (), outputs: Sequence[TensorType] = (), **options):
    return bind(load(body), body.__name__, inputs, outputs, **options)


def parallel_for(b: Builder, context: Word, task: Body, closure: Word, count: Word | int) -> None:
    b.call(context[abi.CONTEXT_PARALLEL_FOR], context, b.address(task), closure, count)


def wait_for_flag(
    b: Builder, inputs: Word, outputs: Word, weights: Word, scratch: Word, context: Word
) -> None:
    """Announce the scratch's address in input 0, and loop until the word after it is set."""
    inputs[0].publish(0, scratch)
    with b.forever():
        b.break_if(inputs[0].load_atomic(WORD))
        with b.when(b.call(context[abi.CONTEXT_INTERRUPTED], context).as_int()):
            b.give(abi.STATUS_INTERRUPTED)


def _meet(b: Builder, arrays: Word, begin: Word, end: Word, worker: Word) -> None:
    absent, workers = arrays[0], arrays[WORD]
    workers[begin * WORD] = worker
    absent.fetch_subtract(0, 1)
    with b.forever():
        b.break_if(absent.load_atomic(0) <= 0)
        calls.yield_processor(b)


def meeting(b: Builder, inputs: Word, outputs: Word, weights: Word, scratch: Word, context: Word) -> None:
    """Run input 0 tasks that each count input 1 down and wait for zero. Give the worker of each."""
    scratch[0], scratch[WORD] = inputs[WORD], outputs[0]
    parallel_for(b, context, _meet, scratch, inputs[0][0])


def meeting_of(threads: int) -> Function:
    return function(meeting, [I64, I64], [words(threads)], scratch_bytes=2 * WORD, threads=threads)


def _stick(b: Builder, state: Word, begin: Word, end: Word, worker: Word) -> None:
    context = state[0]
    with b.when(worker):
        state.publish(WORD, True)
    with b.forever():
        stopped = b.call(context[abi.CONTEXT_INTERRUPTED], context).as_int()
        b.break_if(b.select(worker, stopped, state.load_atomic(WORD)))
        calls.yield_processor(b)


def wait_for_stuck_worker(
    b: Builder, inputs: Word, outputs: Word, weights: Word, scratch: Word, context: Word
) -> None:
    """The caller's task ends once a worker has begun one, and that ends only on an interrupt."""
    scratch[0], scratch[WORD] = context, False
    parallel_for(b, context, _stick, scratch, 2)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def workers() -> list[Path]:
    tasks = Path("/proc/self/task").iterdir()
    return [task for task in tasks if (task / "comm").read_text().strip() == "tensorweld"]


def run_alone(script: str) -> str:
    """The output of a script, run in a fresh process with this module's names in scope."""
    prelude = "import os, signal, threading, time\nfrom runtime.entries import *\n"
    finished = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", prelude + textwrap.dedent(script)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout.strip()
