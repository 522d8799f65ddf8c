"""How a block of threads cuts up its part of a product.

It takes `rows` by `columns` of the result at a time, and keeps their sums in registers. For each `depth`
steps of the sum it copies a panel of each factor into shared memory, while it uses the pair before.
"""

import functools
import itertools
import math
from dataclasses import dataclass

from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.plan.index import Var
from tensorweld.plan.nest import Nest
from tensorweld.plan.steps import Stage
from tensorweld.target.gpu import VECTOR_BYTES, Gpu, in_vectors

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
    assert isinstance(op, ops.Product)
    kept = nest.node.operands[0].rank - op.depth_rank
    return nest.outer[: op.batch_rank], nest.outer[op.batch_rank : kept], nest.outer[kept:], nest.inner


def product_sizes(stage: Stage) -> list[int]:
    return [math.prod([stage.loops[var].extent for var in loops]) for loops in product_loops(stage.nest)]


def blocking(stage: Stage, threads: int, gpu: Gpu) -> Blocking:
    op, factor = stage.nest.node.op, stage.nest.node.operands[0].dtype
    assert isinstance(op, ops.Product)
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
