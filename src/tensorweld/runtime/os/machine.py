"""The processors and memory that this process may use, within its affinity and its control groups."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Final

import numpy as np

from tensorweld.errors import ArgumentError
from tensorweld.ir.types import Array
from tensorweld.runtime.os.launcher import ranks_on_this_host

MAX_THREADS: Final = 256  # That one call can use, the calling thread included.

_OPENMP_BINDINGS: Final = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_OPENMP_LIBRARY: Final = re.compile(r"/.*/lib[gi]?omp[^/\n]*\.so[.\d]*$", re.MULTILINE)

_LIMIT_FILES = "memory.limit_in_bytes", "memory.max"

HUGE_PAGE: Final = 2 << 20

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # Settings of `mallopt`.
_retained_call_bytes = 64 << 10  # `malloc` keeps twice this from the start.


def default_threads() -> int:
    """TENSORWELD_THREADS if it is set, or else what this process's affinity and CPU quota allow.

    The ranks of a job share those of their launcher.
    """
    if setting := os.environ.get("TENSORWELD_THREADS", "").strip():
        return _parse_setting(setting)
    own, quota = usable_cpus(), quota_cpus() or MAX_THREADS
    if (ranks := ranks_on_this_host()) > 1:
        everyones = len(own | os.sched_getaffinity(os.getppid()))
        quota = max(1, min(everyones, quota) // ranks)
    return min(len(own), quota, MAX_THREADS)


def usable_cpus() -> set[int]:
    """This thread's affinity, unless OpenMP has narrowed it, as it does when PyTorch is imported.

    OpenMP binds the thread that starts it to the first of its places. It takes them from the affinity that
    the thread had before, so together they still keep to `taskset`, a cpuset or a launcher's binding.
    """
    own = os.sched_getaffinity(0)
    if not any(name in os.environ for name in _OPENMP_BINDINGS):
        return own
    runtimes = list(_openmp_places())
    if os.sched_getaffinity(0) != own:  # LLVM's and Intel's bind a thread at its first question.
        os.sched_setaffinity(0, own)
    first = None if "KMP_AFFINITY" in os.environ else 1  # That one can say which place to start from.
    return own.union(*(place for places in runtimes if own in places[:first] for place in places))


def _openmp_places() -> Iterator[list[set[int]]]:
    """Those of each OpenMP runtime that is loaded. Packages bring their own."""
    for path in set(_OPENMP_LIBRARY.findall(os.fsdecode(Path("/proc/self/maps").read_bytes()))):
        try:
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            count = library.omp_get_num_places()
        except (OSError, AttributeError):  # It only has such a name.
            continue
        places = [(ctypes.c_int * library.omp_get_place_num_procs(at))() for at in range(count)]
        for at, place in enumerate(places):
            library.omp_get_place_proc_ids(at, place)
        yield [set(place) for place in places]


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


def map_huge_pages(nbytes: int) -> Array:
    """A byte array in a mapping of its own, which goes straight back to the system when it is freed.

    It is up to an eighth longer, so that it suits similar shapes. Pages that nothing touches cost nothing.
    """
    length = nbytes + -nbytes % (1 << nbytes.bit_length() - 4)
    try:
        memory = mmap.mmap(-1, length + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    start = -np.frombuffer(memory, np.uint8).ctypes.data % HUGE_PAGE
    with contextlib.suppress(OSError):  # The kernel may have been built without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    # Not a slice of a larger array: NumPy would make that one, and not the block, each result's base.
    return np.frombuffer(memory, np.uint8, length, start)


def retain_freed_memory(call_bytes: int) -> None:
    """Has `malloc` keep enough freed memory for a few calls of this size, so that they fault in no pages.

    glibc adapts in this way by itself, but only to the largest single block, and only up to 32 MiB. Aligned
    blocks fragment its heap, which may grow to several calls' worth. So the largest calls are left out.
    """
    global _retained_call_bytes
    is_set_by_user = any(name.startswith("MALLOC_") and name.endswith("_THRESHOLD_") for name in os.environ)
    if call_bytes <= _retained_call_bytes or is_set_by_user or "malloc" in os.getenv("GLIBC_TUNABLES", ""):
        return
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and call_bytes <= min(memory_bytes() // 32, 256 << 20):
        _retained_call_bytes = call_bytes
        mallopt(_M_MMAP_THRESHOLD, max(call_bytes + HUGE_PAGE, 32 << 20))
        mallopt(_M_TRIM_THRESHOLD, max(4 * call_bytes, 128 << 20))


def cgroup_folders(process: Path, controller: str) -> tuple[Path, ...]:
    """Those of the process's cgroups, of version 1 or 2, and of their ancestors, whose limits bind too."""
    return _folders(process, (process / "cgroup").read_text(), controller)


@functools.lru_cache(maxsize=4)  # Each compilation asks, and the list of mounts is slow to read.
def _folders(process: Path, memberships: str, controller: str) -> tuple[Path, ...]:
    groups, folders = _memberships(memberships, controller), list[Path]()
    for line in (process / "mountinfo").read_text().splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split()
        if kind not in groups or (kind == "cgroup" and controller not in options.split(",")):
            continue
        root, mount_point = mount.split()[3:5]
        # In a container, the mount may show only the part of the hierarchy below `root`.
        group = groups[kind]
        inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
        folders += [Path(mount_point, level) for level in (inside, *inside.parents)]
    return tuple(folders)


def _memberships(text: str, controller: str) -> dict[str, PurePosixPath]:
    """The process's place in each hierarchy that has the controller, by the hierarchy's filesystem type."""
    groups = {}
    for line in text.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    return groups
