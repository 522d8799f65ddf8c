"""Raises a For whose steps are independent, or only accumulate, to array ops. Inner loops go first.

    for k in range(n) (s) { yield s + a[k] * b[k] }      ->      s + dot(a, b)

The scheduler then fuses, vectorises and tiles those as it would the user's own. `forms.py` has the choices.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Final, TypeAlias

from tensorweld.analysis.affine import Scope
from tensorweld.analysis.dependence import SerialError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.sizes import estimate
from tensorweld.passes.raising.branches import without_branches
from tensorweld.passes.raising.cells import Promoted, with_cells
from tensorweld.passes.raising.extremes import with_extremes
from tensorweld.passes.raising.forms import Independent, has_loops
from tensorweld.passes.simplify import simplify

_MANY_STEPS: Final = 16

_Form: TypeAlias = Callable[[Independent, Builder], Sequence[Value]]


def raise_loops(graph: Graph, exact: bool = False) -> Graph:
    """Takes a tidy graph. With `exact`, floats are summed in the order of the steps."""
    has_for = any(isinstance(node.op, ops.For) for node in graph.all_nodes())
    return _Raiser(Scope(), exact).region(graph) if has_for else graph


@dataclass(frozen=True, slots=True)
class _Raiser:
    """Unlike `rewrite` it goes from the outside in, since proofs need the bounds of the loops around."""

    scope: Scope
    exact: bool
    is_in_loop: bool = False
    has_threads: bool = False  # Whether they will probably share a loop around.
    only_cells: bool = False

    def region(self, graph: Graph) -> Graph:
        b, copies = Builder(), dict[Value, Value]()
        b.parameters += graph.parameters
        for old in graph.nodes:
            operands = tuple(copies.get(x, x) for x in old.operands)
            node = old if operands == old.operands else Node(old.op, operands, old.regions, old.where)
            copies.update(zip(old.results, self._node(b, node), strict=True))
        if tuple(b.nodes) == graph.nodes:
            return graph
        return simplify(b.finish([copies.get(x, x) for x in graph.results]))

    def _node(self, b: Builder, old: Node) -> Sequence[Value]:
        node = self._with_regions_raised(old) if isinstance(old.op, ops.Loop | ops.Case) else old
        if isinstance(node.op, ops.For) and (results := self._loop(b, node, old)) is not None:
            return results
        b.nodes.append(node)
        return node.results

    def _with_regions_raised(self, node: Node) -> Node:
        is_in_loop = self.is_in_loop or isinstance(node.op, ops.Loop)
        inside = replace(
            self, is_in_loop=is_in_loop, has_threads=self.has_threads or self._suits_threads(node)
        )
        regions = tuple(replace(inside, scope=self.scope.inside(node, x)).region(x) for x in node.regions)
        return node if regions == node.regions else Node(node.op, node.operands, regions, node.where)

    def _suits_threads(self, node: Node) -> bool:
        if self.only_cells or not isinstance(node.op, ops.For) or not has_loops(node.regions[0]):
            return False
        is_long = estimate(self.scope.steps(node) or 0) >= _MANY_STEPS
        return is_long and self._analysed(node, node.regions[0])[1] is not None

    def _loop(self, b: Builder, loop: Node, old: Node) -> Sequence[Value] | None:
        """`old` is the loop before those inside it were raised."""
        analysed = cache(partial(self._analysed, loop))
        for form, body in () if self.only_cells else self._choices(loop, old):
            promoted, independent = analysed(body)
            if independent:
                attempt = Builder(loop.where)
                with suppress(SerialError):
                    return promoted.finish(b, form(independent, attempt), attempt.nodes)
        kept = with_cells(loop, self.scope)  # Carrying its cells still lets an outer loop have lanes.
        return kept.finish(b, kept.loop.results, [kept.loop]) if kept.cells else None

    def _choices(self, loop: Node, old: Node) -> Iterator[tuple[_Form, Graph]]:
        """The best first. Lanes need a body with no branches, but threads do not."""
        (body,), straightened = loop.regions, cache(without_branches)
        if not has_loops(body) and self.scope.steps(loop) is not None:
            with suppress(SerialError):
                yield Independent.whole, straightened(body)
        if not self.is_in_loop:
            yield self._in_parts, body
        # Lanes along this loop may replace those of the loops inside, which then need no sums across lanes.
        scalar = loop if loop is old else replace(self, only_cells=True)._with_regions_raised(old)
        with suppress(SerialError):
            in_blocks = partial(Independent.in_blocks, for_threads=not self.has_threads)
            yield in_blocks, straightened(scalar.regions[0])
        if not self.has_threads:
            yield Independent.expanded, body

    def _analysed(self, loop: Node, body: Graph) -> tuple[Promoted, Independent | None]:
        promoted = with_cells(Node(loop.op, loop.operands, [body], loop.where), self.scope)
        try:
            return promoted, Independent.of(with_extremes(promoted.loop, self.exact), self.scope, self.exact)
        except SerialError:
            return promoted, None

    def _in_parts(self, independent: Independent, b: Builder) -> Sequence[Value]:
        (outer, rest), loop = independent.in_parts(b), independent.loop
        totals = Independent.of(self._with_regions_raised(outer), self.scope, self.exact).expanded(b)
        return b.node(ops.For(len(totals)), [*totals, *rest], loop.regions)
