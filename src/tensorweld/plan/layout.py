"""Layout assignment: stores a value with another axis last, where its readers' lanes want that.

    y = f(x[1500, 3])    ->    t = pin(transpose(x))[3, 1500];  y = f(transpose(t))

If x is computed here, it is now computed straight into the new layout. Otherwise it is copied, and
before the loop if it is invariant in one.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import other_axes
from tensorweld.passes.rewrite import rewrite
from tensorweld.plan.draft import Draft
from tensorweld.plan.lanes import LaneModel, Run
from tensorweld.plan.nest import Nest, Pattern, Term, is_control, updated
from tensorweld.target.cpu import Target

_COPY_CYCLES = 0.4  # For each element.
_KERNEL_CYCLES = 30
_WORTHWHILE = 0.8  # Of a nest's cycles.
_NOTICEABLE = 2000  # Cycles saved, outside loops, for which planning again is worth its time.


def assign_layouts(draft: Draft, target: Target) -> Graph:
    """The draft's graph itself if every layout already suits."""
    last_axes = _choices(draft, set(), _NOTICEABLE, target)

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if is_control(node) or last_axes.keys().isdisjoint(node.operands):
            return None
        for at in range(len(updated(node)), len(operands)):
            if (axis := last_axes.get(node.operands[at])) is not None:
                order = (*other_axes(operands[at].rank, (axis,)), axis)
                stored = b.add(ops.Pin(ops.Placement.STORE), b.transpose(operands[at], order))
                operands[at] = b.transpose(stored, tuple(map(order.index, range(len(order)))))
        return b.node(node.op, operands, regions)

    return rewrite(draft.graph, rule) if last_axes else draft.graph


def _choices(draft: Draft, invariant: set[Value], threshold: float, target: Target) -> dict[Value, int]:
    """The axis to put last, for each value on which some reader insists and none objects."""
    votes: dict[Value, set[int]] = defaultdict(set)
    wished: set[Value] = set()
    chosen: dict[Value, int] = {}
    for node, regions in draft.regions.items():
        op = node.op
        for region in regions:
            fixed = set(region.graph.parameters[op.carried :]) if isinstance(op, ops.While) else set()
            chosen |= _choices(region, fixed, 0 if isinstance(op, ops.While) else threshold, target)
    content: set[Hashable] = set()  # The kinds of nest that have been found to wish for nothing.
    for nest in draft.nests:
        kind = nest.signature, *[value in invariant for value in nest.signature.stored]
        run, wishes = (nest.vector, {}) if kind in content else _wishes(nest, invariant, threshold, target)
        if not wishes:
            content.add(kind)
        wished.update(wishes)
        for term in nest.reads:
            votes[term.value].update(_axes_along(term, run or nest.inner[-1:]))
    return chosen | {value: axes.pop() for value, axes in votes.items() if value in wished and len(axes) == 1}


def _wishes(
    nest: Nest, invariant: set[Value], threshold: float, target: Target
) -> tuple[Run, Mapping[Value, int]]:
    """The lanes that the nest would take if it could choose layouts, and the layouts it needs for them."""
    best: tuple[Run, Mapping[Value, int]] = nest.vector, {}
    least = min(_WORTHWHILE * nest.cycles, nest.cycles - threshold)
    if nest.pattern not in (Pattern.MAP, Pattern.FOLD, Pattern.UPDATE) or least <= 0:
        return best
    model = LaneModel(nest, target)
    for run, lanes in model.options():
        strided = (
            term
            for term, address in model.loads
            if len(run) == 1 and address.stride(run[0]) not in (0, 1, None)
        )
        wishes = {
            term.value: axis
            for term in strided
            for axis in _axes_along(term, run)
            if axis < term.value.rank - 1
        }
        if wishes:
            copied = (x for x in wishes if x not in invariant and not isinstance(x.op, ops.Constant))
            cycles = model.cycles(run, lanes, wishes) + sum(
                _KERNEL_CYCLES + x.type.size * _COPY_CYCLES for x in copied
            )
            if cycles < least:
                least, best = cycles, (run, wishes)
    return best


def _axes_along(term: Term, run: Run) -> Iterator[int]:
    return (axis for axis, index in enumerate(term.at) if run and index.stride(run[-1]) in (1, None))
