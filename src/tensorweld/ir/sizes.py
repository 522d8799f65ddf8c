"""Sizes that are known only at run time: polynomials in bounded symbols.

A dimension is an int or a `Size`, and arithmetic mixes them freely. A formula that comes to a constant is an
int again. What differs is a question that the symbols' ranges cannot answer, such as `n > 8` or `int(n)`:

- While a program is imported, its symbols are *open*. The question gets the answer for the call at hand, and
  `ir/guards.py` records a guard that every later call must meet.
- Afterwards they are *closed*. Two sizes are then equal only if they are the same formula, and any other
  question raises `UndecidedError`, at which the driver compiles for the exact sizes instead.

So code that knows nothing of symbols stays right. Code that does asks no such question: it uses `surely_le`
where it needs a proof, `estimate` where it only ranks choices, and `smaller` and `larger` to compute.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any, Final, Protocol, TypeAlias, TypeVar

import numpy as np

from tensorweld.errors import UnsupportedError

MOST: Final = 1 << 30  # Elements of one tensor, in code with symbols. Its vectors index with 32 bits.
_DEEPEST_PROOF: Final = 12  # Atoms that one bound may eliminate.

_LONGEST_PROOF: Final = 24  # Terms.

Number = TypeVar("Number")


class Role(Enum):
    """Where a symbol gets its value."""

    ARGUMENT = "argument"  # From a dimension of an argument.
    ROOM = "room"  # From the driver. It bounds a DATA symbol that has no bound of its own.
    DATA = "data"  # From the data, once in a call.
    LOCAL = "local"  # From the data, in a loop or a branch. No guard can be about one.


class Relation(Enum):
    """How a size compares with zero."""

    NOT_NEGATIVE = ">="
    ZERO = "=="
    NOT_ZERO = "!="

    def holds(self, number: int) -> bool:
        return number >= 0 if self is Relation.NOT_NEGATIVE else (number == 0) == (self is Relation.ZERO)


class Judge(Protocol):
    def decide(self, size: "Size", relation: Relation) -> bool:
        """Answers for the call at hand, and records the answer as a guard."""

    def fix(self, size: "Size") -> int:
        """Likewise, for the size's value."""


class UndecidedError(UnsupportedError):
    """Something needs to know more of a size than its symbols' ranges say."""

    def __init__(self, size: "Size") -> None:
        super().__init__(f"the size {size} must be known here, but is known only at run time")
        self.symbols = size.symbols

    def __reduce__(self) -> tuple[object, ...]:
        return UnsupportedError, (self.problem,)


class Symbol:
    """An integer from `low` to `high`, at place `number` in a call's table of sizes. Compares by identity.

    `high` may be a formula of earlier symbols. Plans are made for `typical`, which for an open symbol is its
    value in the call at hand. `facts` are formulas of this and earlier symbols that are never negative.
    """

    __slots__ = ("facts", "high", "judge", "key", "least", "most", "name", "number", "role", "typical")

    def __init__(
        self,
        number: int,
        name: str,
        role: Role,
        low: int,
        high: int,
        typical: int,
        judge: Judge | None = None,
    ) -> None:
        self.number, self.name, self.role, self.typical, self.judge = number, name, role, typical, judge
        self.high = high
        self.least, self.most = low, most(high)
        self.facts: tuple[int, ...] = ()
        self.key: tuple[Any, ...] = (0, number)

    @property
    def size(self) -> int:
        return _of(self)

    @property
    def symbols(self) -> frozenset["Symbol"]:
        return frozenset((self,))

    @property
    def is_computed(self) -> bool:
        """Whether the program itself sets it."""
        return self.role in (Role.DATA, Role.LOCAL)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        """Its facts mention it, so they come after the rest."""
        made = self.number, self.name, self.role, self.least, self.high, self.typical
        return Symbol, made, (None, {"facts": self.facts})


