"""Turns ops into a pure graph, which takes the values of variables and gives their new values.

If XLA needs an input as a shape, it silently builds in the value that it sees, even a variable's. So it
is shown no values: only types, and stand-ins for the variables, each overwritten with an input before
anything reads it. An input is built in only when the caller says so.
"""

import re
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, NamedTuple

import tensorflow as tf

from tensorweld.errors import UnsupportedError
from tensorweld.formats.importing import Constants
from tensorweld.formats.source import Origins
from tensorweld.formats.stablehlo import Module, import_module, parse_module
from tensorweld.formats.stablehlo.module import TextOrigins
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node
from tensorweld.ir.types import Array, TensorType
from tensorweld.tensorflow import private
from tensorweld.tensorflow.rules import RULES, context
from tensorweld.tensorflow.rules.context import Check, Untranslatable
from tensorweld.tensorflow.support import live
from tensorweld.tensorflow.trace import CALLS, LOOPS, Edge, Op, Trace, copy, replay, structure, tensor_of

PROBE: Final = "tensorweld_probe"
SHAPE_ELEMENTS: Final = 32  # No larger tensor is taken to be a shape, a permutation or a padding.

_DYNAMIC = re.compile(r"^.* = \"?(?:stablehlo|mhlo)\.set_dimension_size.*$", re.M)
_STATEFUL_RANDOM = re.compile(r"^.* = \"?stablehlo\.rng\b.*$", re.M)
# TensorFlow can give a custom call its options only as a string.
_QUOTED_OPTIONS = re.compile(r'(@lapack_.*backend_config = )"(\{.*?\})"')
_PROBED_SHAPE = re.compile(rf"@{PROBE}\(.* : \(tensor<((?:[0-9]+x)*)")
_COPY_NAME = re.compile(r"__tw([0-9]+)")

_FEW_STEPS: Final = 1 << 16  # A counted loop that is no longer may run to its end after a failure.


@dataclass(frozen=True, slots=True)
class Piece:
    """Ops and their boundary. A variable as an input is its old value, and as an output its new one."""

    ops: Sequence[Op]
    inputs: Sequence[Edge]
    outputs: Sequence[Edge]

    @property
    def meaning(self) -> Hashable:
        """It is equal for pieces that compute the same, even if they were traced for other shapes."""
        return structure(self.ops, self.inputs, self.outputs)


class Lowered(NamedTuple):
    """The graph's last result is the status, which `checked` turns into an error."""

    graph: Graph
    origins: Origins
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
    module, checks = translated(piece, types, known, title)
    return Lowered(graph_of(piece, module, types, known), TextOrigins(module), checks)


def translated(
    piece: Piece, types: Sequence[TensorType], known: Mapping[int, Array], title: str
) -> tuple[Module, list[Check]]:
    text, checks = stablehlo(piece, types, known)
    try:
        return parse_module(text, f"<StableHLO of {title}>"), checks
    except UnsupportedError as error:
        raise _blamed(error, text, piece) from None


def graph_of(piece: Piece, module: Module, types: Sequence[TensorType], known: Container[int]) -> Graph:
    taken = tuple(x for at, x in enumerate(types) if at not in known)
    try:
        graph = import_module(module)
    except UnsupportedError as error:
        raise _blamed(error, module.text, piece) from None
    # The stand-ins are the last parameters and the last results.
    unused = set(graph.parameters[len(taken) :])
    graph = Graph(graph.parameters[: len(taken)], graph.nodes, graph.results[: len(piece.outputs) + 1])
    used = (*graph.results, *(x for node in graph.nodes for x in node.operands))
    if graph.parameter_types != taken or not unused.isdisjoint(used):
        raise Untranslatable("TensorFlow changed the arguments in translating it", None)
    for edge, x in zip(piece.outputs, graph.results, strict=False):
        if x.dtype.numpy != (edge.variable or edge.dtype).as_numpy_dtype:
            raise Untranslatable("XLA gives its result another type", edge.producer)
    return graph


def _blamed(error: UnsupportedError, text: str, piece: Piece) -> Untranslatable:
    line = text.splitlines()[error.where.line - 1] if error.where else ""
    reason = re.sub(r": lines? [0-9].*", "", error.problem).replace("\n ", "")
    return Untranslatable(reason, _op_at(line, text, piece))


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
) -> tuple[str, "Translation"]:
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


# Emits ops for XLA to translate, each plain one through its rule, and threads a status through them all.


