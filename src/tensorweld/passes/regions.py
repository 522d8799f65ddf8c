"""Specialises the regions of loops and branches to their operands, as a part of `simplify`.

    while (i = 0, s = splat 2) { yield i + s, s }      ->      while (i = 0) { yield i + splat 2 }

A carry that never changes becomes an invariant. A splat or an iota that a region receives is rebuilt
inside it, and a value that is passed twice is passed once. A branch that is sure to run is inlined.
"""

from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Op, Regions, Value
from tensorweld.passes.splats import fill, splat_constant


class Simplifying(Builder):
    """What this file needs from the builder that simplifies."""

    def nested(self) -> Builder:
        """A new builder like this one, for a region."""
        raise NotImplementedError

    def as_is(self, op: Op, operands: Sequence[Value], regions: Regions) -> tuple[Value, ...]:
        """Adds a node, unless there is an equal one, without simplifying it."""
        raise NotImplementedError


def _is_rebuilt(x: Value) -> bool:
    return splat_constant(x) is not None or isinstance(x.op, ops.Iota) or 0 in x.shape


def _rebuild(b: Builder, x: Value) -> Value:
    if constant := splat_constant(x):
        return fill(b, b.add(constant), x)
    return b.add(x.op) if isinstance(x.op, ops.Iota) else b.full(0, x.dtype, x.shape)


def _passed(operands: Sequence[Value]) -> list[Value]:
    return [x for x in dict.fromkeys(operands) if not _is_rebuilt(x)]


def _specialise(b: Builder, region: Graph, operands: Sequence[Value], carried: Sequence[int]) -> list[Value]:
    """Inlines the region. The parameters of `b` become the carried operands, then those still passed."""
    changing = {slot: b.parameter(operands[slot].type) for slot in carried}
    fixed = [x for slot, x in enumerate(operands) if slot not in changing]
    inside = {x: b.parameter(x.type) for x in _passed(fixed)}
    inside.update((x, _rebuild(b, x)) for x in fixed if _is_rebuilt(x))
    return b.inline(region, [changing.get(slot) or inside[x] for slot, x in enumerate(operands)])


def _changing_slots(body: Graph, operands: Sequence[Value]) -> list[int]:
    def is_fixed(result: Value, parameter: Value, initial: Value) -> bool:
        constant = splat_constant(result)
        return (
            result is parameter or 0 in result.shape or bool(constant and constant == splat_constant(initial))
        )

    carries = zip(body.results, body.parameters, operands, strict=False)
    return [slot for slot, carry in enumerate(carries) if not is_fixed(*carry)]


def simplify_loop(
    b: Simplifying, operands: Sequence[Value], regions: Regions, retries: int = 2
) -> list[Value]:
    """Simplifying the body can show that more carries are fixed, so it is then tried again."""
    condition, body = regions
    carried = _changing_slots(body, operands)
    test, step = b.nested(), b.nested()
    condition = test.finish(_specialise(test, condition, operands, carried))
    results = list(operands[: len(body.results)])
    verdict = splat_constant(condition.results[0])
    if verdict and not verdict.array:
        return results
    stepped = _specialise(step, body, operands, carried)
    body = step.finish([stepped[slot] for slot in carried])
    fixed = [operands[slot] for slot in sorted(set(range(len(operands))).difference(carried))]
    passed = [operands[slot] for slot in carried] + _passed(fixed)
    finals: Sequence[Value]
    if retries and len(_changing_slots(body, passed)) < len(carried):
        finals = simplify_loop(b, passed, [condition, body], retries - 1)
    else:
        finals = b.as_is(ops.While(len(carried)), passed, [condition, body])
    for slot, final in zip(carried, finals, strict=True):
        results[slot] = final
    return results


def simplify_case(b: Simplifying, operands: Sequence[Value], branches: Regions) -> Sequence[Value]:
    index, *arguments = operands
    constant = splat_constant(index)
    if constant or len(branches) == 1:
        chosen = int(constant.array) if constant else 0
        return b.inline(branches[chosen if 0 <= chosen < len(branches) else -1], arguments)
    specialised = []
    for branch in branches:
        inner = b.nested()
        specialised.append(inner.finish(_specialise(inner, branch, arguments, ())))
    return b.as_is(ops.Case(), [index, *_passed(arguments)], specialised)
