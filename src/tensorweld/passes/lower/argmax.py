"""An argmax or argmin becomes two plain reductions, which may be vectorised, split and shared out.

reduce(x, iota) { the greater, or the earlier }  ->  m = max(x);  min(where(x == m or x != x, iota, n))
"""

import itertools
from collections.abc import Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.patterns import identity, splat
from tensorweld.passes.lower.reduce import reduce_monoid
from tensorweld.reference.evaluate import evaluate

_LOGIC = ops.Select(), ops.Apply(Fn.AND), ops.Apply(Fn.OR), ops.Apply(Fn.NOT)


def lower_argmax(
    b: Builder, axes: tuple[int, ...], operands: Sequence[Value], body: Graph, value_is_used: bool
) -> Sequence[Value] | None:
    if len(operands) != 4 or len(axes) != 1:
        return None
    x, positions, initial, initial_position = operands
    counts = positions.op == ops.Iota(positions.type, axes[0]) and positions.dtype.is_integer
    if not counts or positions.dtype.limits[1] < x.shape[axes[0]] or splat(initial_position) != 0:
        return None
    if x.dtype.bits < 8 or (x.dtype.is_float and (value_is_used or x.dtype.bits == 8)):
        return None  # Which of two tied zeros the body keeps is not known.
    fn = next((fn for fn in (Fn.MAXIMUM, Fn.MINIMUM) if splat(initial) == identity(fn, x.dtype)), None)
    if fn is None or not _keeps_first_extreme(body, fn):
        return None
    extreme = reduce_monoid(b, fn, x, initial, axes)
    spread = b.broadcast(extreme, x.shape, tuple(axis for axis in range(x.rank) if axis != axes[0]))
    found = b.add(ops.Compare(Direction.EQ), x, spread)
    if x.dtype.is_float:
        found = b.apply(Fn.OR, found, b.add(ops.Compare(Direction.NE), x, x))
    never = b.constant(identity(Fn.MINIMUM, positions.dtype))
    candidates = b.add(ops.Select(), found, positions, b.broadcast(never, x.shape, ()))
    return extreme, reduce_monoid(b, Fn.MINIMUM, candidates, never, axes)


def _keeps_first_extreme(body: Graph, fn: Fn) -> bool:
    """A body that only compares like with like and selects sees only order, so a few cases prove it."""
    values, positions = body.parameters[::2], body.parameters[1::2]
    for node in body.nodes:
        if isinstance(node.op, ops.Compare):
            if node.op.total or not any(set(node.operands) <= set(like) for like in (values, positions)):
                return False
        elif node.op not in _LOGIC:
            return False
    samples = [10, 11, np.nan] if values[0].dtype.is_float else [10, 11]
    for old, new, later in itertools.product(samples, samples, (0, 1)):
        numbers = zip((old, 0, new, later), body.parameters, strict=True)
        kept = evaluate(body, [np.array(number, x.dtype.numpy) for number, x in numbers])
        wins = old == old and (new != new or (new > old if fn is Fn.MAXIMUM else new < old))
        if not np.array_equal([float(k) for k in kept], (new, later) if wins else (old, 0), equal_nan=True):
            return False
    return True
