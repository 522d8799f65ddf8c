"""Recognises a While that is counted, and finds how many steps a loop takes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Final

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.patterns import splat
from tensorweld.ir.sizes import MOST
from tensorweld.ir.types import DType

_MIRRORED: Final = {
    Direction.LT: Direction.GT,
    Direction.LE: Direction.GE,
    Direction.GT: Direction.LT,
    Direction.GE: Direction.LE,
}


@dataclass(frozen=True, slots=True)
class Induction:
    """The loop goes on while `carry <direction> limit`, and each step adds `stride` to that carry."""

    slot: int
    stride: int
    direction: Direction
    limit: Value  # In the condition, which computes it from invariants alone.


def find_induction(loop: Node) -> Induction | None:
    """Takes a While."""
    condition, body = loop.regions
    test, carries = condition.results[0], [condition.parameters[slot] for slot in _changing(loop)]
    if not isinstance(test.op, ops.Compare) or not test.operands[0].dtype.is_integer:
        return None
    (counter, limit), direction = test.operands, test.op.direction
    if counter not in carries:
        counter, limit, direction = limit, counter, _MIRRORED.get(direction, direction)
    if counter not in carries or limit in _dependents(condition, set(carries)):
        return None
    slot = condition.parameters.index(counter)
    stride = _stride(loop, body.parameters[slot], body.results[slot])
    return Induction(slot, stride, direction, limit) if stride else None


def step_count(loop: Node) -> int | None:
    """None unless it is known when compiling."""
    if isinstance(loop.op, ops.For):
        start, stop = map(splat, loop.operands[loop.op.carried : loop.op.carried + 2])
        return None if start is None or stop is None else max(0, int(stop) - int(start))
    induction = find_induction(loop)
    if induction is None:
        return None
    first, limit = _known(loop, loop.operands[induction.slot]), _known(loop, induction.limit)
    if first is None or limit is None:
        return None
    count = _steps(limit - first, induction.stride, induction.direction)
    least, greatest = induction.limit.dtype.limits
    return count if count is not None and least <= first + count * induction.stride <= greatest else None


def is_sure_to_end(loop: Node, unknown: Collection[Value]) -> bool:
    """Whether a While, whatever else it tests, ends soon because a counter reaches its limit.

    Neither of those may follow from the `unknown` operands.
    """
    (condition, body), b = loop.regions, Builder()
    # The condition is put to what a step leaves, which is often a flag that the step has worked out.
    (goes_on,) = b.inline(condition, [*body.results, *body.parameters[len(body.results) :]])
    varying = {x for x, operand in zip(body.parameters, loop.operands, strict=True) if operand in unknown}
    counters = [at for at in _changing(loop) if body.parameters[at] not in varying]
    strides = {body.results[at]: _stride(loop, body.parameters[at], body.results[at]) for at in counters}
    varying |= {body.parameters[at] for at in counters}
    varying = _dependents(b.finish([]), _dependents(body, varying))
    for test in _conjuncts(goes_on):
        if isinstance(test.op, ops.Compare) and test.op.direction in _MIRRORED:
            is_less = test.op.direction in (Direction.LT, Direction.LE)
            lesser, greater = test.operands if is_less else test.operands[::-1]
            for counter, limit, sign in (lesser, greater, 1), (greater, lesser, -1):
                is_counter = counter.dtype is DType.I64 and (strides.get(counter) or 0) * sign > 0
                if is_counter and limit not in varying and abs(_known(loop, limit) or 0) <= MOST:
                    return True
    return False


def _conjuncts(test: Value) -> list[Value]:
    """Tests that are true whenever this one is."""
    is_and = isinstance(test.op, ops.Select) and splat(test.operands[2]) == 0
    parts = test.operands[:2] if is_and or test.op == ops.Apply(Fn.AND) else ()
    return [x for part in parts for x in _conjuncts(part)] or [test]


def _steps(distance: int, stride: int, direction: Direction) -> int | None:
    """From 0, with a counter that does not wrap."""
    if stride < 0:
        distance, stride, direction = -distance, -stride, _MIRRORED.get(direction, direction)
    if direction is Direction.NE:
        return distance // stride if distance >= 0 and distance % stride == 0 else None
    if direction in (Direction.LT, Direction.LE):
        return max(0, -(-(distance + (direction is Direction.LE)) // stride))
    return None


def _changing(loop: Node) -> list[int]:
    """The slots of the carries, but for those that the body only hands on, as JAX's does a limit."""
    body = loop.regions[-1]
    return [slot for slot, x in enumerate(body.results) if x is not body.parameters[slot]]


def _dependents(graph: Graph, values: set[Value]) -> set[Value]:
    for node in graph.nodes:
        if not values.isdisjoint(node.operands):
            values.update(node.results)
    return values


def _stride(loop: Node, counter: Value, stepped: Value) -> int | None:
    if not counter.dtype.is_integer:
        return None
    if stepped.op == ops.Apply(Fn.ADD) and counter in stepped.operands:
        return _known(loop, stepped.operands[stepped.operands[0] is counter])
    if stepped.op == ops.Apply(Fn.SUBTRACT) and stepped.operands[0] is counter:
        return -(_known(loop, stepped.operands[1]) or 0)
    return None


def _known(loop: Node, x: Value) -> int | None:
    """A constant before the loop or in one of its regions, or one that it passes to them."""
    for region in loop.regions:
        if x in region.parameters and region.parameters.index(x) not in _changing(loop):
            x = loop.operands[region.parameters.index(x)]
    number = splat(x)
    return None if number is None else int(number)
