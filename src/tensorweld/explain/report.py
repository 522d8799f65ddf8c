"""What `Executable.explain` returns: a report as text for a terminal, with the assembly of its kernels."""

import os
import re
import shutil
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import final

import numpy as np

from tensorweld.backends import find_backend
from tensorweld.backends.cpu.compiler import Generated, generate
from tensorweld.backends.cpu.llvm.objects import assembly
from tensorweld.backends.cpu.llvm.render import ENTRY, SHARER, render
from tensorweld.backends.gpu.compiler import compile_graph
from tensorweld.backends.gpu.render import render as render_for_gpu
from tensorweld.backends.gpu.runtime.device import open_device
from tensorweld.codegen import statements as s
from tensorweld.driver.compile import Specialisation
from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.explain import findings as w
from tensorweld.explain import gpu as gpu_survey
from tensorweld.explain.findings import Findings, StageFacts, Step
from tensorweld.explain.page import page
from tensorweld.explain.profile import events
from tensorweld.explain.survey import survey
from tensorweld.formats.source import Origins
from tensorweld.ir.graph import Types, substituted
from tensorweld.ir.ops.collective import refuse_collectives
from tensorweld.ir.types import Array
from tensorweld.runtime.arguments import check_arguments, shape_of
from tensorweld.runtime.os.files import as_path, write_atomically, writing
from tensorweld.target import host_target

_ENTRY_CODE = re.compile(rf"^(?:{ENTRY}|{SHARER}\d+):.*?^\.Lfunc_end\d+:", re.MULTILINE | re.DOTALL)
_CONSTANT = re.compile(r"^\.LCPI\w+:\n(?: +\..*\n)*", re.MULTILINE)
_BOOKKEEPING = re.compile(
    r"^(?:\s+\.(?:file|text|section|globl|type|size|p2align|prefalign|cfi_\w+)\b|\.Lfunc_end).*\n",
    re.MULTILINE,
)

_ROWS = 20
_DETAILED = 3
_NAMES = 16
_NOTES = 8
_NEGLIGIBLE = 5e-4
_HEADINGS = ("", "time", "share", "calls", "of roof", "stages", "computes")
_RIGHT_ALIGNED = range(1, 6)

_Listing = Callable[[int | None], str]


@final
class Report:
    """Print it for a table of the kernels. Its wording and layout are for people, and may change."""

    def __init__(
        self,
        compiled: Specialisation,
        origins: Origins,
        arguments: Sequence[object],
        called_back: Sequence[str] = (),
    ) -> None:
        if (kind := find_backend(compiled.options.backend).kind) in ("reference", "plugin"):
            raise UnsupportedError(f"the {compiled.options.backend} back end has no kernels to explain")
        refuse_collectives(compiled.graph, "explain")
        arrays = check_arguments(_actual_types(compiled, arguments), arguments)
        if compiled.pure:
            compiled, arrays = (
                replace(compiled.pure, notes=compiled.notes),
                [*arrays, np.zeros((), np.uint64)],
            )
        # Generating again is cheaper than having every executable keep its plan and its loops.
        findings, self._listing = (_on_cpu if kind == "cpu" else _on_gpu)(compiled, origins, arrays)
        self._findings = replace(findings, called_back=tuple(called_back))

    def __repr__(self) -> str:
        return summary_text(self._findings, terminal_width())

    def details(self, kernel: int | None = None) -> str:
        """All about one kernel (3 for `k3`), or the whole report with no kernel left out."""
        if kernel is None:
            return summary_text(self._findings, terminal_width(), everything=True)
        return step_text(self._findings, self._findings.kernels[self._checked(kernel)], terminal_width())

    def assembly(self, kernel: int | None = None) -> str:
        """That of one kernel, or of the whole program. For a GPU it is the generated source."""
        return self._listing(None if kernel is None else self._checked(kernel))

    def save(self, path: str | os.PathLike[str], *, assembly: bool = False) -> None:
        """Writes one self-contained HTML page, with each kernel's assembly if that is asked for."""
        destination = as_path("the file to save", path)
        kernels = self._findings.kernels if assembly else []
        listings = {step.name: self.assembly(number) for number, step in enumerate(kernels)}
        with writing(destination):
            write_atomically(destination, page(self._findings, listings))

    def _checked(self, kernel: object) -> int:
        count = len(self._findings.kernels)
        if not isinstance(kernel, int) or not 0 <= kernel < count:
            fix = f"pass a number from 0 to {count - 1}" if count else "the program has no kernels"
            raise ArgumentError(f"there is no kernel {kernel!r}", fix=fix)
        return kernel


def _actual_types(compiled: Specialisation, arguments: Sequence[object]) -> Types:
    """The arguments have been seen to suit the code."""
    types, binding = compiled.graph.parameter_types, compiled.options.binding
    return substituted(types, binding.values([shape_of(x) or () for x in arguments])) if binding else types


def _on_cpu(compiled: Specialisation, origins: Origins, arrays: Sequence[Array]) -> tuple[Findings, _Listing]:
    # Kernels that share a launch are taken apart, and no loop is shared, so that each has a time of its own.
    generated = generate(compiled.graph, host_target(), replace(compiled.options, bundles=False))
    launches = [each for each in events(generated.code.body) if isinstance(each, s.Launch)]

    def listing(kernel: int | None) -> str:
        return _assembly(generated, None if kernel is None else launches[kernel])

    return survey(compiled, generated, origins, arrays), listing


def _on_gpu(compiled: Specialisation, origins: Origins, arrays: Sequence[Array]) -> tuple[Findings, _Listing]:
    gpu = open_device(compiled.options.backend).gpu
    code = compile_graph(compiled.graph, gpu, compiled.options)
    names = gpu_survey.kernel_names(code)

    def listing(kernel: int | None) -> str:
        if kernel is None:
            return code.source
        return (
            render_for_gpu({name: code.grids[name]}, gpu)
            if (name := names[kernel])
            else "// It is never launched.\n"
        )

    return gpu_survey.survey(compiled, code, origins, arrays), listing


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
    for title, notes in (
        ("called back", findings.called_back),
        ("sizes", findings.notes),
        ("loops", findings.loops),
    ):
        listed = notes if everything else notes[:_NOTES]
        head += [f"{title}: {note}" for note in listed]
        head += [f"{title}: and {len(notes) - len(listed)} more"] * (listed != notes)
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
    for line in map(w.printable, w.aligned(rows, _RIGHT_ALIGNED)):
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


def _assembly(generated: Generated, launch: s.Launch | None) -> str:
    """The program's, or a kernel's with its routines and constants. A tiny one is shown out of line."""
    if launch is None:
        return _tidied(assembly(generated.llvm, host_target()))
    target, alone = host_target(), replace(launch, kernel=replace(launch.kernel, inline=False))
    text = assembly(render([alone], target, generated.layout.arena_bytes, generated.code.local_bytes), target)
    text = _tidied(_ENTRY_CODE.sub("", text))
    return _CONSTANT.sub("", text) + "".join(_CONSTANT.findall(text))


def _tidied(text: str) -> str:
    lines = _BOOKKEEPING.sub("", text).expandtabs(8).splitlines()
    return "".join(f"{line}\n" for line in lines if line.strip())
