"""Runs a function with NumPy and with tw.jit, and compares the results and what became of the arguments."""

import contextlib
import copy
import textwrap
import warnings
from unittest import mock

import numpy as np

import tensorweld as tw
from tensorweld.numpy import decorator


def floats(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_same(got, wanted, path="result"):
    assert type(got) is type(wanted), f"{path}: {got!r} against {wanted!r}"
    if isinstance(wanted, tuple | list):
        assert len(got) == len(wanted), path
        for at, pair in enumerate(zip(got, wanted, strict=True)):
            assert_same(*pair, f"{path}[{at}]")
    elif isinstance(wanted, dict):
        assert list(got) == list(wanted), path
        for key in wanted:
            assert_same(got[key], wanted[key], f"{path}[{key!r}]")
    elif isinstance(wanted, np.ndarray | np.generic | float | complex):
        got, wanted = np.asarray(got), np.asarray(wanted)
        if wanted.dtype.kind in "fc":
            tolerance = 30 * np.finfo(wanted.dtype).eps
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=path, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=path, strict=True)
    elif hasattr(wanted, "__dict__") and not callable(wanted):
        assert_same(vars(got), vars(wanted), path)
    else:
        assert got == wanted, path


def check(function, *arguments, backend="reference", **named):
    ours, theirs = copy.deepcopy((arguments, named)), copy.deepcopy((arguments, named))
    wanted = function(*theirs[0], **theirs[1])
    assert_same(tw.jit(function, backend=backend)(*ours[0], **ours[1]), wanted)
    assert_same(ours, theirs, "arguments")


@contextlib.contextmanager
def counting_traces(traces):
    """Adds an entry to the list for each trace. A function cannot count its own: that is a side effect."""
    record = decorator.record

    def noting(*arguments):
        traces.append(1)
        return record(*arguments)

    with mock.patch.object(decorator, "record", noting):
        yield


PRELUDE = """
import argparse, collections, contextlib, copy, dataclasses, enum, functools, io, itertools, logging, math
import operator, os, queue, random, sys, time, types, typing
import numpy as np
import tensorweld as tw
x = np.arange(1.0, 5.0)
"""


def run_script(text, jit):
    """What the script passes to `see`. `attempt(f, ...)` sees a result, or else the kind of error."""
    seen = []

    def attempt(function, *arguments):
        try:
            seen.append(copy.deepcopy(function(*arguments)))
        except (ArithmeticError, ValueError, TypeError, LookupError, NameError, AttributeError) as error:
            seen.append(error)

    scope = {"__name__": __name__, "jit": jit, "attempt": attempt}
    scope["see"] = lambda *values: seen.extend(copy.deepcopy(values))
    with warnings.catch_warnings(action="ignore"):
        exec(PRELUDE + textwrap.dedent(text), scope)
    return seen


def check_script(text, backend="reference"):
    """Runs it with `jit` doing nothing, and then as `tw.jit`. Gives the counts of traces and compilations."""
    traces, functions = [], []

    def jit(function):
        functions.append(tw.jit(function, backend=backend))
        return functions[-1]

    wanted = run_script(text, lambda function: function)
    with counting_traces(traces):
        got = run_script(text, jit)
    assert len(got) == len(wanted) > 0
    for at, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        if isinstance(theirs, Exception):
            kind = next(each for each in type(theirs).__mro__ if each.__module__ == "builtins")
            assert isinstance(ours, kind), f"step {at}: {ours!r} against {theirs!r}"
        else:
            assert_same(ours, theirs, f"step {at}")
    return len(traces), sum(getattr(f, "func", f).compilations for f in functions)
