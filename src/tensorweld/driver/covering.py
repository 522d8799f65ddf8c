"""Compiles variants until they serve every size in some ranges.

An import takes one path through the front end, and its guards say which sizes would take the same path. Those
are taken away from the ranges, and some size that is left is imported next. An import that raises an error is
a path too, for sizes that the program does not take.

Dimensions that the program wants equal, as in `x + y`, are kept so, though one of them might be 1 instead.
Otherwise three inputs of two dimensions each would need dozens of variants.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Final, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorweld.driver import dispatch
from tensorweld.driver.ranges import ShapeRanges
from tensorweld.driver.variants import Imported, Variant, Variants, why_fixed
from tensorweld.errors import TensorweldError, UnsupportedError
from tensorweld.ir.guards import Guards
from tensorweld.ir.sizes import Relation, Role, Size, Symbol, structure, substitute, symbols_in
from tensorweld.ir.types import Array, Shape
from tensorweld.runtime.sizing import Condition

T = TypeVar("T")
Point: TypeAlias = dict[Symbol, int]

_MOST_FAILURES: Final = 64  # Imports that raise an error, besides two for each range.
_NEARBY: Final = 64  # How far from a size it looks, for one that meets a guard which is not linear.
_MOST_STEPS: Final = 2000  # Of one search.


class _Region(NamedTuple):
    near: Point  # Where a search in it starts.
    conditions: Sequence[Condition]


class Cover(Generic[T]):
    """Adds to `variants`. `importer` takes made-up arguments, and their shapes with symbols."""

    def __init__(
        self,
        variants: Variants[T],
        importer: Callable[[Sequence[Array], list[Shape]], Imported[T]],
        names: Sequence[str],
        wanted: ShapeRanges,
    ) -> None:
        self.made: list[Variant[T]] = []
        self.symbols = [
            Symbol(number, f"{names[at]}.shape[{axis}]", Role.ARGUMENT, low, high, low)
            for number, ((at, axis), (low, high)) in enumerate(wanted.ranges.items())
        ]
        self._variants, self._importer, self._names, self._wanted = variants, importer, names, wanted
        self._paths: list[list[Condition]] = []
        self._served: list[list[Condition]] = []  # The paths of `made`.
        self._equations: list[Condition] = []
        self._errors: list[TensorweldError] = []

    def complete(self) -> None:
        """Unequal sizes are tried first, lest an equation that holds by chance pass for the program's own."""
        alike = {x: max(x.least, round(x.most**0.75)) for x in self.symbols}
        unlike = {
            x: x.least + (size + x.number - x.least) % (x.most - x.least + 1) for x, size in alike.items()
        }
        self._follow(start := unlike)
        if not self.made and unlike != alike:
            self._paths.clear()
            self._follow(start := alike)
        pending = [_Region(start, [])]
        while pending and len(self._errors) < _MOST_FAILURES + 2 * len(self.symbols):
            near, conditions = pending.pop()
            if (point := _meeting(near, [*self._equations, *conditions])) is not None:
                path = next((x for x in self._paths if _holds(x, point)), None)
                path = self._follow(point) if path is None else path
                known = [*self._equations, *conditions]
                pending += _without(_Region(point, conditions), [x for x in path if x not in known])
        if not self.made:
            raise self._errors[min(1, len(self._errors) - 1)]

    def ends(self) -> list[list[Shape]]:
        """The shapes of two calls for each variant, near the two ends of what it serves."""
        starts = {x: x.least for x in self.symbols}, {x: x.most for x in self.symbols}
        points = (_meeting(start, path) for path in self._served for start in starts)
        sizes = dict.fromkeys(tuple(point.values()) for point in points if point is not None)
        return list(map(self._wanted.shapes, sizes))

    def _follow(self, point: Point) -> list[Condition]:
        """Imports and compiles for these sizes."""
        self._paths.append(self._path(point))
        return self._paths[-1]

    def _path(self, point: Point) -> list[Condition]:
        shapes, path, is_imported = self._wanted.shapes(list(point.values())), list[Condition](), False
        types = zip(self._wanted.smallest, shapes, strict=True)
        arrays = [np.broadcast_to(np.ones((), x.dtype.numpy), shape) for x, shape in types]

        def importer(shapes: list[Shape]) -> Imported[T]:
            nonlocal is_imported
            try:
                imported, is_imported = self._importer(arrays, shapes), True
            finally:
                path.extend(x for x in self._guards(shapes) if x not in path)
            return imported

        if len(self.made) == dispatch.MAX_SPECIALISATIONS:
            raise _too_many(self.made[-1])
        try:
            variant = self._variants.make(arrays, importer, self._names, self._wanted.ranges, is_ahead=True)
        except TensorweldError as error:
            if is_imported:
                raise
            self._errors.append(error)
            return path or [Condition(x.size - size, Relation.ZERO) for x, size in point.items()]
        return self._add(variant, path, point)

    def _guards(self, shapes: Sequence[Shape]) -> Iterator[Condition]:
        """Those of the import in progress that are about the ranges alone, in terms of `symbols`."""
        places = zip(self._wanted.ranges, self.symbols, strict=True)
        renamed = {opened: x.size for (at, axis), x in places for opened in symbols_in(shapes[at][axis])}
        for guard in guards.recorded if (guards := Guards.current()) else ():
            if symbols_in(guard.size) <= renamed.keys():
                size = substitute(guard.size, renamed)
                is_flipped = guard.relation is not Relation.NOT_NEGATIVE and structure(size)[-1][1] < 0
                yield Condition(-size if is_flipped else size, guard.relation)  # An equation has one form.

    def _add(self, variant: Variant[T], path: list[Condition], point: Point) -> list[Condition]:
        """Gives the whole path, with a condition for each size that was fixed."""
        shapes = [x.shape for x in variant.code.graph.parameters]
        places = zip(self._wanted.ranges, self.symbols, strict=True)
        fixed = [x for (at, axis), x in places if not isinstance(shapes[at][axis], Size)]
        leaders = {(x.least, x.most, point[x]): x for x in fixed}
        if not self.made:
            counts = (high - low + 1 for low, high, size in leaders if size > 1)
            if math.prod(counts) > dispatch.MAX_SPECIALISATIONS:
                raise _too_many(variant)
            ties = (x.size - leaders[x.least, x.most, point[x]].size for x in fixed if self._errors)
            path = [*(Condition(size, Relation.ZERO) for size in ties if isinstance(size, Size)), *path]
        path += [Condition(x.size - point[x], Relation.ZERO) for x in fixed]
        self._equations += (x for x in path if x.relation is Relation.ZERO and len(symbols_in(x.size)) > 1)
        self.made.append(variant)
        self._served.append(path)
        return path


