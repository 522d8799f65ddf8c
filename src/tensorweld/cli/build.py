"""What `build` does."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorweld.aot.build import Built, build
from tensorweld.cli import display
from tensorweld.cli.inputs import archive_inputs
from tensorweld.driver.loading import read_source
from tensorweld.errors import ArgumentError
from tensorweld.ir.types import Shape


def build_model(
    model: Path, folder: Path, shapes: Sequence[str], archive: Path | None, **options: Any
) -> None:
    sets = _shape_sets(shapes)
    with display.progress() as stage:
        stage(f"reading {model}")
        source = read_source(model)
        inputs = archive_inputs(source, archive) if archive else None
        built = build(source, folder, shapes=sets, inputs=inputs, progress=stage, **options)
    _report(built)


def _shape_sets(entries: Sequence[str]) -> dict[str, Shape] | dict[str, dict[str, Shape]]:
    """A shape without a label is for every set that does not give its own."""
    sets: dict[str, dict[str, Shape]] = {"": {}}
    for entry in entries:
        if not (match := re.fullmatch(r"(.*)=((?:[0-9]{1,18}(?:[x,][0-9]{1,18})*)?)(?:@(.+))?", entry, re.S)):
            raise ArgumentError(f"--shape takes NAME=1x128 or NAME=1x128@LABEL, but got {entry!r}")
        name, sizes, label = match.groups("")
        if name in sets.setdefault(label, {}):
            raise ArgumentError(
                f"--shape is given twice for {name!r}",
                fix=f"to build for both, give each its own label, as in --shape {name}={sizes}@large",
            )
        sets[label][name] = tuple(map(int, re.findall(r"[0-9]+", sizes)))
    common = sets.pop("")
    return {label: common | shapes for label, shapes in sets.items()} or common


def _report(built: Built) -> None:
    display.note(f"built for {built.machine}")
    display.table([(str(path), f"{path.stat().st_size:>13,} bytes") for path in built.files])
    for entry in built.interface.entries:
        display.say(f"\n{entry.prefix}_run needs {entry.scratch_bytes:,} bytes of scratch")
        display.table([(f"  {x.identifier}", str(x.type)) for x in (*entry.inputs, *entry.outputs)])
