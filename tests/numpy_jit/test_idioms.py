"""Python and NumPy idioms that can tell a stand-in from the real thing, or one call from another."""

import argparse
import collections
import contextlib
import functools
import threading
import types

import numpy as np
import pytest
from numpy_jit.twins import assert_same, check, floats

import tensorweld as tw

quick = tw.jit(backend="reference")


def run(text):
    """Statements on these arrays, which may set `r`."""
    scope = {"np": np, "__name__": __name__}
    exec(f"def f(x, m, t, i, s):\n    r = None; {text}\n    return r", scope)
    check(scope["f"], floats(6), floats(4, 6), floats(4, 6, 3), np.array([2, 0, 3]), 1.5)


@pytest.mark.parametrize(
    "text",
    [
        "r = x == None, x != 'a', None != m, x[0] == None, s == None, (x[x > 0] == None).sum()",
        "r = np.linalg.slogdet(m[:, :4]), [type(f(m[:, :4])) for f in (np.linalg.qr, np.linalg.svd)]",
        "r = type(np.linalg.eigh(m[:, :4]))",
        "xp = x.__array_namespace__(); r = xp.zeros(6); r[:] = xp.sum(xp.from_dlpack(x.to_device('cpu')))",
        "r = [hasattr(a, name) for a in (s, x, x[0]) for name in ('__len__', 'shape', '__iter__')]",
        "r = getattr(s, 'ndim', None), getattr(x, 'ndim'), s.is_integer(), s.as_integer_ratio(), str([s])",
        "r = complex(x[0], s).conjugate()",
        "x[np.where(x > 0)] = 0",
        "k = np.where(x > 0)[0]; x[k] *= 2; m[:, k] = 1; r = len(k), k.max(), t[1, k, 0].sum()",
        "a, b = np.nonzero(m > 0); m[a, b] = a + b; r = t[a, b].sum(axis=0), a.mean()",
        "k = np.where(x > 0)[0]; k -= 1; x[k] = 0",
        "x[np.where(x[:5] > 0)] = 0",
        "a, b = np.where(m[:, :4] > 0); m[:, :4][b, a] = 0",
        "m.ravel()[np.flatnonzero(m > 0)] = 3",
        "k = (x > 0).nonzero(); x *= -1; x[k] = 0",
        "r = np.where(np.eye(300))[0] + x[0]",
        "r = np.apply_along_axis(np.sum, 0, m), np.apply_along_axis(lambda v, k: np.outer(v, v) * k, 1, t, 2)",
        "r = np.apply_along_axis(lambda v: v * s, 0, np.ones((2, 3)))",
        "r = m[np.ix_(i, [0, 2])]; m[np.ix_([0, 1], i)] = 0",
        "r = [np.polynomial.polynomial.polyval(*pair) for pair in ((x, [1, 2, 3]), (s, x), (i, i))]",
    ],
)
def test_idioms(text):
    run(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("r = f'{x.sum():.2f}'", "text made from an array"),
        ("r = {1: x}.values()", "dict_values"),
        ("r = slice(x[0])", "slice"),
        ("r = x.base", "no memory"),
        ("import json; json.dumps(s)", "<string>:2: code that is not traced"),
    ],
)
def test_refused_idioms(text, words):
    with pytest.raises(tw.TensorweldError, match=words):
        run(text)


def test_a_handler_cannot_turn_a_refusal_into_another_answer():
    def branching(x):
        try:
            return x if x[0] > 0 else x[1:]
        except Exception:
            return None

    def shaping(x):
        with contextlib.suppress(Exception):
            return x.tobytes()

    def failing_in_numpy_too(x):
        try:
            return x[9]
        except IndexError:
            return x[0]

    for function, words in (branching, "on one path"), (shaping, "tobytes"):
        with pytest.raises(tw.TensorweldError, match=words):
            quick(function)(floats(3))
    check(failing_in_numpy_too, floats(3))


def test_super_with_arguments_runs_each_method_once_and_registries_stay_clean():
    registry = []

    class Base:
        def __init_subclass__(cls, *, tag):
            registry.append(cls)

        def apply(self, x):
            return x + 1

    class Middle(Base, tag=1):
        def apply(self, x):
            out = np.zeros(3)
            out[:] = super(Middle, self).apply(x) * 2  # noqa: UP008
            return out

    class Top(Middle, tag=2):
        def apply(self, x):
            return super().apply(x) + (lambda: self)().offset

    top = Top()
    top.offset = 1.0
    check(Top.apply, top, floats(3))
    assert registry == [Middle, Top]


def test_single_dispatch_sees_the_real_types():
    @functools.singledispatch
    def kind(x):
        return "other"

    kind.register(np.ndarray, lambda x: "array")
    kind.register(float, lambda x: "float")
    check(lambda *given: [kind(x) for x in given], floats(2), 1.0, 1)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (list, [{1: 2}, {True: 2}, {1.0: 2}]),
        (list, [frozenset([1]), frozenset([True])]),
        (lambda r: r.stop, [range(0), range(3, 3)]),
        (lambda d: d["a"], [collections.defaultdict(int), collections.defaultdict(lambda: 5)]),
    ],
)
def test_equal_arguments_may_still_differ(function, values):
    compiled = quick(lambda x: function(x))
    for x in values:
        assert_same(compiled(x), function(x))


class Empty:
    pass


class Sized(collections.abc.Sized):
    def __len__(self):
        return 0


@pytest.mark.parametrize("kind", [Empty, Sized, argparse.Namespace, types.SimpleNamespace])
def test_attributes_that_come_later_are_seen(kind):
    def step(state, x):
        state.total = getattr(state, "total", 0.0) + x

    state, compiled = kind(), quick(step)
    for _ in range(3):
        compiled(state, np.ones(2))
    assert_same(state.total, np.full(2, 3.0))


def test_what_could_change_unseen_is_refused():
    class Worker(threading.Thread):
        rate = 1.0

    class Row(tuple):
        pass

    for x in Worker(), Row([floats(2)]), np.zeros(1, "f8,f8")[0], collections.Counter():
        with pytest.raises(tw.TensorweldError, match="cannot take"):
            quick(lambda x: isinstance(x, dict))(x)


def test_no_stand_in_is_left_in_an_outer_container():
    log, tables = [1], {}
    with pytest.raises(tw.TensorweldError, match="lives outside"):
        quick(lambda x: log.append(x.sum()))(floats(2))
    quick(lambda x: x * tables.setdefault("ramp", np.arange(2.0)))(floats(2))
    assert_same((log, tables), ([1], {"ramp": np.arange(2.0)}))
