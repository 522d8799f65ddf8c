"""A loop that updates one row does not copy the whole array in each step."""

import jax.numpy as jnp
import pytest
from jax import lax
from memory.layouts import all_actions, arrays, assert_matches_jax, generated, graph_of

from tensorweld.schedule.actions import Loop, Move, Run

ROWS = 200


def put(x, i, row):
    return lax.dynamic_update_index_in_dim(x, row, i, 0)


def get(x, i):
    return lax.dynamic_index_in_dim(x, i, 0, keepdims=False)


def plain(i, x, row):
    return put(x, i, row * i)


def reading_the_old_row(i, x, row):
    return put(x, i, get(x, i) * 2 + row)


def reading_another_row(i, x, row):
    return put(x, i, get(x, i - 1) / 2 + row)


def swapping_rows(i, x, row):
    return put(put(x, i, get(x, i // 2) + row), i // 2, get(x, i))


def under_a_condition(i, x, row):
    return lax.cond(i % 3 == 0, lambda: put(x, i, get(x, i) + row), lambda: x)


def in_both_branches(i, x, row):
    return lax.cond(i % 3 == 0, lambda: put(x, i, row), lambda: put(x, i - 1, get(x, i) - row))


def in_a_nested_loop(i, x, row):
    return lax.fori_loop(0, i % 5, lambda j, x: put(x, i - j, get(x, i) + row), x)


def by_indexed_assignment(i, x, row):
    return x.at[i].set(x[i] * 2 + row)


def by_scatter(i, x, row):
    return x.at[jnp.stack([i, i // 2, i // 3])].add(row)


def by_scatter_of_gathered_rows(i, x, row):
    rows = jnp.stack([i, (i + 7) % ROWS])
    return x.at[rows].set(x[rows[::-1]] + row)


def bytes_written_whole(action):
    if isinstance(action, Move):
        return action.source.nbytes
    stages = action.fusion.stages if isinstance(action, Run) else ()
    return max((stage.nest.results[0].type.nbytes for stage in stages if not stage.nest.targets), default=0)


@pytest.mark.parametrize(
    "step",
    [
        plain,
        reading_the_old_row,
        reading_another_row,
        swapping_rows,
        under_a_condition,
        in_both_branches,
        in_a_nested_loop,
        by_indexed_assignment,
        by_scatter,
        by_scatter_of_gathered_rows,
    ],
)
def test_a_step_leaves_the_other_rows_alone(step):
    def program(x, row):
        return lax.fori_loop(1, ROWS, lambda i, x: step(i, x, row), x)

    x, row = arrays((ROWS, 96), (96,))
    layout = generated(graph_of(program, x, row)).layout
    (loop,) = (action for action in layout.actions if isinstance(action, Loop))
    assert max(map(bytes_written_whole, all_actions([loop]))) < x.nbytes / 10
    assert layout.arena_bytes < x.nbytes / 10
    assert_matches_jax(program, x, row)


def test_an_array_that_is_read_after_its_update_is_copied():
    def program(x, row):
        def step(i, x):
            new = put(x, i, row)
            return put(new, 0, (jnp.cumsum(new, 0) * x).mean(0))

        return lax.fori_loop(1, ROWS, step, x)

    x, row = arrays((ROWS, 96), (96,))
    assert generated(graph_of(program, x, row)).layout.arena_bytes >= x.nbytes
    assert_matches_jax(program, x, row / 10)
