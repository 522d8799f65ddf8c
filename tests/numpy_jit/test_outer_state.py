"""A compiled function follows all that it reads from outside its arguments, and is not traced for the rest."""

import gc
import math
import sys
import weakref

import numpy as np
import pytest
from numpy_jit.twins import assert_same, check_script, floats

import tensorweld as tw

# What is set up; the function's result; and a change, which is made between calls.
CHANGES = [
    ("K = 1.0", "x * K", "K = 5.0"),
    ("K = 0.0", "1 / (x * K)", "K = -0.0"),
    ("K = 1", "x.astype(int) * K", "K = 1.0"),
    ("K = np.float32(2)", "x * K", "K = np.float32(3)"),
    ("K = 'sum'", "getattr(np, K)(x)", "K = 'max'"),
    ("K = (2, 2)", "x.reshape(K)", "K = (1, 4)"),
    ("K = np.float32", "x.astype(K)", "K = np.int8"),
    ("K = None", "x if K is None else x * K", "K = 3"),
    ("K = 1", "x * K", "del K"),
    ("pass", "abs(-x)", "abs = np.negative"),
    ("pass", "x * globals().get('K', 1)", "K = 4"),
    ("K = 2", "eval('x * K')", "K = 4"),
    ("W = np.ones(4)", "x * W", "W *= 5"),
    ("W = np.ones(4)", "x * W", "W = np.ones((2, 4), np.float32)"),
    ("W = np.ones(4)", "x * W[0] + W.sum()", "W[0] = 7"),
    ("W = np.ones(4)", "x if W[0] > 1 else -x", "W[0] += 0.5"),
    ("W = np.ones(70000)", "x if W.sum() > 70000 else -x", "W[9] += 0.5"),
    ("W = np.ones(4)", "x * len(W)", "W = np.ones(5)"),
    ("W = np.eye(4)", "np.linalg.eigvals(W).real * x", "W[1, 1] = 3"),
    ("W = np.eye(4)", "x * np.array(W.tolist()).sum()", "W[1, 1] += 3"),
    ("W = np.arange(16.0).reshape(4, 4).T", "x @ W, W[1]", "W[0, 1] += 3"),
    ("B = np.arange(16.0); W = B[::-4]", "x * W", "B += 1"),
    ("B = np.ones(4); W = B[:]; W.flags.writeable = False", "x * W", "B += 1"),
    ("I = np.array([0, 2])", "x[I]", "I += 1"),
    ("I = np.array([1, 2, 0, 1])", "np.repeat(x, I), np.bincount(I, x)", "I[0] += 1"),
    ("M = np.array([True, False, True, False])", "x[M], np.sort(x[~M])", "M[1] = not M[1]"),
    ("N = np.array([2, 3])", "np.zeros(N) + x[0], [x * i for i in range(N[0])]", "N += 1"),
    ("S = np.array(['a', 'b'])", "x * (S == 'a').sum()", "S[1] = 'a'"),
    ("S = np.ones(1, [('a', 'f8')])", "x * S['a']", "S['a'] += 1"),
    ("D = {'a': 1.0}", "x * D['a']", "D['a'] += 1"),
    ("D = {}", "x * D.get('a', 1) + ('b' in D)", "D['a' if not D else 'b'] = 3"),
    ("D = {'a': 1}", "x * sum(D.values()) + len(D)", "D[len(D)] = 3"),
    ("D = {'a': 1, 'b': 2}", "x * next(iter({**D}.values()))", "D = dict(reversed(D.items()))"),
    ("D = {'axis': 0}", "np.sum(x[None], **D)", "D['axis'] = 1"),
    ("D = {'a': {'b': [np.ones(4)]}}", "x * copy.deepcopy(D)['a']['b'][0]", "D['a']['b'][0] += 1"),
    ("D = dict.fromkeys(range(200), 1)", "x * D[7] + sum(D.values())", "D[150] += 1"),
    ("D = collections.OrderedDict(a=1)", "x * D['a']", "D['a'] += 1"),
    ("D = collections.Counter(a=1)", "x * D['a']", "D['a'] += 1"),
    ("D = types.MappingProxyType(E := {'a': 1})", "x * D['a']", "E['a'] += 1"),
    ("L = [1.0]", "x * sum(L)", "L.append(2.0)"),
    ("L = list(range(100))", "x * np.array(L)[50]", "L[50] += 1"),
    ("L = [(np.ones(4), 1.0)]", "sum(x * w + b for w, b in L)", "L = [(w + 1, b + 1) for w, b in L]"),
    ("L = collections.deque([1])", "x * sum(L)", "L.append(2)"),
    ("L = bytearray(b'a')", "x * L[0]", "L[0] += 1"),
    ("S = {1}", "x * (2 in S)", "S ^= {2}"),
    ("C = types.SimpleNamespace(k=1)", "x * C.k", "C.k += 1"),
    ("C = argparse.Namespace()", "x * getattr(C, 'k', 1)", "C.k = 3"),
    ("C = argparse.Namespace(k=1)", "x * sum(vars(C).values())", "C.j = 3"),
    ("C = types.SimpleNamespace(k=1)", "x * (C == types.SimpleNamespace(k=1))", "C.k += 1"),
    ("C = types.ModuleType('settings'); C.k = 1", "x * C.k", "C.k += 1"),
    ("C = types.ModuleType('settings')", "x * hasattr(C, 'k')", "C.k = 1"),
    ("C = dataclasses.make_dataclass('C', ['k'], slots=True, namespace={'__module__': __name__})(1)", "x * C.k", "C.k += 1"),
    ("os.environ['TW_TEST_K'] = '1'", "x * int(os.environ['TW_TEST_K'])", "os.environ['TW_TEST_K'] += '1'"),
    ("P = np.poly1d([1.0, 2.0])", "P(x)", "P.coeffs[0] += 1"),
    ("def g(v): return v + 1", "g(x)", "def g(v): return v + 2"),
    ("def g(v): return v + 1", "g(x)", "g.__code__ = (lambda v: v + 2).__code__"),
    ("def g(v, k=1, *, j=1): return v * k + j", "g(x)", "g.__defaults__ = (2,); g.__kwdefaults__['j'] += 1"),
    ("def g(v): return v * g.k\ng.k = 1", "g(x)", "g.k += 1"),
    ("def g(v): return v * getattr(g, 'k', 1)", "g(x)", "g.k = 3"),
    ("K = 1; g = jit(lambda v: v * K)", "g(x)", "K += 1"),
    ("W = np.ones(4); g = functools.partial(np.multiply, W)", "g(x)", "W += 1"),
    ("D = {'a': 1}; g = D.get", "x * g('a')", "D['a'] += 1"),
    ("K = 1; g = np.vectorize(lambda v: v * K)", "x * g(np.ones(4))", "K += 1"),
    ("K = 1; g = np.frompyfunc(lambda v: v * K, 1, 1)", "x * g(2)", "K += 1"),
    ("K = 1; g = functools.cache(lambda n: np.ones(n) * K)", "x * g(4)", "K += 1; g.cache_clear()"),
    ("g = functools.cache(lambda n: np.ones(n))", "x * g(4)", "g(4)[0] += 1"),
    ("g = functools.singledispatch(lambda v: v)", "g(x)", "g.register(np.ndarray, lambda v: -v)"),
    ("K = 1\n@contextlib.contextmanager\ndef g(): yield K", "x * g().__enter__()", "K += 1"),
    ("class A: k = 1", "x * A.k", "A.k += 1"),
    ("class A: pass", "x * getattr(A, 'k', 1)", "A.k = 3"),
    ("class A: k = np.ones(4)\nclass B(A): pass\nb = B()", "x * b.k", "B.k = B.k + 1"),
    ("class A: k = 1\na = A()", "x * a.k", "a.k = 3"),
    ("class A: k = 1\nclass B: k = 2\na = A()", "x * a.k", "a.__class__ = B"),
    ("class A:\n def __call__(s, v): return v\na = A()", "a(x)", "A.__call__ = lambda s, v: -v"),
    ("class A:\n def f(s): return 1\nclass B(A):\n def f(s): return super().f()", "x * B().f()", "A.f = lambda s: 2"),
    ("class A:\n k = property(lambda s: K)\nK = 1; a = A()", "x * a.k", "K += 1"),
    ("class A:\n def __getattr__(s, n): return s.d[n]\na = A(); a.d = {'k': 1}", "x * a.k", "a.d['k'] += 1"),
    ("class A(dict):\n def f(s): return s['k'] * K\nK = 1; a = A(k=1)", "x * a.f()", "K += 1; a['k'] += 1"),
    ("class A(enum.Enum):\n B = 1\n def f(s): return K\nK = 1", "x * A.B.f()", "K += 1"),
    ("class A(typing.NamedTuple):\n w: object\n def f(s): return s.w * K\nK = 1; a = A(x * 2)", "x * a.f()", "K += 1; a.w[0] += 1"),
    ("class A: pass\na = b = A()", "x * (a is b) + (a == b) + (a in [b]) + (a in {b})", "b = A()"),
    ("class A: pass\na, b = A(), A(); D = {a: 1, b: 2}", "x * D[a]", "a, b = b, a"),
    ("def g(): pass\ndef h(): pass\nD = {g: 1, h: 2}; S = {g}", "x * D.get(g, 0) + (g in S)", "g, h = h, g"),
    ("K = dataclasses.make_dataclass('K', ['n'], frozen=True, namespace={'__module__': __name__}); D = {}", "x * D.get(K(1), 1)", "D[K(1)] = 3"),
    ("class A: pass\nD = {(A, A): 1}", "x * D[A, A]", "D[A, A] += 1"),
    ("class A: k: int = 1", "x * len(A.__annotations__) * sum(v for k, v in vars(A).items() if k == 'k')", "A.k += 1"),
    ("class A: __slots__ = ('k',)\na = A(); a.k = 1", "x * sum(getattr(a, k) for k in a.__slots__)", "a.k += 1"),
    ("class A: pass\na = A()", "x if a else -x", "A.__len__ = lambda s: 0"),
    ("class A: pass\nKEPT = []", "x * len(A.__subclasses__())", "KEPT.append(type('B', (A,), {}))"),
    ("class A(Exception): k = 1", "x * A.k", "A.k += 1"),
    ("class A(enum.IntEnum):\n B = 2\n def f(s): return sum(L[m] for m in A)\nL = [0, 0, 1]", "x * A.B * A['B'].f() * len(A)", "L[2] += 1"),
    ("class A(enum.Enum):\n B = 2\n def __init__(s, v): s.w = np.ones(4)", "x * A.B.w", "A.B.w += 1"),
    ("class M(type):\n k = property(lambda c: K)\nclass A(metaclass=M): pass\nK = 1", "x * A.k", "K += 1"),
    ("class M(type):\n one = {}\n def __call__(c): return M.one.setdefault(c, type.__call__(c))\nclass A(metaclass=M): k = 1\nA()", "x * A().k", "A().k += 1"),
    ("class M(type):\n def __init__(c, *_): R[0] = c\nR = {}\nclass A(metaclass=M): k = 1", "x * A.k", "R[0].k += 1"),
    ("class A(dict): __getattr__ = dict.__getitem__\na = A(k=1)", "x * a.k", "a['k'] += 1"),
    ("class A:\n def __getattribute__(s, n): return super().__getattribute__(n.replace('j', 'k'))\na = A(); a.k = 1", "x * a.j", "a.k += 1"),
    ("class V:\n def __set__(s, a, v): vars(a)['k'] = v\nclass A: k = V()\na = A(); a.k = 1", "x * a.k", "a.k += 1"),
    ("class A:\n @functools.singledispatchmethod\n def f(s, v): return 0\n f.register(np.ndarray, lambda s, v: v * K)\nK = 1", "A().f(x)", "K += 1"),
    ("class A(float): pass\nK = A(2)", "x * K", "K = A(K + 1)"),
    ("C = types.ModuleType('settings'); C.k = 1", "x * vars(C)['k'] * sum(n[0] == 'k' for n in dir(C))", "C.k2 = C.k = 2"),
    ("def g(v): o = np.zeros(4); o[:] = v; return o", "globals()['g'](x)", "g = np.negative"),
    ("import fractions; K = 0.5", "x * fractions.Fraction(K).denominator", "K /= 2"),
    ("I = np.array([1, 3])", "x[I[0] : I[0] + 2]", "I += 1"),
    ("g = functools.lru_cache(1)(lambda n: lambda v: v * n)", "g(1)(x) + g(2)(x)", "pass"),
]  # fmt: skip


