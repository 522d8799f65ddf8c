"""The LLVM instructions for each primitive of the loop IR. None carries a fast-math or no-wrap flag."""

from collections.abc import Callable
from itertools import zip_longest
from typing import cast

from tensorweld.backends.cpu.llvm import writer
from tensorweld.backends.cpu.llvm.writer import FunctionWriter, literals, picks, suffix, type_name, type_of
from tensorweld.codegen.expr import Expr, Prim
from tensorweld.codegen.statements import Variable
from tensorweld.ir.types import DType, Kind
from tensorweld.schedule.buffer import Buffer
from tensorweld.target import has_vnni

# The primitives that only x86 has. Its intrinsics take whole registers, so vectors are cut or padded.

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


def write_pick(w: FunctionWriter, expr: Expr) -> str:
    lanes, is_long = expr.args[1].lanes, expr.dtype.bits == 64
    type = type_name(expr.dtype, lanes)
    low, *high = ((type, kept_apart(w, register)) for register in expr.args[1:])
    if high:
        name = f"avx512.vpermi2var.{'q' if is_long else 'd'}.512"
    else:
        name = f"avx512.permvar.{'di' if is_long else 'si'}.512" if is_long or lanes > 8 else "avx2.permd"
    index = Expr(expr.prim, expr.dtype, expr.lanes, expr.args[:1])
    return _by_registers(w, index, lanes, lambda part: w.intrinsic(type, f"x86.{name}", low, *part, *high))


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
    pieces = [
        compute([(type_name(arg.dtype, lanes), writer.cut(w, arg, start, lanes)) for arg in expr.args])
        for start in range(0, expr.lanes, lanes)
    ]
    if expr.lanes == 1:
        return w.value(f"extractelement {type_name(expr.dtype, lanes)} {pieces[0]}, i32 0")
    while lanes != expr.lanes:
        type, joined = type_name(expr.dtype, lanes), 2 * lanes if len(pieces) > 2 else expr.lanes
        pairs = zip_longest(pieces[::2], pieces[1::2], fillvalue="poison")
        pieces = [
            w.value(f"shufflevector {type} {x}, {type} {y}, {picks(range(joined), joined)}") for x, y in pairs
        ]
        lanes = joined
    return pieces[0]


# The instructions that add several products of narrow integers to each 32-bit lane.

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


# Hides values from the folds of masked moves that LLVM gets wrong on x86.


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
    value = _fence(w, writer.cut(w, x, 0, lanes), padded, words)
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
        return writer.literal(entries[0], expr.dtype)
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
    sources = {arg: kept_apart(w, arg) for arg in dict.fromkeys(expr.args)}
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
        on = load_mask(w, mask, expr.dtype)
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
    stored = type_of(value), fenced(w, value)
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
    Prim.SCALE: write_float_op,
    Prim.EXPONENT: write_float_op,
    Prim.MANTISSA: write_float_op,
    Prim.RSQRT_ESTIMATE: write_float_op,
    Prim.LOGIC: write_logic,
    Prim.PERMUTE: write_permute,
    Prim.PICK: write_pick,
    Prim.DOT: write_dot,
    Prim.SPLAT: _splat,
    Prim.SHUFFLE: _shuffle,
    Prim.ANY: _any,
    Prim.LOOKUP: _lookup,
    Prim.LOAD: _load,
    Prim.RUN: _run,
    Prim.READ: _read,
}
