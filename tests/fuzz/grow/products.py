"""Steps that add dots and convolutions."""

import numpy as np
from fuzz.grow.dice import bulk
from fuzz.grow.reductions import sliding
from fuzz.grow.sparse import sparse_product

from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import estimate, is_symbolic
from tensorweld.ir.types import DType, Kind, other_axes, pick


def _is_rough(s, x, is_large=False):
    return x.dtype.kind in Kind.INEXACT and (is_large or s.numbers != "whole")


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


def _plain(s, dtype):
    return lambda shape, axes: s.like(dtype, shape)


def _quantized(s):
    """Makes narrow integers less a zero point, as i32 or as scaled floats. `axes` are those not summed."""
    b, dice = s.b, s.dice
    wide = dice.pick((DType.I32, DType.F32, DType.F64))

    def parameter(make, shape, axes):
        along = dice.some(axes) if dice.one_in(2) else ()
        return b.broadcast(b.convert(make(pick(shape, along)), wide), shape, along)

    def scales(shape):
        return s.given(np.array(2.0 ** dice.generator().integers(-3, 2, tuple(map(estimate, shape)))), shape)

    def operand(shape, axes):
        dtype = dice.pick((DType.U8, DType.I8, DType.I8, DType.I16, DType.I4, DType.U16, DType.I2))
        if dice.one_in(2) and not is_symbolic(shape):  # Weights, perhaps small enough to multiply as bytes.
            low, high = (end // dice.pick((1, 2)) for end in dtype.limits)
            x = b.constant(dice.generator().integers(low, high + 1, shape).astype(dtype.numpy))
        else:
            x = s.like(dtype, shape, exact=True)
        x = b.convert(x, wide)
        if dice.one_in(2):
            x = b.apply(Fn.SUBTRACT, x, parameter(lambda part: s.like(dtype, part, exact=True), shape, axes))
        return b.apply(Fn.MULTIPLY, x, parameter(scales, shape, axes)) if wide.is_float else x

    return operand


def _operands(s):
    """A maker of a product's operands, and whether their floats may be too large to sum exactly."""
    return (_quantized(s), True) if s.dice.one_in(4) else (_plain(s, s.dice.dtype()), False)


def matrix_product(s):
    """Sizes of its own, so that register tiles, their edges and blocks of depth are met often."""
    (operand, is_large), dice = _operands(s), s.dice
    depth = dice.size(s.room // 4)
    rows, columns = (dice.size(min(max(s.room // bulk([depth]), 20), 300)) for _ in range(2))
    left, right = dice.between(0, 1), dice.between(0, 1)
    x = operand((depth, rows) if left else (rows, depth), (left,))
    y = operand((columns, depth) if right else (depth, columns), (1 - right,))
    s.emit(ops.Dot((1 - left,), (right,)), x, y, rough=_is_rough(s, x, is_large))


def convolution(s):
    dice = s.dice
    groups, by_batch = dice.pick((1, 1, 1, 2, 3, 8, 17)), dice.one_in(4)
    feature_groups, batch_groups = (1, groups) if by_batch else (groups, 1)
    most = 40 // groups
    inputs, outputs = (dice.pick((1, dice.fixed_size(most), dice.fixed_size(most))) for _ in range(2))
    batch = dice.size(3) * batch_groups
    room = s.room // bulk((batch, max(inputs, outputs), feature_groups))
    space = dice.shape(max(room, 12), dice.pick((2, 1, 2, 1, 3, 0)))
    window, moves = sliding(dice, space)
    operand, is_large = _operands(s)
    x = operand((batch, *space, inputs * feature_groups), (0,))
    kernel = operand((*window, inputs, outputs * groups), (len(window) + 1,))
    s.emit(ops.Convolution(moves, feature_groups, batch_groups), x, kernel, rough=_is_rough(s, x, is_large))


STEPS = (dot, dot, dot, matrix_product, matrix_product, convolution, convolution, sparse_product)
