"""`tensorweld build` and `tw.build`: their options, their refusals and the files that they leave."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from aot.networks import (
    contents,
    normal,
    program_of,
    save_mlp,
    save_reshape_by_input,
    scaling,
    self_test,
    shell,
)
from samples import ROOT
from targets.toolchains import require

import tensorweld as tw
from tensorweld.aot import objects
from tensorweld.cli.main import exit_status
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.tensor import Tensor


def test_the_manuals_commands_work(tmp_path):
    """A C or JavaScript block is the file that its first line names."""
    pytest.importorskip("onnx")
    require("cc", "node", "wasm-ld")
    save_mlp(tmp_path / "model.onnx", ("batch", 784))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = ""
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/ahead-of-time.md").read_text(), re.S):
        if kind in ("c", "js"):
            (tmp_path / re.match(r"// (\S+)", block)[1]).write_text(block)
        elif kind == "sh":
            printed += shell(tmp_path, "bash", "-ec", block, env=os.environ | {"PATH": path})
        elif kind == "python":
            shell(tmp_path, sys.executable, "-c", block)
    (y,) = tw.compile(tw.load(tmp_path / "model.onnx"), "reference")(np.full((1, 784), 0.5, np.float32))
    rows = re.findall(r"^scores: (.*)", printed, re.M)
    assert len(rows) == 4
    for row in rows:
        np.testing.assert_allclose(np.array(row.split(), float), y[0], atol=1e-3)
    assert printed.count("net: passed") == 2


@pytest.mark.parametrize("options", [["--shared"], ["--target", "wasm32", "--weights", "file"]], ids=" ".join)
def test_builds_are_reproducible(options, models, tmp_path):
    require("cc")
    for seed in "1", "2":
        folder = tmp_path / f"é {seed}"
        folder.mkdir()
        (folder / f"{seed}.onnx").write_bytes(models["lstm"].read_bytes())
        command = sys.executable, "-m", "tensorweld", "build", folder / f"{seed}.onnx", "-o", folder / "out"
        shell(
            folder, *command, *options, env=os.environ | {"PYTHONHASHSEED": seed, "TENSORWELD_THREADS": seed}
        )
    assert contents(tmp_path / "é 1/out") == contents(tmp_path / "é 2/out")


def test_inputs_give_their_shapes_and_feed_the_self_test(models, tmp_path, capsys):
    np.savez(tmp_path / "data.npz", x=normal(0, 5, 96))
    command = ["build", str(models["open"]), "--inputs", str(tmp_path / "data.npz"), "-o", str(tmp_path)]
    assert exit_status([*command, "--name", "one"]) == 0
    assert re.search(r"in_x +f32\[5,96\]", capsys.readouterr().out)
    assert exit_status([*command, "--shape", "x=5x96@a", "--shape", "x=1x96@b"]) == 0
    assert self_test(tmp_path).stdout == "net_a: passed\nnet_b: passed\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", r"open dimensions: f32\[\?,96\]\nfix: .* --shape x=1x96"),
        ("--shape x=1x96 --shape x=2x96", "twice for 'x'\nfix: .*label"),
        ("--shape x=1x96@a --shape x=2x96@A", "two sets"),
        ("--shape x=1x96@a_b", "cannot name a set"),
        ("--shape x=1x95", r"must be f32\[\?,96\]"),
        ("--shape y=1x96", "no input named 'y'"),
        ("--shape x=-1x96", "takes NAME=1x128"),
        ("--shape x=1x96 --name 3d", "cannot start a C identifier"),
        ("--shape x=1x96 --name ../net", "cannot start a C identifier"),
        ("--shape x=1x96 --name stdint", "would clash"),
        ("--shape x=1x96 --target vax", "no target 'vax'"),
        ("--shape x=1x96 --target wasm32 --cpu native", "cannot run code for wasm32"),
        ("--shape x=1x96 --target wasm32 --shared", "no shared libraries"),
        ("--shape x=1x96 --target arm64-apple-ios --shared", "needs a C compiler for arm64-apple-ios"),
        ("--shape x=1x96 --threads 0", "threads must be"),
        ("--shape x=1x96 --memory-limit 0", "at least 64 bytes"),
    ],
)
def test_mistakes_are_explained_and_leave_nothing(options, message, models, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    assert exit_status(["build", str(models["open"]), "-o", str(tmp_path / "a/b"), *options.split()]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"program": "model.onnx"}, "takes a Program"),
        ({"folder": 3}, "must be a path"),
        ({"folder": __file__}, "not a folder"),
        ({"shapes": [100]}, "shapes must map"),
        ({"shapes": {"x": 100}}, "tuple of sizes"),
        ({"inputs": np.zeros(100)}, "list of arrays"),
        ({"inputs": [np.zeros(100, np.complex64)]}, "f32"),
        ({"weights": "files"}, "'embed' or 'file'"),
        ({"shared": "yes"}, "False or True"),
    ],
)
def test_wrong_arguments_are_explained(options, message, tmp_path):
    with pytest.raises(tw.TensorweldError, match=message):
        tw.build(**{"program": scaling(), "folder": tmp_path} | options)


def test_inputs_too_large_for_this_machine_only_stop_the_self_test(tmp_path):
    program = program_of(
        lambda b, x: [Tensor(b, b.slice_axis(x.value, 0, 0, 1))], TensorType(DType.F32, (2**40,))
    )
    with pytest.raises(tw.TensorweldError, match="--no-self-test"):
        tw.build(program, tmp_path)
    assert tw.build(program, tmp_path, self_test=False)


def test_a_shape_may_not_depend_on_an_inputs_value(tmp_path):
    pytest.importorskip("onnx")
    with pytest.raises(tw.TensorweldError, match=r"value of the input 'to'\nfix: .*as a constant"):
        tw.build(tw.load(save_reshape_by_input(tmp_path / "model.onnx")), tmp_path)


def test_a_failed_build_leaves_the_last_one_whole(tmp_path, monkeypatch):
    tw.build(scaling(), tmp_path)
    before = contents(tmp_path)
    monkeypatch.setenv("CC", "false")
    with pytest.raises(tw.TensorweldError, match="linking failed"):
        tw.build(scaling(7), tmp_path, shared=True)
    assert contents(tmp_path) == before

    def replace(source, destination, real=os.replace):
        if source.parent.name == "new" and source.name == "tensorweld_pool.c":
            raise KeyboardInterrupt
        real(source, destination)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        tw.build(scaling(7), tmp_path, weights="file")
    assert contents(tmp_path) == before


def test_without_a_wasm_linker_the_command_is_shown(tmp_path, monkeypatch):
    monkeypatch.setattr(objects, "find_wasm_linker", lambda: None)
    with pytest.warns(RuntimeWarning, match="run: wasm-ld .* -o net.wasm"):
        files = tw.build(scaling(), tmp_path, target="wasm32", self_test=False)
    assert [path.name for path in files] == ["net.cmake", "net.h", "net.mjs", "net.o"]


def test_a_numpy_function_can_be_built(tmp_path):
    table = normal(0, 6, 4)
    tw.build(tw.jit(lambda rows: np.tanh(table[rows])).lower(np.zeros(3, np.int64)), tmp_path, cpu="native")
    assert self_test(tmp_path).stdout == "net: passed\n"
    assert re.search(r"case 1: .*test_build_command\.py", (tmp_path / "net.h").read_text())


def test_the_targets_are_listed(capsys):
    assert exit_status(["targets"]) == 0
    assert "--target wasm32" in capsys.readouterr().out


@pytest.mark.parametrize("file", ["net.h", "net.o", "net.cmake", "net_weights.bin", "tensorweld_pool.c"])
def test_a_file_that_no_build_wrote_is_not_overwritten(file, tmp_path):
    (tmp_path / file).write_text("/* Mine. The others are Written by tensorweld. */")
    before = contents(tmp_path)
    with pytest.raises(tw.TensorweldError, match=f"would overwrite .*{file}, which tensorweld did not write"):
        tw.build(scaling(), tmp_path, weights="file", self_test=False)
    assert contents(tmp_path) == before


def test_the_users_own_object_and_library_are_not_overwritten(tmp_path):
    tw.build(scaling(), tmp_path, self_test=False)
    (tmp_path / "mine.c").write_text("int net_predict(void) { return 0; }")
    shell(tmp_path, "cc", "-shared", "-fPIC", "mine.c", "net.o", "-o", "libnet.so")
    shell(tmp_path, "cc", "-c", "mine.c", "-o", "other.o")
    for name, file in ("net", "libnet.so"), ("other", "other.o"):
        with pytest.raises(tw.TensorweldError, match=f"would overwrite .*{file},"):
            tw.build(scaling(), tmp_path, name=name, shared=True, self_test=False)


@pytest.mark.filterwarnings("ignore:.*wasm-ld")
@pytest.mark.parametrize(
    "options", [{"shared": True, "weights": "file"}, {"target": "wasm32"}, {"target": "arm64-apple-ios"}]
)
def test_a_build_replaces_an_earlier_one(options, tmp_path):
    tw.build(scaling(), tmp_path / "again", **options)
    for folder in "again", "once":
        tw.build(scaling(7), tmp_path / folder, **options)
    assert contents(tmp_path / "again") == contents(tmp_path / "once")
