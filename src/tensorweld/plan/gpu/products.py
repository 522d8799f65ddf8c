"""How a block of threads cuts up its part of a product.

It takes `rows` by `columns` of the result at a time, and keeps their sums in registers. For each `depth`
steps of the sum it copies a panel of each factor into shared memory.
"""

import functools
import itertools
import math
from dataclasses import dataclass

from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.plan.gpu.teams import power_above
from tensorweld.plan.index import Var
from tensorweld.plan.nest import Nest
from tensorweld.plan.steps import Stage
from tensorweld.target.gpu import VECTOR_BYTES, Gpu, in_vectors

TILE_ROWS, TILE_COLUMNS, TILE_WORDS = 16, 8, 8  # What the tensor cores take at once.
_SIDES = 1, 2, 4, 8, 16, 32, 64, 128
_DEPTH_BYTES = 64


@dataclass(frozen=True, slots=True)
class Blocking:
    """A unit is a warp on the tensor cores, and otherwise a thread."""

    rows: int
    columns: int
    depth: int
    unit_rows: int
    unit_columns: int
    dtype: DType  # Of the panels.
    on_tensor_cores: bool

    def panel_shape(self, side: int) -> tuple[int, int]:
        """A vector of padding moves each row to other banks of shared memory."""
        padding = VECTOR_BYTES // self.dtype.itemsize
        return (side, self.depth + padding) if self.on_tensor_cores else (self.depth, side + padding)

    def panel_bytes(self, side: int) -> int:
        return in_vectors(math.prod(self.panel_shape(side)) * self.dtype.itemsize)

    @property
    def shared_bytes(self) -> int:
        return self.panel_bytes(self.rows) + self.panel_bytes(self.columns)

    def steps(self, rows: int, columns: int, depth: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns) * -(-depth // self.depth)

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
    # OpenCL does not say how many registers there are, and a phone's GPU has few.
    most_sums = (64 if gpu.dialect == "cuda" else 16) // (2 if dtype.bits == 64 else 1)
    least, units = ((TILE_ROWS, TILE_COLUMNS), threads // gpu.warp) if tensor else ((1, 1), threads)
    step = _DEPTH_BYTES // dtype.itemsize
    step = step if tensor else min(step, power_above(depth))
    options = [
        Blocking(m, n, step, *_unit(m, n, units, least), dtype, tensor)
        for m, n in itertools.product(_SIDES, _SIDES)
        if m >= least[0] and n >= least[1] and units * math.prod(least) <= m * n <= threads * most_sums
    ]

    def cost(option: Blocking) -> float:
        copying = 8 * (option.rows + option.columns) * option.depth + 32 * threads
        return option.steps(rows, columns, depth) * (option.instructions + copying)

    return min(options, key=lambda option: (option.shared_bytes > gpu.shared_bytes, cost(option)))


def _unit(rows: int, columns: int, units: int, least: tuple[int, int]) -> tuple[int, int]:
    """As square as can be, since a unit fetches its sides and computes its area."""
    for _ in range(units.bit_length() - 1):
        if rows > least[0] and (rows >= columns or columns == least[1]):
            rows //= 2
        else:
            columns //= 2
    return rows, columns
