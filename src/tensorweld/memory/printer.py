"""Prints where each buffer lives, and which buffers each action uses. Nothing parses it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from tensorweld.memory.actions import Action, Branch, Loop, Move, Post, Run, Slot
from tensorweld.memory.arena import Layout
from tensorweld.memory.buffer import Buffer, Space


def print_layout(layout: Layout) -> str:
    printer = _BufferPrinter()
    actions = list(printer.actions(layout.actions, ""))
    weights = sum(weight.type.nbytes for weight in layout.weights)
    lines = [f"arena: {layout.arena_bytes:,} bytes", f"weights: {weights:,} bytes", ""]
    lines.append("// Two slots share bytes only if their ticks do not overlap.")
    for slot, name in printer.names.items():
        ticks = f", ticks {slot.first} to {slot.last}" if slot.buffer.space is Space.ARENA else ""
        lines.append(f"{name}: {slot.nbytes:,} bytes at {buffer_name(slot.buffer)}{ticks}")
    return "\n".join([*lines, "", *actions, ""])


def buffer_name(buffer: Buffer) -> str:
    is_offset = buffer.space in (Space.ARENA, Space.LOCAL)
    return f"{buffer.space.name.lower()}{'+' if is_offset else ''}{buffer.at}"


class _BufferPrinter:
    def __init__(self) -> None:
        self.names: dict[Slot, str] = {}
        self._kernels = itertools.count()

    def _slots(self, slots: Iterable[Slot]) -> str:
        names = [self.names.setdefault(slot.root, f"s{len(self.names)}") for slot in slots]
        return ", ".join(names) or "nothing"

    def actions(self, actions: Sequence[Action], indent: str) -> Iterator[str]:
        for action in actions:
            match action:
                case Run(fusion, slots):
                    reads = self._slots(slots[value] for value in fusion.reads)
                    writes = self._slots(slots[value] for value in fusion.results)
                    yield f"{indent}kernel {next(self._kernels)}: reads {reads}; writes {writes}"
                case Move(source, destination):
                    yield f"{indent}copy {self._slots([source])} to {self._slots([destination])}"
                case Post(_, sent, _, _, received):
                    yield f"{indent}exchange {self._slots([sent])} for {self._slots([received])}"
                case Loop(_, condition, flag, body):
                    yield f"{indent}loop:"
                    yield from self.actions(condition, indent + "  ")
                    yield f"{indent}  leave unless {self._slots([flag])}"
                    yield from self.actions(body, indent + "  ")
                case Branch(_, index, branches):
                    for number, branch in enumerate(branches):
                        yield f"{indent}case {number} of {self._slots([index])}:"
                        yield from self.actions(branch, indent + "  ")
