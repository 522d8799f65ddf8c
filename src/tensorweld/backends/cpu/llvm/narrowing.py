"""Does 64-bit index arithmetic in 32 bits, wherever the values are sure to fit.

On a 32-bit processor a 64-bit counter takes two registers, and a 64-bit division is a call.
"""

from typing import cast

from tensorweld.analysis.ranges import Range, applied, hull, unless_wrapped
from tensorweld.backends.cpu.llvm.instructions import write_expr
from tensorweld.backends.cpu.llvm.writer import FunctionWriter
from tensorweld.codegen.expr import Expr, Prim, symbol
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType

_WIDE = DType.I64, DType.U64
_ARITHMETIC = {
    Prim.ADD: Fn.ADD,
    Prim.SUB: Fn.SUBTRACT,
    Prim.MUL: Fn.MULTIPLY,
    Prim.MIN: Fn.MINIMUM,
    Prim.MAX: Fn.MAXIMUM,
    Prim.DIV: Fn.DIVIDE,
    Prim.REM: Fn.REMAINDER,
}
_COMPARISONS = Prim.LT, Prim.LE, Prim.EQ, Prim.NE
_NARROWED = {*_ARITHMETIC, *_COMPARISONS, Prim.SELECT}


class Narrowing:
    """Knows the ranges of one function's integers."""

    def __init__(self, w: FunctionWriter) -> None:
        self._w = w
        self.known: dict[Expr, Range] = {}

    def of(self, x: Expr) -> Range:
        return self.known.get(x) or x.dtype.limits

    def write(self, expr: Expr) -> str:
        """As `write_expr`. A narrowed result is widened again, and LLVM drops what nothing needs."""
        w = self._w
        if expr.lanes == 1 and expr.dtype.is_integer:
            self.known[expr] = unless_wrapped(self._infer(expr), expr.dtype)
        wide = [x for x in (expr, *expr.args) if x.dtype in _WIDE]
        if expr.prim not in _NARROWED or expr.lanes > 1 or not wide or not fits(*map(self.of, wide)):
            return write_expr(w, expr)
        dtype = DType.I32 if any(self.of(x)[0] < 0 for x in wide) else DType.U32
        args = tuple(self._truncated(x, dtype) if x.dtype in _WIDE else x for x in expr.args)
        if expr.prim in _COMPARISONS:
            return write_expr(w, Expr(expr.prim, expr.dtype, 1, args))
        return w.value(f"sext i32 {write_expr(w, Expr(expr.prim, dtype, 1, args))} to i64")

    def _truncated(self, x: Expr, dtype: DType) -> Expr:
        narrow = symbol(dtype)
        self._w.names[narrow] = self._w.value(f"trunc i64 {self._w.names[x]} to i32")
        return narrow

    def _infer(self, expr: Expr) -> Range | None:
        prim, args = expr.prim, expr.args
        if prim is Prim.CONSTANT:
            (bits,) = cast(tuple[int], expr.attr)
            value = bits - (1 << expr.dtype.bits) if bits > expr.dtype.limits[1] else bits
            return value, value
        if prim is Prim.CAST and args[0].dtype.is_integer:
            return self.of(args[0])
        if prim is Prim.SELECT:
            return hull(*map(self.of, args[1:]))
        return applied(_ARITHMETIC[prim], *map(self.of, args)) if prim in _ARITHMETIC else None


def fits(*ranges: Range) -> bool:
    """The least i32 is left out, since dividing it may trap."""
    return all(low > -(1 << 31) and high < 1 << 31 for low, high in ranges)
