"""Times the gradient of a deep network with and without a limit on its scratch memory. Needs JAX."""

import argparse
import os
import time
from collections.abc import Callable, Sequence

import numpy as np

import tensorweld as tw

os.environ["TENSORWELD_CACHE"] = "off"  # Compiling is timed too.
os.environ["JAX_PLATFORMS"] = "cpu"

import jax

ACTIVATIONS = {"tanh": jax.numpy.tanh, "relu": jax.nn.relu}
MIB = 2**20


def gradient(activation: Callable[[jax.Array], jax.Array], inputs: Sequence[np.ndarray]) -> tw.Program:
    """Takes the batch, and then each layer's weights and biases."""

    def loss(x: jax.Array, parameters: Sequence[jax.Array]) -> jax.Array:
        for weights, biases in zip(parameters[::2], parameters[1::2], strict=True):
            x = activation(x @ weights + biases)
        return (x * x).mean()

    return tw.parse(jax.jit(jax.grad(loss, argnums=1)).lower(inputs[0], inputs[1:]).as_text())


def draw_inputs(layers: int, width: int, batch: int) -> list[np.ndarray]:
    """Scaled so that neither activations nor gradients fade into subnormal numbers."""
    random = np.random.default_rng(0)
    inputs = [random.standard_normal((batch, width), np.float32)]
    for _ in range(layers):
        inputs.append(random.standard_normal((width, width), np.float32) * (2 / width) ** 0.5)
        inputs.append(random.standard_normal(width, np.float32) / 100)
    return inputs


def seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def compare(name: str, inputs: Sequence[np.ndarray], limit: int, rounds: int) -> None:
    program, executables, compile_seconds = gradient(ACTIVATIONS[name], inputs), [], []
    for memory_limit in None, limit:
        start = time.perf_counter()
        executables.append(tw.compile(program, memory_limit=memory_limit))
        compile_seconds.append(time.perf_counter() - start)
    free, limited = (executable(*inputs) for executable in executables)
    difference = max(np.abs(x - y).max() / np.abs(x).max() for x, y in zip(free, limited, strict=True))
    # In turns, so that a busy moment slows both.
    best = np.min([[seconds(executable, *inputs) for executable in executables] for _ in range(rounds)], 0)
    rows = zip(("unlimited", "limited"), executables, best, compile_seconds, strict=True)
    for title, executable, call, compiling in rows:
        scratch = executable.scratch_bytes / MIB
        print(f"{name} {title:10}{scratch:7.1f} MiB{call * 1e3:8.1f} ms, compiled in {compiling:.1f} s")
    print(f"{name}: {best[1] / best[0]:.2f} times as long; largest relative difference {difference:.1g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--activation", choices=ACTIVATIONS, help="by default, each in turn")
    parser.add_argument("--layers", type=int, default=64)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--batch", type=int, default=2048)
    parser.add_argument("--mib", type=float, default=32, help="the limit")
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    inputs = draw_inputs(options.layers, options.width, options.batch)
    for name in [options.activation] if options.activation else ACTIVATIONS:
        compare(name, inputs, int(options.mib * MIB), options.rounds)


if __name__ == "__main__":
    main()
