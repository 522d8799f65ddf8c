"""A carry that cannot be updated in place is not copied in each step."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from memory.layouts import arrays, assert_matches_jax, generated, graph_of

from tensorweld.schedule.actions import Branch, Loop, Move


def waves(old, new, count):
    def step(_, pair):
        return pair[1], (jnp.roll(pair[1], 1, 0) + jnp.roll(pair[1], 1, 1)) / 2 - pair[0] / 4

    return lax.fori_loop(0, count, step, (old, new))


def diffusion(x, _, count):
    return lax.fori_loop(0, count, lambda _, x: (jnp.roll(x, 1, 0) + jnp.roll(x, -1, 1)) / 2, x)


def shortest_paths(x, _, count):
    return lax.fori_loop(0, count, lambda k, x: jnp.minimum(x, x[:, k, None] + x[k]), x)


def large_moves_in_each_step(function):
    layout = generated(graph_of(function, *arrays((70, 70), (70, 70)), np.int32(3))).layout
    (loop,) = [action for action in layout.actions if isinstance(action, Loop)]
    repeated = loop.body + [
        x for action in loop.body if isinstance(action, Branch) for x in action.branches[1]
    ]
    return [action for action in repeated if isinstance(action, Move) and action.source.nbytes > 1000]


@pytest.mark.parametrize("function", [diffusion, shortest_paths])
def test_no_step_copies_the_carry(function):
    assert not large_moves_in_each_step(function)


@pytest.mark.parametrize("function", [waves, diffusion, shortest_paths])
@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_any_number_of_steps_ends_with_the_right_values(function, count):
    x, y = arrays((70, 70), (70, 70))
    assert_matches_jax(lambda x, y, count: (function(x, y, count), y), x, y, np.int32(count))
