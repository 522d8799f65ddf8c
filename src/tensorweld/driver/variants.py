"""The code of one program whose shapes change. Every front end keeps its code in a `Variants`.

The first call is compiled for its exact shapes. At a call that finds no code, the dimensions that have been
seen to change become symbols, and the program is imported with that call as the example. The new variant then
serves every call that meets the guards of its import. docs/sizes.md gives the user's view.

A static program needs none of the modules for symbols, hence the imports inside functions.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Final, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorweld.driver import dispatch
from tensorweld.driver.cache import signature_of
from tensorweld.driver.compile import Specialisation, compile_source
from tensorweld.driver.dispatch import Facts, SpecialisationCache, shape_facts
from tensorweld.driver.history import Ranges, ShapeHistory
from tensorweld.errors import InternalError
from tensorweld.formats.source import Source
from tensorweld.ir.graph import substituted
from tensorweld.ir.guards import Guards
from tensorweld.ir.sizes import Role
from tensorweld.ir.types import Array, Shape
from tensorweld.runtime.options import Options
from tensorweld.runtime.os.float_mode import ieee_mode
from tensorweld.runtime.os.forks import ProcessLock
from tensorweld.runtime.sizing import Dimension, Values

if TYPE_CHECKING:
    from tensorweld.ir.builder import Builder
    from tensorweld.ir.graph import Value

T = TypeVar("T")
R = TypeVar("R")

_ENOUGH_COMPILATIONS: Final = 4  # No more are made merely for speed.
_TRIES: Final = 16  # A variant may miss the very call that it was made for, but only once for each data size.


class Imported(NamedTuple, Generic[T]):
    """What a front end made of a call."""

    source: Source  # It has one graph, whose parameters are the arrays that calls will pass.
    options: Options
    data: T  # Whatever the front end wants back with the results.
    key: Hashable = ()  # What else than the shapes must be the same in a later call.
    arguments: Sequence[object] | None = None  # For autotuning.
    facts: Facts | None = None  # What the key stands for, for the warning that it keeps changing.


class Count(NamedTuple):
    """Stands among the arrays for an int. The code takes an empty array whose first dimension it is."""

    shape: tuple[int, int]


class Variant(NamedTuple, Generic[T]):
    code: Specialisation
    data: T
    key: Hashable


Importer: TypeAlias = Callable[[list[Shape]], Imported[T]]


@dataclass(slots=True)
class Opening:
    """The symbols of one import."""

    shapes: list[Shape]
    guards: Guards | None
    history: ShapeHistory
    places: list[list[Dimension]] = field(default_factory=list)  # Of each symbol in `shapes`, by its number.
    excluded: list[dict[int, int]] = field(default_factory=list)  # As in `OpenProgram`.
    notes: list[str] = field(default_factory=list)  # Why each other dimension that changes has none.


@dataclass(slots=True)
class _Count:
    """Compiled code refers to this rather than to its Variants, so that dropping that frees it at once."""

    made: int = 0

    def allow_another(self) -> bool:
        self.made += (is_allowed := self.made < _ENOUGH_COMPILATIONS)
        return is_allowed


class Variants(Generic[T]):
    """Only compiling takes a lock, so it holds up no call whose code is ready.

    Args:
        options: They decide whether there may be symbols at all.
        work: Completes "tensorweld has ... 8 times", in the warning.
    """

    def __init__(self, options: Options, work: str = "compiled this program") -> None:
        self._obstacle = _obstacle(options)
        self._takes_data_sizes = takes_data_sizes(options)
        self._exact = SpecialisationCache[Variant[T]](work, "give it fewer different values")
        self._sized: tuple[Variant[T], ...] = ()  # The latest first.
        self.latest: Callable[..., tuple[Array, ...] | None] | None = None  # It may be tried before `run`.
        self._histories: dict[tuple[int, ...], ShapeHistory] = {}  # By the arguments' ranks.
        self._corrections: dict[tuple[int, int], int] = {}
        self._count = _Count()
        self._lock = ProcessLock()

    @property
    def compilations(self) -> int:
        return self._count.made

    @property
    def is_full(self) -> bool:
        return self._exact.is_full or len(self._sized) >= dispatch.MAX_SPECIALISATIONS

    def values(self) -> list[Variant[T]]:
        return [*self._exact.values(), *self._sized]

    def run(self, arrays: Sequence[Any], key: Hashable = ()) -> tuple[Variant[T], tuple[Array, ...]] | None:
        """Calls the variant that serves these arrays, if there is one."""
        shapes = []
        for x in arrays:  # Until Python 3.12, a comprehension costs a call.
            shapes.append(x.shape)
        if exact := self._exact.find((key, *shapes)):
            return exact, exact.code.call(*arrays)
        for variant in self._sized:
            if variant.key == key and (results := variant.code.call(*arrays)) is not None:
                return variant, results
        return None

    def find(self, arrays: Sequence[Any], key: Hashable = ()) -> Specialisation | None:
        """The code that `run` would call. Only if the data can decide that does it run any, on copies."""
        shapes = [tuple(x.shape) for x in arrays]
        if exact := self._exact.find((key, *shapes)):
            return exact.code
        for code in (x.code for x in self._sized if x.key == key):
            if (chosen := code.serving(shapes)) and (
                not _has_data_sizes(chosen) or chosen.call(*map(np.array, arrays)) is not None
            ):
                return chosen
        return None

    def call(
        self,
        arrays: Sequence[Any],
        importer: Importer[T],
        names: Sequence[str],
        key: Callable[[], Hashable] = tuple,
        ranges: Ranges | None = None,
    ) -> tuple[Variant[T], tuple[Array, ...]]:
        """Makes a variant for a call that `run` missed, and runs it. An import may change the key."""
        for _ in range(_TRIES):
            made = self._count.made
            if found := self.run(arrays, key()):
                return found
            with self._lock.own():
                if self._count.made == made:  # Or else another thread may have made what is needed.
                    self.make(arrays, importer, names, ranges)
            if found := self.run(arrays, key()):
                return found
        raise InternalError("the code that was compiled for a call does not serve it")

    def make(
        self,
        arrays: Sequence[Any],
        importer: Importer[T],
        names: Sequence[str],
        ranges: Ranges | None = None,
        is_ahead: bool = False,
    ) -> Variant[T]:
        """Imports, compiles and keeps a variant. With `ranges`, just those dimensions are symbols.

        One that `is_ahead` of the calls is never planned again, and does not count towards the warning.
        """
        with self._lock.own():
            opening, imported = self.imported(arrays, importer, names, ranges)
            opening.excluded = self._exact_sizes(opening, imported.key)
            code = self.compile(opening, imported.source, imported.options, imported.arguments, not is_ahead)
            variant, shapes = Variant(code, imported.data, imported.key), [tuple(x.shape) for x in arrays]
            if code.is_static:
                self._exact.add((imported.key, *shapes), variant)
            else:
                self._sized = variant, *self._sized[: dispatch.MAX_SPECIALISATIONS - 1]
                self.latest = code.call if imported.key == () else None
            if not is_ahead:
                self._exact.count({**shape_facts(names, shapes), **(imported.facts or {})}, why_fixed(code))
            return variant

    def _exact_sizes(self, opening: Opening, key: Hashable) -> list[dict[int, int]]:
        """Symbolic code declines these, so it can be tried first and a shape still has only one code."""
        found = []
        for variant in (x for x in self._exact.values() if x.key == key == ()):
            shapes = [x.shape for x in signature_of(variant.code.source).parameter_types]
            if list(map(len, shapes)) == list(map(len, opening.shapes)) and opening.guards:
                sizes = {number: shapes[at][axis] for number, ((at, axis), *_) in enumerate(opening.places)}
                values = {opening.guards.symbols[number]: size for number, size in sizes.items()}
                found += (
                    [sizes] if sizes and substituted(tuple(opening.shapes), values) == tuple(shapes) else []
                )
        return found

    @ieee_mode()
    def imported(
        self,
        arrays: Sequence[Any],
        importer: Callable[[list[Shape]], R],
        names: Sequence[str],
        ranges: Ranges | None = None,
        fixed: Mapping[Dimension, str] | None = None,
    ) -> tuple[Opening, R]:
        """The first half of `make`. `importer` is given the arrays' shapes, with symbols for what changes.

        If it fails with those, it is called again with the exact shapes. `fixed` says why some dimensions
        are to have no symbol this time.
        """
        opening = self._open(arrays, names, ranges, self._obstacle, fixed or {})
        try:
            with opening.guards or nullcontext():
                return opening, importer(opening.shapes)
        except Exception as error:
            if not opening.places:
                raise
            failure = error
        from tensorweld.driver.symbolic import is_forbidden_fault, reason_for

        opening = self._open(arrays, names, ranges, reason_for(failure), {})
        with opening.guards or nullcontext():
            result = importer(opening.shapes)
        if is_forbidden_fault(failure):
            raise failure
        return opening, result

    @ieee_mode()
    def compile(
        self,
        opening: Opening,
        source: Source,
        options: Options,
        arguments: Sequence[object] | None = None,
        may_replan: bool = True,
    ) -> Specialisation:
        """The second half, which keeps nothing. `arguments` are for autotuning."""
        self._corrections.clear()
        if opening.guards and opening.guards.symbols:
            made = self._compile_open(opening, opening.guards, source, options, arguments, may_replan)
        else:
            made = compile_source(source, options, arguments)
        self._count.made += 1
        return replace(made, notes=(*opening.notes, *made.notes))

    def _compile_open(
        self,
        opening: Opening,
        guards: Guards,
        source: Source,
        options: Options,
        arguments: Sequence[object] | None,
        may_replan: bool,
    ) -> Specialisation:
        from tensorweld.driver.repeating import runs_python
        from tensorweld.driver.replanning import Replanner
        from tensorweld.driver.symbolic import OpenProgram, compile_open

        history = opening.history
        planned = {number: history.largest[places[0]] for number, places in enumerate(opening.places)}
        examples = [x.typical for x in guards.symbols if x.role is Role.DATA]
        program = OpenProgram(
            source, guards, options, planned, missed=partial(_note_miss, self._corrections, examples)
        )
        program.excluded = opening.excluded
        # The functions that a program calls by name may be known only while it is first loaded.
        if may_replan and opening.places and not any(map(runs_python, source.graph().nodes)):
            program.replanner = Replanner(program, self._count.allow_another)
        made = compile_open(program, arguments)
        for number, places in enumerate(opening.places):
            history.refused |= (
                dict.fromkeys(places, program.refused[number]) if number in program.refused else {}
            )
        return made

    def _open(
        self,
        arrays: Sequence[Any],
        names: Sequence[str],
        ranges: Ranges | None,
        obstacle: str,
        fixed: Mapping[Dimension, str],
    ) -> Opening:
        """With an `obstacle`, no dimension becomes a symbol."""
        exact = [tuple(x.shape) for x in arrays]
        history = self._histories.setdefault(tuple(map(len, exact)), ShapeHistory())
        history.note(exact)
        guards = Guards(_Observer(arrays, self._corrections)) if self._takes_data_sizes else None
        shapes, opening = [list(shape) for shape in exact], Opening([], guards, history)
        for places, (low, high) in history.groups(ranges):
            at, axis = places[0]
            name = names[at] if isinstance(arrays[at], Count) else f"{names[at]}.shape[{axis}]"
            size = exact[at][axis]
            refusal = next(
                (history.refused[x] for x in places if x in history.refused), fixed.get(places[0], "")
            )
            if (
                reason := obstacle
                or refusal
                or ("" if low <= size <= high else f"it is not from {low} to {high}")
            ):
                opening.notes.append(f"{name} is fixed at {size}, because {reason}")
            elif guards:
                symbol = guards.symbol(name, size, low, high)
                opening.places.append(places)
                for at, axis in places:
                    shapes[at][axis] = symbol
        opening.shapes = list(map(tuple, shapes))
        return opening


def why_fixed(code: Specialisation) -> str:
    """For the warning that a program keeps being compiled."""
    fixed = [note for note in code.notes if " is fixed at " in note or " is required by " in note]
    return fixed[0] if fixed else ""


def _has_data_sizes(code: Specialisation) -> bool:
    return bool(code.options.binding and any(x.role is Role.DATA for x in code.options.binding.symbols))


def takes_data_sizes(options: Options) -> bool:
    """Whether a program with these options may have a size that the data decides."""
    return not _obstacle(options) or options.backend == "reference"


def _obstacle(options: Options) -> str:
    """Why these options allow no symbols, if they do not."""
    if options.backend != "cpu":
        return f"the {options.backend} back end takes only exact sizes"
    if options.memory_limit is not None or options.autotune:
        return f"{'autotune' if options.autotune else 'memory_limit'} takes only exact sizes"
    return ""


class _Observer:
    """The evaluator and compiled code may round differently, and so count differently. The code is believed.

    `corrections` has what it counted when it last missed, by the size's place and the value it was made for.
    """

    def __init__(self, arrays: Sequence[Array], corrections: dict[tuple[int, int], int]) -> None:
        self.arrays, self._corrections = arrays, corrections
        self._evaluate: Callable[[Builder, Value], int] | None = None
        self._places = itertools.count()

    def __call__(self, b: "Builder", count: "Value") -> int:
        from tensorweld.driver.observing import Observer

        self._evaluate = self._evaluate or Observer(self.arrays)
        size = self._evaluate(b, count)
        return self._corrections.get((next(self._places), size), size)


def observe_with(arrays: Sequence[Array]) -> None:
    """For an importer whose parameters are not the arrays of `Variants.make`. The list may grow later."""
    if (guards := Guards.current()) and isinstance(guards.observe, _Observer):
        guards.observe.arrays = arrays


def _note_miss(corrections: dict[tuple[int, int], int], examples: Sequence[int], values: Values) -> None:
    counted = (value for x, value in values.items() if x.role is Role.DATA)
    corrections.update(
        (key, value) for key, value in zip(enumerate(examples), counted, strict=True) if value >= 0
    )
