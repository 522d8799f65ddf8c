"""Models whose sizes change from call to call, or are decided by the data."""

import numpy as np
import pytest

import tensorweld as tw

pytest.importorskip("onnx")

from onnx_models import layer_cases as cases
from onnx_models.layer_cases import Dice
from onnx_models.node_cases import load_model, runtime_results
from onnx_models.open_sizes import check_open, imported, open_source
from onnx_models.texts import integers, model

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def check_calls(text, calls, compilations, opset=18, saved=None):
    """Against ONNX Runtime. With `saved`, the program goes through that file first."""
    proto = model(text, opset)
    program = load_model(proto)
    if saved:
        program.save(saved)
        program = tw.load(saved)
    executable = tw.compile(program, threads=1)
    for arrays in calls:
        feeds = dict(zip((x.name for x in proto.graph.input), map(np.asarray, arrays), strict=True))
        for got, want in zip(executable(**feeds), runtime_results(proto, feeds), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True)
    assert executable.compilations == compilations


@pytest.mark.parametrize(
    "draw",
    [
        cases.attention,
        cases.conv,
        cases.conv_transpose,
        cases.global_pool,
        cases.grid_sample,
        cases.matmul,
        cases.normalization,
        cases.old_resize,
        cases.pool,
        cases.recurrent,
        cases.resize,
    ],
    ids=lambda draw: draw.__name__,
)
def test_layers_with_symbolic_sizes_agree_with_exact_ones(draw):
    for seed in range(6):
        node = draw(Dice(seed))
        check_open(node.model(), list(node.feeds.values()))


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Sub(n, five) b = Div(a, two) k = Abs(b)",
        "a = Mod(n, two) b = Sub(two, a) k = Mod(b, two)",
        "a = Min(n, five) k = Max(a, two)",
        "a = Concat <axis = 0> (n, two, n) k = ReduceProd(a)",
        "a = Less(n, five) k = Where(a, two, n)",
        "a = Cast <to = 1> (n) b = Div(a, three) c = Ceil(b) k = Cast <to = 7> (c)",
        "a = Cast <to = 1> (n) b = Mul(a, part) c = Add(b, three) k = Cast <to = 7> (c)",
        "a = Neg(two) b = Neg(five) c = Slice(x, a, b, zero, a) k = Shape(c)",
        "a = Neg(two) c = Slice(x, five, zero, zero, a) k = Shape(c)",
    ],
)
@pytest.mark.parametrize("size", [3, 8])
def test_arithmetic_on_sizes_gives_formulas(nodes, size):
    constants = (
        "int64[1] zero = {0}, int64[1] two = {2}, int64[1] five = {5}, float three = {3}, float part = {0.75}"
    )
    text = f"g (float[n] x) => (y) <{constants}> {{ n = Shape(x) {nodes} y = ConstantOfShape(k) }}"
    assert not check_open(model(text), [normal(size)], tries=8)
    closed, *_ = imported(open_source(model(text)), [normal(size)], is_symbolic=True)
    assert len(closed.symbols) == 1


ENCODER = """
g (float[b, n, 8] x) => (y, mask, last)
<int64[1] zero = {0}, int64[1] one = {1}, int64[1] minus = {-1}, int64[1] end = {9223372036854775807},
 int64[2] heads = {2, -1}, int64 first = {0}, int64 step = {1}, int64[2] whole = {1, 16}> {
    rows = Shape <end = 2> (x)
    length = Slice(rows, one, end)
    table = ConstantOfShape <value = float[1] {3}> (whole)
    part = Slice(table, zero, length, one)
    is_kept = Equal(rows, minus)
    sizes = Where(is_kept, one, rows)
    mask = Expand(part, sizes)
    count = Gather(rows, step)
    places = Range(first, count, step)
    columns = Unsqueeze(places, one)
    offsets = Cast <to = 1> (columns)
    moved = Add(x, offsets)
    split = Concat <axis = 0> (rows, heads)
    y = Reshape(moved, split)
    last = Slice(moved, minus, end, one)
}
"""
ENCODED = [(1, 1), (2, 3), (1, 16), (8, 1), (3, 9)]


def test_shapes_that_are_computed_from_shapes_stay_symbolic():
    check_calls(ENCODER, [[normal(*shape, 8)] for shape in ENCODED], compilations=2)


def test_a_saved_model_stays_open_within_its_guards(tmp_path):
    check_calls(ENCODER, [[normal(*shape, 8)] for shape in ENCODED], 2, saved=tmp_path / "m.tw")
    with pytest.raises(tw.TensorweldError, match=r"x.shape\[1\] must be from 1 to 16"):
        tw.compile(tw.load(tmp_path / "m.tw"))(normal(1, 17, 8))


