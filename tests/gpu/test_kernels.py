"""Each kind of kernel is right in both dialects, and touches only what it should."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from gpu import kinds
from gpu.kinds import KINDS, check, ints, small
from gpu.running import device_for, load_graph, real_gpu
from gpu.simulated import SimulatedDevice

import tensorweld as tw
from tensorweld.backends.gpu.compiler import compile_graph
from tensorweld.backends.gpu.runtime.script import Launch, Repeat, While
from tensorweld.backends.gpu.target import A100
from tensorweld.errors import UnsupportedError
from tensorweld.runtime.options import Options

each_kind = pytest.mark.parametrize("name", KINDS)


def graph_of(function, *arrays):
    return tw.jit(function).lower(*arrays)._source.graph()


@each_kind
def test_on_a_device(name, real_device):
    check(KINDS[name], real_device, small(real_device.gpu))


@each_kind
def test_on_all_of_a_gpu_and_replayed(name):
    device = real_gpu()
    check(KINDS[name], device, device.gpu, calls=4)


@each_kind
def test_on_simulated_cuda(name):
    gpu = small(A100)
    assert KINDS[name].source_has in check(KINDS[name], SimulatedDevice(gpu), gpu).source


def under_oclgrind(tmp_path, *arguments):
    device_for("opencl")
    if not shutil.which("oclgrind"):
        pytest.skip("could not import Oclgrind")
    log = tmp_path / "log"
    command = "oclgrind", "--data-races", "--log", log, sys.executable, kinds.__file__, *arguments
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"TENSORWELD_DEVICE": "oclgrind"}
    )
    assert (done.returncode, done.stdout.strip()) == (0, "Oclgrind Simulator"), done.stderr
    return log.read_text()


def test_oclgrind_finds_no_race_or_stray_access(tmp_path):
    assert under_oclgrind(tmp_path) == ""


def test_oclgrind_would_find_a_race(tmp_path):
    assert "data race" in under_oclgrind(tmp_path, "race")


def test_only_a_loop_that_is_not_counted_asks_the_device():
    def steps(function):
        return {type(step) for step in compile_graph(graph_of(function, ints(1 << 20)), A100).script.steps}

    assert Repeat in steps(lambda x: tw.fori_loop(3, 50, lambda i, y: y * y, x))
    assert While in steps(lambda x: tw.while_loop(lambda y: y.sum() < 9, lambda y: y + 1, x))


def test_a_loop_of_small_steps_is_one_kernel():
    graph = graph_of(lambda x: tw.fori_loop(0, 500, lambda i, y: np.roll(y, 1) - y.mean(), x), ints(300))
    assert [type(step) for step in compile_graph(graph, A100).script.steps] == [Launch]


@pytest.mark.parametrize("size", [7, 1100])  # The larger takes turns in two buffers.
@pytest.mark.parametrize("steps", [0, 1, 36, 37, 101])
@pytest.mark.parametrize("is_counted", [False, True])
def test_a_long_serial_loop_pauses_and_goes_on(size, steps, is_counted, monkeypatch):
    def rolled(x, stop):
        return tw.fori_loop(0, steps if is_counted else stop, lambda i, y: np.roll(y, 1) + np.int32(i), x) + 0

    monkeypatch.setattr("tensorweld.backends.gpu.compiler._LONGEST_CYCLES", 20000)
    inputs = ints(size, dtype=np.int32), np.array(steps)
    code, program = load_graph(graph_of(rolled, *inputs), SimulatedDevice(A100))
    np.testing.assert_array_equal(program(*inputs)[0], np.roll(inputs[0], steps) + sum(range(steps)))
    if steps > 100 and size > 1000:
        (loop,) = (step for step in code.script.steps if isinstance(step, Repeat | While))
        assert 1 < loop.count < steps / 2 if is_counted else not loop.body


@pytest.mark.parametrize(("start", "stop", "stride"), [(0, 20, 1), (-5, 96, 7), (100, 127, 2), (40, 11, 1)])
def test_a_loop_takes_its_number_of_steps(start, stop, stride):
    def count(x):
        def step(state):
            return state[0] + np.int8(stride), state[1] + 1

        # From 100 by 2 the counter wraps, and only the total ends the loop.
        def goes_on(state):
            return (state[0] < stop) & (state[1] < 300) if stride == 2 else state[0] < stop

        return tw.while_loop(goes_on, step, (np.int8(start), x))[1]

    program = load_graph(graph_of(count, np.array(0)), SimulatedDevice(A100))[1]
    assert program(np.array(0))[0] == (300 if stride == 2 else len(range(start, stop, stride)))


def test_tf32_rounds_to_nearest_and_only_if_asked():
    x, eye = np.full((16, 16), 1 + 3 * 2.0**-12, np.float32), np.eye(16, dtype=np.float32)
    for tf32, expected in (False, x[0, 0]), (True, 1 + 2.0**-10):
        program = load_graph(
            graph_of(np.matmul, x, eye), SimulatedDevice(A100), options=Options(1, tf32=tf32)
        )[1]
        assert (program(x, eye)[0] == expected).all()


def test_an_index_past_two_to_the_31_is_wide():
    text = """func.func @main(%x: tensor<5000000000xi8>) -> tensor<5000000000xi8> {
      %y = stablehlo.reverse %x, dims = [0] : tensor<5000000000xi8>
      return %y : tensor<5000000000xi8>
    }"""
    code = compile_graph(tw.parse(text)._source.graph(), A100)
    (function,) = code.script.functions
    assert function.blocks * function.threads <= 1 << 30
    assert "4999999999ll" in code.source or "624999999" in code.source


def test_a_device_without_doubles_says_so():
    gpu = small(A100, has_doubles=False)
    for graph in graph_of(np.exp, np.ones(3)), graph_of(np.sin, ints(3)):
        with pytest.raises(UnsupportedError, match="64-bit floats"):
            compile_graph(graph, gpu)
    usual = graph_of(lambda x: np.sort(np.log(np.tanh(x)) / np.sqrt(np.exp(x))).argsort(), ints(9))
    assert "f64" not in compile_graph(usual, gpu).source
