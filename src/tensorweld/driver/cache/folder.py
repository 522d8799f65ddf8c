"""Where the cache is, how large it may grow, and whether it can be trusted."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Final

from tensorweld.errors import ArgumentError

DEFAULT_BYTES: Final = 4 << 30


class NotPrivateError(OSError):
    """Another user owns a file or folder, or may write to it."""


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
