"""The primitives that only AVX-512 has. Its intrinsics take whole registers, so vectors are cut or padded."""

from collections.abc import Callable
from typing import cast

from tensorweld.backends.cpu.writer import FunctionWriter, cut, literals, picks, type_name, type_of
from tensorweld.ir.types import DType
from tensorweld.kernels.loops.expr import Expr, Prim

Argument = tuple[str, str]

_NAMES = {
    Prim.SCALE: "mask.scalef",
    Prim.EXPONENT: "mask.getexp",
    Prim.MANTISSA: "mask.getmant",
    Prim.RSQRT_ESTIMATE: "rsqrt14",
}
_NAN_IF_NEGATIVE = "i32", "8"
_CURRENT_ROUNDING = "i32", "4"


def write_float_op(w: FunctionWriter, expr: Expr) -> str:
    bits, lanes, type = _register(expr)
    options = [(type, "zeroinitializer"), (f"i{max(lanes, 8)}", "-1")]  # No lane is masked off.
    if expr.prim is Prim.MANTISSA:
        options.insert(0, _NAN_IF_NEGATIVE)
    if bits == 512 and expr.prim is not Prim.RSQRT_ESTIMATE:
        options.append(_CURRENT_ROUNDING)
    name = f"x86.avx512.{_NAMES[expr.prim]}.{_packed(expr)}.{bits}"
    return _by_registers(w, expr, lanes, lambda operands: w.intrinsic(type, name, *operands, *options))


def write_logic(w: FunctionWriter, expr: Expr) -> str:
    bits, lanes, type = _register(expr)
    name, table = (
        f"x86.avx512.pternlog.{'d' if expr.dtype.bits == 32 else 'q'}.{bits}",
        ("i32", str(expr.attr)),
    )
    return _by_registers(w, expr, lanes, lambda operands: w.intrinsic(type, name, *operands, table))


def write_permute(w: FunctionWriter, expr: Expr) -> str:
    entries = cast(tuple[int, ...], expr.attr)
    if expr.lanes == 1:
        return _load_entry(w, expr, entries)
    lanes = 512 // expr.dtype.bits
    type = type_name(expr.dtype, lanes)
    low, high = ((type, f"<{literals(half, expr.dtype)}>") for half in (entries[:lanes], entries[lanes:]))

    def one_register(index: list[Argument]) -> str:
        if len(entries) > lanes:
            return w.intrinsic(type, f"x86.avx512.vpermi2var.{_packed(expr)}.512", low, *index, high)
        element = "sf" if expr.dtype is DType.F32 else "df"
        return w.intrinsic(type, f"x86.avx512.permvar.{element}.512", low, *index)

    return _by_registers(w, expr, lanes, one_register)


def _register(expr: Expr) -> tuple[int, int, str]:
    """The width, lane count and type of the narrowest register that holds the value, or of the widest."""
    bits = next((bits for bits in (128, 256) if expr.lanes * expr.dtype.bits <= bits), 512)
    lanes = bits // expr.dtype.bits
    return bits, lanes, type_name(expr.dtype, lanes)


def _packed(expr: Expr) -> str:
    return "ps" if expr.dtype is DType.F32 else "pd"


def _load_entry(w: FunctionWriter, expr: Expr, entries: tuple[int, ...]) -> str:
    (index,), type = expr.args, type_of(expr)
    array = f"[{len(entries)} x {type}] [{literals(entries, expr.dtype)}]"
    table = w.module.define("", f" = private unnamed_addr constant {array}, align 64")
    wrapped = w.value(f"and {w.typed(index)}, {len(entries) - 1}")
    pointer = w.value(f"getelementptr {type}, ptr {table}, {type_of(index)} {wrapped}")
    return w.value(f"load {type}, ptr {pointer}")


def _by_registers(w: FunctionWriter, expr: Expr, lanes: int, compute: Callable[[list[Argument]], str]) -> str:
    """Calls `compute` on each run of `lanes` lanes of the arguments, and joins the results."""
    register, whole = type_name(expr.dtype, lanes), type_of(expr)
    result = "poison"
    for start in range(0, expr.lanes, lanes):
        piece = compute([(type_name(arg.dtype, lanes), cut(w, arg, start, lanes)) for arg in expr.args])
        if expr.lanes == lanes:
            return piece
        if expr.lanes == 1:
            return w.value(f"extractelement {register} {piece}, i32 0")
        spread = picks(range(expr.lanes), lanes)
        piece = w.value(f"shufflevector {register} {piece}, {register} poison, {spread}")
        merged = (lane if lane < start else expr.lanes + lane - start for lane in range(expr.lanes))
        result = w.value(f"shufflevector {whole} {result}, {whole} {piece}, {picks(merged, 2 * expr.lanes)}")
    return result
