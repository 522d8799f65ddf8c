"""Block and unstructured sparsity, and refitting."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pruning.pruning_nets import Net, data, error, from_jax, matrices, mlp, run, share_of_zeros

import tensorweld as tw
from tensorweld.compress.pruning import refit
from tensorweld.compress.pruning.refit import Zeros, refitted

BATCHES, (TEST,) = data(8, 64, 48), data(1, 64, 48, seed=2)


def test_without_data_the_smallest_weights_go_and_the_rest_keep_their_bits():
    weights = np.random.default_rng(0).standard_normal((40, 50))
    pruned = tw.prune(tw.jit(lambda x: x @ weights).lower(np.eye(40)), sparsity=0.9)
    expected = np.where(abs(weights) > np.quantile(abs(weights), 0.9), weights, 0)
    np.testing.assert_array_equal(run(pruned, np.eye(40), backend="cpu"), expected)


@pytest.mark.parametrize(("structure", "block"), [("unstructured", None), ("blocks", None), ("blocks", 16)])
def test_the_sparsity_is_met_and_data_lowers_the_error(structure, block):
    program = mlp(48, 200, 150, 10)
    plain, fitted = (tw.prune(program, 0.8, x, structure=structure, block=block) for x in (None, BATCHES))
    width = block or (4 if structure == "blocks" else 1)
    for pruned in (plain, fitted):
        assert 0.8 <= share_of_zeros(pruned) < 0.802
        for matrix in matrices(pruned):
            is_zero = matrix == 0
            np.testing.assert_array_equal(is_zero, is_zero[:, ::width].repeat(width, 1)[:, : matrix.shape[1]])
    assert error(program, fitted, TEST, "cpu") < 0.5 * error(program, plain, TEST)


def test_small_layers_and_those_at_the_ends_stay_denser():
    first, middle, *_, last = (np.mean(x == 0) for x in matrices(tw.prune(mlp(256, 256, 256, 256, 4), 0.9)))
    assert last == 0 and 0.8 < first < 0.9 < middle


def test_convolutions_are_refitted():
    def forward(net, x):
        x = net.block(x, 16, stride=2)
        return net.conv(x + net.block(net.block(x, 16, groups=2), 16, spread=2, stride=2), 8)

    program, (batch,) = from_jax(forward, 8, 3, 9, 9), data(1, 8, 3, 9, 9, seed=2)
    plain, fitted = (tw.prune(program, 0.7, x) for x in (None, data(8, 8, 3, 9, 9)))
    assert 0.7 <= share_of_zeros(fitted) < 0.702
    assert error(program, fitted, batch, "cpu") < 0.7 * error(program, plain, batch)


def test_the_remaining_weights_are_their_damped_least_squares_values():
    net = Net()
    x, weights = (
        net.normal(2000, 150) @ (np.eye(150, dtype="f") + net.normal(150, 150) / 40),
        net.normal(150, 7),
    )
    fitted = refitted(weights, x, np.full((2000, 7), 3.0), Zeros(0.6))
    covariance = refit.damped_covariance(x - x.mean(0)).astype(float)
    for old, new in zip(weights.T, fitted.T, strict=True):
        kept = new != 0
        best = np.linalg.solve(covariance[np.ix_(kept, kept)], covariance[kept] @ old)
        np.testing.assert_allclose(new[kept], best, atol=1e-3)


@pytest.mark.parametrize("structure", ["unstructured", "channels"])
def test_a_layer_too_wide_to_invert_is_fitted_in_parts(structure, monkeypatch):
    monkeypatch.setattr(refit, "_WIDEST", 45)
    program = mlp(48, 200, 10)
    plain, fitted = (tw.prune(program, 0.6, x, structure=structure) for x in (None, BATCHES))
    assert error(program, fitted, TEST) < 0.5 * error(program, plain, TEST)


def test_many_rows_are_sampled_at_the_same_places_in_both_programs():
    program, batches = mlp(8, 64, 64, 8, batch=6000), data(4, 6000, 8)
    few = tw.prune(program, 0.6, batches[:1])
    assert error(program, tw.prune(program, 0.6, batches[:3]), batches[3]) < 1.2 * error(
        program, few, batches[3]
    )


def test_pruning_again_keeps_the_zeros():
    once = tw.prune(mlp(48, 96, 96, 10), 0.5, BATCHES)
    twice = tw.prune(once, 0.8, BATCHES)
    assert 0.8 <= share_of_zeros(twice) < 0.802
    assert not any(new[old == 0].any() for old, new in zip(matrices(once), matrices(twice), strict=True))
    assert share_of_zeros(tw.prune(twice, 0.3, BATCHES, structure="channels")) > 0.6


def test_weights_in_a_loop_or_used_twice_are_pruned_once():
    def forward(net, x):
        shared, looped = net.normal(48, 48) / 7, net.normal(48, 48) / 7
        x = jax.lax.fori_loop(0, 100, lambda _, h: jnp.tanh(h @ looped + x), jnp.tanh(x @ shared))
        return x @ shared

    pruned = tw.prune(from_jax(forward, 64, 48), 0.75, BATCHES)
    first, second, looped = matrices(pruned)
    np.testing.assert_array_equal(first, second)
    assert np.mean(first == 0) == np.mean(looped == 0) == 0.75
    np.testing.assert_allclose(run(pruned, *TEST, backend="cpu"), run(pruned, *TEST), atol=1e-4)


@pytest.mark.parametrize("structure", ["unstructured", "channels"])
@pytest.mark.parametrize(("dtype", "scale"), [(np.float16, 1), (np.float64, 1e100), (np.float32, 1e-25)])
def test_other_float_types_and_extreme_scales(dtype, scale, structure):
    first, second = (x.astype(dtype) / 8 for x in (Net().normal(48, 64), Net().normal(64, 32)))
    *batches, test = [(x.astype(dtype) * scale,) for (x,) in (*BATCHES, TEST)]
    program = tw.jit(lambda x: np.maximum(x @ first, 0) @ second / scale).lower(*test)
    assert error(program, tw.prune(program, 0.5, batches, structure=structure), test) < 0.2


@pytest.mark.parametrize("structure", ["unstructured", "channels"])
def test_one_sample_is_enough_to_give_finite_weights(structure):
    program, batch = mlp(48, 64, 10, batch=1), (TEST[0][:1],)
    pruned = tw.prune(program, 0.5, [batch], structure=structure)
    np.testing.assert_allclose(run(pruned, *batch), run(program, *batch), atol=1e-4)
