"""Random draws are made by the program, with NumPy's numbers, and leave NumPy's state."""

import copy
import threading

import numpy as np
import pytest
from numpy_jit.twins import assert_same, check_script, counting_traces

import tensorweld as tw
from tensorweld.runtime.native import draws, generators

pytestmark = pytest.mark.filterwarnings("ignore:tensorweld runs the Python")

BITS = [np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64]
SPANS = [(3, 4), (0, 64), (-5, 6), (0, 3 << 30), (0, 1 << 32), (-7, 1 << 32), (-(1 << 63), (1 << 62) + 9)]


def state_of(r):
    return r.get_state(legacy=False) if isinstance(r, np.random.RandomState) else r.bit_generator.state


def native_draws(r, width):
    integers = r.randint if isinstance(r, np.random.RandomState) else r.integers
    found = [
        r.random(),
        r.normal(1.0, width),
        r.standard_normal((3, 2333)),
        r.uniform(-1, width),
        r.choice(7),
    ]
    found += [r.standard_normal(2), r.exponential(width), r.exponential(size=3000), r.uniform(size=700)]
    return found + [integers(*span, size) for span in SPANS for size in (None, 701)]


@pytest.mark.parametrize("kind", [np.random.Generator, np.random.RandomState])
def test_native_draws_have_numpys_very_bits_and_are_traced_once(kind):
    f, traces = tw.jit(native_draws), []
    with counting_traces(traces):
        for seed, bits in enumerate(BITS):
            ours, theirs = kind(bits(seed)), kind(bits(seed))
            for width in 0.5, 2.0, 3.0:
                got, wanted = f(ours, width), native_draws(theirs, width)
                assert list(map(type, got)) == list(map(type, wanted))
                np.testing.assert_equal(got, wanted)
                np.testing.assert_equal(state_of(ours), state_of(theirs))
    assert (len(traces), f.compilations) == (1, 1)


def test_this_numpy_has_the_layouts_that_native_draws_are_written_for():
    engines = [generators._engine(bits).name for bits in BITS[:3]]
    assert engines == ["MT19937", "PCG64", "OTHER"]
    assert all(map(generators.is_native, ("polar", "normal", "exponential")))
    for shape in generators.ZIGGURATS.values():
        assert shape.table()[:, 1].mean() > 0.97 * 2**shape.size_bits


def test_numpy_is_called_if_its_layout_is_unknown(monkeypatch):
    monkeypatch.setattr(generators, "spare_offset", lambda: None)
    monkeypatch.setattr(draws, "resolve", None)
    ours, theirs = np.random.RandomState(0), np.random.RandomState(0)
    assert_same(tw.jit(lambda r: [r.randn(3), r.randn()])(ours), [theirs.randn(3), theirs.randn()])


