"""Printed graphs read back unchanged, and XLA accepts them and agrees on the results."""

import jax
import jax.extend
import numpy as np
import pytest
from frontends.exports import FUNCTIONS, X, assert_close, lowered
from frontends.programs import graph_of, reprinted
from jax.interpreters import mlir

from tensorweld.formats.stablehlo import parse_module
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import DType, TensorType
from tensorweld.reference.evaluate import evaluate

VECTOR = TensorType(DType.F32, (4,))


def run_on_xla(text: str, *arrays: np.ndarray) -> list[np.ndarray]:
    backend = jax.extend.backend.get_backend("cpu")
    executable = backend.compile_and_load(text, backend.devices()[:1])
    return list(map(np.asarray, executable.execute(list(map(jax.device_put, arrays)))))


def through_mlir(text: str) -> str:
    return str(mlir.ir.Module.parse(text, mlir.make_ir_context()))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_round_trip_and_agreement_with_xla(function) -> None:
    graph = graph_of(lowered(function))
    text = print_graph(graph)
    assert_close(run_on_xla(text, X), evaluate(graph, [X]))
    again = reprinted(graph)
    assert_close(evaluate(again, [X]), evaluate(graph, [X]))
    assert print_graph(reprinted(again)) == print_graph(again)


def constants(arrays: list[np.ndarray]) -> Graph:
    b = Builder()
    return b.finish([b.constant(array) for array in arrays])


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_constants_keep_their_bits(dtype: DType) -> None:
    raw = np.random.default_rng(0).integers(0, 1 << min(dtype.bits, 8), 512 * dtype.itemsize, np.uint8)
    if dtype.bits == 8:
        raw[:256] = np.arange(256)
    elements = raw.view(dtype.numpy)
    arrays = [elements, *elements.reshape(8, 4, 16), elements[:0].reshape(0, 2), elements[:1].reshape(())]
    text = print_graph(constants(arrays))
    for printed in text, through_mlir(text):
        results = evaluate(graph_of(printed), [])
        assert [(x.shape, x.tobytes()) for x in results] == [(x.shape, x.tobytes()) for x in arrays]


def test_a_region_shared_by_nested_nodes_is_printed_at_each() -> None:
    b = Builder()
    index, x = b.parameter(TensorType(DType.I32)), b.parameter(VECTOR)
    types = [index.type, VECTOR]
    inner = b.region(types, lambda b, _, x: [b.apply(ops.Fn.NEGATE, x)])
    outer = b.region(types, lambda b, i, x: [b.apply(ops.Fn.ADD, x, *b.node(ops.Case(), [i, i, x], [inner]))])
    graph = b.finish(b.node(ops.Case(), [index, index, x], [inner, outer, inner]))
    text = through_mlir(print_graph(graph))
    ones = np.ones(4, np.float32)
    assert [evaluate(graph_of(text), [np.int32(i), ones])[0][0] for i in range(3)] == [-1, 0, -1]


def test_functions_and_parameters_get_valid_distinct_names() -> None:
    b = Builder()
    x = b.parameter(VECTOR)
    for name in "main", "main", "<lambda>", "1é":
        (x,) = b.node(ops.Call(name), [x], [b.region([VECTOR], lambda b, x: [x])])
    text = print_graph(b.finish([x]), names=['a["é"]'])
    assert through_mlir(text).count("func.func") == 5
    assert parse_module(text).parameters[0].name == 'a["é"]'


def test_lowered_ops_print_as_custom_calls() -> None:
    b = Builder()
    text = print_graph(b.finish([b.add(ops.Cumulative(ops.Fn.ADD, 0), b.parameter(VECTOR))]))
    assert 'custom_call @tensorweld.cumulative(%arg0) {fn = "add", axis = 0}' in text
    assert "tensorweld.cumulative" in through_mlir(text)
