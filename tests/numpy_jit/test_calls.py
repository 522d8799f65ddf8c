"""Arguments, results, the code that a function reaches, and when it is traced again."""

import dataclasses
import functools
import math
import subprocess
import sys
import threading
import types
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy import zeros
from numpy_jit.twins import assert_same, check, counting_traces, floats

import tensorweld as tw
from tensorweld.driver import variants
from tensorweld.numpy import trace

Pair = namedtuple("Pair", "first second")
SETTINGS = types.SimpleNamespace(tables={"a": np.arange(4.0)})
STATE = np.zeros(3)


def counted(function, **options):
    """The compiled function, and a list with an entry for each trace."""
    traces, compiled = [], tw.jit(function, **{"backend": "reference", **options})

    def noting(*arguments):
        with counting_traces(traces):
            return compiled(*arguments)

    return noting, traces


def padded(x):
    out = zeros(len(x) + 2)
    out[1:-1] = x
    return out


class Base:
    def step(self, x):
        return padded(x)[:-2] * self.rate


class Model(Base):
    def __init__(self):
        self.w, self.rate, self.layers, self.seen = floats(3), 0.5, [floats(3, seed=1)], {"unused"}

    @property
    def total(self):
        return np.array([self.w[0], self.layers[0][1]]).sum()

    def step(self, x):
        self.w -= super().step(x)
        self.layers[0] = self.layers[0] * self.total
        self.rate *= 0.9
        return self.total

    compiled = tw.jit(step)


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: object
    y: object

    def __add__(self, other):
        return Point(self.x + other.x, np.array([self.y, other.y]).sum())


def test_nested_arguments_and_results():
    def f(pair, *rest, scale=2, **named):
        named["d"]["new"] = pair.first * scale
        rest[0].append(pair.second + 1)
        return {"p": Pair(named["d"]["x"], None), "l": [rest[1], "text", 3, 1.5], "e": ()}

    check(f, Pair(floats(3), 0.5), [1], np.float32(2), d={"x": floats(2)}, scale=3)
    p = tw.jit(lambda a: a + Point(1, 2.0), backend="reference")(Point(floats(2), 1.0))
    assert type(p) is Point
    assert_same((p.x, p.y), (floats(2) + 1, np.float64(3)))


def test_a_method_sees_and_sets_attributes():
    ours, theirs = Model(), Model()
    for rate in (0.1, 0.2):
        ours.rate = theirs.rate = rate
        assert_same(ours.compiled(floats(3)), theirs.step(floats(3)))
        assert_same(ours, theirs)
    bound = tw.jit(ours.step, backend="reference")
    for _ in range(2):
        assert_same(bound(floats(3)), theirs.step(floats(3)))