@pytest.mark.parametrize(("setup", "result", "change"), CHANGES)
def test_a_change_is_followed(setup, result, change):
    repeat = "" if change.startswith("del") else f"{change}\nattempt(f, x)\n{change}\nattempt(f, x)"
    check_script(
        f"{setup}\nf = jit(lambda x: ({result}))\nsee(f(x), f(x))\n{change}\nattempt(f, x)\n{repeat}"
    )


def test_closures_defaults_and_what_arguments_reach():
    check_script("""
        def make():
            k, w = 1, np.ones(4)
            def change():
                nonlocal k
                k += 1
                w[0] += 1
            return (lambda x, w=w: x * k + w), change
        class Layer:
            gain = 1
            def __init__(self):
                self.w = np.ones(4)
                self.forward = lambda x: x * self.w * self.gain
        g, change = make()
        layer, f, apply = Layer(), jit(g), jit(lambda x, h: h(x))
        through = jit(lambda x, layer: layer.forward(x))
        for step in range(3):
            see(f(x), apply(x, g), apply(x, layer.forward), through(x, layer))
            change()
            layer.w = layer.w + 1
            Layer.gain += 1
    """)


def test_a_function_that_calls_itself_through_its_closure():
    check_script("""
        def make():
            @jit
            def halve(x, n):
                return x * K if n == 0 else halve(x / 2, n - 1)
            return halve
        f = make()
        for K in 1, 2:
            see(f(x, 2))
    """)


