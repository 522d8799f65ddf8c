"""`run`, `bench` and `verify`, and how they end."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from samples import ENDLESS_ON_NAN, EXAMPLE, cube, difference, identity

from tensorweld import __version__, backends
from tensorweld.cli import display
from tensorweld.runtime.backend import Backend, Compiled

# As `python -m tensorweld`, even if the tests run as a background job, which ignores Ctrl-C.
WITH_CTRL_C = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("tensorweld")
"""


def test_help_and_version(cli) -> None:
    assert all(name in cli("--help").out for name in ("run", "bench", "verify"))
    assert "half the digits" in " ".join(cli("verify -h").out.split())
    assert cli("--version").out == f"tensorweld, version {__version__}\n"


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_run_shows_and_saves_the_results(cli, backend: str) -> None:
    np.savez("in.npz", x=np.arange(8, dtype=np.float32), y=np.ones(8, np.float32))
    outcome = cli(f"run model.mlir --inputs in.npz -o out.npz --backend {backend}", difference("8x"))
    assert outcome[:2] == (0, "result0  f32[8]  -1.0 0.0 1.0 2.0 3.0 4.0 ...\n")
    assert np.load("out.npz")["result0"].tolist() == list(range(-1, 7))


def test_bench(cli) -> None:
    status, out, _ = cli("bench model.mlir --seconds 0 --threads 1", cube(64))
    assert status == 0
    assert re.search(r"^compile +[\d.]+ m?s$.*^median call +[\d.]+ [um]?s$", out, re.M | re.S)
    assert re.search(r"^threads +up to 1\nscratch +[\d,]+ bytes$", out, re.M)


def test_verify_passes_the_example(cli) -> None:
    status, out, _ = cli("verify model.mlir", EXAMPLE.read_text())
    assert status == 0
    assert "1 of 1 results agree with the reference (tolerance 3.5e-04)" in out


def test_verify_fails_a_wrong_back_end(cli, monkeypatch: pytest.MonkeyPatch) -> None:
    wrong = Compiled(lambda x, y: ((x - y) * np.float32([1, 1.01, 1]),), 0)
    monkeypatch.setitem(backends.FOUND, "cpu", Backend(lambda graph, options: wrong))
    status, out, _ = cli("verify model.mlir", difference())
    assert status == 1
    assert "DIFFERS  in 1 of 3 elements; at [1] it is" in out
    assert cli("verify model.mlir --tolerance 0.02").status == 0


def test_verify_says_when_it_proves_little(cli) -> None:
    np.save("x.npy", np.full(3, np.nan, np.float32))
    assert "result0 is all NaN" in cli("verify model.mlir --input x=x.npy", identity("3xf32")).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run", "Missing argument 'MODEL'"),
        ("explode model.mlir", "No such command"),
        ("run missing.mlir", "cannot read missing.mlir: No such file"),
        ("run model.onnx", "cannot read model.onnx: No such file"),
        ("run model.mlir --backend gpu", "no back end 'gpu'"),
        ("run model.mlir --threads 0", "from 1 to 256"),
        ("run model.mlir --memory-limit 10", "bytes of scratch, but memory_limit is 10"),
        ("run model.mlir --seed -1", "Invalid value for '--seed'"),
        ("bench model.mlir --seconds -1", "Invalid value for '--seconds'"),
        ("bench model.mlir --seconds nan", "nan is not a number"),
        ("verify model.mlir --tolerance nan", "nan is not a number"),
        ("run model.mlir -o nowhere/out.npz", "cannot write nowhere/out.npz: No such file"),
        ("run model.mlir -o .", "not a regular file"),
        ("run model.mlir -o model.mlir", "would overwrite the program"),
    ],
)
def test_mistakes(cli, arguments: str, message: str) -> None:
    status, out, err = cli(arguments, cube(64))
    assert (status, out) == (2, "")
    assert message in err and "Traceback" not in err
    assert os.listdir() == ["model.mlir"]


def test_a_parse_error_keeps_its_caret_in_place(cli) -> None:
    lines = cli("run model.mlir", difference().replace("%x, %y :", "%x, ]" + " " * 90 + ":")).err.splitlines()
    assert lines[0].startswith("error: model.mlir:3:")
    assert lines[1][lines[2].index("^")] == "]"


def test_names_are_neither_markup_nor_terminal_commands(cli) -> None:
    err = cli("run model.mlir", identity("f32", r"[/red][bold]:smile:\1B[2J")).err
    assert r"[/red][bold]:smile:\x1b[2J: f32[]" in err
    assert "cannot read [/x]" in cli("run [/x]").err


def test_a_bug_is_told_apart_from_a_mistake(cli, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(backends.FOUND, "cpu", Backend(lambda graph, options: 1 / 0))
    status, _, err = cli("run model.mlir", difference())
    assert status == 3
    assert "ZeroDivisionError" in err and "a bug in tensorweld" in err


def test_short_work_shows_no_progress(cli, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(display, "QUIET_SECONDS", 3600)
    assert "(after" not in cli("run model.mlir", difference()).err


def test_a_terminal_gets_a_spinner(cli, monkeypatch: pytest.MonkeyPatch) -> None:
    for name, value in {
        "FORCE_COLOR": "1",
        "TTY_COMPATIBLE": "1",
        "TTY_INTERACTIVE": "1",
        "TERM": "xterm",
    }.items():
        monkeypatch.setenv(name, value)
    status, out, err = cli("run model.mlir", difference())
    assert status == 0 and "result0" in out
    assert "generating machine code" in err


def test_a_long_run_shows_progress_and_stops_at_ctrl_c(tmp_path: Path) -> None:
    (tmp_path / "model.mlir").write_text(ENDLESS_ON_NAN)
    np.save(tmp_path / "x.npy", np.float32(np.nan))
    with subprocess.Popen(
        [sys.executable, "-c", WITH_CTRL_C, "run", "model.mlir", "--input", "x=x.npy", "-o", "out.npz"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert any("running (after" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=100) == 130
            assert process.stderr.read().strip() == "interrupted"
        finally:
            process.kill()
    assert sorted(os.listdir(tmp_path)) == ["model.mlir", "x.npy"]


def test_a_range_is_compiled_whole_and_tried_at_its_largest(cli) -> None:
    shapes = "--shape x=1..64x3 --shape y=1..64x3"
    assert "f32[64,3]  agrees" in cli(f"verify model.mlir {shapes}", difference("?x3x")).out
    np.savez("few.npz", x=np.ones((2, 3), np.float32), y=np.ones((2, 3), np.float32))
    assert "f32[2,3]" in cli(f"run model.mlir {shapes} --inputs few.npz").out
    assert "is not a shape" in cli("run model.mlir --shape x=1..x3").err
