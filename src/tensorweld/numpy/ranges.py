"""What can be proved about an integer while tracing: its range, and its distance from another."""

from collections import Counter
from collections.abc import Mapping
from typing import Final, TypeAlias

from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import monoid, splat

Range: TypeAlias = tuple[int, int]  # The least and the greatest.
_DEPTH: Final = 8
_REARRANGING: Final = (ops.View, ops.DynamicSlice, ops.Gather)


def value_range(x: Value, known: Mapping[Value, Range], depth: int = _DEPTH) -> Range | None:
    """None if it is not an integer."""
    if not x.dtype.is_integer:
        return None
    least, greatest = x.dtype.limits
    found = known.get(x) or (_derived(x, known, depth - 1) if depth else None)
    return found if found and least <= found[0] and found[1] <= greatest else (least, greatest)


def _derived(x: Value, known: Mapping[Value, Range], depth: int) -> Range | None:
    op = x.op
    if isinstance(op, ops.Constant):
        return (int(op.array.min()), int(op.array.max())) if op.type.size else None
    if isinstance(op, ops.Iota):
        return 0, x.shape[op.axis] - 1
    if isinstance(op, (*_REARRANGING, ops.Convert)):
        return value_range(x.operands[0], known, depth)
    if op == ops.Apply(Fn.NEGATE) and (found := value_range(x.operands[0], known, depth)):
        return -found[1], -found[0]
    if not isinstance(op, ops.Apply) or op.fn.arity != 2:
        return None
    left, right = (value_range(operand, known, depth) or (0, 0) for operand in x.operands)
    match op.fn:
        case Fn.ADD:
            return left[0] + right[0], left[1] + right[1]
        case Fn.SUBTRACT:
            return left[0] - right[1], left[1] - right[0]
        case Fn.MULTIPLY:
            corners = [a * b for a in left for b in right]
            return min(corners), max(corners)
        case Fn.MAXIMUM | Fn.MINIMUM:
            pick = max if op.fn is Fn.MAXIMUM else min
            return pick(left[0], right[0]), pick(left[1], right[1])
    return None


def distance(start: Value, stop: Value) -> int | None:
    """`stop - start`, if it is the same in every run."""
    terms = _terms(stop, 1, _DEPTH)
    terms.update(_terms(start, -1, _DEPTH))
    constant = terms.pop(None, 0)
    while terms:
        value, factor = terms.popitem()
        for other in [other for other in terms if other and value and alike(value, other)]:
            factor += terms.pop(other)
        if factor:
            return None
    return constant


def _terms(x: Value, factor: int, depth: int) -> Counter[Value | None]:
    """`x * factor` as a sum of multiples of values. None stands for 1."""
    if (constant := splat(x)) is not None:
        return Counter({None: factor * int(constant)})
    op = x.op
    if depth and isinstance(op, ops.Convert) and x.operands[0].dtype.is_integer and x.dtype.bits == 64:
        return _terms(x.operands[0], factor, depth - 1)
    if depth and isinstance(op, ops.Apply) and op.fn in (Fn.ADD, Fn.SUBTRACT):
        terms = _terms(x.operands[0], factor, depth - 1)
        terms.update(_terms(x.operands[1], factor if op.fn is Fn.ADD else -factor, depth - 1))
        return terms
    if depth and isinstance(op, ops.Apply) and op.fn is Fn.MULTIPLY:
        for scale, other in (x.operands, x.operands[::-1]):
            if (constant := splat(scale)) is not None:
                return _terms(other, factor * int(constant), depth - 1)
    return Counter({x: factor})


def alike(x: Value, y: Value) -> bool:
    """Whether two values are computed in the same way, as are the masks in `a[a > 0] = b[a > 0]`."""
    pending, seen = [(x, y)], set()
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if not a.node or not b.node or (a.op, a.index, len(a.operands)) != (b.op, b.index, len(b.operands)):
            return False
        if a.node.regions:
            fn = monoid(a.node.regions[0])
            if not isinstance(a.op, ops.Reduce) or fn is None or fn is not monoid(b.node.regions[0]):
                return False
        pending += zip(a.operands, b.operands, strict=True)
    return True
