"""Small networks, and what the pruning tests ask of a program."""

import jax
import jax.numpy as jnp
import numpy as np

import tensorweld as tw
from tensorweld.compress.layers import find_layers, prepare


class Net:
    """Layers that draw their own weights."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def dense(self, x, outputs, bias=True):
        y = x @ (self.normal(x.shape[-1], outputs) / np.float32(x.shape[-1] ** 0.5))
        return y + self.normal(outputs) / 4 if bias else y

    def conv(self, x, outputs, size=3, stride=1, groups=1, spread=1):
        """With channels first."""
        kernel = self.normal(outputs, x.shape[1] // groups, size, size)
        kernel /= kernel[0].size ** 0.5
        padding = [(size // 2, size // 2)] * 2
        return jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, (spread, spread), feature_group_count=groups
        )

    def batch_norm(self, x):
        mean, variance, scale, bias = (self.normal(x.shape[1], 1, 1) / 4 for _ in range(4))
        return (x - mean) * jax.lax.rsqrt(1 + variance**2) * (1 + scale) + bias

    def block(self, x, outputs, **options):
        return jnp.maximum(self.batch_norm(self.conv(x, outputs, **options)), 0)


def from_jax(function, *shape):
    """`function` takes a Net and the input."""
    lowered = jax.jit(lambda x: function(Net(), x)).lower(np.zeros(shape, np.float32))
    return tw.parse(lowered.as_text())


def mlp(*widths, batch=64, dtype=np.float32):
    def forward(x):
        net = Net()
        for width in widths[1:-1]:
            x = np.maximum(net.dense(x, width), 0)
        return net.dense(x, widths[-1])

    return tw.jit(forward).lower(np.zeros((batch, widths[0]), dtype))


def data(count, *shape, seed=1):
    """Batches whose features are correlated and off centre, as real ones are."""
    size, random = int(np.prod(shape[1:])), np.random.default_rng(seed)
    mixing = np.random.default_rng(0).standard_normal((6, size)) / 2
    rows = random.standard_normal((count, shape[0], 6)) @ mixing + 0.5
    rows += random.standard_normal(rows.shape) / 10
    return [(x.reshape(shape),) for x in rows.astype(np.float32)]


def matrices(program):
    return [layer.matrix() for layer in find_layers(prepare(program._source.graph()))]


def shapes(program):
    return [matrix.shape[-2:] for matrix in matrices(program)]


def size(program):
    return sum(matrix.size for matrix in matrices(program))


def share_of_zeros(program):
    return 1 - sum(map(np.count_nonzero, matrices(program))) / size(program)


def run(program, *arrays, backend="reference"):
    return tw.compile(program, backend)(*arrays)[0]


def error(original, other, batch, backend="reference"):
    """As a share of how much the original's result varies."""
    expected = run(original, *batch).astype(float)
    return np.linalg.norm(run(other, *batch, backend=backend) - expected) / np.linalg.norm(
        expected - expected.mean(axis=0)
    )


def notes(program):
    """What the report says of each layer."""
    source = program._source
    return [change.how for change in source.transform(prepare(source.original.graph())).changes]
