"""split_complex leaves no complex value, and changes no result."""

import numpy as np
import pytest
from library.running import build, evaluate_split, from_parts, normal

from tensorweld.ir import ops
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.patterns import monoid
from tensorweld.ir.types import DType, TensorType
from tensorweld.library import tensor
from tensorweld.library.tensor import Tensor, where
from tensorweld.passes.complex import split_complex
from tensorweld.passes.simplify import simplify
from tensorweld.reference.evaluate import evaluate

COMPLEX, INDEX = TensorType(DType.C64), TensorType(DType.I32)
ROWS = ops.IndexAxes(window=(1,), collapsed=(0,), indexed=(0,), vector=1)
# Small whole numbers, so that there are ties and every product is exact.
Z, W = (np.round(normal((4, 3), np.complex64, seed)) for seed in range(2))
INDICES = np.array([2, 0, 2, 7], np.int32)


def region(b, types, body):
    return b.region(
        types, lambda inner, *values: [x.value for x in body(*(Tensor(inner, v) for v in values))]
    )


def combiner(b, fn):
    return region(b, [COMPLEX] * 2, lambda x, y: [tensor.apply(fn, x, y)])


def movement(b, z, w, indices):
    start = Tensor(b, indices).at(0, 0).value
    return [
        b.add(ops.Reverse((0,)), b.transpose(b.reshape(z, (2, 6)), (1, 0))),
        b.broadcast(b.slice_axis(z, 0, 1, 2), (5, 3), (0, 1)),
        b.add(ops.Pad((1, -1), (0, 2), (1, 0)), z, b.full(2 - 3j, z.dtype)),
        b.add(ops.Concatenate(1), z, w, z),
        b.add(ops.Gather(ROWS, (1, 3)), z, indices),
        b.add(ops.DynamicUpdateSlice(), z, b.add(ops.DynamicSlice((2, 1)), w, start, start), start, start),
        b.add(ops.Iota(z.type, 1)),
        b.constant(W),
        z,
        indices,
    ]


def conversions(b, z, w, indices):
    narrowed = [b.convert(z, dtype) for dtype in (DType.C128, DType.F16, DType.I32, DType.BOOL)]
    return [
        *narrowed,
        b.convert(indices, DType.C64),
        b.apply(Fn.COMPLEX, b.apply(Fn.IMAG, z), b.apply(Fn.REAL, w)),
    ]


def comparisons(b, z, w, indices):
    x, y = Tensor(b, z), Tensor(b, w)
    tests = [tensor.compare(direction, x, other) for direction in Direction for other in (y, tensor.conj(x))]
    return [
        result.value for result in (*tests, where(x < y, -x, y), tensor.maximum(x, y), tensor.minimum(x, y))
    ]


def products(b, z, w, indices):
    convolution = ops.Convolution(ops.Sliding((1,), (1,), (1,), (1,), (1,)))
    return [
        b.add(ops.Dot((0,), (0,)), z, w),
        b.add(ops.Dot((0, 1), (0, 1)), z, w),
        b.add(ops.Dot((2,), (0,), (1,), (2,)), b.reshape(z, (3, 2, 2)), b.reshape(w, (2, 3, 2))),
        b.add(ops.Dot((), ()), z, w),
        b.add(convolution, b.reshape(z, (1, 4, 3)), b.reshape(w, (2, 3, 2))),
    ]


def combining(fn):
    def function(b, z, w, indices):
        initial, body = b.full(1 + 2j, z.dtype), [combiner(b, fn)]
        window = ops.ReduceWindow((2, 2), ops.Sliding((1, 1), (1, 0), (0, 0), (1, 1), (1, 1)))
        return [
            *b.node(ops.Reduce((0,)), [z, initial], body),
            *b.node(window, [z, initial], body),
            *b.node(ops.Scatter(ROWS), [z, indices, w], body),
        ]

    return function


