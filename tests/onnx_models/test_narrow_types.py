"""Types narrower than a byte, and GGUF's packed blocks."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.backends.cpu.compiler import generate
from tensorweld.formats.onnx import onnx_source
from tensorweld.formats.onnx.layers.packed import FORMATS
from tensorweld.formats.onnx.model import CODES
from tensorweld.ir.types import DType
from tensorweld.target import host_target

onnx = pytest.importorskip("onnx")

from onnx import helper, numpy_helper  # noqa: E402
from onnx.reference import ReferenceEvaluator  # noqa: E402
from onnx_models.node_cases import load_model  # noqa: E402
from onnx_models.texts import compiled, floats, model, needs_opset  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
needs_packed = pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="this onnx is too old")


@pytest.mark.parametrize("dtype", [DType.I2, DType.U2, DType.F4E2M1FN], ids=str)
@pytest.mark.parametrize("is_raw", [False, True])
@needs_opset(25)
def test_every_value_is_read_from_a_last_byte_that_is_not_full(dtype, is_raw):
    x = (np.arange(21, dtype=np.uint8) % (1 << dtype.bits)).view(dtype.numpy).reshape(3, 7)
    stored = numpy_helper.from_array(x, "x") if is_raw else helper.make_tensor("x", CODES[dtype], x.shape, x)
    proto = model("main () => (float[3, 7] y) { y = Cast<to = 1>(x) }", 25)
    proto.graph.initializer.append(stored)
    (y,) = tw.compile(load_model(proto), threads=1)()
    assert y.tobytes() == x.astype(np.float32).tobytes()


@pytest.mark.parametrize(
    ("name", "cast", "quantized"),
    [
        ("int2", [1, -2, -1, 1, 1, -2, -1, 0, 0], [-2, -2, -1, 0, 1, 1, 1, 1, -2]),
        ("uint2", [1, 2, 3, 1, 1, 2, 3, 0, 0], [0, 0, 0, 0, 1, 2, 2, 3, 0]),
        ("int4", [-3, -2, -1, 1, 1, 2, 3, 0, 0], [-8, -2, -1, 0, 1, 2, 2, 7, -8]),
        ("float4e2m1", *[[-6, -1.5, -0.5, 0.5, 1, 1.5, 2, 6, 6]] * 2),
    ],
)
@needs_opset(25)
def test_rounding_range_and_nan_are_those_of_onnx_runtime(name, cast, quantized):
    code = onnx.TensorProto.DataType.Value(name.upper())
    text = f"""main (float[9] x) => ({name}[9] y, {name}[9] z) <float one = {{1}}> {{
        y = Cast<to = {code}>(x)
        z = QuantizeLinear<output_dtype = {code}>(x, one)
    }}"""
    results = compiled(text, opset=25)(floats(-99, -1.5, -0.6, 0.5, 0.75, 1.5, 2.5, np.inf, np.nan))
    assert [y.astype(float).tolist() for y in results] == [cast, quantized]


def unpacking(format, shape, length, attributes=""):
    node = f'y = DequantizePacked<format = "{format}", shape = {shape}{attributes}>(x)'
    return model(f"main (uint8[{length}] x) => (float{shape} y) {{ {node} }}", 29)


@needs_packed
@pytest.mark.parametrize("format", FORMATS)
def test_packed_blocks_give_the_bits_that_onnx_does(format):
    elements, size, _ = FORMATS[format]
    # Each byte of a block takes every value.
    x = (
        np.random.default_rng(0)
        .permuted(np.tile(np.arange(256, dtype=np.uint8), (size, 1)), axis=1)
        .T.ravel()
    )
    proto = unpacking(format, [128, 2 * elements], x.size)
    (got,), (wanted,) = (
        tw.compile(load_model(proto), threads=1)(x),
        ReferenceEvaluator(proto).run(None, {"x": x}),
    )
    np.testing.assert_array_equal(got, wanted, strict=True)
    assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()


@needs_packed
@pytest.mark.parametrize("format", ["gguf:q4_0", "gguf:q4_k", "gguf:iq4_nl"])
def test_packed_weights_stay_narrow_in_a_product(format, tmp_path):
    elements, size, _ = FORMATS[format]
    random = np.random.default_rng(0)
    packed = random.integers(0, 256, (256 * 256 // elements, size), np.uint8)
    packed[:, :4] = np.array([0.25, 0.5], np.float16).view(np.uint8)
    text = f"""main (float[3, 256] x) => (float[3, 256] y) {{
        weights = DequantizePacked<format = "{format}", shape = [256, 256]>(packed)
        y = Gemm<transB = 1>(x, weights)
    }}"""
    proto, x = model(text, 29), random.integers(-2, 3, (3, 256)).astype(np.float32)  # No sum rounds.
    proto.graph.initializer.append(numpy_helper.from_array(packed.ravel(), "packed"))
    onnx.save(proto, tmp_path / "m.onnx")
    results = tw.compile(tw.load(tmp_path / "m.onnx"), threads=1)(x)
    np.testing.assert_array_equal(results, ReferenceEvaluator(proto).run(None, {"x": x}))
    weights = generate(onnx_source(tmp_path / "m.onnx").graph(), host_target()).layout.weights
    assert sum(weight.type.nbytes for weight in weights) <= 1.3 * 256 * 256


@needs_packed
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("gguf:iq2_xxs", [256], 66), "must be one of gguf:q1_0"),
        (("gguf:q4_0", [32, 1], 18), "a multiple of 32"),
        (("gguf:q4_0", [64], 18), r"takes ui8\[36\]"),
        (("gguf:q4_0", [32], 18, ", output_dtype = 6"), "must be a float"),
    ],
)
def test_packed_refusals(arguments, message):
    with pytest.raises(tw.TensorweldError, match=message):
        tw.compile(load_model(unpacking(*arguments)))
