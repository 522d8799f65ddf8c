"""Constant weights that are mostly zeros are noticed, made small, and multiplied rightly in every format."""

from dataclasses import replace

import numpy as np
import pytest
from compiling import compile_graph
from fuzz.by_hand import assert_passes, sized_case
from passes.checking import nodes_of

from tensorweld.backends.cpu.compiler import generate, prepare
from tensorweld.backends.cpu.lowering import sparse, sparse_tables
from tensorweld.backends.cpu.lowering.sparse_tables import Format
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, TensorType
from tensorweld.library import layers
from tensorweld.library.arrays import constant, matmul
from tensorweld.library.tensor import Tensor
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options
from tensorweld.schedule.tuning import Tuning
from tensorweld.target import AVX2, AVX512, CORTEX_M4, NEON, SSE4, can_run, host_target

F32, F64, I32, I8, U8 = DType.F32, DType.F64, DType.I32, DType.I8, DType.U8
VECTOR_TARGETS = [target for target in (SSE4, AVX2, AVX512, NEON) if can_run(target)]
TARGETS = [*VECTOR_TARGETS, replace(host_target(), vector_bytes=0, masks=False)]


class Layers:
    """Elements are small whole numbers, so sums are exact in any order."""

    def __init__(self):
        self.b, self.random, self.inputs = Builder(), np.random.default_rng(0), []

    def input(self, *shape, dtype=F32, limits=(-4, 4)):
        self.inputs.append(self.random.integers(limits[0], limits[1] + 1, shape).astype(dtype.numpy))
        return Tensor(self.b, self.b.parameter(TensorType(dtype, shape)))

    def pruned(self, *shape, density=0.04, block=1, most=3):
        kept = self.random.random((*shape[:-1], -(-shape[-1] // block))) < density
        return self.random.integers(-most, most + 1, shape) * np.repeat(kept, block, -1)[..., : shape[-1]]

    def weights(self, *shape, dtype=F32, **pattern):
        return constant(self.b, self.pruned(*shape, **pattern).astype(dtype.numpy))

    def graph(self, *results):
        return self.b.finish([x.value for x in results])


def sparse_nodes(graph, target=AVX2, exact=False):
    return nodes_of(prepare(graph, target, exact=exact), ops.SparseMatmul)


def check(p, results, target, options=None):
    graph = p.graph(*results)
    lowered = prepare(graph, target)
    assert nodes_of(lowered, ops.SparseMatmul)
    assert not nodes_of(lowered, ops.Matmul)
    got = compile_graph(graph, options or Options(2), target).call(*p.inputs)
    for actual, meant, expected in zip(got, *(evaluate(x, p.inputs) for x in (lowered, graph)), strict=True):
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(meant, expected)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target.vector_bytes))
def test_a_zero_weight_still_makes_nan_of_an_infinity(always_sparse, target):
    p = Layers()
    window = layers.sliding([1, 1], [1, 1], [1, 1], [1, 1])
    results = [
        matmul(p.input(37, 70), p.weights(70, 50, density=0.4)),
        matmul(p.input(3, 70), p.weights(70, 320, density=0.4, block=16)),
        layers.convolution(p.input(1, 8, 6, 6), p.weights(16, 8, 3, 3, density=0.4), window),
    ]
    for x in p.inputs:
        x.flat[[0, 1, 75, 150]] = np.inf, -np.inf, -np.inf, np.nan
    assert all(np.isinf(y).any() and np.isnan(y).any() for y in evaluate(p.graph(*results), p.inputs))
    with np.errstate(invalid="ignore"):
        check(p, results, target)


@pytest.fixture
def always_sparse(monkeypatch):
    monkeypatch.setattr(sparse, "_WORTHWHILE", 1e9)


def float_layers(p):
    hidden = matmul(p.input(2, 32, 520), p.weights(520, 256)) + 1
    return [
        matmul(hidden, p.weights(256, 131, block=4)),
        matmul(p.input(37, 301), p.weights(301, 270)),
        matmul(p.weights(150, 200), p.input(200, 45)),
        matmul(p.input(3, 130, dtype=F64), p.weights(130, 70, dtype=F64)),
        matmul(p.input(1, 4200), p.weights(4200, 50, block=16)),
    ]


def by_output(p, entries, depth):
    return Tensor(p.b, p.b.broadcast(p.b.constant(entries), (depth, len(entries)), (1,)))


def quantized_layers(p):
    zeros = p.random.integers(100, 150, 90)
    levels = constant(p.b, (p.pruned(200, 90, most=100) + zeros).astype(np.uint8))
    moved = levels.astype(I32) - by_output(p, zeros.astype(np.int32), 200)
    scales = by_output(p, (2.0 ** p.random.integers(-3, 3, 100)).astype(np.float32), 140)
    narrow = p.weights(140, 100, dtype=I8, most=127)
    return [
        matmul(p.input(20, 200, dtype=U8, limits=(0, 255)).astype(I32) - 7, moved),
        matmul(p.input(16, 140), narrow.astype(F32) * scales),
        matmul(p.input(1, 140), narrow.astype(F32) * scales),
        matmul(p.input(18, 140, dtype=I32, limits=I32.limits), narrow.astype(I32)),
    ]


def convolutions(p):
    image = p.input(2, 32, 9, 8)
    windows = {
        1: layers.sliding([1, 1], [0, 0], [0, 0], [1, 1]),
        3: layers.sliding([2, 1], [1, 2], [0, 1], [1, 2]),
    }
    odd = layers.convolution(p.input(1, 7, 6, 6), p.weights(30, 7, 3, 3), windows[3])
    return [
        odd,
        *(layers.convolution(image, p.weights(40, 32, k, k), window) for k, window in windows.items()),
    ]


PROGRAMS = {build.__name__: build for build in (float_layers, quantized_layers, convolutions)}


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target.vector_bytes))
@pytest.mark.parametrize("name", PROGRAMS)
def test_products_are_right(name, target, always_sparse):
    p = Layers()
    check(p, PROGRAMS[name](p), target)


