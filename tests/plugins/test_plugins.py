"""Back ends from other packages, the test kit, and the pjrt back end, which is made in the same way."""

import os
import subprocess
import sys
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import numpy as np
import pytest
from conformance.testdata import Grade, grade, read_case
from frontends.interpret import suite_folder
from gpu.running import device_for
from numpy.testing import assert_allclose, assert_array_equal
from samples import ROOT

import tensorweld as tw
from tensorweld import backends, plugin
from tensorweld.errors import ArgumentError, BackendError, BadIndexError
from tensorweld.testing import check_backend

X = np.arange(6, dtype=np.float32)


@pytest.fixture
def install(monkeypatch):
    return lambda compile: monkeypatch.setitem(backends.FOUND, "theirs", plugin.backend(compile))


def through_the_reference(module):
    executable = tw.compile(tw.parse(module.text), "reference")
    return lambda *arrays: executable(*arrays, *module.weights)


def faults(backend, match="*"):
    return {x.name: x.verdict for x in check_backend(backend, match) if x.verdict != "right"}


def test_the_kit_passes_a_sound_plug_in(install):
    install(through_the_reference)
    assert faults("theirs") == {}


def test_the_kit_passes_the_cpu():
    assert faults("cpu", "*/bf16") | faults("cpu", "calls/*") == {}


def test_the_kit_tells_wrong_from_unsupported_and_from_broken(install):
    def flawed(module):
        if "shift_left" in module.text:
            raise plugin.UnsupportedError("no shifts")
        text = module.text.replace("stablehlo.shift_right_logical", "stablehlo.shift_right_arithmetic")
        return through_the_reference(SimpleNamespace(text=text, weights=()))

    install(flawed)
    expected = {"shift_left/i8": "unsupported", "shift_right_logical/i8": "wrong", "calls/weights": "error"}
    assert faults("theirs", "shift*/i8") | faults("theirs", "calls/w*") == expected
    with pytest.raises(ArgumentError, match="no case is named"):
        check_backend("theirs", "nothing")


def test_a_plug_in_gets_weights_apart_and_reports_checks(install):
    table, modules = np.arange(4096, dtype=np.float32), []
    install(lambda module: modules.append(module) or through_the_reference(module))
    pick = tw.compile(tw.jit(lambda at: np.take(table, at)).lower(np.zeros(2, int)), backend="theirs")
    assert_array_equal(pick(np.array([5, -1])), [[5, 4095]])
    assert [x.shape for x in modules[0].weights] == [(4096,)]
    assert len(modules[0].text) < 4096
    with pytest.raises(BadIndexError):
        pick(np.array([5, 4096]))


@pytest.mark.parametrize(
    ("compile", "message"),
    [
        (lambda module: 1 / 0, "failed to compile the program: ZeroDivisionError"),
        (lambda module: None, "not a function"),
        (lambda module: lambda x: x, "not a tuple or list"),
        (lambda module: lambda x: [x, x], "2 results, not 1"),
        (lambda module: lambda x: [x[1:]], r"float32\[5\] as result 1, not float32\[6\]"),
        (lambda module: lambda x: [np.negative(x, out=x)], "read-only"),
    ],
)
def test_a_broken_plug_in_is_blamed(install, compile, message):
    install(compile)
    with pytest.raises(BackendError, match=message):
        tw.jit(np.negative, backend="theirs")(X)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["no_such_module:X"], "cannot be imported"),
        (["os:sep"], "was not made by"),
        (["os:sep"] * 2, "there are 2"),
    ],
)
def test_a_broken_entry_point_is_blamed(monkeypatch, values, message):
    monkeypatch.setattr(
        backends, "_entry_points", lambda: [EntryPoint("theirs", x, backends.GROUP) for x in values]
    )
    with pytest.raises(BackendError, match=message):
        tw.jit(np.negative, backend="theirs")


def test_our_own_back_ends_are_entry_points():
    assert {x.name: x.value for x in backends._entry_points()}.items() >= backends.OWN.items()


@pytest.mark.packaging
def test_the_example_package_installs_a_back_end(tmp_path):
    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("-m", "pip", "install", "--no-deps", "--target", tmp_path, ROOT / "examples" / "backend")
    assert int(run("-m", "tensorweld", "test-backend", "abacus").split()[0]) > 20
    layer = "tw.jit(lambda x: np.tanh(x @ x.T) * 0 + 2, backend='abacus')(np.ones((2, 3), 'f')).sum()"
    assert run("-c", f"import numpy as np, tensorweld as tw; print({layer})") == "8.0\n"


def test_the_kit_passes_pjrt():
    jax = pytest.importorskip("jax")
    # XLA's CPU has no fma of narrow floats, and before jax 0.12 none at all.
    types = ["f16", "bf16"] + (["f32", "f64"] if jax.__version_info__ < (0, 12) else [])
    lacking = ["cbrt/complex<f32>", *(f"fma/{dtype}" for dtype in types)]
    assert faults("pjrt") == dict.fromkeys(lacking, "unsupported")


@pytest.mark.skipif(suite_folder("testdata") is None, reason="TENSORWELD_STABLEHLO_TESTS is not set")
def test_stablehlos_programs_on_pjrt():
    pytest.importorskip("jax")
    for path in sorted(suite_folder("testdata").glob("*.mlir"))[::17]:
        case = read_case(path.read_text())
        results = tw.compile(tw.parse(case.program), "pjrt")(*case.inputs)
        for got, (check, want) in zip(results, case.checks, strict=True):
            assert grade(check, got, want) is not Grade.WRONG, path.name


@pytest.mark.parametrize("backend", ["pjrt", "opencl"])
def test_a_quantized_program_is_integer_arithmetic_elsewhere_too(backend, tmp_path):
    pytest.importorskip("jax") if backend == "pjrt" else device_for(backend)
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape, np.float32) for shape in ((16, 96), (96, 80)))
    small = tw.quantize(tw.jit(lambda x: x @ w).lower(x), [(x,)], mode="static")
    assert_allclose(tw.compile(small, backend, dump=tmp_path)(x), tw.compile(small)(x), rtol=1e-6)
    last = max(tmp_path.glob("*.mlir")).read_text()
    (product,) = (
        line for line in last.splitlines() if "dot_general" in line or "tensorweld.gpumatmul" in line
    )
    assert "f32>" not in product
    assert "quant." not in last
