"""Estimates the cycles that a tiled kernel takes: arithmetic, memory traffic and load balance."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from tensorweld.backends.cpu.lanes import block_steps, sums_side_by_side
from tensorweld.codegen.context import BLOCK
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.sizes import estimate
from tensorweld.schedule.bounds import Box, Reach, Span, swept
from tensorweld.schedule.index import ZERO, Var
from tensorweld.schedule.nest import Nest, Pattern
from tensorweld.schedule.plan import Fusion, Stage
from tensorweld.schedule.tuning import Tuning
from tensorweld.target import Target

# All in cycles.
HAND_OFF = 4000  # Sharing a kernel between threads, and moving its data between their caches.
CYCLE_SCALE = 1024  # Formulas have no fractions.
_STAGE = 40  # Starting one stage of one tile.
_ROW = 4  # Starting an innermost loop.
_NEAR_BYTE = 1 / 40  # From the second-level cache.
_FAR_BYTE = 1 / 7
COLD_BYTE = 1 / 5.5  # Streamed from main memory.
_RUN_BYTES = 128  # What jumping to another place in a far tensor costs, as bytes read.
_TRANSPOSED_LINES = 128  # A transpose comes back to each cache line. More than this do not stay near.
_MAIN_MEMORY = 4 << 20, 20 << 20  # Over these sizes in bytes, the cost of a far tensor doubles.
_SLAB_BYTE = 1 / 10  # Transposed for a sparse product.
_PANEL_STALL = 0.6
_WRITING = 1.5  # Against reading: a line is fetched, and later written back.
_HIDDEN = 0.7  # The most of the wait for far memory that arithmetic can hide.
# How much each core count matters. The plan must not know the real one, or results would depend on it.
_CORES = {2: 0.8, 4: 0.15, 16: 0.04, 64: 0.01}


class Estimator:
    def __init__(self, target: Target, tuning: Tuning, reach: Mapping[Nest, Reach]) -> None:
        self._l1 = target.l1_bytes * tuning.cache
        self._l2 = target.l2_bytes * tuning.cache
        self.reach = reach
        self.hand_off = HAND_OFF * tuning.hand_off
        # A search asks these thousands of times.
        self._panel_values, self._granules = functools.cache(_panel_values), functools.cache(granules)
        self._nbytes = functools.cache(lambda value: value.type.typical.nbytes)
        self._rate = functools.cache(self._far_rate)

    def cycles(
        self, stages: Sequence[Stage], read: Mapping[Value, Box], tiles: Sequence[Var]
    ) -> tuple[float, float]:
        """On one thread, and shared out. `read` holds what a tile reads from other kernels."""
        count = math.prod(tile.extent for tile in tiles)
        footprint = self._footprints(stages, read)
        again = self._touched_again(stages, footprint)
        resident = self._resident(stages, footprint, again)
        working_set = resident + min(resident / 2, sum(n for x, n in footprint.items() if x not in again))
        beyond_l1 = _ramp(working_set, 0.75 * self._l1, 1.5 * self._l1)
        spill = _ramp(working_set, 0.6 * self._l2, 1.5 * self._l2)
        arithmetic = {stage: _arithmetic(stage, self._granules(stage.nest)) for stage in stages}
        busy = count * (sum(arithmetic.values()) + sum(again.values()) * beyond_l1 * _NEAR_BYTE)
        waiting = count * sum(again.values()) * spill * _FAR_BYTE
        streamed = sum(footprint[value] for value in read if value not in again)
        lost = _ramp(resident + streamed, 0.6 * self._l2, 1.5 * self._l2)
        products = [(x, stage) for stage in stages for x in self._panel_values(stage.nest)]
        panels, prefetched = dict(products), {x: stage for x, stage in products if _is_streamed(stage.nest)}
        for value, box in read.items():
            # A tile finds in cache what the tile before it read, unless its own work has pushed that out.
            repeats = _repeats(box, tiles)
            if (nbytes := self._nbytes(value)) <= self._l2 / 4:
                repeats = max(repeats, count * footprint[value] / max(nbytes, 1) / 2)
            fetches = count / repeats * (1 + (repeats - 1) * lost)
            if value in prefetched:
                busy += fetches * _unhidden(footprint[value], arithmetic[prefetched[value]])
                continue
            fetching = fetches * self._transfer(value, box, footprint[value])
            # The first rows of a product take in a whole panel at once, faster than it can arrive.
            stalled = _PANEL_STALL * fetching if value in panels else 0
            busy, waiting = busy + stalled, waiting + fetching - stalled
        for stage in stages:
            for value in stage.nest.results if stage.staged is None else ():
                waiting += count * self._transfer(value, _written(stage), footprint[value]) * _WRITING
        serial = busy + waiting - min(_HIDDEN * waiting, busy / 2) + count * working_set * spill * _NEAR_BYTE
        return serial, self.hand_off + serial / 2 * self._imbalance(count, serial)

    def granules(self, nest: Nest) -> Mapping[Var, int]:
        return self._granules(nest)

    def burden(self, value: Value) -> float:
        """What a large materialised value costs beyond its own traffic: it pushes all else out of cache."""
        nbytes = value.type.typical.nbytes
        return (
            nbytes
            * _FAR_BYTE
            * (_ramp(nbytes, self._l2 / 4, self._l2) / 2 + 2 * _ramp(nbytes, *_MAIN_MEMORY))
        )

    def _footprints(self, stages: Sequence[Stage], read: Mapping[Value, Box]) -> dict[Value, int]:
        """Bytes that a tile touches. A gather touches less than the box that it could."""
        reachable: dict[Value, int] = defaultdict(int)
        footprint: dict[Value, int] = {}
        for stage in stages:
            nest = stage.nest
            points = math.prod([span.extent for span in stage.loops.values()])
            if nest.pattern is Pattern.MERGE:  # A part searches the whole row, but reads only its share.
                points //= nest.outer[-1].typical
            elif isinstance(op := nest.node.op, ops.BandedScatter):
                points //= op.bands
            for value, reach in self.reach[nest].items():
                # Sparse tables are read once for each panel however tiles are cut, as `cycles` has it.
                is_table = nest.pattern is Pattern.SPARSE and value in nest.node.operands[1:]
                reachable[value] += 0 if is_table else points * reach.reads
            if nest.pattern in (Pattern.REDUCE, Pattern.MATMUL, Pattern.SPARSE):
                points //= math.prod([var.typical for var in nest.inner])
            elif nest.pattern in (Pattern.RANK, Pattern.FFT):
                points = math.prod([span.extent for span in _written(stage)])
            elif nest.pattern is Pattern.SCATTER:
                share = math.prod([span.extent / var.typical for var, span in stage.loops.items()])
                points = min(points, math.ceil(share * nest.results[0].type.typical.size))
            footprint.update((value, points * value.dtype.itemsize) for value in nest.results)
        for value, box in read.items():
            elements = min(reachable[value], math.prod([span.extent for span in box]))
            footprint[value] = elements * value.dtype.itemsize
        return footprint

    def _touched_again(self, stages: Sequence[Stage], footprint: Mapping[Value, int]) -> dict[Value, float]:
        """For each value that a tile wants to keep in cache, the bytes that it moves from there."""
        again: dict[Value, float] = {}
        seen: set[Value] = set()
        for stage in stages:
            nest = stage.nest
            panels = self._panel_values(nest)
            for value in self.reach[nest]:
                passes = _panel_count(stage) if panels and value not in panels else 1
                if times := passes - (value not in seen):
                    again[value] = again.get(value, 0) + times * footprint[value]
            if stage.staged is not None:
                again.update((value, footprint[value]) for value in nest.results)
            seen.update(self.reach[nest], nest.results)
        return again

    def _resident(
        self, stages: Sequence[Stage], footprint: Mapping[Value, int], again: Collection[Value]
    ) -> float:
        """The most bytes that must stay in cache at once."""
        last = {value: stage for stage in stages for value in self.reach[stage.nest]}
        live: set[Value] = set()
        most = 0.0
        for stage in stages:
            live.update([value for value in (*self.reach[stage.nest], *stage.nest.results) if value in again])
            panels = [value for value in self._panel_values(stage.nest) if value not in live]
            panel = (
                min(self._l2 / 4, sum(footprint[value] for value in panels) / _panel_count(stage))
                if panels
                else 0
            )
            most = max(most, panel + sum(map(footprint.__getitem__, live)))
            live -= {value for value in self.reach[stage.nest] if last[value] is stage}
        return most

    def _transfer(self, value: Value, box: Box, nbytes: int) -> float:
        """Cycles to move one box of a tensor that other kernels share."""
        if self._nbytes(value) <= self._l1:
            return nbytes * _NEAR_BYTE
        run = value.dtype.itemsize
        for span, size in zip(reversed(box), reversed(value.shape), strict=False):
            run *= span.extent
            if span.extent < estimate(size):
                break
        return nbytes * (1 + _RUN_BYTES / run) * self._rate(self._nbytes(value))

    def _far_rate(self, nbytes: int) -> float:
        """Cycles for each byte of a tensor of this size."""
        rate = _NEAR_BYTE + (_FAR_BYTE - _NEAR_BYTE) * _ramp(nbytes, 0, self._l2 / 2)
        return rate + _FAR_BYTE * _ramp(nbytes, *_MAIN_MEMORY)

    def _imbalance(self, tiles: int, cycles: float) -> float:
        """How much longer than an even split the busiest core takes."""
        return _imbalance(tiles, max(2, min(int(cycles / (8 * self.hand_off)), max(_CORES))))


@functools.lru_cache(maxsize=1 << 10)
def _imbalance(tiles: int, useful: int) -> float:
    shares = ((min(cores, useful), weight) for cores, weight in _CORES.items())
    return sum(weight * -(-tiles // cores) * cores / tiles for cores, weight in shares)


def scaled_cycles(fusion: Fusion) -> int:
    """A formula for a kernel's cycles on one thread, times CYCLE_SCALE.

    Fetching the tensors of fixed size takes as long at any size. The rest follows the heaviest stage.
    """
    serial = fusion.cycles + fusion.saved
    fetching = sum(x.type.nbytes for x in fusion.reads if x.type.is_static) * _FAR_BYTE
    fixed = min(fetching, serial / 2)
    points = max((stage.nest for stage in fusion.stages), key=lambda nest: nest.cycles).points
    rate = math.ceil((serial - fixed) * CYCLE_SCALE / max(estimate(points), 1))
    return int(fixed * CYCLE_SCALE) + rate * points


def beyond_hand_off(fusion: Fusion) -> int:
    """A size that is negative when a kernel with symbolic sizes is too short to share between threads."""
    typical = fusion.cycles + fusion.saved
    least = min(2 * HAND_OFF, typical / 2) if fusion.parallel else max(2 * HAND_OFF, 1.5 * typical)
    return scaled_cycles(fusion) - int(least * CYCLE_SCALE)


def granules(nest: Nest) -> dict[Var, int]:
    """Loop lengths whose multiples waste no lanes and no part of a register tile."""
    if isinstance(op := nest.node.op, ops.Matmul):
        rows = [var for var in nest.outer[op.batch_rank : -1] if var.extent != 1]
        # Rows along several axes are counted as one run, which `_arithmetic` rounds up.
        return dict.fromkeys(rows if len(rows) == 1 else (), op.height) | {
            nest.outer[-1]: nest.inner[-1].typical
        }
    if isinstance(op, ops.SparseMatmul):
        row, output = nest.outer[:: -1 if op.rows_last else 1]
        return {row: op.width, output: op.chunk * nest.inner[-1].typical}
    if isinstance(op, ops.Stockham):
        return {nest.outer[-1]: nest.lanes}
    if not nest.vector:
        return {}
    squares = {nest.across: nest.lanes} if nest.across and block_steps(nest) > BLOCK else {}
    whole = nest.lanes // math.gcd(nest.lanes, math.prod(var.typical for var in nest.vector[1:]))
    return nest.jammed | squares | {nest.vector[0]: whole * (sums_side_by_side(nest) or 1)}


def _written(stage: Stage) -> Box:
    nest = stage.nest
    if nest.pattern is Pattern.SCATTER:
        shape = nest.results[0].type.typical.shape
        return tuple(
            [
                Span(ZERO, min(estimate(swept(x, stage.loops).extent), n))
                for x, n in zip(nest.writes, shape, strict=True)
            ]
        )
    box = [stage.loops[var] for var in nest.outer]
    if isinstance(op := nest.node.op, ops.Cumulative | ops.Sort | ops.LowestK | ops.Merge):
        axis = len(box) if isinstance(op, ops.Merge) else op.axis
        box.insert(axis, Span(ZERO, estimate(nest.results[0].shape[axis])))
    elif isinstance(op, ops.Stockham):
        box.insert(op.to, Span(ZERO, nest.results[0].shape[op.to]))
    return tuple(box)


def _ramp(x: float, low: float, high: float) -> float:
    return 0 if x <= low else 1 if x >= high else (x - low) / (high - low)


def _repeats(box: Box, tiles: Sequence[Var]) -> float:
    """How many tiles in a row read the same box."""
    moving = {var for span in box for var in span.start.variables}
    repeats = 1
    for tile in reversed(tiles):
        if tile in moving:
            break
        repeats *= tile.extent
    return repeats


def _arithmetic(stage: Stage, granules: Mapping[Var, int]) -> float:
    """Cycles for one tile of a stage, counting lanes and rows that it leaves empty."""
    nest, loops = stage.nest, stage.loops
    steps = granules if len(nest.vector) <= 1 else {}
    share = 1.0
    if isinstance(op := nest.node.op, ops.Matmul):
        columns, width = loops[nest.outer[-1]], nest.inner[-1].typical
        share += width / columns.extent if columns.start.alignment % width else 0
        if len(steps) == 1:
            run = _run_of_rows(stage, op)
            share *= 1 + max(0, op.height * 3 // 4 - run % op.height) / run if run % op.height else 1
    elif isinstance(op, ops.SparseMatmul):
        return _STAGE + _sparse_arithmetic(stage, op)
    elif nest.across and block_steps(nest) == BLOCK and loops[nest.vector[0]].extent > _TRANSPOSED_LINES:
        share = 2
    for var, span in loops.items():
        step = steps.get(var, 1)
        share *= -(-span.extent // step) / -(-var.typical // step)
    rows = math.prod([span.extent for var, span in loops.items() if var not in nest.vector])
    innermost = nest.variables and nest.variables[-1] in nest.vector
    return _STAGE + nest.cycles * share + (_ROW * rows if innermost else 0)


def _sparse_arithmetic(stage: Stage, op: ops.SparseMatmul) -> float:
    """A tile copies in the whole depth of its rows, and computes each chunk of outputs that it overlaps."""
    nest = stage.nest
    (row, width), (output, chunk) = granules(nest).items()
    panels, (start, extent) = -(-stage.loops[row].extent // width), stage.loops[output]
    chunks = -(-(extent + estimate((start % chunk).high)) // chunk)
    share = panels / -(-row.typical // width) * chunks / -(-output.typical // chunk)
    copied = panels * width * nest.inner[0].typical * nest.results[0].dtype.itemsize
    return nest.cycles * share + copied * (_NEAR_BYTE if op.rows_last else _SLAB_BYTE)


def _run_of_rows(stage: Stage, op: ops.Matmul) -> int:
    """How many rows are dealt out to register tiles together. A loop that may be clipped ends the run."""
    run = 1
    for var in reversed(stage.nest.outer[op.batch_rank : -1]):
        start, extent = stage.loops[var]
        run *= extent
        if start.terms and not (start.within(var.extent - extent + 1)):
            break
    return run


def _is_streamed(nest: Nest) -> bool:
    return isinstance(op := nest.node.op, ops.Matmul) and op.streamed


def _unhidden(nbytes: int, cycles: float) -> float:
    """How much longer a product of these cycles takes for prefetching its panels from main memory."""
    fetching = nbytes * COLD_BYTE
    return max(0, fetching - cycles) + min(fetching, cycles) / 4


def _panel_count(stage: Stage) -> int:
    return -(-stage.loops[stage.nest.outer[-1]].extent // stage.nest.inner[-1].typical)


def _panel_values(nest: Nest) -> set[Value]:
    """What a matrix product reads its right factor from. It keeps one panel of that in cache at a time."""
    if nest.pattern is not Pattern.MATMUL:
        return set()
    return {term.value for term in nest.reads if nest.inner[-1] in term.variables}
