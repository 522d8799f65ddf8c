"""A cluster of ops, compiled for each set of shapes and of values that shapes are made from.

Tensors pass between it and TensorFlow without being copied.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tensorweld.driver.compile import compile_options, compile_source
from tensorweld.driver.dispatch import SpecialisationCache, shape_facts
from tensorweld.errors import TensorweldError
from tensorweld.formats.source import GraphSource, Source
from tensorweld.ir.types import Array, Shape, TensorType
from tensorweld.runtime.abi import ALIGNMENT
from tensorweld.runtime.os.float_mode import ieee_mode
from tensorweld.runtime.weights import aligned_empty
from tensorweld.tensorflow.lowering import SHAPE_ELEMENTS, Piece, lower, stablehlo
from tensorweld.tensorflow.private import context, execute, shared_numpy
from tensorweld.tensorflow.rules.context import Check, Untranslatable
from tensorweld.tensorflow.support import written_variables
from tensorweld.tensorflow.trace import Edge

_BFLOAT16 = np.dtype(tf.bfloat16.as_numpy_dtype)
_INLINE = ("executor_type", "SINGLE_THREADED_EXECUTOR")
_from_dlpack = tf.experimental.dlpack.from_dlpack
_updating = threading.RLock()  # So that threads do not lose each other's updates to a variable.

_Call: TypeAlias = Callable[..., tuple[Array, ...]]


class CheckFailed(Exception):
    def __init__(self, check: Check) -> None:
        self.check = check


class Cluster:
    def __init__(self, piece: Piece, title: str, options: Mapping[str, Any]) -> None:
        self.piece = piece
        self.source: Source | None = None  # The latest.
        self._title, self._options = title, options
        self._read = [edge for edge in piece.inputs if edge.variable]
        self._written = list({edge: None for op in piece.ops for edge in written_variables(op)})
        self._pure = replace(piece, outputs=[*piece.outputs, *self._written])
        self._reader = reader([edge.variable for edge in self._read]) if self._read else None
        self._writer = writer([edge.variable for edge in self._written]) if self._written else None
        self._lock = _updating if self._written else contextlib.nullcontext()
        self._calls = SpecialisationCache[_Call](f"compiled a part of {title}")
        # For each set of shapes, the inputs whose values are in the code.
        self._built_in: dict[tuple[Shape, ...], tuple[int, ...]] = {}
        self._checks: dict[str, Check] = {}  # By the problem that each one's error states.

    def run(self, values: dict[Edge, Any]) -> None:
        """If it raises Untranslatable or CheckFailed, it has changed nothing."""
        try:
            while (arrays := self._run_if_compiled(values)) is not None:
                self._specialise(arrays)  # Outside the lock, which the clusters of every function share.
        except TensorweldError as error:
            if error.problem in self._checks:
                raise CheckFailed(self._checks[error.problem]) from None
            raise

    def _run_if_compiled(self, values: dict[Edge, Any]) -> list[Array] | None:
        """If there is no code for the inputs, it gives them."""
        with self._lock:
            state = iter(self._reader([values[edge] for edge in self._read]) if self._reader else ())
            arrays = [to_array(next(state) if x.variable else values[x]) for x in self.piece.inputs]
            key, built_in = self._key(arrays)
            if (call := self._calls.find(key)) is None:
                return arrays
            results = call(*(_without(arrays, built_in) if built_in else arrays))
            values.update(zip(self.piece.outputs, results, strict=False))
            if self._writer:
                updates = map(to_tensor, results[len(self.piece.outputs) :])
                self._writer([*(values[edge] for edge in self._written), *updates])
        return None

    def _key(self, arrays: list[Array]) -> tuple[Hashable, tuple[int, ...]]:
        """Also gives the inputs that are built in."""
        shapes = tuple([x.shape for x in arrays])
        built_in = self._built_in.get(shapes, ())
        return ((shapes, *[arrays[at].tobytes() for at in built_in]) if built_in else shapes), built_in

    def _specialise(self, arrays: list[Array]) -> None:
        """Compiles for these inputs, or else finds which of them must be built in."""
        (key, built_in), shapes = self._key(arrays), tuple(x.shape for x in arrays)
        names = [edge.tensor.name for edge in self.piece.inputs]
        values = {f"the value of {names[at]!r}": arrays[at].tolist() for at in built_in}
        try:
            self._calls.make(
                key, lambda: self._compile(arrays, built_in), {**shape_facts(names, shapes), **values}
            )
        except Untranslatable as error:
            if built_in or not error.needs_values or not (needed := _shape_inputs(self._pure, arrays)):
                raise
            self._built_in[shapes] = needed

    @ieee_mode()
    def _compile(self, arrays: list[Array], built_in: Sequence[int]) -> _Call:
        if self._calls.is_full:  # TensorFlow is quicker than compiling for ever.
            raise Untranslatable(f"its shapes have changed {self._calls.made} times", None)
        types = [TensorType.of(x) for x in arrays]
        lowered = lower(self._pure, types, {at: arrays[at] for at in built_in}, self._title)
        self._checks |= {check.failure.problem: check for check in lowered.checks}
        names = [f"arg{at}" for at in range(len(arrays)) if at not in built_in]
        self.source = source = GraphSource(lowered.checked(lowered.graph), names, lowered.origins)
        return compile_source(source, compile_options(**self._options), _without(arrays, built_in)).call


def _without(arrays: Sequence[Array], positions: Sequence[int]) -> list[Array]:
    return [x for at, x in enumerate(arrays) if at not in positions]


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


def to_array(x: Any) -> Array:
    """A view, which must not be written."""
    return x if type(x) is np.ndarray else np.asarray(shared_numpy(x))


def to_tensor(x: Any) -> Any:
    """The tensor keeps the array alive. TensorFlow never writes to memory that it does not own."""
    if type(x) is not np.ndarray:
        return x
    if x.size and x.dtype == _BFLOAT16:
        return tf.bitcast(to_tensor(x.view(np.uint16)), tf.bfloat16)
    if not x.size or x.dtype.isbuiltin != 1:  # NumPy exports only its own dtypes.
        return tf.constant(x)
    return _from_dlpack(_aligned(x).__dlpack__())


def _aligned(x: Array) -> Array:
    """TensorFlow's kernels abort the process on a tensor that is not. Only small results are not."""
    if x.ctypes.data % ALIGNMENT == 0 and x.flags.writeable and x.flags.c_contiguous:
        return x
    copy = aligned_empty(TensorType.of(x))
    copy[...] = x
    return copy


