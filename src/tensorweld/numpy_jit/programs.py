"""The compiled programs of one function. Tracing it again need not mean compiling it again.

A function with effects is traced at every call, and its graphs may differ in a random number or a count. A
constant that is seen to differ between graphs that are otherwise alike becomes an input.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tensorweld.driver.specialise import MAX_SPECIALISATIONS
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.digest import graph_digest
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import Array
from tensorweld.numpy_jit.caller import Run

T = TypeVar("T")


@dataclass(slots=True)
class _Family:
    """Graphs that differ only in the elements of their constants."""

    first: list[bytes]  # The digests of the first one's.
    varying: set[int] = field(default_factory=set)


class Programs:
    def __init__(self) -> None:
        self.compilations = 0
        self._families: OrderedDict[Hashable, _Family] = OrderedDict()
        self._runs: OrderedDict[Hashable, Run] = OrderedDict()

    def find(
        self, graph: Graph, key: Hashable, may_vary: bool, compile: Callable[[Graph, list[Array]], Run]
    ) -> Run:
        """`key` has what else decides the code. `compile` also gets the arrays for the added inputs."""
        checks = [node.op for node in graph.nodes[-1:] if isinstance(node.op, ops.Check)]
        key = graph_digest(graph, with_elements=False), key, *checks
        constants = _constants(graph)
        digests = [op.digest for op in constants.values()]
        family = _recent(self._families, key, lambda: _Family(digests))
        if may_vary:
            family.varying.update(at for at, first in enumerate(family.first) if digests[at] != first)
        lifted = {node: op.array for at, (node, op) in enumerate(constants.items()) if at in family.varying}
        fixed = tuple(None if at in family.varying else digest for at, digest in enumerate(digests))
        arrays = list(lifted.values())

        def compiled() -> Run:
            run = compile(_with_inputs(graph, list(lifted)) if lifted else graph, arrays)
            self.compilations += 1
            return run

        run = _recent(self._runs, (key, fixed), compiled)
        return (lambda *inputs: run(*inputs, *arrays)) if lifted else run


def _recent(table: OrderedDict[Hashable, T], key: Hashable, make: Callable[[], T]) -> T:
    if key not in table:
        table[key] = make()
    table.move_to_end(key)
    if len(table) > MAX_SPECIALISATIONS:
        table.popitem(last=False)
    return table[key]


def _is_control(node: Node) -> bool:
    """Whether its regions take its operands, and so can be given more."""
    return isinstance(node.op, ops.While | ops.Case)


def _constants(graph: Graph) -> dict[Node, ops.Constant]:
    found: dict[Node, Any] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Constant):
            found[node] = node.op
        for region in node.regions:
            found |= _constants(region)
    return found


def _with_inputs(graph: Graph, lifted: Sequence[Node]) -> Graph:
    """The same graph, with one more parameter in place of each of these constants."""
    b = Builder()
    copies: dict[Value, Value] = {x: b.parameter(x.type) for x in graph.parameters}
    added = [b.parameter(node.results[0].type) for node in lifted]
    copies.update((node.results[0], x) for node, x in zip(lifted, added, strict=True))
    for node in graph.nodes:
        if not node.results or node.results[0] not in copies:
            b.where, operands, regions = node.where, [copies[x] for x in node.operands], node.regions
            if _is_control(node):
                operands, regions = operands + added, tuple(_with_inputs(each, lifted) for each in regions)
            copies.update(zip(node.results, b.node(node.op, operands, regions), strict=True))
    return b.finish([copies[x] for x in graph.results])
