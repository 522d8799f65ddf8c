"""Integer scalars as affine functions of loop counters, and proofs about them.

A range says that `k` is from 0 to 99. An affine form keeps how values are related, so it can also prove that
`k - i` is positive in `for k in range(i + 1, n)`. A proof replaces one unknown after another by its bounds,
from the innermost outwards.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from tensorweld.analysis.ranges import value_range
from tensorweld.ir import ops, sizes
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.patterns import splat
from tensorweld.ir.sizes import Role, Symbol

_DEEPEST_FORM: Final = 24  # Ops that one form looks through.
_LONGEST_PROOF: Final = 64  # Bounds that one proof may try.
_WIDEST_SHIFT: Final = 8  # Any integer of 8 bits or more can be shifted by less.

_NUMBERS: Final = itertools.count()


class Unknown:
    """An integer that, times `divisor`, is no less than each of `lows` and no more than each of `highs`.

    Those have only unknowns that were made earlier, which have lower numbers.
    """

    __slots__ = ("divisor", "highs", "lows", "number")

    def __init__(self, lows: Sequence["Affine"], highs: Sequence["Affine"], divisor: int) -> None:
        self.lows, self.highs, self.divisor, self.number = lows, highs, divisor, next(_NUMBERS)


@dataclass(frozen=True, slots=True)
class Affine:
    """A size, plus multiples of unknowns in the order of their numbers."""

    constant: int = 0
    terms: tuple[tuple[Unknown, int], ...] = ()

    @staticmethod
    def between(lows: Sequence["Affine"], highs: Sequence["Affine"], divisor: int = 1) -> "Affine":
        return Affine(0, ((Unknown(lows, highs, divisor), 1),))

    def __add__(self, other: "Affine | int") -> "Affine":
        if not isinstance(other, Affine):
            return Affine(self.constant + other, self.terms)
        scales = Counter(dict(self.terms))
        scales.update(dict(other.terms))
        terms = sorted((term for term in scales.items() if term[1]), key=lambda term: term[0].number)
        return Affine(self.constant + other.constant, tuple(terms))

    def __mul__(self, scale: int) -> "Affine":
        return Affine(self.constant * scale, tuple((x, k * scale) for x, k in self.terms if scale))

    def __sub__(self, other: "Affine | int") -> "Affine":
        return self + other * -1

    @property
    def size(self) -> int | None:
        """None unless it is known before the program runs."""
        return None if self.terms else self.constant

    def stride(self, counter: "Affine", inner: Collection["Affine"] = ()) -> int | None:
        """How far it moves at each step of a loop, while the `inner` counters stand still.

        None if it may also depend on what a step computes.
        """
        ((unknown, _),), still = counter.terms, {x for each in inner for x, _ in each.terms}
        if any(x.number > unknown.number and x not in still for x, _ in self.terms):
            return None
        return dict(self.terms).get(unknown, 0)

    def surely_le(self, other: "Affine | int") -> bool:
        return any(bound >= 0 for bound in (self * -1 + other).lower_bounds())

    def lower_bounds(self) -> Iterator[int]:
        """Some ints that it is never below."""
        pending = [(self, 1)]  # Each is a lower bound of this multiple of it.
        for _ in range(_LONGEST_PROOF):
            if not pending:
                return
            bound, times = pending.pop()
            if not bound.terms:
                yield -(-sizes.least(bound.constant) // times)
                continue
            unknown, scale = bound.terms[-1]
            rest = Affine(bound.constant, bound.terms[:-1]) * unknown.divisor
            ends = unknown.lows if scale > 0 else unknown.highs
            pending += [(rest + end * scale, times * unknown.divisor) for end in ends]

    def is_within(self, low: int, high: "Affine | int") -> bool:
        return Affine(low).surely_le(self) and self.surely_le(high)


class Scope:
    """The forms of one graph's integer scalars, in one run of that graph."""

    def __init__(self, symbols: Mapping[Symbol, Affine] | None = None) -> None:
        self.facts: tuple[Affine, ...] = ()  # None of these is negative. They are set before any `of`.
        self._forms: dict[Value, Affine] = {}
        self._symbols = dict(symbols or {})  # The local sizes, which may differ from step to step.

    def inside(self, node: Node, region: Graph, after: Affine | None = None) -> "Scope":
        """For one run of a region of a loop or branch here. A For's counter may come `after` another."""
        op, inner = node.op, Scope(self._symbols)
        inner.facts = self.facts
        fixed = node.operands[op.varying if isinstance(op, ops.Loop) else 1 :]
        for parameter, operand in zip(reversed(region.parameters), reversed(fixed), strict=False):
            if _is_index(operand):
                inner._forms[parameter] = self.of(operand)
        if isinstance(op, ops.WithSize):
            count = self.of(node.operands[0])
            if op.symbol.role is Role.LOCAL:
                inner._symbols[op.symbol] = count
        elif isinstance(op, ops.For):
            start, stop = self.bounds(node)
            counter = Affine.between([start if after is None else after + 1], [stop - 1])
            inner._forms[region.parameters[op.carried]] = counter
        return inner

    def bind(self, parameter: Value, form: Affine) -> None:
        self._forms[parameter] = form

    def proves(self, lesser: Affine, greater: Affine, assumed: Sequence[Affine] = ()) -> bool:
        """Whether `lesser <= greater` follows from the unknowns' bounds and at most one fact."""
        gap = greater - lesser
        unknowns = {x for x, _ in gap.terms}
        facts = (x for x in (*self.facts, *assumed) if not unknowns.isdisjoint(dict(x.terms)))
        return Affine().surely_le(gap) or any(x.surely_le(gap) for x in facts)

    def bounds(self, loop: Node) -> tuple[Affine, Affine]:
        """The start and the stop of a For."""
        start, stop = loop.operands[len(loop.results) : len(loop.results) + 2]
        return self.of(start), self.of(stop)

    def steps(self, loop: Node) -> int | None:
        """How many a For takes, if that is known before the program runs."""
        start, stop = self.bounds(loop)
        span = (stop - start).size
        return None if span is None else sizes.larger(span, 0)

    def of(self, x: Value, depth: int = _DEEPEST_FORM) -> Affine:
        if x not in self._forms:
            form = self._derived(x, depth - 1) if depth and _is_index(x) else None
            lowest, highest = map(Affine, x.dtype.limits if form else (0, 0))
            if not (
                form and self.proves(lowest, form) and self.proves(form, highest)
            ):  # It may have wrapped.
                low, high = value_range(x)
                form = Affine.between([Affine(low)], [Affine(high)])
            self._forms[x] = form
        return self._forms[x]

    def of_size(self, size: int) -> Affine:
        form, rest = Affine(), size
        for symbol in sorted(sizes.symbols_in(size) & self._symbols.keys(), key=lambda x: x.number):
            scale, rest = sizes.split(rest, symbol.size)
            if isinstance(scale, sizes.Size) or symbol in sizes.symbols_in(rest):
                low, high = (Affine(sizes.before_call(size, is_upper)) for is_upper in (False, True))
                return Affine.between([low], [high])
            form += self._symbols[symbol] * scale
        return form + rest

    def _derived(self, x: Value, depth: int) -> Affine | None:
        if (number := splat(x)) is not None:
            return Affine(int(number))
        match x.op:
            case ops.SizeValue(size):
                return self.of_size(size)
            case ops.Convert() | ops.Reshape() if _is_index(x.operands[0]):
                return self.of(x.operands[0], depth)
            case ops.Apply(Fn.MINIMUM | Fn.MAXIMUM) if (
                self.facts and (at := self.chosen(x, depth)) is not None
            ):
                return self.of(x.operands[at], depth)
            case ops.Apply(fn):
                return _applied(fn, *(self.of(operand, depth) for operand in x.operands))
            case ops.Select() if (holds := self.decided(x.operands[0], depth)) is not None:
                return self.of(x.operands[1 if holds else 2], depth)
        return None

    def decided(self, test: Value, depth: int = _DEEPEST_FORM) -> bool | None:
        """The outcome of a test of order, as of whether an index counts from the end, if it is sure."""
        op = test.op
        if not isinstance(op, ops.Compare) or op.direction in (Direction.EQ, Direction.NE):
            return None
        if not _is_index(test.operands[0]):
            return None
        margin = self.margin(test, depth)
        return True if self.proves(Affine(), margin) else False if self.proves(margin, Affine(-1)) else None

    def margin(self, test: Value, depth: int = _DEEPEST_FORM) -> Affine:
        """A form that is negative just when a test of order fails."""
        op = test.op
        assert isinstance(op, ops.Compare)
        x, y = (self.of(operand, depth) for operand in test.operands)
        gap = x - y if op.direction in (Direction.GT, Direction.GE) else y - x
        return gap - int(op.direction in (Direction.LT, Direction.GT))

    def chosen(self, extreme: Value, depth: int = _DEEPEST_FORM) -> int | None:
        """Which of its operands a minimum or a maximum is sure to be."""
        x, y = (self.of(operand, depth) for operand in extreme.operands)
        lesser = 0 if self.proves(x, y) else 1 if self.proves(y, x) else None
        return lesser if lesser is None or extreme.op == ops.Apply(Fn.MINIMUM) else 1 - lesser


