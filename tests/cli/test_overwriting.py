"""No command writes over a file that it reads."""

import os
from pathlib import Path

import numpy as np
import pytest
from aot.networks import save_mlp
from samples import identity

from tensorweld.driver.loading import weight_files

onnx = pytest.importorskip("onnx")


def everything() -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def model(cli) -> None:
    whole = onnx.load(save_mlp(Path("m.onnx")))
    onnx.save(whole, "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    np.save("x.npy", x := np.ones((3, 20), np.float32))
    np.savez("x.npz", x=x)
    os.symlink("weights.bin", "soft")
    os.link("x.npz", "hard")
    os.mkdir("folder")


@pytest.mark.parametrize(
    ("arguments", "role"),
    [
        ("run m.onnx -o weights.bin", "a part of the model"),
        ("run m.onnx -o soft", "a part of the model"),
        ("run m.onnx -o folder/../m.onnx", "the program"),
        ("run m.onnx -o missing/../weights.bin", "a part of the model"),
        ("run m.onnx --inputs x.npz -o hard", "an input"),
        ("run m.onnx --input x=x.npy -o ./x.npy", "an input"),
        ("explain m.onnx -o weights.bin", "a part of the model"),
        ("explain m.onnx --inputs hard -o x.npz", "an input"),
        ("quantize m.onnx -o soft", "a part of the model"),
        ("quantize m.onnx --calibration x.npz -o x.npz", "an input"),
        ("prune m.onnx --test x.npz -o hard", "an input"),
    ],
)
def test_an_output_may_not_be_something_that_is_read(cli, model, arguments: str, role: str) -> None:
    before = everything()
    status, _, message = cli(arguments)
    assert status == 2 and f"would overwrite {role}" in message
    assert everything() == before


def test_earlier_results_are_replaced(cli, model) -> None:
    Path("out.npz").write_text("stale")
    assert cli("run m.onnx --inputs x.npz -o out.npz").status == 0
    assert np.load("out.npz")["y"].shape == (3, 10)


def test_weights_are_found_inside_subgraphs(tmp_path: Path) -> None:
    tensor = onnx.TensorProto(external_data=[onnx.StringStringEntryProto(key="location", value="deep.bin")])
    branch = onnx.helper.make_graph([onnx.helper.make_node("Constant", [], ["c"], value=tensor)], "b", [], [])
    graph = onnx.helper.make_graph([onnx.helper.make_node("If", [], [], then_branch=branch)], "g", [], [])
    (tmp_path / "m.onnx").write_bytes(onnx.helper.make_model(graph).SerializeToString())
    assert weight_files(tmp_path / "m.onnx") == [tmp_path / "deep.bin"]


def test_a_saved_model_is_its_own_files_and_not_all_of_its_folder(tmp_path: Path) -> None:
    own = {"saved_model.pb", "fingerprint.pb", "variables/variables.index", "assets/words.txt"}
    for name in *own, "results.npz":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for path in tmp_path, tmp_path / "saved_model.pb":
        assert set(weight_files(path)) == {tmp_path / name for name in own}


def test_a_dump_spares_the_program_and_files_that_are_not_its_own(cli) -> None:
    assert cli("run model.mlir --dump ir", identity("3xf32")).status == 0
    first, before = min(Path("ir").iterdir()), everything()
    assert "the dump would overwrite the program" in cli(f"run {first} --dump ir").err
    assert everything() == before
    first.write_text("mine")
    assert "which is not from a dump" in cli("run model.mlir --dump ir").err
    assert first.read_text() == "mine"
