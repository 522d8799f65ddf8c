"""A SavedModel's serving signature as a Source, with its variables frozen."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import numpy as np
import tensorflow as tf

from tensorweld.errors import ArgumentError, Location, ParseError, UnsupportedError
from tensorweld.formats.source import Origin, Parameter, Source
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.tensorflow import private
from tensorweld.tensorflow.lowering import SHAPE_ELEMENTS, Piece, lower
from tensorweld.tensorflow.rules.context import Untranslatable
from tensorweld.tensorflow.support import SELECTING, live, obstacle, written_variables
from tensorweld.tensorflow.symbolic import Bridge, import_piece
from tensorweld.tensorflow.trace import Edge, Op, trace

DEFAULT_SIGNATURE: Final = "serving_default"

_USE_FUNCTION = "call the loaded model in tensorweld.tensorflow.function, which leaves such ops to TensorFlow"


def read_saved_model(folder: Path) -> Source:
    try:
        model = tf.saved_model.load(str(folder.absolute()))
        files = {path.name: path.read_bytes() for path in folder.glob("saved_model.pb*")}
    except Exception as error:  # A damaged file raises any of a dozen kinds.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        fix = "keep the whole folder that tf.saved_model.save or model.export wrote"
        raise ParseError(f"TensorFlow cannot load the SavedModel {folder}: {reason}", fix=fix) from None
    return _SavedModel(_signature(model.signatures, folder), folder, files)


def _unpickled(folder: Path, files: Mapping[str, bytes], weights: list[Array]) -> Source:
    """It needs nothing from the folder, which may have changed or be on another machine."""
    with tempfile.TemporaryDirectory() as copy:
        for name, contents in files.items():
            Path(copy, name).write_bytes(contents)
        model = tf.saved_model.load(
            copy, options=tf.saved_model.LoadOptions(experimental_skip_checkpoint=True)
        )
    return _SavedModel(_signature(model.signatures, folder), folder, files, weights)


def _signature(signatures: Any, folder: Path) -> Any:
    if DEFAULT_SIGNATURE in signatures:
        return signatures[DEFAULT_SIGNATURE]
    if len(signatures) == 1:
        return next(iter(signatures.values()))
    names = ", ".join(map(repr, sorted(signatures)))
    has = f"the signatures {names}, and none is {DEFAULT_SIGNATURE!r}" if names else "no signature"
    fix = "save it with tf.saved_model.save(model, folder, signatures=function)"
    raise ArgumentError(f"{folder} has {has}", fix=fix)


class _Origins:
    """Those of every graph so far."""

    def __init__(self) -> None:
        self.by_location: dict[Location, Origin] = {}


class _SavedModel(Source):
    def __init__(
        self, function: Any, folder: Path, files: Mapping[str, bytes], weights: list[Array] | None = None
    ) -> None:
        self._folder, self._files = folder, files
        self._where = Location(str(folder), 0)
        traced = trace(function)
        arguments = traced.inputs[: len(traced.inputs) - len(function.captured_inputs)]
        names = _input_names(function, arguments)
        parameters = [self._parameter(name, edge) for name, edge in zip(names, arguments, strict=True)]
        ops = live(traced.ops, traced.outputs)
        self._check(ops, traced.outputs)
        used = {*traced.outputs, *(edge for op in ops for edge in op.inputs)}
        captures = zip(traced.inputs[len(arguments) :], function.captured_inputs, strict=True)
        frozen = {edge: x for edge, x in captures if edge in used}
        self._weights = weights or [_value(edge, x) for edge, x in frozen.items()]
        self._piece = Piece(ops, [*arguments, *frozen], traced.outputs)
        self._function = function  # It owns the bodies of the loops and branches.
        self._origins = _Origins()
        self._bridge, self._graph = Bridge(str(folder)), None
        self._has_sizes_in_data = any(op.type in SELECTING for op in ops)
        if all(None not in each.shape for each in parameters) and not self._has_sizes_in_data:
            self._graph = self._import_whole([x.smallest_type for x in parameters])
        super().__init__(parameters, self._origins, is_static=self._graph is not None)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self._folder, self._files, self._weights)

    def _parameter(self, name: str, edge: Edge) -> Parameter:
        try:
            dtype = DType.of(np.dtype(edge.dtype.as_numpy_dtype))
        except KeyError:
            problem = f"the input {name!r} has the dtype {edge.dtype.name}, which cannot be compiled"
            raise UnsupportedError(problem, where=self._where, fix=_USE_FUNCTION) from None
        if edge.shape.rank is None:
            fix = "export it with a shape, which may have None for a size"
            raise UnsupportedError(f"the input {name!r} has no rank", where=self._where, fix=fix)
        return Parameter(name, dtype, tuple(edge.shape.as_list()))

    def _check(self, ops: Sequence[Op], outputs: Sequence[Edge]) -> None:
        for op in ops:
            if reason := obstacle(op, may_select=True) or (written_variables(op) and "it updates a variable"):
                raise self._refusal(op, reason)
        if any(edge.dtype in (tf.string, tf.variant, tf.resource) for edge in outputs):
            raise self._refusal(None, "one of its results is not made of numbers")

    def _refusal(self, op: Op | None, reason: str) -> UnsupportedError:
        subject = f"the {op.type} op {op.name!r}" if op else "the model"
        return UnsupportedError(
            f"{subject} cannot be compiled: {reason}", where=self._where, fix=_USE_FUNCTION
        )

    def graph(self, types: Sequence[TensorType] | None = None) -> Graph:
        if self._graph:
            return self._graph
        if types is None:
            raise ArgumentError(
                f"the model has open dimensions: {self.signature}", fix="give each input's shape"
            )
        is_exact = all(type.is_static for type in types) and not self._has_sizes_in_data
        return (self._import_whole(types) if is_exact else None) or self._import_by_op(types)

    def _import_by_op(self, types: Sequence[TensorType]) -> Graph:
        b = Builder()
        inputs = [*map(b.parameter, types), *map(b.constant, self._weights)]
        try:
            lowered = import_piece(self._piece, b, inputs, self._bridge)
        except Untranslatable as error:
            raise self._refusal(error.op, error.problem) from None
        self._origins.by_location.update(lowered.origins.by_location)
        return lowered.checked(lowered.graph)

    def _import_whole(self, types: Sequence[TensorType]) -> Graph | None:
        """None if the data decides a size.

        Small weights may be shapes, so TensorFlow sees them. The rest never pass through text.
        """
        weights = dict(enumerate(self._weights, start=len(types)))
        known = {at: x for at, x in weights.items() if x.size <= SHAPE_ELEMENTS}
        title = f"{self._where} for {', '.join(map(str, types))}"
        try:
            lowered = lower(self._piece, [*types, *map(TensorType.of, self._weights)], known, title)
        except Untranslatable as error:
            if error.needs_values:
                self._has_sizes_in_data = True
                return None
            raise self._refusal(error.op, error.problem) from None
        self._origins.by_location.update(lowered.origins.by_location)
        b = Builder()
        arguments = [b.parameter(type) for type in types]
        arguments += [b.constant(x) for at, x in weights.items() if at not in known]
        return lowered.checked(b.finish(b.inline(lowered.graph, arguments)))

    def text(self) -> str:
        note = "" if self.is_static else f"// Shown with 1 for each open dimension of {self.signature}.\n"
        return note + print_graph(self.graph([x.smallest_type for x in self.parameters]), self.names)


def _input_names(function: Any, arguments: Sequence[Edge]) -> list[str]:
    """The keywords that the signature is called with, in the order of its flat arguments."""
    keywords = private.argument_names(function)
    if keywords is not None and len(keywords) == len(arguments):
        return [str(name) for name in keywords]
    return [edge.tensor.op.name for edge in arguments]


def _value(edge: Edge, captured: Any) -> Array:
    value = tf.raw_ops.ReadVariableOp(resource=captured, dtype=edge.variable) if edge.variable else captured
    return np.asarray(private.shared_numpy(value))  # Not a copy: nothing else has the variable.
