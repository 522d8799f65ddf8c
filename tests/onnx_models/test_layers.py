"""The layers against other implementations, on random attributes, and what they refuse."""

import numpy as np
import pytest

import tensorweld as tw

onnx = pytest.importorskip("onnx")

from onnx.reference import ReferenceEvaluator  # noqa: E402
from onnx_models import layer_cases as cases  # noqa: E402
from onnx_models.layer_cases import Dice, Fixed, Node  # noqa: E402
from onnx_models.node_cases import load_model, runtime_results  # noqa: E402
from onnx_models.texts import needs_onnx  # noqa: E402


def by_runtime(node):
    return runtime_results(node.model(), node.feeds)


def by_reference(node):
    return ReferenceEvaluator(node.model()).run(None, node.feeds)


def attention_by_reference(node):
    """ONNX Runtime has no windows. It shows a hidden score as the least finite number."""
    *results, scores = by_reference(node)
    return [*results, np.maximum(scores, np.finfo(scores.dtype).min)]


def run(node, backend="reference"):
    return tw.compile(load_model(node.model()), backend, threads=1)(*node.feeds.values())


def compare(node, oracle, backend):
    for got, want in zip(run(node, backend), oracle(node), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), node
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5, err_msg=repr(node))
        else:
            np.testing.assert_array_equal(got, want, err_msg=repr(node))


ORACLES = {
    cases.activation: by_runtime,
    cases.attention: attention_by_reference,
    cases.classical: by_runtime,
    cases.col2im: by_reference,
    cases.conv: by_runtime,
    cases.conv_transpose: by_runtime,
    cases.deform_conv: by_runtime,
    cases.fourier: by_reference,
    cases.gemm: by_runtime,
    cases.global_pool: by_runtime,
    cases.grid_sample: by_runtime,
    cases.integer_product: by_runtime,
    cases.loss: by_runtime,
    cases.matmul: by_runtime,
    cases.normalization: by_runtime,
    cases.old_resize: by_runtime,
    cases.pool: by_runtime,
    cases.quantize: by_runtime,
    cases.recurrent: by_runtime,
    cases.resize: by_runtime,
    cases.roi_align: by_runtime,
    cases.dilated_same_conv: by_reference,
    cases.softmax: by_runtime,
}


@pytest.mark.parametrize(
    "draw",
    [
        pytest.param(draw, marks=() if oracle is by_runtime else needs_onnx(1, 24))
        for draw, oracle in ORACLES.items()
    ],
    ids=lambda draw: draw.__name__,
)
def test_random_attributes(draw):
    for seed in range(40):
        compare(draw(Dice(seed)), ORACLES[draw], "reference" if seed >= 3 else "cpu")


def damaged(node, d):
    """With one attribute, constant or shape changed at random."""
    inputs, attributes = list(node.inputs), dict(node.attributes)
    names = [name for name, value in attributes.items() if value is not None]
    if names and d.pick(0, 1):
        name = d.pick(*names)
        old = attributes[name]
        if isinstance(old, list):
            odd = d.pick(-1, 0, 9)
            attributes[name] = d.pick(old[:-1] or old * 2, old * 2, [*old[:-1], type(old[0])(odd)])
        else:
            attributes[name] = type(old)(d.pick(-7, -1, 0, 5))
    else:
        k = d.pick(*(k for k, x in enumerate(inputs) if x is not None))
        x = inputs[k].array if isinstance(inputs[k], Fixed) else inputs[k]
        shapes = [(), x.shape[1:], (*x.shape, 2)]
        shapes += [
            (*x.shape[:axis], size, *x.shape[axis + 1 :]) for axis in range(x.ndim) for size in (0, 1, 7)
        ]
        x = np.resize(x, d.pick(*shapes))
        inputs[k] = Fixed(x * d.pick(-1, 0, 1), x.dtype) if isinstance(inputs[k], Fixed) else x
    return node._replace(inputs=inputs, attributes=attributes)


@pytest.mark.parametrize("draw", ORACLES, ids=lambda draw: draw.__name__)
def test_a_damaged_node_runs_or_is_refused_and_never_crashes(draw):
    for seed in range(30):
        d = Dice(seed)
        node = damaged(draw(d), d)
        try:
            assert len(run(node)) == node.outputs
        except tw.TensorweldError as error:
            assert "model.onnx" in str(error), node


