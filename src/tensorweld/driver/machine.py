"""Finds how much memory this process can have."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}


def memory_bytes(process: Path = Path("/proc/self")) -> int:
    """Physical memory, or the limit of the tightest cgroup around the process if that is less."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min([physical, *(limit for file in _limit_files(process) if (limit := _limit(file)))])
    except (OSError, ValueError):
        return physical


def _limit_files(process: Path) -> Iterator[Path]:
    """Those of the process's memory cgroups and of their visible ancestors, whose limits bind too."""
    groups = {}
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (process / "mountinfo").read_text().splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split()
        if kind in groups and (kind == "cgroup2" or "memory" in options.split(",")):
            root, mount_point = mount.split()[3:5]
            inside = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, level, _LIMIT_FILES[kind]) for level in (inside, *inside.parents))


def _limit(file: Path) -> int | None:
    try:
        return int(file.read_text())
    except (OSError, ValueError):  # The file is missing, or says "max".
        return None
