"""Sizes that change from call to call, that the data decides, and that a loop's counter decides."""

import copy
import textwrap
import warnings

import numpy as np
from numpy_jit.twins import assert_same, floats

import tensorweld as tw

PRELUDE = """import fractions, functools, json, math, numbers, operator
import numpy as np, tensorweld as tw
from numpy.lib.stride_tricks import sliding_window_view
TABLE = np.arange(100.0)
"""


def function(text):
    """Statements on a vector `x` and a matrix `m` with as many rows, which may set `r`."""
    scope = {"__name__": __name__}
    lines = "\n    ".join(textwrap.dedent(text).splitlines())
    exec(f"{PRELUDE}def f(x, m):\n    r, n = None, len(x)\n    {lines}\n    return r", scope)
    return scope["f"]


def outcome(f, arguments):
    try:
        with warnings.catch_warnings(action="ignore"):
            return f(*arguments)
    except (ValueError, IndexError, ZeroDivisionError) as error:
        return next(kind for kind in (IndexError, ValueError, ZeroDivisionError) if isinstance(error, kind))


def compare(plain, compiled, rows, columns):
    ours = floats(rows), floats(rows, columns)
    theirs = copy.deepcopy(ours)
    got, wanted = outcome(compiled, ours), outcome(plain, theirs)
    assert_same(got, wanted, f"result for {rows} by {columns}")
    if not isinstance(wanted, type):
        assert_same(ours, theirs, f"arguments for {rows} by {columns}")
    for a, b in zip(got, wanted, strict=True) if isinstance(wanted, tuple) else ():
        if isinstance(b, np.ndarray):
            assert [np.shares_memory(a, x) for x in ours] == [np.shares_memory(b, x) for x in theirs]


def compilations(text, small=()):
    """The count after four ordinary shapes. The `small` ones may each cost another."""
    plain = function(text)
    compiled = tw.jit(plain)
    for shape in (8, 5), (12, 7), (31, 9), (10, 6):
        compare(plain, compiled, *shape)
    count = compiled.compilations
    for shape in small:
        compare(plain, compiled, *shape)
    return count
