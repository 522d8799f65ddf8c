"""Estimates the cycles of a GPU's kernel: a launch, and the worst of arithmetic, traffic and waiting.

The numbers are from NVIDIA's published descriptions of the A100. None has been fitted to a measurement.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from tensorweld.backends.gpu.blocks import (
    Block,
    blocking,
    is_spread,
    points,
    product_loops,
    product_sizes,
    serial_threads,
    wanted_threads,
)
from tensorweld.backends.gpu.target import Gpu
from tensorweld.backends.gpu.teams import crossed, term_instructions
from tensorweld.ir.graph import Value
from tensorweld.schedule.bounds import Box, Reach, Reaches
from tensorweld.schedule.index import Var
from tensorweld.schedule.nest import Nest, Pattern
from tensorweld.schedule.plan import Stage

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
_NEAR_CACHE_BYTES = 160 << 10
_CACHED_BYTES = 8 << 20  # Of one value, in the cache that all share.
_SECTOR_BYTES = 32  # Memory moves in these.


MOST_SERIAL_STEPS = 100  # Fusions in a loop that is one kernel.
ASKING = 20000  # The host reads a condition, and queues what follows.


def serial_copy_cycles(nbytes: int) -> float:
    return 2 * _BARRIER + nbytes / _BYTES_PER_CYCLE if nbytes <= 64 << 10 else math.inf


class Estimator:
    """`in_serial_loop` is for the steps of a loop that one block runs, with its data in shared memory."""

    def __init__(self, gpu: Gpu, in_serial_loop: bool = False) -> None:
        self.gpu = gpu
        self.hand_off = 0.0 if in_serial_loop else 0.5 * _LAUNCH
        self.reach: Mapping[Nest, Reach] = Reaches()
        self._in_serial_loop = in_serial_loop
        self._factors: dict[Nest, list[int]] = {}

    def granules(self, nest: Nest) -> Mapping[Var, int]:
        return {}

    def burden(self, value: Value) -> float:
        """It takes room on the device too, and a large one pushes all else out of the shared cache."""
        nbytes = value.type.nbytes
        return 2 * (nbytes + 4 * max(0, nbytes - _CACHED_BYTES)) / self.gpu.bytes_per_cycle

    def cycles(
        self, stages: Sequence[Stage], read: Mapping[Value, Box], tiles: Sequence[Var]
    ) -> tuple[float, float]:
        count, gpu = math.prod(tile.extent for tile in tiles), self.gpu
        if self._in_serial_loop:
            return self._serial(stages, read, count), math.inf
        block, blocks = Block(stages, self.reach, gpu), count
        if is_spread([stage.nest for stage in stages]):
            blocks = max(1, -(-wanted_threads(stages[0]) // block.threads))
        shared = _LAUNCH + self._work(stages, read, count, block, blocks)
        # A serial kernel may share its launch with its neighbours.
        is_small = count == 1 and shared < 3 * _LAUNCH
        return 0.8 * _LAUNCH + self._serial(stages, read, count) if is_small else math.inf, shared

    def _serial(self, stages: Sequence[Stage], read: Mapping[Value, Box], count: int) -> float:
        block = Block(stages, self.reach, self.gpu, serial_threads(stages, self.gpu))
        return count * self._work(stages, read, 1, block, 1)

    def _work(
        self, stages: Sequence[Stage], read: Mapping[Value, Box], count: int, block: Block, blocks: int
    ) -> float:
        gpu = self.gpu
        parts = [self._stage(stage, block, block.threads * blocks // count) for stage in stages]
        instructions, waiting = (sum(column) for column in zip(*parts, strict=True))
        room = gpu.shared_bytes // max(1, block.shared_bytes)
        resident = max(1, min(_RESIDENT_BLOCKS, _RESIDENT_THREADS // block.threads, room))
        turns = -(-blocks // gpu.processors)
        once, again = self._traffic(stages, read, count, block, min(resident, turns))
        bounds = (
            turns * instructions * count / blocks / _INSTRUCTIONS_PER_CYCLE,
            max(once / gpu.bytes_per_cycle, turns * again / blocks / _BYTES_PER_CYCLE),
            -(-turns // resident) * waiting,
        )
        total = 0.8 * max(bounds) + 0.2 * sum(bounds)
        if not room:  # Steep, and not infinite, so that the search finds its way to a tile that fits.
            total = (total + _LAUNCH) * (4 * block.shared_bytes / gpu.shared_bytes) ** 3
        return total

    def _stage(self, stage: Stage, block: Block, threads: int) -> tuple[float, float]:
        """The instructions of one tile, and how long it takes with a processor to itself."""
        nest = stage.nest
        each = nest.cycles / max(1, math.prod([var.extent for var in nest.variables]))
        is_far = not self._in_serial_loop and any(value not in block.staged for value in self.reach[nest])
        wait = _FAR_LOAD if is_far else _BARRIER
        if nest.pattern is Pattern.GPU_MATMUL:
            cut, (batch, *sizes) = blocking(stage, threads, self.gpu), product_sizes(stage)
            left, right = self._factor_instructions(nest)
            step = cut.instructions + (cut.rows * left + cut.columns * right) * cut.depth + 16 * threads
            steps = batch * cut.parts(*sizes[:2]) * cut.turns(sizes[2])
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
        self, stages: Sequence[Stage], read: Mapping[Value, Box], count: int, block: Block, resident: int
    ) -> tuple[float, float]:
        """The bytes that move to and from main memory, and those that move through the shared cache."""
        asked: Counter[Value] = Counter()
        passes: Counter[Value] = Counter()
        once = again = 0.0
        for stage in stages:
            nest = stage.nest
            for value, reach in self.reach[nest].items():
                asked[value] += points(stage) * reach.reads
                passes[value] += 1
            for value in crossed(nest):
                if value not in block.staged and value not in block.cached[stage]:
                    again += count * points(stage) * _SECTOR_BYTES * 2
            if nest.pattern is Pattern.GPU_MATMUL:
                cut, (batch, *sizes) = blocking(stage, block.threads, self.gpu), product_sizes(stage)
                panels = (cut.rows + cut.columns) * cut.depth * cut.dtype.itemsize
                again += count * batch * cut.parts(*sizes[:2]) * cut.turns(sizes[2]) * panels / 2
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
            # A later stage finds it in a cache only if that holds what all the blocks under way have read.
            held = resident * nbytes / count
            spills_near, spills_far = (
                held > _NEAR_CACHE_BYTES,
                held * self.gpu.processors > self.gpu.cache_bytes,
            )
            once += min(nbytes, value.type.nbytes) * waste * (passes[value] if spills_far else 1)
            again += nbytes * waste * (passes[value] if spills_near else 1)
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
