"""A graph under construction, and ways to find operands in it."""

import math

from fuzz.grow.dice import bulk, random_array, random_indices

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, Kind, TensorType


class Scope:
    """`room` is about the most elements of a tensor. `rough` holds the values that may not be exact.

    The oracle is sound whatever is built. Keeping rough values from jumps only leaves it more to check.
    """

    def __init__(self, dice, room, numbers, steps, depth=0):
        self.dice, self.room, self.numbers, self.steps, self.depth = dice, room, numbers, steps, depth
        self.b = Builder()
        self.pool = []
        self.rough = set()
        self.inputs = []

    def inner(self, operands):
        """The scope of a region that takes these operands."""
        scope = Scope(self.dice, self.room, self.numbers, self.steps, self.depth + 1)
        scope.pool = [scope.b.parameter(x.type) for x in operands]
        scope.rough = {new for new, old in zip(scope.pool, operands, strict=True) if old in self.rough}
        return scope

    def grow(self, count):
        for _ in range(count):
            self.dice.pick(self.steps)(self)

    def emit(self, op, *operands, regions=(), rough=False):
        """Adds a node whose results later steps may use, and returns the first."""
        results = self.b.node(op, operands, regions)
        if rough or not self.rough.isdisjoint(operands):
            self.rough.update(results)
        self.pool += [x for x in results if bulk(x.shape) <= 4 * self.room]
        return results[0]

    def given(self, array):
        if self.depth or self.dice.one_in(6):
            return self.b.constant(array)
        self.inputs.append(array)
        return self.b.parameter(TensorType.of(array))

    def fresh(self, dtype, shape):
        value = self.given(random_array(self.dice.generator(), TensorType(dtype, shape), self.numbers))
        self.pool.append(value)
        return value

    def any(self, kinds=Kind.ANY, exact=False, rank=0):
        """Mostly a recent value, so that chains form; otherwise an old one, so that values are shared."""
        found = [x for x in self._usable(exact) if x.dtype.kind in kinds and x.rank >= rank]
        if found and not self.dice.one_in(12):
            return self.dice.pick(reversed(found if self.dice.one_in(3) else found[-2:]))
        shape = self.dice.shape(self.room, self.dice.between(rank, 3) if rank else None)
        return self.like(self.dice.dtype(kinds), shape, exact)

    def like(self, dtype, shape, exact=False):
        """A value of this type: one that is there, one made from another, or a new one."""
        usable, way = self._usable(exact), self.dice.between(0, 9)
        same = [x for x in usable if x.type == TensorType(dtype, shape)]
        if same and way < 6:
            return self.dice.pick(reversed(same))
        if way == 9:
            number = random_array(self.dice.generator(), TensorType(dtype), self.numbers)
            return self.b.broadcast(self.b.constant(number), shape, ())
        sources = [x for x in usable if x.type.size and (x.dtype is dtype or x not in self.rough)]
        if sources and (way % 2 or (self.depth and way)):
            return self.fitted(self.dice.pick(reversed(sources)), dtype, shape)
        return self.fresh(dtype, shape)

    def fitted(self, x, dtype, shape):
        """Broadcasts, crops or repeats `x` to any type."""
        if not x.type.size:
            return self.fresh(dtype, shape)
        y = self.b.convert(self._resized(x, shape), dtype)
        if x in self.rough:
            self.rough.add(y)
        return y

    def indices(self, dtype, shape, extent):
        computed = [x for x in self._usable(True) if x.dtype.is_integer]
        if computed and (self.depth or self.dice.one_in(3)) and not self.dice.one_in(4):
            return self.fitted(self.dice.pick(computed), dtype, shape)
        return self.given(random_indices(self.dice.generator(), TensorType(dtype, shape), extent))

    def index_dtype(self):
        return self.dice.dtype(Kind.INTEGER) if self.dice.one_in(2) else DType.I32

    def unused(self):
        used = {x for node in self.b.nodes for x in node.operands}
        return [x for x in self.pool if x.node and x not in used]

    def _usable(self, exact):
        return [x for x in self.pool if not (exact and x in self.rough)]

    def _resized(self, x, shape):
        b, size = self.b, math.prod(shape)
        if x.shape == shape:
            return x
        if (axes := _matching_axes(x.shape, shape)) is not None:
            return b.broadcast(x, shape, axes)
        if x.rank == len(shape) and x.type.size != size and 2 * x.type.size >= size:
            zeros, extra = (0,) * x.rank, tuple(new - old for new, old in zip(shape, x.shape, strict=True))
            return b.add(ops.Pad(zeros, extra, zeros), x, b.full(1, x.dtype))
        copies = max(1, -(-size // x.type.size))
        repeated = b.broadcast(x, (copies, *x.shape), tuple(range(1, x.rank + 1))) if copies > 1 else x
        return b.reshape(b.slice_axis(b.reshape(repeated, (repeated.type.size,)), 0, 0, size), shape)


def _matching_axes(small, large):
    axes = []
    for size in small:
        free = [axis for axis, whole in enumerate(large) if size in (1, whole) and axis not in axes]
        if not free:
            return None
        axes.append(free[0])
    return tuple(axes)
