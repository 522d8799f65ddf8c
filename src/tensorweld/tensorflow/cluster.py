"""A cluster of ops that runs as one compiled program, with the reads and writes of its variables.

Tensors pass between it and TensorFlow without being copied.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tensorweld.errors import TensorweldError
from tensorweld.ir.types import Array, TensorType
from tensorweld.runtime.abi import ALIGNMENT
from tensorweld.runtime.weights import aligned_empty
from tensorweld.tensorflow.code import Codes
from tensorweld.tensorflow.lowering import Piece
from tensorweld.tensorflow.private import context, execute, shared_numpy
from tensorweld.tensorflow.rules.context import Check
from tensorweld.tensorflow.support import written_variables
from tensorweld.tensorflow.trace import Edge

_BFLOAT16 = np.dtype(tf.bfloat16.as_numpy_dtype)
_INLINE = ("executor_type", "SINGLE_THREADED_EXECUTOR")
_from_dlpack = tf.experimental.dlpack.from_dlpack
_updating = threading.RLock()  # So that threads do not lose each other's updates to a variable.


class CheckFailed(Exception):
    def __init__(self, check: Check) -> None:
        self.check = check


class Cluster:
    def __init__(self, piece: Piece, codes: Codes) -> None:
        self.piece = piece
        self._read = [edge for edge in piece.inputs if edge.variable]
        self._written = list({edge: None for op in piece.ops for edge in written_variables(op)})
        self._pure = replace(piece, outputs=[*piece.outputs, *self._written])
        self.code = codes.of(self._pure)
        self._reader = reader([edge.variable for edge in self._read]) if self._read else None
        self._writer = writer([edge.variable for edge in self._written]) if self._written else None
        self._lock = _updating if self._written else contextlib.nullcontext()

    def run(self, values: dict[Edge, Any]) -> None:
        """If it raises Untranslatable or CheckFailed, it has changed nothing."""
        code = self.code
        try:
            seen = code.attempts
            while (arrays := self._run_if_compiled(values)) is not None:
                # Outside the lock, which the clusters of every function share.
                seen = code.specialise(self._pure, arrays, seen)
        except TensorweldError as error:
            if error.problem in code.checks:
                at, check = code.checks[error.problem]
                raise CheckFailed(check._replace(op=self.piece.ops[at])) from None
            raise

    def _run_if_compiled(self, values: dict[Edge, Any]) -> list[Array] | None:
        """If there is no code for the inputs, it gives them."""
        with self._lock:
            state = iter(self._reader([values[edge] for edge in self._read]) if self._reader else ())
            arrays = [to_array(next(state) if x.variable else values[x]) for x in self.piece.inputs]
            if (results := self.code.run(arrays)) is None:
                return arrays
            values.update(zip(self.piece.outputs, results, strict=False))
            if self._writer:
                updates = map(to_tensor, results[len(self.piece.outputs) :])
                self._writer([*(values[edge] for edge in self._written), *updates])
        return None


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
