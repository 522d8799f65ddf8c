import numpy as np
import pytest
from passes.networks import Net

import tensorweld as tw
from tensorweld.cli.main import USER_ERROR, exit_status
from tensorweld.ir.printer import print_graph


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net((8, 64))
    (tmp_path / "model.mlir").write_text(print_graph(net.graph(net.dense(net.input, 32)), ["x"]))
    return net.draw(48, 64)


def test_it_reports_and_saves_what_python_would(rows, capsys):
    np.savez("joined.npz", x=rows[:24])
    np.savez("stacked.npz", x=rows[24:].reshape(3, 8, 64))
    options = "--calibration joined.npz --calibration stacked.npz --mode static --threads 1 -o small.tw"
    assert exit_status(["quantize", "model.mlir", *options.split()]) == 0
    printed = capsys.readouterr()
    assert "int8 static" in printed.out and "whole program" in printed.out and "wrote small.tw" in printed.err
    expected = tw.quantize(tw.load("model.mlir"), np.split(rows, 6), mode="static")
    assert str(tw.load("small.tw")) == str(tw.parse(str(expected)))
    assert exit_status(["verify", "small.tw"]) == 0


def test_without_data_scales_are_dynamic(rows, capsys):
    assert exit_status(["quantize", "model.mlir", "--threads", "1"]) == 0
    printed = capsys.readouterr()
    assert "int8 dynamic" in printed.out and "nothing was saved" in printed.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--calibration ragged.npz", "must be f32[8,64], but has shape (9, 64)"),
        ("--calibration empty.npz", "calibration data is empty"),
        ("--calibration nan.npz", "batch 0: the input 'x' holds NaN"),
        ("--calibration missing.npz", "cannot read missing.npz"),
        ("--mode static", "needs calibration data"),
        ("-o model.mlir", "own format"),
        ("-o missing/small.tw", "cannot write"),
    ],
)
def test_mistakes_are_explained(rows, capsys, options, message):
    for name, array in ("ragged", rows[:9]), ("empty", np.zeros((0, 8, 64), "f4")), ("nan", rows * np.nan):
        np.savez(name, x=array)
    assert exit_status(["quantize", "model.mlir", *options.split()]) == USER_ERROR
    assert message in capsys.readouterr().err