def test_an_object_that_is_called_follows_its_class():
    check_script("""
        class Scale:
            def __call__(self, v): return v * 2
        f = jit(Scale())
        see(f(x))
        Scale.__call__ = lambda self, v: v * 5
        see(f(x))
    """)


def test_a_scipy_object_is_asked_at_each_call():
    pytest.importorskip("scipy")
    check_script("""
        from scipy.interpolate import CubicSpline
        table = CubicSpline([0.0, 1.0], [1.0, 1.0])
        f, g = jit(lambda x: x * table(0.5)), jit(lambda x, t: x * t(0.5))
        for step in range(3):
            see(f(x), g(x, table))
            table.c += 1
    """)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_arrays_are_inputs_and_what_is_not_read_is_not_guarded(backend):
    script = """
        class Model:
            def __init__(self):
                self.layers, self.history = [(np.ones((4, 4)), np.zeros(4)), (np.eye(4).T[::-1], np.ones(4))], []
                self.step, self.rng, self.log = 0, np.random.default_rng(), logging.getLogger("quiet")
            def unused(self, file=sys.stdout): return time.time()
        model, state = Model(), {"w": np.ones((4, 4)).T, "count": 0, "file": sys.stdout}
        @jit
        def f(x):
            model.log.debug("%s", x)
            for w, b in model.layers:
                x = np.tanh(x @ w.T * len(b) + b[::-1].reshape(1, 4))
            return x @ state["w"]
        for step in range(10):
            see(f(x))
            model.layers = [(w, b + 1) for w, b in model.layers]
            model.layers[0][0][0, 0] -= 0.1
            model.step += 1
            model.history.append(step)
            state = {**state, "w": state["w"] * 0.5, "count": step}
    """
    assert check_script(script, backend) == (1, 1)


