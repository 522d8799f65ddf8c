"""Writes files so that a reader sees the old one or the new one, and never a part."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from tensorweld.errors import ArgumentError


def as_path(name: str, value: object, wanted: str = "a path") -> Path:
    """`value` is the user's argument of that name."""
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise ArgumentError(f"{name} must be {wanted}, but is {value!r}")
    return Path(path)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def temporary_beside(path: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    """The file that `path` leads to, and a new one beside it that is removed unless it is renamed."""
    if path.exists() and not path.is_file():
        raise OSError(0, "it is not a regular file")
    destination = Path(os.path.realpath(path))
    temporary = destination.parent / f".tensorweld-{secrets.token_hex(8)}.tmp"
    try:
        with temporary.open("xb") as file:
            yield destination, file
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Follows a link, keeps a file's permissions, and raises OSError for anything but a regular file."""
    with temporary_beside(path) as (destination, file):
        yield file
        file.flush()
        os.fsync(file.fileno())
        if destination.exists():
            os.chmod(file.name, destination.stat().st_mode & 0o777)
        os.replace(file.name, destination)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
