"""Deals the rows of a product out to register tiles. A tile may span several lines of an image."""

import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from tensorweld.kernels.frame import Frame
from tensorweld.kernels.loops.expr import minimum
from tensorweld.kernels.sweep import Range, leftover, steps
from tensorweld.plan.index import Index, Var

Row: TypeAlias = dict[Var, Index]


class Rows:
    """The `joined` loops are counted as one. The caller runs the `outer` ones."""

    def __init__(self, ranges: Mapping[Var, Range], height: int) -> None:
        *self.outer, first = ranges
        self._height = height
        self._inner: list[tuple[Var, Index, int]] = []  # Each loop after the first, its start and its length.
        while self.outer and (length := ranges[first].length) and (length * self._stride) % height:
            self._inner.insert(0, (first, ranges[first].start, length))
            first = self.outer.pop()
        self.joined = [first, *(var for var, _, _ in self._inner)]
        over, stride = ranges[first], self._stride
        self._range = Range(over.start * stride, over.stop * stride, over.alignment * stride)

    @property
    def _stride(self) -> int:
        return math.prod(length for _, _, length in self._inner)

    def groups(self, frame: Frame) -> Iterator[list[Row]]:
        height = self._height
        for first in steps(frame, self._range, height):
            yield [self._row(first + k) for k in range(height)]
        rest = leftover(frame, self._range, height) if height > 1 else None
        if rest and (length := rest.length):
            yield [self._row(rest.start + k) for k in range(length)]
        elif rest:  # How many are left depends on the tile: take them in half groups, repeating the last.
            half, last = -(-height // 2), frame.scalar(rest.stop - 1)
            most = self.joined[0].extent * self._stride - 1
            with frame.b.loop(frame.scalar(rest.start), last + 1, half) as start:
                yield [self._row(frame.bind(minimum(start + k, last), 0, most)) for k in range(half)]

    def _row(self, count: Index) -> Row:
        row = {}
        for var, start, length in reversed(self._inner):
            row[var], count = start + count % length, count // length
        return row | {self.joined[0]: count}
