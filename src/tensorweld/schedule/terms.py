"""Writes ops out as nests and terms. Whether a value is inlined or stored is decided elsewhere."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from tensorweld.analysis.proofs import Proofs
from tensorweld.errors import InternalError
from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Value
from tensorweld.ir.patterns import monoid, splat
from tensorweld.ir.sizes import estimate, is_symbolic, larger, smaller, surely_le
from tensorweld.ir.types import Shape, other_axes, pick
from tensorweld.schedule.index import Division, Index, Indices, Var, variables_of
from tensorweld.schedule.maps import affine_index, through_slices, through_view
from tensorweld.schedule.nest import (
    Choose,
    Combine,
    Compute,
    Count,
    Literal,
    Lookup,
    Nest,
    Pattern,
    Term,
    stacked_loop,
)

_MAX_INDEX_WEIGHT = 32  # Chains of reshapes and transposes would otherwise grow indices exponentially.
_MAX_LOOKUP_DEPTH = 16  # Each index that is itself looked up is a level of recursion.
_USUAL_LANES, _MOST_LANES = 8, 16
_USUAL_TILES = 4
_USUAL_BLOCK = 64  # Rows or columns of a product that one block of a GPU computes.
_SCALAR_PENALTY = 16  # What a matrix product's left factor costs, computed one element at a time.


def can_inline(node: Node) -> bool:
    if isinstance(node.op, ops.Reduce):
        x, axes = node.operands[0], node.op.axes
        # Along the last axis a longer reduction has lanes of its own to fill.
        limit = 4 if x.rank - 1 in axes else 27
        is_short = not is_symbolic(lengths := pick(x.shape, axes)) and math.prod(lengths) <= limit
        return monoid(node.regions[0]) is not None and is_short
    moves = ops.View, ops.Pad, ops.Concatenate, ops.DynamicSlice, ops.Gather, ops.Iota, ops.SizeValue
    return isinstance(node.op, (ops.Elementwise, *moves))


def _loops(shape: Shape) -> tuple[tuple[Var, ...], Indices]:
    variables = tuple(Var(0, size - 1) for size in shape)
    return variables, tuple(map(Index.of, variables))


class TermWriter:
    """Works from a graph's results back to its parameters.

    `uses[value]` collects the terms that nests want of a value. They are reads until `inline` turns
    them into formulas, which asks for terms of the operands in turn. A CPU `hoists` a term out of the loops
    that it does not change in, but on a GPU other threads take those steps.
    """

    def __init__(
        self, stored: dict[Value, str], rearranged: set[Value], proofs: Proofs, hoists: bool
    ) -> None:
        self._proofs = proofs
        self._hoists = hoists
        self.stored = stored  # Values that must not be inlined, and why. Grows as awkward indices are found.
        self.uses: dict[Value, dict[tuple[Nest, Indices], Term]] = defaultdict(dict)
        self._rearranged = rearranged
        self._lookups: dict[tuple[Term, int, int], Lookup] = {}
        self._lookup_depth = 0

    def term(self, nest: Nest, value: Value, at: Indices, evaluations: float) -> Term:
        while isinstance(op := value.op, ops.View | ops.DynamicSlice | ops.Gather):
            if sum([index.weight for index in at]) > _MAX_INDEX_WEIGHT and splat(value) is None:
                self.stored.setdefault(value, "inlined, its index would be too long")
            if not value.type.is_static and _may_lose_emptiness(value, at):
                self.stored.setdefault(value, "it may be empty, and is read under padding")
            if value in self.stored and splat(value) is None:
                break
            value, at = self._source(nest, value, at, evaluations)
        term = self.uses[value].get((nest, at))
        if term is None:
            term = self.uses[value][nest, at] = Term(value, at, variables_of(at))
            nest.terms.append(term)
            if isinstance(op, ops.Constant) and op.type.size == 1:
                term.form = Literal(op.array.reshape(()))
        if self._hoists:
            term.evaluations = min(term.evaluations + evaluations, _most_evaluations(nest, term))
        else:
            term.evaluations = max(term.evaluations, evaluations)
        return term

    def _source(self, nest: Nest, value: Value, at: Indices, evaluations: float) -> tuple[Value, Indices]:
        """The element that an op which only moves elements takes this one from."""
        op, (x, *indices) = value.op, value.operands
        if isinstance(op, ops.DynamicSlice):
            return x, self._shifted(nest, x, op.sizes, indices, at)
        if isinstance(op, ops.Gather):

            def start(where: Indices, axis: int) -> Index:
                high = x.shape[axis] - (op.sizes[axis] or 1)
                if (index := affine_index(indices[0], where)) is not None and index.within(high + 1):
                    return index
                return self._lookup(nest, indices[0], where, 0, high, evaluations)

            return x, through_slices(op.axes, x.rank, indices[0].rank, at, start)
        assert isinstance(op, ops.View)
        at = through_view(op, x.shape, at)
        if isinstance(op, ops.Reshape) and x in self._rearranged and _divides_lanes(nest, at):
            self.stored.setdefault(x, "inlined, its reshaped index would need a division")
        return x, at

    def _lookup(self, nest: Nest, value: Value, at: Indices, low: int, high: int, count: float) -> Index:
        known = splat(value)
        if known is not None or low == high:
            return Index(low if known is None else smaller(larger(int(known), low), high))
        if self._lookup_depth >= _MAX_LOOKUP_DEPTH:
            self.stored.setdefault(value, "it is an index in a long chain of indices")
        self._lookup_depth += 1
        key = self.term(nest, value, at, count), low, high
        self._lookup_depth -= 1
        if key not in self._lookups:
            # Only a scalar is trusted: under padding, or in a lane that is off, an element reads as anything.
            least, greatest = value.dtype.limits
            is_inside = surely_le(low, least) and surely_le(greatest, high)
            is_inside = is_inside or (not value.shape and self._proofs.contain(value, low, high))
            self._lookups[key] = Lookup(*key, needs_clamp=not is_inside)
        return Index.of(self._lookups[key])

    def _shifted(self, nest: Nest, x: Value, sizes: Shape, starts: Sequence[Value], at: Indices) -> Indices:
        return tuple(
            index + self._lookup(nest, start, (), 0, whole - size, 1)
            for index, start, whole, size in zip(at, starts, x.shape, sizes, strict=True)
        )

    def inline(self, nest: Nest, term: Term) -> None:
        node, at, count = term.value.node, term.at, term.evaluations
        assert node is not None
        match node.op:
            case ops.Elementwise() as op:
                term.form = Compute(op, tuple(self.term(nest, x, at, count) for x in node.operands))
            case ops.Iota(_, axis):
                term.form = Count(at[axis])
            case ops.SizeValue(size):
                term.form = Count(Index(size))
            case ops.Reduce(axes):
                term.form = self._short_reduction(nest, term, node, axes)
            case ops.Pad() as op:
                term.form = self._padding(nest, term, op)
            case ops.Concatenate(axis):
                term.form = self._concatenation(nest, term, axis)
            case _:
                source = self.term(nest, *self._source(nest, term.value, at, count), count)
                term.form = Choose(Index(), (), (source,))

    def _short_reduction(self, nest: Nest, term: Term, node: Node, axes: tuple[int, ...]) -> Combine:
        x, initial = node.operands
        operands = [self.term(nest, initial, (), 1)]
        for position in itertools.product(*(range(x.shape[axis]) for axis in sorted(axes))):
            at = list(term.at)
            for axis, index in zip(sorted(axes), position, strict=True):
                at.insert(axis, Index(index))
            operands.append(self.term(nest, x, tuple(at), term.evaluations))
        fn = monoid(node.regions[0])
        assert fn is not None
        return Combine(fn, tuple(operands))

    def _padding(self, nest: Nest, term: Term, op: ops.Pad) -> Choose:
        x, fill = term.value.operands[0], self.term(nest, term.value.operands[1], (), 1)
        at, inside = [], []
        for index, size, low, gap in zip(term.at, x.shape, op.low, op.interior, strict=True):
            at.append((index - low) // (gap + 1))
            inside += [(index - low, (size - 1) * (gap + 1) + 1), ((index - low) % (gap + 1), 1)]
        if any(position.outside(size) for position, size in inside):
            return Choose(Index(), (), (fill,))
        share = min(1, x.type.typical.size / max(term.value.type.typical.size, 1))
        form = Choose(Index(), (), (self.term(nest, x, tuple(at), term.evaluations * share),))
        for position, size in inside:
            if not position.within(size):
                inner = Term(term.value, term.at, term.variables, term.evaluations, form)
                nest.terms.append(inner)
                form = Choose(position, (0, size), (fill, inner, fill))
        return form

    def _concatenation(self, nest: Nest, term: Term, axis: int) -> Choose:
        position, operands = term.at[axis], term.value.operands
        ends = list(itertools.accumulate(x.shape[axis] for x in operands))
        pieces = list(zip(operands, [0, *ends], ends, strict=False))
        # Under padding, the position can be wholly out of range.
        met = [piece for piece in pieces if not (position - piece[1]).outside(piece[0].shape[axis])]
        met = met or [pieces[0 if surely_le(position.high, 0) else -1]]
        low, high = (
            min(max(estimate(end), 0), estimate(ends[-1]) - 1) for end in (position.low, position.high)
        )
        terms = []
        for x, start, end in met:
            overlap = max(1, min(estimate(end), high + 1) - max(estimate(start), low))
            at = (*term.at[:axis], position - start, *term.at[axis + 1 :])
            terms.append(self.term(nest, x, at, term.evaluations * overlap / max(high - low + 1, 1)))
        return Choose(position, tuple(start for _, start, _ in met[1:]), tuple(terms))

    def nest(self, node: Node) -> Nest:
        """The nest that stores the node's results."""
        if can_inline(node):
            variables, at = _loops(node.results[0].shape)
            nest = Nest(Pattern.MAP, node, node.results, variables, at)
            nest.inputs = (Term(node.results[0], at, variables_of(at), node.results[0].type.typical.size),)
            nest.terms.append(nest.inputs[0])
            self.inline(nest, nest.inputs[0])
            return nest
        match node.op:
            case ops.Reduce(axes):
                return self._reduction(node, axes)
            case ops.Matmul() as op:
                return self._matmul(node, op)
            case ops.SparseMatmul() as op:
                return self._sparse(node, op)
            case ops.GpuMatmul() as op:
                return self._product(node, op)
            case ops.Cumulative(_, axis):
                return self._along(Pattern.SCAN, node, axis)
            case ops.Sort(axis):
                return self._along(Pattern.SORT, node, axis)
            case ops.LowestK(axis):
                return self._along(Pattern.RANK, node, axis)
            case ops.Stockham() as op:
                return self._transform(node, op)
            case ops.Merge():
                return self._merge(node)
            case ops.DynamicUpdateSlice():
                return self._update(node)
            case ops.Scatter(axes):
                return self._scatter(node, axes)
        raise InternalError(f"{node.op} should have been lowered")

    def _reduction(self, node: Node, axes: tuple[int, ...]) -> Nest:
        x = node.operands[0]
        variables, at = _loops(x.shape)
        kept = other_axes(x.rank, axes)
        outer, inner = (tuple(variables[axis] for axis in group) for group in (kept, sorted(axes)))
        nest = Nest(
            Pattern.REDUCE, node, node.results, outer + inner, tuple(at[axis] for axis in kept), inner
        )
        nest.inputs = tuple(
            self.term(nest, operand, at if index < len(node.results) else (), operand.type.typical.size)
            for index, operand in enumerate(node.operands)
        )
        return nest

    def _matmul(self, node: Node, op: ops.Matmul) -> Nest:
        (lhs, rhs), (result,) = node.operands, node.results
        outer, writes = _loops(result.shape)
        inner, within = _loops(rhs.shape[op.batch_rank + 1 :])
        depth, width = within[:-1], inner[-1].extent
        if op.group:
            depth, width = (*within[:-3], within[-3] * op.group + within[-1]), inner[-2].extent
            inner = (*inner[:-2], inner[-1], inner[-2])
        nest = Nest(Pattern.MATMUL, node, node.results, outer + inner, writes, inner)
        left_count = lhs.type.typical.size * estimate(rhs.shape[op.batch_rank]) * _SCALAR_PENALTY
        right_count = (
            rhs.type.typical.size * estimate(math.prod(result.shape[op.batch_rank : -1])) / op.height
        )
        nest.inputs = (
            self.term(nest, lhs, writes[:-1] + depth, left_count),
            self.term(nest, rhs, (*writes[: op.batch_rank], writes[-1] // width, *within), right_count),
        )
        return nest

    def _product(self, node: Node, op: ops.GpuMatmul) -> Nest:
        (lhs, rhs), (result,) = node.operands, node.results
        kept = lhs.rank - op.depth_rank
        (outer, writes), (inner, depth) = _loops(result.shape), _loops(lhs.shape[kept:])
        nest = Nest(Pattern.GPU_MATMUL, node, node.results, outer + inner, writes, inner)
        rows, columns = math.prod(result.shape[op.batch_rank : kept]), math.prod(result.shape[kept:])
        right = writes[: op.batch_rank] + depth + writes[kept:]
        nest.inputs = (
            self.term(nest, lhs, writes[:kept] + depth, lhs.type.typical.size * -(-columns // _USUAL_BLOCK)),
            self.term(nest, rhs, right, rhs.type.typical.size * -(-rows // _USUAL_BLOCK)),
        )
        return nest

    def _sparse(self, node: Node, op: ops.SparseMatmul) -> Nest:
        x, weights, inputs, starts, owners = node.operands
        outer, writes = _loops(node.results[0].shape)
        inner, (depth, group, *entry) = _loops((x.shape[not op.rows_last], owners.shape[0], *weights.shape))
        nest = Nest(Pattern.SPARSE, node, node.results, outer + inner, writes, inner)
        reads = [
            (x, (depth, writes[1]) if op.rows_last else (writes[0], depth)),
            (weights, tuple(entry)),
            (inputs, tuple(entry[:2])),
            (starts, (group,)),
            (starts, (group + 1,)),
            (owners, (group, entry[1])),
        ]
        # Each of the tiles that share out the outputs reads all of the dense factor.
        times = min(_USUAL_TILES, -(-op.outputs // (op.chunk * weights.shape[-1])))
        nest.inputs = tuple(
            self.term(nest, y, at, y.type.typical.size * (times if y is x else 1)) for y, at in reads
        )
        return nest

    def _along(self, pattern: Pattern, node: Node, axis: int) -> Nest:
        variables, at = _loops(node.operands[0].shape)
        inner = (variables[axis],)
        writes = list(at)
        if pattern is Pattern.RANK:
            writes[axis] = Index.of(Var(0, node.results[0].shape[axis] - 1))
        order = variables[:axis] + variables[axis + 1 :] + inner
        nest = Nest(pattern, node, node.results, order, tuple(writes), inner)
        nest.inputs = tuple(self.term(nest, x, at, x.type.typical.size) for x in node.operands)
        return nest

    def _transform(self, node: Node, op: ops.Stockham) -> Nest:
        table, *parts = node.operands
        variables, at = _loops(parts[0].shape)
        writes = [*at[: op.axis], *at[op.axis + 1 :]]
        writes.insert(op.to, Index.of(Var(0, node.results[0].shape[op.to] - 1)))
        nest = Nest(Pattern.FFT, node, node.results, variables, tuple(writes), (variables[op.axis],))
        reads = [(table, _loops(table.shape)[1]), *((x, at) for x in parts)]
        nest.inputs = tuple(self.term(nest, x, where, x.type.typical.size) for x, where in reads)
        return nest

    def _merge(self, node: Node) -> Nest:
        (keys,), (result,) = node.operands, node.results
        (variables, writes), (inner, along) = _loops(result.shape), _loops(keys.shape[-1:])
        nest = Nest(Pattern.MERGE, node, node.results, variables[:-1] + inner, writes, inner)
        nest.inputs = (self.term(nest, keys, writes[:-2] + along, keys.type.typical.size),)
        return nest

    def _update(self, node: Node) -> Nest:
        target, update, *starts = node.operands
        variables, at = _loops(update.shape)
        nest = Nest(Pattern.UPDATE, node, node.results, variables, ())
        nest.writes = self._shifted(nest, target, update.shape, starts, at)
        nest.inputs = (self.term(nest, update, at, update.type.typical.size),)
        return nest

    def _scatter(self, node: Node, axes: ops.IndexAxes) -> Nest:
        target, (indices, *updates) = node.operands[0], node.operands[len(node.results) :]
        variables, at = _loops(updates[0].shape)
        bands = (Var(0, node.op.bands - 1),) if isinstance(node.op, ops.BandedScatter) else ()
        nest = Nest(Pattern.SCATTER, node, node.results, bands + variables, ())
        count = updates[0].type.typical.size

        def start(where: Indices, axis: int) -> Index:
            if self._hoists and axis in axes.collapsed:  # The test of its range is all that it needs.
                return self._lookup(nest, indices, where, *indices.dtype.limits, count)
            # Clamped only so far that a window which is outside stays outside.
            return self._lookup(nest, indices, where, -target.shape[axis], target.shape[axis], count)

        nest.writes = through_slices(axes, target.rank, indices.rank, at, start)
        apart = {var for index in nest.writes for var in index.variables if _only_moves_with(index, var)}
        nest.whole = set(variables) - apart  # Steps of these may collide.
        nest.inputs = tuple(self.term(nest, update, at, count) for update in updates)
        return nest


def _only_moves_with(index: Index, var: Var) -> bool:
    return index.variables == {var} and index.stride(var) == 1


def _most_evaluations(nest: Nest, term: Term) -> int:
    """How often a term is reached, once it is hoisted out of the loops that it does not change in.

    The unit is a lane, so a scalar counts as the vector that a nest of its own would have filled.
    """
    total = trips = 1
    stacked = stacked_loop(nest)
    for var in nest.working:
        total *= 1 if var is stacked and var not in term.variables else var.typical
        if var in term.variables:
            trips = total
    if nest.pattern is Pattern.MATMUL:
        return trips * _SCALAR_PENALTY
    return (
        min(total, trips * min(_USUAL_LANES, term.value.type.typical.size)) if total < 64 * trips else trips
    )


def _may_lose_emptiness(value: Value, at: Indices) -> bool:
    """Whether an index that is out of range, because the tensor is empty, could seem in range in its operand.

    A remainder and a clamped index are taken to be below their bound, which is false if that is 0.
    """
    op, x = value.op, value.operands[0]
    if not isinstance(op, ops.Reshape | ops.Gather) or all(map(Index.within, at, value.shape)):
        return False
    if isinstance(op, ops.Gather):
        return not all(surely_le(1, size) for size in pick(x.shape, op.axes.collapsed))
    return any(map(_may_divide_by_zero, through_view(op, x.shape, at)))


def _may_divide_by_zero(index: Index) -> bool:
    divisions = (atom for atom in index.terms if isinstance(atom, Division))
    return any(not surely_le(1, x.divisor) or _may_divide_by_zero(x.dividend) for x in divisions)


def _divides_lanes(nest: Nest, at: Indices) -> bool:
    """Whether the innermost loop would have to divide to find this element."""
    is_matmul = nest.pattern is Pattern.MATMUL
    hot = nest.inner if is_matmul else nest.variables[-1:]
    return any(
        isinstance(atom, Division)
        and not atom.variables.isdisjoint(hot)
        and (is_matmul or atom.divisor % _MOST_LANES != 0)
        for index in at
        for atom in index.terms
    )