SHARED = """beta(k, 2), binomial(9, 0.3, 3), chisquare(x), dirichlet(x, 2), f(k, 3), gamma(x, k, (2, 4)),
geometric(0.2), gumbel(), hypergeometric(5, 4, 3), laplace(x), logistic(), lognormal(0, k), logseries(0.5),
multinomial(9, x / 10), multivariate_normal(x, np.eye(4), 3), negative_binomial(3, 0.5), normal(x, k),
noncentral_chisquare(k, 1), noncentral_f(3, 4, k), pareto(k), poisson(x[1]), power(k), rayleigh(), zipf(k),
standard_cauchy(), standard_exponential(), standard_gamma(k), standard_t(k), triangular(0, k, 9), wald(1, k),
uniform(x, 9), vonmises(0, k), weibull(k), random(()), normal(size=0), permutation(5), permutation(x),
choice(x), choice(x, (2, 3)), choice([-1, 1]), choice(4, p=x / 10), choice(x, 2, replace=False), choice(9, 2)"""
OWN = {
    "np.random": "rand(), rand(2, 3), randn(), randn(3), randint(5), randint(x.astype(int)), seed(4), rand(), "
    "randint(9, dtype=np.int8), randint(9, dtype=np.int64), randint(2, size=3, dtype=bool), random_sample(2)",
    "np.random.default_rng(0)": "integers(5), integers(1, 2, 9, endpoint=True), integers(9, dtype=int), "
    "integers(9, size=3, dtype=np.uint8), random(dtype=np.float32), standard_normal(3, np.float32), "
    "choice(np.outer(x, x)), permuted(np.outer(x, x), axis=1), permutation(np.outer(x, x), axis=1), "
    "multivariate_hypergeometric([3, 4], 2), random(out=np.empty(3)), standard_exponential(method='inv')",
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("source", OWN)
def test_every_method(source, backend):
    calls = f"{SHARED}, {OWN[source]}".replace("\n", " ").replace("), ", "), r.").replace("r.3)", "3)")
    script = f"""
        np.random.seed(0)
        r = {source}
        @jit
        def f(x, k):
            y = x.copy()
            r.shuffle(y[1:])
            return y, r.{calls.replace("r.axis", "axis")}
        see(f(x, 2.0), f(x, 3.0), r.random())
    """
    assert check_script(script, backend) == (1, 1)


@pytest.mark.parametrize(
    "script",
    [
        """
        np.random.seed(0)
        @jit
        def ising(s, beta):
            n = len(s)
            for _ in range(300):
                i, j = np.random.randint(0, n), np.random.randint(n)
                de = 2 * s[i, j] * (s[(i + 1) % n, j] + s[i, j - 1])
                if de <= 0 or np.random.random() < np.exp(-beta * de):
                    s[i, j] = -s[i, j]
                beta = np.sqrt(abs(beta * np.random.randn()))
            return s
        see(ising(np.ones((5, 5), int), 0.1), np.random.randn())
        np.random.seed(0)
        see(ising(np.ones((5, 5), int), 0.2), np.random.randn())
        """,
        """
        class Walk:
            def __init__(self): self.rng, self.at = np.random.default_rng(0), 0.0
            def leave(self):
                while abs(self.at) < 9:
                    self.at += self.rng.normal() + self.rng.poisson(0.1)
                self.at = self.at / 9
                return self.rng
        walk, leave = Walk(), jit(Walk.leave)
        see(leave(walk) is walk.rng, walk.at)
        walk.rng = np.random.Generator(np.random.SFC64(1))
        see(leave(walk) is walk.rng, walk.at, walk.rng.random())
        """,
        """
        @jit
        def f(x):
            rng = np.random.default_rng(3)
            x = x * rng.random()
            return tw.fori_loop(0, 50, lambda i, v: v + rng.normal(size=4), x), rng.integers(99)
        see(f(x), f(x))
        """,
        """
        @jit
        def f(seed):
            a, b = np.random.default_rng(0).spawn(2)
            c = np.random.default_rng(seed)
            total = tw.fori_loop(0, 50, lambda i, v: v + a.random() - b.random() * c.random(), 0.0)
            return total, np.random.Generator(np.random.PCG64(3)).random()
        see(*map(f, np.arange(3)))
        """,
        """
        r = np.random.default_rng(0)
        f = jit(lambda x, a, b: tw.cond(x[0] > 0, a.random, r.normal) + np.random.default_rng(b).random())
        see(f(x, r, r), f(-x, r, np.random.default_rng(1)), r.random())
        """,
        """
        r = np.random.default_rng(0)
        @jit
        def f(x, n):
            for i in range(99):
                x[r.integers(n)] += r.normal(0, x[0])
        for n, first in (4, 1e-9), (9, 1e-9), (0, 1.0), (4, -1.0):
            attempt(f, np.full(4, first), np.int64(n))
            see(r.bit_generator.state)
        """,
    ],
)
def test_loops_branches_and_errors(script):
    assert check_script(script, "cpu") == (1, 1)


def test_a_generator_with_no_seed_is_new_at_each_call():
    f, traces = tw.jit(lambda: np.random.default_rng().random()), []
    with counting_traces(traces):
        assert len({f() for _ in range(4)}) == 4
    assert len(traces) == 1


def test_sizes_may_be_symbolic():
    script = """
        r = np.random.default_rng(0)
        @jit
        def f(x):
            y = x + r.normal(size=x.shape) + r.gamma(x + 1) + r.choice(x)
            for i in range(len(x)):
                y[:i] += r.random(i)
            return y
        see(*(f(np.arange(float(n))) for n in (40, 50, 60, 45)), r.random())
    """
    assert check_script(script, "cpu") == (2, 2)


def test_a_program_that_starts_again_neither_draws_nor_prints_twice():
    script = """
        r, log = np.random.RandomState(0), io.StringIO()
        @jit
        def f(mean):
            print("mean", mean, file=log)
            z = r.randn(r.poisson(mean))
            print(len(z), file=log)
            return z.sum() if len(z) < 50 else z[-1]
        see(*map(f, (9.0, 12.0, 90.0, 9000.0, 10.0)), r.randn(), log.getvalue())
    """
    assert check_script(script, "cpu")[0] < 5


@pytest.mark.parametrize(
    ("body", "is_traced_once"),
    [
        ("return [x, -x, 2 * x][r.integers(3)] + r.random()", False),
        ("return x + len(r.choice(['a', 'bc'])) + r.random()", False),
        (
            "a = r.random(); s = r.bit_generator.state['state']['state'] % 9; return x + a + s + r.random()",
            False,
        ),
        ("global n; n += r.random() < 2; return tw.fori_loop(0, 9, lambda i, v: v + r.random(), x)", False),
        ("time.time(); y = tw.fori_loop(0, 9, lambda i, v: v + r.random(), x); time.time(); return y", False),
        ("return x + r.random() + copy.deepcopy(r).random()", False),
        ("return x + [r.random() for _ in (0,) * 300][-1]", False),
        ("r.random(); raise KeyError", False),
        ("return x + draw()", True),
    ],
)
def test_what_python_must_see_is_drawn_while_tracing(body, is_traced_once):
    script = f"""
        r, n = np.random.default_rng(0), 0
        draw = r.normal
        @jit
        def f(x): {body}
        for _ in range(4): attempt(f, x)
        see(r.random(), n)
    """
    assert (check_script(script)[0] == 1) == is_traced_once


def test_python_may_not_overtake_a_compiled_draw():
    def f(r):
        total = tw.while_loop(lambda v: v < 9, lambda v: v + r.random(), 0.0)
        return total, r.bytes(1)

    with pytest.raises(tw.TensorweldError, match="before an earlier draw"):
        tw.jit(f)(np.random.default_rng(0))


def test_threads_share_a_generator_without_losing_a_draw():
    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    f = tw.jit(lambda: tw.fori_loop(0, 100_000, lambda i, v: v + ours.random(), 0.0))
    threads = [threading.Thread(target=lambda: [f() for _ in range(20)]) for _ in range(3)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    theirs.bit_generator.advance(6_000_000)
    assert state_of(ours) == state_of(theirs)


def noisy(x, r):
    for i in range(99):
        x = x + r.normal() + r.gamma(2.0)
        print(i, x)
    return x


def test_explain_neither_draws_nor_prints_and_lower_refuses(capsys):
    r, f = np.random.default_rng(0), tw.jit(noisy)
    before = copy.deepcopy(state_of(r))
    assert "k0" in f.explain(np.ones(3), r).details()
    with pytest.raises(tw.TensorweldError, match="a Program cannot do again"):
        f.lower(np.ones(3), r)
    assert (state_of(r), capsys.readouterr().out) == (before, "")
