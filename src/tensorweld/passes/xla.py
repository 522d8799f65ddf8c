"""Where XLA departs from the StableHLO specification, in both directions.

`as_xla_runs_it` gives a JAX program the answers that it has under `jax.jit`. `as_specified` rewrites an op
that we hand to XLA, so that it keeps the specification's answer.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Final

import numpy as np

from tensorweld.errors import Location
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Op, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.patterns import identity, monoid, splat, unviewed
from tensorweld.ir.sizes import same, smaller, surely_le
from tensorweld.ir.types import DType, Kind, Shape, TensorType
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor, where
from tensorweld.passes.inline import inline_calls
from tensorweld.passes.lower.reduce import check_scalar, over_tensors
from tensorweld.passes.lower.windows import padded
from tensorweld.passes.rewrite import rewrite
from tensorweld.reference.evaluate import evaluate

Results = Sequence[Value] | None

DEPARTING: Final = frozenset(
    f"stablehlo.{name}"
    for name in (
        "add",
        "compare",
        "divide",
        "dot_general",
        "log",
        "multiply",
        "reduce_window",
        "scatter",
        "sqrt",
    )
)
# The versions of jaxlib from which XLA does these.
_MASKS_DOTS: Final = (0, 10, 2)
_STOPS_CANCELLING: Final = (0, 11)


def as_xla_runs_it(graph: Graph, jaxlib: tuple[int, ...], places: Container[Location | None]) -> Graph:
    """`places` are those of the text's DEPARTING ops. Our library's own formulas must stay as written."""

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Results:
        return _as_xla(jaxlib, b, node, operands, regions) if node.where in places else None

    return rewrite(inline_calls(graph), rule)  # XLA's rules match across calls.


def _as_xla(
    jaxlib: tuple[int, ...], b: Builder, node: Node, operands: list[Value], regions: list[Graph]
) -> Results:
    op, tensors = node.op, [Tensor(b, x) for x in operands]
    if isinstance(op, ops.Scatter):
        return _drop_partial_windows(b, op, operands, regions)
    if isinstance(op, ops.ReduceWindow) and _padding_counts(op, operands, regions[0]):
        return _skip_padding(b, op, tensors, regions[0])
    if not operands or operands[0].dtype.kind not in Kind.INEXACT:
        return None
    result = None if isinstance(op, ops.Dot) and jaxlib < _MASKS_DOTS else _simplified(op, tensors)
    if result is None and jaxlib < _STOPS_CANCELLING and isinstance(op, ops.Apply):
        result = _cancelled(op.fn, tensors[0], tensors[-1])
    return None if result is None else [result.value]


def as_specified(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Results:
    """A rule for `rewrite`. XLA's algebraic simplifier must be turned off as well."""
    if isinstance(node.op, ops.Scatter):
        return _keep_partial_windows(b, node.op, operands, regions)
    if isinstance(node.op, ops.ReduceWindow) and _padding_counts(node.op, operands, regions[0]):
        return _fill_padding(b, node.op, operands, regions)
    if node.op == ops.Apply(Fn.ADD) and operands[0].dtype.is_float and _equals(operands[1], 0):
        x = Tensor(b, operands[0])  # The zero is +0, since our own passes have dropped a -0.
        return [where(x == 0, 0, x).value]
    return None


# The rules of XLA's algebraic simplifier that change more than the last bits.


def _simplified(op: Op, operands: list[Tensor]) -> Tensor | None:
    orders = (operands[0], operands[-1]), (operands[-1], operands[0])
    for x, y in orders:
        if op == ops.Apply(Fn.ADD) and _equals(y.value, 0):  # So -0 stays.
            return x
        if op == ops.Apply(Fn.MULTIPLY) and _equals(y.value, 1):  # So a gradient's first mask stays one.
            return x
    for x, y in orders:
        if op == ops.Apply(Fn.MULTIPLY) and _is_mask(y.value):  # So a mask removes NaN and infinity.
            return where(_flags(y), x, 0)
        if isinstance(op, ops.Dot) and _pairs_elements(op, x) and _is_mask(y.value) and x.rank == y.rank:
            products = where(_flags(y), x, 0).astype(x.dtype.accumulator)
            batch_first = products.transpose(op.lhs_batch + op.lhs_contract)
            return batch_first.sum(tuple(range(len(op.lhs_batch), x.rank))).astype(x.dtype)
    x, y = operands[0], operands[-1]
    if op == ops.Compare(Direction.GE) and _equals(y.value, 0) and _is_never_negative(x.value):
        return x.wrap(x.b.full(True, DType.BOOL, x.shape))  # Even for NaN.
    return None