@pytest.mark.parametrize(
    "form",
    [
        Format(along_rows=True, width=2, block=1, members=4, slab=320, chunk=12),
        Format(along_rows=True, width=48, block=2, members=2, slab=16, chunk=6),
        Format(along_rows=False, width=3, block=32, members=1, slab=64, chunk=1),
        Format(along_rows=False, width=2, block=1, members=4, slab=256, chunk=300),
    ],
    ids=str,
)
def test_formats_are_right_in_small_tiles(form, monkeypatch, always_sparse):
    monkeypatch.setattr(sparse_tables, "best_format", lambda problem, densities: form)
    p = Layers()
    uneven = p.pruned(330, 77)
    uneven[:, 5], uneven[:, 20:60] = 1, 0
    weights = constant(p.b, uneven.astype(np.float32))
    results = [matmul(p.input(rows, 330), weights).slice(1, 3, 75) for rows in (53, 112)]
    check(p, results, host_target(), Options(2, tuning=Tuning(cache=0.02, staging=10, hand_off=0.001)))


def test_integer_sums_beyond_what_floats_hold_stay_integers(always_sparse):
    p, weights = Layers(), np.zeros((700, 16), np.int8)
    weights[:601, 0] = 127
    x = p.input(16, 700, dtype=U8, limits=(255, 255)).astype(I32)
    check(p, [matmul(x, constant(p.b, weights).astype(I32))], host_target())


def layer(rows=64, dtype=F32, **pattern):
    p = Layers()
    weights = p.weights(512, 512, dtype=I8 if dtype is I32 else dtype, **pattern).astype(dtype)
    return p.graph(matmul(p.input(rows, 512, dtype=U8 if dtype is I32 else dtype).astype(dtype), weights))


@pytest.mark.parametrize("target", [AVX2, AVX512, NEON, CORTEX_M4], ids=lambda target: target.cpu)
def test_the_cost_model_takes_only_weights_that_are_sparse_enough(target):
    assert sparse_nodes(layer(density=0.1), target)
    assert sparse_nodes(layer(rows=1, density=0.1, block=16), target)
    assert not sparse_nodes(layer(density=0.7), target)
    assert not sparse_nodes(layer(rows=1, density=0.6), target)


def test_exact_keeps_float_products_dense_but_not_integer_ones():
    assert not sparse_nodes(layer(), exact=True)
    assert sparse_nodes(layer(dtype=I32), exact=True)


@pytest.mark.parametrize(("dtype", "share"), [(F32, 0.14), (I32, 0.06)])
def test_weights_shrink_on_a_microcontroller(dtype, share):
    weights = generate(layer(rows=1, dtype=dtype, density=0.1), CORTEX_M4).layout.weights
    assert sum(weight.array.nbytes for weight in weights) < share * 4 * 512 * 512


