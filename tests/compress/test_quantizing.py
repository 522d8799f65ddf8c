import numpy as np
import pytest
from passes.networks import Net

import tensorweld as tw
from tensorweld.backends.cpu.compiler import generate
from tensorweld.compress.quantization.weights import by_output
from tensorweld.compress.report import Errors, weight_bytes
from tensorweld.driver.compile import compile_options
from tensorweld.errors import ArgumentError, BadIndexError, BadValueError, UnsupportedError
from tensorweld.formats.source import GraphSource
from tensorweld.ir import ops
from tensorweld.ir.types import DType, TensorType
from tensorweld.library import layers
from tensorweld.library import tensor as t
from tensorweld.library.arrays import constant, dot, in_range, matmul, take
from tensorweld.target import dot_steps, host_target

pytestmark = pytest.mark.filterwarnings("error")

MODES = [
    ({"mode": "static"}, 0.03),
    ({"mode": "static", "ranges": "minmax"}, 0.03),
    ({"mode": "static", "ranges": "percentile"}, 0.03),
    ({"mode": "dynamic"}, 0.02),
    ({"mode": "static", "activation_bits": 16}, 0.012),
    ({"mode": "dynamic", "activation_bits": 16}, 0.012),
    ({"mode": "weights"}, 0.012),
    ({"block": 16}, 0.012),
    ({"weight_bits": 4}, 0.14),
]


def program_of(net, *results):
    return tw.Program(GraphSource(net.graph(*results), ["x"]))


def data(net, count=8):
    return [(net.example(),) for _ in range(count)]


def error(original, other, batches, backend="reference"):
    errors, before, after = Errors(), tw.compile(original, "reference"), tw.compile(other, backend)
    for batch in batches:
        errors.add(after(*batch), before(*batch))
    return errors.worst


def nodes(program, kind):
    return [x for part in program._source.graph().walk() for x in part.nodes if isinstance(x.op, kind)]


def product_types(program):
    return [x.results[0].dtype for x in nodes(program, ops.Dot | ops.Convolution)]


def perceptron(shape=(16, 48), dtype=DType.F32):
    net = Net(shape, dtype)
    return net, program_of(net, net.dense(t.maximum(net.dense(net.input, 64) + 0.1, 0), 32))


def every_layout():
    net = Net((2, 10, 6, 7))
    x, same = net.input, layers.sliding([1, 1], [1, 1], [1, 1], [1, 1])
    spread = ops.Sliding((1, 1), (1, 1), (1, 1), (2, 2), (1, 1))
    results = [
        net.norm(net.conv(t.maximum(x, 0), 48)),
        net.conv(x, 16, stride=2, low=[2, -1], high=[0, 1]),
        layers.convolution(x, net.weights(10, 1, 3, 3), same, 10),
        layers.convolution(x, net.weights(8, 5, 3, 3), same, 2),
        layers.convolution(x, net.weights(8, 10, 3, 3), spread),
        net.dense(x, 33),
        dot(net.weights(5, 10, 4), x, ops.Dot((1,), (1,))),
        dot(x, net.weights(7, 9, 10, 3), ops.Dot((3, 1), (0, 2))),
        matmul(x.reshape((2, 420)), net.weights(420)),
        matmul(net.weights(12, 840), x.reshape((840,))),
    ]
    return net, program_of(net, *(y.reshape((y.value.type.size,)) for y in results))


@pytest.mark.parametrize(("options", "bound"), MODES, ids=str)
def test_every_layout_of_layer_stays_close(options, bound):
    net, program = every_layout()
    small = tw.quantize(program, data(net, 24), **options)
    assert 0 < error(program, small, data(net, 24)) < bound  # One layer has only two results a batch.
    assert product_types(small).count(DType.I32) == 7 * (options.get("mode") in ("static", "dynamic"))


