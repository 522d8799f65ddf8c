"""A concrete function as one list of ops in program order, with its calls inlined.

A call of a function that is marked jit_compile=True stays one op, so that TensorFlow, if it comes to run
it, gives it to XLA.
"""

import linecache
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final

import tensorflow as tf
import xxhash

from tensorweld.errors import Location
from tensorweld.tensorflow import private

CALLS: Final = ("PartitionedCall", "StatefulPartitionedCall")
BRANCHES: Final = ("If", "StatelessIf", "Case", "StatelessCase")
LOOPS: Final = ("While", "StatelessWhile")

_COPIES: Final = ("Identity", "IdentityN", "NoOp", "StopGradient", "PreventGradient")
_PACKAGES: Final = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))


@dataclass(eq=False, slots=True)
class Edge:
    """A tensor of the trace. `variable` is the dtype of the variable that it is the handle of, if any."""

    tensor: Any
    shape: Any
    producer: "Op | None" = None
    variable: Any = None
    outer: "Edge | None" = None  # What is passed for it, if it is an input of a loop's or branch's body.

    @property
    def dtype(self) -> Any:
        return self.tensor.dtype

    @property
    def is_constant(self) -> bool:
        return self.producer is not None and self.producer.type == "Const"


class Op:
    """A `plain` op means what TensorFlow's own kernel does, and any other what XLA makes of it."""

    def __init__(self, operation: Any, inputs: list[Edge], outermost: Any, plain: bool) -> None:
        """`outermost` is the call that it was inlined from, or else the operation itself."""
        self.operation = operation
        self.type: str = operation.type
        self.name: str = operation.name
        self.inputs = inputs
        self.outputs = [Edge(x, x.shape, self) for x in operation.outputs]
        self.plain = plain
        self._outermost = outermost
        # Whether it, or an input, waits for more than the variable ops that tf.function orders by itself.
        self.is_held_back: bool = any(
            "Variable" not in other.type for other in (*operation.control_inputs, *outermost.control_inputs)
        ) or any(edge.producer.is_held_back for edge in inputs if edge.producer)
        self.bodies = [self._body(definition) for definition in _functions(operation)]

    def _body(self, definition: Any) -> "Trace":
        """Its inputs stand for the last of this op's."""
        graph = private.function_def_to_graph(definition)
        inputs = [Edge(x, x.shape) for x in graph.inputs]
        for inner, outer in zip(inputs[::-1], self.inputs[::-1], strict=False):
            inner.outer, inner.variable = outer, outer.variable
        ops: list[Op] = []
        plain = self.plain and not _is_for_xla(definition) and not self.type.startswith("Xla")
        return Trace(inputs, ops, _inline(graph, inputs, ops, self._outermost, plain))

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


def trace(function: Any, same: Sequence[int] = (), plain: bool = True) -> Trace:
    """`same[i]` is the first input that is the same variable as input `i`."""
    graph = function.graph
    inputs = [Edge(x, x.shape, variable=_variable_dtype(x)) for x in graph.inputs]
    inputs = [inputs[at] for at in same] or inputs
    ops: list[Op] = []
    with graph.as_default():  # Where the functions that it calls are looked up.
        outputs = _inline(graph, inputs, ops, None, plain)
    # Differentiating a function adds outputs to its graph.
    return Trace(inputs, ops, outputs[: len(function.function_type.flat_outputs)])


def _variable_dtype(handle: Any) -> Any:
    if handle.dtype != tf.resource:
        return None
    contents = private.get_resource_handle_data(handle).shape_and_type
    return tf.as_dtype(contents[0].dtype) if len(contents) == 1 else None


def _functions(operation: Any) -> list[Any]:
    """Their definitions, by the names of the attributes: `body` before `cond`, `else` before `then`."""
    attributes = operation.node_def.attr
    named = (f for key in sorted(attributes) for f in (attributes[key].func, *attributes[key].list.func))
    return [private.context().get_function_def(f.name) for f in named if f.name]


def _is_for_xla(definition: Any) -> bool:
    return "_XlaMustCompile" in definition.attr and bool(definition.attr["_XlaMustCompile"].b)


def _inline(graph: Any, arguments: Sequence[Edge], ops: list[Op], call: Any, plain: bool) -> list[Edge]:
    edges = {x.name: edge for x, edge in zip(graph.inputs, arguments, strict=True)}
    for operation in _in_order(graph.get_operations()):
        if operation.outputs and operation.outputs[0].name in edges:
            continue
        inputs = [edges[x.name] for x in operation.inputs]
        if operation.type in _COPIES:
            outputs = inputs
        elif operation.type in CALLS and not (_is_for_xla(callee := _functions(operation)[0]) and plain):
            outputs = _inline(private.function_def_to_graph(callee), inputs, ops, call or operation, plain)
        else:
            ops.append(Op(operation, inputs, call or operation, plain))
            outputs = ops[-1].outputs
            if operation.type in LOOPS:  # A loop gives back the handles that it takes.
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


def meaning(op: Op) -> Hashable:
    """It is equal for ops that compute the same function of their inputs."""
    attributes = op.operation.node_def.attr
    stated = sorted(key for key in attributes if not key.startswith("_"))
    values = (attributes[key].SerializeToString(deterministic=True) for key in stated)  # A body is its name.
    return op.type, op.plain, *stated, *map(xxhash.xxh3_128_digest, values)


def structure(ops: Sequence[Op], inputs: Sequence[Edge], outputs: Sequence[Edge]) -> Hashable:
    numbers = {edge: at for at, edge in enumerate((*inputs, *(x for op in ops for x in op.outputs)))}

    def sources(edges: Sequence[Edge]) -> Hashable:
        return tuple(meaning(x.producer) if x.producer and x not in numbers else numbers[x] for x in edges)

    steps = tuple((op.name, meaning(op), sources(op.inputs)) for op in ops)
    return tuple((x.dtype, x.variable) for x in inputs), steps, sources(outputs)


def replay(
    ops: Sequence[Op], tensors: dict[Edge, Any], emit: Callable[[Op, list[Any]], Sequence[Any]]
) -> None:
    """Emits ops into the graph that is being traced, and adds their outputs to `tensors`.

    `emit` may give None for an output that nothing uses.
    """
    for op in ops:
        outputs = emit(op, [tensor_of(edge, tensors) for edge in op.inputs])
        for edge, x in zip(op.outputs, outputs, strict=True):
            if x is not None:
                private.copy_handle_data(edge.tensor, x)
                if x.shape.is_compatible_with(edge.shape):
                    x.set_shape(edge.shape)
                tensors[edge] = x


def tensor_of(edge: Edge, tensors: dict[Edge, Any]) -> Any:
    if edge not in tensors and edge.producer:  # A constant, of which each graph has its own copy.
        tensors[edge] = copy(edge.producer, [], edge.producer.name).outputs[0]
    return tensors[edge]


def copy(op: Op, inputs: Sequence[Any], name: str) -> Any:
    attributes = {key: value for key, value in op.operation.node_def.attr.items() if key != "_class"}
    return tf.compat.v1.get_default_graph().create_op(op.type, list(inputs), name=name, attrs=attributes)
