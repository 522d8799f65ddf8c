"""Functions with Python loops, as in PolyBench and in scientific scripts. `loop_kernels.py` times them.

Each comes with a function that makes its arguments, from a size `n` and a random generator.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Case(NamedTuple):
    function: Callable[..., Any]
    size: int  # For timing.
    make: Callable[[int, np.random.Generator], tuple[Any, ...]]

    def arguments(self, size: int) -> tuple[Any, ...]:
        return self.make(size, np.random.default_rng(0))


CASES: dict[str, Case] = {}


def case(size, make):
    def register(function):
        CASES[function.__name__] = Case(function, size, make)
        return function

    return register


def definite(n, rng):
    a = rng.normal(size=(n, n))
    return a @ a.T / n + np.eye(n)


def sparse_rows(n, rng):
    starts = np.concatenate([[0], np.cumsum(rng.integers(0, 40, n))]).astype(np.uint32)
    return starts, rng.integers(0, n, starts[-1], np.uint32), rng.random(starts[-1]), rng.random(n)


# Triangular loops.


@case(300, lambda n, rng: (definite(n, rng),))
def cholesky(a):
    a[0, 0] = np.sqrt(a[0, 0])
    for i in range(1, a.shape[0]):
        for j in range(i):
            a[i, j] -= np.dot(a[i, :j], a[j, :j])
            a[i, j] /= a[j, j]
        a[i, i] -= np.dot(a[i, :i], a[i, :i])
        a[i, i] = np.sqrt(a[i, i])


@case(200, lambda n, rng: (definite(n, rng), rng.random(n)))
def lu_solve(a, b):
    n = len(a)
    x, y = np.zeros_like(b), np.zeros_like(b)
    for i in range(n):
        for j in range(i):
            a[i, j] -= a[i, :j] @ a[:j, j]
            a[i, j] /= a[j, j]
        for j in range(i, n):
            a[i, j] -= a[i, :i] @ a[:i, j]
    for i in range(n):
        y[i] = b[i] - a[i, :i] @ y[:i]
    for i in range(n - 1, -1, -1):
        x[i] = (y[i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
    return x, y


@case(200, lambda n, rng: (definite(n, rng),))
def pivoted_elimination(a):
    for k in range(len(a) - 1):
        p = k + np.argmax(np.abs(a[k:, k]))
        row = a[p].copy()
        a[p] = a[k]
        a[k] = row
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


@case(1000, lambda n, rng: (0.5 ** np.arange(1, n + 1) + rng.random(n) / (9 * n),))
def durbin(r):
    y = np.empty_like(r)
    alpha, beta = -r[0], 1.0
    y[0] = -r[0]
    for k in range(1, r.shape[0]):
        beta *= 1.0 - alpha * alpha
        alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / beta
        y[:k] += alpha * np.flip(y[:k])
        y[k] = alpha
    return y


@case(120, lambda n, rng: (rng.normal(size=(n + 9, n)),))
def gram_schmidt(a):
    q = np.zeros_like(a)
    r = np.zeros((a.shape[1], a.shape[1]), dtype=a.dtype)
    for k in range(a.shape[1]):
        r[k, k] = np.sqrt(np.dot(a[:, k], a[:, k]))
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = np.dot(q[:, k], a[:, j])
            a[:, j] -= q[:, k] * r[k, j]
    return q, r


@case(150, lambda n, rng: (1.5, rng.random((n, n)), rng.random((n, n + 3))))
def trmm(alpha, a, b):
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            b[i, j] += np.dot(a[i + 1 :, i], b[i + 1 :, j])
    b *= alpha


@case(120, lambda n, rng: (1.5, 1.2, rng.random((n, n + 3)), rng.random((n, n)), rng.random((n, n + 3))))
def symm(alpha, beta, c, a, b):
    sums = np.empty((c.shape[1],), dtype=c.dtype)
    c *= beta
    for i in range(c.shape[0]):
        for j in range(c.shape[1]):
            c[:i, j] += alpha * b[i, j] * a[i, :i]
            sums[j] = b[:i, j] @ a[i, :i]
        c[i, :] += alpha * b[i, :] * a[i, i] + alpha * sums


@case(150, lambda n, rng: (1.5, 1.2, rng.random((n, n)), *rng.random((2, n, n - 2))))
def syr2k(alpha, beta, c, a, b):
    for i in range(a.shape[0]):
        c[i, : i + 1] *= beta
        for k in range(a.shape[1]):
            c[i, : i + 1] += a[: i + 1, k] * alpha * b[i, k] + b[: i + 1, k] * alpha * a[i, k]


@case(300, lambda n, rng: (n, rng.random((n + 20, n))))
def correlation(m, data):
    data -= data.sum(axis=0) / len(data)
    data /= np.sqrt((data * data).sum(axis=0))
    result = np.eye(m, dtype=data.dtype)
    for i in range(m - 1):
        result[i + 1 : m, i] = result[i, i + 1 : m] = data[:, i] @ data[:, i + 1 : m]
    return result


@case(300, lambda n, rng: (n, rng.random((n + 20, n))))
def covariance(m, data):
    data -= data.sum(axis=0) / len(data)
    result = np.zeros((m, m), dtype=data.dtype)
    for i in range(m):
        result[i:m, i] = result[i, i:m] = data[:, i] @ data[:, i:m] / (len(data) - 1.0)
    return result


# Stencils in time loops.


@case(2000, lambda n, rng: (n // 2, *rng.random((2, n))))
def jacobi_1d(steps, a, b):
    for _ in range(1, steps):
        b[1:-1] = 0.33333 * (a[:-2] + a[1:-1] + a[2:])
        a[1:-1] = 0.33333 * (b[:-2] + b[1:-1] + b[2:])


@case(40, lambda n, rng: (2 * n, *rng.random((2, n, n, n))))
def heat_3d(steps, a, b):
    def spread(u):
        middle = u[1:-1, 1:-1, 1:-1]
        across = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
        return middle + 0.125 * (across + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6.0 * middle)

    for _ in range(steps):
        b[1:-1, 1:-1, 1:-1] = spread(a)
        a[1:-1, 1:-1, 1:-1] = spread(b)


@case(200, lambda n, rng: (n, *rng.random((3, n, n + 5)), rng.random(n)))
def fdtd(steps, ex, ey, hz, source):
    for t in range(steps):
        ey[0, :] = source[t]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


@case(100, lambda n, rng: (n // 4, n, rng.random((n, n))))
def seidel(steps, n, a):
    for _ in range(steps):
        for i in range(1, n - 1):
            above, below = a[i - 1], a[i + 1]
            a[i, 1:-1] += (
                above[:-2] + above[1:-1] + above[2:] + a[i, 2:] + below[:-2] + below[1:-1] + below[2:]
            )
            for j in range(1, n - 1):
                a[i, j] += a[i, j - 1]
                a[i, j] /= 9.0


@case(150, lambda n, rng: (n // 5, n, rng.random((n, n))))
def adi(steps, n, u):
    v, p, q = np.ones_like(u), np.zeros_like(u), np.ones_like(u)
    a = -(1.0 / steps) / (1.0 / n) ** 2 / 4000.0
    b = 1.0 - 2.0 * a
    for _ in range(steps):
        for j in range(1, n - 1):
            p[1 : n - 1, j] = -a / (a * p[1 : n - 1, j - 1] + b)
            known = -a * u[j, 0 : n - 2] + (1.0 + 2.0 * a) * u[j, 1 : n - 1] - a * u[j, 2:n]
            q[1 : n - 1, j] = (known - a * q[1 : n - 1, j - 1]) / (a * p[1 : n - 1, j - 1] + b)
        for j in range(n - 2, 0, -1):
            v[j, 1 : n - 1] = p[1 : n - 1, j] * v[j + 1, 1 : n - 1] + q[1 : n - 1, j]
        for j in range(1, n - 1):
            known = -a * v[0 : n - 2, j] + (1.0 + 2.0 * a) * v[1 : n - 1, j] - a * v[2:n, j]
            q[1 : n - 1, j] = (known - a * q[1 : n - 1, j - 1]) / (a * p[1 : n - 1, j - 1] + b)
        for j in range(n - 2, 0, -1):
            u[1 : n - 1, j] = p[1 : n - 1, j] * u[1 : n - 1, j + 1] + q[1 : n - 1, j]


@case(500, lambda n, rng: (0.25, rng.random((n, n - 2))))
def deriche(alpha, image):
    decay = np.exp(-alpha)
    k = (1.0 - decay) ** 2 / (1.0 + alpha * decay - decay**2)
    right, down = np.zeros_like(image), np.zeros_like(image)
    for j in range(2, image.shape[1]):
        right[:, j] = k * (image[:, j] - image[:, j - 1]) + decay * right[:, j - 1] - 0.2 * right[:, j - 2]
    for i in range(image.shape[0] - 3, -1, -1):
        down[i, :] = k * (right[i + 1, :] + right[i + 2, :]) + decay * down[i + 1, :] - 0.2 * down[i + 2, :]
    return right + down


@case(60, lambda n, rng: (n, n // 2, *np.zeros((3, n, n)), 0.0005, 2 / (n - 1)))
def cavity_flow(steps, sweeps, u, v, p, dt, h):
    for _ in range(steps):
        un, vn = u.copy(), v.copy()
        source = (u[1:-1, 2:] - u[1:-1, :-2] + v[2:, 1:-1] - v[:-2, 1:-1]) / (2 * h * dt)
        for _ in range(sweeps):
            pn = p.copy()
            p[1:-1, 1:-1] = (pn[1:-1, 2:] + pn[1:-1, :-2] + pn[2:, 1:-1] + pn[:-2, 1:-1] - h**2 * source) / 4
            p[:, -1] = p[:, -2]
            p[0, :] = p[1, :]
            p[:, 0] = p[:, 1]
            p[-1, :] = 0
        for new, old, slope in (u, un, p[1:-1, 2:] - p[1:-1, :-2]), (v, vn, p[2:, 1:-1] - p[:-2, 1:-1]):
            middle = old[1:-1, 1:-1]
            drift = un[1:-1, 1:-1] * (middle - old[1:-1, :-2]) + vn[1:-1, 1:-1] * (middle - old[:-2, 1:-1])
            curve = old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - 4 * middle
            new[1:-1, 1:-1] = middle - dt / h * (drift + slope / 2) + 0.1 * dt / h**2 * curve
        u[-1, :] = 1


@case(60, lambda n, rng: (rng.random((n, n, n)), rng.random((n + 1, n, n)), 0.15))
def vertical_advection(u, wind, rate):
    depth = u.shape[2]
    c, d = np.zeros_like(u), np.zeros_like(u)
    for k in range(1, depth - 1):
        lower = -0.125 * (wind[1:, :, k] + wind[:-1, :, k])
        upper = 0.125 * (wind[1:, :, k + 1] + wind[:-1, :, k + 1])
        scale = 1.0 / (1.0 + rate - lower - upper - c[:, :, k - 1] * lower)
        c[:, :, k] = upper * scale
        d[:, :, k] = (rate * u[:, :, k] - d[:, :, k - 1] * lower) * scale
    column = d[:, :, depth - 1].copy()
    for k in range(depth - 2, -1, -1):
        column[:] = d[:, :, k] - c[:, :, k] * column
        u[:, :, k] = rate * (column - u[:, :, k])


# Until convergence.


@case(50, lambda n, rng: (rng.random((n, n)), 1e-4))
def relaxation(u, tolerance):
    change, steps = 1, 0
    while change > tolerance:
        before = u.copy()
        u[1:-1, 1:-1] = (before[2:, 1:-1] + before[:-2, 1:-1] + before[1:-1, 2:] + before[1:-1, :-2]) / 4
        change = np.abs(u - before).sum() / np.abs(before).sum()
        steps += 1
    return steps


@case(300, lambda n, rng: (np.linspace(-2, 0.6, n) + 1j * np.linspace(-1.2, 1.2, n)[:, None], n // 5))
def masked_mandelbrot(c, limit):
    counts, z = np.zeros(c.shape, np.int64), np.zeros(c.shape, np.complex128)
    for step in range(limit):
        inside = np.less(abs(z), 2.0)
        counts[inside] = step
        z[inside] = z[inside] ** 2 + c[inside]
    counts[counts == limit - 1] = 0
    return counts


# Dynamic programming.


@case(120, lambda n, rng: (n, rng.integers(0, 4, n, np.int32)))
def nussinov(n, bases):
    def pairs(a, b):
        if a + b == 3:
            return 1
        return 0

    table = np.zeros((n, n), np.int32)
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            if j - 1 >= 0:
                table[i, j] = max(table[i, j], table[i, j - 1])
            if i + 1 < n:
                table[i, j] = max(table[i, j], table[i + 1, j])
            if j - 1 >= 0 and i + 1 < n:
                if i < j - 1:
                    table[i, j] = max(table[i, j], table[i + 1, j - 1] + pairs(bases[i], bases[j]))
                else:
                    table[i, j] = max(table[i, j], table[i + 1, j - 1])
            for k in range(i + 1, j):
                table[i, j] = max(table[i, j], table[i, k] + table[k + 1, j])
    return table


@case(300, lambda n, rng: (rng.integers(1, 99, (n, n), np.int32),))
def floyd_warshall(path):
    for k in range(path.shape[0]):
        path[:] = np.minimum(path[:], np.add.outer(path[:, k], path[k, :]))


@case(400, lambda n, rng: (*rng.integers(1, 20, (2, n)), 3 * n))
def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1, np.int64)
    for i in range(len(weights)):
        for room in range(capacity, weights[i] - 1, -1):
            best[room] = max(best[room], best[room - weights[i]] + values[i])
    return best


@case(400, lambda n, rng: tuple(rng.integers(0, 4, (2, n))))
def edit_distance(a, b):
    d = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    d[:, 0], d[0, :] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            d[i, j] = min(d[i - 1, j] + 1, d[i, j - 1] + 1, d[i - 1, j - 1] + (a[i - 1] != b[j - 1]))
    return d[-1, -1]


# Sparse rows, bins and bits.


@case(5000, sparse_rows)
def sparse_product(starts, columns, values, x):
    y = np.empty(starts.size - 1, values.dtype)
    for i in range(starts.size - 1):
        row = columns[starts[i] : starts[i + 1]]
        y[i] = values[starts[i] : starts[i + 1]] @ x[row]
    return y


@case(200, lambda n, rng: (*rng.random((2, 200 * n)), n))
def azimuthal_means(data, radius, rings):
    largest, means = radius.max(), np.zeros(rings)
    for i in range(rings):
        inside = np.logical_and(largest * i / rings <= radius, radius < largest * (i + 1) / rings)
        means[i] = data[inside].mean()
    return means


@case(5000, lambda n, rng: (rng.integers(0, 256, n, np.uint8),))
def crc16(data, polynomial=0x8408):
    crc = 0xFFFF
    for byte in data:
        rest = 0xFF & int(byte)
        for _ in range(8):
            if (crc & 1) ^ (rest & 1):
                crc = (crc >> 1) ^ polynomial
            else:
                crc >>= 1
            rest >>= 1
    crc = ~crc & 0xFFFF
    return ((crc << 8) | (crc >> 8)) & 0xFFFF


@case(200_000, lambda n, rng: (n,))
def sieve(n):
    is_prime = np.ones(n + 1, np.bool_)
    is_prime[:2] = False
    i = 2
    while i * i <= n:
        if is_prime[i]:
            for multiple in range(i * i, n + 1, i):
                is_prime[multiple] = False
        i += 1
    return is_prime


# Small array operations in loops.


@case(32, lambda n, rng: (rng.random((8, n, n, 3)), rng.random((3, 3, 3, 16))))
def convolution(images, weights):
    k = weights.shape[0]
    out = np.empty((len(images), images.shape[1] - k + 1, images.shape[2] - k + 1, weights.shape[3]))
    for i in range(out.shape[1]):
        for j in range(out.shape[2]):
            window = images[:, i : i + k, j : j + k, :, np.newaxis]
            out[:, i, j, :] = np.sum(window * weights[np.newaxis], axis=(1, 2, 3))
    return out


@case(64, lambda n, rng: (rng.random((4, n, n, 8)),))
def max_pool(x):
    out = np.empty((x.shape[0], x.shape[1] // 2, x.shape[2] // 2, x.shape[3]), dtype=x.dtype)
    for i in range(x.shape[1] // 2):
        for j in range(x.shape[2] // 2):
            out[:, i, j, :] = np.max(x[:, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2, :], axis=(1, 2))
    return out


@case(
    40,
    lambda n, rng: (rng.random((3, 40, 40)) + 0j, rng.random((40, 4)) + 0j, 3 * np.exp(1j * rng.random(n))),
)
def contour_integral(blocks, y, points):
    zeroth, first = np.zeros_like(y), np.zeros_like(y)
    for z in points:
        matrix = np.zeros(blocks.shape[1:], np.complex128)
        for n in range(len(blocks)):
            matrix += np.power(z, 1.0 - n) * blocks[n]
        x = np.linalg.solve(matrix, y)
        if z.imag < 1.0:
            x = -x
        zeroth += x
        first += z * x
    return zeroth, first


@case(
    24,
    lambda n, rng: (rng.integers(0, n, (n, 4)), rng.random((n, n, 4, 4)) + 1j, rng.random((n, 4, 4, 4)) - 1j),
)
def scattering(neighbours, green, coupling):
    sigma = np.zeros_like(green)
    for energy in range(green.shape[0]):
        for shift in range(3):
            for a in range(neighbours.shape[0]):
                for b in range(neighbours.shape[1]):
                    if energy - shift >= 0:
                        sigma[energy, a] += green[energy - shift, neighbours[a, b]] @ coupling[a, b]
    return sigma


@case(16384, lambda n, rng: (n.bit_length() - 1, rng.random(1 << n.bit_length() - 1) + 0j))
def stockham_fft(levels, x):
    y = x.copy()
    for level in range(levels):
        halves = y.reshape(2**level, 2, 2 ** (levels - level - 1))
        turned = halves[:, 1] * np.exp(-1j * np.pi * np.arange(2**level) / 2**level)[:, None]
        y = np.concatenate((halves[:, 0] + turned, halves[:, 0] - turned)).reshape(-1)
    return y
