"""Searches for the tile sizes at which a group of nests costs least."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeAlias

from tensorweld.ir.graph import Value
from tensorweld.ir.sizes import Size, ceiling, estimate, larger, quotient, substitute, surely_le, symbols_in
from tensorweld.schedule.bounds import Box, Reach, Span, box_read, union
from tensorweld.schedule.index import ZERO, Index, Var
from tensorweld.schedule.nest import Nest
from tensorweld.schedule.plan import Fusion, Stage, Strip, tile_count
from tensorweld.schedule.signature import group_signature

_Choice: TypeAlias = tuple[int, ...]  # For each loop, how many times its tiles are halved.
_Sizes: TypeAlias = tuple[tuple[int, int], ...]  # Each root loop that is cut: its position and its tile size.
_SLACK = 1.25  # How much larger than was planned a tile may be, when sizes are symbolic.
_UNCUT_GROWTH = 4  # The same, along a loop that was planned whole.
_MANY_TILES = 16  # With so many along a loop, they need not be even, and keep their size.
_FAR_LONGER = 32
_HOPELESS = 1.3  # Times the best cost so far: smaller tiles are not tried.


class Tiling(NamedTuple):
    """The outcome of a search, in a form that suits every group with the same signature."""

    sizes: _Sizes
    cycles: float
    cuts: tuple["_Cut", ...] = ()  # With symbolic sizes, what `sizes` become at any length.
    is_searched: bool = True  # Or else the sizes were found before the group had all its nests.


class _Cut(NamedTuple):
    """A symbolic loop is cut evenly into `pieces`. If it `grows`, a longer one gets a multiple of those."""

    position: int
    size: int
    granule: int
    pieces: int
    grows: bool

    def tile(self, loop: Var) -> tuple[Var, Span]:
        is_small = self.size <= self.granule or self.size * _MANY_TILES <= loop.typical
        if not isinstance(loop.extent, Size) or (self.grows and is_small):
            tile = Var(0, ceiling(loop.extent, self.size) - 1)
            return tile, Span(Index.of(tile) * self.size, self.size)
        last, granule = larger(loop.extent - 1, 0), self.granule
        pieces = self.pieces * (last // int(self.pieces * self.size * _SLACK) + 1 if self.grows else 1)
        strip = Strip(ceiling(loop.extent, granule), quotient(last // granule, pieces) + 1)
        return strip, Span(Index.of(strip) * granule, strip.steps * granule)


class Costs(Protocol):
    """What a machine's estimator tells the search."""

    reach: Mapping[Nest, Reach]
    hand_off: float  # A kernel of under twice these cycles is not worth tiling.

    def cycles(
        self, stages: Sequence[Stage], read: Mapping[Value, Box], tiles: Sequence[Var]
    ) -> tuple[float, float]:
        """On one thread, and shared out. `read` holds what a tile reads from other kernels."""

    def granules(self, nest: Nest) -> Mapping[Var, int]:
        """Loop lengths whose multiples waste no lanes and no part of a register tile."""

    def burden(self, value: Value) -> float:
        """What a large materialised value costs beyond its own traffic."""


class Tilings:
    """Searches once for each signature, so a repeated layer costs little more than one."""

    launches_are_dear = False  # Whether even small kernels that are needed in several places should merge.

    def __init__(self, estimator: Costs) -> None:
        self.estimator = estimator
        self._known: dict[Hashable, Tiling | None] = {}

    def best(self, nests: Sequence[Nest], staged: set[Nest]) -> Tiling | None:
        key = group_signature(nests, staged)
        if key not in self._known:
            self._known[key] = self._search(nests, staged)
        return self._known[key]

    def kept(self, nests: Sequence[Nest], staged: set[Nest], earlier: Tiling) -> Tiling | None:
        """A group at the tile sizes that it had with fewer nests, which spares a search if they will do."""
        key = group_signature(nests, staged), earlier.sizes
        if key not in self._known:
            self._known[key] = Tiler(nests, staged, self.estimator).at(earlier.sizes)
        return self._known[key]

    def _search(self, nests: Sequence[Nest], staged: set[Nest]) -> Tiling | None:
        return Tiler(nests, staged, self.estimator).search()

    def fusion(self, nests: Sequence[Nest], staged: set[Nest], tiling: Tiling) -> Fusion:
        return Tiler(nests, staged, self.estimator).fusion(tiling)


