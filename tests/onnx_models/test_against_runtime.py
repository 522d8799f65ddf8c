"""Where ONNX Runtime departs from the specification, or settles what it leaves open, or rejects a model."""

import numpy as np
import pytest

import tensorweld as tw

onnx = pytest.importorskip("onnx")
errors = pytest.importorskip("onnxruntime.capi.onnxruntime_pybind11_state")

from onnx_models.layer_cases import Dice, Fixed, Node  # noqa: E402
from onnx_models.node_cases import load_model, runtime_results  # noqa: E402
from onnx_models.texts import floats, integers, model  # noqa: E402

nan, inf, LEAST = np.nan, np.inf, np.finfo(np.float32).min
D = Dice(0)
X, ROW, IMAGE = floats(1, 2, 3, 4), D.floats(1, 1, 8), D.floats(1, 2, 4, 4)
WILD = floats(-1, -2.5, 0.5, 300, 7e4, 3e9, -3e9, 1e19, 2e19, inf, -inf, nan)
NANS = floats([nan, 1, 3, 2], [1, nan, 3, 3], [nan, nan, nan, nan], [-inf, nan, -inf, -inf])
HUGE = np.int32([[2**31 - 1, 2**31 - 1, -5], [-(2**31), -7, 3], [2, 2, 1]])
CELL = [D.floats(2, 1, 2), D.floats(1, 2, 2), D.floats(1, 2, 2)]
HEADS = [D.floats(1, 1, 2, 3) for _ in "qkv"]
REJECTIONS = (errors.Fail, errors.InvalidArgument, errors.InvalidGraph)


def fixed(*values):
    return Fixed(values, np.int64)


def scalar(value, dtype=np.float32):
    return Fixed(value, dtype)


def quantized(op, *inputs, **attributes):
    operands = [part for x in inputs for part in (x, scalar(0.25), scalar(3, np.uint8))]
    return Node(op, 1, [*operands, scalar(0.5), scalar(31, np.uint8)], attributes, domain="com.microsoft")


def compare(proto, feeds, backend="cpu"):
    results = tw.compile(load_model(proto), backend, threads=1)(**feeds)
    for got, want in zip(results, runtime_results(proto, feeds), strict=True):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)


def check_rejected(proto, feeds, message):
    with pytest.raises(REJECTIONS):
        runtime_results(proto, feeds)
    with pytest.raises(tw.TensorweldError, match=message):
        tw.compile(load_model(proto), "reference")(**feeds)


@pytest.mark.parametrize(
    "node",
    [
        *(
            Node("Slice", 13, [X, fixed(-2), fixed(2**bits - 1), None, fixed(-1)], {})
            for bits in (31, 32, 63)
        ),
        Node("Squeeze", 13, [ROW, fixed()], {}),
        Node("Squeeze", 11, [ROW], {"axes": [1, 1]}),
        Node("NonZero", 13, [scalar(2)], {}),
        Node("OneHot", 9, [integers(-1, 1), scalar(3, np.int64), floats(0, 1)], {}),
        Node("Range", 11, [scalar(1000.1), scalar(-3), scalar(-0.7)], {}),
        Node("PRelu", 16, [floats(-2), X], {}),
        Node("Dropout", 10, [X], {}, 2),
        *(Node("Cast", 21, [WILD], {"to": code}) for code in (2, 3, 4, 5, 6, 7, 13)),
        Node("Cast", 21, [WILD[:6]], {"to": 12}),
        Node("Pow", 15, [integers(3, 2, 2, 0, -1, 7), integers(39, 64, -1, -1, -3, 5)], {}),
        Node("Pow", 15, [np.int32([49, 10, 81, -4, 50000]), floats(0.5, 9, 0.25, 0.5, 2)], {}),
        Node("Pow", 15, [np.int32([50000, 3]), scalar(2, np.int32)], {}),
        Node("Shrink", 13, [HUGE], {"bias": 1.5}),
        Node("Sign", 13, [np.float16([nan, -2])], {}),
        Node("Softsign", 13, [WILD], {}),
        Node("Clip", 13, [WILD, np.array(0, np.float32)], {}),
        Node("Clip", 13, [WILD, np.array(nan, np.float32), scalar(9)], {}),
        *(
            Node(f"Reduce{op}", 11, [HUGE], {"axes": [1]})
            for op in ("Sum", "Prod", "L1", "LogSum", "LogSumExp")
        ),
        Node("ReduceMean", 11, [ROW[:0]], {"axes": [0]}),
        *(Node("ArgMax", 13, [NANS], {"axis": 1, "select_last_index": last}) for last in (0, 1)),
        Node("ArgMin", 13, [NANS], {}),
        Node("Hardmax", 13, [NANS], {}),
        Node("MeanVarianceNormalization", 13, [floats([[[0, 0]], [[1e-9, 3e-9]]])], {}),
        Node("LayerNormalization", 13, [IMAGE, X], {}),
        Node("QuantizeLinear", 21, [WILD, scalar(0.5), scalar(3, np.int8)], {}),
        Node(
            "QuantizeLinear",
            21,
            [np.float16([-7.546875, 11.65]), scalar(0.1, np.float16), scalar(3, np.int8)],
            {},
        ),
        quantized("QLinearAdd", *D.levels(np.uint8, 2, 40)),
        quantized(
            "QLinearAveragePool",
            D.levels(np.uint8, 1, 2, 7),
            kernel_shape=[2],
            strides=[2],
            ceil_mode=1,
            count_include_pad=1,
        ),
        Node("AffineGrid", 20, [D.floats(1, 2, 3), fixed(1, 1, 1, 3)], {"align_corners": 1}),
        Node(
            "GridSample",
            20,
            [IMAGE, np.round(6 * D.floats(1, 4, 4, 2)) / 2],
            {"mode": "nearest", "padding_mode": "reflection"},
        ),
        Node("GridSample", 20, [IMAGE, floats([[[nan, 0], [0.5, inf]]])], {}),
        *(
            Node("RNN", 14, CELL, {"hidden_size": 2, "activations": [x]})
            for x in ("Affine", "ThresholdedRelu")
        ),
        Node("Attention", 23, [*HEADS, floats([0, LEAST], [LEAST, LEAST])], {}),
        Node("Attention", 23, HEADS, {"is_causal": 1, "qk_matmul_output_mode": 2}, 4),
        Node("Attention", 23, [D.floats(1, 1, 1, 3), *HEADS[1:], None, *HEADS[:2]], {"is_causal": 1}, 3),
        Node(
            "LinearRegressor",
            1,
            [X],
            {"coefficients": [1.0] * 8, "targets": 2, "intercepts": [5.0]},
            1,
            "ai.onnx.ml",
        ),
    ],
    ids=lambda node: node.op,
)
def test_a_node_gives_its_answer(node):
    compare(node.model(), node.feeds)


