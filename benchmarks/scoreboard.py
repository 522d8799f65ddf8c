"""Times tensorweld and XLA side by side on the same StableHLO programs. Needs jax.

Each engine runs in a process of its own, in alternating rounds, on all cores. A call is timed until its
results are ready. XLA gets its inputs in its own array type beforehand, and a tuned allocator. The
figure is the median call of the best round. Results are checked against XLA's: a wrong one scores nothing.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter
from typing import NamedTuple

import numpy as np
from engines import ENGINES

# Without this, page faults on freshly mapped memory make XLA several times slower in some processes.
PEER_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
WARM_UP = """func.func @main(%a: tensor<3xf32>) -> tensor<3xf32> {
  %0 = stablehlo.add %a, %a : tensor<3xf32>
  return %0 : tensor<3xf32>
}"""
ROUND_SECONDS = 0.5
TIMEOUT_SECONDS = 120


class Figures(NamedTuple):
    run: float  # Seconds a call.
    first: float  # Seconds from the text to the first results.
    scratch: int


class Score(NamedTuple):
    """Against the best of the other engines."""

    family: str
    speedup: float
    first_ratio: float


def halved(array: np.ndarray) -> np.ndarray:
    return array / 2 if array.dtype.kind == "f" else array


def write_cases(source: Path, root: Path, only: Sequence[str], odd: bool) -> dict[str, str]:
    """Writes each workload's program, inputs and expected results. Gives the family of each."""
    import jax

    jax.config.update("jax_enable_x64", True)
    workloads = runpy.run_path(str(source))["WORKLOADS"]
    if unknown := set(only) - {*workloads, *(family for family, _ in workloads.values())}:
        sys.exit(f"there is no workload or family called {', '.join(unknown)}")
    families = {}
    for name, (family, make) in workloads.items():
        if only and name not in only and family not in only:
            continue
        function, arguments = make(lambda size: size | 1) if odd else make()
        compiled, case = jax.jit(function, keep_unused=True), root / name
        case.mkdir(parents=True, exist_ok=True)
        (case / "program.mlir").write_text(compiled.lower(*arguments).as_text())
        np.savez(case / "inputs.npz", *jax.tree.leaves(arguments))
        for file, given in ("expected", arguments), ("expected_halved", jax.tree.map(halved, arguments)):
            np.savez(case / file, *jax.tree.leaves(compiled(*given)))
        families[name] = family
    return families


def agrees(actual: np.ndarray, expected: np.ndarray) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind in "biu":
        return np.array_equal(actual, expected)
    tolerance = 1e-7 if expected.real.dtype == np.float64 else 2e-4
    return np.allclose(actual, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max())


def measure(engine: str, case: Path) -> Figures:
    build = ENGINES[engine]()
    build(WARM_UP)(np.ones(3, np.float32))
    text, inputs = (case / "program.mlir").read_text(), list(np.load(case / "inputs.npz").values())
    start = perf_counter()
    compiled = build(text)
    results = compiled(*inputs)
    first = perf_counter() - start
    placed, times = [compiled.place(array) for array in inputs], []
    deadline = perf_counter() + ROUND_SECONDS
    while len(times) < 5 or perf_counter() < deadline:
        start = perf_counter()
        compiled.call(*placed)
        times.append(perf_counter() - start)
    # New values at the old addresses expose stale state; checking the first results last, reused memory.
    for array in inputs:
        array[...] = halved(array)
    for actual, file in (compiled(*inputs), "expected_halved.npz"), (results, "expected.npz"):
        if not all(agrees(*pair) for pair in zip(actual, np.load(case / file).values(), strict=True)):
            sys.exit(f"results differ from {file}")
    return Figures(median(times), first, compiled.scratch_bytes)


def measure_apart(engine: str, case: Path) -> Figures | None:
    command = [sys.executable, __file__, "--measure", engine, str(case)]
    environment = os.environ | ({} if engine.startswith("tensorweld") else PEER_ALLOCATOR)
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, env=environment
        )
    except subprocess.TimeoutExpired:
        done = subprocess.CompletedProcess(command, 1, "", f"no result in {TIMEOUT_SECONDS} s")
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
        print(f"  {engine} fails {case.name}: {reason}"[:200])
        return None
    return Figures(*json.loads(done.stdout.splitlines()[-1]))


