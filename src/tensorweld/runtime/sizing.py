"""How a call finds the values of a program's symbols, and whether the code is for those values."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from tensorweld.ir.graph import Types
from tensorweld.ir.sizes import (
    MOST,
    Relation,
    Role,
    Symbol,
    before_call,
    larger,
    quotient,
    structure,
    symbols_in,
)
from tensorweld.ir.types import Shape, TensorType
from tensorweld.runtime.os.machine import memory_bytes

if TYPE_CHECKING:
    from tensorweld.ir.guards import Guard

Dimension: TypeAlias = tuple[int, int]  # An argument's position, and one of its axes.
Values: TypeAlias = Mapping[Symbol, int]


@dataclass(frozen=True, slots=True)
class Needs:
    """Formulas for a call of code with symbolic sizes. They have no symbol that the program itself sets."""

    arena_bytes: int
    local_bytes: int  # For each thread. The call's scratch is the arena and then all of these.
    largest: tuple[int, ...]  # Element counts. The code is right only if none is above `sizes.MOST`.
    cycles: int | None  # An estimate. None if the program has a loop.

    @property
    def work(self) -> int:
        """The cycles, or a formula that grows as they do."""
        return sum(self.largest) if self.cycles is None else self.cycles

    def scratch_bytes(self, threads: int) -> int:
        return self.arena_bytes + threads * self.local_bytes

    def as_json(self) -> list[object]:
        cycles = None if self.cycles is None else structure(self.cycles)
        return [cycles, *map(structure, (self.arena_bytes, self.local_bytes, *self.largest))]


class Replanner(Protocol):
    interval: int  # The work between samples.
    calls: list[Callable[..., object]]  # Code that is planned for other sizes. A call tries it first.
    made: list[Any]  # The driver's record of each.

    def sample(self, values: Values, work: int, planned_work: int) -> None:
        """Is shown a call that is about to run."""


class Condition(NamedTuple):
    size: int
    relation: Relation = Relation.NOT_NEGATIVE


@dataclass(frozen=True, slots=True)
class Binding:
    """What the call path must know of a closed graph's symbols. The machine code does not depend on it."""

    symbols: tuple[Symbol, ...]  # By number.
    places: Mapping[Symbol, Dimension]  # Where each is read from the arguments.
    guards: Sequence["Guard"]
    rooms: dict[Symbol, int]  # The values of the ROOM symbols, which calls raise.
    may_stop: bool = False  # Whether the data may give a size that the code is not for.
    least_work: int = 0  # Smaller calls are left to other code.
    excluded: Sequence[Values] = ()  # So are calls of just these sizes.
    replanner: Replanner | None = None
    missed: Callable[[Values], None] = lambda values: None  # Told the sizes at which the data failed a guard.

    def values(self, shapes: Sequence[Shape]) -> dict[Symbol, int]:
        """Those that are known before a call."""
        return {x: shapes[at][axis] for x, (at, axis) in self.places.items()} | self.rooms

    def needs_from_json(self, record: list[Any]) -> Needs:
        def size(terms: list[Any]) -> int:
            return sum(scale * math.prod(map(atom, atoms)) for atoms, scale in terms)

        def atom(key: list[Any]) -> int:
            if not key[0]:
                return self.symbols[int(key[1])].size
            return quotient(size(key[1]), size(key[2])) if key[2] else larger(size(key[1]), 0)

        arena_bytes, local_bytes, *largest = map(size, record[1:])
        return Needs(arena_bytes, local_bytes, tuple(largest), None if record[0] is None else size(record[0]))

    def requirements(self) -> Iterator[Condition]:
        """What the symbols must meet, besides giving the arguments' shapes."""
        for x in (*self.places, *self.rooms):
            yield from (Condition(x.size - x.least), Condition(x.high - x.size))
        yield from (Condition(guard.size, guard.relation) for guard in self.guards)

    def conditions(self, outputs: Types, needs: Needs, threads: int) -> Iterator[Condition]:
        """Those, and that the call is neither too large nor too small."""
        yield from self.requirements()
        yield from (Condition(MOST - count) for count in needs.largest)
        yield Condition(memory_bytes() - call_bytes(outputs, needs, threads))
        yield Condition(needs.work - self.least_work if self.least_work else 0)
        for values in self.excluded:
            yield Condition(sum(abs(x.size - value) for x, value in values.items()) - 1)

    def grow(self, values: Values) -> bool:
        """Takes the table of a call that stopped at a size from the data. Says whether to run it again."""
        for x in (x for x in self.symbols if x.role is Role.DATA):
            rooms = [room for room in self.rooms if room in symbols_in(x.high)]
            if rooms and values[rooms[0]] < values[x] <= x.most:
                self.rooms[rooms[0]] = min(max(self.rooms[rooms[0]], 2 * values[x]), rooms[0].most)
                return self.rooms[rooms[0]] > values[rooms[0]]
        self.missed(values)
        return False


def reserved_bytes(type: TensorType) -> int:
    """For a result whose size the data may decide."""
    return larger(before_call(type.nbytes), 0) if is_late(type) else type.nbytes


def is_late(type: TensorType) -> bool:
    """Whether its shape is known only after the call."""
    return any(x.is_computed for size in type.shape for x in symbols_in(size))


def call_bytes(outputs: Types, needs: Needs, threads: int) -> int:
    return needs.scratch_bytes(threads) + sum(map(reserved_bytes, outputs))
