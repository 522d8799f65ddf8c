"""Has the program call a function of NumPy or SciPy that cannot be compiled.

The types of its results are learnt by calling it while tracing, so they are only a guess about later calls.
The program tests them. If they are wrong it raises `Surprise`, and the call starts again with another trace.
"""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import numpy as np

from tensorweld.driver.observing import Observer
from tensorweld.errors import Location, TensorweldError
from tensorweld.ir.sizes import Size, estimate
from tensorweld.ir.types import Array, DType, Shape, TensorType
from tensorweld.library.arrays import clip
from tensorweld.library.tensor import Tensor
from tensorweld.numpy import purity
from tensorweld.numpy.array import Traced, adopted, fresh, is_supported, scalar
from tensorweld.numpy.context import tracing
from tensorweld.numpy.conversion import HANDLERS, Arguments, Named, as_array, tensor
from tensorweld.numpy.effects import effects_of
from tensorweld.numpy.errors import refuse, users_line
from tensorweld.numpy.outer import outer_of
from tensorweld.numpy.performing import CALL, Script, Surprise, performance
from tensorweld.numpy.trace import Trace
from tensorweld.numpy.trees import Proxy

# A function gets copies of the arrays, and these would tell.
_OF_MEMORY: Final = frozenset(
    {np.shares_memory, np.may_share_memory, np.isfortran, np.frombuffer, np.from_dlpack, np.nested_iters}
    | {np.lib.array_utils.byte_bounds}
)
_NUMBERS: Final = (bool, int, float, complex)
_USUAL_ERRORS: Final = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_READ_ONLY: Final = re.compile("read-?only|writ", re.IGNORECASE)
_LEAST_ROOM: Final = 16


class Raised(Exception):
    """Carries the function's own exception past the code that would reword it."""


def can_call_back(function: Any) -> bool:
    is_method = getattr(function, "__objclass__", None) is np.ndarray
    is_view = isinstance(function, type) and purity.package(purity.home(function)) == "numpy"  # As np.nditer.
    is_special = is_method or is_view or function in HANDLERS or function in _OF_MEMORY
    return purity.is_numeric(function) and not is_special


def _nested(function: Callable[[Any], Any], x: Any) -> Any:
    """Unlike `trees.mapped`, it copies every list, and keeps the attributes that SciPy gives its tuples."""
    if isinstance(x, dict) and type(x).__module__.startswith(("builtins", "tensorweld.")):
        return {key: _nested(function, each) for key, each in x.items()}
    if type(x) is list:
        return [_nested(function, each) for each in x]
    if not isinstance(x, tuple):
        return function(x)
    made = tuple.__new__(type(x), [_nested(function, each) for each in x])
    if hasattr(x, "__dict__"):
        vars(made).update(_nested(function, vars(x)))
    return made


def _filled(skeleton: Any, leaves: Sequence[Any]) -> Any:
    rest = iter(leaves)
    return _nested(lambda _: next(rest), skeleton)


def _is_array(x: Any) -> bool:
    return type(x) is np.ndarray and is_supported(x.dtype)


def _is_data(x: Any) -> bool:
    if type(x) is int:
        return abs(x) < 1 << 63
    return _is_array(x) or type(x) in _NUMBERS or (isinstance(x, np.generic) and is_supported(x.dtype))


class _Form(NamedTuple):
    """All but the shape of one part of a result."""

    kind: type
    dtype: Any = None
    rank: int = 0
    shares: tuple[int, ...] = ()  # The operands that it is a view of.
    is_operand: bool = False


class _Outcome(NamedTuple):
    skeleton: Any
    forms: list[_Form]
    written: list[int]  # Operands.
    leaves: list[Any]
    arrays: list[Array]  # What the program gets: the leaves that are data, and then the written operands.

    def is_like(self, other: "_Outcome") -> bool:
        return self[:3] == other[:3]

    @property
    def is_data(self) -> bool:
        return all(x is None or _is_data(x) for x in self.leaves)


