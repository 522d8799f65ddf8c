"""Numbers whose type depends on the path taken, such as a total that starts as 0 and becomes an np.float64.

The value is held in a type that is exact for all the alternatives, and a *tag* says which of them it is. Most
operations give the same result for each, and then nothing reads the tag and the compiler removes it.
"""

import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, TypeAlias

import numpy as np

from tensorweld.analysis.ranges import Range, hull, value_range
from tensorweld.ir import ops
from tensorweld.ir.ops import Fault
from tensorweld.ir.patterns import alike
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.array import Traced, fresh, is_supported, scalar
from tensorweld.numpy.conversion import WRITERS, Arguments, Named, tensor
from tensorweld.numpy.errors import refuse
from tensorweld.numpy.flow.failures import fail_unless
from tensorweld.numpy.operators import UFUNCS, Operators
from tensorweld.numpy.scalars import is_python
from tensorweld.numpy.sizes import decided
from tensorweld.numpy.trace import Buffer, active
from tensorweld.numpy.trees import ABSENT, mapped, within

Kinds: TypeAlias = frozenset[type]
NONE: Final = types.NoneType
_PYTHON: Final = {NONE: DType.BOOL, bool: DType.BOOL, int: DType.I64, float: DType.F64, complex: DType.C128}
_WEAK: Final = {dtype: kind for kind, dtype in _PYTHON.items()}
_TAGS: Final[list[Any]] = [*_PYTHON, *DType]
_TAG: Final = TensorType(DType.I32)
_MOST_CASES: Final = 64
_EXACT_IN_FLOAT: Final = 1 << 53
_CONVERSIONS: Final = (bool, int, float, complex)
_KEEPING: Final = (round, np.real, np.imag)  # They give a Python number for a Python number.
FIX: Final = "give the variable one type on all paths, as with `np.float64(0)` or `float(x)`"


def _dtype(kind: type) -> DType:
    return _PYTHON.get(kind) or DType.of(np.dtype(kind))


def _tag(kind: type) -> int:
    return _TAGS.index(kind if kind in _PYTHON else _dtype(kind))


def _converted(x: Tensor, dtype: DType) -> Tensor:
    x = Tensor(x.b, x.value)
    return (t.real(x) if x.dtype.is_complex and not dtype.is_complex else x).astype(dtype)


def listed(kinds: Iterable[type]) -> str:
    return " or ".join(sorted(x.__name__ if x in _PYTHON else f"np.{x.__name__}" for x in kinds))


class Mixed(Traced):
    """To code that does not look for one, it is a number of the type that holds it."""

    __slots__ = ("kinds", "tag")
    __hash__ = Traced.__hash__

    def __init__(self, value: Tensor, tag: Tensor, kinds: Kinds) -> None:
        super().__init__(Buffer(Tensor(value.b, value.value), active().scope))
        self.kinds, self.tag, self.is_scalar = kinds, tag, True
        self.is_weak = value.dtype.numpy.type not in kinds and _WEAK.get(value.dtype) in kinds

    def is_kind(self, *kinds: type) -> Tensor:
        return functools.reduce(
            operator.or_, (active().local(self.tag) == tag for tag in sorted(map(_tag, kinds)))
        )

    def held(self) -> Traced:
        """As a number of the type that holds it. None is 0."""
        made = Traced(self.buffer)
        made.is_scalar, made.is_weak, made.wrapped = True, self.is_weak, self.wrapped
        return made

    def as_kind(self, kind: type) -> Traced | None:
        if kind is NONE:
            return None
        made = scalar(_converted(_low_bits(self), _dtype(kind)), is_weak=kind in _PYTHON)
        made.wrapped = self.wrapped if kind is int else None
        return made

    def read(self) -> Tensor:
        if NONE in self.kinds:
            fail_unless(~self.is_kind(NONE), TypeError("a number is required, not 'NoneType'"))
        return super().read()

    def known(self, purpose: str, fix: str = "") -> Any:
        return typed(self.held().known(purpose, fix), scalar(self.tag).known(purpose, fix))

    def snapshot(self) -> tuple[list[Tensor], Callable[..., Any]]:
        return [self.held().read(), self.tag], typed

    def __eq__(self, other: object) -> Any:
        return scalar(self.is_kind(NONE), True) if other is None else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return scalar(~self.is_kind(NONE), True) if other is None else super().__ne__(other)