class GraphCall:
    """A function from tensors to a list of tensors, run as a graph with none of tf.function's checks."""

    def __init__(self, build: Callable[..., list[Any]], specs: Sequence[Any], inline: bool = False) -> None:
        """An `inline` one runs on the calling thread. It must have no loops or branches."""
        self._function = tf.function(build, autograph=False).get_concrete_function(*specs)
        self._name, self._count = self._function.name, len(self._function.outputs)
        self._inline = inline

    def __call__(self, tensors: list[Any]) -> list[Any]:
        if not self._inline:
            return context().call_function(self._name, tensors, self._count) or []
        return execute(self._name.decode(), self._count, tensors, _INLINE, context()) or []


def reader(dtypes: Sequence[Any]) -> GraphCall:
    """Reads variables, given their handles."""

    def read(*handles: Any) -> list[Any]:
        pairs = zip(handles, dtypes, strict=True)
        return [tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype) for handle, dtype in pairs]

    return GraphCall(read, [tf.TensorSpec([], tf.resource)] * len(dtypes), inline=True)


def writer(dtypes: Sequence[Any]) -> GraphCall:
    """Takes handles and then values. Each variable adopts its value's memory."""

    def write(*arguments: Any) -> list[Any]:
        for handle, value in zip(arguments, arguments[len(dtypes) :], strict=False):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        return []

    handles = [tf.TensorSpec([], tf.resource)] * len(dtypes)
    return GraphCall(write, handles + [tf.TensorSpec(None, dtype) for dtype in dtypes], inline=True)
