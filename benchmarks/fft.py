"""Times Fourier transforms in one to three dimensions beside scipy.fft and XLA. All may use every core.

python benchmarks/fft.py [--serial] [WORD]    # WORD picks the cases whose names have it.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median
from time import perf_counter, sleep
from typing import Any

import engines
import jax
import numpy as np
import scipy.fft

# The transform, the signal's type and shape, and how many of its last axes are transformed.
CASES = [
    ("fftn", "complex64", (1024,), 1),
    ("fftn", "complex128", (1 << 20,), 1),
    ("rfftn", "float64", (441_000,), 1),
    ("irfftn", "float32", (1_000_000,), 1),
    ("fftn", "complex64", (100_003,), 1),
    ("rfftn", "float32", (3**11,), 1),
    ("fftn", "complex64", (4096, 64), 1),
    ("rfftn", "float32", (257, 2048), 1),
    ("fftn", "complex64", (201, 1575), 1),
    ("ifftn", "complex128", (300, 11 * 13 * 7), 1),
    ("fftn", "complex64", (500, 509), 1),
    ("rfftn", "float64", (1000, 97), 1),
    ("rfftn", "float32", (300, 360), 2),
    ("irfftn", "float64", (256, 256), 2),
    ("fftn", "complex64", (1024, 1024), 2),
    ("fftn", "complex128", (251, 331), 2),
    ("rfftn", "float32", (128, 128, 128), 3),
    ("ifftn", "complex128", (60, 70, 90), 3),
    ("fftn", "complex64", (31, 37, 41), 3),
]


def median_seconds(call: Callable[[], Any]) -> float:
    sleep(0.02)  # The threads of the engine before may still be spinning.
    times, deadline = [], perf_counter() + 0.08
    while len(times) < 5 or perf_counter() < deadline:
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return median(times)


def signal(name: str, dtype: str, shape: tuple[int, ...], axes: range) -> np.ndarray:
    real, imag = np.random.default_rng(0).normal(size=(2, *shape))
    x = (real + 1j * imag if "complex" in dtype else real).astype(dtype)
    return scipy.fft.rfftn(x, axes=axes) if name == "irfftn" else x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("word", nargs="?", default="")
    parser.add_argument("--serial", action="store_true", help="one thread for tensorweld and SciPy")
    options = parser.parse_args()
    ours = "tensorweld-serial" if options.serial else "tensorweld"
    builds = [engines.ENGINES[name]() for name in (ours, "xla")]
    for build in builds:
        build(jax.jit(jax.numpy.negative).lower(np.ones(3)).as_text())(np.ones(3))
    print(f"{'':42}{'ms a call':^27}{'first call, ms':^18}")
    print(f"{'':42}{'ours':>9}{'XLA':>9}{'SciPy':>9}{'ours':>9}{'XLA':>9}")
    ratios = []
    for name, dtype, shape, count in CASES:
        if options.word not in (title := f"{name} {dtype} {'x'.join(map(str, shape))} in {count}-D"):
            continue
        axes = range(-count, 0)
        x = signal(name, dtype, shape, axes)
        text = jax.jit(partial(getattr(jax.numpy.fft, name), axes=axes)).lower(x).as_text()
        scipys = partial(getattr(scipy.fft, name), x, axes=axes, workers=1 if options.serial else -1)
        expected, runs, firsts = scipys(), [], []
        tolerance = 10 * np.finfo(dtype).eps * math.sqrt(np.sum(np.abs(expected) ** 2))
        for build in builds:
            start = perf_counter()
            (actual,) = (compiled := build(text))(x)
            firsts.append(perf_counter() - start)
            assert math.sqrt(np.sum(np.abs(actual - expected) ** 2)) <= tolerance, title
            runs.append(median_seconds(partial(compiled.call, compiled.place(x))))
        runs.append(median_seconds(scipys))
        ratios.append((runs[1] / runs[0], runs[2] / runs[0]))
        cells = [f"{1e3 * run:9.3f}" for run in runs] + [f"{1e3 * first:9.0f}" for first in firsts]
        print(f"{title:42}{''.join(cells)}", flush=True)
    for peer, each in zip(("XLA", "SciPy"), zip(*ratios, strict=True), strict=True):
        print(f"{geometric_mean(each):.2f} times as fast as {peer}, and {min(each):.2f} at worst")


if __name__ == "__main__":
    main()
