"""Single operations at awkward sizes, one for each tuned path.

python benchmarks/scoreboard.py --workloads benchmarks/operations.py
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

random = np.random.default_rng(0)
WORKLOADS: dict[str, tuple[str, Callable[[], Any]]] = {}


def add(
    family: str, name: str, function: Callable[..., Any], *shapes: tuple[int, ...], dtype: type = np.float32
) -> None:
    def make() -> tuple[Callable[..., Any], tuple[np.ndarray, ...]]:
        return function, tuple(random.standard_normal(shape).astype(dtype) for shape in shapes)

    WORKLOADS[name] = (family, make)


def convolve(
    x: Array,
    kernel: Array,
    stride: int = 1,
    groups: int = 1,
    layout: tuple[str, ...] = ("NHWC", "HWIO", "NHWC"),
) -> Array:
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", dimension_numbers=layout, feature_group_count=groups
    )


def gradient(which: int, **options: int) -> Callable[..., Array]:
    return lambda x, kernel, dy: jax.vjp(functools.partial(convolve, **options), x, kernel)[1](dy)[which]


def max_pool(x: Array) -> Array:
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def adam(p: Array, m: Array, v: Array, g: Array) -> tuple[Array, ...]:
    m, v = 0.9 * m + 0.1 * g, 0.999 * v * v + 0.001 * g * g
    return p - 0.001 * m / (jnp.sqrt(v) + 1e-8), m, v


def heat(u: Array) -> Array:
    def step(_: int, u: Array) -> Array:
        return u.at[1:-1, 1:-1].set(0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]))

    return lax.fori_loop(0, 50, step, u)


add("matmul", "odd_matmul", jnp.matmul, (997, 1031), (1031, 1013))
add("matmul", "f64_matmul", jnp.matmul, (700, 700), (700, 700), dtype=np.float64)
add("matmul", "few_rows", jnp.matmul, (7, 1500), (1500, 2000))
add("matmul", "few_columns", jnp.matmul, (5000, 700), (700, 5))
add("matmul", "few_rows_transposed", lambda a, b: a @ b.T, (6, 1000), (3000, 1000))
add("matmul", "gram", lambda a: a.T @ a, (50_000, 37))
add("matmul", "both_transposed", lambda a, b: a.T @ b.T, (900, 800), (700, 900))
add("matmul", "batched", jnp.matmul, (96, 77, 50), (96, 50, 77))
add("matmul", "batched_tiny", jnp.matmul, (20_000, 4, 4), (20_000, 4, 4))
add("matmul", "matrix_vector", jnp.matmul, (3001, 1001), (1001,))
add("matmul", "vector_matrix", jnp.matmul, (3001,), (3001, 1001))
add("conv", "stem", functools.partial(convolve, stride=2), (1, 224, 224, 3), (7, 7, 3, 64))
add("conv", "deep_layer", convolve, (1, 7, 7, 512), (3, 3, 512, 512))
add(
    "conv",
    "channels_first",
    functools.partial(convolve, layout=("NCHW", "OIHW", "NCHW")),
    (4, 40, 29, 29),
    (72, 40, 3, 3),
)
add("conv", "depthwise", functools.partial(convolve, groups=96), (2, 57, 57, 96), (5, 5, 1, 96))
add("conv", "blur", convolve, (1, 1000, 1000, 1), (7, 7, 1, 1))
add("conv", "input_gradient", gradient(0, stride=2), (8, 32, 32, 48), (3, 3, 48, 96), (8, 16, 16, 96))
add("conv", "kernel_gradient", gradient(1), (16, 28, 28, 32), (3, 3, 32, 64), (16, 28, 28, 64))
add("conv", "max_pool", max_pool, (4, 111, 111, 64))
add("movement", "transpose", jnp.transpose, (2000, 1500))
add("movement", "to_channels_last", lambda x: x.transpose(0, 2, 3, 1), (8, 3, 300, 300))
add("movement", "unit_vectors", lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True), (500_000, 3))
add("movement", "adam", adam, *[(1_000_003,)] * 4)
add("movement", "heat", heat, (300, 300))
add("reduce", "sum", jnp.sum, (4_000_037,))
add("reduce", "argmax", lambda x: x.argmax(1), (64, 50_257))
add("reduce", "short_softmax", jax.nn.softmax, (100_000, 10))
add("reduce", "cumsum_rows", lambda x: x.cumsum(1), (500, 4001))
add("reduce", "cumsum_columns", lambda x: x.cumsum(0), (4001, 500))
add("reduce", "distances", lambda a, b: ((a[:, None] - b) ** 2).sum(-1).argmin(1), (20_000, 16), (50, 16))
add("fft", "real_rows", jnp.fft.rfft, (257, 2048))
add("fft", "odd_rows", lambda a, b: jnp.abs(jnp.fft.fft(a + 1j * b)), (201, 1575), (201, 1575))
add("fft", "image_filter", lambda x, k: jnp.fft.irfft2(jnp.fft.rfft2(x) * k), (300, 360), (300, 181))
