"""A sort that compares one key of each element becomes a Ranking of unsigned keys and a gather."""

from collections.abc import Hashable, Sequence

from tensorweld.errors import LimitError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import DType, Kind, other_axes

MAX_SORTED = 1 << 30  # Positions are 32-bit.


def lower_top_k(b: Builder, x: Value, k: int) -> Sequence[Value]:
    _check_length(b, x.shape[-1])
    order = b.add(ops.Ranking(k), b.apply(Fn.NOT, _unsigned_key(b, x, total=True)))
    return _take(b, x, order), order


def lower_sort(b: Builder, axis: int, operands: Sequence[Value], comparator: Graph) -> Sequence[Value] | None:
    _check_length(b, operands[0].shape[axis])
    test = comparator.results[0]
    op = test.op
    if not isinstance(op, ops.Compare) or op.direction not in (Direction.LT, Direction.GT):
        return None
    (left_sides, left), (right_sides, right) = (_shapes_of_formulas(comparator)[x] for x in test.operands)
    if left != right or {left_sides, right_sides} != {1, 2}:
        return None
    to_last = (*other_axes(operands[0].rank, (axis,)), axis)
    tensors = [b.transpose(x, to_last) for x in operands]
    key = _unsigned_key(b, _over_tensors(b, comparator, tensors)[test.operands[0]], op.total)
    ascending = (op.direction is Direction.LT) == (left_sides == 1)
    order = b.add(ops.Ranking(key.shape[-1]), key if ascending else b.apply(Fn.NOT, key))
    back = tuple(map(to_last.index, range(key.rank)))
    return [b.transpose(_take(b, x, order), back) for x in tensors]


def _check_length(b: Builder, length: int) -> None:
    if length >= MAX_SORTED:
        problem = f"cannot sort {length} elements along one dimension: the limit is {MAX_SORTED - 1}"
        raise LimitError(problem, where=b.where, fix="sort the array in parts")


def _shapes_of_formulas(comparator: Graph) -> dict[Value, tuple[int, int]]:
    """For each value: a bit for each side that it depends on, and a number for how it is computed."""
    numbers: dict[Hashable, int] = {}
    found = {
        x: (1 << k % 2, numbers.setdefault(k // 2, len(numbers))) for k, x in enumerate(comparator.parameters)
    }
    for node in comparator.nodes:
        sides, formulas = 0, [found[x][1] for x in node.operands]
        for x in node.operands:
            sides |= found[x][0]
        if isinstance(node.op, ops.Apply) and node.op.fn in ops.MONOIDS:
            formulas.sort()
        found[node.results[0]] = sides, numbers.setdefault((node.op, *formulas), len(numbers))
    return found


def _over_tensors(b: Builder, comparator: Graph, tensors: Sequence[Value]) -> dict[Value, Value]:
    """Each value of the comparator for whole tensors, with an element on both sides."""
    values = {x: tensors[k // 2] for k, x in enumerate(comparator.parameters)}
    for node in comparator.nodes:
        operands = [values[x] for x in node.operands]
        if isinstance(node.op, ops.Constant):
            result = b.broadcast(b.reshape(b.add(node.op), ()), tensors[0].shape, ())
        else:
            result = b.add(node.op, *operands) if isinstance(node.op, ops.Elementwise) else operands[0]
        values[node.results[0]] = result
    return values


def _unsigned_key(b: Builder, x: Value, total: bool) -> Value:
    """Integers of 32 or 64 bits in the same order. Without `total`, the two zeros are equal."""
    if x.dtype.is_float and not total:
        x = b.convert(x, x.dtype.accumulator)
        x = b.apply(Fn.ADD, x, b.full(0, x.dtype, x.shape))
    if x.dtype.is_float and x.dtype.bits == 8:
        x = b.convert(x, DType.F32)  # Some have no sign bit, or keep their NaN where -0 would be.
    unsigned = DType.sized(Kind.UNSIGNED, max(x.dtype.bits, 4))
    if x.dtype.is_float or x.dtype.is_signed:
        bits, flip = b.add(ops.Bitcast(unsigned), x), b.full(1 << unsigned.bits - 1, unsigned, x.shape)
        if x.dtype.is_float:
            negative = b.apply(Fn.SHIFT_RIGHT_SIGNED, bits, b.full(unsigned.bits - 1, unsigned, x.shape))
            flip = b.apply(Fn.OR, flip, negative)
        x = b.apply(Fn.XOR, bits, flip)
    return b.convert(x, DType.U64 if unsigned.bits == 64 else DType.U32)


def _take(b: Builder, x: Value, order: Value) -> Value:
    last, leading = (x.rank - 1,), tuple(range(x.rank - 1))
    return b.add(ops.Gather(ops.IndexAxes((), last, last, x.rank, leading, leading), (1,) * x.rank), x, order)
