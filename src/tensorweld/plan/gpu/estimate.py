"""Estimates the cycles of a GPU's kernel: a launch, and the worst of arithmetic, traffic and waiting.

The numbers are from NVIDIA's published descriptions of the A100. None has been fitted to a measurement.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from tensorweld.ir.graph import Value
from tensorweld.plan.bounds import Box, Reach, Reaches
from tensorweld.plan.gpu.blocks import Block, is_spread, points, wanted_threads
from tensorweld.plan.gpu.products import blocking, product_loops, product_sizes
from tensorweld.plan.gpu.teams import crossed, term_instructions
from tensorweld.plan.index import Var
from tensorweld.plan.nest import Nest, Pattern
from tensorweld.plan.steps import Stage
from tensorweld.target.gpu import Gpu

# In cycles.
_LAUNCH = 3000
_FAR_LOAD = 250  # The wait for main memory, when a thread has two loads under way.
_BARRIER = 40
_DEPENDENT = 2  # Between two instructions of one thread.
# Of one processor.
_INSTRUCTIONS_PER_CYCLE = 64
_BYTES_PER_CYCLE = 48  # From the second-level cache.
_RESIDENT_THREADS = 1024
_RESIDENT_BLOCKS = 16
_CACHED_BYTES = 8 << 20  # Of one value, in the cache that all share.
_SECTOR_BYTES = 32  # Memory moves in these.


class Estimator:
    hand_off: float = 0.6 * _LAUNCH

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.reach: Mapping[Nest, Reach] = Reaches()
        self._factors: dict[Nest, list[int]] = {}

    def burden(self, value: Value) -> float:
        """It takes room on the device too, and a large one pushes all else out of the shared cache."""
        nbytes = value.type.nbytes
        return 2 * (nbytes + 4 * max(0, nbytes - _CACHED_BYTES)) / self.gpu.bytes_per_cycle

    def cycles(
        self, stages: Sequence[Stage], read: Mapping[Value, Box], tiles: Sequence[Var]
    ) -> tuple[float, float]:
        gpu, block = self.gpu, Block(stages, self.reach, self.gpu)
        count = blocks = math.prod(tile.extent for tile in tiles)
        if is_spread([stage.nest for stage in stages]):
            blocks = max(1, -(-wanted_threads(stages[0]) // block.threads))
        parts = [self._stage(stage, block, block.threads * blocks // count) for stage in stages]
        instructions, waiting = (sum(column) for column in zip(*parts, strict=True))
        room = gpu.shared_bytes // max(1, block.shared_bytes)
        resident = max(1, min(_RESIDENT_BLOCKS, _RESIDENT_THREADS // block.threads, room))
        turns = -(-blocks // gpu.processors)
        once, again = self._traffic(stages, read, count, block)
        bounds = (
            turns * instructions * count / blocks / _INSTRUCTIONS_PER_CYCLE,
            max(once / gpu.bytes_per_cycle, turns * again / blocks / _BYTES_PER_CYCLE),
            -(-turns // resident) * waiting,
        )
        total = _LAUNCH + 0.8 * max(bounds) + 0.2 * sum(bounds)
        if not room:  # Steep, and not infinite, so that the search finds its way to a tile that fits.
            total *= (4 * block.shared_bytes / gpu.shared_bytes) ** 3
        return math.inf, total

    def _stage(self, stage: Stage, block: Block, threads: int) -> tuple[float, float]:
        """The instructions of one tile, and how long it takes with a processor to itself."""
        nest = stage.nest
        each = nest.cycles / max(1, math.prod([var.extent for var in nest.variables]))
        wait = _FAR_LOAD if any(value not in block.staged for value in self.reach[nest]) else _BARRIER
        if nest.pattern is Pattern.PRODUCT:
            cut, (batch, *sizes) = blocking(stage, threads, self.gpu), product_sizes(stage)
            left, right = self._factor_instructions(nest)
            step = cut.instructions + (cut.rows * left + cut.columns * right) * cut.depth + 16 * threads
            steps = batch * cut.steps(*sizes)
            return steps * step, wait + steps * (max(wait, step / threads * _DEPENDENT) + 2 * _BARRIER)
        wanted, barriers = max(1, wanted_threads(stage)), 1 + 2 * (nest.team.bit_length() - 1)
        if nest.pattern is Pattern.SORT:
            levels = nest.inner[0].extent.bit_length() - 1
            barriers = levels * (levels + 1) // 2
            each += barriers * 10
        rounds = -(-wanted // threads)
        steps = rounds * -(-points(stage) // (wanted * nest.lanes))
        instructions = points(stage) * each + wanted * (8 + 2 * barriers) + 8 * threads
        return instructions, steps * (wait + nest.lanes * each * _DEPENDENT) + rounds * barriers * _BARRIER

    def _factor_instructions(self, nest: Nest) -> list[int]:
        """For one element of each factor of a product."""
        if nest not in self._factors:
            sides = product_loops(nest)[1:3]
            own = ([x for x in nest.terms if not x.variables.isdisjoint(side)] for side in sides)
            self._factors[nest] = [2 + sum(map(term_instructions, terms)) for terms in own]
        return self._factors[nest]

    def _traffic(
        self, stages: Sequence[Stage], read: Mapping[Value, Box], count: int, block: Block
    ) -> tuple[float, float]:
        """The bytes that move to and from main memory, and those that move through the shared cache."""
        asked: Counter[Value] = Counter()
        once = again = 0.0
        for stage in stages:
            nest = stage.nest
            for value, reach in self.reach[nest].items():
                asked[value] += points(stage) * reach.reads
            for value in crossed(nest):
                if value not in block.staged and value not in block.cached[stage]:
                    again += count * points(stage) * _SECTOR_BYTES * 2
            if nest.pattern is Pattern.PRODUCT:
                cut, (batch, *sizes) = blocking(stage, block.threads, self.gpu), product_sizes(stage)
                panels = (cut.rows + cut.columns) * cut.depth * cut.dtype.itemsize
                again += count * batch * cut.steps(*sizes) * panels / 2
            for value in nest.results if stage.staged is None else ():
                nbytes = min(value.type.nbytes, count * points(stage) * value.dtype.itemsize)
                last = [stage.loops[var].extent for var in nest.outer if var.extent > 1][-1:]
                is_cut = last and last[0] < value.shape[-1] and nest.inner[:1] != nest.vector
                written = nbytes * (_waste(last[0] * value.dtype.itemsize) if is_cut else 1)
                once, again = once + written, again + written
        for value, box in read.items():
            nbytes = (
                count * min(asked[value], math.prod([span.extent for span in box])) * value.dtype.itemsize
            )
            waste = _waste(_run_bytes(value, box))
            once += min(nbytes, value.type.nbytes) * waste
            again += nbytes * waste
        return once, again


def _run_bytes(value: Value, box: Box) -> float:
    """How much of a box is consecutive in memory."""
    run = value.dtype.itemsize
    for span, size in zip(reversed(box), reversed(value.shape), strict=True):
        run *= span.extent
        if span.extent < size:
            return run
    return math.inf


def _waste(run_bytes: float) -> float:
    return 1 + _SECTOR_BYTES / max(1, run_bytes)
