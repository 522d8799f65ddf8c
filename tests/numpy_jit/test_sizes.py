"""Sizes that change from call to call, that the data decides, and that a loop's counter decides."""

import copy
import textwrap
import warnings

import numpy as np
import pytest
from numpy_jit.symbolic import on_the_evaluator
from numpy_jit.twins import assert_same, check, check_script, floats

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


SMALL = (1, 1), (0, 3), (2, 2), (3, 0), (1, 4)


@pytest.mark.parametrize(
    "text",
    [
        "r = x.sum() / len(x), np.sqrt(n) * x, m.size, m.shape, x.nbytes, np.shape(m), np.size(m, 1), n**2",
        "r = (n + 1) * 2 // 3, -n % 4, divmod(n, 3), max(n, 0.5), math.prod(m.shape), np.prod(m.shape), 1 / n",
        "r = isinstance(n, numbers.Integral), type(n) is int, np.isscalar(n), type(n / 2), n > 3, float(n)",
        "r = np.array(m.shape), np.float32(n) * x.astype('f'), x.astype('f') / n, round(n / 3), n << 1",
        "r = np.arange(n), np.arange(2, n, 3), np.arange(n, 0, -1), np.arange(n, dtype='f'), np.eye(n)",
        "r = np.zeros((n, 3)), np.ones(m.shape, int), np.linspace(0, 1, n), np.indices(m.shape)",
        "r = np.full(n - 1, 2.5), np.tile(x, n), np.repeat(x, n), np.roll(x, n // 2), TABLE[:n] * x",
        "r = x[1:], x[1:-1] * 2, x[::2], x[::-1] + 1, x[-3:], x[n // 2 :] + 0, m[1:, :-1].T, m[::-1, 1::2] * 1",
        "r = m[:, 0], m[-1], x[n - 2], m[np.arange(n), (x > 0).astype(int)], x[[0, -1]], x[x.argmax()]",
        "m[1:-1, 1:-1] = m[2:, 1:-1] + m[1:-1, :-2]; x[::2] += 1; m[::-1, -1:] -= x[:, None]",
        "r = m.reshape(-1), m.T.reshape(-1), m[:, 1:].ravel(), m.flatten(), m.reshape(m.shape[::-1]) + 1",
        "y = m.T.reshape(-1); y[:1] = 5; z = m[:, :2].ravel(); z += 1; r = y, z, np.ascontiguousarray(m.T)",
        "r = m.reshape(n, -1, 1), x[: n // 2 * 2].reshape(-1, 2).sum(1), m.T.flags.c_contiguous, m.squeeze()",
        "r = np.flip(m) * 1, np.rot90(m), np.moveaxis(m[None], 0, -1), np.diagonal(m, 1), np.einsum('ij->ji', m)",
        "r = np.broadcast_to(x, (2, n)), np.split(x, [2, n - 1]), np.meshgrid(x, x[1:]), np.c_[x, x]",
        "r = sliding_window_view(x, 3).mean(1), x.max(), np.median(x), np.searchsorted(np.sort(x), m)",
        "np.fill_diagonal(m, 1); np.add.at(x, np.arange(n) // 2, 1.0); np.copyto(m, x[:, None], where=m < 0)",
        "k = int(0.8 * n); r = x[:k].sum(), x[k:], k, math.ceil(math.log2(n + 1)), x[: min(n, 5)] + 1",
        "try: r = 1 / n + x[1]\nexcept (ZeroDivisionError, IndexError): r = 'too short'",
        "x[x < 0] = 0; m[x > 0.5] *= 2; r = len(x[x > 1]), np.where(x > 0, x, n), m[x > 0].sum(0)",
        "r = x[x > 0], m[x > 0], m[m > 1], np.nonzero(m > 0), np.sort(x[x < 0]), x[x > 0] * m.sum(1)[x > 0]",
        "s = x[x > -1]; s[:1] = 9; s += 1; t = s[1:]; t *= 2; x[x > -1] = s; r = s, t, np.cumsum(s), s.shape",
        "k = (x > 0).sum(); r = x[:k], x[k:] * 2, np.arange(k), np.ones((k, 2)), m[:k].T @ x[:k], x[k::-1]",
        "a, b = x.argmin(), x.argmax(); r = x[a:b] * m.sum(1)[a:b]; x[a:b] = 0",
    ],
)
def test_one_trace_serves_every_ordinary_size(text):
    with on_the_evaluator():
        assert compilations(text, SMALL) == 2


