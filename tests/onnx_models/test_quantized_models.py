"""What ONNX Runtime's quantizer writes gives ONNX Runtime's answers, on the integer kernels."""

import numpy as np
import pytest

import tensorweld as tw

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")

from onnx_models.layer_cases import Fixed, Node  # noqa: E402
from onnx_models.node_cases import load_model  # noqa: E402
from onnx_models.texts import model as parse  # noqa: E402
from onnxruntime import quantization as q  # noqa: E402
from passes.checking import nodes_of  # noqa: E402

from tensorweld.backends.cpu.compiler import generate  # noqa: E402
from tensorweld.formats.onnx import onnx_source  # noqa: E402
from tensorweld.ir import ops  # noqa: E402
from tensorweld.runtime.options import Options  # noqa: E402
from tensorweld.target import host_target  # noqa: E402

NETWORK = """main (float[8, 16, 12, 12] x) => (float[8, 64] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w0, b0)
    b = Relu(a)
    c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
    d = Conv <pads = [1, 1, 1, 1]> (c, w1, b1)
    e = Add(c, d)
    f = Concat <axis = 1> (e, c)
    g = GlobalAveragePool(f)
    h = Flatten(g)
    i = Gemm <transB = 1> (h, w2, b2)
    y = MatMul(i, w3)
}"""
WEIGHTS = {"w0": (48, 16, 3, 3), "w1": (48, 48, 3, 3), "w2": (192, 96), "w3": (192, 64)}
BIASES = {"b0": (48,), "b1": (48,), "b2": (192,)}
X = np.random.default_rng(0).standard_normal((8, 16, 12, 12), np.float32)


def by_runtime(model, feeds):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")  # Or its sums may saturate.
    return runtime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


