"""Small models for the tests of `build`, and C programs that call them."""

import functools
import subprocess

import numpy as np
from targets.toolchains import TOOLCHAINS

import tensorweld as tw
from tensorweld.errors import Location
from tensorweld.formats.source import GraphSource
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.tensor import Tensor

STRICT = ("-Wall", "-Wextra", "-pedantic", "-Werror")
QUICK = "-DSECONDS=0"
HOST = TOOLCHAINS["x86-64"]


def normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def _save(path, nodes, weights, shape):
    import onnx
    from onnx import helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node(op, inputs.split(), [output], **rest) for op, inputs, output, rest in nodes],
        "model",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


def save_mlp(path, shape=(3, 20), hidden=33, seed=0):
    weights = {
        "w1": normal(seed, shape[1], hidden, scale=0.3),
        "b1": normal(2, hidden),
        "w2": normal(3, hidden, 10, scale=0.3),
    }
    nodes = [
        ("Gemm", "x w1 b1", "h", {}),
        ("Tanh", "h", "t", {}),
        ("MatMul", "t w2", "z", {}),
        ("Softmax", "z", "y", {}),
    ]
    return _save(path, nodes, weights, shape)


def save_conv(path):
    weights = {
        "k1": normal(4, 8, 3, 3, 3, scale=0.3),
        "b": normal(5, 8),
        "k2": normal(6, 5, 8, 3, 3, scale=0.2),
    }
    nodes = [
        ("Conv", "x k1 b", "c", {"pads": [1] * 4}),
        ("Relu", "c", "r", {}),
        ("MaxPool", "r", "p", {"kernel_shape": [2, 2], "strides": [2, 2]}),
        ("Conv", "p k2", "y", {}),
    ]
    return _save(path, nodes, weights, (1, 3, 12, 12))


def save_lstm(path):
    weights = {
        "w": normal(7, 1, 48, 7, scale=0.4),
        "r": normal(8, 1, 48, 12, scale=0.4),
        "b": normal(9, 1, 96),
    }
    return _save(path, [("LSTM", "x w r b", "y", {"hidden_size": 12})], weights, (9, 2, 7))


def save_reshape_by_input(path):
    import onnx

    model = onnx.load(_save(path, [("Reshape", "x to", "y", {})], {}, (6,)))
    model.graph.input.append(onnx.helper.make_tensor_value_info("to", onnx.TensorProto.INT64, (2,)))
    onnx.save(model, path)
    return path


def program_of(function, *types, names=None, result_names=()):
    """`function` takes a Builder and Tensors, and gives Tensors."""
    b = Builder()
    results = function(b, *(Tensor(b, b.parameter(type)) for type in types))
    source = GraphSource(
        b.finish([x.value for x in results]), names or [f"x{at}" for at in range(len(types))]
    )
    source.result_names = tuple(result_names)
    return tw.Program(source)


def scaling(size=100, seed=0):
    def function(b, x):
        return [x * Tensor(b, b.constant(normal(seed, size)))]

    return program_of(function, TensorType(DType.F32, (size,)), names=["x"])


def checked(problem="too large"):
    b = Builder()
    x = Tensor(b, b.parameter(TensorType(DType.I32, (3,))))
    negative = ops.Failure(ops.Fault.INDEX, "a negative index", Location("/home/me/model.py", 3))
    b.require((x >= 0).value, negative)
    b.require((x < 3).value, ops.Failure(ops.Fault.VALUE, problem))
    return tw.Program(GraphSource(b.finish([(x * 2).value]), ["x"]))


@functools.cache
def reference(path, *shape):
    """An input, and what the reference evaluator makes of it."""
    x = normal(10, *shape)
    return x, tw.compile(tw.load(path), "reference")(x)[0]


def c_floats(array):
    return "{" + ", ".join(f"{float(x)!r}f" for x in np.ravel(array)) + "}"


def _warnings(toolchain):
    """A microcontroller's table of interrupts cannot be written in ISO C."""
    return (*STRICT, "-Wno-error=pedantic") if "thumb" in toolchain.triple else STRICT


def run_c(folder, source, *files, toolchain=HOST, flags=()):
    (folder / "main.c").write_text("#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n" + source)
    ran = toolchain.run(["main.c", *files], folder, ("-std=c11", *_warnings(toolchain), *flags))
    assert ran.status == 0, ran
    return ran.stdout


def self_test(folder, name="net", toolchain=HOST):
    return toolchain.run([f"{name}_test.c", f"{name}.o"], folder, ("-std=c99", QUICK, *_warnings(toolchain)))


def shell(folder, *command, **options):
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=300, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def contents(folder):
    return {path.name: path.read_bytes() if path.is_file() else None for path in folder.iterdir()}
