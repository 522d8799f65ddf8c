"""Calls a function as plain Python and under `tw.jit`, and compares all that a caller can see."""

import copy
import re
import sys
import traceback
import warnings
from typing import NamedTuple

import numpy as np

import tensorweld as tw
from tensorweld.errors import LimitError, UnsupportedError

_FILE = "<fuzzed>"
_EXACT = 1 << 20  # float32 holds sums of a few such integers.
_SHORTEST = 10  # A loop over a shorter array may be unrolled.
_LONGEST = {"cpu": 36, "reference": 13}  # Native code has lanes to fill, and the evaluator is slow.
_MOST_LINES = 200_000
_DTYPES = [("f8", "f8", "f8")] * 4 + [("i8", "i8", "i8")] * 2 + [("f4", "f4", "f4"), ("i8", "f8", "i4")]


class Verdict(NamedTuple):
    kind: str  # "same", "refused", "inexact" or "failed".
    reason: str = ""  # Alike for all functions that have the same trouble.
    detail: str = ""


class Outcome(NamedTuple):
    result: object
    error: Exception | None
    arguments: list
    states: tuple


class _Unfit(BaseException):
    """The function does not end, or its numbers are too large to be exact."""


def _calls(seed, longest):
    """The second call makes the sizes and `k` symbolic, and the third uses that code again."""
    chance = np.random.default_rng(seed)
    written, read, matrix = _DTYPES[chance.integers(len(_DTYPES))]
    sizes = chance.choice(np.arange(_SHORTEST, longest + 1), 3, replace=False).tolist()
    if chance.random() < 0.15:
        sizes[2] = int(chance.integers(0, 4))
    first, second, third = chance.permutation(5)[:3].tolist()
    for n, k in zip(sizes, (first, second, third if chance.random() < 0.3 else second), strict=True):
        a, b, x = (chance.integers(-1, 6, n).astype(dtype) for dtype in (written, written, read))
        m, p = chance.integers(-1, 6, (n, n)).astype(matrix), chance.integers(0, max(n, 1), n)
        yield [a, b, m, x, p, k, np.random.default_rng([seed, n])]


def _function(text):
    scope = {"np": np, "__name__": "fuzzed"}
    exec(compile(text, _FILE, "exec"), scope)
    return scope["f"]


def _outcome(function, arguments):
    arguments, result, error = copy.deepcopy(arguments), None, None
    np.random.seed(len(arguments[0]))
    try:
        with warnings.catch_warnings(action="ignore"):
            result = function(*arguments)
    except Exception as raised:
        error = raised
    return Outcome(result, error, arguments[:5], (arguments[-1].bit_generator.state, np.random.random()))


def is_fit(text, seed, backend):
    """Watches each line of the plain function, which is too slow to do for all of them."""
    lines = 0

    def watch(frame, event, argument):
        nonlocal lines
        lines += 1
        if frame.f_code.co_filename != _FILE:
            return None
        numbers = (x for x in frame.f_locals.values() if isinstance(x, int | float | np.number | np.ndarray))
        if lines > _MOST_LINES or not all(np.all(abs(x) < _EXACT) for x in numbers):
            raise _Unfit
        return watch

    function, before = _function(text), sys.gettrace()
    sys.settrace(watch)
    try:
        for arguments in _calls(seed, _LONGEST[backend]):
            _outcome(function, arguments)
    except _Unfit:
        return False
    finally:
        sys.settrace(before)
    return True


def _differences(got, wanted):
    if type(got) is not type(wanted):
        yield "type"
    elif isinstance(wanted, tuple | list):
        yield from ["length"] * (len(got) != len(wanted))
        for pair in zip(got, wanted, strict=False):
            yield from _differences(*pair)
    elif isinstance(wanted, np.ndarray) and got.dtype != wanted.dtype:
        yield "dtype"
    elif not np.array_equal(got, wanted, equal_nan=isinstance(wanted, np.ndarray | np.floating | float)):
        yield "value"


def _sharing(outcome):
    """Which results are arguments, or views of them."""
    results = outcome.result if isinstance(outcome.result, tuple) else [outcome.result]
    arrays = (x for x in results if isinstance(x, np.ndarray))
    return [(x is y, np.shares_memory(x, y)) for x in arrays for y in outcome.arguments]


def _public_type(error):
    return next(x for x in type(error).__mro__ if "._" not in x.__module__)


def _compared(got, wanted):
    if isinstance(got.error, UnsupportedError | LimitError):
        return Verdict(
            "refused", re.sub(r"`\w+`|\w*\[.*?\]|\b[a-z]?\d+\b", "_", got.error.problem), str(got.error)
        )
    if got.error or wanted.error:
        # What the arguments hold after an error is unspecified.
        if not (wanted.error and isinstance(got.error, _public_type(wanted.error))):
            kinds = (type(x.error).__name__ if x.error else "no error" for x in (got, wanted))
            trail = "".join(traceback.format_exception(got.error, limit=-4)) if got.error else ""
            return Verdict("failed", " in place of ".join(kinds), f"{trail}Python: {wanted.error!r}")
    else:
        for part in "result", "arguments":
            ours, theirs = getattr(got, part), getattr(wanted, part)
            if difference := next(_differences(ours, theirs), None):
                return Verdict("failed", f"{difference} of the {part}", _shown(ours, theirs))
        if _sharing(got) != _sharing(wanted):
            return Verdict("failed", "memory that the result shares with the arguments")
    return Verdict("same") if got.states == wanted.states else Verdict("failed", "state of a generator")


def _shown(got, wanted):
    if isinstance(got, tuple | list) and type(got) is type(wanted) and len(got) == len(wanted):
        return next(
            f"[{at}] {_shown(*pair)}"
            for at, pair in enumerate(zip(got, wanted, strict=True))
            if any(_differences(*pair))
        )
    with np.printoptions(threshold=50, linewidth=150):
        return f"{got!r}\nPython: {wanted!r}"


def compare(text, seed, backend):
    """`seed` gives the arguments."""
    plain, compiled = _function(text), tw.jit(_function(text), backend=backend)
    for call, arguments in enumerate(_calls(seed, _LONGEST[backend]), 1):
        verdict = _compared(_outcome(compiled, arguments), _outcome(plain, arguments))
        if verdict.kind == "failed" and not is_fit(text, seed, backend):
            return Verdict("inexact")
        if verdict.kind != "same":
            a, _, m, x, _, k, _ = arguments
            given = f"call {call}: n = {len(a)}, k = {k}, a is {a.dtype}, x is {x.dtype}, m is {m.dtype}"
            return verdict._replace(detail=f"{given}\n{verdict.detail}")
    return Verdict("same")
