"""Python's numbers, `is`, np.errstate, stores and returned views give NumPy's result or its error."""

import itertools
import math
import platform

import numpy as np
import pytest
from numpy_jit.twins import check_script

import tensorweld as tw

INTEGERS = "[0, 1, -1, 2, -7, 63, 64, 2**31, 2**53 + 1, 2**62, 2**63 - 1, -(2**63)]"
FLOATS = "[0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 800.0, 2.0**53, 1e308, math.inf, -math.inf, math.nan]"


def each_pair(expression, left, right):
    """Python's outcome and ours, with `a` and `b` made from arrays."""
    scope = {"math": math, "__name__": __name__}
    f = eval(f"lambda u, v: (lambda a, b: {expression})(u.item(), v.item())", scope)
    compiled = tw.jit(f, backend="reference")
    for a, b in itertools.product(eval(left, scope), eval(right, scope)):
        if type(a) is type(b) is int and b > 999 and ("**" in expression or "<<" in expression):
            continue  # Python would fill the memory.
        outcomes = []
        for function in f, compiled:
            try:
                outcomes.append(function(np.array(a), np.array(b)))
            except (ArithmeticError, ValueError, TypeError) as error:
                outcomes.append(error)
        yield (a, b), *outcomes


OPERATORS = [
    "a + b",
    "a - b",
    "a * b",
    "a / b",
    "a // b",
    "a % b",
    "a ** b",
    "a < b",
    "a == b",
    "-a",
    "abs(a)",
]
FUNCTIONS = "sqrt exp log log1p log2 asin acosh atanh sin cosh lgamma floor"


@pytest.mark.parametrize(
    ("expression", "left", "right"),
    [
        *((text, *pair) for text in OPERATORS for pair in [(INTEGERS, INTEGERS), (FLOATS, FLOATS), (INTEGERS, FLOATS)]),
        *((text, INTEGERS, INTEGERS) for text in ["a << b", "a >> b", "a & b", "a * b // 3", "a * b > 0", "float(a * b)"]),
        *((f"math.{name}(a)", FLOATS, "[0]") for name in FUNCTIONS.split()),
        *((f"math.{name}(a, b)", FLOATS, FLOATS) for name in ("pow", "fmod", "atan2")),
        ("a & b", FLOATS, "[1]"),
        ("a < b", "[1j]", "[1.0]"),
        ("a + 0", "[2**63, 2**64 - 1]", "[0]"),
        ("round(a, 2)", "[2.675, 0.285, 1.005, 0.125, 0.375, 8.345, -1.115, 1e300, 2.5e-3]", "[0]"),
    ],
)  # fmt: skip
def test_python_numbers(expression, left, right):
    for given, wanted, got in each_pair(expression, left, right):
        if isinstance(wanted, Exception):
            assert isinstance(got, type(wanted)), (given, got)
        elif isinstance(got, Exception):  # Only where the program's types cannot hold a value.
            a, b = given
            is_wide = type(wanted) is int and not -(2**63) <= wanted < 2**63
            is_wide |= "a * b" in expression and not -(2**63) <= a * b < 2**63
            assert is_wide or ("**" in expression and type(wanted) is not type(a + b)), (given, got)
            assert isinstance(got, tw.TensorweldError)
        else:
            assert type(got) is type(wanted), given
            assert got == (pytest.approx(wanted, rel=1e-15, nan_ok=True) if type(got) is float else wanted), (
                given
            )


def test_an_int_may_outgrow_64_bits_if_only_its_low_bits_are_used():
    script = """
        @jit
        def f(keys):
            def step(i, h):
                h = (h * 6364136223846793005 + int(keys[i])) % 2**62
                return (h ^ (h << 13) * 31) & 0xFFFFFFFFFFFF
            return tw.fori_loop(0, len(keys), step, 1)
        see(f(np.arange(9)))
    """
    check_script(script, "cpu")


