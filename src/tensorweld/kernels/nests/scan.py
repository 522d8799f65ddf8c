"""Running sums, products and extremes."""

from tensorweld.ir import ops
from tensorweld.ir.patterns import identity
from tensorweld.ir.types import DType
from tensorweld.kernels.elements import scalar
from tensorweld.kernels.formula import Formula, combine
from tensorweld.kernels.frame import Frame, Point
from tensorweld.kernels.loops.expr import Expr, shuffle
from tensorweld.kernels.sweep import Sweep
from tensorweld.plan.steps import Stage
from tensorweld.target.cpu import Target

_SIDE_BY_SIDE = 8  # Vectors, when the lanes run along another axis.
_LONG_SUM = 1024  # From this many terms, an f32 running sum is carried in f64.


def emit_scan(frame: Frame, stage: Stage) -> None:
    b, nest, sweep, target = frame.b, stage.nest, Sweep(frame, stage), frame.target
    (result,), op = nest.results, nest.node.op
    assert isinstance(op, ops.Cumulative)
    widen = op.fn is ops.Fn.ADD and result.dtype is DType.F32 and nest.inner[0].extent >= _LONG_SUM
    carried = DType.F64 if widen else result.dtype
    for starts in sweep.over(nest.outer, [Point()], frame.copies(_SIDE_BY_SIDE)):
        carries = [b.variable(scalar(identity(op.fn, carried)).splat(start.lanes)) for start in starts]
        for points in sweep.over(nest.inner, starts):
            for point, carry in zip(points, carries, strict=True):
                formula, before = Formula(frame, point), b.get(carry)
                last = run = formula.value(nest.inputs[0]).splat(point.lanes)
                if point.lanes > carry.lanes:
                    run = _scan_lanes(op.fn, run, result.dtype, target)
                    last = shuffle(run, [point.lane.high])
                total = combine(op.fn, before.cast(run.dtype), run, result.dtype, target)
                frame.store(result, formula.indices(nest.writes), total, point)
                b.set(carry, combine(op.fn, before, last.cast(before.dtype), carried, target))


def _scan_lanes(fn: ops.Fn, run: Expr, dtype: DType, target: Target) -> Expr:
    """Scans one vector by doubling."""
    for shift in (1 << k for k in range(run.lanes.bit_length() - 1)):
        earlier = [k - shift if k >= shift else run.lanes for k in range(run.lanes)]
        run = combine(fn, shuffle(run, earlier, scalar(identity(fn, dtype))), run, dtype, target)
    return run
