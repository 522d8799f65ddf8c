"""Chooses the loop that a nest's vector lanes run along, and estimates the nest's cycles.

The choice looks at whole tensors and never at tiles, so it fixes the order of a reduction.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import TypeAlias

from tensorweld.codegen.context import BLOCK, MAX_SHUFFLED_STRIDE, is_near, table_entry
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.ops.elementwise import instructions
from tensorweld.ir.patterns import monoid
from tensorweld.ir.sizes import Size, estimate, most
from tensorweld.schedule.index import Index, Var, flatten
from tensorweld.schedule.nest import (
    INSTRUCTIONS_PER_CYCLE,
    Choose,
    Combine,
    Compute,
    Count,
    Nest,
    Pattern,
    Term,
    may_share_rows,
    stacked_loop,
)
from tensorweld.target import Target, dot_step

Run: TypeAlias = tuple[Var, ...]


_SCALAR_ELEMENTS = 4  # Fewer elements than this are quicker left in scalar registers.
_SHORT_FORMULA = 40  # Terms. A longer one is not worth writing out for each row of a block.
_SQUARE_TERMS = 10  # The same, for each row of a square.
_SQUARE_ELEMENTS = 1 << 14
_CROWDED_BYTES = 2048
_JAMMED_TERMS = 100
_STENCIL_ROWS = 4
_WORTH_WIDENING = 200_000  # Cycles. LLVM takes longer over wide vectors.
_LONG_CHAIN, _MOST_WIDENED = 32, 500  # Instructions.
_WITH_LONG_ROUTINES = ops.Fn.SIN, ops.Fn.COS, ops.Fn.TAN, ops.Fn.REMAINDER  # For rare operands.
_SORT_CYCLES = {Pattern.MERGE: 0, Pattern.SORT: 200}  # For each element.
_MERGE_CYCLES = 14  # For each vector, in each round.
_PASS_CYCLES = 3  # For each vector of a Fourier transform, besides its butterfly.
_SIDE_BY_SIDE = 1024  # Rows up to this long can be sorted one in each lane, within the cache.
_UNSIFTED = 64  # The same, for the top few of rows that may be long. Only lanes along a row can skip keys.
_LISTED_UPDATE = 5  # Instructions to apply one update of a scatter from a list.
_LIST = 300  # The same, to start and end the lists of one row.
_FEW_VECTORS = 16
_SORTED_ROW = 1000  # Instructions: the least that it takes to sort a row with lanes along it.


def choose_lanes(nest: Nest, target: Target) -> None:
    elements = math.prod(var.typical for var in nest.variables)
    if isinstance(op := nest.node.op, ops.Matmul):
        width = nest.inner[-1].typical
        nest.lanes = min(width, target.lanes(nest.results[0].dtype))
        padded = elements / nest.outer[-1].typical * -(-nest.outer[-1].typical // width)
        each = dot_step(target, op.group).instructions / op.group if op.group else 1
        nest.cycles = padded * each / nest.lanes / INSTRUCTIONS_PER_CYCLE
        return
    if isinstance(op, ops.SparseMatmul):
        _, _, step, _, in_block = nest.inner
        nest.lanes = min(op.width if op.along_rows else in_block.typical, target.lanes(nest.results[0].dtype))
        nest.cycles = op.cycles * step.typical * -(-nest.outer[op.rows_last].typical // op.width)
        return
    model = LaneModel(nest, target)
    if isinstance(op, ops.Stockham):
        signals, nest.vector = nest.outer[-1], nest.variables[-1:]  # The loop that it reads along.
        nest.lanes = min(target.lanes(nest.results[0].dtype), 1 << (most(signals.extent) - 1).bit_length())
        vectors = elements / signals.typical * -(-signals.typical // nest.lanes)
        each = sum(_PASS_CYCLES + radix // 2 for radix in op.radices) + 2 * _PASS_CYCLES
        nest.cycles = model.cycles(nest.vector, nest.lanes) + vectors * each / (2 if op.kind == "RFFT" else 1)
        return
    nest.vector, nest.lanes = min(model.options(), key=lambda option: model.cycles(*option))
    nest.cycles = model.cycles(nest.vector, nest.lanes) + elements * _SORT_CYCLES.get(nest.pattern, 0)
    if isinstance(op, ops.Merge):
        rounds = estimate(op.parts).bit_length()
        nest.cycles = nest.results[0].type.typical.size * rounds * _MERGE_CYCLES / nest.lanes
    nest.across = model.across(nest.vector, nest.lanes)
    nest.jammed = model.jammed(nest.vector)
    nest.interleaved = model.interleaved(nest.vector)
    nest.lanes = _widened_lanes(nest, target)
    if isinstance(nest.node.op, ops.Concatenate):
        nest.whole.update(nest.jammed)
    nest.whole.update(nest.vector[1:], [nest.interleaved] if nest.interleaved else [])


def vectors_in_step(nest: Nest, target: Target) -> int:
    """How many registers each value of a map should fill.

    A processor looks too few instructions ahead to overlap one long chain of them with the next. Several
    chains, written side by side, keep it busy.
    """
    is_along_rows = nest.pattern is Pattern.MAP and nest.vector == nest.variables[-1:] and nest.lanes > 1
    return _chains_in_step(nest, target) if is_along_rows else 1


def _widened_lanes(nest: Nest, target: Target) -> int:
    """The same for a reduction. All its vectors are as wide as its running values, so it needs many."""
    if nest.pattern is not Pattern.REDUCE or len(nest.vector) != 1 or nest.lanes == 1:
        return nest.lanes
    lanes = nest.lanes * min(_chains_in_step(nest, target), 4)
    return lanes if nest.vector[0].typical >= 8 * lanes else nest.lanes


def _chains_in_step(nest: Nest, target: Target) -> int:
    if nest.cycles < _WORTH_WIDENING or target.small_code or nest.jammed:
        return 1
    (var,) = nest.vector
    if any(flatten(term.at, term.value.shape).stride(var) not in (0, 1) for term in nest.reads):
        return 1
    costs: list[int] = []
    chains: dict[Term, int] = {}
    for term in reversed(nest.terms):  # Nearly every term comes before its operands.
        if isinstance(form := term.form, Compute) and var in term.variables:
            if isinstance(form.op, ops.Apply) and form.op.fn in _WITH_LONG_ROUTINES:
                return 1
            costs.append(instructions(form.op, term.value.dtype))
            chains[term] = costs[-1] + max(chains.get(x, 0) for x in form.operands)
    if sum(costs) > _MOST_WIDENED or max(chains.values(), default=0) < max(_LONG_CHAIN, sum(costs) / 3):
        return 1
    # A chain of simple ops, as in a hash, needs few registers. A math function needs several.
    return 8 if 2 * len(costs) > sum(costs) > 2 * _LONG_CHAIN and target.registers >= 32 else 4


def lanes_collide(nest: Nest, run: Run) -> bool:
    """Whether the lanes of a scatter may hit the same element."""
    if nest.pattern is not Pattern.SCATTER or not run or run[0] not in nest.whole:
        return False
    return flatten(nest.writes, nest.results[0].shape).stride(run[0]) != 1


def block_steps(nest: Nest) -> int:
    """How many steps along `across` are taken together.

    A whole vector's, if the lanes read lines that compete for one set of the cache and would not stay there.
    """
    if (
        not nest.across
        or len(nest.terms) > _SQUARE_TERMS
        or nest.results[0].type.typical.size < _SQUARE_ELEMENTS
    ):
        return BLOCK
    var = nest.vector[0]
    if nest.across.typical % nest.lanes or var.typical % nest.lanes:
        return BLOCK
    wide = [term for term in nest.reads if term.value.dtype.itemsize >= 4]
    jumps = [estimate(flatten(x.at, x.value.shape).stride(var) or 0) * x.value.dtype.itemsize for x in wide]
    return nest.lanes if any(jump and jump % _CROWDED_BYTES == 0 for jump in jumps) else BLOCK


class LaneModel:
    """Counts the instructions that a nest takes with its lanes along each loop."""

    def __init__(self, nest: Nest, target: Target) -> None:
        self._nest = nest
        self._target = target
        self._may_unroll = not target.small_code
        self._widest = _widest_vector(nest, target)
        self._loops = [var for var in nest.working if var.extent != 1]
        self._store = flatten(nest.writes, nest.results[0].shape)
        self.loads = [(term, flatten(term.at, term.value.shape)) for term in nest.reads]
        self._positions: list[Index] = []  # Indices that are used as numbers.
        self._arithmetic: Counter[frozenset[Var]] = Counter()
        for term in nest.terms:
            match term.form:
                case Compute(op):
                    self._arithmetic[term.variables] += instructions(op, term.value.dtype)
                case Combine(_, operands):
                    self._arithmetic[term.variables] += len(operands) - 1
                case Count(position) | Choose(position) if position.terms:
                    self._arithmetic[term.variables] += 2
                    self._positions.append(position)
        self._arithmetic[frozenset(self._loops)] += 1 + sum(len(body.nodes) for body in nest.node.regions)

    def options(self) -> Iterator[tuple[Run, int]]:
        needs_lanes = self._may_be_a_long_sort and self._widest > 1
        if not needs_lanes:
            yield (), 1
        if needs_lanes or math.prod(var.typical for var in self._loops) >= _SCALAR_ELEMENTS:
            for run in self._runs():
                yield (
                    run,
                    min(self._widest, 1 << (math.prod(most(var.extent) for var in run) - 1).bit_length()),
                )

    @property
    def _may_be_a_long_sort(self) -> bool:
        """Whether its rows have a symbolic length, which may be far from the one that is planned for."""
        length = self._nest.inner[0].extent if self._nest.pattern is Pattern.RANK else 0
        return isinstance(length, Size) and most(length) > _SIDE_BY_SIDE

    def _sorts_side_by_side(self) -> bool:
        nest, longest = self._nest, _SIDE_BY_SIDE
        if self._may_be_a_long_sort:
            if math.prod(var.typical for var in nest.outer) < self._widest:
                return False
            is_whole = nest.results[0].type.size == nest.points
            longest = longest if is_whole else _UNSIFTED
        return nest.inner[0].typical <= longest

    def _runs(self) -> Iterator[Run]:
        """Each loop that can be vectorised, and runs of short ones that walk memory as one."""
        nest = self._nest
        reorders = nest.pattern is Pattern.REDUCE and monoid(nest.node.regions[0])
        groups = [nest.outer, nest.inner] if reorders or nest.pattern is Pattern.SCAN else [nest.outer]
        if nest.pattern is Pattern.RANK:
            groups = [nest.inner, nest.outer] if self._sorts_side_by_side() else [nest.inner]
        for group in [nest.inner] if nest.pattern in _SORT_CYCLES else groups:
            loops = [var for var in group if var.extent != 1]
            if nest.pattern is Pattern.SCATTER:
                # Lanes must not change the order of updates that collide.
                loops = [v for v in loops if v in self._loops and (v not in nest.whole or v is loops[-1])]
                if isinstance(op := nest.node.op, ops.BandedScatter):
                    window = nest.variables[-len(op.axes.window) :]
                    loops = [v for v in loops if v in window and not lanes_collide(nest, (v,))]
            yield from ((var,) for var in reversed(loops))
            run = loops[-1:]
            for var in reversed(loops[:-1]):
                extent = math.prod(inner.extent for inner in run)
                if (
                    isinstance(extent, Size)
                    or extent % self._widest == 0
                    or extent > 8 * self._widest
                    or not self._continues(var, run[0])
                ):
                    break
                run.insert(0, var)
                yield tuple(run)

    def _continues(self, outer: Var, inner: Var) -> bool:
        if self._nest.pattern is Pattern.SCATTER:
            return False
        for index in *(address for _, address in self.loads), self._store, *self._positions:
            stride = index.stride(inner)
            if stride is None or index.stride(outer) != stride * inner.extent:
                return False
        return True

    def across(self, run: Run, lanes: int) -> Var | None:
        """A loop along which reads that the lanes would gather are consecutive, as in a transpose."""
        nest = self._nest
        if nest.pattern not in (Pattern.MAP, Pattern.UPDATE) or len(nest.terms) > _SHORT_FORMULA:
            return None
        if not self._may_unroll:
            return None
        if len(run) != 1 or run[0] is not self._loops[-1] or not BLOCK <= lanes <= run[0].typical:
            return None
        far = [address for _, address in self.loads if not is_near(address.stride(run[0]) or 0)]
        fitting = (
            var for var in self._loops if var.typical >= BLOCK and any(a.stride(var) == 1 for a in far)
        )
        return next(fitting, None)

    def jammed(self, run: Run) -> dict[Var, int]:
        """For a stack, a stencil or a reduction across lanes, outer loops whose steps can share loads."""
        nest = self._nest
        jammed: dict[Var, int] = {}
        if stacked := self._stacked(run):
            return {stacked: stacked.typical}
        if self._is_stencil(run):
            return {self._loops[-2]: _STENCIL_ROWS}
        if nest.pattern is not Pattern.REDUCE or not run or run[0] not in nest.inner or not self._may_unroll:
            return jammed
        room = min(self._target.registers * 5 // 8, _JAMMED_TERMS // len(nest.terms))
        streamed = [term for term, _ in self.loads if run[0] in term.variables]

        def shared_bytes(var: Var | None) -> int:
            return sum(term.value.dtype.itemsize for term in streamed if var not in term.variables)

        sharing = [
            var for var in nest.outer if var.extent != 1 and 3 * shared_bytes(var) > shared_bytes(None)
        ]
        for var in sorted(sharing, key=lambda var: var.typical)[:2]:
            size = var.typical if var.extent in range(min(room, 8) + 1) else min(room, 4)
            if size > 1:
                jammed[var], room = size, room // size
        return jammed

    def _is_stencil(self, run: Run) -> bool:
        """Whether each row reads much of what the row before it has read."""
        if not (self._may_unroll and may_share_rows(self._nest)) or list(run) != self._loops[1:][-1:]:
            return False
        if not run or any(address.stride(run[0]) not in (0, 1) for _, address in self.loads):
            return False
        row, reads = self._loops[-2], {(term.value, at) for term, at in self.loads if at.stride(run[0])}
        again = sum((x, at + step) in reads for x, at in reads if (step := at.stride(row)))
        return row.typical >= 4 * _STENCIL_ROWS and 4 * again >= len(reads) > 0

    def _stacked(self, run: Run) -> Var | None:
        """The loop along which a few pieces, one step each, are joined, if they share enough."""
        nest, var = self._nest, stacked_loop(self._nest)
        if not run or not var or var in run or self.interleaved(run) or self.across(run, self._widest):
            return None
        uses = Counter(x for term in nest.terms if isinstance(term.form, Compute) for x in term.form.operands)
        shared = [term for term, count in uses.items() if run[-1] in term.variables for _ in range(count - 1)]
        return var if len(shared) >= var.typical or any(isinstance(x.form, Compute) for x in shared) else None

    def interleaved(self, run: Run) -> Var | None:
        """A short last loop inside the vector loop. Its vectors are woven together and stored as one."""
        if self._nest.pattern is not Pattern.MAP or len(run) != 1 or self._loops[-2:-1] != [run[0]]:
            return None
        return self._loops[-1] if is_near(self._loops[-1].extent) and self._widest > 1 else None

    def cycles(self, run: Run, lanes: int, plain: Collection[Value] = ()) -> float:
        """As if the values in `plain` were laid out to suit the lanes."""
        nest, across = self._nest, self.across(run, lanes)
        total: float = sum(
            self._trips(variables, run, lanes) * cost for variables, cost in self._arithmetic.items()
        )
        for term, address in self.loads:
            cost = 1 if term.value in plain else _access(address, run, lanes, MAX_SHUFFLED_STRIDE)
            if cost > lanes > 1 and (
                entry := table_entry(address, run[-1], lanes, term.value.dtype, self._target)
            ):
                cost = 3 + 2 * entry.high / lanes
            blocked = across and address.stride(across) == 1
            total += self._trips(term.variables, run, lanes) * (min(cost, lanes / 2) if blocked else cost)
        steps = self._trips(frozenset(self._loops), run, lanes)
        if isinstance(op := nest.node.op, ops.Concatenate):  # Its loops are cut, so a step meets few pieces.
            spanned = lanes if nest.variables[op.axis] in run else 1
            total *= min(1, 1 / len(nest.node.operands) + (spanned - 1) / nest.variables[op.axis].typical)
        writing = _access(self._store, run, lanes, MAX_SHUFFLED_STRIDE if self.interleaved(run) else 1)
        if lanes_collide(nest, run):
            writing = _LISTED_UPDATE * lanes
            total += math.prod(var.typical for var in self._loops if var not in run) * _LIST
        elif nest.pattern is Pattern.SCATTER and (not run or writing > lanes):
            writing += _LISTED_UPDATE * lanes  # The old elements are tested and read one by one too.
        along_inner = bool(run) and run[0] in nest.inner
        if nest.pattern is Pattern.SCAN:
            total = max(total + steps * (writing + along_inner * 3 * math.log2(lanes)), steps * 8)
        elif nest.pattern is Pattern.RANK:
            length, kept = nest.inner[0].typical, nest.results[0].type.typical.size
            rows = math.prod(var.typical for var in nest.outer)
            comparisons = math.log2(max(2 * kept / rows, 1)) ** 2 / 2
            total += steps * (comparisons + writing * kept / rows / length) + along_inner * rows * _SORTED_ROW
        elif nest.pattern is not Pattern.REDUCE:
            total += steps * writing * len(nest.results)
        elif along_inner:
            total += nest.results[0].type.typical.size * (2 + 3 * math.log2(lanes))
        else:  # Each step waits for the one before.
            total = (
                max(total, steps * (2 if run else 8)) + nest.results[0].type.typical.size / lanes * writing
            )
            if run and total > _WORTH_WIDENING and nest.results[0].type.typical.size < _FEW_VECTORS * lanes:
                total *= 1.1  # Tiles would be too few, or too short for wide vectors.
        return total / INSTRUCTIONS_PER_CYCLE

    def _trips(self, variables: frozenset[Var], run: Run, lanes: int) -> int:
        """How often something runs, once it is hoisted out of the loops that it does not change in."""
        total = trips = 1
        for var in self._loops:
            if var not in run:
                total *= var.typical
            elif var is run[0]:
                total *= -(-math.prod([inner.typical for inner in run]) // lanes)
            if var in variables:
                trips = total
        return trips


def _widest_vector(nest: Nest, target: Target) -> int:
    """A register of the commonest type; a wider type may take two."""
    if nest.pattern is Pattern.RANK:
        return target.lanes(nest.results[0].dtype)
    varying = (term.value.dtype for term in nest.terms if term.variables and not isinstance(term.form, Count))
    sizes = Counter(dtype.accumulator.itemsize for dtype in varying if dtype.bits > 1)
    if not sizes:
        return max(1, target.vector_bytes // max(4, nest.results[0].dtype.itemsize))
    return max(1, target.vector_bytes // max(sizes.most_common(1)[0][0], max(sizes) // 2))


def _access(index: Index, run: Run, lanes: int, shuffled: int) -> float:
    """Instructions to move one vector."""
    if not run:
        return 1
    var = run[-1]
    stride = index.stride(var)
    if stride is None:  # It may still be plain within an aligned vector.
        step, lane = Index.of(Var(0, var.high // lanes)) * lanes, Var(0, lanes - 1)
        split = index.substitute(lambda v: step + Index.of(lane) if v is var else Index.of(v))
        stride = None if var in split.variables else split.stride(lane)
    if stride in (0, 1):
        return 1
    if lanes == 1:  # Nothing is gathered, but neighbours are still kinder to the cache.
        return 1.25
    return 2 * abs(stride) if type(stride) is int and abs(stride) <= shuffled else 8 + 1.5 * lanes


def sums_side_by_side(nest: Nest) -> int | None:
    """The vectors of results that a reduction makes at once, if the number of results is symbolic.

    One alone would wait for each addition, and a longer run would often be left over.
    """
    along = nest.vector[0] if nest.pattern is Pattern.REDUCE and len(nest.vector) == 1 else None
    return 4 if along and along in nest.outer and isinstance(along.extent, Size) else None
