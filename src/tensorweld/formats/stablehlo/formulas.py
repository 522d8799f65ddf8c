"""Follows the arithmetic that JAX and TensorFlow do on sizes, without the guards that it would seem to need.

They write `n // 2` as a division, some comparisons and a select. So a comparison is kept as a condition, and
is asked of the call at hand only if what it selects has no formula.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorweld.errors import ShapeError
from tensorweld.formats.formulas import Element, Formulas
from tensorweld.formats.importing import Constants
from tensorweld.ir import ops, sizes
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Node, Value
from tensorweld.ir.guards import Guard
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.sizes import Relation, Role, Size, estimate, larger, same, smaller, symbols_in
from tensorweld.ir.types import Array, DType

Condition: TypeAlias = frozenset[Guard]  # It is true if they all hold. None has been asked yet.
Truth: TypeAlias = bool | Condition


class ExportedFormulas(Formulas):
    def __init__(self, constants: Constants) -> None:
        super().__init__(constants)
        self.defined: dict[Element, int] = {}  # The sizes from the data, but for local ones.
        self._roundings: dict[Condition, int] = {}

    def integers(self, root: Value) -> list[int | Element]:
        elements: list[Any] = super().integers(root)
        return [self.defined.get(x, x) if isinstance(x, Element) else _asked(x) + 0 for x in elements]

    def define(self, b: Builder, element: Element, count: Value, high: int | None) -> int:
        """The symbol for an element that the data decides, outside any loop or branch. `count` holds it."""
        if element not in self.defined:
            self.defined[element] = size = b.define_size(count, high)
            if (seen := estimate(size)) < 0 or (high is not None and seen > estimate(high)):
                limit = "" if high is None else f" and at most {estimate(high)}"
                raise ShapeError(f"the data gives a size of {seen}, which must be at least 0{limit}")
        return self.defined[element]

    def _inputs(self, value: Value) -> Sequence[Value]:
        if value.node and isinstance(value.op, ops.Case):
            return [branch.results[value.index] for branch in value.node.regions]
        if isinstance(value.op, ops.Loop) and (kept := self._constants.inputs(value)) != value.operands:
            return kept
        return super()._inputs(value)

    def _compute(self, value: Value, inputs: Sequence[Array]) -> Sequence[Any]:
        rows = zip(*(x.flat for x in inputs), strict=True)
        if isinstance(value.op, ops.Case):
            return [_agreed(*row) for row in rows]
        if not (inputs and value.node and isinstance(value.op, ops.Elementwise | ops.Reduce)):
            return super()._compute(value, inputs)
        if isinstance(value.op, ops.Elementwise):
            found = [self._lazily(value.node, *map(self._current, row)) for row in rows]
            if not any(x is NotImplemented for x in found):
                return found
        plain = np.frompyfunc(lambda x: _asked(self._current(x)), 1, 1)
        return super()._compute(value, [plain(x, out=np.empty_like(x)) for x in inputs])

    def _current(self, x: Any) -> Any:
        return self.defined.get(x, x) if isinstance(x, Element) else x

    def _lazily(self, node: Node, *row: Any) -> Any:
        """None if it has no formula, and NotImplemented if the plain rules will do."""
        op, dtype = node.op, node.operands[-1].dtype
        if isinstance(op, ops.Select) and isinstance(row[0], bool):
            return row[1] if row[0] else row[2]
        if any(isinstance(x, Element) for x in row):
            return row[0] if isinstance(op, ops.Convert) and _widens(dtype, op.dtype) else None
        if dtype is DType.BOOL:
            return _logical(op, *row)
        if not dtype.is_integer:
            return NotImplemented
        match op:
            case ops.Select():
                return self._selected(*row)
            case ops.Compare(direction):
                return _compared(direction, *row)
            case ops.Apply(Fn.MAXIMUM | Fn.MINIMUM as fn):
                return (larger if fn is Fn.MAXIMUM else smaller)(*row)
            case ops.Apply(Fn.SIGN):
                return _sign(*row)
            case ops.Apply(Fn.DIVIDE | Fn.REMAINDER as fn) if row[1] != 0 and not same(row[1], -1):
                whole = self._truncated(*row)
                return whole if fn is Fn.DIVIDE else row[0] - whole * row[1]
        return NotImplemented

    def _truncated(self, x: int, divisor: int) -> int:
        """The quotient, rounded towards zero.

        A framework rounds it down by taking 1 from it if it is inexact and negative. Each way of writing that
        condition is noted with the formula of its value, 0 or 1, so that the result is `x // divisor`.
        """
        sign = 1 if divisor > 0 else -1
        above, below = (larger(side * x, 0) // (sign * divisor) for side in (sign, -sign))
        whole = above - below
        rest = x - whole * divisor
        negative = [_compared(Direction.LT if sign > 0 else Direction.GE, each, 0) for each in (x, rest)]
        negative.append(_compared(Direction.NE, _sign(x), _sign(divisor)))
        for inexact in _test(rest, Relation.NOT_ZERO), _test(-rest, Relation.NOT_ZERO):
            for both in (_both(inexact, each) for each in negative):
                if isinstance(both, frozenset):
                    self._roundings[both] = whole - x // divisor
        return whole

    def _selected(self, condition: Condition, x: int, y: int) -> int | None:
        (first, *others), rise = condition, x - y
        if same(rise, 0) or condition in self._roundings:
            return y + rise * self._roundings.get(condition, 0)
        if not others and first.relation is Relation.NOT_NEGATIVE:
            for extreme, side in (larger, 1), (smaller, -1):
                if any(same(side * rise, first.size + tie) for tie in (0, 1)):
                    return extreme(x, y)
        if any(symbol.is_computed for guard in condition for symbol in symbols_in(guard.size)):
            return None  # It depends on the data anyway.
        return x if _asked(condition) else y


def _sign(x: int) -> int:
    return larger(smaller(x, 1), -1)


def _widens(source: DType, target: DType) -> bool:
    is_integral = source.is_integer and target.is_integer
    return is_integral and target.limits[0] <= source.limits[0] and source.limits[1] <= target.limits[1]


def _agreed(first: Any, *others: Any) -> int | None:
    """The size that every branch gives. One that a branch defines must not leave it."""
    if not all(isinstance(x, int | Size) and same(x, first) for x in (first, *others)):
        return None
    size: int = first
    return None if any(symbol.role is Role.LOCAL for symbol in symbols_in(size)) else size


# Conditions. One that the symbols' ranges decide is a bool.


def _test(size: int, relation: Relation) -> Truth:
    low, high = sizes.least(size), sizes.most(size)
    if low > 0 or high < 0 or low == high or (low == 0 and relation is Relation.NOT_NEGATIVE):
        return relation.holds(low)
    return frozenset({Guard(size, relation)})


def _compared(direction: Direction, x: int, y: int) -> Truth:
    if direction in (Direction.EQ, Direction.NE):
        return _test(x - y, Relation.ZERO if direction is Direction.EQ else Relation.NOT_ZERO)
    rise = x - y if direction in (Direction.GE, Direction.GT) else y - x
    return _test(rise - (direction in (Direction.GT, Direction.LT)), Relation.NOT_NEGATIVE)


def _both(x: Truth, y: Truth) -> Truth:
    if isinstance(x, frozenset):
        return x | y if isinstance(y, frozenset) else y and x
    return x and y


def _negated(x: Truth) -> Truth:
    if not isinstance(x, frozenset) or len(x) > 1:
        return not _asked(x)
    (guard,) = x
    if guard.relation is Relation.NOT_NEGATIVE:
        return _test(-guard.size - 1, guard.relation)
    return _test(guard.size, Relation.NOT_ZERO if guard.relation is Relation.ZERO else Relation.ZERO)


def _logical(op: object, *row: Truth) -> Any:
    x, y = (row[-1], row[0]) if isinstance(row[0], frozenset) else (row[0], row[-1])  # A bool comes first.
    match op:
        case ops.Apply(Fn.NOT):
            return _negated(x)
        case ops.Apply(Fn.AND):
            return _both(x, y)
        case ops.Apply(Fn.XOR) | ops.Compare(Direction.NE):
            return _negated(y) if _asked(x) else y
    return NotImplemented


def _asked(x: Any) -> Any:
    """A condition gets its answer for the call at hand, and so becomes a guard."""
    if not isinstance(x, frozenset):
        return x
    in_order = sorted(x, key=lambda guard: sizes.structure(guard.size))
    return all(guard.relation.holds(guard.size) for guard in in_order)
