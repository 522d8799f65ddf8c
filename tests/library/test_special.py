"""The special functions of real numbers, against mpmath and SciPy."""

import ml_dtypes
import mpmath
import numpy as np
import pytest
import scipy.special
from library.running import any_magnitude, build, run, ulps

from tensorweld.errors import ShapeError
from tensorweld.library.special import SPECIAL

INF, NAN = np.inf, np.nan
COUNT = 150
each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def erfc(x):
    return mpmath.erfc(min(max(x, -40), 40))


# The exact function, SciPy's or NumPy's, the domain, and where in it the formulas change.
UNARY = {
    "acos": (mpmath.acos, np.arccos, (-1, 1), (-1, 1)),
    "acosh": (mpmath.acosh, np.arccosh, (1, INF), (1, 4)),
    "asin": (mpmath.asin, np.arcsin, (-1, 1), (-1, 1)),
    "asinh": (mpmath.asinh, np.arcsinh, (-INF, INF), (-3, 3)),
    "atan": (mpmath.atan, np.arctan, (-INF, INF), (-3, 3)),
    "atanh": (mpmath.atanh, np.arctanh, (-1, 1), (-1, 1)),
    "cosh": (mpmath.cosh, np.cosh, (-712, 712), (-3, 3)),
    "sinh": (mpmath.sinh, np.sinh, (-712, 712), (-3, 3)),
    "erfc": (erfc, scipy.special.erfc, (-28, 28), (-1, 10)),
    "erf_inv": (mpmath.erfinv, scipy.special.erfinv, (-1, 1), (-1, 1)),
    "lgamma": (mpmath.loggamma, scipy.special.gammaln, (0, INF), (0, 10)),
    "digamma": (mpmath.digamma, scipy.special.digamma, (0, INF), (0, 10)),
    "bessel_i1e": (
        lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x)),
        scipy.special.i1e,
        (-INF, INF),
        (-3, 14),
    ),
}


def samples(name, dtype, count=COUNT):
    _, _, (low, high), busy = UNARY[name]
    generator = np.random.default_rng(1)
    near_one = 1 + generator.choice([-1, 1], count) * 2 ** -generator.uniform(1, np.finfo(dtype).nmant, count)
    broad = generator.uniform(max(low, -100), min(high, 712), count)
    x = np.concatenate([any_magnitude(count, dtype), generator.uniform(*busy, 2 * count), near_one, broad])
    x = x.astype(dtype)
    return x[(low < x) & (x < high)]


@each_float
@pytest.mark.parametrize("name", UNARY)
def test_within_three_ulps(name, dtype):
    x = samples(name, dtype)
    assert ulps(run(SPECIAL[name], x), UNARY[name][0], x).max() <= 3


@each_float
@pytest.mark.parametrize("name", UNARY)
def test_special_values(name, dtype):
    x = np.array([0.0, -0.0, 1, -1, 2, -2, INF, -INF, NAN], dtype)
    with np.errstate(all="ignore"):
        expected = UNARY[name][1](x)
    if name == "digamma":
        expected[:2] = NAN
    if name == "erf_inv":
        expected[1] = -0.0
    if name == "lgamma":
        expected[7] = INF
    actual = run(SPECIAL[name], x)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    if name not in ("lgamma", "bessel_i1e"):
        np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("name", UNARY)
def test_narrow_floats_round_once(name, dtype):
    x = (np.linspace(0.1, 0.9, 20) + (name == "acosh")).astype(dtype)
    actual = run(SPECIAL[name], x)
    assert actual.dtype == dtype
    assert ulps(actual, UNARY[name][0], x).max() <= 0.501


@pytest.mark.parametrize("name", ["lgamma", "digamma"])
def test_gamma_of_negative_numbers(name):
    x = -np.concatenate([np.random.default_rng(0).uniform(0, 30, 200), 10.0 ** np.arange(-300, 0, 20)])
    exact = np.array([float(mpmath.re(UNARY[name][0](number))) for number in x])
    np.testing.assert_allclose(run(SPECIAL[name], x), exact, rtol=1e-15, atol=4e-15)


