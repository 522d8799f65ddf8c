"""Picks the code for an elementwise op from its operands' types."""

from collections.abc import Sequence

from tensorweld.errors import InternalError
from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.kernels.elements.comparison import compare
from tensorweld.kernels.elements.conversion import convert
from tensorweld.kernels.elements.integers import BOOL_FUNCTIONS, INTEGER_FUNCTIONS
from tensorweld.kernels.elements.reals import apply_to_floats
from tensorweld.kernels.elements.storage import register_dtype
from tensorweld.kernels.loops.expr import Expr, select
from tensorweld.kernels.math import odd_fma
from tensorweld.target.cpu import Target


def compute(op: ops.Elementwise, operands: Sequence[Expr], dtypes: Sequence[DType], target: Target) -> Expr:
    """`dtypes` are the operands' types in the tensor IR. The result has as many lanes as the widest."""
    match op:
        case ops.Apply(fn):
            return _apply(fn, operands, dtypes[0], target).splat(max(x.lanes for x in operands))
        case ops.Compare():
            return compare(op, operands[0], operands[1], dtypes[0], target)
        case ops.Select():
            return select(*operands)
        case ops.Convert(wanted):
            return convert(operands[0], dtypes[0], wanted, target)
        case ops.Bitcast(wanted):
            return operands[0].bitcast(register_dtype(wanted))
    raise InternalError(f"{op} is not an elementwise op")


def _apply(fn: ops.Fn, operands: Sequence[Expr], dtype: DType, target: Target) -> Expr:
    if not dtype.is_float:
        return (BOOL_FUNCTIONS if dtype is DType.BOOL else INTEGER_FUNCTIONS)[fn](*operands)
    if fn is ops.Fn.FMA and dtype.is_narrow_float:  # Through f32, it would round twice.
        total = odd_fma(*(convert(x, dtype, DType.F64, target) for x in operands))
        return convert(total, DType.F64, dtype, target)
    # The type with no zero would turn a result that underflows in f32 into NaN.
    wide = DType.F64 if dtype is DType.F8E8M0FNU else dtype.accumulator
    result = apply_to_floats(fn, [convert(x, dtype, wide, target) for x in operands], target)
    return result if fn is ops.Fn.IS_FINITE else convert(result, wide, dtype, target)
