import math

import numpy as np
import pytest
from passes.checking import checked, formula, nodes_of, program

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, TensorType
from tensorweld.passes.pipeline import optimize
from tensorweld.passes.simplify import simplify

ARGUMENTS = "%a: <4x6xf32>, %b: <4xf32>, %c: <f32>, %d: <i32>"
SPREAD = "%s = .broadcast_in_dim %b, dims = [0] : (<4xf32>) -> <4x6xf32>\n "
JOINED = SPREAD + "%j = .concatenate %s, %a, dim = 0 : (<4x6xf32>, <4x6xf32>) -> <8x6xf32>\n "
TURNED = "%t = .transpose %a, dims = [1, 0] : (<4x6xf32>) -> <6x4xf32>\n "
NINE = "%n = .constant dense<9> : <i32>\n "


@pytest.mark.parametrize(
    ("body", "shape", "expected"),
    [
        ("%r = .constant dense<[2.0, 2.0]> : <2xf32>", "2", "2.0"),
        ("%r = .constant dense<[0.0, -0.0, 0.0]> : <3xf32>", "3", "constant"),
        (TURNED + "%r = .transpose %t, dims = [1, 0] : (<6x4xf32>) -> <4x6xf32>", "4x6", "a"),
        (TURNED + "%r = .reshape %t : (<6x4xf32>) -> <4x6xf32>", "4x6", "reshape(transpose(a))"),
        (
            "%f = .reshape %a : (<4x6xf32>) -> <24xf32>\n %r = .reshape %f : (<24xf32>) -> <4x6xf32>",
            "4x6",
            "a",
        ),
        (
            SPREAD + "%r = .broadcast_in_dim %s, dims = [2, 0] : (<4x6xf32>) -> <6x2x4xf32>",
            "6x2x4",
            "broadcast(b)",
        ),
        (SPREAD + "%r = .transpose %s, dims = [1, 0] : (<4x6xf32>) -> <6x4xf32>", "6x4", "broadcast(b)"),
        (SPREAD + "%r = .reshape %s : (<4x6xf32>) -> <1x4x1x6xf32>", "1x4x1x6", "broadcast(b)"),
        (SPREAD + "%r = .reshape %s : (<4x6xf32>) -> <6x4xf32>", "6x4", "reshape(broadcast(b))"),
        (SPREAD + "%r = .slice %s [1:4:2, 0:3] : (<4x6xf32>) -> <2x3xf32>", "2x3", "broadcast(slice(b))"),
        (
            SPREAD
            + "%t = .broadcast_in_dim %c, dims = [] : (<f32>) -> <4x6xf32>\n %r = .add %s, %t : <4x6xf32>",
            "4x6",
            "broadcast(add(b, broadcast(c)))",
        ),
        (SPREAD + "%r = .add %s, %a : <4x6xf32>", "4x6", "add(broadcast(b), a)"),
        (JOINED + "%r = .slice %j [4:8, 0:6] : (<8x6xf32>) -> <4x6xf32>", "4x6", "a"),
        (
            JOINED + "%r = .slice %j [3:7, 0:6] : (<8x6xf32>) -> <4x6xf32>",
            "4x6",
            "slice(concatenate(broadcast(b), a))",
        ),
        (
            "%s = .slice %a [0:4, 1:6:2] : (<4x6xf32>) -> <4x3xf32>\n %r = .slice %s [1:2, 0:3:2] : (<4x3xf32>) -> <1x2xf32>",
            "1x2",
            "slice(a)",
        ),
        ("%r = .pad %b, %c, low = [0], high = [0], interior = [0] : (<4xf32>, <f32>) -> <4xf32>", "4", "b"),
        (
            "%r = .pad %b, %c, low = [-1], high = [1], interior = [0] : (<4xf32>, <f32>) -> <4xf32>",
            "4",
            "pad(b, c)",
        ),
        (
            NINE + "%r = .dynamic_slice %a, %d, %n, sizes = [4, 2] : (<4x6xf32>, <i32>, <i32>) -> <4x2xf32>",
            "4x2",
            "slice(a)",
        ),
        (
            NINE + "%r = .dynamic_slice %a, %d, %n, sizes = [3, 2] : (<4x6xf32>, <i32>, <i32>) -> <3x2xf32>",
            "3x2",
            "dynamicslice(a, d, 9)",
        ),
        (
            SPREAD
            + "%r = .dynamic_update_slice %s, %a, %d, %d : (<4x6xf32>, <4x6xf32>, <i32>, <i32>) -> <4x6xf32>",
            "4x6",
            "a",
        ),
    ],
)
def test_views(body: str, shape: str, expected: str) -> None:
    assert formula(checked(simplify, program(ARGUMENTS, body, f"<{shape}xf32>"))) == expected


def assert_nothing_is_empty(graph: Graph) -> None:
    for node in nodes_of(graph, object):
        if not isinstance(node.op, ops.Constant | ops.Loop | ops.Case):
            assert all(value.type.size for value in node.operands + node.results)


