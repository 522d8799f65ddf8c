"""One program with all that is needed to run it."""

from dataclasses import dataclass, field, replace

import numpy as np
from fuzz.schedule import Schedule

from tensorweld.ir.graph import Graph, substituted
from tensorweld.ir.sizes import Symbol
from tensorweld.ir.types import Array
from tensorweld.target import Target


@dataclass(frozen=True, repr=False)
class Case:
    graph: Graph
    inputs: tuple[Array, ...]
    target: Target
    guard_start: bool  # Buffers begin right after a guard page, instead of ending right before one.
    schedule: Schedule = field(default_factory=Schedule)
    # The rest are for a graph with symbolic sizes.
    symbols: tuple[Symbol, ...] = ()
    calls: tuple[tuple[int, ...], ...] = ()  # For each, a value for each symbol.
    seed: str = ""
    edits: tuple[int, ...] = ()  # Which of the shrinker's offers were taken since it was drawn.

    @property
    def sizes(self):
        """Those of the first call."""
        pairs = zip(self.symbols, self.calls[0] if self.calls else (), strict=True)
        return {symbol: size for symbol, size in pairs if not symbol.is_computed}

    def each_call(self):
        """A case for each call, with the inputs cropped or repeated to fit."""
        for call in self.calls:
            case = replace(self, calls=(call,))
            shapes = (substituted(x.shape, case.sizes) for x in self.graph.parameters)
            yield replace(case, inputs=tuple(map(np.resize, self.inputs, shapes)))
