"""Stored tensors, external data, and files that are damaged or that change."""

import os
import pickle
import random
import shutil
import subprocess
import sys
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import tensorweld as tw

onnx = pytest.importorskip("onnx")

from onnx import helper, numpy_helper  # noqa: E402
from onnx_models.node_cases import load_model  # noqa: E402
from onnx_models.texts import model, needs_onnx  # noqa: E402

from tensorweld.formats.onnx.model import DTYPES  # noqa: E402

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def lookup(rows):
    """A model that gives rows of a table, and the table."""
    table = np.random.default_rng(0).standard_normal((rows, 256), np.float32)
    proto = model(
        "g (int64[N] i) => (y) <int64[3] s = {0, 16, 16}> { t = Reshape(table, s)  y = Gather(t, i) }"
    )
    proto.graph.initializer.append(numpy_helper.from_array(table, "table"))
    return proto, table.reshape(rows, 16, 16)


def save_apart(folder, location="weights é.bin"):
    proto, table = lookup(100)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "weights é.bin").write_bytes(b"odd" + table.tobytes())
    tensor = proto.graph.initializer[-1]
    onnx.external_data_helper.set_external_data(tensor, location, offset=3)
    tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx", table


def check_rows(executable, table, rows=(0, -1)):
    np.testing.assert_array_equal(executable(list(rows))[0], table[list(rows)])


@pytest.mark.parametrize("raw", [True, False])
@needs_onnx(1, 21)
def test_every_element_type_is_read(raw):
    arrays = {code: np.array([1, 2, 4]).astype(dtype.numpy) for code, dtype in DTYPES.items()}
    arrays |= {code: (-x).astype(x.dtype) for code, x in arrays.items() if DTYPES[code].is_signed}
    tensors = [
        numpy_helper.from_array(x, f"t{code}") if raw else helper.make_tensor(f"t{code}", code, [3], x)
        for code, x in arrays.items()
    ]
    graph = helper.make_graph([], "g", [], [onnx.ValueInfoProto(name=x.name) for x in tensors], tensors)
    results = tw.compile(load_model(helper.make_model(graph)))()
    assert [(x.dtype, x.tolist()) for x in results] == [(x.dtype, x.tolist()) for x in arrays.values()]


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_tensor_is_read(indices):
    proto = model("g () => (y) { y = Identity(w) }")
    parts = numpy_helper.from_array(np.float32([7, 8]), "w"), numpy_helper.from_array(np.int64(indices))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert tw.compile(load_model(proto), "reference")()[0].tolist() == [[0, 7, 0], [0, 0, 8]]


@pytest.mark.parametrize("as_node", [False, True])
def test_large_weights_stay_in_the_model_file(tmp_path, as_node):
    proto, table = lookup(10_000)
    if as_node:
        proto.graph.node.insert(
            0, helper.make_node("Constant", [], ["table"], value=proto.graph.initializer.pop())
        )
    path, data = tmp_path / "model.onnx", proto.SerializeToString()
    path.write_bytes(data)
    load_model(lookup(1)[0])  # Imports what it needs.
    tracemalloc.start()
    program = tw.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 10
    path.unlink()
    check_rows(tw.compile(program), table)
    path.write_bytes(data[:-100_000])
    with pytest.raises(tw.TensorweldError, match="cut short"):
        tw.load(path)


def test_weights_that_are_overwritten_are_noticed(tmp_path):
    path, table = save_apart(tmp_path)
    program = tw.load(path)
    executable = tw.compile(program)
    check_rows(executable, table)
    (tmp_path / "weights é.bin").write_bytes(b"")
    check_rows(executable, table)
    with pytest.raises(tw.TensorweldError, match="has changed since it was loaded"):
        check_rows(tw.compile(program, "reference"), table)


def save_whole(folder):
    proto, table = lookup(10_000)
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx", table


def save_as_program(folder):
    path, table = save_apart(folder / "source")
    tw.load(path).save(folder / "model.tw", shapes=[{"i": (2,)}, {"i": (3,)}])
    shutil.rmtree(path.parent)
    return folder / "model.tw", table


def largest_file(folder):
    return max(folder.iterdir(), key=os.path.getsize)