@pytest.mark.parametrize(
    "text",
    [
        "r = f'{n} {x.shape} {n:04d}', str(m.shape), '%d' % n, hash(n), n.bit_length(), n is len(m)",
        "r = {n: 1}, [0] * n, '-' * n, list(range(n)), sum(v * 2 for v in x), 2**n * 3**50",
        "r = json.dumps(n), str(fractions.Fraction(n, 3)), pow(n, 2, 5), np.hanning(n), np.triu_indices(n)",
        "r = np.zeros(n); np.random.default_rng(0).shuffle(y := list(range(n))); r[:] = y",
        "r = 1 if (np.arange(n) ** 2).sum() > 200 else x.strides, slice(n), functools.cache(abs)(n)",
    ],
)
def test_python_that_needs_a_size_gets_the_real_int(text):
    with on_the_evaluator():
        assert compilations(text, SMALL[:2]) == 4


def test_only_the_size_that_python_needs_is_fixed_and_only_where_it_does():
    f = tw.jit(lambda m: sum(m[i] for i in range(len(m))) if len(m) < 4 else m.sum(0))
    with on_the_evaluator():
        for shape in (2, 5), (3, 6), (3, 7), (3, 8), (9, 2), (20, 4):
            assert_same(f(np.ones(shape)), np.full(shape[1], float(shape[0])))
    assert f.compilations == 3


def test_no_symbolic_size_is_left_outside_and_no_effect_happens_twice():
    check_script(
        """
        log, state = [], types.SimpleNamespace()
        def note(state, x):
            global last
            state.n = len(x)
            if len(x) > 5:
                log.append(x.shape)
                last = x.size
            if len(x) == 3:
                raise ValueError(len(x))
            return operator.itemgetter(len(x)) if len(x) == 4 else x[x > 1]
        note = jit(note)
        for n in 1, 2, 5, 6, 7, 2:
            see(note(state, np.arange(n)), state.n, log)
        attempt(note, state, np.arange(3))
        see(note(state, np.arange(4))(range(9)), last, state.n)
        """,
        backend="cpu",
    )


LOOPS = {
    "a triangular solve": """
        a, r = m @ m.T + 9 * n * np.eye(n), np.zeros(n)
        def step(i, _):
            r[i] = (x[i] - a[i, :i] @ r[:i]) / a[i, i]
        tw.fori_loop(0, n, step, None)""",
    "elimination": """
        r = (m @ m.T + 9 * n * np.eye(n)) / (n + 1)
        def step(k, _):
            r[k + 1 :, k] /= r[k, k]
            r[k + 1 :, k + 1 :] -= np.outer(r[k + 1 :, k], r[k, k + 1 :])
        tw.fori_loop(0, n - 1, step, None)""",
    "nested counters": """
        def outer(i, total):
            return tw.fori_loop(i + 1, n, lambda j, t: t + x[i:j].sum() * x[j], total) / 2
        r = tw.fori_loop(0, n, outer, np.float64(0))""",
    "other lengths": """
        def step(i, _):
            x[i] = x[max(0, i - 3) : i + 1].mean() + x[:i][::-1] @ np.arange(i) / 999 + x[: i - 1].size
            x[i + x[i:].argmin()] += np.arange(i, i + 3).sum()
        tw.fori_loop(0, n, step, None)""",
    "an empty step": "r = tw.fori_loop(0, n, lambda i, total: total + x[:i].max(), 0.0)",
    "a carried end": """
        step = lambda s: (s[0] + 2, s[1] + x[: s[0]] @ m.sum(1)[: s[0]] + x[s[0] :].sum())
        r = tw.while_loop(lambda s: s[0] < n + 3, step, (-3, 0.0))""",
    "selections": """
        found, step = np.flatnonzero(x > 0), lambda i, t: t + np.cumsum(m[found[i]][m[found[i]] > 0]).sum()
        r = tw.fori_loop(0, len(found), step, np.float64(0))
        r += tw.cond((x > 0).any(), lambda: x[found[0]], lambda: x.sum())""",
}


@pytest.mark.parametrize("name", LOOPS)
def test_sizes_in_loops(name):
    with on_the_evaluator():
        assert compilations(LOOPS[name], SMALL[:3]) == 2


