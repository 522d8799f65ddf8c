"""The disk cache's folder: checksummed files, under keys that change whenever the compiler does.

A file that cannot be read is missing, and one that cannot be written is skipped.
A file is MAGIC, a checksum of its key and contents, and the contents. It is written under another name
and then renamed, so no process needs a lock. Nothing is flushed to the disk: the checksum finds what a
power cut leaves.
"""

import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from io import BufferedReader
from pathlib import Path
from typing import Final, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import xxhash

from tensorweld.errors import ArgumentError, warn
from tensorweld.ir.digest import plain
from tensorweld.ir.types import Array

MAGIC: Final = b"tensorweld v1\r\n\0"
FOLDER: Final = "programs"
_HEADER_BYTES = len(MAGIC) + 16
_LARGEST_SHARE = 4  # One program may take a quarter of the bound, or of the disk's free space.
_CHUNK = 1 << 20
DEFAULT_BYTES: Final = 4 << 30
BLOCK: Final = 4096
TALLY: Final = "tally"
ABANDONED_SECONDS: Final = 3600
_MARKS = 16  # In the whole of the bound.
_KEPT_SHARE = 7 / 8  # Of the bound, after an eviction.
_OURS = re.compile(r"[0-9a-f]{32}\.(tw|tw-draft)")
PACKAGE: Final = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

_WARNED: set[str] = set()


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


def open_store() -> Store | None:
    """None if the cache is off."""
    root = cache_folder() if SOURCE else None
    return Store(root, cache_bytes()) if root else None


def key_of(*parts: object) -> str:
    """Of `parts`, and of the compiler."""
    return xxhash.xxh3_128_hexdigest(ascii(plain((SOURCE, VERSIONS, parts))).encode())


def cache_folder() -> Path | None:
    setting = os.environ.get("TENSORWELD_CACHE", "")
    if setting.lower() == "off":
        return None
    if setting:
        return Path(os.path.expanduser(setting))
    import platformdirs

    try:
        return platformdirs.user_cache_path("tensorweld")
    except (KeyError, RuntimeError):  # The user has no home.
        return None


def cache_bytes() -> int:
    setting = os.environ.get("TENSORWELD_CACHE_BYTES", "").strip()
    if not setting:
        return DEFAULT_BYTES
    if not (setting.isascii() and setting.isdigit() and len(setting) <= 18 and int(setting)):
        raise ArgumentError(
            f"TENSORWELD_CACHE_BYTES is {setting!r}, which is not a size",
            fix="set it to a positive whole number of bytes; to keep nothing, set TENSORWELD_CACHE to `off`",
        )
    return int(setting)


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


class NotPrivateError(OSError):
    """Another user owns a file or folder, or may write to it."""


def is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def make_private_folders(root: Path, name: str) -> None:
    root.mkdir(0o700, parents=True, exist_ok=True)
    if is_private(root.stat()):
        with suppress(FileExistsError):
            (root / name).mkdir(0o700)


@contextmanager
def private_folder(root: Path, name: str) -> Iterator[int]:
    """A descriptor of `root / name`. Files opened through it are in the very folder that was checked."""
    with ExitStack() as stack:

        def enter(path: Path, parent: int | None, flags: int) -> int:
            descriptor = os.open(
                path if parent is None else path.name, os.O_RDONLY | os.O_DIRECTORY | flags, dir_fd=parent
            )
            stack.callback(os.close, descriptor)
            if not is_private(os.fstat(descriptor)):
                raise NotPrivateError(0, "another user owns it or may write to it", str(path))
            return descriptor

        yield enter(root / name, enter(root, None, 0), os.O_NOFOLLOW)


class _File(NamedTuple):
    used: int  # In nanoseconds.
    name: str
    blocks: int


def make_room(folder: int, nbytes: int, bound: int) -> None:
    """Call it before writing a file of `nbytes` in the open `folder`. It removes those used longest ago.

    Listing the folder at each write would be slow. So each write adds a byte to a tally file for every block,
    which needs no lock, and the folder is listed only as that file's length passes a mark.
    """
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
    tally = os.open(TALLY, flags, 0o600, dir_fd=folder)
    try:
        wanted, most = _blocks(nbytes), max(1, bound // BLOCK)
        os.write(tally, bytes(wanted))
        total = os.fstat(tally).st_size
        before = total - wanted
        if before <= 0 or total > most or before * _MARKS // most != total * _MARKS // most:
            counted = _sweep(folder, wanted, most)
            meanwhile = max(0, os.fstat(tally).st_size - total)
            os.ftruncate(tally, counted + meanwhile)
    finally:
        os.close(tally)


def _blocks(nbytes: int) -> int:
    return -(-nbytes // BLOCK)


def _sweep(folder: int, wanted: int, most: int) -> int:
    """The blocks that are in use afterwards, with those that are wanted."""
    files, abandoned = _listed(folder), time.time_ns() - ABANDONED_SECONDS * 10**9
    total = wanted + sum(file.blocks for file in files)
    goal = most * _KEPT_SHARE if total > most else most
    for file in sorted(files):
        if total > goal or (file.name.endswith("-draft") and file.used < abandoned):
            with suppress(OSError):  # Another process may be sweeping too.
                os.unlink(file.name, dir_fd=folder)
            total -= file.blocks
    return total


def _listed(folder: int) -> list[_File]:
    files = []
    for name in filter(_OURS.fullmatch, os.listdir(folder)):
        with suppress(FileNotFoundError):
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            files.append(_File(status.st_mtime_ns, name, _blocks(status.st_size)))
    return files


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
