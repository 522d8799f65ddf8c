"""Raises a For whose steps are independent, or only accumulate, to array ops. Inner loops go first.

    for k in range(n) (s) { yield s + a[k] * b[k] }      ->      s + dot(a, b)

The scheduler then fuses, vectorises and tiles those as it would the user's own. `forms.py` has the choices.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeAlias

from tensorweld.analysis.affine import Scope
from tensorweld.analysis.dependence import SerialError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.passes.raising.branches import without_branches
from tensorweld.passes.raising.cells import Promoted, with_cells
from tensorweld.passes.raising.forms import Independent
from tensorweld.passes.simplify import simplify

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
        inside = replace(self, is_in_loop=self.is_in_loop or isinstance(node.op, ops.Loop))
        regions = tuple(replace(inside, scope=self.scope.inside(node, x)).region(x) for x in node.regions)
        return node if regions == node.regions else Node(node.op, node.operands, regions, node.where)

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
        (body,) = loop.regions
        with suppress(SerialError):
            yield Independent.whole, without_branches(body)
        if not self.is_in_loop:
            yield self._in_parts, body
        # Lanes along this loop may replace those of the loops inside, which then need no sums across lanes.
        scalar = loop if loop is old else replace(self, only_cells=True)._with_regions_raised(old)
        with suppress(SerialError):
            yield Independent.in_blocks, without_branches(scalar.regions[0])
        yield Independent.expanded, body

    def _analysed(self, loop: Node, body: Graph) -> tuple[Promoted, Independent | None]:
        promoted = with_cells(Node(loop.op, loop.operands, [body], loop.where), self.scope)
        try:
            return promoted, Independent.of(promoted.loop, self.scope, self.exact)
        except SerialError:
            return promoted, None

    def _in_parts(self, independent: Independent, b: Builder) -> Sequence[Value]:
        (outer, rest), loop = independent.in_parts(b), independent.loop
        totals = replace(self, is_in_loop=True)._node(b, outer)
        return b.node(ops.For(len(totals)), [*totals, *rest], loop.regions)
