"""Compiles JAX functions as far as their memory layouts, and looks into those."""

import jax
import numpy as np
from compiling import compile_graph

from tensorweld.backends.cpu.compiler import generate
from tensorweld.formats.stablehlo import import_module, parse_module
from tensorweld.runtime.options import Options
from tensorweld.schedule.actions import Branch, Loop
from tensorweld.target import host_target


def arrays(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5) for shape in shapes]


def graph_of(function, *arguments):
    return import_module(parse_module(jax.jit(function).lower(*arguments).as_text(debug_info=True)))


def generated(graph, threads=1, **options):
    return generate(graph, host_target(), Options(threads, **options))


def compiled(graph, threads=1, target=None, **options):
    return compile_graph(graph, Options(threads, **options), target)


def all_actions(actions):
    for action in actions:
        yield action
        if isinstance(action, Loop):
            yield from all_actions(action.condition + action.body)
        elif isinstance(action, Branch):
            for branch in action.branches:
                yield from all_actions(branch)


def assert_matches_jax(function, *arguments):
    results = compiled(graph_of(function, *arguments)).call(*jax.tree.leaves(arguments))
    for got, expected in zip(results, jax.tree.leaves(jax.jit(function)(*arguments)), strict=True):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())