def _equals(x: Value, number: int) -> bool:
    scalar = splat(x)
    return scalar is not None and bool(scalar == number)


def _is_mask(x: Value) -> bool:
    """Booleans that were converted, and at most reshaped since."""
    while isinstance(x.op, ops.Reshape | ops.Broadcast) and not _repeats(x):
        (x,) = x.operands
    if not isinstance(x.op, ops.Convert) or (flags := x.operands[0]).dtype is not DType.BOOL:
        return False
    # Before XLA applies the rule, it has widened bf16, folded constants and moved broadcasts outwards.
    is_constant = all(isinstance(unviewed(each).op, ops.Constant) for each in flags.operands or [flags])
    return x.dtype is not DType.BF16 and not is_constant and not _repeats(flags)


def _repeats(x: Value) -> bool:
    return isinstance(x.op, ops.Broadcast) and not same(x.type.size, x.operands[0].type.size)


def _flags(mask: Tensor) -> Tensor:
    return mask.wrap(mask.value.operands[0]) if isinstance(mask.value.op, ops.Convert) else mask != 0


def _pairs_elements(op: ops.Dot, x: Tensor) -> bool:
    same_axes = (op.lhs_batch, op.lhs_contract) == (op.rhs_batch, op.rhs_contract)
    return same_axes and len(op.lhs_batch + op.lhs_contract) == x.rank


def _is_square(x: Value) -> bool:
    return x.op == ops.Apply(Fn.MULTIPLY) and x.operands[0] is x.operands[1] and x.dtype.is_float


def _is_never_negative(x: Value) -> bool:
    return _is_square(x) or (x.op in (ops.Apply(Fn.ABS), ops.Apply(Fn.EXP)) and x.dtype.is_float)


def _cancelled(fn: Fn, x: Tensor, y: Tensor) -> Tensor | None:
    """These remove an overflow on the way to the result."""
    if fn is Fn.SQRT and _is_square(x.value):
        return abs(x.wrap(x.value.operands[0]))
    if not x.value.op == y.value.op == ops.Apply(Fn.EXP):
        return None
    first, second = x.wrap(x.value.operands[0]), y.wrap(y.value.operands[0])
    if fn in (Fn.MULTIPLY, Fn.DIVIDE):
        return t.exp(first + second if fn is Fn.MULTIPLY else first - second)
    return first if fn is Fn.LOG else None


# A scattered window that is partly outside. The specification drops those elements, and XLA all of it.


def _window_sizes(op: ops.Scatter, operands: list[Value]) -> Shape:
    """Along each axis that the indices give a start for."""
    target, update = operands[0], operands[-1]
    pairs = zip(op.axes.operand_window(target.rank), op.axes.window, strict=True)
    sizes = {axis: update.shape[source] for axis, source in pairs}
    return tuple(sizes.get(axis, 1) for axis in op.axes.indexed)


def _starts(op: ops.Scatter, indices: Tensor) -> list[Tensor]:
    """Those of each indexed axis, in a signed type that is wide enough to be moved a little."""
    if indices.dtype is DType.U64:
        indices = t.minimum(indices, 2**62)
    indices = indices.astype(DType.I32 if indices.dtype is DType.I32 else DType.I64)
    if op.axes.vector == indices.rank:
        indices = indices.reshape((*indices.shape, 1))
    return [indices.slice(op.axes.vector, at, at + 1) for at in range(len(op.axes.indexed))]


def _drop_partial_windows(
    b: Builder, op: ops.Scatter, operands: list[Value], regions: list[Graph]
) -> Results:
    windows, count = _window_sizes(op, operands), len(operands) // 2
    if all(surely_le(window, 1) for window in windows):
        return None
    starts = _starts(op, Tensor(b, operands[count]))
    for at, (axis, window) in enumerate(zip(op.axes.indexed, windows, strict=True)):
        if not surely_le(window, 1):
            last = smaller(operands[0].shape[axis] - window, starts[at].dtype.limits[1])
            starts[at] = where((starts[at] >= 0) & (starts[at] <= last), starts[at], -window)
    indices = t.concatenate(starts, op.axes.vector).value
    return b.node(op, [*operands[:count], indices, *operands[count + 1 :]], regions)