class _Call:
    """A function and its arguments, but for the arrays. It holds nothing of the trace."""

    def __init__(self, function: Any, arguments: Arguments, named: Named, operands: list[Traced]) -> None:
        """Adds the arrays to `operands`."""
        self.function, self.writes = function, set[int]()
        self._errors = None if np.geterr() == _USUAL_ERRORS else np.geterr()
        self._leaves: list[Any] = []
        self._skeleton = _nested(self._leaves.append, (arguments, named))
        self._places: dict[int, int] = {}  # The operand that each of some leaves is.
        numbers: dict[int, int] = {}
        for at, x in enumerate(self._leaves):
            if isinstance(x, Traced) or _is_array(x):
                self._places[at], self._leaves[at] = numbers.setdefault(id(x), len(operands)), None
                if self._places[at] == len(operands):
                    operands.append(x if isinstance(x, Traced) else as_array(x))
        self._kinds = [(x.is_scalar, x.is_weak) for x in operands]

    @property
    def is_repeatable(self) -> bool:
        """Whether nobody could tell how often, or when, it is made."""
        arguments, named = _filled(self._skeleton, self._leaves)
        is_pure = purity.is_routine(self.function) and not purity.effect_of(self.function, arguments, named)
        return is_pure and all(map(_is_inert, self._leaves))

    def __call__(self, arrays: Sequence[Array], may_repeat: bool = True) -> _Outcome:
        """Few functions write to an operand, so looking for writes waits until one has been refused."""
        if may_repeat and not self.writes:
            for x in arrays:
                x.flags.writeable = False
            try:
                return _outcome(self._result(arrays), arrays, [])
            except (ValueError, TypeError) as error:
                if not _READ_ONLY.search(str(error)):
                    raise
        copies = [x.copy() for x in arrays]
        result = self._result(copies)
        changed = {at for at, x in enumerate(arrays) if x.tobytes() != copies[at].tobytes()}
        return _outcome(result, copies, sorted(changed | self.writes))

    def _result(self, arrays: Sequence[Array]) -> Any:
        given = [
            x.item() if is_weak else x[()] if is_scalar else x
            for x, (is_scalar, is_weak) in zip(arrays, self._kinds, strict=True)
        ]
        leaves = [given[self._places[at]] if at in self._places else x for at, x in enumerate(self._leaves)]
        arguments, named = _filled(self._skeleton, leaves)
        with np.errstate(**self._errors) if self._errors else nullcontext():
            return self.function(*arguments, **named)


def _is_inert(x: Any) -> bool:
    if issubclass(type(x), Proxy):
        return False
    is_library = purity.is_routine(x) and (purity.is_numeric(x) or purity.is_pure(x))
    return purity.is_immutable(x) or is_library


def _outcome(result: Any, operands: Sequence[Array], written: list[int]) -> _Outcome:
    leaves: list[Any] = []
    skeleton = _nested(leaves.append, result)
    forms = [_form(x, operands) for x in leaves]
    arrays = [np.asarray(x) for x, form in zip(leaves, forms, strict=True) if form.dtype is not None]
    return _Outcome(skeleton, forms, written, leaves, [*arrays, *(operands[at] for at in written)])


def _form(x: Any, operands: Sequence[Array]) -> _Form:
    shares = tuple(
        at
        for at, y in enumerate(operands)
        if isinstance(x, np.ndarray) and (x is y or np.may_share_memory(x, y))
    )
    if (is_operand := any(x is operands[at] for at in shares)) or not _is_data(x):
        return _Form(type(x), shares=shares, is_operand=is_operand)
    return _Form(type(x), np.asarray(x).dtype, np.ndim(x), shares)


@dataclass(slots=True)
class _Site:
    """What programs have found out about the calls of one function in one line."""

    rooms: dict[tuple[int, int], int] = field(default_factory=dict)  # For each result's axes that vary.
    found: dict[int | None, _Outcome] = field(default_factory=dict)  # Where tracing could not have known.
    is_fickle: bool = False  # Its types have changed between two steps of a loop.


@dataclass(eq=False, slots=True)
class _Caller:
    """What the program calls. It is given the operands, and then the room on each axis of each result."""

    call: _Call
    expected: _Outcome
    varying: list[tuple[int, int]]
    site: _Site
    turn: int | None  # How many calls of the site came before it. None in a loop or a branch.
    script: Script
    where: Location | None
    has_fitted: bool = False

    def __call__(self, *arrays: Array) -> list[Array]:
        now = performance()
        with warnings.catch_warnings(action="ignore") if now.is_rehearsal else nullcontext():
            outcome = self.call(arrays[:-1])
        if not outcome.is_like(self.expected):
            self.site.is_fickle |= self in now.called
            if self.turn is None or not self.has_fitted:
                self.site.found[self.turn] = outcome
            raise self._surprise("type")
        sizes = iter(arrays[-1].tolist())
        rooms = [tuple(next(sizes) for _ in x.shape) for x in outcome.arrays]
        if misfits := self._misfits(outcome.arrays, rooms):
            self.site.rooms |= misfits
            self.script.is_outdated = True
            raise self._surprise("shape")
        self.has_fitted = True
        now.called.add(self)
        counts = np.array([outcome.arrays[at].shape[axis] for at, axis in self.varying], np.int64)
        return [*map(_padded, outcome.arrays, rooms), counts]

    def _misfits(self, arrays: Sequence[Array], rooms: Sequence[Shape]) -> dict[tuple[int, int], int]:
        """The room that a later trace should leave on each axis that does not fit."""
        return {
            (at, axis): max(2 * size, 2 * room, _LEAST_ROOM)
            for at, (x, shape) in enumerate(zip(arrays, rooms, strict=True))
            for axis, (size, room) in enumerate(zip(x.shape, shape, strict=True))
            if size > room or (size < room and (at, axis) not in self.varying)
        }

    def _surprise(self, what: str) -> Surprise:
        problem = f"what {title(self.call.function)} gives has another {what} than when it was traced"
        return Surprise(problem, where=self.where, fix="call it outside the compiled function")


