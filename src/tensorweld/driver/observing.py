"""Finds the sizes that the data decides, in the call that a program is being imported for.

They only settle which guards the import records. The compiled code then computes each size again.
"""

import contextvars
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tensorweld.driver.repeating import is_unrepeatable, nested, used_nodes
from tensorweld.driver.symbolic import TOO_LARGE, OpenProgram, compile_closed
from tensorweld.errors import LimitError, TensorweldError
from tensorweld.formats.source import GraphSource
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.guards import Guards
from tensorweld.ir.sizes import Role
from tensorweld.ir.types import Array
from tensorweld.passes.status import asserts_as_data
from tensorweld.reference.evaluate import evaluate_node
from tensorweld.runtime.options import Options


class Observer:
    """Evaluates no node twice. `arrays` are for the builder's parameters, and may grow as those do."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays
        self._known: dict[Value, Array] = {}

    def __call__(self, b: Builder, count: Value) -> int:
        if any(map(is_unrepeatable, used_nodes(count, self._known))):
            return 1  # Any value will do, for the driver allows no guard about this size.
        return int(self.array(b, count))

    def array(self, b: Builder, value: Value) -> Array:
        known, guards = self._known, Guards.current() or Guards()
        known.update(
            (x, np.asarray(y)) for x, y in zip(b.parameters, self._arrays, strict=False) if x not in known
        )
        nodes = used_nodes(value, known)
        if any(isinstance(x.op, ops.Loop | ops.Composite) for node in nodes for x in nested(node)):
            with suppress(TensorweldError):  # Outside the import's context, so that it can add no symbol.
                known[value] = contextvars.Context().run(self._run_compiled, guards, nodes, value)
                return known[value]
        sizes = {x: x.typical for x in guards.symbols if x.role is not Role.LOCAL}
        for node in nodes:
            results = evaluate_node(node, [known[x] for x in node.operands], sizes)
            known.update(zip(node.results, results, strict=True))
        return known[value]

    def _run_compiled(self, guards: Guards, nodes: Sequence[Node], value: Value) -> Array:
        """The evaluator would take minutes over a long loop."""
        read = list(dict.fromkeys(x for node in nodes for x in node.operands if x in self._known))
        b = Builder()
        parameters = [b.parameter(x.type) for x in read]
        graph = b.finish(b.inline(Graph(tuple(read), tuple(nodes), (value,)), parameters))
        graph = asserts_as_data(graph)  # Only the whole program has the check that names their errors.
        program = OpenProgram(GraphSource(graph, [""] * len(read)), guards, Options(), {})
        program.fix(guards.symbols, "")
        made = compile_closed(program, None)
        if made is None or (results := made.call(*(self._known[x] for x in read))) is None:
            raise LimitError(TOO_LARGE)
        return results[0]
