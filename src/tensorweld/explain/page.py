"""The report as one HTML page. It has no scripts, and asks for nothing from the network."""

import html
import importlib.resources
import itertools
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tensorweld.explain import findings as w
from tensorweld.explain.findings import Findings, Line, StageFacts, Step, printable

Content: TypeAlias = "str | Iterable[Content]"
_MOST_LARGE = 32  # Steps in the kernel graph.
_MARGIN = 8
_TITLE_CHARACTERS = 20

_WIDTH, _HEIGHT = 1100, 300  # Of the plot of memory.
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 10, 12, 28
_MOST_LABELS = 24
_CHARACTER = 6.6  # The width of one, in a label.
_MOST_OPEN = 3  # In a program with more steps, only the slowest starts open.
_SLOWEST = 8
_HEADINGS = ("step", "computes", "stages", "calls", "time", "share", "", "of roof")


class Markup(str):
    """HTML or SVG. Any other string is escaped, so users' text cannot become a tag."""

    __slots__ = ()


_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


class _Scale(NamedTuple):
    width: int
    height: int
    across: int  # From one column to the next.
    down: int
    columns: int  # The most in a band.


_LARGE, _SMALL = _Scale(148, 62, 184, 82, 7), _Scale(44, 24, 62, 34, 18)


def page(findings: Findings, listings: Mapping[str, str]) -> str:
    """`listings` has the assembly of the kernels that are to show it, by name."""
    style = importlib.resources.files("tensorweld.explain").joinpath("page.css").read_text(encoding="utf-8")
    head = tag(
        "head", _HEAD, tag("title", f"{findings.title}: tensorweld explain"), tag("style", Markup(style))
    )
    sections = [_header(findings)]
    if findings.steps:
        sections += [_time(findings), _graph(findings), _memory(findings), _steps(findings, listings)]
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', tag('main', sections)), lang='en')}\n"


def _header(findings: Findings) -> Markup:
    figures = {
        "a call": w.duration(findings.seconds),
        "kernel" if len(findings.kernels) == 1 else "kernels": f"{len(findings.kernels):,}",
        "of scratch": w.size(findings.scratch_bytes),
        f"peak on {w.counted(findings.threads, 'thread')}"
        if findings.threads
        else "peak": f"{w.flops(findings.peak)}/s",
    }
    return tag(
        "header",
        tag("p", f"tensorweld explain, on {findings.processor}", class_="brand"),
        tag("h1", findings.title),
        tag("p", findings.signature, class_="code faint"),
        tag("p", "Schedule: ", tag("span", findings.schedule, class_="code")) if findings.schedule else "",
        *(tag("p", "Called back: ", tag("span", each, class_="code")) for each in findings.called_back),
        *(tag("p", "Sizes: ", tag("span", note, class_="code")) for note in findings.notes),
        *(tag("p", "Loops: ", note) for note in findings.loops),
        tag(
            "div", [tag("div", tag("b", value), title) for title, value in figures.items()], class_="figures"
        ),
        tag("p", w.caution(findings), class_="faint"),
    )


def _section(title: str, note: Content, *content: Content) -> Markup:
    return tag("section", tag("h2", title), tag("p", note, class_="note"), content)


def _legend(**entries: str) -> list[Markup]:
    return [tag("span", tag("i", class_=name), text, class_="key") for name, text in entries.items()]


def _time(findings: Findings) -> Markup:
    timed = [step for step in findings.steps if step.seconds]
    parts = [
        (step.name, f"#{step.name}", kind(step), step.seconds or 0, f"{step.name}: {step.title}")
        for step in timed
    ]
    parts.append(("rest", "", "untimed", findings.rest_seconds, w.REST))
    strip = [
        tag(
            "a",
            name if seconds > 0.035 * findings.total_seconds else "",
            href=link or None,
            class_=colour,
            title=f"{title} ({w.duration(seconds)})",
            style=f"width:{seconds / findings.total_seconds:.3%}",
        )
        for name, link, colour, seconds, title in parts
    ]
    slowest = sorted(timed, key=lambda step: -(step.seconds or 0))[:_SLOWEST]
    rows = [tag("a", _cells(findings, step), href=f"#{step.name}", class_="row") for step in slowest]
    return _section(
        "Time",
        _legend(compute="bound by arithmetic", memory="bound by memory", untimed=w.REST),
        tag("div", strip, class_="strip"),
        tag("div", _headings(), rows, class_="panel list") if rows and len(findings.steps) > _SLOWEST else "",
    )


