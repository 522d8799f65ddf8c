"""The report as one HTML page. It has no scripts, and asks for nothing from the network."""

import importlib.resources
import os
from collections.abc import Iterator, Mapping

from tensorweld.explain import wording as w
from tensorweld.explain.findings import Findings, Line, StageFacts, Step
from tensorweld.explain.graph_plot import graph_plot
from tensorweld.explain.markup import Content, Markup, kind, tag
from tensorweld.explain.memory_plot import live_bytes, memory_plot

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_MOST_OPEN = 3  # In a program with more steps, only the slowest starts open.
_SLOWEST = 8
_HEADINGS = ("step", "computes", "stages", "calls", "time", "share", "", "of roof")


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
