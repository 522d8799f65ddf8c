"""Writes text files so that a reader sees the old one or the new one, and never a part."""

import os
import secrets
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Follows a link, keeps a file's permissions, and raises OSError for anything but a regular file."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError(0, "it is not a regular file")
    temporary = path.parent / f".tensorweld-{secrets.token_hex(8)}.tmp"
    try:
        with temporary.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            temporary.chmod(path.stat().st_mode & 0o777)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
