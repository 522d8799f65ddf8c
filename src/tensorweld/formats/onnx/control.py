"""If, Loop and Scan. Each becomes a native branch or loop if its shapes allow, and is unrolled if not."""

from collections.abc import Callable, Mapping, Sequence
from typing import Final, NamedTuple, TypeAlias

from tensorweld.errors import LimitError, ShapeError, UnsupportedError
from tensorweld.formats.onnx import context
from tensorweld.formats.onnx.context import ImportContext, Item, NotKnownError, Region
from tensorweld.formats.onnx.model import Body
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder, OpenRegion
from tensorweld.ir.graph import Value, mentioned
from tensorweld.ir.sizes import Role, UndecidedError
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.arrays import move_axis
from tensorweld.library.tensor import Tensor, stack

MAX_UNROLLED: Final = 1024

# Adds a body to a region, given its inputs, and returns its outputs.
Run: TypeAlias = Callable[[Body, Region, Sequence[Item | None]], list[Item]]


class UnrollingError(LimitError):
    """A loop takes too many steps to be unrolled."""


class _Step(NamedTuple):
    goes_on: Tensor | None
    carries: Sequence[Item]
    rows: Sequence[Tensor]  # One of each scan output.


class _Loop(NamedTuple):
    """`step` is given the region to add to, the step's number and the carries."""

    trips: Tensor | None
    starts: Tensor | None
    carries: Sequence[Item]
    step: Callable[[Region, Tensor, Sequence[Item]], _Step]


def _tensors(items: Sequence[Item]) -> list[Tensor]:
    tensors = [x for x in items if isinstance(x, Tensor)]
    if len(tensors) < len(items):
        raise NotKnownError("a sequence or an optional depends on values that only the running program has")
    return tensors


def _types(tensors: Sequence[Tensor]) -> list[TensorType]:
    return [x.value.type for x in tensors]


def _if(ctx: ImportContext, region: Region, run: Run) -> Sequence[Item]:
    condition = ctx.scalar(0)
    bodies = [ctx.attributes["else_branch"], ctx.attributes["then_branch"]]
    if any(len(body.outputs) != len(ctx.outputs) for body in bodies):
        raise ShapeError(f"each branch must have {len(ctx.outputs)} outputs, as the node does")
    if known := region.formulas(condition):
        return run(bodies[known[0]], region, [])
    try:
        return _case(region, condition, bodies, run)
    except (ShapeError, NotKnownError, UndecidedError) as error:
        try:
            holds = region.decided(condition, "the condition")
        except NotKnownError:
            raise NotKnownError(error.problem, where=error.where, fix=error.fix) from None
    return run(bodies[holds], region, [])


def _case(region: Region, condition: Tensor, bodies: Sequence[Body], run: Run) -> list[Tensor]:
    branches = [region.nested() for _ in bodies]
    results = [_tensors(run(body, branch, [])) for body, branch in zip(bodies, branches, strict=True)]
    if _types(results[0]) != _types(results[1]):
        raise NotKnownError(
            f"one branch gives {_types(results[1])} and the other {_types(results[0])}, "
            "but the condition is not known until the program runs"
        )
    captures = list({**branches[0].captured, **branches[1].captured})
    blocks = [
        branch.block([], captures, [x.value for x in own])
        for branch, own in zip(branches, results, strict=True)
    ]
    index = condition.astype(DType.I32).value
    return [condition.wrap(x) for x in region.b.control(ops.Case(), [index, *captures], blocks)]


def _loop(ctx: ImportContext, region: Region, run: Run) -> Sequence[Item]:
    """As in ONNX Runtime, the body's condition counts even where the node is given none."""
    count, starts = (None if ctx.optional(index) is None else ctx.scalar(index) for index in (0, 1))
    body, carries = ctx.attributes["body"], [x for x in ctx.items[2:] if x is not None]

    def step(inner: Region, number: Tensor, current: Sequence[Item]) -> _Step:
        scalars = number, Tensor(inner.b, inner.b.full(True, DType.BOOL))
        given = [
            x.reshape((1,) * body.declared[name].rank)
            for x, name in zip(scalars, body.inputs[:2], strict=True)
        ]
        goes_on, *results = run(body, inner, [*given, *current])
        if not isinstance(goes_on, Tensor) or goes_on.dtype is not DType.BOOL or len(results) < len(current):
            raise ShapeError("the body must give a condition, and then all that the loop carries")
        if count is None and starts is None and inner is not region and inner.if_known(goes_on):
            raise UnsupportedError("the loop has no trip count and no condition, so it never ends")
        return _Step(goes_on.reshape(()), results[: len(current)], _tensors(results[len(current) :]))

    loop = _Loop(count, ctx.full(True, DType.BOOL) if starts is None else starts, carries, step)
    try:
        results = _iterate(region, loop)
    except (NotKnownError, LimitError):
        if count is None or starts is not None:
            raise
        results = _iterate(region, _to_the_end(loop, count))
    if len(results) == len(carries) and any(ctx.outputs[len(carries) :]):
        raise UnsupportedError("the loop takes no step, so the shapes of its scan outputs are not known")
    return results