class Tiler:
    """`nests` go from the root, whose loops are tiled, back to the first to run."""

    most_tiled = 4  # Loops: the longest, and of equals the outermost.

    def __init__(self, nests: Sequence[Nest], staged: set[Nest], estimator: Costs) -> None:
        self._nests = nests
        self._staged = staged
        self._made = {value for nest in nests for value in nest.results}
        self._reach = estimator.reach
        self._estimator = estimator
        self._whole = [{var: Span(ZERO, var.extent) for var in nest.variables} for nest in nests]
        self._is_sized = any(nest.signature.is_sized for nest in nests)

    def fusion(self, tiling: Tiling) -> Fusion:
        fusion = self._tiled({self._nests[0].variables[at]: size for at, size in tiling.sizes})
        assert fusion is not None
        if not self._is_sized:
            return fusion
        tiles, stages = self._with_cuts(tiling.cuts)
        return replace(fusion, tiles=tiles, stages=tuple(stages))

    def at(self, sizes: _Sizes) -> Tiling | None:
        if self._is_sized:
            return None
        fusion = self._tiled({self._nests[0].variables[at]: size for at, size in sizes})
        return Tiling(sizes, fusion.cycles, is_searched=False) if fusion else None

    def search(self) -> Tiling | None:
        """None if the kernel would compute only part of a value that it has to materialise."""
        root, loops = self._nests[0], self._free_loops()
        loops = [
            var for var in loops if var in sorted(loops, key=lambda var: -var.typical)[: self.most_tiled]
        ]

        @functools.cache
        def cost(sizes: _Sizes) -> float:
            fusion = self._tiled({root.variables[at]: size for at, size in sizes})
            return fusion.cycles if fusion else math.inf

        if cost(()) == math.inf:
            return None
        if cost(()) < 2 * self._estimator.hand_off:
            return self._at_any_size((), cost)
        candidates = {root.variables.index(var): self.sizes_along(var) for var in loops}

        def sizes(choice: _Choice) -> _Sizes:
            return tuple(
                (at, candidates[at][halvings])
                for at, halvings in zip(candidates, choice, strict=True)
                if halvings
            )

        @functools.cache
        def cycles(choice: _Choice) -> float:
            exists = all(
                0 <= halvings < len(candidates[at]) for at, halvings in zip(candidates, choice, strict=True)
            )
            return cost(sizes(choice)) if exists else math.inf

        starts = [_descend((0,) * len(loops), cycles)]
        starts += [min(path, key=cycles) for path in self.other_paths(list(candidates.values()))]
        chosen = sizes(min((_climb(start, cycles) for start in starts), key=cycles))
        return self._at_any_size(min(chosen, chosen[::-1], key=cost), cost)

    def _free_loops(self) -> list[Var]:
        root = self._nests[0]
        return [var for var in root.outer if var not in root.whole and var.extent != 1]

    def sizes_along(self, var: Var) -> list[int]:
        """The tile sizes to try along a root loop, from the whole of it down."""
        return _candidate_sizes(var.typical, self._granule(var))

    def other_paths(self, candidates: Sequence[list[int]]) -> list[list[_Choice]]:
        """Ways through the tile sizes to try besides the greedy one."""
        return []

    def _granule(self, var: Var) -> int:
        """What tile sizes along a root loop should be multiples of, for the stages that follow it."""
        tile = _tile_number(0, max(var.typical, 2))
        wishes = []
        for stage in self._stages({var: _tile_span(tile, 1)})[0]:
            steps = self._estimator.granules(stage.nest)
            following = [loop for loop, span in stage.loops.items() if span.start.terms.get(tile) == 1]
            wishes += [(stage.nest.cycles, steps.get(loop, 1)) for loop in following]
        heaviest = max(wishes)[0]
        return math.lcm(*(step for cycles, step in wishes if cycles >= heaviest / 4))

    def _stages(self, spans: Mapping[Var, Span]) -> tuple[list[Stage], dict[Value, Box]]:
        """The stages in order, each with its box, and the boxes that they read from other kernels."""
        boxes: dict[Value, Box] = {}
        stages: list[Stage] = []
        for nest, whole in zip(self._nests, self._whole, strict=True):
            loops = dict(whole) if stages else {**whole, **spans}
            stages.append(Stage(nest, loops, _produce(nest, loops, boxes) if stages else None))
            for value, reach in self._reach[nest].items():
                read = box_read(reach, loops, wraps=value not in self._made)
                boxes[value] = union(boxes[value], read, value) if value in boxes else read
        return stages[::-1], boxes

    def _tiled(self, sizes: Mapping[Var, int]) -> Fusion | None:
        """None if tiles would not divide a materialised value exactly between them."""
        cut = [var for var, size in sizes.items() if size < var.typical]
        tiled = {var: _tile_number(place, -(-var.typical // sizes[var])) for place, var in enumerate(cut)}
        tiles = tuple(tiled.values())
        stages, read = self._placed({var: _tile_span(tile, sizes[var]) for var, tile in tiled.items()})
        if not stages:
            return None
        if self._is_sized:
            stages, read = (
                list(map(_typical_stage, stages)),
                {x: _typical_box(box) for x, box in read.items()},
            )
        serial, shared = self._estimator.cycles(stages, read, tiles)
        return Fusion(tiles, tuple(stages), shared < serial, min(serial, shared), max(0, serial - shared))

    def _placed(self, spans: Mapping[Var, Span]) -> tuple[list[Stage], dict[Value, Box]]:
        """As `_stages`, with those that are not staged materialised. No stages if tiles cannot do that."""
        stages, read = self._stages(spans)
        for number, stage in enumerate(stages):
            if stage.staged is not None and stage.nest not in self._staged:
                if not _partitions(stage.staged, stage.nest.results[0], spans):
                    return [], read
                stages[number] = Stage(stage.nest, stage.loops, None)
        return stages, read

    def _at_any_size(self, sizes: _Sizes, cost: Callable[[_Sizes], float]) -> Tiling:
        """The search has cut the typical loops. This finds tiles that suit loops of any length.

        A loop that it left whole is cut too once it is far longer, unless tiles would then repeat work.
        """
        if not self._is_sized:
            return Tiling(sizes, cost(sizes))
        loops = self._nests[0].variables
        counts = {at: -(-loops[at].typical // size) for at, size in sizes}
        cuts = {at: _Cut(at, size, self._granule(loops[at]), counts[at], False) for at, size in sizes}
        least = self._work_when_long(list(cuts.values()))
        if least == math.inf:
            return Tiling((), cost(()))
        for var in (var for var in self._free_loops() if isinstance(var.extent, Size)):
            if (at := loops.index(var)) in cuts:
                # Two threads need an even number of tiles, which the other loops may already give.
                pieces = 1 + math.prod(counts.values()) // counts[at] % 2
                grown = cuts | {at: cuts[at]._replace(pieces=pieces, grows=True)}
            else:
                granule = self._granule(var)
                grown = {at: _Cut(at, _UNCUT_GROWTH * max(var.typical, 2 * granule), granule, 1, True)} | cuts
            if self._work_when_long(list(grown.values())) <= _SLACK * least:
                cuts = grown
        return Tiling(sizes, cost(sizes), tuple(cuts.values()))

    def _with_cuts(self, cuts: Sequence[_Cut]) -> tuple[tuple[Var, ...], list[Stage]]:
        loops = self._nests[0].variables
        tiles = {loops[cut.position]: cut.tile(loops[cut.position]) for cut in cuts}
        stages, _ = self._placed({var: span for var, (_, span) in tiles.items()})
        return tuple(tile for tile, _ in tiles.values()), stages

    def _work_when_long(self, cuts: Sequence[_Cut]) -> float:
        """Cycles of arithmetic at far larger sizes, with all that the tiles repeat."""
        tiles, stages = self._with_cuts(cuts)

        def when_long(size: int) -> int:
            return substitute(size, {x: min(_FAR_LONGER * x.typical, x.most) for x in symbols_in(size)})

        total = 0.0
        for stage in stages:
            points = math.prod(
                min(when_long(x.extent), when_long(var.extent)) for var, x in stage.loops.items()
            )
            total += stage.nest.cycles * points / math.prod(var.typical for var in stage.loops)
        return total * math.prod(when_long(tile_count(tile)) for tile in tiles) if stages else math.inf


def _typical_box(box: Box) -> Box:
    return tuple([_typical_span(span) for span in box])


def _typical_span(span: Span) -> Span:
    return Span(span.start, max(estimate(span.extent), 1)) if isinstance(span.extent, Size) else span


def _typical_stage(stage: Stage) -> Stage:
    loops = {var: _typical_span(span) for var, span in stage.loops.items()}
    return Stage(stage.nest, loops, stage.staged and _typical_box(stage.staged))


@functools.lru_cache(maxsize=1 << 10)
def _tile_number(place: int, count: int) -> Var:
    """Tilings share their variables, so that the arithmetic on them can be cached."""
    return Var(0, count - 1)


@functools.lru_cache(maxsize=1 << 10)
def _tile_span(tile: Var, size: int) -> Span:
    return Span(Index.of(tile) * size, size)


def _candidate_sizes(extent: int, granule: int) -> list[int]:
    """Tile sizes from the whole loop down, each about half the one before."""
    sizes = [extent]
    while sizes[-1] > granule:
        pieces = 2 * -(-extent // sizes[-1])
        half = -(-extent // (pieces * granule)) * granule
        sizes.append(half if half < sizes[-1] else sizes[-1] - granule)
    return sizes


def _moved(choice: _Choice, down: int, up: int = -1) -> _Choice:
    return tuple([halvings + (loop == down) - (loop == up) for loop, halvings in enumerate(choice)])


def _descend(choice: _Choice, cycles: Callable[[_Choice], float]) -> _Choice:
    """Halves one loop at a time, always the one that costs least, and returns the best tiling met."""
    best = choice
    while choice and cycles(choice) <= _HOPELESS * cycles(best):
        choice = min((_moved(choice, loop) for loop in range(len(choice))), key=cycles)
        best = min(best, choice, key=cycles)
    return best


def _climb(choice: _Choice, cycles: Callable[[_Choice], float]) -> _Choice:
    """Undoes early halvings that looked free only because nothing fitted in cache yet."""
    moves = list(itertools.permutations(range(-1, len(choice)), 2))
    while True:
        better = min((_moved(choice, *move) for move in moves), key=cycles, default=choice)
        if cycles(better) >= 0.999 * cycles(choice):
            return choice
        choice = better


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


def _partitions(box: Box, value: Value, spans: Mapping[Var, Span]) -> bool:
    """`spans` are those of the root's loops that are cut."""
    unused = dict(spans)
    for span, size in zip(box, value.shape, strict=True):
        if span.extent == size:
            continue
        var = next((var for var, tile in unused.items() if tile == span), None)
        if var is None:
            return False
        is_even = not isinstance(var.extent, Size)
        if not surely_le(size, ceiling(var.extent, span.extent) * span.extent if is_even else var.extent):
            return False
        del unused[var]
    return not unused
