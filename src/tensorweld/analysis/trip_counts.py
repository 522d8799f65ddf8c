"""Recognises a loop whose number of steps is known when compiling."""

from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.patterns import splat


def step_count(loop: Node) -> int | None:
    """Of `while (i = a) i < b { i + c }`, with constants for which the counter does not wrap."""
    condition, body = loop.regions
    test = condition.results[0]
    counters = condition.parameters[: len(body.results)]
    if test.op != ops.Compare(ops.Direction.LT) or test.operands[0] not in counters:
        return None
    slot = counters.index(test.operands[0])
    counter, stepped = body.parameters[slot], body.results[slot]
    if stepped.op != ops.Apply(ops.Fn.ADD) or counter not in stepped.operands:
        return None
    start, stop = _known(loop, body, loop.operands[slot]), _known(loop, condition, test.operands[1])
    stride = _known(loop, body, stepped.operands[stepped.operands[0] is counter])
    if start is None or stop is None or stride is None or stride <= 0:
        return None
    count = max(0, -((start - stop) // stride))
    return count if start + count * stride <= counter.dtype.limits[1] else None


def _known(loop: Node, region: Graph, x: Value) -> int | None:
    assert isinstance(loop.op, ops.While)
    if x in region.parameters[loop.op.carried :]:
        x = loop.operands[region.parameters.index(x)]
    number = splat(x) if x.dtype.is_integer else None
    return None if number is None else int(number)
