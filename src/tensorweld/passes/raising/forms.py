"""The forms that a For with independent steps can take, and when each of them pays.

- *Whole*: all the steps at once, if their number is known before the call and little memory is needed.
- *In blocks*: a loop over a few vectors of steps at a time, and then the steps that are left. That suits
  bounds which change, and steps that have a loop in them.
- *Expanded*: the loop stays, but each step stores its term of a reduction, and they are combined afterwards.
  Threads can then share the steps, and the order of the sum does not depend on how they do.
- *In parts*: a reduction with too many steps to expand becomes two loops, of which the outer one is short.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Final

from tensorweld.analysis.affine import Scope
from tensorweld.analysis.dependence import Carry, Footprint, Role, SerialError, roles
from tensorweld.ir import ops, sizes
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import splat
from tensorweld.ir.sizes import estimate, same
from tensorweld.ir.types import DType, TensorType
from tensorweld.passes.dead_code import used_nodes
from tensorweld.passes.raising.branches import arithmetic
from tensorweld.passes.raising.reductions import combined, neutral, sum_of_products
from tensorweld.passes.raising.steps import Batch, Steps, counters
from tensorweld.passes.simplify import simplify

_BLOCK: Final = 16  # Steps. So many float64s can stay in registers, as more than one vector.
_LEAST_STEPS: Final = 4 * _BLOCK  # For blocks to repay their setting up.
_LEAST_ELEMENTS: Final = 16  # For a whole loop to.
_LONG: Final = 1 << 14  # Steps of a reduction that is cut into parts.
_PARTS: Final = 64  # They fix the order of its sum, whatever the threads.
_GATHER: Final = 48  # Instructions that a step must have for each read at a place that the data decides.
_HEAVY_STEP: Final = 512  # Instructions, beside which storing a term costs nothing.
# No value may have more elements than this many times those of the loop's largest operand, and so many more.
_GROWTH: Final = 2
_SPARE_ELEMENTS: Final = 1 << 14
_FAR_LARGER: Final = 1 << 10  # Symbolic sizes are tried at this many times their typical values too.


@dataclass(frozen=True)
class Independent:
    """A For whose steps may run in any order. Each form raises SerialError if it is unfit or slow."""

    loop: Node
    scope: Scope
    roles: Sequence[Role]

    @staticmethod
    def of(loop: Node, scope: Scope, exact: bool) -> "Independent":
        found = roles(loop, scope)
        if not all(_may_reorder(role, x.dtype, exact) for role, x in zip(found, loop.results, strict=True)):
            raise SerialError("its floats must be combined in order")
        return Independent(loop, scope, found)

    @cached_property
    def step(self) -> Graph:
        """The body, giving for each reduction only its own term."""
        (body,), b = self.loop.regions, Builder(self.loop.where)
        given = [b.parameter(type) for type in body.parameter_types]
        for slot, role in enumerate(self.roles):
            given[slot] = neutral(b, role, given[slot].type) if _reduces(role) else given[slot]
        return simplify(b.finish(b.inline(body, given))) if any(map(_reduces, self.roles)) else body

    def whole(self, b: Builder) -> list[Value]:
        count, carried = self.scope.steps(self.loop), len(self.roles)
        if count is None or self._has_loops or (Carry.LAST in self.roles and sizes.least(count) < 1):
            raise SerialError("its steps cannot all run at once")
        if self._is_a_tile:
            raise SerialError("each step is a good tile as it is")
        steps, batch = self._batch(b, self.loop.operands, count)
        results = [self._result(b, steps, slot, x) for slot, x in enumerate(self.loop.operands[:carried])]
        made = [x for node in used_nodes(b.nodes, results) for x in node.results]
        if max((x.type.typical.size for x in made), default=0) < _LEAST_ELEMENTS:
            raise SerialError("it is too short")
        if arithmetic(self.step, only_floats=True) < _GATHER * batch.gathers:
            raise SerialError("it does little but read at places that the data decides")
        self._check_memory([count, *(x.type.size for x in made if not isinstance(x.op, ops.View))])
        return results

    def in_blocks(self, b: Builder, for_threads: bool) -> list[Value]:
        """Each lane has a reduction of its own, and those are combined before the steps that are left."""
        loop, carried, count = self.loop, len(self.roles), self.scope.steps(self.loop)
        start, stop, *fixed = loop.operands[carried:]
        assert isinstance(loop.op, ops.For)
        usual = (loop.op.most_steps or 0) if count is None else estimate(count)
        is_short = usual < (_BLOCK if self._has_loops else _LEAST_STEPS)
        if is_short or Carry.LAST in self.roles or not self._is_scalar or not self._gains_from_blocks:
            raise SerialError("blocks would not pay")
        initial = [
            neutral(b, role, _each(x.type, _BLOCK)) if isinstance(role, Fn) else x
            for role, x in zip(self.roles, loop.operands, strict=False)
        ]
        blocks, rest = _whole_blocks(b, start, stop, count)
        operands = [*initial, b.full(0, start.dtype), blocks, start, stop, *fixed]
        body = b.region([x.type for x in operands], self._block)
        results = self._added(b, Node(ops.For(carried), operands, [body], loop.where), for_threads)
        for slot, role in enumerate(self.roles):
            if isinstance(role, Fn):
                results[slot] = combined(b, role, loop.operands[slot], results[slot], self.step)
        left = b.apply(Fn.SUBTRACT, b.apply(Fn.MAXIMUM, start, stop), rest)
        left = b.apply(
            Fn.MINIMUM, left, b.full(_BLOCK - 1, left.dtype)
        )  # So that ranges show it to be short.
        return self._some_steps(b, results, rest, left, [stop, *fixed])

    def _some_steps(
        self, b: Builder, carries: Sequence[Value], first: Value, count: Value, fixed: Sequence[Value]
    ) -> list[Value]:
        """So many of the loop's own steps, from this one on."""

        def step(b: Builder, *given: Value) -> list[Value]:
            offset, _, first, *fixed = given[len(carries) :]
            return b.inline(
                self.loop.regions[0], [*given[: len(carries)], b.apply(Fn.ADD, first, offset), *fixed]
            )

        operands = [*carries, b.full(0, count.dtype), count, first, *fixed]
        return list(b.node(ops.For(len(carries)), operands, [b.region([x.type for x in operands], step)]))

    def _added(self, b: Builder, blocks: Node, for_threads: bool) -> list[Value]:
        if for_threads and self._has_loops:
            with suppress(SerialError):
                return Independent.of(blocks, self.scope, exact=False).expanded(b)
        b.nodes.append(blocks)
        return list(blocks.results)

    def _block(self, b: Builder, *given: Value) -> list[Value]:
        carries, (number, _, start, *fixed) = given[: len(self.roles)], given[len(self.roles) :]
        first = b.apply(Fn.ADD, start, b.apply(Fn.MULTIPLY, number, b.full(_BLOCK, number.dtype)))
        steps, batch = self._batch(b, [*carries, first, *fixed], _BLOCK)
        if batch.gathers or batch.inner_strides or (batch.strides and not self._has_loops):
            raise SerialError("its lanes would be read one by one")
        return [
            b.apply(role, x, steps.each(term)) if isinstance(role, Fn) else self._result(b, steps, slot, x)
            for slot, (role, x, term) in enumerate(zip(self.roles, carries, self.step.results, strict=True))
        ]

    def expanded(self, b: Builder) -> list[Value]:
        loop, carried, count = self.loop, len(self.roles), self.scope.steps(self.loop)
        slots = [at for at, role in enumerate(self.roles) if _reduces(role) and role is not Carry.TOKEN]
        is_heavy = self._has_loops or arithmetic(loop.regions[0]) >= _HEAVY_STEP
        if count is None or not slots or Carry.LAST in self.roles or not is_heavy:
            raise SerialError("threads could not share it")
        operands = list(loop.operands)
        for slot in slots:
            operands[slot] = b.full(0, operands[slot].dtype, (count, *operands[slot].shape))
        self._check_memory([operands[slot].type.size for slot in slots])

        def step(b: Builder, *given: Value) -> list[Value]:
            *arguments, start = given
            for slot in slots:
                arguments[slot] = neutral(b, self.roles[slot], loop.operands[slot].type)
            results, row = b.inline(loop.regions[0], arguments), b.apply(Fn.SUBTRACT, given[carried], start)
            for slot, term in ((slot, results[slot]) for slot in slots):
                corner = row, *[b.full(0, row.dtype)] * term.rank
                results[slot] = b.add(
                    ops.DynamicUpdateSlice(), given[slot], b.reshape(term, (1, *term.shape)), *corner
                )
            return results

        operands.append(operands[carried])
        results = list(b.node(loop.op, operands, [b.region([x.type for x in operands], step)]))
        for slot in slots:
            results[slot] = combined(b, self.roles[slot], loop.operands[slot], results[slot], loop.regions[0])
        return results

    def in_parts(self, b: Builder) -> tuple[Node, list[Value]]:
        """A For around equal parts of a long reduction, and the operands for the steps that are left.

        The For is not added to the builder.
        """
        loop, carried, count = self.loop, len(self.roles), self.scope.steps(self.loop)
        carries = zip(self.roles, loop.regions[0].results, loop.regions[0].parameters, strict=False)
        changing = [role for role, new, old in carries if new is not old]
        if count is None or estimate(count) < _LONG or not all(map(_reduces, changing)):
            raise SerialError("it is not a long reduction")
        (start, *others), length = loop.operands[carried:], count // _PARTS

        def first_of(b: Builder, part: Value, start: Value) -> Value:
            return b.apply(Fn.ADD, start, b.apply(Fn.MULTIPLY, part, b.full(length, part.dtype)))

        def part(b: Builder, *given: Value) -> Sequence[Value]:
            number, _, start, *fixed = given[carried:]
            first = first_of(b, number, start)
            return self._some_steps(b, given[:carried], first, b.full(length, start.dtype), fixed)

        bounds = [b.full(end, start.dtype) for end in (0, _PARTS)]
        operands = [*loop.operands[:carried], *bounds, start, *others]
        body = simplify(b.region([x.type for x in operands], part))
        return Node(ops.For(carried), operands, [body], loop.where), [first_of(b, bounds[1], start), *others]

    def _batch(self, b: Builder, arguments: Sequence[Value], count: int) -> tuple[Steps, Batch]:
        """Runs so many steps, from the one that the arguments are for."""
        body, scope = self.step, self.scope.inside(self.loop, self.step)
        counter, first = body.parameters[len(self.roles)], arguments[len(self.roles)]
        shared = {x for footprint in self._footprints for x in footprint.versions}
        batch = Batch(count, scope.of(counter), shared)
        values = dict(zip(body.parameters, arguments, strict=True)) | {counter: counters(b, first, count)}
        steps = Steps(b, batch, scope, values, {counter})
        steps.firsts[counter] = first
        steps.run(body)
        return steps, batch

    def _result(self, b: Builder, steps: Steps, slot: int, initial: Value) -> Value:
        role, made, b.where = self.roles[slot], self.step.results[slot], self.loop.where
        if role is Carry.ELEMENTS:
            return steps.values[made]
        if role is Fn.ADD and (total := sum_of_products(b, steps, initial, made)):
            return total
        terms = steps.each(made)
        if role is Carry.LAST:
            return b.reshape(b.slice_axis(terms, 0, terms.shape[0] - 1, terms.shape[0]), made.shape)
        return combined(b, role, initial, terms, self.loop.regions[0])

    def _check_memory(self, counts: Sequence[int]) -> None:
        symbols = {symbol for count in counts for symbol in sizes.symbols_in(count)}
        operands = [x.type.size for x in self.loop.operands]
        for scale in 1, _FAR_LARGER:
            values = {symbol: min(symbol.typical * scale, symbol.most) for symbol in symbols}
            needed, largest = (
                max((estimate(sizes.substitute(size, values)) for size in group), default=0)
                for group in (counts, operands)
            )
            if needed > _GROWTH * largest + _SPARE_ELEMENTS:
                raise SerialError("it would take too much memory")

    @cached_property
    def _footprints(self) -> list[Footprint]:
        scope = self.scope.inside(self.loop, self.step)
        return [
            Footprint(self.step, at, scope) for at, role in enumerate(self.roles) if role is Carry.ELEMENTS
        ]

    @property
    def _has_loops(self) -> bool:
        return has_loops(self.loop.regions[0])

    @property
    def _is_a_tile(self) -> bool:
        """Whether a step makes several long passes over data of its own, which it then keeps in cache."""
        kinds = {type(node.op) for node in self.step.nodes}
        is_alone = ops.Dot not in kinds and not any(isinstance(role, Fn) for role in self.roles)
        return is_alone and ops.Reduce in kinds and arithmetic(self.step) >= _HEAVY_STEP

    @property
    def _divides_integers(self) -> bool:
        """By other than a constant. A processor does that one lane at a time, even for lanes that are off."""
        divisions = (
            x for x in self.step.all_nodes() if x.op in (ops.Apply(Fn.DIVIDE), ops.Apply(Fn.REMAINDER))
        )
        return any(x.results[0].dtype.is_integer and splat(x.operands[1]) is None for x in divisions)

    @property
    def _is_scalar(self) -> bool:
        """Whether a step computes only single elements."""
        arrays = {x for footprint in self._footprints for x in footprint.versions}
        made = (x for node in self.step.all_nodes() if node.operands for x in node.results)
        return all(same(x.type.size, 1) or x in arrays or isinstance(x.op, ops.Reshape) for x in made)

    @property
    def _gains_from_blocks(self) -> bool:
        """LLVM vectorises any other scalar loop itself.

        It keeps floats in order, takes only innermost loops, and cannot tell an array's parts apart.
        """
        pairs = zip(self.roles, self.loop.results, strict=True)
        has_floats = any(isinstance(role, Fn) and x.dtype.is_float for role, x in pairs)
        has_parts = any(x.writes and x.reads - x.writes for x in self._footprints)
        return (has_floats or has_parts or self._has_loops) and not self._divides_integers


