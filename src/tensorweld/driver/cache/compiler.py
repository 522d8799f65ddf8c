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


def source_digest(package: str) -> str | None:
    """Of the names and contents of the Python files. None if they cannot be read, as in a zip file."""
    digest = xxhash.xxh3_128()
    try:
        paths = sorted(_python_files(package))
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                text = file.read()
            digest.update(b"%b\0%d\0%b" % (os.fsencode(path[len(package) :]), len(text), text))
    except OSError:
        return None
    return digest.hexdigest() if paths else None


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
SOURCE: Final = source_digest(PACKAGE)
VERSIONS: Final = (
    sys.version,
    np.__version__,
    _ml_dtypes_version(),
    llvmlite.__version__,
    llvm.llvm_version_info,
)


def is_unchanged() -> bool:
    """If not, a module that was imported late may not be the one that SOURCE describes."""
    return source_digest(PACKAGE) == SOURCE
