"""Identities of arithmetic that hold bit for bit, for every operand.

They assume rounding to nearest, no flushing of subnormals, and that a NaN's bits are unspecified.
"""

import math
from functools import cache
from typing import Final

import numpy as np

from tensorweld.ir import ops, patterns
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Node, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import DType
from tensorweld.library.complex import Complex, divide_by_real
from tensorweld.library.tensor import Tensor
from tensorweld.passes.rewrite import fill, full_like, splat_constant
from tensorweld.passes.rules import Rules

RULES: Final = Rules()

_SHIFTS: Final = (Fn.SHIFT_LEFT, Fn.SHIFT_RIGHT, Fn.SHIFT_RIGHT_SIGNED)
_OPPOSITES: Final = {Fn.AND: Fn.OR, Fn.OR: Fn.AND, Fn.MAXIMUM: Fn.MINIMUM, Fn.MINIMUM: Fn.MAXIMUM}


def _right_constant(node: Node) -> ops.Constant | None:
    """The right operand's scalar, if it is a splat of a type that the rules below hold for.

    A complex product mixes the parts, so (inf + 0j) * 1 has a NaN. And f8E8M0FNU has no zero.
    """
    right = node.operands[1]
    return None if right.dtype.is_complex or right.dtype is DType.F8E8M0FNU else splat_constant(right)


def _right_number(node: Node) -> float | None:
    constant = _right_constant(node)
    if constant is None:
        return None
    return float(constant.array) if constant.type.dtype.is_float else int(constant.array)


def _applies(x: Value, fn: Fn) -> bool:
    return isinstance(op := x.op, ops.Apply) and op.fn is fn


@cache
def _identity(fn: Fn, dtype: DType) -> ops.Constant:
    return ops.Constant.of(patterns.identity(fn, dtype))


@RULES.on(*ops.MONOIDS)
def put_splat_right(b: Builder, op: ops.Apply, node: Node) -> Value | None:
    """c + x -> x + c, so that other rules look on one side only."""
    x, y = node.operands
    return b.add(op, y, x) if splat_constant(x) and not splat_constant(y) and not x.dtype.is_complex else None


@RULES.on(*ops.MONOIDS)
def drop_identity(b: Builder, op: ops.Apply, node: Node) -> Value | None:
    """x * 1, x + -0.0, max(x, -inf), x & ~0 and the like -> x. Not x + 0.0: -0.0 + 0.0 is +0.0."""
    x, constant = node.operands[0], _right_constant(node)
    return x if constant and constant == _identity(op.fn, x.dtype) else None


@RULES.on(Fn.MULTIPLY, *_OPPOSITES)
def absorb(b: Builder, op: ops.Apply, node: Node) -> Value | None:
    """x * 0, x & 0, x | ~0, max(x, MAX), min(x, MIN) -> the constant. Not for floats: x may be NaN."""
    y, constant = node.operands[1], _right_constant(node)
    if constant is None or y.dtype.is_float:
        return None
    return y if constant == _identity(_OPPOSITES.get(op.fn, Fn.ADD), y.dtype) else None


@RULES.on(*ops.MONOIDS)
def join_constants(b: Builder, op: ops.Apply, node: Node) -> Value | None:
    """(x + c) + d -> x + (c + d). Integers wrap, so they associate; floats round, and do not."""
    x, y = node.operands
    if x.dtype.is_integer and splat_constant(y) and _applies(x, op.fn) and splat_constant(x.operands[1]):
        return b.add(op, x.operands[0], b.add(op, x.operands[1], y))
    return None


@RULES.on(*_OPPOSITES)
def choose_between_equals(b: Builder, op: ops.Apply, node: Node) -> Value | None:
    """x & x, x | x, max(x, x), min(x, x) -> x, NaN included."""
    x, y = node.operands
    return x if x is y else None


@RULES.on(Fn.SUBTRACT, Fn.XOR)
def cancel(b: Builder, op: ops.Apply, node: Node) -> Value | None:
    """x - x, x ^ x -> 0. Not for floats: inf - inf is NaN."""
    x, y = node.operands
    return full_like(b, 0, x) if x is y and not (x.dtype.is_float or x.dtype.is_complex) else None


