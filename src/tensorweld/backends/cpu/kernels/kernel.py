"""Turns one fusion into one kernel."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensorweld.backends.cpu.costs import beyond_hand_off
from tensorweld.backends.cpu.kernels.bitonic import emit_lowest_k
from tensorweld.backends.cpu.kernels.fft import emit_fft
from tensorweld.backends.cpu.kernels.matmul import emit_matmul
from tensorweld.backends.cpu.kernels.merging import emit_merge
from tensorweld.backends.cpu.kernels.nests import emit_map, emit_reduction, emit_scan
from tensorweld.backends.cpu.kernels.polls import polled
from tensorweld.backends.cpu.kernels.scatter import emit_scatter
from tensorweld.backends.cpu.kernels.sorting import emit_sort
from tensorweld.backends.cpu.kernels.sparse import emit_sparse
from tensorweld.codegen.context import CodegenContext, Window
from tensorweld.codegen.expr import INDEX, Expr
from tensorweld.codegen.statements import Kernel, Launch
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.sizes import Size, estimate, is_symbolic, larger, surely_le
from tensorweld.ir.types import DType
from tensorweld.schedule.bounds import Span
from tensorweld.schedule.buffer import PRIVATE_BYTES, Buffer, Space
from tensorweld.schedule.index import ZERO, Division, Var
from tensorweld.schedule.nest import Nest, Pattern, is_long_join, joins_small_pieces
from tensorweld.schedule.plan import Fusion, Stage, Strip, tile_count
from tensorweld.schedule.signature import kernel_signature
from tensorweld.target import Target

# Before each function is built, it is given those that have been finished since it was last called.
Built: TypeAlias = Callable[[Sequence[Kernel]], None]

_EMITTERS: Mapping[Pattern, Callable[[CodegenContext, Stage], None]] = {
    Pattern.MAP: emit_map,
    Pattern.UPDATE: emit_map,
    Pattern.SCATTER: emit_scatter,
    Pattern.REDUCE: emit_reduction,
    Pattern.MATMUL: emit_matmul,
    Pattern.SPARSE: emit_sparse,
    Pattern.SCAN: emit_scan,
    Pattern.RANK: emit_lowest_k,
    Pattern.MERGE: emit_merge,
    Pattern.SORT: emit_sort,
    Pattern.FFT: emit_fft,
}
_PART_PIECES = 16
_WORTH_A_CALL = 1000  # Cycles in one tile of a stage.
_TINY = 64  # Points in a nest. Up to here a kernel may be inlined, to keep its values in registers.


class Kernels:
    """Builds one kernel for all the fusions that have the same signature."""

    def __init__(self, target: Target, polls: bool = False, built: Built = lambda kernels: None) -> None:
        self._finished = _Finished(built)
        self._target = target
        self._polls = polls
        self._by_fusion: dict[Fusion, Kernel] = {}  # Under a memory limit, a fusion may run again.
        self._by_signature: dict[Hashable, Kernel] = {}

    def of(self, fusion: Fusion) -> Kernel:
        """Its parameters are `fusion.parameters`."""
        if fusion not in self._by_fusion:
            signature = kernel_signature(fusion)
            if (kernel := self._by_signature.get(signature)) is None:
                kernel = _build(fusion, self._target, self._finished)
                kernel = self._by_signature[signature] = (
                    polled(kernel, fusion.cycles) if self._polls else kernel
                )
                self._finished.kernels.append(kernel)
            self._by_fusion[fusion] = kernel
        return self._by_fusion[fusion]


class _Finished:
    def __init__(self, built: Built) -> None:
        self.kernels: list[Kernel] = []
        self._built = built

    def report(self) -> None:
        kernels, self.kernels = self.kernels, []
        self._built(kernels)


def _build(fusion: Fusion, target: Target, finished: _Finished) -> Kernel:
    finished.report()
    parameters = fusion.parameters
    is_tiny = all(surely_le(stage.nest.points, _TINY) for stage in fusion.stages)
    ctx = CodegenContext(target, tiny=is_tiny)
    for at, value in enumerate(parameters):
        buffer = Buffer(Space.PARAMETER, at, value.type.nbytes)
        ctx.windows[value] = Window(buffer, (ZERO,) * value.rank, value.shape)
    task, (first, *others) = ctx.b.symbol(INDEX), fusion.stages
    if not others and joins_small_pieces(first.nest) and (parts := _parts(first.nest)):
        whole = Stage(first.nest, {var: Span(ZERO, var.extent) for var in first.nest.variables}, None)
        for number, bounds in enumerate(parts):
            with ctx.b.when(task.eq(number)):
                _launch_part(ctx, whole, bounds, (), task, fusion.is_sized, finished)
        tasks = len(parts)
    else:
        _emit_tile(ctx, fusion, task, finished)
        tasks = fusion.tasks
    inline = is_tiny and not fusion.parallel
    kernel = Kernel(task, tasks, fusion.parallel, inline, len(parameters), ctx.b.local_bytes, ctx.b.body)
    if not fusion.is_sized:
        return kernel
    may_share = not (is_tiny or surely_le(tasks, 1))
    return replace(kernel, parallel=may_share, is_sized=True, shares_if=beyond_hand_off(fusion))


def _emit_tile(ctx: CodegenContext, fusion: Fusion, task: Expr, finished: _Finished) -> None:
    _define_tiles(ctx, fusion.tiles, task)
    last_reader = {term.value: stage for stage in fusion.stages for term in stage.nest.reads}
    spare: list[Buffer] = []
    for stage in fusion.stages:
        for value in stage.nest.results if stage.staged is not None else ():
            ctx.windows[value] = _staging_window(ctx, value, stage, fusion, spare)
        ctx.epoch = ctx.b.epoch()
        for bounds in (parts := _parts(stage.nest) or [{}] * _is_heavy(stage, fusion, ctx.target)):
            _launch_part(ctx, stage, bounds, fusion.tiles, task, fusion.is_sized, finished)
        if not parts:
            _EMITTERS[stage.nest.pattern](ctx, stage)
        unneeded = (ctx.windows[value].buffer for value, reader in last_reader.items() if reader is stage)
        spare += [buffer for buffer in unneeded if buffer.space is Space.LOCAL]


def _define_tiles(ctx: CodegenContext, tiles: Sequence[Var], task: Expr) -> None:
    stride = 1
    is_narrow = ctx.target.pointer_bytes < 8 and is_symbolic(map(tile_count, tiles))
    dtype = DType.I32 if is_narrow else INDEX  # There a 64-bit division would need a library.
    for tile in reversed(tiles):
        count = tile_count(tile)
        number = task.cast(dtype) / ctx.size(stride).cast(dtype)
        if tile is not tiles[0] or not isinstance(count, Size):
            number %= ctx.size(count).cast(dtype)
        ctx.define(
            tile, number.cast(INDEX) * ctx.size(tile.steps) if isinstance(tile, Strip) else number.cast(INDEX)
        )
        stride *= count


def _parts(nest: Nest) -> list[dict[Var, set[int]]]:
    """Each few pieces of a long concatenation get a function. LLVM's time is quadratic in the size of one."""
    op = nest.node.op
    if not (isinstance(op, ops.Concatenate) and is_long_join(nest)):
        return []
    var = nest.variables[op.axis]
    if var in nest.vector[1:]:  # It is a few vectors long at most, and cannot be cut.
        return []
    bounds = [0, *itertools.accumulate(x.shape[op.axis] for x in nest.node.operands)]
    return [{var: set(bounds[at : at + _PART_PIECES + 1])} for at in range(0, len(bounds) - 1, _PART_PIECES)]


