"""Random numbers, clocks, iterators and side effects happen at each call, or are refused."""

import collections
import datetime
import itertools
import logging
import os
import random
import secrets
import sys
import time
import uuid
import warnings

import numpy as np
import pytest
from numpy_jit.twins import assert_same, check_script, floats

import tensorweld as tw

pytestmark = pytest.mark.filterwarnings("ignore:tensorweld runs the Python")

# What is set up; the function's body; and what to look at after each call.
EFFECTS = [
    ("np.random.seed(0)", "return x + np.random.normal(size=4)", "np.random.rand()"),
    ("from numpy.random import rand; np.random.seed(0)", "return x + rand()", "0"),
    ("pass", "np.random.seed(1); return x + np.random.rand(4)", "np.random.rand()"),
    ("r = np.random.default_rng(0)", "z = r.normal(size=4); z += x; return z", "r.random()"),
    ("r = np.random.default_rng(0)", "z = r.normal(size=5000); z[:4] += x; return np.exp(z).mean()", "0"),
    ("r = np.random.default_rng(0)", "return np.unique(r.integers(9, size=5000))[:4] * x", "0"),
    ("r = np.random.default_rng(0)", "i = np.arange(4); r.shuffle(i); return x[i]", "0"),
    ("r = np.random.default_rng(0)", "return x[: r.integers(1, 4)] if r.random() < 0.7 else -x", "0"),
    ("r = np.random.default_rng(0); draw = r.random", "return x + draw()", "0"),
    ("r = np.random.default_rng(0)", "return x + np.random.default_rng(r).random()", "0"),
    ("r = np.random.default_rng(0)", "return x + np.apply_along_axis(r.permutation, 0, np.eye(4))", "0"),
    ("r = np.random.PCG64(0)", "return x + np.random.Generator(r).random()", "0"),
    ("r = np.random.SeedSequence(0)", "return x + np.random.default_rng(r.spawn(1)[0]).random()", "0"),
    ("r = {'r': np.random.RandomState(0)}", "return x + r['r'].randn(4)", "0"),
    ("random.seed(0)", "return x + random.random() + random.gauss(0, 1)", "0"),
    ("r = random.Random(0)", "import random; return x + r.choice([1, 2, 3, 4])", "0"),
    ("r = itertools.count()", "return x + next(r)", "next(r)"),
    ("r = iter(range(99))", "return x + sum(itertools.islice(r, 2))", "0"),
    ("r = (np.ones(4) * k for k in range(9))", "return x + next(r)", "0"),
    ("r = iter(range(99))", "return x + np.fromiter(r, int, 4)", "0"),
    ("n = 0", "global n; n += 1; return x / n", "n"),
    ("n = 0.0", "global n; n += 0.5; return x / n", "n"),
    ("n = True", "global n; n = True; return x", "n, (n := False)"),
    ("W = np.ones(4)", "global V; V = W * 2; W[0] += 0; return x", "V"),
    ("L = []", "L.append((len(x), np.ones(2))); return x", "L"),
    ("L = [3, 2, 1, 0, 9]", "return x * L.pop()", "L"),
    ("L = [3, 2, 1]", "L.reverse(); return x * L[0]", "L"),
    ("L = []; add = L.append", "add(1); return x", "L"),
    ("L = list(range(2000))", "L.append(len(L)); return x", "L[-3:]"),
    ("S = set()", "S.add(len(S)); return x", "sorted(S)"),
    ("D = {'a': 0, 'b': 1}", "D['a'] += 1; D.pop('b', 0); return x", "D"),
    ("D = collections.defaultdict(list)", "D[len(D) % 2].append(1); return x", "dict(D)"),
    ("D = collections.Counter()", "D['calls'] += 1; return x", "dict(D)"),
    ("D = collections.deque()", "D.append([np.ones(1)]); return x", "list(D)"),
    ("Q = queue.Queue()", "Q.put(1); return x", "Q.qsize()"),
    ("C = types.SimpleNamespace(n=0)", "C.n += 1; return x", "C.n"),
    ("C = types.ModuleType('counts'); C.n = 0", "C.n += 1; return x * C.n", "C.n"),
    ("class C: n = 0", "C.n += 1; return x * C().n", "C.n"),
    ("class C: pass\nL = []", "L.append(C()); return x", "[type(c) is C for c in L]"),
    ("def g(seen=[]): seen.append(1); return len(seen)", "return x * g()", "g()"),
    ("def g(): g.n = getattr(g, 'n', 0) + 1; return g.n", "return x * g()", "g.n"),
    ("def make(n=0):\n def g():\n  nonlocal n; n += 1; return n\n return g\ng = make()", "return x * g()", "g()"),
    ("F = io.StringIO()", "print(x.shape, np.ones(2), file=F); return x", "F.getvalue()"),
    ("F = io.StringIO()", "np.savetxt(F, np.eye(2)); return x", "F.getvalue()"),
    ("n = 0", "global n; n += 1; raise KeyError", "n"),
    ("W = np.ones(4); add = W.__iadd__", "y = x * W; add(1); return y + x * W", "W"),
    ("pass", "return np.random.default_rng(0)", "f(x).random()"),
    ("import numpy.matlib; np.random.seed(0)", "return x + np.asarray(np.matlib.rand(4))[0]", "0"),
    ("D = {'k': 1}; g = functools.cache(lambda n: D['k'])", "D['k'] += 1; return x * g(D['k'])", "D"),
    ("D = {'k': 1}\nclass H(dict):\n def k(s): return D['k']\nh = H()", "D['k'] += 1; return x * h.k()", "D"),
    ("D = {'k': 0}; r = (D.update(k=k) for k in range(9))", "a = D['k']; next(r); return x * D['k'] + a", "D"),
    ("D = collections.deque()", "L = []; D.append(L); L.append(len(D)); return x", "list(D)"),
    ("D = {}", "D[0] = L = [np.ones(4)]; time.time(); L.append(2); L[0] += x; return x", "D"),
    ("D = collections.OrderedDict(a=1, b=2)", "D.move_to_end(next(iter(D))); D['a'] += 1; return x", "list(D.items())"),
    ("class H(dict): pass\nh = H(w=np.ones(4))", "h['w'][:] += x; return h['w'][1:]", "h['w'], np.shares_memory(f(x), h['w'])"),
    ("T = None", "global T; T = np.ones(4) if T is None else T; return T", "f(x) is T"),
]  # fmt: skip


