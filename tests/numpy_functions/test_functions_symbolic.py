"""A sample of the cases, traced with symbolic sizes and run at other sizes than the example's."""

from dataclasses import replace

import numpy as np
import pytest
from numpy_functions.harness import MODULES, check_all
from numpy_functions.test_functions_jitted import each_expression_once
from numpy_jit.symbolic import on_the_evaluator

import tensorweld as tw

GROUPS = (
    "pointwise reductions statistics scans products joining padding selection ordering counting norms sets"
)
SAMPLE = 8


def longer(case, by):
    """Axes of 0 and 1 stay, for the case may be about them."""

    def resized(x):
        return np.resize(x, [n + by if n > 1 else n for n in x.shape]) if isinstance(x, np.ndarray) else x

    return replace(case, arguments={name: resized(x) for name, x in case.arguments.items()})


@pytest.mark.parametrize("name", GROUPS.split())
def test_symbolic_code_agrees_with_numpy_at_other_sizes(name):
    general = 0
    for case in (cases := each_expression_once(name)[:SAMPLE]):
        f = tw.jit(eval(f"lambda {', '.join(case.arguments)}: {case.text}", dict(MODULES)))
        with on_the_evaluator():
            check_all(
                [longer(case, by) for by in (0, 2, 5, 1)], lambda each, f=f: f(*each.arguments.values())
            )
        general += f.compilations <= 2
    assert general >= 0.6 * len(cases)
