"""The commands for building ahead of time: `build` and `targets`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from tensorweld.cli import display
from tensorweld.cli.inputs import SHAPE, archive_inputs, parse_shape
from tensorweld.cli.request import PATH
from tensorweld.driver.loading import read_source
from tensorweld.driver.ranges import RangedShape
from tensorweld.errors import ArgumentError


@click.command()
@click.argument("model", type=PATH)
@click.option("-o", "--output", "folder", type=PATH, metavar="FOLDER", required=True, help="Where to write.")
@click.option("--name", default="net", show_default=True, help="Starts the names of files and symbols.")
@click.option("--target", metavar="TRIPLE", help="By default this machine's. See `tensorweld targets`.")
@click.option("--cpu", metavar="NAME", help="By default the target's baseline. 'native' is this machine's.")
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="NAME=1x128[@LABEL]",
    help="The shape of an input, in which 1..64 is a range. Each label gets its own functions.",
)
@click.option("--inputs", "archive", type=PATH, metavar="DATA.npz", help="For the self-test and shapes.")
@click.option(
    "--weights",
    type=click.Choice(["embed", "file"]),
    default="embed",
    help="In the object, by default, or in a file of their own.",
)
@click.option("--optimize", type=click.Choice(["speed", "size"]), default="speed", help="By default, speed.")
@click.option("--threads", type=int, help="The most that a call may use. With a memory limit, 1 by default.")
@click.option("--memory-limit", type=int, metavar="BYTES", help="For the scratch of all threads together.")
@click.option("--exact", is_flag=True, help="Forbid inexact rewrites.")
@click.option("--shared", is_flag=True, help="Also link a shared library, with the compiler that CC names.")
@click.option("--self-test/--no-self-test", default=True, help="Writing it runs the program, here.")
def build(model: Path, folder: Path, shapes: Sequence[str], archive: Path | None, **options: Any) -> None:
    """Compile MODEL to an object file and a C header, which need no library."""
    from tensorweld.aot.build import build

    sets = _shape_sets(shapes)
    with display.progress() as stage:
        stage(f"reading {model}")
        source = read_source(model)
        inputs = archive_inputs(source, archive) if archive else None
        built = build(source, folder, shapes=sets, inputs=inputs, progress=stage, **options)
    display.note(f"built for {built.machine}")
    display.table([(str(path), f"{path.stat().st_size:>13,} bytes") for path in built.files])
    for entry in built.interface.entries:
        display.say(f"\n{entry.run} needs {entry.scratch_bytes:,} bytes of scratch")
        display.table([(f"  {x.identifier}", str(x.type)) for x in (*entry.inputs, *entry.outputs)])


@click.command()
def targets() -> None:
    """List the machines that `build` can compile for."""
    from tensorweld.aot.targets import listing

    display.say(listing())


def _shape_sets(entries: Sequence[str]) -> dict[str, RangedShape] | dict[str, dict[str, RangedShape]]:
    """A shape without a label is for every set that does not give its own."""
    sets: dict[str, dict[str, RangedShape]] = {"": {}}
    for entry in entries:
        if not (match := re.fullmatch(rf"(.*)=({SHAPE})(?:@(.+))?", entry, re.S)):
            raise ArgumentError(f"--shape takes NAME=1x128 or NAME=1x128@LABEL, but got {entry!r}")
        name, sizes, label = match.groups("")
        if name in sets.setdefault(label, {}):
            raise ArgumentError(
                f"--shape is given twice for {name!r}",
                fix=f"to build for both, give each its own label, as in --shape {name}={sizes}@large",
            )
        sets[label][name] = parse_shape(sizes)
    common = sets.pop("")
    return {label: common | shapes for label, shapes in sets.items()} or common
