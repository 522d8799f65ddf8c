"""Steps that add loops, branches and calls."""

import numpy as np
from fuzz.grow import elementwise, indexing, movement, reductions
from fuzz.grow.scope import of_type

from tensorweld.ir import ops
from tensorweld.ir.guards import Guards
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.sizes import estimate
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
    same = of_type(inner.pool, old.dtype, old.shape)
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


def counted(s):
    """A For, or a While that counts in some other way."""
    if s.depth >= _DEEPEST:
        return
    carried, dice = _operands(s, 1), s.dice

    def step(body, counter, olds):
        body.grow(dice.between(0, 3))
        news = {old: _successor(body, old) for old in dice.shuffled(olds)}
        return [news[old] for old in olds]

    dice.pick((_for, _strided))(
        s, carried, _operands(s, 0), dice.pick((2, 3, 0, 1, 9) if not s.depth else (2, 0)), step
    )


def _bound(s, number, dtype):
    array = np.array(number, dtype.numpy)
    return s.b.constant(array) if s.dice.one_in(2) else s.given(array)


def _for(s, carried, fixed, trips, step):
    dtype, start = s.dice.pick((DType.I64, DType.I32)), s.dice.pick((0, 0, 1, -2))
    start = dtype.limits[1] - trips if s.dice.one_in(12) else start
    operands = [*carried, _bound(s, start, dtype), _bound(s, start + trips, dtype), *fixed]
    body = s.inner(operands)
    results = step(body, body.pool[len(carried)], body.pool[: len(carried)])
    rough = not body.rough.isdisjoint(results)
    s.emit(ops.For(len(carried)), *operands, regions=[body.b.finish(results)], rough=rough)
    return s.b.nodes[-1].results


def _strided(s, carried, fixed, trips, step):
    """It counts up or down in any type of integer, sometimes right to the end of that type."""
    dice, stride = s.dice, s.dice.pick((1, -1, -1, 3, -2))
    dtype = dice.pick((DType.I32, DType.I64, DType.I16, DType.U16, DType.U32, DType.U64))
    span = stride * trips
    end = dtype.limits[stride > 0] if dice.one_in(4) else max(span, 0)
    direction = dice.pick((Direction.LT, Direction.NE, Direction.LE))
    direction = Direction.NE if direction is Direction.LE and not trips else direction
    limit = end - stride if direction is Direction.LE else end
    operands = [*carried, _bound(s, end - span, dtype), _bound(s, limit, dtype), *fixed]
    body, test, at = s.inner(operands), s.inner(operands).b, len(carried)
    counter = body.pool[at]
    results = step(body, counter, body.pool[:at])
    following = body.b.apply(Fn.ADD if stride > 0 else Fn.SUBTRACT, counter, body.b.full(abs(stride), dtype))
    sides = test.parameters[at : at + 2][:: 1 if stride > 0 else -1]
    regions = [test.finish([test.add(ops.Compare(direction), *sides)]), body.b.finish([*results, following])]
    s.emit(ops.While(at + 1), *operands, regions=regions, rough=not body.rough.isdisjoint(results))
    return s.b.nodes[-1].results[:at]


def scalar_nest(s):
    """Loops that read and write single elements, at indices that ranges may or may not prove to fit."""
    dice = s.dice
    if s.depth or dice.symbols:  # It has no symbolic size, and the oracle is slow on it.
        return
    dtype = dice.pick((DType.I64, DType.I32, DType.U8, DType.F32, DType.F64))
    arrays = [s.like(dtype, (dice.pick((80, 70, 12, 200)),), exact=True) for _ in range(dice.between(1, 3))]
    depth = dice.between(1, 3)

    def nest(scope, carried, counters):
        def step(body, counter, olds):
            outer = body.b.parameters[len(olds) + 2 :]
            inside = [*outer, body.b.convert(counter, DType.I64)]
            olds = _update_elements(body, olds, inside) if len(inside) == depth or dice.one_in(3) else olds
            return list(nest(body, olds, inside)) if len(inside) < depth else olds

        trips = dice.pick((70, 65, 9) if len(counters) == depth - 1 else (2, 9 if depth < 3 else 3))
        return dice.pick((_for, _for, _strided))(scope, carried, counters, trips, step)

    nest(s, arrays, [])


def _update_elements(s, arrays, counters):
    b, dice, arrays = s.b, s.dice, list(arrays)

    def element(x):
        return b.reshape(b.add(ops.DynamicSlice((1,)), x, _position(s, counters)), ())

    for _ in range(dice.between(1, 2)):
        at = dice.between(0, len(arrays) - 1)
        new = b.apply(
            dice.pick((Fn.ADD, Fn.SUBTRACT, Fn.MAXIMUM)), element(arrays[at]), element(dice.pick(arrays))
        )
        arrays[at] = b.add(ops.DynamicUpdateSlice(), arrays[at], b.reshape(new, (1,)), _position(s, counters))
    return arrays


def _position(s, counters):
    b, dice, index = s.b, s.dice, counters[-1]
    for _ in range(dice.pick((0, 0, 1, 1, 2, 3))):
        other = dice.pick([*counters, *(b.full(number, DType.I64) for number in (1, -1, 3, 9, 69))])
        fn = dice.pick(
            (Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY, Fn.MINIMUM, Fn.MAXIMUM, Fn.REMAINDER, Fn.DIVIDE, Fn.AND)
        )
        moved = b.apply(fn, index, other)
        if dice.one_in(3):
            moved = b.add(
                ops.Select(), b.add(ops.Compare(dice.pick(list(Direction))), index, other), moved, index
            )
        index = moved
    return index


def sized_by_data(s):
    """x[:k] or x[k:], for a k that the data or a loop's counter decides."""
    b, dice, x = s.b, s.dice, s.any(rank=1)
    axis = dice.between(0, x.rank - 1)
    length = x.shape[axis]
    if dice.one_in(2):
        count = b.convert(s.indices(DType.I32, (), length), DType.I64)
    else:
        chosen = b.convert(s.like(DType.BOOL, (length,), exact=True), DType.I64)
        count = b.reduce(Fn.ADD, chosen, b.full(0, DType.I64), (0,))
    count = b.apply(Fn.MINIMUM, b.apply(Fn.MAXIMUM, count, b.full(0, DType.I64)), b.full(length, DType.I64))
    Guards.current().observe = lambda *_: estimate(length)  # Tensors are budgeted for the most it can be.
    size = b.define_size(count, length if s.depth or not dice.one_in(4) else None, is_local=s.depth > 0)
    s.pool.append(b.slice_axis(x, axis, *dice.pick(((0, size), (0, size), (size, length)))))
    if x in s.rough:
        s.rough.add(s.pool[-1])


STEPS = (
    counted,
    counted,
    scalar_nest,
    scalar_nest,
    loop,
    loop,
    loop,
    loop,
    evolve,
    evolve,
    overwrite,
    overwrite,
    case,
    case,
    call,
)
