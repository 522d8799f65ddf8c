"""What whole models need: one layout, folded scales, Winograd, and weights that are packed once."""

import gc
import itertools
import sys
import weakref

import numpy as np
import pytest
from compiling import compile_graph
from passes.checking import checked, nodes_of
from passes.networks import Net

from tensorweld.backends.cpu.compiler import build_module, generate, prepare
from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.library import arrays, layers
from tensorweld.library import tensor as t
from tensorweld.passes.pipeline import optimize
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options
from tensorweld.runtime.weights import resident
from tensorweld.target import AVX2, SSE4, host_target


def error(graph, x, target=None, **options):
    (got,), (want,) = compile_graph(graph, Options(2, **options), target).call(x), evaluate(graph, [x])
    return np.max(np.abs(got - want)) / np.max(np.abs(want))


def multiplications(graph):
    """Of the usual way through each branch."""
    (branch,) = nodes_of(prepare(graph, AVX2), ops.Case)
    products = nodes_of(branch.regions[1], ops.Matmul)
    return sum(node.operands[0].type.size * node.op.columns for node in products)


def test_a_conv_net_is_transposed_only_at_its_input():
    net = Net((2, 3, 12, 10))
    x = net.pool(t.maximum(net.norm(net.conv(net.input, 8)), 0))
    y = net.conv(arrays.pad(x, [0, 0, 1, 0], [0, 0, 0, 1], x.wrap(net.b.full(1, x.dtype))), 8)
    y = t.concatenate([y.slice(2, 1, 7).slice(3, 0, 5).reverse(3) + x, x], 1)
    graph = net.graph(net.conv(y, 4, 1).reduce(ops.Fn.MAXIMUM, (2, 3)))
    after = checked(lambda graph: optimize(graph, exact=True), graph, [net.example()])
    assert [node.operands for node in nodes_of(after, ops.Transpose)] == [after.parameters]


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (3,), (0, 2), (1, 3), (0, 2, 3)])
def test_reductions_keep_their_other_axes_in_order(axes):
    net = Net((2, 3, 4, 5))
    graph = net.graph(-net.conv(net.input, 6).reduce(ops.Fn.MAXIMUM, axes))
    checked(optimize, graph, [net.example()])


@pytest.mark.parametrize("is_conv", [True, False])
def test_batch_norm_folds_into_the_weights(is_conv):
    net = Net((2, 32, 6, 6) if is_conv else (9, 100))
    graph = net.graph(
        net.norm(net.conv(net.input, 24, stride=2) if is_conv else net.dense(net.input, 50)) / 3
    )
    assert [node.op.fn for node in nodes_of(optimize(graph), ops.Apply)] == [ops.Fn.ADD]
    assert len(nodes_of(optimize(graph, exact=True), ops.Apply)) == 4
    assert error(graph, net.example()) < 1e-6


@pytest.mark.parametrize("factor", [0.0, np.inf, np.nan, 1e-20, 1e20])
def test_extreme_scales_are_not_folded(factor):
    net = Net((9, 100))
    checked(optimize, net.graph(net.dense(net.input, 50) * factor), [net.example()])


def test_scales_along_rows_or_of_shared_results_are_not_folded():
    net = Net((50, 100))
    first, second = net.dense(net.input, 50), net.dense(net.input, 50)
    by_row = first * net.weights(50).broadcast(first.shape, (0,))
    checked(optimize, net.graph(by_row, second, second * 3), [net.example()])


@pytest.mark.parametrize(
    ("shape", "outputs", "low", "high", "target"),
    [
        ((1, 64, 28, 28), 64, None, None, None),
        ((3, 70, 13, 9), 83, None, None, None),
        ((2, 64, 11, 17), 96, [0, 2], [3, -1], AVX2),
        ((5, 128, 2, 2), 128, None, None, SSE4),
    ],
)
def test_winograd_saves_multiplications_and_stays_accurate(shape, outputs, low, high, target):
    net = Net(shape)
    y = net.conv(t.maximum(net.input, 0), outputs, low=low, high=high)
    graph = net.graph(y)
    assert multiplications(graph) < 0.5 * y.value.type.size * shape[1] * 9
    assert error(graph, net.example(), target) < 4e-6


