"""Prints the worst error of each math function, in ULPs, on every target that this machine can run."""

import argparse
import sys
from pathlib import Path

import numpy as np

from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # The tests sweep the same ranges, sparsely.
from kernels.lanewise import RUNNABLE, function_loop
from kernels.math_sweeps import TRUTH, sweep, true_values, ulp_errors

DTYPES = DType.F32, DType.F64
GROUP = 50_000


def worst_errors(fn: Fn, dtype: DType, rounds: int) -> list[float]:
    loops = [function_loop(fn, dtype, target) for target in RUNNABLE.values()]
    errors = []
    for seed in range(rounds):
        arguments = sweep(fn, dtype, GROUP, seed)
        truth = true_values(fn, arguments)
        errors.append([ulp_errors(loop(*arguments)[0], truth).max() for loop in loops])
    return list(np.max(errors, axis=0))


def main() -> None:
    functions = {fn.name.lower(): fn for fn in TRUTH}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="each tries about half a million arguments")
    parser.add_argument("--only", nargs="+", choices=functions, default=functions, metavar="FUNCTION")
    options = parser.parse_args()
    print(" " * 10 + "".join(f"{f'{dtype} {name}':>12}" for dtype in DTYPES for name in RUNNABLE))
    for name in options.only:
        errors = [error for dtype in DTYPES for error in worst_errors(functions[name], dtype, options.rounds)]
        print(f"{name:10}" + "".join(f"{error:12.2f}" for error in errors), flush=True)


if __name__ == "__main__":
    main()
