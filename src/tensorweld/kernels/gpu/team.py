"""Threads that share one reduction or scan."""

from collections.abc import Iterator, Sequence

from tensorweld.ir.types import DType
from tensorweld.kernels.elements import from_memory, memory_dtype, to_memory
from tensorweld.kernels.gpu.frame import GridFrame
from tensorweld.kernels.loops.expr import Expr, constant
from tensorweld.kernels.loops.statements import Exchange, Variable
from tensorweld.plan.index import Index
from tensorweld.plan.nest import Nest


class Team:
    """Along a row its members are neighbours. Down columns, neighbours are in neighbouring teams."""

    def __init__(self, frame: GridFrame, nest: Nest) -> None:
        self._frame = frame
        self._dtype = nest.results[0].dtype
        self.size = nest.team
        self.along_rows = bool(nest.vector) and nest.vector[0] in nest.inner
        self._teams = frame.threads // self.size
        self._spacing = 1 if self.along_rows else self._teams
        self.member = frame.own // self._spacing % self.size
        self._seat = frame.own // self.size if self.along_rows else frame.own % self._teams

    def rounds(self, count: int) -> Iterator[tuple[Index, Expr | None]]:
        return self._frame.rounds(count, self._seat, self._teams)

    def butterfly(self, variables: Sequence[Variable]) -> Iterator[tuple[list[Expr], Expr]]:
        """Pairs members ever further apart. Gives the partner's values, and whether it is the earlier one.

        If each member combines those into its own every time, all end with the team's total.
        """
        frame, b = self._frame, self._frame.b
        distances = [self._spacing << k for k in range(self.size.bit_length() - 1)]
        far = [distance for distance in distances if distance >= frame.gpu.warp]
        for distance in distances[: len(distances) - len(far)]:
            theirs = [Variable(variable.dtype, 1) for variable in variables]
            for received, variable in zip(theirs, variables, strict=True):
                b.emit(Exchange(received, b.get(variable), distance))
            yield [b.get(x) for x in theirs], (frame.thread & distance).ne(0)
        for level in frame.count(len(far)):
            apart = constant(far[0], DType.I32) << frame.scalar(level)
            yield self._through_memory(variables, apart), (frame.thread & apart).ne(0)

    def _through_memory(self, variables: Sequence[Variable], distance: Expr) -> list[Expr]:
        frame, b, dtype = self._frame, self._frame.b, self._dtype
        buffer = frame.scratch(0, len(variables) * frame.threads * dtype.itemsize)
        for k, variable in enumerate(variables):
            b.store(buffer, frame.thread + k * frame.threads, to_memory(b.get(variable), dtype))
        frame.barrier()
        places = [(frame.thread ^ distance) + k * frame.threads for k in range(len(variables))]
        theirs = [b.load(buffer, memory_dtype(dtype), place) for place in places]
        frame.barrier()
        return [from_memory(x, dtype) for x in theirs]
