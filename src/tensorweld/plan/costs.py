"""Rough costs. They rank choices, and need only be right to within a small factor."""

from tensorweld.ir import ops
from tensorweld.ir.graph import Op
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType

INSTRUCTIONS_PER_CYCLE = 2

# In simple vector instructions, for f32.
_SLOW = {
    Fn.DIVIDE: 16,
    Fn.SQRT: 24,
    Fn.RSQRT: 24,
    Fn.EXP: 16,
    Fn.EXPM1: 24,
    Fn.LOG: 24,
    Fn.LOG1P: 32,
    Fn.LOGISTIC: 32,
    Fn.TANH: 32,
    Fn.ERF: 32,
    Fn.SIN: 32,
    Fn.COS: 32,
    Fn.TAN: 48,
    Fn.CBRT: 64,
    Fn.ATAN2: 64,
    Fn.REMAINDER: 64,
    Fn.POWER: 96,
}


def instructions(op: Op | None, dtype: DType) -> int:
    """What one elementwise op costs."""
    rounding = 6 if dtype.is_narrow_float else 0
    if isinstance(op, ops.Apply) and op.fn in _SLOW:
        return _SLOW[op.fn] * (2 if dtype.bits == 64 else 1) + rounding
    return 1 + rounding
