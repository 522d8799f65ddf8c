"""Lets Python look at a float argument, without compiling again for each of its values.

Scalars that come from scalar arguments alone are also computed in Python, and the steps are noted. If the
function asks for one, as in `if dt > 0` or `range(int(t / dt))`, it gets it, and the trace is good for
every call that gives the same answer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    number: int
    value: Any  # In the call that is being traced.
    function: Callable[..., Any] | None  # None for an argument.
    operands: tuple[Any, ...]  # Steps and constants. For an argument, its position among the leaves.


def same(a: Any, b: Any) -> bool:
    """Tells 0.0 from -0.0 and 1 from 1.0, and finds NaN equal to itself."""
    return type(a) is type(b) and (bool(a == b and a) or repr(a) == repr(b))


class Tape:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._asked: set[Step] = set()
        self._fallible: set[Step] = set()

    @property
    def was_asked(self) -> bool:
        return bool(self._asked)

    def argument(self, position: int, value: Any) -> Step:
        return self._add(value, None, (position,))

    def apply(self, function: Callable[..., Any], operands: Sequence[Any], fallible: bool = False) -> Step:
        """A fallible step runs in every call, so that Python's own error is raised when it fails."""
        value = function(*(x.value if isinstance(x, Step) else x for x in operands))
        step = self._add(value, function, tuple(operands))
        if fallible:
            self._fallible.add(step)
        return step

    def ask(self, step: Step) -> Any:
        self._asked.add(step)
        return step.value

    def _add(self, value: Any, function: Callable[..., Any] | None, operands: tuple[Any, ...]) -> Step:
        self._steps.append(Step(len(self._steps), value, function, operands))
        return self._steps[-1]

    def conditions(self, leaf: Callable[[int], str], name: Callable[[object], str]) -> list[str]:
        """Python expressions that, in order, are all true of a call that the trace is good for."""
        needed = self._asked | self._fallible
        for step in reversed(self._steps):
            if step in needed:
                needed.update(x for x in step.operands if isinstance(x, Step))
        names: dict[Step, str] = {}
        found = []
        for step in filter(needed.__contains__, self._steps):
            if step.function is None:
                names[step] = leaf(step.operands[0])
            else:
                names[step] = f"step{step.number}"
                operands = ", ".join(names[x] if isinstance(x, Step) else name(x) for x in step.operands)
                computed = f"{names[step]} := {name(step.function)}({operands})"
                found.append(f"type({computed}) is {name(type(step.value))}")
            if step in self._asked:
                found.append(f"{name(same)}({names[step]}, {name(step.value)})")
        return found
