"""Writes attention.mlir, beside this file: causal self-attention after a layer norm, exported from JAX."""

from pathlib import Path

import jax
import jax.numpy as jnp

TOKENS, HEADS, WIDTH = 128, 4, 256


def attention(x: jax.Array, qkv: jax.Array, out: jax.Array) -> jax.Array:
    """The weights are arguments, and are scaled here, so that standard normal values suit them."""
    normed = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    q, k, v = jnp.split((normed @ qkv * WIDTH**-0.5).reshape(TOKENS, 3 * HEADS, -1), 3, axis=1)
    scores = jnp.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    causal = jnp.tril(jnp.ones((TOKENS, TOKENS), bool))
    mixed = jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.where(causal, scores, -jnp.inf)), v)
    return x + mixed.reshape(TOKENS, WIDTH) @ out * WIDTH**-0.5


def main() -> None:
    # Debug information carries the names of the arguments. This keeps file paths out of it.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    shapes = (TOKENS, WIDTH), (WIDTH, 3 * WIDTH), (WIDTH, WIDTH)
    lowered = jax.jit(attention).lower(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    Path(__file__).with_name("attention.mlir").write_text(lowered.as_text(debug_info=True))


if __name__ == "__main__":
    main()