def typed(value: Array, tag: int) -> Any:
    """The number that a call gives."""
    kind, number = _TAGS[tag] if tag < len(_PYTHON) else _TAGS[tag].numpy.type, np.asarray(value)[()]
    return None if kind is NONE else kind(number if _dtype(kind).is_complex else number.real)


def kinds_of(x: Any) -> Kinds:
    if type(x) is Mixed:
        return x.kinds
    return frozenset(
        {(_WEAK[DType.of(x.dtype)] if x.is_weak else x.dtype.type) if isinstance(x, Traced) else type(x)}
    )


def _low_bits(x: Traced) -> Tensor:
    """With no check that it has not outgrown them."""
    return active().local(x.buffer.contents) if isinstance(x.buffer.contents, Tensor) else x.read()


@dataclass(frozen=True, slots=True)
class Number:
    """What can be told of a scalar or None, but its value."""

    kinds: Kinds
    dtype: DType
    range: Range | None = None  # Of an integer.
    may_wrap: bool = False
    constant: Any = ABSENT

    @staticmethod
    def of(x: Any) -> "Number | None":
        if isinstance(x, Traced):
            if not x.is_scalar:
                return None
            contents, dtype = x.buffer.contents, DType.of(x.dtype)
            is_whole = dtype.is_integer or dtype is DType.BOOL
            found = (
                value_range(contents.value, active().ranges)
                if is_whole and isinstance(contents, Tensor)
                else None
            )
            return Number(kinds_of(x), dtype, found, x.wrapped is not None)
        kind = type(x)
        if kind is int and not DType.I64.limits[0] <= x <= DType.I64.limits[1]:
            return None
        if kind not in _PYTHON and not (isinstance(x, np.number | np.bool_) and is_supported(x.dtype)):
            return None
        value = False if x is None else x
        found = None if _dtype(kind).is_float or _dtype(kind).is_complex else (int(value),) * 2
        return Number(frozenset({kind}), _dtype(kind), found, constant=value)

    def joined(self, other: "Number") -> "Number":
        if self._fits(other.dtype) != other._fits(self.dtype):
            dtype = other.dtype if self._fits(other.dtype) else self.dtype
        else:
            dtype = DType.of(np.result_type(self.dtype.numpy, other.dtype.numpy))
        found = hull(self.range, other.range) if self.range and other.range and dtype.is_integer else None
        return Number(self.kinds | other.kinds, dtype, found, self.may_wrap or other.may_wrap)

    def _fits(self, dtype: DType) -> bool:
        """Whether it is a constant that the type holds exactly."""
        if (
            self.constant is ABSENT
            or np.result_type(np.asarray(self.constant).item(), dtype.numpy) != dtype.numpy
        ):
            return False
        with np.errstate(all="ignore"):
            number = np.asarray(self.constant).item()
            return bool(np.asarray(self.constant).astype(dtype.numpy).item() == number or number != number)

    @property
    def types(self) -> list[TensorType]:
        tag, flag = [_TAG] * (len(self.kinds) > 1), [TensorType(DType.BOOL)] * self.may_wrap
        return [TensorType(self.dtype), *tag, *flag]

    def parts(self, x: Any) -> list[Tensor]:
        trace, found = active(), [self._value(x)]
        if len(self.kinds) > 1:
            found.append(trace.local(x.tag) if type(x) is Mixed else tensor(_tag(*kinds_of(x)), np.int32))
        if self.may_wrap:
            is_flagged = isinstance(x, Traced) and x.wrapped is not None
            found.append(trace.local(x.wrapped) if is_flagged else tensor(False))
        return found

    def _value(self, x: Any) -> Tensor:
        own = Number.of(x)
        assert own is not None
        if own._fits(self.dtype):
            return tensor(np.asarray(own.constant).astype(self.dtype.numpy))
        value = _low_bits(x) if isinstance(x, Traced) else tensor(own.constant)
        made = _converted(value, self.dtype)
        is_small = own.range and max(map(abs, own.range)) <= _EXACT_IN_FLOAT
        if own.dtype.is_integer and not self.dtype.is_integer and not is_small:
            problem = "an integer of over 53 bits is in a variable that is a float on another path"
            active().require(_converted(made, own.dtype) == value, Fault.OVERFLOW, problem, FIX)
        return made

    def holding(self, parts: Sequence[Tensor]) -> Any:
        value, kind = parts[0], next(iter(self.kinds))
        if self.range and value.dtype.is_integer:
            active().ranges[value.value] = self.range
        if self.kinds == {NONE}:
            return None
        made = Mixed(value, parts[1], self.kinds) if len(self.kinds) > 1 else scalar(value, kind in _PYTHON)
        made.wrapped = parts[-1] if self.may_wrap else None
        return made

    def narrowed(self, x: Any) -> Any:
        """For a number of a wider form that is known to be of this one."""
        if type(x) is not Mixed or x.kinds == self.kinds:
            return x
        if len(self.kinds) == 1:
            return x.as_kind(*self.kinds)
        made = Mixed(_low_bits(x), x.tag, self.kinds)
        made.wrapped = x.wrapped
        return made


