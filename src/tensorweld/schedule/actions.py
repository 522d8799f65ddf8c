"""A plan with its memory decided: every value has a slot, and every copy is spelt out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Value
from tensorweld.ir.sizes import estimate
from tensorweld.ir.types import DType
from tensorweld.schedule.buffer import Buffer
from tensorweld.schedule.plan import Fusion

_WORTH_SAVING = 4096  # Bytes.


class Slot:
    """Memory that is in use from tick `first` to tick `last`, and holds one value after another."""

    __slots__ = ("_merged", "constant", "first", "last", "nbytes", "place")

    def __init__(self, nbytes: int, first: int, place: Buffer | None = None) -> None:
        self.nbytes = nbytes
        self.first = self.last = first
        self.place = place
        self.constant: ops.Constant | None = None  # What it holds, if it is a weight's.
        self._merged: Slot | None = None

    @property
    def root(self) -> "Slot":
        slot = self
        while slot._merged:
            slot = slot._merged
        return slot

    @property
    def buffer(self) -> Buffer:
        place = self.root.place
        assert place is not None
        return place

    def merge_into(self, other: "Slot") -> None:
        self._merged = other
        other.last = max(other.last, self.last)


@dataclass(frozen=True, slots=True)
class Run:
    """An update's results share the slots of their targets."""

    fusion: Fusion
    slots: Mapping[Value, Slot]


@dataclass(frozen=True, slots=True)
class Move:
    source: Slot
    destination: Slot


@dataclass(frozen=True, slots=True)
class Advance:
    """The whole condition of a For: `counter = upcoming; flag = counter < stop; upcoming += flag`."""

    upcoming: Slot
    stop: Slot
    counter: Slot
    flag: Slot
    dtype: DType


@dataclass(frozen=True, slots=True)
class Loop:
    node: Node
    condition: list["Action"]
    flag: Slot
    body: list["Action"]
    carries: Sequence[Slot]  # All else that it writes is dead at its end.


@dataclass(frozen=True, slots=True)
class Branch:
    """The index is an i32, or a boolean."""

    node: Node
    index: Slot
    branches: list[list["Action"]]


@dataclass(frozen=True, slots=True)
class Perform:
    """A Procedural, or an effect. The token is 0 in any program that gets this far, so it stays as it is."""

    node: Node
    operands: Sequence[Slot]  # These and the results leave out the token.
    results: Sequence[Slot]


Action: TypeAlias = Run | Move | Advance | Loop | Branch | Perform


def every_action(actions: Sequence[Action]) -> Iterator[Action]:
    """Those inside loops and branches too."""
    for action in actions:
        yield action
        if isinstance(action, Loop):
            yield from every_action(action.condition + action.body)
        for branch in action.branches if isinstance(action, Branch) else ():
            yield from every_action(branch)


def alternated(loop: Loop, began: int, ends: int) -> Loop:
    """Saves the copy at the end of a loop's step, for a carry that cannot be updated in place.

        while c(x) { y = f(x); x <- y }    ->    while c(x) { y = f(x); if c(y) { x = f(y) } else { x <- y } }

    The second half is the same actions with the two slots exchanged, so it runs the same kernels.

    The loop lasts from tick `began` to tick `ends`, and each exchanged slot must last as long.
    """
    if any(isinstance(action, Loop) for action in every_action(loop.condition + loop.body)):
        return loop  # Each level of nesting would double the code.
    partner: dict[Slot, Slot] = {}
    saved: list[Action] = []
    for move in reversed(loop.body):
        if not isinstance(move, Move):
            break
        source, carry = move.source.root, move.destination.root
        made_here = source.first > began and source.place is None and source not in partner
        if made_here and estimate(source.nbytes) >= _WORTH_SAVING and carry in loop.carries:
            partner |= {source: carry, carry: source}
            saved.append(move)
            source.first, source.last = began, ends
    if not saved:
        return loop
    body = [action for action in loop.body if not any(action is move for move in saved)]
    second = [
        *_exchanged(loop.condition, partner),
        Branch(loop.node, loop.flag, [saved, _exchanged(body, partner)]),
    ]
    return replace(loop, body=body + second)


def halves(loop: Loop) -> tuple[list[Action], list[Action], list[Action]] | None:
    """Of an alternated loop: its first step, its second, and the copies that end an odd number of steps."""
    last = loop.body[-1] if loop.body else None
    if not isinstance(last, Branch) or last.node is not loop.node:
        return None
    saved, second = last.branches
    return loop.body[: -1 - len(loop.condition)], second, saved


def _exchanged(actions: Sequence[Action], partner: Mapping[Slot, Slot]) -> list[Action]:
    def other(slot: Slot) -> Slot:
        return partner.get(slot.root, slot)

    exchanged: list[Action] = []
    for action in actions:
        match action:
            case Run(fusion, slots):
                exchanged.append(Run(fusion, {value: other(slot) for value, slot in slots.items()}))
            case Move(source, destination):
                exchanged.append(Move(other(source), other(destination)))
            case Advance():
                exchanged.append(action)
            case Perform(node, operands, results):
                exchanged.append(Perform(node, list(map(other, operands)), list(map(other, results))))
            case Branch(node, index, branches):
                exchanged.append(
                    Branch(node, other(index), [_exchanged(branch, partner) for branch in branches])
                )
    return exchanged