@pytest.mark.parametrize(
    "text", [LOOPS["elimination"], "x[1:] += m[:-1, 0]; r = np.where(x > 0)[0] + n, x[1:]"]
)
def test_as_machine_code(text):
    assert compilations(text) == 2


def test_a_thousand_lengths_need_few_compilations():
    def roughness(x):
        return np.abs(np.diff(x)).sum() / len(x)

    f, x = tw.jit(roughness), np.arange(10.0**6) % 7
    for n in np.random.default_rng(0).permutation(np.geomspace(1, len(x), 1000).astype(int)):
        assert f(x[:n]) == pytest.approx(roughness(x[:n]), rel=1e-12)
    assert f.compilations <= 4


def test_python_may_branch_on_a_size_from_the_data_without_writing_twice():
    def first(x):
        x += 1
        found = np.flatnonzero(x > 5)
        return found[0] if len(found) else None

    f = tw.jit(first)
    for start in 0, 3, 4, 0, 9:
        ours, theirs = np.arange(4.0) + start, np.arange(4.0) + start
        assert_same((f(ours), ours), (first(theirs), theirs))
    assert f.compilations == 2


def test_a_numpy_integer_becomes_a_size_once_it_changes_unless_python_needs_it():
    head, listed = tw.jit(lambda x, k: x[:k] * 2), tw.jit(lambda k: [int(i) for i in np.arange(k)])
    with on_the_evaluator():
        for k in map(np.int64, (3, 5, 0, -2, 99)):
            assert_same((head(np.arange(9), k), listed(k)), (np.arange(9)[:k] * 2, list(range(k))))
    assert head.compilations == 2


def test_what_follows_from_outer_arrays_alone_is_still_known():
    table = np.arange(70_000.0) % 3
    check(lambda x: [x * v for v in np.unique(table) if v > 0], floats(3))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("r = tw.fori_loop(0, n, lambda i, y: x[:i], x)", "cannot be a result"),
        ("r = tw.cond(x[0] > 0, lambda: np.sort(x[x > 0]), lambda: x)", "cannot be a result"),
        ("r = tw.fori_loop(0, n, lambda i, t: (x[:i] + x[i:]).sum(), 0.0)", "changes inside a loop"),
        ("r = tw.fori_loop(0, n, lambda i, t: np.ones(int(x[i])).sum(), 0.0)", "must have a bound"),
    ],
)
def test_refusals(text, words):
    with pytest.raises(tw.TensorweldError, match=f"(?s)^<string>:7: .*{words}"):
        tw.jit(function(text))(floats(6), floats(6, 2))


def test_a_program_has_no_size_from_the_data():
    with pytest.raises(tw.TensorweldError, match="depends on the data"):
        tw.jit(lambda x: x[x > 0]).lower(floats(3))


def test_explain_says_which_line_fixed_a_size():
    f = tw.jit(lambda x: x * len(str(len(x))))
    f(np.ones(3))
    assert "x.shape[0] is fixed at 4, because Python needs it at" in " ".join(
        str(f.explain(np.ones(4))).split()
    )


def test_a_slice_may_end_at_a_counter_whose_bound_is_the_counter_of_an_outer_loop():
    def sweep(x):
        for i in range(len(x)):
            for j in range(i):
                x[: j + 1] += 1
        return x

    np.testing.assert_array_equal(tw.jit(sweep)(np.ones(20)), sweep(np.ones(20)))


def test_a_window_in_a_python_loop_is_cut_short_unless_its_length_is_needed():
    def sweep(x, starts):
        total = 0.0
        for i in starts:
            total += x[i - 1 : i + 8].sum()
            total += x[i : i + 3] @ np.ones(3)
        for i in range(0, len(x), 4):
            x[i : i + 4] -= x[i : i + 4].max()
        return total, x

    compiled = tw.jit(sweep)
    for size in 50, 61:
        got, wanted = (f(np.arange(float(size)), np.arange(size - 2)) for f in (compiled, sweep))
        np.testing.assert_equal(got, wanted)


def test_an_error_in_the_loop_that_decides_a_size_is_the_functions_own():
    def leading(x):
        count = 0
        while x[count] < 5:
            count += 1
            if x[count] < 0:
                raise KeyError
        return x[:count] * 2

    compiled = tw.jit(leading)
    with pytest.raises(KeyError):
        compiled(np.array([1.0, 2.0, -1.0, 9.0]))
    np.testing.assert_array_equal(compiled(np.array([1.0, 2.0, 9.0, 9.0])), [2.0, 4.0])