def best_of(rounds: int, engines: Sequence[str], case: Path) -> dict[str, Figures]:
    """An engine that fails any round is left out."""
    seen: dict[str, list[Figures]] = {engine: [] for engine in engines}
    for _ in range(rounds):
        for engine in list(seen):
            if figures := measure_apart(engine, case):
                seen[engine].append(figures)
            else:
                del seen[engine]
    return {engine: Figures(*map(min, zip(*figures, strict=True))) for engine, figures in seen.items()}


def cell(figures: Figures | None) -> str:
    text = (
        f"{figures.run * 1e3:.4f} {figures.first:7.2f} {figures.scratch // 1024:>8}" if figures else "failed"
    )
    return f"{text:>42}"


def compete(engines: Sequence[str], families: dict[str, str], root: Path, rounds: int) -> dict[str, Score]:
    (ours, *peers), scores = engines, {}
    print(f"{'':24}" + "".join(f"{engine + ': run ms, first s, scratch KiB':>42}" for engine in engines))
    for name, family in families.items():
        best = best_of(rounds, engines, root / name)
        line = f"{name:24}" + "".join(cell(best.get(engine)) for engine in engines)
        if ours in best and (rivals := [best[peer] for peer in peers if peer in best]):
            run, first, _ = map(min, zip(*rivals, strict=True))
            scores[name] = Score(family, run / best[ours].run, best[ours].first / first)
            line += f" {scores[name].speedup:6.2f}x"
        print(line, flush=True)
    return scores


def summarise(scores: dict[str, Score], cases: int) -> tuple[float, float]:
    """Prints the totals, and gives the mean and the least speed-up."""
    mean = geometric_mean(score.speedup for score in scores.values())
    worst = min(scores, key=lambda name: scores[name].speedup)
    print(f"{len(scores)} of {cases} right; speed-up {mean:.2f}x; worst {worst} {scores[worst].speedup:.2f}x")
    for family in dict.fromkeys(score.family for score in scores.values()):
        print(f"  {family} {geometric_mean(s.speedup for s in scores.values() if s.family == family):.2f}x")
    print(f"time to first result: {geometric_mean(s.first_ratio for s in scores.values()):.2f} of the peer's")
    return mean, scores[worst].speedup


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--engines",
        default="tensorweld,xla,xla-loops",
        help="the first is compared with the best of the rest",
    )
    add("--only", default="", metavar="NAME_OR_FAMILY,...")
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--workloads", type=Path, default=Path(__file__).with_name("workloads.py"), metavar="FILE.py")
    choose("--odd", action="store_true", help="add 1 to the even sizes of the usual workloads")
    add("--rounds", type=int, default=3)
    add("--keep", type=Path, metavar="FOLDER", help="write the programs and their data here")
    add("--mean", type=float, default=0, help="fail below this geometric mean speed-up")
    add("--floor", type=float, default=0, help="fail if any speed-up is below this")
    add("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not set(options.engines.split(",")) <= set(ENGINES):
        parser.error(f"the engines are {', '.join(ENGINES)}")
    if options.rounds < 1:
        parser.error("there must be at least one round")
    return options


def main() -> int:
    options = read_options()
    if options.measure:
        print(json.dumps(measure(options.measure[0], Path(options.measure[1]))))
        return 0
    with tempfile.TemporaryDirectory() as temporary:
        root = options.keep or Path(temporary)
        only = [word for word in options.only.split(",") if word]
        families = write_cases(options.workloads, root, only, options.odd)
        scores = compete(options.engines.split(","), families, root, options.rounds)
    if not scores:
        sys.exit("there is nothing to compare")
    mean, least = summarise(scores, len(families))
    return int(len(scores) < len(families) or mean < options.mean or least < options.floor)


if __name__ == "__main__":
    sys.exit(main())
