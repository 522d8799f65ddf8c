"""The programs of the loop benchmark are right, and their graphs do not grow with their trip counts."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.numpy.recording import record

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
        return len(list(traced(CASES[name].function, CASES[name].arguments(size)).all_nodes()))

    assert node_count(96) < node_count(48) + 20


def traced(function, arguments):
    """The graph of a first call. Unlike `lower`, this allows sizes that change in a loop."""
    traces = tw.jit(function)._traces
    return record(function, arguments, {}, traces.new_history(), traces.variants).graph


def test_a_product_of_slices_of_an_updated_array_copies_neither(tmp_path):
    def eliminate(a):
        for i in range(len(a)):
            for j in range(i, len(a)):
                a[i, j] -= a[i, :i] @ a[:i, j]

    tw.jit(eliminate, dump=tmp_path, exact=True)(np.eye(20))
    plan = next(tmp_path.glob("*plan.txt")).read_text()
    assert "reduce" in plan and not re.search(r"materialise .*\[.*size.*dynamicslice", plan)
