"""The roofline model: the least arithmetic and traffic that a kernel needs, and this machine's limits.

Recomputing is not counted. The limits are measured with generated loops. Each is the best of several short
runs, and is measured once in a process.
"""

import functools
import math
import operator
import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from tensorweld.codegen import statements as s
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.expr import INDEX, Expr, constant
from tensorweld.codegen.math.arithmetic import Arithmetic
from tensorweld.errors import InternalError
from tensorweld.explain.profile import load_probe
from tensorweld.ir import ops
from tensorweld.ir.graph import Value, substituted
from tensorweld.ir.ops.elementwise import instructions
from tensorweld.ir.sizes import substitute
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.runtime.os.machine import memory_bytes
from tensorweld.runtime.sizing import Values
from tensorweld.runtime.weights import aligned_empty
from tensorweld.schedule.buffer import Buffer, Space
from tensorweld.schedule.nest import Combine, Compute, Nest, Pattern
from tensorweld.schedule.plan import Fusion
from tensorweld.target import dot_step, host_target

_NO_SIZES: Values = {}
_RUNS = 12
_PATIENCE = 0.4  # Seconds.
_FMA_STEPS = 4000
_TASKS_PER_THREAD = 16  # Enough that a thread which starts late leaves little idle tail.
_STREAMS = 8  # Vectors in one step of a bandwidth loop.
_SMALLEST, _LARGEST = 1 << 12, 1 << 28  # Working sets, in bytes.
_TRAFFIC = 1 << 25  # The least that one run moves.

SINK, DATA = Buffer(Space.PARAMETER, 0, 0), Buffer(Space.PARAMETER, 1, 0)  # What a measuring loop uses.


def operations(fusion: Fusion, sizes: Values = _NO_SIZES) -> float:
    """In float32 operations: one on 8 bytes counts twice, and `exp` as the instructions that it takes."""
    needed: dict[Value, float] = defaultdict(float)
    cost: dict[Value, float] = {}
    for stage in fusion.stages:
        for term in stage.nest.terms:
            if isinstance(form := term.form, Compute | Combine):
                each = instructions(form.op, term.value.dtype) if isinstance(form, Compute) else None
                cost[term.value] = (each or len(form.operands) - 1) * _width(term.value)
                needed[term.value] += term.evaluations
    formulas = sum(_elements(x, count, sizes) * cost[x] for x, count in needed.items())
    return formulas + sum(_own_operations(stage.nest, sizes) for stage in fusion.stages)


def _elements(value: Value, evaluations: float, sizes: Values) -> float:
    """How many are needed. `evaluations` were counted at the sizes that the plan was made for."""
    planned = value.type.typical.size
    return min(evaluations, planned) * (substitute(value.type.size, sizes) / max(planned, 1))


def _width(value: Value) -> float:
    return (value.dtype.accumulator if value.dtype.is_float else value.dtype).itemsize / 4


def _points(nest: Nest, sizes: Values) -> int:
    return substitute(math.prod(var.extent for var in nest.variables), sizes)


def _multiply_adds(nest: Nest) -> float:
    """What one step of a product counts as. For narrow integers, that follows this machine's instructions."""
    op = nest.node.op
    group = op.group if isinstance(op, ops.Matmul) else 0
    return dot_step(host_target(), group).instructions / group if group else 1


def _own_operations(nest: Nest, sizes: Values) -> float:
    """What the nest's loops do with the elements that its formulas give."""
    points = _points(nest, sizes) * _width(nest.results[0])
    match nest.pattern:
        case Pattern.MAP | Pattern.UPDATE:
            return 0
        case Pattern.MATMUL:
            # The innermost loop only picks the column within a panel.
            return 2 * points / max(1, substitute(nest.inner[-1].extent, sizes)) * _multiply_adds(nest)
        case Pattern.GPU_MATMUL:
            return 2 * points
        case Pattern.SPARSE:
            assert isinstance(nest.node.op, ops.SparseMatmul)
            rows = nest.outer[nest.node.op.rows_last].extent
            return 2 * substitute(rows, sizes) * nest.node.operands[1].type.size * _width(nest.results[0])
        case Pattern.FFT:  # By convention, 5 n log2(n) for a complex signal, and half of that for a real one.
            op = nest.node.op
            assert isinstance(op, ops.Stockham)
            return (2.5 if op.kind == "RFFT" else 5) * points * math.log2(op.length)
        case Pattern.SORT | Pattern.RANK:
            extent, *shape = substituted((nest.inner[0].extent, *nest.results[0].shape), sizes)
            return points * math.log2(max(2, min(extent, max(shape))))
    return points


def traffic(fusion: Fusion, sizes: Values = _NO_SIZES) -> int:
    """Bytes read from and written to memory that other kernels share, each counted once."""
    reads: dict[Value, float] = dict.fromkeys(fusion.reads, 0)
    written = 0
    for stage in fusion.stages:
        nest = stage.nest
        for term in nest.reads:
            if term.value in reads:
                reads[term.value] += term.evaluations
        for value in nest.results if stage.staged is None else ():
            written += min(substitute(value.type.size, sizes), _points(nest, sizes)) * value.dtype.itemsize
    read = (_elements(x, count, sizes) * x.dtype.itemsize for x, count in reads.items())
    return written + int(sum(read))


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
    factor, *starts = (b.load(DATA, DType.F32, index * lanes, lanes) for index in range(chains + 1))
    sums = [b.variable(start) for start in starts]
    with b.loop(0, _FMA_STEPS):
        for total in sums:
            b.set(total, Arithmetic.of(target).fma(b.get(total), factor, factor))
    b.store(SINK, task * lanes, functools.reduce(operator.add, map(b.get, sums)))
    call = as_kernel(b, task, tasks, threads, np.ones((chains + 1) * lanes, np.float32))
    if not np.all(call()[0].view(np.float32) == chains * (1 + _FMA_STEPS)):
        raise InternalError("the loop that measures the peak did not do all its work")
    return call, 2 * tasks * _FMA_STEPS * chains * lanes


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
            loaded = b.load(DATA, DType.I32, index, lanes)
            if copies:
                b.store(DATA, index + read, loaded)
            else:
                b.set(total, b.get(total) + loaded)
    b.store(SINK, task * lanes, functools.reduce(operator.add, map(b.get, sums)))
    data = aligned_empty(TensorType(DType.I32, (share * threads,)))
    data.fill(1)
    return data.nbytes * rounds / _fastest(as_kernel(b, task, threads, threads, data))


def as_kernel(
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
