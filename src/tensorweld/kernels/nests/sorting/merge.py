"""A stable merge sort of positions, for a comparator that is not a comparison of keys."""

from collections.abc import Callable
from functools import partial

from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.kernels.formula import call_region
from tensorweld.kernels.frame import Frame, Point
from tensorweld.kernels.loops.expr import INDEX, Expr, constant, minimum, select
from tensorweld.kernels.nests.sorting.keys import Keys
from tensorweld.kernels.nests.sorting.rows import Row
from tensorweld.kernels.sweep import Sweep
from tensorweld.plan.steps import Stage


def emit_sort(frame: Frame, stage: Stage) -> None:
    b, nest, op = frame.b, stage.nest, stage.nest.node.op
    assert isinstance(op, ops.Sort)
    order = Keys.allocate(b, DType.I32, 2 * nest.inner[0].extent)
    for (point,) in Sweep(frame, stage).over(nest.outer, [Point()]):
        row = Row(frame, nest, point, op.axis)
        start = _merge_sort(order, row.length, partial(_goes_before, row))
        with b.loop(0, row.length) as place:
            source = order[start + place].cast(INDEX)
            for index in range(len(nest.results)):
                row.write(place, row.read(source, operand=index), index)


def _goes_before(row: Row, first: Expr, second: Expr) -> Expr:
    operands = range(len(row.nest.inputs))
    elements = [row.read(at.cast(INDEX), operand=index) for index in operands for at in (first, second)]
    return call_region(row.nest.node.regions[0], elements, row.frame.target)[0]


def _merge_sort(order: Keys, length: int, before: Callable[[Expr, Expr], Expr]) -> int:
    """Merges runs back and forth between the halves of `order`, and returns where the result starts."""
    b = order.b
    with b.loop(0, length) as place:
        order[place] = place.cast(order.dtype)
    rounds = (length - 1).bit_length()
    with b.loop(0, rounds) as doubling:
        run, source = constant(1) << doubling, (doubling & 1) * length
        with b.loop(0, (constant(length - 1) >> doubling + 1) + 1) as pair:
            start = pair * 2 * run
            middle, end = minimum(start + run, length), minimum(start + 2 * run, length)
            lefts, rights = b.variable(start), b.variable(middle)
            with b.loop(start, end) as place:
                left, right = b.get(lefts), b.get(rights)
                x, y = order[source + minimum(left, middle - 1)], order[source + minimum(right, end - 1)]
                take_right = (right < end) & ((left >= middle) | before(y, x))
                order[length - source + place] = select(take_right, y, x)
                b.set(lefts, left + (~take_right).cast(INDEX))
                b.set(rights, right + take_right.cast(INDEX))
    return rounds % 2 * length