@RULES.on(Fn.SUBTRACT, *_SHIFTS)
def drop_zero(b: Builder, op: ops.Apply, node: Node) -> Value | None:
    """x - 0, x << 0, x >> 0 -> x. Not x - -0.0, which is x + 0.0."""
    number = _right_number(node)
    return node.operands[0] if number == 0 and math.copysign(1, number) > 0 else None


@RULES.on(Fn.SHIFT_LEFT, Fn.SHIFT_RIGHT)
def shift_everything_out(b: Builder, op: ops.Apply, node: Node) -> Value | None:
    x, count = node.operands[0], _right_number(node)
    return None if count is None or 0 <= count < x.dtype.bits else full_like(b, 0, x)


@RULES.on(Fn.DIVIDE)
def divide_parts(b: Builder, op: ops.Apply, node: Node) -> Value | None:
    """z / complex(x) -> each part over x. Once complex(x) is hoisted, it is no longer seen to be real."""
    z, w = node.operands
    axes = w.op.axes if isinstance(w.op, ops.Broadcast) else tuple(range(w.rank))
    w = w.operands[0] if isinstance(w.op, ops.Broadcast) else w
    if not (w.dtype.is_complex and isinstance(w.op, ops.Convert)) or w.operands[0].dtype.is_complex:
        return None
    x = Tensor(b, w.operands[0]).astype(w.dtype.real).broadcast(z.shape, axes)
    return divide_by_real(Complex.of(Tensor(b, z)), x).joined().value


@RULES.on(Fn.DIVIDE)
def divide_by_power_of_two(b: Builder, op: ops.Apply, node: Node) -> Value | None:
    """x / 1 -> x, and x / 2**n -> x * 2**-n if the type holds 2**-n: both round one real number."""
    x, divisor = node.operands[0], _right_number(node)
    if divisor == 1:
        return x
    if divisor is None or not x.dtype.is_float or abs(math.frexp(divisor)[0]) != 0.5:
        return None
    with np.errstate(all="ignore"):
        reciprocal = np.array(1 / divisor).astype(x.dtype.numpy)
    return b.apply(Fn.MULTIPLY, x, full_like(b, reciprocal, x)) if float(reciprocal) * divisor == 1 else None


@RULES.on(Fn.REMAINDER)
def remainder_of_one(b: Builder, op: ops.Apply, node: Node) -> Value | None:
    x = node.operands[0]
    return full_like(b, 0, x) if x.dtype.is_integer and _right_number(node) == 1 else None


@RULES.on(Fn.POWER)
def expand_power(b: Builder, op: ops.Apply, node: Node) -> Value | None:
    """x**0 is 1 even for NaN. x * x and 1 / x round once, so they are the correctly rounded power.

    A cube would round twice, and a square root differs from x**0.5 at -0.0 and -inf.
    """
    x = node.operands[0]
    match _right_number(node):
        case 0:
            return full_like(b, 1, x)
        case 1:
            return x
        case 2:
            return b.apply(Fn.MULTIPLY, x, x)
        case -1 if x.dtype.is_float:
            return b.apply(Fn.DIVIDE, full_like(b, 1, x), x)
    return None


@RULES.on(Fn.NEGATE, Fn.NOT)
def undo(b: Builder, op: ops.Apply, node: Node) -> Value | None:
    """--x, ~~x -> x. The least integer negates to itself, twice."""
    (x,) = node.operands
    return x.operands[0] if _applies(x, op.fn) and x.dtype is not DType.F8E8M0FNU else None


@RULES.on(Fn.REAL, Fn.IMAG)
def take_part(b: Builder, op: ops.Apply, node: Node) -> Value | None:
    (x,) = node.operands
    if x.dtype.is_float:
        return x if op.fn is Fn.REAL else full_like(b, 0, x)
    return x.operands[op.fn is Fn.IMAG] if _applies(x, Fn.COMPLEX) else None


@RULES.on(ops.Compare)
def compare_with_itself(b: Builder, op: ops.Compare, node: Node) -> Value | None:
    """x == x -> true, and so on. Not for floats outside the total order: NaN differs from itself."""
    x, y = node.operands
    if x is not y or x.dtype.is_complex or (x.dtype.is_float and not op.total):
        return None
    return full_like(b, op.direction in (Direction.EQ, Direction.LE, Direction.GE), node.results[0])


