"""Measures this machine's limits with generated loops: its peak arithmetic rate and its bandwidth.

Each figure is the best of several short runs, and is measured once in a process.
"""

import functools
import operator
import time
from collections.abc import Callable

import numpy as np

from tensorweld.codegen import statements as s
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.expr import INDEX, Expr, constant, dot
from tensorweld.codegen.math.arithmetic import Arithmetic
from tensorweld.errors import InternalError
from tensorweld.explain.profile import load_probe
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.runtime.os.machine import memory_bytes
from tensorweld.schedule.buffer import ALIGNMENT, Buffer, Space
from tensorweld.target import DotStep, host_target

_RUNS = 12
_PATIENCE = 0.4  # Seconds.
_FMA_STEPS = 4000
_DOT_STEPS, _DOT_ROUNDS, _DOT_VECTORS = 100, 40, 3
_TASKS_PER_THREAD = 16  # Enough that a thread which starts late leaves little idle tail.
_STREAMS = 8  # Vectors in one step of a bandwidth loop.
_SMALLEST, _LARGEST = 1 << 12, 1 << 28  # Working sets, in bytes.
_TRAFFIC = 1 << 25  # The least that one run moves.

_SINK, _DATA = Buffer(Space.PARAMETER, 0, 0), Buffer(Space.PARAMETER, 1, 0)


@functools.cache
def peak_flops(threads: int) -> float:
    """Float32 operations a second, counting a multiply-add as two."""
    call, flops = fma_loop(threads, _TASKS_PER_THREAD)
    best = flops / _fastest(call)
    # On a busy machine, it takes several tries to get every core at once.
    deadline = time.perf_counter() + _PATIENCE
    while threads > 1 and best < 0.9 * threads * peak_flops(1) and time.perf_counter() < deadline:
        best = max(best, flops / _fastest(call))
    return best


def fma_loop(threads: int, tasks_per_thread: int) -> tuple[Callable[[], object], int]:
    """A call that does independent multiply-adds in registers, and how many operations it does."""
    target, b = host_target(), LoopBuilder()
    # Three quarters of the registers cover the latency of every unit, and none is spilled.
    chains, lanes, tasks = target.registers * 3 // 4, target.lanes(DType.F32), threads * tasks_per_thread
    task = b.symbol(INDEX)
    # Each starts from a load of its own, so that LLVM can neither merge nor fold them.
    factor, *starts = (b.load(_DATA, DType.F32, index * lanes, lanes) for index in range(chains + 1))
    sums = [b.variable(start) for start in starts]
    with b.loop(0, _FMA_STEPS):
        for total in sums:
            b.set(total, Arithmetic.of(target).fma(b.get(total), factor, factor))
    b.store(_SINK, task * lanes, functools.reduce(operator.add, map(b.get, sums)))
    call = _as_kernel(b, task, tasks, threads, np.ones((chains + 1) * lanes, np.float32))
    if not np.all(call()[0].view(np.float32) == chains * (1 + _FMA_STEPS)):
        raise InternalError("the loop that measures the peak did not do all its work")
    return call, 2 * tasks * _FMA_STEPS * chains * lanes


def dot_loop(threads: int, tasks_per_thread: int, step: DotStep) -> tuple[Callable[[], object], int]:
    """The same for groups of narrow integers. One factor is loaded at each step, so no product is hoisted."""
    target, b = host_target(), LoopBuilder()
    lanes, tasks = target.lanes(DType.I32), threads * tasks_per_thread
    task, rows, size = b.symbol(INDEX), target.registers // 5, step.group * lanes
    factors = [b.load(_DATA, step.rhs, index * size, size) for index in range(_DOT_VECTORS)]
    sums = [[b.variable(constant(0, DType.I32).splat(lanes)) for _ in factors] for _ in range(rows)]
    with b.loop(0, _DOT_ROUNDS), b.loop(0, _DOT_STEPS) as at:
        for row, totals in enumerate(sums):
            few = b.load(_DATA, step.lhs, (at * rows + row) * step.group, step.group)
            for factor, total in zip(factors, totals, strict=True):
                b.set(total, dot(b.get(total), few, factor))
    b.store(_SINK, task * lanes, functools.reduce(operator.add, (b.get(x) for row in sums for x in row)))
    call = _as_kernel(b, task, tasks, threads, np.ones(_DOT_STEPS * rows * step.group, step.rhs.numpy))
    products = _DOT_ROUNDS * _DOT_STEPS * rows * _DOT_VECTORS * step.group
    if not np.all(call()[0] == products):
        raise InternalError("the loop that measures the peak did not do all its work")
    return call, 2 * tasks * products * lanes


def bandwidth(nbytes: int, threads: int) -> float:
    """Bytes a second for a working set of about this size, wherever in the caches or memory that lives."""
    size = min(max(nbytes, _SMALLEST * threads), _LARGEST, memory_bytes() // 8)
    return _bandwidth(1 << size.bit_length() - 1, threads)


@functools.cache
def _bandwidth(nbytes: int, threads: int) -> float:
    """Reading alone is faster from far memory, and copying from the caches, which have ports for stores."""
    return max(_stream(nbytes, threads, copies) for copies in (False, True))


def _stream(nbytes: int, threads: int, copies: bool) -> float:
    b, lanes = LoopBuilder(), host_target().lanes(DType.I32)
    task, step = b.symbol(INDEX), _STREAMS * lanes
    share = max(2 * step, nbytes // 4 // threads // (2 * step) * (2 * step))  # Elements for each thread.
    read, rounds = share // 2 if copies else share, max(1, _TRAFFIC // nbytes)
    sums = [b.variable(constant(0, DType.I32).splat(lanes)) for _ in range(_STREAMS)]
    with b.loop(0, rounds), b.loop(0, read, step) as at:
        for stream, total in enumerate(sums):
            index = task * share + at + stream * lanes
            loaded = b.load(_DATA, DType.I32, index, lanes)
            if copies:
                b.store(_DATA, index + read, loaded)
            else:
                b.set(total, b.get(total) + loaded)
    b.store(_SINK, task * lanes, functools.reduce(operator.add, map(b.get, sums)))
    data = np.ones(share * threads + ALIGNMENT, np.int32)
    aligned = data[-data.ctypes.data % ALIGNMENT // 4 :][: share * threads]
    return aligned.nbytes * rounds / _fastest(_as_kernel(b, task, threads, threads, aligned))


def _as_kernel(
    b: LoopBuilder, task: Expr, tasks: int, threads: int, data: Array
) -> Callable[[], tuple[Array, ...]]:
    """Runs what `b` holds for each task. The result has a vector for each, so that no work is dead."""
    sink = TensorType(DType.I32, (tasks * host_target().lanes(DType.I32),))
    kernel = s.Kernel(task, tasks, threads > 1, False, 2, 0, b.body)
    launch = s.Launch(kernel, (Buffer(Space.OUTPUT, 0, sink.nbytes), Buffer(Space.INPUT, 0, data.nbytes)))
    return functools.partial(load_probe([launch], [TensorType.of(data)], [sink], threads), data)


def _fastest(call: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or (len(times) < _RUNS and sum(times) < 0.05):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)