def overwrite(path):
    """Changes some weights, and leaves the file's size and time as they were."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2)
        file.write(bytes(64))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def before_read(monkeypatch, number, action):
    """Gives the offsets of all reads so far."""
    offsets, read = [], os.preadv

    def counted(descriptor, buffers, offset):
        if len(offsets) == number:
            action()
        offsets.append(offset)
        return read(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", counted)
    return offsets


SAVERS = pytest.mark.parametrize("save", [save_apart, save_whole, save_as_program])


@SAVERS
def test_other_weights_never_reach_the_cache_under_the_old_digest(save, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "model").mkdir()
    path, table = save(folder)
    program, data = tw.load(path), largest_file(folder).read_bytes()
    overwrite(largest_file(folder))
    for use in lambda: check_rows(tw.compile(program), table), lambda: pickle.dumps(program._source):
        with pytest.raises(tw.TensorweldError, match="has changed since it was loaded"):
            use()
    largest_file(folder).write_bytes(data)
    check_rows(tw.compile(program), table, (len(table) // 2 - 1, len(table) // 2))


@pytest.mark.parametrize("save", [save_apart, save_as_program])
def test_a_file_may_be_cut_short_before_any_read(save, tmp_path, monkeypatch):
    path, table = save(tmp_path)
    with monkeypatch.context() as patch:
        reads = before_read(patch, None, None)
        check_rows(tw.compile(tw.load(path), "reference"), table)
    weights = largest_file(tmp_path)
    data = weights.read_bytes()
    assert len(reads) > 3
    for number in range(len(reads)):
        weights.write_bytes(data)
        with monkeypatch.context() as patch, pytest.raises(tw.TensorweldError, match=r"changed|cut short"):
            before_read(patch, number, lambda: weights.write_bytes(b""))
            check_rows(tw.compile(tw.load(path), "reference"), table)


def test_the_files_of_two_exports_are_not_mixed(tmp_path, monkeypatch):
    def export(folder, number):
        proto = model("g () => (y) { y = Sub(a, b) }")
        proto.graph.initializer.extend(numpy_helper.from_array(np.float32([number]), name) for name in "ab")
        folder.mkdir(exist_ok=True)
        options = {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 0}
        onnx.save(proto, folder / "model.onnx", **options)

    export(tmp_path / "old", 1)
    export(tmp_path / "new", 2)
    before_read(monkeypatch, 3, lambda: [(tmp_path / "new" / x).replace(tmp_path / "old" / x) for x in "ab"])
    with pytest.raises(tw.TensorweldError, match="old/a has changed"):
        tw.load(tmp_path / "old" / "model.onnx")


def test_text_that_is_written_while_it_is_read_is_refused(tmp_path, monkeypatch):
    path, read = tmp_path / "model.txt", Path.read_bytes
    path.write_text(str(load_model(model("g (float[2] x) => (y) { y = Neg(x) }"))))
    assert repr(tw.load(path)) == "<tensorweld.Program(x: f32[2])>"
    monkeypatch.setattr(Path, "read_bytes", lambda self: (read(self), self.write_text("// Again"))[0])
    with pytest.raises(tw.TensorweldError, match="has changed"):
        tw.load(path)


@SAVERS
def test_a_pickled_source_needs_no_file(save, tmp_path):
    path, table = save(tmp_path)
    source = tw.load(path)._source
    shutil.rmtree(tmp_path)
    script = """
import pickle, sys, tensorweld as tw
source = pickle.loads(pickle.dumps(pickle.load(sys.stdin.buffer)))
sys.stdout.buffer.write(tw.compile(tw.Program(source), "reference")(i=[7, -1, 3])[0].tobytes())
"""
    data = pickle.dumps(source)
    assert len(data) < 1.1 * table.nbytes
    done = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True)
    assert (done.stderr, done.stdout) == (b"", table[[7, -1, 3]].tobytes())


def test_a_snapshot_in_the_hugging_face_cache_is_read(tmp_path):
    _, table = save_apart(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "abc" / "onnx"
    snapshot.mkdir(parents=True)
    for number, name in enumerate(["model.onnx", "weights é.bin"]):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / str(number))
        (snapshot / name).symlink_to(f"../../../blobs/{number}")
    check_rows(tw.compile(tw.load(snapshot / "model.onnx"), "reference"), table)


def test_external_data_cannot_leave_the_folder(tmp_path):
    outside = save_apart(tmp_path / "other")[0].with_name("weights é.bin")
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "link").symlink_to(outside)
    (folder / "linked").symlink_to(outside.parent)
    for location in str(outside), f"../other/{outside.name}", "link", f"linked/{outside.name}", "a\0":
        with pytest.raises(tw.TensorweldError, match="the model's folder"):
            tw.load(save_apart(folder, location)[0])


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("weights é.bin", None, "weights é.bin, which is missing"),
        ("weights é.bin", b"abcd", "weights é.bin is cut short"),
        ("weights é.bin", LFS, "weights é.bin is a Git LFS pointer"),
        ("weights é.bin", os.mkfifo, "not a regular file"),
        ("model.onnx", LFS, "model.onnx is a Git LFS pointer"),
        ("model.onnx", b"", "it is empty"),
        ("model.onnx", b"<!DOCTYPE html>", "web page"),
        ("model.onnx", b"\x08\x07\x3a\x7fabc", "cut short"),
        ("model.onnx", None, "No such file"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, contents, message):
    path, _ = save_apart(tmp_path)
    (tmp_path / name).unlink()
    if contents is not None:
        contents(tmp_path / name) if callable(contents) else (tmp_path / name).write_bytes(contents)
    with pytest.raises(tw.TensorweldError, match=message):
        tw.load(path)


def test_a_damaged_model_raises_only_tensorweld_errors(tmp_path):
    data = model("""
    g (float[2, 4] x, int64[2] i) => (y) <int64[2] s = {4, 2}, int64 n = {3}, float[2] w = {1, 2}> {
      r = Reshape(x, s)  t = Transpose <perm = [1, 0]> (r)  e = Gather <axis = 1> (t, i)
      y = Loop (n, "", e) <body = b (k, c, v) => (c, u) { m = Mul(v, w)  u = Softmax <axis = -1> (m) }>
    }""").SerializeToString()
    generator, path = random.Random(0), tmp_path / "model.onnx"
    for _ in range(600):
        damaged = bytearray(data)
        damaged[generator.randrange(len(data))] = generator.choice([0, 1, 2, 255, generator.randrange(256)])
        path.write_bytes(damaged)
        with suppress(tw.TensorweldError):
            text = str(tw.load(path))
            assert "func.func" in text or text.startswith("// An ONNX model")  # A dimension may now be open.
