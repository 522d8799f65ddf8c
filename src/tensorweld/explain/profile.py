"""Times each kernel inside the running program, in a second build that reads a clock around each launch.

A tiny kernel is copied into its caller, and keeps its values in registers. Reading the clock would take
longer than it does, so it is only counted. The same goes for a copy of a few bytes.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from tensorweld.backends.cpu.compiler import Generated, needs_of
from tensorweld.backends.cpu.llvm.objects import object_code
from tensorweld.backends.cpu.llvm.render import ENTRY, render
from tensorweld.codegen import statements as s
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.expr import INDEX, Expr, constant
from tensorweld.driver.compile import Specialisation
from tensorweld.ir.graph import Graph
from tensorweld.ir.sizes import Role, most
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.runtime.abi import CallSite
from tensorweld.runtime.backend import CompiledModule, load_sized
from tensorweld.runtime.call import native_function
from tensorweld.runtime.loader import load_object
from tensorweld.runtime.sizing import Binding, Values
from tensorweld.runtime.weights import resident
from tensorweld.schedule.buffer import PRIVATE_BYTES, SIZES, Buffer, Space
from tensorweld.target import host_target

_SECONDS = 0.4
_LEAST_ROUNDS = 3
_SAMPLE_SECONDS = 2e-4  # Briefer calls of the real build are timed in batches.
_EMPTY_READINGS = 64

Event: TypeAlias = s.Launch | s.Copy


@dataclass(frozen=True, slots=True)
class Timing:
    calls: int
    seconds: float | None  # For all its calls together. None if it is not timed.


@dataclass(frozen=True, slots=True)
class Profile:
    timings: list[Timing]  # For each event.
    rest_seconds: float  # In the program, but in no timed event.
    seconds: float  # A call of the real build.
    rounds: int
    sizes: Values  # Those of the symbols in this call. One that changes in a loop has its typical size.


def measure(compiled: Specialisation, generated: Generated, arrays: Sequence[Array]) -> Profile:
    """The real build and the instrumented one take turns."""
    listed, call, binding = list(events(generated.code.body)), compiled.call, compiled.options.binding
    instrumented = _load(compiled.graph, generated, len(listed), binding)
    donated = {at: np.empty_like(arrays[at]) for _, at in generated.plan.aliases}

    def fresh() -> list[Array]:
        """A call writes over its donated arguments, and what it leaves could change the next one's path."""
        for at, copy in donated.items():
            np.copyto(copy, arrays[at])
        return [donated.get(at, array) for at, array in enumerate(arrays)]

    # The first calls map memory, and wake the threads. Only the real build can raise a failed check's error.
    first = _time(call, fresh(), 1)
    symbols = zip(binding.symbols if binding else (), instrumented(*fresh())[-2].tolist(), strict=True)
    sizes = {x: x.typical if x.role is Role.LOCAL else size for x, size in symbols}
    batch = 1 if donated else max(1, int(_SAMPLE_SECONDS / first))
    tables: list[Array] = []
    ends: list[float] = []
    whole: list[float] = []
    while len(tables) < _LEAST_ROUNDS or ends[-1] - ends[0] < _SECONDS:
        tables.append(instrumented(*fresh())[-1].copy())
        ends.append(time.perf_counter())
        whole.append(_time(call, fresh(), batch))
    tick = (ends[-1] - ends[0]) / max(1, int(tables[-1][-1, 1] - tables[0][-1, 1]))
    timings, rest = _timings(listed, np.array(tables), tick)
    seconds = float(_typical(whole))
    return Profile(timings, min(rest, seconds), seconds, len(tables), sizes)


def events(block: s.Block) -> Iterator[Event]:
    """The launches and copies, in the order in which they are written."""
    for statement in block:
        match statement:
            case s.Launch() | s.Copy():
                yield statement
            case s.Repeat(body) | s.ScalarNest(body) | s.For(body=body) | s.If(body=body):
                yield from events(body)


def is_timed(event: Event) -> bool:
    return (
        not event.kernel.inline if isinstance(event, s.Launch) else most(event.source.nbytes) > PRIVATE_BYTES
    )


def _timings(listed: Sequence[Event], tables: Array, tick: float) -> tuple[list[Timing], float]:
    """Those of the events, and the seconds between them, without what reading the clock costs."""
    ticks, calls = tables[:, :-2, 0], tables[0, :-2, 1].tolist()
    reading = float(_typical(tables[:, -2, 0])) / _EMPTY_READINGS
    timings = [
        Timing(count, max(0.0, spent - count * reading) * tick if is_timed(event) else None)
        for event, spent, count in zip(listed, _typical(ticks).tolist(), calls, strict=True)
    ]
    gaps = 1 + sum(timing.calls for timing in timings if timing.seconds is not None)
    between = float(_typical(tables[:, -1, 1] - tables[:, -1, 0] - ticks.sum(axis=1)))
    return timings, max(0.0, between - gaps * reading) * tick


