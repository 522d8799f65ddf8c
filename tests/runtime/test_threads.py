import ctypes.util
import os
from pathlib import Path

import pytest
from runtime.entries import run_alone

from tensorweld.errors import ArgumentError
from tensorweld.runtime.os import machine
from tensorweld.runtime.os.machine import MAX_THREADS, default_threads, quota_cpus

V1 = "30 25 0:26 {root} {folder}/cpu rw,nosuid shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
V2 = "31 25 0:27 {root} {folder}/unified rw - cgroup2 cgroup2 rw,nsdelegate\n"


def quota_of(folder: Path, cgroup: str, mounts: str, files: dict[str, str], root: str = "/") -> int | None:
    mountinfo = "22 1 8:1 / / rw - ext4 /dev/root rw\n" + mounts.format(root=root, folder=folder)
    for name, text in {"cgroup": cgroup, "mountinfo": mountinfo, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return quota_cpus(folder)


def test_the_setting_wins(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TENSORWELD_THREADS", " 37 ")
    assert default_threads() == 37


@pytest.mark.parametrize("setting", ["0", "-2", "many", "1.5", str(MAX_THREADS + 1)])
def test_a_bad_setting_is_explained(setting: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TENSORWELD_THREADS", setting)
    with pytest.raises(
        ArgumentError, match=f"(?s)TENSORWELD_THREADS is '{setting}'.*from 1 to {MAX_THREADS}"
    ):
        default_threads()


@pytest.mark.parametrize(
    ("affinity", "quota", "expected"), [(8, None, 8), (8, 3, 3), (2, 3, 2), (999, 500, MAX_THREADS)]
)
def test_the_tightest_limit_applies(
    affinity: int, quota: int | None, expected: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("TENSORWELD_THREADS", "")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)))
    monkeypatch.setattr(machine, "quota_cpus", lambda: quota)
    assert default_threads() == expected


def test_an_ancestor_of_a_v2_group_can_limit_it(tmp_path: Path) -> None:
    files = {
        "unified/a/cpu.max": "250000 100000\n",
        "unified/a/b/cpu.max": "800000 100000\n",
        "unified/a/b/c/cpu.max": "max 100000\n",
        "unified/other/cpu.max": "100000 100000\n",
    }
    assert quota_of(tmp_path, "0::/a/b/c\n", V2, files) == 3


def test_a_v1_group_is_found_below_a_container_root(tmp_path: Path) -> None:
    files = {
        "cpu/cpu.cfs_quota_us": "-1\n",
        "cpu/cpu.cfs_period_us": "100000\n",
        "cpu/job/cpu.cfs_quota_us": "50000\n",
        "cpu/job/cpu.cfs_period_us": "100000\n",
    }
    cgroup = "4:cpu,cpuacct:/docker/id/job\n3:cpuset:/elsewhere\n0::/\n"
    assert quota_of(tmp_path, cgroup, V1 + V2, files, root="/docker/id") == 1


@pytest.mark.parametrize("text", ["max 100000\n", "nonsense\n"])
def test_an_unlimited_or_unreadable_quota_is_none(text: str, tmp_path: Path) -> None:
    assert quota_of(tmp_path, "0::/\n", V2, {"unified/cpu.max": text}) is None


def test_a_system_without_cgroups_has_no_quota(tmp_path: Path) -> None:
    assert quota_cpus(tmp_path) is None


@pytest.mark.parametrize(
    ("variable", "setting"),
    [("OMP_PROC_BIND", "close"), ("OMP_PLACES", "threads"), ("GOMP_CPU_AFFINITY", "")],
)
def test_openmp_binding_the_main_thread_leaves_us_every_cpu(variable, setting, monkeypatch) -> None:
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2 or not ctypes.util.find_library("gomp"):
        pytest.skip("needs two CPUs and GCC's OpenMP library")
    monkeypatch.setenv(variable, setting or " ".join(map(str, cpus)))
    output = run_alone(f"""
        import ctypes
        from tensorweld.runtime.os.machine import usable_cpus
        f = meeting_of(2)
        ctypes.CDLL("libgomp.so.1")
        f(2, 2)
        (worker,) = workers()
        print(len(os.sched_getaffinity(0)) < {len(cpus)}, sorted(usable_cpus()))
        print(sorted(os.sched_getaffinity(int(worker.name))))
        os.sched_setaffinity(0, [{cpus[-1]}])  # The user's own binding holds.
        print(usable_cpus())
    """)
    assert output.splitlines() == [f"True {cpus}", str(cpus), str({cpus[-1]})]


def test_an_affinity_from_before_openmp_started_is_kept(monkeypatch: pytest.MonkeyPatch) -> None:
    if not ctypes.util.find_library("gomp"):
        pytest.skip("needs GCC's OpenMP library")
    monkeypatch.setenv("OMP_PROC_BIND", "close")
    output = run_alone("""
        import ctypes
        from tensorweld.runtime.os.machine import default_threads
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        ctypes.CDLL("libgomp.so.1")
        print(default_threads())
    """)
    assert output == "1"
