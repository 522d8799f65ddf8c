"""Decides how many threads a program uses by default."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Final

from tensorweld.errors import ArgumentError

MAX_THREADS: Final = 256
"""The most threads that one call can use, the calling thread included."""


def default_threads() -> int:
    """TENSORWELD_THREADS if it is set, or else what this process's affinity and CPU quota allow."""
    if setting := os.environ.get("TENSORWELD_THREADS", "").strip():
        return _parse_setting(setting)
    return min(len(os.sched_getaffinity(0)), quota_cpus() or MAX_THREADS, MAX_THREADS)


def _parse_setting(setting: str) -> int:
    try:
        count = int(setting)
    except ValueError:
        count = 0
    if not 1 <= count <= MAX_THREADS:
        raise ArgumentError(
            f"TENSORWELD_THREADS is {setting!r}, which is not a thread count",
            fix=f"set it to a whole number from 1 to {MAX_THREADS}, or unset it to use every available CPU",
        )
    return count


def quota_cpus(process: Path = Path("/proc/self")) -> int | None:
    """The CPUs' worth of time, rounded up, that the tightest cgroup around a process grants, if any."""
    try:
        quotas = [quota for folder in _cgroup_folders(process) if (quota := _quota(folder))]
    except (OSError, ValueError):
        return None
    return math.ceil(min(quotas)) if quotas else None


def _cgroup_folders(process: Path) -> Iterator[Path]:
    """The folders of the process's CPU cgroups and of their visible ancestors, whose quotas bind too."""
    groups = _memberships(process)
    for line in (process / "mountinfo").read_text().splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split()
        if kind not in groups or (kind == "cgroup" and "cpu" not in options.split(",")):
            continue
        root, mount_point = mount.split()[3:5]
        # In a container, the mount may show only the part of the hierarchy below `root`.
        group = groups[kind]
        inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
        yield from (Path(mount_point, level) for level in (inside, *inside.parents))


def _memberships(process: Path) -> dict[str, PurePosixPath]:
    """The process's place in each hierarchy that can limit CPU time, by the hierarchy's filesystem type."""
    groups = {}
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    return groups


def _quota(folder: Path) -> float | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((folder / name).read_text() for name in names).split()
        except OSError:
            continue
        return None if quota in ("max", "-1") else int(quota) / int(period)
    return None
