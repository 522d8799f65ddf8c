"""Bounds inference: the part of each value that one tile of a kernel computes or reads."""

import functools
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from tensorweld.ir.graph import Value
from tensorweld.ir.sizes import Size, is_symbolic, larger, quotient, smaller, surely_le
from tensorweld.ir.types import Shape
from tensorweld.schedule.index import ZERO, Division, Index, Indices, Var, ends, variables_of
from tensorweld.schedule.nest import Nest


class Span(NamedTuple):
    """`extent` indices from `start`, which depends on the tile. Those outside the tensor are skipped."""

    start: Index
    extent: int


Box: TypeAlias = tuple[Span, ...]


class Axis:
    """A few spans of one axis. A tile search asks about the same loops many times, so it remembers."""

    __slots__ = ("_known", "_plain", "_size", "_spans", "_variables")

    def __init__(self, spans: tuple[Span, ...], size: int) -> None:
        self._spans = spans
        self._size = size
        self._variables = tuple(variables_of(span.start for span in spans))
        self._plain = next((var for var in self._variables if spans == (Span(Index.of(var), 1),)), None)
        self._known: dict[tuple[Span | None, ...], Span] = {}

    def read(self, loops: Mapping[Var, Span]) -> Span:
        if self._plain and self._plain in loops:
            return _trimmed(loops[self._plain], self._size)
        key = tuple(map(loops.get, self._variables))
        if (known := self._known.get(key)) is None:
            known = self._known[key] = self._swept(loops)
        return known

    def _swept(self, loops: Mapping[Var, Span]) -> Span:
        total = None
        for index, width in self._spans:
            start, extent = swept(index, loops)
            span = Span(start, extent + width - 1)
            total = span if total is None else _hull(total, span, self._size)
        assert total is not None
        return _trimmed(total, self._size)


class Reads(NamedTuple):
    """What a nest reads of a value at one point of its loops."""

    axes: list[Axis]
    reads: int
    wrapped: list[Axis]  # As if a rolled tensor went on past its ends. Only for costs.


Reach: TypeAlias = dict[Value, Reads]


class Reaches(dict[Nest, Reach]):
    def __missing__(self, nest: Nest) -> Reach:
        self[nest] = reach_of(nest)
        return self[nest]


def reach_of(nest: Nest) -> Reach:
    found: dict[Value, list[Indices]] = {}
    for term in nest.reads:
        found.setdefault(term.value, []).append(term.at)
    reach = {}
    for value, reads in found.items():
        axes = _axes(reads, value.shape)
        wrapped = [tuple(map(_wrapped, at, value.shape)) for at in reads] if len(reads) > 1 else reads
        reach[value] = Reads(axes, len(reads), axes if wrapped == reads else _axes(wrapped, value.shape))
    return reach


def _axes(reads: list[Indices], shape: Shape) -> list[Axis]:
    axes = []
    for indices, size in zip(zip(*reads, strict=True), shape, strict=True):
        spans: dict[Index, Span] = {}
        for index in indices:
            moving, span = index - index.offset, Span(index, 1)
            spans[moving] = _hull(spans.get(moving, span), span, 0)
        axes.append(Axis(tuple(spans.values()), size))
    return axes


def _wrapped(index: Index, size: int) -> Index:
    """The short piece of a roll, moved next to the long one."""
    low = index.low
    if not low or is_symbolic((low, index.high, size)) or index.high - low + 1 != size:
        return index
    return index + ((low + size // 2) % size - size // 2 - low)


def box_read(reach: Reads, loops: Mapping[Var, Span], wraps: bool = False) -> Box:
    """What is read of a value while the nest's variables run over `loops`."""
    return tuple([axis.read(loops) for axis in (reach.wrapped if wraps else reach.axes)])


def union(first: Box, second: Box, value: Value) -> Box:
    if first == second:
        return first
    return tuple(
        _trimmed(_hull(a, b, size), size) for a, b, size in zip(first, second, value.shape, strict=True)
    )


def swept(index: Index, loops: Mapping[Var, Span]) -> Span:
    """A span that holds every value of `index`. Variables outside `loops` take their whole range."""
    start, extent = ZERO, 1
    for atom, scale in index.terms.items():
        if isinstance(atom, Division):
            span = _divided(swept(atom.dividend, loops), atom.divisor, atom.is_remainder)
        else:
            span = loops.get(atom) or Span(Index(atom.low), atom.extent)
        part = span.start if scale == 1 else span.start * scale + ends(scale, 0, span.extent - 1)[0]
        start = part if start is ZERO else start + part
        extent += abs(scale) * (span.extent - 1)
    return Span(start + index.offset, extent)


@functools.lru_cache(maxsize=1 << 12)
def _divided(span: Span, divisor: int, is_remainder: bool) -> Span:
    phase = span.start % divisor
    if is_symbolic([divisor, span.extent]) and is_remainder:
        return (
            Span(phase, span.extent) if surely_le(phase.high + span.extent, divisor) else Span(ZERO, divisor)
        )
    crossed = quotient(phase.high + span.extent - 1, divisor)
    if not is_remainder:
        return Span(span.start // divisor, crossed + 1)
    return Span(ZERO, divisor) if crossed else Span(phase, span.extent)


def _hull(a: Span, b: Span, size: int) -> Span:
    if a.start.terms != b.start.terms:
        return Span(ZERO, size)
    low = smaller(a.start.offset, b.start.offset)
    high = larger(a.start.offset + a.extent, b.start.offset + b.extent)
    return Span(a.start + (low - a.start.offset), high - low)


def _trimmed(span: Span, size: int) -> Span:
    if type(size) is Size or type(span.extent) is Size or type(span.start.offset) is Size:
        return Span(ZERO, size) if surely_le(size, span.extent) else span  # Loops over it will be clipped.
    if span.start.terms:
        return span if span.extent < size else Span(ZERO, size)
    if 0 <= span.start.offset <= size - span.extent:
        return span
    low = min(max(span.start.offset, 0), size - 1)
    return Span(Index(low), max(1, min(span.start.offset + span.extent, size) - low))