@pytest.mark.parametrize(("setup", "body", "look"), EFFECTS)
def test_an_effect_happens_at_each_call(setup, body, look):
    call = "f(x)" if "return np.random" in body else "attempt(f, x)"
    check_script(f"{setup}\n@jit\ndef f(x): {body}\nfor step in range(4):\n {call}\n see({look})")


def test_generators_and_queues_in_the_arguments():
    check_script("""
        class Simulation:
            def __init__(self): self.rng, self.q, self.it = np.random.default_rng(0), queue.SimpleQueue(), itertools.count()
            def step(self, x, rng):
                self.q.put(next(self.it))
                return x + self.rng.normal(size=4) + rng.random()
        simulation, rng = Simulation(), np.random.default_rng(1)
        f = jit(simulation.step)
        for step in range(3):
            see(f(x, rng), simulation.q.get())
    """)


def test_scipys_random_numbers():
    pytest.importorskip("scipy")
    check_script("""
        import scipy.stats
        from scipy.spatial.transform import Rotation
        np.random.seed(0)
        frozen, r = scipy.stats.norm(1, 2), np.random.default_rng(0)
        for g in [
            lambda x: x + scipy.stats.norm.rvs(size=4), lambda x: x + frozen.rvs(random_state=r),
            lambda x: x + scipy.stats.gaussian_kde(np.arange(5.0)).resample(4)[0],
            lambda x: x + scipy.stats.uniform(0, 1).rvs(), lambda x: x + Rotation.random().as_quat(),
        ]:
            f = jit(g)
            see(f(x), f(x))
    """)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.default_rng().random(),
        lambda: np.random.Generator(np.random.PCG64()).random(),
        lambda: np.random.RandomState(None).rand(),
        lambda: (r := np.random.RandomState(0), r.seed(), r.rand())[2],
        lambda: np.random.Generator(np.random.Philox(counter=0)).random(),
        lambda: random.SystemRandom().random(),
        lambda: secrets.randbits(40),
        lambda: uuid.uuid4().int % 2**40,
        lambda: int.from_bytes(os.urandom(5)),
        lambda: time.perf_counter_ns() % 2**40,
        lambda: datetime.datetime.now().timestamp() % 1000,
    ],
)
def test_what_has_no_seed_differs_at_each_call_and_cannot_be_lowered(draw):
    f = tw.jit(lambda x: x + draw(), backend="reference")
    assert len({f(0.0) for _ in range(4)}) == 4
    with pytest.raises(tw.TensorweldError, match="a Program cannot do again"):
        f.lower(0.0)


