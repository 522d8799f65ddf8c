"""Bounds inference: the part of each value that one tile of a kernel computes or reads."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from tensorweld.ir.graph import Value
from tensorweld.plan.index import ZERO, Division, Index, Var
from tensorweld.plan.nest import Nest


class Span(NamedTuple):
    """`extent` indices from `start`, which depends on the tile. Those outside the tensor are skipped."""

    start: Index
    extent: int


Box: TypeAlias = tuple[Span, ...]


class Reads(NamedTuple):
    """What a nest reads of a value at one point of its loops: for each axis, a few spans."""

    spans: list[tuple[Span, ...]]
    reads: int


Reach: TypeAlias = dict[Value, Reads]


def reach_of(nest: Nest) -> Reach:
    counts = Counter(term.value for term in nest.reads)
    found: dict[Value, list[dict[Index, Span]]] = {}
    for term in nest.reads:
        axes = found.setdefault(term.value, [{} for _ in term.at])
        for spans, index in zip(axes, term.at, strict=True):
            moving, span = index - index.offset, Span(index, 1)
            spans[moving] = _hull(spans.get(moving, span), span, 0)
    return {
        value: Reads([tuple(spans.values()) for spans in axes], counts[value])
        for value, axes in found.items()
    }


def box_read(value: Value, reach: Reads, loops: Mapping[Var, Span]) -> Box:
    """What is read of `value` while the nest's variables run over `loops`."""
    box = []
    for spans, size in zip(reach.spans, value.shape, strict=True):
        total = None
        for index, width in spans:
            start, extent = swept(index, loops)
            span = Span(start, extent + width - 1)
            total = span if total is None else _hull(total, span, size)
        assert total is not None
        box.append(_trimmed(total, size))
    return tuple(box)


def union(first: Box, second: Box, value: Value) -> Box:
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
        part = span.start if scale == 1 else span.start * scale + min(0, scale * (span.extent - 1))
        start = part if start is ZERO else start + part
        extent += abs(scale) * (span.extent - 1)
    return Span(start + index.offset, extent)


@functools.lru_cache(maxsize=1 << 12)
def _divided(span: Span, divisor: int, is_remainder: bool) -> Span:
    phase = span.start % divisor
    crossed = (phase.high + span.extent - 1) // divisor
    if not is_remainder:
        return Span(span.start // divisor, crossed + 1)
    return Span(ZERO, divisor) if crossed else Span(phase, span.extent)


def _hull(a: Span, b: Span, size: int) -> Span:
    if a.start.terms != b.start.terms:
        return Span(ZERO, size)
    first = a if a.start.offset <= b.start.offset else b
    return Span(first.start, max(a.start.offset + a.extent, b.start.offset + b.extent) - first.start.offset)


def _trimmed(span: Span, size: int) -> Span:
    if span.start.terms:
        return span if span.extent < size else Span(ZERO, size)
    low = min(max(span.start.offset, 0), size - 1)
    return Span(Index(low), max(1, min(span.start.offset + span.extent, size) - low))
