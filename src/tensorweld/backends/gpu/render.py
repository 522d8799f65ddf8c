"""Writes a program's GPU kernels as one module of CUDA C++ or OpenCL C.

Each `Let` becomes a variable where it stands, so the order and scopes are those of the loop IR.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

from tensorweld.backends.gpu.kernels.context import Grid
from tensorweld.backends.gpu.target import Gpu
from tensorweld.backends.gpu.writer import FunctionWriter, ModuleWriter, known, stored, word
from tensorweld.codegen import statements as s
from tensorweld.codegen.expr import Expr, Prim
from tensorweld.codegen.statements import Variable
from tensorweld.errors import InternalError
from tensorweld.ir.types import DType, Kind
from tensorweld.schedule.buffer import Buffer

# The C for each primitive of the loop IR. None of it has undefined behaviour where the primitive has none.
#
# Integers are computed in an unsigned word, where C wraps, and then cut to their own width.

_WRAPPING = {Prim.ADD: "+", Prim.SUB: "-", Prim.MUL: "*"}
# These give a value of their operands' type however C promotes them.
_OPERATORS = {
    **_WRAPPING,
    Prim.DIV: "/",
    Prim.REM: "%",
    Prim.AND: "&",
    Prim.OR: "|",
    Prim.XOR: "^",
    Prim.LT: "<",
    Prim.LE: "<=",
    Prim.EQ: "==",
    Prim.NE: "!=",
}
_FUNCTIONS = {
    Prim.ABS: "fabs",
    Prim.FMA: "fma",
    Prim.SQRT: "sqrt",
    Prim.FLOOR: "floor",
    Prim.CEIL: "ceil",
    Prim.TRUNC: "trunc",
    Prim.ROUND: "rint",
}


def write_expr(w: FunctionWriter, expr: Expr) -> str:
    """The C for an expression whose arguments have names."""
    prim, dtype, module = expr.prim, expr.dtype, w.module
    if expr.lanes > 1 and prim not in (Prim.LOAD, Prim.PACK):
        raise InternalError(f"a GPU's thread cannot compute {prim.name} on {expr.lanes} lanes")
    if prim in _WRAPPING and not dtype.is_float:
        return _cut(module, f" {_WRAPPING[prim]} ".join(_unsigned(w, arg) for arg in expr.args), dtype)
    if prim in (Prim.DIV, Prim.SQRT) and dtype is DType.F32 and _needs_doubles(module):
        return _through_doubles(w, expr)
    if prim in _OPERATORS:
        return f" {_OPERATORS[prim]} ".join(_names(w, expr))
    if prim in _FUNCTIONS and dtype.is_float:
        return module.call(f"{_FUNCTIONS[prim]}_{module.type(dtype)}", *_names(w, expr))
    if prim not in _OTHERS:
        raise InternalError(f"a GPU has no {prim.name} of {dtype}")
    return _OTHERS[prim](w, expr)


def to_word(module: ModuleWriter, x: str, dtype: DType) -> str:
    """The bits of a named value, in the low end of an unsigned word."""
    if dtype.is_float:
        return module.call(f"bits_of_{module.type(dtype)}", x)
    return x if dtype is word(dtype) else f"({module.type(word(dtype))}){x}"


def from_word(module: ModuleWriter, bits: str, dtype: DType) -> str:
    return module.call(f"{module.type(dtype)}_of_bits", bits) if dtype.is_float else _cut(module, bits, dtype)


def _cut(module: ModuleWriter, value: str, dtype: DType) -> str:
    """The integer with the low bits of another."""
    if dtype.bits >= 8:
        return f"({module.type(dtype)})({value})"
    low, sign = f"(i32)(({value}) & {(1 << dtype.bits) - 1})", 1 << dtype.bits - 1
    return f"({low} ^ {sign}) - {sign}" if dtype.is_signed else low


def _names(w: FunctionWriter, expr: Expr) -> list[str]:
    return [w.names[arg] for arg in expr.args]


def _unsigned(w: FunctionWriter, x: Expr) -> str:
    return to_word(w.module, w.names[x], x.dtype)


def _needs_doubles(module: ModuleWriter) -> bool:
    return module.gpu.has_doubles and not module.gpu.has_exact_division


def _through_doubles(w: FunctionWriter, expr: Expr) -> str:
    """A quotient or root of f32s that is rounded to f64 first is still correctly rounded."""
    wide = [f"({w.module.type(DType.F64)}){name}" for name in _names(w, expr)]
    return f"(f32)({' / '.join(wide) if expr.prim is Prim.DIV else w.module.call('sqrt_f64', *wide)})"


def _negate(w: FunctionWriter, expr: Expr) -> str:
    (x,) = expr.args
    return f"-{w.names[x]}" if x.dtype.is_float else _cut(w.module, f"0 - {_unsigned(w, x)}", x.dtype)


def _absolute(w: FunctionWriter, expr: Expr) -> str:
    (x,) = _names(w, expr)
    return f"{x} < 0 ? {_negate(w, expr)} : {x}"


def _extreme(w: FunctionWriter, expr: Expr) -> str:
    module, dtype, (x, y) = w.module, expr.dtype, _names(w, expr)
    name, beats, merge = ("min", "<", "|") if expr.prim is Prim.MIN else ("max", ">", "&")
    if not dtype.is_float:
        return f"{x} {beats} {y} ? {x} : {y}"
    type = module.type(dtype)
    function = f"{name}_{type}"
    if function not in module.dialect.helpers and function not in module.definitions:
        # Equal floats differ at most in the sign of a zero.
        tie = from_word(module, f"{to_word(module, 'x', dtype)} {merge} {to_word(module, 'y', dtype)}", dtype)
        module.definitions[function] = (
            f"{module.dialect.function} {type} {function}({type} x, {type} y) {{\n"
            f"  return x == y ? {tie} : (x {beats} y) | (x != x) ? x : y;\n}}"
        )
    return module.call(function, x, y)


def _shift(w: FunctionWriter, expr: Expr) -> str:
    (x, count), last = expr.args, word(expr.dtype).bits - 1
    fixed = known(count)
    places = f"({w.names[count]} & {last})" if fixed is None else str(fixed & last)
    if expr.prim is Prim.SHR:
        return f"{w.names[x]} >> {places}"
    return _cut(w.module, f"{_unsigned(w, x)} << {places}", x.dtype)


def _count_bits(w: FunctionWriter, expr: Expr) -> str:
    dtype, bits = expr.dtype, _unsigned(w, expr.args[0])
    spare = word(dtype).bits - dtype.bits
    function = f"{expr.prim.name.lower()}_{w.module.type(word(dtype))}"
    count = w.module.call(function, f"{bits} & {(1 << dtype.bits) - 1}u" if spare else bits)
    return _cut(w.module, f"{count} - {spare}" if spare and expr.prim is Prim.CLZ else count, dtype)


def _cast(w: FunctionWriter, expr: Expr) -> str:
    module, source, wanted, (x,) = w.module, expr.args[0].dtype, expr.dtype, _names(w, expr)
    if wanted.is_float:
        return f"({module.type(wanted)}){x}"
    if source.is_float:
        whole = wanted if wanted.bits >= 32 else DType.I32
        x = module.call(f"{module.type(whole)}_of_{module.type(source)}", x)
    return _cut(module, x, wanted)


def _load(w: FunctionWriter, expr: Expr) -> str:
    _, index, *mask = expr.args
    if mask:
        raise InternalError("a GPU has no masked loads")
    place = w.place(cast(Buffer, expr.attr), expr.dtype, index)
    value = w.module.dialect.load(w.module.type(stored(expr.dtype), expr.lanes), *place)
    return _cut(w.module, value, expr.dtype) if expr.dtype.bits < 8 else value


def _lookup(w: FunctionWriter, expr: Expr) -> str:
    """Tables hold bits, as not every float can be written in an initialiser."""
    table = w.module.table(
        cast(tuple[int, ...], expr.attr), DType.sized(Kind.UNSIGNED, stored(expr.dtype).bits)
    )
    return from_word(w.module, f"{table}[{w.names[expr.args[0]]}]", expr.dtype)


def _lane(w: FunctionWriter, expr: Expr) -> str:
    which, lane = divmod(cast(tuple[int, ...], expr.attr)[0], expr.args[0].lanes)
    return w.names[expr.args[which]] + (f".{'xyzw'[lane]}" if expr.args[0].lanes > 1 else "")


_OTHERS: dict[Prim, Callable[[FunctionWriter, Expr], str]] = {
    Prim.NEG: _negate,
    Prim.ABS: _absolute,
    Prim.MIN: _extreme,
    Prim.MAX: _extreme,
    Prim.SHL: _shift,
    Prim.SHR: _shift,
    Prim.POPCOUNT: _count_bits,
    Prim.CLZ: _count_bits,
    Prim.SELECT: lambda w, expr: "{} ? {} : {}".format(*_names(w, expr)),
    Prim.CAST: _cast,
    Prim.BITCAST: lambda w, expr: from_word(w.module, _unsigned(w, expr.args[0]), expr.dtype),
    Prim.FROM_HALF: lambda w, expr: w.module.call("from_half", *_names(w, expr)),
    Prim.TO_HALF: lambda w, expr: w.module.call("to_half", *_names(w, expr)),
    Prim.SHUFFLE: _lane,
    Prim.PACK: lambda w, expr: w.module.dialect.pack(w.module.type(expr.dtype, expr.lanes), _names(w, expr)),
    Prim.LOOKUP: _lookup,
    Prim.LOAD: _load,
    Prim.READ: lambda w, expr: w.variable(cast(Variable, expr.attr)),
}


def render(grids: Mapping[str, Grid], gpu: Gpu) -> str:
    """A kernel for each name, which is called as `runtime.gpu.script.Function` says."""
    module = ModuleWriter(gpu)
    return module.text([_kernel(module, name, grid) for name, grid in grids.items()])


@dataclass(slots=True)
class _Exit:
    """The way out of a `Repeat`. C's `break` will not do from inside a `For`: that takes a label."""

    open_loops: int = 0
    label: str = ""