@pytest.mark.parametrize(
    ("body", "counts"),
    [
        ("len(r.bytes(1)) * x + r.normal(size=4) * r.random()", (6, 2)),
        ("len(r.bytes(1)) * x[0] * np.exp(r.normal(size=5000)).mean()", (6, 1)),
        ("len(r.bytes(1)) * x[(i := r.integers(3)) : i + 2].sum()", (6, 1)),
        ("logging.debug(f'{x.sum()}') or logging.getLogger(__name__).debug('%s', x) or x + 1", (1, 1)),
        ("x + np.random.default_rng(3).normal(size=4)", (1, 1)),
        ("x * CACHE.setdefault(4, np.arange(4.0))", (2, 2)),
        ("x * (len(dataclasses.asdict(Options())) + (Mode.A is not Mode.B)) * Mode.A.half()", (1, 1)),
    ],
)
def test_tracing_again_does_not_compile_again(body, counts):
    script = f"""
        r, CACHE = np.random.default_rng(0), {{}}
        @dataclasses.dataclass
        class Options:
            sizes: list = dataclasses.field(default_factory=list)
        class Mode(enum.Enum):
            A, B = 1, 2
            def half(self): return np.sqrt(self.value / 4)
        f = jit(lambda x: {body})
        see(*[f(x) for _ in range(6)])
    """
    assert check_script(script, "cpu") == counts


def test_the_user_is_told_once_why_each_call_is_traced(capsys):
    f = tw.jit(lambda x: x + sys.stdout.write("called\n"), backend="reference")
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for _ in range(12):
            f(1.0)
    assert capsys.readouterr().out == "called\n" * 12
    (message,) = (str(each.message) for each in told)
    assert "because of an object of type CaptureIO at " + __file__ in message


def test_a_logger_is_followed_as_its_level_changes(caplog):
    log = logging.getLogger("tensorweld-tests")
    f = tw.jit(lambda x: log.info("size %d", len(x)) or x + 1, backend="reference")
    f(floats(2))
    with caplog.at_level(logging.INFO):
        f(floats(2)), f(floats(2))
        with pytest.raises(tw.TensorweldError, match="text made from an array"):
            tw.jit(lambda x: log.info("%s", x))(floats(2))
    assert [each.args for each in caplog.records[:2]] == [(2,), (2,)]


KEPT, RNG, COUNTER = collections.deque(), np.random.default_rng(0), itertools.count()
STEPS, SHARED = [], np.ones(4)
NOISE, POLYNOMIAL = np.vectorize(lambda v: v + RNG.random()), np.poly1d(SHARED)


def counts_in_a_class(x):
    class Tally:
        count = 0

    return tw.fori_loop(0, 3, lambda i, v: setattr(Tally, "count", Tally.count + 1), None)


def adds_to_a_table(x):
    sums = {}
    return tw.fori_loop(0, 3, lambda i, v: sums.update(n=sums.get("n", np.zeros(4)) + 1), None)


def writes_then_asks(x):
    SHARED[:] = x
    return POLYNOMIAL(2.0)


