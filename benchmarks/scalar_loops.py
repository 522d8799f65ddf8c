"""Times scalar loop nests written with `tw.fori_loop` against the same loops under Numba, on one thread.

    python benchmarks/scalar_loops.py [NAME ...]

Each kernel is written twice, and the two results are compared. Numba checks no index; we check every one that
is not provably in range.
"""

import sys
import time

import numba
import numpy as np

import tensorweld as tw

KERNELS = {}
RANDOM = np.random.default_rng(0)


def each(start, stop, step):
    """`for i in range(start, stop): step(i)`."""
    tw.fori_loop(start, stop, lambda i, _: step(i), None)


def against(plain, *arguments):
    def register(function):
        KERNELS[function.__name__] = function, numba.njit(plain), arguments
        return function

    return register


def plain_product(a, b):
    c = np.zeros((a.shape[0], b.shape[1]))
    for i in range(a.shape[0]):
        for k in range(a.shape[1]):
            for j in range(b.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


@against(plain_product, *RANDOM.random((2, 200, 200)))
def triple_loop_product(a, b):
    c = np.zeros((a.shape[0], b.shape[1]))

    def add(i, k, j):
        c[i, j] += a[i, k] * b[k, j]

    each(0, len(a), lambda i: each(0, len(b), lambda k: each(0, b.shape[1], lambda j: add(i, k, j))))
    return c


def plain_dots(a, b):
    c = np.empty((a.shape[0], b.shape[1]))
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            total = 0.0
            for k in range(a.shape[1]):
                total += a[i, k] * b[k, j]
            c[i, j] = total
    return c


@against(plain_dots, *RANDOM.random((2, 200, 200)))
def product_by_dots(a, b):
    c = np.empty((a.shape[0], b.shape[1]))

    def dot(i, j):
        c[i, j] = tw.fori_loop(0, len(b), lambda k, total: total + a[i, k] * b[k, j], 0.0)

    each(0, len(a), lambda i: each(0, b.shape[1], lambda j: dot(i, j)))
    return c


def plain_gauss_seidel(u, sweeps):
    for _ in range(sweeps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i + 1, j] + u[i - 1, j] + u[i, j + 1] + u[i, j - 1])
    return u


@against(plain_gauss_seidel, RANDOM.random((128, 128)), np.int64(10))
def gauss_seidel(u, sweeps):
    def relax(i, j):
        u[i, j] = 0.25 * (u[i + 1, j] + u[i - 1, j] + u[i, j + 1] + u[i, j - 1])

    each(0, sweeps, lambda _: each(1, len(u) - 1, lambda i: each(1, u.shape[1] - 1, lambda j: relax(i, j))))
    return u


def plain_edit_distance(a, b):
    d = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    d[:, 0], d[0, :] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            d[i, j] = min(d[i - 1, j] + 1, d[i, j - 1] + 1, d[i - 1, j - 1] + (a[i - 1] != b[j - 1]))
    return d[-1, -1]


@against(plain_edit_distance, RANDOM.integers(0, 4, 400), RANDOM.integers(0, 4, 377))
def edit_distance(a, b):
    d = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    d[:, 0], d[0, :] = np.arange(len(a) + 1), np.arange(len(b) + 1)

    def cell(i, j):
        gap = np.minimum(d[i - 1, j] + 1, d[i, j - 1] + 1)
        d[i, j] = np.minimum(gap, d[i - 1, j - 1] + (a[i - 1] != b[j - 1]))

    each(1, len(a) + 1, lambda i: each(1, len(b) + 1, lambda j: cell(i, j)))
    return d[-1, -1]


def plain_histogram(bins):
    counts = np.zeros(64, np.int64)
    for k in bins:
        counts[k] += 1
    return counts


@against(plain_histogram, RANDOM.integers(0, 64, 500_000))
def histogram(bins):
    counts = np.zeros(64, np.int64)

    def count(i):
        counts[bins[i]] += 1

    each(0, len(bins), count)
    return counts


