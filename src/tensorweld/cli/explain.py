"""What `explain` does."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tensorweld.cli import display
from tensorweld.cli.files import check_destination
from tensorweld.cli.jobs import prepare
from tensorweld.cli.request import Request
from tensorweld.errors import ArgumentError
from tensorweld.explain.report import Report


def explain_model(
    request: Request,
    backend: str,
    kernels: Sequence[str],
    everything: bool,
    assembly: bool,
    output: Path | None,
) -> None:
    numbers = [_number(name) for name in kernels]
    if output:
        _check_page(output)
    ready = prepare(request, backend, output)
    with display.progress() as stage:
        variant = replace(ready.variant, settings=ready.variant.settings.with_options(progress=stage))
        report = Report(variant, ready.source.origins, ready.inputs)
        if output:
            stage(f"writing {output}")
            report.save(output, assembly=assembly)
    parts = []
    for number in numbers:
        parts += [report.details(number), *([report.assembly(number)] if assembly else [])]
    if not numbers:
        parts.append(report.details() if everything else str(report))
        parts += [report.assembly()] if assembly and not output else []
    display.say("\n\n".join(part.rstrip() for part in parts))
    if output:
        display.note(f"wrote {output}")
    elif not (numbers or everything or assembly):
        display.note("for more: --kernel K, --all, --assembly, or -o PAGE.html")


def _number(name: str) -> int:
    if not re.fullmatch(r"k?[0-9]{1,9}", name):
        raise ArgumentError(f"--kernel takes a name from the table, such as k3, but got {name!r}")
    return int(name.removeprefix("k"))


def _check_page(output: Path) -> None:
    """Before the work, so that a mistake in the name costs no time."""
    try:
        check_destination(output)
    except ArgumentError as error:
        raise ArgumentError(error.problem) from None  # Its advice is about archives.
