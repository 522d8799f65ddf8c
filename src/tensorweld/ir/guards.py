"""Makes the symbols of one import, and records what the import assumes about them.

    with Guards() as guards:
        n = guards.symbol("n", 40)
        n > 8          # True, with the guard n - 9 >= 0

`passes/sizes.py` then closes the graph, which turns these guards into ranges and substitutions.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Final, Self

from tensorweld.ir import sizes
from tensorweld.ir.sizes import MOST, Relation, Role, Size, Symbol, UndecidedError, estimate, symbols_in

_GUESS: Final = 64  # For a size that the data decides, when there is no data.
_LEAST_ROOM: Final = 1024
_current = ContextVar["Guards | None"]("guards", default=None)


@dataclass(frozen=True, slots=True)
class Guard:
    size: int
    relation: Relation
    asker: str = field(default="", compare=False)  # The function that needed it, as `module.name`.

    def __str__(self) -> str:
        return f"{self.size} {self.relation.value} 0"


class Guards:
    """Inside its `with` block, a front end may also define sizes that the data decides.

    Args:
        observe: Gives a scalar's value in the call at hand, from the builder that holds all it depends on.
    """

    def __init__(self, observe: Callable[[Any, Any], int] | None = None) -> None:
        self.symbols: list[Symbol] = []
        self.observe = observe
        self._guards: dict[tuple[int, Relation], Guard] = {}

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)
        self.observe = None  # It holds the call's arguments.

    @staticmethod
    def current() -> "Guards | None":
        return _current.get()

    @staticmethod
    @contextmanager
    def suspended() -> Iterator[None]:
        """Meanwhile the data may decide no size. Open symbols still record their guards."""
        token = _current.set(None)
        try:
            yield
        finally:
            _current.reset(token)

    @property
    def recorded(self) -> list[Guard]:
        return list(self._guards.values())

    def symbol(
        self, name: str, example: int, low: int = 0, high: int = MOST, role: Role = Role.ARGUMENT
    ) -> int:
        self.symbols.append(Symbol(len(self.symbols), name, role, low, high, example, self))
        return self.symbols[-1].size

    def computed(self, b: object, count: object, low: int, high: int | None, is_local: bool) -> int:
        """The symbol for `Builder.define_size`."""
        name = f"size{len(self.symbols)}"
        if is_local:
            assert high is not None
            return self.symbol(name, max(low, (estimate(high) + 1) // 2), low, high, Role.LOCAL)
        if self.observe:
            example = self.observe(b, count)
        else:
            example = max(low, _GUESS if high is None else min(_GUESS, estimate(high)))
        if high is None:
            high = self.symbol(f"room_for_{name}", max(_LEAST_ROOM, example), role=Role.ROOM)
        return self.symbol(name, example, low, high, Role.DATA)

    def narrow(self) -> None:
        """Starts each range at the bound that guards have given it, so that later formulas are simpler."""
        for guard in self.recorded:
            for x in symbols_in(guard.size) if guard.relation is Relation.NOT_NEGATIVE else ():
                if not isinstance(low := x.size - guard.size, Size):
                    x.least = max(x.least, low)
        sizes.forget_proofs()

    def implies(self, size: int) -> bool:
        """Whether the ranges, with at most one guard, show that it is not negative."""
        known = [0, *(x.size for x in self._guards.values() if x.relation is Relation.NOT_NEGATIVE)]
        return any(sizes.surely_le(fact, x) for x in (size, _in_any_step(size)) for fact in known)

    def assume(self, size: int) -> bool:
        """Whether it is not negative in the call at hand, in any step of a loop. Only a yes is guarded."""
        if sizes.least(size) >= 0 or sizes.least(size := _in_any_step(size)) >= 0:
            return True
        if holds := estimate(size) >= 0:
            self._record(size, Relation.NOT_NEGATIVE)
        return holds

    def decide(self, size: Size, relation: Relation) -> bool:
        if _locals(size):
            if self.assume(size if relation is Relation.NOT_NEGATIVE else size - 1):
                return relation.holds(1)
            if self.assume(-size - 1):
                return relation.holds(-1)
        holds = relation.holds(self._example(size))
        if holds:
            self._record(size, relation)
        elif relation is Relation.NOT_NEGATIVE:
            self._record(-size - 1, relation)
        else:
            self._record(size, Relation.NOT_ZERO)
        return holds

    def fix(self, size: Size) -> int:
        self._record(size - (example := self._example(size)), Relation.ZERO)
        return example

    def _example(self, size: Size) -> int:
        if _locals(size):
            raise UndecidedError(size)
        return estimate(size)

    def _record(self, size: int, relation: Relation) -> None:
        if (size, relation) not in self._guards:
            self._guards[size, relation] = Guard(size, relation, _asker())


def _locals(size: int) -> list[Symbol]:
    return [symbol for symbol in symbols_in(size) if symbol.role is Role.LOCAL]


def _in_any_step(size: int) -> int:
    """A lower bound that has no local symbol."""
    while symbol := max(_locals(size), key=lambda x: x.number, default=None):
        factor, rest = sizes.split(size, symbol.size)
        is_linear = symbol not in symbols_in(factor) | symbols_in(rest)
        if not is_linear or sizes.least(factor) < 0 < sizes.most(factor):
            return sizes.before_call(size, is_upper=False)
        size = factor * (symbol.least if sizes.least(factor) >= 0 else symbol.high) + rest
    return size


def _asker() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in (__name__, Size.__module__):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}" if frame else ""