class Translation:
    """`status` is 0, or else the number of the first of `checks` that failed.

    The name of all that comes from an op has `__tw<position>` in it, with the position of the op among the
    outermost ones.

    A rule may need a shape that TensorFlow cannot infer. The first such op is `probed`: its first input is
    passed to a custom call, so that the shape appears in XLA's text and can be given in `shapes` next time.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        outputs: Sequence[Edge],
        tensors: dict[Edge, Any],
        shapes: Mapping[Op, Sequence[int]],
    ) -> None:
        self._shapes, self._used = shapes, _used(ops, outputs)
        self.probed: Op | None = None
        self.checks: dict[Check, int] = {}
        self.status = tf.constant(0)
        for self._position, self._outermost in enumerate(ops):
            replay([self._outermost], tensors, self._emit)

    def _emit(self, op: Op, inputs: list[Any]) -> Sequence[Any]:
        name = f"{op.name}__tw{self._position}"
        if op.type in CALLS:
            return self._call_or_branch(op, inputs)
        if not op.plain or op.type.startswith("Xla"):
            return list(copy(op, inputs, name).outputs)
        with tf.name_scope(name):
            if op.bodies:
                return self._loop(op, inputs) if op.type in LOOPS else self._call_or_branch(op, inputs)
            outputs = self._follow_rule(context.ImportContext(op, self._outermost, self._add_check), inputs)
            return outputs if isinstance(outputs, Sequence) else [outputs]

    def _follow_rule(self, ctx: context.ImportContext, inputs: list[Any]) -> Any:
        if ctx.op in self._shapes:
            inputs[0].set_shape(self._shapes[ctx.op])
        try:
            return RULES[ctx.op.type](ctx, *inputs)
        except context.UnknownShape:
            self.probed = self.probed or ctx.op
            if self.probed is ctx.op:
                self.status += context.custom_call(PROBE, inputs[0], [(tf.int32, [])])[0]
            return ctx.xla(*inputs)

    def _add_check(self, holds: Any, check: Check) -> None:
        number = self.checks.setdefault(check, len(self.checks) + 1)
        self.status = tf.where(tf.reduce_all(holds) | tf.not_equal(self.status, 0), self.status, number)

    def _run(self, body: Trace, arguments: Sequence[Any], wanted: Sequence[int], status: Any) -> list[Any]:
        """The status after the body, and then the wanted results. TensorFlow runs nothing for the others."""
        self.status = status
        tensors, outputs = dict(zip(body.inputs, arguments, strict=True)), [body.outputs[at] for at in wanted]
        ops = live(body.ops, outputs)
        self._used |= _used(ops, outputs)
        replay(ops, tensors, self._emit)
        return [self.status, *(tensor_of(edge, tensors) for edge in outputs)]

    def _call_or_branch(self, op: Op, inputs: list[Any]) -> list[Any]:
        wanted = [at for at, edge in enumerate(op.outputs) if edge in self._used]
        arguments = inputs if op.type in CALLS else inputs[1:]
        bodies = [partial(self._run, body, arguments, wanted, self.status) for body in op.bodies]
        if op.type in CALLS:
            self.status, *results = bodies[0]()
        elif op.type.endswith("If"):
            self.status, *results = private.cond_v2(_truth(inputs[0]), *bodies[::-1])
        else:
            self.status, *results = private.indexed_case(inputs[0], bodies)
        return _replaced([None] * len(op.outputs), wanted, results)

    def _loop(self, op: Op, inputs: list[Any]) -> list[Any]:
        """A failure ends it, for it might never end on values that TensorFlow would not have made."""
        body, condition = op.bodies
        carried = _carried(body, condition, {at for at, x in enumerate(op.outputs) if x in self._used})
        is_short = _is_short(body, condition, inputs)

        def among_inputs(values: Sequence[Any]) -> list[Any]:
            for at, x in zip(carried, values, strict=True):
                x.set_shape(inputs[at].shape)  # XLA refuses a loop that changes a shape.
            return _replaced(inputs, carried, values)

        def goes_on(status: Any, *values: Any) -> Any:
            test = _truth(self._run(condition, among_inputs(values), [0], status)[1])
            return test if is_short else test & tf.equal(status, 0)

        # A condition cannot give a status, so its checks are made before each step and after the last.
        def step(status: Any, *values: Any) -> list[Any]:
            arguments = among_inputs(values)
            return self._run(body, arguments, carried, self._run(condition, arguments, [0], status)[0])

        start = [self.status, *(inputs[at] for at in carried)]
        status, *values = private.while_loop(goes_on, step, start, [tf.TensorShape(None)] * len(start))
        results = among_inputs(values)
        self._run(condition, results, [0], status)
        return results


def _used(ops: Sequence[Op], outputs: Sequence[Edge]) -> set[Edge]:
    return {*outputs, *(edge for op in ops for edge in op.inputs)}


def _replaced(items: Sequence[Any], positions: Sequence[int], others: Sequence[Any]) -> list[Any]:
    changed = dict(zip(positions, others, strict=True))
    return [changed.get(at, x) for at, x in enumerate(items)]


def _carried(body: Trace, condition: Trace, wanted: set[int]) -> list[int]:
    """The positions of the values that change, and that the condition, an effect or a wanted result needs."""

    def read(part: Trace, outputs: Sequence[Edge]) -> set[int]:
        used = _used(live(part.ops, outputs), outputs)
        return {at for at, edge in enumerate(part.inputs) if edge in used}

    wanted = wanted | read(condition, condition.outputs)
    while more := read(body, [body.outputs[at] for at in wanted]) - wanted:
        wanted |= more
    return [at for at in sorted(wanted) if body.outputs[at] is not body.inputs[at]]


def _truth(x: Any) -> Any:
    return x if x.dtype == tf.bool and x.shape.rank == 0 else tf.raw_ops.ToBool(input=x)


def _is_short(body: Trace, condition: Trace, inputs: Sequence[Any]) -> bool:
    """Whether the loop counts up to a small constant. With that test alone, it can be unrolled."""
    test = condition.outputs[0].producer
    if test is None or test.type != "Less" or test.inputs[0] not in condition.inputs:
        return False
    at = condition.inputs.index(test.inputs[0])
    step = body.outputs[at].producer
    if step is None or step.type != "AddV2" or step.inputs[0] is not body.inputs[at]:
        return False
    fixed = {
        x: inputs[each] for each, x in enumerate(condition.inputs) if body.outputs[each] is body.inputs[each]
    }
    numbers = inputs[at], fixed.get(test.inputs[1], test.inputs[1].tensor), step.inputs[1].tensor
    start, stop, stride = map(tf.get_static_value, numbers)
    if start is None or stop is None or stride is None:
        return False
    return bool(stride > 0 and float(stop) - float(start) <= _FEW_STEPS * float(stride))
