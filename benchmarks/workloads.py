"""Programs that people compile, written as a JAX user would write them.

A workload gives a function and its arguments. All of those, weights included, are run-time inputs.
It passes its sizes through `n`, which by default keeps them. Odd ones fit no vector or tile.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Size: TypeAlias = Callable[[int], int]
Workload: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]
Maker: TypeAlias = Callable[..., Workload]
Pair: TypeAlias = tuple[Array, Array]


class Workloads(dict[str, tuple[str, Maker]]):
    """By name: the family, and what makes the workload."""

    def add(self, family: str) -> Callable[[Maker], Maker]:
        def register(make: Maker) -> Maker:
            self[make.__name__] = family, make
            return make

        return register


WORKLOADS = Workloads()
workload = WORKLOADS.add
random = np.random.default_rng(0)


def normal(*shape: int, scale: float = 1.0, dtype: type = np.float32) -> np.ndarray:
    return (random.standard_normal(shape) * scale).astype(dtype)


def doubles(*shape: int, scale: float = 1.0) -> np.ndarray:
    return normal(*shape, scale=scale, dtype=np.float64)


def weights(*shape: int) -> np.ndarray:
    return normal(*shape, scale=math.prod(shape[:-1]) ** -0.5)


def layer_norm(x: Array) -> Array:
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def attend(q: Array, k: Array, v: Array) -> Array:
    scores = jnp.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    causal = jnp.tril(jnp.ones(scores.shape[-2:], bool))
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.where(causal, scores, -1e9)), v)


def convolve(x: Array, kernel: Array, groups: int = 1) -> Array:
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=layout, feature_group_count=groups
    )


def mlp(layers: list[Pair], x: Array) -> Array:
    for w, b in layers[:-1]:
        x = jax.nn.relu(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def mlp_layers(*widths: int) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(weights(m, n), normal(n, scale=0.1)) for m, n in itertools.pairwise(widths)]


@workload("fusion")
def bias_gelu(n: Size = int) -> Workload:
    side = n(1024)
    return lambda x, b, r: jax.nn.gelu(x + b) + r, (normal(side, side), normal(side), normal(side, side))


@workload("fusion")
def softmax(n: Size = int) -> Workload:
    return jax.nn.softmax, (normal(n(2048), n(1000), scale=3),)


@workload("fusion")
def residual_layer_norm(n: Size = int) -> Workload:
    rows, width = n(2048), n(768)
    arguments = normal(rows, width), normal(rows, width), normal(width), normal(width)
    return lambda x, r, g, b: layer_norm(x + r) * g + b, arguments


@workload("fusion")
def standardize_columns(n: Size = int) -> Workload:
    return lambda x: (x - x.mean(0)) / x.std(0), (normal(n(20000), n(100)),)


@workload("fusion")
def harris_corners(n: Size = int) -> Workload:
    def box(a: Array) -> Array:
        rows = a[:-2] + a[1:-1] + a[2:]
        return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]

    def corners(image: Array) -> Array:
        dx = image[1:-1, 2:] - image[1:-1, :-2]
        dy = image[2:, 1:-1] - image[:-2, 1:-1]
        xx, yy, xy = box(dx * dx), box(dy * dy), box(dx * dy)
        return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2

    return corners, (normal(n(1080), n(1920)),)


@workload("fusion")
def n_body_forces(n: Size = int) -> Workload:
    def forces(position: Array, mass: Array) -> Array:
        offset = position[None] - position[:, None]
        inverse = lax.rsqrt((offset**2).sum(-1) + 0.01)
        return (offset * (mass * inverse**3)[..., None]).sum(1)

    return forces, (normal(n(1500), 3), np.abs(normal(n(1500))))


@workload("fusion")
def black_scholes(n: Size = int) -> Workload:
    def cdf(d: Array) -> Array:
        return 0.5 + 0.5 * lax.erf(d * 0.5**0.5)

    def price(spot: Array, strike: Array, years: Array) -> Array:
        spread = 0.3 * jnp.sqrt(years)
        d1 = (jnp.log(spot / strike) + 0.065 * years) / spread
        return spot * cdf(d1) - strike * jnp.exp(-0.02 * years) * cdf(d1 - spread)

    ranges = (5, 30), (1, 100), (0.25, 10)
    return price, tuple(random.uniform(low, high, n(500_000)) for low, high in ranges)


@workload("small")
def mlp_one_sample(n: Size = int) -> Workload:
    arguments = mlp_layers(*map(n, (32, 64, 64, 10))), normal(1, n(32))
    return lambda layers, x: jax.nn.softmax(mlp(layers, x)), arguments


@workload("small")
def pendulum_rk4(n: Size = int) -> Workload:
    def slope(s: Array) -> Array:
        return jnp.stack([s[1], -0.01 * s[1] - 9.81 * jnp.sin(s[0])])

    def step(s: Array, _: None, h: float = 0.002) -> Pair:
        k1 = slope(s)
        k2 = slope(s + h / 2 * k1)
        k3 = slope(s + h / 2 * k2)
        s = s + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(s + h * k3))
        return s, s

    return lambda s: lax.scan(step, s, length=n(10_000))[1], (np.array([1.0, 0.0]),)


@workload("small")
def kalman_filter(n: Size = int) -> Workload:
    states = n(6)

    def track(a: Array, h: Array, readings: Array) -> Array:
        def step(state: Pair, z: Array) -> tuple[Pair, Array]:
            x, p = a @ state[0], a @ state[1] @ a.T + 0.01 * jnp.eye(states)
            gain = p @ h / (h @ p @ h + 0.1)
            x = x + gain * (z - h @ x)
            return (x, p - jnp.outer(gain, h @ p)), x

        return lax.scan(step, (jnp.zeros(states), jnp.eye(states)), readings)[1]

    transition = 0.9 * np.eye(states) + doubles(states, states, scale=0.02)
    return track, (transition, doubles(states), doubles(n(5000)))


@workload("small")
def lstm(n: Size = int) -> Workload:
    features, hidden = n(64), n(128)

    def run(w: Array, b: Array, xs: Array) -> Array:
        def step(state: Pair, x: Array) -> tuple[Pair, Array]:
            i, f, g, o = jnp.split(jnp.concatenate([x, state[0]], -1) @ w + b, 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        zeros = jnp.zeros((xs.shape[1], hidden), np.float32)
        return lax.scan(step, (zeros, zeros), xs)[1]

    w, b = weights(features + hidden, 4 * hidden), normal(4 * hidden, scale=0.1)
    return run, (w, b, normal(n(200), n(4), features))


@workload("small")
def spiking_ensembles(n: Size = int) -> Workload:
    """A chain of 48 small leaky integrate-and-fire populations: many copies of the same few ops."""
    neurons, channels = n(50), n(2)

    def simulate(ensembles: list[tuple[Array, Array, Array]], drive: Array) -> Array:
        def step(state: list[Pair], signal: Array) -> tuple[list[Pair], Array]:
            following = []
            for (encoders, bias, decoders), (voltage, filtered) in zip(ensembles, state, strict=True):
                voltage = voltage + 0.05 * (encoders @ signal + bias - voltage)
                spiked = voltage > 1
                reset = jnp.where(spiked, 0, voltage)
                following.append((reset, 0.9 * filtered + 0.1 * (spiked.astype(float) @ decoders)))
                signal = filtered
            return following, signal

        return lax.scan(step, [(jnp.zeros(neurons), jnp.zeros(channels))] * len(ensembles), drive)[1]

    ensembles = [
        (doubles(neurons, channels), 1.5 + doubles(neurons), doubles(neurons, channels)) for _ in range(48)
    ]
    return simulate, (ensembles, doubles(n(500), channels))


@workload("small")
def conjugate_gradient(n: Size = int) -> Workload:
    def laplace(u: Array) -> Array:
        p = jnp.pad(u, 1)
        return 4 * u - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]

    return lambda b: jax.scipy.sparse.linalg.cg(laplace, b, tol=1e-10)[0], (doubles(n(64), n(64)),)


@workload("dense")
def matmul(n: Size = int) -> Workload:
    return jnp.matmul, (normal(n(1024), n(1024)), weights(n(1024), n(1024)))


@workload("dense")
def causal_attention(n: Size = int) -> Workload:
    return attend, tuple(normal(n(1024), n(8), n(64)) for _ in "qkv")


@workload("dense")
def transformer_block(n: Size = int) -> Workload:
    tokens, heads = n(128), n(12)
    width, hidden = heads * n(32), n(1536)

    def block(x: Array, qkv: Array, out: Array, up: Array, down: Array) -> Array:
        q, k, v = jnp.split((layer_norm(x) @ qkv).reshape(x.shape[0], 3 * heads, -1), 3, 1)
        x = x + attend(q, k, v).reshape(x.shape) @ out
        return x + jax.nn.gelu(layer_norm(x) @ up) @ down

    shapes = (width, 3 * width), (width, width), (width, hidden), (hidden, width)
    return block, (normal(tokens, width), *(weights(*shape) for shape in shapes))


@workload("dense")
def residual_conv_block(n: Size = int) -> Workload:
    def block(x: Array, first: Array, second: Array, bias: Array) -> Array:
        return jax.nn.relu(x + convolve(jax.nn.relu(convolve(x, first) + bias), second))

    side, depth = n(56), n(64)
    image = normal(1, side, side, depth)
    return block, (image, weights(3, 3, depth, depth), weights(3, 3, depth, depth), normal(depth))


@workload("dense")
def mobile_conv_block(n: Size = int) -> Workload:
    side, narrow, wide = n(56), n(24), n(144)

    def block(x: Array, expand: Array, depthwise: Array, project: Array) -> Array:
        expanded = jax.nn.relu6(convolve(x, expand))
        return x + convolve(jax.nn.relu6(convolve(expanded, depthwise, groups=wide)), project)

    shapes = (1, 1, narrow, wide), (3, 3, 1, wide), (1, 1, wide, narrow)
    return block, (normal(1, side, side, narrow), *(weights(*shape) for shape in shapes))


@workload("dense")
def mlp_training_step(n: Size = int) -> Workload:
    def step(layers: list[Pair], x: Array, labels: Array) -> list[Pair]:
        def loss(layers: list[Pair]) -> Array:
            return -jnp.take_along_axis(jax.nn.log_softmax(mlp(layers, x)), labels[:, None], 1).mean()

        return jax.tree.map(lambda p, g: p - 0.1 * g, layers, jax.grad(loss)(layers))

    layers = mlp_layers(*map(n, (784, 256, 256, 10)))
    return step, (layers, normal(n(128), n(784)), random.integers(0, 10, n(128), np.int32))


@workload("indexing")
def graph_message_passing(n: Size = int) -> Workload:
    def layer(nodes: Array, senders: Array, receivers: Array, weight: Array) -> Array:
        return jax.ops.segment_sum(nodes[senders] * weight[:, None], receivers, nodes.shape[0])

    nodes, edges = n(10_000), n(100_000)
    return layer, (normal(nodes, n(64)), *random.integers(0, nodes, (2, edges), np.int32), normal(edges))


@workload("indexing")
def nucleus_mass(n: Size = int) -> Workload:
    def mass(logits: Array) -> Pair:
        return jnp.cumsum(-jnp.sort(-jax.nn.softmax(logits)), -1), lax.top_k(logits, n(40))[0]

    return mass, (normal(n(4), n(32_000), scale=3),)


@workload("indexing")
def dropout(n: Size = int) -> Workload:
    def drop(seed: Array, x: Array) -> Array:
        kept = jax.random.bernoulli(jax.random.wrap_key_data(seed), np.float32(0.9), x.shape)
        return jnp.where(kept, x / 0.9, 0)

    return drop, (np.array([1, 2], np.uint32), normal(n(1024), n(1024)))
