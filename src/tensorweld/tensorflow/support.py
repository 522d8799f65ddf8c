"""Which ops can be compiled without changing what they do."""

import functools
from collections.abc import Sequence
from typing import Any, Final

import tensorflow as tf

from tensorweld.tensorflow import private
from tensorweld.tensorflow.rules import RULES
from tensorweld.tensorflow.trace import BRANCHES, CALLS, LOOPS, Edge, Op

RANDOM: Final = "it draws from TensorFlow's own random state"

_DRAWS: Final = frozenset(
    """Multinomial ParameterizedTruncatedNormal RandomGamma RandomPoissonV2 RandomShuffle RandomStandardNormal
    RandomUniform RandomUniformInt TruncatedNormal""".split()  # noqa: SIM905
)
SELECTING: Final = frozenset({"Unique", "UniqueWithCounts", "Where"})
_SHAPED_BY_DATA: Final = SELECTING | frozenset(
    {"DynamicPartition", "ListDiff", "NonMaxSuppressionV3", "NonMaxSuppressionV4", "UniqueV2"}
)
_HOLD_OPS: Final = frozenset({*BRANCHES, *CALLS, *LOOPS, "XlaCallModule"})
_PUSH_AND_POP: Final = ("TensorListPushBack", "TensorListPopBack")
_MAKE_FULL_LISTS: Final = (
    "TensorListFromTensor",
    "TensorListReserve",
    "TensorListSetItem",
    "TensorListSplit",
)
_VECTORS: Final = {"SelfAdjointEigV2": "compute_v", "Svd": "compute_uv"}
_READS: Final = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"})
# TensorFlow calls these stateful only so that they are not folded.
_PURE: Final = frozenset({"Empty", "StatelessRandomGetAlg"})


def obstacle(op: Op, may_select: bool = False) -> str | None:
    """Why the op must stay in TensorFlow. If it `may_select`, the data may decide its shape.

    XLA accepts asserts and drops them, and its random ops ignore seeds. So it is not just asked.
    """
    if op.type in _DRAWS:
        return RANDOM
    if op.type in _SHAPED_BY_DATA and not (may_select and op.type in SELECTING):
        return "its shape depends on the data"
    if op.type in ("Assert", "CheckNumerics"):
        return "it checks values"
    for inner in (inner for body in op.bodies for inner in live(body.ops, body.outputs)):
        if reason := obstacle(inner):
            return reason if reason.startswith("it holds") else f"it holds {inner.type} ({reason})"
    if op.operation.op_def.is_stateful and not _is_harmless(op):
        return "it has an effect outside the program"
    for dtype in (edge.variable or edge.dtype for edge in (*op.inputs, *op.outputs)):
        if (dtype == tf.string or dtype.is_quantized) and not op.bodies:
            return f"it works on {dtype.name} values"
    if any(edge.dtype == tf.resource and not edge.variable for edge in op.inputs):
        return "it uses a resource that is not a variable"
    if op.type in SELECTING:
        return None if _has_kernel(op) else "TensorFlow has no kernel for these types"
    if op.type not in _translated():
        return "TensorFlow cannot write it as StableHLO"
    return _difference(op) if op.plain else None


def _difference(op: Op) -> str | None:
    """Why the compiled op might not do what TensorFlow's kernel does."""
    if op.type in _HOLD_OPS or op.type.startswith("Xla"):  # XLA's ops have no other meaning.
        return None
    if op.type not in RULES:
        return "its compiled form is not known to give TensorFlow's results"
    if _resizes_list(op):
        return "its tensor list grows and shrinks"
    return None if _has_kernel(op) else "TensorFlow has no kernel for these types"


def _resizes_list(op: Op) -> bool:
    """XLA's lists have a capacity but no length, which will do only for what a loop saves for a gradient."""
    if op.type == "EmptyTensorList":
        return "accumulator" not in op.name
    if op.type not in _PUSH_AND_POP:
        return False
    edge = op.inputs[0]
    while edge.outer or (edge.producer and edge.producer.type in LOOPS):
        edge = edge.outer or edge.producer.inputs[edge.tensor.value_index]  # type: ignore[union-attr]
    return edge.producer is not None and edge.producer.type in _MAKE_FULL_LISTS


def _has_kernel(op: Op) -> bool:
    attributes = op.operation.node_def.attr
    return any(
        all(attributes[x.name].type in (x.allowed_values.list.type or [0]) for x in kernel.constraint)
        for kernel in _cpu_kernels(op.type)
    )


@functools.cache
def _cpu_kernels(type: str) -> list[Any]:
    every = private.get_registered_kernels_for_op(type).kernel
    return [kernel for kernel in every if kernel.device_type in ("CPU", "DEFAULT")]


def chooses_signs(op: Op) -> bool:
    """Whether it gives eigenvectors or singular vectors, to which TensorFlow may give other signs."""
    if op.plain and op.type in _VECTORS:
        return bool(op.operation.get_attr(_VECTORS[op.type]))
    return any(chooses_signs(inner) for body in op.bodies for inner in body.ops)


def _is_harmless(op: Op) -> bool:
    """Whether a stateful op changes nothing but variables."""
    takes_handle = any(x.type == tf.resource.as_datatype_enum for x in op.operation.op_def.input_arg)
    return op.type in _HOLD_OPS or op.type in _PURE or (takes_handle and op.type in _translated())


@functools.cache
def _translated() -> frozenset[str]:
    # The table is filled when something is first translated.
    anything = tf.function(lambda x: -x, jit_compile=True, autograph=False)
    anything.experimental_get_compiler_ir(tf.TensorSpec([]))("hlo")
    every = private.get_all_registered_kernels().kernel
    return frozenset({"NoOp", *(kernel.op for kernel in every if kernel.device_type == "XLA_CPU_JIT")})


def is_stateful(op: Op) -> bool:
    """Whether its place among the other stateful ops matters. Each random op has a state of its own."""
    return op.type not in _DRAWS and op.type not in _PURE and op.operation.op_def.is_stateful


def written_variables(op: Op) -> list[Edge]:
    """Those that it may write."""
    if op.type in _READS:
        return []
    if not op.bodies:
        return [edge for edge in op.inputs if edge.variable]
    written = {edge for body in op.bodies for inner in body.ops for edge in written_variables(inner)}
    pairs = (pair for body in op.bodies for pair in zip(body.inputs[::-1], op.inputs[::-1], strict=False))
    return [outer for inner, outer in pairs if inner in written]


def live(ops: Sequence[Op], outputs: Sequence[Edge]) -> list[Op]:
    """The ops that have an effect or lead to one or to an output, less constants."""
    needed, kept = set(outputs), []
    for op in reversed(ops):
        has_effect = is_stateful(op) and op.type not in _READS
        if op.type != "Const" and (has_effect or not needed.isdisjoint(op.outputs)):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1]
