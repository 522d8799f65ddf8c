"""What one block of a kernel needs: its threads, and the places in its shared memory.

A block runs one tile, with a barrier after each stage. But a lone stage whose threads share nothing beyond a
team is not tiled: it is spread over as many blocks as it can fill.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.types import Shape
from tensorweld.plan.bounds import Box, Reach, box_read
from tensorweld.plan.gpu.products import blocking, product_sizes
from tensorweld.plan.gpu.teams import crossed, power_above
from tensorweld.plan.nest import Nest, Pattern
from tensorweld.plan.steps import Stage
from tensorweld.target.gpu import Gpu, in_vectors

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
    return not (others or nest.across or nest.pattern in (Pattern.PRODUCT, Pattern.SORT))


def points(stage: Stage) -> int:
    return math.prod([span.extent for span in stage.loops.values()])


def wanted_threads(stage: Stage) -> int:
    """How many can work on it at once."""
    nest = stage.nest
    if nest.pattern is Pattern.PRODUCT:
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
        if nest.pattern is Pattern.PRODUCT:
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