def _keep_partial_windows(
    b: Builder, op: ops.Scatter, operands: list[Value], regions: list[Graph]
) -> Results:
    """Scatters into a margin, which is then cut off."""
    windows, count = _window_sizes(op, operands), len(operands) // 2
    if all(surely_le(window, 1) for window in windows):
        return None
    targets, starts = [Tensor(b, x) for x in operands[:count]], _starts(op, Tensor(b, operands[count]))
    margins = [(axis, max(window - 1, 0)) for axis, window in zip(op.axes.indexed, windows, strict=True)]
    for at, (axis, margin) in enumerate(margins):
        starts[at] = t.minimum(starts[at].astype(DType.I64), operands[0].shape[axis]) + margin
        targets = [x.pad(axis, margin, margin) for x in targets]
    moved = [*(x.value for x in targets), t.concatenate(starts, op.axes.vector).value]
    results = [Tensor(b, x) for x in b.node(op, [*moved, *operands[count + 1 :]], regions)]
    for axis, margin in margins:
        results = [x.slice(axis, margin, x.shape[axis] - margin) for x in results]
    return [x.value for x in results]


# The padding and holes of a reduce_window. The specification fills them with the initial values, and XLA
# skips them.


def _padding_counts(op: ops.ReduceWindow, operands: list[Value], body: Graph) -> bool:
    """It does not if the initial values, combined with themselves, stay as they are."""
    sliding = op.sliding
    if all(surely_le(edge, 0) for edge in sliding.low + sliding.high) and set(sliding.input_dilation) <= {1}:
        return False
    if monoid(body) in (Fn.MAXIMUM, Fn.MINIMUM, Fn.AND, Fn.OR):
        return False
    initial = [x for x in map(splat, operands[len(operands) // 2 :]) if x is not None]
    if len(initial) < len(body.results):
        return True
    return not all(map(np.array_equal, evaluate(body, initial * 2), initial))


def _skip_padding(b: Builder, op: ops.ReduceWindow, operands: list[Tensor], body: Graph) -> Results:
    if (fn := monoid(body)) and not (x := operands[0]).dtype.is_complex:
        (total,) = b.node(op, [x.value, b.constant(identity(fn, x.dtype))], [body])
        return [t.apply(fn, operands[1], x.wrap(total)).value]
    # With no known identity, a flag goes with each element and says whether it is one of the input's.
    check_scalar(body)
    count, flag = len(body.results), TensorType(DType.BOOL)
    inputs, initial = operands[:count], operands[count:]

    def combine(inner: Builder, *scalars: Value) -> list[Value]:
        tensors = [Tensor(inner, x) for x in scalars]
        (*xs, has_x), (*ys, has_y) = tensors[: count + 1], tensors[count + 1 :]
        both = inner.inline(body, [x.value for x in (*xs, *ys)])
        chosen = [where(has_y, where(has_x, x.wrap(z), y), x) for x, y, z in zip(xs, ys, both, strict=True)]
        return [x.value for x in (*chosen, has_x | has_y)]

    flagged = [*(x.value for x in inputs), b.full(True, DType.BOOL, inputs[0].shape)]
    flagged += [*(x.value for x in initial), b.full(False, DType.BOOL)]
    *totals, found = b.node(op, flagged, [b.region([*body.result_types, flag] * 2, combine)])
    starts = [x.broadcast(found.shape, ()) for x in initial]
    values = over_tensors(b, body, [*(x.value for x in starts), *totals])
    pairs = zip(body.results, starts, strict=True)
    return [where(Tensor(b, found), Tensor(b, values[result]), start).value for result, start in pairs]


def _fill_padding(b: Builder, op: ops.ReduceWindow, operands: list[Value], regions: list[Graph]) -> Results:
    sliding, count, rank = op.sliding, len(operands) // 2, operands[0].rank
    filled = [padded(b, x, fill, sliding) for x, fill in zip(operands[:count], operands[count:], strict=True)]
    plain = replace(sliding, low=(0,) * rank, high=(0,) * rank, input_dilation=(1,) * rank)
    return b.node(replace(op, sliding=plain), [*filled, *operands[count:]], regions)
