"""Windows over symbolic lengths, and windows whose own width is symbolic, against the fuzzer's oracle."""

import pytest
from fuzz.by_hand import assert_passes, sized_case
from fuzz.grow.regions import pairwise

from tensorweld.backends.cpu.compiler import prepare
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, TensorType

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def folded(b, x, fns, width, low=0, high=0, stride=1):
    op = ops.ReduceWindow((1, width), ops.Sliding((1, stride), (0, low), (0, high), (1, 1), (1, 1)))
    operands = [x] * len(fns) + [b.full(0, x.dtype)] * len(fns)
    return b.node(op, operands, [pairwise([x.dtype] * len(fns), fns)])


def rows(length, *widths):
    return [TensorType(DType.I32, (3, length)), *(TensorType(DType.I32, (width,)) for width in widths)]


def prepared_ops(case):
    return {type(node.op) for node in prepare(case.graph, case.target).all_nodes()}


@pytest.mark.parametrize(("fns", "op"), [([Fn.ADD], ops.Cumulative), ([Fn.ADD, Fn.MAXIMUM], ops.For)])
def test_a_running_fold_is_not_quadratic(fns, op):
    def body(b, x):
        length = x.shape[1]
        return [*folded(b, x, fns, length, low=length - 1), *folded(b, x, fns, length, high=length - 1)]

    case = sized_case(rows, body, [(n,) for n in (100, 0, 1, 2, 16, 17, 64)])
    assert op in prepared_ops(case)
    assert_passes(case)


def test_pools_of_fixed_and_symbolic_widths():
    def body(b, x, like):
        windows = (3, 1, 1, 2), (70, 69), (like.shape[0],), (x.shape[1],)
        return [folded(b, x, [Fn.ADD], *window)[0] for window in windows]

    assert_passes(sized_case(rows, body, [(200, 9), (1, 1), (17, 17), (100, 64), (33, 2)]))