def _graph(findings: Findings) -> Markup:
    note = "Read it as lines of text. Deeper colour is more time. Dashed steps are in a loop or branch."
    return _section("Kernel graph", note, tag("div", graph_plot(findings), class_="panel scroll"))


def _memory(findings: Findings) -> Markup:
    if not findings.scratch_bytes:
        return _section("Memory over time", "The program needs no scratch memory.")
    live = live_bytes(findings)
    fullest = findings.steps[live.index(max(live))]
    legend = _legend(
        buffer="materialised value, at its offset",
        tiles="staged tiles, for all threads",
        live=f"live bytes: at most {w.size(max(live))}, at {fullest.name}",
    )
    return _section("Memory over time", legend, tag("div", memory_plot(findings), class_="panel"))


def _steps(findings: Findings, listings: Mapping[str, str]) -> Markup:
    slowest = max(findings.steps, key=lambda step: step.seconds or 0)
    entries = [
        tag(
            "details",
            tag("summary", _cells(findings, step), class_="row"),
            # A link to something inside closed details opens them.
            tag("div", _details(findings, step, listings.get(step.name)), id=step.name, class_="details"),
            open="" if step is slowest or len(findings.steps) <= _MOST_OPEN else None,
        )
        for step in findings.steps
    ]
    taken = "lower quartile" if findings.threads else "best"
    note = (
        f"In program order. Times are the {taken} of {findings.rounds:,} instrumented calls, "
        f"and add up to {w.duration(findings.total_seconds)}. "
        "The roof is the least time that this machine's measured peak and bandwidth allow."
    )
    return _section("Steps", note, tag("div", _headings(), entries, class_="panel list"))


def _headings() -> Markup:
    return tag("div", [tag("span", heading) for heading in _HEADINGS], class_="row headings")


def _cells(findings: Findings, step: Step) -> list[Markup]:
    bar = tag("i", class_=kind(step), style=f"width:{(step.seconds or 0) / findings.total_seconds:.2%}")
    return [
        tag("b", step.name),
        tag("span", step.title, class_="code", title=step.title),
        tag("span", str(len(step.stages) or "")),
        tag("span", f"{step.calls:,}"),
        tag("span", w.time_of(step)),
        tag("span", w.share_of(step, findings)),
        tag("span", bar, class_="bar"),
        tag("span", w.roof_of(step)),
    ]


def _details(findings: Findings, step: Step, listing: str | None) -> Iterator[Markup]:
    sources = [findings.steps[source].name for source in step.sources]
    facts: dict[str, Content] = {"runs": w.running(step), "roof": w.against_roof(step)}
    if sources:
        facts["after"] = [[tag("a", name, href=f"#{name}"), " "] for name in sources]
    yield tag("dl", [[tag("dt", title), tag("dd", fact)] for title, fact in facts.items()])
    if step.stages:
        headings = tag("tr", [tag("th", title) for title in ("placement", "value", "tile", "why")])
        yield tag("table", headings, map(_stage, step.stages))
    if step.lines:
        yield tag("pre", map(_line, step.lines))
    if listing:
        yield tag("details", tag("summary", "Assembly"), tag("pre", listing))


def _stage(stage: StageFacts) -> Markup:
    notes = [stage.label, f"inlines {' '.join(stage.inlined)}" if stage.inlined else ""]
    reasons = {"Stored: ": stage.why_stored, "Cut: ": stage.why_cut}
    value = tag("div", tag("b", stage.name), f" {stage.what} {stage.type}")
    return tag(
        "tr",
        tag("td", tag("span", w.placement(stage), class_=f"badge {'tiles' if stage.staged else 'buffer'}")),
        tag("td", value, [tag("div", note, class_="faint") for note in notes if note], class_="code"),
        tag("td", stage.tile, tag("div", w.counted(stage.lanes, "lane"), class_="faint"), class_="code"),
        tag(
            "td",
            [tag("div", tag("span", title, class_="faint"), why) for title, why in reasons.items() if why],
        ),
    )


def _line(line: Line) -> Markup:
    text = line.where.text[max(0, line.where.column - 1) :] or f"{line.origin.name} = {line.origin.op}"
    exporter = os.path.basename(line.origin.line)
    place = f"{line.where.line:>5}  " + (f"{exporter:<24} " if exporter else "")
    return tag("span", tag("span", place, class_="faint", title=line.origin.line or None), text, "\n")


