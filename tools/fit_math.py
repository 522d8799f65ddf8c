"""Fits the polynomials and tables of the math functions, and writes codegen/math/coefficients.py.

Run `python tools/fit_math.py`. Each polynomial is the shortest whose weighted error, with its
coefficients rounded, is below a tolerance. Tolerances are relative errors in units of 2**-precision,
which is between half an ULP and one ULP.
"""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

import mpmath as mp

Real: TypeAlias = Any  # mpmath has no type annotations.
Function: TypeAlias = Callable[[Real], Real]
Row: TypeAlias = list[float]

OUTPUT = Path(__file__).parents[1] / "src/tensorweld/codegen/math/coefficients.py"
PRECISIONS = {"F32": 24, "F64": 53}
SAMPLES = 120
mp.mp.prec = 400


def rounded(x: Real, precision: int) -> Real:
    with mp.workprec(precision):
        return +x


class Problem:
    """Minimise the greatest `weight(x) * |p(x) - wanted(x)|` between `low` and `high`."""

    def __init__(self, wanted: Function, weight: Function, low: Real, high: Real) -> None:
        angles = [mp.pi * (2 * index + 1) / (2 * SAMPLES) for index in range(SAMPLES)]
        self.xs = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
        self.ys = [wanted(x) for x in self.xs]
        self.weights = [abs(weight(x)) for x in self.xs]

    def errors(self, coefficients: Sequence[Real]) -> list[Real]:
        return [
            weight * abs(mp.fdot(coefficients, (x**k for k in range(len(coefficients)))) - y)
            for x, y, weight in zip(self.xs, self.ys, self.weights, strict=True)
        ]

    def fit(self, terms: int, precision: int) -> list[Real]:
        """Lawson's iteration, then rounding: each coefficient makes up for the rounding of those before."""
        powers = [[x**k for x in self.xs] for k in range(2 * terms)]
        emphasis = [weight**2 for weight in self.weights]
        for _ in range(8):
            moments = [mp.fdot(emphasis, row) for row in powers]
            weighted = [e * y for e, y in zip(emphasis, self.ys, strict=True)]
            sums = [mp.fdot(weighted, row) for row in powers[:terms]]
            errors = self.errors(least_squares(moments, sums, []))
            worst = max(errors)
            emphasis = [e * (error / worst + 0.01) for e, error in zip(emphasis, errors, strict=True)]
        fixed: list[Real] = []
        while len(fixed) < terms:
            fixed.append(rounded(least_squares(moments, sums, fixed)[0], precision))
        return fixed

    def shortest(self, precision: int, tolerance: float, at_least: int = 1) -> Row:
        for terms in count(at_least):
            coefficients = self.fit(terms, precision)
            if max(self.errors(coefficients)) * 2**precision < tolerance:
                return [float(c) for c in coefficients]
            if terms > 30:
                break
        raise ArithmeticError(f"no polynomial is within {tolerance}")


def least_squares(moments: Sequence[Real], sums: Sequence[Real], fixed: Sequence[Real]) -> list[Real]:
    """Solves the normal equations for the coefficients that follow `fixed`."""
    free = range(len(fixed), len(sums))
    matrix = mp.matrix([[moments[i + j] for j in free] for i in free])
    right = [sums[i] - mp.fdot(fixed, moments[i : i + len(fixed)]) for i in free]
    return list(mp.lu_solve(matrix, right))


def after_linear(f: Function, low: Real, high: Real) -> Problem:
    """f(r) = r + r^2 P(r)"""
    return Problem(lambda r: (f(r) - r) / r**2, lambda r: r**2 / f(r), low, high)


