"""Runs several independent steps of a loop at once, as array ops with one more axis. This is JAX's `vmap`.

    %a = dynamic_slice %x, %i [1]                  %a = dynamic_slice %x, %first [count]
    %b = multiply %a, %a                 ->        %b = multiply %a, %a
    %y = update %y, %b, %i                         %y = update %y, %b, %first

A value that differs between the steps is *batched*, and has them as its first axis. An array in which each
step has elements of its own is not batched: there is one, and every step's update is made in it at once.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorweld.analysis.affine import Affine, Scope
from tensorweld.analysis.dependence import SerialError, access_of
from tensorweld.analysis.trip_counts import is_sure_to_end
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder, expand
from tensorweld.ir.graph import Graph, Node, Op, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import same
from tensorweld.ir.types import Axes, DType, TensorType, other_axes, pick
from tensorweld.passes.raising.branches import select


@dataclass(slots=True)
class Batch:
    """Some consecutive steps of a loop, and what running them at once has been found to take."""

    count: int
    counter: Affine
    shared: Collection[Value]  # The versions of the arrays in which each step has elements of its own.
    inner: list[Affine] = field(default_factory=list)  # The counters of the loops inside.
    gathers: int = 0  # Reads at places that the data decides.
    strides: int = 0  # Other accesses in which neighbouring steps do not touch neighbouring elements.
    inner_strides: int = 0  # Those of them that are in inner loops.
    may_not_end: bool = False  # Whether there has been a While with no limit to its steps.

    def stride(self, index: Affine) -> int | None:
        return index.stride(self.counter, self.inner)


class Steps:
    """Writes one region for a batch of steps. `values` starts with those of its parameters."""

    def __init__(
        self, b: Builder, batch: Batch, scope: Scope, values: dict[Value, Value], batched: set[Value]
    ) -> None:
        self._b = b
        self._batch = batch
        self._scope = scope
        self.values = values
        self.batched = batched
        self._read_later: set[Value] = set()
        self._token: Value | None = None  # The latest, which for each step is 0 until it has failed.
        self.firsts: dict[Value, Value] = {}  # What some batched values are at the first step.

    def run(self, region: Graph) -> None:
        self._read_later = {*region.results, *(x for node in region.nodes for x in node.operands)}
        for node in region.nodes:
            if self._batch.may_not_end and (isinstance(node.op, ops.Assert) or _has(node, ops.Assert)):
                raise SerialError("a step that fails might first wait for ever for a later one")
            self._b.where, operands = node.where, [self.values[x] for x in node.operands]
            if self.batched.isdisjoint(node.operands):
                results = _plain(self._b, node, operands)
            else:
                results = self._batched(node, operands)
                self.batched.update(x for x in node.results if x not in self._batch.shared)
            self.values.update(zip(node.results, results, strict=True))
            self._token = _token_of(node) or self._token

    def each(self, x: Value) -> Value:
        """With the steps as its first axis, even if it is the same for them all."""
        if x in self.batched:
            return self.values[x]
        return self._b.broadcast(self.values[x], (self._batch.count, *x.shape), _shifted(range(x.rank)))

    def _batched(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        b, op = self._b, node.op
        match op:
            case ops.DynamicSlice():
                return [self._read(node, op)]
            case ops.DynamicUpdateSlice():
                return [self._write(node)]
            case ops.Dot():
                return [self._product(node, op)]
            case ops.Assert(number):
                token, holds = map(self.each, node.operands)
                none, failure = (b.full(x, token.dtype, token.shape) for x in (0, number))
                return [select(b, _is_unset(b, token), select(b, holds, none, failure), token)]
            case ops.Loop():
                before = self._batch.strides
                results = self._for(node, op) if isinstance(op, ops.For) else self._while(node, op)
                self._batch.inner_strides += self._batch.strides - before
                return results
        tensors = len(node.results) if isinstance(op, ops.Reduce | ops.Pad) else len(operands)
        wider = _with_axis(op, self._batch.count)
        if wider is None or not self.batched.isdisjoint(node.operands[tensors:]):
            raise SerialError(f"its steps use a {type(op).__name__}")
        return b.node(wider, [*map(self.each, node.operands[:tensors]), *operands[tensors:]], node.regions)

    def _product(self, node: Node, op: ops.Dot) -> Value:
        b, (left, right) = self._b, (x in self.batched for x in node.operands)
        if left:
            op = replace(op, lhs_contract=_shifted(op.lhs_contract), lhs_batch=_shifted(op.lhs_batch))
        if right:
            op = replace(op, rhs_contract=_shifted(op.rhs_contract), rhs_batch=_shifted(op.rhs_batch))
        at = len(op.lhs_batch) if left else node.operands[0].rank - len(op.lhs_contract)
        if left and right:
            op, at = replace(op, lhs_batch=(0, *op.lhs_batch), rhs_batch=(0, *op.rhs_batch)), 0
        product = b.add(op, *(self.values[x] for x in node.operands))
        return transposed(b, product, (at, *other_axes(product.rank, (at,))))

    def _read(self, node: Node, op: ops.DynamicSlice) -> Value:
        b, count, (x, *starts) = self._b, self._batch.count, node.operands
        if self.batched.isdisjoint(starts):
            corner = [b.full(0, starts[0].dtype), *(self.values[start] for start in starts)]
            return b.add(ops.DynamicSlice((count, *op.sizes)), self.values[x], *corner)
        if x in self.batched:
            raise SerialError("a step indexes an array of its own by a value of its own")
        if (run := self._run(node, starts, op.sizes)) is None:
            return self._gathered(node, op)
        axis, is_falling, corner = run
        box = b.add(ops.DynamicSlice(_replaced(op.sizes, axis, count)), self.values[x], *corner)
        box = b.add(ops.Reverse((axis,)), box) if is_falling else box
        return b.reshape(transposed(b, box, (axis, *other_axes(x.rank, (axis,)))), (count, *op.sizes))

    def _gathered(self, node: Node, op: ops.DynamicSlice) -> Value:
        b, batch, (x, *starts) = self._b, self._batch, node.operands
        moving = (start for start in starts if start in self.batched)
        is_affine = all(batch.stride(self._scope.of(start)) is not None for start in moving)
        batch.strides, batch.gathers = batch.strides + is_affine, batch.gathers + (not is_affine)
        columns = [b.reshape(self.each(start), (batch.count, 1)) for start in starts]
        axes = ops.IndexAxes(_shifted(range(x.rank)), (), tuple(range(x.rank)), 1)
        return b.add(ops.Gather(axes, op.sizes), self.values[x], b.add(ops.Concatenate(1), *columns))

    def _write(self, node: Node) -> Value:
        b, count, (x, update, *starts) = self._b, self._batch.count, node.operands
        if x not in self._batch.shared and self.batched.isdisjoint(starts):
            corner = [b.full(0, starts[0].dtype), *(self.values[start] for start in starts)]
            return b.add(node.op, self.each(x), self.each(update), *corner)
        if x not in self._batch.shared or (run := self._run(node, starts, update.shape)) is None:
            raise SerialError("its steps do not write neighbouring elements")
        axis, is_falling, corner = run
        box = b.reshape(self.each(update), (count, *update.shape[:axis], *update.shape[axis + 1 :]))
        box = transposed(b, box, (*range(1, axis + 1), 0, *range(axis + 1, x.rank)))
        return b.add(
            node.op, self.values[x], b.add(ops.Reverse((axis,)), box) if is_falling else box, *corner
        )

    def _run(self, node: Node, starts: Sequence[Value], shape: Axes) -> tuple[int, bool, list[Value]] | None:
        """If the steps' boxes lie side by side: along which axis, whether backwards, and their corner."""
        moving = [axis for axis, start in enumerate(starts) if start in self.batched]
        if len(moving) != 1 or not same(shape[axis := moving[0]], 1):
            return None
        access = access_of(node, self._scope)
        stride = self._batch.stride(access.starts[axis])
        if stride not in (1, -1) or not access.is_inside[axis]:
            return None
        self._batch.strides += not same(math.prod(access.frame[axis + 1 :]), 1)
        corner = [self.values[start] for start in starts]
        corner[axis] = self._at_first_step(starts[axis])
        if stride == -1:
            back = self._b.full(self._batch.count - 1, corner[axis].dtype)
            corner[axis] = self._b.apply(Fn.SUBTRACT, corner[axis], back)
        return axis, stride == -1, corner

    def _at_first_step(self, x: Value) -> Value:
        """An affine index, worked out as a scalar so that the proofs for outer loops can follow it."""
        if x not in self.batched:
            return self.values[x]
        if x not in self.firsts:
            if x.node and isinstance(x.node.op, ops.Elementwise):
                self.firsts[x] = self._b.add(x.node.op, *map(self._at_first_step, x.operands))
            else:
                self.firsts[x] = self._b.reshape(self._b.slice_axis(self.values[x], 0, 0, 1), x.shape)
        return self.firsts[x]

    def _for(self, node: Node, op: ops.Loop) -> Sequence[Value]:
        """The steps go through an inner loop together."""
        bounds = node.operands[op.carried : op.carried + 2]
        if not self.batched.isdisjoint(bounds) or _has(node, ops.Effect, *[ops.While] * bool(self._token)):
            raise SerialError("an inner loop checks an index, or has other bounds at each step")
        (body,), operands = node.regions, self._passed(node)
        pairs = list(zip(body.parameters, node.operands, strict=True))[op.varying :]
        firsts = {x: self._at_first_step(y) for x, y in pairs if y in self.batched and y.dtype.is_integer}

        def step(b: Builder, *given: Value) -> list[Value]:
            own = dict(zip(firsts, given[len(operands) :], strict=True))
            return self._inside(b, node, body, given[: len(operands)], own)

        passed = [*operands, *firsts.values()]
        return self._b.node(op, passed, [self._b.region([x.type for x in passed], step)])

    def _while(self, node: Node, op: ops.Loop) -> Sequence[Value]:
        """It goes on until every step has left it. Those that have left keep only what is read later.

        So they go on with values for which a While inside this one might never end. Nor need this one end for
        a step that Python would never take, so it waits only for those before the first that has failed.
        """
        if _has(node, ops.DynamicUpdateSlice, ops.While):
            raise SerialError("an inner While writes, or has a While in it")
        b, (test, body), operands = self._b, node.regions, self._passed(node)

        def step(b: Builder, goes_on: Value, *given: Value) -> list[Value]:
            made = self._inside(b, node, body, given)
            still = b.apply(Fn.AND, goes_on, *self._inside(b, node, test, [*made, *given[op.carried :]]))
            still = b.apply(Fn.AND, still, _is_unset(b, made[token.index])) if token else still
            carries = zip(node.results, made, given, strict=False)
            kept = (select(b, goes_on, new, old) if x in self._read_later else new for x, new, old in carries)
            return [still, *kept]

        def any_goes_on(b: Builder, goes_on: Value, *given: Value) -> list[Value]:
            if token:
                return [_is_awaited(b, goes_on, given[token.index])]
            return [b.reduce(Fn.OR, goes_on, b.full(False, DType.BOOL), (0,))]

        token, (goes_on,) = _token_of(node), self._inside(b, node, test, operands)
        if self._token:
            goes_on = b.apply(Fn.AND, goes_on, _before_failure(b, self.each(self._token)))
        passed = [goes_on, *operands]
        regions = [b.region([x.type for x in passed], build) for build in (any_goes_on, step)]
        self._batch.may_not_end |= not is_sure_to_end(node, self.batched)
        return b.node(ops.While(op.carried + 1), passed, regions)[1:]

    def _passed(self, loop: Node) -> list[Value]:
        carries, fixed = loop.operands[: len(loop.results)], loop.operands[len(loop.results) :]
        return [*map(self._carried, carries), *(self.values[x] for x in fixed)]

    def _carried(self, x: Value) -> Value:
        return self.values[x] if x in self._batch.shared else self.each(x)

    def _inside(
        self,
        b: Builder,
        loop: Node,
        region: Graph,
        given: Sequence[Value],
        firsts: Mapping[Value, Value] = {},
    ) -> list[Value]:
        carried, scope = len(loop.results), self._scope.inside(loop, region)
        if isinstance(loop.op, ops.For):
            self._batch.inner.append(scope.of(region.parameters[carried]))
        batched = {x for x in region.parameters[:carried] if x not in self._batch.shared}
        batched |= {
            x for x, outer in zip(region.parameters, loop.operands, strict=True) if outer in self.batched
        }
        steps = Steps(b, self._batch, scope, dict(zip(region.parameters, given, strict=True)), batched)
        steps.firsts |= firsts
        steps.run(region)
        return list(map(steps._carried, region.results))