class _Statements(FunctionWriter):
    def __init__(self, module: ModuleWriter) -> None:
        super().__init__(module)
        self._exits = [_Exit()]

    def write(self, block: s.Block) -> None:
        for statement in block:
            match statement:
                case s.Let(expr):
                    self._let(expr)
                case s.Store(mask=None):
                    self._store(statement)
                case s.Assign(variable, value):
                    self.line(f"{self.variable(variable)} = {self.names[value]};")
                case s.For():
                    self._count_up(statement)
                case s.Repeat(body):
                    self._repeat(body)
                case s.Break(condition):
                    self._leave_if(condition)
                case s.If(condition, body):
                    with self.inside(f"if ({self.names[condition]})"):
                        self.write(body)
                case s.Barrier():
                    self.line(f"{self.module.dialect.barrier};")
                case s.Exchange():
                    self._exchange(statement)
                case s.TileLoad():
                    self._tile_load(statement)
                case s.TileProduct():
                    self._tile_product(statement)
                case s.Prefetch():
                    pass  # A GPU hides the wait by running other threads.
                case _:
                    raise InternalError(f"a GPU kernel cannot hold this {type(statement).__name__}")

    def _let(self, expr: Expr) -> None:
        if expr.prim is Prim.CONSTANT and expr.lanes == 1:
            self.names[expr] = self.module.literal(cast(tuple[int, ...], expr.attr)[0], expr.dtype)
        elif expr.prim is Prim.RARELY:
            condition, usual, *arguments = (self.names[arg] for arg in expr.args)
            routine = _routine(self.module, cast(s.Routine, expr.attr))
            self.define(expr, f"{condition} ? {routine}({', '.join(arguments)}) : {usual}")
        else:
            self.define(expr, write_expr(self, expr))

    def _store(self, store: s.Store) -> None:
        value = store.value
        type = self.module.type(stored(value.dtype), value.lanes)
        place = self.place(store.buffer, value.dtype, store.index)
        self.line(f"{self.module.dialect.store(type, *place, self.names[value])};")

    def _count_up(self, loop: s.For) -> None:
        i = self.names[loop.counter] = self.fresh("n")  # Not "i": i32 is a type.
        first = f"{self.module.type(loop.counter.dtype)} {i} = {self.names[loop.start]}"
        self._exits[-1].open_loops += 1
        if loop.unrolled and self.module.gpu.dialect == "cuda":
            self.line(f"#pragma unroll {loop.unrolled}")
        with self.inside(f"for ({first}; {i} < {self.names[loop.stop]}; {i} += {loop.step})"):
            self.write(loop.body)
        self._exits[-1].open_loops -= 1

    def _repeat(self, body: s.Block) -> None:
        self._exits.append(_Exit())
        with self.inside("for (;;)"):
            self.write(body)
        if label := self._exits.pop().label:
            self.line(f"{label}:;")

    def _leave_if(self, condition: Expr) -> None:
        exit = self._exits[-1]
        if exit.open_loops:
            exit.label = exit.label or self.fresh("done")
        self.line(f"if ({self.names[condition]}) {f'goto {exit.label}' if exit.open_loops else 'break'};")

    def _exchange(self, exchange: s.Exchange) -> None:
        module, dtype = self.module, exchange.value.dtype
        if not 0 <= exchange.distance < module.gpu.warp:
            raise InternalError(f"threads {exchange.distance} apart are not in one warp of {module.gpu.warp}")
        arguments = to_word(module, self.names[exchange.value], dtype), str(exchange.distance)
        bits = module.call(f"exchange_{module.type(word(dtype))}", *arguments)
        self.line(f"{self.variable(exchange.variable)} = {from_word(module, bits, dtype)};")

    def _tile_load(self, load: s.TileLoad) -> None:
        _, base, offset = self.place(load.buffer, DType.U32, load.index)
        words = [f"&{self.variable(variable)}" for variable in load.words]
        function = "transposed_tile_load" if load.transposed else "tile_load"
        self.line(f"{self.module.call(function, *words, base, offset)};")

    def _tile_product(self, product: s.TileProduct) -> None:
        function = f"tile_product_{product.dtype.name.lower()}"
        if self.module.gpu.warp != 32 or function not in self.module.dialect.helpers:
            raise InternalError(f"this GPU has no tile product of {product.dtype}")
        sums = [f"&{self.variable(variable)}" for variable in product.sums]
        words = [self.names[x] for x in (*product.left, *product.right)]
        self.line(f"{self.module.call(function, *sums, *words)};")


def _kernel(module: ModuleWriter, name: str, grid: Grid) -> str:
    w = _Statements(module)
    w.define(grid.block, module.dialect.block, "block")
    w.define(grid.thread, module.dialect.thread, "thread")
    w.write(grid.body)
    return w.text(*module.dialect.head(name, grid))


def _routine(module: ModuleWriter, routine: s.Routine) -> str:
    if routine not in module.routines:
        w = _Statements(module)
        w.names.update((parameter, w.fresh()) for parameter in routine.parameters)
        w.write(routine.body)
        w.line(f"return {w.names[routine.result]};")
        name = module.routines[routine] = f"routine{len(module.routines)}"
        parameters = ", ".join(f"{module.type(x.dtype)} {w.names[x]}" for x in routine.parameters)
        signature = f"{module.dialect.routine} {module.type(routine.result.dtype)} {name}({parameters})"
        module.definitions[name] = w.text(signature, [])
    return module.routines[routine]
