"""Recognises indices that a program computes from iotas alone. They are as good as a view's."""

from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import splat
from tensorweld.plan.index import Index, Indices
from tensorweld.plan.maps import through_view

_MOST_OPS = 64


def affine_index(value: Value, at: Indices) -> Index | None:
    """The element of an integer value at `at`, if it is a sum of multiples of the loop variables."""
    budget = iter(range(_MOST_OPS))

    def element(x: Value, at: Indices) -> Index | None:
        inside = all(index.within(size) for index, size in zip(at, x.shape, strict=True))
        found = formula(x, at) if inside and x.dtype.is_integer and next(budget, None) is not None else None
        least, greatest = x.dtype.limits
        return found if found is not None and least <= found.low and found.high <= greatest else None

    def formula(x: Value, at: Indices) -> Index | None:
        if (number := splat(x)) is not None:
            return Index(int(number))
        match x.op:
            case ops.Iota(_, axis):
                return at[axis]
            case ops.View() as op:
                return element(x.operands[0], through_view(op, x.operands[0].shape, at))
            case ops.Convert():
                return element(x.operands[0], at)
            case ops.Concatenate(axis) if not at[axis].terms:
                return piece(x, at, axis)
            case ops.Apply(Fn.ADD | Fn.SUBTRACT | Fn.MULTIPLY as fn):
                first, second = (element(operand, at) for operand in x.operands)
                return None if first is None or second is None else _combined(fn, first, second)
        return None

    def piece(x: Value, at: Indices, axis: int) -> Index | None:
        position = at[axis].offset
        for part in x.operands:
            if position < part.shape[axis]:
                return element(part, (*at[:axis], Index(position), *at[axis + 1 :]))
            position -= part.shape[axis]
        return None

    return element(value, at)


def _combined(fn: Fn, first: Index, second: Index) -> Index | None:
    if fn is not Fn.MULTIPLY:
        return first + second if fn is Fn.ADD else first - second
    if first.terms and second.terms:
        return None
    return first * second.offset if first.terms else second * first.offset
