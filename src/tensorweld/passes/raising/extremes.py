"""Recognises a running maximum or minimum that is written as a comparison.

    if x > best: best = x      ->      best = maximum(best, x)

That is a reduction. A NaN never wins a comparison, so it is first replaced by the identity. Which of two
zeros is kept may change, so floats are left alone when results must be exact.
"""

from collections.abc import Sequence
from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.patterns import identity
from tensorweld.passes.dead_code import used_nodes
from tensorweld.passes.rewrite import rewrite

_KEEPS_GREATER: Final = {Direction.GT: True, Direction.GE: True, Direction.LT: False, Direction.LE: False}


def with_extremes(loop: Node, exact: bool) -> Node:
    (body,) = loop.regions
    running = set(body.parameters[: len(loop.results)])

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if not isinstance(node.op, ops.Select) or node.operands[2] not in running:
            return None
        _, x, best = operands
        if (fn := _extreme(*node.operands)) is None or not (
            x.dtype.is_integer or (x.dtype.is_float and not exact)
        ):
            return None
        if x.dtype.is_float:
            is_number = b.add(ops.Compare(Direction.EQ), x, x)
            x = b.add(ops.Select(), is_number, x, b.full(identity(fn, x.dtype), x.dtype, x.shape))
        running.update(node.results)
        return [b.apply(fn, best, x)]

    if (new := rewrite(body, rule)) is body:
        return loop
    new = Graph(new.parameters, used_nodes(new.nodes, new.results), new.results)
    return Node(loop.op, loop.operands, [new], loop.where)


def _extreme(test: Value, x: Value, best: Value) -> Fn | None:
    op = test.op
    if not isinstance(op, ops.Compare) or op.total or op.direction not in _KEEPS_GREATER:
        return None
    if {*test.operands} != {x, best}:
        return None
    return Fn.MAXIMUM if _KEEPS_GREATER[op.direction] == (test.operands[0] is x) else Fn.MINIMUM
