"""The programs of the loop benchmark are right, and their graphs do not grow with their trip counts."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.driver.variants import Variants
from tensorweld.numpy.outer import History
from tensorweld.numpy.recording import record
from tensorweld.runtime.options import Options
from tensorweld.runtime.os.forks import ProcessLock

CASES = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "loop_programs.py"))["CASES"]
UNROLLED = {"stockham_fft"}  # Each step has shapes of its own.


def seen(function, arguments):
    result = function(*arguments)
    return [*(result if isinstance(result, tuple) else () if result is None else [result]), *arguments]


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_gives_numpys_answer(name):
    case = CASES[name]
    got, wanted = (seen(f, case.arguments(19)) for f in (tw.jit(case.function), case.function))
    for pair in zip(got, wanted, strict=True):
        np.testing.assert_allclose(*pair, 1e-10, 1e-12, strict=True)


@pytest.mark.parametrize("name", sorted(CASES.keys() - UNROLLED))
def test_a_kernel_is_not_unrolled(name):
    def node_count(size):
        history, variants = History(ProcessLock().own), Variants(Options())
        graph = record(CASES[name].function, CASES[name].arguments(size), {}, history, variants).graph
        return len(list(graph.all_nodes()))

    assert node_count(96) < node_count(48) + 20
