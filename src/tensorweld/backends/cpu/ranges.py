"""Does 64-bit index arithmetic in 32 bits wherever the values are sure to fit.

On a 32-bit processor a 64-bit counter takes two registers, and a 64-bit division is a call.
"""

import operator
from collections.abc import Callable, Mapping
from typing import TypeAlias, cast

from tensorweld.backends.cpu.instructions import write_expr
from tensorweld.backends.cpu.writer import FunctionWriter
from tensorweld.ir.types import DType
from tensorweld.kernels.loops.expr import Expr, Prim, symbol

Bounds: TypeAlias = tuple[int, int]

_WIDE = DType.I64, DType.U64
# These are monotonic in each operand, so their extremes are at the corners.
_MONOTONIC: Mapping[Prim, Callable[[int, int], int]] = {
    Prim.ADD: operator.add,
    Prim.SUB: operator.sub,
    Prim.MUL: operator.mul,
    Prim.MIN: min,
    Prim.MAX: max,
}
_COMPARISONS = Prim.LT, Prim.LE, Prim.EQ, Prim.NE
_NARROWED = {*_MONOTONIC, *_COMPARISONS, Prim.DIV, Prim.REM, Prim.SELECT}


def fits(*ranges: Bounds) -> bool:
    """The least i32 is left out, since dividing it may trap."""
    return all(low > -(1 << 31) and high < 1 << 31 for low, high in ranges)


class Ranges:
    """The least and greatest value of each scalar integer in one function."""

    def __init__(self, w: FunctionWriter) -> None:
        self._w = w
        self.known: dict[Expr, Bounds] = {}

    def of(self, x: Expr) -> Bounds:
        return self.known.get(x) or x.dtype.limits

    def write(self, expr: Expr) -> str:
        """As `write_expr`. A narrowed result is widened again, and LLVM drops what nothing needs."""
        w = self._w
        if expr.lanes == 1 and expr.dtype.is_integer and (found := self._infer(expr)):
            least, greatest = expr.dtype.limits
            if least <= found[0] and found[1] <= greatest:  # Otherwise it may wrap.
                self.known[expr] = found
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

    def _infer(self, expr: Expr) -> Bounds | None:
        prim, args = expr.prim, expr.args
        if prim is Prim.CONSTANT:
            (bits,) = cast(tuple[int], expr.attr)
            value = bits - (1 << expr.dtype.bits) if bits > expr.dtype.limits[1] else bits
            return value, value
        if prim is Prim.CAST and args[0].dtype.is_integer:
            return self.of(args[0])
        if prim is Prim.SELECT:
            ends = *self.of(args[1]), *self.of(args[2])
            return min(ends), max(ends)
        if prim in _MONOTONIC:
            corners = [_MONOTONIC[prim](x, y) for x in self.of(args[0]) for y in self.of(args[1])]
            return min(corners), max(corners)
        if prim in (Prim.DIV, Prim.REM):
            (low, high), (least, most) = map(self.of, args)
            if low >= 0 and least > 0:
                return (low // most, high // least) if prim is Prim.DIV else (0, min(high, most - 1))
        return None
