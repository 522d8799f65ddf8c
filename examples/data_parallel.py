"""Trains a small network on all the ranks of a job, each of which holds one share of the batch.

    mpiexec -n 2 python examples/data_parallel.py

It also runs without mpiexec, and any number of ranks that divides the batch gives the same losses.
"""

import argparse
import itertools
import time

import numpy as np

import tensorweld as tw

Layers = list[tuple[np.ndarray, np.ndarray]]


@tw.jit
def step(layers: Layers, x: np.ndarray, y: np.ndarray, rate: float) -> tuple[Layers, float]:
    inputs = [x]
    for w, b in layers[:-1]:
        inputs.append(np.tanh(inputs[-1] @ w + b))
    error = inputs[-1] @ layers[-1][0] + layers[-1][1] - y
    count = len(x) * tw.ranks()
    slope, updated = 2 * error / count, []
    for (w, b), seen in zip(layers[::-1], inputs[::-1], strict=True):
        updated.append(
            (w - rate * tw.all_reduce(seen.T @ slope), b - rate * tw.all_reduce(slope.sum(axis=0)))
        )
        slope = slope @ w.T * (1 - seen * seen)
    return updated[::-1], tw.all_reduce((error * error).sum()) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8192)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    random, widths = np.random.default_rng(0), (64, options.width, options.width, 4)
    layers = [
        (random.standard_normal((m, n), np.float32) / m**0.5, np.zeros(n, np.float32))
        for m, n in itertools.pairwise(widths)
    ]
    x = np.split(random.standard_normal((options.batch, 64), np.float32), tw.ranks())[tw.rank()]
    y, seconds = np.sin(x[:, :4] + x[:, 4:8]), []
    for number in range(options.steps):
        start = time.perf_counter()
        layers, loss = step(layers, x, y, 0.01)
        seconds.append(time.perf_counter() - start)
        if tw.rank() == 0 and number % 5 == 4:
            print(f"step {number + 1}: loss {loss:.6f}")
    if tw.rank() == 0:
        print(f"{np.median(seconds) * 1e3:.2f} ms a step")


if __name__ == "__main__":
    main()
