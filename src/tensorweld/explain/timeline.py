"""Lays a program's actions out in one row, and finds what each reads and how long buffers live."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tensorweld.explain.findings import Lifetime
from tensorweld.ir.graph import Value
from tensorweld.memory.actions import Action, Branch, Loop, Move, Run, Slot
from tensorweld.memory.buffer import Space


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