def test_a_loop_counter_needs_no_check():
    f = tw.jit(lambda x: tw.fori_loop(0, 4, lambda i, s: s + x[(i * 3 + 1) // 2] + i % 3, 0.0))
    assert "64 bits" not in str(f.lower(np.ones(9)))


@pytest.mark.parametrize(
    "test",
    [
        "a.dtype.type is np.float64, a.dtype.type is not np.float32, a.dtype.type in (np.float64,)",
        "a.__class__ is np.ndarray, s.__class__ is float, a[0].__class__ is np.float64, a[a > 0].__class__",
        "type(a[0]) is a.dtype.type, (1.0).__class__ is float, type(s) is float, type({}) is dict",
        "a is b, a is not b, operator.is_(a, b), id(a) == id(b), np.asarray(a) is b, a[:] is b",
        "s is np.nan, s is math.inf, a is x",
        "np.sum is np.sum, np.add is np.multiply",
        "(lambda: [1 for v in (a, b) if v is a])()",
    ],
)
def test_identity(test):
    check_script(f"""
        f = jit(lambda a, b, s: ({test}))
        for pair in (x, x, np.nan), (x, x + 1, 1.0), (x + 1, x, math.inf), (x, x, float("nan")):
            see(f(*pair))
    """)


def test_a_class_pattern_matches_an_array():
    check_script("""
        @jit
        def f(v):
            match v:
                case np.ndarray(): return v + 1
                case _: return v - 1
        see(f(x), f(1.0))
    """)


def test_a_bool_from_the_data_is_compared_by_identity():
    flip = tw.jit(lambda x: x if np.allclose(x, 1) is True else -x)
    assert [flip(np.full(2, v))[0] for v in (1.0, 2.0)] == [1.0, -2.0]


FLOATING = """
1 / a; a / a; np.log(a); np.sqrt(a); np.exp(a); a * a; a - a; a ** -1.0; a % a; np.arcsin(a); (a + a).sum(); a.prod()
a @ (a * 0 + 2); a.astype(np.float32); a.astype(np.int32); np.zeros(2, np.float32).__setitem__(..., a); np.where(a > 0, a, 0)
np.log(a[a != 0]).sum(); np.divide(1, a, out=np.zeros(2), where=a != 0)
np.sort(a); np.maximum(a, 0); a > 0; a.mean(); np.ones(2, int) // (a != 0); (a[0] != 0).astype(np.int8) * np.int8(100) * 2
"""


@pytest.mark.parametrize("expression", FLOATING.strip().replace("\n", ";").split(";"))
def test_errstate(expression):
    check_script(f"""
        def inside(a):
            with np.errstate(all="raise"): return {expression}
        f, g = jit(lambda a: {expression}), jit(inside)
        for v in 0.5, 0.0, -3.0, 1.1e308, 1.3e-200, -900.0, np.inf, np.nan:
            a = np.array([v, 1.0])
            attempt(g, a)
            for kind in "divide", "over", "invalid", "under":
                with np.errstate(all="ignore", **{{kind: "raise"}}):
                    attempt(lambda: np.shape(f(a)))
    """)


STORES = """
a[0] = v; a[:] = v; a[a == 0] = v; a[[0]] = v; a.fill(v); a[:] = [v, v]; a = np.array([v], a.dtype); a = np.array(v, a.dtype)
np.put(a, [0], v); a = np.full(2, v, a.dtype); np.copyto(a, v)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="NumPy's unchecked casts depend on the processor")
@pytest.mark.parametrize("store", STORES.strip().replace("\n", ";").split(";"))
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int64"])
def test_stores(store, dtype):
    check_script(f"""
        @jit
        def f(a, v, is_python):
            v = v.item() if is_python else v[()]
            {store.strip()}
            return a
        for v in 7.9, -0.5, -1.5, 127.9, 128.0, 300.0, 300, -1, 1j, np.nan, np.inf, 2.0**63, np.uint64(2**63):
            for is_python in True, False:
                attempt(f, np.zeros(2, "{dtype}"), np.array(v), is_python)
    """)


@pytest.mark.parametrize(
    "call",
    [
        "np.sum(m, 0, out=i)", "np.mean(m, 0, out=i)", "np.max(m, 0, out=i)", "np.cumsum(x, out=i)", "np.dot(m, x, out=i)",
        "np.dot(m, x, out=s)", "np.matmul(m, x, out=i)", "np.clip(x, 0, 2.5, out=i)", "np.concatenate([x[:1], x[1:]], out=i)",
        "np.stack(list(x), out=i)", "np.take(x, [0, 1, 2, 3], out=i)", "np.round(x, out=i)", "np.einsum('ij->i', m, out=i)",
        "np.argmax(m, 0, out=s)", "np.add.reduce(m, out=i)", "np.add.accumulate(x, out=i)", "np.multiply.outer(x, 1.5, out=i)",
        "np.std(m, 0, out=i)", "np.prod(m, 0, out=i)", "np.any(m, 0, out=i)", "np.median(m, 0, out=i)", "np.sum(m, 0, out=s)",
        "i.__setitem__(0, x[:1])", "s.fill(x[:1])", "float(x[:1])", "np.trace(m, out=i[0, ...])", "np.choose([0] * 4, [x], out=i)",
    ],
)  # fmt: skip
def test_an_output_of_another_type(call):
    check_script(f"""
        f = jit(lambda m, x, i, s: ({call}, i, s))
        attempt(f, np.arange(16.0).reshape(4, 4) * 0.7, x * 0.7, np.zeros(4, int), np.zeros(4, np.float32))
    """)


VIEWS = """
m[i]; m[i][::-1]; m[i : i + 2, i]; m[1:, ::-2].T; m.diagonal(); m.view(np.int64)[0]; m.reshape(-1); m.ravel()[1:]; m.T.ravel()
np.ascontiguousarray(m); np.asfortranarray(m)[i]; np.broadcast_to(m, (2, *m.shape)); m.reshape(2, -1)[i]; m[i, i, ...]
"""


@pytest.mark.parametrize("view", VIEWS.strip().replace("\n", ";").split(";"))
def test_a_write_through_a_returned_view(view):
    check_script(f"""
        f = jit(lambda m, i: {view})
        for pick in np.s_[:4], np.s_[::2], np.s_[:4, ::-1], np.s_[:4, ::2]:
            for order in "CF":
                memory = np.arange(64.0).reshape(8, 8).copy(order)
                result = f(memory[pick], np.int64(1))
                see(result)
                attempt(result.__setitem__, ..., 7)
                see(memory)
    """)


def test_results_and_their_parts_share_memory():
    check_script(
        """
        @jit
        def f(z, i):
            y = z * 2
            return y, y[i : i + 2], y.real, z.imag
        z = x + 1j
        y, part, real, imag = f(z, np.argmax(x[:2]))
        part += 1; real *= 3; imag -= 5
        see(y, z)
    """,
        "cpu",
    )


def test_the_writeable_flag():
    check_script("""
        @jit
        def f(a):
            a = a if a.flags.writeable else a.copy()
            a += 1
            frozen = a * 2
            frozen.flags.writeable = False
            return frozen
        for is_writable in True, False:
            x.flags.writeable = is_writable
            see(f(x).flags.writeable, x)
    """)


def test_in_finds_the_very_same_nan():
    check_script("""
        @jit
        def f(x, fill):
            return x * 0 if fill in (np.nan, None, 2.0) else x + (fill not in [1.0])
        for fill in 1.0, np.nan, float("nan"), 2.0, np.nan, None, 3.0:
            attempt(f, np.ones(3), fill)
    """)