def test_what_a_function_reaches_is_traced(tmp_path, monkeypatch):
    (tmp_path / "users_helpers.py").write_text(
        "import numpy\nT = numpy.arange(5.0)\ndef look(k): return T[k]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "users_helpers", raising=False)
    table, inner = np.arange(9), tw.jit(padded)

    @functools.lru_cache
    def cached(n):
        return np.arange(n) * 2

    @np.errstate(all="ignore")
    def quiet(k, default=table):
        return np.array([default[k]])

    def f(k, callback):
        import numpy as local
        import users_helpers
        from numpy.linalg import norm

        found = users_helpers.look(k), table[k], SETTINGS.tables["a"][k], cached(5)[k], quiet(k)
        return found, local.array([k, k]), norm(k), inner(k), callback(k), functools.reduce(np.maximum, k)

    check(f, np.array([1, 3]), padded)


def test_a_class_made_inside_sees_globals():
    def f(k):
        class Local:
            table = np.arange(5) + STATE[0]

        return Local.table[k]

    check(f, np.array([1, 3]))


def test_a_numpy_integer_moves_a_slice_without_recompiling():
    f, traces = counted(lambda x, i: x[i : i + 2] * 1)
    for i in (0, 1, 2, 3):
        assert_same(f(floats(4), np.int64(i)), floats(4)[i : i + 2])
    assert len(traces) == 2  # The last is cut short.


def test_plain_types_do_not_wait_for_ml_dtypes():
    script = "import sys, tensorweld as tw, numpy as np; tw.jit(lambda x: x * np.float32(2))(np.ones(2))"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'ml_dtypes' not in sys.modules"], check=True)


def test_scipy():
    special, stats = pytest.importorskip("scipy.special"), pytest.importorskip("scipy.stats")
    check(lambda x: (special.expit(x), stats.norm.cdf(x), stats.norm.pdf(x, 1, scale=2)), floats(4))
    check(lambda x: (stats.norm.sf(x, 0, -1), stats.norm.pdf(1, 0, x)), np.array([2.0, -1.0]))


def test_floats_are_traced_and_weak_and_ints_are_static():
    def g(x, dt, n):
        return x * math.sqrt(dt) / (2 * dt) + n, dt * 2, max(dt, 0.3)

    f, traces = counted(g, backend="cpu")
    x = floats(3, dtype=np.float32)
    for dt, n in [(0.1, 1), (0.5, 1), (0.1, 2), (0.7, 1), (0.1, True)]:
        assert_same(f(x, dt, n), g(x, dt, n))
    assert len(traces) == 3
    with pytest.raises(ValueError, match="math domain"):
        f(x, -1.0, 1)


def test_a_float_that_python_looks_at_recompiles_only_if_the_answer_changes():
    def g(x, t):
        for _ in range(int(np.ceil(t))):
            x = x * t if t > 0.25 else -x
        return x

    f, traces = counted(g)
    for t in (0.5, 0.75, 0.125, 1.5, 1.75, 0.3):
        assert_same(f(floats(2), t), g(floats(2), t))
    assert len(traces) == 3
    check(
        lambda t, n: (np.arange(0, 1, t), np.zeros(n), f"{t:.1f}", np.quantile(np.arange(5.0) * t, t)),
        0.25,
        np.int64(3),
    )


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_written_arguments(backend):
    @tw.jit(backend=backend)
    def f(a, b):
        a += b
        return a, a[1:], b

    memory = np.arange(12.0)
    for a, b in [(memory[:4], memory[4:8]), (memory[:8:2], memory[1:8:2])]:
        wanted = a + b
        got = f(a, b)
        assert got[0] is a
        assert got[2] is b
        assert_same((a, got[1]), (wanted, wanted[1:]))
    assert np.shares_memory(f(memory[:4], memory[4:8])[1], memory)
    before = memory.copy()
    for a, b in [(memory[:4], memory[:4]), (memory[:4], memory[3:7]), (memory[:4], memory[:8:2])]:
        with pytest.raises(tw.TensorweldError, match=r"test_calls.py:\d+: .*`a`, which overlaps `b`"):
            f(a, b)
    memory.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        f(memory[:4], np.ones(4))
    assert_same(memory, before)


def test_results_share_memory_as_in_numpy():
    a, b, c = tw.jit(lambda x: (y := x * 2, y[::-1], y))(floats(3))
    assert a is c
    a[0] = 5
    assert b[2] == 5
    constant = tw.jit(lambda: np.zeros(2))
    constant()[0] = 1
    assert constant()[0] == 0
    assert tw.jit(lambda: None)() is None


def test_lower_explain_and_options():
    @tw.jit(donate=["y"], threads=1)
    def f(x, y, scale):
        x[0] = 0
        return y * scale

    x, y = floats(3), floats(3, seed=1)
    program = f.lower(x, y, 2.0)
    assert repr(program) == "<tensorweld.Program(x: f64[3], y: f64[3], scale: f64[])>"
    assert_same(tw.compile(tw.parse(str(program)))(x, y, 2.0), (y * 2, x * [0, 1, 1]))
    assert "k0" in repr(f.explain(x, y, 2.0))
    assert x[0] != 0
    assert f(x, y, 2.0) is y
    for options in ({"thread": 1}, {"threads": 0}, {"donate": ["z"]}):
        with pytest.raises(tw.TensorweldError):
            tw.jit(padded, **options)


def test_specialisations_are_bounded_and_warned_of():
    f, traces = counted(lambda x: x + 1)
    with pytest.warns(RuntimeWarning, match=r"`x` keeps changing \(float64\[0\]") as warned:
        for size in [*range(40), 39, 20, 0]:
            f(np.ones(size))
    assert (len(traces), len(warned), warned[0].filename) == (41, 1, __file__)


def test_threads_share_one_compilation():
    f = tw.jit(padded)
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(f, floats(8, 3))), list(map(padded, floats(8, 3))))
    assert f.compilations == 1


def test_a_leaked_array_cannot_be_used():
    with pytest.raises(LookupError) as caught:
        tw.jit(lambda x: (_ for _ in ()).throw(LookupError(x + 1)))(floats(2))
    kept = caught.value.args
    for use in (lambda: kept[0] + 1, lambda: np.asarray(kept[0]), lambda: tw.jit(lambda x: x + kept[0])(1.0)):
        with pytest.raises(tw.TensorweldError, match="outside the function"):
            use()


def test_a_global_cannot_be_assigned_an_array():
    def f(x):
        global STATE
        STATE = STATE + x

    with pytest.raises(tw.TensorweldError, match="`STATE`, which lives outside"):
        tw.jit(f)(1.0)


@pytest.mark.parametrize("bad", [np.array(["a"]), np.ma.array([1.0]), {1}, np.ones(2, ">f8")])
def test_unusable_arguments(bad):
    with pytest.raises(tw.TensorweldError, match="the argument `x` is"):
        tw.jit(lambda x: np.sin(x))(bad)


def test_a_long_unrolled_loop_is_refused(monkeypatch):
    monkeypatch.setattr(trace, "MAX_OPS", 100)
    with pytest.raises(tw.TensorweldError, match="over a range or an array"):
        tw.jit(lambda x: [x + n for n in range(999)])(floats(2))


def test_a_thread_that_compiles_holds_up_no_call_whose_code_is_ready(monkeypatch):
    f, inside, released = tw.jit(lambda x: x + 1, backend="reference"), threading.Event(), threading.Event()
    for size in range(6):
        f(np.ones(size))
    compile_source = variants.compile_source

    def paused(*arguments):
        inside.set()
        assert released.wait(60)
        return compile_source(*arguments)

    monkeypatch.setattr(variants, "compile_source", paused)
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(f, np.ones(9))
        assert inside.wait(60)
        assert [f(np.ones(size)).sum() for size in range(6)] == [0, 2, 4, 6, 8, 10]
        released.set()
        assert compiling.result().sum() == 18