def test_an_image_of_any_size():
    text = """
    g (float[1, 2, h, w] x) => (y) <float[2] half = {0.5, 0.5}, int64[2] lead = {1, 2}, float[4] twice = {1, 1, 2, 2}> {
        pooled = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)
        large = Resize(pooled, "", twice)
        space = Shape <start = 2> (x)
        real = Cast <to = 1> (space)
        scaled = Mul(real, half)
        rounded = Ceil(scaled)
        small = Cast <to = 7> (rounded)
        sizes = Concat <axis = 0> (lead, small)
        y = Resize <mode = "linear"> (large, "", "", sizes)
    }"""
    check_calls(text, [[normal(1, 2, *space)] for space in [(6, 6), (9, 8), (4, 21), (13, 5)]], 2)


def test_a_size_in_an_input_is_built_in_only_until_it_changes():
    text = """
    g (float[12] x, int64[1] a, int64[1] b, int64[1] k) => (part, top, at, tiled) {
        part = Slice(x, a, b)
        top, at = TopK(x, k)
        tiled = Tile(part, k)
    }"""
    bounds = [(0, 4, 2), (1, -1, 3), (-5, 2**63 - 1, 12), (9, 3, 1), (-99, 7, 5)]
    check_calls(text, [[normal(12), *map(integers, each)] for each in bounds], 2)


SELECTING = """
g (float[n, 3] x) => (at, rows, values, first, inverse, counts, frames)
<float limit = {0.5}, int64[1] across = {1}, int64 zero = {0}, int64 one = {1}> {
    large = Greater(x, limit)
    at = NonZero(large)
    column = Gather <axis = 1> (large, zero)
    rows = Compress <axis = 0> (x, column)
    whole = Cast <to = 7> (x)
    values, first, inverse, counts = Unique <sorted = 0> (whole)
    sizes = Abs(whole)
    total = ReduceSum <keepdims = 0> (sizes)
    frames = Range(zero, total, one)
}
"""


def test_the_data_decides_sizes_in_a_saved_model_too(tmp_path):
    calls = [[normal(n, 3) * scale] for n, scale in [(5, 2), (5, 0), (9, 3), (2, 900), (30, 1)]]
    check_calls(SELECTING, calls, 2, saved=tmp_path / "m.tw")


def test_sizes_from_the_data_need_the_plain_cpu_back_end():
    with pytest.raises(tw.TensorweldError, match=r"(?s)NonZero depends on the data.*memory_limit"):
        tw.compile(load_model(model(SELECTING)), memory_limit=1 << 20)(normal(2, 3))


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(centred):
    text = f"""
    g (float[2, n, 4] boxes, float[2, 3, n] scores, int64[1] most) => (y)
    <float[1] overlap = {{0.2}}, float[1] least = {{-0.5}}> {{
        y = NonMaxSuppression <center_point_box = {centred}> (boxes, scores, most, overlap, least)
    }}"""
    sizes = [(20, 3), (40, 2**63 - 1), (1, 1), (7, 0)]
    check_calls(text, [[normal(2, n, 4) + 1, normal(2, 3, n).round(1), integers(k)] for n, k in sizes], 2)


def test_a_loop_slices_up_to_its_counter_and_takes_any_number_of_steps(tmp_path):
    text = """
    g (float[n] x) => (total, sums) <int64[1] zero = {0}, float start = {0}> {
        count = Size(x)
        total, sums = Loop(count, "", start) <body = step (int64 i, bool on, float old) => (bool go, float new, float sum) {
            go = Identity(on)
            end = Unsqueeze(i, zero)
            part = Slice(x, zero, end)
            sum = ReduceSum <keepdims = 0> (part)
            new = Max(old, sum)
        }>
    }"""
    check_calls(text, [[normal(n)] for n in (3, 5, 1, 40)], 2, saved=tmp_path / "m.tw")


def test_branches_of_different_shapes_are_compiled_once_each():
    text = """
    g (float[300] x) => (y) <float zero = {0}> {
        sum = ReduceSum <keepdims = 0> (x)
        rises = Greater(sum, zero)
        y = If(rises) <then_branch = a () => (z) { z = Concat <axis = 0> (x, x) }, else_branch = b () => (z) { z = Neg(x) }>
    }"""
    check_calls(text, [[normal(300) + shift] for shift in (1, -1, 2, -2)], 2)