def _to_the_end(loop: _Loop, count: Tensor) -> _Loop:
    """For a loop whose shapes depend on the number of steps. It takes them all, or the call fails."""

    def step(inner: Region, number: Tensor, current: Sequence[Item]) -> _Step:
        taken = loop.step(inner, number, current)
        assert taken.goes_on is not None
        problem = "the loop's condition ended it before its trip count, on which its shapes depend"
        is_last = number + 1 == inner.capture(count)
        inner.require(taken.goes_on | is_last, ops.Failure(ops.Fault.VALUE, problem, inner.b.where))
        return taken._replace(goes_on=None)

    return loop._replace(starts=None, step=step)


def _scan(ctx: ImportContext, region: Region, run: Run) -> Sequence[Item]:
    if ctx.opset < 9:
        raise UnsupportedError("Scan is supported from opset 9", fix="export the model with a later opset")
    scanned = ctx.integer("num_scan_inputs")
    if not 0 < scanned <= len(ctx.items):
        raise ShapeError(f"num_scan_inputs is {scanned}, but there are {len(ctx.items)} inputs")
    states, inputs = ctx.inputs[:-scanned], []
    for x, axis, backwards in _scanning(ctx, "input", ctx.inputs[-scanned:]):
        x = move_axis(x, axis, 0)
        inputs.append(x.reverse(0) if backwards else x)
    if any(x.shape[0] != inputs[0].shape[0] for x in inputs):
        raise ShapeError(f"the scanned inputs differ in length: {[x.shape[0] for x in inputs]}")

    def step(inner: Region, number: Tensor, current: Sequence[Item]) -> _Step:
        rows = [_row(inner.capture(x), number) for x in inputs]
        results = run(ctx.attributes["body"], inner, [*current, *rows])
        if _types(_tensors(results[: len(states)])) != _types(states):
            raise ShapeError("the body must keep the types and shapes of the states")
        return _Step(None, results[: len(current)], _tensors(results[len(current) :]))

    results = _tensors(_iterate(region, _Loop(ctx.full(inputs[0].shape[0], DType.I64), None, states, step)))
    outputs = _scanning(ctx, "output", results[len(states) :])
    return results[: len(states)] + [
        move_axis(x.reverse(0) if back else x, 0, axis) for x, axis, back in outputs
    ]


def _scanning(ctx: ImportContext, side: str, tensors: Sequence[Tensor]) -> list[tuple[Tensor, int, int]]:
    """Each tensor with its axis and direction."""
    axes, directions = (ctx.integers(f"scan_{side}_{x}", [0] * len(tensors)) for x in ("axes", "directions"))
    if not set(directions) <= {0, 1}:
        raise ShapeError(f"each of scan_{side}_directions must be 0 or 1")
    return [
        (x, context.normal_axis(axis, x.rank), back)
        for x, axis, back in zip(tensors, axes, directions, strict=True)
    ]


def _corner(number: Tensor, rank: int) -> list[Value]:
    return [number.value, *[number.like(0).value] * (rank - 1)]


def _row(x: Tensor, number: Tensor) -> Tensor:
    if not x.shape[0]:  # The body is then needed only for the types of its results.
        return x.wrap(x.b.full(0, x.dtype, x.shape[1:]))
    row = x.b.add(ops.DynamicSlice((1, *x.shape[1:])), x.value, *_corner(number, x.rank))
    return x.wrap(row).reshape(x.shape[1:])


def _with_row(x: Tensor, number: Tensor, row: Tensor) -> Tensor:
    if not x.shape[0]:
        return x
    update = row.reshape((1, *row.shape)).value
    return x.wrap(x.b.add(ops.DynamicUpdateSlice(), x.value, update, *_corner(number, x.rank)))


def _iterate(region: Region, loop: _Loop) -> Sequence[Item]:
    """The last carries, then the scan outputs."""
    try:
        return _rolled(region, loop)
    except (NotKnownError, UndecidedError) as error:
        cause = error.problem
    return _unrolled(region, loop, f"the loop must be unrolled ({cause})")