def test_quantized_weights_stay_narrow():
    p = Layers()
    scales = by_output(p, p.random.random(512, np.float32), 512)
    graph = p.graph(matmul(p.input(64, 512), p.weights(512, 512, dtype=I8).astype(F32) * scales))
    assert [node.operands[1].dtype for node in sparse_nodes(graph)] == [I8] * 2  # One is for special values.


def test_transposes_cancel_between_layers():
    p = Layers()
    x = p.input(64, 512)
    for _ in range(3):
        x = abs(matmul(x, p.weights(512, 512)) + 1)
    nests = [stage.nest for fusion in generate(p.graph(x), AVX512).plan.fusions() for stage in fusion.stages]
    assert sum(nest.across is not None for nest in nests) == 2


def test_results_do_not_depend_on_tiles_or_threads():
    p = Layers()
    weights = (p.pruned(600, 700, density=0.1) * p.random.random((600, 700))).astype(np.float32)
    graph = p.graph(matmul(p.input(96, 600), constant(p.b, weights)))
    assert sparse_nodes(graph, host_target())
    x = p.random.standard_normal((96, 600), np.float32)
    choices = Options(1), Options(3, tuning=Tuning(cache=0.02, hand_off=0.001))
    serial, threaded = (compile_graph(graph, options).call(x)[0] for options in choices)
    np.testing.assert_array_equal(serial, threaded)
    np.testing.assert_allclose(serial, evaluate(graph, [x])[0], atol=1e-4)


def test_weights_from_outside_a_loop_are_noticed():
    p = Layers()
    b, x, weights = p.b, p.input(32, 256).value, p.weights(256, 256, density=0.01, most=1).value
    operands = [b.full(0, I32), x, weights]

    def condition(b, step, x, weights):
        return [(Tensor(b, step) < 20).value]

    def body(b, step, x, weights):
        y = b.apply(Fn.SIGN, b.add(ops.Dot((1,), (0,)), x, weights))
        return [(Tensor(b, step) + 1).value, y]

    regions = [b.region([y.type for y in operands], part) for part in (condition, body)]
    check(p, [Tensor(b, b.node(ops.While(2), operands, regions)[1])], host_target())


def test_dense_weights_are_only_sampled(monkeypatch):
    monkeypatch.setattr("tensorweld.backends.cpu.lowering.sparse.evaluate_node", None)
    assert not sparse_nodes(layer(density=1, most=100))
    assert not sparse_nodes(layer(dtype=I32, density=1, most=100))


@pytest.mark.parametrize("target", VECTOR_TARGETS, ids=lambda target: str(target.vector_bytes))
def test_rows_that_share_a_cache_set_are_transposed_in_squares(target):
    p = Layers()
    x, y = p.input(48, 512, limits=(0, 9999)), p.input(64, 256, dtype=F64, limits=(0, 9999))
    graph = p.graph(*(Tensor(p.b, p.b.transpose(z.value, (1, 0))) for z in (x, y)))
    for got, given in zip(compile_graph(graph, Options(2), target).call(*p.inputs), p.inputs, strict=True):
        np.testing.assert_array_equal(got, given.T)


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize(("usual", "target"), [(3, AVX2), (70, host_target())])
def test_one_compilation_takes_any_number_of_rows(always_sparse, usual, target):
    def types(rows):
        return [TensorType(F32, shape) for shape in ((rows, 70), (60, rows), (rows, 16, 40), (rows, 4, 3, 3))]

    def body(b, *inputs):
        p, window = Layers(), layers.sliding([1, 1], [1, 1], [1, 1], [1, 1])
        p.b, (x, turned, packed, image) = b, (Tensor(b, x) for x in inputs)
        results = (
            matmul(x, p.weights(70, 150)),
            matmul(p.weights(50, 60), turned),
            matmul(packed, p.weights(40, 64, block=4)),
            layers.convolution(image, p.weights(64, 4, 3, 3), window),
        )
        return [y.value for y in results]

    calls = [(rows,) for rows in (usual, 0, 1, 15, 16, 17, 65)]
    case = sized_case(types, body, calls, target if can_run(target) else None)
    assert not nodes_of(prepare(case.graph, case.target), ops.Matmul)
    assert_passes(case)