def _token_of(node: Node) -> Value | None:
    """That of an Assert, or of a While whose own body has one."""
    if isinstance(node.op, ops.While):
        pairs = zip(node.results, node.regions[1].results, strict=True)
        return next((x for x, made in pairs if isinstance(made.op, ops.Assert)), None)
    return node.results[0] if isinstance(node.op, ops.Assert) else None


def _is_unset(b: Builder, status: Value) -> Value:
    return b.add(ops.Compare(ops.Direction.EQ), status, b.full(0, status.dtype, status.shape))


def _before_failure(b: Builder, status: Value) -> Value:
    """Whether neither a step nor any before it has failed."""
    steps, none = b.add(ops.Iota(status.type, 0)), b.full(status.shape[0], status.dtype)
    failed = select(b, _is_unset(b, status), b.broadcast(none, status.shape, ()), steps)
    first = b.broadcast(b.reduce(Fn.MINIMUM, failed, none, (0,)), status.shape, ())
    return b.add(ops.Compare(ops.Direction.LT), steps, first)


def _is_awaited(b: Builder, goes_on: Value, status: Value) -> Value:
    """Whether a step goes on before any has failed. Odd and even ranks let one reduction tell."""
    steps, none = b.add(ops.Iota(status.type, 0)), b.full(2 * status.shape[0], status.dtype)
    even, one = b.apply(Fn.ADD, steps, steps), b.full(1, status.dtype)
    odd = b.apply(Fn.ADD, even, b.broadcast(one, status.shape, ()))
    ranks = select(
        b, goes_on, odd, select(b, _is_unset(b, status), b.broadcast(none, status.shape, ()), even)
    )
    return b.convert(b.apply(Fn.AND, b.reduce(Fn.MINIMUM, ranks, none, (0,)), one), DType.BOOL)


