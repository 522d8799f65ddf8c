"""Inputs, open dimensions, fixed values, errors, pins and the command line."""

import subprocess
import sys

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.cli.main import exit_status
from tensorweld.errors import ArgumentError, UnsupportedError

onnx = pytest.importorskip("onnx")

from onnx_models.node_cases import load_model  # noqa: E402
from onnx_models.texts import compiled, floats, integers, lists, model  # noqa: E402

ADD = "g (float[N] a, float[N] b) => (float[N] total) { total = Add(a, b) }"
RESHAPE = "g (float[6] x, int64[2] shape) => (y) { r = Reshape(x, shape)  y = Neg(r) }"
SIX = floats(*range(6))


def test_inputs_have_names_and_dimensions_of_one_name_may_differ():
    run = compiled(ADD, "reference")
    assert lists(run(b=floats(1, 2), a=floats(3, 4))) == [[4, 6]]
    assert lists(run(floats(1, 2), floats(3))) == [[4, 5]]


def test_an_initializer_that_is_listed_as_an_input_is_a_constant():
    run = compiled("g (float[1] w, float[1] x) => (y) <float[1] w = {5}> { y = Mul(w, x) }", "reference")
    assert lists(run(floats(2))) == [[10]]


def test_an_input_may_have_any_rank():
    program = load_model(model("g (float[] x) => (y) { y = Shape(x) }"))
    assert "x: f32[...]" in repr(program)
    run = tw.compile(program, "reference")
    assert [lists(run(np.zeros(shape, np.float32))) for shape in [(), (2, 3)]] == [[[]], [[2, 3]]]


def test_a_program_is_compiled_for_the_first_value_that_fixes_a_shape(tmp_path):
    run, shape = compiled(RESHAPE, dump=tmp_path), integers(2, 3)
    assert run(SIX, shape)[0].shape == (2, 3)
    shape[:] = 3, -1
    for same in shape, [3, -1], shape.astype(">i8"):
        assert lists(run(SIX + 1, same)) == [[[-1, -2], [-3, -4], [-5, -6]]]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2,3", "variant2"]
    for wrong, message in (
        ([4, 4], r"cannot reshape f32\[6\] to \[4, 4\]"),
        (shape.view(float), "must be i64"),
    ):
        with pytest.raises(tw.TensorweldError, match=message):
            run(SIX, wrong)
    with pytest.raises(ArgumentError, match="takes 2 arguments"):
        run(SIX)


def test_a_value_that_keeps_changing_is_named():
    run = compiled(
        "g (int64[1] n, float[9, 1] x) => (y) <int64[1] a = {0}, int64[1] b = {9}> { y = Slice(x, a, b, a, n) }",
        "reference",
    )
    with pytest.warns(RuntimeWarning, match="depends on 'n', whose value keeps changing"):
        assert [run([n], np.ones((9, 1), np.float32))[0].size for n in range(1, 10)] == [
            9,
            5,
            3,
            3,
            2,
            2,
            2,
            2,
            1,
        ]


def test_an_axis_cannot_depend_on_large_data():
    with pytest.raises(UnsupportedError, match="input 1 decides a shape, but is not known"):
        compiled("g (int64[1000] x) => (y) { n = ReduceMax(x)  y = Unsqueeze(x, n) }")(np.zeros(1000, int))


def test_a_model_under_another_name_gets_a_hint(tmp_path):
    (tmp_path / "model.bin").write_bytes(model(ADD).SerializeToString() + b"\x28\0")
    with pytest.raises(tw.TensorweldError, match=r"a name that ends with \.onnx"):
        tw.load(tmp_path / "model.bin")


def test_only_a_static_model_has_stablehlo():
    text = str(load_model(model(ADD.replace("N", "2"))))
    assert lists(tw.compile(tw.parse(text), "reference")(a=floats(1, 2), b=floats(3, 4))) == [[4, 6]]
    assert str(load_model(model(ADD))).startswith("// An ONNX model from (a: f32[?], b: f32[?]) to (")


