import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from passes.networks import Net

import tensorweld as tw
from tensorweld.errors import ArgumentError, ParseError, UnsupportedError
from tensorweld.formats.saved.symbolic import CLASSES, saved_fields
from tensorweld.formats.source import GraphSource
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType

OPEN = """
func.func @main(%x: tensor<?xf32> loc("x")) -> tensor<?xf32> {
  %y = stablehlo.add %x, %x : tensor<?xf32>
  return %y : tensor<?xf32>
}"""


def giving(*arrays):
    b = Builder()
    return tw.Program(GraphSource(b.finish([b.constant(x) for x in arrays]), []))


def reloaded(program, path, **options):
    program.save(path, **options)
    return tw.load(path)


def run(program, *arguments):
    return tw.compile(program, "reference")(*arguments)


@pytest.fixture
def saved(tmp_path):
    giving(np.arange(300, dtype=np.float32)).save(tmp_path / "a model é.tw")
    return tmp_path / "a model é.tw"


def test_every_type_keeps_its_bits_dense_or_sparse(tmp_path):
    random, arrays = np.random.default_rng(0), []
    for dtype in DType:
        bits = random.integers(0, 1 << min(dtype.bits, 8), (7, 19, dtype.itemsize), np.uint8)
        arrays += [x.view(dtype.numpy)[..., 0] for x in (bits, bits * (random.random((7, 19, 1)) < 0.1))]
    arrays += [np.where(np.arange(99) == 5, -0.0, 0.0), np.zeros(70, np.int8), np.zeros((0, 3))]
    for got, want in zip(run(reloaded(giving(*arrays), tmp_path / "a.tw")), arrays, strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())


def test_narrow_and_mostly_zero_weights_are_small(tmp_path):
    random = np.random.default_rng(0)
    nibbles = random.integers(-8, 8, 40_000).astype(DType.I4.numpy)
    sparse = np.where(random.random(40_000) < 0.1, np.float32(3), np.float32(0))
    for array in nibbles, random.integers(0, 4, 80_000).astype(DType.U2.numpy), sparse:
        giving(array).save(tmp_path / "a.tw")
        assert (tmp_path / "a.tw").stat().st_size < 22_000


def test_a_network_gives_the_same_bits_and_keeps_its_names(tmp_path):
    net = Net((2, 4, 6, 6))
    source = GraphSource(net.graph(net.dense(net.conv(net.input, 8), 20)), ['the "image"'])
    source.result_names = ("scores",)
    program, x = tw.Program(source), net.example()
    loaded = reloaded(reloaded(program, tmp_path / "a.tw"), tmp_path / "a.tw")
    assert loaded._source.result_names == ("scores",)
    np.testing.assert_array_equal(tw.compile(loaded)(**{'the "image"': x}), tw.compile(program)(x))
    np.testing.assert_array_equal(run(tw.parse(str(loaded)), x), run(program, x))


def test_a_function_may_have_the_name_of_a_weight(tmp_path):
    b = Builder()
    own = b.region([], lambda inner: [inner.constant(np.arange(100.0))])
    results = [b.constant(-np.arange(100.0)), *b.node(ops.Call("weights_0"), [], [own])]
    loaded = reloaded(tw.Program(GraphSource(b.finish(results), [])), tmp_path / "a.tw")
    np.testing.assert_array_equal(run(loaded), [-np.arange(100.0), np.arange(100.0)])


def test_open_text_stays_open(tmp_path):
    loaded = reloaded(tw.parse(OPEN), tmp_path / "a.tw")
    assert run(loaded, np.ones(5, np.float32))[0].tolist() == [2] * 5


