"""The same cases through `tw.jit`: each expression on the reference back end, and a sample as machine code."""

import random

import pytest
from numpy_functions.catalogue import GROUPS
from numpy_functions.harness import check_all, run_jitted

ELEMENTWISE = ("unary", "binary", "powers")


def each_expression_once(name):
    """With one of the types for which NumPy accepts it."""
    cases = random.Random(name).sample(GROUPS[name], len(GROUPS[name]))
    chosen = {}
    for case in cases:
        if case.text not in chosen and not isinstance(case.expected(), Exception):
            chosen[case.text] = case
    return list(chosen.values())


def check_in_batches(cases, backend):
    for start in range(0, len(cases), 25):
        batch = cases[start : start + 25]
        results = dict(zip(map(id, batch), run_jitted(batch, backend=backend), strict=True))
        check_all(batch, lambda case, results=results: results[id(case)])


@pytest.mark.parametrize("name", GROUPS)
def test_on_the_reference_back_end(name):
    check_in_batches(each_expression_once(name), "reference")


@pytest.mark.parametrize("name", GROUPS)
def test_as_machine_code(name):
    count = 40 if name in ELEMENTWISE else 2 if name in ("linalg", "norms", "scipy") else 8
    check_in_batches(each_expression_once(name)[:count], "cpu")
