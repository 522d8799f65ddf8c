"""Chooses the loop that a nest's vector lanes run along, and estimates the nest's cycles.

The choice looks at whole tensors and never at tiles, so it fixes the order of a reduction.
"""

import math
from collections import Counter
from collections.abc import Iterator

from tensorweld.ir import ops
from tensorweld.ir.patterns import monoid
from tensorweld.plan.costs import INSTRUCTIONS_PER_CYCLE, instructions
from tensorweld.plan.index import Index, Var, flatten
from tensorweld.plan.nest import Choose, Combine, Compute, Count, Nest, Pattern
from tensorweld.target.cpu import Target

MAX_SHUFFLED_STRIDE = 4  # Up to here, a strided vector is loaded whole and shuffled instead of gathered.
_SCALAR_ELEMENTS = 4  # Fewer elements than this are quicker left in scalar registers.
_SORT_CYCLES = {Pattern.RANK: 20, Pattern.SORT: 200}  # For each element.


def choose_lanes(nest: Nest, target: Target) -> None:
    elements = math.prod(var.extent for var in nest.variables)
    if nest.pattern is Pattern.MATMUL:
        width = nest.inner[-1].extent
        nest.lanes = min(width, target.lanes(nest.results[0].dtype))
        padded = elements / nest.outer[-1].extent * -(-nest.outer[-1].extent // width)
        nest.cycles = padded / nest.lanes / INSTRUCTIONS_PER_CYCLE
        return
    model = _Model(nest)
    widest = _widest_vector(nest, target)
    options: list[tuple[tuple[Var, ...], int]] = [((), 1)]
    if elements >= _SCALAR_ELEMENTS:
        for run in model.runs(widest):
            extent = math.prod(var.extent for var in run)
            options.append((run, min(widest, 1 << (extent - 1).bit_length())))
    nest.vector, nest.lanes = min(options, key=lambda option: model.cycles(*option))
    nest.cycles = model.cycles(nest.vector, nest.lanes) + elements * _SORT_CYCLES.get(nest.pattern, 0)
    nest.whole.update(nest.vector[1:])


def _widest_vector(nest: Nest, target: Target) -> int:
    """A register of the commonest type; a wider type may take two."""
    sizes = Counter(term.value.dtype.accumulator.itemsize for term in nest.terms if term.value.dtype.bits > 1)
    size = max(sizes.most_common(1)[0][0], max(sizes) // 2) if sizes else 1
    return target.vector_bytes // size


def can_reorder(nest: Nest) -> bool:
    return nest.pattern is Pattern.FOLD and monoid(nest.node.regions[0]) is not None


class _Model:
    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.loads = [flatten(term.at, term.value.shape) for term in nest.reads]
        self.store = flatten(nest.writes, nest.results[0].shape)
        self.positions: list[Index] = []  # Indices that are used as numbers.
        self.arithmetic = 1
        for term in nest.terms:
            match term.form:
                case Compute(op):
                    self.arithmetic += instructions(op, term.value.dtype)
                case Combine(_, operands):
                    self.arithmetic += len(operands) - 1
                case Count(position) | Choose(position) if position.terms:
                    self.arithmetic += 2
                    self.positions.append(position)
        if isinstance(nest.node.op, ops.Reduce | ops.Scatter):
            self.arithmetic += len(nest.node.regions[0].nodes)

    def runs(self, lanes: int) -> Iterator[tuple[Var, ...]]:
        """Each loop that can be vectorised, and runs of short ones that walk memory as one."""
        nest = self.nest
        groups = [nest.outer, nest.inner] if can_reorder(nest) else [nest.outer]
        if nest.pattern in (Pattern.RANK, Pattern.SORT):
            groups = [nest.inner]
        for group in groups:
            loops = [var for var in group if var.extent > 1]
            if nest.pattern is Pattern.SCATTER:
                # Lanes must hit distinct elements, without changing the order of those that collide.
                loops = [
                    v for v in loops if v not in nest.whole or (v is loops[-1] and self.store.stride(v) == 1)
                ]
            yield from ((var,) for var in reversed(loops))
            run = loops[-1:]
            for var in reversed(loops[:-1]):
                extent = math.prod(inner.extent for inner in run)
                if extent % lanes == 0 or extent > 8 * lanes or not self._continues(var, run[0]):
                    break
                run.insert(0, var)
                yield tuple(run)

    def _continues(self, outer: Var, inner: Var) -> bool:
        if self.nest.pattern is Pattern.SCATTER:
            return False
        for index in *self.loads, self.store, *self.positions:
            stride = index.stride(inner)
            if stride is None or index.stride(outer) != stride * inner.extent:
                return False
        return True

    def cycles(self, run: tuple[Var, ...], lanes: int) -> float:
        nest = self.nest
        extent = math.prod(var.extent for var in run)
        steps = math.prod(var.extent for var in nest.variables) / extent * -(-extent // lanes)
        each = self.arithmetic + sum(_access(index, run, lanes, MAX_SHUFFLED_STRIDE) for index in self.loads)
        writing = _access(self.store, run, lanes, 1) * len(nest.results)
        if nest.pattern is not Pattern.FOLD:
            return steps * (each + writing) / INSTRUCTIONS_PER_CYCLE
        results = nest.results[0].type.size
        if run and run[0] in nest.inner:
            finishing = results * (2 + 3 * math.log2(lanes))
        else:
            finishing = results / lanes * writing
            each = max(each, 4)  # Each step waits for the one before.
        return (steps * each + finishing) / INSTRUCTIONS_PER_CYCLE


def _access(index: Index, run: tuple[Var, ...], lanes: int, shuffled: int) -> float:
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
    return 2 * abs(stride) if stride is not None and abs(stride) <= shuffled else 2.5 * lanes
