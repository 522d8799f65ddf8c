"""Times each of the scoreboard's programs with its batch or sequence dimension symbolic, against static code.

    python benchmarks/symbolic_sizes.py [--only NAME,...] [--models] [--mean 0.9 --floor 0.75]

The symbolic code is got as a user gets it: the program is called at another size, and then at its own. Both
are timed at that size, in alternating rounds in one process. The figure is the median call of the best round.
`--models` times the models of onnx_models.py instead, and downloads them at its first run.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter
from typing import NamedTuple

import numpy as np
from onnx_models import MODELS
from scoreboard import WARM_UP, agrees

import tensorweld as tw

ROUND_SECONDS = 0.1
# The arguments whose first dimension changes from call to call. The pendulum has none.
OPEN_ARGUMENTS = {
    "bias_gelu": (0, 2),
    "softmax": (0,),
    "residual_layer_norm": (0, 1),
    "standardize_columns": (0,),
    "harris_corners": (0,),
    "n_body_forces": (0, 1),
    "black_scholes": (0, 1, 2),
    "mlp_one_sample": (1,),
    "kalman_filter": (2,),
    "lstm": (2,),
    "spiking_ensembles": (1,),
    "conjugate_gradient": (0,),
    "matmul": (0,),
    "causal_attention": (0, 1, 2),
    "transformer_block": (0,),
    "residual_conv_block": (0,),
    "mobile_conv_block": (0,),
    "mlp_training_step": (1, 2),
    "graph_message_passing": (1, 2, 3),
    "nucleus_mass": (0,),
    "dropout": (1,),
}
LEAST_SIZES = {"harris_corners": 5}  # JAX must be told where a smaller size would change the program.


class Case(NamedTuple):
    static: tw.Program
    symbolic: tw.Program
    arrays: list[np.ndarray]
    is_open: list[bool]  # For each array.
    axis: int
    is_right: Callable[[np.ndarray, np.ndarray], bool] = agrees

    def at_size(self, size: int) -> list[np.ndarray]:
        pairs = zip(self.arrays, self.is_open, strict=True)
        return [np.take(x, range(size), self.axis, mode="wrap") if is_open else x for x, is_open in pairs]

    @property
    def size(self) -> int:
        return self.arrays[self.is_open.index(True)].shape[self.axis]


def workload_case(name: str) -> Case:
    import jax
    from workloads import WORKLOADS

    jax.config.update("jax_enable_x64", True)
    function, arguments = WORKLOADS[name][1]()
    (size,) = jax.export.symbolic_shape("n", constraints=[f"n >= {LEAST_SIZES.get(name, 1)}"])
    specs = [
        jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype) if at in OPEN_ARGUMENTS[name] else x
        for at, x in enumerate(arguments)
    ]
    jitted = jax.jit(function, keep_unused=True)
    texts = jitted.lower(*arguments).as_text(), jax.export.export(jitted)(*specs).mlir_module()
    is_open = [isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(specs)]
    return Case(*map(tw.parse, texts), jax.tree.leaves(arguments), is_open, 0)


def model_case(folder: Path, name: str) -> Case:
    """The first call of a model is compiled for its exact shapes, so one file serves for both."""
    (source, feed), path = MODELS[name], folder / f"{name}_open" / "model.onnx"
    axis = 1 if next(iter(feed.values())).ndim == 2 else 0  # The sequence, or else the batch.
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        source(path, feed, axis)
    program = tw.load(path)
    tolerance = 0.15 if name.endswith("int8") else 1e-4  # As in onnx_models.py.

    def is_right(got: np.ndarray, want: np.ndarray) -> bool:
        return got.shape == want.shape and np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)

    return Case(program, program, list(feed.values()), [True] * len(feed), axis, is_right)


def timed(call: Callable[[], Sequence[np.ndarray]]) -> tuple[Sequence[np.ndarray], float]:
    start = perf_counter()
    return call(), perf_counter() - start


def one_round(call: Callable[[], Sequence[np.ndarray]]) -> float:
    times, deadline = [], perf_counter() + ROUND_SECONDS
    while len(times) < 5 or perf_counter() < deadline:
        times.append(timed(call)[1])
    return median(times)


def why_specialised(executable: tw.Executable, case: Case) -> str:
    """Nothing if the code that served the case's own size also serves a size that it has not seen."""
    made = executable.compilations
    notes = [x for x in str(executable.explain(*case.arrays)).splitlines() if x.startswith("sizes:")]
    executable(*case.at_size(case.size + 2))
    if made == executable.compilations == 2:
        return ""
    return "; ".join([f"{executable.compilations} compilations", *notes])


def compare(name: str, case: Case, rounds: int, threads: int | None) -> float | None:
    """The speed of the symbolic code over that of the static. None if it is wrong, or is not symbolic."""
    start = perf_counter()
    static = partial(tw.compile(case.static, threads=threads), *case.arrays)
    expected, static_first = static(), perf_counter() - start
    executable = tw.compile(case.symbolic, threads=threads)
    executable(*case.at_size(case.size - 1 or 2))
    results, symbolic_first = timed(symbolic := partial(executable, *case.arrays))
    times = [one_round(call) for _ in range(rounds) for call in (static, symbolic)]
    fixed, flexible = min(times[0::2]), min(times[1::2])
    is_right = all(case.is_right(*pair) for pair in zip(results, expected, strict=True))
    fault = why_specialised(executable, case) if is_right else "the results differ"
    print(
        f"{name:24}{fixed * 1e3:11.4f}{flexible * 1e3:11.4f}{fixed / flexible:8.2f}"
        f"{static_first:11.2f}{symbolic_first:11.2f}  {fault}".rstrip(),
        flush=True,
    )
    return None if fault else fixed / flexible


def ratios(options: argparse.Namespace) -> Iterator[float | None]:
    known, make = (
        (MODELS, partial(model_case, options.folder)) if options.models else (OPEN_ARGUMENTS, workload_case)
    )
    names = options.only.split(",") if options.only else list(known)
    if unknown := set(names) - set(known):
        sys.exit(f"there is no program called {', '.join(unknown)}")
    tw.compile(tw.parse(WARM_UP))
    print(f"{'':24}{'ms a call':>22}{'':8}{'s to a first result':>22}")
    print(f"{'':24}{'static':>11}{'symbolic':>11}{'speed':>8}{'static':>11}{'symbolic':>11}")
    for name in names:
        try:
            yield compare(name, make(name), options.rounds, options.threads)
        except tw.TensorweldError as error:
            print(f"{name:24}fails: {error}")
            yield None


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="")
    parser.add_argument("--models", action="store_true")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/tensorweld-models")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--mean", type=float, default=0, help="fail below this geometric mean of the speeds")
    parser.add_argument("--floor", type=float, default=0, help="fail if any speed is below this")
    options = parser.parse_args()
    found = list(ratios(options))
    speeds = [x for x in found if x is not None]
    mean, worst = geometric_mean(speeds) if speeds else 0, min(speeds, default=0)
    print(f"{len(speeds)}/{len(found)} right and symbolic; speed {mean:.2f} of static; worst {worst:.2f}")
    return int(len(speeds) < len(found) or mean < options.mean or worst < options.floor)


if __name__ == "__main__":
    sys.exit(main())
