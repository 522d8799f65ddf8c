"""Lays a program's actions out in one row, and finds what each reads and how long buffers live."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tensorweld.explain.findings import Lifetime
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.schedule.actions import Action, Branch, Loop, Move, Run, Slot
from tensorweld.schedule.buffer import Space
from tensorweld.schedule.nest import Combine, Compute, Nest, Pattern
from tensorweld.schedule.plan import Fusion
from tensorweld.target import dot_step, host_target, instructions


@dataclass(frozen=True, slots=True)
class Entry:
    action: Run | Move
    inside: tuple[str, ...]
    sources: tuple[int, ...]
    copied: str  # What a move moves.


class Timeline:
    """`entries` match the program's launches and copies, one for one. `describe` names a value."""

    def __init__(self, actions: Sequence[Action], describe: Callable[[Value], str]) -> None:
        self.entries: list[Entry] = []
        self._holds: dict[Slot, str] = {}
        self._describe = describe
        self._writers: dict[Slot, set[int]] = {}
        self._lifetimes: dict[Slot, Lifetime] = {}
        self._loops = self._branches = 0
        self._walk(actions, ())

    @property
    def lifetimes(self) -> tuple[Lifetime, ...]:
        return tuple(self._lifetimes.values())

    def _walk(self, actions: Sequence[Action], inside: tuple[str, ...]) -> None:
        for action in actions:
            match action:
                case Run(fusion, slots):
                    updated = fusion.stages[-1].nest.results if fusion.stages[-1].nest.targets else ()
                    written = {slots[value].root: self._describe(value) for value in fusion.results}
                    self._add(action, inside, [slots[x].root for x in fusion.reads + updated], written)
                case Move(source, destination) if source.nbytes:
                    held = self._holds.get(source.root) or _outside(source)
                    self._add(action, inside, [source.root], {destination.root: held})
                case Loop():
                    self._loop(action, inside)
                case Branch():
                    self._branch(action, inside)

    def _add(
        self, action: Run | Move, inside: tuple[str, ...], read: list[Slot], written: dict[Slot, str]
    ) -> None:
        now = len(self.entries)
        sources = {writer for slot in read for writer in self._writers.get(slot, ())}
        self.entries.append(Entry(action, inside, tuple(sorted(sources)), next(iter(written.values()), "")))
        self._holds |= written
        self._writers |= {slot: {now} for slot in written}
        for slot in (*read, *written):
            if slot.buffer.space is Space.ARENA:
                born = Lifetime(slot.buffer.at, slot.nbytes, now, now, self._holds.get(slot, ""))
                self._lifetimes[slot] = replace(self._lifetimes.get(slot, born), last=now)

    def _loop(self, loop: Loop, inside: tuple[str, ...]) -> None:
        """What a loop uses from before it must last until its end."""
        start = len(self.entries)
        self._loops += 1
        self._walk([*loop.condition, *loop.body], (*inside, f"loop {self._loops}"))
        for slot, life in self._lifetimes.items():
            if life.first < start <= life.last:
                self._lifetimes[slot] = replace(life, last=len(self.entries) - 1)

    def _branch(self, branch: Branch, inside: tuple[str, ...]) -> None:
        self._branches += 1
        name, before = f"branch {self._branches}", self._writers
        after: dict[Slot, set[int]] = {}
        for number, actions in enumerate(branch.branches):
            self._writers = dict(before)
            self._walk(actions, (*inside, f"case {number} of {name}"))
            for slot, writers in self._writers.items():
                after[slot] = after.get(slot, set()) | writers
        self._writers = after


def _outside(slot: Slot) -> str:
    buffer = slot.buffer
    return f"input {buffer.at}" if buffer.space is Space.INPUT else "a constant"


# Counts the least arithmetic and memory traffic that a kernel needs. Recomputing is not counted.


def operations(fusion: Fusion) -> float:
    """In float32 operations: one on 8 bytes counts twice, and `exp` as the instructions that it takes."""
    needed: dict[Value, float] = defaultdict(float)
    cost: dict[Value, float] = {}
    for stage in fusion.stages:
        for term in stage.nest.terms:
            if isinstance(form := term.form, Compute | Combine):
                each = instructions(form.op, term.value.dtype) if isinstance(form, Compute) else None
                cost[term.value] = (each or len(form.operands) - 1) * _width(term.value)
                needed[term.value] += term.evaluations
    formulas = sum(min(count, value.type.size) * cost[value] for value, count in needed.items())
    return formulas + sum(_own_operations(stage.nest) for stage in fusion.stages)


def _width(value: Value) -> float:
    return (value.dtype.accumulator if value.dtype.is_float else value.dtype).itemsize / 4


def _points(nest: Nest) -> int:
    return math.prod(var.extent for var in nest.variables)


def _multiply_adds(nest: Nest) -> float:
    """What one step of a product counts as. For narrow integers, that follows this machine's instructions."""
    op = nest.node.op
    group = op.group if isinstance(op, ops.Matmul) else 0
    return dot_step(host_target(), group).instructions / group if group else 1


def _own_operations(nest: Nest) -> float:
    """What the nest's loops do with the elements that its formulas give."""
    points = _points(nest) * _width(nest.results[0])
    match nest.pattern:
        case Pattern.MAP | Pattern.UPDATE:
            return 0
        case Pattern.MATMUL:
            # The innermost loop only picks the column within a panel.
            return 2 * points / nest.inner[-1].extent * _multiply_adds(nest)
        case Pattern.GPU_MATMUL:
            return 2 * points
        case Pattern.SPARSE:
            assert isinstance(nest.node.op, ops.SparseMatmul)
            rows = nest.outer[nest.node.op.rows_last].extent
            return 2 * rows * nest.node.operands[1].type.size * _width(nest.results[0])
        case Pattern.SORT | Pattern.RANK:
            return points * math.log2(max(2, min(nest.inner[0].extent, max(nest.results[0].shape))))
    return points


def traffic(fusion: Fusion) -> int:
    """Bytes read from and written to memory that other kernels share, each counted once."""
    reads: dict[Value, float] = dict.fromkeys(fusion.reads, 0)
    written = 0
    for stage in fusion.stages:
        nest = stage.nest
        for term in nest.reads:
            if term.value in reads:
                reads[term.value] += term.evaluations
        for value in nest.results if stage.staged is None else ():
            written += min(value.type.size, _points(nest)) * value.dtype.itemsize
    return written + int(sum(min(count, x.type.size) * x.dtype.itemsize for x, count in reads.items()))
