"""The report as plain text, for a terminal."""

import os
import shutil
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorweld.explain import wording as w
from tensorweld.explain.findings import Findings, StageFacts, Step

_ROWS = 20
_DETAILED = 3
_NAMES = 16
_NEGLIGIBLE = 5e-4
_HEADINGS = ("", "time", "share", "calls", "of roof", "stages", "computes")
_RIGHT_ALIGNED = range(1, 6)


def terminal_width() -> int:
    return min(max(shutil.get_terminal_size((100, 24)).columns, 80), 120)


def summary_text(findings: Findings, width: int, everything: bool = False) -> str:
    """A long program is cut down to its slowest steps, unless `everything` is asked for."""
    slowest = sorted(findings.steps, key=lambda step: -(step.seconds or 0))
    shown = findings.steps if everything or len(slowest) <= _ROWS else slowest[:_ROWS]
    kernels = [step for step in slowest if step.stages]
    detailed = findings.kernels if everything or len(kernels) <= _DETAILED else kernels[:_DETAILED]
    head = [f"{findings.title}: {w.headline(findings)}", w.machine(findings), w.caution(findings)]
    head += [f"schedule: {findings.schedule}"] if findings.schedule else []
    parts = ["\n".join(line for text in head for line in _wrapped(text, width))]
    parts.append("\n".join(_table(findings, shown, width)))
    parts += [step_text(findings, step, width) for step in detailed]
    if len(detailed) < len(kernels):
        parts.append(f"These are the {len(detailed)} slowest of {len(kernels):,} kernels.")
    return "\n\n".join(parts)


def _table(findings: Findings, shown: Sequence[Step], width: int) -> Iterator[str]:
    rows = [_HEADINGS, *(_row(findings, step) for step in shown)]
    totals = {w.REST: findings.rest_seconds}
    if hidden := len(findings.steps) - len(shown):
        seconds = sum(step.seconds or 0 for step in findings.steps) - sum(step.seconds or 0 for step in shown)
        totals = {f"{hidden:,} faster step{'s' * (hidden > 1)}": max(seconds, 0)} | totals
    totals["in all, instrumented"] = findings.total_seconds
    for title, seconds in totals.items():
        if seconds >= _NEGLIGIBLE * findings.total_seconds:
            rows.append(
                ("", w.duration(seconds), f"{seconds / findings.total_seconds:.1%}", "", "", "", title)
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.rjust(widths[at]) if at in _RIGHT_ALIGNED else cell.ljust(widths[at])
            for at, cell in enumerate(row)
        ]
        line = w.printable("  ".join(cells).rstrip())
        yield line if len(line) <= width else line[: width - 3] + "..."


def _row(findings: Findings, step: Step) -> tuple[str, str, str, str, str, str, str]:
    roof = w.roof_of(step).replace("memory", "memory ")  # As long as "compute", so that the numbers align.
    stages = str(len(step.stages) or "")
    return step.name, w.time_of(step), w.share_of(step, findings), f"{step.calls:,}", roof, stages, step.title


def step_text(findings: Findings, step: Step, width: int) -> str:
    timing = ", ".join(filter(None, [w.time_of(step), w.share_of(step, findings)]))
    lines = _wrapped(f"{step.name}: {step.title} ({timing})", width)
    facts = {
        "runs": w.running(step),
        "roof": w.against_roof(step),
        "source": _places([(line.where.file, line.where.line) for line in step.lines]),
        "from": _places(_exporter_lines(step)),
        "after": _listed([findings.steps[source].name for source in step.sources]),
    }
    for title, fact in facts.items():
        lines += _wrapped(fact, width, f"  {title:<8}") if fact else []
    for stage in step.stages:
        lines += _stage(stage, width)
    return "\n".join(lines)


def _stage(stage: StageFacts, width: int) -> list[str]:
    label = f' "{stage.label}"' if stage.label else ""
    what = f"{stage.name} {stage.what} {stage.type}{label}: {w.loops(stage)}".lstrip()
    lines = _wrapped(what, width, f"  {w.placement(stage)} ")
    facts = {"inlines": _listed(stage.inlined), "why stored:": stage.why_stored, "why cut:": stage.why_cut}
    for title, fact in facts.items():
        lines += _wrapped(fact, width, f"      {title} ") if fact else []
    return lines


def _exporter_lines(step: Step) -> list[tuple[str, int]]:
    parts = (line.origin.line.rpartition(":") for line in step.lines if line.origin.line)
    return [(file, int(number[:18])) for file, _, number in parts]


def _places(places: Sequence[tuple[str, int]]) -> str:
    by_file: dict[str, list[int]] = defaultdict(list)
    for file, line in places:
        by_file[os.path.basename(file)].append(line)
    return "; ".join(f"{file}:{w.ranges(lines)}" for file, lines in by_file.items())


def _listed(names: Sequence[str]) -> str:
    return " ".join(names[:_NAMES]) + (f" and {len(names) - _NAMES} more" if len(names) > _NAMES else "")


def _wrapped(text: str, width: int, title: str = "") -> list[str]:
    hanging = " " * (len(title) or 2)
    return textwrap.wrap(
        w.printable(text), width, initial_indent=title, subsequent_indent=hanging, break_on_hyphens=False
    )
