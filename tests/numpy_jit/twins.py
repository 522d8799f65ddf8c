"""Runs a function with NumPy and with tw.jit, and compares the results and what became of the arguments."""

import copy

import numpy as np

import tensorweld as tw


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
