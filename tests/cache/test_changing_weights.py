"""A weight that changes while it is compiled is never kept under the digest of its old elements."""

import itertools

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.formats.source import GraphSource
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import TensorType
from tensorweld.library.arrays import matmul
from tensorweld.library.tensor import Tensor

X = np.ones((8, 320), np.float32)
USES = {
    "packed": (lambda x, w: matmul(x, w), lambda w: X @ w),
    "as_it_is": (lambda x, w: w * x.sum((0, 1)), lambda w: w * X.sum()),
    "folded": (lambda x, w: x + w.slice(0, 312, 320), lambda w: X + w[312:]),
}


def weights(seed, *shape):
    return np.random.default_rng(seed).integers(1, 9, shape).astype(np.float32)


def program(use, load):
    b = Builder()
    x, w = Tensor(b, b.parameter(TensorType.of(X))), Tensor(b, b.add(ops.Constant.on_demand(load)))
    return tw.Program(GraphSource(b.finish([use(x, w).value]), ["x"]))


@pytest.mark.parametrize("name", USES)
def test_a_weight_that_differs_during_any_one_read(name):
    (use, oracle), refused = USES[name], 0
    for bad_read in (1, 2, 3):
        right, reads = weights(bad_read, 320, 320), itertools.count()
        memory = right.copy()

        def load(bad_read=bad_read, right=right, reads=reads, memory=memory):
            memory[-1, -1] = right[-1, -1] + (next(reads) == bad_read)
            return memory

        try:
            first = tw.compile(program(use, load))  # It is held, so its weights could be shared.
            np.testing.assert_array_equal(first(X)[0], oracle(right))
        except tw.TensorweldError as error:
            assert "has changed since it was loaded" in str(error)
            refused += 1
        np.testing.assert_array_equal(tw.compile(program(use, right.view))(X)[0], oracle(right))
    assert refused


def test_the_parts_of_a_stack_do_not_each_read_all_of_it():
    stack, reads = weights(0, 12, 320, 64), []

    def use(x, w):
        products = [matmul(x * (at + 1), w.at(0, at)).slice(1, at, at + 40) for at in range(12)]
        return sum(products[1:], products[0])

    executable = tw.compile(program(use, lambda: reads.append(1) or stack))
    wanted = sum((X * (at + 1) @ stack[at])[:, at : at + 40] for at in range(12))
    np.testing.assert_array_equal(executable(X)[0], wanted)
    assert len(reads) <= 3
