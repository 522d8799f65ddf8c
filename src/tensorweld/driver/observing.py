"""Finds the sizes that the data decides, in the call that a program is being imported for.

They only settle which guards the import records. The compiled code then computes each size again.
"""

from collections.abc import Container, Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Node, Value
from tensorweld.ir.guards import Guards
from tensorweld.ir.ops.effects import calls_python
from tensorweld.ir.sizes import Role
from tensorweld.ir.types import Array
from tensorweld.reference.evaluate import evaluate_node


class Observer:
    """Evaluates no node twice. `arrays` are for the builder's parameters, and may grow as those do."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays
        self._known: dict[Value, Array] = {}

    def __call__(self, b: Builder, count: Value) -> int:
        known, guards = self._known, Guards.current()
        assert guards is not None
        known.update(
            (x, np.asarray(y)) for x, y in zip(b.parameters, self._arrays, strict=False) if x not in known
        )
        nodes = used_nodes(count, known)
        if any(map(is_unrepeatable, nodes)):
            return 1  # Any value will do, for the driver allows no guard about this size.
        sizes = {x: x.typical for x in guards.symbols if x.role is not Role.LOCAL}
        for node in nodes:
            results = evaluate_node(node, [known[x] for x in node.operands], sizes)
            known.update(zip(node.results, results, strict=True))
        return int(known[count])


def used_nodes(value: Value, known: Container[Value] = ()) -> list[Node]:
    """Those that compute it from the parameters and the known values, in an order in which they can run."""
    ordered: dict[Node, None] = {}
    pending = [value]
    while pending:
        x = pending[-1]
        if x.node is None or x in known or x.node in ordered:
            pending.pop()
        elif needed := [y for y in x.operands if y.node and y not in known and y.node not in ordered]:
            pending += needed
        else:
            ordered[x.node] = None
    return list(ordered)


def runs_python(node: Node) -> bool:
    return any(
        calls_python(x.op) for x in (node, *(y for region in node.regions for y in region.all_nodes()))
    )


def is_unrepeatable(node: Node) -> bool:
    return isinstance(node.op, ops.Seed) or runs_python(node)
