"""Turns ops into a pure graph, which takes the values of variables and gives their new values.

If XLA needs an input as a shape, it silently builds in the value that it sees, even a variable's. So it
is shown no values: only types, and stand-ins for the variables, each overwritten with an input before
anything reads it. An input is built in only when the caller says so.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import tensorflow as tf

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.constants import Constants
from tensorweld.frontends.stablehlo import import_module, parse_module
from tensorweld.frontends.stablehlo.origins import TextOrigins
from tensorweld.frontends.tensorflow.kernels.site import Check, Untranslatable
from tensorweld.frontends.tensorflow.trace import Edge, Op, tensor_of
from tensorweld.frontends.tensorflow.translation import PROBE, Translation
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node
from tensorweld.ir.types import Array, TensorType

SHAPE_ELEMENTS: Final = 32  # No larger tensor is taken to be a shape, a permutation or a padding.

_DYNAMIC = re.compile(r"^.* = \"?(?:stablehlo|mhlo)\.set_dimension_size.*$", re.M)
_STATEFUL_RANDOM = re.compile(r"^.* = \"?stablehlo\.rng\b.*$", re.M)
# TensorFlow can give a custom call its options only as a string.
_QUOTED_OPTIONS = re.compile(r'(@lapack_.*backend_config = )"(\{.*?\})"')
_PROBED_SHAPE = re.compile(rf"@{PROBE}\(.* : \(tensor<((?:[0-9]+x)*)")
_COPY_NAME = re.compile(r"__tw([0-9]+)")


@dataclass(frozen=True, slots=True)
class Piece:
    """Ops and their boundary. A variable as an input is its old value, and as an output its new one."""

    ops: Sequence[Op]
    inputs: Sequence[Edge]
    outputs: Sequence[Edge]


class Lowered(NamedTuple):
    """The graph's last result is the status, which `checked` turns into an error."""

    graph: Graph
    origins: TextOrigins
    checks: Sequence[Check]

    def checked(self, graph: Graph) -> Graph:
        """`graph` has the same results as this one. A program that cannot fail gets no check."""
        *results, status = graph.results
        if not self.checks or Constants().evaluate(status) == 0:
            return Graph(graph.parameters, graph.nodes, tuple(results))
        check = Node(ops.Check(tuple(each.failure for each in self.checks)), [status, *results])
        return Graph(graph.parameters, (*graph.nodes, check), check.results)


def lower(piece: Piece, types: Sequence[TensorType], known: Mapping[int, Array], title: str) -> Lowered:
    """The graph takes the inputs whose positions are not in `known`."""
    text, checks = stablehlo(piece, types, known)
    try:
        module = parse_module(text, f"<StableHLO of {title}>")
        graph = import_module(module)
    except UnsupportedError as error:
        line = text.splitlines()[error.where.line - 1] if error.where else ""
        reason = re.sub(r": lines? [0-9].*", "", error.problem).replace("\n ", "")
        raise Untranslatable(reason, _op_at(line, text, piece)) from None
    taken = [at for at in range(len(types)) if at not in known]
    # The stand-ins are the last parameters and the last results.
    unused = set(graph.parameters[len(taken) :])
    graph = Graph(graph.parameters[: len(taken)], graph.nodes, graph.results[: len(piece.outputs) + 1])
    used = (*graph.results, *(x for node in graph.nodes for x in node.operands))
    if graph.parameter_types != tuple(types[at] for at in taken) or not unused.isdisjoint(used):
        raise Untranslatable("TensorFlow changed the arguments in translating it", None)
    for edge, x in zip(piece.outputs, graph.results, strict=False):
        if x.dtype.numpy != (edge.variable or edge.dtype).as_numpy_dtype:
            raise Untranslatable("XLA gives its result another type", edge.producer)
    return Lowered(graph, TextOrigins(module), checks)


def stablehlo(
    piece: Piece, types: Sequence[TensorType], known: Mapping[int, Array]
) -> tuple[str, list[Check]]:
    shapes: dict[Op, list[int]] = {}
    text, translation = _translate(piece, types, known, shapes)
    while translation.probed:
        if not (found := _PROBED_SHAPE.search(text)):
            raise Untranslatable("the shape of its input is not known", None)
        shapes[translation.probed] = [int(size) for size in found[1].split("x")[:-1]]
        text, translation = _translate(piece, types, known, shapes)
    if line := _DYNAMIC.search(text):
        raise Untranslatable("its shape depends on the data", _op_at(line[0], text, piece), needs_values=True)
    if line := _STATEFUL_RANDOM.search(text):
        raise Untranslatable("it would not draw TensorFlow's numbers", _op_at(line[0], text, piece))
    return _QUOTED_OPTIONS.sub(r"\1\2", text), list(translation.checks)


def _translate(
    piece: Piece, types: Sequence[TensorType], known: Mapping[int, Array], shapes: Mapping[Op, Sequence[int]]
) -> tuple[str, Translation]:
    translations: list[Translation] = []
    with tf.device("CPU:0"):
        pairs = zip(piece.inputs, types, strict=True)
        stand_ins = {x: tf.Variable(tf.zeros(type.shape, x.variable)) for x, type in pairs if x.variable}

    def cluster(*arguments: Any) -> list[Any]:
        given, tensors = iter(arguments), {}
        for at, edge in enumerate(piece.inputs):
            tensors[edge] = value = tf.constant(known[at]) if at in known else next(given)
            if edge.variable:
                tensors[edge] = tf.compat.v1.get_default_graph().capture(stand_ins[edge].handle)
                tf.raw_ops.AssignVariableOp(resource=tensors[edge], value=value)
        translations.append(translation := Translation(piece.ops, piece.outputs, tensors, shapes))
        return [*(_final_value(edge, tensors) for edge in piece.outputs), translation.status]

    specs = [tf.TensorSpec(x.shape, x.dtype.numpy) for at, x in enumerate(types) if at not in known]
    try:
        with tf.device("CPU:0"):
            function = tf.function(cluster, jit_compile=True, autograph=False)
            text: str = function.experimental_get_compiler_ir(*specs)(stage="stablehlo")
    except (ValueError, tf.errors.OpError) as error:
        message = str(error).removeprefix("Failed getting HLO text: '")
        needs_values = "compile-time constant" in message or "dynamic" in message.lower()
        reason = "its shape depends on the data" if needs_values else message.strip().partition("\n")[0]
        raise Untranslatable(_COPY_NAME.sub("", reason), _op_named(message, piece), needs_values) from None
    return text, translations[-1]


def _final_value(edge: Edge, tensors: dict[Edge, Any]) -> Any:
    if edge.variable:
        return tf.raw_ops.ReadVariableOp(resource=tensors[edge], dtype=edge.variable)
    return tensor_of(edge, tensors)


def _op_named(text: str, piece: Piece) -> Op | None:
    found = _COPY_NAME.search(text)
    return piece.ops[int(found[1])] if found else None


def _op_at(line: str, text: str, piece: Piece) -> Op | None:
    """The op that a line of the text came from. Its name is behind one alias of a location, or two."""
    aliases = dict(re.findall(r"^(#loc[0-9]*) = (.*)$", text, re.M))
    for _ in range(3):
        line = re.sub(r"#loc[0-9]*", lambda alias: aliases.get(alias[0], ""), line)
    return _op_named(line, piece)
