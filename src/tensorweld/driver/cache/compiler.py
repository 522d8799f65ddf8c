"""What identifies this compiler: its source, and the versions of all that it is built on."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from typing import Final

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import xxhash

PACKAGE: Final = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


class Sources:
    """The Python files of a package, as they were when this was made."""

    def __init__(self, package: str) -> None:
        self.digest: str | None = None  # None if the files cannot be read, as in a zip archive.
        self._stamps: dict[str, tuple[int, int]] = {}
        digest = xxhash.xxh3_128()
        with suppress(OSError):
            for path in sorted(_python_files(package)):
                text = self._read(path)
                digest.update(b"%b\0%d\0%b" % (os.fsencode(path[len(package) :]), len(text), text))
            self.digest = digest.hexdigest() if self._stamps else None

    def _read(self, path: str) -> bytes:
        file = os.open(path, os.O_RDONLY)  # Much quicker than `open`, and every import pays for it.
        try:
            status = os.fstat(file)
            self._stamps[path] = _stamp(status)
            return os.read(file, status.st_size)
        finally:
            os.close(file)

    def are_unchanged(self) -> bool:
        with suppress(OSError):
            return all(_stamp(os.stat(path)) == stamp for path, stamp in self._stamps.items())
        return False


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_mtime_ns, status.st_size


def _python_files(folder: str) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(".py") and entry.name[0] != ".":  # An editor's lock file may be `.#x.py`.
                yield entry.path
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _python_files(entry.path)


def _ml_dtypes_version() -> str:
    """From its metadata's folder, since importing it is slow."""
    spec = PathFinder.find_spec("ml_dtypes")
    home = os.path.dirname(os.path.dirname(spec.origin)) if spec and spec.origin else ""
    with suppress(OSError):
        if names := sorted(name for name in os.listdir(home) if name.startswith("ml_dtypes-")):
            return " ".join(names)
    import ml_dtypes

    return ml_dtypes.__version__


# This is taken at import, so that it describes the code that is running, whatever is edited later.
_SOURCES = Sources(PACKAGE)
SOURCE: Final = _SOURCES.digest
VERSIONS: Final = (
    sys.version,
    np.__version__,
    _ml_dtypes_version(),
    llvmlite.__version__,
    llvm.llvm_version_info,
)


def is_unchanged() -> bool:
    """If not, a module that was imported late may not be the one that SOURCE describes."""
    return _SOURCES.are_unchanged()
