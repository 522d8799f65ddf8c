"""How slack arises in elementwise ops, and passes through them."""

import numpy as np
from fuzz.oracle.bounded import info, is_whole, ulp, unknown_where, whole_limit

from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, Kind
from tensorweld.reference.elementwise import FUNCTIONS
from tensorweld.reference.numbers import wide

MATH_ULPS = 4  # The 3 that are promised, and 1 for the reference.
NARROW_ULPS = 1  # Computed in f32, a narrow result can only round to the other neighbour.
COMPLEX_ULPS = 16  # Of the modulus, after moving the operands by as much.

_MONOTONE = {Fn.SQRT, Fn.RSQRT, Fn.CBRT, Fn.EXP, Fn.EXPM1, Fn.LOG, Fn.LOG1P, Fn.LOGISTIC, Fn.TANH, Fn.ERF}
_NEVER_STEEP = {Fn.ABS, Fn.NEGATE, Fn.REAL, Fn.IMAG, Fn.COMPLEX, Fn.ADD, Fn.SUBTRACT}
_REAL_NEVER_STEEP = {Fn.SIN, Fn.COS, Fn.MAXIMUM, Fn.MINIMUM}
APPROXIMATE = (_MONOTONE - {Fn.SQRT}) | {Fn.SIN, Fn.COS, Fn.TAN, Fn.POWER, Fn.ATAN2}
CONTINUOUS = _MONOTONE | _NEVER_STEEP | _REAL_NEVER_STEEP | {Fn.MULTIPLY, Fn.DIVIDE}
_COMPLEX_APPROXIMATE = APPROXIMATE | {Fn.SQRT, Fn.ABS, Fn.SIGN, Fn.DIVIDE}


def elementwise_slack(op, operands, result):
    x, dtype = operands[0], DType.of(result.dtype)
    if isinstance(op, ops.Select):
        return np.where(x.array, operands[1].slack, operands[2].slack) + x.slack
    inexact = sum(operand.slack for operand in operands) != 0
    if isinstance(op, ops.Bitcast) or (isinstance(op, ops.Compare) and op.total):
        return unknown_where(inexact | x.hidden_nans | operands[-1].hidden_nans)
    if x.dtype.kind not in Kind.INEXACT or dtype.kind not in Kind.INEXACT:
        return unknown_where(inexact)
    size = np.abs(wide(result))
    slack = np.zeros(result.shape)
    if inexact.any():
        moved = x.slack if isinstance(op, ops.Convert) else _passed_on(op.fn, operands, size)
        # Both sides round, each by half a gap. The reference's float64 functions may err by more.
        slack = np.where(inexact, moved + 2 * ulp(size + moved, dtype), 0)
    if isinstance(op, ops.Apply):
        own = _complex_error if x.dtype.is_complex else _real_error
        slack = slack + own(op.fn, operands, size, slack)
    return slack


def _passed_on(fn, operands, size):
    """The most that the true result moves while the operands stay within their slack."""
    x, y = operands[0], operands[-1]
    if fn in _NEVER_STEEP or (fn in _REAL_NEVER_STEEP and x.dtype.is_float):
        return sum(operand.slack for operand in operands)
    if fn is Fn.MULTIPLY:
        return x.size * y.slack + y.size * x.slack + x.slack * y.slack
    if fn is Fn.DIVIDE:
        moved = (x.slack + x.size / y.size * y.slack) / (y.size - y.slack)
        return np.where(y.size > 2 * y.slack, moved, np.inf)
    if fn in _MONOTONE and x.dtype.is_float:
        function = FUNCTIONS[fn][1]
        ends = [np.asarray(np.nextafter(x.wide + side * x.slack, side * np.inf)) for side in (-1, 1)]
        moved = np.maximum(*(np.abs(function(end) - function(x.wide)) for end in ends))
        return np.where(np.isfinite(x.slack), moved, np.inf)
    return np.full(size.shape, np.inf)


def _real_error(fn, operands, size, slack):
    if fn not in APPROXIMATE:
        return 0
    dtype = operands[0].dtype
    special = ~np.isfinite(size) | ((size == 0) & (operands[0].size == 0))
    return np.where(
        special, 0, (NARROW_ULPS if dtype.is_narrow_float else MATH_ULPS) * ulp(size + slack, dtype)
    )


def _complex_error(fn, operands, size, slack):
    dtype = operands[0].dtype
    if fn is Fn.MULTIPLY:
        finite = np.isfinite(operands[0].size * operands[1].size)
        return np.where(
            finite, np.where(is_exact_product(*operands), 0, 4 * ulp(size + slack, dtype)), np.inf
        )
    if fn not in _COMPLEX_APPROXIMATE:
        return 0
    # NumPy's formulas are no oracle on branch cuts or near the ends of the range.
    parts = [np.abs(part(x.wide)) for x in operands for part in (np.real, np.imag)]
    tame = np.all([(part > 1e-3) & (part < 30) for part in parts], axis=0)
    if fn is Fn.ATAN2:  # Its cut, where the real part jumps from -pi to pi, is not on an axis of an operand.
        tame &= np.abs(np.abs(FUNCTIONS[fn][1](*(x.wide for x in operands)).real) - np.pi) > 1e-3
    function, nudge = FUNCTIONS[fn][1], 1 + COMPLEX_ULPS * float(info(dtype).eps)
    values = [x.wide for x in operands]
    moved = sum(
        np.abs(
            function(*(np.asarray(v * nudge) if k == n else v for k, v in enumerate(values)))
            - function(*values)
        )
        for n in range(len(values))
    )
    scale = np.maximum(size, 1) if fn is Fn.ATAN2 else size  # It is the logarithm of a number near 1.
    return np.where(tame, moved + COMPLEX_ULPS * ulp(scale, dtype), np.inf)


def is_exact_product(x, y):
    small = (x.size * y.size < whole_limit(x.dtype)) | ~np.isfinite(x.size) | ~np.isfinite(y.size)
    return is_whole(x.wide) & is_whole(y.wide) & small
