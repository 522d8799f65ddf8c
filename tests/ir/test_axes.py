import numpy as np
import pytest

from tensorweld.ir import ops
from tensorweld.ir.axes import operand_axes, reordered, resized, result_axis
from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, TensorType
from tensorweld.reference.evaluate import evaluate_node

SHAPE = 2, 3, 4
POOL = ops.ReduceWindow((1, 2, 1), ops.Sliding((1, 1, 1), (0, 0, 1), (0, 0, 0), (1, 1, 1), (1, 1, 1)))

# Each op, the shapes of its operands, and what becomes of each axis of the first.
CASES = [
    (ops.Apply(Fn.ADD), [SHAPE, SHAPE], [0, 1, 2]),
    (ops.Broadcast((4, 5, 2, 3), (2, 3, 0)), [(2, 1, 4)], [2, None, 0]),
    (ops.Transpose((2, 0, 1)), [SHAPE], [1, 2, 0]),
    (ops.Reshape((6, 4)), [SHAPE], [None, None, 1]),
    (ops.Reverse((1,)), [SHAPE], [0, None, 2]),
    (ops.Slice((0, 1, 0), SHAPE, (1, 1, 2)), [SHAPE], [0, None, None]),
    (ops.Pad((0, 1, 0), (0, -1, 0), (1, 0, 0)), [SHAPE, ()], [None, None, 2]),
    (ops.Concatenate(2), [SHAPE, SHAPE], [0, 1, None]),
    (ops.Reduce((1,)), [SHAPE, ()], [0, None, 1]),
    (POOL, [SHAPE, ()], [0, None, None]),
    (ops.Dot((0,), (1,), (2,), (0,)), [SHAPE, (4, 2, 5)], [None, 1, 0]),
]
each_case = pytest.mark.parametrize(("op", "shapes", "kept"), CASES, ids=[type(x[0]).__name__ for x in CASES])


def node_of(op, arrays):
    b = Builder()
    adds = b.region([TensorType(DType.I64)] * 2, lambda inner, x, y: [inner.apply(Fn.ADD, x, y)])
    regions = [adds] if isinstance(op, ops.Reduce | ops.ReduceWindow) else []
    b.node(op, [b.parameter(TensorType.of(x)) for x in arrays], regions)
    return b.nodes[-1]


def run(op, arrays):
    return evaluate_node(node_of(op, arrays), arrays)[0]


def drawn(shapes, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(100, size=shape) if shape else np.array(7) for shape in shapes]


@each_case
def test_an_index_along_a_kept_axis_is_computed_alone(op, shapes, kept):
    arrays = drawn(shapes)
    node = node_of(op, arrays)
    assert [result_axis(node, 0, axis) for axis in range(3)] == kept
    for axis in (axis for axis in kept if axis is not None):
        parts = [
            x if k is None else x.take([1], k) for x, k in zip(arrays, operand_axes(node, axis), strict=True)
        ]
        np.testing.assert_array_equal(run(resized(op, axis, 1), parts), run(op, arrays).take([1], axis))


@pytest.mark.parametrize("end", [0, -1])
@pytest.mark.parametrize(("op", "shapes", "kept"), CASES[:-2])
def test_an_added_axis_is_kept(op, shapes, kept, end):
    members = [drawn(shapes, seed) for seed in range(5)]
    stacks = [np.stack(xs, end) if xs[0].ndim else xs[0] for xs in zip(*members, strict=True)]
    wanted = np.stack([run(op, arrays) for arrays in members], end)
    orders = [(*range(rank), None) if end else (None, *range(rank)) for rank in (3, wanted.ndim - 1)]
    np.testing.assert_array_equal(run(reordered(op, *orders, added=5), stacks), wanted)