def _padded(x: Array, shape: Shape) -> Array:
    if x.shape == shape:
        return x
    padded = np.zeros(shape, x.dtype)
    padded[tuple(map(slice, x.shape))] = x
    return padded


def title(function: Any) -> str:
    """Such as `scipy.signal.lfilter`."""
    owner, name = purity.owner_of(function), purity.name_of(function) or type(function).__name__
    if owner is not None:
        return f"{getattr(owner, 'name', None) or purity.name_of(owner) or type(owner).__name__}.{name}"
    if isinstance(function, np.ufunc):  # It does not know its module.
        return name
    return ".".join([*purity.home(function).partition("._")[0].split(".")[:2], name])


class CallingBack:
    """Serves one trace."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._observer = trace, Observer(trace.examples)
        self._turns = Counter[str]()

    def __call__(self, function: Any, arguments: Arguments, named: Named, targets: Sequence[Any]) -> Any:
        """`targets` are the arrays that it is known to write to."""
        operands: list[Traced] = []
        call = _Call(function, arguments, named, operands)
        call.writes = {at for at, x in enumerate(operands) if any(x is each for each in targets)}
        if call.is_repeatable and (result := self._later(call, operands)) is not NotImplemented:
            return result
        return self._now(call, operands)

    def _now(self, call: _Call, operands: list[Traced]) -> Any:
        """For what may have effects, or gives an object. The trace then serves only the call at hand."""
        trace, name = self._trace, title(call.function)
        if trace.is_nested:
            problem = f"{name} has effects, or takes or gives objects, so it cannot be in a loop or a branch"
            raise refuse(problem, "call it before the loop or after it")
        trace.note(purity.Effect.UNKNOWN, f"`{name}`", call.function)
        arrays = [self._observed(x.read()) for x in operands]
        try:
            outcome = call(arrays, may_repeat=False)
        except TensorweldError:
            raise
        except Exception as error:
            raise Raised(error) from None
        if any(form.shares and form.kind is not np.ndarray for form in outcome.forms):
            raise refuse(f"what {name} gives would share memory with a traced array", "pass it a copy")
        leaves = [outer_of(trace).drawn(adopted(x.copy())) if _is_array(x) else x for x in outcome.leaves]
        written = outcome.arrays[len(outcome.arrays) - len(outcome.written) :]
        return _result(call, outcome, leaves, operands, [tensor(x) for x in written])

    def _later(self, call: _Call, operands: list[Traced]) -> Any:
        """NotImplemented if the result is more than arrays and numbers."""
        trace, name, where = self._trace, title(call.function), users_line()
        history = outer_of(trace).history
        assert history is not None
        path = f"{name} of {[(x.dtype, x.ndim) for x in operands]} at {where}"
        site, turn = history.values.setdefault(path, _Site()), None if trace.is_nested else self._turns[path]
        if site.is_fickle and trace.is_nested:
            problem = f"what {name} gives changes its type from one step of a loop to the next"
            raise refuse(problem, "call it outside the loop, or give it operands that keep the type fixed")
        inputs = [tensor(x) for x in operands]
        outcome = (site.found.get if turn is None else site.found.pop)(turn, None) or self._tried(
            call, operands, inputs
        )
        if not outcome.is_data:
            return NotImplemented
        self._turns[path] += turn is not None
        call.writes = set(outcome.written)
        shapes = [_guessed(at, x.shape, site, inputs) for at, x in enumerate(outcome.arrays)]
        types = [
            TensorType(DType.of(x.dtype), shape) for x, shape in zip(outcome.arrays, shapes, strict=True)
        ]
        axes = ((at, axis) for at, shape in enumerate(shapes) for axis in range(len(shape)))
        varying, script = [x for x in axes if x in site.rooms], effects_of(trace).script
        script.called_back[f"{name} at {where}"] = None
        caller = _Caller(call, outcome._replace(leaves=[], arrays=[]), varying, site, turn, script, where)
        results = iter(self._added(caller, inputs, types))
        leaves = [None if form.dtype is None else _standin(next(results), form) for form in outcome.forms]
        return _result(call, outcome, leaves, operands, list(results))

    def _added(self, caller: _Caller, inputs: list[Tensor], types: list[TensorType]) -> list[Tensor]:
        """The results, cut down from their rooms."""
        trace, counts = self._trace, TensorType(DType.I64, (len(caller.varying),))
        rooms = tensor([tensor(size) for x in types for size in x.shape], np.int64)
        *results, sizes = effects_of(trace).call(CALL, caller, [*inputs, rooms], [*types, counts])
        for number, (at, axis) in enumerate(caller.varying):
            count = clip(sizes.at(0, number), 0, room := types[at].shape[axis])
            size = trace.builder.define_size(count.value, room, is_local=trace.is_nested)
            results[at] = results[at].slice(axis, 0, size)
        return results

    def _tried(self, call: _Call, operands: list[Traced], inputs: list[Tensor]) -> _Outcome:
        is_nested = self._trace.is_nested
        arrays = list(map(self._guess, operands, inputs) if is_nested else map(self._observed, inputs))
        try:
            with tracing(None), warnings.catch_warnings(action="ignore"):
                return call(arrays)
        except Exception as error:
            if not is_nested:
                raise Raised(error) from None
            problem = (
                f"the type of what {title(call.function)} gives here is unknown, for a trial raised {error!r}"
            )
            raise refuse(problem, "check its arguments, or call it outside the loop or the branch") from error

    def _observed(self, x: Tensor) -> Array:
        return np.array(self._observer.array(x.b, x.value))

    def _guess(self, operand: Traced, x: Tensor) -> Array:
        """The elements are at hand only if they come from before the loop or the branch."""
        for scope in self._trace.scope.outwards():
            outer = {inner: each for each, inner in scope.captured.items()}
            outer |= {inner.value: each.value for each, inner in scope.borrowed.values()}
            if scope.parent is None:
                return self._observed(x)
            if x.value not in outer:
                break
            x = Tensor(scope.parent.builder, outer[x.value])
        if operand.step:
            return np.array(operand.step.value)
        return np.array(operand.known("")) if operand.is_knowable else _plausible(x.value.type.typical)


def _plausible(type: TensorType) -> Array:
    """Most functions accept these: they rise between 0 and 1, and square matrices are positive definite."""
    x = np.linspace(0.25, 0.75, type.size).reshape(type.shape)
    if type.rank > 1 and type.shape[-1] == type.shape[-2]:
        x = (x + x.mT) / 2 + type.shape[-1] * np.eye(type.shape[-1])
    return np.array(x if type.dtype.numpy.kind in "fc" else np.ceil(x), type.dtype.numpy)


def _guessed(at: int, shape: Shape, site: _Site, inputs: Sequence[Tensor]) -> Shape:
    """An axis is taken to follow one of the operands' that is as long. One that varies is given room."""
    sizes = [size for x in inputs for size in x.shape]
    symbolic = {estimate(size): size for size in reversed(sizes) if isinstance(size, Size)}
    # A vector is seldom longer than the operands, and room for so many elements costs little.
    spare = max(sizes, key=estimate, default=0) if len(shape) == 1 else 0
    return tuple(
        max(site.rooms[at, axis], size) + spare if (at, axis) in site.rooms else symbolic.get(size, size)
        for axis, size in enumerate(shape)
    )


def _standin(x: Tensor, form: _Form) -> Traced:
    return fresh(x, is_ordered=False) if form.kind is np.ndarray else scalar(x, form.kind in _NUMBERS)


def _result(
    call: _Call, outcome: _Outcome, leaves: list[Any], operands: list[Traced], written: list[Tensor]
) -> Any:
    """Repeats the function's writes. A view of an operand is a copy here, which neither may outdate."""
    for at, contents in zip(outcome.written, written, strict=True):
        overlaps = any(x is not operands[at] and x.buffer in operands[at].buffer.aliases for x in operands)
        if overlaps and not isinstance(call.function, np.ufunc):  # A ufunc reads as if from copies.
            raise refuse("this writes to an array that may overlap another of its operands", "pass a copy")
        operands[at].write(contents)
    for at, form in enumerate(outcome.forms):
        if form.is_operand:
            leaves[at] = operands[form.shares[0]]
        for shared in () if form.is_operand else form.shares:
            leaves[at].buffer.entangle(operands[shared].buffer)
    return _filled(outcome.skeleton, leaves)
