"""The LLVM instructions for each primitive of the loop IR. None carries a fast-math or no-wrap flag."""

from typing import cast

from tensorweld.backends.cpu import avx512, fences
from tensorweld.backends.cpu.dots import write_dot
from tensorweld.backends.cpu.writer import FunctionWriter, literal, literals, suffix, type_name, type_of
from tensorweld.ir.types import DType
from tensorweld.kernels.loops.expr import Expr, Prim
from tensorweld.kernels.loops.statements import Variable
from tensorweld.memory.buffer import Buffer

# For floats, signed integers, and unsigned integers or bool.
_INSTRUCTIONS = {
    Prim.ADD: ("fadd", "add", "add"),
    Prim.SUB: ("fsub", "sub", "sub"),
    Prim.MUL: ("fmul", "mul", "mul"),
    Prim.DIV: ("fdiv", "sdiv", "udiv"),
    Prim.REM: (None, "srem", "urem"),
    Prim.AND: (None, "and", "and"),
    Prim.OR: (None, "or", "or"),
    Prim.XOR: (None, "xor", "xor"),
    Prim.SHL: (None, "shl", "shl"),
    Prim.SHR: (None, "ashr", "lshr"),
    Prim.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    Prim.LE: ("fcmp ole", "icmp sle", "icmp ule"),
    Prim.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    Prim.NE: ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {
    Prim.ABS: ("fabs", "abs", None),
    Prim.MIN: ("minimum", "smin", "umin"),
    Prim.MAX: ("maximum", "smax", "umax"),
    Prim.FMA: ("fma", None, None),
    Prim.SQRT: ("sqrt", None, None),
    Prim.FLOOR: ("floor", None, None),
    Prim.CEIL: ("ceil", None, None),
    Prim.TRUNC: ("trunc", None, None),
    Prim.ROUND: ("roundeven", None, None),
    Prim.POPCOUNT: (None, "ctpop", "ctpop"),
    Prim.CLZ: (None, "ctlz", "ctlz"),
}


def write_expr(w: FunctionWriter, expr: Expr) -> str:
    """Computes an expression whose arguments have names, and returns its own."""
    prim, args = expr.prim, expr.args
    if prim in _INSTRUCTIONS:
        return w.value(
            f"{_INSTRUCTIONS[prim][_column(args[0].dtype)]} {w.typed(args[0])}, {w.names[args[1]]}"
        )
    if prim in _INTRINSICS:
        name = _INTRINSICS[prim][_column(expr.dtype)]
        never_poison = [("i1", "false")] if name in ("abs", "ctlz") else []
        arguments = [(type_of(arg), w.names[arg]) for arg in args]
        return w.intrinsic(type_of(expr), f"{name}.{suffix(expr)}", *arguments, *never_poison)
    return _OTHERS[prim](w, expr)


def _column(dtype: DType) -> int:
    return 0 if dtype.is_float else 1 if dtype.is_signed else 2


def _constant(w: FunctionWriter, expr: Expr) -> str:
    entries = cast(tuple[int, ...], expr.attr)
    if expr.lanes == 1:
        return literal(entries[0], expr.dtype)
    listed = literals(entries, expr.dtype)
    return f"splat ({listed})" if len(entries) == 1 else f"<{listed}>"


def _negate(w: FunctionWriter, expr: Expr) -> str:
    if expr.dtype.is_float:
        return w.value(f"fneg {w.typed(expr.args[0])}")
    return w.value(f"sub {type_of(expr)} zeroinitializer, {w.names[expr.args[0]]}")


def _select(w: FunctionWriter, expr: Expr) -> str:
    return w.value("select " + ", ".join(map(w.typed, expr.args)))


def _cast(w: FunctionWriter, expr: Expr) -> str:
    source, wanted = expr.args[0].dtype, expr.dtype
    if source.is_float and wanted.is_float:
        instruction = "fpext" if wanted.bits > source.bits else "fptrunc"
    elif source.is_float:
        instruction = "fptosi" if wanted.is_signed else "fptoui"
    elif wanted.is_float:
        instruction = "sitofp" if source.is_signed else "uitofp"
    elif wanted.bits == source.bits:
        return w.names[expr.args[0]]
    else:
        instruction = "trunc" if wanted.bits < source.bits else "sext" if source.is_signed else "zext"
    return w.value(f"{instruction} {w.typed(expr.args[0])} to {type_of(expr)}")


def _bitcast(w: FunctionWriter, expr: Expr) -> str:
    return w.value(f"bitcast {w.typed(expr.args[0])} to {type_of(expr)}")


def _halves(expr: Expr) -> str:
    return "half" if expr.lanes == 1 else f"<{expr.lanes} x half>"


def _from_half(w: FunctionWriter, expr: Expr) -> str:
    half = w.value(f"bitcast {w.typed(expr.args[0])} to {_halves(expr)}")
    return w.value(f"fpext {_halves(expr)} {half} to {type_of(expr)}")


def _to_half(w: FunctionWriter, expr: Expr) -> str:
    half = w.value(f"fptrunc {w.typed(expr.args[0])} to {_halves(expr)}")
    return w.value(f"bitcast {_halves(expr)} {half} to {type_of(expr)}")


def _splat(w: FunctionWriter, expr: Expr) -> str:
    type = type_of(expr)
    first = w.value(f"insertelement {type} poison, {w.typed(expr.args[0])}, i32 0")
    return w.value(f"shufflevector {type} {first}, {type} poison, <{expr.lanes} x i32> zeroinitializer")


def _shuffle(w: FunctionWriter, expr: Expr) -> str:
    (x, y), lanes = expr.args, cast(tuple[int, ...], expr.attr)
    if expr.lanes == 1:
        return w.value(f"extractelement {w.typed(expr.args[lanes[0] // x.lanes])}, i32 {lanes[0] % x.lanes}")
    picks = f"<{expr.lanes} x i32> <{literals(lanes, DType.I32)}>"
    sources = {arg: fences.kept_apart(w, arg) for arg in dict.fromkeys(expr.args)}
    return w.value(f"shufflevector {type_of(x)} {sources[x]}, {type_of(y)} {sources[y]}, {picks}")


def _any(w: FunctionWriter, expr: Expr) -> str:
    (mask,) = expr.args
    return w.intrinsic("i1", f"vector.reduce.or.{suffix(mask)}", (type_of(mask), w.names[mask]))


def _load_alignment(w: FunctionWriter, expr: Expr) -> str:
    """Weights that are mapped from a file lie at any address, and hosts read those at no cost."""
    return f"align {1 if w.module.target.architecture in ('x86_64', 'aarch64') else expr.dtype.itemsize}"


def _read_memory(w: FunctionWriter, expr: Expr, base: str, index: Expr, mask: Expr | None) -> str:
    pointers, pointer = w.element(base, expr.dtype, index)
    type, alignment = type_of(expr), _load_alignment(w, expr)
    if mask is None and index.lanes == 1:
        return w.value(f"load {type}, ptr {pointer}, {alignment}")
    name = f"load.{suffix(expr)}.p0" if index.lanes == 1 else f"gather.{suffix(expr)}.v{index.lanes}p0"
    on = "splat (i1 true)" if mask is None else w.names[mask]
    if mask is not None and index.lanes == 1:
        on = fences.load_mask(w, mask, expr.dtype)
    lanes = type_name(DType.BOOL, expr.lanes), on
    return _masked(
        w, mask, type, name, (pointers, f"{alignment} {pointer}"), lanes, (type, "zeroinitializer")
    )


def _masked(
    w: FunctionWriter, mask: Expr | None, returns: str, name: str, *arguments: tuple[str, str]
) -> str:
    """Where masks are emulated, small code has one copy of the branches."""
    target = w.module.target
    if not target.small_code or target.has_masked_moves or mask is None or mask.prim is Prim.CONSTANT:
        return w.intrinsic(returns, f"masked.{name}", *arguments)
    return w.outlined_intrinsic(returns, f"masked.{name}", *arguments)


def write_store(w: FunctionWriter, buffer: Buffer, index: Expr, value: Expr, mask: Expr | None) -> None:
    """Without AVX-512, a masked store is emulated, or takes AMD's processors a dozen cycles.

    So a mask that checks bounds, and is nearly always wholly on, is tested first. That of a loop's last
    vector is a bare comparison, and is seldom whole.
    """
    target = w.module.target
    is_dear = not target.masks and not target.small_code and index.lanes == 1
    if mask is None or mask.prim not in (Prim.SPLAT, Prim.AND) or not is_dear:
        _store(w, buffer, index, value, mask)
        return
    is_whole = w.intrinsic("i1", f"vector.reduce.and.{suffix(mask)}", (type_of(mask), w.names[mask]))
    whole, part, end = w.fresh("whole"), w.fresh("part"), w.fresh("end")
    w.lines.append(f"br i1 {is_whole}, label %{whole}, label %{part}")
    for label, lanes in (whole, None), (part, mask):
        w.label(label)
        if lanes is None or lanes.prim is not Prim.SPLAT:
            _store(w, buffer, index, value, lanes)
        w.lines.append(f"br label %{end}")
    w.label(end)


def _store(w: FunctionWriter, buffer: Buffer, index: Expr, value: Expr, mask: Expr | None) -> None:
    pointers, pointer = w.element(w.address(buffer), value.dtype, index)
    alignment = f"align {value.dtype.itemsize}"
    if mask is None and index.lanes == 1:
        w.lines.append(f"store {w.typed(value)}, ptr {pointer}, {alignment}")
        return
    name = f"store.{suffix(value)}.p0" if index.lanes == 1 else f"scatter.{suffix(value)}.v{index.lanes}p0"
    lanes = type_name(DType.BOOL, value.lanes), "splat (i1 true)" if mask is None else w.names[mask]
    # LLVM merges a truncation into a masked store, and if one lane is on, stores that lane untruncated.
    stored = type_of(value), fences.fenced(w, value)
    _masked(w, mask, "void", name, stored, (pointers, f"{alignment} {pointer}"), lanes)


def _load(w: FunctionWriter, expr: Expr) -> str:
    mask = expr.args[2] if len(expr.args) > 2 else None
    return _read_memory(w, expr, w.address(cast(Buffer, expr.attr)), expr.args[1], mask)


def _run(w: FunctionWriter, expr: Expr) -> str:
    """Intel's processors issue an FMA as two operations if its address is a sum of two registers."""
    _, pointer = w.element(w.address(cast(Buffer, expr.attr)), expr.dtype, expr.args[1])
    if w.module.target.architecture == "x86_64":
        pointer = w.value(f'call ptr asm "", "=r,0"(ptr {pointer}) nounwind memory(none)')
    return w.value(f"load {type_of(expr)}, ptr {pointer}, {_load_alignment(w, expr)}")


def _lookup(w: FunctionWriter, expr: Expr) -> str:
    entries = cast(tuple[int, ...], expr.attr)
    array = f"[{len(entries)} x {type_name(expr.dtype)}] [{literals(entries, expr.dtype)}]"
    table = w.module.define("", f" = private unnamed_addr constant {array}, align 64")
    return _read_memory(w, expr, table, expr.args[0], None)


def _read(w: FunctionWriter, expr: Expr) -> str:
    return w.value(f"load {type_of(expr)}, ptr {w.address(cast(Variable, expr.attr))}")


_OTHERS = {
    Prim.CONSTANT: _constant,
    Prim.NEG: _negate,
    Prim.SELECT: _select,
    Prim.CAST: _cast,
    Prim.BITCAST: _bitcast,
    Prim.FROM_HALF: _from_half,
    Prim.TO_HALF: _to_half,
    Prim.SCALE: avx512.write_float_op,
    Prim.EXPONENT: avx512.write_float_op,
    Prim.MANTISSA: avx512.write_float_op,
    Prim.RSQRT_ESTIMATE: avx512.write_float_op,
    Prim.LOGIC: avx512.write_logic,
    Prim.PERMUTE: avx512.write_permute,
    Prim.DOT: write_dot,
    Prim.SPLAT: _splat,
    Prim.SHUFFLE: _shuffle,
    Prim.ANY: _any,
    Prim.LOOKUP: _lookup,
    Prim.LOAD: _load,
    Prim.RUN: _run,
    Prim.READ: _read,
}
