"""The autotuner's files: old ones stay readable, and no fault in one stops a compilation."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tensorweld.driver.autotune import Winner, WinnerFile
from tensorweld.driver.store import cache_folder
from tensorweld.schedule.tuning import Tuning

pytestmark = pytest.mark.filterwarnings("error")

VERSION_1 = Path(__file__).with_name("winner-v1.json").read_text()
RECORD = json.loads(VERSION_1)
WINNER = Winner(Tuning(recompute=4, cache=0.5), 0.0008, 0.001, budget=10, finished=True)


@pytest.fixture
def file(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> WinnerFile:
    monkeypatch.setenv("TENSORWELD_CACHE", str(tmp_path))
    (tmp_path / "autotune").mkdir()
    return WinnerFile(RECORD["key"])


def test_version_1_is_read_and_written(file: WinnerFile) -> None:
    assert file.read() is None
    file.path.write_text(VERSION_1)
    assert file.read() == WINNER
    file.write(WINNER)
    assert json.loads(file.path.read_text()).keys() == RECORD.keys()
    assert file.read() == WINNER


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        VERSION_1[:100].encode(),
        b"\xff\xfe\x00",
        b"[]",
        pytest.param(b"[" * 100_000, id="deep"),
        {"version": "1"},
        {"key": {}},
        {"tuning": {"cache": 0}},
        {"tuning": {"cache": float("nan")}},
        {"tuning": {"cache": 10**400}},
        {"tuning": {"colour": 1}},
        {"budget": None},
    ],
)
def test_a_damaged_file_is_replaced(file: WinnerFile, damage: bytes | dict[str, object]) -> None:
    file.path.write_bytes(damage if isinstance(damage, bytes) else json.dumps(RECORD | damage).encode())
    with pytest.warns(RuntimeWarning, match="is damaged"):
        assert file.read() is None
    file.write(WINNER)
    assert file.read() == WINNER


def test_a_newer_file_is_left_alone(file: WinnerFile) -> None:
    newer = json.dumps({"format": RECORD["format"], "version": 2})
    file.path.write_text(newer)
    with pytest.warns(RuntimeWarning, match="from a newer tensorweld"):
        assert file.read() is None
    file.write(WINNER)
    assert file.path.read_text() == newer


def test_where_the_folder_is(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TENSORWELD_CACHE", "off")
    monkeypatch.chdir(tmp_path)
    WinnerFile({}).write(WINNER)
    assert list(tmp_path.iterdir()) == []
    monkeypatch.delenv("TENSORWELD_CACHE")
    assert cache_folder() == tmp_path / "tensorweld"


def test_processes_that_write_at_once(file: WinnerFile) -> None:
    script = f"""
from tensorweld.driver.autotune import *
file = WinnerFile({RECORD["key"]!r})
for step in range(1, 40):
    file.write(Winner(Tuning(cache=step), 1, 1, 1, True))
    assert file.read() is not None
"""
    processes = [
        subprocess.Popen([sys.executable, "-W", "error::RuntimeWarning", "-c", script]) for _ in range(3)
    ]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert file.read().tuning == Tuning(cache=39)
    assert list(file.path.parent.iterdir()) == [file.path]
