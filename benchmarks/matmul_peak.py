"""Measures this machine's float32 FMA peak on all cores, and the share of it that large matmuls reach.

The peak is a generated loop of independent FMAs that never leaves the registers, run on the same thread
pool. It alternates with the matmuls, so that both see the same clock speed and the same neighbours.
"""

import argparse
import sys
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np

import tensorweld as tw
from tensorweld.explain.roofline import fma_loop
from tensorweld.runtime.os.machine import default_threads
from tensorweld.target import host_target

TASKS_PER_THREAD = 64  # A call then takes about as long as a matmul, and is as likely to be pre-empted.
ROUND_SECONDS = 0.1


class Job(NamedTuple):
    call: Callable[[], object]
    flops: int


def matmul_job(size: int, threads: int) -> Job:
    type = f"tensor<{size}x{size}xf32>"
    text = f"""func.func @main(%a: {type}, %b: {type}) -> {type} {{
      %0 = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : ({type}, {type}) -> {type}
      return %0 : {type}
    }}"""
    executable = tw.compile(tw.parse(text), threads=threads)
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    # Not with `@`, whose BLAS threads would go on spinning beside the measurement.
    if not np.allclose(executable(a, b)[0][-9:], np.einsum("ik,kj->ij", a[-9:], b), atol=1e-4 * size**0.5):
        sys.exit(f"the matmul of size {size} is wrong")
    return Job(lambda: executable(a, b), 2 * size**3)


def gigaflops(job: Job) -> float:
    """By the median call of one round."""
    times, deadline = [], perf_counter() + ROUND_SECONDS
    while len(times) < 3 or perf_counter() < deadline:
        start = perf_counter()
        job.call()
        times.append(perf_counter() - start)
    return job.flops / median(times) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[512, 1024, 1025, 2048])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=default_threads())
    options, target = parser.parse_args(), host_target()
    if not target.fma:
        sys.exit("this processor has no FMA")
    jobs = {"FMA peak": Job(*fma_loop(options.threads, TASKS_PER_THREAD))}
    jobs |= {f"matmul {size}": matmul_job(size, options.threads) for size in options.sizes}
    rounds = [[gigaflops(job) for job in jobs.values()] for _ in range(options.rounds)]
    rates = dict(zip(jobs, zip(*rounds, strict=True), strict=True))
    print(f"{target.cpu}, {target.vector_bytes * 8}-bit vectors, {options.threads} threads; GFLOP/s")
    print(f"{'':14}{'best round':>16}{'median round':>16}")
    for name, seen in rates.items():
        cells = (f"{pick(seen):9.1f} {pick(seen) / pick(rates['FMA peak']):6.1%}" for pick in (max, median))
        print(f"{name:14}{''.join(cells)}")


if __name__ == "__main__":
    main()
