"""Draws the kernel graph from left to right: each step stands to the right of all that it reads."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.explain import wording as w
from tensorweld.explain.findings import Findings, Step
from tensorweld.explain.markup import Markup, kind, tag


class _Scale(NamedTuple):
    width: int
    height: int
    across: int  # From one column to the next.
    down: int
    columns: int  # The most in a band.


_LARGE, _SMALL = _Scale(148, 62, 184, 82, 7), _Scale(44, 24, 62, 34, 18)
_MOST_LARGE = 32
_MARGIN = 8
_TITLE_CHARACTERS = 20


def graph_plot(findings: Findings) -> list[Markup]:
    """A long graph is cut into bands, which follow each other as lines of text do."""
    steps = findings.steps
    scale = _LARGE if len(steps) <= _MOST_LARGE else _SMALL
    columns = _columns(steps)
    corners = [
        (column * scale.across, row * scale.down)
        for column, row in zip(columns, _rows(steps, columns), strict=True)
    ]
    count = max(columns) + 1
    length = -(-count // -(-count // scale.columns))  # The bands are about equally full.
    return [_band(steps, corners, scale, first, length) for first in range(0, count, length)]


def _band(
    steps: Sequence[Step], corners: Sequence[tuple[int, int]], scale: _Scale, first: int, length: int
) -> Markup:
    left, right = first * scale.across, (first + length) * scale.across
    longest = max(step.seconds or 0 for step in steps) or 1.0
    members = [at for at, (x, _) in enumerate(corners) if left <= x < right]
    links = [
        (corners[source], corners[reader])
        for reader, step in enumerate(steps)
        for source in step.sources
        if corners[source][0] < right and corners[reader][0] >= left
    ]
    ends = [*(corners[at] for at in members), *(source for source, _ in links)]
    gap, width = scale.across - scale.width, right - left
    height = max(y for _, y in ends) + scale.down + _MARGIN
    return tag(
        "svg",
        tag("path", d="".join(_edge(*link, scale) for link in links), class_="edge"),
        [_node(steps[at], *corners[at], scale, longest) for at in members],
        class_="graph",
        width=width,
        viewBox=f"{left - gap // 2} {-_MARGIN} {width} {height}",
        aria_label="Kernel graph",
    )


def _columns(steps: Sequence[Step]) -> list[int]:
    """As early as its sources allow. One that reads only inputs stands just before its first reader."""
    columns: list[int] = []
    first_reader: dict[int, int] = {}
    for step in steps:
        columns.append(max((columns[source] + 1 for source in step.sources), default=0))
        for source in step.sources:
            first_reader[source] = min(first_reader.get(source, columns[-1]), columns[-1])
    return [columns[at] if step.sources else first_reader.get(at, 1) - 1 for at, step in enumerate(steps)]


def _rows(steps: Sequence[Step], columns: Sequence[int]) -> list[int]:
    """Each column is in the order of its steps' sources, which keeps most edges from crossing."""
    members: dict[int, list[int]] = defaultdict(list)
    for at, column in enumerate(columns):
        members[column].append(at)
    rows = [0] * len(steps)
    for column in sorted(members):
        wishes = {
            at: statistics.fmean([rows[x] for x in steps[at].sources] or [len(steps)])
            for at in members[column]
        }
        for row, at in enumerate(sorted(wishes, key=wishes.__getitem__)):
            rows[at] = row
    return rows


def _edge(source: tuple[int, int], reader: tuple[int, int], scale: _Scale) -> str:
    """One that skips columns runs in the gap below its source's row, so that it passes behind no step."""
    x0, y0 = source[0] + scale.width, source[1] + scale.height // 2
    x1, y1 = reader[0], reader[1] + scale.height // 2
    gap = scale.across - scale.width

    def bend(x: int, start: float, end: float) -> str:
        return f"C{x + gap // 2},{start} {x + gap // 2},{end} {x + gap},{end}"

    path = bend(x0, y0, y1)
    if x1 - x0 > gap:
        lane = y0 + scale.down // 2 + (source[0] // scale.across % 3 - 1) * (scale.down - scale.height) // 4
        path = f"{bend(x0, y0, lane)}H{x1 - gap}{bend(x1 - gap, lane, y1)}"
    return f"M{x0},{y0}{path}"


def _node(step: Step, x: int, y: int, scale: _Scale, longest: float) -> Markup:
    box = {"x": x, "y": y, "width": scale.width, "height": scale.height, "rx": 6}
    heat = f"fill-opacity:{0.08 + 0.5 * (step.seconds or 0) / longest:.2f}"
    shapes = [
        tag("title", f"{step.name}: {step.title}\n{w.time_of(step)}; {w.running(step)}"),
        tag("rect", class_="under", **box),
        tag("rect", class_="box repeated" if step.inside else "box", style=heat, **box),
    ]
    if scale is _SMALL:
        shapes.append(tag("text", step.name, x=x + scale.width // 2, y=y + 16, text_anchor="middle"))
    else:
        what, _, type = step.title.rpartition(" ")
        shapes += [
            tag("text", step.name, x=x + 9, y=y + 18, class_="name"),
            tag("text", w.time_of(step), x=x + scale.width - 9, y=y + 18, text_anchor="end"),
            tag("text", _clipped(what), x=x + 9, y=y + 36),
            tag("text", _clipped(type), x=x + 9, y=y + 52, opacity="0.7"),
        ]
    return tag("a", shapes, href=f"#{step.name}", class_=kind(step))


def _clipped(text: str) -> str:
    """The name of a function is the first thing to go."""
    if len(text) > _TITLE_CHARACTERS:
        text = re.sub(r"@\S*/", "\u2026/", text)
    return text if len(text) <= _TITLE_CHARACTERS else text[: _TITLE_CHARACTERS - 1] + "\u2026"
