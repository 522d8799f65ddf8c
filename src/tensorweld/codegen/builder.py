"""Builds the statements of one function. Python's indentation mirrors the loop nest."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from tensorweld.codegen import statements as s
from tensorweld.codegen.expr import Expr, Prim, any_lane, constant, load, symbol
from tensorweld.errors import InternalError
from tensorweld.ir.sizes import Size
from tensorweld.ir.types import DType
from tensorweld.schedule.buffer import PRIVATE_BYTES, Buffer, Space, aligned


class LoopBuilder:
    """Shares equal expressions, and computes each in the outermost block that has all it needs."""

    def __init__(self) -> None:
        self.body: s.Block = []
        self.local_bytes = 0
        self._privates = 0
        self._open = [self.body]
        self._placed: dict[Expr, Expr] = {}
        self._by_structure: dict[Hashable, Expr] = {}
        self._home: dict[Expr, tuple[int, s.Block]] = {}

    def symbol(self, dtype: DType, lanes: int = 1) -> Expr:
        """A value that exists from the start of the current block."""
        new = symbol(dtype, lanes)
        self._placed[new] = new
        self._home[new] = len(self._open) - 1, self._open[-1]
        return new

    def adopt(self, *exprs: Expr) -> None:
        """Takes values that another builder has computed, for statements that will follow its own."""
        for expr in exprs:
            self._placed[expr], self._home[expr] = expr, (0, self.body)

    def epoch(self) -> Expr:
        """A moment in the current block: loads that name it see every earlier store."""
        return self.symbol(DType.BOOL)

    def place(self, expr: Expr | int) -> Expr:
        """Computes the expression now, unless that was done before."""
        root = expr if isinstance(expr, Expr) else constant(expr)
        placed, pending = self._placed, [] if root in self._placed else [root]
        while pending:
            top = pending[-1]
            for arg in top.args:
                if arg not in placed:
                    pending.append(arg)
                    break
            else:
                if pending.pop() not in placed:
                    placed[top] = self._place_one(top)
        self._innermost((placed[root],))
        return placed[root]

    def _place_one(self, expr: Expr) -> Expr:
        if expr.prim is Prim.SYMBOL:
            raise InternalError("an expression uses a symbol of another function")
        args = tuple(map(self._placed.__getitem__, expr.args))
        key = expr.prim, expr.dtype, expr.lanes, args, expr.attr
        known = self._by_structure.get(key)
        if known is None:
            known = self._by_structure[key] = Expr(*key)
            self._placed[known] = known
            self._home[known] = home = self._innermost(args)
            home[1].append(s.Let(known))
        return known

    def _innermost(self, exprs: Sequence[Expr]) -> tuple[int, s.Block]:
        deepest = 0, self.body
        for expr in exprs:
            depth, block = home = self._home[expr]
            if depth >= len(self._open) or self._open[depth] is not block:
                raise InternalError("an expression is used outside the block that defines it")
            if depth > deepest[0]:
                deepest = home
        return deepest

    def emit(self, statement: s.Statement) -> None:
        self._open[-1].append(statement)

    def allocate(self, nbytes: int) -> Buffer:
        """Memory for this thread alone, uninitialised, until the task ends."""
        if not isinstance(nbytes, Size) and nbytes <= PRIVATE_BYTES:
            self._privates += 1
            return Buffer(Space.PRIVATE, self._privates, nbytes)
        self.local_bytes += aligned(nbytes)
        return Buffer(Space.LOCAL, self.local_bytes - aligned(nbytes), nbytes)

    def load(
        self, buffer: Buffer, dtype: DType, index: Expr | int, lanes: int = 1, mask: Expr | None = None
    ) -> Expr:
        """Reads memory here and now."""
        return self.place(load(buffer, dtype, self.place(index), self.epoch(), lanes, mask))

    def store(self, buffer: Buffer, index: Expr | int, value: Expr, mask: Expr | None = None) -> None:
        if mask is not None and value.lanes == 1:
            with self.when(mask):
                self.store(buffer, index, value)
        else:
            mask = None if mask is None else self.place(mask.splat(value.lanes))
            self.emit(s.Store(buffer, self.place(index), self.place(value), mask))

    def variable(self, initial: Expr) -> s.Variable:
        variable = s.Variable(initial.dtype, initial.lanes)
        self.set(variable, initial)
        return variable

    def get(self, variable: s.Variable) -> Expr:
        return self.place(Expr(Prim.READ, variable.dtype, variable.lanes, (self.epoch(),), variable))

    def set(self, variable: s.Variable, value: Expr) -> None:
        if value.dtype is not variable.dtype:
            raise InternalError(f"cannot assign {value.dtype} to a variable of {variable.dtype}")
        self.emit(s.Assign(variable, self.place(value.splat(variable.lanes))))

    @contextmanager
    def _inside(self, block: s.Block) -> Iterator[None]:
        self._open.append(block)
        yield
        self._open.pop()

    @contextmanager
    def loop(
        self,
        start: Expr | int,
        stop: Expr | int,
        step: int = 1,
        most_steps: int | None = None,
        unrolled: int | None = None,
    ) -> Iterator[Expr]:
        """Counts upwards as `range` does."""
        if isinstance(start, int) and isinstance(stop, int):
            most_steps = len(range(start, stop, step))
        first, last = self.place(start), self.place(stop)
        body: s.Block = []
        with self._inside(body):
            counter = self.symbol(first.dtype)
            yield counter
        self.emit(s.For(counter, first, last, step, body, most_steps, unrolled))

    @contextmanager
    def repeat(self) -> Iterator[None]:
        statement = s.Repeat([])
        with self._inside(statement.body):
            yield
        self.emit(statement)

    def break_if(self, condition: Expr) -> None:
        self.emit(s.Break(self.place(condition)))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        statement = s.If(self.place(condition), [])
        with self._inside(statement.body):
            yield
        self.emit(statement)


def rarely(mask: Expr, usual: Expr, slow: Callable[..., Expr], *arguments: Expr) -> Expr:
    """`usual`, or `slow(b, *arguments)` for the whole vector if the mask is on in any lane.

    `slow` is built once for each signature and kept out of line. It first takes a builder, with which
    it may loop. So that a lane's value does not depend on its neighbours, it must agree with `usual`
    where the mask is off, or be selected away.
    """
    routine = _routine(slow, tuple((argument.dtype, argument.lanes) for argument in arguments))
    return Expr(Prim.RARELY, usual.dtype, usual.lanes, (any_lane(mask), usual, *arguments), routine)


@functools.lru_cache(maxsize=256)
def _routine(function: Callable[..., Expr], types: tuple[tuple[DType, int], ...]) -> s.Routine:
    b = LoopBuilder()
    parameters = tuple(b.symbol(*type) for type in types)
    result = b.place(function(b, *parameters))
    return s.Routine(parameters, b.body, result)
