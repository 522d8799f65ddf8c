"""Finds a loop that would fail where Python does not, whatever the data, so that it can be unrolled instead.

    for i in range(30): x += 7**i % 5      # Python's int outgrows 64 bits.

The check on a slice of fixed length is another such. What they need of the body is run for each step, if that
is only the counter and other constants.
"""

from collections.abc import Sequence
from typing import Any

from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.patterns import is_static
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.trace import Scope, active
from tensorweld.passes.dead_code import used_nodes
from tensorweld.reference.evaluate import evaluate


def is_sure_to_fail(
    scope: Scope, carried: Sequence[tuple[Tensor, Tensor, Tensor]], goes_on: Tensor | None, steps: int
) -> bool:
    """Takes what `regions.add_while` does. If it is given, `goes_on` ends the loop before so many steps."""
    if not scope.avoidable:
        return False
    starts = {p.value: x.value for x, p, _ in carried} | {p: x for x, p in scope.captured.items()}
    following = {p.value: x.value for _, p, x in carried}
    known = _known(scope, {p for p, x in starts.items() if _is_constant(x)}, following)
    checks = [x for x in scope.avoidable if x in known]
    if not checks:
        return False
    ends = [goes_on.value] if goes_on is not None and goes_on.value in known else []
    parameters = [p for p in starts if p in known]
    results = [*checks, *ends, *(following.get(p, p) for p in parameters)]
    step = Graph(tuple(parameters), used_nodes(tuple(scope.builder.nodes), results), tuple(results))
    values: Sequence[Any] = [active().evaluate(starts[p]) for p in parameters]
    for _ in range(steps):
        found = evaluate(step, values)
        if not all(found[: len(checks)]):
            return True
        if ends and not found[len(checks)]:
            break
        values = found[len(checks) + len(ends) :]
    return False


def _is_constant(x: Value) -> bool:
    """Whether it is a scalar that is quick to compute, and that no guard is needed for."""
    trace = active()
    origins = None if x.shape else trace.origins(x)
    return origins is not None and all(
        each not in trace.outside if isinstance(each, Value) else _is_quick(each) for each in origins
    )


def _is_quick(node: Node) -> bool:
    return not node.regions and not isinstance(node.op, ops.Composite)


def _known(scope: Scope, parameters: set[Value], following: dict[Value, Value]) -> set[Value]:
    """The scalars of the body that follow, in every step, from those of these parameters that stay known."""
    while True:
        known = set(parameters)
        for node in scope.builder.nodes:
            if known.issuperset(node.operands) and is_static(node) and not isinstance(node.op, ops.Loop):
                known.update(x for x in node.results if not x.shape)
        kept = {p for p in parameters if following.get(p, p) in known}
        if kept == parameters:
            return known
        parameters = kept
