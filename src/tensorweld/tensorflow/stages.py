"""Divides ops into stages, which TensorFlow and compiled code take turns to run, and runs them.

TensorFlow runs the even stages. Each op joins the earliest stage of its kind that follows its inputs and
the stateful ops before it. So random numbers are drawn ahead of a cluster, and do not split it.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tensorweld.api import Program
from tensorweld.errors import Location, TensorweldError
from tensorweld.tensorflow import private
from tensorweld.tensorflow.cluster import CheckFailed, Cluster, GraphCall, to_tensor
from tensorweld.tensorflow.code import Codes
from tensorweld.tensorflow.lowering import Piece
from tensorweld.tensorflow.rules.context import Untranslatable
from tensorweld.tensorflow.support import RANDOM, chooses_signs, is_stateful, obstacle
from tensorweld.tensorflow.trace import BRANCHES, LOOPS, Edge, Op, copy, replay


class Stage(NamedTuple):
    piece: Piece
    reasons: dict[Op, str]  # Why each op stays in TensorFlow. A cluster has none.


def partition(
    ops: Sequence[Op], outputs: Sequence[Edge], blamed: Mapping[Op, str], may_select: bool
) -> list[Stage]:
    """`blamed` are ops that have turned out not to compile."""
    reasons = {op: "its vectors might get other signs" for op in ops if chooses_signs(op)}
    reasons |= {op: reason for op in ops if (reason := blamed.get(op) or obstacle(op, may_select))}
    while True:
        _spread(ops, reasons)
        numbers = _number(ops, reasons)
        stranded = _stranded(ops, outputs, numbers)
        if not stranded:
            break
        reasons |= dict.fromkeys(stranded, "it shares a tensor list with TensorFlow")
    groups = [[op for op in ops if numbers[op] == number] for number in sorted(set(numbers.values()))]
    return [
        Stage(piece_of(group, ops, outputs), {op: reasons[op] for op in group if op in reasons})
        for group in groups
    ]


def _spread(ops: Sequence[Op], reasons: dict[Op, str]) -> None:
    """What takes a tensor of a changing shape stays too, or it would be compiled at every call."""
    changing: set[Edge] = set()
    for op in ops:
        if not changing.isdisjoint(op.inputs):
            reasons.setdefault(op, "the shape of its input depends on the data")
        if reasons.get(op, RANDOM) != RANDOM:
            changing.update(edge for edge in op.outputs if not edge.shape.is_fully_defined())


def _number(ops: Sequence[Op], reasons: Mapping[Op, str]) -> dict[Op, int]:
    numbers: dict[Op, int] = {}
    last_stateful = last_effect = 0
    for op in ops:
        stays = op in reasons
        # An op in TensorFlow may fail, so it must not overtake an assert that guards it.
        floor = last_stateful if is_stateful(op) else last_effect if stays else 0
        number = max([floor, *(numbers.get(edge.producer, 0) for edge in op.inputs if edge.producer)])
        numbers[op] = number = number + (number % 2 == stays)
        if is_stateful(op):
            last_stateful, last_effect = number, number if stays else last_effect
    _delay_lists(ops, numbers)
    return numbers


def _delay_lists(ops: Sequence[Op], numbers: dict[Op, int]) -> None:
    """Makes a tensor list in the cluster that first uses it."""
    first_use: dict[Edge, int] = {}
    for op in reversed(ops):
        if numbers[op] % 2 and not is_stateful(op) and all(edge.dtype == tf.variant for edge in op.outputs):
            wanted = min((first_use[edge] for edge in op.outputs if edge in first_use), default=0)
            numbers[op] = wanted if wanted % 2 else numbers[op]
        for edge in op.inputs:
            first_use[edge] = min(numbers[op], first_use.get(edge, numbers[op]))


def _stranded(ops: Sequence[Op], outputs: Sequence[Edge], numbers: Mapping[Op, int]) -> set[Op]:
    """The compiled ops that would pass what is not an array to or from another stage."""
    uses = [(edge, op) for op in ops for edge in op.inputs] + [(edge, None) for edge in outputs]
    stranded = set()
    for edge, user in uses:
        if edge.dtype in (tf.variant, tf.resource) and not edge.variable:
            ends = {op: numbers[op] for op in (edge.producer, user) if op in numbers and op}
            if len(ends) < 2 or len(set(ends.values())) > 1:
                stranded |= {op for op, number in ends.items() if number % 2}
    return stranded


def piece_of(group: Sequence[Op], ops: Sequence[Op], outputs: Sequence[Edge]) -> Piece:
    inside = set(group)
    taken = (edge for op in group for edge in op.inputs if edge.producer not in inside)
    wanted = {*outputs, *(edge for op in ops if op not in inside for edge in op.inputs)}
    return Piece(
        group,
        [edge for edge in dict.fromkeys(taken) if not edge.is_constant],
        [edge for op in group for edge in op.outputs if edge in wanted],
    )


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
    """Ops that run together: compiled, or in TensorFlow.

    `program` is the latest that was made for exact sizes. `sizes` says what is symbolic or fixed.
    """

    compiled: bool
    ops: tuple[OpReport, ...]
    program: Program | None = None
    sizes: tuple[str, ...] = ()

    def __str__(self) -> str:
        count = f"{len(self.ops)} op{'s' * (len(self.ops) != 1)}"
        if not self.compiled:
            return "\n  ".join([f"TensorFlow: {count}", *dict.fromkeys(map(str, self.ops))])
        kinds = Counter(op.type for op in self.ops).most_common()
        shown = f"{', '.join(kind for kind, _ in kinds[:8])}{', ...' * (len(kinds) > 8)}"
        return "\n  ".join([f"tensorweld: {count} ({shown})", *self.sizes])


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
                    private.maybe_set_lowering_attr(made)
                if is_stateful(op):
                    last_stateful[:] = [made]
                return made.outputs

            tensors = dict(zip(piece.inputs, arguments, strict=True))
            for edge, x in tensors.items():
                private.copy_handle_data(edge.tensor, x)
            replay(piece.ops, tensors, emit)
            return [tensors[edge] for edge in piece.outputs]

        self._call = GraphCall(remainder, [tf.TensorSpec(edge.shape, edge.dtype) for edge in piece.inputs])

    def run(self, values: dict[Edge, Any]) -> None:
        results = self._call([to_tensor(values[edge]) for edge in self.piece.inputs])
        values.update(zip(self.piece.outputs, results, strict=True))


_Step: TypeAlias = Cluster | _Remainder


class Schedule:
    """If an op turns out not to compile, or to need TensorFlow's kernel, its cluster is divided around it."""

    def __init__(self, ops: Sequence[Op], outputs: Sequence[Edge], codes: Codes) -> None:
        self._ops, self._outputs, self._codes = ops, outputs, codes
        self._steps = self._divided(ops, outputs, {})
        self._rests: dict[Cluster, _Remainder] = {}
        self.is_compiled = all(isinstance(step, Cluster) for step in self._steps)

    def _divided(self, ops: Sequence[Op], outputs: Sequence[Edge], blamed: Mapping[Op, str]) -> list[_Step]:
        return [
            _Remainder(stage) if stage.reasons else Cluster(stage.piece, self._codes)
            for stage in partition(ops, outputs, blamed, self._codes.may_select)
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
                program = Program(step.code.source) if step.code.source else None
                yield ClusterReport(True, _described(step.piece.ops, {}), program, step.code.notes)
            else:
                yield ClusterReport(False, _described(step.piece.ops, step.reasons))


def _described(ops: Sequence[Op], reasons: Mapping[Op, str]) -> tuple[OpReport, ...]:
    return tuple(OpReport(op.type, op.name, op.where, reasons.get(op, "")) for op in ops)
