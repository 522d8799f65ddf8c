"""Reads and writes the row that a sorting nest is at, by position."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tensorweld.kernels.formula import Formula
from tensorweld.kernels.frame import Frame, Point
from tensorweld.kernels.loops.expr import Expr, minimum
from tensorweld.plan.index import Index, Var
from tensorweld.plan.nest import Nest


@dataclass(frozen=True, slots=True)
class Row:
    """If `point` is a vector step, each lane has a row of its own. Otherwise lanes may run along this one."""

    frame: Frame
    nest: Nest
    point: Point
    axis: int

    @property
    def length(self) -> int:
        return self.nest.inner[-1].extent

    @property
    def count(self) -> int:
        return self.nest.results[0].shape[self.axis]

    def read(self, first: Expr, run: int = 1, operand: int = 0) -> Expr:
        """The elements at `run` positions from `first`, which must all be in the row."""
        point = self._at(first, run, self.length)
        return Formula(self.frame, point).value(self.nest.inputs[operand]).splat(point.lanes)

    def write(self, first: Expr, elements: Expr, result: int = 0) -> None:
        point = self._at(first, elements.lanes // self.point.lanes, self.count)
        writes, along = self.nest.writes, point.indices[self.nest.inner[-1]]
        others = Formula(self.frame, point).indices(writes[: self.axis] + writes[self.axis + 1 :])
        at = (*others[: self.axis], along, *others[self.axis :])
        self.frame.store(self.nest.results[result], at, elements, point)

    @contextmanager
    def runs(self, length: int, lanes: int) -> Iterator[tuple[Expr, int]]:
        """A loop over the start and size of runs that cover `length`. The last is moved back to fit."""
        run = min(lanes, 1 << length.bit_length() - 1)
        with self.frame.b.loop(0, length, run) as first:
            yield minimum(first, length - run) if length % run else first, run

    def _at(self, first: Expr, run: int, length: int) -> Point:
        start, var = self.frame.bind(first, 0, length - run), self.nest.inner[-1]
        if run == 1:
            return self.point.at({var: start})
        lane = Var(0, run - 1)
        return replace(self.point.at({var: start + Index.of(lane)}), lanes=run, lane=lane)