def counts_in_a_loop(x):
    count = 0

    def step(i, v):
        nonlocal count
        count += 1
        return v * count

    return tw.fori_loop(0, 3, step, x)


def notes_in_a_branch(x):
    taken = {}
    tw.cond(x[0] > 0, lambda: taken.update(yes=True), lambda: None)
    return len(taken)


def advances_in_a_loop(x):
    steps = iter(range(9))
    return tw.while_loop(lambda v: v < 9, lambda v: v + next(steps) + 1, x[0])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x if str(x[0]) == "0.0" else -x, "text made from an array"),
        (lambda x: len(f"{x[x > 0]!r}"), "text made from an array"),
        (lambda x: KEPT.append((0, x + 1)), "lives outside"),
        (lambda x: tw.fori_loop(0, 3, lambda i, v: v + next(COUNTER), x), "would happen once"),
        (lambda x: tw.fori_loop(0, 3, lambda i, v: STEPS.append(1), None), "changes `STEPS"),
        (lambda x: tw.fori_loop(0, 3, lambda i, v: v + NOISE(np.zeros(4)), x), "in its second step"),
        (counts_in_a_class, "changes `counts_in_a_class.<locals>.Tally`"),
        (adds_to_a_table, "changes an object of type dict"),
        (writes_then_asks, "would not see what was written to `SHARED`"),
        (counts_in_a_loop, "changes `count`"),
        (notes_in_a_branch, "changes an object of type dict"),
        (advances_in_a_loop, "advance only once"),
    ],
)
def test_what_cannot_happen_each_time_is_refused(function, words):
    with pytest.raises(tw.TensorweldError, match=words) as caught:
        tw.jit(function, backend="reference")(floats(4))
    assert caught.value.where.file == __file__
    assert_same((list(KEPT), STEPS), ([], []))


def test_a_loop_body_may_fill_a_cache_and_use_its_own_state():
    check_script("""
        TABLES = {}
        class Grid:
            @functools.cached_property
            def spacing(self): return 0.5
        def table(n):
            if n not in TABLES: TABLES[n] = np.arange(float(n))
            return TABLES[n]
        @jit
        def f(x, grid):
            def step(i, carry):
                terms = [np.random.default_rng(0).random()]
                terms.append(grid.spacing)
                carry["v"] = carry["v"] * sum(terms) + table(4)
                return carry
            return tw.fori_loop(0, 3, step, {"v": x})
        grid = Grid()
        see(f(x, grid), f(x, grid), TABLES, vars(grid))
    """)


def test_a_loop_body_may_read_foreign_objects_and_set_itself_up():
    check_script("""
        import statistics
        class Settings(dict): pass
        SETTINGS, MASKED, TABLE, MEMO = Settings(k=2.0), np.ma.array([1.0, 2, 3, 4], mask=[0, 1, 0, 0]), None, {}
        def step(i, v):
            global TABLE
            TABLE = np.arange(4.0) if TABLE is None else TABLE
            v = v * SETTINGS.get("k") + MASKED.filled(0) + TABLE + MEMO.setdefault(3, 6.0)
            return v * statistics.mean([1, 2]) if os.environ.get("TW_TEST_ABSENT") is None else v
        f = jit(lambda x: tw.fori_loop(0, 3, step, x))
        see(f(x), f(x), TABLE, MEMO)
    """)


def test_threads_lose_no_effect():
    check_script("""
        import concurrent.futures, threading
        LOG, COUNT, LOCK = [], 0, threading.Lock()
        @jit
        def f(x, n):
            global COUNT
            LOG.append(n)
            time.sleep(0.002)
            with LOCK:
                COUNT += 1
            return x * 2
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: f(x, n), range(12)))
        see(sorted(LOG), COUNT)
    """)


def test_assignments_before_an_error_stay():
    check_script("""
        state = types.SimpleNamespace(calls=0)
        @jit
        def f(state, x):
            state.calls += 1
            raise ValueError(f"{x} is no good")
        attempt(f, state, x)
        see(state.calls)
    """)
