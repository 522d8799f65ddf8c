"""Writes a program's GPU kernels as one module of CUDA C++ or OpenCL C.

Each `Let` becomes a variable where it stands, so the order and scopes are those of the loop IR.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from tensorweld.backends.gpu.expressions import from_word, to_word, write_expr
from tensorweld.backends.gpu.writer import FunctionWriter, ModuleWriter, stored, word
from tensorweld.errors import InternalError
from tensorweld.ir.types import DType
from tensorweld.kernels.gpu.grid import Grid
from tensorweld.kernels.loops import statements as s
from tensorweld.kernels.loops.expr import Expr, Prim
from tensorweld.target.gpu import Gpu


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
        self.lane_words = 0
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
        bits = self._across_warp(f"exchange_{module.type(word(dtype))}", word(dtype).bits // 32, *arguments)
        self.line(f"{self.variable(exchange.variable)} = {from_word(module, bits, dtype)};")

    def _tile_load(self, load: s.TileLoad) -> None:
        _, base, offset = self.place(load.buffer, DType.U32, load.index)
        words = [f"&{self.variable(variable)}" for variable in load.words]
        function = "transposed_tile_load" if load.transposed else "tile_load"
        self.line(f"{self._across_warp(function, 1, *words, base, offset)};")

    def _tile_product(self, product: s.TileProduct) -> None:
        function = f"tile_product_{product.dtype.name.lower()}"
        if self.module.gpu.warp != 32 or function not in self.module.dialect.helpers:
            raise InternalError(f"this GPU has no tile product of {product.dtype}")
        sums = [f"&{self.variable(variable)}" for variable in product.sums]
        words = [self.names[x] for x in (*product.left, *product.right)]
        self.line(f"{self._across_warp(function, len(words), *sums, *words)};")

    def _across_warp(self, function: str, words: int, *arguments: str) -> str:
        self.lane_words = max(self.lane_words, words)
        return self.module.call(function, *self.module.dialect.across_warp(arguments))


def _kernel(module: ModuleWriter, name: str, grid: Grid) -> str:
    w = _Statements(module)
    w.define(grid.block, module.dialect.block, "block")
    w.define(grid.thread, module.dialect.thread, "thread")
    w.write(grid.body)
    return w.text(*module.dialect.head(name, grid, w.lane_words))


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