@pytest.mark.parametrize(
    ("setup", "result", "change", "counts"),
    [
        ("K = 1.0", "x * math.sqrt(K)", "K += 1", (2, 2)),
        ("K = types.SimpleNamespace(k=np.int64(1))", "x * K.k", "K.k += 1", (2, 2)),
        ("W = np.ones(4)", "x * (W * 2).sum()", "W += 1", (2, 2)),
        ("W = np.ones(70000)", "x * (W * 2).sum()", "W += 1", (1, 1)),
        ("I = np.arange(4)", "x[I]", "I[:] = np.roll(I, 1)", (2, 2)),
        ("K = 1", "x * K", "K += 1", (6, 2)),
        ("L = [1.0]", "x * L[-1]", "L.append(L[-1] + 1)", (6, 2)),
        ("K = True", "x if K else -x", "K = not K", (2, 2)),
        ("K = 2", "tw.fori_loop(0, 3, lambda i, v: tw.cond(v[0] > 0, lambda: v * K, lambda: v), x)", "K += 1", (6, 2)),
    ],
)  # fmt: skip
def test_what_keeps_changing_is_not_compiled_each_time(setup, result, change, counts):
    script = f"{setup}\nf = jit(lambda x: {result})\nfor step in range(6):\n see(f(x))\n {change}"
    assert check_script(script, "cpu") == counts


