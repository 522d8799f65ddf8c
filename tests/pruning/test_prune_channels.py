"""Removing whole neurons, channels and heads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pruning.pruning_nets import Net, data, error, from_jax, matrices, mlp, notes, run, shapes, size

import tensorweld as tw
from tensorweld.compress.layers import prepare
from tensorweld.compress.pruning.transform import with_zeros
from tensorweld.reference.evaluate import evaluate

relu = jax.nn.relu
IMAGES, ROWS, TOKENS = (4, 3, 6, 6), (16, 12), (2, 5, 16)


def pool(x):
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")


def residual(net, x):
    x = net.block(x, 32)
    for _ in range(2):
        x = relu(x + net.batch_norm(net.conv(net.block(x, 32), 32)))
    x = relu(net.conv(x, 48, size=1, stride=2) + net.conv(net.block(x, 32, stride=2), 48))
    return net.dense(x.mean((2, 3)), 10)


def flattened(net, x):
    return net.dense(relu(net.dense(pool(net.block(x, 32)).reshape(len(x), -1), 32)), 10)


def flattened_channels_last(net, x):
    return net.dense(pool(net.block(x, 32)).transpose(0, 2, 3, 1).reshape(len(x), -1), 10)


def mobile(net, x):
    x = net.block(net.block(x, 32, size=1), 64, groups=32)
    gate = jax.nn.sigmoid(net.dense(relu(net.dense(x.mean((2, 3)), 16)), 64))
    return net.conv(x * gate[:, :, None, None], 8, size=1)


def concatenated(net, x):
    for _ in range(3):
        x = jnp.concatenate([x, net.block(x, 16)], axis=1)
    return net.conv(net.batch_norm(x), 4)


def upsampled(net, x):
    x = jnp.pad(net.block(x, 32), ((0, 0), (0, 0), (1, 0), (0, 1)), mode="reflect")
    return net.conv(net.block(jnp.repeat(x, 2, axis=2)[:, :, ::-1], 32, spread=2), 3)


def group_norm(net, x):
    x = net.conv(x, 32)
    grouped = jax.nn.standardize(x.reshape(len(x), 8, -1))
    return net.conv(relu(grouped.reshape(x.shape) * net.normal(32, 1, 1)), 4)


def gated(net, x):
    value, gate = jnp.split(net.dense(x, 128), 2, axis=-1)
    return net.dense(value * jax.nn.gelu(gate), 10, bias=False)


def weights_on_the_left(net, x):
    return (net.normal(10, 64) @ jnp.tanh(net.normal(64, 12) @ x.T / 4 + net.normal(64, 1))).T


def attention(net, x):
    q, k, v = (y.reshape(*x.shape[:2], 8, 4) for y in jnp.split(net.dense(x, 96), 3, axis=-1))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2 + net.normal(8, 5, 5)
    weights = jax.nn.softmax(jnp.where(np.tri(5, dtype=bool), scores, -jnp.inf))
    mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(*x.shape[:2], 32)
    return x + net.dense(mixed, 16)


def heads_as_axes(net, x):
    q, k, v = (jnp.einsum("bsf,fhd->bshd", x, net.normal(16, 8, 4) / 4) for _ in range(3))
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)
    return jnp.einsum("bshd,hdf->bsf", mixed, net.normal(8, 4, 16))


def transformer(net, x):
    x = jax.nn.standardize(attention(net, net.dense(x, 16)))
    return x + net.dense(jax.nn.gelu(net.dense(x, 64)), 16)


NETS = {
    IMAGES: [residual, flattened, flattened_channels_last, mobile, concatenated, upsampled, group_norm],
    ROWS: [gated, weights_on_the_left],
    TOKENS: [attention, heads_as_axes, transformer],
}


@pytest.mark.parametrize(
    ("net", "shape"),
    [pytest.param(net, shape, id=net.__name__) for shape, nets in NETS.items() for net in nets],
)
def test_shrinking_equals_ignoring_the_channels(net, shape):
    program, (batch,) = from_jax(net, *shape), data(1, *shape, seed=2)
    errors = []
    for calibration in (None, data(24, *shape)):
        pruned = tw.prune(program, 0.45, calibration, structure="channels")
        assert 0.45 <= 1 - size(pruned) / size(program) < 0.8
        (edits,) = pruned._source.transform.args
        (masked,) = evaluate(with_zeros(edits, prepare(program._source.graph())).graph, batch)
        backend = "cpu" if calibration else "reference"
        np.testing.assert_allclose(run(pruned, *batch, backend=backend), masked, rtol=1e-4, atol=1e-4)
        errors.append(error(program, pruned, batch))
    assert errors[1] < errors[0]


def test_kept_counts_fill_vectors():
    pruned = tw.prune(mlp(40, 200, 150, 10), 0.7, structure="channels")
    (inputs, first), (_, second), (_, outputs) = shapes(pruned)
    assert (inputs, outputs) == (40, 10)
    assert first % 16 == 0 and second % 16 == 0 and first < 200 and second < 150


def two_layers(first, bias, second):
    return tw.jit(lambda x: np.tanh(x @ first + bias) @ second).lower(np.zeros((64, len(first)), np.float32))


@pytest.mark.parametrize("calibration", [None, data(2, 64, 12)], ids=["no data", "data"])
def test_a_constant_unit_moves_into_the_next_bias(calibration):
    net = Net()
    first = net.normal(12, 32) / 4
    first[:, ::2] = 0
    program = two_layers(first, net.normal(32), net.normal(32, 10))
    pruned = tw.prune(program, 0.5, calibration, structure="channels")
    assert shapes(pruned) == [(12, 16), (16, 10)]
    assert error(program, pruned, *data(1, 64, 12, seed=2)) < 1e-5


def test_one_of_each_pair_of_twins_takes_over_from_the_other():
    """There are more than one batch of the ranking holds."""
    net = Net()
    program = two_layers(np.tile(net.normal(200, 160) / 20, 2), 0, net.normal(320, 50))
    batches = [(net.normal(64, 200),) for _ in range(65)]
    pruned = tw.prune(program, 0.5, batches[1:], structure="channels")
    assert np.unique(matrices(pruned)[0][0]).size == 160
    assert error(program, pruned, batches[0]) < 0.05


def test_without_data_a_batch_norm_that_silences_a_channel_marks_it():
    scale = np.tile(np.float32([1, 1e-6]), 16)[:, None, None]
    program = from_jax(lambda net, x: net.conv(relu(net.conv(x, 32) * jnp.exp(jnp.log(scale))), 4), *IMAGES)
    assert error(program, tw.prune(program, 0.5, structure="channels"), *data(1, *IMAGES)) < 1e-4


def test_a_shift_joins_the_bias_that_is_there():
    program = mlp(12, 64, 64, 10)
    pruned = tw.prune(program, 0.6, data(2, 64, 12), structure="channels")
    assert str(pruned).count("stablehlo.add") == 3


HELD = {
    "softmax or a layer norm": lambda net, x, y: jax.nn.softmax(y),
    "values that no layer makes": lambda net, x, y: y + jnp.tile(x, (1, 2)),
    "depends on their positions": lambda net, x, y: jnp.sort(y),
    "a reshape cuts across them": lambda net, x, y: jnp.tanh(y.reshape(24, 16)).T,
    "a product that is not a layer": lambda net, x, y: (y @ y.T) @ x,
    "along a different axis": lambda net, x, y: net.normal(16, 16) @ y,
    "a grouped convolution": lambda net, x, y: net.conv(y[:, :, None, None], 24, groups=4)[:, :, 0, 0],
}


@pytest.mark.parametrize("reason", HELD)
def test_what_cannot_shrink_is_left_with_its_reason(reason):
    def forward(net, x):
        y = HELD[reason](net, x, net.dense(x, 24))
        return net.dense(relu(net.dense(y, 256)), 10)

    pruned = tw.prune(from_jax(forward, *ROWS), 0.5, data(2, *ROWS), structure="channels")
    first, *_, last = notes(pruned)
    assert shapes(pruned)[0] == (12, 24) and reason in first
    assert "inputs 256 ->" in last and "a result of the program" in last


def test_a_layer_that_is_used_twice_keeps_its_shape():
    def forward(net, x):
        shared = net.normal(32, 32) / 6
        return net.dense(relu(net.dense(relu(relu(net.dense(x, 32)) @ shared) @ shared, 256)), 10)

    pruned = tw.prune(from_jax(forward, *ROWS), 0.5, data(2, *ROWS), structure="channels")
    assert shapes(pruned)[:3] == [(12, 32), (32, 32), (32, 32)]
    assert "used more than once" in notes(pruned)[1]


def test_a_sparsity_that_is_out_of_reach_is_an_error():
    with pytest.raises(tw.TensorweldError, match=r"cannot reach a sparsity of 0\.9: at most 0\.75 "):
        tw.prune(mlp(12, 4, 10), 0.9, structure="channels")
    with pytest.raises(tw.TensorweldError, match="no layer's channels can be removed: they are a result"):
        tw.prune(mlp(12, 10), 0.5, structure="channels")
