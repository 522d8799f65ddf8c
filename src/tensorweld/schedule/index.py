"""Integer index expressions: sums of multiples of variables, quotients and remainders.

Every expression knows its least and greatest value, and the arithmetic simplifies with that: if
0 <= j < 16, then (16*i + j) // 32 is i // 2, and 32 * (k // 32) + k % 32 is k for any k.

Coefficients, divisors and bounds may be symbolic sizes. A variable's range holds if its loop runs at all.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from tensorweld.ir.sizes import (
    Size,
    estimate,
    exact_quotient,
    larger,
    multiple_of,
    quotient,
    smaller,
    split,
    surely_le,
    surely_lt,
)
from tensorweld.ir.types import Shape


class Var:
    """An integer from `low` to `high` inclusive. Compares by identity."""

    __slots__ = ("extent", "high", "low", "typical", "variables")
    weight = 1

    def __init__(self, low: int, high: int) -> None:
        self.low = low
        self.high = high
        self.extent = extent = high - low + 1
        self.typical = max(estimate(extent), 1) if isinstance(extent, Size) else extent  # For costs.
        self.variables: frozenset[Var] = frozenset((self,))  # What it changes with.

    def __repr__(self) -> str:
        return f"i[{self.low}..{self.high}]"


class Division:
    """The floor quotient, or the remainder, of an index and a positive size."""

    __slots__ = ("dividend", "divisor", "high", "is_remainder", "low", "variables", "weight")

    def __init__(self, dividend: "Index", divisor: int, is_remainder: bool) -> None:
        self.dividend = dividend
        self.divisor = divisor
        self.is_remainder = is_remainder
        self.low: int = 0 if is_remainder else _least_quotient(dividend.low, divisor)
        self.high: int = divisor - 1 if is_remainder else quotient(dividend.high, divisor)
        self.variables: frozenset[Var] = dividend.variables
        self.weight: int = dividend.weight + 1

    def __hash__(self) -> int:
        return hash((self.dividend, self.divisor, self.is_remainder))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Division)
            and (self.divisor, self.is_remainder) == (other.divisor, other.is_remainder)
            and self.dividend == other.dividend
        )

    def __repr__(self) -> str:
        return f"({self.dividend}) {'%' if self.is_remainder else '//'} {self.divisor}"


def _least_quotient(low: int, divisor: int) -> int:
    """A formula, not its far lower bound: a dividend is shifted by that, and must still fit in 32 bits."""
    return smaller(low, 0) if isinstance(divisor, Size) else quotient(low, divisor)


Atom: TypeAlias = Var | Division


class Index:
    """`offset` plus each atom in `terms` times its coefficient. Immutable."""

    __slots__ = ("_hash", "_variables", "high", "low", "offset", "terms")

    def __init__(self, offset: int = 0, terms: dict[Atom, int] | None = None) -> None:
        self.offset = offset
        self.terms = terms or {}
        self._hash: int | None = None
        self._variables: frozenset[Var] | None = None
        low = high = offset
        for atom, scale in self.terms.items():
            if type(scale) is Size:
                first, last = ends(scale, atom.low, atom.high)
                low, high = low + first, high + last
            elif scale > 0:
                low, high = low + scale * atom.low, high + scale * atom.high
            else:
                low, high = low + scale * atom.high, high + scale * atom.low
        self.low: int = low
        self.high: int = high

    @staticmethod
    def of(atom: Atom) -> "Index":
        return Index(atom.low) if atom.low == atom.high else Index(0, {atom: 1})

    @property
    def variables(self) -> frozenset[Var]:
        if self._variables is None:
            self._variables = frozenset().union(*[atom.variables for atom in self.terms])
        return self._variables

    @property
    def weight(self) -> int:
        """How many atoms it takes to write."""
        return sum([atom.weight for atom in self.terms])

    @property
    def alignment(self) -> int:
        """A number that always divides it; 0 if it is 0."""
        return math.gcd(multiple_of(self.offset), *map(multiple_of, self.terms.values()))

    def within(self, size: int) -> bool:
        if surely_le(0, self.low) and surely_lt(self.high, size):
            return True
        if not (isinstance(self.high, Size) and len(self.terms) == 1):
            return False
        ((atom, scale),) = self.terms.items()  # Little can be proved about a quotient by a symbol.
        if not isinstance(atom, Division) or atom.is_remainder or scale != 1:
            return False
        return (atom.dividend + self.offset * atom.divisor).within(size * atom.divisor)

    def outside(self, size: int) -> bool:
        return surely_lt(self.high, 0) or surely_le(size, self.low)

    def stride(self, var: Var) -> int | None:
        """How far a step of `var` moves it, or None if that varies."""
        for atom in self.terms:
            if atom is not var and var in atom.variables:
                return None
        return self.terms.get(var, 0)

    def substitute(self, replacement: Callable[[Var], "Index"]) -> "Index":
        if not self.terms:
            return self
        parts = []
        for atom, scale in self.terms.items():
            if isinstance(atom, Var):
                part = replacement(atom)
            else:
                dividend = atom.dividend.substitute(replacement)
                part = dividend % atom.divisor if atom.is_remainder else dividend // atom.divisor
            parts.append((part, scale))
        return weighted_sum(parts, self.offset)

    def __add__(self, other: "Index | int") -> "Index":
        if not isinstance(other, Index):
            return Index(self.offset + other, self.terms) if other else self
        return weighted_sum(((self, 1), (other, 1))) if other.terms else self + other.offset

    def __sub__(self, other: "Index | int") -> "Index":
        if not isinstance(other, Index):
            return self + -other
        return weighted_sum(((self, 1), (other, -1))) if other.terms else self + -other.offset

    def __mul__(self, scale: int) -> "Index":
        return self if scale == 1 else weighted_sum(((self, scale),))

    def __floordiv__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[1]

    def _split(self, factor: int) -> tuple["Index", "Index"]:
        """(a, b) with self = factor * a + b, and as much as is evidently possible in a."""
        parts = {atom: exact_quotient(scale, factor) for atom, scale in self.terms.items()}
        multiples = {atom: part for atom, part in parts.items() if part is not None}
        rest = Index(self.offset, {atom: scale for atom, scale in self.terms.items() if parts[atom] is None})
        carry = split(rest.low, factor)[0]
        return Index(carry, multiples), rest - carry * factor

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        if not self.terms and not isinstance(divisor, Size):
            return Index(self.offset // divisor), Index(self.offset % divisor)
        whole, rest = self._split(divisor)
        if rest.within(divisor):
            return whole, rest
        factors = dict.fromkeys(_common_factor(scale, divisor) for scale in rest.terms.values())
        for factor in sorted((x for x in factors if x != 1), key=estimate, reverse=True):
            coarse, fine = rest._split(factor)
            if fine.within(factor):
                upper, lower = divmod(coarse, divisor // factor)
                return whole + upper, lower * factor + fine
        return whole + Index.of(Division(rest, divisor, False)), Index.of(Division(rest, divisor, True))

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.offset, frozenset(self.terms.items())))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.offset == other.offset and self.terms == other.terms

    def __repr__(self) -> str:
        return " + ".join([*(f"{scale}*{atom}" for atom, scale in self.terms.items()), str(self.offset)])


def ends(scale: int, low: int, high: int) -> tuple[int, int]:
    """The least and the greatest of `scale * x`, for x from `low` to `high`."""
    first, last = scale * low, scale * high
    if surely_le(0, scale) or surely_le(scale, 0):
        return (first, last) if surely_le(0, scale) else (last, first)
    return smaller(first, last), larger(first, last)


def _common_factor(scale: int, divisor: int) -> int:
    if isinstance(scale, Size) and surely_le(0, scale) and exact_quotient(divisor, scale) is not None:
        return scale
    return math.gcd(multiple_of(scale), multiple_of(divisor))


Indices: TypeAlias = tuple[Index, ...]
ZERO = Index()


def weighted_sum(parts: Sequence[tuple[Index, int]], offset: int = 0) -> Index:
    if len(parts) == 1 and parts[0][1] == 1:
        return parts[0][0] + offset
    terms: dict[Atom, int] = {}
    for index, weight in parts:
        offset += index.offset * weight
        for atom, scale in index.terms.items():
            terms[atom] = terms.get(atom, 0) + scale * weight
    if 0 in terms.values():
        terms = {atom: scale for atom, scale in terms.items() if scale}
    for atom, scale in terms.items():
        if isinstance(atom, Division) and atom.is_remainder:
            whole = Division(atom.dividend, atom.divisor, False)
            if terms.get(whole) == scale * atom.divisor:
                del terms[atom], terms[whole]
                return weighted_sum(((Index(offset, terms), 1), (atom.dividend, scale)))
    return Index(offset, terms)


def flatten(indices: Sequence[Index], shape: Shape) -> Index:
    """The position of an element in row-major order."""
    parts, stride = [], 1
    for index, size in zip(reversed(indices), reversed(shape), strict=True):
        parts.append((index, stride))
        stride *= size
    return weighted_sum(parts[::-1])


def unflatten(position: Index, shape: Shape) -> Indices:
    """The inverse of `flatten`. A position out of range puts only the first index out of range."""
    indices = []
    for size in reversed(shape[1:]):
        position, rest = divmod(position, size)
        indices.append(rest)
    return (position, *reversed(indices)) if shape else ()


def variables_of(indices: Iterable[Index]) -> frozenset[Var]:
    return frozenset().union(*[atom.variables for index in indices for atom in index.terms])
