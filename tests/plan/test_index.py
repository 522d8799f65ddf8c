"""Index arithmetic must keep its value, and bounds inference must never miss an element."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from tensorweld.schedule.bounds import Span, swept
from tensorweld.schedule.index import Index, Var, flatten, unflatten

VARIABLES = Var(0, 5), Var(0, 3), Var(-2, 2)
LEAVES = st.integers(0, 2).map(lambda k: ("variable", k))


def _grown(inner):
    return st.one_of(
        st.tuples(st.sampled_from([operator.add, operator.sub]), inner, inner),
        st.tuples(st.sampled_from([operator.add, operator.mul]), inner, st.integers(-9, 16)),
        st.tuples(st.sampled_from([operator.floordiv, operator.mod]), inner, st.integers(1, 16)),
    )


FORMULAS = st.recursive(LEAVES, _grown, max_leaves=6)
seeded = settings(max_examples=300, derandomize=True, database=None, deadline=None)


def compute(formula, values):
    if isinstance(formula, int):
        return formula
    if formula[0] == "variable":
        return values[formula[1]]
    return formula[0](*(compute(part, values) for part in formula[1:]))


def points():
    return itertools.product(*(range(var.low, var.high + 1) for var in VARIABLES))


@seeded
@given(FORMULAS)
def test_simplifying_keeps_every_value_and_the_range_holds_it(formula):
    index = compute(formula, [Index.of(var) for var in VARIABLES])
    for point in points():
        value = index.substitute(lambda var, point=point: Index(point[VARIABLES.index(var)]))
        assert value == Index(compute(formula, point))
        assert index.low <= value.offset <= index.high


@seeded
@given(FORMULAS, st.integers(1, 4))
def test_a_swept_span_holds_all_that_its_tile_reads(formula, size):
    index = compute(formula, [Index.of(var) for var in VARIABLES])
    start, extent = swept(index, {VARIABLES[0]: Span(Index.of(Var(0, 5 // size)) * size, size)})
    for point in points():
        first = start.substitute(lambda _, point=point: Index(point[0] // size)).offset
        assert first <= compute(formula, point) < first + extent


def test_splitting_and_joining_an_index_leaves_no_division():
    position = Index.of(Var(0, 7 * 11 * 13 - 1))
    assert flatten(unflatten(position, (7, 11, 13)), (7, 11, 13)) == position


def test_a_quotient_is_the_same_in_every_lane_of_an_aligned_vector():
    step, lane = Var(0, 99), Var(0, 15)
    position = Index.of(step) * 16 + Index.of(lane)
    assert (position // 32).stride(lane) == 0
    assert (position % 32).stride(lane) == 1
    assert (position // 24).stride(lane) is None