@pytest.mark.parametrize("options", [{}, {"activation_bits": 16}, {"weight_bits": 4}], ids=str)
def test_machine_code_agrees_with_the_reference_after_saving(options, tmp_path):
    net, program = every_layout()
    small = tw.quantize(program, **options)
    small.save(tmp_path / "small.tw")
    assert error(small, tw.load(tmp_path / "small.tw"), data(net, 1), "cpu") < 1e-5


@pytest.mark.parametrize("options", [{"mode": "static"}, {"mode": "dynamic"}, {"weight_bits": 4}], ids=str)
def test_xla_takes_the_text(options):
    jax = pytest.importorskip("jax")
    net, program = perceptron()
    small, x = tw.quantize(program, data(net), **options), net.example()
    device = jax.devices("cpu")[0]
    (got,) = device.client.compile_and_load(str(small), [device]).execute([jax.device_put(x, device)])
    np.testing.assert_allclose(got, tw.compile(small, "reference")(x)[0], atol=0.01)


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_the_quickest_instruction_is_used_and_an_input_is_rounded_once(mode):
    net = Net((32, 256))
    program = program_of(net, net.dense(net.input, 256), net.dense(net.input, 128))
    small = tw.quantize(program, data(net, 2), mode=mode)
    assert [x.op.dtype for x in nodes(small, ops.Convert)].count(DType.U8) == 1
    graph, target = small._source.graph(), host_target()
    assert weight_bytes(graph) < 0.27 * weight_bytes(program._source.graph())
    lowered = generate(graph, target, compile_options()).plan.graph
    assert {x.op.group for x in lowered.nodes if isinstance(x.op, ops.Matmul)} == {dot_steps(target)[0].group}


def test_neighbouring_levels_sum_within_128():
    levels, _ = by_output(np.random.default_rng(0).uniform(0.9, 1, (3, 65, 500)).astype(np.float32), True)
    assert (levels[:, 0:64:2].astype(int) + levels[:, 1:64:2]).max() in (127, 128)


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_a_deep_sum_of_16_bit_inputs_does_not_overflow(mode):
    net = Net((2, 4096))
    program = program_of(
        net,
        matmul(net.input, constant(net.b, np.full((4096, 2), 0.5, np.float32) * [[1, -1]]).astype(DType.F32)),
    )
    ones = [(np.ones((2, 4096), np.float32),)]
    small = tw.quantize(program, ones, mode=mode, ranges="minmax", activation_bits=16)  # 1 is the top level.
    assert error(program, small, ones, "cpu") < 1e-5


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16, DType.F64], ids=str)
def test_other_float_types_are_kept(dtype):
    net, program = perceptron(dtype=dtype)
    small = tw.quantize(program, data(net))
    assert small._source.graph().result_types == (TensorType(dtype, (16, 32)),)
    assert 0 < error(program, small, data(net)) < 0.03


def test_dynamic_rows_are_independent_and_keep_nan():
    net, program = perceptron()
    x = net.example() * np.logspace(-20, 20, 16, dtype=np.float32)[:, None]
    x[3], x[5, 7] = 0, np.nan
    got, want = (tw.compile(each)(x)[0].astype(float) for each in (tw.quantize(program), program))
    assert np.isnan(got[5]).all()
    assert np.delete(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1), 5).max() < 0.04


@pytest.mark.parametrize("options", [{}, *(options for options, _ in MODES)], ids=str)
def test_what_is_not_finite_reaches_the_outputs_that_read_it_and_no_others(options):
    net = Net((2, 8, 9, 9))
    hidden = net.conv(t.maximum(net.conv(net.input, 16, stride=2), 0), 8, size=1)
    rows = t.sqrt(t.minimum(net.input.reshape((16, 81)), 9) + 9)  # This NaN is made inside the program.
    program = program_of(net, hidden, net.dense(t.tanh(net.dense(rows, 32)), 8))
    x = net.example()
    x[0, 3, 3, 4], x[1, 0, 8, 8], x[1, 5, 0, 0] = np.nan, np.inf, -10
    small = tw.quantize(program, data(net), **options)
    for got, want in zip(tw.compile(small)(x), tw.compile(program)(x), strict=True):
        assert 0 < np.isfinite(want).mean() < 1
        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(want))


