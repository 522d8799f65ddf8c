"""Builds ONNX models ahead of time for this processor, and times them from C against the JIT.

    python benchmarks/ahead_of_time.py FOLDER... [--threads N] [--weights file]

Each folder holds model.onnx and inputs.npz. The build is a whole `tensorweld build`, self-test included, and
the C time is that self-test's, which first checks the results. C and the JIT take turns, and each gets the
time of its fastest batch of calls.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tensorweld as tw
from tensorweld.runtime.os.machine import default_threads

BATCH_SECONDS = 0.02  # As in the self-test.


def build(model: Path, folder: Path, weights: str) -> float:
    command = [sys.executable, "-m", "tensorweld", "build", model / "model.onnx", "-o", folder]
    command += ["--cpu", "native", "--inputs", model / "inputs.npz", "--weights", weights]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr)
    sources = ["net_test.c", "tensorweld_pool.c", "net.o"]
    subprocess.run(["cc", "-O2", "-DTENSORWELD_POOL", *sources, "-pthread"], cwd=folder, check=True)
    return seconds


def time_c(folder: Path, threads: int, seconds: float) -> float:
    command = ["./a.out", "--threads", str(threads), "--seconds", str(seconds)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode or not (timed := re.search(r"([\d.]+) us a call", done.stdout)):
        sys.exit(f"the self-test failed:\n{done.stdout}{done.stderr}")
    return float(timed[1]) / 1e6


def time_jit(call: Callable[[], object], seconds: float) -> float:
    deadline, batch, times = time.perf_counter() + seconds, 1, []
    while time.perf_counter() < deadline or not times:
        start = time.perf_counter()
        for _ in range(batch):
            call()
        if (spent := time.perf_counter() - start) < BATCH_SECONDS:
            batch *= 2
        else:
            times.append(spent / batch)
    return min(times)


def measure(model: Path, options: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as folder:
        build_seconds = build(model, Path(folder), options.weights)
        executable = tw.compile(tw.load(model / "model.onnx"), threads=options.threads)
        inputs = dict(np.load(model / "inputs.npz"))
        c = jit = float("inf")
        for _ in range(options.rounds):
            c = min(c, time_c(Path(folder), options.threads, options.seconds))
            jit = min(jit, time_jit(lambda: executable(**inputs), options.seconds))
    return f"{model.name:<20}{build_seconds:>9.1f}{c * 1e3:>10.2f}{jit * 1e3:>10.2f}{c / jit:>9.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--weights", choices=["embed", "file"], default="embed")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each side, in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ["TENSORWELD_CACHE"] = "off"
    print(f"{options.threads} threads. The goals: a build within 30 s, and C within 1.05 of the JIT's time.")
    print(f"{'model':<20}{'build, s':>9}{'C, ms':>10}{'JIT, ms':>10}{'C / JIT':>9}")
    for model in options.models:
        print(measure(model, options), flush=True)


if __name__ == "__main__":
    main()
