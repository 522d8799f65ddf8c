"""Runs the command inside the test's process, in an empty folder."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

from tensorweld.cli.main import exit_status


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> Callable[..., Outcome]:
    """`cli("run model.mlir", text)` first writes `text` to model.mlir."""
    monkeypatch.chdir(tmp_path)
    for name in "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE":
        monkeypatch.delenv(name, raising=False)

    def run(arguments: str, program: str | None = None) -> Outcome:
        if program is not None:
            Path("model.mlir").write_text(program)
        return Outcome(exit_status(arguments.split()), *capsys.readouterr())

    return run
