"""Which loops become a For, what ranges then remove, and how such loops are compiled."""

import itertools

import numpy as np
import pytest
from passes.checking import checked, nodes_of

import tensorweld as tw
from tensorweld.analysis.ranges import value_range
from tensorweld.backends.cpu.compiler import generate
from tensorweld.codegen import statements
from tensorweld.formats.stablehlo import import_module, parse_module
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import DType, TensorType
from tensorweld.passes.pipeline import optimize
from tensorweld.reference.evaluate import evaluate
from tensorweld.target import host_target


def counting(dtype, first, direction, limit, stride):
    """Gives its last counter, and a hash of all the others. A limit of None is the parameter."""
    b = Builder()
    given = b.parameter(TensorType(dtype))
    operands = [b.full(first, dtype), b.full(1, DType.I64), given if limit is None else b.full(limit, dtype)]

    def step(c, i, total, _):
        mixed = c.apply(Fn.ADD, c.apply(Fn.MULTIPLY, total, c.full(31, DType.I64)), c.convert(i, DType.I64))
        return [c.apply(Fn.ADD if stride > 0 else Fn.SUBTRACT, i, c.full(abs(stride), dtype)), mixed]

    types = [x.type for x in operands]
    test = b.region(types, lambda c, i, _, limit: [c.add(ops.Compare(direction), i, limit)])
    return b.finish(b.node(ops.While(2), operands, [test, b.region(types, step)]))


@pytest.mark.parametrize(
    ("loop", "is_counted"),
    [
        ((DType.I32, 0, Direction.LT, 20, 1), True),
        ((DType.I64, 3, Direction.LT, None, 1), True),
        ((DType.I64, 50, Direction.LT, None, 1), True),
        ((DType.I32, 90, Direction.GT, None, -1), True),
        ((DType.U8, 0, Direction.LT, None, 1), True),
        ((DType.U8, 255, Direction.GE, 3, -3), True),
        ((DType.I16, -7, Direction.LE, 50, 4), True),
        ((DType.I32, 40, Direction.NE, 0, -2), True),
        ((DType.U8, 250, Direction.NE, 20, 1), False),  # It gets there by wrapping.
        ((DType.I8, 0, Direction.LT, 127, 10), False),  # So does this, in the end.
        ((DType.I32, 0, Direction.LE, None, 1), False),  # This would at the greatest limit.
        ((DType.U64, 0, Direction.LT, None, 1), False),
    ],
)
def test_a_while_is_counted_unless_its_counter_might_wrap(loop, is_counted):
    graph, given = counting(*loop), [np.array(30, loop[0].numpy)]
    if loop[0] is DType.I8:  # It never ends.
        assert not nodes_of(optimize(graph), ops.For)
        return
    after = checked(optimize, graph, given)
    assert (len(nodes_of(after, ops.For)), len(nodes_of(after, ops.While))) == (is_counted, not is_counted)
    reread = import_module(parse_module(print_graph(after)))
    np.testing.assert_equal(evaluate(reread, given), evaluate(graph, given))


def test_a_range_is_lost_where_a_sum_might_wrap():
    b = Builder()
    x = b.convert(b.parameter(TensorType(DType.U8)), DType.I16)
    assert value_range(b.apply(Fn.MULTIPLY, x, b.full(-128, DType.I16))) == (-255 * 128, 0)
    assert value_range(b.apply(Fn.MULTIPLY, x, b.full(129, DType.I16))) == DType.I16.limits


def shifted_sum(x, shift):
    return tw.fori_loop(0, len(x), lambda i, total: total / 2 + x[np.minimum(i + shift, len(x) - 1)], 0.0)


def generated(function, *arguments):
    return generate(tw.jit(function).lower(*arguments)._source.graph(), host_target())


@pytest.mark.parametrize(("shift", "clamps"), [(0, 0), (1, 1)])
def test_only_a_clamp_that_can_fire_is_kept(shift, clamps):
    loops = statements.print_loops(generated(lambda x: shifted_sum(x, shift), np.ones(100)).code.body)
    assert (loops.count("min("), loops.count("max(")) == (clamps, 0)


def polls_by_depth(block, depth=0):
    for statement in block:
        if isinstance(statement, statements.Poll):
            yield depth
        elif hasattr(statement, "body"):
            yield from polls_by_depth(statement.body, depth + isinstance(statement, statements.For))


def test_only_a_loop_that_may_be_long_polls():
    def nest(x, steps):
        return tw.fori_loop(0, steps, lambda _, total: total + shifted_sum(x + total, 0), 0.0)

    x = np.ones(100)
    assert not list(polls_by_depth(generated(lambda x: nest(x, 100), x).code.body))
    assert list(polls_by_depth(generated(nest, x, np.int64(1)).code.body)) == [0]


def test_only_long_scalar_nests_get_the_loop_passes():
    x = np.ones(5000)
    assert "@nest" not in generated(lambda x: shifted_sum(x[:100], 0), x).llvm
    assert "@nest" in generated(lambda x: shifted_sum(x, 0), x).llvm
    assert "@nest" not in generated(lambda x: tw.fori_loop(0, len(x), lambda i, y: y * x[i], x), x).llvm


@pytest.mark.parametrize("size", [1, 5000])
@pytest.mark.parametrize("steps", [0, 1, 4, 5])
def test_a_loop_may_end_at_the_greatest_integer(size, steps):
    def rolled(x, start, stop):
        return tw.fori_loop(start, stop, lambda i, y: np.roll(y, 1) + (i & 7), x)

    x, stop = np.arange(size), np.int64(2**63 - 1)
    np.testing.assert_array_equal(tw.jit(rolled)(x, stop - steps, stop), rolled(x, stop - steps, stop))


@pytest.mark.parametrize(
    "op",
    [
        *map(ops.Compare, Direction),
        *(ops.Apply(fn) for fn in Fn if fn.arity == 2 and DType.I8.kind in fn.kinds),
    ],
)
def test_a_range_holds_every_result(op):
    spans = [(0, 0), (3, 3), (0, 3), (3, 9), (-4, 2), (-9, -1), (100, 127), (-128, -120)]
    for left, right in itertools.product(spans, spans):
        b, grids = (
            Builder(),
            np.meshgrid(*(np.arange(low, high + 1).astype(np.int8) for low, high in (left, right))),
        )
        result = b.add(op, *map(b.constant, grids))
        (found,), (least, greatest) = evaluate(b.finish([result]), []), value_range(result)
        assert least <= found.min() and found.max() <= greatest
        assert not isinstance(op, ops.Compare) or (least, greatest) == (found.min(), found.max())


def test_an_invariant_leaves_a_loop_through_the_scope_of_a_size(tmp_path):
    def sweep(x, w):
        for i in range(len(x)):
            x[i] = (np.exp(w)[:i] * x[:i]).sum() / 99 + x[: i + 1].max()
        return x

    x, w = np.ones(40), np.linspace(0, 1, 40)
    np.testing.assert_allclose(tw.jit(sweep, dump=tmp_path)(x.copy(), w), sweep(x, w), 1e-12)
    plan = next(tmp_path.glob("*plan.txt")).read_text()
    assert plan.rindex("exp") < plan.index("body:")
