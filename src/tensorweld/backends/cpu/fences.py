"""Hides values from the folds of masked moves that LLVM gets wrong on x86."""

from tensorweld.backends.cpu.writer import FunctionWriter, cut, picks, type_name
from tensorweld.ir.types import DType, Kind
from tensorweld.kernels.loops.expr import Expr, Prim


def load_mask(w: FunctionWriter, mask: Expr, dtype: DType) -> str:
    """AVX2 heeds only a lane's sign, so LLVM lets the other bits of a computed mask be anything.

    If it then finds that a register of the mask is constant, it takes those bits to mean on, and reads
    memory that is masked off.
    """
    target = w.module.target
    is_by_sign = target.has("avx2") and not target.has("avx512f") and dtype.bits >= 32 and mask.lanes > 1
    if not is_by_sign or mask.prim is Prim.CONSTANT:
        return w.names[mask]
    signs = type_name(DType.sized(Kind.SIGNED, dtype.bits), mask.lanes)
    hidden = _fence(w, w.value(f"sext {w.typed(mask)} to {signs}"), signs, mask.lanes * dtype.bits // 32)
    return w.value(f"icmp slt {signs} {hidden}, zeroinitializer")


def kept_apart(w: FunctionWriter, x: Expr) -> str:
    """Stops LLVM from folding a masked load into an AVX-512 permute, which ignores the mask and may fault."""
    source = x
    while source.prim in (Prim.BITCAST, Prim.CAST):
        source = source.args[0]
    return fenced(w, x) if source.prim is Prim.LOAD and len(source.args) > 2 else w.names[x]


def fenced(w: FunctionWriter, x: Expr) -> str:
    """The same value at no cost, hidden from LLVM's folding of AVX-512 masked moves."""
    if not w.module.target.has("avx512f") or x.dtype.bits < 8:
        return w.names[x]
    words = -(-x.lanes * x.dtype.bits // 32)
    lanes = words * 32 // x.dtype.bits
    padded = type_name(x.dtype, lanes)
    value = _fence(w, cut(w, x, 0, lanes), padded, words)
    if lanes == x.lanes:
        return value
    if x.lanes == 1:
        return w.value(f"extractelement {padded} {value}, i32 0")
    return w.value(f"shufflevector {padded} {value}, {padded} poison, {picks(range(x.lanes), lanes)}")


def _fence(w: FunctionWriter, value: str, type: str, words: int) -> str:
    """Only floats can be fenced, so the value must fill a whole number of them."""
    floats, name = type_name(DType.F32, words), f"v{words}f32" if words > 1 else "f32"
    value = w.value(f"bitcast {type} {value} to {floats}")
    value = w.intrinsic(floats, f"arithmetic.fence.{name}", (floats, value))
    return w.value(f"bitcast {floats} {value} to {type}")
