"""Tells the files of an earlier build, which the next one may replace, from the user's own."""

import mmap
import re
from collections.abc import Iterable
from pathlib import Path

from tensorweld.aot.symbols import exported
from tensorweld.aot.weights import MAGIC
from tensorweld.errors import ArgumentError

_MARK = re.compile(rb"(/\*|//|#) Written by tensorweld\.")
_OBJECTS = b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\0asm"  # How they start: ELF, Mach-O and WebAssembly.


def check_replaceable(folder: Path, files: Iterable[str], name: str) -> None:
    if foreign := [
        file for file in files if (folder / file).is_file() and not _is_built(folder / file, name)
    ]:
        raise ArgumentError(
            f"the build would overwrite {', '.join(str(folder / file) for file in foreign)}, "
            "which tensorweld did not write",
            fix="choose another folder or name, or move what is there",
        )


def _is_built(path: Path, name: str) -> bool:
    with path.open("rb") as file:
        head = file.read(64)
        if not head.startswith(_OBJECTS):
            return head.startswith(MAGIC) or _MARK.match(head) is not None
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code:
            # The user may have linked our object and their own code into a library of the same name.
            own = re.compile(rf"_.*|{name}_(check_weights(_file)?|(\w+_)?run(_parallel)?)")
            has_others = path.suffix == ".so" and not all(map(own.fullmatch, exported(code)))
            return code.rfind(f"{name}_check_weights".encode()) >= 0 and not has_others
