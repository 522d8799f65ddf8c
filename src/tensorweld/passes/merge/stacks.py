"""Where each member of a group lives, and how a column of values is put together from there."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Final, TypeAlias

from tensorweld.ir import ops
from tensorweld.ir.axes import Order
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.sizes import is_symbolic
from tensorweld.ir.types import Axes, Shape
from tensorweld.passes.merge.grouping import FEWEST_MEMBERS, Column, Group, can_stack

_MOST_RUNS: Final = 3  # With more, one gather beats choosing between slices.


class Side(Enum):
    """Where the new axis goes."""

    FIRST = auto()  # Each member stays contiguous, so it is cheap to copy in and out.
    LAST = auto()  # Vector lanes run across the members, however tiny they are.

    def axis(self, member_rank: int) -> int:
        return 0 if self is Side.FIRST else member_rank

    def extend(self, entries: Shape, entry: int) -> Shape:
        """Takes one entry for each axis of a member, and adds that of the new axis."""
        return (entry, *entries) if self is Side.FIRST else (*entries, entry)

    def shift(self, axes: Axes) -> Axes:
        """Where these axes of a member are in the stack."""
        return tuple(axis + 1 for axis in axes) if self is Side.FIRST else axes

    def order(self, member_rank: int) -> Order:
        return (None, *range(member_rank)) if self is Side.FIRST else (*range(member_rank), None)


@dataclass(frozen=True, slots=True, eq=False)
class Stack:
    """Values that become one tensor: a result of each member of a group, or sibling loop carries."""

    members: Column


@dataclass(frozen=True, slots=True)
class Blocks:
    """A tensor that the program itself cuts into `count` equal blocks along its first axis."""

    whole: Value
    count: int


Source: TypeAlias = Stack | Blocks | Value  # A value on its own is a source of one member.
Places: TypeAlias = Mapping[Value, tuple[Stack, int]]


@dataclass(frozen=True, slots=True)
class Carry:
    """The loop's carries at `slots` become one. `following` is what the body returns for them."""

    slots: tuple[int, ...]
    stack: Stack
    following: Column


@dataclass(slots=True)
class MemberRun:
    """Evenly spaced members of one source. With a step of 0, one member is repeated."""

    source: Source
    start: int
    step: int = 1
    count: int = 1

    @property
    def indices(self) -> list[int]:
        return [self.start + k * self.step for k in range(self.count)]


def length(source: Source) -> int:
    if isinstance(source, Stack):
        return len(source.members)
    return source.count if isinstance(source, Blocks) else 1


def result_stacks(group: Group) -> list[Stack]:
    return [Stack(members) for members in zip(*(node.results for node in group), strict=True)]


def places_in(stacks: Iterable[Stack]) -> Places:
    return {x: (stack, index) for stack in stacks for index, x in enumerate(stack.members)}


def sibling_carries(body: Graph, slots: Iterable[int], places: Places) -> list[Carry]:
    """Carries are siblings if their next values come from one stack, and they take its order."""
    by_stack = defaultdict(list)
    for slot in slots:
        if place := places.get(body.results[slot]):
            by_stack[place[0]].append((place[1], slot))
    carries = []
    for siblings in by_stack.values():
        if len(siblings) >= FEWEST_MEMBERS:
            ordered = tuple(slot for _, slot in sorted(siblings))
            stack = Stack(tuple(body.parameters[slot] for slot in ordered))
            carries.append(Carry(ordered, stack, tuple(body.results[slot] for slot in ordered)))
    return carries


def runs_of(column: Column, places: Places) -> list[MemberRun]:
    runs: list[MemberRun] = []
    for x in column:
        source, index = places.get(x) or _row(x) or (x, 0)
        last = runs[-1] if runs and runs[-1].source == source else None
        if last and last.count == 1:
            last.step = index - last.start
        if last and index == last.start + last.count * last.step:
            last.count += 1
        else:
            runs.append(MemberRun(source, index))
    return runs


def needs_gather(runs: Sequence[MemberRun]) -> bool:
    """Whole sources, one after another, are a plain concatenation however many they are."""
    return len(runs) > _MOST_RUNS and any(run.step != 1 or run.count != length(run.source) for run in runs)


def _row(x: Value) -> tuple[Blocks, int] | None:
    op = x.op
    if not isinstance(op, ops.Slice) or not x.rank or op.strides[0] != 1 or is_symbolic(op.starts):
        return None
    (whole,), height = x.operands, x.shape[0]
    if whole.shape[1:] != x.shape[1:] or whole.shape[0] % height or op.starts[0] % height:
        return None
    return (Blocks(whole, whole.shape[0] // height), op.starts[0] // height) if can_stack(whole) else None
