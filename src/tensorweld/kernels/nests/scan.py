"""Running sums, products and extremes."""

from tensorweld.ir import ops
from tensorweld.ir.patterns import identity
from tensorweld.ir.types import DType
from tensorweld.kernels.elements import scalar
from tensorweld.kernels.formula import Formula, combine
from tensorweld.kernels.frame import Frame, Point
from tensorweld.kernels.loops.expr import shuffle
from tensorweld.kernels.sweep import Sweep
from tensorweld.plan.steps import Stage

_LONG_SUM = 1024  # From this many terms, an f32 running sum is carried in f64.


def emit_scan(frame: Frame, stage: Stage) -> None:
    b, nest, sweep, target = frame.b, stage.nest, Sweep(frame, stage), frame.target
    (result,), op = nest.results, nest.node.op
    assert isinstance(op, ops.Cumulative)
    widen = op.fn is ops.Fn.ADD and result.dtype is DType.F32 and nest.inner[0].extent >= _LONG_SUM
    carried = DType.F64 if widen else result.dtype
    neutral = scalar(identity(op.fn, result.dtype))
    for (start,) in sweep.over(nest.outer, [Point()]):
        carry = b.variable(scalar(identity(op.fn, carried)).splat(start.lanes))
        for (point,) in sweep.over(nest.inner, [start]):
            formula, before = Formula(frame, point), b.get(carry)
            last = run = formula.value(nest.inputs[0]).splat(point.lanes)
            if point.lanes > start.lanes:  # Lanes run along the axis: scan them by doubling.
                for shift in (1 << k for k in range(point.lanes.bit_length() - 1)):
                    earlier = [k - shift if k >= shift else point.lanes for k in range(point.lanes)]
                    run = combine(op.fn, shuffle(run, earlier, neutral), run, result.dtype, target)
                last = shuffle(run, [point.lane.high])
            total = combine(op.fn, before.cast(run.dtype), run, result.dtype, target)
            frame.store(result, formula.indices(nest.writes), total, point)
            b.set(carry, combine(op.fn, before, last.cast(before.dtype), carried, target))
