"""Steps that add dots and convolutions."""

from fuzz.grow.dice import bulk
from fuzz.grow.reductions import sliding

from tensorweld.ir import ops
from tensorweld.ir.types import Kind, other_axes, pick


def _is_rough(s, x):
    return x.dtype.kind in Kind.INEXACT and s.numbers != "whole"


def dot(s):
    """Multiplies a value that is there, on either side, by whatever fits it."""
    x, dice = s.any(rank=1), s.dice
    order = dice.shuffled(range(x.rank))
    contract = order[: dice.pick((1, 1, 1, 1, 2, 0))]
    batch = tuple(axis for axis in order[len(contract) :] if dice.one_in(4))
    shared = pick(x.shape, contract + batch)
    kept = bulk(pick(x.shape, other_axes(x.rank, contract)))
    room = 3 * s.room // max(kept, bulk(shared))
    sizes = (*shared, *dice.shape(room, dice.pick((1, 1, 1, 2, 0))))
    layout = dice.shuffled(range(len(sizes)))
    y = s.like(x.dtype, pick(sizes, layout))
    places = tuple(map(layout.index, range(len(shared))))
    sides = [(x, contract, batch), (y, places[: len(contract)], places[len(contract) :])]
    operands, contracts, batches = zip(*dice.shuffled(sides), strict=True)
    s.emit(ops.Dot(*contracts, *batches), *operands, rough=_is_rough(s, x))


def matrix_product(s):
    """Sizes of its own, so that register tiles, their edges and blocks of depth are met often."""
    dtype, dice = s.dice.dtype(), s.dice
    depth = dice.size(s.room // 4)
    rows, columns = (dice.size(min(max(s.room // max(depth, 1), 20), 300)) for _ in range(2))
    left, right = dice.between(0, 1), dice.between(0, 1)
    x = s.like(dtype, (depth, rows) if left else (rows, depth))
    y = s.like(dtype, (columns, depth) if right else (depth, columns))
    s.emit(ops.Dot((1 - left,), (right,)), x, y, rough=_is_rough(s, x))


def convolution(s):
    dice = s.dice
    groups, by_batch = dice.pick((1, 1, 1, 2, 3, 8, 17)), dice.one_in(4)
    feature_groups, batch_groups = (1, groups) if by_batch else (groups, 1)
    inputs, outputs = (dice.pick((1, dice.size(40 // groups), dice.size(40 // groups))) for _ in range(2))
    batch = dice.size(3) * batch_groups
    room = s.room // bulk((batch, max(inputs, outputs), feature_groups))
    space = dice.shape(max(room, 12), dice.pick((2, 1, 2, 1, 3, 0)))
    window, moves = sliding(dice, space)
    x = s.like(dice.dtype(), (batch, *space, inputs * feature_groups))
    kernel = s.like(x.dtype, (*window, inputs, outputs * groups))
    s.emit(ops.Convolution(moves, feature_groups, batch_groups), x, kernel, rough=_is_rough(s, x))


STEPS = (dot, dot, dot, matrix_product, matrix_product, convolution, convolution)
