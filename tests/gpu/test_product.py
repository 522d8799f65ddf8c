"""The public interface, on both back ends."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorweld as tw
from tensorweld.errors import ArgumentError, BadIndexError, DeviceError, LimitError, UnsupportedError

X = np.arange(12, dtype=np.float32).reshape(3, 4)
OPEN = """func.func @main(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %y = stablehlo.add %x, %x : tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}"""


def centred(x, y):
    return x - x.mean(axis=0) + y, (x * y).sum()


def test_device_arrays_in_give_device_arrays_out(backend):
    executable = tw.compile(tw.jit(centred).lower(X, X), backend)
    assert [type(x) for x in executable(X, X)] == [np.ndarray] * 2
    first, total = executable(tw.to_device(X, backend), X)
    assert (type(first), first.shape, first.dtype, float(total)) == (tw.DeviceArray, (3, 4), X.dtype, 506)
    assert_array_equal(executable(first, first)[0].wait(), centred(*[centred(X, X)[0]] * 2)[0])
    with pytest.raises(ArgumentError, match=r"argument 2 must be f32\[3,4\], but got f32\[\]"):
        executable(first, total)


def test_open_dimensions(backend):
    executable = tw.compile(tw.parse(OPEN), backend)
    for x in X, X[:2]:
        assert_array_equal(executable(tw.to_device(x, backend))[0], 2 * x)


def test_a_donated_array_is_written_unless_it_is_passed_twice(backend):
    executable = tw.compile(tw.jit(lambda x, y: x + y[::-1]).lower(X, X), backend, donate=(0,))
    x = tw.to_device(X, backend)
    assert_array_equal(executable(x, x)[0], X + X[::-1])
    assert_array_equal(x, X)
    assert executable(x, X)[0] is x
    assert_array_equal(x, X + X[::-1])


def test_jit(backend):
    @tw.jit(backend=backend)
    def step(state, rate):
        state["x"] *= rate
        doubled = 2 * state["x"]
        return state["x"].sum(), doubled, doubled[1:]

    for x in X.copy(), tw.to_device(X, backend):
        total, _, part = step({"x": x}, 0.5)
        assert (float(total), type(part)) == (33, type(x))
        assert_array_equal(part, X[1:])
        assert_array_equal(x, X / 2)
    with pytest.raises(ArgumentError, match="cannot do in place"):
        tw.jit(step.__wrapped__)({"x": x}, 0.5)


def test_a_bad_index_is_reported(backend):
    with pytest.raises(BadIndexError):
        tw.jit(lambda x, at: x[at], backend=backend)(tw.to_device(X, backend), np.array([1, 7]))


def test_torch_compile(backend):
    torch = pytest.importorskip("torch")
    from tensorweld.torch import backend as ours

    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.GELU()), torch.randn(9, 16)
    torch._dynamo.reset()
    with torch.no_grad():
        compiled = torch.compile(model, backend=ours, options={"backend": backend, "fallback": False})
        assert_allclose(compiled(x), model(x), atol=1e-5)


def test_the_cache_spares_the_compiler(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE", str(tmp_path))
    text = str(tw.jit(lambda x: x @ np.ones((4, 300), np.float32).cumsum(axis=1)).lower(X))
    (first,) = tw.compile(tw.parse(text), backend)(X)
    monkeypatch.setattr("tensorweld.backends.gpu.compiler.compile_graph", None)
    assert_array_equal(tw.compile(tw.parse(text), backend)(X)[0], first)


def test_explain_times_each_kernel(backend, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorweld.explain.gpu._STEPS", 4)
    function = tw.jit(lambda x: tw.fori_loop(0, 20, lambda i, y: np.tanh(y), x), backend=backend)
    report = function.explain(np.ones((300, 400), np.float32))
    (step,) = (
        step
        for step in report._findings.kernels
        if "[300,400]" in step.title and step.calls > 1 and step.inside[-1:] == ("loop 1",)
    )
    assert (step.calls, step.seconds > 0) == (20, True)
    assert f"({backend})" in str(report)
    assert ("__kernel" if backend == "opencl" else "__global__") in report.assembly(int(step.name[1:]))
    report.save(tmp_path / "report.html", assembly=True)


def test_a_dump_ends_with_the_source(backend, tmp_path):
    tw.jit(np.exp, backend=backend, dump=tmp_path)(X)
    assert max(tmp_path.iterdir()).suffix == {"opencl": ".cl", "cuda": ".cu"}[backend]


def test_too_little_memory(backend):
    text = """func.func @main(%x: tensor<f32>) -> tensor<1000000x1000000xf32> {
      %y = stablehlo.broadcast_in_dim %x, dims = [] : (tensor<f32>) -> tensor<1000000x1000000xf32>
      return %y : tensor<1000000x1000000xf32>
    }"""
    with pytest.raises(LimitError, match="memory"):
        tw.compile(tw.parse(text), backend)(np.float32(1))


def test_bad_requests(backend, monkeypatch):
    with pytest.raises(ArgumentError, match="an array is needed"):
        tw.to_device("text", backend)
    with pytest.raises(ArgumentError, match="no program can take"):
        tw.to_device(np.array(["text"]), backend)
    with pytest.raises(ArgumentError, match="has no device"):
        tw.to_device(X, "cpu")
    with pytest.raises(UnsupportedError, match="cannot take memory_limit"):
        tw.compile(tw.parse(OPEN), backend, memory_limit=1)
    monkeypatch.setenv("TENSORWELD_DEVICE", "no such card")
    with pytest.raises(DeviceError, match="there is no such"):
        tw.to_device(X, backend)


@pytest.mark.parametrize(
    ("name", "hidden", "message"),
    [("opencl", "OCL_ICD_VENDORS", "OpenCL driver"), ("cuda", "CUDA_VISIBLE_DEVICES", "NVIDIA's driver")],
)
def test_no_driver(name, hidden, message, tmp_path, monkeypatch):
    pytest.importorskip("pyopencl" if name == "opencl" else "cuda.bindings")
    monkeypatch.setenv(hidden, str(tmp_path))
    (tmp_path / "model.mlir").write_text(OPEN.replace("?", "3"))
    command = sys.executable, "-m", "tensorweld", "run", tmp_path / "model.mlir", "--backend", name
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode
    assert message in done.stderr
    assert "Traceback" not in done.stderr
