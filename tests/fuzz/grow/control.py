"""Steps that add loops, branches and calls."""

import numpy as np
from fuzz.grow import elementwise, indexing, movement, reductions

from tensorweld.ir import ops
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import DType

_DEEPEST = 2

# Each keeps its operand's type, and tempts the compiler to write over it.
_UPDATES = (
    elementwise.arithmetic,
    indexing.update_slice,
    indexing.update_from_itself,
    indexing.scatter,
    movement.stencil,
    movement.reverse,
    movement.roll,
    reductions.normalize,
)


def _operands(s, least):
    """Often several of one type, so that a region can swap them."""
    values = [s.any() for _ in range(s.dice.between(least, 3))]
    return values + [s.like(x.dtype, x.shape) for x in values[:2] if s.dice.one_in(2)]


def _successor(inner, old):
    """A value of the type of `old` for a region to return."""
    dice = inner.dice
    same = [x for x in inner.pool if x.type == old.type]
    way = dice.between(0, 5)
    if way < 3 and same:
        return dice.pick(_UPDATES)(inner, old if old in same and way else dice.pick(same))
    if way == 3 and same:
        return dice.pick(same)
    if unused := inner.unused():
        return inner.fitted(unused[-1], old.dtype, old.shape)
    return inner.like(old.dtype, old.shape)


def loop(s):
    if s.depth >= _DEEPEST:
        return
    carried, dice = _operands(s, 1), s.dice
    trips = np.array(dice.pick((2, 3, 1, 0, 5, 8, 9) if not s.depth else (2, 3, 0)), np.int32)
    limit = s.b.constant(trips) if dice.one_in(3) else s.given(trips)
    operands = [s.b.full(0, DType.I32), *carried, *_operands(s, 0), limit]
    body = s.inner(operands)
    counter, *olds = body.pool[: len(carried) + 1]
    body.grow(dice.between(0, 3))
    news = {old: _successor(body, old) for old in dice.shuffled(olds)}
    results = [body.b.apply(Fn.ADD, counter, body.b.full(1, DType.I32)), *(news[old] for old in olds)]
    regions = [_condition(s.inner(operands)), body.b.finish(results)]
    s.emit(ops.While(len(results)), *operands, regions=regions, rough=not body.rough.isdisjoint(results))


def _condition(inner):
    """The counter always bounds the loop. Sometimes the data can end it sooner."""
    b = inner.b
    goes_on = b.add(ops.Compare(Direction.LT), b.parameters[0], b.parameters[-1])
    if inner.dice.one_in(6):
        test = elementwise.compare(inner)
        some = b.reduce(Fn.OR, test, b.full(False, DType.BOOL), tuple(range(test.rank)))
        goes_on = b.apply(Fn.AND, goes_on, some)
    return b.finish([goes_on])


def _functions(s, operands, count):
    """Regions with the same parameters and result types, and whether any result is rough."""
    wanted = [s.dice.between(0, len(operands) - 1) for _ in range(s.dice.between(1, 3))]
    regions, rough = [], False
    for _ in range(count):
        inner = s.inner(operands)
        inner.grow(s.dice.between(0, 2))
        results = [_successor(inner, inner.b.parameters[index]) for index in wanted]
        regions.append(inner.b.finish(results))
        rough |= not inner.rough.isdisjoint(results)
    return regions, rough


def case(s):
    if s.depth < _DEEPEST:
        operands = _operands(s, 1)
        regions, rough = _functions(s, operands, s.dice.pick((2, 3, 1)))
        s.emit(
            ops.Case(), s.indices(DType.I32, (), len(regions) - 2), *operands, regions=regions, rough=rough
        )


def call(s):
    if s.depth < _DEEPEST:
        operands = _operands(s, 1)
        regions, rough = _functions(s, operands, 1)
        for _ in range(s.dice.between(1, 2)):
            s.emit(ops.Call("callee"), *operands, regions=regions, rough=rough)
            operands = [s.like(x.dtype, x.shape) for x in operands]


def overwrite(s):
    """Updates a value that the program owns, and reads the old one after the new one is made."""
    old = elementwise.arithmetic(s, s.any(rank=1))
    new = s.dice.pick((indexing.update_slice, indexing.update_from_itself, indexing.scatter))(s, old)
    s.emit(ops.Apply(Fn.ADD), s.dice.pick(_UPDATES)(s, new), old)


def evolve(s):
    """A loop that only updates its one carry from itself."""
    x, trips = s.any(rank=1), s.given(np.array(s.dice.between(1, 3), np.int32))
    operands = [s.b.full(0, DType.I32), x, trips]
    body = s.inner(operands)
    counter, new, _ = body.pool
    for _ in range(s.dice.between(1, 2)):
        new = s.dice.pick(_UPDATES)(body, new)
    results = [body.b.apply(Fn.ADD, counter, body.b.full(1, DType.I32)), new]
    regions = [_condition(s.inner(operands)), body.b.finish(results)]
    s.emit(ops.While(2), *operands, regions=regions, rough=new in body.rough)


STEPS = (loop, loop, loop, loop, evolve, evolve, overwrite, overwrite, case, case, call)