def _has(loop: Node, *kinds: type[Op]) -> bool:
    return any(isinstance(node.op, kinds) for region in loop.regions for node in region.all_nodes())


def counters(b: Builder, first: Value, count: int) -> Value:
    iota = b.add(ops.Iota(TensorType(first.dtype, (count,)), 0))
    return b.apply(Fn.ADD, b.broadcast(first, (count,), ()), iota)


def transposed(b: Builder, x: Value, axes: Axes) -> Value:
    """A reshape if only axes of length 1 move, since the analyses see through those."""
    long = [axis for axis in axes if not same(x.shape[axis], 1)]
    return b.reshape(x, pick(x.shape, axes)) if long == sorted(long) else b.transpose(x, axes)


def _plain(b: Builder, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
    """What is the same for every step runs once. A token is always a status here."""
    if isinstance(node.op, ops.Assert):
        return expand(b, node.op, operands, ()) or ()
    if isinstance(node.op, ops.Loop):
        raise SerialError("an inner loop is the same at every step")
    return b.node(node.op, operands, node.regions)


def _with_axis(op: Op, count: int) -> Op | None:
    """The op for operands with one more axis in front."""
    match op:
        case ops.Elementwise():
            return op
        case ops.Broadcast(shape, axes):
            return ops.Broadcast((count, *shape), (0, *_shifted(axes)))
        case ops.Reshape(shape):
            return ops.Reshape((count, *shape))
        case ops.Transpose(axes):
            return ops.Transpose((0, *_shifted(axes)))
        case ops.Reverse(axes) | ops.Reduce(axes):
            return type(op)(_shifted(axes))
        case ops.Slice(starts, limits, strides):
            return ops.Slice((0, *starts), (count, *limits), (1, *strides))
        case ops.Pad(low, high, interior):
            return ops.Pad((0, *low), (0, *high), (0, *interior))
        case ops.Concatenate(axis):
            return ops.Concatenate(axis + 1)
    return None


def _shifted(axes: Sequence[int]) -> Axes:
    return tuple(axis + 1 for axis in axes)


def _replaced(shape: Axes, axis: int, size: int) -> Axes:
    return *shape[:axis], size, *shape[axis + 1 :]