def _is_index(x: Value) -> bool:
    return x.dtype.is_integer and sizes.same(x.type.size, 1)


def _applied(fn: Fn, *operands: Affine) -> Affine | None:
    x, y = operands[0], operands[-1]
    match fn:
        case Fn.ADD:
            return x + y
        case Fn.SUBTRACT:
            return x - y
        case Fn.NEGATE:
            return x * -1
        case Fn.NOT:
            return x * -1 - 1
        case Fn.MULTIPLY if type(x.size) is int or type(y.size) is int:
            return y * x.constant if type(x.size) is int else x * y.constant
        case Fn.SHIFT_RIGHT if type(y.size) is int and 0 <= y.size < _WIDEST_SHIFT and Affine().surely_le(x):
            return Affine.between([Affine(), x - ((1 << y.size) - 1)], [x], 1 << y.size)
        case Fn.MINIMUM:
            return _minimum(x, y)
        case Fn.MAXIMUM:
            return _minimum(x * -1, y * -1) * -1
    return None


def _minimum(x: Affine, y: Affine) -> Affine:
    if x.size is not None and y.size is not None:
        return Affine(sizes.smaller(x.size, y.size))
    if x.surely_le(y):
        return x
    if y.surely_le(x):
        return y
    lows = [max(each.lower_bounds(), default=None) for each in (x, y)]
    return Affine.between(
        [] if lows[0] is None or lows[1] is None else [Affine(min(lows[0], lows[1]))], [x, y]
    )
