"""What one block of a kernel needs: its threads, and the places in its shared memory.

A block runs one tile, with a barrier after each stage. But a lone stage whose threads share nothing beyond a
team is not tiled: it is spread over as many blocks as it can fill.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorweld.backends.gpu.target import VECTOR_BYTES, Gpu, in_vectors
from tensorweld.backends.gpu.teams import crossed, power_above
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType, Shape
from tensorweld.schedule.bounds import Box, Reach, box_read
from tensorweld.schedule.index import Var
from tensorweld.schedule.nest import Nest, Pattern
from tensorweld.schedule.plan import Stage

# How a block of threads cuts up its part of a product.
#
# It takes `rows` by `columns` of the result at a time, and keeps their sums in registers. For each `depth`
# steps of the sum it copies a panel of each factor into shared memory, while it uses the pair before.

FRAGMENT_SIDE, FRAGMENT_BYTES = 16, 32  # A warp loads this much of a panel at once for the tensor cores.
_SIDES = 1, 2, 4, 8, 16, 32, 64, 128, 256
_DEPTH_BYTES = 32, 64, 128, 256, 512
_SLICES = 1, 2, 4, 8, 16
_MOST_FETCHED_WORDS = 32  # A thread holds these of the next panels in registers.


@dataclass(frozen=True, slots=True)
class Blocking:
    """A unit is a warp on the tensor cores, and otherwise a thread.

    The units form `slices` groups, each of which takes its own steps of the depth. So a small tile still has
    work for many threads, and each of them for many sums.
    """

    rows: int
    columns: int
    depth: int
    slices: int
    unit_rows: int
    unit_columns: int
    dtype: DType  # Of the panels.
    on_tensor_cores: bool

    @property
    def sum_dtype(self) -> DType:
        if not self.on_tensor_cores:
            return self.dtype
        return DType.F32 if self.dtype.is_float else DType.I32

    @property
    def padding(self) -> int:
        """It moves each row of a panel to other banks of shared memory."""
        return VECTOR_BYTES // self.dtype.itemsize

    def panel_bytes(self, side: int) -> int:
        """Of the two panels of a factor, whichever way they are laid out."""
        padded = max(side, self.depth) if self.on_tensor_cores else self.depth
        return 2 * in_vectors((side * self.depth + padded * self.padding) * self.dtype.itemsize)

    @property
    def shared_bytes(self) -> int:
        """The slices' sums meet where the panels were."""
        sums = self.slices * self.rows * self.columns * self.sum_dtype.itemsize if self.slices > 1 else 0
        return max(sums, self.panel_bytes(self.rows) + self.panel_bytes(self.columns))

    def parts(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns)

    def turns(self, depth: int) -> int:
        return -(-depth // self.depth)

    @property
    def instructions(self) -> float:
        """For one pair of panels, but for computing their elements."""
        products = self.rows * self.columns * self.depth
        fetched = products * (1 / self.unit_rows + 1 / self.unit_columns)
        if not self.on_tensor_cores:
            return products * self.dtype.itemsize / 4 + fetched
        return (products / 32 + fetched) * self.dtype.itemsize


def product_loops(nest: Nest) -> tuple[tuple[Var, ...], ...]:
    """Those of the batch, the rows, the columns and the depth."""
    op = nest.node.op
    assert isinstance(op, ops.GpuMatmul)
    kept = nest.node.operands[0].rank - op.depth_rank
    return nest.outer[: op.batch_rank], nest.outer[op.batch_rank : kept], nest.outer[kept:], nest.inner


def product_sizes(stage: Stage) -> list[int]:
    return [math.prod([stage.loops[var].extent for var in loops]) for loops in product_loops(stage.nest)]


def blocking(stage: Stage, threads: int, gpu: Gpu) -> Blocking:
    op, factor = stage.nest.node.op, stage.nest.node.operands[0].dtype
    assert isinstance(op, ops.GpuMatmul)
    on_tensor_cores = gpu.has_tensor_cores and (op.tf32 or factor is not op.dtype)
    _, rows, columns, depth = product_sizes(stage)
    return _best(rows, columns, depth, factor if on_tensor_cores else op.dtype, on_tensor_cores, threads, gpu)


@functools.lru_cache(maxsize=1 << 12)
def _best(
    rows: int, columns: int, depth: int, dtype: DType, tensor: bool, threads: int, gpu: Gpu
) -> Blocking:
    def cost(option: Blocking) -> float:
        copying = 8 * (option.rows + option.columns) * option.depth + 64 * threads + 16000
        joining = 3 * option.slices * option.rows * option.columns
        return option.parts(rows, columns) * (option.turns(depth) * (option.instructions + copying) + joining)

    options = _options(dtype, tensor, threads, gpu)
    return min(options, key=lambda option: (option.shared_bytes > gpu.shared_bytes // 2, cost(option)))


@functools.cache
def _options(dtype: DType, tensor: bool, threads: int, gpu: Gpu) -> list[Blocking]:
    # OpenCL does not say how many registers there are, and a phone's GPU has few.
    most_sums = (128 if tensor else 64) if gpu.dialect == "cuda" else 16
    most_sums = most_sums * 256 // max(256, threads) // (2 if dtype.bits == 64 else 1)
    least, step = (FRAGMENT_SIDE, FRAGMENT_BYTES) if tensor else (1, dtype.itemsize)
    options = []
    for m, n, nbytes, slices in itertools.product(_SIDES, _SIDES, _DEPTH_BYTES, _SLICES):
        units = threads // (gpu.warp if tensor else 1) // slices
        fetches_little = nbytes == _DEPTH_BYTES[0] or (m + n) * nbytes <= 4 * _MOST_FETCHED_WORDS * threads
        has_work = units and slices * step <= nbytes and min(m, n) >= least and units * least**2 <= m * n
        if fetches_little and has_work and m * n <= threads // slices * most_sums:
            unit = _unit(m, n, units, least)
            options.append(Blocking(m, n, nbytes // dtype.itemsize, slices, *unit, dtype, tensor))
    return options


def _unit(rows: int, columns: int, units: int, least: int) -> tuple[int, int]:
    """As square as can be, since a unit fetches its sides and computes its area."""
    for _ in range(units.bit_length() - 1):
        if rows > least and (rows >= columns or columns == least):
            rows //= 2
        else:
            columns //= 2
    return rows, columns


_SORTED_AT_ONCE = 1024  # Elements, if rows are shorter than this.
_SUMS_OF_A_THREAD = 16
_SORTING_THREADS, _SERIAL_THREADS = 1024, 512
_CACHED_BYTES = 17 << 10  # The largest box that a transpose copies in.


class Held(NamedTuple):
    """A box of a value in shared memory. `shape` may be padded."""

    box: Box
    shape: Shape
    offset: int


def is_spread(nests: Sequence[Nest]) -> bool:
    (nest, *others) = nests
    return not (others or nest.across or nest.pattern in (Pattern.GPU_MATMUL, Pattern.SORT))


def points(stage: Stage) -> int:
    return math.prod([span.extent for span in stage.loops.values()])


def wanted_threads(stage: Stage) -> int:
    """How many can work on it at once."""
    nest = stage.nest
    if nest.pattern is Pattern.GPU_MATMUL:
        _, rows, columns, depth = product_sizes(stage)
        return max(32, rows * columns * min(8, max(1, depth // 32)) // _SUMS_OF_A_THREAD)
    if nest.pattern is Pattern.SORT:
        return sorted_at_once(stage) * nest.inner[0].extent // 2
    in_turn = () if isinstance(nest.node.op, ops.SortedScatter) else (*nest.inner, *nest.whole)
    apart = math.prod([span.extent for var, span in stage.loops.items() if var not in in_turn])
    return -(-apart // (1 if nest.vector and nest.vector[0] in in_turn else nest.lanes)) * nest.team


def block_threads(stages: Sequence[Stage], gpu: Gpu) -> int:
    most = max(gpu.usual_threads, *(stage.nest.team for stage in stages))
    if any(stage.nest.pattern is Pattern.SORT for stage in stages):
        most = max(most, min(_SORTING_THREADS, gpu.max_threads))
    return min(most, max(gpu.warp, power_above(max(map(wanted_threads, stages)))))


def serial_threads(stages: Sequence[Stage], gpu: Gpu, wanted: int = 1) -> int:
    """Of a block that has the GPU to itself."""
    most = max([min(_SERIAL_THREADS, gpu.max_threads), *(stage.nest.team for stage in stages)])
    return min(most, power_above(max(gpu.warp, wanted, *map(wanted_threads, stages))))


def sorted_at_once(stage: Stage) -> int:
    """Rows: a power of two."""
    length = stage.nest.inner[0].extent
    room = _SORTED_AT_ONCE * 16 // max(16, sum(x.dtype.itemsize for x in stage.nest.results))
    return power_above(max(1, min(points(stage), room) // length) + 1) // 2


class Block:
    """Memory that a stage has finished with goes to a later one."""

    def __init__(
        self, stages: Sequence[Stage], reach: Mapping[Nest, Reach], gpu: Gpu, threads: int | None = None
    ) -> None:
        self._gpu = gpu
        self.threads = threads or block_threads(stages, gpu)
        self.shared_bytes = 0
        self.staged: dict[Value, Held] = {}
        self.cached: dict[Stage, dict[Value, Held]] = {}  # What a stage copies in first, to read it across.
        self.scratch: dict[Stage, int] = {}  # The offset of a stage's own working memory.
        self._taken: list[tuple[int, int, int]] = []  # From a byte, up to a byte, until after a stage.
        last_read = {value: at for at, stage in enumerate(stages) for value in reach[stage.nest]}
        across = {stage: crossed(stage.nest) for stage in stages}
        for at, stage in enumerate(stages):
            self._taken = [taken for taken in self._taken if taken[2] >= at]
            for value in stage.nest.results if stage.staged is not None else ():
                is_crossed = any(value in values for values in across.values())
                self.staged[value] = self._hold(
                    value, stage.staged or (), is_crossed, last_read.get(value, at)
                )
            self.scratch[stage] = self._take(self._scratch_bytes(stage), at)
            self.cached[stage] = {}
            for value in across[stage]:
                box = box_read(reach[stage.nest][value], stage.loops)
                size = math.prod([span.extent for span in box])
                fits = size <= 2 * points(stage) and size * value.dtype.itemsize <= _CACHED_BYTES
                if (
                    value not in self.staged
                    and fits
                    and self.shared_bytes + 2 * _CACHED_BYTES <= gpu.shared_bytes
                ):
                    self.cached[stage][value] = self._hold(value, box, True, at)

    def _hold(self, value: Value, box: Box, is_crossed: bool, until: int) -> Held:
        shape = [span.extent for span in box]
        if is_crossed:  # With rows of an odd length, a column is spread over all the banks.
            shape[max((axis for axis, size in enumerate(shape) if size > 1), default=0)] |= 1
        return Held(box, tuple(shape), self._take(math.prod(shape) * value.dtype.itemsize, until))

    def _take(self, nbytes: int, until: int) -> int:
        nbytes, offset = in_vectors(nbytes), 0
        for start, end, _ in sorted(self._taken):
            if offset + nbytes <= start:
                break
            offset = max(offset, end)
        if nbytes:
            self._taken.append((offset, offset + nbytes, until))
            self.shared_bytes = max(self.shared_bytes, offset + nbytes)
        return offset

    def _scratch_bytes(self, stage: Stage) -> int:
        nest = stage.nest
        if nest.pattern is Pattern.GPU_MATMUL:
            return blocking(stage, self.threads, self._gpu).shared_bytes
        if nest.pattern is Pattern.SORT:
            count = sorted_at_once(stage) * nest.inner[0].extent
            return sum(in_vectors(count * x.dtype.itemsize) for x in nest.results)
        if nest.team == 1:
            return 0
        along_rows = nest.vector[0] in nest.inner
        if (nest.team if along_rows else self.threads) <= self._gpu.warp:
            return 0
        return self.threads * (1 if along_rows else nest.lanes) * nest.results[0].dtype.itemsize