def test_smoothing_tames_a_large_channel():
    net, sizes = Net((64, 64)), np.where(np.arange(64) == 9, np.float32(300), np.float32(1))
    program = program_of(net, matmul(net.input, constant(net.b, net.draw(64, 32) / sizes[:, None])))
    batches = [(x * sizes,) for (x,) in data(net)]
    smoothed, plain = tw.quantize(program, batches[:6], mode="static"), tw.quantize(program)
    assert error(program, smoothed, batches[6:]) < 0.1 * error(program, plain, batches[6:])


def test_the_mean_of_the_weights_error_is_corrected():
    net = Net((64, 64))
    padded = net.conv(net.input.reshape((64, 64, 1, 1)), 32)  # Only the middle tap meets the input.
    program = program_of(net, net.dense(net.input, 32), padded)
    batches = [(x + 30,) for (x,) in data(net)]
    corrected, plain = (tw.quantize(program, each, weight_bits=4) for each in (batches[:4], None))
    assert error(program, corrected, batches[4:]) < 0.1 * error(program, plain, batches[4:])


def test_dynamic_scales_are_chosen_only_where_they_help():
    net = Net((64, 64))
    program = program_of(net, net.dense(net.input, 32))
    even = [(np.tanh(x),) for (x,) in data(net, 2)]
    uneven = [(x * np.where(np.arange(64) == 5, 20, 1).astype(np.float32)[:, None],) for (x,) in data(net, 2)]
    kinds = [len(nodes(tw.quantize(program, each), ops.Reduce)) for each in (even, uneven)]
    assert kinds == [1, 2]  # A static row is only searched for NaN.


def test_zeros_and_extremes_do_no_harm():
    net = Net((40, 16))
    weights = net.draw(16, 8) * np.array([0, 1e-38, 1e20, 1, 1, 1, 1, 1], np.float32)
    broken = np.where(weights > 1, np.float32(np.inf), weights)
    program = program_of(net, *(matmul(net.input, constant(net.b, x)) for x in (weights, broken)))
    zeros = [(np.zeros((40, 16), np.float32),)]
    for options in {"mode": "static"}, {"weight_bits": 4}:
        assert error(program, tw.quantize(program, zeros, **options), zeros, "cpu") == 0
    small = tw.quantize(program, zeros)
    assert product_types(small) == [DType.I32, DType.F32]
    assert error(program, small, data(net, 1)) < 0.02


def test_a_table_is_quantized_and_its_check_still_fails(tmp_path):
    net = Net((6,), DType.I32)
    random = np.random.default_rng(0)
    table = (random.standard_normal((100, 64)) * np.logspace(-3, 3, 100)[:, None]).astype(np.float32)
    net.b.require(in_range(net.input, 100).value, ops.Failure(ops.Fault.INDEX, "no such token"))
    found = take(constant(net.b, table), net.input, 0)
    y = matmul(found, constant(net.b, random.standard_normal((64, 16)).astype(np.float32)))
    program = tw.Program(GraphSource(net.b.finish([found.value, y.value]), ["x"]))
    tokens = np.array([0, 5, 99, 3, 3, 50], np.int32)
    tw.quantize(program, [tokens], max_error=0.05).save(tmp_path / "small.tw")
    small = tw.compile(tw.load(tmp_path / "small.tw"))
    misses = abs(small(tokens)[0] - table[tokens]).max(1) / abs(table[tokens]).max(1)
    assert 0 < misses.max() < 1 / 250
    with pytest.raises(BadIndexError, match="no such token"):
        small(tokens + 1)
    with pytest.raises(BadIndexError, match="no such token"):
        tw.quantize(program, [tokens + 1])