def argmax(b, z, w, indices):
    body = region(b, [COMPLEX, INDEX] * 2, lambda x, i, y, j: [where(x >= y, x, y), where(x >= y, i, j)])
    rows = b.add(ops.Iota(TensorType(DType.I32, z.shape), 0))
    return b.node(ops.Reduce((0,)), [z, rows, b.full(-9, z.dtype), b.full(0, DType.I32)], [body])


def sort(b, z, w, indices):
    comparator = region(b, [INDEX, INDEX, *[COMPLEX] * 4], lambda i, j, x, y, p, q: [x * p < y * q])
    return b.node(ops.Sort(0), [b.broadcast(indices, z.shape, (0,)), z, w], [comparator])


def loop(b, z, w, indices):
    types = [z.type, INDEX, w.type]
    regions = [region(b, types, lambda x, i, y: [i < 3]), region(b, types, lambda x, i, y: [x * y, i + 1])]
    return b.node(ops.While(2), [z, b.full(0, DType.I32), w], regions)


def case(b, z, w, indices):
    branches = [region(b, [z.type] * 2, body) for body in (lambda x, y: [x + y], lambda x, y: [x - y])]
    return [b.node(ops.Case(), [Tensor(b, indices).at(0, k).value, z, w], branches)[0] for k in range(2)]


def complex_only_inside_a_region(b, z, w, indices):
    branch = region(b, [indices.type], lambda i: [tensor.imag(i.astype(DType.C64) * 2j)])
    outer = b.region(
        [indices.type], lambda inner, i: inner.node(ops.Case(), [inner.full(0, DType.I32), i], [branch])
    )
    return b.node(ops.Case(), [b.full(0, DType.I32), indices], [outer])


PROGRAMS = {
    f.__name__: f
    for f in (
        movement,
        conversions,
        comparisons,
        products,
        argmax,
        sort,
        loop,
        case,
        complex_only_inside_a_region,
    )
}
PROGRAMS |= {fn.spelling: combining(fn) for fn in (Fn.ADD, Fn.MULTIPLY, Fn.MAXIMUM)}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_are_unchanged(name):
    arrays = Z, W, INDICES
    graph = build(PROGRAMS[name], *arrays)
    for part in split_complex(graph).walk():
        values = [*part.parameters, *(result for node in part.nodes for result in node.results)]
        assert not any(value.dtype.is_complex for value in values)
    for got, want in zip(evaluate_split(graph, arrays), evaluate(graph, arrays), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_parameters_and_results_gain_an_axis():
    split = split_complex(build(lambda b, z, i: [i, z], Z, INDICES))
    pairs, indices = TensorType(DType.F32, (4, 3, 2)), TensorType.of(INDICES)
    assert (split.parameter_types, split.result_types) == ((pairs, indices), (indices, pairs))


@pytest.mark.parametrize(("fn", "expected"), [(Fn.ADD, [Fn.ADD] * 6), (Fn.MULTIPLY, [None] * 3)])
def test_only_sums_become_two_plain_ops(fn, expected):
    split = split_complex(build(combining(fn), Z, W, INDICES))
    assert [monoid(node.regions[0]) for node in split.nodes if node.regions] == expected


def test_a_real_graph_is_returned_as_it_is():
    graph = build(lambda b, x: Tensor(b, x).sum((0,)).value, INDICES)
    assert split_complex(graph) is graph


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_dividing_by_a_real_number_is_short_and_gives_what_complex_division_does(dtype):
    numbers = np.array([0.0, -0.0, 3, -7, 1e-30, np.inf, -np.inf, np.nan], dtype().real.dtype)
    real, imag, x = (each.ravel() for each in np.meshgrid(numbers, numbers, numbers))
    z = from_parts(real, imag)
    graph = build(lambda b, z, x: b.apply(Fn.DIVIDE, z, b.convert(x, z.dtype)), z, x)
    assert len(split_complex(simplify(graph)).nodes) < len(split_complex(graph).nodes) / 3
    (actual,), (expected,) = (evaluate_split(each, [z, x]) for each in (simplify(graph), graph))
    np.testing.assert_array_equal(actual.view(x.dtype), expected.view(x.dtype))