def test_ops_on_nothing_are_replaced() -> None:
    b = Builder()
    nothing, x, scalar = (b.parameter(TensorType(DType.F32, shape)) for shape in [(0, 3), (2, 3), ()])
    zero = b.full(0, DType.I32)
    results = [
        b.apply(Fn.EXP, nothing),
        b.reduce(Fn.ADD, nothing, scalar, (0,)),
        b.add(ops.Dot((0,), (0,)), nothing, nothing),
        b.add(ops.Pad((1, 0), (0, 0), (0, 0)), nothing, scalar),
        b.add(ops.Concatenate(0), nothing, x),
        b.add(ops.DynamicUpdateSlice(), x, nothing, zero, zero),
    ]
    assert formula(checked(simplify, b.finish(results))) == "constant; broadcast(c); 0.0; broadcast(c); b; b"


def test_windows_and_indices_with_nothing_in_them_are_replaced() -> None:
    b = Builder()
    nothing, x, scalar = (b.parameter(TensorType(DType.F32, shape)) for shape in [(1, 0, 3), (2, 3, 4), ()])
    indices, no_indices = (b.parameter(TensorType(DType.I32, shape)) for shape in [(5, 0), (0, 1)])
    add = b.region([scalar.type] * 2, lambda inner, p, q: [inner.apply(Fn.ADD, p, q)])
    padded = ops.Sliding((1, 1, 1), (0, 2, 0), (0, 1, 0), (1, 1, 1), (1, 1, 1))
    origin = ops.IndexAxes(window=(1, 2), collapsed=(0,), indexed=(), vector=1)
    rows = ops.IndexAxes(window=(1, 2), collapsed=(0,), indexed=(0,), vector=1)
    gathered = b.add(ops.Gather(origin, (1, 2, 2)), x, indices)
    results = [
        *b.node(ops.ReduceWindow((1, 2, 1), padded), [nothing, scalar], [add]),
        b.add(ops.Convolution(ops.Sliding((1,), (2,), (1,), (1,), (1,))), nothing, x),
        *b.node(ops.Scatter(origin), [x, indices, gathered], [add]),
        *b.node(ops.Scatter(rows), [x, no_indices, b.add(ops.Gather(rows, (1, 3, 4)), x, no_indices)], [add]),
    ]
    assert_nothing_is_empty(checked(simplify, b.finish(results)))


def test_a_slice_of_deeply_nested_concatenations_does_not_overflow_the_stack() -> None:
    b = Builder()
    joined = x = b.parameter(TensorType(DType.I8, (2,)))
    for _ in range(2000):
        joined = b.add(ops.Concatenate(0), joined, x)
    assert checked(simplify, b.finish([b.slice_axis(joined, 0, 0, 1)])).result_types[0].shape == (1,)


def random_step(b: Builder, x: Value, random: np.random.Generator) -> Value:
    def integers(low: int, high: int, count: int = x.rank) -> tuple[int, ...]:
        return tuple(random.integers(low, high, count).tolist())

    order, axis = tuple(random.permutation(x.rank).tolist()), int(random.integers(max(x.rank, 1)))
    match int(random.integers(10 if x.rank else 2)):
        case 0:
            axes = tuple(random.permutation(x.rank + 1).tolist())[: x.rank]
            sizes = {at: size for at, size in zip(axes, x.shape, strict=True) if size != 1}
            return b.add(
                ops.Broadcast(
                    tuple(sizes.get(at, size) for at, size in enumerate(integers(1, 4, x.rank + 1))), axes
                ),
                x,
            )
        case 1:
            shape = [size for size in x.shape if size != 1]
            shape[axis:axis] = [1] * int(random.integers(2))
            return b.add(ops.Reshape(tuple(shape)), x)
        case 2:
            return b.add(ops.Reshape((math.prod(x.shape[:2]), *x.shape[2:])), x)
        case 3:
            return b.add(ops.Transpose(order), x)
        case 4:
            return b.add(ops.Reverse(order[:axis]), x)
        case 5:
            starts = tuple(int(random.integers(max(size, 1))) for size in x.shape)
            return b.add(ops.Slice(starts, x.shape, integers(1, 3)), x)
        case 6:
            low = tuple(max(edge, -size) for edge, size in zip(integers(-1, 2), x.shape, strict=True))
            return b.add(
                ops.Pad(low, (0,) * x.rank, tuple(gap // 3 for gap in integers(0, 4))), x, b.full(7, x.dtype)
            )
        case 7:
            return b.add(ops.Concatenate(axis), b.full(7, x.dtype, x.shape), x)
        case 8:
            counts = b.add(ops.Iota(TensorType(x.dtype, (x.shape[axis],)), 0))
            return b.apply(Fn.SUBTRACT, x, b.broadcast(counts, x.shape, (axis,)))
    return b.reduce(Fn.ADD, x, b.full(1, x.dtype), (axis,))


@pytest.mark.parametrize("seed", range(8))
def test_random_chains_keep_their_values(seed: int) -> None:
    random, b = np.random.default_rng(seed), Builder()
    data = np.arange(6, dtype=np.int32).reshape(2, 1, 3)
    sources = [b.parameter(TensorType.of(data)), b.constant(data), b.add(ops.Iota(TensorType.of(data), 2))]
    results = []
    for chain in range(90):
        x = sources[chain % 3]
        for _ in range(7):
            results.append(x := random_step(b, x, random))
    assert_nothing_is_empty(checked(optimize, b.finish(results), [data]))
