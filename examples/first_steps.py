"""Compiles a plain NumPy function, and compares its answer and its speed with NumPy's."""

import timeit

import numpy as np

import tensorweld as tw


def nearest(points, centres):
    distances = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2)
    return distances.argmin(axis=1)


random = np.random.default_rng(0)
points, centres = random.random((100_000, 3)), random.random((32, 3))
compiled = tw.jit(nearest)

print("same answer:", np.array_equal(compiled(points, centres), nearest(points, centres)))
for name, function in ("NumPy", nearest), ("tensorweld", compiled):
    seconds = min(timeit.repeat(lambda function=function: function(points, centres), number=1, repeat=5))
    print(f"{name:>10}: {seconds * 1e3:.2f} ms")
