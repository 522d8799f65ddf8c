"""Finds the work that a mask makes needless, such as half of causal attention's.

An *edge* is an index in a nest's variables. Where it is positive, a point is *beyond* the edge. The mask
`j <= i` is false beyond the edge `j - i`, and so there:

- `where(j <= i, scores, -inf)` does not depend on j, nor does a softmax of that along j. Those nests are
  *flat*: they compute one element of the row, and repeat it.
- `scores` is not read, so its nest need not compute it.

Neither changes any bit of a result. Whether the softmax is 0 there depends on the data, so a product that
takes it is only told to look for zeros.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Final, NamedTuple, TypeAlias

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.patterns import monoid
from tensorweld.ir.sizes import Size, surely_le
from tensorweld.ir.types import Array, DType
from tensorweld.reference import elementwise
from tensorweld.schedule.index import Index, Var
from tensorweld.schedule.nest import (
    Choose,
    Combine,
    Compute,
    Count,
    Literal,
    Nest,
    Pattern,
    Read,
    Term,
    lookups,
)

_LONG_ROW: Final = 128  # Elements. Little could be skipped in a shorter one.
_MOST_TERMS: Final = 100
_MOST_EDGES: Final = 4
_MOST_SOURCES: Final = 48  # Values that are searched for a factor's mask.
_IDEMPOTENT: Final = Fn.MAXIMUM, Fn.MINIMUM, Fn.AND, Fn.OR


class _Flat(NamedTuple):
    """Beyond the edge, a stored value is the same all along its last axis, and may be a known constant."""

    variables: tuple[Var, ...]
    edge: Index
    known: Array | None

    def edge_at(self, read: Term) -> Index:
        return self.edge.substitute(dict(zip(self.variables, read.at, strict=True)).__getitem__)


_Flats: TypeAlias = Mapping[Value, Sequence[_Flat]]


def find_masked_work(nests: Sequence[Nest], kept: Collection[Value]) -> None:
    """Sets each nest's `edges` and `masked_factor`. The nests go from the last to the first."""
    flats: dict[Value, list[_Flat]] = {}
    regions: dict[Nest, list[_Beyond]] = defaultdict(list)
    for nest in reversed(nests):
        if nest.pattern is Pattern.MATMUL and nest.inner[0].typical >= _LONG_ROW:
            factors = enumerate(nest.node.operands)
            nest.masked_factor = next((side for side, x in factors if _is_masked(x)), None)
        elif _is_plain(nest):
            regions[nest] = [_Beyond(nest, edge, flats) for edge in _edges(nest, flats)]
            _mark_flat(nest, [region for region in regions[nest] if region.is_flat], flats)
    if any(regions.values()):
        _mark_unread(nests, regions, kept)


def _is_plain(nest: Nest) -> bool:
    """Whether it is a short formula over long rows."""
    if nest.pattern not in (Pattern.MAP, Pattern.REDUCE) or len(nest.terms) > _MOST_TERMS:
        return False
    return bool(nest.variables) and nest.variables[-1].typical >= _LONG_ROW and len(nest.results) == 1


def _edges(nest: Nest, flats: _Flats) -> list[Index]:
    found: list[Index] = []
    for term in nest.terms:
        if (excess := _excess(term)) is not None:
            found += [excess, excess * -1 + 1]
        elif isinstance(term.form, Read):
            found += [flat.edge_at(term) for flat in flats.get(term.value, ())]
    along = [edge for edge in dict.fromkeys(found) if edge.stride(nest.variables[-1]) in (1, -1)]
    return [] if not along or any(lookups(term.at) for term in nest.terms) else along[:_MOST_EDGES]


def _mark_flat(nest: Nest, regions: Sequence["_Beyond"], flats: dict[Value, list[_Flat]]) -> None:
    if nest.pattern is Pattern.MAP:
        flats[nest.results[0]] = [_Flat(nest.variables, x.edge, x.known(nest.inputs[0])) for x in regions]
    if nest.pattern is Pattern.MAP or monoid(nest.node.regions[0]) in _IDEMPOTENT:
        nest.edges = tuple(region.edge for region in regions)


def _mark_unread(
    nests: Sequence[Nest], regions: Mapping[Nest, list["_Beyond"]], kept: Collection[Value]
) -> None:
    """Gives a product the edges beyond which none of its readers needs it."""
    products = {x.results[0]: x for x in nests if x.pattern is Pattern.MATMUL and x.results[0] not in kept}
    common: dict[Nest, list[Index]] = {}
    for nest in nests:
        for read in nest.reads:
            if product := products.get(read.value):
                unread = (region.edge for region in regions.get(nest, ()) if read not in region.reads)
                edges = [edge for x in unread if (edge := _in_product(x, read, product)) is not None]
                common[product] = [edge for edge in common.get(product, edges) if edge in edges]
    for product, edges in common.items():
        product.edges = tuple(edges)


def _in_product(edge: Index, read: Term, product: Nest) -> Index | None:
    """The same edge in the product's own variables, if the element that is read decides it."""
    own: dict[Var, Index] = {}
    for var in edge.variables:
        for index, loop in zip(read.at, product.outer, strict=True):
            if index == Index.of(var):
                own[var] = Index.of(loop)
            elif not isinstance(var.extent, Size) and index % var.extent == Index.of(var):
                own[var] = Index.of(loop) % var.extent  # Several heads are one run of rows.
    if len(own) < len(edge.variables):
        return None
    edge = edge.substitute(own.__getitem__)
    return edge if edge.stride(product.outer[-1]) in (1, 0, -1) else None


