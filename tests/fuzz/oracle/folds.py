"""Slack of the ops that combine many elements, in an order that is the compiler's to choose."""

import numpy as np
from fuzz.grow.regions import pairwise
from fuzz.oracle.bounded import info, is_whole, ulp, unknown_where, whole_limit

from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import monoid
from tensorweld.ir.types import DType, Kind, TensorType
from tensorweld.reference.evaluate import evaluate_node
from tensorweld.reference.numbers import wide

# A sum of n terms may be off by n roundings of the sum of their sizes. Long sums must be blocked, so
# they get no more than this many.
MOST_ROUNDINGS = 2048


def in_float64(op, arrays, fn=None, keep=()):
    """The same op on other numbers. The operands at `keep` are indices."""
    arrays = [np.asarray(x, None if k in keep else np.float64) for k, x in enumerate(arrays)]
    regions = [pairwise([DType.F64], [fn])] if fn else []
    return evaluate_node(Node(op, [Value(TensorType.of(x)) for x in arrays], regions), arrays)[0]


def reduction_slack(node, operands, result):
    op, fn, count = node.op, monoid(node.regions[0]), len(operands) // 2
    if operands[0].dtype.kind in Kind.INEXACT and fn in (Fn.ADD, Fn.MULTIPLY):
        return (_sum_slack if fn is Fn.ADD else _product_slack)(op, operands, result)
    slacks = [sum(x.slack for x in group) for group in (operands[:count], operands[count:])]
    if not any(slack.any() for slack in slacks):
        return 0
    worst = in_float64(op, slacks, Fn.MAXIMUM)
    return worst if fn else unknown_where(worst != 0)


def _finite_size(x):
    return np.where(np.isfinite(x.size), x.size, 0)


def _total(op, operands, measure):
    """Sums a measure of each element over what enters each result."""
    x, initial = operands
    inside = in_float64(op, [measure(x), 0.0], Fn.ADD)
    if not (each := measure(initial)):
        return inside
    # Padding repeats the initial value.
    window = np.prod(op.window) if isinstance(op, ops.ReduceWindow) else 0
    return inside + each * (1 + window)


def _sum_slack(op, operands, result):
    sizes = _total(op, operands, _finite_size)
    terms = _total(op, operands, lambda x: np.ones(x.array.shape))
    rounded = any(x.rounded for x in operands)
    fractions = _total(op, operands, lambda x: ~is_whole(x.wide)) + rounded
    slack = _rounding(result, sizes, terms, fractions == 0, _total(op, operands, lambda x: x.slack))
    return slack + unknown_where(rounded & ~np.isfinite(wide(result)))


def dot_slack(op, operands, result):
    x, y = operands

    def product(left, right):
        return in_float64(op, [left, right])

    def count(left, right):
        return product(left, np.ones(right.shape)) + product(np.ones(left.shape), right)

    unknown = count(np.isinf(x.slack), np.isinf(y.slack)) if x.slack.any() or y.slack.any() else 0
    if x.dtype.kind not in Kind.INEXACT:
        return unknown_where(unknown)
    left, right, passed_on = _finite_size(x), _finite_size(y), 0
    if x.slack.any() or y.slack.any():
        dx, dy = (np.where(np.isinf(z.slack), 0, z.slack) for z in operands)
        # An inexact factor may be zero, or of either sign, when it meets an infinity.
        unknown = unknown + (count(dx, dy) != 0) * ~np.isfinite(wide(result))
        passed_on = product(left + dx, dy) + product(dx, right) + (count(dx, dy) != 0) * 5e-324
    whole = count(~is_whole(x.wide), ~is_whole(y.wide)) == 0
    terms = product(np.ones(left.shape), np.ones(right.shape))
    return _rounding(result, product(left, right), terms, whole, passed_on) + unknown_where(unknown)


def fft_slack(op, x):
    """Every element of a signal enters each of its results, through a few roundings for each pass."""
    count, limits = np.prod(op.lengths), info(x.dtype)
    sizes, passed_on = (
        2 * y.sum(tuple(range(-len(op.lengths), 0)), keepdims=True) for y in (x.size, x.slack)
    )
    error = (8 + 2 * np.log2(count)) * (
        float(limits.eps) * sizes + 4 * count * float(limits.smallest_subnormal)
    )
    slack = (error + passed_on) / (count if op.kind.startswith("I") else 1) + 4 * float(
        limits.smallest_subnormal
    )
    return np.where(sizes + passed_on < float(limits.max) / 16, slack, np.inf)


def _rounding(result, sizes, terms, whole, passed_on):
    """Whole numbers add exactly in any order. Infinities and NaNs win in any order, unless it overflows."""
    dtype, size = DType.of(result.dtype), np.abs(wide(result))
    inner = info(dtype.accumulator)
    exact = whole & (sizes < whole_limit(dtype.accumulator)) & (passed_on == 0)
    roundings = (np.minimum(terms, MOST_ROUNDINGS) + 2) * (2 if dtype.is_complex else 1)
    error = roundings * (float(inner.eps) / 2 * (sizes + passed_on) + float(inner.smallest_subnormal))
    slack = np.where(exact, 0, passed_on + error + ulp(size + passed_on + error, dtype))
    if dtype.bits >= 32:
        slack = np.where(np.isfinite(size) | (passed_on != 0), slack, np.inf if dtype.is_complex else 0)
    return np.where(sizes + passed_on < float(inner.max) / 2, slack, np.inf)


def _product_slack(op, operands, result):
    dtype, size = DType.of(result.dtype), np.abs(wide(result))
    inner = info(dtype.accumulator)

    def doublings(x):
        return np.abs(np.log2(np.where(_finite_size(x) == 0, 1, x.size)))

    reach = _total(op, operands, doublings)  # Bounds the exponent of every partial product.
    safe = (reach < inner.maxexp - 4) & (_total(op, operands, lambda x: x.slack) == 0)
    whole = (_total(op, operands, lambda x: ~is_whole(x.wide)) == 0) & (reach < inner.nmant)
    terms = _total(op, operands, lambda x: np.ones(x.array.shape))
    error = (terms + 1) * float(inner.eps) * size * (2 if dtype.is_complex else 1) + ulp(size, dtype)
    # The signs of a complex product's zeros depend on the order.
    return np.where(safe, np.where(whole & dtype.is_float, 0, error), np.inf)


def scatter_slack(op, operands):
    """Updates combine in a fixed order, so exact operands give exact results."""
    count = len(operands) // 2
    indices = operands[count]
    targets, updates = (sum(x.slack for x in group) for group in (operands[:count], operands[count + 1 :]))
    if indices.slack.any():
        return np.inf
    if not (targets.any() or updates.any()):
        return 0
    return unknown_where(in_float64(op, [targets, indices.array, updates], Fn.ADD, keep=(1,)) != 0)


def order_slack(node, operands):
    """One doubtful key leaves its whole row open. So does a NaN, but in the total order with known bits."""
    doubtful = sum(x.slack for x in operands) != 0
    if isinstance(node.op, ops.TopK):
        return unknown_where((doubtful | operands[0].hidden_nans).any(axis=-1, keepdims=True))
    comparator = node.regions[0]
    for index, x in enumerate(operands):
        for reader in comparator.nodes:
            if comparator.parameters[2 * index] in reader.operands:
                total = isinstance(reader.op, ops.Compare) and reader.op.total
                doubtful = doubtful | (x.hidden_nans if total else np.isnan(x.wide))
    return unknown_where(doubtful.any(axis=node.op.axis, keepdims=True))
