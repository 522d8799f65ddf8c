"""Programs whose shape could make compiling blow up, or make a loop deaf to Ctrl-C."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from memory.layouts import assert_matches_jax, compiled, generated, graph_of

from tensorweld.backends.cpu.kernels import program
from tensorweld.schedule.actions import Loop
from tensorweld.target import host_target


def test_a_long_chain_of_indices_compiles():
    def chase(table, index):
        for _ in range(400):
            index = lax.dynamic_index_in_dim(table, index, keepdims=False)
        return index

    arguments = np.roll(np.arange(64, dtype=np.uint32), 1), np.uint32(3)
    assert compiled(graph_of(chase, *arguments)).call(*arguments) == ((3 - 400) % 64,)  # XLA crashes on it.


def test_deeply_nested_branches_with_many_results_compile():
    def chain(flags, xs, level=0):
        if level == len(flags):
            return xs
        return lax.cond(flags[level], lambda: chain(flags, xs, level + 1), lambda: [-x - level for x in xs])

    assert_matches_jax(chain, np.arange(14) < 11, [np.full(64, k, np.float32) for k in range(10)])


def test_one_element_of_a_deep_stencil_is_not_one_huge_formula():
    def centre(x):
        for _ in range(24):
            p = jnp.pad(x, 1)
            x = (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]) / 4
        return x[300, 300]

    x = np.random.default_rng(0).random((600, 600), np.float32)
    assert_matches_jax(centre, x)
    fusions = generated(graph_of(centre, x)).plan.fusions()
    assert max(len(stage.nest.terms) for fusion in fusions for stage in fusion.stages) < 4000


def test_a_loop_that_never_steps_is_still_charged_for_its_condition():
    def settle(x):
        return lax.while_loop(lambda x: jnp.sin(x).sum() > 0, jnp.negative, x)

    actions = generated(graph_of(settle, np.zeros(100_000, np.float32))).layout.actions
    (loop,) = [action for action in actions if isinstance(action, Loop)]
    assert program._Writer(host_target(), False, True, {}, lambda kernel: None, True).write([loop]) > 10_000
