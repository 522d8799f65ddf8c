"""What a counter can index: ranges, arrays, and `enumerate`, `zip` or `reversed` of them."""

import builtins
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, Final

import numpy as np

from tensorweld.ir.ops import Fault
from tensorweld.numpy.array import Traced, length
from tensorweld.numpy.conversion import is_symbolic
from tensorweld.numpy.errors import BadTypeError, refuse, users_line
from tensorweld.numpy.operators import call
from tensorweld.numpy.selection import Selection
from tensorweld.numpy.trace import active, running

_ENDLESS: Final = 1 << 48  # More steps than any loop will take.


class Steps(Iterator[Any]):
    """`item(i) for i in range(start, stop)`, where the bounds may be traced."""

    def __init__(self, start: Any, stop: Any, item: Callable[[Any], Any] = lambda i: i) -> None:
        self.start, self.stop, self.item = start, stop, item
        self.kind: type = Steps  # What it stands for.
        self.is_lost = False  # A compiled loop has left it at a place that only the program knows.

    @staticmethod
    def of(x: Any) -> "Steps":
        """Takes what `is_counted` accepts."""
        if isinstance(x, Steps | Range):
            return x if isinstance(x, Steps) else iter(x)
        if isinstance(x, range):
            return _stepping(x.start, x.stop, x.step)
        array = x.compacted() if isinstance(x, Selection) else x
        return Steps(0, length(array.shape[0]), array.__getitem__)

    def __next__(self) -> Any:
        if self.is_lost:
            raise refuse(
                "this iterator has been used by a compiled loop, or by another iterator", "make a new one"
            )
        if type(self.stop) is not int or type(self.start) is not int:
            self.start, self.stop = operator.index(self.start), operator.index(self.stop)
        if self.start >= self.stop:
            raise StopIteration
        self.start += 1
        return self.item(self.start - 1)

    def from_zero(self) -> "Steps":
        start, item = self.start, self.item
        return self if _is(start, 0) else Steps(0, self.stop - start, lambda i: item(start + i))


def _is(x: Any, number: int) -> bool:
    return type(x) is int and x == number


def _stepping(start: Any, stop: Any, step: Any) -> Steps:
    if _is(step, 1):
        return Steps(start, stop)
    if _is(step, -1):
        return Steps(0, start - stop, lambda i: _between(start - i))
    if type(step) is int:
        count = (stop - start + step - 1) // step if step > 0 else (start - stop - step - 1) // -step
    else:
        count = -((start - stop) // step)
    return Steps(0, count, lambda i: _between(start + i * step))


def _between(item: Any) -> Any:
    """An item lies between the bounds, so it fits in 64 bits even if a term of it does not."""
    if isinstance(item, Traced):
        item.wrapped = None
    return item


class Range:
    """A `range` that has a traced bound. Any use but a loop over it needs their values."""

    def __init__(self, *bounds: Any) -> None:
        range(*(1 if isinstance(x, Traced) else x for x in bounds))  # For Python's errors.
        given = [0, *map(_integer, bounds)] if len(bounds) == 1 else list(map(_integer, bounds))
        self.start, self.stop, self.step = [*given, 1][:3]
        if isinstance(self.step, Traced):
            active().require(self.step.read() != 0, Fault.VALUE, "range() arg 3 must not be zero")

    def __iter__(self) -> Steps:
        return _stepping(self.start, self.stop, self.step)

    def __contains__(self, x: Any) -> bool:
        return x in self._known()

    def __getitem__(self, key: Any) -> Any:
        return self._known()[key]

    def __len__(self) -> int:
        return len(self._known())

    def __eq__(self, other: object) -> bool:
        return self._known() == other

    def __hash__(self) -> int:
        return hash(self._known())

    def __repr__(self) -> str:
        return repr(self._known())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._known(), name)

    def _known(self) -> range:
        return range(self.start, self.stop, self.step)


def _integer(x: Any) -> Any:
    if not is_symbolic(x):
        return operator.index(x)
    if x.ndim or x.dtype.kind not in ("iub" if x.is_weak else "iu"):
        raise BadTypeError(f"{x!r} cannot be interpreted as an integer", where=users_line())
    return call(int, x)


