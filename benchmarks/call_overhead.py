"""Times one call of a tiny program, beside a NumPy function and `jax.jit` if JAX is installed.

With TENSORWELD_JAX=1, the rows for `jax.jit` time the switch.
"""

import argparse
import functools
import importlib.util
import os
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import tensorweld as tw
import tensorweld.jax

DOUBLE = """func.func @main(%x: tensor<3xf32> loc("x")) -> tensor<3xf32> {
  %0 = stablehlo.add %x, %x : tensor<3xf32>
  return %0 : tensor<3xf32>
}"""


def call_and_wait(function: Callable[[Any], Any], argument: object) -> None:
    result = function(argument)
    (result[-1] if isinstance(result, list) else result).block_until_ready()


def candidates() -> dict[str, Callable[[], object]]:
    x = np.ones(3, np.float32)
    fixed, open_ended = (tw.compile(tw.parse(text)) for text in (DOUBLE, DOUBLE.replace("<3x", "<?x")))
    doubled, scaled = tw.jit(lambda x: x + x), tw.jit(lambda x, factor: x * factor)
    any_length = tw.jit(lambda x: x + x)
    for length in 1, 2:
        any_length(np.ones(length, np.float32))
    calls = {
        "executable(x)": lambda: fixed(x),
        "executable(x=x)": lambda: fixed(x=x),
        "executable(x), open dimension": lambda: open_ended(x),
        "tw.jit": lambda: doubled(x),
        "tw.jit, with a length that changes": lambda: any_length(x),
        "tw.jit, with a float": lambda: scaled(x, 0.5),
        "np.add(x, x)": lambda: np.add(x, x),
    }
    if importlib.util.find_spec("jax"):
        os.environ["JAX_PLATFORMS"] = "cpu"
        import jax

        jax.config.update("jax_cpu_enable_async_dispatch", False)  # The faster mode for call-and-wait.
        placed = jax.device_put(x)
        for name, jit in ("jax.jit", jax.jit), ("tensorweld.jax.jit", tensorweld.jax.jit):
            for what, given in ("a JAX array", placed), ("100 leaves", [placed + n for n in range(100)]):
                jitted = jit(lambda tree: jax.tree.map(lambda x: x + 1, tree))
                calls[f"{name}, on {what}"] = functools.partial(call_and_wait, jitted, given)
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--calls", type=int, default=5000, help="in each round")
    options = parser.parse_args()
    for name, call in candidates().items():
        call()
        best = min(timeit.repeat(call, repeat=options.rounds, number=options.calls))
        print(f"{name:36}{best / options.calls * 1e6:6.2f} us")


if __name__ == "__main__":
    main()
