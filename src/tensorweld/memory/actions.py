"""A plan with its memory decided: every value has a slot, and every copy is spelt out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorweld.ir.graph import Node, Value
from tensorweld.memory.buffer import Buffer
from tensorweld.plan.steps import Fusion


class Slot:
    """Memory that is in use from tick `first` to tick `last`, and holds one value after another."""

    __slots__ = ("_merged", "first", "last", "nbytes", "place")

    def __init__(self, nbytes: int, first: int, place: Buffer | None = None) -> None:
        self.nbytes = nbytes
        self.first = self.last = first
        self.place = place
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
class Post:
    """An Exchange."""

    node: Node
    sent: Slot
    peers: Slot
    token: Slot
    received: Slot


Action: TypeAlias = Run | Move | Loop | Branch | Post


def every_action(actions: Sequence[Action]) -> Iterator[Action]:
    """Those inside loops and branches too."""
    for action in actions:
        yield action
        if isinstance(action, Loop):
            yield from every_action(action.condition + action.body)
        for branch in action.branches if isinstance(action, Branch) else ():
            yield from every_action(branch)