def chosen(test: Tensor, yes: Any, no: Any) -> Any:
    """`yes if test else no`, for two numbers or two new arrays."""
    a, b = Number.of(yes), Number.of(no)
    if a and b:
        form = a.joined(b)
        pairs = zip(form.parts(yes), form.parts(no), strict=True)
        picked = [x if alike(x.value, y.value) else t.where(test, x, y) for x, y in pairs]
        return replace(form, range=None).holding(picked)
    are_arrays = isinstance(yes, Traced) and isinstance(no, Traced) and not a and not b
    if are_arrays and yes.dtype == no.dtype and decided(lambda: yes.shape == no.shape, False):
        is_ordered = yes.is_row_major and no.is_row_major
        return fresh(t.where(test.broadcast(yes.shape, ()), yes.read(), no.read()), is_ordered)
    if type(yes) is tuple and type(no) is tuple and len(yes) == len(no):
        return tuple(chosen(test, x, y) for x, y in zip(yes, no, strict=True))
    if type(yes) is type(no) and not isinstance(yes, Operators) and yes == no:
        return yes
    raise refuse("the type of this result depends on the path that was taken to it", FIX)


def _are_unlike(numbers: Arguments) -> bool:
    is_recorded = all(map(is_python, numbers)) and all(x.step for x in numbers if isinstance(x, Traced))
    return not is_recorded and all(map(Number.of, numbers)) and len(set().union(*map(kinds_of, numbers))) > 1


def _extreme(function: Any, best: Any, *others: Any) -> Any:
    """`min` or `max`, which gives one of the numbers as it is."""
    for other in others:
        is_better = other < best if function is min else other > best
        if isinstance(is_better, Traced):
            ranges = [form.range for form in map(Number.of, (other, best)) if form and form.range]
            best = chosen(tensor(is_better, bool), other, best)
            if len(ranges) == 2 and best.dtype.kind in "iu":  # It may be a size, which needs a bound.
                active().ranges[_low_bits(best).value] = tuple(map(function, *ranges))
        else:
            best = other if is_better else best
    return best