def kind(step: Step) -> str:
    """The class that gives a step its colour."""
    return step.roof.bound if step.roof and step.calls else "untimed"


def graph_plot(findings: Findings) -> list[Markup]:
    """From left to right: each step stands to the right of all that it reads.

    A long graph is cut into bands, which follow each other as lines of text do.
    """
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


def live_bytes(findings: Findings) -> list[int]:
    """At each step: the arena's buffers that are live, and the step's own tile buffers."""
    changes = [0] * (len(findings.steps) + 1)
    for life in findings.lifetimes:
        changes[life.first] += life.nbytes
        changes[life.last + 1] -= life.nbytes
    arena = itertools.accumulate(changes)
    return [live + step.local_bytes for step, live in zip(findings.steps, arena, strict=False)]


def memory_plot(findings: Findings) -> Markup:
    """Scratch memory over time: each buffer at its offset in the arena, for as long as it lives."""
    plot = _Plot(findings)
    parts = plot.axes(), plot.buffers(), plot.tile_buffers(), plot.live()
    return tag("svg", parts, class_="plot", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", aria_label="Memory over time")


class _Plot:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._step_width = (_WIDTH - _LEFT - _RIGHT) / len(findings.steps)
        self._byte_height = (_HEIGHT - _TOP - _BOTTOM) / findings.scratch_bytes

    def _x(self, step: float) -> float:
        return _LEFT + step * self._step_width

    def _y(self, nbytes: int) -> float:
        return _HEIGHT - _BOTTOM - nbytes * self._byte_height

    def axes(self) -> Iterator[Markup]:
        steps, top = self._findings.steps, self._findings.scratch_bytes
        for nbytes in range(0, top + 1, max(1, (1 << top.bit_length()) // 8)):
            y = self._y(nbytes)
            yield tag("line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y, y2=y, class_="grid")
            yield tag("text", w.size(nbytes), x=_LEFT - 8, y=y + 4, text_anchor="end", class_="faint")
        for at in range(0, len(steps), -(-len(steps) // _MOST_LABELS)):
            label = tag("text", steps[at].name, x=self._x(at + 0.5), y=_HEIGHT - 9, text_anchor="middle")
            yield tag("a", label, href=f"#{steps[at].name}")

    def buffers(self) -> Iterator[Markup]:
        for life in self._findings.lifetimes:
            yield self._block("buffer", life.holds, life.offset, life.nbytes, life.first, life.last)

    def tile_buffers(self) -> Iterator[Markup]:
        for at, step in enumerate(self._findings.steps):
            if step.local_bytes:
                yield self._block(
                    "tiles", "tile buffers", self._findings.arena_bytes, step.local_bytes, at, at
                )

    def _block(self, kind: str, holds: str, offset: int, nbytes: int, first: int, last: int) -> Markup:
        steps = self._findings.steps
        x, y = self._x(first), self._y(offset + nbytes)
        width, height = (last + 1 - first) * self._step_width, nbytes * self._byte_height
        parts = [
            tag("title", f"{holds}\n{w.size(nbytes)}, from {steps[first].name} to {steps[last].name}"),
            tag("rect", x=x, y=y, width=width, height=max(height, 0.5), class_=kind),
        ]
        fitting = (text for text in (holds, holds.rpartition(" ")[0]) if len(text) * _CHARACTER < width - 12)
        if height >= 17 and (label := next(fitting, "")):
            parts.append(tag("text", label, x=x + 6, y=y + min(height / 2 + 4, 17)))
        return tag("a", parts, href=f"#{steps[first].name}")

    def live(self) -> Markup:
        heights = [self._y(nbytes) for nbytes in live_bytes(self._findings)]
        path = "".join(f"V{y:.1f}H{self._x(at + 1):.1f}" for at, y in enumerate(heights))
        return tag("path", d=f"M{_LEFT},{heights[0]:.1f}{path}", class_="live")


def tag(name: str, /, *children: Content, **attributes: object) -> Markup:
    """An attribute loses a trailing underscore, and has its others turned into hyphens. None omits it."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(_attribute(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{pairs}>{_joined(children)}</{name}>")


def _attribute(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def _joined(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return html.escape("\n".join(map(printable, content.split("\n"))))
    return "".join(map(_joined, content))
