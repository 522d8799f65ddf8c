"""Where programs come from and go to, the command, and mistakes."""

import re

import jax
import numpy as np
import pytest
from pruning.pruning_nets import Net, data, error, from_jax, mlp, run
from samples import ROOT

import tensorweld as tw
from tensorweld.cli.main import exit_status
from tensorweld.ir import ops
from tensorweld.ir.types import DType

BATCHES, (TEST,) = data(4, 64, 48), data(1, 64, 48, seed=2)


@pytest.fixture(scope="module")
def program():
    return mlp(48, 128, 10)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """An ONNX conv net with a residual sum and an open batch."""
    onnx = pytest.importorskip("onnx")
    graph = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        net (float[batch, 3, 4, 4] x) => (float[batch, 10] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, first, bias)
            b = BatchNormalization(a, scale, bias, bias, scale)
            c = Relu(b)
            d = Conv<pads = [1, 1, 1, 1]>(c, second)
            e = Add(c, d)
            f = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(e)
            g = Flatten(f)
            y = Gemm<transB = 1>(g, last)
        }""")
    net, sizes = Net(), {"first": (32, 3, 3, 3), "second": (32, 32, 3, 3), "last": (10, 128), "bias": (32,)}
    weights = {name: net.normal(*size) / 8 for name, size in sizes.items()} | {
        "scale": 1 + net.normal(32) ** 2
    }
    graph.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(graph, path := tmp_path_factory.mktemp("modèles") / "a net.onnx")
    return path


@pytest.mark.parametrize("structure", ["channels", "blocks"])
def test_open_dimensions_stay_open(model, structure, tmp_path):
    original, (x,) = tw.load(model), *data(1, 9, 3, 4, 4, seed=2)
    calibration = [*data(2, 100, 3, 4, 4), {"x": data(1, 1, 3, 4, 4)[0][0]}]
    plain, fitted = (tw.prune(original, 0.6, each, structure=structure) for each in (None, calibration))
    assert error(original, fitted, (x,)) < 0.6 * error(original, plain, (x,))
    for pruned in (plain, fitted):
        np.testing.assert_allclose(run(pruned, x[:1]), run(pruned, x)[:1], atol=1e-5)
    fitted.save(tmp_path / "pruned.tw")
    executable = tw.compile(tw.load(tmp_path / "pruned.tw"), threads=1)
    for count in 9, 2, 1, 5:
        np.testing.assert_allclose(executable(x[:count])[0], run(fitted, x)[:count], atol=1e-5)
    assert executable.compilations == 2
    if structure == "channels":
        assert [weights.shape for weights, _ in plain.layers()] == [(3, 3, 3, 16), (3, 3, 16, 16), (64, 10)]


def test_the_command_saves_and_reports(model, tmp_path, capsys):
    (batch,) = data(1, 50, 3, 4, 4)
    np.savez(tmp_path / "data.npz", x=batch[0])
    options = ["--structure", "channels", "--sparsity", "0.6", "--calibration", str(tmp_path / "data.npz")]
    assert exit_status(["prune", str(model), *options, "-o", str(tmp_path / "small.tw")]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "inputs 32 -> 16, outputs 32 -> 16" in said and "they are a result of the program" in said
    expected = run(tw.prune(tw.load(model), 0.6, [batch], structure="channels"), *batch)
    np.testing.assert_allclose(run(tw.load(tmp_path / "small.tw"), *batch), expected, atol=1e-5)
    assert exit_status(["prune", str(model), "--sparsity", "90"]) == 2
    assert "such as 0.9 for 90%" in capsys.readouterr().err


def test_the_layers_can_be_read_out_and_are_copies(program):
    pruned = tw.prune(program, 0.5, BATCHES, structure="channels")
    (first, first_bias), (second, second_bias) = pruned.layers()
    expected = np.maximum(TEST[0] @ first + first_bias, 0) @ second + second_bias
    first[...] = 0
    np.testing.assert_allclose(run(pruned, *TEST), expected, atol=1e-5)


def test_the_text_is_the_pruned_program(program):
    pruned = tw.prune(program, 0.5, BATCHES)
    np.testing.assert_array_equal(run(tw.parse(str(pruned)), *TEST), run(pruned, *TEST))


def test_a_sparsity_of_zero_changes_nothing(program):
    for structure in ("unstructured", "channels"):
        assert error(program, tw.prune(program, 0, BATCHES, structure=structure), TEST) == 0


def test_quantizing_afterwards_keeps_the_zeros(program):
    pruned = tw.prune(program, 0.8, BATCHES, structure="blocks")
    quantized = tw.quantize(pruned, BATCHES)
    constants = [node.op for node in quantized._source.graph().nodes if isinstance(node.op, ops.Constant)]
    integers = [op.array for op in constants if op.type.dtype is DType.I8 and op.type.rank == 2]
    for (weights, _), narrow in zip(pruned.layers(), integers, strict=True):
        assert not narrow[weights == 0].any()
    assert 0 < error(pruned, quantized, TEST, "cpu") < 0.05


@pytest.mark.parametrize("options", [{"calibration": BATCHES}, {"mode": "dynamic"}, {"mode": "weights"}])
def test_pruning_after_quantizing_is_an_error(program, options):
    with pytest.raises(tw.TensorweldError, match=r"(?s)already quantized.*and then quantize"):
        tw.prune(tw.quantize(program, **options), 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"sparsity": x}, "from 0 to just under 1")
            for x in (-0.1, 1, 90, np.nan, "0.9", None, False, BATCHES)
        ),
        ({"structure": "rows"}, "unstructured, blocks, channels"),
        ({"block": 4}, "takes no block size"),
        ({"structure": "blocks", "block": 3}, "2, 4, 8 or 16"),
        ({"structure": "blocks", "block": (1, 4)}, "2, 4, 8 or 16"),
        ({"calibration": []}, "is empty"),
        ({"calibration": [TEST, (TEST[0] * np.nan,)]}, "batch 1: the input 'x' holds NaN"),
        ({"calibration": [(TEST[0] * np.inf,)]}, "infinity"),
        ({"calibration": [(TEST[0].T,)]}, r"must be f32\[64,48\]"),
    ],
)
def test_bad_options(program, options, message):
    with pytest.raises(tw.TensorweldError, match=message):
        tw.prune(program, **options)


def test_batches_with_no_rows_are_an_error(model):
    with pytest.raises(tw.TensorweldError, match="empty"):
        tw.prune(tw.load(model), 0.5, [np.zeros((0, 3, 4, 4), np.float32)])


def test_programs_that_cannot_be_pruned():
    x, weights = TEST[0], Net().normal(48, 8)
    with pytest.raises(tw.TensorweldError, match="prune takes a Program"):
        tw.prune("model.onnx")
    with pytest.raises(tw.TensorweldError, match=r"(?s)nothing to prune.*close over the weights"):
        tw.prune(tw.jit(lambda x, w: x @ w).lower(x, weights))
    weights[0, 0] = np.inf
    with pytest.raises(tw.TensorweldError, match=r"the weights of the layer .* hold NaN or infinity"):
        tw.prune(tw.jit(lambda x: x @ weights).lower(x))


def test_without_data_a_program_need_not_be_finite_at_zero():
    program = from_jax(lambda net, x: net.dense(net.dense(jax.numpy.log(x), 32), 8), 64, 48)
    assert np.isfinite(run(tw.prune(program, 0.5, structure="channels"), abs(TEST[0]))).all()


def test_the_manual_s_examples_run():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "pruning.md").read_text(), re.S):
        exec(example, names)
    assert names["small"].layers()[0][0].shape == (64, 128)