def window(d):
    """Any mixture of automatic padding, long strides, dilations and `ceil_mode`."""
    size, x = d.int(1, 4), d.floats(1, 1, d.int(10, 17))
    attributes = {
        "kernel_shape": [size],
        "strides": [d.int(1, 6)],
        "auto_pad": d.pick("VALID", "SAME_UPPER", "SAME_LOWER"),
    }
    dilated = attributes | {"dilations": [d.int(1, 3)]}
    pool = dilated | {"ceil_mode": d.int(0, 1)}
    return d.pick(
        Node("Conv", 22, [x, d.floats(1, 1, size)], attributes),
        Node("ConvTranspose", 22, [x, d.floats(1, 1, size)], dilated),
        Node("MaxPool", 22, [x], pool, 2),
        Node("AveragePool", 22, [x], pool | {"count_include_pad": d.int(0, 1)}),
        Node("LpPool", 22, [x], pool),
    )


def resize(d):
    """With scales that f32 cannot hold, which bring coordinates near to ties."""
    mode, dtype = d.pick(
        ("nearest", "f4"),
        ("nearest", "f4"),
        ("linear", "f4"),
        ("cubic", "f4"),
        ("linear", "u1"),
        ("linear", "i4"),
    )
    space, lengths = np.array(d.ints(2, 2, 30)), np.array(d.ints(2, 1, 70))
    places = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": d.pick(*places),
        "axes": d.pick([2, 3], [2, 3], [1, 2]),
    }
    if mode == "nearest":
        attributes["nearest_mode"] = d.pick(None, "round_prefer_ceil", "floor", "ceil")
    elif dtype != "i4":
        attributes["antialias"] = d.int(mode == "cubic" and attributes["axes"] == [1, 2], 1)
    x = d.levels(np.uint8, *((1, 2, *space) if attributes["axes"] == [2, 3] else (1, *space, 2)))
    size = d.pick([Fixed(lengths / space, np.float32)], [None, Fixed(lengths)])
    return Node("Resize", 19, [(x / 256 if dtype == "f4" else x).astype(dtype), None, *size], attributes)


