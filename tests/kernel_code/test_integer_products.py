"""Products of narrow integers are exact, on every instruction set, and their weights stay narrow."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from compiling import compile_graph
from passes.checking import nodes_of

from tensorweld.backends.cpu.compiler import generate, prepare
from tensorweld.backends.cpu.llvm.objects import assembly
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.library import layers
from tensorweld.library.arrays import constant, matmul
from tensorweld.library.tensor import Tensor
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options
from tensorweld.target import AVX2, AVX512, CORTEX_M4, NEON, SSE4, WASM, can_run, host_target

VNNI = replace(AVX512, features=AVX512.features + ",+avx512vnni")
AVX_VNNI = replace(AVX2, features=AVX2.features + ",+avxvnni")
DOT_PRODUCT = replace(NEON, features="+neon,+dotprod")
TARGETS = [target for target in (SSE4, AVX2, AVX512, VNNI, AVX_VNNI, NEON, DOT_PRODUCT) if can_run(target)]
I4, U4, I8, U8, I16, U16 = DType.I4, DType.U4, DType.I8, DType.U8, DType.I16, DType.U16


def extremes(random, dtype, shape, limits=None):
    """Mostly the least and the greatest value, with whole rows and columns of each."""
    low, high = limits or dtype.limits
    values = np.where(
        random.random(shape) < 0.3, random.integers(low, high + 1, shape), random.choice([low, high], shape)
    )
    values[..., 0], values[..., -1], values[0] = low, high, high
    return values.astype(dtype.numpy)


class Products:
    def __init__(self):
        self.b, self.random, self.inputs, self.results = Builder(), np.random.default_rng(0), [], []

    def operand(self, dtype, shape, *, fixed=False, zero=0, limits=None, wide=DType.I32):
        array = extremes(self.random, dtype, shape, limits)
        if fixed:
            return constant(self.b, array).astype(wide) - zero
        self.inputs.append(array)
        return Tensor(self.b, self.b.parameter(TensorType(dtype, shape))).astype(wide) - zero

    def graph(self, *results):
        return self.b.finish([x.value for x in results])

    def check(self, target, *results):
        graph = self.graph(*results)
        got = compile_graph(graph, Options(2), target).call(*self.inputs)
        for actual, expected in zip(got, evaluate(graph, self.inputs), strict=True):
            np.testing.assert_array_equal(actual, expected)
        return [node.op.group for node in nodes_of(prepare(graph, target), ops.Matmul)]


def extreme_operands(p, fixed):
    pairs = [(U8, I8), (I8, I8), (U8, U8), (I16, I8), (I16, I16), (U16, U16), (I4, U8)]
    return [matmul(p.operand(x, (13, 67)), p.operand(y, (67, 83), fixed=fixed)) for x, y in pairs]


def zero_points_and_weights_that_cannot_saturate(p):
    small = matmul(
        p.operand(U8, (9, 2500), zero=131), p.operand(I8, (2500, 70), fixed=True, limits=(-64, 64))
    )
    moved = matmul(
        p.operand(I8, (2, 9, 66), zero=-7), p.operand(U8, (66, 70), fixed=True, zero=3, limits=(170, 233))
    )
    window = layers.sliding([2, 1], [1, 2], [0, 1], [1, 2])
    convolutions = [
        layers.convolution(
            p.operand(I8, (2, channels * groups, 9, 11), zero=5),
            p.operand(I8, (24 * groups, channels, 3, 3), fixed=True, limits=(-64, 64)),
            window,
            groups,
        )
        for channels, groups in [(3, 1), (1, 1), (6, 2), (20, 1)]
    ]
    return [small, moved, *convolutions]


PROGRAMS = {
    "variable": partial(extreme_operands, fixed=False),
    "fixed": partial(extreme_operands, fixed=True),
    "zero points": zero_points_and_weights_that_cannot_saturate,
}


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.features)
@pytest.mark.parametrize("name", PROGRAMS)
def test_products_are_exact(target, name):
    p = Products()
    products = PROGRAMS[name](p)
    groups = p.check(target, *products)
    assert all(groups) and (name == "zero points" or len(groups) == len(products))


@pytest.mark.parametrize(
    ("pair", "group"), [((127, 1), 4), ((-128, 0), 4), ((127, -128), 4), ((65, 64), 2), ((-128, -1), 2)]
)
def test_bytes_are_paired_in_sixteen_bits_only_if_they_must_fit(pair, group):
    if not can_run(AVX2):
        pytest.skip("it needs AVX2")
    p = Products()
    weights = np.tile(np.array(pair, np.int8)[:, None], (32, 40))
    weights[0, 0] = 0
    assert p.check(AVX2, matmul(p.operand(U8, (12, 64)), constant(p.b, weights).astype(DType.I32))) == [group]


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        (VNNI, U8, "vpdpbusd"),
        (VNNI, I16, "vpdpwssd"),
        (AVX_VNNI, I8, "vpdpbusd"),
        (AVX2, U8, "vpmaddwd"),
        (DOT_PRODUCT, U8, "sdot"),
        (WASM, U8, "i32x4.dot_i16x8_s"),
        (CORTEX_M4, I8, "smlad"),
    ],
)
def test_each_target_uses_its_own_instruction(target, dtype, instruction):
    p = Products()
    graph = p.graph(matmul(p.operand(dtype, (64, 128)), p.operand(I8, (128, 96), fixed=True)))
    assert instruction in assembly(generate(graph, target).llvm, target)


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("dtype", [I8, U8, I4, U4, DType.I2, DType.U2])
def test_weights_stay_narrow_in_a_float_product(dtype, rows):
    p = Products()
    levels = p.operand(dtype, (250, 256), fixed=True, zero=3, wide=DType.F32)
    scales = constant(p.b, 2.0 ** p.random.integers(-2, 2, (250, 8)).astype(np.float32))
    weights = levels * scales.broadcast((250, 8, 32), (0, 1)).reshape(levels.shape)
    product = matmul(p.operand(I4, (rows, 256), wide=DType.F32), weights.transpose((1, 0)))  # No sum rounds.
    p.check(host_target(), product)
    stored = sum(weight.type.nbytes for weight in generate(p.graph(product), host_target()).layout.weights)
    assert stored < 250 * 256 * (max(dtype.bits, 4) / 8 + 0.2)