@each_float
def test_zeta(dtype):
    generator = np.random.default_rng(0)
    s, q = (
        (1 + 10 ** generator.uniform(-3, 1.6, 60)).astype(dtype),
        (10 ** generator.uniform(-2, 3, 60)).astype(dtype),
    )
    assert ulps(run(SPECIAL["zeta"], s, q), mpmath.zeta, s, q, bits=500).max() <= 3


def test_zeta_of_negative_offsets_and_at_its_edges():
    s = np.array([2, 3, 3, 4, 1, 0.5, 2, 3, 2.5, 1e300, 2, INF, NAN, 2])
    q = np.array([-20.25, -20.25, -7.5, -0.5, 1, 1, -3, -3, -0.5, 1, INF, 2, 1, NAN])
    sums = [float(mpmath.zeta(a, b).real) for a, b in zip(s[:4], q[:4], strict=True)]
    expected = [*sums, INF, NAN, INF, NAN, NAN, 1, 0, 0, NAN, NAN]
    np.testing.assert_allclose(run(SPECIAL["zeta"], s, q), expected, rtol=1e-14)


@each_float
def test_polygamma(dtype):
    generator = np.random.default_rng(0)
    n, x = generator.integers(0, 12, 60).astype(dtype), generator.uniform(0.1, 30, 60).astype(dtype)
    assert ulps(run(SPECIAL["polygamma"], n, x), mpmath.polygamma, n, x).max() <= 4
    assert np.isnan(run(SPECIAL["polygamma"], np.array([-1, 0.5, NAN], dtype), np.ones(3, dtype))).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_next_after(dtype):
    info = ml_dtypes.finfo(dtype)
    sizes = [0.0, float(info.smallest_subnormal), float(info.smallest_normal), 1, float(info.max), INF, NAN]
    numbers = np.array(sizes + [-size for size in sizes], dtype)
    x, y = (np.ascontiguousarray(grid) for grid in np.meshgrid(numbers, numbers))
    with np.errstate(all="ignore"):
        actual, expected = run(SPECIAL["next_after"], x, y).astype(float), np.nextafter(x, y).astype(float)
        expected = np.where(x == y, y.astype(float), expected)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


def test_next_after_reaches_zero_in_a_format_without_negative_zero():
    dtype = ml_dtypes.float8_e4m3fnuz
    x = -np.array([1], np.uint8).view(dtype)
    assert run(SPECIAL["next_after"], x, np.ones(1, dtype)) == 0


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_mulhi(dtype):
    info = np.iinfo(dtype)
    x, y = np.random.default_rng(0).integers(info.min, info.max, (2, 100), dtype, endpoint=True)
    x[:2], y[:2] = (info.min, info.max), (info.min, info.max)
    assert run(SPECIAL["mulhi"], x, y).tolist() == [
        int(a) * int(b) >> info.bits for a, b in zip(x, y, strict=True)
    ]


def test_tests_for_infinity():
    x = np.array([INF, -INF, NAN, 1], np.float16)
    assert run(SPECIAL["is_inf"], x).tolist() == [True, True, False, False]
    assert run(SPECIAL["is_pos_inf"], x).tolist() == [True, False, False, False]
    assert run(SPECIAL["is_neg_inf"], x).tolist() == [False, True, False, False]


def test_square_and_conj():
    z = np.array([3 + 4j, 1e30 + 1e30j], np.complex64)
    assert run(SPECIAL["square"], z).tolist() == [-7 + 24j, complex(0, INF)]
    assert run(SPECIAL["square"], np.array(-3)) == 9
    np.testing.assert_array_equal(run(SPECIAL["conj"], z), z.conj())


def test_bad_operands_are_refused():
    with pytest.raises(ShapeError, match="lgamma is not defined for i32"):
        build(SPECIAL["lgamma"], np.zeros(2, np.int32))
    with pytest.raises(ShapeError, match="zeta needs two operands of one type"):
        build(SPECIAL["zeta"], np.zeros(2), np.zeros(3))