@pytest.mark.parametrize("cropped", [np.nan, 1e30])
def test_winograd_does_not_read_what_negative_padding_crops(cropped):
    net = Net((2, 64, 18, 18))
    y = net.conv(net.input, 96, low=[-1, 0], high=[-2, -1])
    graph, x = net.graph(y), net.example()
    x[:, :, 0] = x[:, :, -2:] = x[:, :, :, -1] = cropped
    assert multiplications(graph) < 0.5 * y.value.type.size * 64 * 9
    assert error(graph, x, AVX2) < 4e-6


def test_winograd_in_double_precision():
    net = Net((1, 64, 16, 16), DType.F64)
    assert error(net.graph(net.conv(net.input, 64)), net.example()) < 1e-14


@pytest.mark.parametrize(("shape", "low"), [((2, 64, 18, 15), None), ((5, 128, 2, 4), [2, 0])])
def test_winograd_keeps_a_special_pixel_to_its_own_windows(shape, low):
    net = Net(shape)
    graph = net.graph(net.conv(net.input, 128, low=low))
    assert multiplications(graph)
    usual, direct = (compile_graph(graph, Options(2, exact=exact)).call for exact in (False, True))
    for scale in 1, 1e-25, 1e12:
        x = net.example() * np.float32(scale)
        assert not np.array_equal(usual(x)[0], direct(x)[0])  # An even image takes the quick way.
    places = [np.s_[1, 3, 1, 1], np.s_[0, :, -1, -1], np.s_[1, 5, 0, :], np.s_[0]]
    for marker, place in itertools.product([np.nan, np.inf, 1e3, -9999, 1e6, -3.4e38, 0], places):
        x = net.example()
        x[place] = marker
        (got,), (want,) = usual(x), direct(x)
        np.testing.assert_array_equal(got[~np.isfinite(want)], want[~np.isfinite(want)])
        with np.errstate(invalid="ignore"):  # Each pixel is judged by its own size.
            assert not (np.abs(got - want) > 1e-4 * np.abs(want).max(1, keepdims=True)).any()
        assert np.array_equal(np.isfinite(got), np.isfinite(want))


@pytest.mark.parametrize("rows", [1, 7, 100])
def test_streamed_weights_are_prefetched(rows):
    net = Net((rows, 1100))
    graph = net.graph(layers.gelu(net.dense(net.input, 1301)))
    assert "llvm.prefetch" in generate(graph, host_target()).llvm
    assert error(graph, net.example()) < 2e-6


def test_specialisations_share_one_packed_copy_while_any_is_alive():
    def packed(rows):
        net = Net((rows, 300))
        (weight,) = generate(net.graph(net.dense(net.input, 500)), host_target()).layout.weights
        return resident(weight)

    copies = [packed(rows) for rows in (1, 2, 16, 129)]
    assert all(copy is copies[0] for copy in copies)
    watcher = weakref.ref(copies[0])
    del copies
    gc.collect()
    assert watcher() is None


def test_a_long_chain_of_large_constants_folds():
    net = Net((1 << 14,))
    chain = net.weights(1 << 14)
    for _ in range(150):
        chain = (chain + chain.reverse(0)) * 0.5
    plenty = net.weights(40, 1 << 14).reduce(ops.Fn.MAXIMUM, (0,))
    after = checked(optimize, net.graph(net.input + chain, plenty), [net.example()])
    assert len(after.nodes) == 3


@pytest.mark.skipif(host_target().architecture != "x86_64", reason="only x86-64 code is compiled in parts")
def test_a_large_program_is_compiled_in_parts_that_give_the_same_bits():
    net = Net((1, 3, 40, 40))
    x = net.input
    for channels in 16, 24, 32, 20:
        x = t.sin(net.conv(x, channels) * 1e5)  # Large angles take a routine and a table, which parts share.
    graph, example = net.graph(x, x.sum((1,)).at(1, 0)), net.example()
    interval = sys.getswitchinterval()
    one, many, again = (build_module(graph, host_target(), Options(count)).objects for count in (1, 3, 3))
    assert len(one) == 1 and len(many) > 3 and many == again
    assert sys.getswitchinterval() == interval
    whole, split = (compile_graph(graph, Options(threads)).call(example) for threads in (1, 3))
    assert [x.tobytes() for x in whole] == [x.tobytes() for x in split]