def _typical(samples: Array | list[float]) -> Array:
    """The lower quartile: other work on the machine only ever adds time."""
    return np.asarray(np.quantile(samples, 0.25, axis=0))


def _time(call: Callable[..., object], arrays: Sequence[Array], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call(*arrays)
    return max(time.perf_counter() - start, 1e-9) / count


def _load(
    graph: Graph, generated: Generated, count: int, binding: Binding | None
) -> Callable[..., tuple[Array, ...]]:
    """The program with two more results: the table of sizes, and one with a row for each event.

    A row has ticks and calls. Two more follow. One is for timing nothing, to learn what reading the clock
    costs. The last has the clock at both ends.
    """
    sizes, table = (
        TensorType(DType.I64, (len(binding.symbols) if binding else 0,)),
        TensorType(DType.I64, (count + 2, 2)),
    )
    results = generated.plan.graph.result_types  # A check's status is among these.
    probes = _Probes(Buffer(Space.OUTPUT, len(results) + 1, table.nbytes), table.size)
    probes.instrument(generated.code.body)
    b, inputs, outputs = probes.b, graph.parameter_types, [*results, sizes, table]
    for at in range(sizes.size):
        b.store(Buffer(Space.OUTPUT, len(results), sizes.nbytes), at, b.load(SIZES, INDEX, at))
    arena_bytes, local_bytes = generated.layout.arena_bytes, generated.code.local_bytes
    weights, calls = tuple(generated.layout.weights), generated.code.calls
    if binding is None:
        arrays = list(map(resident, weights))
        return load_probe(
            b.body,
            inputs,
            outputs,
            generated.threads,
            weights=arrays,
            arena_bytes=arena_bytes,
            local_bytes=local_bytes,
            calls=calls,
        )
    code = object_code(render(b.body, host_target(), arena_bytes, local_bytes), host_target())
    module = CompiledModule(
        (code,), ENTRY, weights, 0, generated.threads, False, calls=calls, needs=needs_of(generated)
    )
    return load_sized(replace(binding, replanner=None, least_work=0), module, inputs, outputs, (), None).call


class _Probes:
    """Copies a program's statements, with its events between readings of the clock."""

    def __init__(self, table: Buffer, size: int) -> None:
        self.b = LoopBuilder()
        self._table = table
        self._row = 0
        self._clock = s.Variable(INDEX, 1)
        with self.b.loop(0, size) as at:
            self.b.store(table, at, constant(0))

    def instrument(self, body: s.Block) -> None:
        b, copied = self.b, self._copied(body)
        with b.loop(0, _EMPTY_READINGS):
            self._record(b, [], timed=True)
        b.store(self._table, 2 * self._row + 2, self._now(b))
        for statement in copied:
            b.emit(statement)
        b.store(self._table, 2 * self._row + 3, self._now(b))

    def _copied(self, block: s.Block) -> s.Block:
        copy: s.Block = []
        for statement in block:
            match statement:
                case s.Launch() | s.Copy():
                    b = LoopBuilder()
                    self._record(b, [statement], is_timed(statement))
                    self._row += 1
                    copy += b.body
                case s.Repeat(body) | s.ScalarNest(body) | s.For(body=body):
                    copy.append(replace(statement, body=self._copied(body)))
                case s.If(condition, body):
                    copy.append(s.If(condition, self._copied(body)))
                case _:
                    copy.append(statement)
        return copy

    def _record(self, b: LoopBuilder, work: s.Block, timed: bool) -> None:
        start = self._now(b) if timed else None
        for statement in work:
            b.emit(statement)
        if start is not None:
            self._add(b, 2 * self._row, self._now(b) - start)
        self._add(b, 2 * self._row + 1, constant(1))

    def _now(self, b: LoopBuilder) -> Expr:
        b.emit(s.ReadClock(self._clock))
        return b.get(self._clock)

    def _add(self, b: LoopBuilder, at: int, amount: Expr) -> None:
        b.store(self._table, at, b.load(self._table, INDEX, at) + amount)


def load_probe(
    body: s.Block,
    inputs: Sequence[TensorType],
    outputs: Sequence[TensorType],
    threads: int,
    *,
    weights: Sequence[Array] = (),
    arena_bytes: int = 0,
    local_bytes: int = 0,
    calls: Sequence[CallSite] = (),
) -> Callable[..., tuple[Array, ...]]:
    """Loads loop IR that was written for a measurement, through the same path as a compiled program."""
    target = host_target()
    return native_function(
        load_object(object_code(render(body, target, arena_bytes, local_bytes), target)),
        ENTRY,
        inputs=inputs,
        outputs=outputs,
        weights=weights,
        scratch_bytes=arena_bytes + threads * local_bytes,
        threads=threads,
        release_gil=True,
        calls=calls,
    )