def test_named_shapes_are_saved_and_others_refused(tmp_path):
    loaded = reloaded(tw.parse(OPEN), tmp_path / "a.tw", shapes=[{"x": (2,)}, {"x": [3]}])
    loaded = reloaded(loaded, tmp_path / "b.tw")
    assert [run(loaded, np.ones(size, np.float32))[0].sum() for size in (2, 3)] == [4, 6]
    assert repr(tw.parse(str(loaded))) == "<tensorweld.Program(x: f32[2])>"
    with pytest.raises(ArgumentError, match=r"saved for \(f32\[2\]\) and \(f32\[3\]\), but not for \(f32\[4"):
        run(loaded, np.ones(4, np.float32))


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("a.onnx", None, "own format"),
        ("missing/a.tw", None, "cannot write"),
        (".", None, "not a regular file"),
        ("a.tw", [], "shapes cannot be"),
        ("a.tw", [{"y": (2,)}], "no input named 'y'"),
        ("a.tw", [{}], "no shape is given for 'x'"),
        ("a.tw", {"x": (-1,)}, "is not a shape"),
        ("a.tw", {"x": (2, 2)}, r"must be f32\[\?\]"),
    ],
)
def test_a_bad_request_writes_nothing(tmp_path, name, shapes, message):
    with pytest.raises(ArgumentError, match=message):
        tw.parse(OPEN).save(tmp_path / name, shapes=shapes)
    assert not list(tmp_path.iterdir())


def test_damage_is_noticed(saved):
    whole = saved.read_bytes()
    flipped = (
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (13, 21, 29, 70, 900, len(whole) - 3)
    )
    for data in (*flipped, whole[:20], whole[:500], whole[:-1]):
        saved.write_bytes(data)
        with pytest.raises(ParseError, match="is damaged"):
            tw.load(saved)


@pytest.mark.parametrize("change", [{"weights": {}}, {"programs": []}, {"inputs": [["x", "f33"]]}])
def test_a_wrong_index_is_refused(saved, change):
    whole = saved.read_bytes()
    (offset,) = struct.unpack_from("<Q", whole, 12)
    index = json.dumps(json.loads(whole[offset:]) | change).encode()
    saved.write_bytes(
        whole[:20] + struct.pack("<QI", len(index), zlib.crc32(index)) + whole[32:offset] + index
    )
    with pytest.raises(ParseError, match="is damaged"):
        tw.load(saved)


def test_a_later_version_is_refused(saved):
    saved.write_bytes(saved.read_bytes().replace(b"\r\n\x01", b"\r\n\x03", 1))
    with pytest.raises(UnsupportedError, match="version 3"):
        tw.load(saved)


def test_version_2_opens_for_ever():
    """Never write this file again. It gives `x[x > 0]`, and the running sums of `x` from its second element."""
    executable = tw.compile(tw.load(Path(__file__).with_name("version_2.tw")), "reference")
    assert [y.tolist() for y in executable(np.float32([3, -1, 2, 5]))] == [[3, 2, 5], [-1, 1, 6]]


def test_the_fields_of_saved_ops_do_not_change():
    """Files list them in order. A change needs a new version of the format, and a reader for the old one."""
    fields = {name: saved_fields(kind) for name, kind in CLASSES.items()}
    assert "; ".join(" ".join([name, *own]) for name, own in fields.items() if own) == (
        "Apply fn; Assert number; Bitcast dtype; Broadcast shape axes; Call name; Check failures; Compare"
        " direction total; Concatenate axis; Convert dtype; Convolution sliding feature_groups "
        "batch_groups; Dot lhs_contract rhs_contract lhs_batch rhs_batch; DynamicSlice sizes; Fft kind "
        "lengths; For carried"
        " most_steps; Gather axes sizes; Iota type axis; Pad low high interior; Reduce axes; ReduceWindow"
        " window sliding; Reshape shape; Reverse axes; Scatter axes; SizeValue size; Slice starts limits "
        "strides; Sort axis; TopK k; Transpose axes; While carried; TensorType dtype shape; Location file"
        " line column text; Failure fault problem where fix; IndexAxes window collapsed indexed vector "
        "operand_batch indices_batch; Sliding strides low high input_dilation window_dilation"
    )


def test_version_1_opens_for_ever():
    """Never write this file again: users have ones like it."""
    dense, nibbles, sparse = run(tw.load(Path(__file__).with_name("version_1.tw")))
    np.testing.assert_array_equal(dense, np.arange(1, 65, dtype=np.float32).reshape(8, 8))
    np.testing.assert_array_equal(nibbles.astype(int), np.arange(65) % 16 - 8)
    np.testing.assert_array_equal(sparse, np.diag(np.arange(-4, 6, dtype=np.int16)))