def plain_csr(data, columns, starts, x):
    y = np.zeros(len(starts) - 1)
    for i in range(len(y)):
        for k in range(starts[i], starts[i + 1]):
            y[i] += data[k] * x[columns[k]]
    return y


ROW_STARTS = np.concatenate([[0], np.cumsum(RANDOM.integers(5, 16, 5000))])
STORED = ROW_STARTS[-1]


@against(plain_csr, RANDOM.random(STORED), RANDOM.integers(0, 5000, STORED), ROW_STARTS, RANDOM.random(5000))
def csr_matvec(data, columns, starts, x):
    y = np.zeros(len(starts) - 1)

    def add(i, k):
        y[i] += data[k] * x[columns[k]]

    each(0, len(y), lambda i: each(starts[i], starts[i + 1], lambda k: add(i, k)))
    return y


def plain_substitution(lower, b):
    x = b.copy()
    for i in range(len(x)):
        for j in range(i):
            x[i] -= lower[i, j] * x[j]
        x[i] /= lower[i, i]
    return x


@against(plain_substitution, RANDOM.random((600, 600)) + 600 * np.eye(600), RANDOM.random(600))
def forward_substitution(lower, b):
    x = b.copy()

    def solve(i):
        x[i] = tw.fori_loop(0, i, lambda j, rest: rest - lower[i, j] * x[j], x[i]) / lower[i, i]

    each(0, len(x), solve)
    return x


def plain_ewma(x, alpha):
    y = x.copy()
    for i in range(1, len(x)):
        y[i] = alpha * x[i] + (1 - alpha) * y[i - 1]
    return y


@against(plain_ewma, RANDOM.random(100_000), np.float64(0.1))
def ewma(x, alpha):
    y = x.copy()

    def smooth(i):
        y[i] = alpha * x[i] + (1 - alpha) * y[i - 1]

    each(1, len(x), smooth)
    return y


def plain_mandelbrot(xs, ys):
    out = np.zeros((len(ys), len(xs)), np.int64)
    for j in range(len(ys)):
        for i in range(len(xs)):
            x, y, n = 0.0, 0.0, 0
            while n < 100 and x * x + y * y <= 4.0:
                x, y, n = x * x - y * y + xs[i], 2 * x * y + ys[j], n + 1
            out[j, i] = n
    return out


@against(plain_mandelbrot, np.linspace(-2, 1, 200), np.linspace(-1.2, 1.2, 150))
def mandelbrot(xs, ys):
    out = np.zeros((len(ys), len(xs)), np.int64)

    def is_inside(state):
        x, y, n = state
        return (n < 100) & (x * x + y * y <= 4.0)

    def escape(j, i):
        def step(state):
            x, y, n = state
            return x * x - y * y + xs[i], 2 * x * y + ys[j], n + 1

        out[j, i] = tw.while_loop(is_inside, step, (np.float64(0), np.float64(0), np.int64(0)))[2]

    each(0, len(ys), lambda j: each(0, len(xs), lambda i: escape(j, i)))
    return out


def seconds(function, arguments):
    copies = [x.copy() for x in arguments]
    start = time.thread_time()
    function(*copies)
    return time.thread_time() - start


def main(names):
    print(f"{'':22}{'ours, ms':>10}{'Numba, ms':>11}{'ratio':>7}{'compiling, ms':>15}")
    ratios = []
    for name in names or KERNELS:
        function, theirs, arguments = KERNELS[name]
        ours = tw.jit(function, threads=1)
        compiling = seconds(ours, arguments)
        np.testing.assert_allclose(*(f(*(x.copy() for x in arguments)) for f in (ours, theirs)), 1e-12)
        mine, other = np.min([[seconds(f, arguments) for f in (ours, theirs)] for _ in range(30)], axis=0)
        ratios.append(mine / other)
        print(f"{name:22}{mine * 1e3:10.3f}{other * 1e3:11.3f}{ratios[-1]:7.2f}{compiling * 1e3:15.0f}")
    print(f"{'geometric mean':43}{np.exp(np.log(ratios).mean()):7.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