def has_loops(graph: Graph) -> bool:
    return any(isinstance(node.op, ops.Loop) for node in graph.all_nodes())


def _may_reorder(role: Role, dtype: DType, exact: bool) -> bool:
    """A product of floats might overflow in another order, and narrow floats round too coarsely."""
    if not dtype.is_float or role not in (Fn.ADD, Fn.MULTIPLY):
        return True
    return role is Fn.ADD and dtype in (DType.F32, DType.F64) and not exact


def _reduces(role: Role) -> bool:
    return role not in (Carry.ELEMENTS, Carry.LAST)


def _each(type: TensorType, count: int) -> TensorType:
    return TensorType(type.dtype, (count, *type.shape))


def _whole_blocks(b: Builder, start: Value, stop: Value, count: int | None) -> tuple[Value, Value]:
    """How many there are, and the counter after them."""
    if count is not None:
        blocks = b.full(count // _BLOCK, start.dtype)
    else:  # The difference may be too large for a signed type.
        span = b.apply(Fn.SUBTRACT, b.apply(Fn.MAXIMUM, start, stop), start)
        blocks = b.apply(Fn.SHIFT_RIGHT, span, b.full(_BLOCK.bit_length() - 1, start.dtype))
    return blocks, b.apply(Fn.ADD, start, b.apply(Fn.MULTIPLY, blocks, b.full(_BLOCK, start.dtype)))
