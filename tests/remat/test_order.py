"""With no limit, steps are still ordered so that little is live at once."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from memory.layouts import arrays, assert_matches_jax, generated, graph_of

from tensorweld.schedule.order import reorder

COUNT = 8


def arena_bytes(function, *arguments):
    assert_matches_jax(function, *arguments)
    return generated(graph_of(function, *arguments)).layout.arena_bytes


def late_reductions(x):
    sums = [x]
    for step in range(COUNT):
        sums.append(jnp.cumsum(sums[-1], axis=step % 2) / 16)
    return [(jnp.square(part).sum(0), part.max(1)) for part in sums[1:]]


def test_reductions_run_as_soon_as_that_frees_memory():
    (x,) = arrays((512, 512))
    assert arena_bytes(late_reductions, x) < 2.5 * x.nbytes


def test_a_loop_body_is_reordered_too():
    def program(x):
        def step(i, last):
            return late_reductions(x + (last[0][1] > 0))

        return lax.fori_loop(0, 1 + (x[0, 0] > 0).astype(int), step, [(jnp.zeros(512),) * 2] * COUNT)

    (x,) = arrays((512, 512))
    assert arena_bytes(program, x) < 2.5 * x.nbytes


def test_fills_are_made_just_before_they_are_updated():
    def program(rows, at):
        blanks = [jnp.full((512, 512), number + 1.0) for number in range(COUNT)]
        return [jnp.cumsum(blank.at[at].add(rows), 0).max(1) for blank in blanks]

    (rows,) = arrays((4, 512))
    assert arena_bytes(program, rows, np.int32([3, 1, 400, 3])) < 2.5 * 512 * 512 * 4


def test_transposed_weights_are_packed_just_before_their_product():
    def program(x, weights):
        for weight in [jnp.sin(weight.T) for weight in weights]:
            x = jnp.tanh(x @ weight)
        return x

    x, *weights = arrays((64, 512), *[(512, 512)] * COUNT)
    assert arena_bytes(program, x, weights) < 2 * weights[0].nbytes


def test_an_order_that_cannot_be_bettered_is_kept():
    plan = generated(graph_of(lambda x: jnp.tanh(x @ x) @ x.T, *arrays((256, 256)))).plan
    assert reorder(plan).steps == plan.steps
