"""Divides ops into stages, which TensorFlow and compiled code take turns to run.

TensorFlow runs the even stages. Each op joins the earliest stage of its kind that follows its inputs and
the stateful ops before it. So random numbers are drawn ahead of a cluster, and do not split it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tensorweld.frontends.tensorflow.lowering import Piece
from tensorweld.frontends.tensorflow.rules import RANDOM, chooses_signs, is_stateful, obstacle
from tensorweld.frontends.tensorflow.trace import Edge, Op


class Stage(NamedTuple):
    piece: Piece
    reasons: dict[Op, str]  # Why each op stays in TensorFlow. A cluster has none.


def partition(ops: Sequence[Op], outputs: Sequence[Edge], blamed: Mapping[Op, str]) -> list[Stage]:
    """`blamed` are ops that have turned out not to compile."""
    reasons = {op: "its vectors might get other signs" for op in ops if chooses_signs(op)}
    reasons |= {op: reason for op in ops if (reason := blamed.get(op) or obstacle(op))}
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
