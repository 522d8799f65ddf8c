"""Times dense layers whose weights are mostly zeros, against the same layers with `exact=True`.

That setting keeps a float product dense. Where the cost model does so too, the gain is 1.
"""

import argparse
import itertools
import sys
from time import perf_counter

import numpy as np

import tensorweld as tw
from tensorweld.runtime.os.machine import default_threads

ROUNDS, CALLS = 40, 5


def layer(rows: int, size: int, sparsity: float, block: int) -> tw.Program:
    random = np.random.default_rng(0)
    kept = np.repeat(random.random((size, -(-size // block))) >= sparsity, block, axis=1)[:, :size]
    weights = np.where(kept, random.standard_normal((size, size), np.float32), 0)
    x, w = f"tensor<{rows}x{size}xf32>", f"tensor<{size}x{size}xf32>"
    return tw.parse(f"""func.func @main(%x: {x}) -> {x} {{
      %w = stablehlo.constant dense<"0x{weights.tobytes().hex()}"> : {w}
      %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : ({x}, {w}) -> {x}
      return %y : {x}
    }}""")


def least_seconds(executables: list[tw.Executable], x: np.ndarray) -> list[float]:
    """They take turns, so that both see the same clock speed and the same neighbours."""
    least = [np.inf] * len(executables)
    for _, (number, executable), _ in itertools.product(range(ROUNDS), enumerate(executables), range(CALLS)):
        start = perf_counter()
        executable(x)
        least[number] = min(least[number], perf_counter() - start)
    return least


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--sparsities", type=float, nargs="+", default=[0.7, 0.9, 0.99])
    parser.add_argument("--blocks", type=int, nargs="+", default=[1, 4, 16], help="outputs in a block")
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    print(f"{options.size}x{options.size} float32 weights, {options.threads} threads; least microseconds")
    print(f"{'batch':>6}{'zeros':>7}{'block':>7}{'dense':>10}{'default':>10}{'gain':>7}")
    for rows, sparsity, block in itertools.product(options.batches, options.sparsities, options.blocks):
        program = layer(rows, options.size, sparsity, block)
        both = [tw.compile(program, threads=options.threads, exact=exact) for exact in (True, False)]
        x = np.random.default_rng(1).standard_normal((rows, options.size), np.float32)
        if not np.allclose(both[0](x)[0], both[1](x)[0], atol=1e-5 * options.size**0.5):
            sys.exit(f"the results differ at batch {rows}, with {sparsity:.0%} zeros in blocks of {block}")
        dense, sparse = (seconds * 1e6 for seconds in least_seconds(both, x))
        print(f"{rows:6}{sparsity:7.0%}{block:7}{dense:10.1f}{sparse:10.1f}{dense / sparse:7.2f}")


if __name__ == "__main__":
    main()