@pytest.mark.parametrize("draw", [window, resize], ids=lambda draw: draw.__name__)
def test_random_nodes_give_its_answers(draw):
    for seed in range(200):
        node = draw(Dice(seed))
        compare(node.model(), node.feeds, "reference" if seed >= 8 else "cpu")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Node("Add", 13, [np.int8([1]), np.int8([1])], {}), "cannot be i8.1. in opset 13"),
        (Node("Div", 14, [integers(1, 2), integers(1, 0)], {}), "divided by zero"),
        (Node("Mod", 13, [integers(1, 2), fixed(0)], {}), "divided by zero"),
        (Node("Mod", 13, [X, X], {}), "fmod must be 1"),
        (Node("Clip", 10, [X], {"min": 2.0, "max": 1.0}), "min is above max"),
        (Node("Clip", 13, [X, floats([1])], {}), "must be a scalar"),
        (Node("Reshape", 14, [X, scalar(4, np.int64)], {}), "must have rank 1"),
        (Node("EyeLike", 13, [ROW], {}), "one matrix"),
        (Node("Split", 18, [X], {}, 2), "one of split and num_outputs"),
        (Node("Split", 18, [X[:1]], {"num_outputs": 3}, 3), "cannot split"),
        (Node("OneHot", 11, [integers(0), scalar(0, np.int64), X[:2]], {}), "depth must be at least 1"),
        (Node("Upsample", 9, [X, Fixed([0.5], np.float32)], {}), "must be at least 1"),
        (Node("MaxPool", 12, [ROW], {"kernel_shape": [2], "pads": [2, 0]}), "smaller than the window"),
        (Node("GlobalMaxPool", 13, [ROW[..., :0]], {}), "nothing to pool"),
        (Node("ConvTranspose", 11, [ROW, ROW], {"output_padding": [1]}), "less than the stride"),
        (Node("ConvTranspose", 11, [ROW, ROW], {"output_shape": [16]}), "reaches only"),
        (Node("Gemm", 13, [NANS, NANS, X[:3]], {"beta": 0.0}), "broadcast"),
        (Node("QuantizeLinear", 21, [NANS, X, scalar(0, np.uint8)], {}), "the zero point is"),
        (Node("Binarizer", 1, [NANS], {}, 1, "ai.onnx.ml"), "is NaN"),
    ],
    ids=lambda x: x.op if isinstance(x, Node) else "",
)
def test_a_node_that_it_rejects_is_refused(node, message):
    check_rejected(node.model(), node.feeds, message)


@pytest.mark.parametrize(
    "node",
    [
        Node("Col2Im", 18, [D.floats(1, 4, 3), fixed(5), fixed(2)], {"dilations": [2]}),
        Node("DFT", 17, [D.floats(1, 2, 2), scalar(4, np.int64)], {"inverse": 1, "onesided": 1}),
        Node(
            "Resize",
            19,
            [IMAGE, None, None, fixed(6)],
            {"axes": [-1], "keep_aspect_ratio_policy": "not_larger"},
        ),
        Node(
            "Resize",
            19,
            [D.levels(np.int8, 4, 4), None, None, fixed(3, 3)],
            {"mode": "linear", "antialias": 1},
        ),
    ],
    ids=lambda node: node.op,
)
def test_a_node_that_it_gets_wrong_is_refused(node):
    with pytest.raises(tw.errors.UnsupportedError):
        load_model(node.model())


def graph(nodes, outputs="y", constants="", functions=""):
    constants = f"<{constants}int64 zero = {{0}}, int64 two = {{2}}, int64 n = {{5}}, bool yes = {{1}}>"
    return model(f"g (float[N] x) => ({outputs}) {constants} {{ {nodes} }} {functions}")


def loop(count, body):
    return f"""y, rows = Loop ({count}, "", x) <body = b (int64 i, bool c, float[4] v) => (bool d, w, float[4] e)
        {{ w = Add(v, v)  e = Neg(w)  {body} }}>"""


@pytest.mark.parametrize(
    "proto",
    [
        graph("y = Relu(b)  b = Add(a, a)  a = Neg(x)"),
        graph(
            """y = If (yes) <then_branch = t () => (r) { r = Exp(a) }, else_branch = e () => (r) { r = Neg(x) }>
            a = Neg(x)"""
        ),
        graph(loop("n", "d = Less(i, two)"), "y, rows"),
        graph(loop('""', "d = Less(i, two)"), "y, rows"),
        graph(loop("zero", "d = Less(i, two)"), "y, rows"),
        graph(
            "parts = SplitToSequence <keepdims = 0> (x, one)  y = SequenceAt(parts, two)",
            "y",
            "int64 one = {1}, ",
        ),
        graph("y = Neg <__note = 1> (x)", "y", 'string unused = {"text"}, '),
        graph("y = Neg(x)", "float[7] y"),
        graph(
            "y = local.F(x)",
            functions="""<domain: "local", opset_import: ["": 11]>
            F (a) => (b) { u = Constant <value = float[2, 1] {1, 2}> ()  v = Mul(u, a)  b = Softmax <axis = 0> (v) }""",
        ),
    ],
)
def test_a_graph_gives_its_answer(proto):
    compare(proto, {"x": X}, "reference")


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (graph("a = Neg(y)  y = Neg(a)"), "depends on its own output"),
        (graph("y = Neg(x)  y = Abs(x)"), "2 values named 'y'"),
        (graph("[twin] a = Neg(x)  [twin] y = Neg(a)"), "2 nodes named 'twin'"),
        (graph("y = Elu <alpha = 1.0, alpha = 2.0> (x)"), "one attribute twice"),
        (graph("y = Neg(x)", "int32[N] y"), "'y' is declared as i32"),
        (
            graph('y = Loop (n, "", x) <body = b (i, c, v) => (c, w) { w = Cast <to = 11> (v) }>'),
            "element types",
        ),
        (
            graph(
                "y = Scan (x) <num_scan_inputs = 1, scan_input_directions = [2], body = b (v) => (w) { w = Neg(v) }>"
            ),
            "must be 0 or 1",
        ),
    ],
)
def test_a_graph_that_it_rejects_is_refused(proto, message):
    check_rejected(proto, {"x": X}, message)
