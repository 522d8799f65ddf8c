"""Keeps a folder of entries within a size, by removing those that were used longest ago.

Listing the folder at each store would be slow. So each store adds a byte to a tally file for every block
that it writes, which needs no lock, and the folder is listed only as that file's length passes a mark.
"""

import os
import re
import time
from contextlib import suppress
from typing import Final, NamedTuple

BLOCK: Final = 4096
TALLY: Final = "tally"
ABANDONED_SECONDS: Final = 3600
_MARKS = 16  # In the whole of the bound.
_KEPT_SHARE = 7 / 8  # Of the bound, after an eviction.
_OURS = re.compile(r"[0-9a-f]{32}\.(tw|tw-draft)")


class _File(NamedTuple):
    used: int  # In nanoseconds.
    name: str
    blocks: int


def make_room(folder: int, nbytes: int, bound: int) -> None:
    """Call it before writing a file of `nbytes` in the open `folder`."""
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
