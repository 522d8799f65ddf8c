"""Lowers a stencil: an update of most of an array, which reads that array at other places.

It cannot simply be made in place, and would otherwise start with a copy of the whole array.
"""

from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Aliases, Graph, Node, Value
from tensorweld.ir.patterns import is_static, splat
from tensorweld.ir.sizes import surely_le
from tensorweld.ir.types import DType, Shape
from tensorweld.library.loops import counter, read_span
from tensorweld.library.tensor import Tensor, maximum, minimum

_LEAST_SIZE = 1024  # Elements. A smaller array is quickly copied.
_MOST_OPS = 200  # Of the update's formula.
_BAND_BYTES = 256 << 10
_LEAST_BANDS, _MOST_BANDS = 8, 256

_Part = tuple[Value, int]  # A band of a value, and how many rows it lies below that of the update.


def donated_arrays(graph: Graph, aliases: Aliases) -> set[Value]:
    """The values that are in an argument's memory, where a result is wanted too."""
    found = {graph.parameters[parameter] for _, parameter in aliases}
    for node in graph.nodes:
        if isinstance(node.op, ops.DynamicUpdateSlice) and node.operands[0] in found:
            found.add(node.results[0])
    return found


def lower_stencil(b: Builder, node: Node, operands: Sequence[Value], is_donated: bool) -> Value | None:
    (x, update), known = operands[:2], list(map(splat, operands[2:]))
    starts = tuple(int(start) for start in known if start is not None and start >= 0)
    if len(starts) < x.rank or not _LEAST_SIZE <= x.type.typical.size <= 2 * update.type.typical.size:
        return None
    ends = tuple(start + size for start, size in zip(starts, update.shape, strict=True))
    if not all(map(surely_le, ends, x.shape)) or not _reads_elsewhere(x, update, starts):
        return None
    banded = _in_bands(b, x, update, starts) if is_donated and is_static(node) else None
    return banded or _with_border(b, x, update, starts, ends)


def _reads_elsewhere(x: Value, update: Value, starts: Shape) -> bool:
    """Whether the update's formula reads much of `x`, other than the very part that it replaces."""
    pending, seen = [update], {update}
    while pending and len(seen) < _MOST_OPS:
        op = (value := pending.pop()).op
        if not isinstance(op, ops.Elementwise | ops.View | ops.Pad | ops.Concatenate) or not _is_large(
            value, x
        ):
            continue
        if x in value.operands and not (isinstance(op, ops.Slice) and op.starts == starts):
            return True
        pending += [operand for operand in value.operands if operand not in seen and operand is not x]
        seen.update(value.operands)
    return False


def _is_large(value: Value, x: Value) -> bool:
    return 2 * value.type.typical.size >= x.type.typical.size


def _inlined(b: Builder, part: Value) -> Value:
    """Or the planner would copy this small part of the array, to save it from an update."""
    return b.add(ops.Pin(ops.Placement.INLINE), part)


def _with_border(b: Builder, x: Value, update: Value, starts: Shape, ends: Shape) -> Value:
    """Makes a new array. A loop then alternates between two, and copies neither.

    x.at[1:-1].set(x[:-2] + x[2:])  ->  concatenate(x[:1], x[:-2] + x[2:], x[-1:])
    """
    for axis in reversed(range(x.rank)):
        beside = x
        for outer in range(axis):
            beside = b.slice_axis(beside, outer, starts[outer], ends[outer])
        low, high = (
            _inlined(b, b.slice_axis(beside, axis, *span))
            for span in ((0, starts[axis]), (ends[axis], x.shape[axis]))
        )
        update = b.add(ops.Concatenate(axis), low, update, high)
    return b.add(ops.Pin(ops.Placement.STORE), update)


