"""Finds how much memory this process can have."""

import os
from pathlib import Path

from tensorweld.runtime.cgroups import cgroup_folders

_LIMIT_FILES = "memory.limit_in_bytes", "memory.max"


def memory_bytes(process: Path = Path("/proc/self")) -> int:
    """Physical memory, or the limit of the tightest cgroup around the process if that is less."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        files = [folder / name for folder in cgroup_folders(process, "memory") for name in _LIMIT_FILES]
        return min([physical, *filter(None, map(_limit, files))])
    except (OSError, ValueError):
        return physical


def _limit(file: Path) -> int | None:
    try:
        return int(file.read_text())
    except (OSError, ValueError):  # The file is missing, or says "max".
        return None
