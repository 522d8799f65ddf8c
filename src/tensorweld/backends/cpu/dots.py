"""The instructions that add several products of narrow integers to each 32-bit lane."""

from tensorweld.backends.cpu.writer import FunctionWriter, type_name, type_of
from tensorweld.ir.types import DType
from tensorweld.kernels.loops.expr import Expr
from tensorweld.target.integers import has_vnni

_PAIRS = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
_BYTE_PAIRS = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}


def write_dot(w: FunctionWriter, expr: Expr) -> str:
    """The vectors fill one register each."""
    target, sums, bits = w.module.target, type_of(expr), 32 * expr.lanes
    total, x, y = ((type_of(arg), w.names[arg]) for arg in expr.args)
    are_bytes = expr.args[1].dtype.bits == 8
    if target.has("dotprod"):
        return w.intrinsic(sums, "aarch64.neon.sdot.v4i32.v16i8", total, x, y)
    if target.has("simd128"):
        return w.value(f"add {' '.join(total)}, {w.intrinsic(sums, 'wasm.dot', x, y)}")
    if target.has("dsp"):
        words = (("i32", w.value(f"bitcast {' '.join(pair)} to i32")) for pair in (x, y))
        return w.intrinsic(sums, "arm.smlad", *words, total)
    if has_vnni(target):
        return w.intrinsic(sums, f"x86.avx512.{'vpdpbusd' if are_bytes else 'vpdpwssd'}.{bits}", total, x, y)
    if are_bytes:
        halves = type_name(DType.I16, 2 * expr.lanes)
        x, y = (halves, w.intrinsic(halves, f"x86.{_BYTE_PAIRS[bits]}", x, y)), (halves, "splat (i16 1)")
    return w.value(f"add {' '.join(total)}, {w.intrinsic(sums, f'x86.{_PAIRS[bits]}', x, y)}")
