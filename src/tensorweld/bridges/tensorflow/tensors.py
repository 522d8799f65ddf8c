"""Passes tensors between TensorFlow and NumPy without copying, and runs small graphs cheaply."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.context import context
from tensorflow.python.eager.execute import execute

from tensorweld.ir.types import Array
from tensorweld.runtime.abi import ALIGNMENT

_BFLOAT16 = np.dtype(tf.bfloat16.as_numpy_dtype)
_INLINE = ("executor_type", "SINGLE_THREADED_EXECUTOR")
_from_dlpack = tf.experimental.dlpack.from_dlpack


def to_array(x: Any) -> Array:
    """A view, which must not be written."""
    return x if type(x) is np.ndarray else np.asarray(x._numpy())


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
    block = np.empty(x.nbytes + ALIGNMENT, np.uint8)
    copy = np.ndarray(x.shape, x.dtype, block.data, -block.ctypes.data % ALIGNMENT)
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
