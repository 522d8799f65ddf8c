"""Steps that read or write at computed indices."""

from fuzz.grow.dice import bulk
from fuzz.grow.regions import pairwise, some_monoid

from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import estimate, smaller
from tensorweld.ir.types import other_axes, pick


def _part(dice, size):
    one = smaller(size, 1)
    return dice.pick((size, one, dice.between(one, size), smaller(size, dice.size(size))))


def _starts(s, x):
    dtype = s.index_dtype()
    return [s.indices(dtype, (), size) for size in x.shape]


def dynamic_slice(s, x=None):
    x = x or s.any(rank=1)
    return s.emit(ops.DynamicSlice(tuple(_part(s.dice, size) for size in x.shape)), x, *_starts(s, x))


def update_slice(s, x=None):
    x = x or s.any(rank=1)
    update = s.like(x.dtype, tuple(_part(s.dice, size) for size in x.shape))
    return s.emit(ops.DynamicUpdateSlice(), x, update, *_starts(s, x))


def update_from_itself(s, x=None):
    """x[j:] = f(x[i:]), which may be done in place only if i is j."""
    x = x or s.any(rank=1)
    part = dynamic_slice(s, x)
    starts = part.operands[1:] if s.dice.one_in(2) else _starts(s, x)
    if s.dice.one_in(3):
        part = s.emit(ops.Reverse(s.dice.some(range(x.rank))), part)
    changed = s.emit(ops.Apply(Fn.ADD), part, s.like(x.dtype, part.shape))
    return s.emit(ops.DynamicUpdateSlice(), x, changed, *starts)


def _indexing(s, x):
    """The axes, slice sizes and indices of a gather from `x`, which also suit a scatter into it."""
    dice, filled = s.dice, [axis for axis, size in enumerate(x.shape) if estimate(size)]
    batch = dice.shuffled(axis for axis in filled if dice.one_in(5))
    free = other_axes(x.rank, batch)
    indexed = dice.shuffled(free)[: dice.pick((1, 1, 1, 2, 2, 3, 0))]
    collapsed = tuple(a for a in free if a in filled and dice.one_in(2 if a in indexed else 8))
    sizes = tuple(1 if a in batch + collapsed else _part(dice, size) for a, size in enumerate(x.shape))
    room = s.room // bulk(sizes + pick(x.shape, batch))
    positions = [*pick(x.shape, batch), *dice.shape(room, dice.pick((1, 1, 2, 0)))]
    labels = list(dice.shuffled(range(len(positions))))
    vector = dice.between(0, len(labels))
    if len(indexed) != 1 or vector < len(labels) or dice.one_in(2):
        labels.insert(vector, None)
    shape = tuple(len(indexed) if label is None else positions[label] for label in labels)
    count = len(free) - len(collapsed)
    window = tuple(sorted(dice.shuffled(range(len(positions) + count))[:count]))
    axes = ops.IndexAxes(
        window, collapsed, indexed, vector, batch, tuple(map(labels.index, range(len(batch))))
    )
    return axes, sizes, s.indices(s.index_dtype(), shape, max(pick(x.type.typical.shape, indexed), default=0))


def gather(s):
    x = s.any(rank=1)
    axes, sizes, indices = _indexing(s, x)
    s.emit(ops.Gather(axes, sizes), x, indices)


def scatter(s, x=None):
    x = x or s.any(exact=True, rank=1)
    axes, sizes, indices = _indexing(s, x)
    (slices,) = ops.Gather(axes, sizes).infer([x.type, indices.type], ())
    targets = [x, s.like(s.dice.pick((x.dtype, s.dice.dtype())), x.shape, True)] if s.dice.one_in(5) else [x]
    dtypes = [target.dtype for target in targets]
    updates = [s.like(dtype, slices.shape, exact=True) for dtype in dtypes]
    body = pairwise(dtypes, [_combiner(s.dice, dtype) for dtype in dtypes])
    return s.emit(ops.Scatter(axes), *targets, indices, *updates, regions=[body])


def _combiner(dice, dtype):
    if dtype.is_complex:  # Their products are not exact.
        return dice.pick((None, Fn.ADD))
    return dice.pick((None, some_monoid(dice, dtype), Fn.SUBTRACT if dtype.bits > 1 else Fn.XOR, Fn.ADD))


STEPS = (dynamic_slice, update_slice, update_from_itself, gather, gather, scatter, scatter)
