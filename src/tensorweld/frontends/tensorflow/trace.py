"""A concrete function as one list of ops in program order, with its calls inlined."""

import linecache
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final

import tensorflow as tf
from tensorflow.python.eager.context import context
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.ops import handle_data_util

from tensorweld.errors import Location

_CALLS: Final = ("PartitionedCall", "StatefulPartitionedCall")
_COPIES: Final = ("Identity", "IdentityN", "NoOp", "StopGradient", "PreventGradient")
_PACKAGES: Final = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))


@dataclass(eq=False, slots=True)
class Edge:
    """A tensor of the trace. `variable` is the dtype of the variable that it is the handle of, if any."""

    tensor: Any
    shape: Any
    producer: "Op | None" = None
    variable: Any = None

    @property
    def dtype(self) -> Any:
        return self.tensor.dtype

    @property
    def is_constant(self) -> bool:
        return self.producer is not None and self.producer.type == "Const"


class Op:
    def __init__(self, operation: Any, inputs: list[Edge], outermost: Any) -> None:
        """`outermost` is the call that it was inlined from, or else the operation itself."""
        self.operation = operation
        self.type: str = operation.type
        self.name: str = operation.name
        self.inputs = inputs
        self.outputs = [Edge(x, x.shape, self) for x in operation.outputs]
        self._outermost = outermost

    @property
    def where(self) -> Location | None:
        """The innermost line outside installed packages."""
        for frame in reversed(list(self._outermost.traceback or ())):
            file, line = frame.filename, frame.lineno
            if not any(part in file for part in _PACKAGES) and "__autograph_generated" not in file:
                return Location(file, line, text=linecache.getline(file, line).strip())
        return None


@dataclass(frozen=True, slots=True)
class Trace:
    inputs: list[Edge]  # The function's flat arguments, then its captures.
    ops: list[Op]
    outputs: list[Edge]


def trace(function: Any, same: Sequence[int] = ()) -> Trace:
    """`same[i]` is the first input that is the same variable as input `i`."""
    graph = function.graph
    inputs = [Edge(x, x.shape, variable=_variable_dtype(x)) for x in graph.inputs]
    inputs = [inputs[at] for at in same] or inputs
    ops: list[Op] = []
    with graph.as_default():  # Where the functions that it calls are looked up.
        outputs = _inline(graph, inputs, ops, None)
    # Differentiating a function adds outputs to its graph.
    return Trace(inputs, ops, outputs[: len(function.function_type.flat_outputs)])


def _variable_dtype(handle: Any) -> Any:
    if handle.dtype != tf.resource:
        return None
    contents = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return tf.as_dtype(contents[0].dtype) if len(contents) == 1 else None


def _inline(graph: Any, arguments: Sequence[Edge], ops: list[Op], call: Any) -> list[Edge]:
    edges = {x.name: edge for x, edge in zip(graph.inputs, arguments, strict=True)}
    for operation in _in_order(graph.get_operations()):
        if operation.outputs and operation.outputs[0].name in edges:
            continue
        inputs = [edges[x.name] for x in operation.inputs]
        if operation.type in _COPIES:
            outputs = inputs
        elif operation.type in _CALLS:
            body = function_def_to_graph(context().get_function_def(operation.get_attr("f").name))
            outputs = _inline(body, inputs, ops, call or operation)
        else:
            ops.append(Op(operation, inputs, call or operation))
            outputs = ops[-1].outputs
            if operation.type in ("While", "StatelessWhile"):  # A loop gives back the handles that it takes.
                outputs = [x if x.dtype == tf.resource else y for x, y in zip(inputs, outputs, strict=True)]
        for x, edge in zip(operation.outputs, outputs, strict=True):
            if edge.shape.is_compatible_with(x.shape):
                edge.shape = edge.shape.merge_with(x.shape)
            edges[x.name] = edge
    return [edges[x.name] for x in graph.outputs]


def _in_order(operations: Iterable[Any]) -> Iterator[Any]:
    """As they were made, except that each follows what it needs: gradients add inputs to earlier loops."""
    done = set()
    pending = list(operations)[::-1]
    while pending:
        operation = pending[-1]
        needs = (*(x.op for x in operation.inputs), *operation.control_inputs)
        if missing := [other for other in needs if other not in done]:
            pending += missing[::-1]
        elif pending.pop() not in done:
            done.add(operation)
            yield operation


def replay(ops: Sequence[Op], tensors: dict[Edge, Any], after: Iterable[Op] = ()) -> None:
    """Copies ops into the graph that is being traced, and adds their outputs to `tensors`.

    Each op waits for the last op in `after` that comes before it. A copy's name ends in `__tw<position>`.
    """
    barriers = set(after)
    waits_for: list[Any] = []
    for position, op in enumerate(ops):
        for edge in op.inputs:
            if edge not in tensors and edge.producer:  # A constant, of which each user has its own copy.
                tensors[edge] = _copy(edge.producer, [], edge.producer.name).outputs[0]
        with tf.control_dependencies(waits_for):
            copy = _copy(op, [tensors[edge] for edge in op.inputs], f"{op.name}__tw{position}")
        for edge, x in zip(op.outputs, copy.outputs, strict=True):
            handle_data_util.copy_handle_data(edge.tensor, x)
            tensors[edge] = x
        if op in barriers:
            waits_for = [copy]


def _copy(op: Op, inputs: list[Any], name: str) -> Any:
    attributes = {key: value for key, value in op.operation.node_def.attr.items() if key != "_class"}
    return tf.compat.v1.get_default_graph().create_op(op.type, inputs, name=name, attrs=attributes)
