"""Arguments that cover each math function's whole domain, its true values there, and errors in ULPs."""

import math
from collections.abc import Callable

import mpmath
import numpy as np

from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, DType


def _erf(x: Array) -> Array:
    """NumPy has none. Every term of this series is positive, so it keeps the type's precision."""
    x = np.clip(x, -6.5, 6.5)
    total, twice_square = np.ones_like(x), 2 * x * x
    for odd in range(301, 1, -2):
        total = 1 + total * twice_square / odd
    return np.clip(x * total * np.exp(-x * x) / np.sqrt(np.arctan(x.dtype.type(1))), -1, 1)


def _power(x: Array, y: Array) -> Array:
    return np.power(np.where((y == 0.5) & ((x == 0) | np.isinf(x)), np.abs(x), x), y)


TRUTH: dict[Fn, Callable[..., Array]] = {
    Fn.EXP: np.exp,
    Fn.EXPM1: np.expm1,
    Fn.LOG: np.log,
    Fn.LOG1P: np.log1p,
    Fn.TANH: np.tanh,
    Fn.LOGISTIC: lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    Fn.ERF: _erf,
    Fn.SIN: np.sin,
    Fn.COS: np.cos,
    Fn.TAN: np.tan,
    Fn.CBRT: np.cbrt,
    Fn.RSQRT: lambda x: 1 / np.sqrt(x),
    Fn.POWER: _power,
    Fn.ATAN2: np.arctan2,
}


def true_values(fn: Fn, arguments: list[Array]) -> Array:
    wide = np.float64 if arguments[0].dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        return TRUTH[fn](*(x.astype(wide) for x in arguments))


def ulp_errors(found: Array, truth: Array) -> Array:
    """Infinite where a NaN, an infinity, a zero or a sign is not the one that IEEE 754 asks for."""
    info = np.finfo(found.dtype)
    with np.errstate(all="ignore"):
        overflow = np.ldexp(truth.dtype.type(1), info.maxexp)
        value, wanted = (np.clip(x.astype(truth.dtype), -overflow, overflow) for x in (found, truth))
        exponent = np.clip(np.frexp(wanted)[1], info.minexp + 1, info.maxexp)
        errors = np.ldexp(np.abs(value - wanted), info.nmant + 1 - exponent).astype(np.float64)
        exact = (truth == 0) | np.isinf(truth)
        errors[(np.signbit(found) != np.signbit(truth)) | (exact & (found != truth))] = np.inf
    return np.where(
        np.isnan(found) | np.isnan(truth), np.where(np.isnan(found) == np.isnan(truth), 0, np.inf), errors
    )


def special_values(dtype: DType) -> Array:
    info = np.finfo(dtype.numpy)
    odd = 2.0 ** (info.nmant + 1) - 1
    sizes = [
        0,
        info.smallest_subnormal,
        info.tiny,
        info.eps,
        0.5,
        1 - info.epsneg,
        1,
        1 + info.eps,
        1.5,
        2,
        3,
    ]
    sizes += [1e9, odd / 2, odd, odd + 1, info.max / 2, info.max, np.inf, np.nan]
    return np.array([sign * size for size in sizes for sign in (1, -1)], dtype.numpy)


def any_bits(dtype: DType, count: int, random: np.random.Generator) -> Array:
    return np.frombuffer(random.bytes(count * dtype.itemsize), dtype.numpy)


def _around(centres: Array, dtype: DType, count: int, random: np.random.Generator) -> Array:
    """At every scale from an ULP to the centre's own size."""
    offsets = random.choice([-1, 1], count) * 2.0 ** random.uniform(
        -np.finfo(dtype.numpy).nmant - 2, 0, count
    )
    return random.choice(centres, count) * (1 + offsets)


def _near_right_angles(dtype: DType) -> list[float]:
    """In each binade, a float unusually close to a multiple of pi/2, from a continued fraction."""
    info, found = np.finfo(dtype.numpy), []
    with mpmath.workprec(1400):
        for exponent in range(-info.nmant, info.maxexp - info.nmant):
            rest = int(mpmath.ldexp(mpmath.frac(mpmath.ldexp(2 / mpmath.pi, exponent)), 256))
            divisor, previous, mantissa = 1 << 256, 0, 1
            while (following := divisor // rest * mantissa + previous) < 2 << info.nmant:
                divisor, rest, previous, mantissa = rest, divisor % rest, mantissa, following
            found.append(math.ldexp(mantissa, exponent))
    return found


def _unary_sweep(fn: Fn, dtype: DType, count: int, random: np.random.Generator) -> list[Array]:
    info = np.finfo(dtype.numpy)
    signs = random.choice([-1, 1], count)
    edges = np.array([info.max, info.tiny, info.smallest_subnormal], np.float64)
    hard = [
        1,
        -1,
        0.5**0.5,
        2**0.5,
        2**0.5 - 1,
        math.log(2) / 2,
        math.log(2) / 4,
        math.pi / 4,
        *np.log(edges),
    ]
    groups = [
        special_values(dtype),
        any_bits(dtype, count, random),
        edges[1] * signs * 2.0 ** random.uniform(-info.nmant, 2, count),
        signs * 2.0 ** random.uniform(-30, 22, count),
        *(random.uniform(-limit, limit, count) for limit in (0.6, 2, 7, 25, info.maxexp * 0.8)),
        _around(np.array(hard), dtype, count, random),
    ]
    if fn in (Fn.SIN, Fn.COS, Fn.TAN):
        groups += [np.array(_near_right_angles(dtype)), random.integers(1, 1 << 20, count) * (math.pi / 2)]
    return groups


def _binary_sweep(fn: Fn, dtype: DType, count: int, random: np.random.Generator) -> list[tuple[Array, Array]]:
    special = special_values(dtype)
    groups = [
        (np.repeat(special, len(special)), np.tile(special, len(special))),
        (any_bits(dtype, count, random), any_bits(dtype, count, random)),
        (random.normal(size=count), random.normal(size=count)),
        (random.uniform(-9, 9, count), random.integers(-40, 40, count)),
    ]
    near_one = _around(np.array([1, 0.5**0.5, 2**0.5]), dtype, count, random).astype(dtype.numpy)
    for x in np.abs(any_bits(dtype, count, random)), near_one, random.uniform(0.5, 2, count):
        if fn is Fn.POWER:  # Results over the whole range, where an error in log(x) counts most.
            groups.append((x, random.uniform(-1.2, 1.05, count) * np.finfo(dtype.numpy).maxexp / np.log2(x)))
        else:
            groups.append((x, x * random.uniform(-3, 3, count)))
    return groups


def sweep(fn: Fn, dtype: DType, count: int, seed: int = 0) -> list[Array]:
    """An array for each operand: several groups of `count` arguments, and all special values."""
    random = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        if fn.arity == 1:
            operands = [_unary_sweep(fn, dtype, count, random)]
        else:
            operands = [list(groups) for groups in zip(*_binary_sweep(fn, dtype, count, random), strict=True)]
        return [np.concatenate([group.astype(dtype.numpy) for group in groups]) for groups in operands]
