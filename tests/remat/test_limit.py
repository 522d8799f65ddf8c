"""A memory limit is kept, changes no bit of the results, and is refused helpfully if it cannot be met."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from memory.layouts import arrays, compiled, generated, graph_of

from tensorweld.errors import LimitError
from tensorweld.target import host_target

BATCH, WIDTH = 1024, 64
ACTIVATION_BYTES = BATCH * WIDTH * 4


def layer_norm(x):
    centred = x - x.mean(1, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(1, keepdims=True) + 1e-5)


def gradient(activation, weights, x):
    def loss(weights):
        y = x
        for weight in weights:
            y = activation(y @ weight)
        return (y * y).sum()

    return jax.grad(loss)(weights)


def network(function, layers=12):
    x, *weights = arrays((BATCH, WIDTH), *[(WIDTH, WIDTH)] * layers)
    return graph_of(function, weights, x), [*weights, x]


def tanh_gradient(weights, x):
    return gradient(jnp.tanh, weights, x)


def assert_fits(graph, inputs, limit, threads=2, target=None):
    free, limited = compiled(graph, threads, target), compiled(graph, threads, target, memory_limit=limit)
    assert limited.scratch_bytes <= limit < free.scratch_bytes
    for got, expected in zip(limited.call(*inputs), free.call(*inputs), strict=True):
        assert np.isfinite(expected).all()
        assert got.tobytes() == expected.tobytes()


def refusal(graph, threads=2):
    with pytest.raises(LimitError) as caught:
        generated(graph, threads, memory_limit=0)
    message = str(caught.value)
    return message, int(re.search(r"at least ([\d,]+) bytes", message)[1].replace(",", ""))


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.relu, layer_norm])
def test_a_gradient_fits_in_less_memory_than_its_activations(activation):
    graph, inputs = network(lambda weights, x: gradient(activation, weights, x))
    assert_fits(graph, inputs, 8 * ACTIVATION_BYTES)


def test_a_third_of_the_memory_costs_less_than_half_as_much_again():
    graph, _ = network(tanh_gradient, layers=24)
    free, limited = generated(graph), generated(graph, memory_limit=9 * ACTIVATION_BYTES)
    assert free.layout.arena_bytes >= 24 * ACTIVATION_BYTES
    assert free.code.cycles < limited.code.cycles < 1.5 * free.code.cycles


def test_a_limit_that_is_already_met_changes_nothing():
    graph, _ = network(tanh_gradient, layers=4)
    free = generated(graph, 2)
    limit = free.layout.arena_bytes + free.threads * free.code.local_bytes
    assert generated(graph, 2, memory_limit=limit).llvm == free.llvm


def test_a_loop_body_recomputes():
    def train(weights, x):
        def step(i, weights):
            return [w - 1e-3 * g for w, g in zip(weights, tanh_gradient(weights, x), strict=True)]

        return lax.fori_loop(0, 2 + (x[0, 0] > 0).astype(int), step, weights)

    assert_fits(*network(train), 8 * ACTIVATION_BYTES)


def test_a_branch_recomputes():
    def maybe(weights, x):
        return lax.cond(x[0, 0] < 100, lambda: tanh_gradient(weights, x), lambda: weights)

    assert_fits(*network(maybe), 8 * ACTIVATION_BYTES)


def test_an_update_in_place_is_made_again_from_its_start():
    def activation(y):
        return jnp.tanh(y.at[np.int32([5, 900, 5])].add(1.0))

    assert_fits(*network(lambda weights, x: gradient(activation, weights, x)), 8 * ACTIVATION_BYTES)


def test_the_cheap_value_is_recomputed_and_the_dear_one_kept():
    def program(x, w):
        cheap, dear = jnp.cumsum(x, 1), x @ w
        middle = jnp.cumsum(jnp.sort(jnp.cumsum(cheap + dear, 0), 1), 0).max(0)
        return jnp.cumsum((cheap - middle) * dear, 0)

    x, w = arrays((2048, 256), (256, 256))
    graph = graph_of(program, x, w)
    free = generated(graph)
    limited = generated(graph, memory_limit=free.layout.arena_bytes + free.code.local_bytes - x.nbytes // 2)
    fusions = limited.plan.fusions()
    again = {stage.nest.pattern.name for f in fusions if fusions.count(f) > 1 for stage in f.stages}
    assert again == {"SCAN"}


def staging_program():
    """Its tiles are large, because each computes some rows that its neighbours compute too."""

    def stencil(x):
        for _ in range(3):
            x = jnp.tanh(x[:-2] + x[1:-1] + x[2:])
        return x

    inputs = arrays((4000, 512))
    return graph_of(stencil, *inputs), inputs


def test_tiles_shrink_before_threads_are_given_up():
    graph, inputs = staging_program()
    free = generated(graph, 16)
    limit = free.layout.arena_bytes + 16 * free.code.local_bytes * 3 // 4
    assert generated(graph, 16, memory_limit=limit).threads == 16
    assert_fits(graph, inputs, limit, threads=16)


def test_threads_are_given_up_last():
    (x,) = arrays((256, 4096))
    graph = graph_of(jnp.sort, x)  # Each thread sorts rows in buffers of its own, however small the tile.
    free = generated(graph, 16)
    limit = free.layout.arena_bytes + 5 * free.code.local_bytes
    assert 5 <= generated(graph, 16, memory_limit=limit).threads < 16
    assert_fits(graph, [x], limit, threads=16)


def test_reductions_leave_a_late_kernel_that_would_keep_their_operands_alive():
    def program(x):
        parts = [x]
        for step in range(8):
            parts.append(jnp.cumsum(parts[-1], step % 2) / 64)
        return sum(part.max(1) + jnp.square(part).sum(0) for part in parts)

    (x,) = arrays((256, 256))
    target = replace(host_target(), l1_bytes=32 << 10, l2_bytes=512 << 10)  # With some, no kernel is late.
    assert_fits(graph_of(program, x), [x], 3 * x.nbytes, target=target)


def test_a_long_sum_is_taken_a_few_terms_at_a_time():
    def program(x):
        parts = [x]
        for step in range(12):
            parts.append(jnp.cumsum(parts[-1], step % 2) / 64)
        return sum(parts[1:])

    (x,) = arrays((512, 512))
    assert_fits(graph_of(program, x), [x], 6 * x.nbytes)


def test_a_value_too_large_to_store_is_inlined_in_each_reader():
    def program(a, b):
        kernel = jnp.exp(-jnp.square(a[:, None] - b))
        return (kernel / kernel.sum(0)).sum(1)

    a, b = arrays((2000,), (2000,))
    graph = graph_of(program, a, b)
    limited = compiled(graph, memory_limit=64 << 10)
    assert limited.scratch_bytes <= 64 << 10 < compiled(graph).scratch_bytes
    np.testing.assert_allclose(limited.call(a, b)[0], program(a, b), rtol=1e-5)


def test_a_refusal_names_the_largest_values_and_a_limit_that_works():
    graph, inputs = network(tanh_gradient, layers=4)
    message, least = refusal(graph)
    assert re.search(
        rf"f32\[{BATCH},{WIDTH}\], {ACTIVATION_BYTES:,} bytes, made at <string>:\d+:\d+: %\d+ = ", message
    )
    assert f"raise the limit to {least:,}" in message
    assert least < 5 * ACTIVATION_BYTES
    assert_fits(graph, inputs, least)
