"""Functions of NumPy and SciPy that are not compiled are called back, and give what they give in Python."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import scipy.signal
import scipy.special
import scipy.stats

import tensorweld as tw
from tensorweld.errors import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:tensorweld (cannot compile|runs the Python)")
SYMMETRIC, TURNING = np.array([[2.0, 1], [1, 3]]), np.array([[0.0, 1], [-1, 0]])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def agrees(function, *calls):
    """Each call is an array, which the function may write to. Gives the compiled function."""
    f = tw.jit(function)
    for x in calls:
        ours, theirs = x.copy(), x.copy()
        got, expected = (y if type(y) is tuple else (y,) for y in (f(ours), function(theirs)))
        for a, b in zip((*got, ours), (*expected, theirs), strict=True):
            assert type(a) is type(b)
            np.testing.assert_allclose(a, b, 1e-10, 1e-12, strict=True)
    return f


def test_it_warns_once_and_is_explained():
    f = tw.jit(lambda x: scipy.signal.medfilt(x * 2) + scipy.special.jv(0.5, abs(x)))
    with pytest.warns(RuntimeWarning, match=r"scipy.signal.medfilt at .*back.py:\d+, .*jv at") as caught:
        for n in 5, 5, 9:
            f(normal(n))
    assert len(caught) == 1
    assert "called back: scipy.signal.medfilt" in str(f.explain(normal(5)))


def test_results_follow_symbolic_sizes():
    f = agrees(lambda x: scipy.signal.medfilt(x) * x, *map(normal, (5, 9, 100, 3000)))
    assert f.compilations == 2


def test_another_dtype_starts_the_call_again_and_repeats_nothing(capsys):
    def spectrum(a):
        a *= 2
        print("doubled")
        return np.linalg.eigvals(a) + 0 * np.random.random()

    np.random.seed(0)
    f = agrees(spectrum, SYMMETRIC, TURNING, SYMMETRIC, TURNING)
    assert np.random.random() == np.random.RandomState(0).random(9)[-1]
    assert capsys.readouterr().out == "doubled\n" * 8
    assert f.compilations == 2


def test_a_shape_that_changes_is_left_open():
    def peaks(y):
        found, facts = scipy.signal.find_peaks(y, height=0)
        return found, y[found] + facts["peak_heights"]

    f = agrees(peaks, *(normal(60, seed=seed) for seed in range(6)), np.zeros(60))
    assert f.compilations == 2


def test_in_a_loop():
    def count(rows):
        total = 0.0
        for row in rows:
            if row[0] > 0:
                total += row[scipy.signal.find_peaks(row)[0]].sum()
            total += scipy.special.jv(1.5, abs(row[:3])).sum()
        return total

    assert agrees(count, normal(300, 20), normal(300, 20, seed=1)).compilations == 2


def test_a_type_that_changes_between_steps():
    def largest(stack):
        out = np.zeros(len(stack))
        for i in range(len(stack)):
            out[i] = np.linalg.eigvals(stack[i]).real.max()
        return out

    agrees(largest, np.array([TURNING] * 40), np.array([SYMMETRIC, TURNING] * 20))
    f = tw.jit(lambda stack: tw.scan(lambda _, a: (None, abs(np.linalg.eigvals(a))), None, stack)[1])
    with pytest.raises(UnsupportedError, match="changes its type from one step"):
        f(np.array([SYMMETRIC, TURNING]))


def test_options_that_are_not_compiled_and_nested_results():
    def several(a):
        line = scipy.stats.linregress(a[0], a[1])
        solved = scipy.linalg.solve(a + a.T, a[0], assume_a="sym")
        quantile = np.quantile(a, 0.3, method="weibull")
        return line.slope, line.intercept_stderr, solved, quantile, scipy.linalg.issymmetric(a)

    agrees(several, normal(4, 4), normal(4, 4, seed=1))


def test_writes_to_operands():
    def write(x):
        y = scipy.special.jv(0, x[:3], out=x[3:6])
        y += 1
        scipy.ndimage.uniform_filter1d(x[:4] * 2, 2, output=x[6:])
        return y

    agrees(write, normal(10), normal(10, seed=1))


def test_a_view_of_an_operand_cannot_be_written():
    def write(x):
        np.real_if_close(x)[0] = 1

    with pytest.raises(UnsupportedError, match="may or may not share memory"):
        tw.jit(write)(np.ones(3, complex))


def test_errors_and_warnings_reach_the_caller():
    def guarded(a):
        try:
            return scipy.linalg.solve(a, a[0], assume_a="sym")
        except np.linalg.LinAlgError:
            return a[0]

    f = tw.jit(guarded)
    for _ in "while tracing", "in compiled code":
        with pytest.raises(np.linalg.LinAlgError, match="singular"):
            f(np.zeros((2, 2)))
        np.testing.assert_allclose(f(SYMMETRIC), [1, 0], atol=1e-15)
    with warnings.catch_warnings(record=True, action="always") as caught:
        f(np.diag([1, 1e-20]))
    assert [each.category for each in caught] == [scipy.linalg.LinAlgWarning]


def test_what_may_have_effects_runs_once_a_call():
    seen = []

    def model(t, slope):
        seen.append(float(slope))
        return slope * t

    def fit(y):
        return scipy.optimize.curve_fit(model, np.arange(5.0), y * 2, [1.0])[0] * y

    f = tw.jit(fit)
    for seed in range(3):
        got, ours = f(y := normal(5, seed=seed)), seen[:]
        seen.clear()
        np.testing.assert_allclose(got, fit(y))
        assert ours == seen
        seen.clear()


def test_a_program_cannot_call_back():
    with pytest.raises(UnsupportedError, match="eigvals cannot be compiled"):
        tw.jit(lambda a: np.linalg.eigvals(a)).lower(SYMMETRIC)


def test_scipy_is_never_imported():
    text = "import sys, numpy, tensorweld; tensorweld.jit(lambda x: numpy.roots(x))(numpy.ones(3))"
    subprocess.run([sys.executable, "-c", f"{text}; assert 'scipy' not in sys.modules"], check=True)