def _in_bands(b: Builder, x: Value, update: Value, starts: Shape) -> Value | None:
    """Works in place, on a band of rows at a time. Each is written once the next has read its old rows."""
    rows, parts = update.shape[0], _parts(x, update)
    least = -(-rows // min(max(update.type.nbytes // _BAND_BYTES, 1), _MOST_BANDS))
    if parts is None or rows < _LEAST_BANDS * least or max(x.shape) > DType.I32.limits[1]:
        return None
    reach = max([0, *(starts[0] - shift for value, shift in parts if value is x)])
    # The last band is moved back to fit, and must still read no row that has been written.
    height = next((n for n in range(least, 2 * least + 1) if reach + -rows % n <= n), None)
    if height is None:
        return None
    outside = (y for (value, _), read in parts.items() if value is not x for y in _whole(value, read))
    leaves = list(dict.fromkeys(outside))

    def write(array: Tensor, band: Value, row: Tensor) -> Value:
        at = (row + starts[0]).value, *(counter(row, start).value for start in starts[1:])
        return array.b.add(ops.DynamicUpdateSlice(), array.value, band, *at)

    def step(
        inner: Builder, array: Value, waiting: Value, number: Value, _: Value, *fixed: Value
    ) -> list[Value]:
        row, given = Tensor(inner, number) * height, dict(zip((x, *leaves), (array, *fixed), strict=True))
        band = _band(parts, given, minimum(row, rows - height), height)
        return [write(Tensor(inner, array), waiting, maximum(row - height, 0)), band]

    count, ends = (
        -(-rows // height),
        (starts[0] + height, *map(sum, zip(starts[1:], update.shape[1:], strict=True))),
    )
    old = b.add(ops.Slice(starts, ends, (1,) * x.rank), x)  # The first step writes these back.
    operands = [x, old, b.full(0, DType.I32), b.full(count, DType.I32), *leaves]
    array, last = b.node(ops.For(2, count), operands, [b.region([y.type for y in operands], step)])
    return write(Tensor(b, array), last, counter(Tensor(b, x), rows - height))


def _parts(x: Value, update: Value) -> dict[_Part, list[_Part]] | None:
    """What one band of the update needs, each after the parts that it is made from.

    None if a large value would have to be computed whole, or much of the formula several times.
    """
    parts: dict[_Part, list[_Part]] = {}
    pending = [(update, 0)]
    while pending and len(parts) + len(pending) < _MOST_OPS:
        value, shift = part = pending[-1]
        read = [] if value is x else _rows_read(value, shift)
        if value is not x and any(y is x or (y.operands and _is_large(y, x)) for y in _whole(value, read)):
            return None
        if missing := [other for other in read if other not in parts]:
            pending.append(missing[0])
        else:
            parts[part] = read
            pending.pop()
    formula = [value for value, _ in parts if isinstance(value.op, ops.Elementwise)]
    return None if pending or len(formula) > 2 * len(set(formula)) else parts


def _rows_read(value: Value, shift: int) -> list[_Part]:
    match value.op:
        case ops.Elementwise():
            return [(operand, shift) for operand in value.operands]
        case ops.Slice(starts, _, strides) if strides[0] == 1:
            return [(value.operands[0], shift + starts[0])]
        case ops.Broadcast(_, axes) if axes[:1] == (0,) and value.operands[0].shape[0] == value.shape[0]:
            return [(value.operands[0], shift)]
    return []


def _whole(value: Value, read: Sequence[_Part]) -> Sequence[Value]:
    """What a part takes from outside the loop."""
    return () if read else value.operands if _repeats_a_row(value) else (value,)


def _repeats_a_row(value: Value) -> bool:
    op = value.op
    return isinstance(op, ops.Broadcast) and (
        0 not in op.axes or value.operands[0].shape[op.axes.index(0)] == 1
    )


def _band(parts: dict[_Part, list[_Part]], given: dict[Value, Value], row: Tensor, height: int) -> Value:
    b, made = row.b, dict[_Part, Value]()
    for (value, shift), read in parts.items():
        op, operands = value.op, [made[part] for part in read]
        if not read and (value in given or not _repeats_a_row(value)):
            band = _inlined(b, read_span(Tensor(b, given[value]), 0, row + shift, height).value)
        elif isinstance(op, ops.Broadcast):
            band = b.broadcast(
                operands[0] if read else given[value.operands[0]], (height, *value.shape[1:]), op.axes
            )
        elif isinstance(op, ops.Slice):
            band = b.add(ops.Slice((0, *op.starts[1:]), (height, *op.limits[1:]), op.strides), *operands)
        else:
            assert op is not None
            band = b.add(op, *operands)
        made[value, shift] = band
    return band
