"""What can be proved about an integer: its range, and its distance from another.

Tracing uses this to leave out index checks, `simplify` to decide comparisons and drop clamps, lowering to
find narrow factors, and the scheduler to index without a clamp. Integers wrap, so a value that might leave
its type's range may be anywhere in it.
"""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Final, TypeAlias

from tensorweld.ir import ops, sizes
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.patterns import alike, passed_unchanged, splat
from tensorweld.ir.types import DType

Range: TypeAlias = tuple[int, int]  # The least and the greatest.
Ranges: TypeAlias = dict[Value, Range]

_LARGEST_READ: Final = 1 << 16  # Elements of a constant whose type is narrow already.
_DEEPEST_SUM: Final = 8  # Ops that `distance` looks through.

# These are monotonic in each operand, so their extremes are at the corners.
_MONOTONIC: Final[Mapping[Fn, Callable[[int, int], int]]] = {
    Fn.ADD: operator.add,
    Fn.SUBTRACT: operator.sub,
    Fn.MULTIPLY: operator.mul,
    Fn.MINIMUM: min,
    Fn.MAXIMUM: max,
}
_FOLLOWED: Final = {*_MONOTONIC, Fn.NEGATE, Fn.NOT, Fn.DIVIDE, Fn.REMAINDER, Fn.AND}
_PICKING: Final = ops.DynamicSlice, ops.Gather
_BOUNDED_BY_OPERANDS: Final = ops.View, ops.Convert, ops.Select, ops.Compare, ops.Pad, ops.Concatenate


def value_range(x: Value, known: Ranges | None = None) -> Range:
    """Of all the elements of an integer or boolean value. Of any other, that of i64.

    `known` has what the caller knows, such as the ranges of parameters, and keeps what is found.
    """
    known = {} if known is None else known
    pending = [] if x in known else [(x, _sources(x))]
    while pending:
        value, sources = pending[-1]
        if missing := [source for source in sources if source not in known]:
            pending += [(source, _sources(source)) for source in missing]
        else:
            found = _derived(value, [known[source] for source in sources]) if _is_whole(value) else None
            known[pending.pop()[0]] = unless_wrapped(found, value.dtype if _is_whole(value) else DType.I64)
    return known[x]


def unless_wrapped(found: Range | None, dtype: DType) -> Range:
    """What is found, if the type holds all of it, and otherwise the type's own range."""
    least, greatest = dtype.limits
    return found if found and least <= found[0] and found[1] <= greatest else (least, greatest)


def _is_whole(x: Value) -> bool:
    return x.dtype.is_integer or x.dtype is DType.BOOL


def _sources(x: Value) -> Sequence[Value]:
    """The operands whose ranges bound that of `x`."""
    op, sources = x.op, x.operands
    if isinstance(op, ops.Apply):
        return sources if op.fn in _FOLLOWED and (x.dtype.is_integer or op.fn is Fn.AND) else ()
    if isinstance(op, _PICKING):
        sources = sources[:1]
    elif not isinstance(op, _BOUNDED_BY_OPERANDS):
        return ()
    return sources if _is_whole(x) and _is_whole(sources[0]) else ()


def _derived(x: Value, sources: Sequence[Range]) -> Range | None:
    op = x.op
    if any(sizes.same(size, 0) for size in x.shape):
        return None
    if isinstance(op, ops.Constant):
        return _of_constant(op)
    if not sources:
        if isinstance(op, ops.SizeValue):
            return sizes.least(op.size), sizes.most(op.size)
        return (0, max(sizes.most(x.shape[op.axis]) - 1, 0)) if isinstance(op, ops.Iota) else None
    if isinstance(op, ops.Apply):
        return applied(op.fn, *sources)
    if isinstance(op, ops.Compare):
        return _compared(op.direction, *sources)
    if isinstance(op, ops.Select):
        (is_always, is_ever), yes, no = sources
        return yes if is_always else hull(yes, no) if is_ever else no
    return hull(*sources)


def _of_constant(op: ops.Constant) -> Range | None:
    if not op.type.shape:
        return (int(op.array),) * 2
    if op.type.size > _LARGEST_READ and op.type.dtype.bits <= 16:
        return None
    array = op.array.astype("int8") if op.type.dtype.bits < 8 else op.array
    return int(array.min()), int(array.max())


def hull(*ranges: Range) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)


def applied(fn: Fn, *operands: Range) -> Range | None:
    """The range of a function of integers, before it wraps. None if nothing is known."""
    (low, high), (least, most) = operands[0], operands[-1]
    if fn in _MONOTONIC:
        corners = [_MONOTONIC[fn](x, y) for x in (low, high) for y in (least, most)]
        return min(corners), max(corners)
    match fn:
        case Fn.NEGATE:
            return -high, -low
        case Fn.NOT:
            return ~high, ~low
        case Fn.DIVIDE if low >= 0 and least > 0:
            return low // most, high // least
        case Fn.REMAINDER if least > 0:
            return max(min(low, 0), 1 - most), min(max(high, 0), most - 1)
        case Fn.AND if masks := [greatest for lowest, greatest in operands if lowest >= 0]:
            return 0, min(masks)
    return None


def _compared(direction: Direction, left: Range, right: Range) -> Range:
    if direction in (Direction.GT, Direction.GE):
        left, right = right, left
    low, high = left[0] - right[1], left[1] - right[0]  # Of their difference.
    if direction in (Direction.EQ, Direction.NE):
        is_always, is_ever = int(low == high == 0), int(low <= 0 <= high)
        return (is_always, is_ever) if direction is Direction.EQ else (1 - is_ever, 1 - is_always)
    limit = direction in (Direction.LE, Direction.GE)
    return int(high < limit), int(low < limit)


def counter_range(start: Range, stop: Range) -> Range:
    """Of `i` in `for i in range(start, stop)`, whenever the body runs."""
    return start[0], max(start[0], stop[1] - 1)


def parameter_ranges(graph: Graph) -> Ranges:
    """Of the counters of a graph's loops, and of the scalars that loops and branches are passed unchanged."""
    known: Ranges = {}
    outside = passed_unchanged(graph)
    for node in graph.all_nodes():  # Each comes after the one that it is in.
        for region in node.regions:
            scalars = (x for x in region.parameters if x in outside and not x.shape)
            known.update((x, value_range(outside[x], known)) for x in scalars)
        # The limit is missing from `outside` if other loops share the body, and count differently.
        if isinstance(op := node.op, ops.For) and node.regions[0].parameters[op.varying] in outside:
            start, stop = (value_range(x, known) for x in node.operands[op.carried : op.carried + 2])
            known[node.regions[0].parameters[op.carried]] = counter_range(start, stop)
    return known


def distance(start: Value, stop: Value) -> int | None:
    """`stop - start`, if it is the same in every run."""
    terms = _terms(stop, 1, _DEEPEST_SUM)
    terms.update(_terms(start, -1, _DEEPEST_SUM))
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
