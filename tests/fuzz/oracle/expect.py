"""Runs a graph with the reference evaluator, and carries a bound on each element's error beside it.

The reference works in float64 and rounds once, so its own error is half a gap between neighbouring
numbers; the other files here state what multiple of that each op is allowed. Bounds grow through later
ops as the true error could, so cancellation raises no false alarm, and an element that depends on a
jump (a comparison, an index) at an inexact value is not checked.
"""

from dataclasses import replace

import numpy as np
from fuzz.oracle import folds
from fuzz.oracle.bounded import Bounded, settled, uniform
from fuzz.oracle.elementwise import elementwise_slack, is_exact_product

from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Value, substituted
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Kind, TensorType
from tensorweld.reference.evaluate import OtherSizesError, evaluate_node

_MOVES = ops.View | ops.Pad | ops.Concatenate | ops.DynamicSlice | ops.DynamicUpdateSlice | ops.Gather


class UnsureOfEffects(Exception):
    """Rounding may decide whether a check fails, whether Python is called, or a size."""


def expect(graph, inputs, sizes=()):
    """Raises the error of a check that must fail."""
    with np.errstate(all="ignore"):
        return _run(graph, [Bounded(x, uniform(x, 0), nan_bits=True) for x in inputs], dict(sizes))


def _run(graph, arguments, sizes):
    known = dict(zip(graph.parameters, arguments, strict=True))
    for node in graph.nodes:
        results = _run_node(node, [known[x] for x in node.operands], sizes)
        known.update(zip(node.results, results, strict=True))
    return [known[x] for x in graph.results]


def _run_node(node, operands, sizes):
    match node.op:
        case ops.While(carried):
            return _loop(node, sizes, operands[:carried], operands[carried:])
        case ops.For(carried):
            return _counted(node, sizes, operands[:carried], *operands[carried:])
        case ops.Case():
            index = int(operands[0].array)
            results = _run(node.regions[index if 0 <= index < len(node.regions) else -1], operands[1:], sizes)
            return _unknown(results) if operands[0].slack else results
        case ops.Check() | ops.Effect():
            return _effect(node, operands)
        case ops.Call():
            return _run(node.regions[0], operands, sizes)
        case ops.DefineSize(symbol):
            if operands[0].slack:
                raise UnsureOfEffects
            sizes[symbol] = int(operands[0].array)
            if sizes[symbol] > substituted(symbol.high, sizes):
                raise OtherSizesError("generated code cannot grow a room, as the reference does")
            return operands
    if sizes:
        typed = [Value(TensorType.of(x.array)) for x in operands]
        node = Node(substituted(node.op, sizes), typed, node.regions, node.where)
    arrays = evaluate_node(node, [x.array for x in operands])
    slack = _slack(node, operands, arrays[0]) if arrays[0].size else 0
    moved = isinstance(node.op, _MOVES | ops.Constant) and all(x.nan_bits for x in operands)
    rounded = _rounds_product(node.op, operands) or any(x.rounded for x in operands)
    return [Bounded(array, settled(array, slack), moved, rounded) for array in arrays]


def _effect(node, operands):
    token, *rest = operands
    if token.slack or (isinstance(node.op, ops.Assert) and rest[0].slack):
        raise UnsureOfEffects
    arrays = evaluate_node(node, [x.array for x in operands])
    if isinstance(node.op, ops.Check):
        return rest
    return [replace(token, array=arrays[0]), *rest[1:]]  # The one custom call gives back its last operand.


def _loop(node, sizes, carried, fixed):
    condition, body = node.regions
    while True:
        (goes_on,) = _run(condition, [*carried, *fixed], sizes)
        if goes_on.slack:
            return _unknown(carried)
        if not goes_on.array:
            return carried
        carried = _run(body, [*carried, *fixed], sizes)


def _counted(node, sizes, carried, start, stop, *fixed):
    for counter in range(start.array, stop.array):
        carried = _run(
            node.regions[0],
            [*carried, replace(start, array=np.array(counter, start.array.dtype)), stop, *fixed],
            sizes,
        )
    return _unknown(carried) if start.slack or stop.slack else carried


def _unknown(values):
    return [Bounded(x.array, uniform(x.array, np.inf)) for x in values]


def _rounds_product(op, operands):
    multiplies = op == ops.Apply(Fn.MULTIPLY) and operands[0].dtype.kind in Kind.INEXACT
    return multiplies and not is_exact_product(*operands).all()


def _slack(node, operands, result):
    match op := node.op:
        case ops.Constant() | ops.Iota() | ops.SizeValue():
            return 0
        case ops.Elementwise():
            return elementwise_slack(op, operands, result)
        case ops.Reduce() | ops.ReduceWindow():
            return folds.reduction_slack(node, operands, result)
        case ops.Dot() | ops.Convolution():
            return folds.dot_slack(op, operands, result)
        case ops.Fft():
            return folds.fft_slack(op, *operands)
        case ops.Scatter():
            return folds.scatter_slack(op, operands)
        case ops.Sort() | ops.TopK():
            return folds.order_slack(node, operands)
    return _moved_slack(op, operands)


def _moved_slack(op, operands):
    """Slack moves with the elements."""
    tensors = {ops.DynamicSlice: 1, ops.Gather: 1, ops.DynamicUpdateSlice: 2}.get(type(op), len(operands))
    if any(x.slack.any() for x in operands[tensors:]):
        return np.inf
    arrays = [x.slack for x in operands[:tensors]] + [x.array for x in operands[tensors:]]
    return folds.in_float64(op, arrays, keep=range(tensors, len(operands)))
