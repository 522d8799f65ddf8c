"""Makes a long kernel look for Ctrl-C. A short one is left as it is.

Most long kernels have many short tasks, and poll between some of them. One with long tasks counts the
statements that it runs, outside its innermost loops, and polls when they add up.
"""

from dataclasses import replace
from typing import Final

from tensorweld.codegen import statements as s
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.expr import INDEX, Expr, Prim, constant, maximum, minimum
from tensorweld.ir.sizes import Size, estimate

# Estimated cycles. The real time can be a hundred times as long, as with subnormals or random reads.
LONG_CYCLES: Final = 20_000_000
_LONG_TASK_CYCLES: Final = 50_000_000

FEW_TASKS: Final = 64
# Statements.
_BETWEEN_POLLS: Final = 1 << 22
_WORTH_COUNTING: Final = 1 << 12
_ROUTINE: Final = 100


def polled(kernel: s.Kernel, cycles: float) -> s.Kernel:
    """If the result `polls`, it may return early, so a poll must follow its launch."""
    tasks = max(estimate(kernel.tasks), 1)
    if cycles / tasks >= _LONG_TASK_CYCLES:
        return _counting(kernel)
    if cycles < LONG_CYCLES and not isinstance(kernel.tasks, Size):
        return kernel
    b = LoopBuilder()
    b.adopt(kernel.task)
    tasks_between, due = 1 << int(tasks * LONG_CYCLES / cycles / 2).bit_length(), 0
    if cycles < LONG_CYCLES:  # It is long only at larger sizes, at which its tasks may be longer too.
        tasks_between, due = FEW_TASKS, FEW_TASKS - 1
    with b.when((kernel.task & tasks_between - 1).eq(due)):
        b.emit(s.Poll())
    return replace(kernel, polls=True, body=b.body + kernel.body)


def _counting(kernel: s.Kernel) -> s.Kernel:
    b = LoopBuilder()
    b.emit(s.Poll())
    counter = _Counter(b.variable(constant(_BETWEEN_POLLS)))
    return replace(kernel, polls=True, body=b.body + counter.block(kernel.body)[0])


class _Counter:
    def __init__(self, left: s.Variable) -> None:
        self._left = left  # Until the next poll.
        self._counts = 0

    def block(self, block: s.Block) -> tuple[s.Block, int]:
        """A copy that counts its long loops, and how many statements it runs besides."""
        b, weight = LoopBuilder(), 0
        for statement in block:
            weight += 1
            match statement:
                case s.For():
                    weight += self._loop(b, statement)
                case s.Repeat(body):
                    b.emit(s.Repeat(self._step(*self.block(body))))
                case s.If(condition, body):
                    body, inside = self.block(body)
                    b.emit(s.If(condition, body))
                    weight += inside
                case s.Launch(kernel, buffers):
                    b.body += [s.Launch(_counting(kernel), buffers), s.Poll()]
                case _:
                    b.emit(statement)
                    weight += _ROUTINE * (isinstance(statement, s.Let) and statement.expr.prim is Prim.RARELY)
        return b.body, weight

    def _loop(self, b: LoopBuilder, loop: s.For) -> int:
        before = self._counts
        body, weight = self.block(loop.body)
        weight += 1
        if self._counts > before:
            b.emit(replace(loop, body=self._step(body, weight)))
            return 0
        loop, most = replace(loop, body=body), loop.most_steps
        if most is not None and most * weight <= _WORTH_COUNTING:
            b.emit(loop)
            return most * weight
        b.adopt(loop.start, loop.stop)
        each = -(-weight // loop.step)
        if most is not None and most * weight <= _LONG_TASK_CYCLES:
            b.emit(loop)  # A loop around it polls, where fewer registers are live.
            self._count(b, maximum(loop.stop - loop.start, 0) * each)
            return 0
        stride = max(1, _BETWEEN_POLLS // weight) * loop.step
        with b.loop(loop.start, loop.stop, stride) as start:
            stop = b.place(minimum(start + stride, loop.stop))
            b.emit(replace(loop, start=start, stop=stop))
            self._count(b, (stop - start) * each)
            self._poll_if_due(b)
        return 0

    def _step(self, body: s.Block, weight: int) -> s.Block:
        b = LoopBuilder()
        self._count(b, constant(weight, INDEX))
        self._poll_if_due(b)
        return body + b.body

    def _count(self, b: LoopBuilder, statements: Expr) -> None:
        self._counts += 1
        b.set(self._left, b.get(self._left) - statements)

    def _poll_if_due(self, b: LoopBuilder) -> None:
        with b.when(b.get(self._left) <= 0):
            b.emit(s.Poll())
            b.set(self._left, constant(_BETWEEN_POLLS))
