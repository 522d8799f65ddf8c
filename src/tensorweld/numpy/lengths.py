"""Turns the traced code's integers into sizes: those from shapes, from a loop's counter and from the data."""

import functools
import operator
from typing import Any

import numpy as np

from tensorweld.analysis.ranges import value_range
from tensorweld.errors import BadValueError
from tensorweld.ir.guards import Guards
from tensorweld.ir.ops import Fault
from tensorweld.ir.sizes import MOST, Role, Size, ceiling, larger, most, symbols_in
from tensorweld.ir.types import DType, Shape
from tensorweld.library import tensor as t
from tensorweld.library.arrays import clip
from tensorweld.library.selecting import Mask
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.array import Traced, scalar
from tensorweld.numpy.errors import BadTypeError, NoFormulaError, refuse
from tensorweld.numpy.operators import call
from tensorweld.numpy.outer import outer_of
from tensorweld.numpy.scalar_guards import Step
from tensorweld.numpy.sizes import decided, not_negative, position
from tensorweld.numpy.trace import active

_NEGATIVE = "negative dimensions are not allowed"


def formula_of(x: Any) -> int | None:
    """The integer as an int or a size. None if only the program can work it out."""
    if not isinstance(x, Traced):
        return operator.index(x)
    if x.dtype.kind not in "iu" or x.ndim:
        raise BadTypeError(f"{x!r} cannot be interpreted as an integer")
    if x.formula and Guards.current() and (x.step or not x.is_knowable):
        return decided(x.formula, None)
    return None if _changes(x.step) or not x.is_knowable else operator.index(x)


def _changes(step: Step | None) -> bool:
    """A number that Python can compute is built in, until it has been seen to change."""
    trace = active()
    outer = outer_of(trace)
    if step is None or (history := outer.history) is None or trace.effect or not Guards.current():
        return False
    if not step.symbols:
        path = f"the size at step {step.number}"
        if history.is_literal or not history.is_changing(path, lambda: step.value):
            history.values[path] = step.value
            return False
        outer.has_number_inputs = trace.is_tentative = True
    return True


def _source(x: Traced) -> Tensor:
    """In the outermost graph that has it, where more can be asked of a size."""
    local = x.read()
    return x.buffer.contents if x.is_scalar and isinstance(x.buffer.contents, Tensor) else local


def _signed(x: Tensor) -> Tensor:
    x = Tensor(x.b, x.value)
    return (t.minimum(x, DType.I64.limits[1]) if x.dtype is DType.U64 else x).astype(DType.I64)


def sliced(start: Any, stop: Any, step: int, size: int) -> tuple[int, int]:
    """The first position of a slice, and its length."""
    if not step:
        raise BadValueError("slice step cannot be zero")
    if step < 0:
        first, count = sliced(_mirrored(start), _mirrored(stop), -step, size)
        return size - 1 - first, count
    first, last = (default if x is None else _position(x, size) for x, default in ((start, 0), (stop, size)))
    is_any_order = sum(symbol.role is Role.DATA for symbol in symbols_in(last - first) - symbols_in(size)) > 1
    return first, ceiling(larger(last - first, 0) if is_any_order else not_negative(last - first), step)


def _mirrored(end: Any) -> Any:
    """The same place in the reversed axis."""
    return end if end is None else -1 - (call(int, end) if isinstance(end, Traced) else operator.index(end))


def _position(end: Any, size: int) -> int:
    if (known := formula_of(end)) is not None and (
        found := decided(lambda: position(known, size), None)
    ) is not None:
        return found

    def define(x: Tensor) -> int:
        x, trace = _signed(x), active()
        x = t.where(x < 0, x + size, x) if value_range(x.value, trace.ranges)[0] < 0 else x
        return x.b.define_size(clip(x, 0, size).value, size, is_local=trace.is_nested)

    return active().size(_source(end), ("position", size), define)


def size_of(x: Any, problem: str | None = _NEGATIVE) -> int:
    """With no `problem`, a negative number is taken for 0."""
    trace, known = active(), formula_of(x)
    if problem:
        is_negative = decided(lambda: known < 0, None) if known is not None else x < 0 if x.step else None
        if is_negative is None:
            trace.require(_signed(x.read()) >= 0, Fault.VALUE, problem)
        elif is_negative:
            raise BadValueError(problem)
    return trace.size(_source(x), ("size",), _defined) if known is None else not_negative(known)


def _defined(x: Tensor) -> int:
    trace, count = active(), t.maximum(_signed(x), 0)
    greatest = value_range(count.value, trace.ranges)[1]
    if not trace.is_nested:
        return x.b.define_size(count.value, None)
    if greatest >= MOST:
        raise refuse(
            "in a loop or a branch, a size that depends on the data must have a bound",
            "write `min(k, limit)`, or slice an array that is large enough",
        )
    return x.b.define_size(count.value, greatest, is_local=True)


def sequence(given: Any) -> list[Any]:
    """A shape may be given as one integer."""
    is_one = not given.ndim if isinstance(given, Traced | np.ndarray) else not np.iterable(given)
    return [given] if is_one else list(given)


def shape_of(given: Any) -> Shape:
    items = sequence(given)
    if any(isinstance(x, bool | np.bool_) for x in items):
        raise BadTypeError("an integer is required")
    return tuple(map(size_of, items))


def selecting(mask: Traced) -> Mask:
    """For a copy of a mask, which is never written to. Like masks select the same number of elements."""
    trace = active()
    here = source = mask.read()
    for scope in trace.scope.outwards():
        source = scope.borrowed.get(mask.buffer, (source,))[0]
    return Mask(here, size=trace.size(source, ("count",), lambda x: Mask(x, trace.is_nested).size))


def counter(i: Tensor, first: Tensor, lower: Any, upper: Any) -> Traced:
    """A loop's counter. If it is used as a size, that is known to be within the loop's bounds."""
    trace = active()
    scope, made = trace.scope, scalar(i, is_weak=True)

    @functools.cache
    def formula() -> int:
        low, high = (_bound(x) for x in (lower, upper))
        if low is None or high is None or most(high - low) < 1 or most(high - low) > 4 * MOST:
            raise NoFormulaError
        with trace.within(scope):
            if not isinstance(low, Size) and low >= 0:
                return i.b.define_size(i.value, high - 1, low, is_local=True)
            return low + i.b.define_size((i - trace.local(first)).value, high - low - 1, is_local=True)

    made.formula = formula if Guards.current() else None
    return made


def _bound(x: Any) -> int | None:
    return x if not isinstance(x, Traced) else x.formula() if x.formula else None
