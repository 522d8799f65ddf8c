"""Combines what the steps of a raised loop have each added to a carry."""

from typing import Final

from tensorweld.analysis.dependence import Carry, Flag, Role, SerialError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder, first_failure
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.patterns import identity, splat
from tensorweld.ir.sizes import most, same
from tensorweld.ir.types import Axes, DType, TensorType
from tensorweld.passes.raising.branches import select
from tensorweld.passes.raising.steps import Steps, transposed

_STEP: Final = 1 << 32  # A step's number is above its status in one i64.
_NO_FAILURE: Final = (1 << 63) - _STEP


def neutral(b: Builder, role: Role, type: TensorType) -> Value:
    """With this for the carry, a step gives its own term."""
    if isinstance(role, Flag):
        return b.full(not role.number, type.dtype)
    return b.full(identity(role, type.dtype) if isinstance(role, Fn) else 0, type.dtype, type.shape)


def combined(b: Builder, role: Role, initial: Value, terms: Value, body: Graph) -> Value:
    """The carry after all the steps, whose terms run along the first axis."""
    if isinstance(role, Fn):
        total = b.reduce(role, terms, neutral(b, role, TensorType(terms.dtype)), (0,))
        return b.apply(role, initial, total)
    if isinstance(role, Flag):
        is_set = b.add(ops.Compare(Direction.EQ), terms, b.full(role.number, terms.dtype, terms.shape))
        was_set = b.reduce(Fn.OR, is_set, b.full(False, DType.BOOL), (0,))
        return select(b, was_set, b.full(role.number, terms.dtype), initial)
    status = _first_status(b, terms)
    if role is Carry.STATUS:
        return first_failure(b, initial, status)
    for op in dict.fromkeys(node.op for node in body.all_nodes() if isinstance(node.op, ops.Assert)):
        assert isinstance(op, ops.Assert)
        initial = b.add(
            op, initial, b.add(ops.Compare(Direction.NE), status, b.full(op.number, status.dtype))
        )
    return initial


def _first_status(b: Builder, statuses: Value) -> Value:
    if most(statuses.shape[0]) >= _NO_FAILURE // _STEP:
        raise SerialError("it has too many steps to number")
    wide = b.convert(b.convert(statuses, DType.U32), DType.I64)
    steps = b.add(ops.Iota(wide.type, 0))
    keys = b.apply(Fn.OR, b.apply(Fn.MULTIPLY, steps, b.full(_STEP, DType.I64, wide.shape)), wide)
    has_failed = b.add(ops.Compare(Direction.NE), statuses, b.full(0, statuses.dtype, wide.shape))
    keys = select(b, has_failed, keys, b.full(_NO_FAILURE, DType.I64, wide.shape))
    return b.convert(b.reduce(Fn.MINIMUM, keys, b.full(_NO_FAILURE, DType.I64), (0,)), statuses.dtype)


def sum_of_products(b: Builder, steps: Steps, initial: Value, term: Value) -> Value | None:
    """As `combined`, with a Dot, for a term that is a product. None for any other."""
    fn = Fn.ADD
    while True:
        if term.op == ops.Apply(Fn.NEGATE) or (
            term.op == ops.Apply(Fn.SUBTRACT) and splat(term.operands[0]) == 0
        ):
            fn = Fn.SUBTRACT if fn is Fn.ADD else Fn.ADD
        elif not isinstance(term.op, ops.Reshape):
            break
        term = term.operands[-1]
    if term.op != ops.Apply(Fn.MULTIPLY) or not term.dtype.is_float or not steps.batched >= {*term.operands}:
        return None
    (left, rows), (right, columns) = (_factor(b, steps, x) for x in term.operands)
    both = [axis for axis in rows if axis in columns]
    op = ops.Dot((0,), (0,), *(tuple(axes.index(axis) + 1 for axis in both) for axes in (rows, columns)))
    axes = *both, *(axis for axis in (*rows, *columns) if axis not in both)
    order = tuple(sorted(range(len(axes)), key=axes.__getitem__))
    total = b.broadcast(transposed(b, b.add(op, left, right), order), term.shape, tuple(sorted(axes)))
    return b.apply(fn, initial, b.reshape(total, initial.shape))


def _factor(b: Builder, steps: Steps, x: Value) -> tuple[Value, Axes]:
    """Without the axes that it does not change along, and the product's axes that it then has."""
    source, axes = (x.operands[0], x.op.axes) if isinstance(x.op, ops.Broadcast) else (x, range(x.rank))
    kept = {axis: size for axis, size in zip(axes, source.shape, strict=True) if not same(size, 1)}
    batched = steps.each(source)
    return b.reshape(batched, (batched.shape[0], *kept.values())), tuple(kept)