def _too_many(variant: Variant[T]) -> UnsupportedError:
    return UnsupportedError(
        f"the ranges in `shapes` would take over {dispatch.MAX_SPECIALISATIONS} compilations: "
        f"{why_fixed(variant.code)}",
        fix="narrow them, or give that dimension one size",
    )


def _without(region: _Region, path: Sequence[Condition]) -> list[_Region]:
    """The parts that are off the path. Those that relate the most sizes are the likeliest, and come last."""
    parts = [
        region._replace(conditions=[*region.conditions, *path[:at], _negated(x)]) for at, x in enumerate(path)
    ]
    return sorted(parts, key=lambda part: len(symbols_in(part.conditions[-1].size)))


def _negated(condition: Condition) -> Condition:
    size, relation = condition
    if relation is Relation.NOT_NEGATIVE:
        return Condition(-size - 1)
    return Condition(size, Relation.NOT_ZERO if relation is Relation.ZERO else Relation.ZERO)


def _holds(conditions: Sequence[Condition], point: Point) -> bool:
    return all(x.relation.holds(substitute(x.size, point)) for x in conditions)


def _meeting(start: Point, conditions: Sequence[Condition]) -> Point | None:
    """Sizes near `start` that meet the conditions, if it finds any. It mends one condition at a time.

    Sizes that many dimensions share are the last to be moved, since those probably have to stay equal.
    """
    if not set(conditions).isdisjoint(map(_negated, conditions)):
        return None
    peers = Counter((x.least, x.most, size) for x, size in start.items())
    pending: list[tuple[Point, frozenset[Symbol]]] = [(start, frozenset())]
    for _ in range(_MOST_STEPS):
        if not pending:
            break
        point, moved = pending.pop()
        if (broken := next((x for x in conditions if not _holds([x], point)), None)) is None:
            return point
        for x in sorted(
            symbols_in(broken.size) - moved, key=lambda x: (-peers[x.least, x.most, start[x]], x.number)
        ):
            own = [each for each in conditions if each is broken or symbols_in(each.size) == {x}]
            sizes = (size for size in _candidates(x, point, own) if _holds(own, point | {x: size}))
            pending += [(point | {x: size}, moved | {x}) for size in reversed([*islice(sizes, 2)])]
    return None


def _candidates(symbol: Symbol, point: Point, conditions: Sequence[Condition]) -> list[int]:
    """Sizes around the present one, and around where each condition changes sign. The nearest come first."""
    centres = {point[symbol], symbol.least, symbol.most}
    for size, _ in conditions:

        def is_negative(value: int, size: int = size) -> bool:
            return substitute(size, point | {symbol: value}) < 0

        span, at_top = range(symbol.least, symbol.most + 1), is_negative(symbol.most)
        centres.add(symbol.least + bisect_left(span, True, key=lambda x: is_negative(x) == at_top))
    sizes = {x for centre in centres for x in range(centre - _NEARBY, centre + _NEARBY + 1)}
    return sorted(
        (x for x in sizes if symbol.least <= x <= symbol.most), key=lambda x: abs(x - point[symbol])
    )
