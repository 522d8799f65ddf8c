"""Where inputs come from, and how arrays pass through files."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from samples import difference, identity

from tensorweld.cli import inputs as files
from tensorweld.ir.types import DType

X, Y = np.float32([5, 7, 9]), np.float32([1, 2, 3])
RIGHT = "result0  f32[3]  4.0 5.0 6.0\n"


@pytest.mark.parametrize("shape", ["3x", "?x"])
def test_arrays_bind_by_name_or_else_in_order(cli, shape: str) -> None:
    np.savez("named.npz", y=Y, unused=Y, x=X)
    np.savez_compressed("ordered.npz", X, Y)
    np.savez("other.npz", second=X, first=Y)
    np.save("x.npy", X.astype(">f4"))
    np.save("y=.npy", Y)
    for inputs in "s named.npz", "s ordered.npz", "s other.npz", " y=y=.npy --input x=x.npy":
        status, out, err = cli(f"run model.mlir --input{inputs}", difference(shape))
        assert (status, out) == (0, RIGHT)
        assert ("taken in order" in err) == ("other" in inputs)


def test_order_is_not_alphabetical(tmp_path: Path) -> None:
    np.savez(tmp_path / "many.npz", *np.arange(12))
    assert list(files.read_archive(tmp_path / "many.npz").values()) == list(range(12))


def test_random_inputs_are_announced_and_seeded(cli) -> None:
    _, out, err = cli("run model.mlir --shape x=2x3 --shape y=2x3", difference("?x3x"))
    assert "these are random (seed 0): x: f32[2,3], y: f32[2,3]" in err
    again, other = (cli(f"run model.mlir --shape x=2x3 --shape y=2,3 --seed {seed}").out for seed in (0, 1))
    assert again == out != other


@pytest.mark.parametrize("dtype", DType, ids=str)
@pytest.mark.parametrize("shape", ["", "0x", "4x5x"])
def test_every_type_survives_the_files(cli, dtype: DType, shape: str) -> None:
    run = "run model.mlir --backend reference"
    assert cli(f"{run} -o first.npz", identity(f"{shape}{dtype}")).status == 0
    first = files.read_archive(Path("first.npz"))["result0"]
    assert first.dtype == dtype.numpy and not np.any(first != first)
    assert np.load("first.npz")["result0"].view(dtype.numpy).tobytes() == first.tobytes()
    np.save("x.npy", first)
    np.savez("x.npz", x=np.asfortranarray(first) if first.ndim else first)
    for inputs in "--inputs first.npz", "--input x=x.npy", "--inputs x.npz":
        assert cli(f"{run} {inputs} -o second.npz").status == 0
        assert files.read_archive(Path("second.npz"))["result0"].tobytes() == first.tobytes()


def test_one_small_type_is_not_read_as_another(cli) -> None:
    files.write_archive(Path("x.npz"), {"x": np.ones(3, ml_dtypes.int4)})
    assert (
        "must be f8E4M3FN[3], but got i4[3]"
        in cli("run model.mlir --inputs x.npz", identity("3xf8E4M3FN")).err
    )
    np.save("x.npy", np.ones(3, ml_dtypes.bfloat16))
    assert "must be f16[3]" in cli("run model.mlir --input x=x.npy", identity("3xf16")).err


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "'x' has open dimensions: f32[?]\nfix: give its shape, as in --shape x=8"),
        ("--shape x=3y", "'3y' is not a shape"),
        ("--shape x=3x3 --shape y=3", "'x' must be f32[?], but has shape (3, 3)"),
        ("--shape x=99999999999999 --shape y=1", "the inputs take 400,000,000,000,000 bytes"),
        ("--shape z=3", "no input named 'z'"),
        ("--shape x=3 --inputs one.npz", "--shape is for random inputs"),
        ("--inputs one.npz --input x=x.npy", "cannot be used together"),
        ("--input x.npy", "--input takes NAME=FILE.npy"),
        ("--input x=x.npy", "no value is given for 'y'"),
        ("--input x=x.npy --input x=x.npy", "twice for 'x'"),
        ("--input x=x.npy --input y=wide.npy", "the input 'y' must be f32[3], but got f64[3]"),
        ("--input x=x.npy --input y=one.npz", "pass it with --inputs"),
        ("--input x=x.npy --input y=model.mlir", "not in the .npy format"),
        ("--input x=x.npy --input y=cut.npy", "cannot read cut.npy"),
        ("--input x=x.npy --input y=pickled.npy", "pickled Python objects, which are never loaded"),
        ("--input x=x.npy --input y=record.npy", "cannot read record.npy"),
        ("--inputs pickled.npz", "pickled Python objects, which are never loaded"),
        ("--inputs x.npy", "use --input NAME=FILE.npy"),
        ("--inputs one.npz", "no array named 'x', 'y'; it holds 'arr_0'"),
        ("--inputs misspelt.npz", "no array named 'x'; it holds 'y', 'X'"),
        ("--inputs cut.npz", "cannot read cut.npz"),
        ("--inputs missing.npz", "No such file"),
    ],
)
def test_mistakes(cli, options: str, message: str) -> None:
    np.save("x.npy", X)
    np.save("wide.npy", Y.astype(float))
    np.save("pickled.npy", np.array([MakesFolder()]))
    np.save("record.npy", np.array([(MakesFolder(),)], [("field", object)]))
    np.savez("pickled.npz", x=X, y=np.array([MakesFolder()]))
    np.savez("one.npz", X)
    np.savez("misspelt.npz", y=Y, X=X)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    Path("cut.npz").write_bytes(Path("one.npz").read_bytes()[:-30])
    status, _, err = cli(f"run model.mlir {options}", difference("?x"))
    assert status == 2 and message in err
    assert not Path("unpickled").exists()


def test_an_empty_random_input_keeps_to_the_limit_on_shapes(cli) -> None:
    shape = f"0x{10**17}x{10**17}"
    status, _, err = cli(f"run model.mlir --shape x={shape} --shape y={shape}", difference("?x?x?x"))
    assert status == 2 and "is past the limit" in err


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_damaged_file_is_read_or_refused(save, tmp_path: Path) -> None:
    with (path := tmp_path / "data").open("wb") as file:
        save(file, X)
    data, refused = path.read_bytes(), 0
    for index in range(len(data)):
        for byte in b"\0(\xff":
            path.write_bytes(data[:index] + bytes([byte]) + data[index + 1 :])
            try:
                (files.read_array if save is np.save else files.read_archive)(path)
            except files.ArgumentError:
                refused += 1
    assert refused > len(data)


@pytest.mark.parametrize(
    ("failure", "status"), [(OSError(28, "No space left"), 2), (KeyboardInterrupt(), 130)]
)
def test_a_failed_write_leaves_the_old_file(cli, monkeypatch, failure: BaseException, status: int) -> None:
    def fail(descriptor: int) -> None:
        raise failure

    Path("out.npz").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    assert cli("run model.mlir -o out.npz", difference()).status == status
    assert Path("out.npz").read_text() == "old"
    assert sorted(os.listdir()) == ["model.mlir", "out.npz"]


def test_writing_keeps_links_and_permissions(cli) -> None:
    Path("real.npz").touch(0o600)
    Path("link.npz").symlink_to("real.npz")
    assert cli("run model.mlir -o link.npz", difference()).status == 0
    assert list(np.load("real.npz")) == ["result0"]
    assert Path("link.npz").is_symlink() and Path("real.npz").stat().st_mode & 0o777 == 0o600