def applied(process: Callable[..., Any], function: Any, arguments: Arguments, keywords: Named) -> Any:
    """Makes a call with `process`, once for each type that its operands may have if that matters."""
    if (function is min or function is max) and _are_unlike(arguments):
        return _extreme(function, *arguments)
    mixed = list({id(x): x for x in within((arguments, keywords)) if type(x) is Mixed}.values())
    if not mixed:
        return process(function, arguments, keywords)
    if _is_indifferent(function, arguments, keywords, mixed):
        for x in mixed:
            if NONE in x.kinds:
                x.read()
        return process(function, *mapped(_held, (arguments, keywords)))
    cases = list(itertools.product(*(sorted(x.kinds, key=_tag) for x in mixed)))
    if len(cases) > _MOST_CASES:
        raise refuse("too many of these numbers have a type that depends on the path taken", FIX)
    trace, results, first = active(), [], len(active().builder.nodes)
    for case in cases:
        test = functools.reduce(operator.and_, (x.is_kind(kind) for x, kind in zip(mixed, case, strict=True)))
        with trace.assuming(test):
            alone = {id(x): x.as_kind(kind) for x, kind in zip(mixed, case, strict=True)}
            given, names = mapped(lambda x: alone.get(id(x), x), (arguments, keywords))  # noqa: B023
            try:
                results.append(
                    (test, function(*given) if function in UFUNCS else process(function, given, names))
                )
            except TypeError as error:
                if case is cases[-1] and not results:
                    raise
                fail_unless(tensor(False), TypeError(getattr(error, "problem", str(error))))
    buffers = [x.buffer for x in within((arguments, keywords)) if isinstance(x, Traced) and not x.is_scalar]
    if any(isinstance(x, Traced) and x.buffer in buffers for x in within(results[0][1])):
        return process(function, *mapped(_held, (arguments, keywords)))  # A view takes only sizes from them.
    if any(isinstance(node.op, ops.CustomCall) for node in trace.builder.nodes[first:]):
        raise refuse(f"this is given a number that may be {listed(mixed[0].kinds)}", FIX)
    return functools.reduce(lambda no, yes: chosen(yes[0], yes[1], no), results[-2::-1], results[-1][1])


def _held(x: Any) -> Any:
    return x.held() if type(x) is Mixed else x


def _is_indifferent(function: Any, arguments: Arguments, keywords: Named, mixed: list[Mixed]) -> bool:
    """Whether the result is the same whichever type the numbers have."""
    if function in (operator.getitem, operator.setitem):
        keys = [x.kinds - {NONE} for x in within(arguments[1]) if type(x) is Mixed]
        if not all(_dtype(kind).is_integer for kinds in keys for kind in kinds):
            raise refuse(f"this index may be {listed(frozenset().union(*keys))}", FIX)
        return True
    if (
        function in _CONVERSIONS
        or getattr(function, "__self__", None) is math
        or _writes(function, arguments, keywords)
    ):
        return True
    if function in _KEEPING:
        return False
    if function in UFUNCS and any(NONE in x.kinds for x in mixed):
        return False
    choices = [_samples(x) for x in within((arguments, keywords)) if isinstance(x, Operators) or Number.of(x)]
    choices = [each for each in choices if each]
    if function in UFUNCS and all(any(type(x) in _PYTHON for x in each) for each in choices):
        return False
    if function in UFUNCS or isinstance(function, np.ufunc):
        return len({np.result_type(*case) for case in itertools.product(*choices)}) == 1
    narrow = [x for each in choices for x in each if np.result_type(x).itemsize < 8 and len(each) == 1]
    return not narrow and all(len({np.result_type(y) for y in _samples(x)}) == 1 for x in mixed)


def _writes(function: Any, arguments: Arguments, keywords: Named) -> bool:
    is_ufunc = isinstance(function, np.ufunc)
    has_out = "out" in keywords or (is_ufunc and len(arguments) > function.nin)
    return has_out or function in WRITERS or getattr(function, "__name__", "") == "at"


def _samples(x: Any) -> list[Any]:
    """A number of each type that it may have, or be taken for."""
    if isinstance(x, Operators) and not x.is_scalar:
        return [x.dtype.type()]
    kinds = kinds_of(x) | kinds_of(x.held() if type(x) is Mixed else x)
    return [kind() for kind in kinds - {NONE}]
