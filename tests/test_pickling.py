"""Compiled functions, Programs and Executables reach other processes."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorweld as tw

X = np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64)
W = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float32)
OPEN = f"""
func.func @main(%x: tensor<?x64xf32>) -> tensor<?x64xf32> {{
  %w = stablehlo.constant dense<"0x{W.tobytes().hex()}"> : tensor<64x64xf32>
  %y = stablehlo.dot %x, %w : (tensor<?x64xf32>, tensor<64x64xf32>) -> tensor<?x64xf32>
  return %y : tensor<?x64xf32>
}}"""


def plain(x):
    return np.tanh(x @ W) @ W.T


@tw.jit(threads=1)
def decorated(x):
    return x * 2 + 1


class Model:
    def __init__(self):
        self.gain, self.fast = 3.0, tw.jit(self.step)

    def step(self, x):
        return x * self.gain

    @tw.jit
    def method(self, x):
        return x - self.gain


def again(x):
    return pickle.loads(pickle.dumps(x))


def test_compiled_functions():
    for f in decorated, tw.jit(plain), Model().fast, Model().method, tw.jit(np.exp):
        before = again(f)
        assert_array_equal(before(X), f(X))
        assert_array_equal(again(f)(X), f(X))
    assert again(decorated) is decorated
    model = copy.deepcopy(again(Model()))
    model.gain = 5.0
    assert_array_equal(model.fast(X), X * 5)


def test_cloudpickle_sends_a_scripts_functions_whole():
    pytest.importorskip("cloudpickle")
    sender = """
import sys, cloudpickle, numpy as np, tensorweld as tw
GAIN = np.arange(3.0)
@tw.jit(backend="reference")
def f(x, n):
    return x * GAIN if n == 0 else f(x + 1, n - 1)
f(np.ones(3), 1)
sys.stdout.buffer.write(cloudpickle.dumps(f))
"""
    sent = subprocess.run([sys.executable, "-c", sender], check=True, capture_output=True).stdout
    assert_array_equal(pickle.loads(sent)(np.ones(3), 2), [0, 3, 6])


def programs():
    traced, text = tw.jit(plain).lower(X), tw.parse(OPEN)
    compressed = (f(each, **options) for each in (traced, text) for f, options in [
        (tw.quantize, {"calibration": [(X,)]}), (tw.prune, {"sparsity": 0.5}),
    ])  # fmt: skip
    return [traced, tw.parse(str(traced)), text, *compressed]


def test_programs_and_executables():
    for program in programs():
        assert repr(again(program)) == repr(program)
        executable = tw.compile(program, "reference")
        for other in tw.compile(again(program), "reference"), again(executable):
            assert_array_equal(other(X), executable(X))


def test_a_long_program_and_its_errors():
    def chain(x, at):
        for _ in range(3000):
            x = x + 1
        return tw.fori_loop(0, 2, lambda i, v: v + x[at], 0.0)

    executable = again(tw.compile(tw.jit(chain).lower(np.ones(2), np.int64(0)), "reference"))
    assert executable(np.ones(2), np.int64(1)) == (6002,)
    with pytest.raises(IndexError, match=r"test_pickling\.py") as caught:
        executable(np.ones(2), np.int64(2))
    assert (type(again(caught.value)), str(again(caught.value))) == (type(caught.value), str(caught.value))


def test_options_are_kept():
    executable = again(tw.compile(decorated.lower(X), donate=iter(["x"]), threads=1))
    x = X.copy()
    assert executable(x)[0] is x


def test_a_fresh_worker_runs_an_executable():
    executable = tw.compile(tw.parse(OPEN))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_array_equal(pool.submit(executable, X).result(), executable(X))