def test_layers_in_loops_and_branches_get_integer_weights():
    net = Net((4, 64))
    b, x, weights = net.b, net.input, [net.weights(64, 64, scale=0.1).value for _ in range(2)]
    count = b.full(0, DType.I32)
    types = [count.type, x.value.type, *(each.type for each in weights)]

    def body(inner, step, y, *passed):
        branches = [
            inner.region(
                types[1:], lambda c, z, *w, at=at: [matmul(t.Tensor(c, z), t.Tensor(c, w[at])).value]
            )
            for at in range(2)
        ]
        return [(t.Tensor(inner, step) + 1).value, *inner.node(ops.Case(), [step, y, *passed], branches)]

    def condition(inner, step, y, *_):
        return [((t.Tensor(inner, step) < 3) & (t.Tensor(inner, y).sum((0, 1)) < 1e9)).value]

    regions = [b.region(types, condition), b.region(types, body)]
    y = b.node(ops.While(2), [count, x.value, *weights], regions)[1]
    program, batches = (
        program_of(net, x.wrap(y), matmul(x, constant(b, np.sign(net.draw(64, 16))))),
        data(net, 2),
    )
    small = tw.quantize(program, batches)
    assert weight_bytes(small._source.graph()) < 0.3 * weight_bytes(program._source.graph())
    assert 0.008 < error(program, small, batches, "cpu") < 0.02
    strict = tw.quantize(program, batches, max_error=0.008)
    assert [x.how for x in tw.compare(program, strict, batches).layers] == [
        "int8 dynamic",
        *["unchanged"] * 2,
    ]


def test_a_budget_keeps_the_sensitive_layer_in_float():
    net = Net((32, 64))
    hidden = net.dense(net.input, 64)
    centred = net.draw(64, 64, scale=0.125)
    hidden = matmul(
        hidden + 1000, constant(net.b, centred - centred.mean(0))
    )  # Its signal is a step or less.
    program, batches = program_of(net, net.dense(hidden, 64)), data(net, 3)
    assert error(program, tw.quantize(program, batches), batches) > 0.3
    small = tw.quantize(program, batches, max_error=0.03)
    assert product_types(small) == [DType.I32, DType.F32, DType.I32]
    assert error(program, small, batches) <= 0.03
    with pytest.raises(ArgumentError, match="no layer can be quantized within"):
        tw.quantize(program, batches, max_error=1e-4)


def open_perceptron():
    jax = pytest.importorskip("jax")
    first, second = np.random.default_rng(0).standard_normal((2, 32, 32)).astype(np.float32)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 32"), np.float32)
    return tw.parse(jax.export.export(jax.jit(lambda x: jax.nn.relu(x @ first) @ second))(spec).mlir_module())


def test_an_open_program_stays_open_when_it_is_saved(tmp_path):
    program, rows = open_perceptron(), np.random.default_rng(1).standard_normal((100, 32)).astype(np.float32)
    small = tw.quantize(program, ((x,) for x in (rows[:70], rows[70:])), mode="static")
    run = tw.compile(small, "reference")
    assert 0 < error(program, small, [(rows,)]) < 0.03
    for count in 1, 5:
        np.testing.assert_array_equal(run(rows[:count])[0], run(rows)[0][:count])
    assert "tensor<70x32xui8>" in str(small)
    small.save(tmp_path / "small.tw")
    loaded = tw.load(tmp_path / "small.tw")
    assert error(small, loaded, [(rows[:30],), (rows[30:],), (rows,)]) == 0
    for each in small, loaded:
        executable = tw.compile(each, threads=1)
        for count in 3, 100, 1, 17:
            np.testing.assert_allclose(
                executable(rows[:count])[0], run(rows[:count])[0], rtol=1e-5, atol=1e-4
            )
        assert executable.compilations == 2


def test_batches_with_no_rows_are_refused():
    net, program = perceptron((0, 48))
    with pytest.raises(ArgumentError, match="every calibration batch is empty"):
        tw.quantize(program, data(net))


