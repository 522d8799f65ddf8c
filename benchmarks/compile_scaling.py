"""Shows how compile time and memory grow with ten times the ops, and times a large constant.

Each figure is from a new process, and covers reading the text, compiling it and one call. Memory is how
far the peak resident size rose above what the process held after compiling a tiny program.
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

import tensorweld as tw

os.environ["TENSORWELD_CACHE"] = "off"

SIZE = 1000
TYPE = f"tensor<{SIZE}xf32>"
HEAD = f"func.func @main(%x: {TYPE}, %y: {TYPE}) -> {TYPE} {{"


class Cost(NamedTuple):
    load_seconds: float
    seconds: float
    megabytes: float


def function(lines: list[str], result: str) -> str:
    return "\n".join([HEAD, *(f"{line} : {TYPE}" for line in lines), f"return {result} : {TYPE}", "}"])


def deep_chain(ops: int) -> str:
    """Each op uses the one before."""
    steps = "add {}, %x", "multiply {}, %y", "subtract {}, %x", "maximum {}, %y"
    names = ["%x", *(f"%{index}" for index in range(ops))]
    lines = [f"{names[i + 1]} = stablehlo.{steps[i % len(steps)].format(names[i])}" for i in range(ops)]
    return function(lines, names[-1])


def wide_graph(ops: int) -> str:
    """Independent branches, no two equal, that are summed by a balanced tree."""
    lines, pending = [], []
    for index in range(ops // 4):
        lines.append(f"%c{index} = stablehlo.constant dense<{index + 2}.0>")
        lines.append(f"%m{index} = stablehlo.multiply %x, %c{index}")
        lines.append(f"%b{index} = stablehlo.maximum %m{index}, %y")
        pending.append(f"%b{index}")
    for index in range(len(pending) - 1):
        lines.append(f"%s{index} = stablehlo.add {pending[2 * index]}, {pending[2 * index + 1]}")
        pending.append(f"%s{index}")
    return function(lines, pending[-1])


def repeated_layers(ops: int) -> str:
    """Like layers, each of which normalises its input, and so takes kernels of its own."""
    lines, x, scalar = ["%zero = stablehlo.constant dense<0.0> : tensor<f32>"], "%x", "tensor<f32>"
    for n in range(ops // 5):
        lines += [
            f"%a{n} = stablehlo.add {x}, %y : {TYPE}",
            f"%t{n} = stablehlo.tanh %a{n} : {TYPE}",
            f"%s{n} = stablehlo.reduce(%t{n} init: %zero) applies stablehlo.add across dimensions = [0]"
            f" : ({TYPE}, {scalar}) -> {scalar}",
            f"%b{n} = stablehlo.broadcast_in_dim %s{n}, dims = [] : ({scalar}) -> {TYPE}",
            f"%x{n} = stablehlo.divide %t{n}, %b{n} : {TYPE}",
        ]
        x = f"%x{n}"
    return "\n".join([HEAD, *lines, f"return {x} : {TYPE}", "}"])


def large_constant(megabytes: int) -> str:
    """A product with a matrix of weights, written in hexadecimal as exporters do."""
    rows = megabytes * 10**6 // (4 * SIZE)
    digits = np.random.default_rng(0).random((rows, SIZE), np.float32).tobytes().hex().upper()
    matrix, result = f"tensor<{rows}x{SIZE}xf32>", f"tensor<{rows}xf32>"
    return f"""func.func @main(%x: {TYPE}, %y: {TYPE}) -> {result} {{
      %w = stablehlo.constant dense<"0x{digits}"> : {matrix}
      %0 = stablehlo.dot_general %w, %x, contracting_dims = [1] x [0] : ({matrix}, {TYPE}) -> {result}
      return %0 : {result}
    }}"""


def resident_megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(path: Path) -> Cost:
    x = np.full(SIZE, 0.5, np.float32)
    tw.compile(tw.parse(deep_chain(4)))(x, x)
    before, start = resident_megabytes("VmRSS"), perf_counter()
    program = tw.load(path)
    loaded = perf_counter()
    tw.compile(program)(x, x)
    return Cost(loaded - start, perf_counter() - start, resident_megabytes("VmHWM") - before)


def report(title: str, text: str) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "program.mlir")).write_text(text)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            cost = process.submit(measure, path).result()
    print(f"{title:30}{cost.load_seconds:10.2f}{cost.seconds:10.2f}{cost.megabytes:10.0f}", flush=True)
    return cost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=2000, help="in the smaller program")
    parser.add_argument("--megabytes", type=int, default=100, help="of the constant")
    parser.add_argument("--most", type=float, default=float("inf"), help="fail if a cost grows by more")
    options, growths = parser.parse_args(), []
    print(f"{'':30}{'load s':>10}{'total s':>10}{'MB':>10}")
    for make in deep_chain, wide_graph, repeated_layers:
        sizes = options.ops, 10 * options.ops
        small, large = (report(f"{make.__name__}, {ops:,} ops", make(ops)) for ops in sizes)
        growths += large.seconds / small.seconds, large.megabytes / max(small.megabytes, 1)
        print(f"{'  growth':40}{growths[-2]:9.1f}x{growths[-1]:9.1f}x")
    report(f"constant of {options.megabytes} MB", large_constant(options.megabytes))
    return int(max(growths) > options.most)


if __name__ == "__main__":
    sys.exit(main())
