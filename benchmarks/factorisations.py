"""Times `np.linalg` under `tw.jit` beside NumPy's own LAPACK.

    python benchmarks/factorisations.py [--rows 32,200,800] [--batch 1] [--dtype float64]

Each engine runs twice in a process of its own, so that neither's idle threads slow the other. The figure is
the median call of the better run. Every result is checked by what it multiplies back to.
"""

import argparse
import json
import os
import subprocess
import sys
from statistics import geometric_mean, median
from time import perf_counter

import numpy as np

os.environ["TENSORWELD_CACHE"] = "off"
ENGINES = "tensorweld", "numpy"


def adjoint(a: np.ndarray) -> np.ndarray:
    return a.conj().swapaxes(-1, -2)


# A function, and the matrix that its results must give.
JOBS = {
    "cholesky": (lambda a: [np.linalg.cholesky(a)], lambda a, low: low @ adjoint(low)),
    "solve": (lambda a: [np.linalg.solve(a, a[..., :1] + 1)], lambda a, x: a + a @ x - (a[..., :1] + 1)),
    "inv": (lambda a: [np.linalg.inv(a)], lambda a, inverse: a @ inverse @ a),
    "qr": (lambda a: list(np.linalg.qr(a)), lambda a, q, r: q @ adjoint(q) @ q @ np.triu(r)),
    "eigh": (lambda a: list(np.linalg.eigh(a)), lambda a, w, v: v * w[..., None, :] @ np.linalg.inv(v)),
    "svd": (lambda a: list(np.linalg.svd(a)), lambda a, u, s, vh: u @ adjoint(u) @ u * s[..., None, :] @ vh),
}


def measure(engine: str, rows: int, batch: int, dtype: np.dtype) -> dict[str, float]:
    real, imaginary = np.random.default_rng(0).normal(size=(2, batch, rows, rows))
    a = real + 1j * imaginary if dtype.kind == "c" else real
    a, seconds, results = (a @ adjoint(a) / rows + np.eye(rows)).astype(dtype), {}, {}
    for name, (function, _) in JOBS.items():
        if engine == "tensorweld":
            import tensorweld as tw

            function = tw.jit(function)
        results[name], times, deadline = function(a), [], perf_counter() + 0.3
        while len(times) < 3 or perf_counter() < deadline:
            start = perf_counter()
            function(a)
            times.append(perf_counter() - start)
        seconds[name] = median(times)
    for name, (_, rebuild) in JOBS.items():  # Only now, since this wakes the threads of NumPy's BLAS.
        if not abs(rebuild(a, *results[name]) - a).max() < 30 * rows * np.finfo(dtype).eps:
            sys.exit(f"{engine} is wrong for {name} of {rows} rows")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", default="32,200,800")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--dtype", type=np.dtype, default="float64")
    parser.add_argument("--measure", choices=ENGINES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure, int(options.rows), options.batch, options.dtype)))
        return
    ratios = []
    for rows in options.rows.split(","):
        command = [sys.executable, *sys.argv, "--rows", rows, "--measure"]
        runs = [json.loads(subprocess.check_output([*command, engine])) for engine in ENGINES * 2]
        for name in JOBS:
            ours, theirs = (min(run[name] for run in runs[first::2]) for first in (0, 1))
            ratios.append(theirs / ours)
            print(f"{name:9}{rows:>5} {ours * 1e3:10.4f} ms against {theirs * 1e3:10.4f} {ratios[-1]:6.2f}x")
    print(f"speed-up {geometric_mean(ratios):.2f}x; worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
