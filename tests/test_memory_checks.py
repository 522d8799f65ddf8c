"""A program that needs more memory than there is gets an error, and not the kernel's attention."""

from pathlib import Path

import pytest
from samples import cube

import tensorweld as tw
from tensorweld.errors import LimitError
from tensorweld.runtime.os.machine import memory_bytes

HUGE = "tensor<10000000x1000000xf32>"


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_results_larger_than_the_machine(backend: str) -> None:
    text = f"func.func @main() -> {HUGE} {{\n %0 = stablehlo.iota dim = 0 : {HUGE}\n return %0 : {HUGE}\n}}"
    with pytest.raises(LimitError, match=f"40,000,000,000,000 bytes .* has {memory_bytes():,} bytes"):
        tw.compile(tw.parse(text), backend)


def test_scratch_and_results_count_together(monkeypatch: pytest.MonkeyPatch) -> None:
    program = tw.parse(cube(200))
    scratch = tw.compile(program).scratch_bytes
    monkeypatch.setattr("tensorweld.driver.compile.memory_bytes", lambda: scratch + 160_000)
    assert tw.compile(program).scratch_bytes == scratch
    monkeypatch.setattr("tensorweld.driver.compile.memory_bytes", lambda: scratch + 159_999)
    with pytest.raises(LimitError, match=f"{scratch:,} bytes of scratch and 160,000 for its results"):
        tw.compile(program)


@pytest.mark.parametrize(
    ("membership", "filesystem", "root", "limits", "expected"),
    [
        ("0::/a/b", "cgroup2 none rw", "/", {"a/b/memory.max": "max", "a/memory.max": "4096"}, 4096),
        ("0::/a/b", "cgroup2 none rw", "/a", {"b/memory.max": "1024", "memory.max": "4096"}, 1024),
        ("3:memory:/a", "cgroup none rw,memory", "/", {"a/memory.limit_in_bytes": "2048"}, 2048),
        ("3:memory:/a", "cgroup none rw,memory", "/", {"a/memory.limit_in_bytes": str(1 << 62)}, None),
        ("3:cpu:/a", "cgroup none rw,cpu", "/", {"a/memory.limit_in_bytes": "2048"}, None),
        ("garbled", "cgroup2 none rw", "/", {"memory.max": "4096"}, None),
    ],
)
def test_cgroup_limits(
    tmp_path: Path, membership: str, filesystem: str, root: str, limits: dict[str, str], expected: int | None
) -> None:
    mount = tmp_path / "mount"
    (mount / "a/b").mkdir(parents=True)
    (mount / "b").mkdir()
    for name, limit in limits.items():
        (mount / name).write_text(f"{limit}\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(f"30 20 0:26 {root} {mount} rw - {filesystem}\n")
    physical = memory_bytes(tmp_path / "no such process")
    assert memory_bytes(tmp_path) == (expected or physical)
