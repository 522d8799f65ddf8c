"""Puts a build's files in their folder only once all of them are written."""

import mmap
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorweld.aot.interface import MAGIC
from tensorweld.errors import ArgumentError
from tensorweld.runtime.symbols import ELF, MACH_O, WASM, exported_symbols

_MARK = re.compile(rb"(/\*|//|#) Written by tensorweld\.")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a place to write in. After any failure, `folder` is as it was."""
    made: list[Path] = []
    try:
        made = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        work = Path(tempfile.mkdtemp(prefix=".tensorweld-", dir=folder)).absolute()
        try:
            for part in "new", "old":
                (work / part).mkdir()
            yield work / "new"
            _move_in(work / "new", work / "old", folder)
        finally:
            shutil.rmtree(work, ignore_errors=True)
    except BaseException as error:
        with suppress(OSError):
            for path in made:
                path.rmdir()
        if isinstance(error, OSError):
            reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise ArgumentError(f"cannot write to {folder}: {reason}") from None
        raise


def _move_in(new: Path, old: Path, folder: Path) -> None:
    names = sorted(path.name for path in new.iterdir())
    for name in names:
        if (folder / name).exists() and not (folder / name).is_file():
            raise ArgumentError(f"cannot write {folder / name}: it is not a regular file")
        with (new / name).open("rb") as file:
            os.fsync(file.fileno())
    # All the old files leave first, so even a crash cannot pair a new header with an old object.
    try:
        for name in names:
            if os.path.lexists(folder / name):
                os.replace(folder / name, old / name)
        for name in names:
            os.replace(new / name, folder / name)
    except BaseException:
        for name in names:
            if os.path.lexists(old / name):
                os.replace(old / name, folder / name)
            elif not (new / name).exists():
                (folder / name).unlink()
        raise


def check_replaceable(folder: Path, files: Iterable[str], name: str) -> None:
    """The files of an earlier build may be replaced, but not the user's own."""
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
        if not head.startswith((ELF, MACH_O, WASM)):
            return head.startswith(MAGIC) or _MARK.match(head) is not None
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code:
            # The user may have linked our object and their own code into a library of the same name.
            own = re.compile(rf"_.*|{name}_(check_weights(_file)?|(\w+_)?run(_parallel)?)")
            exported = exported_symbols(code) if path.suffix == ".so" else []
            has_others = exported is None or not all(map(own.fullmatch, exported))
            return code.rfind(f"{name}_check_weights".encode()) >= 0 and not has_others
