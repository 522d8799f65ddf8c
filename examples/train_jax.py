"""Trains a small conv net with tensorweld.jax.jit and with jax.jit, and compares the losses and times."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import tensorweld.jax

BATCH, SIDE, CLASSES = 64, 28, 10


def make_batches(count):
    """Each class is a pattern of blocks, under noise that is twice as strong."""
    random = np.random.default_rng(0)
    patterns = random.standard_normal((CLASSES, SIDE // 4, SIDE // 4, 1)).repeat(4, 1).repeat(4, 2)
    for labels in random.integers(CLASSES, size=(count, BATCH)):
        images = 0.4 * patterns[labels] + 0.8 * random.standard_normal((BATCH, SIDE, SIDE, 1))
        yield jnp.asarray(images, jnp.float32), jnp.asarray(labels, jnp.int32)


def make_layers():
    random = np.random.default_rng(1)
    shapes = [(3, 3, 1, 16), (3, 3, 16, 32), (32 * (SIDE // 4) ** 2, CLASSES)]
    weights = [random.standard_normal(shape) / np.sqrt(np.prod(shape[:-1])) for shape in shapes]
    return [(jnp.asarray(w, jnp.float32), jnp.zeros(w.shape[-1])) for w in weights]


def loss(layers, x, labels):
    for w, b in layers[:-1]:
        x = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        x = jax.lax.reduce_window(
            jax.nn.relu(x + b), -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"
        )
    w, b = layers[-1]
    scores = jax.nn.log_softmax(x.reshape(len(x), -1) @ w + b)
    return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()


def step(layers, velocity, images, labels):
    """Gradient descent with momentum."""
    value, gradients = jax.value_and_grad(loss)(layers, images, labels)
    velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, gradients)
    return jax.tree.map(lambda p, v: p - 0.003 * v, layers, velocity), velocity, value


def train(jit, batches):
    """The loss at each step, and the median time of a step in ms."""
    compiled, layers = jit(step, donate_argnums=(0, 1)), make_layers()
    velocity = jax.tree.map(jnp.zeros_like, layers)
    losses, times = [], []
    for images, labels in batches:
        start = time.perf_counter()
        layers, velocity, value = jax.block_until_ready(compiled(layers, velocity, images, labels))
        times.append(time.perf_counter() - start)
        losses.append(float(value))
    return np.array(losses), 1000 * np.median(times)


def main(steps=100):
    batches = list(make_batches(steps))
    (ours, our_ms), (theirs, their_ms) = train(tensorweld.jax.jit, batches), train(jax.jit, batches)
    print("step  tensorweld       XLA")
    for at in [0, *range(9, steps, 10)]:
        print(f"{at + 1:4}  {ours[at]:10.5f}{theirs[at]:10.5f}")
    print(f"ms    {our_ms:10.2f}{their_ms:10.2f}  a step")
    print(f"The losses differ by at most {np.abs(ours - theirs).max():.1e}.")
    return ours, theirs


if __name__ == "__main__":
    main()
