"""Checksummed files by key. A file that cannot be read is missing, and one that cannot be written is skipped.

A file is MAGIC, a checksum of its key and contents, and the contents. It is written under another name
and then renamed, so no process needs a lock. Nothing is flushed to the disk: the checksum finds what a
power cut leaves.
"""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Final

import numpy as np
import xxhash

from tensorweld.driver.cache import compiler
from tensorweld.driver.cache.eviction import make_room
from tensorweld.driver.cache.folder import (
    NotPrivateError,
    cache_bytes,
    cache_folder,
    is_private,
    make_private_folders,
    private_folder,
)
from tensorweld.driver.notices import warn
from tensorweld.ir.types import Array

MAGIC: Final = b"tensorweld v1\r\n\0"
FOLDER: Final = "programs"
_HEADER_BYTES = len(MAGIC) + 16
_LARGEST_SHARE = 4  # One program may take a quarter of the bound, or of the disk's free space.
_CHUNK = 1 << 20


@dataclass(frozen=True, slots=True)
class Store:
    """Keys are 32 hexadecimal digits."""

    root: Path
    bound: int

    def read(self, key: str) -> Array | None:
        """The contents, as bytes."""
        with suppress(OSError), self._opened(key) as file:
            header = file.read(_HEADER_BYTES)
            size = os.fstat(file.fileno()).st_size - _HEADER_BYTES
            if header.startswith(MAGIC) and 0 <= size <= self.bound:
                contents = np.empty(size, np.uint8)
                if file.readinto(contents.data) == size and header == _header(key, [contents.data]):
                    return contents
        return None

    def holds(self, key: str) -> bool:
        """Whether the file is there and whole. It is never all in memory."""
        with suppress(OSError), self._opened(key) as file:
            return file.read(_HEADER_BYTES) == _header(key, iter(lambda: file.read(_CHUNK), b""))
        return False

    def has_room_for(self, nbytes: int) -> bool:
        with suppress(OSError):
            make_private_folders(self.root, FOLDER)
            disk = os.statvfs(self.root)
            return nbytes * _LARGEST_SHARE <= min(self.bound, disk.f_bavail * disk.f_frsize)
        return False

    def write(self, key: str, *parts: bytes | memoryview) -> bool:
        """Whether it worked."""
        nbytes = _HEADER_BYTES + sum(map(len, parts))
        if self.has_room_for(nbytes):
            with suppress(OSError), self._folder() as folder:
                make_room(folder, nbytes, self.bound)
                _replace(folder, f"{key}.tw", [_header(key, parts), *parts])
                return True
        return False

    @contextmanager
    def _folder(self) -> Iterator[int]:
        try:
            with private_folder(self.root, FOLDER) as folder:
                yield folder
        except NotPrivateError as error:
            if error.filename not in _WARNED and os.access(error.filename, os.W_OK):
                _WARNED.add(error.filename)
                warn(
                    f"compiled programs are not kept in {error.filename}, since {error.strerror}; "
                    "set TENSORWELD_CACHE to a folder that is yours alone (chmod 700), or to `off`"
                )
            raise

    @contextmanager
    def _opened(self, key: str) -> Iterator[BufferedReader]:
        """Marks the file as used."""
        with self._folder() as folder, open(f"{key}.tw", "rb", opener=_opener(folder)) as file:
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) and is_private(status)):
                raise PermissionError
            with suppress(OSError):  # The disk may be read-only.
                os.utime(file.fileno())
            yield file


_WARNED: set[str] = set()


def open_store() -> Store | None:
    """None if the cache is off."""
    root = cache_folder() if compiler.SOURCE else None
    return Store(root, cache_bytes()) if root else None


def _header(key: str, parts: Iterable[bytes | memoryview]) -> bytes:
    checksum = xxhash.xxh3_128(key.encode())
    for part in parts:
        checksum.update(part)
    return MAGIC + checksum.digest()


def _opener(folder: int) -> Callable[[str, int], int]:
    return lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)


def _replace(folder: int, name: str, parts: Iterable[bytes | memoryview]) -> None:
    draft = f"{os.urandom(16).hex()}.tw-draft"
    try:
        # Unbuffered, or a child forked meanwhile would write the buffer again.
        with open(draft, "xb", buffering=0, opener=_opener(folder)) as file:
            for part in parts:
                rest = memoryview(part)
                while rest:
                    rest = rest[file.write(rest) :]
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
