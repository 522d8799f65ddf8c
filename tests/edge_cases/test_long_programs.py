"""Programs that a compiler with a recursive pass, or with unbounded inlining, never finishes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorweld as tw


def deep_chain(x):
    """One chain of 2,700 dependent ops."""
    a, b = x | 1, x >> 3
    for _ in range(900):
        x = ((x + a) ^ b) * a
    return x


def periodic_stencil(x):
    """Each step reads the one before at three offsets."""
    concatenate = np.concatenate if isinstance(x, np.ndarray) else jnp.concatenate
    for _ in range(40):
        x = concatenate([x[1:], x[:1]]) + (concatenate([x[-1:], x[:-1]]) ^ x) * 5
    return x


def shrinking_stencil(x):
    for _ in range(40):
        x = (x[:-2] ^ x[1:-1]) + x[2:] * 3
    return x


def doubling(x):
    """Each step uses the one before twice."""
    for _ in range(60):
        x = (x ^ (x >> 7)) * 5 + 1
    return x


def all_three(x):
    return periodic_stencil(x), doubling(x), shrinking_stencil(x)


@pytest.mark.parametrize("function", [deep_chain, periodic_stencil, shrinking_stencil, doubling, all_three])
def test_it_compiles_and_agrees_with_numpy(function: Callable) -> None:
    x = np.random.default_rng(0).integers(0, 1 << 32, 101, np.uint32)
    results = tw.compile(tw.parse(jax.jit(function).lower(x).as_text()))(x)
    for got, want in zip(results, jax.tree.leaves(function(x)), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
