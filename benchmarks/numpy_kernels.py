"""Times typical NumPy functions as they are, under tw.jit, and under Numba where it accepts the source."""

import argparse
import copy
import importlib.util
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import tensorweld as tw


def heat(u, alpha):
    for _ in range(10):
        u[1:-1, 1:-1] += alpha * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return u


def jacobi(a, b):
    for _ in range(10):
        b[1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
        a[1:-1, 1:-1] = 0.2 * (b[1:-1, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1])
    return a


def pairwise_distances(x):
    return np.sqrt(((x[:, None, :] - x[None, :, :]) ** 2).sum(axis=2))


def monte_carlo(z, spot, strike, rate, sigma, years):
    prices = spot * np.exp((rate - sigma**2 / 2) * years + sigma * np.sqrt(years) * z)
    return np.exp(-rate * years) * np.maximum(prices - strike, 0.0).mean()


def k_means(points, centres):
    for _ in range(3):
        labels = np.argmin(((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2), axis=1)
        for j in range(len(centres)):
            members = labels == j
            centres[j] = points[members].sum(axis=0) / members.sum()
    return centres


def black_scholes(spot, strike, years, rate, sigma):
    def normal(d):
        k = 1 / (1 + 0.2316419 * np.abs(d))
        series = k * (
            0.31938153 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429)))
        )
        tail = 0.3989422804014327 * np.exp(-0.5 * d * d) * series
        return np.where(d > 0, 1 - tail, tail)

    d1 = (np.log(spot / strike) + (rate + 0.5 * sigma * sigma) * years) / (sigma * np.sqrt(years))
    d2 = d1 - sigma * np.sqrt(years)
    return spot * normal(d1) - strike * np.exp(-rate * years) * normal(d2)


def n_body(positions, velocities, masses, dt):
    offsets = positions[None, :, :] - positions[:, None, :]
    squares = (offsets**2).sum(axis=2) + 0.01
    weights = masses / (squares * np.sqrt(squares))
    velocities += dt * (offsets * weights[:, :, None]).sum(axis=1)
    positions += dt * velocities
    return positions


def mandelbrot(c):
    z = np.zeros_like(c)
    counts = np.zeros(c.shape, np.int64)
    for _ in range(20):
        inside = np.abs(z) <= 2
        z[inside] = z[inside] ** 2 + c[inside]
        counts[inside] += 1
    return counts


def softmax_regression(weights, x, targets, rate):
    scores = x @ weights
    e = np.exp(scores - scores.max(axis=1, keepdims=True))
    probabilities = e / e.sum(axis=1, keepdims=True)
    weights -= rate * x.T @ (probabilities - targets) / len(x)
    return -np.mean(np.log((probabilities * targets).sum(axis=1)))


def life(board):
    for _ in range(4):
        above, level, below = board[:-2], board[1:-1], board[2:]
        count = above[:, :-2] + above[:, 1:-1] + above[:, 2:] + level[:, :-2] + level[:, 2:]
        count += below[:, :-2] + below[:, 1:-1] + below[:, 2:]
        board[1:-1, 1:-1] = (count == 3) | ((board[1:-1, 1:-1] == 1) & (count == 2))
    return board


def cases() -> dict[Callable[..., Any], tuple[Any, ...]]:
    rng = np.random.default_rng(0)
    points = rng.random((50_000, 3))
    plane = np.linspace(-2, 1, 600) + 1j * np.linspace(-1.2, 1.2, 500)[:, None]
    targets = np.eye(10)[rng.integers(10, size=20_000)]
    return {
        heat: (rng.random((1000, 1000)), 0.1),
        jacobi: (rng.random((700, 700)), rng.random((700, 700))),
        pairwise_distances: (rng.random((1500, 3)),),
        monte_carlo: (rng.standard_normal(4_000_000), 100.0, 105.0, 0.03, 0.2, 1.0),
        k_means: (points, points[:8].copy()),
        black_scholes: (*rng.uniform(10, 50, (2, 1_000_000)), rng.uniform(0.5, 2, 1_000_000), 0.03, 0.2),
        n_body: (*rng.standard_normal((2, 1000, 3)), rng.random(1000), 0.001),
        mandelbrot: (plane,),
        softmax_regression: (np.zeros((32, 10)), rng.standard_normal((20_000, 32)), targets, 0.1),
        life: (rng.integers(2, size=(1000, 1000), dtype=np.int32),),
    }


def best_time(function: Callable[..., Any], arguments: tuple[Any, ...], seconds: float) -> float:
    arguments, times = copy.deepcopy(arguments), []
    time.sleep(0.2)  # Until the threads of the last contestant have stopped spinning.
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return min(times)


def with_numba(
    kernel: Callable[..., Any], arguments: tuple[Any, ...], wanted: Any
) -> Callable[..., Any] | None:
    """None unless Numba is installed, accepts the source, and gives NumPy's answer."""
    if not importlib.util.find_spec("numba"):
        return None
    import numba

    compiled = numba.njit(parallel=True)(kernel)
    try:
        with warnings.catch_warnings(action="ignore"):
            got = compiled(*copy.deepcopy(arguments))
    except (numba.errors.NumbaError, AssertionError) as error:
        print(f"  Numba refuses {kernel.__name__}: {type(error).__name__}")
        return None
    if not np.allclose(got, wanted, 1e-9, 1e-9):
        print(f"  Numba's answer to {kernel.__name__} differs from NumPy's")
        return None
    return compiled


def main() -> None:
    kernels = cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[kernel.__name__ for kernel in kernels])
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing")
    parser.add_argument("--no-numba", action="store_true")
    options = parser.parse_args()
    ratios: dict[str, list[float]] = {"NumPy": [], "Numba": []}
    print(f"{'ms a call':20}{'tw.jit':>9}{'NumPy':>9}{'ratio':>7}{'Numba':>9}{'ratio':>7}")
    for kernel, arguments in kernels.items():
        if options.only and kernel.__name__ not in options.only:
            continue
        jitted, wanted = tw.jit(kernel), kernel(*copy.deepcopy(arguments))
        np.testing.assert_allclose(jitted(*copy.deepcopy(arguments)), wanted, 1e-9, 1e-9, strict=True)
        ours = best_time(jitted, arguments, options.seconds)
        row = f"{kernel.__name__:20}{ours * 1e3:9.2f}"
        rivals = {
            "NumPy": kernel,
            "Numba": None if options.no_numba else with_numba(kernel, arguments, wanted),
        }
        for name, rival in rivals.items():
            if rival:
                theirs = best_time(rival, arguments, options.seconds)
                ratios[name].append(theirs / ours)
                row += f"{theirs * 1e3:9.2f}{theirs / ours:7.1f}"
        print(row, flush=True)
    for name, each in ratios.items():
        if each:
            print(
                f"{statistics.geometric_mean(each):.2f} times {name}'s speed (geometric mean of {len(each)})"
            )


if __name__ == "__main__":
    main()