class _Beyond:
    """What is left of a nest's formula beyond one edge."""

    def __init__(self, nest: Nest, edge: Index, flats: _Flats) -> None:
        self.edge = edge
        self.reads: set[Term] = set()
        self._last = nest.variables[-1]
        self._flats = flats
        self._known: dict[Term, Array | None] = {}
        self._same: dict[Term, bool] = {}
        self.is_flat = all(list(map(self._is_same, nest.inputs)))

    def known(self, term: Term) -> Array | None:
        if term not in self._known:
            self._known[term] = self._evaluate(term)
        return self._known[term]

    def _evaluate(self, term: Term) -> Array | None:
        if (excess := _excess(term)) is not None:
            holds, fails = self._implies(excess), self._implies(excess * -1 + 1)
            return np.array(holds) if holds or fails else None
        match term.form:
            case Literal(scalar):
                return scalar
            case Read():
                return next((flat.known for flat in self._flats_of(term)), None)
            case Compute(ops.Select(), (condition, yes, no)):
                choice = self.known(condition)
                return None if choice is None else self.known(yes if choice else no)
            case Compute(op, operands):
                return _folded(op, [self.known(x) for x in operands], term.value.dtype)
        return None

    def _implies(self, excess: Index) -> bool:
        """Whether it is positive wherever the edge is."""
        return surely_le(0, (excess - self.edge).low)

    def _flats_of(self, read: Term) -> Iterator[_Flat]:
        return (flat for flat in self._flats.get(read.value, ()) if self._implies(flat.edge_at(read)))

    def _is_same(self, term: Term) -> bool:
        """Whether it is the same all along the last loop. Notes each read that it needs."""
        if term not in self._same:
            self._same[term] = self.known(term) is not None or self._has_same_parts(term)
        return self._same[term]

    def _has_same_parts(self, term: Term) -> bool:
        is_same = True
        match term.form:
            case Read():
                self.reads.add(term)
                if all(self._last not in index.variables for index in term.at[:-1]):
                    return self._last not in term.variables or any(True for _ in self._flats_of(term))
                return False
            case Compute(ops.Select(), (condition, yes, no)) if (choice := self.known(condition)) is not None:
                return self._is_same(yes if choice else no)
            case Count(position) | Choose(position):
                is_same = self._last not in position.variables
        parts = term.form.operands if isinstance(term.form, Compute | Combine | Choose) else ()
        return all([is_same, *map(self._is_same, parts)])


def _folded(op: ops.Elementwise, operands: Sequence[Array | None], dtype: DType) -> Array | None:
    """Only the ops that masks are made with. Each has one right answer."""
    known = [x for x in operands if x is not None]
    if dtype is DType.BOOL and isinstance(op, ops.Apply) and op.fn in (Fn.AND, Fn.OR):
        for x in known:
            if bool(x) == (op.fn is Fn.OR):
                return x
    if len(known) < len(operands):
        return None
    if isinstance(op, ops.Compare):
        return elementwise.compare(op, *known)
    if isinstance(op, ops.Convert):
        return elementwise.convert(op, *known)
    return elementwise.apply(op, *known) if isinstance(op, ops.Apply) and dtype is DType.BOOL else None


def _excess(term: Term) -> Index | None:
    """If the term orders two positions, an index that is positive just where it is true."""
    if not (isinstance(form := term.form, Compute) and isinstance(op := form.op, ops.Compare)):
        return None
    if (gap := difference(term)) is None or op.direction in (Direction.EQ, Direction.NE):
        return None
    excess = gap if op.direction in (Direction.GT, Direction.GE) else gap * -1
    return excess + int(op.direction in (Direction.GE, Direction.LE))


def difference(comparison: Term) -> Index | None:
    """Its first operand less its second, if they are both positions."""
    assert isinstance(comparison.form, Compute)
    x, y = map(_position, comparison.form.operands)
    return None if x is None or y is None else x - y


def _position(term: Term, depth: int = 4) -> Index | None:
    """An integer that is a sum of indices and constants, and does not wrap."""
    dtype, found = term.value.dtype, None
    if not dtype.is_integer or not depth:
        return None
    match term.form:
        case Count(index):
            found = index
        case Literal(scalar) if abs(int(scalar)) < 1 << 31:
            found = Index(int(scalar))
        case Compute(ops.Convert(), (operand,)):
            found = _position(operand, depth - 1)
        case Compute(ops.Apply(Fn.ADD | Fn.SUBTRACT as fn), operands):
            x, y = (_position(operand, depth - 1) for operand in operands)
            if x is not None and y is not None:
                found = x + y if fn is Fn.ADD else x - y
    least, greatest = dtype.limits
    return found if found and surely_le(least, found.low) and surely_le(found.high, greatest) else None


def _is_masked(factor: Value) -> bool:
    """Whether it is chosen by position, or is a softmax of masked scores. This is only a hint."""
    sources = [factor]
    for value in sources:
        if isinstance(value.op, ops.Elementwise | ops.View | ops.Pad) and len(sources) < _MOST_SOURCES:
            sources += [x for x in value.operands if x not in sources]
    kinds = {op.fn if isinstance(op := x.op, ops.Apply) else type(op) for x in sources}
    is_softmax = {Fn.EXP, Fn.SUBTRACT, ops.Reduce} <= kinds
    return {ops.Iota, ops.Compare} <= kinds or (is_softmax and not kinds.isdisjoint({ops.Select, Fn.ADD}))
