"""Functions of complex numbers: accuracy against mpmath, and special values against C99's."""

import itertools

import mpmath
import numpy as np
import pytest
from library.running import any_magnitude, from_parts, normal, run, ulps

from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Kind
from tensorweld.library.complex import FUNCTIONS
from tensorweld.library.special import SPECIAL

INF, NAN = np.inf, np.nan
each_complex = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])


def function(name):
    return SPECIAL[name] if name in SPECIAL else lambda b, *operands: b.apply(Fn[name.upper()], *operands)


ANY_MAGNITUDE = {
    "abs": abs,
    "sign": mpmath.sign,
    "sqrt": mpmath.sqrt,
    "rsqrt": lambda z: 1 / mpmath.sqrt(z),
    "cbrt": mpmath.cbrt,
    "log": mpmath.log,
    "log1p": lambda z: mpmath.log(1 + z),
    **{name: getattr(mpmath, name) for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
}
MODERATE = {
    "expm1": mpmath.expm1,
    "logistic": lambda z: 1 / (1 + mpmath.exp(-z)),
    **{name: getattr(mpmath, name) for name in ("exp", "sin", "cos", "tan", "sinh", "cosh", "tanh")},
}
C99 = {
    "abs": np.abs,
    **{
        name: getattr(np, name)
        for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    **{name: getattr(np, f"arc{name[1:]}") for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
}


def test_every_function_of_complex_numbers_is_covered():
    assert set(FUNCTIONS) == {fn for fn in Fn if Kind.COMPLEX in fn.kinds}


@each_complex
@pytest.mark.parametrize("name", [*ANY_MAGNITUDE, *MODERATE])
def test_each_part_is_accurate(name, dtype):
    z = normal((60,), dtype)
    z = np.concatenate([z, 20 * z, 1e-6 * z, z / abs(z), 1 + 1e-4 * z])
    actual, exact = run(function(name), z), (ANY_MAGNITUDE | MODERATE)[name]
    if name in ("expm1", "logistic"):  # Their real parts cross zero along curves.
        expected = np.array([complex(exact(mpmath.mpc(number))) for number in z.tolist()])
        np.testing.assert_allclose(actual, expected, rtol=4 * np.finfo(dtype).eps)
    else:
        assert ulps(actual, exact, z, bits=200).max() <= 6


@each_complex
@pytest.mark.parametrize("name", ANY_MAGNITUDE)
def test_nothing_overflows_or_underflows_on_the_way(name, dtype):
    info = np.finfo(dtype)
    ends = np.array([info.max, -info.max, info.smallest_subnormal, info.smallest_normal, 1], info.dtype)
    parts = [
        np.concatenate([any_magnitude(25, info.dtype, seed), grid.ravel()])
        for seed, grid in enumerate(np.meshgrid(ends, ends))
    ]
    z = from_parts(*parts)
    assert ulps(run(function(name), z), ANY_MAGNITUDE[name], z, bits=4400).max() <= 6


@pytest.mark.parametrize("name", ["exp", "sinh", "cosh", "tanh"])
def test_large_real_parts(name):
    z = np.array([710 + 0.8j, -710.5 + 0.8j, 750 + 1e-30j, 30 + 1j, 1000 + 0j])
    assert ulps(run(function(name), z), MODERATE[name], z, bits=3000).max() <= 6


@each_complex
@pytest.mark.parametrize("name", C99)
def test_special_values_and_branch_cuts(name, dtype):
    numbers = [0.0, -0.0, 0.5, 1, -1, 2, -2, INF, -INF, NAN]
    z = np.array([complex(*pair) for pair in itertools.product(numbers, repeat=2)], dtype)
    with np.errstate(all="ignore"):
        actual, expected = run(function(name), z), C99[name](z)
    signs_are_specified = ~np.isnan(z) & ~np.isnan(expected) & (np.isfinite(z) | (name[0] in "al"))
    for got, want in ((actual.real, expected.real), (actual.imag, expected.imag)):
        np.testing.assert_allclose(abs(got), abs(want), rtol=1e-6)
        np.testing.assert_array_equal(
            np.signbit(got[signs_are_specified]), np.signbit(want[signs_are_specified])
        )


@each_complex
def test_division(dtype):
    info = np.finfo(dtype)
    z, w = normal((200,), dtype), normal((200,), dtype, seed=1)
    for scale in (1, info.max / 4, info.smallest_normal / 64):
        top, bottom = (from_parts(x.real * scale, x.imag * scale) for x in (z, w))
        expected = [
            complex(mpmath.mpc(a) / mpmath.mpc(b)) for a, b in zip(top.tolist(), bottom.tolist(), strict=True)
        ]
        np.testing.assert_allclose(run(function("divide"), top, bottom), expected, rtol=3 * info.eps)


@each_complex
def test_division_by_zero_and_infinity(dtype):
    both = complex(INF, INF)
    z, w = np.array([1 - 1j, both, 1 + 2j, 0, both, NAN], dtype), np.array([0, 2, both, 0, both, 1], dtype)
    actual = run(function("divide"), z, w)
    assert actual[:3].tolist() == [complex(INF, -INF), both, 0]
    assert np.isnan(actual[3:].real).all()


@each_complex
def test_power(dtype):
    z, w = normal((200,), dtype), normal((200,), dtype, seed=1)
    expected = z.astype(np.clongdouble) ** w.astype(np.clongdouble)
    np.testing.assert_allclose(run(function("power"), z, w), expected, rtol=12 * np.finfo(dtype).eps)
    z, w = np.array([2, 0, 0, NAN, INF, 1], dtype), np.array([3, 0, 2, 0, 2, 5 + 1j], dtype)
    assert run(function("power"), z, w).tolist() == [8, 1, 0, 1, INF, 1]


@each_complex
def test_atan2_extends_the_real_function(dtype):
    y, x = normal((50,), dtype), normal((50,), dtype, seed=1)
    np.testing.assert_allclose(np.tan(run(function("atan2"), y, x)), y / x, rtol=2e-5)
    y, x = 1e30 * y.real, 1e30 * x.real
    np.testing.assert_allclose(
        run(function("atan2"), y.astype(dtype), x.astype(dtype)), np.arctan2(y, x), rtol=1e-6
    )