def odd(f: Function, limit: Real) -> Problem:
    """f(r) = r + r^3 P(r^2)"""
    return Problem(
        lambda z: (f(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: z**1.5 / f(mp.sqrt(z)), 0, limit**2
    )


def polynomials(precision: int) -> Iterator[tuple[str, str, Row]]:
    half_ln2, eighth_turn = mp.ln2 / 2 * 1.001, mp.pi / 4 * 1.01
    yield (
        "EXPM1",
        "expm1(r) = r + r^2 P(r), for |r| <= ln(2)/2",
        after_linear(mp.expm1, -half_ln2, half_ln2).shortest(precision, 0.3),
    )
    step = half_ln2 / 16 * 1.01
    near = Problem(lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2, -step, step)
    yield "EXP_NEAR", "exp(r) = 1 + r + r^2 P(r), for |r| <= ln(2)/32", near.shortest(precision, 0.3)
    yield (
        "TANH",
        "tanh(r) = r + r^3 P(r^2), for |r| <= ln(2)/4",
        odd(mp.tanh, half_ln2 / 2).shortest(precision, 0.3),
    )
    atanh = odd(mp.atanh, 0.1716).shortest(precision, 0.3)
    yield "LOG", "2 atanh(s) = 2s + s^3 P(s^2), for |s| <= 0.1716", [2 * c for c in atanh]
    width = mp.mpf(1) / table_size(precision)
    yield (
        "LOG_NEAR",
        "log1p(r) = r + r^2 P(r), for the r that LOG_TABLE leaves",
        after_linear(mp.log1p, -0.51 * width, width).shortest(precision, 0.4),
    )
    yield "SIN", "sin(r) = r + r^3 P(r^2), for |r| <= pi/4", odd(mp.sin, eighth_turn).shortest(precision, 0.3)
    cosine = Problem(
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: z / mp.cos(mp.sqrt(z)), 0, eighth_turn**2
    )
    yield "COS", "cos(r) = 1 + r^2 P(r^2), for |r| <= pi/4", cosine.shortest(precision, 0.3)
    yield "TAN", "tan(r) = r + r^3 P(r^2), for |r| <= pi/4", odd(mp.tan, eighth_turn).shortest(precision, 0.2)
    yield "ATAN", "atan(r) = r + r^3 P(r^2), for |r| <= 1", odd(mp.atan, 1).shortest(precision, 0.3)
    exponent = Problem(
        lambda x: -mp.log(mp.erfc(x)) / x - 1,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        0,
        4 if precision == 24 else 6,
    )
    yield (
        "ERF",
        "erf(x) = -expm1(-x - x P(x)), from 0 until it rounds to 1",
        exponent.shortest(precision, 0.5),
    )


def log_tail() -> Row:
    def wanted(z: Real) -> Real:
        return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2 - 2 * z / 3) / z**2

    return Problem(wanted, lambda z: z**2 / 2, 0, mp.mpf(0.1716) ** 2).shortest(53, 2**-13)


def table_size(precision: int) -> int:
    """The entries in two AVX-512 registers."""
    return 32 if precision == 24 else 16


def nearly_exact(f: Function, near: Real, reach: Real, precision: int) -> Real:
    """A float close to `near` at which `f` is almost a float too, so that a table of it loses nothing."""
    candidates = [rounded(near + reach * step / 101, precision) for step in range(-100, 101)]
    return min(candidates, key=lambda x: abs(rounded(f(x), precision) - f(x)))


def log_table(precision: int) -> list[Row]:
    """Just below 1, the rounded ln(2) is subtracted from an entry, so the upper half has its error too."""
    size, ln2 = table_size(precision), rounded(mp.ln2, precision)
    rows = [(1, 0)]
    for index in range(1, size - 1):
        bias = ln2 - mp.ln2 if index >= size // 2 else 0

        def logarithm(inverse: Real, bias: Real = bias) -> Real:
            return bias - mp.log(inverse)

        inverse = nearly_exact(logarithm, 1 / (1 + mp.mpf(index + 0.5) / size), 2**-14, precision)
        rows.append((inverse, rounded(logarithm(inverse), precision)))
    return columns([*rows, (0.5, ln2)])


def pieces(f: Function, precision: int, offset: float, terms: int) -> list[Row]:
    """One polynomial for each eighth of an octave of x + offset, at the index that its bits give."""
    rows: dict[int, list[Real]] = {}
    low, size = mp.mpf(0), table_size(precision)
    while len(rows) < size:
        octave = int(mp.floor(mp.log(low + offset, 2)))
        width = mp.ldexp(1, octave - 3)
        index = (octave - 1) * 8 + int((low + offset) / width) - 8  # Exponent biases are -1 modulo 4.
        rows[index % size] = piece(f, low, low + width, precision, terms)
        low += width
    return columns([rows[index] for index in range(size)])


def piece(f: Function, low: Real, high: Real, precision: int, terms: int) -> list[Real]:
    centre = nearly_exact(f, (low + high) / 2, (high - low) / 4, precision) if low else low
    value = f(centre)
    problem = Problem(
        lambda r: (f(centre + r) - value) / r, lambda r: r / f(centre + r), low - centre, high - centre
    )
    coefficients = problem.fit(terms - 1, precision)
    if max(problem.errors(coefficients)) * 2**precision > 1:
        raise ArithmeticError(f"{terms} terms are too few from {float(low)} to {float(high)}")
    return [centre, rounded(value, precision), *coefficients]


def columns(rows: Sequence[Sequence[Real]]) -> list[Row]:
    return [[float(entry) for entry in column] for column in zip(*rows, strict=True)]


def spell(row: Row, precision: int, indent: int) -> str:
    """Nine digits are enough to tell f32 numbers apart."""
    numbers = ", ".join(repr(float(f"{x:.9g}") if precision == 24 else x) for x in row)
    return (
        "(\n"
        + textwrap.indent(textwrap.fill(numbers + ",", 108 - indent), " " * indent)
        + "\n"
        + " " * (indent - 4)
        + ")"
    )


def spell_rows(rows: Sequence[Row], precision: int) -> str:
    return "(\n" + "".join(f"        {spell(row, precision, 12)},\n" for row in rows) + "    )"


def definition(name: str, comment: str, values: dict[str, str]) -> str:
    entries = "".join(f"    DType.{dtype}: {value},\n" for dtype, value in values.items())
    return f"# {comment}\n{name}: Final = {{\n{entries}}}\n"


def definitions() -> Iterator[str]:
    for name, value in ("LN2", mp.ln2), ("HALF_PI", mp.pi / 2):
        yield f"{name}: Final = Fraction({int(mp.ldexp(value, 200)):#x}, 2**200)\n"
    with mp.workprec(1400):
        digits = f"{int(mp.ldexp(2 / mp.pi, 1280)):x}"
    lines = "".join(f'    "{line}"\n' for line in textwrap.wrap(digits, 80))
    yield f"# The first 1280 bits of 2/pi.\nTWO_OVER_PI: Final = int(\n{lines[:-1]},\n    16,\n)\n"
    for (name, comment, single), (_, _, double) in zip(polynomials(24), polynomials(53), strict=True):
        yield definition(name, comment, {"F32": spell(single, 24, 8), "F64": spell(double, 53, 8)})
    comment = "2 atanh(s) = 2s + 2/3 s^3 + s^5 P(s^2), to 66 bits"
    yield definition("LOG_TAIL", comment, {"F64": spell(log_tail(), 53, 8)})
    powers = {
        dtype: spell([float(rounded(mp.mpf(2) ** (index / 16), bits)) for index in range(16)], bits, 8)
        for dtype, bits in PRECISIONS.items()
    }
    yield definition("EXP_TABLE", "2**(index / 16)", powers)
    logs = {dtype: spell_rows(log_table(bits), bits) for dtype, bits in PRECISIONS.items()}
    yield definition("LOG_TABLE", "For equal parts of [1, 2): 1/c and log(c), for some c in each", logs)
    comment = "For each eighth of an octave of x + offset: a centre, then a polynomial in x - centre"
    for name, f, shapes in (
        ("TANH", mp.tanh, {"F32": (0.625, 5)}),
        ("ERF", mp.erf, {"F32": (0.3125, 5), "F64": (2.0, 13)}),
    ):
        tables = {
            dtype: f"({offset}, {spell_rows(pieces(f, PRECISIONS[dtype], offset, terms), PRECISIONS[dtype])})"
            for dtype, (offset, terms) in shapes.items()
        }
        yield definition(f"{name}_PIECES", comment, tables)


HEADER = '''"""Written by tools/fit_math.py: change that, not this. Polynomials start at the constant term."""

from fractions import Fraction
from typing import Final

from tensorweld.ir.types import DType

# fmt: off
'''

if __name__ == "__main__":
    OUTPUT.write_text(HEADER + "\n".join(definitions()))
