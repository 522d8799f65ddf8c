"""The compiled variants of a cluster.

The first call is translated whole by TensorFlow, for its exact shapes and with any input that is used as a
shape built in. What then changes becomes symbolic, if `symbolic/` can import every op that it reaches.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tensorweld.driver.compile import compile_options
from tensorweld.driver.variants import Imported, Variants
from tensorweld.errors import UnsupportedError
from tensorweld.formats.source import GraphSource, Source
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.types import Array, DType, Shape, TensorType
from tensorweld.runtime.options import Options
from tensorweld.runtime.os.forks import ProcessLock
from tensorweld.tensorflow.lowering import SHAPE_ELEMENTS, Lowered, Piece, lower, stablehlo
from tensorweld.tensorflow.rules.context import Check, Untranslatable
from tensorweld.tensorflow.support import SELECTING
from tensorweld.tensorflow.symbolic import Bridge, import_piece


class Codes:
    """Those of one function. TensorFlow traces it for each shape, and traces that are alike share code."""

    def __init__(self, title: str, options: Mapping[str, Any]) -> None:
        self.title, self.options, self.bridge = title, compile_options(**options), Bridge(title)
        self.may_select = self.options.backend in ("cpu", "reference")
        self._codes: dict[Hashable, Code] = {}

    def of(self, piece: Piece) -> "Code":
        return self._codes.setdefault(piece.meaning, Code(self.title, self.options, self.bridge))

    @property
    def compilations(self) -> int:
        return sum(code.variants.compilations for code in [*self._codes.values()])


class Code:
    def __init__(self, title: str, options: Options, bridge: Bridge) -> None:
        self.variants = Variants[None](options, f"compiled a part of {title}")
        self.checks: dict[str, tuple[int, Check]] = {}  # By each one's problem, with the position of its op.
        self.source: Source | None = None  # The latest that TensorFlow translated whole.
        self.notes: tuple[str, ...] = ()
        self.attempts = 0
        self._title, self._options, self._bridge = title, options, bridge
        self._built_in: tuple[int, ...] = ()  # The inputs whose values are in the code.
        self._has_sizes_in_data = False
        self._lock = ProcessLock()

    def run(self, arrays: Sequence[Array]) -> tuple[Array, ...] | None:
        found = self.variants.run(arrays, _key(arrays, self._built_in) if self._built_in else ())
        return found and found[1]

    def specialise(self, piece: Piece, arrays: Sequence[Array], seen: int) -> int:
        """Makes code for a call that found none, unless another thread has since `attempts` was `seen`."""
        with self._lock.own():
            if self.attempts == seen:
                self._specialise(piece, arrays)
                self.attempts += 1
            return self.attempts

    def _specialise(self, piece: Piece, arrays: Sequence[Array]) -> None:
        if self.variants.is_full:  # TensorFlow is quicker than compiling for ever.
            raise Untranslatable(f"its shapes have changed {self.variants.compilations} times", None)
        if selecting := next((op for op in piece.ops if op.type in SELECTING), None):
            try:
                return self._make(piece, arrays, (), is_by_op=True)
            except UnsupportedError as error:
                raise Untranslatable(
                    f"its shape depends on the data, and {error.problem}", selecting
                ) from None
        if self._has_sizes_in_data:
            with suppress(UnsupportedError):
                return self._make(piece, arrays, (), is_by_op=True)
        try:
            return self._make(piece, arrays, self._built_in)
        except Untranslatable as error:
            if not error.needs_values:
                raise
            failure, self._has_sizes_in_data = error, True
        with suppress(Untranslatable):
            return self._make(piece, arrays, _shape_inputs(piece, arrays))
        with suppress(UnsupportedError):
            return self._make(piece, arrays, (), is_by_op=True)
        raise failure

    def _make(
        self, piece: Piece, arrays: Sequence[Array], built_in: tuple[int, ...], is_by_op: bool = False
    ) -> None:
        names = [edge.tensor.name for edge in piece.inputs]
        importer = partial(self._import, piece, arrays, built_in, is_by_op)
        self.notes = self.variants.make(arrays, importer, names).code.notes
        self._built_in = built_in

    def _import(
        self,
        piece: Piece,
        arrays: Sequence[Array],
        built_in: Sequence[int],
        is_by_op: bool,
        shapes: list[Shape],
    ) -> Imported[None]:
        types = [TensorType(DType.of(x.dtype), shape) for x, shape in zip(arrays, shapes, strict=True)]
        known = {at: arrays[at].copy() for at in built_in if arrays[at].size <= SHAPE_ELEMENTS}
        if is_by_op := is_by_op or not all(type.is_static for type in types):
            b = Builder()
            parameters = enumerate([b.parameter(type) for type in types])
            inputs = [b.constant(known[at]) if at in known else x for at, x in parameters]
            lowered = import_piece(piece, b, inputs, self._bridge)
        else:
            lowered = _taking_all(lower(piece, types, known, self._title), types, known)
        self.checks |= {x.failure.problem: (piece.ops.index(x.op), x) for x in lowered.checks}
        names = [f"arg{at}" for at in range(len(arrays))]
        source = GraphSource(lowered.checked(lowered.graph), names, lowered.origins)
        self.source = self.source if is_by_op else source
        facts = {f"the value of {piece.inputs[at].tensor.name!r}": x.tolist() for at, x in known.items()}
        return Imported(source, self._options, None, _key(arrays, built_in), arrays, facts)


def _key(arrays: Sequence[Array], built_in: Sequence[int]) -> Hashable:
    small = [(at, arrays[at]) for at in built_in if arrays[at].size <= SHAPE_ELEMENTS]
    return tuple([(at, x.shape, x.tobytes()) for at, x in small])


def _taking_all(lowered: Lowered, types: Sequence[TensorType], known: Mapping[int, Array]) -> Lowered:
    """With an unused parameter for each input that is built in."""
    graph, taken = lowered.graph, iter(lowered.graph.parameters)
    parameters = tuple(Value(type) if at in known else next(taken) for at, type in enumerate(types))
    return lowered._replace(graph=Graph(parameters, graph.nodes, graph.results))


def _shape_inputs(piece: Piece, arrays: Sequence[Array]) -> tuple[int, ...]:
    """The inputs that must be built in. It builds in all the small ones, then frees as many as it can."""
    types = [TensorType.of(x) for x in arrays]
    known = {at: x for at, x in enumerate(arrays) if x.size <= SHAPE_ELEMENTS}
    stablehlo(piece, types, known)
    # Shapes are usually integers, so the others are tried first and together.
    integers = [at for at, x in known.items() if x.dtype.kind == "i"]
    pending = [integers, [at for at in known if at not in integers]]
    while pending:
        if not (freed := pending.pop()):
            continue
        fewer = {at: x for at, x in known.items() if at not in freed}
        try:
            stablehlo(piece, types, fewer)
            known = fewer
        except Untranslatable:
            if half := len(freed) // 2:
                pending += [freed[:half], freed[half:]]
    return tuple(known)
