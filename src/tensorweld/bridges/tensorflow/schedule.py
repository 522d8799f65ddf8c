"""Runs the stages of a trace in turn, and says what they are."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.ops.handle_data_util import copy_handle_data

from tensorweld.api import Program
from tensorweld.bridges.tensorflow.cluster import Cluster
from tensorweld.bridges.tensorflow.partition import Stage, partition
from tensorweld.bridges.tensorflow.tensors import GraphCall, to_tensor
from tensorweld.errors import Location
from tensorweld.frontends.tensorflow.lowering import Untranslatable
from tensorweld.frontends.tensorflow.rules import is_stateful
from tensorweld.frontends.tensorflow.trace import Edge, Op, replay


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


class _Remainder:
    """Ops that TensorFlow runs, as one graph."""

    def __init__(self, stage: Stage) -> None:
        self.piece, self.reasons = piece, _ = stage

        def remainder(*arguments: Any) -> list[Any]:
            tensors = dict(zip(piece.inputs, arguments, strict=True))
            for edge, x in tensors.items():
                copy_handle_data(edge.tensor, x)
            replay(piece.ops, tensors, after=filter(is_stateful, piece.ops))
            return [tensors[edge] for edge in piece.outputs]

        self._call = GraphCall(remainder, [tf.TensorSpec(edge.shape, edge.dtype) for edge in piece.inputs])

    def run(self, values: dict[Edge, Any]) -> None:
        results = self._call([to_tensor(values[edge]) for edge in self.piece.inputs])
        values.update(zip(self.piece.outputs, results, strict=True))


class Schedule:
    """A cluster that turns out not to compile is replaced by a schedule of its own ops."""

    def __init__(
        self,
        ops: Sequence[Op],
        outputs: Sequence[Edge],
        blamed: Mapping[Op, str],
        title: str,
        options: Mapping[str, Any],
    ) -> None:
        self._title, self._options = title, options
        self._steps: list[Cluster | _Remainder | Schedule] = [
            _Remainder(stage) if stage.reasons else Cluster(stage.piece, title, options)
            for stage in partition(ops, outputs, blamed)
        ]
        self.is_compiled = all(isinstance(step, Cluster) for step in self._steps)

    def run(self, values: dict[Edge, Any]) -> None:
        """`values` has the inputs, and gains the outputs. Each is a tensor or a NumPy array."""
        for at, step in enumerate(self._steps):
            try:
                step.run(values)
            except Untranslatable as error:
                assert isinstance(step, Cluster)
                ops, outputs = step.piece.ops, step.piece.outputs
                blamed = dict.fromkeys([error.op] if error.op else ops, error.problem)
                self._steps[at] = Schedule(ops, outputs, blamed, self._title, self._options)
                self.is_compiled = False
            else:
                continue
            self._steps[at].run(values)  # Outside the handler, so that TensorFlow's errors stand alone.

    def reports(self) -> Iterator[ClusterReport]:
        for step in self._steps:
            if isinstance(step, Schedule):
                yield from step.reports()
            elif isinstance(step, Cluster):
                program = Program(step.source) if step.source else None
                yield ClusterReport(True, _described(step.piece.ops, {}), program)
            else:
                yield ClusterReport(False, _described(step.piece.ops, step.reasons))


def _described(ops: Sequence[Op], reasons: Mapping[Op, str]) -> tuple[OpReport, ...]:
    return tuple(OpReport(op.type, op.name, op.where, reasons.get(op, "")) for op in ops)
