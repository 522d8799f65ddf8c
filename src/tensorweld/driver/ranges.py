"""Reads the `shapes` that a user gives to `compile` or `build`, in which a dimension may be a range."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensorweld.driver.dispatch import argument_types
from tensorweld.driver.history import Ranges
from tensorweld.errors import ArgumentError, unknown_input
from tensorweld.formats.limits import check_shape
from tensorweld.formats.source import Parameter, Source
from tensorweld.ir.sizes import MOST
from tensorweld.ir.types import Shape, TensorType

RangedShape: TypeAlias = Sequence[int | tuple[int, int]]


@dataclass(frozen=True, slots=True)
class ShapeRanges:
    smallest: Sequence[TensorType]  # The arguments, with the low end of each range.
    ranges: Ranges

    def has(self, shapes: Sequence[Shape]) -> bool:
        if [len(shape) for shape in shapes] != [x.rank for x in self.smallest]:
            return False
        clamped = [min(max(shapes[at][axis], low), high) for (at, axis), (low, high) in self.ranges.items()]
        return self.shapes(clamped) == list(shapes)

    def shapes(self, sizes: Sequence[int]) -> list[Shape]:
        """With these in place of the ranges, in order."""
        chosen = dict(zip(self.ranges, sizes, strict=True))
        return [
            tuple(chosen.get((at, axis), size) for axis, size in enumerate(x.shape))
            for at, x in enumerate(self.smallest)
        ]


def read_ranges(source: Source, given: object, label: str = "") -> ShapeRanges:
    """`label` is that of the set of shapes, in a build that has several."""
    if not isinstance(given, Mapping):
        problem = f"shapes must map the names of inputs to shapes, but is {given!r}"
        raise ArgumentError(problem, fix='write {"x": ((1, 64), 784)} for 1 to 64 rows of 784')
    for name in given:
        if name not in source.names:
            raise unknown_input(str(name), source.names)
    ends = [_ends(x, given.get(x.name), label) for x in source.parameters]
    smallest, _ = (argument_types(source, [tuple(x[end] for x in shape) for shape in ends]) for end in (0, 1))
    ranges = {(at, axis): x for at, shape in enumerate(ends) for axis, x in enumerate(shape) if x[0] < x[1]}
    return ShapeRanges(smallest, ranges)


def _ends(parameter: Parameter, given: object, label: str) -> list[tuple[int, int]]:
    if given is None:
        given = parameter.fixed_shape(1, (f"@{label}" if label else "") + ", or in `shapes` from Python")
    pairs = (
        [x if isinstance(x, list | tuple) else (x, x) for x in given]
        if isinstance(given, list | tuple)
        else None
    )
    if pairs is None or not all(len(pair) == 2 and all(map(_is_size, pair)) for pair in pairs):
        raise ArgumentError(
            f"the shape of {parameter.name!r} must be a tuple of sizes, but is {given!r}",
            fix="a size is a whole number, or a pair (least, most)",
        )
    ends = [(int(low), int(high)) for low, high in pairs]
    if backwards := [x for x in ends if x[0] > x[1]]:
        raise ArgumentError(
            f"the range {backwards[0]} of {parameter.name!r} is empty", fix="put its least size first"
        )
    check_shape(largest := tuple(high for _, high in ends), parameter.dtype.itemsize)
    if any(low < high for low, high in ends) and max(math.prod(largest), *largest) > MOST:
        raise ArgumentError(
            f"{parameter.name!r} may have the shape {largest}, but an array whose size is a range can have "
            f"at most {MOST:,} elements",
            fix="narrow the range",
        )
    return ends


def _is_size(size: object) -> bool:
    return isinstance(size, int | np.integer) and not isinstance(size, bool) and int(size) >= 0
