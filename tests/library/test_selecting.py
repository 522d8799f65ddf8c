"""The array library on symbolic sizes, and the results whose sizes the data decides."""

import numpy as np
import pytest

from tensorweld.ir.builder import Builder
from tensorweld.ir.guards import Guards
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import Role
from tensorweld.ir.types import DType, TensorType
from tensorweld.library import arrays, selecting
from tensorweld.library.einsum import einsum
from tensorweld.library.tensor import Tensor
from tensorweld.passes.sizes import close
from tensorweld.reference.evaluate import evaluate


def unique(x, **options):
    return np.unique(x, True, True, True, **options)


def as_met(x):
    values, indices, inverse, counts = unique(x)
    order = np.argsort(indices)
    return values[order], indices[order], np.argsort(order)[inverse], counts[order]


CASES = {
    "nonzero": (lambda x: selecting.nonzero(x), np.nonzero),
    "elements": (lambda x: [selecting.compress(x, x > 0)], lambda x: [x[x > 0]]),
    "rows": (lambda x: [selecting.compress(x, x.at(1, 0) > 0)], lambda x: [x[x[:, 0] > 0]]),
    "unique": (lambda x: selecting.unique(arrays.flat(x)), lambda x: unique(x.ravel())),
    "unique rows": (lambda x: selecting.unique(x), lambda x: unique(x, axis=0)),
    "as met": (lambda x: selecting.unique(x.at(1, 0), is_sorted=False), lambda x: as_met(x[:, 0])),
    "cumsum": (lambda x: [arrays.cumulative(Fn.ADD, x, 0)], lambda x: [x.cumsum(0)]),
    "einsum": (lambda x: [einsum("ij,ik,i->jk", [x, x, x.at(1, 0)])], lambda x: [(x.T * x[:, 0]) @ x]),
    "tile": (lambda x: [arrays.tile(x, x.shape)], lambda x: [np.tile(x, x.shape)]),
}
NOT_EMPTY = {
    "repeat": (
        lambda x: [selecting.repeat(x, x.at(1, 0) + 1, 0)],
        lambda x: [x.repeat(x[:, 0].astype(int) + 1, 0)],
    ),
    "edge": (lambda x: [arrays.extend(x, 0, 2, 3, "edge")], lambda x: [np.pad(x, [(2, 3), (0, 0)], "edge")]),
}


@pytest.mark.parametrize("name", CASES | NOT_EMPTY)
def test_one_import_serves_every_length(name):
    ours, numpys = (CASES | NOT_EMPTY)[name]
    with Guards() as guards:
        b = Builder()
        x = Tensor(b, b.parameter(TensorType(DType.F64, (guards.symbol("n", 5), 2))))
        graph = b.finish([result.value for result in ours(x)])
    assert {str(guard) for guard in guards.recorded} <= (
        {"n - 1 >= 0", "n != 0"} if name in NOT_EMPTY else set()
    )
    closed = close(graph, guards)
    rooms = {symbol: 1000 for symbol in closed.symbols if symbol.role is Role.ROOM}
    for length in (0, 1, 2, 30)[name in NOT_EMPTY :]:
        array = np.random.default_rng(length).integers(-1, 3, (length, 2)).astype(float)
        results = evaluate(closed.graph, [array], {closed.symbols[0]: length, **rooms})
        for result, expected in zip(results, numpys(array), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