def _rolled(region: Region, loop: _Loop) -> list[Tensor]:
    b, inner, initial = region.b, region.nested(), _tensors(loop.carries)
    number, *carries = map(inner.parameter, [TensorType(DType.I64), *_types(initial)])
    step = loop.step(inner, number, carries)
    if [x.dtype for x in _tensors(step.carries)] != [x.dtype for x in initial]:
        raise ShapeError("the body must keep the element types of what the loop carries")
    if _types(_tensors(step.carries)) != _types(initial):
        raise NotKnownError("the shape of a carried value changes")
    # What is carried: its first value, the body's parameter for it, and its next value.
    slots = [(b.full(0, DType.I64), number.value, (number + 1).value)]
    slots += [
        (x.value, y.value, z.value) for x, y, z in zip(initial, carries, _tensors(step.carries), strict=True)
    ]
    if any(x.role is Role.LOCAL for row in step.rows for x in mentioned(row.shape)):
        raise NotKnownError("the shape of a scan output changes")
    length = _trip_count(region, inner, loop, step) if step.rows else 0
    for row in step.rows:
        rows = inner.parameter(TensorType(row.dtype, (length, *row.shape)))
        slots.append((b.full(0, row.dtype, rows.shape), rows.value, _with_row(rows, number, row).value))
    outputs = len(slots)
    if loop.starts is not None and step.goes_on is not None:
        going = Value(TensorType(DType.BOOL))
        after = going if inner.if_known(step.goes_on) else step.goes_on.value  # Passes then drop the carry.
        slots.append((loop.starts.value, going, after))
    firsts, parameters, nexts = zip(*slots, strict=True)
    captures = [*inner.captured, *([] if loop.trips is None else [b.add(ops.Reshape(()), loop.trips.value)])]
    operands = [*firsts, *captures]
    condition = _condition(b, operands, range(outputs, len(slots)), loop.trips is not None)
    results = b.control(
        ops.While(len(slots)), operands, [condition, inner.block(parameters, captures, nexts)]
    )
    return [Tensor(b, x) for x in results[1:outputs]]


def _condition(
    outer: Builder, operands: Sequence[Value], flags: Sequence[int], is_counted: bool
) -> OpenRegion:
    """The step's number is the first operand and the count the last. `flags` has any condition."""
    b = outer.nested()
    given = [Tensor(b, b.parameter(x.type)) for x in operands]
    tests = [given[at] for at in flags]
    holds = given[0] < given[-1] if is_counted else tests.pop()
    for test in tests:
        holds &= test
    return b.block([holds.value])


def _trip_count(region: Region, inner: Region, loop: _Loop, step: _Step) -> int:
    given = (region.if_known(x) for x in (loop.trips, loop.starts) if x is not None)
    if any(x is not None and x <= 0 for x in given):
        return 0
    if loop.trips is None or not (step.goes_on is None or inner.known(step.goes_on, "the condition")):
        raise NotKnownError("the loop's condition decides the length of its scan outputs")
    if loop.starts is not None and not region.decided(loop.starts, "the condition"):
        return 0
    return max(region.sizes(loop.trips, "the trip count")[0], 0)


def _unrolled(region: Region, loop: _Loop, why: str) -> Sequence[Item]:
    count = None if loop.trips is None else int(region.known(loop.trips, f"{why}; its trip count"))
    step, rows = _Step(loop.starts, loop.carries, []), list[Sequence[Tensor]]()
    while count is None or len(rows) < count:
        if step.goes_on is not None and not region.known(step.goes_on, f"{why}; its condition"):
            break
        if len(rows) == MAX_UNROLLED:
            raise UnrollingError(f"{why}, but it takes more than {MAX_UNROLLED:,} steps")
        step = loop.step(region, Tensor(region.b, region.b.full(len(rows), DType.I64)), step.carries)
        rows.append(step.rows)
    return [*step.carries, *(stack(column, 0) for column in zip(*rows, strict=True))]


def _sequence_map(ctx: ImportContext, region: Region, run: Run) -> Sequence[Item]:
    lengths = {len(x.tensors) for x in ctx.items if isinstance(x, context.TensorList)}
    if len(lengths) != 1:
        raise ShapeError("the sequences must have one length")
    rows = [
        _tensors(
            run(
                ctx.attributes["body"],
                region,
                [x.tensors[at] if isinstance(x, context.TensorList) else x for x in ctx.items],
            )
        )
        for at in range(lengths.pop())
    ]
    return [context.TensorList(tuple(row[at] for row in rows)) for at in range(len(ctx.outputs))]


CONTROL: Final[Mapping[str, Callable[[ImportContext, Region, Run], Sequence[Item]]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
