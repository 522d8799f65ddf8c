"""The sums of a product that one thread keeps, and how a pair of panels adds to them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from tensorweld.ir.types import DType
from tensorweld.kernels.formula import multiply_add
from tensorweld.kernels.gpu.frame import GridFrame
from tensorweld.kernels.gpu.panels import Panel
from tensorweld.kernels.gpu.walk import Step
from tensorweld.kernels.loops.expr import Expr, constant
from tensorweld.kernels.loops.statements import TileProduct, Variable
from tensorweld.plan.gpu.products import TILE_COLUMNS, TILE_ROWS, TILE_WORDS, Blocking
from tensorweld.plan.index import Index, Var
from tensorweld.target.gpu import VECTOR_BYTES

Run: TypeAlias = tuple[Index, Index, Sequence[Variable]]  # A row, a first column, and neighbouring sums.


class ThreadSums:
    """A thread's rows and columns come in vectors, and neighbouring threads take neighbouring ones."""

    def __init__(self, frame: GridFrame, cut: Blocking) -> None:
        self._frame, self._cut = frame, cut
        across = cut.columns // cut.unit_columns
        self._rows = self._vectors(frame.own // across, cut.rows, cut.unit_rows)
        self._columns = self._vectors(frame.own % across, cut.columns, cut.unit_columns)
        zero = constant(0, cut.dtype)
        self._sums = [[frame.b.variable(zero) for _ in range(cut.unit_columns)] for _ in range(cut.unit_rows)]

    def _vectors(self, place: Index, side: int, own: int) -> list[tuple[Index, int]]:
        width = min(own, VECTOR_BYTES // self._cut.dtype.itemsize)
        return [(place * width + k * (side // own), width) for k in range(0, own, width)]

    def add(self, left: Panel, right: Panel) -> None:
        frame, b = self._frame, self._frame.b
        for depth in frame.count(self._cut.depth):
            xs, ys = self._read(left, self._rows, depth), self._read(right, self._columns, depth)
            for x, sums in zip(xs, self._sums, strict=True):
                for y, total in zip(ys, sums, strict=True):
                    b.set(total, multiply_add(x, y, b.get(total), self._cut.dtype, frame.target))

    def _read(self, panel: Panel, vectors: Sequence[tuple[Index, int]], depth: Index) -> list[Expr]:
        frame, now, elements = self._frame, self._frame.b.epoch(), []
        for first, width in vectors:
            step = Step(lane=Var(0, width - 1))
            address = panel.address(first + Index.of(step.lane), depth)
            elements += [frame.read(panel.buffer, self._cut.dtype, address, p, now) for p in step.points]
        return elements

    def runs(self) -> Iterator[Run]:
        rows = [first + k for first, width in self._rows for k in range(width)]
        for row, sums in zip(rows, self._sums, strict=True):
            for k, (column, width) in enumerate(self._columns):
                yield row, column, sums[k * width : (k + 1) * width]


class WarpSums:
    """On the tensor cores. PTX gives each group of four threads a row, and each of the four its words."""

    def __init__(self, frame: GridFrame, cut: Blocking) -> None:
        self._frame, self._cut = frame, cut
        warp, across = frame.own // frame.gpu.warp, cut.columns // cut.unit_columns
        self._group, self._member = frame.own % frame.gpu.warp // 4, frame.own % 4
        self._rows = [warp // across * cut.unit_rows + k for k in range(0, cut.unit_rows, TILE_ROWS)]
        self._columns = [
            warp % across * cut.unit_columns + k for k in range(0, cut.unit_columns, TILE_COLUMNS)
        ]
        self._sums = [self._zeros() for _ in range(len(self._rows) * len(self._columns))]

    def _zeros(self) -> tuple[Variable, ...]:
        zero = constant(0, DType.F32 if self._cut.dtype.is_float else DType.I32)
        return tuple(self._frame.b.variable(zero) for _ in range(4))

    def add(self, left: Panel, right: Panel) -> None:
        b, dtype = self._frame.b, self._cut.dtype
        for turn in self._frame.count(self._cut.depth * dtype.itemsize // 4 // TILE_WORDS):
            xs = [self._fragment(left, (row, row + 8), turn) for row in self._rows]
            ys = [self._fragment(right, (column,), turn) for column in self._columns]
            for (x, y), sums in zip(itertools.product(xs, ys), self._sums, strict=True):
                b.emit(TileProduct(dtype, sums, x, y))

    def _fragment(self, panel: Panel, starts: Sequence[Index], turn: Index) -> tuple[Expr, ...]:
        frame, in_word = self._frame, 4 // self._cut.dtype.itemsize
        words = [turn * TILE_WORDS + self._member + half for half in (0, TILE_WORDS // 2)]
        places = [panel.address(start + self._group, word * in_word) for word in words for start in starts]
        return tuple(frame.b.load(panel.buffer, DType.U32, frame.scalar(x // in_word)) for x in places)

    def runs(self) -> Iterator[Run]:
        for (row, column), sums in zip(itertools.product(self._rows, self._columns), self._sums, strict=True):
            yield row + self._group, column + self._member * 2, sums[:2]
            yield row + self._group + 8, column + self._member * 2, sums[2:]