def test_a_global_that_keeps_changing_is_named():
    scope = {"__name__": __name__, "STEP": 0}
    f = tw.jit(eval("lambda x: x * STEP", scope), backend="reference")
    with pytest.warns(RuntimeWarning, match=r"`STEP` keeps changing \(0, 1, 2"):
        for scope["STEP"] in range(9):
            f(floats(2))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_outer_arrays_are_written_and_returned_as_in_numpy(backend):
    script = """
        W, T, COUNTS, D = np.ones(4), np.zeros((2, 4)).T, np.zeros(3, int), {"k": [1]}
        @jit
        def f(x):
            global W
            W -= 0.1 * x
            T[:, 0] += W
            tw.fori_loop(0, 3, lambda i, _: COUNTS.__setitem__(i, COUNTS[i] + i), None)
            return W, T[1:], D, W.sum()
        for step in range(3):
            w, t, d, total = f(x)
            t[0] += 1
            see(w is W, d is D, total, W, T, COUNTS)
    """
    assert check_script(script, backend) == (1, 1)


def test_an_argument_that_is_also_a_global_is_one_object():
    check_script("""
        class State: pass
        STATE, other, U = State(), State(), np.ones(4)
        STATE.v = other.v = np.zeros(4)
        @jit
        def f(state, u):
            state.v = state.v + 1
            u += 1
            return STATE.v + U, state is STATE, u is U
        for state, u in (other, x), (STATE, U), (STATE, U), (other, x), (STATE, x):
            see(f(state, u), STATE.v, other.v, U)
        g = jit(lambda u: u if U[0] > 0 else -u)
        see(g(U))
        U *= -1
        see(g(U), g(x))
        h = jit(lambda u: np.add(u, 1, out=u).sum() + U.sum())
        see(h(x), h(U), h(x))
    """)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_writing_to_a_view_of_a_global_that_is_read_is_refused(dtype):
    table = np.ones(4, dtype)

    def f(u):
        u += 1
        return u * table[:3]

    with pytest.raises(tw.TensorweldError, match="overlaps `table`"):
        tw.jit(f)(table[1:])
    assert_same(table, np.ones(4, dtype))


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_one_part_of_a_global_may_be_written_while_the_rest_is_read(dtype):
    check_script(f"""
        U = np.arange(12, dtype="{dtype}").reshape(4, 3)
        @jit
        def f(inner):
            inner += U[0]
            inner *= U[-1, 1]
            return inner.sum() + U[-1].sum()
        for _ in range(3):
            attempt(f, U[1:-1])
            attempt(np.copy, U)
            U[0] += 1
    """)


def test_a_reloaded_module_is_followed(tmp_path, monkeypatch):
    import importlib

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "edited_helpers.py").write_text("def scale(x): return x * 2\n")
    helpers = importlib.import_module("edited_helpers")
    f = tw.jit(lambda x: helpers.scale(x), backend="reference")
    assert f(1.0) == 2
    (tmp_path / "edited_helpers.py").write_text("def scale(x): return x * 30\n")
    importlib.reload(helpers)
    assert f(1.0) == 30
    del sys.modules["edited_helpers"]


def test_lower_takes_outer_state_as_constants():
    w = floats(3)
    program = tw.jit(lambda x, y: (x * w + y, w)).lower(w, w)
    assert repr(program) == "<tensorweld.Program(x: f64[3], y: f64[3])>"
    before, ones = w.copy(), np.ones(3)
    w += 1
    assert_same(tw.compile(program)(ones, ones * 2), (before + 2, before))
    with pytest.raises(tw.TensorweldError, match="outside the function"):
        tw.jit(lambda x: w.__setitem__(0, x)).lower(1.0)


def test_no_array_is_kept_alive():
    state = {"w": floats(5000), "unused": floats(3)}
    f, x = tw.jit(lambda x: x * state["w"]), floats(5000, seed=1)
    gc.disable()
    try:
        f(x)
        references = [weakref.ref(each) for each in (x, *state.values(), f)]
        state.clear()
        del x
        assert [each() is None for each in references] == [True, True, True, False]
        del f
        assert references[-1]() is None
    finally:
        gc.enable()


def test_a_patch_of_numpy_or_the_standard_library_is_followed(monkeypatch):
    f, x = tw.jit(lambda x: np.sinh(x) * math.tau + np.linalg.norm(x), backend="reference"), floats(4)
    for patch in (np, "sinh", np.cosh), (math, "tau", 6), (np.linalg, "norm", lambda x: x.max()):
        f(x)
        monkeypatch.setattr(*patch)
        assert_same(f(x), f.__wrapped__(x))