class Calibration(q.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": X}])

    def get_next(self):
        return next(self.batches, None)


def static(format, activations, weights=q.QuantType.QInt8, **options):
    return lambda source, target: q.quantize_static(
        source, target, Calibration(), format, activation_type=activations, weight_type=weights, **options
    )


FORMS = {
    "qdq": static(q.QuantFormat.QDQ, q.QuantType.QInt8, per_channel=True),
    "qdq_unsigned": static(q.QuantFormat.QDQ, q.QuantType.QUInt8, q.QuantType.QUInt8, per_channel=True),
    "qdq_16_bits": static(q.QuantFormat.QDQ, q.QuantType.QInt16),
    "operators": static(q.QuantFormat.QOperator, q.QuantType.QUInt8, per_channel=True, reduce_range=True),
    "dynamic": lambda source, target: q.quantize_dynamic(source, target, weight_type=q.QuantType.QUInt8),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_product_is_an_integer_one(form, tmp_path):
    model, random = parse(NETWORK), np.random.default_rng(1)
    del model.opset_import[1]
    for name, shape in (WEIGHTS | BIASES).items():
        array = random.standard_normal(shape, np.float32) / 12
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    source, target = tmp_path / "float.onnx", tmp_path / "quantized.onnx"
    onnx.save(model, source)
    FORMS[form](source, target)
    (got,), expected = tw.compile(tw.load(target))(X), by_runtime(onnx.load(target), {"x": X})
    assert np.linalg.norm(got - expected) < 0.005 * np.linalg.norm(
        expected
    )  # A few levels round the other way.
    graphs = []
    options = Options(1, observe=lambda stage, made: graphs.append(made) if stage == "lower" else None)
    generated = generate(onnx_source(target).graph(), host_target(), options)
    groups = [node.op.group for node in nodes_of(graphs[0], ops.Matmul)]
    assert len(groups) >= len(WEIGHTS) and all(groups)
    stored = sum(weight.type.nbytes for weight in generated.layout.weights)
    assert stored < 1.2 * sum(map(np.prod, WEIGHTS.values()))


def contributed_nodes():
    random = np.random.default_rng(2)

    def levels(*shape, dtype=np.uint8):
        return random.integers(-60 if dtype is np.int8 else 0, 60, shape).astype(dtype) * 2

    def floats(*shape):
        return random.uniform(0.01, 0.05, shape).astype(np.float32)

    def parameters():
        return [Fixed(floats()), Fixed(levels())]

    def quantized(*shape):
        return [levels(*shape), *parameters()]

    weights = [
        Fixed(levels(20, 6, dtype=np.int8) // 2),
        Fixed(floats(6)),
        Fixed(levels(6, dtype=np.int8) // 9),
    ]
    pool = {"kernel_shape": [2, 3], "pads": [0, 1, 1, 0], "strides": [2, 1]}
    cases = [
        ("QLinearMul", [*quantized(3, 5), *quantized(5), *parameters()], {}),
        ("QLinearSigmoid", [*quantized(30), *parameters()], {}),
        ("QLinearLeakyRelu", [*quantized(30), *parameters()], {"alpha": 0.3}),
        (
            "QLinearSoftmax",
            [*quantized(2, 3, 4), Fixed(1 / 256, "f"), Fixed(0, "B")],
            {"axis": 1, "opset": 11},
        ),
        ("QLinearAveragePool", [*quantized(1, 2, 5, 6), *parameters()], pool),
        ("QLinearGlobalAveragePool", [*quantized(2, 3, 4, 5), *parameters()], {"channels_last": 1}),
        ("QLinearWhere", [levels(4, 5) > 60, *quantized(4, 5), *quantized(4, 5), *parameters()], {}),
        ("QGemm", [*quantized(20, 3), *weights, levels(6).astype(np.int32)], {"transA": 1, "alpha": 0.5}),
        ("DynamicQuantizeMatMul", [floats(2, 3, 20) - 0.02, *weights, floats(6)], {}),
        (
            "MatMulIntegerToFloat",
            [levels(3, 20), weights[0], floats(1), weights[1], levels(1), weights[2]],
            {},
        ),
    ]
    for bits, zeros in [(4, None), (4, levels(6, 2)), (4, floats(6, 3) * 99), (8, levels(6, 3)), (2, None)]:
        packed = Fixed(random.integers(0, 256, (6, 3, 2 * bits)), np.uint8)
        inputs = [floats(2, 40), packed, Fixed(floats(6, 3)), None if zeros is None else Fixed(zeros)]
        cases.append(("MatMulNBits", inputs, {"K": 40, "N": 6, "bits": bits, "block_size": 16}))
    return [Node(op, 1, inputs, attributes, domain="com.microsoft") for op, inputs, attributes in cases]


@pytest.mark.parametrize("node", contributed_nodes(), ids=lambda node: node.op)
def test_the_runtimes_own_ops(node):
    (got,) = tw.compile(load_model(node.model()), threads=1)(*node.feeds.values())
    expected = by_runtime(node.model(), node.feeds)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if got.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-6)
    else:
        np.testing.assert_allclose(got.astype(int), expected.astype(int), atol=1)


def test_four_bit_weights_stay_packed(tmp_path):
    random = np.random.default_rng(3)
    packed, scales = random.integers(0, 256, (256, 8, 16), np.uint8), random.random((256, 8), np.float32)
    attributes = {"K": 256, "N": 256, "block_size": 32}
    inputs = [np.ones((1, 256), np.float32), Fixed(packed), Fixed(scales)]
    onnx.save(Node("MatMulNBits", 1, inputs, attributes, domain="com.microsoft").model(), tmp_path / "m.onnx")
    weights = generate(onnx_source(tmp_path / "m.onnx").graph(), host_target()).layout.weights
    assert sum(weight.type.nbytes for weight in weights) <= packed.nbytes + scales.nbytes


@pytest.mark.parametrize(
    ("op", "count", "message"), [("QLinearAdd", 3, "number of inputs"), ("FusedConv", 2, "not a standard op")]
)
def test_refusals(op, count, message):
    with pytest.raises(tw.TensorweldError, match=message):
        load_model(Node(op, 1, [np.ones(2, np.uint8)] * count, {}, domain="com.microsoft").model())
