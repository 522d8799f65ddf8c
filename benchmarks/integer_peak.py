"""Measures this machine's peak for each of its narrow integer products, and the share that matmuls reach.

It works as matmul_peak.py does. The activations are unsigned bytes, and the weights are constant signed ones.
Without VNNI, x86 multiplies bytes only where no pair can saturate, as with 7-bit weights; 8-bit ones take its
16-bit instruction. Each matmul is set against the peak of the instruction that it was compiled to.
"""

import argparse
import functools
import operator
import sys
from collections.abc import Callable
from statistics import median

import numpy as np
from matmul_peak import TASKS_PER_THREAD, Job, gigaflops

from tensorweld.backends.cpu import CPU
from tensorweld.backends.cpu.compiler import prepare
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.expr import INDEX, constant, dot
from tensorweld.explain.roofline import DATA, SINK, as_kernel
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.runtime.options import Options
from tensorweld.runtime.os.machine import default_threads
from tensorweld.target import DotStep, dot_steps, host_target

DOT_STEPS, DOT_ROUNDS, DOT_VECTORS = 100, 40, 3


def dot_loop(threads: int, tasks_per_thread: int, step: DotStep) -> tuple[Callable[[], object], int]:
    """Like `fma_loop`, for narrow integers. A factor is loaded at each step, so none is hoisted."""
    target, b = host_target(), LoopBuilder()
    lanes, tasks = target.lanes(DType.I32), threads * tasks_per_thread
    task, rows, size = b.symbol(INDEX), target.registers // 5, step.group * lanes
    factors = [b.load(DATA, step.rhs, index * size, size) for index in range(DOT_VECTORS)]
    sums = [[b.variable(constant(0, DType.I32).splat(lanes)) for _ in factors] for _ in range(rows)]
    with b.loop(0, DOT_ROUNDS), b.loop(0, DOT_STEPS) as at:
        for row, totals in enumerate(sums):
            few = b.load(DATA, step.lhs, (at * rows + row) * step.group, step.group)
            for factor, total in zip(factors, totals, strict=True):
                b.set(total, dot(b.get(total), few, factor))
    b.store(SINK, task * lanes, functools.reduce(operator.add, (b.get(x) for row in sums for x in row)))
    call = as_kernel(b, task, tasks, threads, np.ones(DOT_STEPS * rows * step.group, step.rhs.numpy))
    products = DOT_ROUNDS * DOT_STEPS * rows * DOT_VECTORS * step.group
    if not np.all(call()[0] == products):
        raise RuntimeError("the loop that measures the peak did not do all its work")
    return call, 2 * tasks * products * lanes


def matmul_job(size: int, bits: int, threads: int) -> tuple[Job, int]:
    """With the number of products that one lane of its instruction adds."""
    random, b = np.random.default_rng(0), Builder()
    x = random.integers(0, 256, (size, size), np.uint8)
    weights = random.integers(-(1 << bits - 1), 1 << bits - 1, (size, size), np.int8)
    factors = (b.convert(each, DType.I32) for each in (b.parameter(TensorType.of(x)), b.constant(weights)))
    graph = b.finish([b.add(ops.Dot((1,), (0,)), *factors)])
    call = CPU.compile(graph, Options(threads)).call
    if not np.array_equal(call(x)[0][-9:], np.einsum("ik,kj->ij", x[-9:], weights, dtype=np.int32)):
        sys.exit(f"the matmul of size {size} is wrong")
    lowered = (node.op for node in prepare(graph, host_target()).nodes)
    return Job(lambda: call(x), 2 * size**3), next(op.group for op in lowered if isinstance(op, ops.Matmul))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[512, 1024, 1025, 2048])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=default_threads())
    options, target = parser.parse_args(), host_target()
    steps = [step for step in dot_steps(target) if step.group > 1]
    if not steps:
        sys.exit("this processor has no instruction for groups of narrow integers")
    peaks = {step.group: f"{step.lhs} x {step.rhs} peak" for step in steps}
    jobs = {peaks[x.group]: (Job(*dot_loop(options.threads, TASKS_PER_THREAD, x)), x.group) for x in steps}
    for bits in (7, 8):
        jobs |= {f"{bits}-bit matmul {n}": matmul_job(n, bits, options.threads) for n in options.sizes}
    rounds = [[gigaflops(job) for job, _ in jobs.values()] for _ in range(options.rounds)]
    rates = dict(zip(jobs, zip(*rounds, strict=True), strict=True))
    print(f"{target.cpu}, {target.vector_bytes * 8}-bit vectors, {options.threads} threads; GOP/s")
    print(f"{'':18}{'best round':>16}{'median round':>16}")
    for name, seen in rates.items():
        peak = peaks[jobs[name][1]]
        cells = (f"{pick(seen):9.1f} {pick(seen) / pick(rates[peak]):6.1%}" for pick in (max, median))
        print(f"{name:18}{''.join(cells)} of the {peak}")


if __name__ == "__main__":
    main()