class _Compound:
    """`operand // divisor`, or `max(operand, 0)` if there is no divisor. A divisor below 1 counts as 1."""

    __slots__ = ("_hash", "divisor", "key", "least", "most", "operand", "symbols")

    def __init__(self, operand: int, divisor: int | None) -> None:
        self.operand, self.divisor = operand, divisor
        self.symbols = symbols_in(operand) | symbols_in(divisor or 0)
        depth = 1 + max(atom.key[0] for x in (operand, divisor or 0) for atoms in _terms(x) for atom in atoms)
        self.key: tuple[Any, ...] = (depth, structure(operand), structure(divisor or 0))
        self._hash = hash((operand, divisor))
        low, high = least(operand), most(operand)
        if divisor is None:
            self.least, self.most = 0, high
        else:
            corners = [x // max(by, 1) for x in (low, high) for by in (least(divisor), most(divisor))]
            self.least, self.most = min(corners), max(corners)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Compound) and (self.key, self.symbols) == (other.key, other.symbols)

    def __reduce__(self) -> tuple[object, ...]:
        return _Compound, (self.operand, self.divisor)  # The hash differs between processes.

    def __repr__(self) -> str:
        if self.divisor is None:
            return f"max({self.operand}, 0)"
        parts = (
            f"({x})" if len(_terms(x)) > 1 or "*" in str(x) else str(x) for x in (self.operand, self.divisor)
        )
        return f"({' // '.join(parts)})"


Atom: TypeAlias = Symbol | _Compound
_Terms: TypeAlias = dict[tuple[Atom, ...], int]  # For each product of atoms, its coefficient.
_KEY: Final = operator.attrgetter("key")

# A shape is a tuple of ints to the type checker. Were a Size really one, `range(n)` could not be noticed.
if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


