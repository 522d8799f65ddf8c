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
from tensorweld.kernels.loops.statements import TileLoad, TileProduct, Variable
from tensorweld.plan.gpu.products import FRAGMENT_BYTES, FRAGMENT_SIDE, Blocking
from tensorweld.plan.index import Index, Var, unflatten
from tensorweld.target.gpu import VECTOR_BYTES

Run: TypeAlias = tuple[Index, Index, Sequence[Expr]]  # A row, a first column, and neighbouring sums.
_SIDE_BY_SIDE = 8  # Threads. A warp then reads 4 by 8 vectors, which shared memory gives at once.
_UNROLLED = 16  # Steps of the depth.


class ThreadSums:
    """A thread's rows and columns come in vectors, and neighbouring threads take neighbouring ones."""

    def __init__(self, frame: GridFrame, cut: Blocking) -> None:
        self._frame, self._cut = frame, cut
        down, across = cut.rows // cut.unit_rows, cut.columns // cut.unit_columns
        near = min(across, _SIDE_BY_SIDE)
        self.slice, far, row, column = unflatten(frame.own, (cut.slices, across // near, down, near))
        self._rows = self._vectors(row, cut.rows, cut.unit_rows)
        self._columns = self._vectors(far * near + column, cut.columns, cut.unit_columns)
        zero = constant(0, cut.dtype)
        self._sums = [[frame.b.variable(zero) for _ in range(cut.unit_columns)] for _ in range(cut.unit_rows)]

    def _vectors(self, place: Index, side: int, own: int) -> list[tuple[Index, int]]:
        width = min(own, VECTOR_BYTES // self._cut.dtype.itemsize)
        return [(place * width + k * (side // own), width) for k in range(0, own, width)]

    def add(self, left: Panel, right: Panel, half: Index) -> None:
        frame, b, cut = self._frame, self._frame.b, self._cut
        for step in frame.count(cut.depth // cut.slices, unrolled=_UNROLLED):
            depth = step * cut.slices + self.slice
            xs, ys = self._read(left, half, self._rows, depth), self._read(right, half, self._columns, depth)
            for x, sums in zip(xs, self._sums, strict=True):
                for y, total in zip(ys, sums, strict=True):
                    b.set(total, multiply_add(x, y, b.get(total), cut.dtype, frame.target))

    def _read(
        self, panel: Panel, half: Index, vectors: Sequence[tuple[Index, int]], depth: Index
    ) -> list[Expr]:
        frame, now, elements = self._frame, self._frame.b.epoch(), []
        for first, width in vectors:
            step = Step(lane=Var(0, width - 1))
            address = panel.address(half, first + Index.of(step.lane), depth)
            elements += [frame.read(panel.buffer, self._cut.dtype, address, p, now) for p in step.points]
        return elements

    def runs(self) -> Iterator[Run]:
        rows = [first + k for first, width in self._rows for k in range(width)]
        for row, sums in zip(rows, self._sums, strict=True):
            for k, (column, width) in enumerate(self._columns):
                yield row, column, [*map(self._frame.b.get, sums[k * width : (k + 1) * width])]


class WarpSums:
    """On the tensor cores. PTX gives each group of four threads a row, and each of the four its words."""

    def __init__(self, frame: GridFrame, cut: Blocking) -> None:
        self._frame, self._cut = frame, cut
        shape = cut.slices, cut.rows // cut.unit_rows, cut.columns // cut.unit_columns, frame.gpu.warp
        self.slice, down, across, self._lane = unflatten(frame.own, shape)
        self._rows = [down * cut.unit_rows + k for k in range(0, cut.unit_rows, FRAGMENT_SIDE)]
        self._columns = [across * cut.unit_columns + k for k in range(0, cut.unit_columns, FRAGMENT_SIDE)]
        zero, tiles = constant(0, cut.sum_dtype), 2 * len(self._rows) * len(self._columns)
        self._sums = [tuple(frame.b.variable(zero) for _ in range(4)) for _ in range(tiles)]

    def add(self, left: Panel, right: Panel, half: Index) -> None:
        cut, deep = self._cut, FRAGMENT_BYTES // self._cut.dtype.itemsize
        for step in self._frame.count(cut.depth // cut.slices // deep, unrolled=_UNROLLED):
            depth = (step * cut.slices + self.slice) * deep
            xs = [self._fragment(left, half, row, depth) for row in self._rows]
            pairs = [self._fragment(right, half, column, depth) for column in self._columns]
            ys = [words[k : k + 2] for words in pairs for k in (0, 2)]  # A tile has only eight columns.
            for (x, y), sums in zip(itertools.product(xs, ys), self._sums, strict=True):
                self._frame.b.emit(TileProduct(cut.dtype, sums, x, y))

    def _fragment(self, panel: Panel, half: Index, free: Index, depth: Index) -> tuple[Expr, ...]:
        frame, in_vector = self._frame, VECTOR_BYTES // self._cut.dtype.itemsize
        *corner, row = unflatten(self._lane, (2, 2, 8))
        deeper, further = (
            reversed(corner) if panel.is_right else corner
        )  # As the product wants its registers.
        free, depth = free + further * 8, depth + deeper * in_vector
        at = (free + row, depth) if panel.has_depth_last else (free, depth + row)
        words = tuple(Variable(DType.U32, 1) for _ in range(4))
        first_word = frame.b.place(frame.scalar(panel.address(half, *at) // (in_vector // 4)))
        frame.b.emit(TileLoad(words, panel.buffer, first_word, not panel.has_depth_last))
        return tuple(map(frame.b.get, words))

    def runs(self) -> Iterator[Run]:
        columns = [column + k for column in self._columns for k in (0, 8)]
        group, member = unflatten(self._lane, (8, 4))
        for (row, column), sums in zip(itertools.product(self._rows, columns), self._sums, strict=True):
            for k in 0, 1:
                yield row + group + 8 * k, column + member * 2, [*map(self._frame.b.get, sums[2 * k :][:2])]
