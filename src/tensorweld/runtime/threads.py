"""Decides how many threads a program uses by default."""

import math
import os
from pathlib import Path
from typing import Final

from tensorweld.errors import ArgumentError
from tensorweld.runtime.cgroups import cgroup_folders
from tensorweld.runtime.mpi.launcher import ranks_on_this_host

MAX_THREADS: Final = 256
"""The most threads that one call can use, the calling thread included."""


def default_threads() -> int:
    """TENSORWELD_THREADS if it is set, or else what this process's affinity and CPU quota allow.

    The ranks of a job share those of their launcher.
    """
    if setting := os.environ.get("TENSORWELD_THREADS", "").strip():
        return _parse_setting(setting)
    own, quota = len(os.sched_getaffinity(0)), quota_cpus() or MAX_THREADS
    if (ranks := ranks_on_this_host()) > 1:
        everyones = len(os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid()))
        quota = max(1, min(everyones, quota) // ranks)
    return min(own, quota, MAX_THREADS)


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
        quotas = [quota for folder in cgroup_folders(process, "cpu") if (quota := _quota(folder))]
    except (OSError, ValueError):
        return None
    return math.ceil(min(quotas)) if quotas else None


def _quota(folder: Path) -> float | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((folder / name).read_text() for name in names).split()
        except OSError:
            continue
        return None if quota in ("max", "-1") else int(quota) / int(period)
    return None
