"""Which ops can be compiled without changing what they do."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, Final

import tensorflow as tf
from tensorflow.python.eager.context import context
from tensorflow.python.framework import kernels, op_def_registry

from tensorweld.frontends.tensorflow.trace import Edge, Op

RANDOM: Final = "it draws from TensorFlow's own random state"

_UNTRANSLATED: Final = "TensorFlow cannot write it as StableHLO"
_DRAWS: Final = frozenset(
    [
        "Multinomial",
        "ParameterizedTruncatedNormal",
        "RandomGamma",
        "RandomPoissonV2",
        "RandomShuffle",
        "RandomStandardNormal",
        "RandomUniform",
        "RandomUniformInt",
        "TruncatedNormal",
    ]
)
_SHAPED_BY_DATA: Final = frozenset(
    [
        "DynamicPartition",
        "ListDiff",
        "NonMaxSuppressionV3",
        "NonMaxSuppressionV4",
        "Unique",
        "UniqueV2",
        "Where",
    ]
)
_CONTROL_FLOW: Final = frozenset({"Case", "If", "While"})
_READS: Final = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"})
# TensorFlow calls these stateful only so that they are not folded.
_PURE: Final = frozenset({"Empty", "StatelessRandomGetAlg"})


def obstacle(op: Op) -> str | None:
    """Why the op must stay in TensorFlow."""
    reason = _node_obstacle(op.operation.node_def)
    if reason not in (None, _UNTRANSLATED):
        return reason
    for dtype in (edge.variable or edge.dtype for edge in (*op.inputs, *op.outputs)):
        if dtype == tf.string or dtype.is_quantized:
            return f"it works on {dtype.name} values"
    if any(edge.dtype == tf.resource and not edge.variable for edge in op.inputs):
        return "it uses a resource that is not a variable"
    return reason


def _node_obstacle(node: Any) -> str | None:
    """XLA accepts asserts and drops them, and its random ops ignore seeds. So it is not just asked."""
    if node.op in _DRAWS:
        return RANDOM
    if node.op in _SHAPED_BY_DATA:
        return "its shape depends on the data"
    if node.op in ("Assert", "CheckNumerics"):
        return "it checks values"
    for inner in _nested(node):
        if reason := _node_obstacle(inner):
            return reason if reason.startswith("it holds") else f"it holds {inner.op} ({reason})"
    definition = op_def_registry.get(node.op)
    if definition and definition.is_stateful and not _is_harmless(node, definition):
        return "it has an effect outside the program"
    return None if node.op in _translated() else _UNTRANSLATED


def _is_harmless(node: Any, definition: Any) -> bool:
    """Whether a stateful op changes nothing but variables."""
    takes_handle = any(x.type == tf.resource.as_datatype_enum for x in definition.input_arg)
    holds_ops = node.op in _CONTROL_FLOW or node.op in ("StatefulPartitionedCall", "XlaCallModule")
    return holds_ops or node.op in _PURE or (takes_handle and node.op in _translated())


def _nested(node: Any) -> Iterator[Any]:
    for value in node.attr.values():
        for function in (value.func, *value.list.func):
            if function.name:
                yield from context().get_function_def(function.name).node_def


@functools.cache
def _translated() -> frozenset[str]:
    # The table is filled when something is first translated.
    anything = tf.function(lambda x: -x, jit_compile=True, autograph=False)
    anything.experimental_get_compiler_ir(tf.TensorSpec([]))("hlo")
    every = kernels.get_all_registered_kernels().kernel
    return frozenset({"NoOp", *(kernel.op for kernel in every if kernel.device_type == "XLA_CPU_JIT")})


def is_stateful(op: Op) -> bool:
    """Whether its place among the other stateful ops matters. Each random op has a state of its own."""
    return op.type not in _DRAWS and op.type not in _PURE and op.operation.op_def.is_stateful


def written_variables(op: Op) -> list[Edge]:
    """Those that it may write."""
    if op.type in _READS:
        return []
    attributes = op.operation.node_def.attr
    read_only = attributes.get("_read_only_resource_inputs")
    spared = read_only.list.i if read_only else ()
    return [edge for at, edge in enumerate(op.inputs) if edge.variable and at not in spared]


def live(ops: Sequence[Op], outputs: Sequence[Edge]) -> list[Op]:
    """The ops that have an effect or lead to one or to an output, less constants."""
    needed, kept = set(outputs), []
    for op in reversed(ops):
        has_effect = is_stateful(op) and op.type not in _READS
        if op.type != "Const" and (has_effect or not needed.isdisjoint(op.outputs)):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1]
