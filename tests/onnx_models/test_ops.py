"""Edges of the simpler ops that ONNX's node tests leave out."""

import itertools

import numpy as np
import pytest

pytest.importorskip("onnx")

from onnx_models.texts import compiled, floats, integers, lists, needs_opset

nan, inf = np.nan, np.inf
GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


def run(nodes, opset=21, backend="cpu", **inputs):
    names = {"float32": "float", "float64": "double"}
    declared = ", ".join(f"{names.get(x.dtype.name, x.dtype.name)}[] {name}" for name, x in inputs.items())
    outputs = nodes.strip().splitlines()[-1].partition("=")[0]
    return compiled(f"g ({declared}) => ({outputs}) {{ {nodes} }}", backend, opset)(**inputs)


@pytest.mark.filterwarnings("ignore:tensorweld has compiled")
def test_slices_are_clamped_as_the_specification_says():
    slicer = compiled(
        'g (float[4] x, int64[1] a, int64[1] b, int64[1] c) => (y) { y = Slice(x, a, b, "", c) }', "reference"
    )
    ends = [-(2**63), -5, -4, -1, 0, 3, 4, 2**63 - 2]
    for start, end, step in itertools.product(ends, ends, [1, 3, -1, -2, 2**63 - 1, -(2**63)]):
        first, limit = (x + 4 if x < 0 else x for x in (start, end))
        first, limit = min(max(first, 0), 4 - (step < 0)), min(max(limit, -(step < 0)), 4 - (step < 0))
        assert lists(slicer(floats(0, 1, 2, 3), [start], [end], [step])) == [list(range(first, limit, step))]


@pytest.mark.parametrize(
    ("node", "opset", "expected"),
    [
        ("y = Slice <starts = [1], ends = [9], axes = [1]> (x)", 9, GRID[:, 1:]),
        ("y = Clip <min = 1.0> (x)", 10, np.maximum(GRID, 1)),
        ("y = Pad <pads = [0, 1, 0, -1], value = 9.0> (x)", 10, [[9, 0, 1], [9, 3, 4]]),
        ("y, i = TopK <k = 1> (x)", 9, [[2], [5]]),
        ("y, z = Split <axis = 1, split = [1, 2]> (x)", 11, [[0], [3]]),
        ("y = Unsqueeze <axes = [-1, 0]> (x)", 11, GRID[None, :, :, None]),
        ("y = ReduceSum <axes = [-1], keepdims = 0> (x)", 11, [3, 12]),
        ("y = Dropout <ratio = 0.5> (x)", 11, GRID),
        ("y = Transpose(x)", 1, GRID.T),
    ],
)
def test_older_opsets(node, opset, expected):
    np.testing.assert_array_equal(run(node, opset, "reference", x=GRID)[0], floats(*expected), strict=True)


@pytest.mark.parametrize("index", [3, -4, 2**40, -(2**63)])
def test_an_index_out_of_range_raises(index):
    nodes = ["Gather(x, i)", "GatherElements(x, i)", "GatherND(x, i)", "ScatterElements(x, i, u)"]
    for node in nodes:
        with pytest.raises(IndexError, match="out of range for an axis of size 3"):
            run(f"y = {node}", backend="reference", x=floats(1, 2, 3), i=integers(index), u=floats(0))


def test_reshaping_an_empty_batch_infers_the_rest():
    x = np.zeros((0, 3, 4, 2), np.float32)
    for asked, shape in ((0, 0, -1), (0, 3, 8)), ((0, 2, -1), (0, 2, 12)), ((-1, 0, 8), (0, 3, 8)):
        assert run("y = Reshape(x, s)", backend="reference", x=x, s=integers(*asked))[0].shape == shape


def test_squeeze_with_no_axes():
    x = GRID[None]
    assert run("y = Squeeze(x, axes)", backend="reference", x=x, axes=integers())[0].shape == (2, 3)
    assert run("y = Squeeze <axes: ints = []> (x)", 11, "reference", x=x)[0].shape == (2, 3)


def test_affine_grid_of_one_row():
    inputs = {"theta": GRID[None], "size": integers(1, 1, 1, 2)}
    assert lists(run("y = AffineGrid(theta, size)", 21, "reference", **inputs)) == [[[[[2, 3.5], [2, 6.5]]]]]
    aligned = run("y = AffineGrid <align_corners = 1> (theta, size)", 21, "reference", **inputs)
    assert lists(aligned) == [[[[[3, 6], [3, 12]]]]]


def test_top_k_is_stable_and_keeps_signs():
    x = floats(-0.0, 1, -nan, 0.0, -inf, 1)
    for largest, order in (1, [2, 1, 5, 0, 3]), (0, [4, 0, 3, 1, 5]):
        values, positions = run(f"y, i = TopK <largest = {largest}> (x, k)", x=x, k=integers(5))
        assert (positions.tolist(), values.tobytes()) == (order, x[order].tobytes())


def test_padding_with_elements_may_crop_and_go_round_again():
    x, pads = floats(1, 2, 3, 4), integers(-1, 5)
    for mode in "reflect", "wrap", "edge":
        (padded,) = run(f'y = Pad <mode = "{mode}"> (x, pads)', backend="reference", x=x, pads=pads)
        np.testing.assert_array_equal(padded, np.pad(x[1:], (0, 5), mode))


def test_integer_arithmetic_is_exact():
    big = 2**53 + 1
    assert lists(run("y = Pow(x, e)", x=integers(big - 2, 3), e=np.int32([1, 33]))) == [[big - 2, 3**33]]
    assert lists(run("y = ReduceMean(x)", x=np.int32([2**31 - 1] * 3))) == [[2**31 - 1]]
    bounds = {"a": np.array(big), "b": np.array(big + 5), "c": np.array(2)}
    assert lists(run("y = Range(a, b, c)", **bounds)) == [[big, big + 2, big + 4]]


def test_log_sum_exp_survives_infinities():
    x = floats([-inf, -inf], [inf, 0], [1000, 1000], [nan, 0])
    (result,) = run("y = ReduceLogSumExp <axes = [1], keepdims = 0> (x)", 13, x=x)
    np.testing.assert_allclose(result, [-inf, inf, 1000 + np.log(2), nan], rtol=1e-6)


def test_determinants():
    x = np.random.default_rng(0).standard_normal((3, 5, 5))
    x[2, :, 1] = 0
    np.testing.assert_allclose(run("y = Det(x)", x=x)[0], np.linalg.det(x), rtol=1e-12)


@needs_opset(27)
@pytest.mark.parametrize(("attributes", "expected"), [("", 1024), ("<stash_type = 11>", 1025)])
def test_a_range_of_narrow_floats_is_computed_in_its_stash_type(attributes, expected):
    # Element 29 is 1024.5 + 2**-15. In f32 that becomes a tie, which f16 then rounds down.
    a, b, step = (np.array(x, np.float16) for x in (1024, 1025, 565 * 2**-15))
    (y,) = run(f"y = Range {attributes} (a, b, step)", 27, a=a, b=b, step=step)
    assert y[29] == expected
