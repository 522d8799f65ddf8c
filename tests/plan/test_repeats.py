"""Repeated layers are planned and built once, and layers that only look alike are not."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
from compiling import compile_graph

from tensorweld.backends.cpu.compiler import generate
from tensorweld.codegen.statements import Launch
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, TensorType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import matmul
from tensorweld.library.tensor import Tensor
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options
from tensorweld.schedule.nest import Signature
from tensorweld.schedule.printer import print_plan
from tensorweld.schedule.tiling import Tiler
from tensorweld.target import AVX2

ROWS, WIDTH = 96, 32


@dataclass(frozen=True)
class Layer:
    scale: float = 0.5
    fill: float = 0.0
    low: int = 1
    fn: Fn = Fn.MAXIMUM
    dtype: DType = DType.I32
    direction: ops.Direction = ops.Direction.LT
    shares_operand: bool = False
    swaps_operands: bool = False
    keeps_product: bool = False


def parameter(b, *shape):
    return Tensor(b, b.parameter(TensorType(DType.F32, shape)))


def stored(x):
    return x.wrap(x.b.add(ops.Pin(ops.Placement.MATERIALISE), x.value))


def network(layers):
    b, kept = Builder(), []
    x = stored(parameter(b, ROWS, WIDTH) + 1)
    for layer in layers:
        product, gate, other = matmul(x, parameter(b, WIDTH, WIDTH)), *(parameter(b, *x.shape) for _ in "ab")
        other = gate if layer.shares_operand else other
        y = product * layer.scale + (gate * 9).astype(layer.dtype).astype(DType.F32)
        y = y.pad(1, layer.low, 1 - layer.low, layer.fill).slice(1, 0, WIDTH)
        y = t.where(t.compare(layer.direction, other, 0), *((y, gate) if layer.swaps_operands else (gate, y)))
        start = b.full(0, DType.F32)
        peak = y.wrap(b.reduce(layer.fn, y.value, start, (1,))).broadcast(y.shape, (0,))
        x = stored(y / (peak * peak + 9))
        kept += [product.value] * layer.keeps_product
    return b.finish([x.value, *kept])


def kernels(made):
    return {statement.kernel for statement in made.code.body if isinstance(statement, Launch)}


def expanded(llvm):
    """A hash of the entry and all that it calls. The order in which they were written sets their names."""
    hashes = {}
    for name, text in re.findall(r"^define [^@]*(@\w+)(.*?)^}$", llvm, re.MULTILINE | re.DOTALL):
        hashes[name] = hash(re.sub(r"@\w+", lambda used: str(hashes.get(used[0], used[0])), text))
    return hashes["@run"]


@pytest.mark.parametrize(
    "change",
    [
        {"scale": 0.25},
        {"fill": -0.0},
        {"low": 0},
        {"fn": Fn.MINIMUM},
        {"dtype": DType.I16},
        {"direction": ops.Direction.LE},
        {"shares_operand": True},
        {"swaps_operands": True},
        {"keeps_product": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_layer_that_differs_in_one_thing_gets_the_code_it_would_get_alone(change, monkeypatch):
    graph = network([Layer(), replace(Layer(), **change), Layer(), Layer()])
    shared = generate(graph, AVX2)
    monkeypatch.setattr(Signature, "__eq__", lambda self, other: self is other)
    apart = generate(graph, AVX2)
    assert len(kernels(shared)) < len(kernels(apart))
    assert print_plan(shared.plan) == print_plan(apart.plan)
    assert expanded(shared.llvm) == expanded(apart.llvm)


def test_more_layers_take_no_more_searches_or_kernels(monkeypatch):
    searches, search = [], Tiler.search
    monkeypatch.setattr(Tiler, "search", lambda tiler: searches.append(tiler) or search(tiler))

    def work(count):
        searches.clear()
        return len(kernels(generate(network([Layer()] * count), AVX2))), len(searches)

    assert work(4) == work(16)


def test_each_repeated_layer_runs_on_its_own_weights():
    graph, random = network([Layer()] * 4), np.random.default_rng(0)
    arrays = [random.standard_normal(type.shape, np.float32) for type in graph.parameter_types]
    (got,), (wanted,) = compile_graph(graph, Options(threads=2)).call(*arrays), evaluate(graph, arrays)
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6)


def stencil(steps):
    b = Builder()
    x, one = parameter(b, 300), b.full(1, DType.I32)
    for _ in range(steps):
        inner = (x.slice(0, 0, 298) + x.slice(0, 2, 300)) * 0.5
        x = x.wrap(b.add(ops.DynamicUpdateSlice(), x.value, inner.value, one))
    return b.finish([x.value])


def test_an_unrolled_stencil_reuses_its_kernels():
    assert len(kernels(generate(stencil(100), AVX2))) == len(kernels(generate(stencil(4), AVX2)))


def test_a_long_run_of_launches_is_cut_into_blocks_and_all_of_them_run():
    graph, x = stencil(300), np.random.default_rng(0).standard_normal(300, np.float32)
    blocks = re.split(r"\n\w+:\n", generate(graph, AVX2).llvm)
    assert max(block.count("call void @k") for block in blocks) <= 128
    np.testing.assert_array_equal(compile_graph(graph, Options(threads=1)).call(x), evaluate(graph, [x]))