def _arithmetic(exact: Callable[[int, int], int], plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator and its reflection. With a float, the size must be known."""

    def method(is_reflected: bool) -> Callable[["Size", object], Any]:
        def apply(self: "Size", other: object) -> Any:
            other = int(other) if isinstance(other, _OTHER_INTEGERS) else other
            if isinstance(other, _INTEGERS):
                return exact(other, self) if is_reflected else exact(self, other)
            if isinstance(other, float | complex | np.generic):
                return plain(other, int(self)) if is_reflected else plain(int(self), other)
            return NotImplemented

        return apply

    return method(False), method(True)


def _when_known(plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _arithmetic(lambda x, y: plain(int(x), int(y)), plain)


@functools.lru_cache(maxsize=1 << 14)
def _cached(function: Callable[..., int], *operands: Any) -> int:
    return function(*operands)


@functools.lru_cache(maxsize=1 << 12)
def _add(x: int, y: int, sign: int = 1) -> int:
    terms = dict(_terms(x))
    for atoms, scale in _terms(y).items():
        terms[atoms] = terms.get(atoms, 0) + sign * scale
    return _made(terms)


@functools.lru_cache(maxsize=1 << 12)
def _multiply(x: int, y: int) -> int:
    terms: _Terms = {}
    for atoms, scale in _terms(x).items():
        for others, factor in _terms(y).items():
            product = tuple(sorted(atoms + others, key=_KEY)) if atoms and others else atoms + others
            terms[product] = terms.get(product, 0) + scale * factor
    return _made(terms)


def _floor_divide(x: int, y: int) -> int:
    """As in Python, except that a closed divisor is taken to be positive."""
    is_positive = True if isinstance(y, Size) and not y.judge else y > 0
    if not is_positive:
        if y == 0:
            raise ZeroDivisionError("integer division or modulo by zero")
        x, y = -x, -y
    return quotient(x, y)


class Size(_Integer):
    """A sum of products of atoms, of which there is at least one. Immutable."""

    __slots__ = ("_hash", "judge", "symbols", "terms")

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms
        self.symbols: frozenset[Symbol] = frozenset().union(*[x.symbols for atoms in terms for x in atoms])
        self.judge = next(iter(self.symbols)).judge
        # Ints such as -1 and -2 share a hash, and keys that collide are compared, which might record a guard.
        self._hash = hash(frozenset([(atoms, hex(scale)) for atoms, scale in terms.items()]))

    __add__, __radd__ = _arithmetic(_add, operator.add)
    __sub__, __rsub__ = _arithmetic(lambda x, y: _add(x, y, -1), operator.sub)
    __mul__, __rmul__ = _arithmetic(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_floor_divide, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda x, y: x - x // y * y, operator.mod)
    __divmod__, __rdivmod__ = _arithmetic(lambda x, y: (x // y, x % y), divmod)  # type: ignore[arg-type, return-value]
    __truediv__, __rtruediv__ = _when_known(operator.truediv)
    __pow__, __rpow__ = _when_known(operator.pow)
    __lshift__, __rlshift__ = _when_known(operator.lshift)
    __rshift__, __rrshift__ = _when_known(operator.rshift)
    __and__, __rand__ = _when_known(operator.and_)
    __or__, __ror__ = _when_known(operator.or_)
    __xor__, __rxor__ = _when_known(operator.xor)
    __ge__, __le__ = _arithmetic(lambda x, y: _is_not_negative(x - y), operator.ge)
    __gt__, __lt__ = _arithmetic(lambda x, y: _is_not_negative(x - y - 1), operator.gt)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Size) and self.terms == other.terms:
            return True
        if not self.judge or not isinstance(other, int | float | Size | np.number):
            return False
        if isinstance(other, Size) and other.judge is not self.judge:
            return False  # As when a cache compares keys from two programs.
        difference = self - other
        if not isinstance(difference, Size):
            return bool(difference == 0)
        return least(difference) <= 0 <= most(difference) and self.judge.decide(difference, Relation.ZERO)

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> int:
        return _multiply(self, -1)

    def __pos__(self) -> int:
        return self

    def __abs__(self) -> int:
        return larger(self, -self)

    def __index__(self) -> int:
        if not self.judge:
            raise UndecidedError(self)
        return self.judge.fix(self)

    def __float__(self) -> float:
        return float(int(self))

    def bit_length(self) -> int:
        return int(self).bit_length()

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (list(self.terms.items()),)

    def __repr__(self) -> str:
        parts = []
        for atoms, scale in sorted(self.terms.items(), key=lambda term: (not term[0], *map(_KEY, term[0]))):
            factors = [*([str(abs(scale))] if abs(scale) != 1 or not atoms else []), *map(repr, atoms)]
            parts.append(f"{'-' if scale < 0 else '+'} {'*'.join(factors)}")
        return " ".join(parts).removeprefix("+ ")


_INTEGERS: Final = int, Size
_OTHER_INTEGERS: Final = bool, np.integer


def _unpickled(terms: Iterable[tuple[tuple[Atom, ...], int]]) -> int:
    return Size(dict(terms))


def _terms(x: int) -> _Terms:
    return x.terms if isinstance(x, Size) else {(): x} if x else {}


def _made(terms: _Terms) -> int:
    if 0 in terms.values():
        terms = {atoms: scale for atoms, scale in terms.items() if scale}
    return Size(terms) if len(terms) > (() in terms) else terms.get((), 0)


def _of(atom: Atom) -> int:
    return atom.least if atom.least == atom.most and isinstance(atom, _Compound) else Size({(atom,): 1})


def structure(x: int) -> tuple[Any, ...]:
    """Plain data that is equal for equal formulas, in which a symbol is its number."""
    return tuple(sorted((tuple(map(_KEY, atoms)), scale) for atoms, scale in _terms(x).items()))


def _is_not_negative(x: int) -> bool:
    if not isinstance(x, Size) or least(x) >= 0 or most(x) < 0:
        return least(x) >= 0
    if not x.judge:
        raise UndecidedError(x)
    return x.judge.decide(x, Relation.NOT_NEGATIVE)


# Arithmetic that asks no questions.


def larger(x: int, y: int) -> int:
    if isinstance(x, Size) or isinstance(y, Size):
        return y + _cached(_positive_part, x - y)
    return max(x, y)


def smaller(x: int, y: int) -> int:
    if isinstance(x, Size) or isinstance(y, Size):
        return x - _cached(_positive_part, x - y)
    return min(x, y)


def envelope(sizes: Iterable[int]) -> int:
    """A size that is no less than any of these. It is a far shorter formula than their maximum."""
    terms: _Terms = {}
    for x in sizes:
        if any(atom.least < 0 for atoms in _terms(x) for atom in atoms):
            x = _of(_Compound(x, None))
        terms |= {atoms: scale for atoms, scale in _terms(x).items() if scale > terms.get(atoms, 0)}
    return _made(terms)


def _positive_part(x: int) -> int:
    if least(x) >= 0 or most(x) <= 0:
        return x if least(x) >= 0 else 0
    if structure(x)[-1][1] < 0:  # One of x and -x is chosen, so that max(a, b) and max(b, a) are one formula.
        return x + _positive_part(-x)
    common = math.gcd(*_terms(x).values())
    return common * _of(_Compound(quotient(x, common), None))


def split(x: int, divisor: int) -> tuple[int, int]:
    """(a, b) with x = a * divisor + b. `a` has the terms that are evidently multiples of the divisor."""
    if not isinstance(divisor, Size):
        if not isinstance(x, Size):
            return divmod(x, divisor)
        whole = _made({atoms: k // divisor for atoms, k in x.terms.items() if not (atoms and k % divisor)})
        return whole, x - whole * divisor
    leading, factor = max(divisor.terms.items(), key=_degree)
    whole, rest, left = 0, 0, x
    while terms := _terms(left):  # Long division.
        atoms, scale = max(terms.items(), key=_degree)
        if (others := _without(atoms, leading)) is None or scale % factor:
            rest, left = rest + _made({atoms: scale}), left - _made({atoms: scale})
        else:
            part = _made({others: scale // factor})
            whole, left = whole + part, left - part * divisor
    return whole, rest


def _degree(term: tuple[tuple[Atom, ...], int]) -> tuple[Any, ...]:
    return len(term[0]), *map(_KEY, reversed(term[0]))


def _without(atoms: tuple[Atom, ...], others: tuple[Atom, ...]) -> tuple[Atom, ...] | None:
    rest = list(atoms)
    for atom in others:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def exact_quotient(x: int, divisor: int) -> int | None:
    """None unless the divisor evidently divides `x`."""
    if type(x) is int and type(divisor) is int:
        return None if x % divisor else x // divisor
    whole, rest = split(x, divisor)
    return whole if same(rest, 0) else None


def quotient(x: int, divisor: int) -> int:
    """The floor quotient. Where a symbolic divisor is not positive, it may be anything."""
    return (
        _cached(_quotient, x, divisor) if isinstance(x, Size) or isinstance(divisor, Size) else x // divisor
    )


def _quotient(x: int, divisor: int) -> int:
    whole, rest = split(x, divisor)
    if not isinstance(divisor, Size):
        return whole + _by_constant(rest, divisor) if isinstance(rest, Size) else whole
    if same(rest, 0) or (least(rest) >= 0 and surely_lt(rest, divisor)):
        return whole
    return whole - 1 if same(rest, -1) else whole + _of(_Compound(rest, divisor))


def _by_constant(x: Size, divisor: int) -> int:
    """Writes equal quotients alike where it can, since closed sizes are equal only if they look it."""
    scales, offset = {atoms: k for atoms, k in x.terms.items() if atoms}, x.terms.get((), 0)
    if all(scale < 0 for scale in scales.values()):
        return -quotient(divisor - 1 - x, divisor)
    if (common := math.gcd(divisor, *scales.values())) > 1:
        reduced = _made({atoms: k // common for atoms, k in scales.items()}) + offset // common
        return quotient(reduced, divisor // common)
    (inner, *others), scale = next(iter(scales.items()))
    if (
        len(scales) == scale == 1
        and not others
        and isinstance(inner, _Compound)
        and type(inner.divisor) is int
    ):
        return quotient(inner.operand + offset * inner.divisor, inner.divisor * divisor)
    return _of(_Compound(x, divisor))


def ceiling(x: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return quotient(x - 1, divisor) + 1


def multiple_of(x: int) -> int:
    """An int that always divides it; 0 if it is 0."""
    return math.gcd(*x.terms.values()) if isinstance(x, Size) else abs(x)


# What can be proved.


def same(x: Any, y: Any) -> bool:
    """Whether two sizes, or two shapes, are evidently equal. Unlike `==`, it never records a guard."""
    if isinstance(x, tuple):
        return len(x) == len(y) and all(map(same, x, y))
    if isinstance(x, Size) or isinstance(y, Size):
        return _terms(x) == _terms(y)
    return bool(x == y)


def surely_le(x: int, y: int) -> bool:
    return least(y - x) >= 0 if isinstance(x, Size) or isinstance(y, Size) else x <= y


def surely_lt(x: int, y: int) -> bool:
    return least(y - x) > 0 if isinstance(x, Size) or isinstance(y, Size) else x < y


def fits(x: int, y: int) -> bool:
    """`x <= y`, for a shape rule. Closed sizes passed the rule while they were open, so need no proof."""
    if not isinstance(room := y - x, Size):
        return room >= 0
    return room >= 0 if room.judge else most(room) >= 0


def least(x: int) -> int:
    """An int that it is never below."""
    return _cached(_least_given_facts, x) if isinstance(x, Size) else x


def most(x: int) -> int:
    return -least(-x) if isinstance(x, Size) else x


def forget_proofs() -> None:
    """For when symbols have gained facts."""
    _cached.cache_clear()


def _least_given_facts(x: Size) -> int:
    bound = _least(x, _DEEPEST_PROOF)
    facts = (fact for symbol in x.symbols for fact in symbol.facts) if bound < 0 else ()
    return max([bound, *(_least(x - fact, _DEEPEST_PROOF) for fact in facts)])


def _least(x: int, depth: int) -> int:
    """Replaces one atom at a time by its bounds, so that what those share with the rest cancels."""
    if not isinstance(x, Size):
        return x
    bound = sum(min(scale * end for end in _corners(atoms)) for atoms, scale in x.terms.items())
    atoms = [atom for atoms in x.terms for atom in atoms]
    is_plain = all(isinstance(atom, Symbol) for atom in atoms)
    if (
        depth <= 0
        or len(x.terms) > _LONGEST_PROOF
        or (is_plain and all(scale > 0 for product, scale in x.terms.items() if product))
    ):
        return bound
    return max(bound, _cached(_least_without, x, max(atoms, key=_KEY), depth - 1))


def _corners(atoms: Iterable[Atom]) -> tuple[int, int]:
    low = high = 1
    for atom in atoms:
        corners = low * atom.least, low * atom.most, high * atom.least, high * atom.most
        low, high = min(corners), max(corners)
    return low, high


def _least_without(x: Size, atom: Atom, depth: int) -> int:
    factor, rest = split(x, Size({(atom,): 1}))
    rises, falls = _least(factor, depth // 2) >= 0, _least(-factor, depth // 2) >= 0
    depth -= not (rises or falls)  # Each such atom doubles the work.

    def at(value: int, divisor: int = 1) -> int:
        return -(-_least(factor * value + rest * divisor, depth) // divisor)

    if isinstance(atom, Symbol):
        low, high, divisor = atom.least, atom.high, 1
    elif atom.divisor is None:
        return (max if rises else min)(at(0), at(atom.operand))
    elif isinstance(atom.divisor, Size):
        low, high, divisor = atom.least, atom.operand if least(atom.operand) >= 0 else atom.most, 1
    else:
        low, high, divisor = atom.operand - atom.divisor + 1, atom.operand, atom.divisor
    return min(at(end, divisor) for end in ([low] if rises else [high] if falls else [low, high]))


def before_call(x: int, is_upper: bool = True) -> int:
    """A bound that has none of the symbols which the program itself sets. Memory is reserved by it."""
    if not any(symbol.is_computed for symbol in symbols_in(x)):
        return x
    total = 0
    for atoms, scale in _terms(x).items():
        rises = is_upper == (scale > 0)
        signed = [atom for atom in atoms if atom.least < 0]
        if len(atoms) == 1 or len(signed) <= rises:
            ends = [_atom_before_call(atom, rises) for atom in atoms]
            total += scale * math.prod(larger(end, 0) if len(ends) > 1 else end for end in ends)
        elif len(signed) == 1:
            others = (larger(_atom_before_call(atom, True), 0) for atom in atoms if atom is not signed[0])
            total += scale * signed[0].least * math.prod(others)
        else:
            reaches = [larger(_atom_before_call(x, True), -_atom_before_call(x, False)) for x in atoms]
            total += (scale if rises else -scale) * math.prod(reaches)
    return total


def _atom_before_call(atom: Atom, is_upper: bool) -> int:
    if not any(symbol.is_computed for symbol in atom.symbols):
        return _of(atom)
    if isinstance(atom, Symbol):
        return before_call(atom.high) if is_upper else atom.least
    operand = before_call(atom.operand, is_upper)
    if atom.divisor is None:
        return larger(operand, 0)
    if isinstance(atom.divisor, Size):
        return larger(operand, 0) if is_upper else smaller(operand, 0)
    return quotient(operand, atom.divisor)


# Values.


def symbols_in(x: int) -> frozenset[Symbol]:
    return x.symbols if isinstance(x, Size) else frozenset()


def is_symbolic(sizes: Iterable[int]) -> bool:
    return Size in map(type, sizes)


def moduli(x: int) -> list[tuple[int, int]]:
    """The dividend and divisor of each quotient by a constant that it has as an atom."""
    atoms = dict.fromkeys(atom for atoms in _terms(x) for atom in atoms if isinstance(atom, _Compound))
    return [(each.operand, each.divisor) for each in atoms if type(each.divisor) is int]


def compute(
    x: int,
    constant: Callable[[int], Number],
    symbol: Callable[[Symbol], Number],
    divide: Callable[[Number, Number], Number],
    maximum: Callable[[Number, Number], Number],
) -> Number:
    """Works a size out in any kind of number that has `+` and `*`, such as those of generated code.

    `divide` must round down, and is given a positive divisor.
    """

    def atom(each: Atom) -> Any:
        if isinstance(each, Symbol):
            return symbol(each)
        if each.divisor is None:
            return maximum(formula(each.operand), constant(0))
        divisor = formula(each.divisor)
        return divide(
            formula(each.operand), divisor if least(each.divisor) > 0 else maximum(divisor, constant(1))
        )

    def formula(size: int) -> Any:
        products = []
        for atoms, scale in sorted(_terms(size).items(), key=_degree, reverse=True):
            factors = [*map(atom, atoms), *([constant(scale)] if scale != 1 or not atoms else [])]
            products.append(functools.reduce(operator.mul, factors))
        return functools.reduce(operator.add, products) if products else constant(0)

    result: Number = formula(x)
    return result


def substitute(x: int, values: Mapping[Symbol, int]) -> int:
    """The values may be formulas. A symbol that has none stays."""
    if not isinstance(x, Size) or x.symbols.isdisjoint(values):
        return x
    products = (math.prod([_substituted(atom, values) for atom in atoms]) * k for atoms, k in x.terms.items())
    return sum(products)


def _substituted(atom: Atom, values: Mapping[Symbol, int]) -> int:
    if isinstance(atom, Symbol):
        return values.get(atom, atom.size)
    operand = substitute(atom.operand, values)
    if atom.divisor is None:
        return larger(operand, 0)
    divisor = substitute(atom.divisor, values)
    return quotient(operand, divisor if isinstance(divisor, Size) else max(divisor, 1))


def estimate(x: int) -> int:
    """Its typical value. It may guide a choice, but no result may depend on it."""
    return _cached(_typical, x) if isinstance(x, Size) else x


def _typical(x: Size) -> int:
    value = substitute(x, {symbol: symbol.typical for symbol in x.symbols})
    return value if x.judge else min(max(value, least(x)), most(x))  # Planned values may contradict facts.
