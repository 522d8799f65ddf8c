"""Times the functions of `loop_programs.py` as they are, under tw.jit, and under Numba.

    python benchmarks/loop_kernels.py [--threads 1] [NAME ...]

Numba is timed with and without `parallel=True`, and the faster counts. It checks no index, whereas we check
every one that is not provably in range.
"""

import argparse
import copy
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from loop_programs import CASES

import tensorweld as tw


def outcome(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[list[Any], float]:
    """The results and the arguments after a call on copies, and its seconds."""
    arguments = copy.deepcopy(arguments)
    start = time.perf_counter()
    result = function(*arguments)
    seconds = time.perf_counter() - start
    return [
        *(result if isinstance(result, tuple) else () if result is None else [result]),
        *arguments,
    ], seconds


def measured(
    function: Callable[..., Any], arguments: tuple[Any, ...], wanted: list[Any]
) -> tuple[float, float]:
    """The seconds of the first call, and of the fastest."""
    time.sleep(0.2)  # Until the threads of the last contestant have stopped spinning.
    got, first = outcome(function, arguments)
    for pair in zip(got, wanted, strict=True):
        np.testing.assert_allclose(*pair, 1e-7, 1e-9)
    times: list[float] = []
    while len(times) < 3 or (sum(times) < 0.3 and len(times) < 300):
        times.append(outcome(function, arguments)[1])
    return first, min(times)


def with_numba(
    function: Callable[..., Any], arguments: tuple[Any, ...], wanted: list[Any], may_share: bool
) -> tuple[float, float] | None:
    """None unless Numba accepts the source and gives NumPy's answer."""
    found = []
    for parallel in {False, may_share}:
        try:
            with warnings.catch_warnings(action="ignore"):
                found.append(measured(numba.njit(function, parallel=parallel), arguments, wanted))
        except (numba.errors.NumbaError, AssertionError):
            continue
    return min(found, key=lambda x: x[1], default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    ratios: dict[str, list[float]] = {"NumPy": [], "Numba": []}
    print(f"{'':22}{'ms':>8}{'first, s':>10}{'x NumPy':>9}{'x Numba':>9}{'its first, s':>14}")
    for name in options.names or CASES:
        function, arguments = CASES[name].function, CASES[name].arguments(CASES[name].size)
        wanted = outcome(function, arguments)[0]
        first, ours = measured(tw.jit(function, threads=options.threads), arguments, wanted)
        ratios["NumPy"].append(measured(function, arguments, wanted)[1] / ours)
        row = f"{name:22}{ours * 1e3:8.3f}{first:10.2f}{ratios['NumPy'][-1]:9.1f}"
        if theirs := with_numba(function, arguments, wanted, options.threads != 1):
            ratios["Numba"].append(theirs[1] / ours)
            row += f"{ratios['Numba'][-1]:9.2f}{theirs[0]:14.2f}"
        print(row, flush=True)
    for name, each in ratios.items():
        if each:
            print(
                f"{statistics.geometric_mean(each):.2f} times {name}'s speed (geometric mean of {len(each)})"
            )


if __name__ == "__main__":
    main()