def test_pruned_weights_stay_zero_and_unused_inputs_stay():
    net = Net((16, 128))
    unused = net.b.parameter(TensorType(DType.I32))
    weights = np.where(net.random.random((128, 64)) < 0.1, net.draw(128, 64), np.float32(0))
    program = tw.Program(GraphSource(net.graph(matmul(net.input, constant(net.b, weights))), ["x", "n"]))
    graph = tw.quantize(program, [(net.example(), 3) for _ in range(4)])._source.graph()
    (levels,) = (x.op.array for x in graph.nodes if x.results[0].dtype is DType.I8)
    assert not levels[weights == 0].any()
    assert weight_bytes(graph) < weights.nbytes / 10
    assert graph.parameter_types[1] == unused.type


def test_data_may_be_dicts_or_arrays_from_one_buffer():
    net, program = perceptron()
    batches, buffer = data(net, 3), net.example()

    def refilled():
        for (x,) in batches:
            buffer[:] = x
            yield buffer

    forms = batches, [{"x": x} for (x,) in batches], refilled()
    assert len({str(tw.quantize(program, each)) for each in forms}) == 1


X = np.ones((16, 48), np.float32)


@pytest.mark.parametrize(
    ("calibration", "options", "message"),
    [
        ([], {}, "calibration data is empty"),
        (iter(()), {}, "calibration data is empty"),
        (X, {}, "object of type ndarray"),
        ({"x": X}, {}, "object of type dict"),
        ([(X,), (X * np.nan,)], {}, "batch 1: the input 'x' holds NaN"),
        ([(X * np.inf,)], {}, "infinite or NaN"),
        ([(X.T,)], {}, r"batch 0: the input 'x' must be f32\[16,48\], but has shape \(48, 16\)"),
        ([(X.astype(float),)], {}, r"the input 'x' must be f32\[16,48\], but got f64"),
        ([(X, X)], {}, "takes 1 argument, but got 2"),
        ([{"y": X}], {}, "no input named 'y'"),
        ([None], {}, "batch 0"),
        (None, {"mode": "static"}, "needs calibration data"),
        (None, {"max_error": 0.1}, "needs calibration data"),
        (None, {"mode": "fast"}, "mode must be 'auto' or"),
        (None, {"weight_bits": 3}, "weight_bits must be 8 or 4"),
        (None, {"weight_bits": 4, "mode": "dynamic"}, "need float activations"),
        (None, {"mode": "weights", "activation_bits": 16}, "activation_bits cannot be set"),
        (None, {"block": 0}, "at least 2"),
        ([X], {"max_error": 5}, "between 0 and 1"),
    ],
)
def test_bad_data_and_options_are_refused(calibration, options, message):
    with pytest.raises((ArgumentError, BadValueError), match=message):
        tw.quantize(perceptron()[1], calibration, **options)


def test_nothing_to_quantize_is_said_clearly():
    square, tiny, plain = Net((16, 16)), Net((2, 3)), Net((4,))
    reasons = {
        "if the weights are arguments": program_of(square, matmul(square.input, square.input)),
        "are tiny": program_of(tiny, tiny.dense(tiny.input, 3)),
        "no matrix products": program_of(plain, plain.input + 1),
        "already integers": tw.quantize(perceptron()[1]),
    }
    for reason, program in reasons.items():
        with pytest.raises(UnsupportedError, match=f"(?s)nothing to quantize.*{reason}"):
            tw.quantize(program)


def test_the_report_measures_each_layer_and_the_whole():
    net, program = perceptron()
    small, batches = tw.quantize(program, data(net), mode="static"), data(net, 2)
    report = tw.compare(program, small, batches, threads=1)
    assert report.error == pytest.approx(error(program, small, batches), rel=0.05)
    assert report.multiply_adds == (16 * 64 * (48 + 32),) * 2
    first, second = report.layers
    assert (first.how, first.bytes[0], second.bytes[0]) == ("int8 static", 48 * 64 * 4, 64 * 32 * 4)
    assert all(0.003 < x.error < 0.02 and x.bytes[1] < x.bytes[0] / 3 for x in report.layers)
    assert len(str(report).splitlines()) == 6
    other = Net((16, 48))
    with pytest.raises(ArgumentError, match="cannot be compared"):
        tw.compare(program, program_of(other, other.input), batches)
