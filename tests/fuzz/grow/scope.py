"""A graph under construction, and ways to find operands in it."""

import math

import numpy as np
from fuzz.grow.dice import bulk, random_array, random_indices

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import mentioned
from tensorweld.ir.sizes import ceiling, estimate, is_symbolic, larger, least, same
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

    def given(self, array, shape=()):
        """If the shape is symbolic, the array is an example, which is cropped or repeated to each size."""
        type = TensorType.of(array)
        if is_symbolic(shape):
            if self.depth or any(symbol.is_computed for symbol in mentioned(shape)):
                return self._resized(self.b.constant(np.resize(array, self.dice.pick((7, 16, 61)))), shape)
            type = TensorType(type.dtype, shape)
        elif self.depth or self.dice.one_in(6):
            return self.b.constant(array)
        self.inputs.append(array)
        return self.b.parameter(type)

    def fresh(self, dtype, shape):
        array = random_array(self.dice.generator(), TensorType(dtype, shape).typical, self.numbers)
        self.pool.append(self.given(array, shape))
        return self.pool[-1]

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
        alike = of_type(usable, dtype, shape)
        if alike and way < 6:
            return self.dice.pick(reversed(alike))
        if way == 9:
            number = random_array(self.dice.generator(), TensorType(dtype), self.numbers)
            return self.b.broadcast(self.b.constant(number), shape, ())
        sources = [x for x in usable if x.type.typical.size and (x.dtype is dtype or x not in self.rough)]
        if sources and (way % 2 or (self.depth and way)):
            return self.fitted(self.dice.pick(reversed(sources)), dtype, shape)
        return self.fresh(dtype, shape)

    def fitted(self, x, dtype, shape):
        """Broadcasts, crops or repeats `x` to any type."""
        if not x.type.typical.size:
            return self.fresh(dtype, shape)
        y = self.b.convert(self._resized(x, shape), dtype)
        if x in self.rough:
            self.rough.add(y)
        return y

    def indices(self, dtype, shape, extent):
        computed = [x for x in self._usable(True) if x.dtype.is_integer]
        if computed and (self.depth or self.dice.one_in(3)) and not self.dice.one_in(4):
            return self.fitted(self.dice.pick(computed), dtype, shape)
        array = random_indices(self.dice.generator(), TensorType(dtype, shape).typical, extent)
        return self.given(array, shape)

    def index_dtype(self):
        return self.dice.dtype(Kind.INTEGER) if self.dice.one_in(2) else DType.I32

    def unused(self):
        used = {x for node in self.b.nodes for x in node.operands}
        return [x for x in self.pool if x.node and x not in used]

    def _usable(self, exact):
        return [x for x in self.pool if not (exact and x in self.rough)]

    def _resized(self, x, shape):
        b, size = self.b, math.prod(shape)
        if same(x.shape, shape):
            return x
        if (axes := _matching_axes(x.shape, shape)) is not None:
            return b.broadcast(x, shape, axes)
        if not x.type.is_static:
            return self._cropped_or_padded(x, shape)
        if x.rank == len(shape) and not same(x.type.size, size) and 2 * x.type.size >= estimate(size):
            zeros, extra = (0,) * x.rank, tuple(new - old for new, old in zip(shape, x.shape, strict=True))
            return b.add(ops.Pad(zeros, extra, zeros), x, b.full(1, x.dtype))
        copies = ceiling(size, x.type.size) if is_symbolic(shape) else max(1, ceiling(size, x.type.size))
        repeated = x if same(copies, 1) else b.broadcast(x, (copies, *x.shape), tuple(range(1, x.rank + 1)))
        return b.reshape(b.slice_axis(b.reshape(repeated, (repeated.type.size,)), 0, 0, size), shape)

    def _cropped_or_padded(self, x, shape):
        """`x` may be empty in some calls, so it cannot be repeated."""
        b, fill = self.b, self.b.full(1, x.dtype)
        if x.rank != len(shape):
            flat = b.reshape(x, (x.type.size,))
            return b.reshape(self._cropped_or_padded(flat, (math.prod(shape),)), shape)
        zeros, extra = (0,) * x.rank, tuple(new - old for new, old in zip(shape, x.shape, strict=True))
        if all(least(each) >= 0 for each in extra) or self.dice.one_in(3):
            return b.add(ops.Pad(zeros, extra, zeros), x, fill)
        padded = b.add(ops.Pad(zeros, tuple(larger(each, 0) for each in extra), zeros), x, fill)
        return b.add(ops.Slice(zeros, shape, (1,) * x.rank), padded)


def of_type(values, dtype, shape):
    return [x for x in values if x.dtype is dtype and same(x.shape, shape)]


def _matching_axes(small, large):
    axes = []
    for size in small:
        fitting = (axis for axis, whole in enumerate(large) if same(size, 1) or same(size, whole))
        free = [axis for axis in fitting if axis not in axes]
        if not free:
            return None
        axes.append(free[0])
    return tuple(axes)
