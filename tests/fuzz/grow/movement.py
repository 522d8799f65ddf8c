"""Steps that add views, padding and concatenation."""

import math

from fuzz.grow.dice import bulk
from fuzz.grow.elementwise import arithmetic

from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import estimate, exact_quotient, is_symbolic, larger, multiple_of, same, symbols_in


def transpose(s, x=None):
    x = x or s.any(rank=2)
    return s.emit(ops.Transpose(s.dice.shuffled(range(x.rank))), x)


def reverse(s, x=None):
    x = x or s.any(rank=1)
    return s.emit(ops.Reverse(s.dice.some(range(x.rank))), x)


def reshape(s, x=None):
    x = x or s.any()
    if not x.type.is_static:
        return s.emit(ops.Reshape(_regrouped(s.dice, x.shape)), x)
    sizes, rest = [], x.type.size
    for _ in range(s.dice.between(0, 3)):
        small = [n for n in range(1, math.isqrt(rest) + 1) if rest % n == 0] or [1, 3]
        sizes.append(s.dice.pick(reversed(small)))
        rest //= sizes[-1]
    shape = () if x.type.size == 1 and s.dice.one_in(2) else s.dice.shuffled([*sizes, rest])
    return s.emit(ops.Reshape(shape), x)


def _regrouped(dice, shape):
    """Splits the sizes into factors, and merges neighbours again."""
    factors, sizes = [factor for size in shape for factor in _factors(dice, size)], []
    for factor in dice.shuffled(factors) if dice.one_in(4) else factors:
        sizes.append(sizes.pop() * factor if sizes and (len(sizes) > 3 or dice.one_in(2)) else factor)
    return tuple(sizes)


def _factors(dice, size):
    divisors = [symbol.size for symbol in sorted(symbols_in(size), key=lambda symbol: symbol.number)]
    divisors += [k for k in (2, 3, 4, 16) if multiple_of(size) % k == 0]
    for divisor in dice.shuffled(divisors):
        if (rest := exact_quotient(size, divisor)) is not None and not same(rest, 1):
            return dice.shuffled((rest, divisor))
    is_even = estimate(size) % 2 == 0  # Under a guard.
    return (size // 2, 2) if is_even and dice.one_in(8) else (size,)


def broadcast(s, x=None):
    x = x or s.any()
    spare = s.room // bulk(x.shape)
    sizes = [s.dice.size(min(spare, 3)) if same(size, 1) else size for size in x.shape]
    sizes += s.dice.shape(s.room // bulk(sizes), s.dice.between(0, 2) if x.rank < 4 else 0)
    order = s.dice.shuffled(range(len(sizes)))
    return s.emit(ops.Broadcast(tuple(sizes[k] for k in order), tuple(map(order.index, range(x.rank)))), x)


def strided_slice(s, x=None):
    x = x or s.any(rank=1)
    ranges = [_range(s.dice, size) for size in x.shape]
    return s.emit(ops.Slice(*_columns(ranges)), x)


def _range(dice, size):
    if dice.one_in(3):
        return 0, size, 1
    if is_symbolic([size]):
        start = dice.between(0, size)
        return start, dice.pick((size, dice.between(start, size))), dice.pick((1, 1, 1, 1, 2, 3))
    start = dice.between(0, min(size // 2, dice.pick((2, size))))
    cut = dice.between(0, min(max(0, size - start - 1), dice.pick((2, size))))
    return start, size - cut, dice.pick((1, 1, 1, 2, 3, 4, 5))


def pad(s, x=None):
    x = x or s.any(rank=1)
    changed = s.dice.shuffled(range(x.rank))[: s.dice.between(1, 2)]
    edges = [_edges(s.dice, size) if axis in changed else (0, 0, 0) for axis, size in enumerate(x.shape)]
    return s.emit(ops.Pad(*_columns(edges)), x, s.like(x.dtype, ()))


def _edges(dice, size):
    gap = dice.pick((0, 0, 0, 1, 2))
    low, high = (dice.pick((1, 0, 2, 3, -1, -2, 8, 17, -9)) for _ in range(2))
    if dice.symbols and dice.one_in(4):
        low, high = dice.shuffled((low, dice.size(size)))
    return low, larger(high, -(low + size + larger(size - 1, 0) * gap)), gap


def _columns(triples):
    return [tuple(triple[k] for triple in triples) for k in range(3)]


def concatenate(s, x=None):
    x = x or s.any(rank=1)
    if not x.rank:
        return x
    axis, pieces = s.dice.between(0, x.rank - 1), [x]
    for _ in range(s.dice.pick((1, 1, 2, 3, 4, 6))):
        size = x.shape[axis] if s.dice.one_in(3) else s.dice.size(x.shape[axis])
        pieces.append(s.like(x.dtype, (*x.shape[:axis], size, *x.shape[axis + 1 :])))
    return s.emit(ops.Concatenate(axis), *s.dice.shuffled(pieces))


def chain(s):
    x = s.any()
    moves = transpose, reshape, reshape, strided_slice, reverse, broadcast, pad, concatenate, arithmetic
    for _ in range(s.dice.between(2, 7)):
        if bulk(x.shape) <= 2 * s.room:
            x = s.dice.pick(moves)(s, x)


def stencil(s, x=None):
    """Combines shifted copies of `x`, and keeps its type."""
    x = total = x or s.any(rank=1)
    for _ in range(s.dice.pick((1, 2, 2, 4, 8))):
        shift = tuple(s.dice.pick((0, 1, -1, 2)) for _ in x.shape)
        op = ops.Pad(shift, tuple(-step for step in shift), (0,) * x.rank)
        shifted = s.emit(op, x, s.b.full(1, x.dtype))
        total = s.emit(ops.Apply(s.dice.pick((Fn.ADD, Fn.MAXIMUM))), total, shifted)
    return total


def roll(s, x=None):
    x = x or s.any(rank=1)
    if not x.rank:
        return x
    axis = s.dice.between(0, x.rank - 1)
    cut = s.dice.between(0, x.shape[axis])
    halves = s.b.slice_axis(x, axis, cut, x.shape[axis]), s.b.slice_axis(x, axis, 0, cut)
    return s.emit(ops.Concatenate(axis), *halves, rough=x in s.rough)


STEPS = (transpose, reverse, reshape, broadcast, strided_slice, pad, concatenate, chain, stencil) * 2 + (
    roll,
)
