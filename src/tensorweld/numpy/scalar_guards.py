"""The conditions on scalar arguments and sizes under which a trace is good for another call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorweld.errors import Location
from tensorweld.ir.sizes import Symbol, compute, estimate, symbols_in
from tensorweld.numpy.errors import users_line


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    number: int
    value: Any  # In the call that is being traced.
    function: Callable[..., Any] | None  # None for an argument, or for a size, which is its operand.
    operands: tuple[Any, ...]  # Steps and constants. For an argument, its position among the leaves.
    symbols: frozenset[Symbol] = frozenset()  # The arguments' sizes that it depends on.

    @property
    def name(self) -> str:
        """Of its variable, once the conditions have been tested."""
        return f"step{self.number}"


class _Text(str):
    """A Python expression."""

    def __add__(self, other: str) -> "_Text":
        return _Text(f"({self} + {other})")

    def __mul__(self, other: Any) -> "_Text":
        return _Text(f"{self} * {other}")


def same(a: Any, b: Any) -> bool:
    """Tells 0.0 from -0.0 and 1 from 1.0, and finds NaN equal to itself."""
    return type(a) is type(b) and (bool(a == b and a) or repr(a) == repr(b))


class ScalarGuards:
    """Lets Python look at a float argument, without compiling again for each of its values.

    Scalars that come from scalar arguments alone are also computed in Python, and the steps are noted. If the
    function asks for one, as in `if dt > 0` or `range(int(t / dt))`, it gets it, and the trace is good for
    every call that gives the same answer. The same goes for the sizes of array arguments.
    """

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._asked: set[Step] = set()
        self._fallible: set[Step] = set()
        # A leaf and an axis that has each of the arguments' sizes. An int has no axis.
        self.places: dict[Symbol, tuple[int, int | None]] = {}
        self.fixed: dict[Symbol, Location | None] = {}  # Where Python needed the value of each.
        self.inputs: dict[int, Step] = {}  # Those that the program is passed, by leaf.

    @property
    def was_asked(self) -> bool:
        return bool(self._asked)

    def argument(self, position: int, value: Any) -> Step:
        return self._add(value, None, (position,))

    def size(self, size: int) -> Step:
        return self._add(estimate(size), None, (size,), symbols_in(size))

    def apply(self, function: Callable[..., Any], operands: Sequence[Any], fallible: bool = False) -> Step:
        """A fallible step runs in every call, so that Python's own error is raised when it fails."""
        try:
            value = function(*(x.value if isinstance(x, Step) else x for x in operands))
        except Exception:  # The function may catch it, and go on in a way that is right only for these.
            for x in (x for x in operands if isinstance(x, Step)):
                self.ask(x)
            raise
        symbols = frozenset[Symbol]().union(*(x.symbols for x in operands if isinstance(x, Step)))
        step = self._add(value, function, tuple(operands), symbols)
        if fallible:
            self._fallible.add(step)
        return step

    def ask(self, step: Step) -> Any:
        """A number that changes with a size is good for few calls, which may as well have exact code."""
        for symbol in () if isinstance(step.value, bool | np.bool_) else step.symbols:
            self.fixed.setdefault(symbol, users_line())
        self._asked.add(step)
        return step.value

    def _add(
        self,
        value: Any,
        function: Callable[..., Any] | None,
        operands: tuple[Any, ...],
        symbols: frozenset[Symbol] = frozenset(),
    ) -> Step:
        self._steps.append(Step(len(self._steps), value, function, operands, symbols))
        return self._steps[-1]

    def conditions(self, leaf: Callable[[int], str], name: Callable[[object], str]) -> list[str]:
        """Python expressions that, in order, are all true of a call that the trace is good for."""
        needed = {*self._asked, *self._fallible, *self.inputs.values()}
        for step in reversed(self._steps):
            if step in needed:
                needed.update(x for x in step.operands if isinstance(x, Step))
        names: dict[Step, str] = {}
        found = []
        for step in filter(needed.__contains__, self._steps):
            if step.function is None:
                names[step] = self._text(step.operands[0], leaf) if step.symbols else leaf(step.operands[0])
            else:
                names[step] = step.name
                operands = ", ".join(names[x] if isinstance(x, Step) else name(x) for x in step.operands)
                computed = f"{names[step]} := {name(step.function)}({operands})"
                found.append(f"type({computed}) is {name(type(step.value))}")
            if step in self._asked:
                found.append(f"{name(same)}({names[step]}, {name(step.value)})")
        return found

    def _text(self, size: int, leaf: Callable[[int], str]) -> str:
        def spelt(symbol: Symbol) -> _Text:
            at, axis = self.places[symbol]
            return _Text(f"abs({leaf(at)})" if axis is None else f"{leaf(at)}.shape[{axis}]")

        return compute(
            size,
            _Text,
            spelt,
            lambda x, y: _Text(f"({x} // ({y}))"),
            lambda x, y: _Text(f"max({x}, {y})"),
        )
