"""Fits the polynomials of the special functions.

    python tools/fit_special.py > src/tensorweld/library/special/coefficients.py

Each is a truncated Chebyshev series, of the least degree whose relative error is a small part of
the format's precision.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import mpmath as mp

NODES = 64
DOUBLE_ERROR, SINGLE_ERROR = 2.0**-56, 2.0**-27


@dataclass(frozen=True)
class Target:
    name: str
    meaning: str
    function: Callable[[mp.mpf], mp.mpf]
    low: float
    high: float
    center: float
    single_high: float | None = None  # Where the interval ends for f32, if there is a fit for it.
    floor: float = 0  # The size of what the polynomial is added to, which its error is relative to.


def erfc_excess(fraction: mp.mpf) -> mp.mpf:
    x = 2 * fraction / (1 - fraction)
    return (mp.erfc(x) * mp.exp(x * x) * (x + 0.5) - 0.5) / fraction


def erf_inv_ratio(w: mp.mpf) -> mp.mpf:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def erf_inv_tail(root: mp.mpf) -> mp.mpf:
    return erf_inv_ratio(root * root)


def lgamma_series(square: mp.mpf) -> mp.mpf:
    x = 1 / mp.sqrt(square)
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


def digamma_series(square: mp.mpf) -> mp.mpf:
    x = 1 / mp.sqrt(square)
    return (mp.log(x) - 0.5 / x - mp.digamma(x)) / square


def digamma_zero() -> mp.mpf:
    return mp.findroot(mp.digamma, 1.46)


def i1e(x: mp.mpf) -> mp.mpf:
    return mp.besseli(1, x) * mp.exp(-x)


def hankel_amplitude(order: int, square: mp.mpf) -> mp.mpc:
    """P + iQ, where the Hankel function is that times sqrt(2 / pi x) exp(i (x - (2 order + 1) pi / 4))."""
    x = 1 / mp.sqrt(square)
    return mp.hankel1(order, x) * mp.sqrt(mp.pi * x / 2) * mp.expj((2 * order + 1) * mp.pi / 4 - x)


def bessel_targets(order: int) -> list[Target]:
    def near(square: mp.mpf) -> mp.mpf:
        return mp.besselj(order, mp.sqrt(square)) / mp.sqrt(square) ** order

    def p(square: mp.mpf) -> mp.mpf:
        return hankel_amplitude(order, square).real

    def q(square: mp.mpf) -> mp.mpf:
        return hankel_amplitude(order, square).imag / mp.sqrt(square)

    return [
        Target(f"J{order}_NEAR", f"j{order}(x){' / x' * order}, in x^2", near, 0, 64, 28, floor=0.1),
        Target(f"J{order}_P", "Hankel's P, in 1 / x^2", p, 0, 1 / 64, 0),
        Target(f"J{order}_Q", "x times Hankel's Q, in 1 / x^2", q, 0, 1 / 64, 0, floor=8),
    ]


def targets() -> list[Target]:
    zero = digamma_zero()
    return [
        Target(
            "ERFC_EXCESS",
            "(erfcx(x) (x + 1/2) - 1/2) / t, in t = x / (x + 2)",
            erfc_excess,
            0,
            0.94,
            0.5,
            0.85,
            0.4,
        ),
        Target(
            "ERF_INV_CENTER",
            "erf_inv(x) / x - 7/8, in w = -log(1 - x^2)",
            lambda w: erf_inv_ratio(w) - 0.875,
            0,
            6.25,
            3,
            6.25,
            0.875,
        ),
        Target("ERF_INV_TAIL", "erf_inv(x) / x, in sqrt(w)", erf_inv_tail, 2.5, 4, 3.25, 4),
        Target("ERF_INV_FAR_TAIL", "erf_inv(x) / x, in sqrt(w)", erf_inv_tail, 4, 6.01, 5),
        Target("LGAMMA_NEAR_1", "lgamma(1 + t) / t", lambda t: mp.loggamma(1 + t) / t, -0.5, 0.5, 0),
        Target("LGAMMA_NEAR_2", "lgamma(2 + t) / t", lambda t: mp.loggamma(2 + t) / t, -0.5, 0.5, 0),
        Target(
            "LGAMMA_SERIES",
            "x times what Stirling's formula leaves, in 1 / x^2",
            lgamma_series,
            0,
            1 / 64,
            0,
            floor=10,
        ),
        Target(
            "DIGAMMA_PAST_1",
            "digamma(1 + t) over the distance to its zero",
            lambda t: mp.digamma(1 + t) / (1 + t - zero),
            0,
            1,
            0.5,
        ),
        Target(
            "DIGAMMA_SERIES",
            "x^2 (log(x) - 1 / 2x - digamma(x)), in 1 / x^2",
            digamma_series,
            0,
            1 / 64,
            0,
            floor=10,
        ),
        Target("I1E_NEAR", "x / i1e(x)", lambda x: x / i1e(x), 0, 3, 0),
        Target("I1E_MIDDLE", "i1e(x)", i1e, 3, 10, 6.5),
        Target("I1E_FAR", "i1e(x) sqrt(x), in 1 / x", lambda u: i1e(1 / u) / mp.sqrt(u), 0, 0.1, 0.05),
        *bessel_targets(0),
        *bessel_targets(1),
    ]


def fit(target: Target, high: float, error: float) -> list[float]:
    """The coefficients of the powers of `x - target.center`."""
    middle, radius = (mp.mpf(high) + target.low) / 2, (mp.mpf(high) - target.low) / 2
    angles = [mp.pi * (node + 0.5) / NODES for node in range(NODES)]
    values = [target.function(middle + radius * mp.cos(angle)) for angle in angles]
    series = [2 * mp.fdot(values, [mp.cos(k * angle) for angle in angles]) / NODES for k in range(NODES)]
    series[0] /= 2
    allowed = error * max(target.floor, min(map(abs, values)))
    count = next(count for count in range(2, NODES) if mp.fsum(series[count:], absolute=True) < allowed)
    return [float(c) for c in monomials(series[:count], (target.center - middle) / radius, 1 / radius)]


def monomials(series: Sequence[mp.mpf], shift: mp.mpf, slope: mp.mpf) -> list[mp.mpf]:
    """Expands the sum of series[k] T_k(shift + slope y) in powers of y."""
    count = len(series)
    older, newer = mp.matrix([1] + [0] * (count - 1)), mp.matrix([shift, slope] + [0] * (count - 2))
    total = series[0] * older
    for weight in series[1:]:
        total += weight * newer
        raised = mp.matrix([0, *list(newer)[:-1]])
        older, newer = newer, 2 * (shift * newer + slope * raised) - older
    return list(total)


def rows(numbers: Sequence[float], indent: int) -> Iterator[str]:
    for start in range(0, len(numbers), 4):
        yield " " * indent + " ".join(f"{number!r}," for number in numbers[start : start + 4])


def lines() -> Iterator[str]:
    yield '"""Written by tools/fit_special.py: change that, not this."""\n'
    yield "from tensorweld.library.floats import Fit\n\n# fmt: off"
    for target in targets():
        yield f"# {target.meaning}, from {target.low} to {target.high}"
        yield f"{target.name} = Fit(\n    center={target.center},\n    double=("
        yield from rows(fit(target, target.high, DOUBLE_ERROR), 8)
        if target.single_high is not None:
            yield "    ),\n    single=("
            yield from rows(fit(target, target.single_high, SINGLE_ERROR), 8)
        yield "    ),\n)\n"
    offset = digamma_zero() - 1
    yield "# The positive zero of digamma, less 1, as a sum of two"
    yield f"DIGAMMA_ZERO_PAST_1 = {float(offset)!r}, {float(offset - float(offset))!r}\n"
    yield "# B(2k) / (2k)!, from k = 1\nEULER_MACLAURIN = ("
    yield from rows([float(mp.bernoulli(2 * k) / mp.factorial(2 * k)) for k in range(1, 13)], 4)
    yield ")\n# fmt: on"


if __name__ == "__main__":
    mp.mp.dps = 60
    print("\n".join(lines()))
