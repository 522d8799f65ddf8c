"""Runs the stages of a trace in turn, and says what they are."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf
from tensorflow.python.ops.control_flow_util_v2 import maybe_set_lowering_attr
from tensorflow.python.ops.handle_data_util import copy_handle_data

from tensorweld.api import Program
from tensorweld.bridges.tensorflow.cluster import CheckFailed, Cluster
from tensorweld.bridges.tensorflow.partition import Stage, partition, piece_of
from tensorweld.bridges.tensorflow.tensors import GraphCall, to_tensor
from tensorweld.errors import Location, TensorweldError
from tensorweld.frontends.tensorflow.kernels.site import Untranslatable
from tensorweld.frontends.tensorflow.rules import RANDOM, is_stateful
from tensorweld.frontends.tensorflow.trace import BRANCHES, LOOPS, Edge, Op, copy, replay


class OpReport(NamedTuple):
    """`reason` is why the op stays in TensorFlow. It is empty if the op is compiled."""

    type: str
    name: str
    where: Location | None
    reason: str

    def __str__(self) -> str:
        return f"{self.type}{f' at {self.where}' if self.where else ''}: {self.reason or 'compiled'}"


@dataclass(frozen=True, slots=True)
class ClusterReport:
    """Ops that run together: as one compiled `program`, or in TensorFlow."""

    compiled: bool
    ops: tuple[OpReport, ...]
    program: Program | None = None

    def __str__(self) -> str:
        count = f"{len(self.ops)} op{'s' * (len(self.ops) != 1)}"
        if not self.compiled:
            return "\n  ".join([f"TensorFlow: {count}", *dict.fromkeys(map(str, self.ops))])
        kinds = Counter(op.type for op in self.ops).most_common()
        return f"tensorweld: {count} ({', '.join(kind for kind, _ in kinds[:8])}{', ...' * (len(kinds) > 8)})"


class InvalidArgumentError(tf.errors.InvalidArgumentError, TensorweldError):  # type: ignore[misc]
    """TensorFlow's own error, for data that failed a check in compiled code."""

    def __init__(self, node_def: Any, op: Any, message: str, where: Location | None) -> None:
        # TensorFlow's constructors call the next class's with no arguments, which ours does not allow.
        TensorweldError.__init__(self, message, where=where)
        self.__dict__.update(vars(tf.errors.InvalidArgumentError(node_def, op, message)))

    __str__ = TensorweldError.__str__


class _Remainder:
    """Ops that TensorFlow runs, as one graph. Each waits for the last stateful op before it.

    A stateful op under `tf.control_dependencies` waits for all the ops before it, any of which may fail.
    """

    def __init__(self, stage: Stage) -> None:
        self.piece, self.reasons = piece, _ = stage
        self.draws = any(RANDOM in reason for reason in self.reasons.values())

        def remainder(*arguments: Any) -> list[Any]:
            last_stateful: list[Any] = []
            unawaited: list[Any] = []

            def emit(op: Op, inputs: list[Any]) -> Any:
                waits_for_all = is_stateful(op) and op.is_held_back
                with tf.control_dependencies(unawaited if waits_for_all else last_stateful):
                    made = copy(op, inputs, op.name)
                if waits_for_all:
                    unawaited.clear()
                unawaited.append(made)
                if op.type in (*LOOPS, *BRANCHES):  # As it would be had it not been traced for XLA.
                    maybe_set_lowering_attr(made)
                if is_stateful(op):
                    last_stateful[:] = [made]
                return made.outputs

            tensors = dict(zip(piece.inputs, arguments, strict=True))
            for edge, x in tensors.items():
                copy_handle_data(edge.tensor, x)
            replay(piece.ops, tensors, emit)
            return [tensors[edge] for edge in piece.outputs]

        self._call = GraphCall(remainder, [tf.TensorSpec(edge.shape, edge.dtype) for edge in piece.inputs])

    def run(self, values: dict[Edge, Any]) -> None:
        results = self._call([to_tensor(values[edge]) for edge in self.piece.inputs])
        values.update(zip(self.piece.outputs, results, strict=True))


_Step: TypeAlias = Cluster | _Remainder


class Schedule:
    """If an op turns out not to compile, or to need TensorFlow's kernel, its cluster is divided around it."""

    def __init__(
        self, ops: Sequence[Op], outputs: Sequence[Edge], title: str, options: Mapping[str, Any]
    ) -> None:
        self._ops, self._outputs, self._title, self._options = ops, outputs, title, options
        self._steps = self._divided(ops, outputs, {})
        self._rests: dict[Cluster, _Remainder] = {}
        self.is_compiled = all(isinstance(step, Cluster) for step in self._steps)

    def _divided(self, ops: Sequence[Op], outputs: Sequence[Edge], blamed: Mapping[Op, str]) -> list[_Step]:
        return [
            _Remainder(stage) if stage.reasons else Cluster(stage.piece, self._title, self._options)
            for stage in partition(ops, outputs, blamed)
        ]

    def run(self, values: dict[Edge, Any]) -> None:
        """`values` has the inputs, and gains the outputs. Each is a tensor or a NumPy array."""
        pending = self._steps[::-1]
        while pending:
            step, raised = pending.pop(), None
            try:
                step.run(values)
                continue
            except Untranslatable as error:
                op, reason = error.op, error.problem
            except CheckFailed as error:
                op, reason = error.check.op, error.check.failure.problem
                raised = error.check.failure if error.check.tensorflow_raises else None
            # What follows is outside the handlers, so that TensorFlow's errors stand alone.
            assert isinstance(step, Cluster)
            if raised:
                self._run_rest(step, pending, values, raised.where)
            parts = self._hand_back(step, op, reason)
            pending += [] if raised else parts[::-1]

    def _hand_back(self, cluster: Cluster, op: Op | None, reason: str) -> list[_Step]:
        """The steps that take the cluster's place from now on. With no op to blame, all of it goes."""
        piece = cluster.piece
        parts = self._divided(piece.ops, piece.outputs, dict.fromkeys([op] if op else piece.ops, reason))
        self._steps = [part for step in self._steps for part in (parts if step is cluster else [step])]
        self.is_compiled = False
        return parts

    def _run_rest(
        self, cluster: Cluster, pending: list[_Step], values: dict[Edge, Any], where: Location | None
    ) -> None:
        """TensorFlow runs the cluster and the steps that follow, so the error and the effects are its own.

        It may raise nothing after all. So random ops are not taken, for a copy would have a state of its own.
        """
        steps: list[_Step] = [cluster]
        while pending and not (isinstance(last := pending[-1], _Remainder) and last.draws):
            steps.append(pending.pop())
        if cluster not in self._rests:
            left = {op for step in steps for op in step.piece.ops}
            piece = piece_of([op for op in self._ops if op in left], self._ops, self._outputs)
            self._rests[cluster] = _Remainder(Stage(piece, {}))
        try:
            self._rests[cluster].run(values)
        except tf.errors.InvalidArgumentError as error:
            raise InvalidArgumentError(error.node_def, error.op, error.message, where) from None

    def reports(self) -> Iterator[ClusterReport]:
        for step in self._steps:
            if isinstance(step, Cluster):
                program = Program(step.source) if step.source else None
                yield ClusterReport(True, _described(step.piece.ops, {}), program)
            else:
                yield ClusterReport(False, _described(step.piece.ops, step.reasons))


def _described(ops: Sequence[Op], reasons: Mapping[Op, str]) -> tuple[OpReport, ...]:
    return tuple(OpReport(op.type, op.name, op.where, reasons.get(op, "")) for op in ops)
