"""Small JAX functions that between them use every kind of op, for tests that need real programs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

X = np.sin(np.arange(24, dtype=np.float32) * 1.7).reshape(4, 6)


def elementwise(x):
    z = lax.complex(x, x * x)
    bits = lax.bitcast_convert_type(x, jnp.int32) >> 3
    return jnp.where(x > 0, lax.erf(x), jnp.abs(z * (1 - 2j))), bits, jnp.clip(x, -0.5, 0.5), jnp.isfinite(x)


def movement(x):
    padded = lax.pad(x, np.float32(-np.inf), [(1, -1, 1), (0, 2, 0)])
    return padded[::2, 1:], jnp.concatenate([x, x[::-1]]).T.reshape(-1), x + jnp.arange(x.shape[1])


def indexing(x):
    rows = jnp.argmax(x, axis=1) % 2
    picked = jax.vmap(lambda row, at: row[at])(x, rows)
    window = lax.dynamic_slice(x, (rows[0], 0), (1, x.shape[1]))
    return picked, x.at[rows].add(x), lax.dynamic_update_slice(x, window, (rows[1], 0))


def reductions(x):
    pool = lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2), (1, 2), "VALID")  # noqa: E731
    return jnp.cumsum(x, axis=1), pool(x), jax.grad(lambda x: pool(x).sum())(x), x.mean(axis=0)


def ordering(x):
    return jnp.argsort(x, axis=0), *lax.top_k(x, 2), *lax.top_k(x, x.shape[1] - 1), *lax.approx_min_k(x, 2)


def products(x):
    kernel = np.arange(8, dtype=np.float32).reshape(2, 1, 2, 2)
    image = lax.conv_general_dilated(x[None, None], kernel, (1, 2), [(1, 0), (0, 1)], (2, 1), (1, 2))
    return x @ x.T, jnp.einsum("ab,ab->a", x, x), image


def control(x):
    total, steps = lax.scan(lambda carry, row: (carry + row * x[0], carry.sum()), x[1], x)
    return lax.cond(total[0] > 0, lambda: x * total, lambda: -x), steps


def library(x):
    key = jax.random.key(x[0, 0].astype(jnp.int32), impl="rbg")
    spectrum = jnp.fft.rfft(x[:, :4])
    return jax.random.bits(key, x.shape), spectrum, lax.reduce_precision(x, 5, 3), lax.optimization_barrier(x)


FUNCTIONS = [elementwise, movement, indexing, reductions, ordering, products, control, library]


def lowered(function, debug_info: bool = False) -> str:
    return jax.jit(function).lower(X).as_text(debug_info=debug_info)


def exported(function, platforms=("cpu",)) -> jax.export.Exported:
    """The function with both dimensions open."""
    shape = jax.export.symbolic_shape("rows, columns", constraints=["rows >= 2", "columns >= 4"])
    return jax.export.export(jax.jit(function), platforms=platforms)(jax.ShapeDtypeStruct(shape, X.dtype))


def assert_close(actual, expected) -> None:
    for got, want in zip(actual, map(np.asarray, expected), strict=True):
        assert got.dtype == want.dtype
        if want.dtype.kind in "fc":
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)
