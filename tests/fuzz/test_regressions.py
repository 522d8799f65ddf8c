"""Faults that long runs of the fuzzer have found, each reduced to its cause."""

import numpy as np
import pytest
from fuzz.case import Case
from fuzz.worker import Worker

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.target.host import host_target

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def assert_agrees(body, *inputs):
    graph = Builder().region([TensorType.of(x) for x in inputs], body)
    with Worker() as worker:
        for guard_start in False, True:
            verdict = worker.check(Case(graph, inputs, host_target(), guard_start))
            assert not verdict.fault, f"{verdict.fault}: {verdict.detail}"


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.uint64])
def test_a_reversed_piece_is_not_read_where_it_is_not_chosen(dtype):
    def body(b, *pieces):
        joined = b.add(ops.Concatenate(0), *pieces)
        return [b.add(ops.Reverse((0,)), b.reshape(joined, (joined.type.size,)))]

    assert_agrees(body, *(np.arange(rows * 64).reshape(rows, 64).astype(dtype) for rows in (2, 4, 1, 40)))


def test_the_nan_of_a_float_without_negative_zero_ties_with_nothing():
    x = np.array([np.nan, -57344, 0], DType.F8E5M2FNUZ.numpy)

    def body(b, x, y):
        return [b.add(ops.Compare(ops.Direction.EQ, total=True), x, y), *b.node(ops.TopK(3), [x])]

    assert_agrees(body, x, np.roll(x, 1))


@pytest.mark.parametrize("rows", [17, 49, 81, 161])
def test_a_last_lane_is_stored_at_its_own_width(rows):
    def combine(b, least, total, x, n):
        return [b.apply(ops.Fn.MINIMUM, least, x), b.apply(ops.Fn.ADD, total, n)]

    def body(b, x, n):
        starts = [b.full(np.inf, x.dtype), b.full(0, n.dtype)]
        region = b.region([start.type for start in starts] * 2, combine)
        return b.node(ops.Reduce((1,)), [x, n, *starts], [region])

    numbers = np.arange(rows * 5).reshape(rows, 5)
    assert_agrees(body, numbers.astype(DType.BF16.numpy), numbers)