def test_every_unsupported_op_is_listed():
    with pytest.raises(UnsupportedError) as raised:
        compiled("""g (float[2] x, bool c) => (y) {
            [first] a = ImageDecoder(x)  b = ImageDecoder(a)  d = local.Secret(b)
            y = If (c) <then_branch = t () => (r) { r = Bernoulli(d) }, else_branch = e () => (r) { r = Foo(d) }> }""")
    parts = [
        "node 'first'",
        "4 unsupported ops",
        "ImageDecoder (2 nodes)",
        "local.Secret",
        "is random",
        "no such op",
    ]
    assert [part for part in parts if part not in str(raised.value)] == []


@pytest.mark.parametrize(
    ("node", "opset", "message"),
    [
        ("y = Add(x, wide)", 21, r"node 'n' \(Add\): the shapes \(2,\) and \(3,\) cannot be broadcast"),
        ("y = Add(x, i)", 21, "the input B is i64, but an earlier one is f32"),
        ("y = Add(x)", 21, "the number of inputs is 1, but must be 2"),
        ("y = Add(x, later)", 21, "nothing before this point gives the value 'later'"),
        ("y = Sqrt(i)", 21, r"the input X cannot be i64\[2\]"),
        ("y = Concat(x, x)", 21, "the attribute axis is missing"),
        ("y = Concat <axis = 0.0> (x, x)", 21, "axis must be of the type INT"),
        ("y = Concat <axis = 1> (x, x)", 21, "no axis 1 in a tensor of rank 1"),
        ("y = Neg <twice = 1> (x)", 21, "Neg has no attribute 'twice'"),
        ("y = Cast <to = 8> (x)", 21, "the element type string"),
        ("y = Add(x, x)", 6, "opset 6 is too old"),
        ("y = Add(x, x)", 99, "newer than the installed onnx"),
    ],
)
def test_a_bad_node_is_explained(node, opset, message):
    with pytest.raises(tw.TensorweldError, match=message):
        compiled(f"g (float[2] x, float[3] wide, int64[2] i) => (y) {{ [n] {node} }}", opset=opset)


def test_pins_and_reports_use_the_names_of_nodes_and_values():
    text = 'g (float[64, 64] x) => (y) { ["/block/Exp"] e = Exp(x)  y = Add(e, x) }'
    x = np.ones((64, 64), np.float32)
    assert compiled(text).scratch_bytes == 0
    for name in "e", "block":
        run = compiled(text, pins={name: "materialise"})
        assert run.scratch_bytes >= x.nbytes
    assert "/block/Exp" in str(run.explain(x))


def test_the_command_saves_results_by_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(RESHAPE), "reshape.onnx")
    onnx.save(model(ADD), "add.onnx")
    np.savez("in.npz", x=SIX, shape=integers(3, 2))
    assert exit_status(["run", "reshape.onnx", "--inputs", "in.npz", "-o", "out.npz"]) == 0
    np.testing.assert_array_equal(np.load("out.npz")["y"], -SIX.reshape(3, 2))
    assert exit_status(["verify", "add.onnx", "--shape", "a=5", "--shape", "b=5"]) == 0
    assert exit_status(["run", "add.onnx"]) == 2
    shown = capsys.readouterr()
    assert "total" in shown.out
    assert "--shape a=8" in shown.err


def _python(script, path):
    return subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)


def test_loading_leaves_the_rest_of_onnx_until_it_is_used(tmp_path):
    onnx.save(model(ADD), tmp_path / "add.onnx")
    script = """
import sys, tensorweld
tensorweld.load(sys.argv[1])
assert "ml_dtypes" not in sys.modules
import onnx.checker
onnx.checker.check_model(onnx.load(sys.argv[1]))
print(onnx.onnx_cpp2py_export.checker.ValidationError.__name__)
"""
    done = _python(script, tmp_path / "add.onnx")
    assert (done.stdout, done.stderr) == ("ValidationError\n", "")


def test_a_missing_package_is_named():
    done = _python(
        "import sys, tensorweld; sys.modules['onnx'] = None; tensorweld.load(sys.argv[1])", "a.onnx"
    )
    assert "pip install onnx" in done.stderr