def _is_heavy(stage: Stage, fusion: Fusion, target: Target) -> bool:
    """Whether a stage gets a function of its own. LLVM can then compile it beside the others."""
    if len(fusion.stages) == 1 or target.architecture != "x86_64":
        return False
    return stage.nest.cycles >= _WORTH_A_CALL * estimate(fusion.tasks)


def _launch_part(
    ctx: CodegenContext,
    stage: Stage,
    bounds: dict[Var, set[int]],
    tiles: Sequence[Var],
    task: Expr,
    is_sized: bool,
    finished: _Finished,
) -> None:
    finished.report()
    inner, number = CodegenContext(ctx.target), ctx.b.allocate(INDEX.itemsize)
    ctx.b.store(number, 0, task)
    passed = _PassedWindows(ctx.windows, number)
    inner.windows, inner.part, inner.reusable = passed, bounds, ctx.reusable
    _define_tiles(inner, tiles, inner.b.load(Buffer(Space.PARAMETER, 0, number.nbytes), INDEX, 0))
    inner.b.local_bytes = ctx.b.local_bytes
    _EMITTERS[stage.nest.pattern](inner, stage)
    ctx.b.local_bytes = inner.b.local_bytes
    kernel = Kernel(
        inner.b.symbol(INDEX), 1, False, False, len(passed.buffers), 0, inner.b.body, is_sized=is_sized
    )
    ctx.b.emit(Launch(kernel, tuple(passed.buffers)))
    finished.kernels.append(kernel)


class _PassedWindows(dict[Value, Window]):
    """Makes a parameter of each of the caller's windows that a function uses."""

    def __init__(self, callers: Mapping[Value, Window], *first: Buffer) -> None:
        self.buffers = list(first)
        self._callers = callers

    def __missing__(self, value: Value) -> Window:
        window = self._callers[value]
        if window.buffer.space is Space.LOCAL:  # Every function is given the thread's scratch.
            return window
        self[value] = replace(window, buffer=Buffer(Space.PARAMETER, len(self.buffers), window.buffer.nbytes))
        self.buffers.append(window.buffer)
        return self[value]


def _staging_window(
    ctx: CodegenContext, value: Value, stage: Stage, fusion: Fusion, spare: list[Buffer]
) -> Window:
    """Takes over a buffer that earlier stages have finished with, if one is large enough."""
    assert stage.staged is not None
    shape = [larger(span.extent, 0) for span in stage.staged]
    lanes = ctx.target.lanes(value.dtype)
    if shape and estimate(shape[-1]) > 2 * lanes and not _is_read_flat(value, fusion):
        shape[-1] += -shape[-1] % lanes  # So that each row starts a cache line.
    nbytes = math.prod(shape) * value.dtype.itemsize
    fitting = [
        buffer
        for buffer in spare
        if surely_le(nbytes, buffer.nbytes) and not surely_le(nbytes, PRIVATE_BYTES)
    ]
    if fitting:
        spare.remove(fitting[-1])
    buffer = fitting[-1] if fitting else ctx.b.allocate(nbytes)
    return Window(buffer, tuple(span.start for span in stage.staged), tuple(shape))


def _is_read_flat(value: Value, fusion: Fusion) -> bool:
    """Whether some vector may run on from the end of one of the value's rows into the next."""
    for stage in fusion.stages:
        reads = [term for term in stage.nest.reads if term.value is value]
        if (reads or value in stage.nest.results) and len(stage.nest.vector) > 1:
            return True
        if any(isinstance(atom, Division) for term in reads for atom in term.at[-1].terms):
            return True
    return False
