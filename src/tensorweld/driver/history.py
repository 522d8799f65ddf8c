"""Decides which dimensions become symbols: those that have been seen to change."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tensorweld.ir.sizes import MOST
from tensorweld.ir.types import Shape
from tensorweld.runtime.sizing import Dimension

Ranges: TypeAlias = Mapping[Dimension, tuple[int, int]]  # Both ends are included.


class ShapeHistory:
    """What the calls that found no code have had in common. Their arguments all have the same ranks."""

    def __init__(self) -> None:
        self.largest: dict[Dimension, int] = {}
        self.refused: dict[Dimension, str] = {}  # Why the back end could not take each as a symbol.
        self._changing: set[Dimension] = set()
        self._groups: dict[Dimension, int] = {}  # Two have the same number if they have always been equal.

    def note(self, shapes: Sequence[Shape]) -> None:
        numbers: dict[tuple[int, int], int] = {}
        for at, shape in enumerate(shapes):
            for axis, size in enumerate(shape):
                if size != (largest := self.largest.get(place := (at, axis), size)):
                    self._changing.add(place)
                self.largest[place] = max(size, largest)
                self._groups[place] = numbers.setdefault((self._groups.get(place, 0), size), len(numbers))

    def groups(self, ranges: Ranges | None) -> list[tuple[list[Dimension], tuple[int, int]]]:
        """The dimensions that share each symbol, and its range. `ranges` overrule what has been seen."""
        if ranges is not None:
            return [([place], (low, min(high, MOST))) for place, (low, high) in ranges.items()]
        found: dict[int, list[Dimension]] = {}
        for place in sorted(self._changing):
            found.setdefault(self._groups[place], []).append(place)
        return [(places, (0, MOST)) for places in found.values()]
