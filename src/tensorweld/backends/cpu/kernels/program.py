"""The loop IR of a whole program: launches and copies inside its loops and branches."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from tensorweld.backends.cpu.costs import CYCLE_SCALE, HAND_OFF, scaled_cycles
from tensorweld.backends.cpu.kernels.kernel import Built, Kernels
from tensorweld.backends.cpu.kernels.polls import FEW_TASKS, LONG_CYCLES
from tensorweld.backends.cpu.sharing import LEAST_SHARED, Choices, Sharing, choose_shared, give_own_memory
from tensorweld.codegen import statements as s
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.expr import INDEX, Expr, constant, maximum, minimum, size_of
from tensorweld.ir import ops
from tensorweld.ir.graph import mentioned
from tensorweld.ir.ops.effects import DRAW, draws
from tensorweld.ir.patterns import splat
from tensorweld.ir.sizes import Relation, Size, before_call, envelope, estimate, surely_le
from tensorweld.ir.types import DType, Kind
from tensorweld.runtime.abi import STATUS_INTERRUPTED, STATUS_OTHER_SIZES, CallSite
from tensorweld.schedule.actions import (
    Action,
    Advance,
    Branch,
    Loop,
    Move,
    Perform,
    Run,
    Slot,
    every_action,
    halves,
)
from tensorweld.schedule.buffer import PRIVATE_BYTES, SIZES, Buffer, Space
from tensorweld.target import Target

_MAX_INLINED = 64  # Kernels, and only in loops: LLVM is slow on one huge function.
_MAX_BUNDLED = 32
_COPIED_PIECE, _MOST_COPIED = 16 << 10, 64 << 20  # Bytes. A longer copy would have to poll.
_MOST_TASKS = 1 << 20  # Of a shared loop.
_CALL_CYCLES = 50_000  # A custom call may wait, as for another rank, so the program must not keep the GIL.
_DRAW_CYCLES = 10
_POLL_CYCLES = 2_000_000  # Estimated work between two looks for an interrupt.
_STEP_CYCLES = 10  # The least that a step of a loop is taken to cost.
_TINY_STEP = 12  # Kernels of one element.
_TINY_COPIES = 4
_WORTH_LOOP_PASSES = 1000  # Steps of the innermost loops of a nest. Those passes take some 30 ms.


@dataclass(frozen=True, slots=True)
class Code:
    body: s.Block
    local_bytes: int  # What each thread needs.
    parallel: bool
    cycles: float  # An estimate; infinite if there is a loop.
    scaled_cycles: int  # For symbolic sizes, a formula, as `costs.scaled_cycles` gives.
    calls: tuple[CallSite, ...]  # By the numbers that the body gives them.


def build_program(
    actions: Sequence[Action],
    target: Target,
    bundles: bool = True,
    polls: bool = True,
    shares: bool = False,
    built: Built = lambda kernels: None,
    adds_threads: bool = True,
) -> Code:
    """With `shares`, threads may share the steps of loops. That moves some of the actions' slots.

    Without `adds_threads`, procedures stay on the calling thread.
    """
    writer = _Writer(target, bundles, polls, choose_shared(actions) if shares else {}, built, adds_threads)
    cycles = writer.write(actions)
    return Code(
        writer.b.body,
        envelope(writer.local_bytes),
        writer.parallel,
        math.inf if writer.loops else cycles,
        before_call(writer.scaled_cycles),
        tuple(writer.calls),
    )


class _Writer:
    def __init__(
        self, target: Target, bundles: bool, polls: bool, shared: Choices, built: Built, adds_threads: bool
    ) -> None:
        self._target = target
        self._shared = shared
        self._adds_threads = adds_threads
        self._bundles = bundles
        self._polls = polls
        self.b = LoopBuilder()
        self.local_bytes: set[int] = set()
        self.scaled_cycles = 0
        self.calls: dict[CallSite, int] = {}
        self.parallel = self.loops = self._in_nest = False
        self._kernels = Kernels(target, polls, built)
        self._outlined: dict[s.Kernel, s.Kernel] = {}
        self._on_threads: set[Buffer] = set()  # What threads use in loops.
        self._procedural: dict[ops.Procedural, s.Kernel] = {}
        self._depth = self._inlined = 0
        self._runs = 1.0  # How often the loops around may run what is being written.
        self._until_poll = self.b.variable(constant(_POLL_CYCLES))

    def write(self, actions: Sequence[Action]) -> float:
        """Returns their cycles, without those of loops that poll for themselves."""
        cycles = polled_at = 0.0
        for action in _bundled(actions) if self._bundles else actions:
            match action:
                case Run(fusion):
                    self._launch(self._kernel(action), fusion.cycles < LONG_CYCLES)
                    cycles += fusion.cycles
                case list():
                    self._launch(_bundle([self._kernel(run) for run in action]))
                    cycles += sum(run.fusion.cycles for run in action)
                case Move(source, destination) if source.nbytes:
                    number = _immediate(source) if self._depth else None
                    kernel = self._copier(source.buffer, destination.buffer)
                    self.b.emit(s.Copy(source.buffer, destination.buffer, self._polls, number, kernel))
                    cycles += estimate(source.nbytes) / 8
                    self.scaled_cycles += source.nbytes * (CYCLE_SCALE // 8)
                case Perform(node) if isinstance(node.op, ops.Procedural):
                    cycles += self._call(action, node.op)
                case Perform():
                    cycles += self._perform(action)
                case Advance():
                    self._advance(action)
                case Loop(node) if isinstance(sharing := self._shared.get(node), Sharing):
                    self._share(action, sharing)
                    cycles += LEAST_SHARED
                case Loop():
                    cycles += self._loop(action)
                case Branch(node) if isinstance(node.op, ops.WithSize):
                    self._define(node.op, action.index.buffer)
                    cycles += self.write(action.branches[0])
                case Branch():
                    cycles += self._branch(action)
            if self._polls and cycles - polled_at >= LONG_CYCLES:
                self.b.emit(s.Poll())
                polled_at = cycles
        return cycles

    def _kernel(self, run: Run) -> s.Launch:
        fusion = run.fusion
        self.scaled_cycles += scaled_cycles(fusion) if fusion.is_sized else int(fusion.cycles * CYCLE_SCALE)
        buffers = tuple(run.slots[value].buffer for value in run.fusion.parameters)
        return s.Launch(self._kernels.of(run.fusion), buffers)

    def _copier(self, source: Buffer, destination: Buffer) -> s.Kernel | None:
        """Threads share the copy of a carry that they work on, or half of it would cross between cores."""
        is_fit = surely_le(_COPIED_PIECE * 2, nbytes := source.nbytes) and surely_le(nbytes, _MOST_COPIED)
        if not (self._depth and self._bundles and is_fit) or isinstance(nbytes, Size):
            return None
        return None if self._on_threads.isdisjoint((source, destination)) else _copier(nbytes, self._target)

    def _launch(self, launch: s.Launch, is_short: bool = False) -> None:
        kernel = launch.kernel
        self._on_threads.update(launch.buffers if kernel.parallel and self._depth else ())
        if kernel.inline and self._depth and (self._in_nest or self._inlined < _MAX_INLINED):
            self._inlined += not self._in_nest
        elif kernel.inline:
            kernel = self._outlined.setdefault(kernel, replace(kernel, inline=False))
        self.local_bytes.add(kernel.local_bytes)
        self.parallel |= kernel.parallel
        self.b.emit(s.Launch(kernel, launch.buffers))
        if kernel.polls:  # One that is typically short has polled only if it had many tasks.
            with self.b.when(self._size(kernel.tasks) >= FEW_TASKS) if is_short else nullcontext():
                self.b.emit(s.Poll())

    def _size(self, size: int) -> Expr:
        return size_of(size, self.b.epoch(), self._target.pointer_bytes < 8)

    def _call(self, action: Perform, op: ops.Procedural) -> float:
        from tensorweld.backends.cpu import linalg

        if op not in self._procedural:
            self._procedural[op] = linalg.kernel_of(op, self._target, self._polls, self._adds_threads)
        buffers = tuple(slot.buffer for slot in (*action.results, *action.operands))
        self._launch(s.Launch(self._procedural[op], buffers))
        self.parallel |= self._adds_threads and linalg.shares_inside(op)
        self.scaled_cycles += op.cycles * CYCLE_SCALE
        return estimate(op.cycles)

    def _perform(self, effect: Perform) -> float:
        b, op = self.b, effect.node.op
        buffers = tuple(slot.buffer for slot in (*effect.operands, *effect.results))
        if isinstance(op, ops.Assert):
            b.emit(s.Fail(b.place(b.load(buffers[0], DType.U8, 0).eq(0)), op.number))
            return 1
        assert isinstance(op, ops.CustomCall)
        number = self.calls.setdefault((op.target, op.attributes), len(self.calls))
        b.emit(s.CallOut(number, buffers, op.target.removeprefix(DRAW) if _is_scalar(effect) else ""))
        return (_DRAW_CYCLES if draws(op) else _CALL_CYCLES) + sum(
            estimate(slot.nbytes) for slot in effect.results
        )

    def _share(self, loop: Loop, sharing: Sharing) -> None:
        """A task is one step, or as many as keep the number of tasks small. Each polls as a loop does."""
        own, own_bytes = give_own_memory(sharing)
        outer = self.b, self._until_poll, self.local_bytes, self._bundles
        self.b, self.local_bytes, self._bundles = (b := LoopBuilder()), {0}, False
        self._until_poll = b.variable(constant(_POLL_CYCLES))
        start, count, each = self._steps_of(loop)
        begin, end, bounds = b.symbol(INDEX), b.symbol(INDEX), Buffer(Space.PRIVATE, -1, 2 * INDEX.itemsize)
        for at, task in enumerate((begin, end)):
            b.store(bounds, at, start + minimum(task.cast(DType.U64) * each, count).cast(INDEX))
        self._loop(loop, bounds)
        local_bytes = own_bytes + envelope(self.local_bytes)
        self.b, self._until_poll, self.local_bytes, self._bundles = outer
        self.local_bytes.add(local_bytes)
        self.parallel = True
        _, count, each = self._steps_of(loop)
        tasks = self.b.place((count / each + (count % each).ne(0).cast(DType.U64)).cast(INDEX))
        pays = self.b.place(count > max(LEAST_SHARED // sharing.step_cycles, 1))
        self.b.emit(s.Shared(tasks, pays, begin, end, b.body, own | {bounds}, own_bytes, _symbols(loop)))
        self._poll_when_due(minimum(count, _POLL_CYCLES).cast(INDEX) * min(sharing.step_cycles, _POLL_CYCLES))

    def _steps_of(self, loop: Loop) -> tuple[Expr, Expr, Expr]:
        """A For's start, its number of steps, and how many of those a task takes. The last two are u64."""
        start, stop = self._bounds(loop)
        count = (maximum(start, stop) - start).cast(DType.U64)
        return start, count, count / _MOST_TASKS + 1

    def _bounds(self, loop: Loop) -> tuple[Expr, Expr]:
        (advance,) = loop.condition
        assert isinstance(advance, Advance)
        bounds = zip(loop.node.operands[len(loop.carries) :], (advance.upcoming, advance.stop), strict=False)
        start, stop = (
            self.b.load(slot.buffer, x.dtype, 0).cast(INDEX)
            if (known := splat(x)) is None
            else constant(int(known))
            for x, slot in bounds
        )
        return start, stop

    def _loop(self, loop: Loop, bounds: Buffer | None = None) -> float:
        """Returns the cycles that it has not counted towards the next poll. `bounds` replace a For's own."""
        outer, self.loops, runs = self.b, True, self._runs
        inner = (x.node for x in every_action(loop.body) if isinstance(x, Loop))
        shares = any(isinstance(self._shared.get(node), Sharing) for node in inner)
        if is_nest := not (self._in_nest or shares) and _is_scalar_nest(loop, self._target, runs):
            self.b, self._in_nest = LoopBuilder(), True
        self._depth, self._runs = self._depth + 1, runs * _own_steps(loop)
        is_counted = isinstance(loop.node.op, ops.For) and not halves(loop)
        cycles = self._counted(loop, bounds) if is_counted else self._repeated(loop)
        self._depth, self._runs = self._depth - 1, runs
        if is_nest:
            outer.emit(s.ScalarNest(self.b.body, frozenset(slot.buffer for slot in loop.carries)))
            self.b, self._in_nest = outer, False
        return cycles

    def _repeated(self, loop: Loop) -> float:
        """Counting towards a poll would slow a tiny step, so several copies of one share that."""
        copies = _TINY_COPIES if self._in_nest and self._polls and _is_tiny(loop) else 1
        with self.b.repeat():
            for copy in range(copies):
                testing = self.write(loop.condition)
                self.b.break_if(self.b.load(loop.flag.buffer, DType.U8, 0).eq(0))
                b, self.b = self.b, LoopBuilder()
                cycles, step, self.b = self.write(loop.body), self.b.body, b
                # At the end of a step, it would keep LLVM from joining a branch there with the next test.
                if copy == copies - 1:
                    self._poll_when_due(constant(_step_cycles(copies * (testing + cycles))))
                for statement in step:
                    b.emit(statement)
        return testing

    def _counted(self, loop: Loop, bounds: Buffer | None) -> float:
        """A loop that is sure to be short leaves polling to those around it. Any other runs in parts."""
        b, op, (advance,) = self.b, loop.node.op, loop.condition
        assert isinstance(op, ops.For) and isinstance(advance, Advance)
        start, stop = (b.load(bounds, INDEX, at) for at in (0, 1)) if bounds else self._bounds(loop)
        self.b = step = LoopBuilder()
        counter = step.symbol(INDEX)
        step.store(advance.counter.buffer, 0, counter.cast(advance.dtype))
        cycles, self.b = _step_cycles(self.write(loop.body)), b
        is_short = op.most_steps is not None and op.most_steps * cycles <= _POLL_CYCLES
        if is_short or not self._polls:
            b.emit(s.For(counter, b.place(start), b.place(stop), 1, step.body))
            return (op.most_steps or 0) * cycles if is_short else 0
        upcoming = b.variable(start)
        with b.repeat():
            first = b.get(upcoming)
            b.break_if(first >= stop)
            steps = minimum((stop - first).cast(DType.U64), _POLL_CYCLES // cycles).cast(INDEX)
            b.emit(s.For(counter, first, b.place(first + steps), 1, step.body))
            b.set(upcoming, first + steps)
            self._poll_when_due(steps * cycles)
        return 0

    def _advance(self, advance: Advance) -> None:
        b, dtype = self.b, advance.dtype
        counter = b.load(advance.upcoming.buffer, dtype, 0)
        goes_on = counter < b.load(advance.stop.buffer, dtype, 0)
        b.store(advance.flag.buffer, 0, goes_on.cast(DType.U8))
        b.store(advance.counter.buffer, 0, counter)
        b.store(advance.upcoming.buffer, 0, counter + goes_on.cast(dtype))

    def _poll_when_due(self, cycles: Expr) -> None:
        if self._polls:
            b = self.b
            b.set(self._until_poll, b.get(self._until_poll) - cycles)
            with b.when(b.get(self._until_poll) <= 0):
                b.emit(s.Poll())
                b.set(self._until_poll, constant(_POLL_CYCLES))

    def _define(self, op: ops.WithSize, count: Buffer) -> None:
        b, symbol = self.b, op.symbol
        b.store(SIZES, symbol.number, size := b.load(count, INDEX, 0))
        misses = [(size < symbol.least) | (size > self._size(symbol.high))]
        for guard in op.guards:
            x = self._size(guard.size)
            misses.append(
                {Relation.NOT_NEGATIVE: x < 0, Relation.ZERO: x.ne(0), Relation.NOT_ZERO: x.eq(0)}[
                    guard.relation
                ]
            )
        for miss in misses:
            b.emit(s.Fail(b.place(miss), STATUS_OTHER_SIZES - STATUS_INTERRUPTED))

    def _branch(self, branch: Branch) -> float:
        # Read as unsigned, a negative index is past the end too.
        dtype = DType.sized(Kind.UNSIGNED, 8 * branch.index.nbytes)
        index = minimum(self.b.load(branch.index.buffer, dtype, 0), len(branch.branches) - 1)
        cycles = 0.0
        for number, actions in enumerate(branch.branches):
            with self.b.when(index.eq(number)):
                cycles = max(cycles, self.write(actions))
        return cycles


@functools.lru_cache(maxsize=16)
def _copier(nbytes: int, target: Target) -> s.Kernel:
    b, tasks, lanes = LoopBuilder(), 1 << (nbytes // _COPIED_PIECE).bit_length() - 1, target.lanes(DType.U8)
    source, destination = (Buffer(Space.PARAMETER, at, nbytes) for at in (0, 1))
    task, each = b.symbol(INDEX), -(-nbytes // (tasks * lanes)) * lanes
    with b.loop(task * each, minimum((task + 1) * each, nbytes), lanes) as offset:
        first = minimum(offset, nbytes - lanes) if nbytes % lanes else offset
        b.store(destination, first, b.load(source, DType.U8, first, lanes))
    return s.Kernel(task, tasks, True, False, 2, 0, b.body)


def _symbols(loop: Loop) -> int:
    """How much of the table of sizes a loop may use. A symbol's bound has only earlier symbols."""
    nodes = loop.node, *loop.node.regions[0].all_nodes()
    things = (
        thing for node in nodes for thing in (node.op, *(x.type for x in (*node.operands, *node.results)))
    )
    used = {symbol for thing in things for symbol in mentioned(thing)}
    used |= {node.op.symbol for node in nodes if isinstance(node.op, ops.WithSize)}
    return max((symbol.number + 1 for symbol in used), default=0)


def _immediate(slot: Slot) -> int | None:
    """A constant flag or count. LLVM can follow that through a branch, but not one that is loaded."""
    op = slot.constant
    if op is None or op.type.shape or op.type.dtype not in (DType.BOOL, DType.I32, DType.I64):
        return None
    return int(op.array)


def _step_cycles(cycles: float) -> int:
    return min(int(cycles) + _STEP_CYCLES, _POLL_CYCLES)


def _is_tiny(loop: Loop) -> bool:
    actions = list(every_action([*loop.condition, *loop.body]))
    is_long = any(isinstance(x, Loop) or (isinstance(x, Perform) and draws(x.node.op)) for x in actions)
    return not is_long and sum(isinstance(x, Run) for x in actions) <= _TINY_STEP


def _is_scalar_nest(loop: Loop, target: Target, runs: float) -> bool:
    """Other kernels are vectorised already, and LLVM's loop passes would only take time over them.

    For a small processor they would also make long code, and 64-bit divisions that need a library.
    """
    actions = list(every_action([loop]))
    is_small = sum(isinstance(x, Run) for x in actions) <= _MAX_INLINED
    is_scalar = is_small and target.pointer_bytes == 8 and all(map(_is_scalar, actions))
    return is_scalar and runs * _counted_steps([loop]) >= _WORTH_LOOP_PASSES


def _own_steps(loop: Loop) -> float:
    """A While counts only if it has checks, which LLVM's passes can join with the clamps that follow them."""
    if isinstance(op := loop.node.op, ops.For):
        return op.most_steps or math.inf
    return math.inf if any(isinstance(x, Perform) for x in every_action(loop.body)) else 1


def _counted_steps(actions: Sequence[Action]) -> float:
    """The most times that counted loops among the actions may run their innermost body."""
    steps = 1.0
    for action in actions:
        if isinstance(action, Loop):
            steps = max(steps, _own_steps(action) * _counted_steps(action.body))
        elif isinstance(action, Branch):
            steps = max(steps, *map(_counted_steps, action.branches))
    return steps


def _is_scalar(action: Action) -> bool:
    match action:
        case Run(fusion):
            return all(var.extent == 1 for stage in fusion.stages for var in stage.nest.variables)
        case Move(source):
            return surely_le(source.nbytes, PRIVATE_BYTES)
        case Perform(node):
            return isinstance(node.op, ops.Assert) or (draws(node.op) and not node.results[-1].rank)
    return True


def _bundled(actions: Sequence[Action]) -> Iterator[Action | list[Run]]:
    """The actions in order, with each stretch of runs that is worth sharing out as one list.

    Those are independent kernels that are each too small for threads. They share one launch, a task apiece.
    """
    stretch: list[Run] = []
    for action in actions:
        small = isinstance(action, Run) and not (
            action.fusion.parallel or action.fusion.at_home or action.fusion.is_sized
        )
        if isinstance(action, Run) and small and len(stretch) < _MAX_BUNDLED and _joins(action, stretch):
            stretch.append(action)
            continue
        yield from _settled(stretch)
        stretch = [action] if isinstance(action, Run) and small else []
        if not stretch:
            yield action
    yield from _settled(stretch)


def _settled(stretch: list[Run]) -> Sequence[Run | list[Run]]:
    cycles = [run.fusion.cycles for run in stretch]
    return [stretch] if cycles and min(sum(cycles) / 2, sum(cycles) - max(cycles)) > 2 * HAND_OFF else stretch


def _joins(run: Run, stretch: Sequence[Run]) -> bool:
    return not any(_writes_into(run, other) or _writes_into(other, run) for other in stretch)


def _writes_into(writer: Run, other: Run) -> bool:
    written = [writer.slots[value].buffer for value in writer.fusion.results]
    return any(buffer.overlaps(slot.buffer) for slot in other.slots.values() for buffer in written)


def _bundle(launches: Sequence[s.Launch]) -> s.Launch:
    b = LoopBuilder()
    task = b.symbol(INDEX)
    buffers = tuple(dict.fromkeys(buffer for launch in launches for buffer in launch.buffers))
    parameter = {buffer: Buffer(Space.PARAMETER, at, buffer.nbytes) for at, buffer in enumerate(buffers)}
    for number, launch in enumerate(launches):
        with b.when(task.eq(number)):
            b.emit(s.Launch(launch.kernel, tuple(parameter[buffer] for buffer in launch.buffers)))
    local_bytes = max(launch.kernel.local_bytes for launch in launches)
    polls = any(launch.kernel.polls for launch in launches)
    kernel = s.Kernel(task, len(launches), True, False, len(buffers), local_bytes, b.body, polls)
    return s.Launch(kernel, buffers)