D = Dice(0)
IMAGE = D.floats(1, 2, 5, 5)
CELL = [D.floats(3, 2, 4), D.floats(1, 5, 4), D.floats(1, 5, 5)]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Node("Conv", 11, [IMAGE, D.floats(3, 4, 1, 1)], {}), "has 2 channels, but the kernel"),
        (Node("Conv", 11, [IMAGE, D.floats(3, 2, 6, 1)], {}), "does not fit in an image"),
        (Node("Conv", 11, [IMAGE, D.floats(3, 2, 1, 1), D.floats(1)], {}), "bias must have the shape"),
        (Node("Dropout", 13, [IMAGE, Fixed(0.5, np.float32), Fixed(True)], {}), "is random"),
        (Node("Resize", 13, [IMAGE], {}), "one of scales and sizes"),
        (Node("Resize", 13, [IMAGE, None, None, Fixed([1, 2, 5, 1 << 40])], {}), "more than"),
        (Node("RNN", 14, CELL, {"activations": ["Cube"]}), "'Cube' is not supported"),
        (Node("RNN", 14, [*CELL, None, np.array([1, 4], np.int32)], {}), "outside the sequence"),
        (Node("SoftmaxCrossEntropyLoss", 13, [D.floats(2, 3), np.array([0, 3])], {}), "not one of the 3"),
        (Node("MaxUnpool", 11, [D.floats(1, 1, 1), np.array([[[2]]])], {"kernel_shape": [2]}), "outside"),
        (Node("RoiAlign", 16, [IMAGE, np.float32([[0, 0, 1, 1]]), np.array([1])], {}), "batch index"),
        (Node("RoiAlign", 16, [IMAGE, np.float32([[0, 0, 1e9, 1e9]]), np.array([0])], {}), "samples"),
    ],
    ids=lambda x: x.op if isinstance(x, Node) else "",
)
def test_refusals(node, message):
    with pytest.raises(tw.TensorweldError, match=message):
        run(node)


@pytest.mark.parametrize(
    ("op", "formula"),
    [
        ("Softplus", lambda x: np.logaddexp(x, 0)),
        ("Mish", lambda x: x * np.tanh(np.logaddexp(x, 0))),
        ("Elu", lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x)),
        ("Softsign", lambda x: x / (1 + abs(x))),
        ("Relu", lambda x: np.maximum(x, 0)),
    ],
)
def test_activations_keep_their_precision_at_the_extremes(op, formula):
    x = np.float32([-3e38, -200, -60, -1e-12, 1e-12, 60, 200, 3e38, np.nan])
    with np.errstate(invalid="ignore"):
        want = formula(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(run(Node(op, 22, [x], {}), "cpu")[0], want, rtol=1e-6)


@pytest.mark.parametrize(
    "draw",
    [
        cases.attention,
        cases.conv,
        cases.gemm,
        cases.normalization,
        cases.recurrent,
        cases.resize,
        cases.softmax,
    ],
    ids=lambda draw: draw.__name__,
)
def test_half_precision_rounds_only_once(draw):
    def cast(arrays, source, target):
        return [x.astype(target) if getattr(x, "dtype", None) == source else x for x in arrays]

    for seed in range(8):
        node = draw(Dice(seed))
        half = cast(node.inputs, np.float32, np.float16)
        wanted = run(node._replace(inputs=cast(half, np.float16, np.float32)))
        wanted = [np.maximum(x, np.finfo(np.float16).min) for x in wanted]  # For hidden scores.
        for got, want in zip(run(node._replace(inputs=half)), wanted, strict=True):
            np.testing.assert_array_equal(got, want.astype(got.dtype), err_msg=repr(node))


def test_recurrent_layers_with_the_batch_first():
    for seed in range(12):
        node = cases.recurrent(Dice(seed))._replace(opset=14)
        inputs = [
            x.swapaxes(0, 1) if k in (0, 5, 6) and x is not None else x for k, x in enumerate(node.inputs)
        ]
        outputs, *states = run(node._replace(inputs=inputs, attributes=node.attributes | {"layout": 1}))
        restored = [outputs.transpose(1, 2, 0, 3), *(state.swapaxes(0, 1) for state in states)]
        for got, want in zip(restored, run(node), strict=True):
            np.testing.assert_array_equal(got, want)


def test_integer_products_are_exact_with_a_zero_point_for_each_row_column_or_output():
    d = Dice(0)
    a, b = d.levels(np.uint8, 3, 700), d.levels(np.int8, 700, 3)
    rows, columns = d.levels(np.uint8, 3), d.levels(np.int8, 3)
    (got,) = run(Node("MatMulInteger", 10, [a, b, rows, columns], {}), "cpu")
    np.testing.assert_array_equal(got, (a.astype(int) - rows[:, None]) @ (b.astype(int) - columns))

    x, kernel, zeros = d.levels(np.uint8, 1, 4, 6), d.levels(np.int8, 6, 2, 3), d.levels(np.int8, 6)
    attributes = {"group": 2, "pads": [2, 1]}
    (got,) = run(Node("ConvInteger", 10, [x, kernel, Fixed(9, np.uint8), zeros], attributes), "cpu")
    centred = [x - 9.0, kernel - zeros[:, None, None].astype(float)]
    np.testing.assert_array_equal(got, by_reference(Node("Conv", 11, centred, attributes))[0])


def test_a_scale_that_is_not_exact_in_binary_picks_what_was_meant():
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    for scale, want in ((0.6, [0, 1, 3, 5, 6, 8]), (0.7, [0, 1, 2, 4, 5, 7, 8])):
        node = Node(
            "Resize", 13, [np.arange(10, dtype=np.float32), None, Fixed([scale], np.float32)], attributes
        )
        assert run(node)[0].tolist() == by_runtime(node)[0].tolist() == want
