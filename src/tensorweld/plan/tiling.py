"""Cuts a group of nests into tiles, by a model of arithmetic, memory traffic and load balance."""

import math
from collections.abc import Mapping, Sequence

from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.plan.bounds import Box, Reach, Span, box_read, union
from tensorweld.plan.index import ZERO, Index, Var
from tensorweld.plan.nest import Nest, Pattern
from tensorweld.plan.steps import Fusion, Stage
from tensorweld.target.cpu import Target

# All in cycles.
_HAND_OFF = 3000  # Sharing a kernel between threads.
_STAGE = 40  # Starting one stage of one tile.
_ROW = 4  # Starting an innermost loop.
_L2_BYTE = 1 / 48
_FAR_BYTE = 1 / 6
_RUN_BYTES = 96  # What jumping to another place in a far tensor costs, as bytes read.
# How much each core count matters. The plan must not know the real one, or results would depend on it.
_CORES = {2: 0.8, 4: 0.15, 16: 0.04, 64: 0.01}


class Tiler:
    def __init__(self, target: Target, reach: Mapping[Nest, Reach]) -> None:
        self._target = target
        self._reach = reach

    def best(self, nests: Sequence[Nest], staged: set[Nest]) -> Fusion:
        """`nests` go from the root, whose loops are tiled, back to the first to run.

        Halves one loop at a time, always the one that costs least, and keeps the best tiling met.
        """
        root = nests[0]
        sizes = {var: var.extent for var in root.outer if var not in root.whole}
        best = self._tiled(nests, staged, sizes)
        assert best is not None
        if best.cycles < 2 * _HAND_OFF:
            return best
        granules = self._granules(nests)
        while True:
            options = []
            for var, size in sizes.items():
                half = _halved(var.extent, size, granules.get(var, 1))
                if half < size and (fusion := self._tiled(nests, staged, sizes | {var: half})):
                    options.append((fusion, sizes | {var: half}))
            if not options:
                return best
            fusion, sizes = min(options, key=lambda option: option[0].cycles)
            if fusion.cycles > 1.3 * best.cycles:
                return best
            if fusion.cycles < best.cycles:
                best = fusion

    def _granules(self, nests: Sequence[Nest]) -> dict[Var, int]:
        """For the root's loops, sizes whose multiples waste no lanes and no part of a register tile."""
        root = nests[0]
        granules = {root.vector[0]: root.lanes} if root.vector else {}
        for nest in nests:
            if isinstance(op := nest.node.op, ops.Matmul):
                row, column = nest.outer[-2:]
                # The root's loops are matched by their length, which at worst gives a poorer tile.
                for var in reversed(root.outer):
                    if var.extent == column.extent and var is not row:
                        granules[var] = math.lcm(granules.get(var, 1), nest.inner[-1].extent)
                        break
                rows = [var for var in root.outer if var.extent == row.extent and var not in granules]
                granules.update(dict.fromkeys(rows[-1:], op.height))
        return granules

    def _tiled(self, nests: Sequence[Nest], staged: set[Nest], sizes: Mapping[Var, int]) -> Fusion | None:
        """None if tiles would not divide a materialised value exactly between them."""
        tiles = {var: Var(0, (var.extent - 1) // size) for var, size in sizes.items() if size < var.extent}
        boxes: dict[Value, Box] = {}
        stages = []
        for nest in nests:
            loops = {var: Span(ZERO, var.extent) for var in nest.variables}
            box = None
            if nest is nests[0]:
                loops.update(
                    (var, Span(Index.of(tile) * sizes[var], sizes[var])) for var, tile in tiles.items()
                )
            else:
                box = _produce(nest, loops, boxes)
                if nest not in staged and not _partitions(box, nest.results[0], list(tiles.values())):
                    return None
            stages.append(Stage(nest, loops, box if nest in staged else None))
            for value, reach in self._reach[nest].items():
                read = box_read(value, reach, loops)
                boxes[value] = union(boxes[value], read, value) if value in boxes else read
        count = math.prod(tile.extent for tile in tiles.values())
        serial = count * sum(map(_arithmetic, stages)) + self._traffic(stages, boxes, list(tiles.values()))
        shared = _HAND_OFF + serial / 2 * _imbalance(count, serial)
        return Fusion(tuple(tiles.values()), tuple(reversed(stages)), shared < serial, min(serial, shared))

    def _traffic(self, stages: Sequence[Stage], boxes: Mapping[Value, Box], tiles: Sequence[Var]) -> float:
        """Cycles spent moving data. `boxes` holds what is read from other kernels."""
        count = math.prod(tile.extent for tile in tiles)
        l1, l2 = self._target.l1_bytes, self._target.l2_bytes
        footprint = {value: _volume(box) * value.dtype.itemsize for value, box in boxes.items()}
        for stage in stages:
            extents = [stage.loops[var].extent for var in stage.nest.outer]
            if stage.nest.pattern in (Pattern.SCAN, Pattern.RANK, Pattern.SORT):
                extents.append(stage.nest.inner[0].extent)
            footprint.update(
                (value, math.prod(extents) * value.dtype.itemsize) for value in stage.nest.results
            )
        working_set = sum(footprint.values())
        spill = min(1, max(0, 2 * working_set / l2 - 1))
        reuse = 0 if working_set <= l1 else _L2_BYTE + spill * _FAR_BYTE
        cycles = 0.0
        for stage in stages:
            touched = sum(footprint[value] for value in (*self._reach[stage.nest], *stage.nest.results))
            cycles += count * (touched + _rereads(stage)) * reuse
            if stage.staged is None:
                written = tuple(stage.loops[var] for var in stage.nest.outer)
                for value in stage.nest.results:
                    cycles += count * self._transfer(value, written, footprint[value])
        for value, box in boxes.items():
            # A tile finds in cache what the tile before it read, unless its own work has pushed that out.
            moving = {var for span in box for var in span.start.variables}
            repeats = 1
            for tile in reversed(tiles):
                if tile in moving:
                    break
                repeats *= tile.extent
            fetches = count / repeats * (1 + (repeats - 1) * spill)
            cycles += fetches * self._transfer(value, box, footprint[value])
        return cycles

    def _transfer(self, value: Value, box: Box, nbytes: int) -> float:
        """Cycles to move one box of a tensor that other kernels share."""
        if value.type.nbytes <= self._target.l1_bytes:
            return nbytes * _L2_BYTE
        run = value.dtype.itemsize
        for span, size in zip(reversed(box), reversed(value.shape), strict=False):
            run *= span.extent
            if span.extent < size:
                break
        near = value.type.nbytes <= self._target.l2_bytes // 4
        return nbytes * (1 + _RUN_BYTES / run) * (_FAR_BYTE / 2 if near else _FAR_BYTE)


def _halved(extent: int, size: int, granule: int) -> int:
    pieces = 2 * -(-extent // size)
    half = -(-extent // (pieces * granule)) * granule
    return half if half < size else max(granule, size - granule)


def _produce(nest: Nest, loops: dict[Var, Span], boxes: dict[Value, Box]) -> Box:
    """Narrows the nest's loops to what later stages read of it, and returns what it then computes."""
    result, *others = [value for value in nest.results if value in boxes]
    wanted = boxes.pop(result)
    for other in others:
        wanted = union(wanted, boxes.pop(other), result)
    box = []
    for index, span, size in zip(nest.writes, wanted, result.shape, strict=True):
        var = next(iter(index.terms), None)
        if isinstance(var, Var) and var in loops and var not in nest.whole and var not in nest.inner:
            loops[var] = span
            box.append(span)
        else:
            box.append(Span(ZERO, size))
    return tuple(box)


def _partitions(box: Box, value: Value, tiles: Sequence[Var]) -> bool:
    unused = set(tiles)
    for (start, extent), size in zip(box, value.shape, strict=True):
        if extent == size:
            continue
        tile = next((tile for tile in unused if start == Index.of(tile) * extent), None)
        if tile is None or tile.extent * extent < size:
            return False
        unused.remove(tile)
    return not unused


def _volume(box: Box) -> int:
    return math.prod([span.extent for span in box])


def _arithmetic(stage: Stage) -> float:
    """Cycles for one tile of a stage, counting lanes and rows that it leaves empty."""
    nest, loops = stage.nest, stage.loops
    granules = {nest.vector[0]: nest.lanes} if len(nest.vector) == 1 else {}
    share = 1.0
    if isinstance(op := nest.node.op, ops.Matmul):
        row, column = nest.outer[-2:]
        width = nest.inner[-1].extent
        granules = {row: op.height, column: width}
        if loops[column].start.alignment % width:
            share *= 1 + width / loops[column].extent
    for var, span in loops.items():
        granule = granules.get(var, 1)
        share *= -(-span.extent // granule) / -(-var.extent // granule)
    rows = math.prod([span.extent for var, span in loops.items() if var not in nest.vector])
    return _STAGE + nest.cycles * share + (_ROW * rows if nest.vector else 0)


def _rereads(stage: Stage) -> float:
    """Bytes that a matrix product reads again: its left factor, for each panel after the first."""
    nest = stage.nest
    if nest.pattern is not Pattern.MATMUL:
        return 0
    panels = -(-stage.loops[nest.outer[-1]].extent // nest.inner[-1].extent)
    left = math.prod(stage.loops[var].extent for var in nest.outer[:-1] + nest.inner[-2:-1])
    return (panels - 1) * left * nest.results[0].dtype.itemsize


def _imbalance(tiles: int, cycles: float) -> float:
    """How much longer than an even split the busiest core takes."""
    useful = max(2, int(cycles / (8 * _HAND_OFF)))
    return sum(
        weight * -(-tiles // min(cores, useful)) * min(cores, useful) / tiles
        for cores, weight in _CORES.items()
    )
