"""The loops that measure the machine run, on any number of threads."""

import math
import runpy
from pathlib import Path

import pytest

from tensorweld.explain import roofline
from tensorweld.target import dot_steps, host_target

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_the_peak_loop_counts_what_it_does() -> None:
    call, flops = roofline.fma_loop(threads=2, tasks_per_thread=3)
    sums, chains = call()[0].view("float32"), host_target().registers * 3 // 4
    assert 2 * (sums - chains).sum() == flops  # Each multiply-add adds 1 to a chain that starts at 1.


@pytest.mark.parametrize("step", [step for step in dot_steps(host_target()) if step.group > 1])
def test_the_integer_peak_loop_counts_what_it_does(step, monkeypatch) -> None:
    monkeypatch.syspath_prepend(BENCHMARKS)
    call, operations = runpy.run_path(str(BENCHMARKS / "integer_peak.py"))["dot_loop"](2, 3, step)
    assert 2 * call()[0].sum() == operations  # Each product is 1.


@pytest.mark.parametrize(("nbytes", "threads"), [(0, 1), (100_000, 3)])
def test_bandwidth_is_measured(nbytes: int, threads: int) -> None:
    assert 0 < roofline.bandwidth(nbytes, threads) < math.inf
