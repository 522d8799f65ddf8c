"""Branches, loops, functions and sequences."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.errors import LimitError, UnsupportedError

pytest.importorskip("onnx")

from onnx_models.node_cases import load_model
from onnx_models.texts import compiled, floats, integers, lists, model

BRANCH = """
g (bool c, float[3] x, int64 i) => (float[3] y) {
  twice = Add(x, x)
  y = If (c) <then_branch = a () => (float[3] r) { e = Gather(twice, i)  r = Mul(x, e) },
              else_branch = b () => (float[3] r) { r = Neg(x) }>
}"""


def test_a_branch_is_native_and_only_the_one_taken_can_fail():
    assert "stablehlo.case" in str(load_model(model(BRANCH)))
    run, x = compiled(BRANCH), floats(1, 2, 3)
    assert lists(run(True, x, -1)) == [[6, 12, 18]]
    assert lists(run(False, x, 7)) == [[-1, -2, -3]]
    with pytest.raises(IndexError, match=r"gives 'e' \(Gather\): an index is out of range"):
        run(True, x, 7)


def test_branches_may_differ_in_shape_unless_every_size_must_be_exact():
    branches = """y = If (c) <then_branch = a () => (r) { r = Squeeze(x) },
                              else_branch = b () => (r) { r = Concat <axis = 0> (x, x) }>"""
    by_shape = compiled(
        f"g (float[N] x) => (y) <int64 one = {{1}}> {{ n = Size(x) c = Equal(n, one) {branches} }}",
        "reference",
    )
    assert lists(by_shape(floats(5))) == [5]
    assert lists(by_shape(floats(5, 6))) == [[5, 6, 5, 6]]
    by_value = compiled(f"g (bool c, float[1] x) => (y) {{ {branches} }}", "reference")
    assert [lists(by_value(c, floats(5))) for c in (True, False, True)] == [[5], [[5, 5]], [5]]
    by_data = f"g (bool[999] all, float[1] x) => (y) {{ c = ReduceMax <keepdims = 0> (all) {branches} }}"
    with pytest.raises(UnsupportedError, match=r"one branch gives \[f32\[\]\] and the other \[f32\[2\]\]"):
        compiled(by_data, memory_limit=1 << 20)(np.ones(999, bool), floats(5))


def test_a_loop_runs_to_its_count_or_condition_with_one_compilation():
    text = """
    g (int64 n, bool go, float[1] x, float limit) => (float[1] y) {
      y = Loop (n, go, x) <body = b (i, c, v) => (more, w) { w = Add(v, v)  more = Less(w, limit) }>
    }"""
    assert "stablehlo.while" in str(load_model(model(text)))
    run = compiled(text)
    calls = [(3, True, 1e9), (50, True, 100), (50, False, 100), (0, True, 100), (-4, True, 100)]
    assert [run(n, go, floats(1), limit)[0].item() for n, go, limit in calls] == [8, 128, 1, 1, 1]


def test_nested_loops_capture_outer_values_and_stop_at_a_failure():
    run = compiled("""
    g (int64 n, float[4] x) => (float total) <float zero = {0}, int64 three = {3}> {
      total = Loop (n, "", zero) <body = outer (i, c, t) => (c, u) {
        u = Loop (three, "", t) <body = inner (j, d, s) => (d, r) { e = Gather(x, i)  r = Add(s, e) }>
      }>
    }""")
    assert lists(run(4, floats(1, 2, 3, 4))) == [30]
    with pytest.raises(IndexError):
        run(2**62, floats(1, 2, 3, 4))


def test_scan_outputs_have_the_length_of_the_trip_count():
    run = compiled("""
    g (int64 n, float[2] x) => (last, all) <bool yes = {1}> {
      last, all = Loop (n, yes, x) <body = b (i, c, v) => (c, w, v) { w = Add(v, x) }>
    }""")
    assert lists(run(3, floats(1, 2))) == [[4, 8], [[1, 2], [2, 4], [3, 6]]]
    assert run(0, floats(1, 2))[1].shape == (0, 2)
    assert run(5000, floats(1, 2))[1][-1].tolist() == [5000, 10000]


def test_a_loop_whose_condition_would_cut_its_scan_outputs_short_fails():
    run = compiled("""
    g (float[999] x) => (last, peaks) <int64 n = {3}, float limit = {10}> {
      last, peaks = Loop (n, "", x) <body = b (i, c, v) => (more, w, peak) {
        w = Add(v, v)  peak = ReduceMax <keepdims = 0> (w)  more = Less(peak, limit)
      }>
    }""")
    assert run(np.full(999, 2, np.float32))[1].tolist() == [4, 8, 16]
    with pytest.raises(ValueError, match="ended it before its trip count"):
        run(np.full(999, 3, np.float32))


GROWING = """
g (int64 n, float[1] x) => (y) {
  y = Loop (n, "", x) <body = b (i, c, v) => (c, w) { e = Cast <to = 1> (i)  f = Add(x, e)  w = Concat <axis = 0> (v, f) }>
}"""


def test_a_loop_whose_shapes_change_is_unrolled_within_a_limit():
    run = compiled(GROWING)
    assert lists(run(3, floats(10))) == [[10, 10, 11, 12]]
    with pytest.raises(LimitError, match=r"shape of a carried value changes.*more than 1,024 steps"):
        run(2000, floats(10))


def test_scan_follows_its_axes_and_directions():
    run = compiled("""
    g (float[2] s, float[2, N] x) => (last, all) {
      last, all = Scan (s, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
        scan_output_axes = [1], scan_output_directions = [1], body = b (t, row) => (u, u) { u = Add(t, row) }>
    }""")
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert lists(run(floats(0, 0), x)) == [[3, 12], [[3, 3, 2], [12, 9, 5]]]
    assert lists(run(floats(1, 2), x[:, :0])) == [[1, 2], [[], []]]


def test_functions_take_attributes_defaults_and_optional_inputs():
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    run = compiled(
        f"""
        g (float[2] x) => (y, z) <float top = {{1}}> {{
          y = local.Outer <slope = 0.5> (x)
          z = local.Inner (x, top)
        }}
        {header} Outer <slope> (a) => (b) {{ b = local.Inner <k: float = @slope> (a) }}
        {header} Inner <k: float = 2.0> (a, most) => (b) {{ c = LeakyRelu <alpha: float = @k> (a)  b = Clip(c, "", most) }}
        """,
        "reference",
    )
    assert lists(run(floats(-4, 4))) == [[-2, 4], [-8, 1]]


def test_a_recursive_function_is_refused():
    with pytest.raises(LimitError, match="levels deep"):
        compiled("""g (float x) => (y) { y = local.F(x) }
                    <domain: "local", opset_import: ["local": 1]> F (a) => (b) { b = local.F(a) }""")


def test_sequences_live_inside_a_graph():
    run = compiled(
        """
        g (float[5] x, int64 at) => (part, joined, count, built) <int64 two = {2}> {
          parts = SplitToSequence(x, two)
          part = SequenceAt(parts, at)
          fewer = SequenceErase(parts, at)
          more = SequenceInsert(fewer, part)
          negated = SequenceMap (more) <body = m (e) => (f) { f = Neg(e) }>
          joined = ConcatFromSequence <axis = 0> (negated)
          count = SequenceLength(parts)
          empty = SequenceEmpty()
          full = Loop (two, "", empty) <body = b (i, c, s) => (c, t) { t = SequenceInsert(s, part) }>
          built = ConcatFromSequence <axis = -1, new_axis = 1> (full)
        }""",
        "reference",
    )
    x = floats(1, 2, 3, 4, 5)
    assert lists(run(x, -3)) == [[1, 2], [-3, -4, -5, -1, -2], 3, [[1, 1], [2, 2]]]
    with pytest.raises(tw.TensorweldError, match="length 3 has no position 3"):
        run(x, 3)
    with pytest.raises(UnsupportedError, match="an output is a sequence"):
        compiled("g (float[2] x) => (y) { y = SequenceConstruct(x, x) }")


def test_old_exports_count_with_non_zero():
    run = compiled(
        "g (float[N] x) => (y) { n = Shape(x)  ones = ConstantOfShape <value = float[1] {1}> (n)  y = NonZero(ones) }",
        "reference",
    )
    np.testing.assert_array_equal(run(floats(0, 0, 0))[0], [integers(0, 1, 2)])