def kind_of(x: Any) -> type | None:
    """The type that Python would have in place of one of ours."""
    return range if type(x) is Range else x.kind if type(x) is Steps else None


def is_counted(x: Any) -> bool:
    """An iterator is left out unless it is ours, since its other users must see it advance."""
    is_array = issubclass(type(x), Traced | Selection) and x.ndim > 0
    return bool(running()) and (is_array or type(x) in (range, Range, Steps))


def _taken(x: Any) -> Steps:
    """From now on its items are given by another iterator."""
    steps = Steps.of(x)
    made = Steps(steps.start, steps.stop, steps.item).from_zero()
    steps.is_lost = True
    return made


def _range(*bounds: Any) -> Any:
    if not is_symbolic(bounds):
        return range(*bounds)
    made = Range(*bounds)
    return (
        made if is_symbolic((made.start, made.stop, made.step)) else range(made.start, made.stop, made.step)
    )


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if not is_counted(iterable):
        return enumerate(iterable, start)
    steps, first = _taken(iterable), _integer(start)
    return Steps(0, steps.stop, lambda i: (i if _is(first, 0) else first + i, steps.item(i)))


def _zip(*iterables: Any, strict: bool = False) -> Any:
    if (
        not iterables
        or not all(map(is_counted, iterables))
        or len(set(map(id, _own(iterables)))) < len(_own(iterables))
    ):
        return zip(*iterables, strict=strict)
    if strict and (_own(iterables) or not _are_equally_long(iterables)):
        return zip(*iterables, strict=strict)
    parts = [_taken(x) for x in iterables]
    return Steps(0, _least([x.stop for x in parts]), lambda i: tuple(x.item(i) for x in parts))


def _own(iterables: tuple[Any, ...]) -> list[Steps]:
    return [x for x in iterables if isinstance(x, Steps)]


def _are_equally_long(iterables: tuple[Any, ...]) -> bool:
    return all(a == b for a, b in itertools.pairwise(Steps.of(x).from_zero().stop for x in iterables))


def _least(counts: list[Any]) -> Any:
    return call(min, *counts) if is_symbolic(counts) and len(counts) > 1 else min(counts)


def _reversed(sequence: Any) -> Any:
    if not is_counted(sequence) or isinstance(sequence, Steps | range):
        return Steps.of(sequence[::-1]) if type(sequence) is range and running() else reversed(sequence)
    steps = Steps.of(sequence)
    last = steps.stop - 1
    return Steps(0, steps.stop - steps.start, lambda i: steps.item(last - i))


def _count(*arguments: Any, **named: Any) -> Any:
    given = {"start": 0, "step": 1} | dict(zip(("start", "step"), arguments, strict=False)) | named
    is_whole = all(type(x.example() if isinstance(x, Traced) else x) is int for x in given.values())
    if not is_whole or not running() or len(arguments) + len(named) > 2 or len(given) > 2:
        return itertools.count(*arguments, **named)
    return Steps(0, _ENDLESS, lambda i: given["start"] + i * given["step"])


def _product(*iterables: Any, repeat: int = 1) -> Any:
    if not running() or not iterables or repeat < 1 or any(type(x) not in (range, Range) for x in iterables):
        return itertools.product(*iterables, repeat=repeat)
    parts = [Steps.of(x).from_zero() for x in iterables * repeat]
    counts = [call(max, x.stop, 0) if is_symbolic(x.stop) else max(x.stop, 0) for x in parts]

    def item(i: Any) -> tuple[Any, ...]:
        found = []
        for steps, count in zip(parts[:0:-1], counts[:0:-1], strict=True):
            found.append(steps.item(i % count))
            i //= count
        return parts[0].item(i), *found[::-1]

    return Steps(0, math.prod(counts), item)


def _ndindex(*shape: Any) -> Any:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    is_plain = running() and sizes and all(is_symbolic(x) or (type(x) is int and x >= 0) for x in sizes)
    return _product(*map(_range, sizes)) if is_plain else np.ndindex(*shape)


ITERABLES: Final[dict[type, Callable[..., Any]]] = {
    builtins.range: _range,
    builtins.enumerate: _enumerate,
    builtins.zip: _zip,
    builtins.reversed: _reversed,
    itertools.count: _count,
    itertools.product: _product,
    np.ndindex: _ndindex,
}