@RULES.on(ops.Select)
def select_known(b: Builder, op: ops.Select, node: Node) -> Value | None:
    condition, x, y = node.operands
    if constant := splat_constant(condition):
        return x if constant.array else y
    return x if x is y else None


@RULES.on(ops.Select)
def select_truth(b: Builder, op: ops.Select, node: Node) -> Value | None:
    """where(c, true, false) -> c, and where(c, false, true) -> ~c, as in the triangle of a boolean matrix."""
    condition, x, y = node.operands
    if x.dtype is not DType.BOOL or not (yes := splat_constant(x)) or splat_constant(y) in (None, yes):
        return None
    return condition if yes.array else b.apply(Fn.NOT, condition)


@RULES.on(ops.Select)
def select_equal(b: Builder, op: ops.Select, node: Node) -> Value | None:
    """where(y == x, x, y) -> y, as is left of a check that cannot fail. Not for floats: -0.0 equals 0.0."""
    condition, x, y = node.operands
    is_equal = condition.op == ops.Compare(Direction.EQ) and condition.operands == (y, x)
    return y if is_equal and x.dtype.is_integer else None


@RULES.on(ops.Select)
def select_extreme(b: Builder, op: ops.Select, node: Node) -> Value | None:
    """where(x < y, x, y) -> min(x, y), whose range is known. Not for floats: NaN and -0.0 would differ."""
    condition, x, y = node.operands
    test = condition.op
    if not isinstance(test, ops.Compare) or not x.dtype.is_integer or set(condition.operands) != {x, y}:
        return None
    if test.direction in (Direction.EQ, Direction.NE):
        return None
    is_least = (test.direction in (Direction.LT, Direction.LE)) == (condition.operands[0] is x)
    return b.apply(Fn.MINIMUM if is_least else Fn.MAXIMUM, x, y)


@RULES.on(ops.Assert)
def assert_true(b: Builder, op: ops.Assert, node: Node) -> Value | None:
    token, holds = node.operands
    return token if (constant := splat_constant(holds)) and constant.array else None


@RULES.on(ops.Reduce)
def reduce_one_element(b: Builder, op: ops.Reduce, node: Node) -> Value | None:
    """The initial value still enters, so a sum of -0.0 alone stays +0.0."""
    x, result = node.operands[0], node.results[0]
    if any(x.shape[axis] != 1 for axis in op.axes) or (fn := patterns.monoid(node.regions[0])) is None:
        return None
    return b.apply(fn, fill(b, node.operands[1], result), b.reshape(x, result.shape))


# Shortens chains of conversions, where the step that is dropped loses nothing.


@cache
def _holds(target: DType, source: DType) -> bool:
    """Whether every value of `source`, special ones included, is a value of `target`."""
    if target is source:
        return True
    if source.is_complex or target.is_complex:
        return False
    if not target.is_float:
        least, greatest = target.limits
        return not source.is_float and least <= source.limits[0] and source.limits[1] <= greatest
    if target.bits < 16:  # Most 8-bit floats lack infinities or a zero.
        return False
    room = target.finfo
    if not source.is_float:
        return source.bits <= int(room.nmant) + 1
    needed = source.finfo
    return bool(needed.nmant <= room.nmant and needed.maxexp <= room.maxexp and needed.minexp >= room.minexp)


@RULES.on(ops.Convert)
def convert_once(b: Builder, op: ops.Convert, node: Node) -> Value | None:
    (x,) = node.operands
    if x.dtype is op.dtype:
        return x
    if not isinstance(x.op, ops.Convert) or not _holds(x.dtype, (source := x.operands[0]).dtype):
        return None
    # By way of a float, an integer that does not fit saturates. Converted directly, it wraps.
    saturates = source.dtype.is_integer and x.dtype.is_float and op.dtype.is_integer
    return None if saturates and not _holds(op.dtype, source.dtype) else b.convert(source, op.dtype)


@RULES.on(ops.Bitcast)
def bitcast_once(b: Builder, op: ops.Bitcast, node: Node) -> Value | None:
    (x,) = node.operands
    if x.dtype is op.dtype:
        return x
    return b.add(op, x.operands[0]) if isinstance(x.op, ops.Bitcast) else None
