"""The dump, and the printers of the plan, the buffers and the loops."""

import re
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from tuning.scheduled import LOOP, inputs, softmax

import tensorweld as tw
from tensorweld.errors import ArgumentError


def dumped(folder: Path) -> dict[str, str]:
    return {path.stem.partition("-")[2]: path.read_text() for path in sorted(folder.iterdir())}


def test_every_stage_is_written_in_order(tmp_path: Path) -> None:
    tw.compile(tw.parse(LOOP), dump=tmp_path / "new" / "folder")
    files = dumped(tmp_path / "new" / "folder")
    assert [*files][:4] == ["input", "expand_composites", "inline_calls", "compute_with_integers"]
    assert [*files][-4:] == ["plan", "buffers", "loops", "llvm"]
    assert "@double" in files["input"]
    assert "@double" not in files["inline_calls"]
    result = tw.compile(tw.parse(files["simplify"]))(np.ones((64, 64), np.float32), np.int32(2))
    assert (result[0] == 4).all()
    llvm.parse_assembly(files["llvm"]).verify()


def test_the_printers_agree_on_the_kernels(tmp_path: Path) -> None:
    tw.compile(tw.parse(LOOP), dump=tmp_path, pins={"@double/%0": "materialise"})
    files = dumped(tmp_path)
    numbers = re.findall(r"kernel (\d+):", files["plan"])
    assert numbers == re.findall(r"kernel (\d+):", files["buffers"])
    assert numbers == re.findall(r"^kernel(\d+),", files["loops"], re.MULTILINE)
    assert re.search(r"body:.*materialise v\d+: f32\[64,64\] = map abs", files["plan"], re.DOTALL)
    assert re.search(r"s\d+: 16,384 bytes at arena\+0, ticks \d+ to \d+", files["buffers"])
    assert re.search(r"repeat:.*break if.*: f32x\d+ = abs\(x\d+\)", files["loops"], re.DOTALL)


def test_routines_are_printed(tmp_path: Path) -> None:
    tw.compile(tw.parse(softmax().replace("exponential", "sine")), dump=tmp_path)
    assert re.search(r"rarely\(routine0, .*\nroutine0\(.*\n  return x", dumped(tmp_path)["loops"], re.DOTALL)


def test_only_an_earlier_dump_is_replaced(tmp_path: Path) -> None:
    tw.compile(tw.parse(LOOP), dump=tmp_path)
    (plan,) = tmp_path.glob("*-plan.txt")
    (tmp_path / "98-stale.txt").write_text(plan.read_text())
    (tmp_path / "99-notes.txt").write_text("mine")
    tw.compile(tw.parse(softmax()), dump=tmp_path)
    assert len(list(tmp_path.glob("*-plan.txt"))) == 1
    assert "stale" not in dumped(tmp_path)
    assert dumped(tmp_path)["notes"] == "mine"


def test_each_shape_has_a_folder(tmp_path: Path) -> None:
    executable = tw.compile(tw.parse(softmax("?")), dump=tmp_path)
    for rows, size in (3, 3), (5, "x.shape[0]"):
        executable(inputs(rows))
        assert f"f32[{size},256]" in dumped(tmp_path / str(rows))["plan"]


def test_mistakes(tmp_path: Path) -> None:
    (tmp_path / "file").touch()
    with pytest.raises(ArgumentError, match="cannot dump to"):
        tw.compile(tw.parse(LOOP), dump=tmp_path / "file")
    with pytest.raises(ArgumentError, match="dump must be the path of a folder"):
        tw.compile(tw.parse(LOOP), dump=True)
